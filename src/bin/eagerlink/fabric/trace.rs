//! `eagerlink fabric trace`.

use std::{
    collections::HashSet,
    fmt::{self, Display},
};

use eagerlink::{
    Result,
    fabric::{Counter, Failure, Outcome, Port, Reading, Sweep, Thresholds, Trace},
    units::Lid,
};
use serde_json::{Value, json};

use super::{
    describe::{
        bad_port_json, blocked_port, counts_json, counts_text, failure_json, guid, joined, nonzero,
        or_dash, or_null, outcome, place, port_json,
    },
    ends::Ends,
    flags::{CounterArgs, SubnetArgs},
    output::{warn_about, warn_about_tables},
};
use crate::common::{Output, Table, printable};

/// Follow a packet from one LID to another and back, with the error counters of each hop
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    ends: Ends,
    #[command(flatten)]
    counters: CounterArgs,
    #[command(flatten)]
    subnet: SubnetArgs,
}

pub fn run(args: &Args, out: &Output) -> Result<bool> {
    let criteria = args.counters.load()?;
    let (topology, mut client) = args.subnet.load()?;
    let Ends { from, to, ref tables } = args.ends;
    let tables = tables.load(&topology, client.as_mut(), Some(&[from, to]))?;
    let there = tables.trace_planes(from, to)?;
    // Acknowledgements take the way back, and losing them exceeds the retry count just the same.
    let back = there[0].destination().map_or(Ok(Vec::new()), |_| tables.trace_planes(to, from))?;
    let traces = || there.iter().chain(&back);
    let mut on_the_way = HashSet::new();
    let ports: Vec<_> =
        traces().flat_map(ports_of).filter(|&port| on_the_way.insert(port)).collect();
    let sweep = client.map(|mut client| criteria.sweep(&mut client, ports)).transpose()?;
    warn_about(&topology);
    if sweep.is_none() {
        args.counters.warn_if_given("a trace with --topology reads no counters");
    }
    warn_about_tables(&tables);

    let counters = sweep.as_ref().map(|sweep| Counters { sweep, thresholds: &criteria.thresholds });
    let is_on_the_way = |it: &Failure<'_>| it.port().is_some_and(|port| on_the_way.contains(&port));
    let mut failures: Vec<_> = topology.failures().filter(is_on_the_way).collect();
    failures.extend(sweep.iter().flat_map(Sweep::failures).cloned());
    let is_followed = traces().all(|trace| trace.outcome() != Outcome::Unknown);
    let other_planes = there.iter().skip(1).chain(back.iter().skip(1));
    let bad: Vec<(_, Vec<_>)> = counters.iter().flat_map(Counters::bad).collect();
    let bad_port = |(reading, _): &(&Reading<'_>, _)| bad_port_json(reading, &criteria.thresholds);
    let more = json!({
        "reverse": back.first().map(|back| to_json(back, counters)),
        "other_planes": other_planes.map(|trace| to_json(trace, counters)).collect::<Value>(),
        "bad_ports": bad.iter().map(bad_port).collect::<Value>(),
        "complete": topology.is_complete() && tables.failures().is_empty() && failures.is_empty() && is_followed,
        "skipped_lines": topology.skipped_lines() + tables.skipped_lines(),
        "query_failures": failures.len(),
        "failures": failures.iter().map(failure_json).collect::<Value>(),
    });

    let texts: Vec<_> = traces().map(|trace| Text { trace, counters }.to_string()).collect();
    let mut text = texts.join("\n");
    let suspects = bad.iter().map(|(reading, exceeded)| {
        let (port, counts) = (reading.port(), counts_text(reading, exceeded.iter().copied()));
        let peer = port.peer().map_or("nothing".to_owned(), place);
        format!("Suspect {}, cabled to {peer}: {counts}", place(port))
    });
    let unchecked = failures.iter().map(|failure| format!("Not checked: {failure}"));
    text.extend(suspects.chain(unchecked).map(|line| format!("\n{}", printable(line))));
    out.report(&joined(to_json(&there[0], counters), more), text)?;

    let arrives = traces().all(|trace| trace.outcome() == Outcome::Delivered);
    Ok(arrives && topology.is_consistent() && bad.is_empty() && failures.is_empty())
}

/// Both ends of each link crossed, and the port at which the route is blocked.
fn ports_of<'t>(trace: &Trace<'t>) -> impl Iterator<Item = Port<'t>> {
    let ends = trace.hops().iter().flat_map(|&exit| [Some(exit), exit.peer()]);
    ends.chain([blocked_port(trace)]).flatten()
}

/// The live counters along a trace.
#[derive(Clone, Copy)]
pub struct Counters<'a, 't> {
    sweep: &'a Sweep<'t>,
    thresholds: &'a Thresholds,
}

impl<'a, 't> Counters<'a, 't> {
    fn of(self, port: Port<'t>) -> Option<&'a Reading<'t>> {
        self.sweep.readings().iter().find(|reading| reading.port() == port)
    }

    fn bad(&self) -> impl Iterator<Item = (&'a Reading<'t>, Vec<Counter>)> {
        let judge =
            |reading: &'a Reading<'t>| (reading, Vec::from_iter(reading.exceeded(self.thresholds)));
        self.sweep.readings().iter().map(judge).filter(|(_, exceeded)| !exceeded.is_empty())
    }

    fn text(self, port: Option<Port<'t>>) -> String {
        match port.map(|port| self.of(port)) {
            None => "-".to_owned(),
            Some(None) => "no answer".to_owned(),
            Some(Some(reading)) if nonzero(reading).next().is_none() => "none".to_owned(),
            Some(Some(reading)) => counts_text(reading, nonzero(reading)),
        }
    }
}

pub fn target(trace: &Trace<'_>) -> String {
    match trace.destination() {
        Some(port) if port.lid() == Some(trace.lid()) => place(port),
        Some(port) => format!("{port} (LID {})", trace.lid()),
        None => format!("LID {}, which no port has", trace.lid()),
    }
}

/// `path` has every node from the first to the last, so it is one longer than `hops`.
pub fn to_json<'t>(trace: &Trace<'t>, counters: Option<Counters<'_, 't>>) -> Value {
    let counts = |port: Option<Port<'t>>| {
        let reading = counters?.of(port?)?;
        Some(counts_json(reading, Counter::ALL.iter().copied()))
    };
    let entries = [None].into_iter().chain(trace.hops().iter().map(|exit| exit.peer()));
    let exits = trace.hops().iter().copied().map(Some).chain([blocked_port(trace)]);
    let path = entries.zip(exits).map(|(entry, exit)| {
        let port = entry.unwrap_or(trace.source());
        json!({
            "node": port.node().description(),
            "guid": guid(port.node().guid()),
            "lid": port.lid().map(Lid::get),
            "in_port": entry.map(Port::number),
            "out_port": exit.map(Port::number),
            "out_rate": or_null(exit.and_then(Port::rate)),
            "in_counters": counts(entry),
            "out_counters": counts(exit),
        })
    });
    let (name, explanation) = outcome(trace);
    json!({
        "from": port_json(trace.source()),
        "to": trace.destination().map(port_json),
        "to_lid": trace.lid().get(),
        "outcome": name,
        "explanation": explanation,
        "hops": trace.hops().len(),
        "minimal_hops": trace.minimal_hops(),
        "path": path.collect::<Value>(),
    })
}

struct Text<'a, 't> {
    trace: &'a Trace<'t>,
    counters: Option<Counters<'a, 't>>,
}

impl Display for Text<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let trace = self.trace;
        let (from, to) = (place(trace.source()), target(trace));
        writeln!(f, "{}", printable(format_args!("From {from} to {to}: {}", outcome(trace).1)))?;
        let error_headings =
            self.counters.map(|_| ["errors at the sender", "errors at the receiver"]);
        let headings = ["hop", "from", "to", "rate"];
        let mut table =
            Table::new(headings.into_iter().chain(error_headings.into_iter().flatten()));
        let crossed = (1..).map(Some).zip(trace.hops().iter().copied());
        let rows: Vec<(Option<usize>, _)> =
            crossed.chain(blocked_port(trace).map(|port| (None, port))).collect();
        for &(hop, exit) in &rows {
            let cells =
                [or_dash(hop), place(exit), or_dash(exit.peer().map(place)), or_dash(exit.rate())];
            let errors = self.counters.map(|all| [all.text(Some(exit)), all.text(exit.peer())]);
            table.row(cells.into_iter().chain(errors.into_iter().flatten()));
        }
        if rows.is_empty() { Ok(()) } else { write!(f, "{table}") }
    }
}
