//! Queue pairs.

mod address;
mod binding;
mod builder;
mod connect;
mod datagram;
mod destination;
mod kind;
mod multicast;
mod options;
mod queues;
mod shared;
mod window;

use std::{fmt, marker::PhantomData};

pub use address::QpAddress;
pub use builder::QueuePairBuilder;
pub use destination::Destination;
pub use kind::{Connected, Init, Kind, Rc, Rtr, Rts, SharesReceives, Supports, Uc, Ud};
pub use shared::SharedReceiveQueue;
pub use window::MemoryWindow;

use super::{Batch, Device, PostError, QpState, Request, Sink, Source, op, raw};
use crate::{Result, units::Gid};
use options::Options;
use queues::Queues;

/// A send queue and a receive queue of kind `K`, in state `S`.
///
/// Posting moves buffers in, and their [`Completion`](super::Completion) gives them back. The
/// state is the last that the caller asked for: after a failure the device is in the error state,
/// flushes whatever is posted, and needs a [`reset`](Self::reset) or a
/// [`reset_in_place`](Self::reset_in_place).
///
/// Dropping it stops the device first. What was in flight then completes as
/// [`Flushed`](super::Status::Flushed), or is dropped with the completion queue.
///
/// ```
/// use eagerlink::verbs::{Device, Rc, RemoteAccess, Request};
/// use std::time::Duration;
///
/// let device = Device::open("shm")?;
/// let mut cq = device.completion_queue(256)?;
/// let (a, b) = (device.queue_pair::<Rc>().build(&cq)?, device.queue_pair::<Rc>().build(&cq)?);
/// let (a_address, b_address) = (a.address(), b.address());
/// let (mut a, _b) = (a.connect(&b_address)?, b.connect(&a_address)?);
///
/// let counter = device.expose(8, RemoteAccess::ATOMIC)?;
/// a.post(Request::fetch_add(device.buffer(8)?, counter.remote(), 5))?;
/// assert_eq!(cq.wait(Duration::from_secs(10))?.previous(), Some(0));
/// assert_eq!(counter.load_u64(0)?, 5);
/// # Ok::<(), eagerlink::Error>(())
/// ```
pub struct QueuePair<K, S = Rts> {
    queues: Queues,
    options: Options,
    psn: u32,
    peer: Option<QpAddress>,
    /// Dropped after the queue pair has left their groups.
    memberships: Vec<Joined>,
    types: PhantomData<(K, S)>,
}

/// A group that a queue pair has joined, under the name that it was asked for by.
struct Joined {
    group: Gid,
    send_only: bool,
    membership: raw::Membership,
}

impl<K: Kind> QueuePair<K, Init> {
    fn new(queues: Queues, options: Options) -> Self {
        let psn = address::first_psn(&queues.device, queues.raw().number());
        let queue_pair =
            Self { queues, options, psn, peer: None, memberships: Vec::new(), types: PhantomData };
        queue_pair.relabel(None);
        queue_pair
    }
}

impl<K: Kind, S> QueuePair<K, S> {
    /// Posts a receive, whose completion will carry `id`. On UD the buffers get the payload alone,
    /// without the 40-byte header.
    ///
    /// # Errors
    /// If the queue is full, or the buffers do not suit it. The error gives them back.
    #[inline(always)]
    #[allow(unsafe_code)]
    #[doc(alias = "ibv_post_recv")]
    pub fn receive(&mut self, id: u64, into: impl Sink) -> Result<(), PostError> {
        // SAFETY: the ring was made for `K`.
        unsafe { self.queues.receive.post(id, into, K::DATAGRAMS) }
    }

    /// What a peer needs in order to reach this queue pair.
    pub fn address(&self) -> QpAddress {
        QpAddress {
            port: self.device().address(),
            number: self.number(),
            psn: self.psn,
            mtu: self.options.mtu,
            qkey: self.options.qkey,
            max_reads: self.options.max_reads,
        }
    }

    /// The queue pair's number, which completions and events carry.
    pub fn number(&self) -> u32 {
        self.raw().number()
    }

    /// The device that it was made on.
    pub fn device(&self) -> &Device {
        &self.queues.device
    }

    /// The most [`Inline`](super::Inline) bytes in one request.
    pub fn max_inline_data(&self) -> usize {
        self.queues.send.limits.inline as usize
    }

    /// The most bytes in one message, which on UD is the MTU.
    pub fn max_message(&self) -> usize {
        self.queues.send.limits.message as usize
    }

    /// Asks the device for the state.
    pub fn state(&self) -> Result<QpState> {
        self.raw().state()
    }

    /// For transitions made elsewhere. Posting through it, or resetting it, would break the rings.
    pub(crate) fn raw(&self) -> &dyn raw::QueuePair {
        self.queues.raw()
    }

    fn into_state<T>(self) -> QueuePair<K, T> {
        let Self { queues, options, psn, peer, memberships, .. } = self;
        QueuePair { queues, options, psn, peer, memberships, types: PhantomData }
    }

    fn label(&self) -> String {
        self.queues.send.position.ring().label()
    }

    /// Sets the words by which errors name this queue pair.
    fn relabel(&self, peer: Option<&dyn fmt::Display>) {
        let kind = format!("{:?}", kind::raw_kind::<K>()).to_uppercase();
        let (number, device) = (self.number(), self.device());
        let mut details = device.address().to_string();
        if let Some(peer) = peer {
            details += &format!("; peer {peer}");
            if K::RELIABLE && !device.attributes().iwarp {
                details += &format!("; {}", self.options.retry);
            }
        }
        self.queues
            .set_label(format!("{kind} queue pair {number:#x} of {} ({details})", device.name()));
    }
}

impl<K: Kind> QueuePair<K, Rts> {
    /// Posts a request to the send queue. It neither locks nor allocates, except once
    /// for [`Inline`](super::Inline) bytes among others.
    ///
    /// # Errors
    /// If the queue [is full](PostError::is_full), or the request does not suit it. The error gives
    /// the buffers back.
    #[inline(always)]
    #[doc(alias = "ibv_post_send")]
    pub fn post<O: op::Any, P: Source>(&mut self, request: Request<O, P>) -> Result<(), PostError>
    where
        K: Supports<O>,
    {
        self.queues.send.post(request)
    }

    /// Collects requests, to post them behind one doorbell.
    #[inline]
    pub fn batch(&mut self) -> Batch<'_, K> {
        Batch::new(&mut self.queues.send)
    }
}

impl<K: Kind, S> fmt::Debug for QueuePair<K, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.label())
    }
}
