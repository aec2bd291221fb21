//! What discovery, sweeps and live tables make of a subnet with faults.

use super::{
    agents::{Mad, Subnet},
    wire::{Event, after, faithful, scripted},
};
use crate::{
    fabric::{
        Baseline, Client, Counter, Outcome, SlowCause, Sweep, Thresholds, Topology,
        mad::{Data, PortInfo},
    },
    units::Lid,
};

fn bad_ports(sweep: &Sweep<'_>) -> Vec<String> {
    let thresholds = Thresholds::default();
    let bad = sweep.readings().iter().filter(|port| port.exceeded(&thresholds).next().is_some());
    bad.map(|reading| reading.port().to_string()).collect()
}

fn discover(subnet: &Subnet) -> Topology {
    faithful(subnet).0.discover().unwrap()
}

#[test]
fn an_adapters_port_in_another_subnet_is_neither_asked_nor_blamed() {
    let subnet = Subnet::new();
    let topology = discover(&subnet);
    let (mut client, log) = faithful(&subnet);
    let sweep = client.sweep(topology.ports()).unwrap();
    assert_eq!((sweep.readings().len(), sweep.failures().len()), (2 * 36 + 3, 0));
    assert_eq!(bad_ports(&sweep), [""; 0]);
    let log = log.lock();
    let asked = log.sent.iter().filter(|(lid, _)| *lid == 3).map(|(_, mad)| mad[65]);
    assert_eq!(asked.collect::<Vec<_>>(), [1]);
}

#[test]
fn the_lid_of_a_port_in_another_subnet_is_not_used() {
    let (mut client, _) = faithful(&Subnet::new());
    let adapter = client.inspect_lid(Lid::new(3)).unwrap();
    let other_port = adapter.nodes().next().unwrap().port(2).unwrap();
    assert_eq!(other_port.lid(), Some(Lid::new(5)));
    let sweep = client.sweep([other_port]).unwrap();
    assert_eq!(sweep.failures()[0].reason(), "it is not in this subnet");
}

#[test]
fn reaching_a_threshold_counts() {
    let mut subnet = Subnet::new();
    subnet.0[1].ports[1].symbol_errors = 9;
    subnet.0[1].ports[2].symbol_errors = 10;
    let topology = discover(&subnet);
    assert_eq!(bad_ports(&faithful(&subnet).0.sweep(topology.ports()).unwrap()), ["node1 port 2"]);
}

#[test]
fn a_baseline_hides_old_errors_but_not_cleared_or_saturated_counters() {
    let mut subnet = Subnet::new();
    let topology = discover(&subnet);
    let mut sweep_with = |counts: [u16; 4]| {
        subnet.0[1].ports[1..].iter_mut().zip(counts).for_each(|(port, n)| port.symbol_errors = n);
        faithful(&subnet).0.sweep(topology.ports()).unwrap()
    };
    let baseline = Baseline::new(&sweep_with([500, 500, 500, u16::MAX]));
    let baseline = baseline.to_string().parse().unwrap();
    let sweep = sweep_with([509, 510, 20, u16::MAX]).since(&baseline).unwrap();
    let counts = sweep.readings()[1..5].iter().map(|port| port.count(Counter::SymbolErrorCounter));
    assert_eq!(counts.collect::<Vec<_>>(), [9, 10, 20, 0]);
    assert_eq!(bad_ports(&sweep), ["node1 port 2", "node1 port 3", "node1 port 4"]);
}

#[test]
fn a_saturated_counter_is_read_in_64_bits_where_the_agent_has_them() {
    let mut subnet = Subnet::new();
    let topology = discover(&subnet);
    subnet.0[1].has_wide_errors = true;
    let mut sweep_with = |counts: [u64; 4]| {
        for ((node, port), count) in [(1, 1), (1, 2), (1, 3), (3, 1)].into_iter().zip(counts) {
            let port = &mut subnet.0[node].ports[port];
            (port.symbol_errors, port.wide_symbol_errors) = (u16::MAX, count);
        }
        faithful(&subnet).0.sweep(topology.ports()).unwrap()
    };
    let baseline = Baseline::new(&sweep_with([1 << 40, 1 << 40, 7, 1 << 40]));
    let sweep = sweep_with([1 << 40, (1 << 40) + 25, 7, 1 << 40]);
    let sweep = sweep.since(&baseline.to_string().parse().unwrap()).unwrap();
    assert_eq!(sweep.readings()[2].count(Counter::SymbolErrorCounter), 25);
    // The last two stay saturated: one was cleared apart, and node 3 does not vouch for the field.
    assert_eq!(bad_ports(&sweep), ["node1 port 2", "node1 port 3", "node3 port 1"]);
}

#[test]
fn fdr10_is_told_from_qdr_on_the_chips_that_have_it_whoever_sold_them() {
    for (ids, rate) in [
        ((0x2c9, 0xc738), "4xFDR10"),
        ((0x8f1, 0xc738), "4xFDR10"),
        ((0x119f, 0x1b02), "4xFDR10"),
        ((0x1175, 0x7320), "4xQDR"),
    ] {
        let mut subnet = Subnet::new();
        subnet.0[1].ids = ids;
        let port = &mut subnet.0[1].ports[3];
        (port.speeds, port.fdr10) = ([0; 3], true);
        let topology = discover(&subnet);
        let port = topology.nodes().nth(1).unwrap().port(3).unwrap();
        assert_eq!(port.rate().unwrap().to_string(), rate, "{ids:x?}");
    }
}

#[test]
fn a_baseline_of_another_subnet_is_refused() {
    let topology = discover(&Subnet::new());
    let sweep = faithful(&Subnet::new()).0.sweep(topology.ports()).unwrap();
    let foreign = "eagerlink-counter-baseline 1\ntaken 0\ncolumns guid port\n0x9 1\nend 1";
    let error = sweep.since(&foreign.parse().unwrap()).unwrap_err();
    assert!(error.to_string().contains("another subnet"));
}

#[test]
fn slow_links_are_told_apart_by_cause() {
    let slow = |change: fn(&mut Subnet)| {
        let mut subnet = Subnet::new();
        change(&mut subnet);
        let topology = discover(&subnet);
        let links = topology.slow_links().into_iter();
        links
            .map(|link| (link.cause, format!("{} {}", link.rate, link.expected)))
            .collect::<Vec<_>>()
    };
    fn trunk(subnet: &mut Subnet, widths: [u8; 3], speeds: [u8; 3]) {
        for (node, port) in [(1, 3), (3, 1)] {
            let port = &mut subnet.0[node].ports[port];
            (port.widths, port.speeds) = (widths, speeds);
        }
    }
    let one = |cause, rates: &str| vec![(cause, rates.to_owned())];
    assert_eq!(slow(|_| {}), []);
    assert_eq!(slow(|s| trunk(s, [3, 3, 1], [3, 3, 2])), one(SlowCause::Training, "1xEDR 4xEDR"));
    assert_eq!(slow(|s| trunk(s, [3, 3, 2], [3, 3, 0])), one(SlowCause::Training, "4xQDR 4xEDR"));
    assert_eq!(
        slow(|s| trunk(s, [3, 3, 2], [1, 3, 1])),
        one(SlowCause::Configuration, "4xFDR 4xEDR")
    );
    assert_eq!(slow(|s| trunk(s, [3, 3, 2], [3, 7, 2])), one(SlowCause::Policy, "4xEDR 4xHDR"));
    // An older adapter runs as fast as it can.
    let older_adapter = |subnet: &mut Subnet| {
        subnet.0[4].ports[1].speeds = [1, 1, 1];
        subnet.0[3].ports[2].speeds = [3, 3, 1];
    };
    assert_eq!(slow(older_adapter), []);
}

#[test]
fn speed_fields_count_only_where_the_capability_masks_vouch_for_them() {
    let mut port: Data = [0; _];
    (port[31], port[32], port[35], port[56], port[62]) = (2, 0x74, 0x47, 0x28, 0x88);
    let rate = |mask: u8, second_mask: u8| {
        let mut port0: Data = [0; _];
        (port0[22], port0[60]) = (mask, second_mask);
        PortInfo::decode(&port, Some(&port0)).rate.unwrap().to_string()
    };
    assert_eq!(
        [rate(0, 8), rate(0x40, 8), rate(0xc0, 0), rate(0xc0, 8)],
        ["4xQDR", "4xNDR", "4xNDR", "4xXDR"]
    );
    assert_eq!(PortInfo::decode(&port, None).rate.unwrap().to_string(), "4x");
}

#[test]
fn a_silent_neighbour_is_reported_at_the_port_before_it() {
    let subnet = Subnet::new();
    let routes = subnet.clone();
    let script = move |lid, reply: &Mad| match routes.destination(lid, reply) {
        Some((3, _)) => vec![Event::KernelTimeout],
        _ => vec![after(1, reply)],
    };
    let topology = scripted(Client::builder(), &subnet, script).0.discover().unwrap();
    assert_eq!((topology.nodes().len(), topology.is_complete()), (3, false));
    let failures: Vec<_> = topology.failures().map(|failure| failure.to_string()).collect();
    assert_eq!(failures.len(), 1);
    assert!(failures[0].starts_with("node1 port 3: the link is up, but the NodeInfo query to"));
    assert!(!topology.to_string().parse::<Topology>().unwrap().is_complete());
}

#[test]
fn two_nodes_with_one_guid_are_reported() {
    let mut subnet = Subnet::new();
    subnet.0[4].guid = subnet.0[0].guid;
    let topology = discover(&subnet);
    let failure = topology.failures().next().unwrap().to_string();
    assert!(failure.starts_with("node3 port 2") && failure.ends_with("as another node does"));
}

#[test]
fn a_cable_between_two_ports_of_one_switch_is_one_link() {
    let mut subnet = Subnet::new();
    subnet.cable((1, 8), (1, 9));
    let topology = discover(&subnet);
    assert_eq!((topology.nodes().len(), topology.links().count()), (5, 5));
    assert!(topology.is_complete());
}

#[test]
fn two_ports_with_one_lid_are_not_counted_as_clean() {
    let mut subnet = Subnet::new();
    subnet.0[4].ports[1].lid = 3;
    let topology = discover(&subnet);
    assert_eq!(topology.warnings(), ["LID 3 belongs to both node2 port 1 and node4 port 1"]);
    assert_eq!(faithful(&subnet).0.sweep(topology.ports()).unwrap().failures().len(), 2);
}

#[test]
fn a_saved_topology_whose_lids_have_moved_blames_nobody() {
    let mut subnet = Subnet::new();
    let saved: Topology = discover(&subnet).to_string().parse().unwrap();
    (subnet.0[2].ports[1].lid, subnet.0[4].ports[1].lid) = (5, 3);
    subnet.0[4].ports[1].symbol_errors = 50;
    let sweep = faithful(&subnet).0.sweep(saved.ports()).unwrap();
    assert_eq!((bad_ports(&sweep).len(), sweep.readings().len()), (0, 2 * 36 + 1));
    assert!(sweep.failures().iter().all(|failure| failure.reason().ends_with("out of date")));
}

#[test]
fn a_description_cannot_steer_a_terminal_or_break_the_saved_topology() {
    let mut subnet = Subnet::new();
    subnet.0[4].description = b"\x1b[2J\"a\"\n\xff lid 9 #\0hidden".to_vec();
    let topology = discover(&subnet);
    let description = |topology: &Topology| {
        topology.port_with_lid(Lid::new(5)).unwrap().node().description().to_owned()
    };
    assert_eq!(description(&topology), " [2J\"a\" \u{fffd} lid 9 #");
    assert_eq!(description(&topology.to_string().parse().unwrap()), " [2J'a' \u{fffd} lid 9 #");
}

#[test]
fn entries_above_a_switchs_top_lid_are_no_routes() {
    let mut subnet = Subnet::new();
    subnet.0[3].top_lid = 4;
    let topology = discover(&subnet);
    let tables = faithful(&subnet).0.tables(&topology).unwrap();
    let trace = tables.trace(Lid::new(1), Lid::new(5)).unwrap();
    assert_eq!((trace.outcome(), trace.last_node().description()), (Outcome::NoRoute, "node3"));
}

#[test]
fn a_table_that_could_not_be_read_leaves_routes_unchecked() {
    let subnet = Subnet::new();
    let topology = discover(&subnet);
    let script = |_, reply: &Mad| match (reply[17], reply[7]) {
        (0x19, 2) => vec![Event::KernelTimeout],
        _ => vec![after(1, reply)],
    };
    let tables = scripted(Client::builder(), &subnet, script).0.tables(&topology).unwrap();
    let report = tables.check();
    assert_eq!((report.unchecked, report.unreachable, tables.failures().len()), (5, 0, 1));
    assert!(tables.write_fdbs(Vec::new()).is_err());
}

#[test]
fn a_port_with_two_planes_is_swept_and_inspected_where_no_lid_routed_query_arrives() {
    let mut subnet = Subnet::new();
    (subnet.0[2].has_planes, subnet.0[2].ports[2].lid) = (true, 3);
    subnet.cable((2, 2), (3, 5));
    let saved: Topology = discover(&subnet).to_string().parse().unwrap();
    let script = |_, reply: &Mad| match reply[1] {
        0x01 => vec![Event::KernelTimeout],
        _ => vec![after(1, reply)],
    };
    let (mut client, _) = scripted(Client::builder(), &subnet, script);
    let live = client.verify(&saved).unwrap();
    assert!(live.is_complete() && live.warnings().is_empty(), "{:?}", live.warnings());
    let sweep = client.sweep(live.ports()).unwrap();
    assert_eq!((bad_ports(&sweep), sweep.failures().len()), (vec!["node2 port 2".into()], 0));
    let adapter = client.inspect_lid(Lid::new(3)).unwrap();
    assert_eq!(adapter.nodes().next().unwrap().description(), "node2");
}

#[test]
fn a_cable_that_has_moved_since_the_topology_was_saved_is_a_failure() {
    let mut subnet = Subnet::new();
    let saved = discover(&subnet);
    subnet.cable((1, 2), (4, 1));
    subnet.cable((3, 2), (2, 1));
    let live = faithful(&subnet).0.verify(&saved).unwrap();
    let failures: Vec<_> = live.failures().map(|failure| failure.to_string()).collect();
    assert_eq!(failures.len(), 2);
    assert!(failures[0].ends_with("cabled to node2 port 1, and it leads to node4 port 1"));
    subnet.0.iter_mut().for_each(|node| node.guid += 0x1000);
    assert!(faithful(&subnet).0.verify(&saved).unwrap_err().to_string().contains("another subnet"));
}

#[test]
fn a_new_baseline_keeps_a_wide_total_that_was_seen_only_as_saturated() {
    let mut subnet = Subnet::new();
    let topology = discover(&subnet);
    let port = &mut subnet.0[1].ports[1];
    (port.symbol_errors, port.wide_symbol_errors) = (u16::MAX, 1 << 40);
    let [earlier, mut later] = [true, false].map(|is_read| {
        subnet.0[1].has_wide_errors = is_read;
        Baseline::new(&faithful(&subnet).0.sweep(topology.ports()).unwrap())
    });
    later.fill_from(&earlier);
    assert!(later.to_string().contains(&format!(" 1 {} ", 1_u64 << 40)));
}
