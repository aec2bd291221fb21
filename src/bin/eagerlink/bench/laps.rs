//! The time of each iteration.

use std::time::Duration;

use eagerlink::Result;
use hdrhistogram::Histogram;

use super::host;

/// The times between ticks, in nanoseconds.
pub struct Laps {
    pub histogram: Histogram<u64>,
    pub samples: Option<Vec<u64>>,
    last: Duration,
}

impl Laps {
    pub fn new(samples: Option<u64>) -> Result<Self> {
        let histogram = Histogram::new_with_max(1 << 42, 3).expect("the bounds are valid");
        let samples = samples.map(|count| -> Result<_> {
            // Written once now, so that no page faults in the timed loop.
            let mut samples = host::filled(count as usize, 1)?;
            samples.clear();
            Ok(samples)
        });
        Ok(Self { histogram, samples: samples.transpose()?, last: Duration::ZERO })
    }

    pub fn start(&mut self, now: Duration) {
        self.last = now;
    }

    #[inline]
    pub fn tick(&mut self, now: Duration) {
        let lap = (now - self.last).as_nanos() as u64;
        self.last = now;
        self.histogram.saturating_record(lap);
        if let Some(samples) = &mut self.samples {
            samples.push(lap);
        }
    }
}
