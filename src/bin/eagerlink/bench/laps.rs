//! The time of each iteration.

use std::time::Duration;

use hdrhistogram::Histogram;

/// The times between ticks, in nanoseconds.
pub struct Laps {
    pub histogram: Histogram<u64>,
    pub samples: Option<Vec<u64>>,
    last: Duration,
}

impl Laps {
    pub fn new(samples: Option<u64>) -> Self {
        let histogram = Histogram::new_with_max(1 << 42, 3).expect("the bounds are valid");
        let samples = samples.map(|count| {
            // Written once now, so that no page faults in the timed loop.
            let mut samples = vec![1; count as usize];
            samples.clear();
            samples
        });
        Self { histogram, samples, last: Duration::ZERO }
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
