//! What holds for any topology and tables, whether they came from files or from datagrams.

use std::collections::{BTreeSet, HashSet};

use eagerlink::{
    fabric::{NodeKind, Outcome, Port, Tables, Topology, Trace},
    units::Lid,
};

use crate::{accepted, assert_printable};

/// Above this many routes, they are not traced one by one.
const TRACED_ROUTES: u64 = 600;
/// `opensm.fdbs` has a row for each switch and each LID up to the highest.
const WRITTEN_ROWS: usize = 2000;

/// Cables lead both ways, names are printable, and the topology survives its own file format.
pub fn check_topology(topology: &Topology) {
    topology.nodes().for_each(|node| assert_printable(&node));
    topology.warnings().iter().for_each(assert_printable);
    topology.failures().for_each(|failure| assert_printable(&failure));
    for port in topology.ports() {
        assert!(port.peer().is_none_or(|peer| peer != port && peer.peer() == Some(port)));
        assert!(port.lmc() <= 7);
    }
    for slow in topology.slow_links() {
        assert!(slow.rate != slow.expected && slow.ends[0].peer() == Some(slow.ends[1]));
    }
    if topology.links().next().is_none() {
        return;
    }
    let file = topology.to_string();
    let again: Topology = file.parse().unwrap_or_else(|error| panic!("{error}\n{file}"));
    assert_eq!(again.nodes().len(), topology.nodes().len(), "{file}");
    assert_eq!(cables(&again), cables(topology), "{file}");
    assert!(topology.is_complete() || !again.is_complete(), "{file}");
}

fn cables(topology: &Topology) -> BTreeSet<[(u64, u8, Option<Lid>); 2]> {
    let end = |port: Port<'_>| (port.node().guid(), port.number(), port.lid());
    let sorted = |[a, b]: [_; 2]| if a < b { [a, b] } else { [b, a] };
    topology.links().map(|ends| sorted(ends.map(end))).collect()
}

/// The check of all routes at once agrees with tracing each, and tables survive being written.
pub fn check_tables(topology: &Topology, tables: &Tables<'_>) {
    let report = tables.check();
    for example in &report.examples {
        check_trace(example);
        let is_detour = Some(example.hops().len()) > example.minimal_hops();
        assert!(example.outcome() != Outcome::Delivered || is_detour, "{example:?}");
    }
    let switches: Vec<_> = topology.nodes().filter_map(|node| node.port(0)).collect();
    let adapters = topology.ports().filter(|port| port.node().kind() != NodeKind::Switch);
    let bases = switches.iter().copied().chain(adapters).filter_map(Port::lid);
    // Some formats leave the LMC to be inferred, so every LID that a port could have is tried.
    let candidates: BTreeSet<_> = bases.flat_map(|lid| lid.get()..lid.get() + 128).collect();
    let top = candidates.last().copied().unwrap_or(0);

    // A switch is traced from by its LID, which must be its own.
    let starts: Option<Vec<Lid>> = (switches.iter())
        .map(|&own| own.lid().filter(|&lid| tables.trace(lid, lid).unwrap().source() == own))
        .collect();
    if let Some(starts) = starts.filter(|_| report.routes <= TRACED_ROUTES) {
        let lids = candidates.into_iter().map(Lid::new);
        let assigned = lids.filter(|&lid| tables.trace(lid, lid).is_ok());
        let (mut routes, mut loops, mut lost, mut detours, mut unchecked) = (0, 0, 0, 0, 0);
        for (from, to) in assigned.flat_map(|to| starts.iter().map(move |&from| (from, to))) {
            let trace = tables.trace(from, to).unwrap();
            check_trace(&trace);
            routes += 1;
            match trace.outcome() {
                Outcome::Delivered if Some(trace.hops().len()) == trace.minimal_hops() => {}
                Outcome::Delivered => detours += 1,
                Outcome::Loop => loops += 1,
                Outcome::Unknown => unchecked += 1,
                _ => lost += 1,
            }
        }
        let reported_lost = report.unreachable + report.missing_between_spines;
        assert_eq!(
            (report.routes, report.loops, reported_lost, report.longer_than_minimal),
            (routes, loops, lost, detours)
        );
        assert_eq!(report.unchecked, unchecked);
    }

    let mut file = Vec::new();
    if report.routes > 0
        && switches.len() * usize::from(top) <= WRITTEN_ROWS
        && accepted(tables.write_fdbs(&mut file)).is_some()
    {
        let file = String::from_utf8(file).unwrap();
        let again = Tables::parse(topology, &file).unwrap_or_else(|why| panic!("{why}\n{file}"));
        let again = again.check();
        if again.routes == report.routes {
            assert_eq!((again.loops, again.unreachable), (report.loops, report.unreachable));
        }
    }
}

/// A trace is a walk along cables, which takes none twice.
fn check_trace(trace: &Trace<'_>) {
    let (mut at, mut taken) = (trace.source().node(), HashSet::new());
    for &exit in trace.hops() {
        assert!(exit.node() == at && taken.insert(exit), "{trace:?}");
        at = exit.peer().unwrap().node();
    }
    if trace.outcome() == Outcome::Delivered {
        assert_eq!(trace.destination().map(Port::node), Some(at));
        assert!(trace.minimal_hops().is_some_and(|least| least <= trace.hops().len()), "{trace:?}");
    }
}
