//! Runs between processes of this host.

use serde_json::{Value, json};

use crate::{CALLS, Run, assert_mentions, column};

const BRIEF: &str = "--device shm --verify --json --warmup 40 --iters 50";
/// Outlasts the mapping of a ring, which two other threads do.
const WARM: &str = "--device shm --verify --json --warmup 4000";

#[test]
fn latency_names_the_device_the_path_and_the_reason() {
    let run = Run::start("latency --device shm --sizes 8,128K --warmup 40").exits(0);
    let parts =
        ["latency on shm", "eager RDMA is on", ".ini:", "eager-rdma", "128K  rendezvous", "clock"];
    assert_mentions(run.read("out"), &parts);
}

#[test]
fn latency_figures_agree_with_the_raw_samples() {
    let run = Run::start(&format!("latency {BRIEF} --sizes 0,1K --samples s.csv --plot p.svg"));
    let run = run.exits(0);
    let (report, samples) = (run.json(), run.read("s.csv"));
    assert_eq!((&report["device"], &report["simulated"]), (&"shm".into(), &false.into()));
    for result in report["results"].as_array().unwrap() {
        let prefix = format!("{},", result["size"]);
        let times = samples.lines().filter_map(|line| line.strip_prefix(&prefix)?.parse().ok());
        let mut times: Vec<f64> = times.collect();
        times.sort_by(f64::total_cmp);
        assert_eq!(times.len(), 50);
        for (key, expected) in
            [("p50_ns", times[24]), ("p99_ns", times[49]), ("p999_ns", times[49])]
        {
            assert!(
                (result[key].as_f64().unwrap() / expected - 1.0).abs() < 0.01,
                "{key}: {result}"
            );
        }
        // It comes from another clock than the samples.
        let mean = times.iter().sum::<f64>() / 50.0;
        assert!(result["mean_ns"].as_f64().unwrap() >= 0.99 * mean, "{mean}: {result}");
    }
    assert_mentions(run.read("p.svg"), &["<svg", "latency on shm", "median"]);
}

/// A ring serves once two threads have mapped it, which on a busy host can outlast the warm-up.
fn report_by(paths: &[&str], line: &str) -> serde_json::Value {
    let mut reports = (0..5).map(|_| Run::start(line).report());
    reports.find(|it| column(it, "path") == paths).unwrap_or_else(|| panic!("{line}: {paths:?}"))
}

#[test]
fn the_path_follows_the_size_the_gate_and_the_transport() {
    for (flags, paths) in [
        ("", ["eager-rdma", "rendezvous"]),
        ("--no-eager --memory registered", ["send-recv", "rendezvous"]),
        ("--transport ud --window 3", ["datagram", "rendezvous"]),
    ] {
        let long = report_by(&paths[1..], &format!("bandwidth {BRIEF} --sizes 100K {flags}"));
        let report =
            report_by(&paths[..1], &format!("bandwidth {WARM} --iters 50 --sizes 100 {flags}"));
        for report in [&report, &long] {
            assert_eq!((&report["delivered"], &report["corrupt"]), (&50.into(), &0.into()));
        }
        let [rate, bytes] =
            ["msgs_per_s", "bytes_per_s"].map(|key| report["results"][0][key].as_f64());
        assert!((bytes.unwrap() / rate.unwrap() - 100.0).abs() < 0.1);
    }
}

#[test]
fn small_messages_go_intact_by_the_ring_whatever_the_calls() {
    for (test, calls) in ["latency", "rate"].into_iter().flat_map(|test| CALLS.map(|it| (test, it)))
    {
        //  The count is no multiple of the window.
        let line = format!("{test} {WARM} --iters 150 --sizes 8,4K");
        let report = report_by(&["eager-rdma"; 2], &format!("{line} {calls}"));
        let delivered = if test == "latency" { 600 } else { 300 };
        assert_eq!((&report["delivered"], &report["corrupt"]), (&delivered.into(), &0.into()));
    }
}

#[test]
fn long_messages_among_many_ranks_do_not_deadlock_whatever_the_calls() {
    for calls in CALLS {
        let line =
            "alltoall --device shm --ranks 4 --window 1 --verify --json --sizes 100K --iters 3";
        let report = Run::start(&format!("{line} {calls}")).report();
        assert_eq!((&report["delivered"], &report["corrupt"]), (&36.into(), &0.into()), "{calls}");
    }
}

#[test]
fn the_report_says_what_was_measured() {
    let line = "rate --device shm --json --sizes 13 --iters 10 --warmup 0";
    let keys = ["calls", "any_source", "touch", "op", "layer", "device", "retry_cnt", "version"];
    let setup = |report: &Value| Value::from_iter(keys.map(|key| report["setup"][key].clone()));
    let version = env!("CARGO_PKG_VERSION");

    let report = Run::start(&format!("{line} --retry-cnt 5")).report();
    assert_eq!(
        setup(&report),
        json!(["posted", false, false, "tag", "endpoint", "shm", 5, version])
    );
    assert_eq!(report["results"][0]["window"], 64);
    assert!(report["setup"]["host"].is_string() && report["setup"]["processor"].is_string());

    let flags = "--calls blocking --any-source --touch --window 8 --retry-cnt 2";
    let run = Run::start(&format!("{line} {flags}")).exits(0);
    assert_eq!(
        setup(&run.json()),
        json!(["blocking", true, true, "tag", "endpoint", "shm", 2, version])
    );
    assert_eq!(run.json()["results"][0]["window"], 1);
    assert_mentions(run.read("err"), &["--window is 1"]);
}

#[test]
fn csv_has_a_heading_and_a_row_for_each_size() {
    let run = Run::start("rate --device shm --csv --sizes 1,2 --iters 10 --warmup 0").exits(0);
    let text = run.read("out");
    let rows: Vec<Vec<_>> = text.lines().map(|line| line.split(',').collect()).collect();
    assert_eq!(rows[0][..5], ["device", "simulated", "size", "path", "msgs_per_s"]);
    assert_eq!((rows.len(), rows[2].len(), rows[2][2]), (3, rows[0].len(), "2"));
}

#[test]
fn a_listening_side_takes_its_orders_from_the_connecting_side() {
    let listener = Run::start(
        "latency --device shm --json --verify --no-eager --sizes 1M --listen 127.0.0.1:0",
    );
    let line = format!("latency --device shm --json --sizes 8 --connect {}", listener.address());
    let report = Run::start(&line).report();
    assert_eq!((&report["verified"], &report["eager_rdma"]), (&true.into(), &false.into()));
    assert_eq!(column(&report, "path"), ["send-recv"]);
    let listener = listener.exits(0);
    assert_eq!(listener.json()["corrupt"], 0);
    assert_mentions(listener.read("err"), &["only the host that connects chooses --sizes\n"]);
}

#[test]
fn sixty_four_processes_exchange_every_message() {
    let line = "alltoall --device shm --ranks 64 --verify --json --sizes 200 --iters 2 --warmup 0";
    let report = Run::start(line).report();
    assert_eq!((&report["ranks"], &report["corrupt"]), (&64.into(), &0.into()));
    assert_eq!(report["delivered"], 64 * 63 * 2);
    assert!(report["max_rss_bytes"].as_u64().unwrap() > 1 << 20);
}
