//! The `ibverbs` provider, `eagerlink doctor` and rdma_cm, on the emulated ConnectX and in the VM.

#[path = "../../rigs/mlx5/harness.rs"]
mod mlx5_rig;

mod cm;
mod devices;
#[cfg(feature = "cli")]
mod doctor;
mod rping;
mod traffic;

/// How long a test waits for something that should happen at once.
const PATIENCE: std::time::Duration = std::time::Duration::from_secs(30);

/// Asserts that the call fails with this kind of error, and that its text has all these parts.
#[track_caller]
fn assert_fails<T>(result: eagerlink::Result<T>, kind: eagerlink::ErrorKind, parts: &[&str]) {
    let Err(error) = result else { panic!("succeeded, instead of failing with {parts:?}") };
    assert_eq!(error.kind(), kind, "{error}");
    for part in parts {
        assert!(error.to_string().contains(part), "{part:?} is not in: {error}");
    }
}
