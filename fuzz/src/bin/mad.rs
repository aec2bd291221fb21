//! Discovery, a counter sweep and the reading of tables, with every reply cut from the input.
#![no_main]

#[path = "../../../src/fabric/tests/agents.rs"]
#[allow(dead_code)]
mod agents;

use std::sync::mpsc;

use eagerlink::fabric::{Baseline, Client, Counter, fuzz};
use eagerlink_fuzz::{assert_printable, sow, subnet};

libfuzzer_sys::fuzz_target!(init: sow(seeds), |input: &[u8]| survey(fuzz::playback(input)));

fn survey(mut client: Client) {
    let Ok(topology) = client.discover().inspect_err(assert_printable) else { return };
    subnet::check_topology(&topology);

    let sweep = client.sweep(topology.ports()).unwrap();
    sweep.failures().iter().for_each(assert_printable);
    let baseline = Baseline::new(&sweep);
    assert_eq!(baseline.to_string().parse::<Baseline>().unwrap(), baseline);
    if let Ok(sweep) = sweep.since(&baseline) {
        for reading in sweep.readings() {
            assert!(Counter::ALL.iter().all(|&it| reading.count(it) <= reading.total(it)));
        }
    }

    let tables = client.tables(&topology).unwrap();
    tables.failures().iter().for_each(assert_printable);
    subnet::check_tables(&topology, &tables);
}

/// What the tests' subnet answers, with its switches cut down to keep the input short.
fn seeds() -> Vec<Vec<u8>> {
    let mut subnet = agents::Subnet::new();
    subnet.0.iter_mut().for_each(|node| node.ports.truncate(4));
    let mut exotic = subnet.clone();
    for node in &mut exotic.0 {
        (node.has_wide_errors, node.ids) = (true, (0x2c9, 0xc738));
        for port in &mut node.ports {
            (port.symbol_errors, port.wide_symbol_errors) = (u16::MAX, 1 << 20);
            (port.speeds, port.fdr10) = ([0; 3], true);
        }
    }
    vec![replies_of(subnet), replies_of(exotic)]
}

fn replies_of(subnet: agents::Subnet) -> Vec<u8> {
    let (record, recorded) = mpsc::channel();
    survey(fuzz::answered_by(move |lid, request| {
        let reply = subnet.answer(lid, request).expect("every node answers");
        record.send([&[0], &reply[fuzz::attribute(request)]].concat()).unwrap();
        Some(reply.to_vec())
    }));
    recorded.into_iter().flatten().collect()
}
