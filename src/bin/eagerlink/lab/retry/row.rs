//! What is tried, and what came of it.

use std::time::Duration;

use eagerlink::{link::Counters, units::Retry};
use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use crate::lab::{
    evidence::{Counts, Errors},
    record::Setup,
};

pub const MAX_SENDERS: u32 = 256;
pub const MAX_DEPTH: u32 = 4096;

/// What the senders and the receiver do, whatever the retry settings.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Load {
    pub senders: u32,
    /// Of each sender.
    pub messages: u64,
    pub size: usize,
    pub window: u32,
    pub delay: Duration,
    pub depth: u32,
    pub patience: Duration,
}

/// What the receiver saw.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Tally {
    /// Whole packets, each counted once.
    pub delivered: u64,
    /// Packets that were damaged, repeated or out of order.
    pub corrupt: u64,
    /// From the first packet to the last.
    pub elapsed: Duration,
    pub overflows: Option<u64>,
}

/// The result of one run, or the sum of several.
#[derive(Clone, Default)]
pub struct Run {
    /// Of a single simulated run.
    pub seed: Option<u64>,
    pub link: Counters,
    pub errors: Errors,
    pub counts: Counts,
    pub delivered: u64,
    pub corrupt: u64,
    pub elapsed: Duration,
    /// From handing a packet to the link until its acknowledgement: median, 99%, longest.
    pub latency_ns: Option<[u64; 3]>,
    /// A sender gave up before it had sent everything.
    pub abandoned: bool,
}

impl Run {
    pub fn add(&mut self, other: &Self) {
        let (sum, part) = (&mut self.link, &other.link);
        sum.sent += part.sent;
        sum.completed += part.completed;
        sum.retry_exceeded += part.retry_exceeded;
        sum.rnr_retry_exceeded += part.rnr_retry_exceeded;
        sum.other_errors += part.other_errors;
        sum.flushed += part.flushed;
        sum.unreachable += part.unreachable;
        sum.connects += part.connects;
        sum.reconnects += part.reconnects;
        for (status, count) in &other.errors {
            *self.errors.entry(status.clone()).or_default() += count;
        }
        self.counts = self.counts.plus(other.counts);
        self.delivered = self.delivered.saturating_add(other.delivered);
        self.corrupt = self.corrupt.saturating_add(other.corrupt);
        self.elapsed = self.elapsed.saturating_add(other.elapsed);
        self.abandoned |= other.abandoned;
    }

    pub fn lost(&self) -> u64 {
        self.link.sent.saturating_sub(self.delivered)
    }

    pub fn bytes_per_s(&self, size: usize) -> f64 {
        self.delivered as f64 * size as f64 / self.elapsed.as_secs_f64().max(1e-9)
    }

    /// Whatever was acknowledged arrived, and nothing arrived that was not sent.
    fn is_accounted_for(&self) -> bool {
        self.corrupt == 0 && (self.link.completed..=self.link.sent).contains(&self.delivered)
    }
}

pub type Latencies = Histogram<u64>;

pub fn latencies() -> Latencies {
    Histogram::new(3).expect("three digits are within range")
}

pub fn quantiles(latencies: &Latencies) -> Option<[u64; 3]> {
    (!latencies.is_empty()).then(|| [0.5, 0.99, 1.0].map(|it| latencies.value_at_quantile(it)))
}

/// One load with one setting.
pub struct Row {
    pub load: Load,
    pub retry: Retry,
    pub runs: Vec<Run>,
    pub total: Run,
}

impl Row {
    pub fn is_clean(&self) -> bool {
        !self.total.abandoned && self.total.link.failed() == 0 && self.is_accounted_for()
    }

    pub fn is_accounted_for(&self) -> bool {
        self.runs.iter().all(Run::is_accounted_for)
    }

    pub fn bytes_per_s(&self) -> f64 {
        self.total.bytes_per_s(self.load.size)
    }

    /// The packets that were to be sent.
    pub fn planned(&self) -> u64 {
        self.load.messages * u64::from(self.load.senders) * self.runs.len() as u64
    }
}

/// A finished sweep.
pub struct Sweep {
    pub setup: Setup,
    /// Those of one load follow each other.
    pub rows: Vec<Row>,
}

impl Sweep {
    pub fn by_load(&self) -> impl Iterator<Item = &[Row]> {
        self.rows.chunk_by(|a, b| a.load == b.load)
    }

    /// The value of a part of the load, unless the sweep varies it.
    pub fn fixed<T: PartialEq>(&self, part: impl Fn(&Load) -> T) -> Option<T> {
        let first = part(&self.rows[0].load);
        self.rows.iter().all(|row| part(&row.load) == first).then_some(first)
    }
}
