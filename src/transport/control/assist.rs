//! When the control task takes a turn for an owner that is computing.
//!
//! It does so only for what cannot wait for the owner's next call: the first messages to a new peer,
//! the last ones of a peer that is leaving, and freeing what a lost peer held.

use std::{sync::Arc, time::Duration};

use crate::verbs::raw::{NEVER, Time};

/// An owner that is making calls has done the work by then.
const DELAY: Duration = Duration::from_micros(500);
const IDLE_PAUSE: Duration = Duration::from_millis(2);
/// Turns that go on after the last that did something. A time could pass while the task has no CPU.
const IDLE_TURNS: u32 = 10;
/// For a peer that may be paused.
const LONG_PAUSE: Duration = Duration::from_millis(50);

/// While any clone but the task's own lives, assistance slows down but does not stop. The task can
/// count them while the owner is in a call.
pub(in crate::transport) type Hold = Arc<()>;

/// The worker, as the control task sees it.
pub(in crate::transport) trait Assistant: Send + Sync {
    /// Takes the turns that are needed, unless the owner is in a call. `drains` says that a peer is
    /// leaving. Returns whether there may be more to do.
    fn assist(&self, drains: bool) -> bool;
}

pub(super) struct Assist {
    pub due: Time,
    /// So many more are taken, whether or not notices wait.
    turns: u32,
    drains: bool,
}

impl Assist {
    pub fn new() -> Self {
        Self { due: NEVER, turns: 0, drains: false }
    }

    /// For a notice that the worker must act on soon.
    pub fn check(&mut self, now: Time) {
        self.due = self.due.min(now + DELAY);
    }

    pub fn insist(&mut self, now: Time) {
        self.check(now);
        self.turns = IDLE_TURNS;
    }

    pub fn drain(&mut self, now: Time) {
        self.insist(now);
        self.drains = true;
    }

    /// Call when due.
    pub fn run(&mut self, now: Time, has_notices: bool, hold: &Hold, assistant: &dyn Assistant) {
        self.due = NEVER;
        if !has_notices && self.turns == 0 {
            return self.drains = false;
        }
        if assistant.assist(self.drains) {
            self.insist(now);
        } else if self.turns == 1 && Arc::strong_count(hold) > 1 {
            self.due = now + LONG_PAUSE;
        } else {
            (self.turns, self.due) = (self.turns.saturating_sub(1), now + IDLE_PAUSE);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Assistant for bool {
        fn assist(&self, _: bool) -> bool {
            *self
        }
    }

    /// How many of 100 runs ask for another, if each comes a second late.
    fn runs(hold: &Hold, works: bool) -> usize {
        let mut assist = Assist::new();
        assist.insist(Time::ZERO);
        let run = |_: &u32| {
            assist.run(assist.due + Duration::from_secs(1), false, hold, &works);
            assist.due != NEVER
        };
        (0..100).take_while(run).count()
    }

    #[test]
    fn a_late_task_takes_its_turns_and_stops_unless_it_works_or_is_held() {
        let hold = Hold::default();
        assert_eq!(runs(&hold, false), IDLE_TURNS as usize);
        assert_eq!([runs(&hold, true), runs(&hold.clone(), false)], [100; 2]);
    }
}
