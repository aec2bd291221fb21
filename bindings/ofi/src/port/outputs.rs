//! Where an endpoint reports the ends of its operations: completion queues and counters.

use std::ffi::c_void;

use crate::{
    errno::{Errno, Result, require},
    offer::within,
    resources::{Counter, Event, Failure, Resources},
    sys::*,
};

/// What a counter can be bound to. An event's flags have one of them.
const COUNTED: [u64; 6] = [FI_SEND, FI_RECV, FI_READ, FI_WRITE, FI_REMOTE_READ, FI_REMOTE_WRITE];
const OUTGOING: u64 = FI_SEND | FI_READ | FI_WRITE;
/// No queue has this slot.
const UNBOUND: usize = usize::MAX;

/// What it takes to report the end of an operation.
#[derive(Clone, Copy)]
pub struct Receipt {
    pub context: *mut c_void,
    /// The completion's flags, and `FI_COMPLETION` if a success is to have an entry.
    pub flags: u64,
}

impl Receipt {
    #[inline(always)]
    pub fn event(self) -> Event {
        Event::new(self.context, self.flags & !FI_COMPLETION)
    }
}

pub struct Outputs {
    /// For what goes out, and for what comes in.
    queues: [usize; 2],
    /// `FI_COMPLETION` for each queue that is not selective.
    forced: [u64; 2],
    counters: [Option<usize>; COUNTED.len()],
    /// The kinds of operation that have a counter.
    counted: u64,
}

#[inline(always)]
fn side(flags: u64) -> usize {
    usize::from(flags & OUTGOING == 0)
}

impl Outputs {
    pub fn new() -> Self {
        Self { queues: [UNBOUND; 2], forced: [0; 2], counters: [None; _], counted: 0 }
    }

    pub fn bind_queue(&mut self, queue: usize, flags: u64) -> Result {
        let directions = flags & !FI_SELECTIVE_COMPLETION;
        require(directions != 0 && within(directions, FI_SEND | FI_RECV), Errno(FI_EBADFLAGS))?;
        let sides = || [FI_SEND, FI_RECV].into_iter().filter(|it| flags & it != 0).map(side);
        require(sides().all(|side| self.queues[side] == UNBOUND), Errno::INVALID)?;
        for side in sides() {
            self.queues[side] = queue;
            self.forced[side] = if flags == directions { FI_COMPLETION } else { 0 };
        }
        Ok(())
    }

    pub fn bind_counter(&mut self, counter: usize, kinds: u64) -> Result {
        require(within(kinds, COUNTED.iter().sum()), Errno(FI_EBADFLAGS))?;
        require(kinds & self.counted == 0, Errno::INVALID)?;
        for (bound, kind) in self.counters.iter_mut().zip(COUNTED) {
            *bound = bound.or((kinds & kind != 0).then_some(counter));
        }
        self.counted |= kinds;
        Ok(())
    }

    /// Whether every operation that `caps` lets a program start has somewhere to report.
    pub fn suffice_for(&self, caps: u64) -> bool {
        let is_heard =
            |kinds: u64| self.queues[side(kinds)] != UNBOUND || kinds & self.counted != 0;
        [caps & OUTGOING, caps & FI_RECV].into_iter().all(|kinds| kinds == 0 || is_heard(kinds))
    }

    pub fn has_queue(&self, queue: usize) -> bool {
        self.queues.contains(&queue)
    }

    /// The queue for operations of `kind`, unless they have a counter too.
    pub fn uncounted_queue(&self, kind: u64) -> Option<usize> {
        (kind & self.counted == 0).then(|| self.queues[side(kind)])
    }

    pub fn has_counter(&self, counter: usize) -> bool {
        self.counters.contains(&Some(counter))
    }

    /// For an operation of `kind` that was started with `flags`.
    #[inline(always)]
    pub fn receipt(&self, context: *mut c_void, kind: u64, flags: u64) -> Receipt {
        Receipt { context, flags: kind | flags & FI_COMPLETION | self.forced[side(kind)] }
    }

    /// Counts a success, and gives it an entry if `receipt` asks for one.
    #[inline(always)]
    pub fn succeed(&self, receipt: Receipt, event: Event, resources: &mut Resources) {
        if receipt.flags & self.counted != 0
            && let Some(counter) = self.counter(receipt.flags, resources)
        {
            counter.successes = counter.successes.wrapping_add(1);
        }
        if receipt.flags & FI_COMPLETION != 0 {
            self.announce(receipt.flags, event, resources);
        }
    }

    /// Adds an entry that no counter counts, to the queue for operations of `kind`.
    #[inline(always)]
    pub fn announce(&self, kind: u64, event: Event, resources: &mut Resources) {
        if let Some(queue) = resources.queues.get_mut(self.queues[side(kind)]) {
            queue.push(event);
        }
    }

    #[cold]
    pub fn fail(&self, event: Event, failure: Failure, resources: &mut Resources) {
        if let Some(counter) = self.counter(event.entry.flags, resources) {
            counter.errors = counter.errors.wrapping_add(1);
        }
        self.announce_failure(event, failure, resources);
    }

    /// Adds an error entry that no counter counts.
    pub fn announce_failure(&self, event: Event, failure: Failure, resources: &mut Resources) {
        if let Some(queue) = resources.queues.get_mut(self.queues[side(event.entry.flags)]) {
            queue.push_failure(event, failure);
        }
    }

    #[inline(never)]
    fn counter<'a>(&self, flags: u64, resources: &'a mut Resources) -> Option<&'a mut Counter> {
        let at = COUNTED.iter().position(|kind| flags & kind != 0)?;
        resources.counters.get_mut(self.counters[at]?)
    }
}
