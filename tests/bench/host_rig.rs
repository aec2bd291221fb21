//! On the emulated ConnectX.

#[path = "../../rigs/mlx5/harness.rs"]
mod mlx5_rig;

use crate::{Run, column, one_sided, perftest, verbs};

const BETWEEN_DEVICES: &str = "--device mlx5_0 --peer-device mlx5_1";

/// The rig's count of objects is not checked, since a run ends by killing its child.
fn on_rig(options: &[&str], test: impl FnOnce()) {
    if mlx5_rig::is_on() { test() } else { mlx5_rig::run_with(options, &[], || ()) }
}

#[test]
#[ignore = "needs perftest and the emulated ConnectX: run scripts/test"]
fn perftest_agrees_with_the_manual() {
    on_rig(&[""], || perftest::agrees_with_the_manual(["mlx5_0", "mlx5_1"], None, &[]));
}

#[test]
#[ignore = "needs the emulated ConnectX: run scripts/test"]
fn every_operation_is_right_on_both_layers() {
    on_rig(&["", "--out-of-order --lag 100"], || {
        one_sided::every_access_is_right(BETWEEN_DEVICES, &["posted", "blocking"]);
        verbs::every_request_is_right(BETWEEN_DEVICES, &["rc", "uc", "ud"]);
    });
}

#[test]
#[ignore = "needs the emulated ConnectX: run scripts/test"]
fn a_write_is_polled_only_if_the_adapter_says_that_it_keeps_order() {
    on_rig(&["", "--out-of-order"], || {
        let line =
            "latency --layer verbs --op write --sizes 1K --iters 9 --warmup 0 --verify --json";
        let report = Run::start(&format!("{line} {BETWEEN_DEVICES}")).report();
        let keeps_order = std::env::var_os("MLX5_RIG_IN_ORDER").is_none();
        assert_eq!(column(&report, "path"), [if keeps_order { "polled" } else { "immediate" }]);
    });
}
