//! Everything that belongs to one domain. Objects name each other by their slots here.

mod addresses;
mod completions;
mod port;
#[allow(unsafe_code)]
mod receive;
#[allow(unsafe_code)]
mod send;
mod slots;

pub use addresses::AddressVector;
pub use completions::{CompletionQueue, Event};
pub use port::{Binding, Port, Transfer};
use slots::Slots;

use crate::errno::{Errno, Result, require};

/// Polls that find nothing before the first yield, about 20 µs, and between later ones.
const SPINS_BEFORE_YIELD: u32 = 512;
const SPINS_BETWEEN_YIELDS: u32 = 16;

#[derive(Default)]
pub struct State {
    pub ports: Slots<Port>,
    pub targets: Targets,
    idle_polls: u32,
}

/// What endpoints are bound to.
#[derive(Default)]
pub struct Targets {
    pub queues: Slots<CompletionQueue>,
    pub vectors: Slots<AddressVector>,
}

impl State {
    /// Gives each endpoint a turn. Returns whether the caller, who is spinning, should yield: the
    /// rank that it waits for may need this core.
    pub fn poll(&mut self) -> bool {
        let mut worked = false;
        for port in self.ports.iter_mut() {
            worked |= port.progress(&mut self.targets);
        }
        self.idle_polls = if worked { 0 } else { self.idle_polls + 1 };
        let should_yield = self.idle_polls == SPINS_BEFORE_YIELD;
        if should_yield {
            self.idle_polls -= SPINS_BETWEEN_YIELDS;
        }
        should_yield
    }

    pub fn close_queue(&mut self, queue: usize) -> Result {
        require(!self.ports.iter_mut().any(|port| port.reports_to(queue)), Errno::BUSY)?;
        self.targets.queues.remove(queue);
        Ok(())
    }

    pub fn close_vector(&mut self, vector: usize) -> Result {
        require(!self.ports.iter_mut().any(|port| port.uses(vector)), Errno::BUSY)?;
        self.targets.vectors.remove(vector);
        Ok(())
    }

    pub fn remove_address(&mut self, vector: usize, address: u64) -> Result {
        self.targets.vectors[vector].remove(address)?;
        let bound = self.ports.iter_mut().filter(|port| port.uses(vector));
        bound.for_each(|port| port.forget(address));
        Ok(())
    }
}
