//! `eagerlink soak`, scaled down.
#![cfg(feature = "cli")]

use std::process::{Command, Output};

use serde_json::Value;

fn soak(arguments: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_eagerlink"));
    command.arg("soak").args(arguments.split(' ')).env_clear().output().unwrap()
}

/// Runs a soak that must find nothing, and checks that it did all that it is meant to.
fn passes(messages: u64, arguments: &str, paths: &[&str]) -> Value {
    let output = soak(&format!("--json --messages {messages} {arguments}"));
    let (out, err) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "{out}{err}");
    let report: Value = serde_json::from_str(&out).unwrap();
    let count = |value: &Value| value.as_u64().unwrap();
    assert!(report["problem"].is_null() && count(&report["messages"]) >= messages, "{out}");
    let fates = ["closed", "removed", "killed"].map(|key| count(&report[key]));
    assert!(fates.iter().all(|&peers| peers > 0) && count(&report["stopped"]) > 0, "{out}");
    assert_eq!(count(&report["joined"]), fates.iter().sum::<u64>(), "{out}");
    assert!(paths.iter().all(|path| count(&report["paths"][path]) > 0), "{out}");
    let resources = report["resources"].as_array().unwrap();
    assert!(resources.len() == 6 && resources.iter().all(|it| count(&it["late"]) > 0), "{out}");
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
        let output = soak(flags);
        assert_eq!(output.status.code(), Some(2), "{output:?}");
        assert!(String::from_utf8_lossy(&output.stderr).contains("peer processes"), "{output:?}");
    }
}

mod rxe {
    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn a_short_soak_on_an_adapter_finds_nothing() {
        let flags = "--device rxe0 --peer-device rxe1 --set peer_timeout=3s --peers 1";
        super::passes(2000, flags, &["send-recv"]);
    }
}
