//! `fi_cq_*`. Reading a queue is what makes its domain's endpoints progress.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    hint, mem,
    ptr::{self, NonNull},
    slice, thread,
};

use super::{
    arguments::{copy_text, required, status},
    lock::Turn,
    object::{Object, header, shared},
    waiting,
};
use crate::{
    errno::{Errno, require},
    offer::{MAX_ERROR_TEXT, within},
    owned::Owned,
    resources::CompletionQueue,
    state::State,
    sys::*,
};

/// Its slot, and the queue in that slot.
pub type QueueObject = Object<fid_cq, (usize, NonNull<CompletionQueue>)>;

pub static FID: fi_ops =
    table!(fi_ops { close: close } refused bind control ops_open tostr ops_set);
static CALLS: fi_ops_cq = table!(fi_ops_cq {
    read: read,
    readfrom: read_from,
    readerr: read_error,
    sread: wait,
    sreadfrom: wait_from,
    signal: signal,
    strerror: describe,
});

static TAGGED_CALLS: fi_ops_cq = fi_ops_cq { read: Some(read_tagged), ..CALLS };

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attributes: *mut fi_cq_attr,
    out: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the contract.
    status(|| unsafe {
        let fi_cq_attr { format, wait_obj, flags, .. } = *required(attributes)?;
        require(waiting::is_offered(wait_obj) && within(flags, FI_AFFINITY), Errno::NO_SUCH_CALL)?;
        let entry_size = match format {
            FI_CQ_FORMAT_UNSPEC | FI_CQ_FORMAT_CONTEXT => size_of::<fi_cq_entry>(),
            FI_CQ_FORMAT_MSG => size_of::<fi_cq_msg_entry>(),
            FI_CQ_FORMAT_DATA => size_of::<fi_cq_data_entry>(),
            FI_CQ_FORMAT_TAGGED => size_of::<fi_cq_tagged_entry>(),
            _ => return Err(Errno::INVALID),
        };
        let calls = if format == FI_CQ_FORMAT_TAGGED { &TAGGED_CALLS } else { &CALLS };
        let handle = fid_cq { fid: header(FI_CLASS_CQ, context, &FID), ops: shared(calls) };
        let queue = Owned::new(CompletionQueue::new(entry_size));
        let pointer = queue.pointer();
        let insert = |state: &mut State| Ok((state.resources.queues.insert(queue), pointer));
        Object::open(handle, &Object::of(domain).domain, out, insert)
    })
}

unsafe extern "C" fn close(handle: *mut fid) -> c_int {
    // SAFETY: the contract.
    status(|| unsafe {
        let QueueObject { domain, slot: (slot, _), .. } = QueueObject::behind(handle.cast());
        domain.control(|state| state.close_queue(*slot)).map(|()| QueueObject::free(handle.cast()))
    })
}

/// Runs a data call on the domain's state and the queue's slot.
///
/// # Safety
/// The contract.
#[inline(always)]
unsafe fn operate<T>(handle: *mut fid_cq, act: impl FnOnce(&mut State, usize) -> T) -> T {
    // SAFETY: the contract.
    unsafe {
        let QueueObject { domain, slot: (slot, _), .. } = QueueObject::behind(handle);
        domain.operate(|state| act(state, *slot))
    }
}

const AGAIN: isize = -libc::EAGAIN as isize;

/// As [`read`], but a receive that ends meanwhile is written straight to the caller's entries.
unsafe extern "C" fn read_tagged(handle: *mut fid_cq, entries: *mut c_void, count: usize) -> isize {
    // SAFETY: the contract, and the turn makes these the only references to the state.
    unsafe {
        let object @ QueueObject { domain, slot: (slot, queue), .. } = QueueObject::behind(handle);
        if count > 0
            && !entries.is_null()
            && let Some(turn) = domain.lock.try_enter()
        {
            let (queue, state) = (&mut *queue.as_ptr(), &mut *domain.state.get());
            if !queue.is_empty() {
                if state.admit_read() {
                    state.resources.note_read(*slot);
                    return take_tagged(queue, entries, count, turn);
                }
            } else if state.resources.rests(*slot) {
                return AGAIN;
            } else if state.admit_read() {
                return poll_tagged(object, entries, count, turn);
            }
        }
        read(handle, entries, count)
    }
}

/// The two ways on from [`read_tagged`], which are kept apart so that it saves no registers.
///
/// # Safety
/// `entries` has room for `count`, which is not 0.
#[inline(never)]
unsafe extern "C" fn take_tagged(
    queue: &mut CompletionQueue,
    entries: *mut c_void,
    count: usize,
    _: Turn<'_>,
) -> isize {
    // SAFETY: the caller's contract.
    unsafe {
        hint::assert_unchecked(count > 0 && queue.entry_size == size_of::<fi_cq_tagged_entry>());
        take(queue, entries.cast(), count, ptr::null_mut())
    }
}

/// # Safety
/// As for [`take_tagged`], and the turn is that of the queue's domain.
#[inline(never)]
unsafe extern "C" fn poll_tagged(
    object: &QueueObject,
    entries: *mut c_void,
    count: usize,
    turn: Turn<'_>,
) -> isize {
    let QueueObject { domain, slot: (slot, queue), .. } = object;
    // SAFETY: the caller's contract. The queue is used only after the state.
    unsafe {
        let room = slice::from_raw_parts_mut(entries.cast(), count);
        let state = &mut *domain.state.get();
        let written = state.progress_into(*slot, room);
        let queue = &mut *queue.as_ptr();
        if written == 0 && queue.is_empty() {
            return AGAIN;
        }
        state.resources.note_read(*slot);
        if written == 0 { take_tagged(queue, entries, count, turn) } else { written as isize }
    }
}

#[inline(never)]
unsafe extern "C" fn read(handle: *mut fid_cq, entries: *mut c_void, count: usize) -> isize {
    // SAFETY: the contract.
    unsafe { read_from(handle, entries, count, ptr::null_mut()) }
}

#[inline(always)]
unsafe extern "C" fn read_from(
    handle: *mut fid_cq,
    entries: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
) -> isize {
    if entries.is_null() && count > 0 {
        return -libc::EINVAL as isize;
    }
    let mut should_yield = false;
    // SAFETY: the contract.
    let result = unsafe {
        operate(
            handle,
            #[inline(always)]
            |state, slot| {
                let has_news = count > 0 && !state.resources.queues[slot].is_empty();
                if count > 0 && !has_news && state.resources.rests(slot) {
                    return AGAIN;
                }
                should_yield = state.poll(has_news);
                let taken = take(&mut state.resources.queues[slot], entries.cast(), count, sources);
                if taken > 0 {
                    state.resources.note_read(slot);
                }
                taken
            },
        )
    };
    if should_yield {
        thread::yield_now();
    }
    result
}

unsafe extern "C" fn wait(
    handle: *mut fid_cq,
    entries: *mut c_void,
    count: usize,
    condition: *const c_void,
    timeout: c_int,
) -> isize {
    // SAFETY: the contract.
    unsafe { wait_from(handle, entries, count, ptr::null_mut(), condition, timeout) }
}

/// A threshold is a hint, so the first entry ends the wait.
unsafe extern "C" fn wait_from(
    handle: *mut fid_cq,
    entries: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
    _: *const c_void,
    timeout: c_int,
) -> isize {
    if entries.is_null() && count > 0 {
        return -libc::EINVAL as isize;
    }
    let look = |state: &mut State, slot: usize| {
        let worked = state.poll_fully();
        let queue = &mut state.resources.queues[slot];
        let is_over = !queue.is_empty() || mem::take(&mut queue.is_signalled);
        // SAFETY: the contract.
        (is_over.then(|| unsafe { take(queue, entries.cast(), count, sources) }), worked)
    };
    // SAFETY: the contract.
    waiting::until(waiting::milliseconds(timeout), || unsafe { operate(handle, look) })
        .unwrap_or(AGAIN)
}

unsafe extern "C" fn signal(handle: *mut fid_cq) -> c_int {
    // SAFETY: the contract.
    let QueueObject { domain, slot: (slot, _), .. } = unsafe { QueueObject::behind(handle) };
    domain.control(|state| state.resources.queues[*slot].is_signalled = true);
    0
}

/// # Safety
/// `entries` has room for `count` entries of the queue's format, and so has `sources` unless it is null.
#[inline(always)]
unsafe fn take(
    queue: &mut CompletionQueue,
    entries: *mut u8,
    count: usize,
    sources: *mut fi_addr_t,
) -> isize {
    if queue.is_empty() {
        return AGAIN;
    }
    let mut taken = 0;
    while taken < count
        && let Some(event) = queue.take_success()
    {
        // SAFETY: the caller's contract.
        unsafe {
            write_entry(event.entry, entries.add(taken * queue.entry_size), queue.entry_size);
            if !sources.is_null() {
                sources.add(taken).write(event.source);
            }
        }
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
        let queue = &mut state.resources.queues[slot];
        let Some((entry, failure)) = queue.take_failure() else { return AGAIN };
        // Open MPI passes the same entry again, with the queue's buffer still in it.
        let own = queue.error_text.as_mut_ptr().cast::<c_void>();
        let (err_data, room) = match (out.err_data, out.err_data_size) {
            (theirs, room @ 1..) if !theirs.is_null() && theirs != own => (theirs, room),
            _ => (own, MAX_ERROR_TEXT),
        };
        // Programs that expect a peek to find nothing pass an entry that they never set.
        let err_data_size = failure.cause.map_or(0, |cause| {
            // SAFETY: either buffer has `room` bytes.
            unsafe { copy_text(cause.to_string().as_bytes(), err_data.cast(), room) }
        });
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
            prov_errno: if err_data_size == 0 { -failure.errno.0 } else { failure.errno.0 },
            err_data,
            err_data_size,
        };
        1
    };
    // SAFETY: the contract.
    unsafe { operate(handle, report) }
}

/// An error entry's `err_data` is already its text. A negative `prov_errno` says that it has none.
unsafe extern "C" fn describe(
    _: *mut fid_cq,
    errno: c_int,
    err_data: *const c_void,
    buffer: *mut c_char,
    room: usize,
) -> *const c_char {
    // SAFETY: the contract: `err_data` is null or what `read_error` wrote, which ends in a NUL.
    let known =
        (errno > 0 && !err_data.is_null()).then(|| unsafe { CStr::from_ptr(err_data.cast()) });
    let text = known.filter(|text| !text.is_empty()).unwrap_or(match errno.wrapping_abs() {
        libc::ENOMSG => c"no message matches",
        libc::ECANCELED => c"the request was cancelled",
        _ => c"the cause is in the error entry's err_data",
    });
    // SAFETY: the contract.
    let copied = unsafe { copy_text(text.to_bytes(), buffer, room) };
    if copied == 0 { text.as_ptr() } else { buffer }
}
