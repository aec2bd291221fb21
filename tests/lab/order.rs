use serde_json::Value;

use crate::{
    common::{Folder, after_pasting, count, free_address},
    lab,
};

/// The `in_order_placement` that the printed section gives the device.
fn placement(report: &Value) -> String {
    after_pasting(report, &report["setup"]["receiver"], "in_order_placement")
}

fn assert_torn(arguments: &str) -> Value {
    let report = lab(&format!("order --json {arguments}")).wait().json(1);
    assert!(count(&report, "torn") > 0);
    assert_eq!(placement(&report), "never");
    report
}

fn assert_whole(arguments: &str, messages: u64, expected: &str) {
    let report = lab(&format!("order --json {arguments}")).wait().json(0);
    let text = report.to_string();
    assert_eq!((count(&report, "messages"), count(&report, "torn")), (messages, 0));
    assert!(text.contains("proves nothing") && !text.contains("guaranteed"));
    assert_eq!(placement(&report), expected);
}

#[test]
fn shuffled_placement_at_the_receiver_tears_every_size() {
    let report = assert_torn(
        "--device sim --peer-device sim:placement=shuffled,vendor=0x2c9,part=4123 --iters 40",
    );
    assert!(report["results"].as_array().unwrap().iter().all(|case| count(case, "torn") > 0));
}

#[test]
fn ordered_placement_tears_nothing_even_under_loss() {
    assert_whole(
        "--device sim:loss=0.01,placement=shuffled --peer-device sim:loss=0.01 --iters 40",
        1200,
        "query",
    );
}

#[test]
fn shm_tears_nothing() {
    assert_whole("--device shm --iters 100", 3000, "query");
}

#[test]
fn a_run_between_two_processes_reports_on_both() {
    for direction in ["", " --reverse"] {
        let address = free_address();
        let listener = lab(&format!("order --device shm --listen {address}"));
        let plan = format!("--sizes 40,5K --iters 20{direction}");
        assert_whole(&format!("--device shm --connect {address} {plan}"), 200, "query");
        assert!(listener.wait().text(0).contains("None of 200 messages was torn"));
    }
}

#[test]
fn a_clean_run_leaves_a_never_and_a_guarantee_as_they_are() {
    assert_whole("--device sim:vendor=0xffffff --iters 1", 30, "never");
    assert_whole("--device sim --set in_order_placement=never --iters 1", 30, "never");
    assert_whole("--device sim:vendor=0x2c9,part=0x5a44 --iters 1", 30, "guaranteed");
}

#[test]
fn a_never_for_one_port_at_the_other_host_is_not_loosened() {
    let never = "[x]\nvendor_id = 0x73686d\nvendor_part_id = 0\ndevice_name = shm\n\
                 in_order_placement = never";
    let (folder, address) = (Folder::with(&[("site.ini", never)]), free_address());
    let site = folder.path("site.ini");
    let listener =
        lab(&format!("order --device shm --listen {address} --params {}", site.display()));
    assert_whole(&format!("--device shm --connect {address} --iters 1"), 30, "never");
    listener.wait().expect(0);
}

mod rxe {
    use super::*;
    use crate::common::eventually;

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn the_kernel_tears_writes() {
        // A tear shows only while the host runs both virtual processors at once.
        eventually("a torn message", || {
            let ended = lab("order --device rxe0 --peer-device rxe1 --iters 40 --json").wait();
            ended.code != Some(0) && placement(&ended.json(1)) == "never"
        });
    }
}

mod rxe_in_order {
    #[test]
    #[ignore = "needs the Soft-RoCE VM with --in-order: run scripts/test"]
    fn the_kernel_tears_nothing() {
        super::assert_whole("--device rxe0 --peer-device rxe1 --iters 40", 1200, "never");
    }
}
