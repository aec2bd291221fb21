//! A device's clock: telling the time, sleeping, and work in the background.

use std::{any::Any, os::fd::BorrowedFd, sync::Arc, time::Duration};

use super::{Channel, Context};
use crate::Result;

/// A moment, as the time since a scheduler's start. [`NEVER`] is later than any other.
pub(crate) type Time = Duration;

pub(crate) const NEVER: Time = Duration::MAX;

/// Real time for real devices, which all share one; virtual time for a simulated fabric.
pub(crate) trait Scheduler: Send + Sync {
    fn now(&self) -> Time;

    /// Virtual time passes only in polls and waits, so spinning before a wait gains nothing.
    fn is_virtual(&self) -> bool;

    /// A way to sleep until one of `channels`, or the asynchronous events of one of `devices`, has
    /// something to take.
    fn waiter(
        &self,
        channels: &[Arc<dyn Channel>],
        devices: &[Arc<dyn Context>],
    ) -> Result<Arc<dyn Waiter>>;

    /// Runs `task` soon, and again whenever `waiter` would wake or the time that it asked for
    /// comes, without any call on the task's owner. Dropping the result stops that, and returns
    /// once no run is under way on another thread.
    fn spawn(
        &self,
        waiter: Arc<dyn Waiter>,
        task: Arc<dyn Task>,
    ) -> Result<Box<dyn Any + Send + Sync>>;
}

pub(crate) trait Waiter: Any + Send + Sync {
    /// Returns when a source has something, after a [`Waiter::wake`] that no wait has yet seen, at
    /// `until`, or for no reason. It takes nothing from the sources, and clears the alarm.
    fn wait(&self, until: Time);

    /// Ends the current or the next wait. Any thread may call it, a task included.
    fn wake(&self);

    /// Readable when [`Waiter::wait`] would return at once, and after the alarm.
    fn fd(&self) -> Result<BorrowedFd<'_>>;

    /// Makes [`Waiter::fd`] readable at `at`.
    fn set_alarm(&self, at: Time);

    /// Stops watching the sources of a device that has failed.
    fn forget(&self, _channel: &Arc<dyn Channel>, _device: Option<&Arc<dyn Context>>) {}
}

pub(crate) trait Task: Send + Sync {
    /// Does what is due, and returns when to run next at the latest. Runs never overlap.
    ///
    /// On a virtual clock it is called from inside a poll or a wait on any device of the fabric,
    /// with none of the fabric's locks held, and may use the devices freely. So nobody may poll or
    /// wait while holding a lock that a task takes.
    fn run(&self, now: Time) -> Time;
}
