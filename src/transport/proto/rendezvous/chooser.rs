//! Whether long messages between two processes of one host take two copies or one.
//!
//! Which is faster depends on the processors, on where they lie, and on the traffic, so it is
//! measured. One end of each pair times its long messages, tries the other way now and then, and
//! tells the other end: in an exchange, neither gains by changing alone. It times from one message
//! to the next, because each way also leaves the program's buffers in other caches.

use std::time::Duration;

use crate::{
    transport::wire::{SEGMENT, Signal, Way},
    verbs::raw::Time,
};

/// Each class has sizes up to four times those of the one before.
const CLASSES: usize = 5;
/// What one measurement takes at least.
const MESSAGES: u32 = 12;
const BYTES: usize = 2 << 20;
/// Messages that are not timed after a change, while the caches settle.
const SETTLING: u32 = 3;
/// The measurements between two trials. More are needed the more a trial costs.
const SHORTEST_WAIT: f32 = 4.0;
const LONGEST_WAIT: f32 = 128.0;

pub struct Chooser {
    leads: bool,
    ways: [Way; CLASSES],
    measured: Option<Box<(Time, [Class; CLASSES])>>,
}

#[derive(Default)]
struct Class {
    sample: Sample,
    is_trial: bool,
    /// Nanoseconds for each byte: in the last two measurements, and when the way last won a trial.
    recent: [f32; 2],
    proven: f32,
    /// The measurements that have been made since the last trial, and those that are to be.
    made: f32,
    wait: f32,
}

#[derive(Default)]
struct Sample {
    messages: u32,
    bytes: usize,
    time: Duration,
    longest: Duration,
}

impl Chooser {
    /// Exactly one end `leads`. Short messages start with the way that needs no answer.
    pub fn new(leads: bool) -> Self {
        let ways = std::array::from_fn(|class| if class < 2 { Way::Pipeline } else { Way::Read });
        Self { leads, ways, measured: None }
    }

    pub fn way(&self, len: usize) -> Way {
        self.ways[class_of(len)]
    }

    pub fn follow(&mut self, class: u64, way: Way) {
        if let Some(chosen) = self.ways.get_mut(class as usize).filter(|_| !self.leads) {
            *chosen = way;
        }
    }

    /// Counts a message that has just ended, in either direction. Returns what to tell the peer.
    pub fn record(&mut self, len: usize, way: Way, now: impl FnOnce() -> Time) -> Option<Signal> {
        if !self.leads {
            return None;
        }
        let (now, at) = (now(), class_of(len));
        let (last, classes) = &mut **self.measured.get_or_insert_default();
        let gap = now.saturating_sub(std::mem::replace(last, now));
        let class = &mut classes[at];
        if way != self.ways[at] || !class.sample.add(len, gap).is_some_and(|cost| class.judge(cost))
        {
            return None;
        }
        self.ways[at] = if way == Way::Read { Way::Pipeline } else { Way::Read };
        class.sample = Sample::default();
        Some(Signal::Prefer { class: at as u64, way: self.ways[at] })
    }
}

impl Class {
    /// Takes a measurement of the present way. Returns whether to change to the other.
    fn judge(&mut self, cost: f32) -> bool {
        let [older, newer] = self.recent;
        if self.is_trial {
            let rival = older.min(newer);
            let has_won = cost < 0.97 * rival;
            // A win is checked again soon. A loss is repeated so seldom that it costs 1%.
            self.wait = if has_won { 0.0 } else { 120.0 * (cost / rival - 1.0) };
            (self.is_trial, self.made, self.proven) = (false, 0.0, cost.min(rival));
            self.recent = [self.proven; 2];
            return !has_won;
        }
        (self.recent, self.made) = ([newer, cost], self.made + 1.0);
        // When this way's cost changes, the other's has probably changed too.
        let has_shifted =
            newer.min(cost) > 1.15 * self.proven || newer.max(cost) < 0.87 * self.proven;
        let wait = match self.proven {
            0.0 => 2.0,
            _ if has_shifted => SHORTEST_WAIT,
            _ => self.wait.clamp(SHORTEST_WAIT, LONGEST_WAIT),
        };
        self.is_trial = self.made >= wait;
        self.is_trial
    }
}

impl Sample {
    /// Returns the nanoseconds for each byte once there are enough, and starts anew.
    fn add(&mut self, len: usize, gap: Duration) -> Option<f32> {
        self.messages += 1;
        let timed = self.messages.checked_sub(SETTLING).filter(|&timed| timed > 0)?;
        // Longer than any way takes is the program's own doing.
        let gap = gap.min(Duration::from_nanos(20_000u64.saturating_add(len as u64)));
        (self.bytes, self.time) = (self.bytes.saturating_add(len), self.time + gap);
        self.longest = self.longest.max(gap);
        (timed >= MESSAGES && self.bytes >= BYTES).then(|| {
            let Self { bytes, time, longest, .. } =
                std::mem::replace(self, Self { messages: SETTLING, ..Self::default() });
            // The longest gap is where the program did something else, or lost its processor.
            (time - longest).as_nanos().max(1) as f32 / (bytes as f32 * (1.0 - 1.0 / timed as f32))
        })
    }
}

/// The first two classes end at 16 and 64 KiB.
fn class_of(len: usize) -> usize {
    (((len.saturating_sub(1) / SEGMENT).max(1).ilog2() as usize).div_ceil(2)).min(CLASSES - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The mean microseconds of 4,000 messages, which take `times` by each way.
    fn mean(chooser: &mut Chooser, now: &mut Time, times: [u64; 2]) -> f64 {
        let start = *now;
        for _ in 0..4000 {
            let way = chooser.way(1 << 20);
            *now += Duration::from_micros(times[way as usize]);
            chooser.record(1 << 20, way, || *now);
        }
        (*now - start).as_secs_f64() * 1e6 / 4000.0
    }

    #[test]
    fn it_follows_the_faster_way_as_the_host_changes_and_trying_costs_little() {
        let (mut chooser, mut now) = (Chooser::new(true), Time::ZERO);
        for times in [[100, 150], [300, 200], [60, 180], [210, 200]] {
            // A change in the way that is not in use shows only at its next trial.
            mean(&mut chooser, &mut now, times);
            let (mean, best) = (mean(&mut chooser, &mut now, times), times[0].min(times[1]));
            assert!(mean < 1.05 * best as f64, "{mean} for {times:?}");
        }
    }
}
