//! Blocking calls. Progress is manual, so they poll: at first all the time, and later between naps.

use std::{
    ffi::c_int,
    thread,
    time::{Duration, Instant},
};

use crate::sys::*;

const YIELD_AFTER: Duration = Duration::from_micros(20);
const NAP_AFTER: Duration = Duration::from_millis(2);
const LONGEST_NAP: Duration = Duration::from_millis(1);

/// There is no wait object for a program to take.
pub fn is_offered(wait_object: fi_wait_obj) -> bool {
    matches!(wait_object, FI_WAIT_NONE | FI_WAIT_UNSPEC | FI_WAIT_YIELD)
}

/// A negative timeout is none.
pub fn milliseconds(timeout: c_int) -> Duration {
    u64::try_from(timeout).map_or(Duration::MAX, Duration::from_millis)
}

/// Calls `look` until it finds something or time is up. It also says whether anything happened.
pub fn until<T>(timeout: Duration, mut look: impl FnMut() -> (Option<T>, bool)) -> Option<T> {
    let (start, mut last_work) = (Instant::now(), Duration::ZERO);
    loop {
        let ((found, worked), now) = (look(), start.elapsed());
        if found.is_some() || now >= timeout {
            return found;
        }
        match now - last_work {
            _ if worked => last_work = now,
            idle if idle >= NAP_AFTER => thread::sleep((idle / 32).min(LONGEST_NAP)),
            idle if idle >= YIELD_AFTER => thread::yield_now(),
            _ => {}
        }
    }
}
