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
    /// Those of this round, after all that are kept.
    laps: Vec<u64>,
    sorted_in: usize,
    keeps_samples: bool,
}

impl Laps {
    pub fn new(device: &Device, keeps_samples: bool) -> Self {
        Self {
            counter: quanta::Clock::new(),
            simulated: device.is_simulated().then(|| device.clone()),
            last: 0,
            histogram: Histogram::new_with_max(1 << 44, 3).expect("the bounds are valid"),
            laps: Vec::new(),
            sorted_in: 0,
            keeps_samples,
        }
    }

    /// Writes the memory for `count` more laps now, so that no page faults in the timed loop.
    pub fn make_room(&mut self, count: u64) -> Result<()> {
        if count > (self.laps.capacity() - self.laps.len()) as u64 {
            host::check_memory(count.saturating_mul(size_of::<u64>() as u64))?;
            host::extend(&mut self.laps, count as usize, 1)?;
            self.laps.truncate(self.sorted_in);
        }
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
        self.laps.push(now.saturating_sub(self.last));
        self.last = now;
    }

    /// For `count` iterations that were under way together. Each gets its share of the time.
    pub fn tick_for(&mut self, count: u64) {
        if count > 0 {
            let now = self.now();
            self.laps.extend((0..count).map(|_| now.saturating_sub(self.last) / count));
            self.last = now;
        }
    }

    /// Ends a round.
    pub fn sort_in(&mut self) {
        self.laps[self.sorted_in..].iter().for_each(|&lap| self.histogram.saturating_record(lap));
        if !self.keeps_samples {
            self.laps = Vec::new();
        }
        self.sorted_in = self.laps.len();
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
        self.laps.iter().map(|&lap| self.nanoseconds(lap))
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
