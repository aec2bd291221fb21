//! The time of each iteration.

use std::hint::{self, black_box};

use eagerlink::{Result, verbs::Device};
use hdrhistogram::Histogram;

use super::host;

/// The times between ticks. They are kept in the clock's own unit, so that a tick costs little.
pub struct Laps {
    /// The processor's counter, where that is steady. The system's clock costs more than an access
    /// on `shm`.
    counter: quanta::Clock,
    /// Its clock is used instead.
    simulated: Option<Device>,
    last: u64,
    histogram: Histogram<u64>,
    samples: Option<Vec<u64>>,
}

impl Laps {
    pub fn new(device: &Device, keep_samples: bool) -> Self {
        Self {
            counter: quanta::Clock::new(),
            simulated: device.is_simulated().then(|| device.clone()),
            last: 0,
            histogram: Histogram::new_with_max(1 << 44, 3).expect("the bounds are valid"),
            samples: keep_samples.then(Vec::new),
        }
    }

    pub fn keeps_samples(&self) -> bool {
        self.samples.is_some()
    }

    /// Writes the memory for `count` more samples now, so that no page faults in the timed loop.
    pub fn make_room(&mut self, count: u64) -> Result<()> {
        let Some(samples) = &mut self.samples else { return Ok(()) };
        host::check_memory(count * size_of::<u64>() as u64)?;
        let len = samples.len();
        host::extend(samples, count as usize, 1)?;
        samples.truncate(len);
        Ok(())
    }

    #[inline(always)]
    fn now(&self) -> u64 {
        if let Some(device) = &self.simulated {
            hint::cold_path();
            return device.now().as_nanos() as u64;
        }
        self.counter.raw()
    }

    pub fn start(&mut self) {
        self.last = self.now();
    }

    #[inline(always)]
    pub fn tick(&mut self) {
        let now = self.now();
        let lap = now.saturating_sub(self.last);
        self.last = now;
        self.histogram.saturating_record(lap);
        if let Some(samples) = &mut self.samples {
            samples.push(lap);
        }
    }

    fn nanoseconds(&self, lap: u64) -> f64 {
        if self.simulated.is_some() {
            lap as f64
        } else {
            self.counter.delta_as_nanos(0, lap) as f64
        }
    }

    pub fn quantile_ns(&self, quantile: f64) -> f64 {
        self.nanoseconds(self.histogram.value_at_quantile(quantile))
    }

    pub fn samples_ns(&self) -> impl Iterator<Item = f64> {
        self.samples.iter().flatten().map(|&lap| self.nanoseconds(lap))
    }

    /// Of reading the clock; `None` for a virtual one.
    pub fn cost_ns(&self) -> Option<f64> {
        const READINGS: u32 = 1000;
        let batch = |_| {
            let start = self.now();
            (0..READINGS).for_each(|_| _ = black_box(self.now()));
            self.now().saturating_sub(start)
        };
        let fastest = (0..5).map(batch).min().filter(|_| self.simulated.is_none())?;
        Some(self.nanoseconds(fastest) / f64::from(READINGS))
    }
}

#[inline(always)]
pub fn tick(laps: &mut Option<&mut Laps>) {
    if let Some(laps) = laps {
        laps.tick();
    }
}
