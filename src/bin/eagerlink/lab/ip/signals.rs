//! Ending a run in good order.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};

/// From now on SIGINT and SIGTERM only set the flag.
pub fn catch_stop_signals() -> &'static AtomicBool {
    static STOP: AtomicBool = AtomicBool::new(false);
    extern "C" fn stop(_signal: libc::c_int) {
        STOP.store(true, Ordering::Relaxed);
    }
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // SAFETY: the handler only stores to an atomic, which is safe in a signal.
        unsafe { libc::signal(signal, stop as *const () as libc::sighandler_t) };
    }
    &STOP
}
