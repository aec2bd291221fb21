//! `fi_cq_*`. Reading a queue is what makes its domain's endpoints progress.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    thread,
};

use super::{
    copy_text,
    object::{Object, header, shared},
    required, status,
};
use crate::{
    errno::{Errno, require},
    offer::{MAX_ERROR_TEXT, within},
    state::{CompletionQueue, State},
    sys::*,
};

pub static FID: fi_ops =
    table!(fi_ops { close: close } refused bind control ops_open tostr ops_set);
static CALLS: fi_ops_cq = table!(fi_ops_cq { read: read, readerr: read_error, strerror: describe }
    refused readfrom sread sreadfrom signal);

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attributes: *mut fi_cq_attr,
    out: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    let handle = fid_cq { fid: header(FI_CLASS_CQ, context, &FID), ops: shared(&CALLS) };
    // SAFETY: the contract.
    status(|| unsafe {
        let fi_cq_attr { format, wait_obj, flags, .. } = *required(attributes)?;
        require(wait_obj == FI_WAIT_NONE && within(flags, FI_AFFINITY), Errno::NO_SUCH_CALL)?;
        let entry_size = match format {
            FI_CQ_FORMAT_UNSPEC | FI_CQ_FORMAT_CONTEXT => size_of::<fi_cq_entry>(),
            FI_CQ_FORMAT_MSG => size_of::<fi_cq_msg_entry>(),
            FI_CQ_FORMAT_DATA => size_of::<fi_cq_data_entry>(),
            FI_CQ_FORMAT_TAGGED => size_of::<fi_cq_tagged_entry>(),
            _ => return Err(Errno::INVALID),
        };
        let insert =
            |state: &mut State| state.targets.queues.insert(CompletionQueue::new(entry_size));
        Object::open(handle, &Object::of(domain).domain, out, insert)
    })
}

unsafe extern "C" fn close(handle: *mut fid) -> c_int {
    // SAFETY: the contract.
    status(|| unsafe { Object::close(handle.cast::<fid_cq>(), State::close_queue) })
}

const AGAIN: isize = -libc::EAGAIN as isize;

unsafe extern "C" fn read(handle: *mut fid_cq, entries: *mut c_void, count: usize) -> isize {
    // SAFETY: the contract.
    unsafe {
        // Apart from the rest, a read that rests saves no registers.
        let rests = |state: &mut State, slot: usize| state.targets.queues[slot].rests();
        if count > 0 && !Object::of(handle).domain.has_lock() && Object::enter(handle, rests) {
            return AGAIN;
        }
        poll_and_read(handle, entries.cast(), count)
    }
}

/// # Safety
/// `handle` may be entered, and `entries` is null or has room for `count` in the queue's format.
#[inline(never)]
unsafe extern "C" fn poll_and_read(handle: *mut fid_cq, entries: *mut u8, count: usize) -> isize {
    if entries.is_null() && count > 0 {
        return -libc::EINVAL as isize;
    }
    let mut should_yield = false;
    // SAFETY: the caller's contract.
    let result = unsafe {
        Object::enter(
            handle,
            #[inline(always)]
            |state, slot| {
                let queue = &mut state.targets.queues[slot];
                let empty = queue.is_empty();
                if count > 0 && queue.rests() {
                    return AGAIN;
                }

                should_yield = (empty || count == 0) && state.poll();
                take(&mut state.targets.queues[slot], entries, count)
            },
        )
    };
    if should_yield {
        thread::yield_now();
    }
    result
}

/// # Safety
/// `entries` has room for `count` entries of the queue's format.
#[inline(never)]
unsafe fn take(queue: &mut CompletionQueue, entries: *mut u8, count: usize) -> isize {
    if queue.is_empty() {
        return AGAIN;
    }
    let mut taken = 0;
    while taken < count
        && let Some(entry) = queue.take_success()
    {
        // SAFETY: the caller's contract.
        unsafe { write_entry(entry, entries.add(taken * queue.entry_size), queue.entry_size) };
        taken += 1;
    }
    if taken == 0 && count > 0 { -FI_EAVAIL as isize } else { taken as isize }
}

/// # Safety
/// `to` has room for `size` bytes, which is the size of one of the formats.
#[inline(always)]
unsafe fn write_entry(entry: fi_cq_tagged_entry, to: *mut u8, size: usize) {
    // SAFETY: the caller's contract, and no format is longer than the tagged one.
    unsafe {
        if size == size_of_val(&entry) {
            to.cast::<fi_cq_tagged_entry>().write_unaligned(entry);
        } else {
            let in_memory = entry;
            to.copy_from_nonoverlapping((&raw const in_memory).cast(), size);
        }
    }
}

unsafe extern "C" fn read_error(handle: *mut fid_cq, out: *mut fi_cq_err_entry, _: u64) -> isize {
    // SAFETY: the contract.
    let Some(out) = (unsafe { out.as_mut() }) else { return -libc::EINVAL as isize };
    let report = |state: &mut State, slot: usize| {
        let queue = &mut state.targets.queues[slot];
        let Some((entry, failure)) = queue.take_failure() else { return AGAIN };
        // Open MPI passes the same entry again, with the queue's buffer still in it.
        let own = queue.error_text.as_mut_ptr().cast::<c_void>();
        let (err_data, room) = match (out.err_data, out.err_data_size) {
            (theirs, room @ 1..) if !theirs.is_null() && theirs != own => (theirs, room),
            _ => (own, MAX_ERROR_TEXT),
        };
        let text = failure.cause.map(|cause| cause.to_string()).unwrap_or_default();
        let fi_cq_tagged_entry { op_context, flags, len, buf, data, tag } = entry;
        *out = fi_cq_err_entry {
            op_context,
            flags,
            len,
            buf,
            data,
            tag,
            olen: failure.overflow,
            err: failure.errno.0,
            prov_errno: failure.errno.0,
            err_data,
            // SAFETY: either buffer has `room` bytes.
            err_data_size: unsafe { copy_text(text.as_bytes(), err_data.cast(), room) },
        };
        1
    };
    // SAFETY: the contract.
    unsafe { Object::enter(handle, report) }
}

/// An error entry's `err_data` is already its text.
unsafe extern "C" fn describe(
    _: *mut fid_cq,
    errno: c_int,
    err_data: *const c_void,
    buffer: *mut c_char,
    room: usize,
) -> *const c_char {
    // SAFETY: the contract: `err_data` is null or what `read_error` wrote, which ends in a NUL.
    let known = (!err_data.is_null()).then(|| unsafe { CStr::from_ptr(err_data.cast()) });
    let text = known.filter(|text| !text.is_empty()).unwrap_or(match errno {
        libc::ENOMSG => c"no message matches",
        _ => c"the cause is in the error entry's err_data",
    });
    // SAFETY: the contract.
    let copied = unsafe { copy_text(text.to_bytes(), buffer, room) };
    if copied == 0 { text.as_ptr() } else { buffer }
}
