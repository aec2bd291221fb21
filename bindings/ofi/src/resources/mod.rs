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
}

/// Counts the operations that have ended.
#[derive(Clone, Copy, Default)]
pub struct Counter {
    pub successes: u64,
    pub errors: u64,
}
