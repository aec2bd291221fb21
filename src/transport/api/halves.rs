//! The calls of a short message in halves, for a binding that has work of its own around them.
//!
//! A first half calls no function, and declines whatever would need one. A C function that is only
//! such a half saves no registers, and jumps to the whole call when it is declined.
#![allow(unsafe_code)]

use std::slice;

use super::Endpoint;
use crate::transport::{
    op::{Loan, OpId, Owner, Request, State},
    wire::{Envelope, Match, PeerId, Status},
    worker::{Entered, Worker},
};
use crate::verbs::raw::SHORT_BELOW;

#[doc(hidden)]
impl Endpoint {
    /// The first half of [`Endpoint::start_send_raw`]. The message has left if it returns a request.
    ///
    /// # Safety
    /// The same, but `start` may be null and `len` too great.
    #[inline(always)]
    pub unsafe fn start_short_send(
        &mut self,
        (peer, tag, data): (u64, u64, Option<u64>),
        start: *const u8,
        len: usize,
    ) -> Option<Request> {
        (len < SHORT_BELOW).then_some(())?;
        let mut worker = self.enter_at_once()?;
        (!start.is_null()).then_some(())?;
        // SAFETY: the caller's contract.
        let bytes = unsafe { slice::from_raw_parts(start, len) };
        let envelope = Envelope { data, ..Envelope::new(PeerId::to_look_up(peer), tag) };
        worker.send::<true>(&envelope, bytes).then_some(())?;
        // SAFETY: the operation is done at once.
        let loan = unsafe { Loan::raw(start, len, Owner::Request) };
        let id = worker.ops().sent(&envelope, loan);
        Some(worker.ops()[id].request())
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
        let mut worker = self.enter_at_once()?;
        worker.can_post(&wanted).then_some(())?;
        // SAFETY: the caller's contract.
        let id = worker.ops().post(&wanted, unsafe { Loan::raw(start, len, Owner::Request) });
        Some(worker.ops()[id].request())
    }

    /// The first half of [`Endpoint::test`], for a raw request.
    #[inline(always)]
    pub fn look_up(&mut self, request: Request) -> Option<LiveRequest<'_>> {
        let mut worker = self.enter_if_open()?;
        worker.ops().find(request).map(|id| LiveRequest { worker, id })
    }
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

    /// The one method that calls a function.
    #[inline(always)]
    pub fn progress(&mut self) {
        self.worker.progress();
    }

    /// Takes the completion if it is a success, and shows its status to `report` if `wants_status`.
    #[inline(always)]
    pub fn take(mut self, wants_status: bool, report: impl FnOnce(Status)) -> bool {
        let ops = self.worker.ops();
        let is_taken = ops.has_succeeded(self.id);
        if is_taken {
            wants_status.then(|| report(ops.status(self.id)));
            ops.forget(self.id);
        }
        is_taken
    }
}
