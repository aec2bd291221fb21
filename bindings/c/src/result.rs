//! Result codes, error text, and the wall that panics stop at.

use std::{
    any::Any,
    cell::{Cell, RefCell},
    ffi::{CString, c_char, c_int},
    panic::{self, AssertUnwindSafe},
};

use eagerlink::{Error, ErrorKind, PeerId, Result};

/// EAGERLINK_OK, or one of the negative codes. Later versions may add codes.
pub type eagerlink_result = c_int;

/// Success.
pub const EAGERLINK_OK: eagerlink_result = 0;
/// An argument, a setting or the content of a file is wrong.
pub const EAGERLINK_ERR_INVALID: eagerlink_result = -1;
/// A device, port, library or GID is missing or down.
pub const EAGERLINK_ERR_UNAVAILABLE: eagerlink_result = -2;
/// The device, or this version of the library, cannot do this.
pub const EAGERLINK_ERR_UNSUPPORTED: eagerlink_result = -3;
/// Locked memory, descriptors or device objects ran out. Freeing some cures it.
pub const EAGERLINK_ERR_EXHAUSTED: eagerlink_result = -4;
/// The time allowed passed.
pub const EAGERLINK_ERR_TIMED_OUT: eagerlink_result = -5;
/// The peer is dead or unreachable, or it broke the protocol.
pub const EAGERLINK_ERR_PEER_FAILED: eagerlink_result = -6;
/// The peer closed its endpoint.
pub const EAGERLINK_ERR_PEER_CLOSED: eagerlink_result = -7;
/// The peer refused the connection.
pub const EAGERLINK_ERR_REJECTED: eagerlink_result = -8;
/// The message was longer than the receive buffer.
pub const EAGERLINK_ERR_TRUNCATED: eagerlink_result = -9;
/// The operation was cancelled.
pub const EAGERLINK_ERR_CANCELLED: eagerlink_result = -10;
/// The device or the operating system reported another failure.
pub const EAGERLINK_ERR_IO: eagerlink_result = -11;
/// A bug in the library. An endpoint that met one refuses every call but eagerlink_close(), and
/// may use the buffers of its operations until then.
pub const EAGERLINK_ERR_INTERNAL: eagerlink_result = -12;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
    static LAST_PEER: Cell<Option<PeerId>> = const { Cell::new(None) };
}

/// What failed last on this thread, on which device and peer, and what to do. Empty if nothing
/// has. The text is valid until this thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn eagerlink_last_error() -> *const c_char {
    LAST_ERROR.try_with(|text| text.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The `eagerlink_peer` that this thread's last failure is about, or EAGERLINK_ANY_PEER if it is
/// about none.
#[unsafe(no_mangle)]
pub extern "C" fn eagerlink_last_error_peer() -> u64 {
    LAST_PEER.get().map_or(u64::MAX, PeerId::to_bits)
}

/// The library's version, as "MAJOR.MINOR.PATCH".
#[unsafe(no_mangle)]
pub extern "C" fn eagerlink_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Runs the body of a C function.
#[inline(always)]
pub(crate) fn guard(body: impl FnOnce() -> Result<()>) -> eagerlink_result {
    guard_or(body, || ())
}

#[inline(always)]
pub(crate) fn guard_or(
    body: impl FnOnce() -> Result<()>,
    after_panic: impl FnOnce(),
) -> eagerlink_result {
    // An endpoint that a panic left half-changed is marked as broken, and is not used again.
    match panic::catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => EAGERLINK_OK,
        Ok(Err(error)) => record(error),
        Err(panic) => {
            after_panic();
            record_panic(panic)
        }
    }
}

/// Makes `error` the thread's last one, and returns its code.
#[cold]
#[inline(never)]
pub(crate) fn record(error: Error) -> eagerlink_result {
    remember(error.to_string(), error.peer());
    match error.kind() {
        ErrorKind::InvalidInput => EAGERLINK_ERR_INVALID,
        ErrorKind::Unavailable => EAGERLINK_ERR_UNAVAILABLE,
        ErrorKind::Unsupported => EAGERLINK_ERR_UNSUPPORTED,
        ErrorKind::Exhausted => EAGERLINK_ERR_EXHAUSTED,
        ErrorKind::TimedOut => EAGERLINK_ERR_TIMED_OUT,
        ErrorKind::PeerFailed => EAGERLINK_ERR_PEER_FAILED,
        ErrorKind::PeerClosed => EAGERLINK_ERR_PEER_CLOSED,
        ErrorKind::Rejected => EAGERLINK_ERR_REJECTED,
        ErrorKind::Truncated => EAGERLINK_ERR_TRUNCATED,
        ErrorKind::Cancelled => EAGERLINK_ERR_CANCELLED,
        _ => EAGERLINK_ERR_IO,
    }
}

#[cold]
#[inline(never)]
fn record_panic(panic: Box<dyn Any + Send>) -> eagerlink_result {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    record_bug(text.or(panic.downcast_ref().copied()).unwrap_or("a panic"))
}

#[cold]
#[inline(never)]
pub(crate) fn record_bug(what: &str) -> eagerlink_result {
    remember(format!("a bug in eagerlink: {what}"), None);
    EAGERLINK_ERR_INTERNAL
}

fn remember(text: String, peer: Option<PeerId>) {
    LAST_PEER.set(peer);
    let text = CString::new(text.replace('\0', "\\0")).unwrap_or_default();
    // A call from a thread's destructors may find the text gone already.
    let _ = LAST_ERROR.try_with(|last| last.replace(text));
}

#[cfg(test)]
mod tests {
    use std::{ffi::CStr, ptr};

    use super::*;
    use crate::{endpoint::*, requests::eagerlink_start_recv, structures::EAGERLINK_ANY_PEER};

    #[test]
    fn a_panic_becomes_a_code_and_leaves_its_endpoint_only_to_be_closed() {
        let mut endpoint = ptr::null_mut();
        // SAFETY: the pointers are to locals, and the handle is live until it is closed.
        unsafe {
            assert_eq!(eagerlink_open(ptr::null(), &mut endpoint), EAGERLINK_OK);
            assert_eq!(with(endpoint, |_| panic!("on purpose")), EAGERLINK_ERR_INTERNAL);
            assert_eq!(CStr::from_ptr(eagerlink_last_error()), c"a bug in eagerlink: on purpose");
            assert_eq!(eagerlink_progress(endpoint, ptr::null_mut()), EAGERLINK_ERR_INTERNAL);
            let (any, mut request) = (EAGERLINK_ANY_PEER, 0);
            let result =
                eagerlink_start_recv(endpoint, any, 0, 0, ptr::dangling_mut(), 0, &mut request);
            assert_eq!(result, EAGERLINK_ERR_INTERNAL);
            assert_eq!(eagerlink_close(endpoint, 0), EAGERLINK_OK);
        }
    }
}
