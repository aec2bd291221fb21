//! The `ibverbs` provider, `eagerlink doctor` and rdma_cm, on the stand-in library and in the VM.

#[path = "../standin/mod.rs"]
mod standin;

mod devices;
#[cfg(feature = "cli")]
mod doctor;

/// Asserts that the call fails with this kind of error, and that its text has all these parts.
#[track_caller]
fn assert_fails<T>(result: eagerlink::Result<T>, kind: eagerlink::ErrorKind, parts: &[&str]) {
    let Err(error) = result else { panic!("succeeded, instead of failing with {parts:?}") };
    assert_eq!(error.kind(), kind, "{error}");
    for part in parts {
        assert!(error.to_string().contains(part), "{part:?} is not in: {error}");
    }
}
