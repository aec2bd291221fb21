//! `--op` through the endpoint.

use crate::{Run, column};

/// Every operation in every test, verified. `devices` chooses the two ends.
pub fn every_access_is_right(devices: &str, calls: &[&str]) {
    for (op, sizes, paths) in [
        ("put", "--sizes 0,3,8,100,20K", &["notice", "polled", "polled", "polled", "notice"][..]),
        ("get", "--sizes 8,20K", &["window"; 2]),
        ("fetch-add", "", &["window"]),
        ("compare-swap", "", &["window"]),
    ] {
        for (test, calls) in ["latency", "rate --window 3", "rate --window 3 --bidirectional"]
            .into_iter()
            .flat_map(|test| calls.iter().map(move |calls| (test, calls)))
        {
            let line = format!("{test} --op {op} {sizes} --calls {calls} {devices}");
            let report =
                Run::start(&format!("{line} --verify --json --warmup 2 --iters 7")).report();
            let is_ping_pong = (test, op) == ("latency", "put");
            let ends = if is_ping_pong || test.ends_with("bidirectional") { 2 } else { 1 };
            assert_eq!(report["setup"]["op"], op);
            assert_eq!(report["delivered"], 7 * ends * paths.len(), "{line}");
            assert_eq!(report["corrupt"], 0, "{line}");
            if is_ping_pong {
                assert_eq!(column(&report, "path"), paths, "{line}");
            }
        }
    }
}

#[test]
fn every_access_is_right_on_shm() {
    every_access_is_right("--device shm", &["posted", "blocking"]);
}

#[test]
fn every_access_is_right_on_a_fabric_that_loses_and_shuffles() {
    let device = "sim:loss=0.02,reorder=0.02,placement=shuffled,routing=adaptive,seed=5";
    every_access_is_right(&format!("--device {device} --ack-timeout 1ms"), &["posted"]);
}

#[test]
fn a_put_takes_half_a_round_trip_and_a_fetch_a_whole_one() {
    for (op, nanoseconds) in [("put", 5e6..6e6), ("get", 10e6..11e6), ("fetch-add", 10e6..11e6)] {
        let line = format!("latency --op {op} --json --sizes 8 --iters 9 --device sim:delay=5ms");
        let result = &Run::start(&line).report()["results"][0];
        assert!(nanoseconds.contains(&result["p50_ns"].as_f64().unwrap()), "{op}: {result}");
    }
}
