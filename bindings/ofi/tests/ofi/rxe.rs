//! A job with one rank on each of the VM's two Soft-RoCE devices.

use std::{env, fs, process::Command};

use crate::{
    jobs::{Jobs, Mpi, assert_checks_passed, assert_netpipe_passed, netpipe, sent_by},
    support::run,
};

const DEVICES: [&str; 2] = ["rxe0", "rxe1"];

/// Runs `program` with a rank on each device, each of which must send more than `least_bytes`.
fn between_devices(mut mpirun: Command, program: &[String], least_bytes: usize) -> String {
    let ranks = DEVICES.map(|device| {
        let start = ["-np", "1", "env", &format!("EAGERLINK_DEVICE={device}")].map(String::from);
        [&start, program].concat()
    });
    let before = DEVICES.map(packets_sent);
    let output = run(mpirun.args(ranks.join(&":".to_owned())));
    for (rank, device) in DEVICES.into_iter().enumerate() {
        assert!(output.contains(&format!("rank {rank}: on {device},")), "{output}");
        let packets = packets_sent(device) - before[rank];
        println!("{device} sent {packets} packets");
        // A packet has 4 KiB at most.
        assert!(packets > least_bytes / 4096, "{device} sent only {packets} packets");
    }
    output
}

/// Returns how many messages each rank sent by the eager ring.
pub fn netpipe_between_devices(mpirun: Command) -> Vec<u64> {
    let largest = env::var("NETPIPE_BYTES").map_or(512 << 10, |bytes| bytes.parse().unwrap());
    // Each way, the longest message alone goes three times.
    let output = between_devices(mpirun, &netpipe(largest), 3 * largest);
    assert_netpipe_passed(&output, largest);
    sent_by(&output, 2, "eager-rdma")
}

fn packets_sent(device: &str) -> usize {
    let counter = format!("/sys/class/infiniband/{device}/ports/1/hw_counters/sent_pkts");
    fs::read_to_string(counter).expect("the Soft-RoCE VM has this").trim().parse().unwrap()
}

#[test]
#[ignore = "needs the Soft-RoCE VM and a release build: run scripts/test"]
fn netpipe_crosses_from_rxe0_to_rxe1_with_the_ring_shut() {
    assert_eq!(netpipe_between_devices(Jobs::new().mpirun(Mpi::OpenMpi4)), [0, 0]);
}

#[test]
#[ignore = "needs the Soft-RoCE VM, Open MPI 5, MPICH and a release build: run scripts/test"]
fn every_kind_of_window_crosses_from_rxe0_to_rxe1_under_open_mpi_5_and_mpich() {
    for mpi in [Mpi::OpenMpi5, Mpi::Mpich5] {
        let jobs = Jobs::new();
        let program = [jobs.compile_for(mpi, "windows").display().to_string()];
        // Each rank puts 400 kB twice, and is asked for it twice, on at least two windows.
        let output = between_devices(jobs.mpirun(mpi), &program, 8 * 400_000);
        assert_checks_passed(&output, 4);
    }
}
