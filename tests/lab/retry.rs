use serde_json::{Value, json};

use crate::{
    common::{EAGERLINK, Process, count, free_address, run},
    lab,
};

/// The report, after checking that each row accounts for every packet.
fn checked(sweep: Process) -> Value {
    let report = sweep.wait().json(0);
    for row in rows(&report) {
        let ends =
            ["acknowledged", "retry_exceeded", "rnr_retry_exceeded", "other_errors", "flushed"];
        let sent = count(&report, "messages") * count(row, "senders") * count(&report, "repeat");
        assert_eq!(ends.map(|key| count(row, key)).iter().sum::<u64>(), sent, "{row}");
        assert_eq!((count(row, "sent"), count(row, "corrupt")), (sent, 0), "{row}");
        assert!((count(row, "acknowledged")..=sent).contains(&count(row, "delivered")), "{row}");
        let errors = count(row, "retry_exceeded") + count(row, "rnr_retry_exceeded");
        assert_eq!(count(row, "reconnects"), errors + count(row, "other_errors"), "{row}");
        let named = row["errors"].as_object().unwrap().values().map(|it| it.as_u64().unwrap());
        assert_eq!(named.sum::<u64>(), count(row, "reconnects"), "{row}");
        let runs = row["runs"].as_array().unwrap();
        assert_eq!(runs.iter().map(|run| count(run, "lost")).sum::<u64>(), count(row, "lost"));
    }
    report
}

fn sweep(arguments: &str) -> Value {
    checked(lab(&format!("retry --json {arguments}")))
}

fn rows(report: &Value) -> &[Value] {
    report["results"].as_array().unwrap()
}

fn assert_cured_by(report: &Value, cure: &str, error: &str, useless: &str) {
    assert_eq!(rows(report).len(), 4);
    for row in rows(report) {
        let cured = count(row, cure) > 0;
        assert_eq!(row["delivered"] == row["sent"], cured, "{row}");
        assert_eq!(count(row, error) == 0, cured, "{row}");
    }
    assert_eq!([&report["cured_by"], &report["not_cured_by"]], [&json!([cure]), &json!([useless])]);
}

fn assert_slow_application(report: &Value) {
    assert_cured_by(report, "rnr_retry", "rnr_retry_exceeded", "retry_cnt");
}

fn assert_loss(report: &Value) {
    assert_cured_by(report, "retry_cnt", "retry_exceeded", "rnr_retry");
}

/// `rnr_retry` is the cure, but the sequence NAK behind each RNR NAK takes one `retry_cnt`.
fn assert_sequence_nak_after_rnr(report: &Value) {
    for row in rows(report) {
        let (retries, rnr_retries) = (count(row, "retry_cnt") > 0, count(row, "rnr_retry") > 0);
        assert_eq!(row["delivered"] == row["sent"], retries && rnr_retries, "{row}");
        assert_eq!(count(row, "rnr_retry_exceeded") > 0, !rnr_retries, "{row}");
        assert_eq!(count(row, "retry_exceeded") > 0, rnr_retries && !retries, "{row}");
    }
    assert_eq!(report["cured_by"], json!(["retry_cnt", "rnr_retry"]));
}

/// A window of 16 overruns 2 buffers however slow the machine is.
const SLOW_APPLICATION: &str = "--receiver-delay 10ms --receiver-depth 2 --messages 60 --size 2K";

#[test]
fn a_slow_application_is_cured_by_rnr_retry_alone() {
    let report = sweep("--device sim --receiver-delay 2ms --messages 200");
    assert_slow_application(&report);
    let goodput = rows(&report)[1]["bytes_per_s"].as_f64().unwrap();
    assert!((goodput / (16_384.0 / 0.002) - 1.0).abs() < 0.02, "{goodput}");
}

#[test]
fn a_receiver_that_naks_after_rnr_needs_one_retry_as_well() {
    let arguments = format!("--device sim:after_rnr=nak --retry-cnt 0,1 {SLOW_APPLICATION}");
    assert_sequence_nak_after_rnr(&sweep(&arguments));
}

#[test]
fn loss_is_cured_by_retry_cnt_alone() {
    assert_loss(&sweep("--device sim:loss=0.02,seed=7 --messages 300"));
}

#[test]
fn a_slow_adapter_is_cured_by_retry_cnt_with_a_long_enough_timeout() {
    let report = sweep(
        "--device sim --peer-device sim:rx_rate=100M,rx_buffer=64K --retry-cnt 0,1,6 \
         --ack-timeout 4,8,14 --messages 100",
    );
    for row in rows(&report) {
        let cured = count(row, "retry_cnt") > 0 && count(row, "ack_timeout") > 4;
        assert_eq!(count(row, "delivered") == 100, cured, "{row}");
        assert_eq!(count(row, "rnr_retry_exceeded"), 0, "{row}");
    }
    assert_eq!(report["cured_by"], json!(["retry_cnt", "ack_timeout"]));
    assert_eq!(report["not_cured_by"], json!(["rnr_retry"]));
}

#[test]
fn one_retry_cures_one_sender_and_not_four_and_the_devices_counts_show_why() {
    let report = sweep(
        "--device sim --peer-device sim:rx_rate=100M,rx_buffer=64K --retry-cnt 1,6 --rnr-retry 7 \
         --ack-timeout 8 --messages 40 --senders 1,4",
    );
    let outcome = |row| (count(row, "senders"), count(row, "retry_cnt"), count(row, "lost") > 0);
    let expected = [(1, 1, false), (1, 6, false), (4, 1, true), (4, 6, false)];
    assert_eq!(Vec::from_iter(rows(&report).iter().map(outcome)), expected);
    for row in rows(&report) {
        let counts = ["retransmissions", "naks", "timeouts", "overflows"];
        assert!(counts.iter().all(|key| count(row, key) > 0), "{row}");
    }
    let cures = [0, 1].map(|load| &report["loads"][load]["cured_by"]);
    assert_eq!(cures, [&json!([]), &json!(["retry_cnt"])]);
    assert!(report["conclusion"].as_str().unwrap().contains("For 4 senders: With 1 setting"));
}

#[test]
fn each_repeat_has_the_next_seed_and_can_be_run_alone() {
    let load = "--retry-cnt 0 --rnr-retry 7 --messages 50";
    let runs = |arguments| sweep(&format!("{arguments} {load}"))["results"][0]["runs"].clone();
    let three = runs("--device sim:loss=0.02,seed=5 --repeat 3");
    assert_eq!([0, 1, 2].map(|run| count(&three[run], "seed")), [5, 6, 7]);
    assert_ne!(three[0]["bytes_per_s"], three[2]["bytes_per_s"]);
    assert_eq!(runs("--device sim:loss=0.02,seed=7")[0], three[2]);

    let lost = [0, 1, 2].map(|run| count(&three[run], "lost"));
    let spread = format!("{} to {}", lost.iter().min().unwrap(), lost.iter().max().unwrap());
    let table =
        run(EAGERLINK, &format!("lab retry --device sim:loss=0.02,seed=5 --repeat 3 {load}"));
    assert!(table.stdout.contains(&spread), "{spread} is not in {}", table.stdout);
}

#[test]
fn lists_of_sizes_windows_and_delays_are_combined() {
    let lists = "--size 64,1K --window 1,2,1 --receiver-delay 0s,1ms";
    let report = sweep(&format!("--device sim --retry-cnt 6 --rnr-retry 7 --messages 5 {lists}"));
    let load = |row| ["size", "window", "receiver_delay_ns"].map(|key| count(row, key));
    let loads = Vec::from_iter(rows(&report).iter().map(load));
    assert_eq!((loads.len(), loads[0], loads[7]), (8, [64, 1, 0], [1024, 2, 1_000_000]));
    assert!(report["size"].is_null());
}

#[test]
fn the_plot_shows_failed_sends_that_were_delivered_and_can_leave_out_its_captions() {
    // No acknowledgement is in time, but every packet arrives.
    let load = "--device sim:delay=1ms --ack-timeout 1 --retry-cnt 0 --rnr-retry 7 --window 1";
    let plot =
        |flags| run(EAGERLINK, &format!("lab retry {load} --messages 10 --plot -{flags}")).stdout;
    let svg = |flags| plot(flags).split_once("<svg").unwrap().1.to_owned();
    let (full, bare) = (svg(""), svg(" --no-captions"));
    for (text, in_bare) in [
        ("100.0% of sends failed", true),
        ("retry_cnt 0", true),
        ("by retry setting", false),
        ("RETRY_EXC_ERR", false),
        ("firmware", false),
    ] {
        assert_eq!((full.contains(text), bare.contains(text)), (true, in_bare), "{text}");
    }
}

#[test]
fn the_recorded_command_repeats_a_simulated_run_exactly() {
    let first = sweep("--device sim:loss=0.05,reorder=0.05,seed=11,vendor=0x2c9 --messages 100");
    let setup = &first["setup"];
    assert_eq!([&setup["seed"], &setup["receiver"]["vendor_id"]], [11, 0x2c9]);
    let command = setup["command"].as_str().unwrap().strip_prefix("eagerlink lab ").unwrap();
    assert_eq!(checked(lab(command)), first);
}

#[test]
fn a_sweep_runs_between_two_processes() {
    let address = free_address();
    let listener = lab(&format!("retry --device shm --json --listen {address}"));
    let report = sweep(&format!("--device shm --connect {address} {SLOW_APPLICATION}"));
    assert_slow_application(&report);
    assert!(rows(&report)[0]["retransmissions"].is_null());
    let delivered: u64 = rows(&report).iter().map(|row| count(row, "delivered")).sum();
    assert_eq!(listener.wait().json(0)["delivered"], delivered);
}

#[test]
fn several_senders_and_sizes_reach_another_process_whose_own_delays_win() {
    let address = free_address();
    let listener =
        lab(&format!("retry --device shm --json --listen {address} --receiver-delay 1us"));
    let lists = "--senders 3 --size 64,2K --receiver-delay 1s,2s --retry-cnt 6 --rnr-retry 7";
    let report = sweep(&format!("--device shm --connect {address} {lists} --messages 20"));
    assert_eq!((rows(&report).len(), count(&report, "receiver_delay_ns")), (2, 1000));
    assert_eq!(listener.wait().json(0)["delivered"], 120);
}

#[test]
fn a_connection_that_hangs_or_cannot_be_made_is_abandoned() {
    let hung = lab("retry --json --device sim:loss=0.2 --ack-timeout 0 --retry-cnt 7").wait();
    assert_eq!(hung.json(0)["results"][0]["abandoned"], true);
    let cut = lab("retry --device sim:loss=1").wait().expect(1);
    assert!(cut.stdout.contains("No connection could be made"), "{}", cut.stdout);
}

#[test]
fn csv_and_the_heat_map_have_one_entry_for_each_setting() {
    let folder = tempfile::tempdir().unwrap();
    let plot = folder.path().join("<a&b>.svg").display().to_string();
    let arguments = "--device sim:seed=1,delay=2us --min-rnr-timer 1,12,0.64ms --messages 20";
    let csv = run(EAGERLINK, &format!("lab retry {arguments} --csv --plot {plot}")).stdout;
    assert!(csv.starts_with("retry_cnt,rnr_retry,ack_timeout,min_rnr_timer,sent,delivered,"));
    assert_eq!(csv.lines().filter(|line| line.contains(",\"sim:seed=1,delay=2us\",")).count(), 8);
    let svg = std::fs::read_to_string(plot).unwrap();
    assert_eq!(svg.matches("100.0%").count(), 8);
    assert!(svg.contains("&lt;a&amp;b&gt;") && !svg.contains("<a&b>"));
}

#[test]
fn bad_usage_is_refused_with_its_cause() {
    for (arguments, cause) in [
        ("retry --device sim --retry-cnt 0,8", "0 to 7"),
        ("retry --device sim --size 64K", "8 to 65520"),
        ("retry --device sim --senders 1,0", "--senders"),
        ("retry --device sim --repeat 0", "--repeat"),
        ("retry --device sim --no-captions", "--plot"),
        ("retry --device sim --plot map.png", "ends in .svg"),
        ("retry --device sim --csv --json", "choose one"),
        ("retry --device sim:seed=1 --peer-device sim:seed=2", "different fabrics"),
        ("retry --device sim --peer-device shm", "cannot reach"),
        ("retry --device sim --listen 127.0.0.1:0", "one process"),
        ("retry --device shm --connect 127.0.0.1", "ADDR:PORT"),
        ("order --device sim --sizes 1", "2 bytes to 1G"),
        ("order --device sim --iters 0", "--iters"),
        ("ip --device shm --tun el0", "--listen"),
        ("ip --device shm --tun el0 --mtu 64K --listen 127.0.0.1:0", "68 to 65520"),
        ("ip --device sim --tun el0 --listen 127.0.0.1:0", "one process"),
        ("ip --device shm --tun a/b --listen 127.0.0.1:0", "interface name"),
        ("ip --device shm --tun el0 --mode xrc --listen 127.0.0.1:0", "rc, uc or ud"),
    ] {
        lab(arguments).wait().assert_refusal(2, &[cause]);
    }
}

#[test]
fn a_plot_that_cannot_be_written_fails_before_the_sweep() {
    let ended = lab("retry --device sim --plot /nonexistent/map.svg").wait();
    ended.assert_refusal(1, &["cannot write"]);
}

#[test]
fn the_device_variable_applies_unless_a_flag_names_another() {
    for (flag, device) in [("", "sim:seed=3"), (" --device sim", "sim")] {
        let line =
            format!("EAGERLINK_DEVICE=sim:seed=3 {EAGERLINK} lab retry --messages 1 --json{flag}");
        assert_eq!(run("env", &line).json(0)["device"], device);
    }
}

mod rxe {
    use super::*;
    use crate::common::Undo;

    const DEVICES: &str = "--device rxe0 --peer-device rxe1";
    /// A stall of the VM is not to use up a retry.
    const PATIENT: &str = "--ack-timeout 22";

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn a_slow_application_is_cured_by_rnr_retry_alone_with_one_packet_in_flight() {
        let load = "--receiver-delay 100ms --receiver-depth 1 --messages 8 --size 2K --window 1";
        assert_slow_application(&sweep(&format!("{DEVICES} {PATIENT} {load}")));
    }

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn with_more_in_flight_it_needs_one_retry_as_well() {
        let report = sweep(&format!("{DEVICES} {PATIENT} --retry-cnt 0,1 {SLOW_APPLICATION}"));
        assert_sequence_nak_after_rnr(&report);
        assert!(report["conclusion"].as_str().unwrap().contains("sequence NAK"));
    }

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn a_full_queueing_discipline_fails_sends_with_a_status_that_is_named() {
        let _shaped = Undo::shaping("tbf rate 2mbit burst 16k limit 20k");
        let report = sweep(&format!("{DEVICES} --retry-cnt 6 --rnr-retry 7 --messages 32"));
        assert!(count(&rows(&report)[0]["errors"], "WR_FLUSH_ERR") > 0, "{report}");
        let conclusion = report["conclusion"].as_str().unwrap();
        assert!(conclusion.contains("(WR_FLUSH_ERR)") && conclusion.contains("tc tbf"));
    }

    /// Each failure in mid-message costs the shared receive queue a buffer, of which it has 8.
    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn loss_is_cured_by_retry_cnt_alone() {
        let _loss = Undo::loss(3);
        let load = "--messages 150 --window 4 --receiver-depth 8 --ack-timeout 14";
        let report = sweep(&format!("{DEVICES} {load}"));
        assert_loss(&report);
        let cured = &rows(&report)[3];
        assert!(count(cured, "retransmissions") > 0 && count(cured, "naks") > 0, "{cured}");
        assert!(cured["timeouts"].is_null() && cured["overflows"].is_null(), "{cured}");
    }
}
