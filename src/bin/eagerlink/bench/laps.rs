//! The time of each iteration.

use std::{hint::black_box, mem};

use eagerlink::{Result, verbs::Device};
use hdrhistogram::Histogram;

use super::host;

/// The times between ticks. A tick only stores the clock's reading, so that it costs little.
pub struct Laps {
    /// The processor's counter, where that is steady. The system's clock costs more than an access
    /// on `shm`.
    counter: quanta::Clock,
    /// Its clock is used instead.
    simulated: Option<Device>,
    started: u64,
    histogram: Histogram<u64>,
    /// The laps that are kept, up to `sorted_in`; this round's readings, up to `used`; and room for
    /// more. A simulated clock gets no room, so that a tick has one thing to test.
    laps: Vec<u64>,
    sorted_in: usize,
    used: usize,
    keeps_samples: bool,
}

impl Laps {
    pub fn new(device: &Device, keeps_samples: bool) -> Self {
        Self {
            counter: quanta::Clock::new(),
            simulated: device.is_simulated().then(|| device.clone()),
            started: 0,
            histogram: Histogram::new_with_max(1 << 44, 3).expect("the bounds are valid"),
            laps: Vec::new(),
            sorted_in: 0,
            used: 0,
            keeps_samples,
        }
    }

    /// Writes the memory for `count` more laps now, so that no page faults in the timed loop.
    pub fn make_room(&mut self, count: u64) -> Result<()> {
        let more = count.saturating_sub((self.laps.len() - self.used) as u64);
        host::check_memory(more.saturating_mul(size_of::<u64>() as u64))?;
        host::extend(&mut self.laps, more as usize, 1)?;
        if self.simulated.is_some() {
            self.laps.truncate(self.used);
        }
        Ok(())
    }

    #[inline(always)]
    fn now(&self) -> u64 {
        match &self.simulated {
            Some(device) => device.now().as_nanos() as u64,
            None => self.counter.raw(),
        }
    }

    pub fn start(&mut self) {
        self.started = self.now();
    }

    #[inline(always)]
    pub fn tick(&mut self) {
        let (now, used) = (self.counter.raw(), self.used);
        let Some(place) = self.laps.get_mut(used) else { return self.tick_for(1) };
        (*place, self.used) = (now, used + 1);
    }

    /// For `count` iterations that were under way together. Each gets its share of the time.
    #[cold]
    pub fn tick_for(&mut self, count: u64) {
        let last = *self.laps[self.sorted_in..self.used].last().unwrap_or(&self.started);
        let (time, end) = (self.now().saturating_sub(last), self.used + count as usize);
        self.laps.resize(self.laps.len().max(end), 0);
        for (nth, place) in (1..).zip(&mut self.laps[self.used..end]) {
            *place = last + time * nth / count;
        }
        self.used = end;
    }

    /// Ends a round.
    pub fn sort_in(&mut self) {
        let mut last = self.started;
        for lap in &mut self.laps[self.sorted_in..self.used] {
            *lap = lap.saturating_sub(mem::replace(&mut last, *lap));
            self.histogram.saturating_record(*lap);
        }
        if !self.keeps_samples {
            (self.laps, self.used) = (Vec::new(), 0);
        }
        self.sorted_in = self.used;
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
        self.laps[..self.sorted_in].iter().map(|&lap| self.nanoseconds(lap))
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
