//! Non-blocking sends and receives.

use std::{ffi::c_void, mem};

use eagerlink::{Claim, Completion, Error, ErrorKind, Request};

use crate::{
    arguments::{check_buffer, offer, produce, required, timeout},
    endpoint::{eagerlink_endpoint, with},
    messages::eagerlink_claim,
    result::{EAGERLINK_OK, eagerlink_result, record},
    structures::{
        eagerlink_completion, eagerlink_envelope, eagerlink_peer, eagerlink_request,
        eagerlink_status, read_envelope, report, wanted,
    },
};

/// Writes out how a request ended.
///
/// # Safety
/// `completion` is writable, and `status` is null or writable.
#[inline(always)]
pub(crate) unsafe fn complete(
    ended: Completion,
    completion: *mut eagerlink_completion,
    status: *mut eagerlink_status,
) {
    // C starts only raw requests, which have no buffer to drop.
    mem::forget(ended.buffer);
    // SAFETY: the caller's contract.
    unsafe {
        completion.write_unaligned(eagerlink_completion {
            size: size_of::<eagerlink_completion>(),
            request: ended.request.to_bits(),
            result: report(status, ended.result).map_or_else(record, |()| EAGERLINK_OK),
            reserved: 0,
        });
    }
}

#[cold]
#[inline(never)]
fn none_ended(timeout_ms: i64) -> Error {
    Error::new(ErrorKind::TimedOut, format!("no request ended within {timeout_ms} ms"))
}

/// Starts a send. Leave the buffer unchanged until the request completes or the endpoint is closed.
/// The completion reports any error but a bad pointer or envelope.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_start_send(
    endpoint: *mut eagerlink_endpoint,
    envelope: *const eagerlink_envelope,
    buffer: *const c_void,
    len: usize,
    request: *mut eagerlink_request,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            let start = check_buffer(buffer, len)?;
            let envelope = read_envelope(envelope)?;
            produce(request, "request", || {
                Ok(endpoint.start_send_raw(envelope, start, len).to_bits())
            })
        })
    }
}

/// Starts a receive that matches as eagerlink_recv() does. Leave the buffer alone until the request
/// completes or the endpoint is closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_start_recv(
    endpoint: *mut eagerlink_endpoint,
    peer: eagerlink_peer,
    tag: u64,
    mask: u64,
    buffer: *mut c_void,
    len: usize,
    request: *mut eagerlink_request,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            let start = check_buffer(buffer, len)?;
            let wanted = wanted(peer, tag, mask);
            produce(request, "request", || {
                Ok(endpoint.start_recv_raw(wanted, start, len).to_bits())
            })
        })
    }
}

/// As eagerlink_start_recv(), for a claimed message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_start_recv_claimed(
    endpoint: *mut eagerlink_endpoint,
    claim: eagerlink_claim,
    buffer: *mut c_void,
    len: usize,
    request: *mut eagerlink_request,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            let start = check_buffer(buffer, len)?;
            let claim = Claim::from_bits(claim);
            produce(request, "request", || {
                Ok(endpoint.start_recv_claimed_raw(claim, start, len).to_bits())
            })
        })
    }
}

/// Makes progress, and tells in `done` whether `request` has ended. If so it fills `completion`,
/// and `status` unless that is NULL. The request's own result is in `completion`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_test(
    endpoint: *mut eagerlink_endpoint,
    request: eagerlink_request,
    done: *mut bool,
    completion: *mut eagerlink_completion,
    status: *mut eagerlink_status,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            required(completion, "completion")?;
            produce(done, "done", || {
                Ok(endpoint
                    .test(Request::from_bits(request))?
                    .map(|ended| complete(ended, completion, status))
                    .is_some())
            })
        })
    }
}

/// As eagerlink_test(), for the oldest completion that has not been taken.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_test_any(
    endpoint: *mut eagerlink_endpoint,
    done: *mut bool,
    completion: *mut eagerlink_completion,
    status: *mut eagerlink_status,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            required(completion, "completion")?;
            produce(done, "done", || {
                Ok(endpoint.test_any().map(|ended| complete(ended, completion, status)).is_some())
            })
        })
    }
}

/// Waits for `request` to end, and fills `completion`, and `status` unless that is NULL. The
/// request's own result is in `completion`. After EAGERLINK_ERR_TIMED_OUT the request goes on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_wait(
    endpoint: *mut eagerlink_endpoint,
    request: eagerlink_request,
    timeout_ms: i64,
    completion: *mut eagerlink_completion,
    status: *mut eagerlink_status,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            required(completion, "completion")?;
            endpoint
                .wait(Request::from_bits(request), timeout(timeout_ms))
                .map(|ended| complete(ended, completion, status))
        })
    }
}

/// As eagerlink_wait(), for the oldest completion that has not been taken.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_wait_any(
    endpoint: *mut eagerlink_endpoint,
    timeout_ms: i64,
    completion: *mut eagerlink_completion,
    status: *mut eagerlink_status,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            required(completion, "completion")?;
            endpoint
                .wait_any(timeout(timeout_ms))
                .map(|ended| complete(ended, completion, status))
                .ok_or_else(|| none_ended(timeout_ms))
        })
    }
}

/// Cancels a receive that has not matched, or a send that has not left. It then completes with
/// EAGERLINK_ERR_CANCELLED. `cancelled`, which may be NULL, is false if it was too late.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_cancel(
    endpoint: *mut eagerlink_endpoint,
    request: eagerlink_request,
    cancelled: *mut bool,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            offer(cancelled, endpoint.cancel(Request::from_bits(request)));
            Ok(())
        })
    }
}
