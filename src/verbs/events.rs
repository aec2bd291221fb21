//! Sleeping until something happens: completion channels and asynchronous events.

use std::{fmt, os::fd::BorrowedFd, slice, sync::Arc, time::Duration};

use super::{
    CompletionQueue, Device, Event,
    raw::{Channel, Waiter},
};
use crate::Result;

impl Device {
    /// A channel on which completion queues can raise events.
    pub fn completion_channel(&self) -> Result<CompletionChannel> {
        let channel = self.context().clone().create_channel()?;
        let waiter = self.scheduler().waiter(slice::from_ref(&channel), &[])?;
        Ok(CompletionChannel { device: self.clone(), channel, waiter })
    }

    /// The device's next asynchronous event, already acknowledged. It does not block. An event
    /// goes to one caller among this device's clones.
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

/// Wakes a thread when an armed [`CompletionQueue`] gets a completion.
///
/// Events are acknowledged as they are taken, so none can block a later drop.
///
/// ```
/// use eagerlink::verbs::{Device, Rc, Request};
/// use std::time::Duration;
///
/// let device = Device::open("shm")?;
/// let mut channel = device.completion_channel()?;
/// let mut cq = channel.completion_queue(256)?;
/// # let qp = device.queue_pair::<Rc>().build(&cq)?;
/// # let address = qp.address();
/// # let mut qp = qp.connect(&address)?;
/// # qp.receive(0, ())?;
/// # qp.post(Request::send(()))?;
/// let completion = loop {
///     // Arm, then poll: a completion that came before the arming raises no event.
///     cq.arm()?;
///     match cq.poll()? {
///         Some(completion) => break completion,
///         None => channel.wait(Duration::from_secs(1)),
///     };
/// };
/// # completion.result()?;
/// # Ok::<(), eagerlink::Error>(())
/// ```
pub struct CompletionChannel {
    device: Device,
    channel: Arc<dyn Channel>,
    waiter: Arc<dyn Waiter>,
}

impl CompletionChannel {
    /// As [`Device::completion_queue`], for a queue that reports here.
    pub fn completion_queue(&self, entries: u32) -> Result<CompletionQueue> {
        CompletionQueue::new(&self.device, entries, Some(&self.channel))
    }

    /// The [`CompletionQueue::id`] of a queue that has fired and is no longer armed. It does not
    /// block. The queue may turn out to be empty.
    pub fn next_event(&self) -> Option<u64> {
        self.channel.next_event()
    }

    /// As [`CompletionChannel::next_event`], but sleeps for up to `timeout` on the device's clock.
    pub fn wait(&mut self, timeout: Duration) -> Option<u64> {
        wait_for(&self.device, &*self.waiter, timeout, || self.next_event())
    }

    /// A descriptor for `poll` or `epoll` that is readable while
    /// [`CompletionChannel::next_event`] has something. Do not read from it.
    pub fn fd(&self) -> Result<BorrowedFd<'_>> {
        self.channel.fd()
    }
}

impl fmt::Debug for CompletionChannel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CompletionChannel(on {})", self.device.name())
    }
}

fn wait_for<T>(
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
