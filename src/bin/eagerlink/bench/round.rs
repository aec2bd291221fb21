//! What the ranks are told to do, and what each of them reports.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::flags::{Calls, MAX_ITERATIONS, MAX_WINDOW, Op};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Pattern {
    /// Rank 0 sends or writes, and rank 1 answers with as many bytes.
    PingPong,
    /// Rank 0 reads or does an atomic, and waits for the answer of rank 1's device.
    Fetch,
    /// Rank 0 keeps a window of requests under way, and so does rank 1 if it is bidirectional.
    Stream,
    AllToAll,
}

impl Pattern {
    pub fn is_latency(self) -> bool {
        matches!(self, Self::PingPong | Self::Fetch)
    }

    /// The share of an iteration's time that is reported.
    pub fn share(self) -> f64 {
        if self == Self::PingPong { 0.5 } else { 1.0 }
    }
}

/// A warm-up and a timed run at one size.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Round {
    pub pattern: Pattern,
    pub op: Op,
    pub calls: Calls,
    pub any_source: bool,
    pub bidirectional: bool,
    pub size: u64,
    pub warmup: u64,
    pub iterations: u64,
    pub window: u64,
    pub registered: bool,
    pub touch: bool,
    pub verify: bool,
}

impl Round {
    /// Whether every payload is written and read.
    pub fn touches(&self) -> bool {
        self.touch || self.verify
    }

    /// How many buffers each of `ranks` needs.
    pub fn buffers(&self, ranks: usize) -> u64 {
        match self.pattern {
            Pattern::PingPong => 2,
            Pattern::Stream if self.bidirectional => 2 * self.window,
            Pattern::Fetch | Pattern::Stream => self.window,
            Pattern::AllToAll => 2 * self.window.min(ranks as u64 - 1),
        }
    }

    /// The memory that each of `ranks` needs, with that which it lets the other one access.
    pub fn bytes(&self, ranks: usize) -> u64 {
        let exposed = if self.op == Op::Tag { 0 } else { self.window };
        self.size.saturating_mul(self.buffers(ranks) + exposed)
    }

    /// How far apart the places in exposed memory are. No two share a cache line.
    pub fn stride(&self) -> usize {
        (self.size as usize).max(1).next_multiple_of(64)
    }

    /// Whether an order from another process can be carried out.
    pub fn is_valid(&self) -> bool {
        self.warmup <= MAX_ITERATIONS
            && (1..=MAX_ITERATIONS).contains(&self.iterations)
            && (1..=MAX_WINDOW).contains(&self.window)
            && (self.size == 8 || !self.op.is_atomic())
            && self.pattern.is_latency() == (self.pattern == self.op.latency_pattern())
    }
}

/// One rank's account of the timed part of a round.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    pub elapsed: Duration,
    /// Messages or accesses, by the name of their path.
    pub sent: BTreeMap<String, u64>,
    pub work_requests: u64,
    pub doorbells: u64,
    pub delivered: u64,
    /// Those of the warm-up count too.
    pub corrupt: u64,
    pub peak_resident_bytes: u64,
    /// Whether the last byte of a write to this rank is known to land last, and why.
    pub gate: (bool, String),
}

/// Counts from another host cannot make it overflow.
pub fn total(counts: impl IntoIterator<Item = u64>) -> u64 {
    counts.into_iter().fold(0, u64::saturating_add)
}
