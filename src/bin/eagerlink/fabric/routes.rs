//! `eagerlink fabric routes`.

use std::{
    cmp::Reverse,
    fmt::{self, Display},
};

use eagerlink::{
    Result,
    fabric::{Failure, LinkLoad, NodeKind, Outcome, RouteReport, Tables, Topology, Trace},
};
use serde_json::{Value, json};

use super::{
    describe::{count, failure_json, joined, link_json, or_dash, outcome, place, port_json},
    flags::{SubnetArgs, TableArgs},
    output::{warn_about, warn_about_tables},
    trace,
};
use crate::common::{List, Output, OutputFile, Table, printable, usage, warn};

/// How many examples of each fault, and how many of the busiest links, are printed for people.
const SHOWN: usize = 5;

/// Check every route for loops, dead ends and detours, and count the routes on each link
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    tables: TableArgs,
    /// List the load of every link, not only of the busiest
    #[arg(long)]
    links: bool,
    /// Report routes between hosts that are longer than minimal, but do not fail for them
    #[arg(long)]
    allow_detours: bool,
    /// Write the tables as opensm.fdbs, with true hop counts [default: to standard output]
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "-")]
    fdbs: Option<OutputFile>,
    #[command(flatten)]
    subnet: SubnetArgs,
}

pub fn run(args: &Args, out: &Output) -> Result<bool> {
    let (topology, mut client) = args.subnet.load()?;
    let tables = args.tables.load(&topology, client.as_mut(), None)?;
    let is_live = client.take().is_some();
    warn_about(&topology);
    warn_about_tables(&tables);
    let without_lid = topology.ports().filter(|port| port.lid().is_none()).count();
    if without_lid == topology.ports().count() && !is_live {
        return Err(usage("the topology has no LIDs: it was made before a subnet manager ran"));
    }
    if without_lid > 0 {
        let ports = count(without_lid, "port has", "ports have");
        warn(format_args!("{ports} no LID, and so no routes; is a subnet manager running?"));
    }

    let report = tables.check();
    if let Some(path) = &args.fdbs {
        let fdbs = tables.fdbs()?;
        path.write(|file| write!(file, "{fdbs}"))?;
    }
    let is_complete = topology.is_complete() && report.unchecked == 0 && without_lid == 0;
    if out.is_json() {
        report_json(&topology, &tables, &report, is_complete, out)?;
    } else if !args.fdbs.as_ref().is_some_and(OutputFile::is_stdout) {
        out.text(Text { tables: &tables, report: &report, all_links: args.links, is_complete })?;
    }
    Ok(is_complete && report.broken() == 0 && (report.detours() == 0 || args.allow_detours))
}

fn report_json(
    topology: &Topology,
    tables: &Tables<'_>,
    report: &RouteReport<'_>,
    complete: bool,
    out: &Output,
) -> Result<()> {
    let load = |load: &LinkLoad<'_>| {
        joined(link_json(load.port), json!({ "host_pairs": load.host_pairs, "lids": load.lids }))
    };
    let failures: Vec<Failure<'_>> =
        topology.failures().chain(tables.failures().to_vec()).collect();
    let missing = tables.missing().filter_map(|switch| switch.port(0));
    let by_hops = report.host_pairs_by_hops.iter().map(|(hops, &pairs)| (hops.to_string(), pairs));
    let object = json!({
        "routes": report.routes,
        "loops": report.loops,
        "unreachable": report.unreachable,
        "longer_than_minimal": report.longer_than_minimal,
        "missing_between_spines": report.missing_between_spines,
        "unused_missing": report.unused_missing,
        "unused_detours": report.unused_detours,
        "unchecked": report.unchecked,
        "complete": complete,
        "broken_host_pairs": report.broken_host_pairs,
        "host_pairs_by_hops": by_hops.collect::<Value>(),
        "switches_without_table": missing.map(port_json).collect::<Value>(),
        "warnings": topology.warnings().iter().chain(tables.warnings()).collect::<Vec<_>>(),
        "skipped_lines": topology.skipped_lines() + tables.skipped_lines(),
        "query_failures": failures.len(),
    });
    let lists = [
        List::new("failures", failures.iter().map(failure_json)),
        List::new("examples", report.examples.iter().map(|route| trace::to_json(route, None))),
        List::new("links", report.loads.iter().map(load)),
    ];
    out.report_with_lists(&object, &lists, "")
}

struct Text<'a, 't> {
    tables: &'a Tables<'t>,
    report: &'a RouteReport<'t>,
    all_links: bool,
    is_complete: bool,
}

impl Text<'_, '_> {
    fn write_counts(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let report = self.report;
        let mut table = Table::new(["routes from a switch to a LID", "count"]);
        for (name, number) in [
            ("all", report.routes),
            ("loops", report.loops),
            ("unreachable", report.unreachable - report.unused_missing),
            ("longer than minimal", report.detours()),
            ("missing between spines (normal)", report.missing_between_spines),
            ("missing, and needed by no host (normal)", report.unused_missing),
            ("longer, and not between hosts (normal)", report.unused_detours),
            ("not checked", report.unchecked),
        ] {
            table.row([name, &number.to_string()]);
        }
        let mut pairs = Table::new(["pairs of hosts", "count"]);
        for (&hops, number) in &report.host_pairs_by_hops {
            pairs.row([format!("over {}", count(hops, "link", "links")), number.to_string()]);
        }
        pairs.row(["broken", &report.broken_host_pairs.to_string()]);
        write!(f, "{table}\n{pairs}")
    }

    fn write_loads(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_trunk = |load: &&LinkLoad<'_>| {
            load.port.peer().is_some_and(|peer| peer.node().kind() == NodeKind::Switch)
        };
        let mut trunks: Vec<_> = self.report.loads.iter().filter(is_trunk).collect();
        trunks.sort_by_key(|load| Reverse(load.host_pairs));
        let (heading, shown) = match self.all_links {
            true => ("link from", self.report.loads.iter().collect()),
            false => ("busiest link from", trunks[..SHOWN.min(trunks.len())].to_vec()),
        };
        let mut table = Table::new([heading, "to", "host pairs", "LIDs"]);
        for load in &shown {
            let peer = or_dash(load.port.peer().map(place));
            table.row([place(load.port), peer, load.host_pairs.to_string(), load.lids.to_string()]);
        }
        if !shown.is_empty() {
            write!(f, "\n{table}")?;
        }
        if let (Some(most), Some(least)) = (trunks.first(), trunks.last()) {
            let (most, least) = (most.host_pairs, least.host_pairs);
            let pairs = if least == most { most.to_string() } else { format!("{least} to {most}") };
            writeln!(f, "\nLinks between switches carry {pairs} host pairs each way.")?;
        }
        Ok(())
    }

    fn write_examples(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = |route: &Trace<'_>| match route.outcome() {
            Outcome::Loop => "Loops",
            Outcome::Delivered => "Longer than minimal",
            _ => "Unreachable",
        };
        for routes in self.report.examples.chunk_by(|a, b| kind(a) == kind(b)) {
            writeln!(f, "\n{}, for example:", kind(&routes[0]))?;
            for route in routes.iter().take(SHOWN) {
                let (from, to) = (place(route.source()), trace::target(route));
                writeln!(
                    f,
                    "  {}",
                    printable(format_args!("{from} to {to} {}", outcome(route).1))
                )?;
            }
        }
        Ok(())
    }
}

impl Display for Text<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_counts(f)?;
        self.write_loads(f)?;
        self.write_examples(f)?;
        if let Some(switch) = self.tables.missing().next() {
            let switches = count(self.tables.missing().count(), "switch", "switches");
            writeln!(f, "\nThere is no table for {switches}, among them {}.", printable(switch))?;
        }
        if !self.is_complete {
            writeln!(f, "\nThe check is incomplete.")?;
        }
        Ok(())
    }
}
