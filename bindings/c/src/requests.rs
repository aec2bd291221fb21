//! Non-blocking sends and receives.
//!
//! The three calls that every short message takes first try a half that calls no function, and so
//! saves no registers. If it declines they jump to the whole call, which has the same arguments.

use std::{ffi::c_void, mem};

use eagerlink::{Claim, Completion, Error, ErrorKind, LiveRequest, Request};

use crate::{
    arguments::{check_buffer, is_plain_buffer, offer, produce, required, timeout},
    endpoint::{eagerlink_endpoint, guarded, usable, with},
    messages::eagerlink_claim,
    result::{EAGERLINK_OK, eagerlink_result, record},
    structures::{
        EAGERLINK_HAS_DATA, described, eagerlink_completion, eagerlink_envelope, eagerlink_peer,
        eagerlink_request, eagerlink_status, read_envelope, report, wanted,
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
    unsafe { start_short_send::<false>(endpoint, envelope, buffer, len, request) }
}

/// Each kind of header gets a function of its own.
///
/// # Safety
/// As for [`eagerlink_start_send`].
#[inline(always)]
unsafe fn start_short_send<const HAS_DATA: bool>(
    handle: *mut eagerlink_endpoint,
    envelope: *const eagerlink_envelope,
    buffer: *const c_void,
    len: usize,
    request: *mut eagerlink_request,
) -> eagerlink_result {
    // SAFETY: the caller's contract.
    unsafe {
        if envelope.is_null() {
            return start_any_send(handle, envelope, buffer, len, request);
        }
        let eagerlink_envelope { peer, tag, flags, data, .. } = envelope.read_unaligned();
        if flags != u64::from(HAS_DATA) * EAGERLINK_HAS_DATA {
            let next = if HAS_DATA { start_any_send } else { start_send_with_data };
            return next(handle, envelope, buffer, len, request);
        }
        let to = (peer, tag, HAS_DATA.then_some(data));
        if let Some(endpoint) = usable(handle)
            && !request.is_null()
            && let Some(started) = endpoint.start_short_send(to, buffer.cast(), len)
        {
            request.write_unaligned(started.to_bits());
            return EAGERLINK_OK;
        }
        start_any_send(handle, envelope, buffer, len, request)
    }
}

/// # Safety
/// As for [`eagerlink_start_send`].
#[inline(never)]
unsafe extern "C" fn start_send_with_data(
    endpoint: *mut eagerlink_endpoint,
    envelope: *const eagerlink_envelope,
    buffer: *const c_void,
    len: usize,
    request: *mut eagerlink_request,
) -> eagerlink_result {
    // SAFETY: the caller's contract.
    unsafe { start_short_send::<true>(endpoint, envelope, buffer, len, request) }
}

/// # Safety
/// As for [`eagerlink_start_send`].
#[inline(never)]
unsafe extern "C" fn start_any_send(
    endpoint: *mut eagerlink_endpoint,
    envelope: *const eagerlink_envelope,
    buffer: *const c_void,
    len: usize,
    request: *mut eagerlink_request,
) -> eagerlink_result {
    // SAFETY: the caller's contract.
    unsafe {
        with(endpoint, |endpoint| {
            let start = check_buffer(buffer, len)?;
            let envelope = read_envelope(envelope)?;
            produce(request, "request", || {
                Ok(endpoint.start_any_send(envelope, start, len).to_bits())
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
        if let Some(usable) = usable(endpoint)
            && !request.is_null()
            && is_plain_buffer(buffer, len)
            && let Some(posted) = usable.post_recv(wanted(peer, tag, mask), buffer.cast(), len)
        {
            request.write_unaligned(posted.to_bits());
            return EAGERLINK_OK;
        }
        start_any_recv(endpoint, peer, tag, mask, buffer, len, request)
    }
}

/// # Safety
/// As for [`eagerlink_start_recv`].
#[inline(never)]
unsafe extern "C" fn start_any_recv(
    endpoint: *mut eagerlink_endpoint,
    peer: eagerlink_peer,
    tag: u64,
    mask: u64,
    buffer: *mut c_void,
    len: usize,
    request: *mut eagerlink_request,
) -> eagerlink_result {
    // SAFETY: the caller's contract.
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
        if !done.is_null()
            && !completion.is_null()
            && let Some(usable) = usable(endpoint)
            && let Some(mut live) = usable.look_up(Request::from_bits(request))
        {
            // Writing a status takes more registers than a call may use without saving them.
            if !live.has_ended() || !status.is_null() {
                return test_after_progress(live, done, completion, status, endpoint);
            }
            if complete_success(live, request, done, completion, status) {
                return EAGERLINK_OK;
            }
        }
        test_anything(endpoint, request, done, completion, status)
    }
}

/// Writes out the end of a request that has succeeded. Returns false for one that has failed.
///
/// # Safety
/// `done` and `completion` are writable, and `status` is null or writable.
#[inline(always)]
unsafe fn complete_success(
    live: LiveRequest<'_>,
    request: eagerlink_request,
    done: *mut bool,
    completion: *mut eagerlink_completion,
    status: *mut eagerlink_status,
) -> bool {
    // SAFETY: the caller's contract.
    unsafe {
        let is_taken = live.take(!status.is_null(), |it| status.write_unaligned(described(it)));
        if is_taken {
            let (size, result) = (size_of::<eagerlink_completion>(), EAGERLINK_OK);
            completion.write_unaligned(eagerlink_completion { size, request, result, reserved: 0 });
            done.write(true);
        }
        is_taken
    }
}

/// # Safety
/// As for [`complete_success`], and `live` is of this endpoint.
#[inline(never)]
#[expect(improper_ctypes_definitions, reason = "only Rust calls it; as C it cannot unwind")]
unsafe extern "C" fn test_after_progress(
    mut live: LiveRequest<'_>,
    done: *mut bool,
    completion: *mut eagerlink_completion,
    status: *mut eagerlink_status,
    endpoint: *mut eagerlink_endpoint,
) -> eagerlink_result {
    // SAFETY: the caller's contract.
    unsafe {
        let result =
            if live.has_ended() { EAGERLINK_OK } else { guarded(endpoint, || live.progress()) };
        if result != EAGERLINK_OK || !live.has_ended() {
            done.write(false);
            return result;
        }
        let request = live.request().to_bits();
        if complete_success(live, request, done, completion, status) {
            return EAGERLINK_OK;
        }
        test_anything(endpoint, request, done, completion, status)
    }
}

/// # Safety
/// As for [`eagerlink_test`].
#[inline(never)]
unsafe extern "C" fn test_anything(
    endpoint: *mut eagerlink_endpoint,
    request: eagerlink_request,
    done: *mut bool,
    completion: *mut eagerlink_completion,
    status: *mut eagerlink_status,
) -> eagerlink_result {
    // SAFETY: the caller's contract.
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

/// As eagerlink_cancel(), and a long or synchronous send that its receiver knows of is asked back. Its
/// completion tells the outcome, and may wait for the receiver's next call. `asked` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_recall(
    endpoint: *mut eagerlink_endpoint,
    request: eagerlink_request,
    asked: *mut bool,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            offer(asked, endpoint.recall(Request::from_bits(request)));
            Ok(())
        })
    }
}
