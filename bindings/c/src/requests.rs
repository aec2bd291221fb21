//! Non-blocking sends and receives.
//!
//! The three calls that every short message takes first try a half that calls no function, and so
//! saves few registers. If it declines they jump to the whole call, which has the same arguments.

use std::{ffi::c_void, mem};

use eagerlink::{Claim, Completion, Error, ErrorKind, LiveRequest, Request, Stage};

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
        let name = |started: Request| request.write_unaligned(started.to_bits());
        if let Some(endpoint) = usable(handle)
            && !request.is_null()
            && endpoint.start_short_send(to, buffer.cast(), len, name).is_some()
        {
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
            && let Some((live, stage)) = usable.look_up(Request::from_bits(request))
        {
            match stage {
                Stage::NextByRing => {
                    return test_next::<true>(endpoint, status, done, completion, live);
                }
                Stage::NextByChannel => {
                    return test_next::<false>(endpoint, status, done, completion, live);
                }
                Stage::Running => {
                    return test_after_progress(endpoint, status, done, completion, live);
                }
                // Writing a status takes more registers than a call may use without saving them.
                Stage::Ended if !status.is_null() => {
                    return test_ended(endpoint, status, done, completion, live);
                }
                Stage::Ended => {}
            }
            if live.take(false, |_| ()) {
                return succeed(request, done, completion);
            }
        }
        test_anything(endpoint, request, done, completion, status)
    }
}

/// # Safety
/// `done` and `completion` are writable.
#[inline(always)]
unsafe fn succeed(
    request: eagerlink_request,
    done: *mut bool,
    completion: *mut eagerlink_completion,
) -> eagerlink_result {
    let (size, result) = (size_of::<eagerlink_completion>(), EAGERLINK_OK);
    // SAFETY: the caller's contract.
    unsafe {
        completion.write_unaligned(eagerlink_completion { size, request, result, reserved: 0 });
        done.write(true);
    }
    result
}

/// # Safety
/// As for [`succeed`]. `status` is null or writable, and `live` is of this endpoint.
#[inline(never)]
#[expect(improper_ctypes_definitions, reason = "only Rust calls it; as C it cannot unwind")]
unsafe extern "C" fn test_after_progress(
    endpoint: *mut eagerlink_endpoint,
    status: *mut eagerlink_status,
    done: *mut bool,
    completion: *mut eagerlink_completion,
    mut live: LiveRequest<'_>,
) -> eagerlink_result {
    // SAFETY: the caller's contract.
    unsafe {
        let result = guarded(endpoint, || {
            live.progress();
            Ok(())
        });
        if result == EAGERLINK_OK && live.has_ended() {
            return take_ended(endpoint, status, done, completion, live);
        }
        done.write(false);
        result
    }
}

/// # Safety
/// As for [`test_after_progress`] and [`LiveRequest::receive`].
#[inline(never)]
#[expect(improper_ctypes_definitions, reason = "as above")]
unsafe extern "C" fn test_next<const BY_RING: bool>(
    endpoint: *mut eagerlink_endpoint,
    status: *mut eagerlink_status,
    done: *mut bool,
    completion: *mut eagerlink_completion,
    mut live: LiveRequest<'_>,
) -> eagerlink_result {
    let mut is_declined = false;
    // SAFETY: the caller's contract.
    unsafe {
        let result = guarded(
            endpoint,
            #[inline(always)]
            || {
                is_declined = !live.receive::<BY_RING>(
                    #[inline(always)]
                    |request, it| {
                        succeed(request.to_bits(), done, completion);
                        offer(status, described(it));
                    },
                );
                Ok(())
            },
        );
        if is_declined {
            test_after_progress(endpoint, status, done, completion, live)
        } else {
            result
        }
    }
}

/// # Safety
/// As for [`take_ended`].
#[inline(never)]
#[expect(improper_ctypes_definitions, reason = "as above")]
unsafe extern "C" fn test_ended(
    endpoint: *mut eagerlink_endpoint,
    status: *mut eagerlink_status,
    done: *mut bool,
    completion: *mut eagerlink_completion,
    live: LiveRequest<'_>,
) -> eagerlink_result {
    // SAFETY: the caller's contract.
    unsafe { take_ended(endpoint, status, done, completion, live) }
}

/// # Safety
/// As for [`test_after_progress`], and the request has ended.
#[inline(always)]
unsafe fn take_ended(
    endpoint: *mut eagerlink_endpoint,
    status: *mut eagerlink_status,
    done: *mut bool,
    completion: *mut eagerlink_completion,
    mut live: LiveRequest<'_>,
) -> eagerlink_result {
    let request = live.request().to_bits();
    // SAFETY: the caller's contract.
    unsafe {
        if live.take(!status.is_null(), |it| status.write_unaligned(described(it))) {
            return succeed(request, done, completion);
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
    let mut done = false;
    // SAFETY: the contract.
    unsafe {
        let result = eagerlink_test(endpoint, request, &mut done, completion, status);
        if done || result != EAGERLINK_OK {
            return result;
        }
        with(endpoint, |endpoint| {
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

#[cfg(test)]
mod tests {
    use std::ptr;

    use super::*;
    use crate::{endpoint::*, result::EAGERLINK_ERR_INVALID, structures::EAGERLINK_EXACT_TAG};

    /// The request's result, and its message's tag, flags, data and length.
    ///
    /// # Safety
    /// The endpoint is open.
    unsafe fn test(endpoint: *mut eagerlink_endpoint, request: u64) -> Option<(i32, [u64; 4])> {
        // SAFETY: the structures are integers, and the pointers are to locals.
        unsafe {
            let (mut done, mut completion, mut it) = mem::zeroed();
            let result = eagerlink_test(endpoint, request, &mut done, &mut completion, &mut it);
            assert!(!done || completion.request == request);
            let message = [it.tag, it.flags, it.data, it.len as u64];
            (done || result != EAGERLINK_OK).then_some((result | completion.result, message))
        }
    }

    #[test]
    fn each_request_gets_its_own_message_once_in_whatever_order_they_are_tested() {
        const ORDERS: [[usize; 3]; 4] = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [2, 1, 0]];
        let (mut ends, mut peers, mut address) = ([ptr::null_mut(); 2], [0; 2], [0u8; 64]);
        // SAFETY: the pointers are to locals, which outlive their requests.
        unsafe {
            ends.iter_mut().for_each(|end| assert_eq!(eagerlink_open(ptr::null(), end), 0));
            for at in 0..2 {
                eagerlink_address(ends[1 - at], address.as_mut_ptr().cast());
                eagerlink_add_peer(ends[at], address.as_ptr().cast(), 64, &mut peers[at]);
            }
            let finish = |at: usize, request| loop {
                match test(ends[at], request) {
                    Some(ended) => break ended,
                    None => eagerlink_progress(ends[1 - at], ptr::null_mut()),
                };
            };
            for round in 0..600 {
                let (len, flags) = (round % 150, round as u64 / 16 % 2 * EAGERLINK_HAS_DATA);
                let (mut buffers, mut receives, mut send) = ([[0u8; 150]; 3], [0; 3], 0);
                for (tag, (buffer, request)) in (0..).zip(buffers.iter_mut().zip(&mut receives)) {
                    let (buffer, mask) = (buffer.as_mut_ptr().cast(), EAGERLINK_EXACT_TAG);
                    eagerlink_start_recv(ends[1], peers[1], tag, mask, buffer, 150, request);
                }
                let bytes = |at: usize| (1..=len).map(move |byte| (byte + at + round) as u8);
                for at in ORDERS[round % 4] {
                    let (tag, message) = (at as u64, Vec::from_iter(bytes(at)));
                    let to = eagerlink_envelope { size: 0, peer: peers[0], tag, flags, data: 9 };
                    eagerlink_start_send(ends[0], &to, message.as_ptr().cast(), len, &mut send);
                    assert_eq!(finish(0, send), (0, [tag, flags, 9 * flags, len as u64]));
                }
                for at in ORDERS[round / 4 % 4] {
                    let expected = [at as u64, flags, 9 * flags, len as u64];
                    assert_eq!(finish(1, receives[at]), (0, expected));
                    assert!(buffers[at].into_iter().eq(bytes(at).chain([0; 150]).take(150)));
                    assert_eq!(finish(1, receives[at]).0, EAGERLINK_ERR_INVALID);
                }
                // The first two records head the lists, and keep the count that all start with.
                for index in (0..2).filter(|_| round == 0) {
                    assert_eq!(finish(1, receives[0] >> 32 << 32 | index).0, EAGERLINK_ERR_INVALID);
                }
            }
            ends.into_iter().for_each(|end| _ = eagerlink_close(end, 0));
        }
    }
}
