//! `eagerlink doctor`.

use std::process::Command;

use serde_json::Value;

use crate::common::{EAGERLINK, Ended};

struct Report {
    status: i32,
    checks: Vec<Value>,
}

impl Report {
    /// Runs `command`, which ends in `eagerlink`, with `doctor --json` and `flags`.
    fn of(command: &mut Command, flags: &[&str]) -> Self {
        let ended = Ended::of(command.args(["doctor", "--json"]).args(flags));
        let status = ended.code.unwrap();
        Self { status, checks: ended.json(status)["checks"].as_array().unwrap().clone() }
    }

    /// Asserts that just these checks failed, each with advice that has this part.
    #[track_caller]
    fn assert_problems(&self, expected: &[(&str, &str)]) {
        let failed: Vec<_> = self.checks.iter().filter(|check| check["ok"] == false).collect();
        assert_eq!(failed.len(), expected.len(), "{failed:#?}");
        for (name, part) in expected {
            let matches =
                |it: &&Value| it["name"] == *name && it["advice"].as_str().unwrap().contains(part);
            assert!(failed.iter().any(matches), "no {name:?} with {part:?} in {failed:#?}");
        }
        assert_eq!(self.status, i32::from(!expected.is_empty()));
    }

    fn passed(&self, name: &str) -> bool {
        self.checks.iter().any(|check| check["name"] == name && check["ok"] == true)
    }
}

fn without_libibverbs() -> Command {
    let mut command = Command::new(EAGERLINK);
    command.env("EAGERLINK_LIBIBVERBS", "/nonexistent/libibverbs.so.1");
    command
}

#[test]
fn a_machine_without_libibverbs_is_told_that_shm_still_works() {
    let report = Report::of(&mut without_libibverbs(), &[]);
    report.assert_problems(&[("libibverbs", "still talk through the `shm` device")]);
    assert!(report.passed("shm"));
    let text = Ended::of(without_libibverbs().arg("doctor")).text(1);
    assert!(text.contains("libibverbs: Correct or unset EAGERLINK_LIBIBVERBS"), "{text}");
}

#[test]
fn shm_and_sim_need_nothing_installed() {
    for device in ["shm", "sim:seed=7"] {
        let report = Report::of(&mut without_libibverbs(), &["--device", device]);
        report.assert_problems(&[]);
        assert!(report.passed(device) && report.passed(&format!("{device} transfer")));
    }
}

#[test]
fn a_device_that_opens_and_moves_no_bytes_is_not_well() {
    let report = Report::of(&mut without_libibverbs(), &["--device", "sim:loss=1"]);
    report.assert_problems(&[("sim:loss=1 transfer", "")]);
}

#[test]
fn the_ring_is_reported_and_being_off_is_no_fault() {
    for (flag, finding) in [("--set=mtu=port", "is on: "), ("--no-eager", "is off: turned off")] {
        let report = Report::of(&mut without_libibverbs(), &["--device", "shm", flag]);
        report.assert_problems(&[]);
        let ring = report.checks.iter().find(|check| check["name"] == "shm eager ring").unwrap();
        assert!(ring["finding"].as_str().unwrap().contains(finding), "{ring}");
    }
}

#[test]
#[cfg(target_env = "gnu")]
fn a_library_that_is_not_libibverbs_is_refused() {
    let report = Report::of(Command::new(EAGERLINK).env("EAGERLINK_LIBIBVERBS", "libm.so.6"), &[]);
    report.assert_problems(&[("libibverbs", "Update rdma-core")]);
}

mod host_rig {
    use super::*;
    use crate::mlx5_rig;

    fn report(devices: &str, flags: &[&str]) -> Report {
        let mut command = mlx5_rig::command(&format!("--devices {devices}"), EAGERLINK);
        let mut report = Report::of(&mut command, flags);
        // The host's own limit is not under test.
        let ours = |check: &Value| check["name"] != "locked memory";
        if report.checks.iter().any(|check| !ours(check) && check["ok"] == false) {
            report.checks.retain(ours);
            report.status = report.checks.iter().any(|check| check["ok"] == false).into();
        }
        report
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn healthy_adapters_pass_even_with_a_spare_port_down() {
        let report = report("mlx5_0,mlx4_0,roce0", &[]);
        report.assert_problems(&[]);
        for name in
            ["mlx5_0:1 subnet manager", "mlx4_0:2 transfer", "roce0:1 GID", "mlx5_0:1 direct verbs"]
        {
            assert!(report.passed(name), "{name}");
        }
        let library = report.checks[0]["finding"].as_str().unwrap();
        assert!(
            library.starts_with("loaded from /") && library.contains("libibverbs"),
            "{library}"
        );
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn an_adapter_without_rc_passes_by_a_datagram_and_a_list_is_checked_whole() {
        let report =
            report("efa0,roce0,down0", &["--device=efa0,shm,roce0", "--set=traffic_class=106"]);
        report.assert_problems(&[]);
        for (name, part) in [
            ("efa0:1 queue pair", "no windows"),
            ("efa0:1 transfer", "datagram"),
            ("roce0:1 queue pair", "DSCP 26, ECN 2"),
            ("shm transfer", "intact"),
            ("endpoint ports", "then"),
        ] {
            let check = report.checks.iter().find(|check| check["name"] == name).expect(name);
            assert!(check["finding"].as_str().unwrap().contains(part), "{check}");
        }
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn devices_are_listed_by_rank_for_the_local_rank() {
        for (rank, first) in [("0", "mlx5_0"), ("1", "mlx5_1")] {
            let mut command = mlx5_rig::command("--devices mlx5_0,mlx5_1,down0,mlx4_0", EAGERLINK);
            command.args(["devices", "--json"]).env("SLURM_LOCALID", rank);
            let json = Ended::of(&mut command).json(0);
            let row = |at: usize| {
                ["name", "rank", "rate_gbit", "numa_node"]
                    .map(|key| json["devices"][at][key].to_string())
                    .join(" ")
            };
            assert_eq!(row(0), format!("{first:?} 1 100.0 null"));
            assert_eq!([row(2), row(3)], ["\"mlx4_0:2\" 3 56.0 0", "\"down0\" null null null"]);
            assert_eq!(json["devices"][2]["rank_reason"], "another is faster");
        }
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn each_fault_gets_its_own_remedy() {
        report("mlx5_0,down0,nosm0,denied0,linklocal0", &[]).assert_problems(&[
            ("down0:1 link", "cable"),
            ("nosm0:1 subnet manager", "opensm"),
            ("denied0 access", "read and write access"),
            ("linklocal0:1 GID", "ip addr add"),
        ]);
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn a_named_device_is_the_only_one_checked() {
        let named = |flags| report("mlx5_0,mlx4_0,roce0,down0", flags);
        named(&["--device", "mlx5_0"]).assert_problems(&[]);
        named(&["--device", "mlx4_0:1"]).assert_problems(&[("mlx4_0:1 link", "cable")]);
        named(&["--device", "mlx5_0:3"]).assert_problems(&[("mlx5_0:3 link", "exists")]);
        named(&["--device", "mlx5_7"]).assert_problems(&[("adapters", "mlx5_0")]);
        named(&["--device", "roce0", "--gid-index", "2"])
            .assert_problems(&[("roce0:1 GID", "9 (")]);
    }
}

mod siw {
    use super::*;

    #[test]
    #[ignore = "needs the soft iWARP VM: run scripts/test"]
    fn an_iwarp_adapter_moves_bytes_through_rdma_cm() {
        let report = Report::of(&mut Command::new(EAGERLINK), &["--device", "siw0"]);
        report.assert_problems(&[]);
        assert!(report.passed("siw0:1 transfer"));
    }
}

mod rxe {
    use super::*;

    const AS_NOBODY: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups";

    /// Runs the doctor for `rxe0` after the shell commands `before`, in a mount namespace that
    /// takes what they mount away with it. A descriptor reaches the program wherever it was built.
    fn report(before: &str, user: &str) -> Report {
        let script = format!("{before} && exec {user} /proc/self/fd/3 \"$@\" 3<\"$0\"");
        let mut command = Command::new("unshare");
        Report::of(
            command.args(["--mount", "bash", "-c", &script, EAGERLINK]),
            &["--device", "rxe0"],
        )
    }

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn an_ordinary_user_passes_with_8_mib_of_locked_memory_and_not_with_64_kib() {
        let enough = report("ulimit -l 8192", AS_NOBODY);
        enough.assert_problems(&[]);
        assert!(enough.passed("rxe0:1 transfer") && enough.passed("rdma_cm"));
        report("ulimit -l 64", AS_NOBODY).assert_problems(&[("locked memory", "ulimit -l")]);
    }

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn a_device_file_that_is_forbidden_or_missing_is_reported() {
        let forbid = "mount -t tmpfs none /mnt && cp -a /dev/infiniband/* /mnt && chmod 600 /mnt/uverbs* \
                      && mount --bind /mnt /dev/infiniband";
        report(forbid, AS_NOBODY).assert_problems(&[("rxe0 access", "read and write access")]);
        report("mount -t tmpfs none /dev/infiniband", "")
            .assert_problems(&[("rxe0 access", "--device")]);
    }

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn a_missing_provider_driver_is_reported() {
        // Another rdma-core keeps its list of drivers under its own prefix.
        let hide = r#"library=${EAGERLINK_LIBIBVERBS-} && mount -t tmpfs none "${library%/lib*/*}/etc/libibverbs.d""#;
        report(hide, "").assert_problems(&[("rxe0 driver", "ibverbs-providers")]);
    }
}
