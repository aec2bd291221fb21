//! The posting side of a send queue.
#![allow(unsafe_code)]

use std::{hint, mem::ManuallyDrop, ptr::NonNull, sync::Arc};

use super::{
    Fault, Limits, Position, PostError, Request, op,
    payload::Payload,
    ring::{Entry, Holds, Slot, Tag},
    segments::{Role, SegmentList},
};
use crate::verbs::{
    Buffers,
    raw::{Domain, SendPoster, Sge, send_flag},
};

/// At least one in so many requests is signalled, or one in half the depth, so a full queue drains.
const SIGNAL_EVERY: u32 = 64;

pub(in crate::verbs) struct SendQueue {
    /// The slot for the next request.
    pub position: Position,
    /// What the next request's tag takes from the last one's.
    pub(super) carry: Tag,
    /// From this carry on, a request is signalled whatever it asks.
    longest_run: Tag,
    /// [`SendPoster::CLOSED`] from a reset until the next connection.
    pub(super) poster: SendPoster,
    pub limits: Limits,
    domain: Arc<dyn Domain>,
}

impl SendQueue {
    /// # Safety
    /// `poster` is valid, and used by nothing else, whenever this queue posts. The ring is this
    /// queue's alone, with `limits.segments` a slot and no headers. It is not dropped before the
    /// device has stopped, nor while a completion for it can be polled.
    pub unsafe fn open(&mut self, poster: SendPoster) {
        self.poster = poster;
    }

    /// A queue that refuses every request until it is opened. Its ring has `limits.segments` a slot.
    pub fn closed(position: Position, limits: Limits, domain: Arc<dyn Domain>) -> Self {
        let longest_run = Tag::after_run((position.ring().depth() / 2).clamp(1, SIGNAL_EVERY) - 1);
        Self {
            position,
            carry: Tag::FIRST,
            longest_run,
            poster: SendPoster::CLOSED,
            limits,
            domain,
        }
    }

    #[inline(always)]
    pub fn post<O: op::Any, P: Payload>(
        &mut self,
        request: Request<O, P>,
    ) -> Result<(), PostError> {
        let slot = NonNull::from(self.position.slot());
        let tag = self.position.slot().tag();
        let is_usual = || request.payload.is_usual(O::ROLE, &self.limits);
        // The two most common requests each get a copy of the code in which all of this is known.
        if request.flags & send_flag::SIGNALED != 0 {
            if tag | self.carry == Tag::FREE && is_usual() {
                // SAFETY: the slot is the position's, and is free.
                return unsafe { self.post_into(slot, Tag::NONE, request) };
            }
        } else if tag == Tag::FREE && self.carry < self.longest_run && is_usual() {
            // SAFETY: as above.
            return unsafe { self.post_into(slot, self.carry, request) };
        }
        hint::cold_path();
        let Request { operation, payload, id, flags, immediate } = request;
        self.post_in_general(Request { operation, payload, id, flags, immediate })
    }

    #[inline(never)]
    fn post_in_general<O: op::Any, P: Payload>(
        &mut self,
        request: Request<O, P>,
    ) -> Result<(), PostError> {
        if self.position.slot().tag() != Tag::FREE {
            return Err(self.refuse(Fault::Full, request.payload.into_buffers()));
        }
        // SAFETY: the slot is the position's, and is free.
        unsafe { self.post_into(self.position.slot().into(), self.carry, request) }
    }

    /// # Safety
    /// `slot` is the position's, and is free. `carry` is `self.carry`.
    #[inline(always)]
    unsafe fn post_into<O: op::Any, P: Payload>(
        &mut self,
        slot: NonNull<Slot>,
        carry: Tag,
        request: Request<O, P>,
    ) -> Result<(), PostError> {
        // SAFETY: the position keeps its ring alive.
        let slot = unsafe { slot.as_ref() };
        let may_change_carry = carry != Tag::NONE || request.flags & send_flag::SIGNALED == 0;
        // SAFETY: the slot is free, and only this queue fills it.
        let (tag, next_carry) = unsafe { self.stage(slot, carry, request) }?;
        slot.set_tag(tag);
        if may_change_carry {
            self.carry = next_carry;
        }
        // SAFETY: it is the next slot of the same ring.
        unsafe { self.position.move_to(slot.next().into()) };
        // SAFETY: the request is complete. The slot owns its buffers and its address handle until
        // the completion, and the caller's inline bytes outlive this call.
        if let Err(refused) = unsafe { self.poster.post(&raw mut (*slot.entry()).request.send) }
            // rxe names no request if it took them all and then failed to ring the doorbell.
            && !refused.first_refused.is_null()
        {
            self.carry = carry;
            // SAFETY: the device did not take the request.
            let buffers = unsafe { take_back(&mut self.position) };
            return Err(self.refuse(Fault::Device { errno: refused.errno }, buffers));
        }
        Ok(())
    }

    /// Moves `request` into `slot`. Returns the tag to publish, and the next request's carry.
    ///
    /// # Safety
    /// The slot is one of this queue's, is free, and holds no staged request.
    #[inline(always)]
    pub(super) unsafe fn stage<O: op::Any, P: Payload>(
        &self,
        slot: &Slot,
        carry: Tag,
        request: Request<O, P>,
    ) -> Result<(Tag, Tag), PostError> {
        // SAFETY: a free slot is the posting side's.
        let entry = unsafe { &mut *slot.entry() };
        let (may_run_on, mut staging) = (carry < self.longest_run, None);
        let is_inline = P::INLINE && (!P::SEVERAL || self.limits.gathers_inline);
        if P::HAS_INLINE && !is_inline {
            match slot.staging(&self.domain, self.limits.inline) {
                Ok(bytes) => staging = Some(bytes),
                Err(error) => return Err(PostError::of(error, request.payload.into_buffers())),
            }
        }
        let (mut tag, bytes) = match self.describe(entry, staging, &request) {
            Ok((operation, bytes)) => (operation | carry, bytes),
            Err(fault) => return Err(self.refuse(fault, request.payload.into_buffers())),
        };
        let Request { payload, id, mut flags, immediate, .. } = request;
        let is_whole = payload.as_whole_buffer().is_some();
        // SAFETY: a free slot is the posting side's.
        let mut buffers = payload.into_slot(O::ROLE, &mut unsafe { Holds::of(slot) });
        // SAFETY: the slot is a send queue's, and has room for a segment.
        let only = unsafe { (entry.request.send.num_sge == 1).then(|| *entry.segments) };
        let is_scattered = match (buffers.first_mut(), only) {
            _ if O::ROLE == Role::Source || P::LIST => P::LIST,
            (Some(buffer), _) if is_whole => {
                buffer.await_bytes(bytes);
                false
            }
            (Some(buffer), Some(slice)) => {
                let end = slice.addr - buffer.used().addr + u64::from(bytes);
                let fits = end <= buffer.whole().length.into();
                buffer.await_bytes(if fits { end as u32 } else { 0 });
                !fits
            }
            (_, only) => only.is_none(),
        };
        if is_scattered {
            tag = tag | Tag::SCATTERED;
        }
        if P::HOLDS {
            tag = tag | Tag::HOLDS;
        }
        let mut next_carry = Tag::NONE;
        if flags & send_flag::SIGNALED == 0 {
            if buffers.is_empty() {
                tag = tag | Tag::SILENT;
            }
            if may_run_on {
                (tag, next_carry) = (tag | Tag::UNSIGNALLED, Tag::after_run(carry.run() + 1));
            } else {
                flags |= send_flag::SIGNALED;
            }
        }
        entry.request.send.send_flags = if is_inline { flags | send_flag::INLINE } else { flags };
        if let Some(value) = immediate {
            entry.request.send.imm_data = value.to_be();
        }
        entry.id = id;
        entry.buffers = ManuallyDrop::new(buffers);
        Ok((tag, next_carry))
    }

    /// Returns the operation's tag, and the bytes that it moves.
    #[inline(always)]
    fn describe<O: op::Any, P: Payload>(
        &self,
        entry: &mut Entry,
        staging: Option<Sge>,
        request: &Request<O, P>,
    ) -> Result<(Tag, u32), Fault> {
        // SAFETY: the list and the staging bytes are the slot's own, and have the room that the limits say.
        let mut list = unsafe { SegmentList::new(entry.segments, staging, &self.limits) };
        let immediate = request.immediate.is_some();
        let tag;
        if let Some(buffer) = request.payload.as_whole_buffer()
            && (O::ROLE == Role::Sink || buffer.used().length != 0)
        {
            // Such a buffer fits one message, and needs no copy of its segment.
            entry.request.send.sg_list = list.stand_for(buffer, O::ROLE)?;
            tag = request.operation.prepare(immediate, &mut list, entry)?;
        } else {
            request.payload.describe(O::ROLE, &mut list)?;
            list.check_limits()?;
            entry.request.send.sg_list = entry.segments;
            tag = request.operation.prepare(immediate, &mut list, entry)?;
            if list.bytes > self.limits.message.into() {
                return Err(Fault::MessageTooLong { bytes: list.bytes });
            }
        }
        entry.request.send.num_sge = list.count as i32;
        Ok((tag, list.bytes as u32))
    }

    #[inline(always)]
    pub(super) fn refuse(&self, fault: Fault, buffers: Buffers) -> PostError {
        PostError::new(fault, buffers, self.position.ring(), &self.limits)
    }
}

/// Steps back to the last slot that was filled, and withdraws its request.
///
/// # Safety
/// As for [`withdraw`].
#[cold]
#[inline(never)]
pub(super) unsafe fn take_back(position: &mut Position) -> Buffers {
    // SAFETY: the slot is of the same ring; the rest is the caller's contract.
    unsafe {
        position.move_to(position.slot().before(1).into());
        withdraw(position.slot())
    }
}

/// Frees a slot whose tag was published, and takes its buffers back.
///
/// # Safety
/// The device refused the slot's request, so the polling side will never look at it.
#[cold]
pub(super) unsafe fn withdraw(slot: &Slot) -> Buffers {
    // SAFETY: the caller's contract; the tag below says that the slot no longer owns them.
    unsafe {
        let mut buffers = ManuallyDrop::take(&mut (*slot.entry()).buffers);
        // One that awaited bytes is as long as before.
        buffers.for_each_mut(|buffer| buffer.set_end(buffer.len()));
        slot.release(Tag::FREE);
        buffers
    }
}
