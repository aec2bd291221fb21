//! A queue pair's send side, with its slots counted and its completions thinned out.
#![allow(unsafe_code)]

use std::{collections::VecDeque, ptr, sync::Arc};

use super::{
    budget::Lease,
    send_buffers::{SendBuffer, SendBuffers},
    work_id::{POSITION_STEP, position_of},
};
use crate::{
    units::Retry,
    verbs::raw::{
        AddressHandle, DatagramTarget, QpState, QueuePair, SendPoster, SendWr, Sge, Transition, Wc,
        opcode, send_flag, status,
    },
};

/// One request in this many asks for a completion, if the queue is deep enough.
const SIGNAL_INTERVAL: u32 = 64;

/// Every endpoint's Q_Key. Packets carry a key of their own, whose misses can be counted.
pub(super) const QKEY: u32 = 0x0ea6_e71c;

/// The `errno` of a post that the device refused although there was room.
#[derive(Clone, Copy, Debug)]
pub(super) struct PostFailed(pub i32);

/// What a request in flight keeps from being reused.
pub(super) enum Held {
    Buffer(SendBuffer),
    Datagram(SendBuffer, #[expect(dead_code, reason = "kept alive")] Arc<dyn AddressHandle>),
    /// Part of a rendezvous, for the receive with this id.
    Read {
        recv: u64,
        len: usize,
    },
}

/// The element for bytes that are posted inline, which needs no key.
#[inline]
pub(super) fn inline(bytes: &[u8]) -> Sge {
    Sge { addr: bytes.as_ptr().expose_provenance() as u64, length: bytes.len() as u32, lkey: 0 }
}

/// Where datagrams go.
#[derive(Clone)]
pub(super) struct Destination {
    pub handle: Arc<dyn AddressHandle>,
    pub qpn: u32,
}

pub(super) struct SendQueue {
    poster: SendPoster,
    first_id: u64,
    slots: u32,
    /// Free slots, less one that is kept for [`SendQueue::stop`].
    room: u32,
    until_signal: u8,
    signal_interval: u8,
    /// The position of the last request that is known to be complete.
    completed: u32,
    completed_requests: u64,
    /// Requests that shared another's doorbell.
    merged_requests: u64,
    /// Writes that the processor did itself, and how many came before the last signalled request.
    stores: u64,
    signalled_stores: u64,
    /// A request failed, so that later completions vouch for nothing.
    pub failed: bool,
    pub ever_succeeded: bool,
    pub inline: usize,
    pub number: u32,
    pub qp: Box<dyn QueuePair>,
    held: VecDeque<(u32, Held)>,
    /// Its share of the completion queue: a failed queue pair completes every request.
    _completions: Option<Lease>,
}

impl SendQueue {
    /// Uses `depth` slots of `qp`, and sends at most `inline` bytes inline.
    pub fn new(
        qp: Box<dyn QueuePair>,
        first_id: u64,
        depth: u32,
        inline: u32,
        completions: Option<Lease>,
    ) -> Self {
        let signal_interval = SIGNAL_INTERVAL.min(depth / 2) as u8;
        Self {
            poster: qp.send_poster(),
            first_id,
            slots: depth - 1,
            room: depth - 1,
            until_signal: signal_interval,
            signal_interval,
            completed: 0,
            completed_requests: 0,
            merged_requests: 0,
            stores: 0,
            signalled_stores: 0,
            failed: false,
            ever_succeeded: false,
            inline: qp.capacity().inline.min(inline) as usize,
            number: qp.number(),
            qp,
            held: VecDeque::with_capacity(depth as usize),
            _completions: completions,
        }
    }

    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.room != 0
    }

    pub fn first_id(&self) -> u64 {
        self.first_id
    }

    pub fn has_room_for(&self, requests: usize) -> bool {
        self.room as usize >= requests
    }

    fn outstanding(&self) -> u32 {
        self.slots - self.room
    }

    /// Every request is known to be complete.
    pub fn is_drained(&self) -> bool {
        self.outstanding() == 0 && self.stores == self.signalled_stores
    }

    /// The position of the last request.
    pub fn position(&self) -> u32 {
        self.completed.wrapping_add(self.outstanding())
    }

    #[inline]
    pub fn has_completed(&self, position: u32) -> bool {
        self.completed.wrapping_sub(position) as i32 >= 0
    }

    /// The last request asked for a completion.
    pub fn will_drain(&self) -> bool {
        self.until_signal == self.signal_interval && self.stores == self.signalled_stores
    }

    pub fn work_requests(&self) -> u64 {
        self.completed_requests + u64::from(self.outstanding()) + self.stores
    }

    pub fn doorbells(&self) -> u64 {
        self.work_requests() - self.merged_requests - self.stores
    }

    /// Counts a write that took no slot. The next completion vouches for it like any other.
    #[inline(always)]
    pub fn count_store(&mut self) {
        self.stores += 1;
    }

    /// Gives `wr` the next slot, for which there must be room.
    #[inline(always)]
    pub fn stamp(&mut self, wr: &mut SendWr, flags: u32) {
        wr.wr_id = self.first_id + u64::from(self.completed) * POSITION_STEP;
        self.stamp_again(wr, flags);
    }

    /// As [`SendQueue::stamp`], for a request that has an id of this queue already. An unsignalled one
    /// completes only in error, and then an old position does no harm.
    #[inline(always)]
    pub fn stamp_again(&mut self, wr: &mut SendWr, mut flags: u32) {
        self.room -= 1;
        self.until_signal -= 1;
        if self.until_signal == 0 || flags & send_flag::SIGNALED != 0 {
            flags |= send_flag::SIGNALED;
            wr.wr_id = self.first_id + u64::from(self.position()) * POSITION_STEP;
            (self.until_signal, self.signalled_stores) = (self.signal_interval, self.stores);
        }
        wr.send_flags = flags;
    }

    /// Keeps `held` until the request that was stamped last is complete.
    pub fn hold(&mut self, held: Held) {
        self.held.push_back((self.position(), held));
    }

    /// Rings the doorbell for a chain of `count` stamped requests.
    ///
    /// # Safety
    /// As for [`SendPoster::post`].
    #[inline(always)]
    pub unsafe fn post(&mut self, chain: *mut SendWr, count: usize) -> Result<(), PostFailed> {
        self.merged_requests += count as u64 - 1;
        // SAFETY: `self` keeps the queue pair alive; the rest is the caller's contract.
        match unsafe { self.poster.post_or_fail(chain) } {
            0 => Ok(()),
            errno => Err(PostFailed(errno)),
        }
    }

    /// Stamps and posts one request, for which there must be room.
    ///
    /// # Safety
    /// As for [`SendPoster::post`], for the memory of `local`.
    #[inline]
    pub unsafe fn post_one(
        &mut self,
        mut wr: SendWr,
        mut local: Sge,
        flags: u32,
    ) -> Result<(), PostFailed> {
        // To mlx5 an element of length 0 means 2 GiB.
        (wr.sg_list, wr.num_sge) = (&raw mut local, (local.length != 0).into());
        wr.next = ptr::null_mut();
        self.stamp(&mut wr, flags);
        // SAFETY: the request and its list are locals; the rest is the caller's contract.
        unsafe { self.post(&mut wr, 1) }
    }

    /// Posts an empty write, whose completion vouches for all before it. There must be room.
    pub fn post_marker(&mut self) -> Result<(), PostFailed> {
        // SAFETY: the request names no memory.
        unsafe { self.post_one(SendWr::new(opcode::WRITE), Sge::default(), send_flag::SIGNALED) }
    }

    /// Sends `parts` as one datagram. `Ok(false)` is back-pressure.
    pub fn send_datagram(
        &mut self,
        buffers: &mut SendBuffers,
        to: &Destination,
        immediate: u32,
        parts: &[&[u8]],
    ) -> Result<bool, PostFailed> {
        let Some(mut buffer) = self.has_room().then(|| buffers.take()).flatten() else {
            return Ok(false);
        };
        let mut wr = SendWr::new(opcode::SEND_WITH_IMM);
        wr.imm_data = immediate.to_be();
        wr.target.ud =
            DatagramTarget { ah: to.handle.raw(), remote_qpn: to.qpn, remote_qkey: QKEY };
        // SAFETY: the buffer and the address handle are held until the request completes.
        let posted = unsafe { self.post_one(wr, buffer.fill(parts), send_flag::SIGNALED) };
        match posted {
            Ok(()) => self.hold(Held::Datagram(buffer, to.handle.clone())),
            Err(_) => {
                self.room += 1;
                buffers.give_back(buffer);
            }
        }
        posted.map(|()| true)
    }

    /// Takes the completion of a datagram. One that failed stopped the queue pair's sends, which go on
    /// once the rest have been flushed.
    pub fn complete_datagram(&mut self, completion: &Wc, buffers: &mut SendBuffers) {
        self.complete(completion.wr_id);
        self.release(buffers);
        if completion.status != status::SUCCESS
            && self.is_drained()
            && self.qp.state().is_ok_and(|state| state == QpState::SendError)
        {
            let resume = Transition::Rts { psn: 0, retry: Retry::default(), max_rd_atomic: 0 };
            self.failed = self.qp.modify(&resume).is_err();
        }
    }

    /// Frees the slots up to the request with this id.
    #[inline]
    pub fn complete(&mut self, id: u64) {
        let newly = position_of(id).wrapping_sub(self.completed);
        if newly <= self.outstanding() {
            self.completed = position_of(id);
            self.completed_requests += u64::from(newly);
            self.room += newly;
        }
    }

    /// Returns the buffers of completed requests, up to the next completed read, which it gives.
    #[inline]
    pub fn release(&mut self, buffers: &mut SendBuffers) -> Option<(u64, usize)> {
        while self.has_completed(self.held.front()?.0) {
            match self.held.pop_front()?.1 {
                Held::Buffer(buffer) | Held::Datagram(buffer, _) => buffers.give_back(buffer),
                Held::Read { recv, len } => return Some((recv, len)),
            }
        }
        None
    }

    /// Fails the queue pair. Returns whether a flushed marker will show when it has drained.
    pub fn stop(&mut self) -> bool {
        (self.slots, self.room) = (self.slots + 1, self.room + 1);
        self.qp.modify(&Transition::Error).is_ok() && self.post_marker().is_ok()
    }

    /// Returns false if the device may still be using memory; the held buffers are then leaked.
    pub fn destroy(self, buffers: &mut SendBuffers) -> bool {
        if let Err(error) = self.qp.destroy() {
            tracing::warn!(%error, "leaking the buffers of a queue pair that cannot be destroyed");
            return false;
        }
        for (_, held) in self.held {
            if let Held::Buffer(buffer) | Held::Datagram(buffer, _) = held {
                buffers.give_back(buffer);
            }
        }
        true
    }
}
