//! The posting side of a send queue.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;

use super::{
    Fault, Limits, Position, PostError, Request, op,
    payload::{Payload, Role, SegmentList},
    ring::{Entry, Slot, Tag},
};
use crate::verbs::{
    Buffers,
    raw::{SendPoster, send_flag},
};

pub(in crate::verbs) struct SendQueue {
    /// The slot for the next request.
    pub position: Position,
    /// What the next request's tag takes from the last one's.
    pub(super) carry: Tag,
    pub(super) poster: SendPoster,
    pub limits: Limits,
}

impl SendQueue {
    /// # Safety
    /// `poster` is valid, and used by nothing else, whenever this queue posts. The ring is this
    /// queue's alone, with `limits.segments` a slot and no headers. It is not dropped before the
    /// device has stopped, nor while a completion for it can be polled.
    pub unsafe fn new(position: Position, poster: SendPoster, limits: Limits) -> Self {
        Self { position, carry: Tag::FIRST, poster, limits }
    }

    #[inline(always)]
    pub fn post<O: op::Any, P: Payload>(
        &mut self,
        request: Request<O, P>,
    ) -> Result<(), PostError> {
        let slot = self.position.slot();
        if slot.tag() != Tag::FREE {
            return Err(self.refuse(Fault::Full, request.payload.into_buffers()));
        }
        // SAFETY: the slot is free, and only this queue fills it.
        let (tag, carry) = unsafe { self.stage(slot, self.carry, request) }?;
        slot.set_tag(tag);
        // SAFETY: the request is complete. The slot owns its buffers and its address handle until
        // the completion, and the caller's inline bytes outlive this call.
        if let Err(refused) = unsafe { self.poster.post(&raw mut (*slot.entry()).request.send) }
            // rxe names no request if it took them all and then failed to ring the doorbell.
            && !refused.first_refused.is_null()
        {
            // SAFETY: the device did not take the request.
            let buffers = unsafe { withdraw(slot) };
            return Err(self.refuse(Fault::Device { errno: refused.errno }, buffers));
        }
        self.carry = carry;
        self.position.advance();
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
        let mut tag = match self.describe(entry, &request) {
            Ok(operation) => operation | carry,
            Err(fault) => return Err(self.refuse(fault, request.payload.into_buffers())),
        };
        let Request { payload, id, mut flags, immediate, .. } = request;
        let buffers = payload.into_buffers();
        let mut unsignalled = flags & send_flag::SIGNALED == 0;
        if unsignalled {
            if buffers.is_empty() {
                tag = tag | Tag::SILENT;
            }
            if slot.must_signal {
                (flags, unsignalled) = (flags | send_flag::SIGNALED, false);
            } else {
                tag = tag | Tag::UNSIGNALLED;
            }
        }
        entry.request.send.send_flags = if P::INLINE { flags | send_flag::INLINE } else { flags };
        if let Some(value) = immediate {
            entry.request.send.imm_data = value.to_be();
        }
        entry.id = id;
        entry.buffers = ManuallyDrop::new(buffers);
        Ok((tag, tag.carry(unsignalled)))
    }

    #[inline(always)]
    fn describe<O: op::Any, P: Payload>(
        &self,
        entry: &mut Entry,
        request: &Request<O, P>,
    ) -> Result<Tag, Fault> {
        // SAFETY: the list is the entry's own, and has the room that the limits say.
        let mut list = unsafe { SegmentList::new(entry.request.send.sg_list, &self.limits) };
        request.payload.describe(O::ROLE, &mut list)?;
        let tag = request.operation.prepare(request.immediate.is_some(), &mut list, entry)?;
        if (!P::WHOLE_BUFFER || O::ROLE == Role::Sink) && list.bytes > self.limits.message.into() {
            return Err(Fault::MessageTooLong { bytes: list.bytes });
        }
        entry.request.send.num_sge = list.count as i32;
        Ok(tag)
    }

    #[inline(always)]
    pub fn refuse(&self, fault: Fault, buffers: Buffers) -> PostError {
        PostError::new(fault, buffers, self.position.ring(), &self.limits)
    }
}

/// Frees a slot whose tag was published, and takes its buffers back.
///
/// # Safety
/// The device refused the slot's request, so the polling side will never look at it.
#[cold]
pub(super) unsafe fn withdraw(slot: &Slot) -> Buffers {
    // SAFETY: the caller's contract; the tag below says that the slot no longer owns them.
    let buffers = unsafe { ManuallyDrop::take(&mut (*slot.entry()).buffers) };
    slot.set_tag(Tag::FREE);
    buffers
}
