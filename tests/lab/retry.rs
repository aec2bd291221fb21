use serde_json::{Value, json};

use crate::support::{EAGERLINK, Process, count, free_address, lab, run};

/// The report, after checking that each row accounts for every packet.
fn checked(sweep: Process) -> Value {
    let report = sweep.wait().expect(0).json();
    for row in rows(&report) {
        let ends =
            ["acknowledged", "retry_exceeded", "rnr_retry_exceeded", "other_errors", "flushed"];
        let sent = count(&report, "messages");
        assert_eq!(ends.map(|key| count(row, key)).iter().sum::<u64>(), sent, "{row}");
        assert_eq!((count(row, "sent"), count(row, "corrupt")), (sent, 0), "{row}");
        assert!((count(row, "acknowledged")..=sent).contains(&count(row, "delivered")), "{row}");
        let errors = count(row, "retry_exceeded") + count(row, "rnr_retry_exceeded");
        assert_eq!(count(row, "reconnects"), errors + count(row, "other_errors"), "{row}");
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
    let delivered: u64 = rows(&report).iter().map(|row| count(row, "delivered")).sum();
    assert_eq!(listener.wait().expect(0).json()["delivered"], delivered);
}

#[test]
fn a_connection_that_hangs_or_cannot_be_made_is_abandoned() {
    let hung = lab("retry --json --device sim:loss=0.2 --ack-timeout 0 --retry-cnt 7").wait();
    assert_eq!(hung.expect(0).json()["results"][0]["abandoned"], true);
    let cut = lab("retry --device sim:loss=1").wait().expect(1);
    assert!(cut.stdout.contains("No connection could be made"), "{}", cut.stdout);
}

#[test]
fn csv_and_the_heat_map_have_one_entry_for_each_setting() {
    let folder = tempfile::tempdir().unwrap();
    let plot = folder.path().join("<a&b>.svg").display().to_string();
    let arguments = "--device sim:seed=1,delay=2us --min-rnr-timer 1,12,0.64ms --messages 20";
    let csv = run(crate::support::EAGERLINK, &format!("lab retry {arguments} --csv --plot {plot}"))
        .stdout;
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
        ("retry --device sim --csv --json", "choose one"),
        ("retry --device sim:seed=1 --peer-device sim:seed=2", "different fabrics"),
        ("retry --device sim --peer-device shm", "cannot reach"),
        ("retry --device sim --listen 127.0.0.1:0", "one process"),
        ("retry --device shm --connect 127.0.0.1", "ADDR:PORT"),
        ("order --device sim --sizes 1", "2 bytes to 1G"),
        ("order --device sim --iters 0", "--iters"),
        ("ip --device shm --tun el0", "--listen"),
        ("ip --device shm --tun el0 --mtu 64K --listen 127.0.0.1:0", "68 to 65520"),
        ("ip --device shm --tun a/b --listen 127.0.0.1:0", "interface name"),
        ("ip --device shm --tun el0 --mode xrc --listen 127.0.0.1:0", "rc, uc or ud"),
    ] {
        let ended = lab(arguments).wait().expect(2);
        assert!(ended.stderr.contains(cause) && ended.stdout.is_empty(), "{}", ended.stderr);
    }
}

#[test]
fn a_plot_that_cannot_be_written_fails_before_the_sweep() {
    let ended = lab("retry --device sim --plot /nonexistent/map.svg").wait().expect(1);
    assert!(ended.stderr.contains("cannot write") && ended.stdout.is_empty(), "{}", ended.stderr);
}

#[test]
fn the_device_variable_applies_unless_a_flag_names_another() {
    for (flag, device) in [("", "sim:seed=3"), (" --device sim", "sim")] {
        let line =
            format!("EAGERLINK_DEVICE=sim:seed=3 {EAGERLINK} lab retry --messages 1 --json{flag}");
        assert_eq!(run("env", &line).json()["device"], device);
    }
}

mod rxe {
    use super::*;
    use crate::support::Loss;

    const DEVICES: &str = "--device rxe0 --peer-device rxe1";

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn a_slow_application_is_cured_by_rnr_retry_alone_with_one_packet_in_flight() {
        let load = "--receiver-delay 100ms --receiver-depth 1 --messages 8 --size 2K --window 1";
        assert_slow_application(&sweep(&format!("{DEVICES} {load}")));
    }

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn with_more_in_flight_it_needs_one_retry_as_well() {
        let report = sweep(&format!("{DEVICES} --retry-cnt 0,1 {SLOW_APPLICATION}"));
        assert_sequence_nak_after_rnr(&report);
        assert!(report["conclusion"].as_str().unwrap().contains("sequence NAK"));
    }

    /// Each failure in mid-message costs the shared receive queue a buffer, of which it has 8.
    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn loss_is_cured_by_retry_cnt_alone() {
        let _loss = Loss::percent(3);
        let load = "--messages 150 --window 4 --receiver-depth 8 --ack-timeout 14";
        assert_loss(&sweep(&format!("{DEVICES} {load}")));
    }
}
