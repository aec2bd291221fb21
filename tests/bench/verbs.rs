//! `--layer verbs`.

use crate::{Run, assert_mentions, column};

const SHUFFLED: &str = "--device sim:vendor=0x2c9,part=4123,placement=shuffled";

/// Every operation on every kind of queue pair that has it, verified. `devices` chooses the ends.
pub fn every_request_is_right(devices: &str, transports: &[&str]) {
    let operations = [
        ("rc", "send", "--sizes 0,13,20K"),
        ("rc", "write", "--sizes 0,13,20K"),
        ("rc", "read", "--sizes 0,13,20K"),
        ("rc", "fetch-add", ""),
        ("rc", "compare-swap", ""),
        ("uc", "send", "--sizes 13,5K"),
        ("uc", "write", "--sizes 13,5K"),
        ("ud", "send", "--sizes 0,13,1K"),
    ];
    for (transport, op, sizes) in operations.iter().filter(|it| transports.contains(&it.0)) {
        let is_ping_pong = matches!(*op, "send" | "write");
        let inline = if is_ping_pong { "--inline 16" } else { "" };
        for (test, lanes) in [
            ("latency".into(), 1 + usize::from(is_ping_pong)),
            ("rate --window 5".into(), 1),
            (format!("rate --window 5 --post-list 4 {inline}"), 1),
            (format!("rate --window 4 --qps 3 --bidirectional {inline}"), 6),
        ] {
            let line = format!("{test} --layer verbs --op {op} --transport {transport} {sizes}");
            let work = "--verify --json --warmup 3 --iters 23";
            let report = Run::start(&format!("{line} {devices} {work}")).report();
            assert_eq!(report["delivered"], 23 * lanes * column(&report, "path").len(), "{line}");
            assert_eq!(report["corrupt"], 0, "{line}");
            let doorbells = report["results"][0]["doorbells_per_msg"].as_f64().unwrap();
            assert_eq!(doorbells < 0.5, test.contains("--post-list"), "{line}: {doorbells}");
        }
    }
}

#[test]
fn every_request_is_right_on_shm() {
    every_request_is_right("--device shm --rnr-retry 0", &["rc", "uc", "ud"]);
}

#[test]
fn every_request_is_right_on_a_fabric_that_shuffles_and_never_waits_for_a_receive() {
    every_request_is_right(
        &format!("{SHUFFLED},routing=adaptive --rnr-retry 0"),
        &["rc", "uc", "ud"],
    );
}

#[test]
fn every_reliable_request_is_right_on_a_lossy_fabric() {
    let device = "--device sim:loss=0.02,duplicate=0.02,reorder=0.02,seed=4 --ack-timeout 1ms";
    every_request_is_right(device, &["rc"]);
}

#[test]
fn a_loss_on_an_unreliable_transport_is_an_error() {
    for flags in ["--transport ud", "--transport uc", "--transport uc --op write"] {
        for test in ["latency", "rate"] {
            let line = format!("{test} --layer verbs {flags} --sizes 8 --device sim:loss=0.9");
            assert_mentions(Run::start(&line).exits(1).read("err"), &["do not resend"]);
        }
    }
}

#[test]
fn a_write_ping_pong_polls_memory_only_if_both_gates_are_open() {
    let line = "latency --layer verbs --op write --sizes 2K --iters 20 --warmup 0 --verify";
    for (flags, words) in [
        ("--device shm", ["polled", "polls the last byte"]),
        ("--device shm --no-eager", ["immediate", "may not be polled here"]),
        ("--device shm --transport uc", ["immediate", "reliable connection"]),
        ("--device shm --sleep-after 0", ["immediate", "--sleep-after"]),
        (SHUFFLED, ["immediate", "query"]),
        ("--device sim --peer-device sim:placement=shuffled", ["immediate", "at the peer"]),
    ] {
        assert_mentions(Run::start(&format!("{line} {flags}")).exits(0).read("out"), &words);
    }
    let listener = Run::start("latency --device shm --no-eager --listen 127.0.0.1:0");
    let run = Run::start(&format!("{line} --device shm --connect {}", listener.address()));
    assert_mentions(run.exits(0).read("out"), &["immediate", "at the peer"]);
    listener.exits(0);
}

#[test]
fn verify_catches_a_polled_write_whose_last_byte_came_early() {
    let lie = "[lie]\nvendor_id = 0x2c9\nvendor_part_id = 4123\nin_order_placement = guaranteed\n\
               in_order_hosts = x86_64, aarch64\n";
    let line = "latency --layer verbs --op write --sizes 2K --iters 50 --verify --params test.ini";
    let run = Run::start_with(lie, &format!("{line} {SHUFFLED},query=absent")).exits(1);
    assert_mentions(run.read("err"), &["corrupt"]);
}

#[test]
fn a_stream_fills_the_link_in_each_direction() {
    for op in ["send", "write", "read"] {
        for (flags, gbit) in
            [("", 90.0..100.0), ("--qps 4", 90.0..100.0), ("--bidirectional", 180.0..200.0)]
        {
            let line = format!("bandwidth --layer verbs --op {op} --sizes 64K --iters 40 {flags}");
            let result = &Run::start(&format!("{line} --device sim --json")).report()["results"][0];
            assert!(gbit.contains(&result["gbit_per_s"].as_f64().unwrap()), "{line}: {result}");
        }
    }
}

#[test]
fn ranks_that_sleep_are_woken() {
    for line in ["latency --op send", "latency --op read", "rate --op send", "rate --op write"] {
        let work = "--sleep-after 0 --sizes 8,300K --iters 300 --warmup 0 --json";
        let report = Run::start(&format!("{line} --layer verbs --device shm {work}")).report();
        assert_eq!(report["results"][1]["iterations"], 300);
    }
}
