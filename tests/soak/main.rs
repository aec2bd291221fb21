//! `eagerlink soak`, scaled down.
#![cfg(feature = "cli")]

#[path = "../common/mod.rs"]
mod common;

use std::process::Command;

use common::{EAGERLINK, Ended, count};
use serde_json::Value;

fn soak(arguments: &str) -> Ended {
    Ended::of(Command::new(EAGERLINK).arg("soak").args(arguments.split(' ')).env_clear())
}

/// Runs a soak that must find nothing, and checks that it did all that it is meant to.
fn passes(messages: u64, arguments: &str, paths: &[&str]) -> Value {
    let report = soak(&format!("--json --messages {messages} {arguments}")).json(0);
    assert!(report["problem"].is_null() && count(&report, "messages") >= messages, "{report}");
    let fates = ["closed", "removed", "killed"].map(|key| count(&report, key));
    assert!(fates.iter().all(|&peers| peers > 0) && count(&report, "stopped") > 0, "{report}");
    assert_eq!(count(&report, "joined"), fates.iter().sum::<u64>(), "{report}");
    assert!(paths.iter().all(|path| count(&report["paths"], path) > 0), "{report}");
    let resources = report["resources"].as_array().unwrap();
    assert!(resources.len() == 6 && resources.iter().all(|it| count(it, "late") > 0), "{report}");
    report
}

#[test]
fn a_short_soak_takes_every_path_and_finds_nothing() {
    let report =
        passes(40_000, "--device shm", &["eager-rdma", "send-recv", "rendezvous", "datagram"]);
    assert_ne!(report["zero_copy_receives"], 0);
}

#[test]
fn a_simulated_fabric_is_refused_at_either_end() {
    for flags in ["--device sim", "--device shm --peer-device sim"] {
        soak(flags).assert_refusal(2, &["peer processes"]);
    }
}

mod rxe {
    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn a_short_soak_on_an_adapter_finds_nothing() {
        let flags = "--device rxe0 --peer-device rxe1 --set peer_timeout=10s --peers 1";
        super::passes(2000, flags, &["send-recv"]);
    }
}
