//! One-sided requests.

use std::ffi::{c_int, c_void};

use eagerlink::{Atomic, Batch, Block, Endpoint, RemoteWindow, Request, Result};

use crate::{
    arguments::{bytes, check_buffer, invalid, produce, shared},
    endpoint::{eagerlink_endpoint, with},
    result::eagerlink_result,
    structures::{eagerlink_envelope, eagerlink_request, read_envelope},
    windows::eagerlink_remote_window,
};

/// Adds `value` to a 64-bit word.
pub const EAGERLINK_FETCH_ADD: c_int = 0;
/// Sets a 64-bit word to `value` if it is `expected`.
pub const EAGERLINK_COMPARE_SWAP: c_int = 1;
/// As EAGERLINK_FETCH_ADD, for 32 bits. The 64-bit word around it must lie in the window.
pub const EAGERLINK_FETCH_ADD_32: c_int = 2;
/// As EAGERLINK_COMPARE_SWAP, in the same way.
pub const EAGERLINK_COMPARE_SWAP_32: c_int = 3;

/// A run of bytes that a batch moves.
#[repr(C)]
#[derive(Debug)]
pub struct eagerlink_block {
    /// Where it starts in the window.
    pub remote: usize,
    /// Where it starts in the buffer.
    pub local: usize,
    /// Its length in bytes.
    pub len: usize,
}

/// # Safety
/// The pointers are as for [`eagerlink_start_put`].
#[inline(always)]
unsafe fn start(
    endpoint: *mut eagerlink_endpoint,
    window: *const eagerlink_remote_window,
    request: *mut eagerlink_request,
    begin: impl FnOnce(&mut Endpoint, &RemoteWindow) -> Result<Request>,
) -> eagerlink_result {
    // SAFETY: the caller's contract.
    unsafe {
        with(endpoint, |endpoint| {
            let window = &shared(window, "window")?.0;
            produce(request, "request", || begin(endpoint, window).map(Request::to_bits))
        })
    }
}

/// Starts to write bytes at `offset`. Leave the buffer unchanged until the request completes, when
/// they are in the window. Accesses that are under way at once land in no order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_start_put(
    endpoint: *mut eagerlink_endpoint,
    window: *const eagerlink_remote_window,
    offset: usize,
    buffer: *const c_void,
    len: usize,
    request: *mut eagerlink_request,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        start(endpoint, window, request, |endpoint, window| {
            Ok(endpoint.start_put_raw(window, offset, check_buffer(buffer, len)?, len))
        })
    }
}

/// Starts to read the bytes at `offset`. Leave the buffer alone until the request completes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_start_get(
    endpoint: *mut eagerlink_endpoint,
    window: *const eagerlink_remote_window,
    offset: usize,
    buffer: *mut c_void,
    len: usize,
    request: *mut eagerlink_request,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        start(endpoint, window, request, |endpoint, window| {
            Ok(endpoint.start_get_raw(window, offset, check_buffer(buffer, len)?, len))
        })
    }
}

/// Starts an atomic, such as EAGERLINK_FETCH_ADD, on the aligned word at `offset`. The word's old
/// value is the `data` of the request's status.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_start_atomic(
    endpoint: *mut eagerlink_endpoint,
    window: *const eagerlink_remote_window,
    offset: usize,
    operation: c_int,
    value: u64,
    expected: u64,
    request: *mut eagerlink_request,
) -> eagerlink_result {
    let narrow = |it| u32::try_from(it).map_err(|_| invalid(format!("{it} does not fit 32 bits")));
    let begin = |endpoint: &mut Endpoint, window: &RemoteWindow| {
        let atomic = match operation {
            EAGERLINK_FETCH_ADD => Atomic::FetchAdd(value),
            EAGERLINK_COMPARE_SWAP => Atomic::CompareSwap { expected, new: value },
            EAGERLINK_FETCH_ADD_32 => Atomic::FetchAdd32(narrow(value)?),
            EAGERLINK_COMPARE_SWAP_32 => {
                Atomic::CompareSwap32 { expected: narrow(expected)?, new: narrow(value)? }
            }
            _ => return Err(invalid(format!("no atomic has the number {operation}"))),
        };
        Ok(endpoint.start_atomic(window, offset, atomic))
    };
    // SAFETY: the contract.
    unsafe { start(endpoint, window, request, begin) }
}

/// Starts `count` puts from one buffer, or with `is_put` false as many gets into it, as one request.
/// If any block is out of bounds, none moves. With a `notice`, which may be NULL, the window's owner
/// gets that empty message once all have moved. Only the buffer need outlast the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_start_batch(
    endpoint: *mut eagerlink_endpoint,
    window: *const eagerlink_remote_window,
    is_put: bool,
    blocks: *const eagerlink_block,
    count: usize,
    buffer: *mut c_void,
    len: usize,
    notice: *const eagerlink_envelope,
    request: *mut eagerlink_request,
) -> eagerlink_result {
    // SAFETY: the contract. `bytes` refuses a list that is null or impossibly long.
    unsafe {
        start(endpoint, window, request, |endpoint, window| {
            bytes(blocks.cast(), count.saturating_mul(size_of::<eagerlink_block>()))?;
            let blocks = (0..count).map(|at| {
                let eagerlink_block { remote, local, len } = blocks.add(at).read_unaligned();
                Block { remote, local, len }
            });
            let mut batch = if is_put { Batch::put(blocks) } else { Batch::get(blocks) };
            if !notice.is_null() {
                batch = batch.notice(read_envelope(notice)?);
            }
            Ok(endpoint.start_batch_raw(window, batch, check_buffer(buffer, len)?, len))
        })
    }
}
