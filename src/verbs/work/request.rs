//! A request for a send queue.

use super::{Sink, Source, op};
use crate::verbs::{Destination, RemoteMemory, raw::send_flag};

/// An operation `O` on a payload `P`, for [`QueuePair::post`](crate::verbs::QueuePair::post).
///
/// ```
/// use eagerlink::verbs::{Device, Inline, RemoteMemory, Request};
///
/// let device = Device::open("shm")?;
/// let remote = RemoteMemory::new(0x1000, 4096, 7);
///
/// let ping = Request::send(Inline(b"ping")).immediate(3).unsignalled();
/// let gather = Request::write([device.buffer(64)?, device.buffer(1024)?], remote).id(1);
/// let fetch = Request::read(device.buffer(4096)?, remote).id(2);
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "a request does nothing until it is posted"]
pub struct Request<O, P> {
    pub(super) operation: O,
    pub(super) payload: P,
    pub(super) id: u64,
    pub(super) flags: u32,
    pub(super) immediate: Option<u32>,
}

impl<P: Source> Request<op::Send, P> {
    /// Sends `payload` into the peer's next receive.
    #[inline(always)]
    pub fn send(payload: P) -> Self {
        Self::new(op::Send(()), payload)
    }
}

impl<'a, P: Source> Request<op::Datagram<'a>, P> {
    /// Sends `payload`, of at most one MTU, to a UD queue pair or a multicast group.
    #[inline(always)]
    pub fn send_to(payload: P, destination: &'a Destination) -> Self {
        Self::new(op::Datagram(destination), payload)
    }
}

impl<P: Source> Request<op::Write, P> {
    /// Writes `payload` to the start of `remote`.
    #[inline(always)]
    pub fn write(payload: P, remote: RemoteMemory) -> Self {
        Self::new(op::Write(remote), payload)
    }
}

impl<P: Sink> Request<op::Read, P> {
    /// Reads all of `remote` into the start of `into`.
    #[inline(always)]
    pub fn read(into: P, remote: RemoteMemory) -> Self {
        Self::new(op::Read(remote), into)
    }
}

impl<P: Sink> Request<op::Atomic, P> {
    /// Replaces the aligned word at the start of `word` with `new` if it equals `expected`. What it
    /// held goes into `previous`; see [`Completion::previous`](super::Completion::previous).
    #[inline(always)]
    pub fn compare_swap(previous: P, word: RemoteMemory, expected: u64, new: u64) -> Self {
        Self::new(op::Atomic { word, compare_or_add: expected, swap: Some(new) }, previous)
    }

    /// Adds `addend`, wrapping, to the aligned word at the start of `word`. What it held goes into
    /// `previous`; see [`Completion::previous`](super::Completion::previous).
    #[inline(always)]
    pub fn fetch_add(previous: P, word: RemoteMemory, addend: u64) -> Self {
        Self::new(op::Atomic { word, compare_or_add: addend, swap: None }, previous)
    }
}

impl<O: op::Any, P> Request<O, P> {
    #[inline(always)]
    pub(super) fn new(operation: O, payload: P) -> Self {
        Self { operation, payload, id: 0, flags: send_flag::SIGNALED, immediate: None }
    }

    /// Sets the number that the completion will carry; 0 by default.
    #[inline(always)]
    pub fn id(self, id: u64) -> Self {
        Self { id, ..self }
    }

    /// Holds the request back until the queue's earlier reads and atomics are complete.
    #[inline(always)]
    pub fn fence(self) -> Self {
        Self { flags: self.flags | send_flag::FENCE, ..self }
    }

    /// Spares the device from reporting success.
    ///
    /// A request without a [`Buffer`](crate::verbs::Buffer) to give back then has no completion unless
    /// it fails. One with buffers gets its completion together with the next signalled request. Only
    /// then is a read's or an atomic's result known to be there. The queue signals a request of its
    /// own accord after half its depth, or 64, so it never fills for good; its completion queue must
    /// still be polled.
    #[inline(always)]
    #[doc(alias = "unsignaled")]
    pub fn unsignalled(self) -> Self {
        Self { flags: self.flags & !send_flag::SIGNALED, ..self }
    }
}

impl<O: op::Outgoing, P> Request<O, P> {
    /// Puts `value` into the peer's completion. A write then uses up a receive there.
    #[inline(always)]
    pub fn immediate(self, value: u32) -> Self {
        Self { immediate: Some(value), ..self }
    }

    /// Wakes a peer that used [`arm_solicited`](super::CompletionQueue::arm_solicited).
    #[inline(always)]
    pub fn solicited(self) -> Self {
        Self { flags: self.flags | send_flag::SOLICITED, ..self }
    }
}
