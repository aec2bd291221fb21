//! What the ranks are told to do, and what each of them reports.

use std::time::Duration;

use eagerlink::{Path, Result};
use serde_json::{Value, json};

use super::{
    flags::{Calls, MAX_ITERATIONS, MAX_WINDOW},
    partner::{nonsense, number},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// Rank 0 sends, and rank 1 answers with as many bytes.
    PingPong,
    /// Rank 0 sends, and rank 1 replies to each window, or with blocking calls to the last message.
    Stream,
    AllToAll,
}

/// A warm-up and a timed run at one size.
#[derive(Clone, Copy, Debug)]
pub struct Round {
    pub pattern: Pattern,
    pub calls: Calls,
    pub any_source: bool,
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
            Pattern::Stream => self.window,
            Pattern::AllToAll => 2 * self.window.min(ranks as u64 - 1),
        }
    }

    pub fn to_json(self) -> Value {
        json!({
            "pattern": self.pattern as u8, "calls": self.calls as u8, "any_source": self.any_source,
            "size": self.size, "warmup": self.warmup, "iterations": self.iterations,
            "window": self.window, "registered": self.registered,
            "touch": self.touch, "verify": self.verify,
        })
    }

    pub fn from_json(value: &Value) -> Result<Self> {
        let within = |key, low, high| {
            value[key].as_u64().filter(|n| (low..=high).contains(n)).ok_or_else(nonsense)
        };
        let patterns = [Pattern::PingPong, Pattern::Stream, Pattern::AllToAll];
        Ok(Self {
            pattern: patterns[within("pattern", 0, 2)? as usize],
            calls: [Calls::Posted, Calls::Blocking][within("calls", 0, 1)? as usize],
            any_source: value["any_source"] == true,
            size: number(&value["size"])?,
            warmup: within("warmup", 0, MAX_ITERATIONS)?,
            iterations: within("iterations", 1, MAX_ITERATIONS)?,
            window: within("window", 1, MAX_WINDOW)?,
            registered: value["registered"] == true,
            touch: value["touch"] == true,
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
