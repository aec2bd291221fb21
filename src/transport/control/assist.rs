//! When the control task takes a turn for an owner that is computing.
//!
//! It does so only for what cannot wait for the owner's next call: the first messages to a new peer,
//! the last ones of a peer that is leaving, and freeing what a lost peer held.

use std::time::Duration;

use crate::verbs::raw::{NEVER, Time};

/// An owner that is making calls has done the work by then.
const DELAY: Duration = Duration::from_micros(500);
const IDLE_PAUSE: Duration = Duration::from_millis(2);
/// Turns go on for this long after the last that did something.
const PATIENCE: Duration = Duration::from_millis(20);

/// The worker, as the control task sees it.
pub(in crate::transport) trait Assistant: Send + Sync {
    /// Takes the turns that are needed, unless the owner is in a call. `drains` says that a peer is
    /// leaving. Returns whether there may be more to do.
    fn assist(&self, drains: bool) -> bool;
}

pub(super) struct Assist {
    pub due: Time,
    /// Turns are taken until then, whether or not notices wait.
    until: Time,
    drains: bool,
}

impl Assist {
    pub fn new() -> Self {
        Self { due: NEVER, until: Time::ZERO, drains: false }
    }

    /// For a notice that the worker must act on soon.
    pub fn check(&mut self, now: Time) {
        self.due = self.due.min(now + DELAY);
    }

    pub fn insist(&mut self, now: Time) {
        self.check(now);
        self.until = now + PATIENCE;
    }

    pub fn drain(&mut self, now: Time) {
        self.insist(now);
        self.drains = true;
    }

    /// Call when due.
    pub fn run(&mut self, now: Time, has_notices: bool, assistant: &dyn Assistant) {
        self.due = NEVER;
        if (has_notices || now < self.until) && assistant.assist(self.drains) {
            self.insist(now);
        } else if has_notices || now < self.until {
            self.due = now + IDLE_PAUSE;
        } else {
            self.drains = false;
        }
    }
}
