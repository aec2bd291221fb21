//! Runs on the simulated fabric, where the placement order is ours to choose.

use crate::{CALLS, Run, assert_mentions, column};

const CONNECTX: &str = "latency --verify --json --sizes 8,2K --iters 100 --warmup 50 \
                        --device sim:vendor=0x2c9,part=4123";

#[test]
fn ordered_placement_opens_the_ring() {
    let report = Run::start(&format!("{CONNECTX},placement=ordered")).report();
    assert_eq!(column(&report, "path"), ["eager-rdma"; 2]);
    assert_eq!((&report["simulated"], &report["corrupt"]), (&true.into(), &0.into()));
}

#[test]
fn every_test_runs_on_one_thread_whatever_the_calls() {
    for (test, delivered) in [("latency", 20), ("rate", 10), ("alltoall --ranks 3", 60)] {
        for calls in CALLS {
            let line =
                format!("{test} {calls} --device sim --verify --json --sizes 8,100K --iters 5");
            let report = Run::start(&line).report();
            assert_eq!((&report["delivered"], &report["corrupt"]), (&delivered.into(), &0.into()));
        }
    }
}

#[test]
fn shuffled_placement_shuts_the_ring_because_of_the_query() {
    let report = Run::start(&format!("{CONNECTX},placement=shuffled")).report();
    assert_eq!(column(&report, "path"), ["send-recv"; 2]);
    assert_mentions(&report["reason"], &["query"]);
    assert_eq!((&report["delivered"], &report["corrupt"]), (&400.into(), &0.into()));
}

#[test]
fn verify_catches_a_file_that_falsely_vouches_for_the_device() {
    let lie = "[lie]\nvendor_id = 0x2c9\nvendor_part_id = 4123\nin_order_placement = guaranteed\n\
               in_order_hosts = x86_64, aarch64\n";
    let flags = "--verify --json --sizes 2K --iters 100 --params test.ini \
                 --device sim:vendor=0x2c9,part=4123,placement=shuffled,query=absent";
    let run = Run::start_with(lie, &format!("rate {flags}")).exits(1);
    assert_mentions(run.read("err"), &["corrupt"]);
    assert!(run.json()["corrupt"].as_u64().unwrap() > 0);
    // With rings both ways the endpoint's own packets tear too, and it may notice first.
    Run::start_with(lie, &format!("latency {flags}")).exits(1);
}

#[test]
fn times_come_from_the_virtual_clock_and_repeat_with_the_seed() {
    let text = |device| {
        Run::start(&format!("latency --sizes 8 --iters 20 --device {device}")).exits(0).read("out")
    };
    assert_mentions(text("sim"), &["(simulated)"]);
    assert_eq!(text("sim:reorder=0.2,seed=3"), text("sim:reorder=0.2,seed=3"));
    let report = Run::start("latency --json --sizes 8 --iters 20 --device sim:delay=5ms").report();
    assert!((5e6..6e6).contains(&report["results"][0]["p50_ns"].as_f64().unwrap()), "{report}");
}

#[test]
fn a_window_that_outruns_the_credits_does_not_slow_a_stream() {
    for flags in ["--no-eager", "--bidirectional"] {
        let [short, long] = [64, 4096].map(|window| {
            let line =
                format!("rate --json --device sim --sizes 8 --iters 4096 --warmup 64 {flags}");
            let report = Run::start(&format!("{line} --window {window}")).report();
            report["results"][0]["msgs_per_s"].as_f64().unwrap()
        });
        assert!(long > short / 2.0, "{flags}: {long} against {short} in simulated time");
    }
}

#[test]
fn a_slow_receiving_adapter_bounds_the_bandwidth() {
    let line =
        "bandwidth --json --sizes 256K --iters 8 --device sim --peer-device sim:rx_rate=100M";
    let rate = Run::start(line).report()["results"][0]["bytes_per_s"].as_f64().unwrap();
    assert!((50e6..105e6).contains(&rate), "{rate}");
}

#[test]
fn all_to_all_survives_a_lossy_fabric() {
    for transport in ["rc", "ud"] {
        let line = format!(
            "alltoall --ranks 5 --window 3 --verify --json --sizes 0,20K --iters 3 --ack-timeout 1ms \
             --transport {transport} --device sim:loss=0.03,duplicate=0.03,reorder=0.03,seed=1"
        );
        let report = Run::start(&line).report();
        assert_eq!((&report["delivered"], &report["corrupt"]), (&120.into(), &0.into()));
    }
}
