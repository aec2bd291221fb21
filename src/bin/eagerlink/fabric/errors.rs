//! `eagerlink fabric errors`.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    fmt::{self, Display},
    time::UNIX_EPOCH,
};

use eagerlink::{
    Result,
    fabric::{Baseline, Counter, Failure, Port, Reading, SlowCause, SlowLink, Sweep, Topology},
};
use serde_json::json;

use super::{
    describe::{
        bad_port_json, count, counts_json, counts_text, failure_json, joined, link_json, nonzero,
        or_dash, or_null, place, slow_cause, slow_link_json,
    },
    flags::{CounterArgs, Criteria, SubnetArgs},
    output::warn_about_file,
};
use crate::common::{List, Output, OutputFile, Table, warn};

/// Read every port's error counters, and find slow and inactive links
///
/// With --topology, the links of that file that are down or lead elsewhere are found too.
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    counters: CounterArgs,
    /// Save the counters for a later --baseline; it may be the same file
    #[arg(long, value_name = "FILE")]
    save_baseline: Option<OutputFile>,
    /// Report slow links, but do not fail for them
    #[arg(long)]
    allow_slow_links: bool,
    #[command(flatten)]
    subnet: SubnetArgs,
}

pub fn run(args: &Args, out: &Output) -> Result<bool> {
    let criteria = args.counters.load()?;
    args.save_baseline.iter().try_for_each(OutputFile::check)?;
    let (topology, mut client) = args.subnet.load_live()?;
    let sweep = criteria.sweep(&mut client, topology.ports())?;
    drop(client);
    warn_about_file(&topology);
    let report = Report::new(&topology, &sweep, &criteria);
    report.publish(out)?;
    if let Some(path) = &args.save_baseline {
        save_baseline(&sweep, criteria.baseline.as_ref(), path)?;
    }
    Ok(report.is_complete
        && report.bad.is_empty()
        && report.inactive.is_empty()
        && (report.slow.is_empty() || args.allow_slow_links))
}

/// What the sweep missed is kept from the baseline that was read and the one that is replaced.
fn save_baseline(sweep: &Sweep<'_>, read: Option<&Baseline>, path: &OutputFile) -> Result<()> {
    if sweep.readings().is_empty() {
        warn("no port answered, so no baseline was saved");
        return Ok(());
    }
    let replaced = path.existing().and_then(|path| Baseline::read(path).ok());
    let mut earlier: Vec<_> = read.into_iter().chain(&replaced).collect();
    earlier.sort_by_key(|baseline| Reverse(baseline.taken()));
    let mut baseline = Baseline::new(sweep);
    earlier.into_iter().for_each(|earlier| baseline.fill_from(earlier));
    path.write(|file| write!(file, "{baseline}"))
}

struct Report<'a, 't> {
    topology: &'t Topology,
    criteria: &'a Criteria,
    readings: &'a [Reading<'t>],
    bad: Vec<&'a Reading<'t>>,
    /// With a baseline: the other ports whose checked counters have risen.
    rising: Vec<&'a Reading<'t>>,
    failures: Vec<Failure<'t>>,
    is_complete: bool,
    inactive: Vec<[Port<'t>; 2]>,
    slow: Vec<SlowLink<'t>>,
    /// How many links run at a rate by choice, by that rate and the one that they support.
    limited: BTreeMap<(String, String), usize>,
}

impl<'a, 't> Report<'a, 't> {
    fn new(topology: &'t Topology, sweep: &'a Sweep<'t>, criteria: &'a Criteria) -> Self {
        let mut report = Self {
            topology,
            criteria,
            readings: sweep.readings(),
            bad: Vec::new(),
            rising: Vec::new(),
            failures: topology.failures().chain(sweep.failures().iter().cloned()).collect(),
            is_complete: topology.is_complete() && sweep.failures().is_empty(),
            inactive: topology.links().filter(|[near, _]| near.has_inactive_link()).collect(),
            slow: Vec::new(),
            limited: BTreeMap::new(),
        };
        for reading in sweep.readings() {
            if report.exceeded(reading).next().is_some() {
                report.bad.push(reading);
            } else if reading.has_baseline() && report.risen(reading).next().is_some() {
                report.rising.push(reading);
            }
        }
        for link in topology.slow_links() {
            match link.cause {
                SlowCause::Policy => {
                    let rates = (link.rate.to_string(), link.expected.to_string());
                    *report.limited.entry(rates).or_default() += 1;
                }
                _ => report.slow.push(link),
            }
        }
        report
    }

    fn exceeded(&self, reading: &Reading<'_>) -> impl Iterator<Item = Counter> {
        reading.exceeded(&self.criteria.thresholds)
    }

    fn risen(&self, reading: &Reading<'_>) -> impl Iterator<Item = Counter> {
        nonzero(reading).filter(|&counter| self.criteria.thresholds.get(counter).is_some())
    }

    fn not_in_baseline(&self) -> usize {
        self.readings.iter().filter(|reading| !reading.has_baseline()).count()
    }

    fn publish(&self, out: &Output) -> Result<()> {
        let bad_port = |reading: &&Reading<'_>| bad_port_json(reading, &self.criteria.thresholds);
        let rising_port = |reading: &&Reading<'_>| {
            let counters = json!({ "counters": counts_json(reading, self.risen(reading)) });
            joined(link_json(reading.port()), counters)
        };
        let inactive_link = |[near, far]: &[Port<'_>; 2]| {
            let states =
                json!({ "state": or_null(near.state()), "peer_state": or_null(far.state()) });
            joined(link_json(*near), states)
        };
        let baseline = self.criteria.baseline.as_ref().map(|baseline| {
            json!({
                "taken": baseline.taken().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
                "ports_missing": self.not_in_baseline(),
            })
        });
        let object = json!({
            "ports_checked": self.readings.len(),
            "complete": self.is_complete,
            "query_failures": self.failures.len(),
            "limited_links": self.limited.values().sum::<usize>(),
            "baseline": baseline,
            "warnings": self.topology.warnings(),
            "skipped_lines": self.topology.skipped_lines(),
        });
        let lists = [
            List::new("bad_ports", self.bad.iter().map(bad_port)),
            List::new("rising_ports", self.rising.iter().map(rising_port)),
            List::new("slow_links", self.slow.iter().map(slow_link_json)),
            List::new("inactive_links", self.inactive.iter().map(inactive_link)),
            List::new("failures", self.failures.iter().map(failure_json)),
        ];
        out.report_with_lists(&object, &lists, self)
    }

    fn write_counters(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let row = |reading: &Reading<'_>, counts| {
            [place(reading.port()), or_dash(reading.port().peer().map(place)), counts]
        };
        let bad = self.bad.iter().map(|bad| row(bad, counts_text(bad, self.exceeded(bad))));
        section(f, ["bad port", "cabled to", "counters"], bad)?;
        let seen: BTreeSet<_> = self.bad.iter().flat_map(|bad| self.exceeded(bad)).collect();
        section(f, ["counter", "counts"], seen.iter().map(|c| [c.name(), c.meaning()]))?;
        let rising = self.rising.iter().map(|port| row(port, counts_text(port, self.risen(port))));
        section(f, ["rising port", "cabled to", "increase, below the thresholds"], rising)
    }

    fn write_links(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slow = self.slow.iter().map(|link| {
            let [near, far] = link.ends.map(place);
            let cause = slow_cause(link).1.to_owned();
            [near, far, link.rate.to_string(), link.expected.to_string(), cause]
        });
        section(f, ["slow link", "cabled to", "rate", "could be", "why"], slow)?;
        let inactive = self.inactive.iter().map(|&[near, far]| {
            [place(near), place(far), format!("{}/{}", or_dash(near.state()), or_dash(far.state()))]
        });
        section(f, ["inactive link", "cabled to", "states"], inactive)?;
        let failures = self.failures.iter().map(|failure| {
            let subject = failure.port().map_or_else(|| failure.node().to_string(), place);
            let peer = failure.port().and_then(Port::peer);
            [subject, or_dash(peer.map(place)), failure.reason().to_owned()]
        });
        section(f, ["not checked", "cabled to", "why"], failures)
    }
}

/// A table and a blank line, or nothing if there are no rows.
fn section<const N: usize>(
    f: &mut fmt::Formatter<'_>,
    headings: [&str; N],
    rows: impl ExactSizeIterator<Item = [impl Display; N]>,
) -> fmt::Result {
    if rows.len() == 0 {
        return Ok(());
    }
    let mut table = Table::new(headings);
    rows.for_each(|row| table.row(row));
    writeln!(f, "{table}")
}

impl Display for Report<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_counters(f)?;
        self.write_links(f)?;
        for ((rate, supported), &links) in &self.limited {
            let links = count(links, "link is", "links are");
            writeln!(f, "{links} configured for {rate}, though both ends support {supported}.")?;
        }
        if let Some(baseline) = &self.criteria.baseline {
            let age = baseline.taken().elapsed().unwrap_or_default().as_secs();
            writeln!(f, "Counts are the increase since the baseline of {age} s ago.")?;
            if let missing @ 1.. = self.not_in_baseline() {
                writeln!(
                    f,
                    "It lacks {}, for which totals stand.",
                    count(missing, "port", "ports")
                )?;
            }
        }
        if !self.is_complete {
            writeln!(f, "The check is incomplete.")?;
        }
        writeln!(
            f,
            "{} checked: {} bad, {}, {}, {}.",
            count(self.readings.len(), "port", "ports"),
            self.bad.len(),
            count(self.slow.len(), "slow link", "slow links"),
            count(self.inactive.len(), "inactive link", "inactive links"),
            count(self.failures.len(), "query failure", "query failures"),
        )
    }
}
