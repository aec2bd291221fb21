//! `fi_cntr_*`. Reading a counter makes its domain's endpoints progress, as reading a queue does.

use std::{
    ffi::{c_int, c_void},
    thread,
};

use super::{
    arguments::{required, status},
    object::{Object, header, shared},
    waiting,
};
use crate::{
    errno::{Errno, require},
    resources::Counter,
    state::State,
    sys::*,
};

pub static FID: fi_ops =
    table!(fi_ops { close: close } refused bind control ops_open tostr ops_set);
static CALLS: fi_ops_cntr = table!(fi_ops_cntr {
    read: read::<SUCCESSES>,
    readerr: read::<ERRORS>,
    add: add::<SUCCESSES>,
    adderr: add::<ERRORS>,
    set: set::<SUCCESSES>,
    seterr: set::<ERRORS>,
    wait: wait,
});

const SUCCESSES: bool = true;
const ERRORS: bool = false;

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attributes: *mut fi_cntr_attr,
    out: *mut *mut fid_cntr,
    context: *mut c_void,
) -> c_int {
    let handle = fid_cntr { fid: header(FI_CLASS_CNTR, context, &FID), ops: shared(&CALLS) };
    // SAFETY: the contract.
    status(|| unsafe {
        let fi_cntr_attr { events, wait_obj, flags, .. } = *required(attributes)?;
        require(flags == 0, Errno(FI_EBADFLAGS))?;
        require(
            events == FI_CNTR_EVENTS_COMP && waiting::is_offered(wait_obj),
            Errno::NO_SUCH_CALL,
        )?;
        let insert = |state: &mut State| Ok(state.resources.counters.insert(Counter::default()));
        Object::open(handle, &Object::of(domain).domain, out, insert)
    })
}

unsafe extern "C" fn close(handle: *mut fid) -> c_int {
    // SAFETY: the contract.
    status(|| unsafe { Object::close(handle.cast::<fid_cntr>(), State::close_counter) })
}

fn value<const WHICH: bool>(state: &mut State, slot: usize) -> &mut u64 {
    let counter = &mut state.resources.counters[slot];
    if WHICH == SUCCESSES { &mut counter.successes } else { &mut counter.errors }
}

unsafe extern "C" fn read<const WHICH: bool>(handle: *mut fid_cntr) -> u64 {
    let poll = |state: &mut State, slot| (state.poll(false), *value::<WHICH>(state, slot));
    // SAFETY: the contract.
    let (should_yield, value) = unsafe { Object::operate(handle, poll) };
    if should_yield {
        thread::yield_now();
    }
    value
}

/// Another thread may do this to end a wait, so it is a control call.
unsafe fn change<const WHICH: bool>(handle: *mut fid_cntr, new: impl Fn(u64) -> u64) -> c_int {
    let change = |state: &mut State, slot| {
        let value = value::<WHICH>(state, slot);
        *value = new(*value);
    };
    // SAFETY: the contract.
    unsafe { Object::control(handle, change) };
    0
}

unsafe extern "C" fn add<const WHICH: bool>(handle: *mut fid_cntr, more: u64) -> c_int {
    // SAFETY: the contract.
    unsafe { change::<WHICH>(handle, |value| value.wrapping_add(more)) }
}

unsafe extern "C" fn set<const WHICH: bool>(handle: *mut fid_cntr, value: u64) -> c_int {
    // SAFETY: the contract.
    unsafe { change::<WHICH>(handle, |_| value) }
}

/// It ends at the threshold, or when the count of errors changes.
unsafe extern "C" fn wait(handle: *mut fid_cntr, threshold: u64, timeout: c_int) -> c_int {
    let mut errors_at_first = None;
    let mut look = |state: &mut State, slot: usize| {
        let at_first = *errors_at_first.get_or_insert(state.resources.counters[slot].errors);
        let worked = state.poll_fully();
        let Counter { successes, errors } = state.resources.counters[slot];
        let failed = (errors != at_first).then_some(-FI_EAVAIL);
        ((successes >= threshold).then_some(0).or(failed), worked)
    };
    // SAFETY: the contract.
    waiting::until(waiting::milliseconds(timeout), || unsafe { Object::operate(handle, &mut look) })
        .unwrap_or(-libc::ETIMEDOUT)
}
