//! `eagerlink qualify`, run as an adapter's owner runs it.
#![cfg(feature = "cli")]

#[path = "../common/mod.rs"]
mod common;

use std::fs;

use common::{EAGERLINK, Ended, Folder, Process, free_address, mlx5_rig};
use serde_json::Value;

const SOME_CHECKS: [&str; 11] = [
    "doctor",
    "in-order query",
    "direct verbs",
    "conformance: messages",
    "conformance: soundness",
    "torn writes",
    "retries",
    "receiver not ready",
    "verified stream",
    "latency",
    "bandwidth",
];

fn qualify(flags: &str) -> Process {
    Process::start(EAGERLINK, &format!("qualify --json {flags}"))
}

fn checks(report: &Value) -> impl Iterator<Item = &Value> {
    report["checks"].as_array().unwrap().iter()
}

#[track_caller]
fn detail<'a>(report: &'a Value, name: &str) -> &'a str {
    let check = checks(report).find(|check| check["name"] == name);
    check.unwrap_or_else(|| panic!("no {name} in {report:#}"))["detail"].as_str().unwrap()
}

fn failed(report: &Value) -> Vec<&str> {
    checks(report).filter(|it| it["ok"] != true).map(|it| it["name"].as_str().unwrap()).collect()
}

fn after_pasting(report: &Value, key: &str) -> String {
    common::after_pasting(report, &report["device"], key)
}

#[track_caller]
fn report_of(ended: Ended, code: i32) -> Value {
    let report = ended.json(code);
    let text = report.to_string();
    for private in
        ["guaranteed", "fe80:", "127.0.0.1", "10.77.", "10.79.", "LID 1", "LID 2", "pair 0x"]
    {
        assert!(!text.contains(private), "{private} is in {report:#}");
    }
    assert_eq!(failed(&report).is_empty(), code == 0, "{report:#}");
    report
}

#[track_caller]
fn passed(ended: Ended) -> Value {
    let report = report_of(ended, 0);
    assert!(SOME_CHECKS.iter().all(|name| !detail(&report, name).is_empty()));
    assert!(["latency_ns", "bytes_per_s"].iter().all(|key| report[key].as_f64().unwrap() > 0.0));
    report
}

#[test]
fn shm_passes_and_the_saved_report_is_the_printed_one() {
    let folder = Folder::with(&[]);
    let path = folder.path("report.json");
    let report = passed(qualify(&format!("--device shm --out {}", path.display())).wait());
    assert!(detail(&report, "verified stream").contains("eager-rdma"));
    assert_eq!(after_pasting(&report, "in_order_placement"), "query");
    assert_eq!(serde_json::from_slice::<Value>(&fs::read(path).unwrap()).unwrap(), report);
}

#[test]
fn both_ends_of_a_run_between_two_processes_get_the_whole_report() {
    let address = free_address();
    let ends =
        ["listen", "connect"].map(|role| qualify(&format!("--device shm --{role} {address}")));
    let [listener, caller] = ends.map(|end| passed(end.wait()));
    assert_eq!(detail(&listener, "torn writes"), detail(&caller, "peer: torn writes"));
    assert_eq!(
        detail(&listener, "peer: conformance: errors"),
        detail(&caller, "conformance: errors")
    );
    assert_eq!(listener["latency_ns"], caller["latency_ns"]);
}

#[test]
fn a_device_that_claims_order_and_shuffles_fails() {
    // By its own word, and by that of a shipped section.
    let claims = ["query=yes", "query=absent,vendor=0x2c9,part=0x5a44"];
    let runs = claims.map(|claim| qualify(&format!("--device sim:placement=shuffled,{claim}")));
    for run in runs.into_iter().take(if cfg!(target_arch = "x86_64") { 2 } else { 1 }) {
        let report = report_of(run.wait(), 1);
        assert_eq!(failed(&report)[..2], ["torn writes", "verified stream"]);
        assert_eq!(after_pasting(&report, "in_order_placement"), "never");
    }
}

#[test]
fn an_unknown_device_is_permitted_the_ring_only_if_it_says_yes_and_tears_nothing() {
    let honest =
        qualify("--device sim:vendor=0xabc --peer-device sim:vendor=0xdef,placement=shuffled");
    let report = passed(honest.wait());
    assert!(detail(&report, "peer: torn writes").contains("must stay off"));
    assert_eq!(after_pasting(&report, "use_eager_rdma"), "1");
    assert!(report["params"].as_str().unwrap().ends_with("in_order_placement = never\n"));
}

#[test]
fn a_never_that_is_shipped_or_for_one_port_stands_against_a_clean_run_and_a_yes() {
    let never = "[x]\nvendor_id = 0xabc\nvendor_part_id = 5\ndevice_name = sim\n\
                 in_order_placement = never";
    let folder = Folder::with(&[("site.ini", never)]);
    let peer = format!("sim:vendor=0xabc,part=5 --params {}", folder.path("site.ini").display());
    let report =
        passed(qualify(&format!("--device sim:vendor=0x626d74 --peer-device {peer}")).wait());
    for end in ["device", "peer"] {
        let pasted = |key| common::after_pasting(&report, &report[end], key);
        assert_eq!(["use_eager_rdma", "in_order_placement"].map(pasted), ["0", "never"], "{end}");
    }
}

#[test]
fn a_failed_case_is_named_without_addresses_and_can_be_run_alone() {
    let device = "--device sim:max_message=200K";
    let case = "--case rc_sends_of_any_size_arrive_whole";
    let report = report_of(qualify(device).wait(), 1);
    let detail = detail(&report, "conformance: messages");
    assert!(detail.starts_with(case) && detail.contains("queue pair *"), "{detail}");
    let alone = qualify(&format!("{device} {case}")).wait().expect(1);
    assert!(alone.stderr.contains("queue pair 0x"), "{}", alone.stderr);
}

#[test]
fn a_missing_device_is_a_finding_at_both_ends_and_bad_usage_is_not() {
    let address = free_address();
    let listener = qualify(&format!("--device absent0 --listen {address}"));
    let caller = report_of(qualify(&format!("--device shm --connect {address}")).wait(), 1);
    assert_eq!(failed(&caller), ["peer: doctor"]);
    assert!(caller["latency_ns"].is_null() && caller["params"] == "");
    assert_eq!(failed(&report_of(listener.wait(), 1)), ["doctor"]);

    for flags in [
        "--device sim:what",
        "--device sim --listen 127.0.0.1:0",
        "--case none",
        "--out -",
        "--out /proc/none/q",
    ] {
        assert_eq!(qualify(flags).wait().text(2), "", "{flags}");
    }
}

mod host_rig {
    use super::*;

    fn on_connectx(options: &str, flags: &str) -> Ended {
        let mut command = mlx5_rig::command(options, EAGERLINK);
        Ended::of(command.args(["qualify", "--json"]).args(flags.split_whitespace()))
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn the_emulated_connectx_passes_with_the_ring_and_direct_verbs() {
        let report = passed(on_connectx("", "--device shm,mlx5_0"));
        assert_eq!(report["device"]["device"], "mlx5_0");
        assert!(detail(&report, "direct verbs").starts_with("on"));
        assert!(detail(&report, "latency").contains("eager-rdma"));
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn two_adapters_that_say_no_pass_without_the_ring() {
        let report = passed(on_connectx("--out-of-order --lag 100", "--peer-device mlx5_1"));
        assert!(detail(&report, "peer: in-order query").contains("says no"));
        assert!(detail(&report, "latency").contains("send-recv"));
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn roce_a_limited_partition_and_no_inline_data_are_no_faults() {
        for model in ["roce0", "tenant0", "qib0"] {
            let report = passed(on_connectx(&format!("--devices {model}"), ""));
            assert_eq!(detail(&report, "conformance: errors").contains("skipped"), model == "qib0");
        }
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn an_adapter_that_is_down_does_not_pass_for_shm() {
        let report = report_of(on_connectx("--devices down0", ""), 1);
        assert!(detail(&report, "doctor").contains("down"));
    }
}

mod two_vms {
    use super::*;

    #[test]
    #[ignore = "needs QEMU: run scripts/test"]
    fn soft_roce_passes_between_two_hosts() {
        let folder = tempfile::tempdir().unwrap();
        let host = |own: u8, other: u8, role: &str| {
            let [script, wire, far] = [format!("{own}.sh"), own.to_string(), other.to_string()]
                .map(|name| folder.path().join(name).display().to_string());
            let commands = format!(
                "ip addr add 10.79.0.{own}/24 dev eth0 && ip link set eth0 up && \
                 rdma link add rxe0 type rxe netdev eth0 && {role}"
            );
            fs::write(&script, commands).unwrap();
            let vm = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/softroce-vm");
            // With two CPUs a guest now and then dies as it patches its own code.
            let options = format!("--timeout 900 --smp 1 --bare --wire {wire},{far}");
            Process::start(vm, &format!("{options} -- sh {script}"))
        };
        let qualify = format!("{EAGERLINK} qualify --json");
        let listener = host(1, 2, &format!("{qualify} --listen 10.79.0.1:18515"));
        let booted = "until ping -qc1 10.79.0.1 >/dev/null; do sleep 1; done";
        let caller = host(2, 1, &format!("{booted} && {qualify} --connect 10.79.0.1:18515"));
        for report in [caller, listener].map(|end| passed(end.wait())) {
            assert_eq!([&report["device"]["device"], &report["peer"]["device"]], ["rxe0"; 2]);
            assert_eq!(after_pasting(&report, "in_order_placement"), "never");
        }
    }
}

mod rxe {
    use super::*;

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn soft_roce_passes_and_keeps_its_never() {
        let report = passed(qualify("--device rxe0").wait());
        assert!(detail(&report, "latency").contains("send-recv"));
        assert_eq!(after_pasting(&report, "in_order_placement"), "never");
    }
}
