//! The calls of a short message in halves, for a binding that has work of its own around them.
//!
//! A first half calls no function, and declines whatever would need one. A C function that is only
//! such a half saves no registers, and jumps to the whole call when it is declined.
#![allow(unsafe_code)]

use std::slice;

use super::Endpoint;
use crate::transport::{
    op::{Loan, OpId, Owner, Request, State},
    proto::eager::Tested,
    wire::{Envelope, Match, PeerId, Status},
    worker::{Entered, Worker},
};
use crate::verbs::raw::SHORT_BELOW;

#[doc(hidden)]
impl Endpoint {
    /// The first half of [`Endpoint::start_send_raw`]. The message has left unless it returns `None`.
    /// `name` is told the request beforehand, which frees a register.
    ///
    /// # Safety
    /// The same, but `start` may be null and `len` too great.
    #[inline(always)]
    pub unsafe fn start_short_send(
        &mut self,
        (peer, tag, data): (u64, u64, Option<u64>),
        start: *const u8,
        len: usize,
        name: impl FnOnce(Request),
    ) -> Option<()> {
        (len < SHORT_BELOW).then_some(())?;
        let mut worker = self.enter_at_once()?;
        (!start.is_null()).then_some(())?;
        // SAFETY: the caller's contract.
        let bytes = unsafe { slice::from_raw_parts(start, len) };
        let envelope = Envelope { data, ..Envelope::new(PeerId::to_look_up(peer), tag) };
        name(worker.ops().describe_next(&envelope, len));
        worker.send::<true>(&envelope, bytes).then_some(())?;
        // SAFETY: the operation is done at once.
        let loan = unsafe { Loan::raw(start, len, Owner::Request) };
        worker.ops().sent_as_described(loan);
        Some(())
    }

    /// Its second half, which takes any send.
    ///
    /// # Safety
    /// As for [`Endpoint::start_send_raw`].
    #[inline(always)]
    pub unsafe fn start_any_send(
        &mut self,
        envelope: Envelope,
        start: *const u8,
        len: usize,
    ) -> Request {
        // SAFETY: the caller's contract.
        self.lend_to_any_send(envelope, unsafe { Loan::raw(start, len, Owner::Request) })
    }

    /// Makes every first half decline from now on, as a binding must after a panic.
    pub fn decline_halves(&mut self) {
        self.try_enter().into_iter().for_each(Entered::shut_for_good);
    }

    /// The first half of [`Endpoint::start_recv_raw`].
    ///
    /// # Safety
    /// The same.
    #[inline(always)]
    pub unsafe fn post_recv(
        &mut self,
        wanted: Match,
        start: *mut u8,
        len: usize,
    ) -> Option<Request> {
        let mut worker = self.enter_if_open()?;
        (worker.can_post(&wanted) && worker.admit_call()).then_some(())?;
        // SAFETY: the caller's contract.
        let id = worker.ops().post(&wanted, unsafe { Loan::raw(start, len, Owner::Request) });
        Some(worker.ops()[id].request())
    }

    /// The first half of [`Endpoint::test`], for a raw request. Requests that are tested in the order
    /// in which they end are found at the front of their lists.
    #[inline(always)]
    pub fn look_up(&mut self, request: Request) -> Option<(LiveRequest<'_>, Stage)> {
        let mut worker = self.enter_if_open()?;
        let (id, stage) = if let Some(id) = worker.ops().find_oldest_done(request) {
            (id, Stage::Ended)
        } else if let Some(id) = worker.ops().find_first_posted(request) {
            (id, if worker.polls_lanes() { Stage::NextByRing } else { Stage::NextByChannel })
        } else {
            let id = worker.ops().find(request)?;
            let has_ended = worker.ops()[id].state() == State::Done;
            (id, if has_ended { Stage::Ended } else { Stage::Running })
        };
        Some((LiveRequest { worker, id }, stage))
    }
}

/// How far a [`LiveRequest`] has come.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub enum Stage {
    Ended,
    /// It is the first receive in line, and the next turn starts with a ring.
    NextByRing,
    NextByChannel,
    Running,
}

/// A request whose completion has not been taken.
#[doc(hidden)]
#[expect(missing_debug_implementations)]
pub struct LiveRequest<'a> {
    worker: Entered<'a, Worker>,
    id: OpId,
}

impl LiveRequest<'_> {
    #[inline(always)]
    pub fn request(&mut self) -> Request {
        self.worker.ops()[self.id].request()
    }

    #[inline(always)]
    pub fn has_ended(&mut self) -> bool {
        self.worker.ops()[self.id].state() == State::Done
    }

    #[inline(always)]
    pub fn progress(&mut self) {
        self.worker.progress();
    }

    /// For a request that is next `BY_RING`, or else by the channel. If a short message for it waits,
    /// this takes the turn and the completion, and shows that to `report`. It may then call a function.
    ///
    /// # Safety
    /// That is its stage, and it is not used again if this returns true.
    #[inline(always)]
    pub unsafe fn receive<const BY_RING: bool>(
        &mut self,
        report: impl FnMut(Request, Status),
    ) -> bool {
        self.worker.progress_for::<BY_RING>(&mut Tested(self.id, report))
    }

    /// Takes the completion if it is a success, and shows its status to `report` if `wants_status`.
    ///
    /// # Safety
    /// Its stage is [`Stage::Ended`], or it [has ended](LiveRequest::has_ended) since.
    #[inline(always)]
    pub unsafe fn take(mut self, wants_status: bool, report: impl FnOnce(Status)) -> bool {
        let ops = self.worker.ops();
        let is_taken = ops.has_succeeded(self.id);
        if is_taken {
            wants_status.then(|| report(ops.status(self.id)));
            ops.forget(self.id);
        }
        is_taken
    }
}
