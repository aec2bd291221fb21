//! Sizes, durations, baselines and warnings.

use std::fs;

use serde_json::Value;

use crate::{Run, assert_mentions};

fn figure(result: &Value, key: &str) -> f64 {
    result[key].as_f64().unwrap_or_else(|| panic!("no {key} in {result}"))
}

fn sizes(report: &Value) -> Vec<f64> {
    report["results"].as_array().unwrap().iter().map(|result| figure(result, "size")).collect()
}

#[test]
fn a_range_of_sizes_is_its_powers_of_two() {
    let report = Run::start("rate --device sim --json --iters 2 --sizes 3,6..32,1K..1K").report();
    assert_eq!(sizes(&report), [3.0, 8.0, 16.0, 32.0, 1024.0]);
    let result = &report["results"][4];
    assert!(
        (figure(result, "gbit_per_s") * 1e9 / 8.0 / figure(result, "bytes_per_s") - 1.0).abs()
            < 1e-9
    );
}

#[test]
fn a_duration_is_the_timed_part_of_each_size() {
    for test in
        ["latency", "rate --op put", "latency --layer verbs --op read", "alltoall --ranks 2"]
    {
        let line = format!("{test} --device sim:delay=20us --sizes 8,1K --duration 10ms --json");
        let run = Run::start(&format!("{line} --warmup 2 --samples s.csv")).exits(0);
        let results = run.json()["results"].as_array().unwrap().clone();
        for result in &results {
            assert!((10e6..11e6).contains(&figure(result, "elapsed_ns")), "{test}: {result}");
        }
        let iterations: f64 = results.iter().map(|result| figure(result, "iterations")).sum();
        assert_eq!(run.read("s.csv").lines().count() as f64, 1.0 + iterations, "{test}");
    }
}

#[test]
fn a_baseline_stands_beside_each_figure() {
    for (test, key, ratio) in [("latency", "p50_ns", 2.0), ("rate --window 1", "msgs_per_s", 0.5)] {
        let line = format!("{test} --layer verbs --op write --iters 99");
        let saved = Run::start(&format!("{line} --device sim:delay=1ms --sizes 8,64 --json"));
        let saved = saved.exits(0);
        let line =
            format!("{line} --device sim:delay=2ms --baseline {}", saved.path("out").display());

        let run = Run::start(&format!("{line} --sizes 64,128 --json")).exits(0);
        let (results, before) = (&run.json()["results"], &saved.json()["results"][1]);
        assert_eq!(results[0][format!("baseline_{key}")], before[key]);
        assert!((figure(&results[0], "baseline_ratio") / ratio - 1.0).abs() < 0.01, "{results}");
        assert_eq!(results[1].get("baseline_ratio"), Some(&Value::Null));
        assert_mentions(run.read("err"), &["lacks some of these sizes"]);

        let run = Run::start(&format!("{line} --plot p.svg --inline 4")).exits(0);
        assert_mentions(run.read("out"), &["That run had inline_bytes"]);
        assert_mentions(run.read("out"), &["baseline", &format!(" {ratio:.2} "), "(simulated)"]);
        assert_mentions(run.read("p.svg"), &["of the baseline", &format!("{ratio:.2}×")]);
    }
}

#[test]
fn a_report_of_the_first_release_is_a_baseline_however_it_was_saved() {
    for (test, key, saved) in [
        ("latency", "p99_ns", include_str!("fixtures/latency-1.json")),
        ("bandwidth", "bytes_per_s", include_str!("fixtures/bandwidth-1.json")),
    ] {
        let old: Value = serde_json::from_str(saved).unwrap();
        let on_windows = format!("\u{feff}{}", saved.replace('\n', "\r\n"));
        let utf16: Vec<_> = on_windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let rewritten =
            saved.replace("\"size\": 4096", "\"size\": 4096.0").replace(": 1,", ": 1.0,");
        for bytes in [saved.as_bytes(), on_windows.as_bytes(), &utf16, rewritten.as_bytes()] {
            let file = tempfile::NamedTempFile::new().unwrap();
            fs::write(&file, bytes).unwrap();
            let line = format!("{test} --device sim --iters 4 --json --baseline");
            let report = Run::start(&format!("{line} {}", file.path().display())).report();
            assert_eq!(sizes(&report), sizes(&old));
            assert_eq!(report["results"][1][format!("baseline_{key}")], old["results"][1][key]);
            assert_eq!(report["baseline"]["differences"]["calls"], "blocking");
        }
    }
}

#[test]
fn a_file_that_is_no_baseline_of_this_test_is_refused_before_the_run() {
    let good = include_str!("fixtures/latency-1.json");
    for (saved, cause) in [
        (String::new(), "--json"),
        ("device,size\nshm,8\n".into(), "line 1"),
        (good[..good.len() / 2].into(), "EOF"),
        (good.replace("\"format_version\": 1", "\"format_version\": 2"), "format_version is 2"),
        (good.replace("p99_ns", "p98_ns"), "p99_ns of size 8"),
        (good.replace("\"p50_ns\": ", "\"p50_ns\": -"), "p50_ns of size 8"),
        (good.replace("\"benchmark\"", "\"experiment\""), "benchmark"),
        (include_str!("fixtures/bandwidth-1.json").into(), "bench bandwidth"),
    ] {
        let run = Run::start_with(&saved, "latency --device absent0 --baseline test.ini").exits(2);
        assert_mentions(run.read("err"), &["test.ini", cause]);
    }
}

#[test]
fn two_ends_on_one_cpu_cause_both_warnings() {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let allowed = status.split_once("Cpus_allowed_list:").unwrap().1.trim_start();
    let cpu = allowed.split(|c: char| !c.is_ascii_digit()).next().unwrap();
    // An endpoint yields soon, so its waits for the CPU are short.
    for layer in ["endpoint --iters 400", "verbs --iters 20"] {
        let line = format!("latency --layer {layer} --device shm --sizes 8 --warmup 0");
        let run = Run::start(&format!("{line} --cpus {cpu},{cpu} --json")).exits(0);
        assert_mentions(run.read("err"), &["warning: both ends share a core", "overloaded"]);
        assert_eq!(run.json()["warnings"].as_array().unwrap().len(), 2);
    }
}

#[test]
fn a_baseline_of_other_work_says_how_it_differs() {
    let line = "--device sim --sizes 8 --iters 20 --json";
    let saved =
        Run::start(&format!("alltoall --ranks 3 --window 2 --memory registered --no-eager {line}"));
    let saved = saved.exits(0);
    let report =
        Run::start(&format!("rate {line} --baseline {}", saved.path("out").display())).report();
    let differences = report["baseline"]["differences"].as_object().unwrap();
    assert!(
        differences.keys().eq(["memory", "ranks", "eager_rdma", "benchmark", "window"]),
        "{differences:?}"
    );
}

#[test]
fn a_report_has_the_mtu_that_both_ends_had_and_another_transport_is_refused() {
    let line = "rate --device shm --sizes 8 --iters 20 --warmup 2 --json";
    let listener = Run::start(&format!("{line} --set mtu=512 --listen 127.0.0.1:0"));
    let report = Run::start(&format!("{line} --connect {}", listener.address())).report();
    assert_eq!(report["setup"]["mtu"], 512);
    let listener = Run::start(&format!("{line} --transport ud --listen 127.0.0.1:0"));
    let refused = Run::start(&format!("{line} --connect {}", listener.address())).exits(2);
    assert_mentions(refused.read("err"), &["--transport ud"]);
}

#[test]
fn the_samples_of_a_verbs_stream_add_up_to_its_time() {
    let line = "bandwidth --device sim --layer verbs --op write --sizes 64K --iters 32";
    let run = Run::start(&format!("{line} --samples s.csv --json")).exits(0);
    let samples = run.read("s.csv");
    let times =
        samples.lines().skip(1).map(|line| line.split_once(',').unwrap().1.parse::<f64>().unwrap());
    let share = times.sum::<f64>() / figure(&run.json()["results"][0], "elapsed_ns");
    assert!((0.99..1.01).contains(&share), "{share}");
}
