//! Delivering the completed sends of endpoints that are still open when their process exits.
#![allow(unsafe_code)]

use std::{
    process,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;

use super::closing;
use crate::{
    Error, ErrorKind,
    transport::worker::{Handoff, Worker},
};

/// Whoever holds a lock may never let go: a thread in a blocking call, or one that a fork left behind.
const LOCK_PATIENCE: Duration = Duration::from_millis(100);

struct Open {
    worker: Weak<Handoff<Worker>>,
    process: u32,
    linger: Duration,
}

static OPEN: Mutex<Vec<Open>> = Mutex::new(Vec::new());

/// This runs after the program's `atexit` handlers and destructors, which may still use endpoints.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = close_all;

pub(super) fn watch(worker: &Arc<Handoff<Worker>>, linger: Duration) {
    // Naming it keeps the linker from leaving it out.
    std::hint::black_box(&AT_EXIT);
    if let Some(mut open) = OPEN.try_lock_for(LOCK_PATIENCE) {
        open.retain(|open| open.worker.strong_count() != 0);
        open.push(Open { worker: Arc::downgrade(worker), process: process::id(), linger });
    }
}

extern "C" fn close_all() {
    let Some(open) = OPEN.try_lock_for(LOCK_PATIENCE) else { return };
    let error = Error::new(ErrorKind::Cancelled, "the process is exiting");
    let workers = || {
        let own = open.iter().filter(|open| open.process == process::id());
        own.filter_map(|open| Some((open, open.worker.upgrade()?)))
    };
    // The program's buffers may be gone by now, and one endpoint's closing can make another turn.
    for (_, worker) in workers() {
        worker.borrow_within(LOCK_PATIENCE, |worker| worker.disown_memory(&error));
    }
    for (open, worker) in workers() {
        let closed = worker.borrow_within(LOCK_PATIENCE, |worker| {
            worker.disown_memory(&error);
            closing::close(worker, open.linger, Some(&error))
        });
        // Peers that have ended first, in whatever way, are no news at the end of a job.
        if let Some(Err(error)) = closed
            && error.kind() == ErrorKind::TimedOut
        {
            eprintln!("eagerlink: at exit, {error}");
        }
    }
}
