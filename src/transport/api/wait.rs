//! Waiting for something to happen: spin, then yield, then sleep.

use std::{mem, ops::DerefMut, thread, time::Duration};

use crate::{
    transport::{
        op::OpId,
        worker::{Pace, Worker},
    },
    verbs::raw::{NEVER, Scheduler, Time},
};

/// While spinning, one turn in this many reads the clock.
const TURNS_PER_CLOCK: u32 = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Spin,
    Yield,
    /// Until then at the latest.
    Sleep(Time),
    GiveUp,
}

/// Decides what a blocking call does after each round of turns.
struct Patience {
    timeout: Option<Duration>,
    deadline: Option<Time>,
    idle_since: Option<Time>,
}

impl Patience {
    #[inline(never)]
    fn next(&mut self, has_worked: bool, clock: &dyn Scheduler, pace: Pace) -> Step {
        let now = clock.now();
        let deadline =
            *self.deadline.get_or_insert(self.timeout.map_or(NEVER, |it| now.saturating_add(it)));
        self.idle_since.take_if(|_| has_worked);
        let idle = now.saturating_sub(*self.idle_since.get_or_insert(now));
        if now >= deadline {
            Step::GiveUp
        } else if idle >= pace.sleep_after {
            Step::Sleep(deadline)
        } else if idle < pace.yield_after {
            Step::Spin
        } else if clock.is_virtual() {
            Step::Sleep(deadline)
        } else {
            Step::Yield
        }
    }
}

/// Whoever can block on a worker: its one owner, or one of the threads that share it.
pub(super) trait Waits {
    fn worker(&mut self) -> impl DerefMut<Target = Worker>;

    /// Sleeps until `deadline` at the latest. Returns whether something happened instead.
    fn sleep(&mut self, deadline: Time) -> bool;

    /// Calls `idle`, during which others may have the worker.
    #[inline(always)]
    fn pause(&mut self, idle: impl FnOnce()) {
        idle();
    }

    /// Says which operation's end is to wake it from its sleeps.
    #[inline(always)]
    fn sleep_on(&mut self, _id: OpId) {}

    #[inline(always)]
    fn with<T>(&mut self, act: impl FnOnce(&mut Worker) -> T) -> T {
        act(&mut self.worker())
    }

    /// Turns the worker until `ready` gives something, or the time is up.
    #[inline(always)]
    fn wait_for<T>(
        &mut self,
        timeout: Option<Duration>,
        mut ready: impl FnMut(&mut Worker) -> Option<T>,
    ) -> Option<T> {
        if let Some(found) = ready(&mut self.worker()) {
            return Some(found);
        }
        let has_worked = self.with(Worker::progress);
        let found = ready(&mut self.worker());
        found.or_else(|| self.keep_waiting(timeout, has_worked, ready))
    }

    #[inline(never)]
    fn keep_waiting<T>(
        &mut self,
        timeout: Option<Duration>,
        mut has_worked: bool,
        mut ready: impl FnMut(&mut Worker) -> Option<T>,
    ) -> Option<T> {
        let mut patience = Patience { timeout, deadline: None, idle_since: None };
        let mut step = if timeout == Some(Duration::ZERO) { Step::GiveUp } else { Step::Spin };
        loop {
            match step {
                Step::GiveUp => return None,
                Step::Spin => {}
                Step::Yield => self.pause(thread::yield_now),
                Step::Sleep(deadline) => has_worked = self.sleep(deadline),
            }
            for _ in 0..if step == Step::Spin { TURNS_PER_CLOCK } else { 1 } {
                self.pause(|| ());

                has_worked |= self.with(Worker::spin);
                if let Some(found) = ready(&mut self.worker()) {
                    return Some(found);
                }
            }
            let worker = self.worker();
            step =
                patience.next(mem::take(&mut has_worked), worker.scheduler(), worker.habits.pace);
        }
    }
}

/// The one thread that has the worker, for the length of a call.
impl Waits for Worker {
    #[inline(always)]
    fn worker(&mut self) -> impl DerefMut<Target = Worker> {
        self
    }

    fn sleep(&mut self, deadline: Time) -> bool {
        let until = self.prepare_to_sleep(self.habits.shares_waiter);
        until.map(|until| self.control().owner().wait(until.min(deadline))).is_none()
    }
}
