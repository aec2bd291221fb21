//! A job with one rank on each of the VM's two Soft-RoCE devices.

use std::{env, fs, process::Command};

use crate::{
    jobs::{Jobs, assert_netpipe_passed, netpipe, sent_by},
    support::run,
};

const DEVICES: [&str; 2] = ["rxe0", "rxe1"];

/// Returns how many messages each rank sent by the eager ring.
pub fn netpipe_between_devices(mut mpirun: Command) -> Vec<u64> {
    let largest = env::var("NETPIPE_BYTES").map_or(512 << 10, |bytes| bytes.parse().unwrap());
    let ranks = DEVICES.map(|device| {
        let start = ["-np", "1", "env", &format!("EAGERLINK_DEVICE={device}")].map(String::from);
        [start.to_vec(), netpipe(largest)].concat()
    });
    let before = DEVICES.map(packets_sent);
    let output = run(mpirun.args(ranks.join(&":".to_owned())));
    assert_netpipe_passed(&output, largest);

    for (rank, device) in DEVICES.into_iter().enumerate() {
        assert!(output.contains(&format!("rank {rank}: on {device},")), "{output}");
        let packets = packets_sent(device) - before[rank];
        println!("{device} sent {packets} packets");
        // Each way, the longest message alone goes three times, in packets of 4 KiB at most.
        assert!(packets > 3 * largest / 4096, "{device} sent only {packets} packets");
    }
    sent_by(&output, 2, "eager-rdma")
}

fn packets_sent(device: &str) -> usize {
    let counter = format!("/sys/class/infiniband/{device}/ports/1/hw_counters/sent_pkts");
    fs::read_to_string(counter).expect("the Soft-RoCE VM has this").trim().parse().unwrap()
}

#[test]
#[ignore = "needs the Soft-RoCE VM and a release build: run scripts/test"]
fn netpipe_crosses_from_rxe0_to_rxe1_with_the_ring_shut() {
    assert_eq!(netpipe_between_devices(Jobs::new().mpirun()), [0, 0]);
}
