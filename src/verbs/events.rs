//! A device's asynchronous events.

use std::{os::fd::BorrowedFd, slice, time::Duration};

use super::{Device, Event, raw::Waiter};
use crate::Result;

impl Device {
    /// The device's next asynchronous event, already acknowledged. It does not block. An event
    /// goes to one caller among this device's clones.
    #[doc(alias = "ibv_get_async_event")]
    pub fn next_event(&self) -> Option<Event> {
        self.context().next_event()
    }

    /// As [`Device::next_event`], but sleeps for up to `timeout` on the device's clock.
    pub fn wait_event(&self, timeout: Duration) -> Result<Option<Event>> {
        let waiter = self.scheduler().waiter(&[], slice::from_ref(self.context()))?;
        Ok(wait_for(self, &*waiter, timeout, || self.next_event()))
    }

    /// A descriptor for `poll` or `epoll` that is readable while [`Device::next_event`] has
    /// something. Do not read from it.
    pub fn event_fd(&self) -> Result<BorrowedFd<'_>> {
        self.context().event_fd()
    }
}

/// What `take` gives within `timeout`, sleeping on `waiter` between tries.
pub(super) fn wait_for<T>(
    device: &Device,
    waiter: &dyn Waiter,
    timeout: Duration,
    take: impl Fn() -> Option<T>,
) -> Option<T> {
    let until = device.now().saturating_add(timeout);
    loop {
        let taken = take();
        if taken.is_some() || device.now() >= until {
            return taken;
        }
        waiter.wait(until);
    }
}
