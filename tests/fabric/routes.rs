//! Traces and the check of all routes.

use eagerlink::{
    fabric::{Outcome, Tables, Topology, Trace},
    units::Lid,
};
use proptest::{collection::vec, prelude::*};

use crate::{LEAF0, LEAF1, SPINE0, SPINE1, detour, fixture, rerouted, tree};

fn trace<'t>(tables: &Tables<'t>, from: u16, to: u16) -> Trace<'t> {
    tables.trace(Lid::new(from), Lid::new(to)).unwrap()
}

fn exits(trace: &Trace<'_>) -> Vec<u8> {
    trace.hops().iter().map(|port| port.number()).collect()
}

#[test]
fn missing_routes_between_spines_are_no_fault() {
    let topology = tree();
    let report = Tables::parse(&topology, &fixture("opensm.fdbs")).unwrap().check();
    assert_eq!((report.routes, report.missing_between_spines), (55, 2));
    assert_eq!((report.loops, report.unreachable, report.longer_than_minimal), (0, 0, 0));
    assert_eq!(Vec::from_iter(report.host_pairs_by_hops), [(2, 6), (4, 24)]);
    for load in report.loads {
        let to_host = load.port.peer().unwrap().node().is_host();
        assert_eq!(load.host_pairs, if to_host { 5 } else { 4 }, "{}", load.port);
    }
}

#[test]
fn a_spine_without_a_route_to_a_host_or_a_leaf_is_counted_as_unreachable() {
    let topology = tree();
    let report =
        Tables::parse(&topology, &rerouted(&[(SPINE1, 6, 255), (SPINE1, 3, 255)])).unwrap().check();
    assert_eq!((report.unreachable, report.broken_host_pairs), (2, 0));
}

#[test]
fn hops_follow_the_hosts_own_lid_and_not_its_leafs_or_the_files_count() {
    let topology = tree();
    assert!(detour().lines().nth(9).unwrap().starts_with("0x0008 : 004  : 03   : yes"));
    let tables = Tables::parse(&topology, &detour()).unwrap();
    assert_eq!(exits(&trace(&tables, 2, 3)), [3, 2]);
    let long = trace(&tables, 2, 8);
    assert_eq!((exits(&long), long.minimal_hops()), (vec![4, 3, 3, 2, 2], Some(3)));
    assert_eq!(tables.check().longer_than_minimal, 2);

    let mut written = Vec::new();
    tables.write_fdbs(&mut written).unwrap();
    let row = String::from_utf8(written).unwrap().lines().nth(9).unwrap().to_owned();
    assert_eq!(row, "0x0008 : 004  : 05   : No 3 hop path possible via port 3!");
}

#[test]
fn each_way_for_a_route_to_fail_is_named_with_its_node() {
    let topology = tree();
    for (change, outcome, node) in [
        ((SPINE0, 6, 1), "Loop", "leaf000"),
        ((SPINE0, 6, 255), "NoRoute", "spine000"),
        ((SPINE0, 6, 5), "NoLink { port: 5 }", "spine000"),
        ((LEAF0, 6, 200), "NoLink { port: 200 }", "leaf000"),
        ((SPINE0, 6, 0), "WrongNode", "spine000"),
        ((LEAF1, 6, 2), "WrongNode", "host0003"),
    ] {
        let route = trace(&Tables::parse(&topology, &rerouted(&[change])).unwrap(), 1, 6);
        let found = format!("{:?}", route.outcome());
        assert_eq!((&*found, route.last_node().description()), (outcome, node));
    }
}

#[test]
fn a_link_that_is_not_active_carries_nothing() {
    let list = fixture("opensm-subnet.lst");
    let deactivate = |line: &str| match line.contains("{spine000}") && line.contains("{leaf001}") {
        true => line.replace("LOG=ACT", "LOG=INI") + "\n",
        false => line.to_owned() + "\n",
    };
    let topology: Topology = list.lines().map(deactivate).collect::<String>().parse().unwrap();
    let route = trace(&Tables::parse(&topology, &fixture("opensm.fdbs")).unwrap(), 1, 6);
    assert!(matches!(route.outcome(), Outcome::InactiveLink { port: 2, .. }));
    assert_eq!(route.minimal_hops(), Some(4));
}

#[test]
fn a_trace_needs_a_source_but_no_destination() {
    let topology = tree();
    let tables = Tables::parse(&topology, &fixture("opensm.fdbs")).unwrap();
    assert_eq!(trace(&tables, 1, 99).outcome(), Outcome::NoRoute);
    assert_eq!(
        (exits(&trace(&tables, 4, 4)), trace(&tables, 4, 4).outcome()),
        (vec![], Outcome::Delivered)
    );
    for (from, to) in [(99, 1), (0, 1), (1, 0), (1, 0xc000)] {
        assert!(tables.trace(Lid::new(from), Lid::new(to)).is_err());
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_check_agrees_with_tracing_every_route_by_itself(
        changes in vec((0..5_usize, prop::sample::select(vec![1, 3, 6, 8, 11]), 0..6_u8), 0..25),
    ) {
        let topology = tree();
        let tables = Tables::parse(&topology, &rerouted(&changes)).unwrap();
        let report = tables.check();
        let all = |sources: &'static [u16], lids: &'static [u16]| -> Vec<_> {
            let pairs = sources.iter().flat_map(|from| lids.iter().map(move |to| (*from, *to)));
            pairs.map(|(from, to)| trace(&tables, from, to)).collect()
        };
        let arrives = |route: &&Trace<'_>| route.outcome() == Outcome::Delivered;

        let routes = all(&[2, 3, 5, 7, 9], &[1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]);
        let loops = routes.iter().filter(|route| route.outcome() == Outcome::Loop).count();
        let arrived = routes.iter().filter(arrives);
        let long = arrived.clone().filter(|route| Some(route.hops().len()) > route.minimal_hops());
        let expected = [loops, long.count(), 55 - 2 - loops - arrived.count()].map(|n| n as u64);
        prop_assert_eq!([report.loops, report.longer_than_minimal, report.unreachable], expected);

        let pairs = all(&[1, 4, 6, 8, 10, 11], &[1, 4, 6, 8, 10, 11]);
        prop_assert_eq!(report.broken_host_pairs, 36 - pairs.iter().filter(arrives).count() as u64);
        for load in report.loads {
            let users = pairs.iter().filter(arrives).filter(|route| route.hops().contains(&load.port));
            prop_assert_eq!(load.host_pairs, users.count() as u64);
        }
    }
}
