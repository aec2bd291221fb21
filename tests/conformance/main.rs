//! The cases of `eagerlink qualify` as a test for each device, and those that only a rig can run.

#[path = "../common/mod.rs"]
mod common;
#[path = "../../src/bin/eagerlink/qualify/conformance/mod.rs"]
mod suite;

mod allocations;
mod examples;
mod hardware;
mod interop;
mod leaks;
mod loss;
mod owners;
mod rigs;

use common::mlx5_rig;
use suite::*;

/// Makes a test of each case, by calling `$run` with it.
macro_rules! tests {
    ($run:path, $(#[$mark:meta])?, []) => {};
    ($run:path, $(#[$mark:meta])?, [$module:ident::{$($case:ident),* $(,)?}, $($rest:tt)*]) => {
        mod $module {
            tests!(@each $run, [$(#[$mark])?], $module, $($case)*);
        }
        tests!($run, $(#[$mark])?, [$($rest)*]);
    };
    (@each $run:path, $marks:tt, $module:ident, $($case:ident)*) => {
        $(tests!(@one $run, $marks, $module, $case);)*
    };
    (@one $run:path, [$($mark:tt)*], $module:ident, $case:ident) => {
        #[test]
        $($mark)*
        fn $case() {
            $run(crate::$module::$case);
        }
    };
}

macro_rules! suite {
    ($run:path $(, #[$mark:meta])?) => {
        crate::suite::with_cases!(tests!($run, $(#[$mark])?,));
        // These try the safe layer rather than the device, so the command leaves them out.
        tests!($run, $(#[$mark])?, [
            interop::{
                raw_pointers_are_libibverbs_own_objects,
                a_context_and_a_domain_of_c_code_are_adopted_and_left_open,
            },
            owners::{
                an_owner_that_reallocates_at_each_look_is_asked_once,
                an_owner_that_panics_when_asked_for_its_bytes_is_freed,
                an_owner_that_panics_when_dropped_leaves_the_queue_in_order,
                a_shared_owner_that_panics_when_dropped_frees_its_slot,
                an_owner_may_drop_a_queue_pair_of_the_queue_that_frees_it,
            },
            leaks::{
                forgotten_exposed_memory_stays_where_peers_write,
                a_forgotten_queue_pair_keeps_its_buffers_alive,
                forgotten_queues_and_completions_only_leak,
            },
        ]);
    };
}

/// For the devices whose rig can lose packets.
macro_rules! lossy_suite {
    ($run:path $(, #[$mark:meta])?) => {
        tests!($run, $(#[$mark])?, [
            loss::{
                retry_cnt_0_fails_under_loss_where_6_survives,
                a_port_counts_its_retransmissions_and_naks,
            },
        ]);
    };
}

mod shm {
    suite!(crate::rigs::on_shm);
}

mod sim {
    suite!(crate::rigs::on_sim);
    lossy_suite!(crate::rigs::on_lossy_sim);
}

mod rxe {
    suite!(crate::rigs::on_rxe, #[ignore = "needs the Soft-RoCE VM: run scripts/test"]);
    lossy_suite!(crate::rigs::on_lossy_rxe, #[ignore = "needs the Soft-RoCE VM: run scripts/test"]);
}

mod host_rig {
    suite!(crate::rigs::on_mlx5, #[ignore = "needs a C compiler: run scripts/test"]);
}
