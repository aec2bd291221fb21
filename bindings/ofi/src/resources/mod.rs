//! What a domain's endpoints share: queues, counters, address vectors and memory regions.

mod addresses;
mod queue;
mod regions;

use slab::Slab;

pub use self::{
    addresses::AddressVector,
    queue::{CompletionQueue, Event, Failure},
    regions::Regions,
};
use crate::owned::Owned;

/// Objects name each other by their slots here.
#[derive(Default)]
pub struct Resources {
    pub queues: Slab<Owned<CompletionQueue>>,
    pub counters: Slab<Counter>,
    pub vectors: Slab<AddressVector>,
    pub regions: Regions,
    /// The queue whose last read gave entries, if no receive was posted since.
    just_read: Option<usize>,
}

impl Resources {
    /// Whether a read of `queue`, which is empty, should give `-FI_EAGAIN` without polling.
    ///
    /// Open MPI 4 reads until it gets that. Polling in its last read would delay the answer to the
    /// message just taken, and copy the next ones aside before their receives are posted.
    #[inline(always)]
    pub fn rests(&mut self, queue: usize) -> bool {
        self.just_read.take() == Some(queue)
    }

    #[inline(always)]
    pub fn note_read(&mut self, queue: usize) {
        self.just_read = Some(queue);
    }

    /// The next read is a new wait.
    #[inline(always)]
    pub fn note_receive(&mut self) {
        self.just_read = None;
    }
}

/// Counts the operations that have ended.
#[derive(Clone, Copy, Default)]
pub struct Counter {
    pub successes: u64,
    pub errors: u64,
}
