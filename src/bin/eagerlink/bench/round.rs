//! What the ranks are told to do, and what each of them reports.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    crowding::Seat,
    flags::{Calls, MAX_ITERATIONS, MAX_QPS, MAX_WINDOW, Op, Transport},
};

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
    pub fn latency_of(op: Op) -> Self {
        if op.fetches() { Self::Fetch } else { Self::PingPong }
    }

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
    pub transport: Transport,
    pub calls: Calls,
    pub any_source: bool,
    pub bidirectional: bool,
    pub size: u64,
    pub warmup: u64,
    pub iterations: u64,
    pub window: u64,
    pub qps: u64,
    /// The longest inline payload; `None` for all that the params and the device allow.
    pub inline: Option<u64>,
    pub signal_every: u64,
    pub post_list: u64,
    pub registered: bool,
    pub touch: bool,
    pub verify: bool,
    /// Whether the gates of both ranks let them poll memory. It is known once they are connected.
    #[serde(skip)]
    pub polls: bool,
}

impl Round {
    /// Whether every payload is written and read.
    #[inline(always)]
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

    /// The memory that each of `ranks` needs, with that which the other one reaches.
    pub fn bytes(&self, ranks: usize) -> u64 {
        let more = match self.op {
            Op::Tag => 0,
            Op::Send => 2 * self.window,
            _ => self.window,
        };
        self.size.max(64).saturating_mul((self.buffers(ranks) + more) * self.qps)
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
            && (1..=MAX_QPS).contains(&self.qps)
            && (1..=self.window).contains(&self.signal_every)
            && (1..=self.window).contains(&self.post_list)
            && match self.pattern {
                Pattern::Stream => true,
                Pattern::AllToAll => self.op == Op::Tag,
                latency => latency == Pattern::latency_of(self.op) && self.window * self.qps == 1,
            }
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
    /// Where it ran at the end.
    pub seat: Option<Seat>,
    /// For how long it was ready to run and had no CPU, and the time of the whole round.
    pub stalled: (Duration, Duration),
    /// The longest payload that its verbs would send inline.
    pub inline: u64,
    /// Whether the last byte of a write to this rank is known to land last, and why.
    pub gate: (bool, String),
}

impl Tally {
    /// Adds a later round's.
    pub fn add(&mut self, mut later: Self) {
        for (path, count) in &mut later.sent {
            *count = total([*count, self.sent.get(path).copied().unwrap_or(0)]);
        }
        *self = Self {
            elapsed: self.elapsed.saturating_add(later.elapsed),
            work_requests: total([self.work_requests, later.work_requests]),
            doorbells: total([self.doorbells, later.doorbells]),
            delivered: total([self.delivered, later.delivered]),
            corrupt: total([self.corrupt, later.corrupt]),
            ..later
        };
    }
}

/// Counts from another host cannot make it overflow.
pub fn total(counts: impl IntoIterator<Item = u64>) -> u64 {
    counts.into_iter().fold(0, u64::saturating_add)
}
