//! On this rig Soft-RoCE does place the last byte last, so a file may vouch for it.

use std::fs;

use crate::{Run, column};

const GUARANTEE: &str = "[rxe]\nvendor_id = 0xffffff\nvendor_part_id = 0\nuse_eager_rdma = 1\n\
                         in_order_placement = guaranteed\n";

/// The sizes include those that tear on the default rig.
const WORK: &str = "--verify --json --sizes 24,64,256,2K --warmup 100 --iters 100";

#[test]
#[ignore = "needs the Soft-RoCE VM with --in-order: run scripts/test"]
fn a_guarantee_opens_the_ring_and_no_byte_is_wrong() {
    for test in [
        "latency --calls posted --any-source",
        "rate --calls posted --any-source",
        "latency --calls blocking",
    ] {
        let line = format!("{test} --device rxe0 --peer-device rxe1 --params test.ini {WORK}");
        let report = Run::start_with(GUARANTEE, &line).report();
        assert_eq!(column(&report, "path"), ["eager-rdma"; 4], "{test}");
        assert_eq!(report["corrupt"], 0);
    }
}

#[test]
#[ignore = "needs the Soft-RoCE VM with --in-order: run scripts/test"]
fn a_ring_in_one_direction_only_works() {
    let line = "latency --device rxe1 --params test.ini --listen 127.0.0.1:0";
    let listener = Run::start_with(GUARANTEE, line);
    let line = format!("latency --device rxe0 --connect {} {WORK}", listener.address());
    let report = Run::start(&line).report();
    assert_eq!(column(&report, "path"), ["eager-rdma"; 4]);
    assert_eq!(column(&report, "return_path"), ["send-recv"; 4]);
    assert_eq!(report["corrupt"], 0);
    listener.exits(0);
}

#[test]
#[ignore = "needs the Soft-RoCE VM with --in-order: run scripts/test"]
fn a_round_trip_puts_one_write_and_one_acknowledgement_on_the_wire_each_way() {
    let sent = || {
        let counter =
            fs::read_to_string("/sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts");
        counter.unwrap().trim().parse::<f64>().unwrap()
    };
    let packets = |round_trips| {
        let before = sent();
        let line = format!(
            "latency --device rxe0 --peer-device rxe1 --params test.ini --sizes 8 --warmup 100 \
             --iters {round_trips}"
        );
        Run::start_with(GUARANTEE, &line).exits(0);
        sent() - before
    };
    // The difference leaves out connecting and warming up.
    let each = (packets(1100) - packets(100)) / 1000.0;
    println!("{each} packets from one end in a round trip");
    assert!((1.0..2.25).contains(&each), "{each}");
}
