//! Moments on a device's clock, and work that it runs in the background.

use std::time::Duration;

/// A moment, as the time since a scheduler's start. [`NEVER`] is later than any other.
pub(crate) type Time = Duration;

pub(crate) const NEVER: Time = Duration::MAX;

pub(crate) trait Task: Send + Sync {
    /// Does what is due, and returns when to run next at the latest. Runs never overlap.
    ///
    /// On a virtual clock it is called from inside a poll or a wait on any device of the fabric,
    /// with none of the fabric's locks held, and may use the devices freely. So nobody may poll or
    /// wait while holding a lock that a task takes.
    fn run(&self, now: Time) -> Time;
}
