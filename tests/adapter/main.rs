//! The `ibverbs` provider, `eagerlink doctor` and rdma_cm, on the emulated ConnectX and in the VM.

#[path = "../common/mod.rs"]
mod common;

mod cm;
mod devices;
#[cfg(feature = "cli")]
mod doctor;
mod rping;
mod traffic;

use common::{assert_fails, mlx5_rig};

/// How long a test waits for something that should happen at once.
const PATIENCE: std::time::Duration = std::time::Duration::from_secs(30);
