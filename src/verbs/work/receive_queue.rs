//! The posting side of a receive queue, shared or not.
#![allow(unsafe_code)]

use std::{mem::ManuallyDrop, sync::Arc};

use super::{
    Fault, Limits, Position, PostError, Ring, Sink,
    ring::{Holds, Tag},
    segments::{Role, SegmentList},
    send_queue::take_back,
};
use crate::{
    Result,
    verbs::{
        Buffers, Device,
        raw::{Access, Block, GRH_BYTES, Pages, RecvPoster},
    },
};

pub(in crate::verbs) struct ReceiveQueue {
    /// The slot for the next receive.
    pub position: Position,
    poster: RecvPoster,
    limits: Limits,
    /// Why a post is refused when the next slot is taken.
    when_taken: Fault,
}

impl ReceiveQueue {
    /// Slots for receives. For `datagrams` each has a place for the header, apart from the
    /// caller's buffers.
    pub fn ring(
        device: &Device,
        queue_pair: u32,
        depth: u32,
        segments: u32,
        datagrams: bool,
    ) -> Result<Arc<Ring>> {
        let len = depth as usize * GRH_BYTES;
        let headers =
            || Block::new(device.domain(), Pages::private(len)?, len, Access::LOCAL_WRITE);
        let headers = datagrams.then(headers).transpose()?;
        Ok(Ring::new(queue_pair, depth, segments, headers.map(|block| (block, GRH_BYTES as u32))))
    }

    /// # Safety
    /// As for [`SendQueue::open`](super::SendQueue::open), with a ring from [`ReceiveQueue::ring`].
    pub unsafe fn new(position: Position, poster: RecvPoster, limits: Limits) -> Self {
        Self { position, poster, limits, when_taken: Fault::Full }
    }

    /// Stands in for the queue of a queue pair that uses a `shared` one, or whose reset failed.
    /// Its one slot is never free, so other queue pairs pay for no test of which sort they are.
    pub fn absent(limits: Limits, shared: bool) -> Self {
        let when_taken = if shared { Fault::SharedReceives } else { Fault::Unfinished };
        let position = Position::start_of(Ring::new(0, 1, 1, None));
        position.slot().set_tag(Tag::REPORTED);
        Self { position, poster: RecvPoster::CLOSED, limits, when_taken }
    }

    /// # Safety
    /// `datagrams` is what the ring was made with.
    #[inline(always)]
    pub unsafe fn post<P: Sink>(
        &mut self,
        id: u64,
        into: P,
        datagrams: bool,
    ) -> Result<(), PostError> {
        let slot = self.position.slot();
        if slot.tag() != Tag::FREE {
            return Err(self.refuse(self.when_taken, into.into_buffers()));
        }
        // SAFETY: a free slot is the posting side's.
        let entry = unsafe { &mut *slot.entry() };
        // SAFETY: the list is the entry's own, and has room for the limit after any header.
        let mut list =
            unsafe { SegmentList::new(entry.segments.add(datagrams.into()), None, &self.limits) };
        if let Err(fault) = into.describe(Role::Sink, &mut list).and_then(|()| list.check_limits())
        {
            return Err(self.refuse(fault, into.into_buffers()));
        }
        entry.request.receive.num_sge = list.count as i32 + i32::from(datagrams);
        let whole = into.as_whole_buffer().is_some();
        entry.id = id;
        // SAFETY: a free slot is the posting side's.
        let buffers = into.into_slot(Role::Sink, &mut unsafe { Holds::of(slot) });
        entry.buffers = ManuallyDrop::new(buffers);
        let shape = if whole { Tag::NONE } else { Tag::SCATTERED };
        let shape = if P::HOLDS { shape | Tag::HOLDS } else { shape };
        slot.set_tag(Tag::RECEIVE | shape | if datagrams { Tag::DATAGRAM } else { Tag::NONE });
        // SAFETY: this only computes an address within the entry.
        let request = unsafe { &raw mut (*slot.entry()).request.receive };
        // SAFETY: it is the next slot of the same ring.
        unsafe { self.position.move_to(slot.next().into()) };
        // SAFETY: the request is complete, and the slot owns its buffers until the completion.
        if let Err(refused) = unsafe { self.poster.post(request) } {
            // SAFETY: the device did not take the request.
            let buffers = unsafe { take_back(&mut self.position) };
            return Err(self.refuse(Fault::Device { errno: refused.errno }, buffers));
        }
        Ok(())
    }

    /// Moves to a free slot if there is one. A shared queue's receives complete in any order.
    #[inline]
    pub fn seek_free_slot(&mut self) {
        for _ in 0..self.position.ring().depth() {
            if self.position.slot().tag() == Tag::FREE {
                break;
            }
            self.position.advance();
        }
    }

    #[inline(always)]
    fn refuse(&self, fault: Fault, buffers: Buffers) -> PostError {
        PostError::new(fault, buffers, self.position.ring(), &self.limits)
    }
}
