//! What the ranks are told to do, and what each of them reports.

use std::time::Duration;

use eagerlink::{Path, Result};
use serde_json::{Value, json};

use super::{
    flags::{MAX_ITERATIONS, MAX_WINDOW},
    partner::{nonsense, number},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// Rank 0 sends, and rank 1 answers with as many bytes.
    PingPong,
    /// Rank 0 sends, and rank 1 confirms the last message.
    Stream,
    AllToAll,
}

/// A warm-up and a timed run at one size.
#[derive(Clone, Copy, Debug)]
pub struct Round {
    pub pattern: Pattern,
    pub size: u64,
    pub warmup: u64,
    pub iterations: u64,
    pub window: u64,
    pub registered: bool,
    pub verify: bool,
}

impl Round {
    /// How many buffers each of `ranks` needs.
    pub fn buffers(&self, ranks: usize) -> u64 {
        match self.pattern {
            Pattern::PingPong => 2,
            Pattern::Stream => self.window,
            Pattern::AllToAll => 2 * self.window.min(ranks as u64 - 1),
        }
    }

    pub fn to_json(self) -> Value {
        let Self { pattern, size, warmup, iterations, window, registered, verify } = self;
        json!({
            "pattern": pattern as u8, "size": size, "warmup": warmup, "iterations": iterations,
            "window": window, "registered": registered, "verify": verify,
        })
    }

    pub fn from_json(value: &Value) -> Result<Self> {
        let within = |key, low, high| {
            value[key].as_u64().filter(|n| (low..=high).contains(n)).ok_or_else(nonsense)
        };
        let patterns = [Pattern::PingPong, Pattern::Stream, Pattern::AllToAll];
        Ok(Self {
            pattern: patterns[within("pattern", 0, 2)? as usize],
            size: number(&value["size"])?,
            warmup: within("warmup", 0, MAX_ITERATIONS)?,
            iterations: within("iterations", 1, MAX_ITERATIONS)?,
            window: within("window", 1, MAX_WINDOW)?,
            registered: value["registered"] == true,
            verify: value["verify"] == true,
        })
    }
}

/// One rank's account of the timed part of a round.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    pub elapsed: Duration,
    /// Messages sent, in the order of [`Path::ALL`], from the endpoint's counters.
    pub sent: Vec<u64>,
    pub work_requests: u64,
    pub doorbells: u64,
    pub delivered: u64,
    /// Those of the warm-up count too.
    pub corrupt: u64,
    pub peak_resident_bytes: u64,
    /// Whether messages to this rank may come by a ring, and why.
    pub gate: (bool, String),
}

impl Tally {
    pub fn to_json(&self) -> Value {
        json!({
            "elapsed_ns": self.elapsed.as_nanos() as u64, "sent": self.sent,
            "work_requests": self.work_requests, "doorbells": self.doorbells,
            "delivered": self.delivered, "corrupt": self.corrupt,
            "peak_resident_bytes": self.peak_resident_bytes,
            "eager_rdma": self.gate.0, "reason": self.gate.1,
        })
    }

    pub fn from_json(value: &Value) -> Result<Self> {
        // The bound keeps sums over all ranks from overflowing.
        let count = |value: &Value| Ok(number(value)?.min(1 << 52));
        let sent = (0..Path::ALL.len()).map(|path| count(&value["sent"][path]));
        Ok(Self {
            elapsed: Duration::from_nanos(number(&value["elapsed_ns"])?),
            sent: sent.collect::<Result<_>>()?,
            work_requests: count(&value["work_requests"])?,
            doorbells: count(&value["doorbells"])?,
            delivered: count(&value["delivered"])?,
            corrupt: count(&value["corrupt"])?,
            peak_resident_bytes: count(&value["peak_resident_bytes"])?,
            gate: (
                value["eager_rdma"] == true,
                value["reason"].as_str().ok_or_else(nonsense)?.into(),
            ),
        })
    }
}
