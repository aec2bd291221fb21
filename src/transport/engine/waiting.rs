//! Waiting for something to happen: spin, then yield, then sleep.

use std::{hint, thread, time::Duration};

use super::Engine;
use crate::{
    transport::config::Pace,
    verbs::raw::{NEVER, Scheduler, Time},
};

/// While spinning, one turn in this many reads the clock.
const TURNS_PER_CLOCK: u32 = 64;
/// A ring write wakes nobody, so until a sender confirms the suspension its ring is polled between
/// naps, which lengthen while it stays silent.
const FIRST_NAP: Duration = Duration::from_micros(100);
const LONGEST_NAP: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Spin,
    Yield,
    /// Until then at the latest.
    Sleep(Time),
    GiveUp,
}

/// Decides what a blocking call does after each turn.
struct Patience {
    timeout: Option<Duration>,
    deadline: Option<Time>,
    idle_since: Option<Time>,
    spins_left: u32,
}

impl Patience {
    #[inline]
    fn new(timeout: Option<Duration>) -> Self {
        let spins_left = if timeout == Some(Duration::ZERO) { 0 } else { TURNS_PER_CLOCK };
        Self { timeout, deadline: None, idle_since: None, spins_left }
    }

    #[inline]
    fn next(&mut self, worked: bool, clock: &dyn Scheduler, pace: &Pace) -> Step {
        if worked {
            self.idle_since = None;
        }
        if self.spins_left > 0 {
            self.spins_left -= 1;
            return Step::Spin;
        }
        let now = clock.now();
        let deadline = *self
            .deadline
            .get_or_insert(self.timeout.map_or(NEVER, |timeout| now.saturating_add(timeout)));
        let idle = now.saturating_sub(*self.idle_since.get_or_insert(now));
        if now >= deadline {
            Step::GiveUp
        } else if idle >= pace.sleep_after {
            Step::Sleep(deadline)
        } else if idle < pace.yield_after {
            self.spins_left = TURNS_PER_CLOCK;
            Step::Spin
        } else if clock.is_virtual() {
            Step::Sleep(deadline)
        } else {
            Step::Yield
        }
    }
}

/// Whoever can block on an engine: its one owner, or one of the threads that share it.
pub(in crate::transport) trait Waits {
    fn engine(&mut self) -> &mut Engine;

    /// Sleeps until `deadline` at the latest. Returns whether something happened instead.
    fn sleep(&mut self, deadline: Time) -> bool;

    /// Calls `idle`, during which others may have the engine.
    #[inline(always)]
    fn pause(&mut self, idle: impl FnOnce()) {
        idle();
    }

    /// Wakes whoever else waits on the engine, since it has changed.
    #[inline(always)]
    fn rouse_others(&self) {}

    #[inline(always)]
    fn with<T>(&mut self, act: impl FnOnce(&mut Engine) -> T) -> T {
        self.rouse_others();
        act(self.engine())
    }

    /// Makes progress until `ready` gives something, or the time is up.
    #[inline]
    fn wait_for<T>(
        &mut self,
        timeout: Option<Duration>,
        mut ready: impl FnMut(&mut Engine) -> Option<T>,
    ) -> Option<T> {
        let (mut patience, mut step) = (Patience::new(timeout), Step::Spin);
        loop {
            if let Some(found) = ready(self.engine()) {
                return Some(found);
            }
            let mut worked = false;
            match step {
                Step::GiveUp => return None,
                Step::Spin => self.pause(hint::spin_loop),
                Step::Yield => self.pause(thread::yield_now),
                Step::Sleep(deadline) => worked = self.sleep(deadline),
            }
            if self.engine().progress() {
                worked = true;
                self.rouse_others();
            }
            let engine = self.engine();
            step = patience.next(worked, &*engine.scheduler, &engine.pace);
        }
    }
}

impl Waits for Engine {
    #[inline(always)]
    fn engine(&mut self) -> &mut Engine {
        self
    }

    fn sleep(&mut self, deadline: Time) -> bool {
        let Some(until) = self.prepare_to_sleep() else { return true };
        self.control.shared.owner.wait(until.min(deadline));
        false
    }
}

impl Engine {
    /// Makes sure that whatever happens next wakes the waiter. Returns when to look again at the
    /// latest, or `None` if something happened meanwhile.
    pub fn prepare_to_sleep(&mut self) -> Option<Time> {
        let now = self.scheduler.now();
        self.keep_house(now);
        for at in 0..self.rings.len() {
            self.suspend_ring(self.rings[at]);
        }
        let mut armed = true;
        for rail in &self.rails {
            while rail.channel.next_event().is_some() {}
            armed &= rail.port.cq.arm(false).is_ok();
        }
        let worked = self.progress();
        let mut until = self.tick(now);
        if worked || !self.pending.is_empty() {
            self.nap = Duration::ZERO;
            return None;
        }
        if !self.rings.is_empty() || !armed || self.shares_waiter {
            self.nap = (self.nap * 2).clamp(FIRST_NAP, LONGEST_NAP);
            until = until.min(now + self.nap);
        }
        Some(until)
    }
}
