//! Sleeping until a completion queue has something.

use std::{fmt, os::fd::BorrowedFd, slice, sync::Arc, time::Duration};

use super::{CompletionQueue, Device, events::wait_for, work::ChannelEvents};
use crate::{Error, Result};

impl Device {
    /// A channel on which completion queues can raise events.
    #[doc(alias = "ibv_create_comp_channel")]
    pub fn completion_channel(&self) -> Result<CompletionChannel> {
        self.completion_channel_on(0)
    }

    /// A channel whose queues interrupt through `vector`, to spread interrupts over processors. It
    /// is below [`completion_vectors`](super::Capabilities::completion_vectors).
    pub fn completion_channel_on(&self, vector: u32) -> Result<CompletionChannel> {
        let (name, last) = (self.name(), self.context().completion_vectors() - 1);
        if vector > last {
            let message = format!("a completion `vector` on {name} is 0 to {last}, not {vector}");
            return Err(Error::invalid(message));
        }
        let channel = self.context().clone().create_channel_on(vector)?;
        let waiter = self.scheduler().waiter(slice::from_ref(&channel), &[])?;
        let events = Arc::new(ChannelEvents::new(channel, waiter));
        Ok(CompletionChannel { device: self.clone(), events })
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
///         None => channel.wait_event(Duration::from_secs(1)),
///     };
/// };
/// # completion.result()?;
/// # Ok::<(), eagerlink::Error>(())
/// ```
pub struct CompletionChannel {
    pub(super) device: Device,
    pub(super) events: Arc<ChannelEvents>,
}

impl CompletionChannel {
    /// As [`Device::completion_queue`], for a queue that reports here.
    pub fn completion_queue(&self, entries: u32) -> Result<CompletionQueue> {
        CompletionQueue::new(&self.device, entries, Some(self.events.clone()))
    }

    /// The [`CompletionQueue::id`] of a queue that has fired, and must be armed again. It does not
    /// block. The queue may turn out to be empty.
    #[doc(alias = "ibv_get_cq_event")]
    pub fn next_event(&self) -> Option<u64> {
        self.events.next()
    }

    /// As [`CompletionChannel::next_event`], but sleeps for up to `timeout` on the device's clock.
    pub fn wait_event(&mut self, timeout: Duration) -> Option<u64> {
        wait_for(&self.device, &*self.events.waiter, timeout, || self.next_event())
    }

    /// As [`CompletionChannel::wait_event`], for several channels that one thread serves. It also
    /// gives the channel's place among them. They are all on one simulated fabric, or all on other
    /// devices.
    pub fn wait_any(channels: &mut [&mut Self], timeout: Duration) -> Result<Option<(usize, u64)>> {
        let first = match channels {
            [] => return Ok(None),
            [only] => return Ok(only.wait_event(timeout).map(|queue| (0, queue))),
            [first, ..] => first.device.clone(),
        };
        let sources: Vec<_> = channels.iter().map(|it| it.events.channel.clone()).collect();
        let waiter = first.scheduler().waiter(&sources, &[])?;
        channels.iter().for_each(|it| it.events.also_wake(&waiter));
        let next = || (0..).zip(&*channels).find_map(|(at, it)| Some((at, it.next_event()?)));
        Ok(wait_for(&first, &*waiter, timeout, next))
    }

    /// A descriptor for `poll` or `epoll` that is readable while
    /// [`CompletionChannel::next_event`] has something. Do not read from it.
    pub fn event_fd(&self) -> Result<BorrowedFd<'_>> {
        self.events.waiter.fd()
    }
}

impl fmt::Debug for CompletionChannel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CompletionChannel(on {})", self.device.name())
    }
}
