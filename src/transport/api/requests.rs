//! Non-blocking sends and receives.
#![allow(unsafe_code)]

use std::time::Duration;

use super::{Endpoint, blocking::is_done, wait::Waits};
use crate::{
    Error, ErrorKind, Result,
    transport::{
        memory::{Buffer, inherited},
        op::{Claim, Completion, Loan, OpId, Owner, Request, State, cancelled},
        wire::{Envelope, Match},
        worker::Worker,
    },
};

impl Endpoint {
    /// Starts to send `buffer`. The completion gives it back, and reports any error.
    ///
    /// ```
    /// # use eagerlink::{Config, Endpoint, Envelope, Match};
    /// # let mut endpoint = Endpoint::open(Config::default().device("shm"))?;
    /// let me = endpoint.add_peer(&endpoint.address())?;
    /// let send = endpoint.start_send(Envelope::new(me, 1), vec![9; 100_000]);
    /// let recv = endpoint.start_recv(Match::peer(me), vec![0; 100_000]);
    /// endpoint.wait(send, None)?.result?;
    /// let received = endpoint.wait(recv, None)?;
    /// assert_eq!(received.result?.len, 100_000);
    /// assert_eq!(received.buffer.unwrap()[0], 9);
    /// # Ok::<(), eagerlink::Error>(())
    /// ```
    #[inline(always)]
    pub fn start_send(&mut self, envelope: Envelope, buffer: impl Into<Buffer>) -> Request {
        self.lend_to_send(envelope, Loan::owned(buffer.into()))
    }

    /// Starts to receive into `buffer`. The completion gives it back, and reports any error.
    #[inline(always)]
    pub fn start_recv(&mut self, wanted: Match, buffer: impl Into<Buffer>) -> Request {
        self.lend_to_receive(wanted, Loan::owned(buffer.into()))
    }

    /// Starts to receive a claimed message.
    pub fn start_recv_claimed(&mut self, claim: Claim, buffer: impl Into<Buffer>) -> Request {
        self.start(Loan::owned(buffer.into()), |worker, loan| worker.start_claimed(claim, loan))
    }

    /// As [`Endpoint::start_send`], from the caller's memory.
    ///
    /// # Safety
    /// The `len` bytes at `start` stay readable and unchanged until the request completes or the
    /// endpoint is dropped. `start` may be null if `len` is 0.
    #[inline(always)]
    pub unsafe fn start_send_raw(
        &mut self,
        envelope: Envelope,
        start: *const u8,
        len: usize,
    ) -> Request {
        // SAFETY: the caller's contract.
        self.lend_to_send(envelope, unsafe { Loan::raw(start, len, Owner::Request) })
    }

    /// As [`Endpoint::start_recv`], into the caller's memory.
    ///
    /// # Safety
    /// The `len` bytes at `start` stay writable, and nothing else accesses them, until the request
    /// completes or the endpoint is dropped. `start` may be null if `len` is 0.
    #[inline(always)]
    pub unsafe fn start_recv_raw(&mut self, wanted: Match, start: *mut u8, len: usize) -> Request {
        // SAFETY: the caller's contract.
        self.lend_to_receive(wanted, unsafe { Loan::raw(start, len, Owner::Request) })
    }

    /// As [`Endpoint::start_recv_claimed`], into the caller's memory.
    ///
    /// # Safety
    /// As for [`Endpoint::start_recv_raw`].
    pub unsafe fn start_recv_claimed_raw(
        &mut self,
        claim: Claim,
        start: *mut u8,
        len: usize,
    ) -> Request {
        // SAFETY: the caller's contract.
        let loan = unsafe { Loan::raw(start, len, Owner::Request) };
        self.start(loan, |worker, loan| worker.start_claimed(claim, loan))
    }

    #[inline(always)]
    fn lend_to_send(&mut self, envelope: Envelope, loan: Loan) -> Request {
        // Each kind of header gets code of its own, which needs fewer registers.
        match envelope.data {
            None => self.lend_to_known_send(Envelope { data: None, ..envelope }, loan),
            Some(data) => self.lend_to_known_send(envelope.data(data), loan),
        }
    }

    #[inline(always)]
    fn lend_to_known_send(&mut self, envelope: Envelope, loan: Loan) -> Request {
        if let Some(mut worker) = self.enter_at_once()
            && worker.send::<true>(&envelope, loan.bytes())
        {
            let id = worker.ops().sent(&envelope, loan);
            return worker.ops()[id].request();
        }
        self.lend_to_any_send(envelope, loan)
    }

    #[inline(always)]
    pub(super) fn lend_to_any_send(&mut self, envelope: Envelope, loan: Loan) -> Request {
        let envelope = envelope.copy();
        self.start(
            loan.moved(),
            #[inline(always)]
            move |worker, loan| worker.start_send(&envelope, loan),
        )
    }

    #[inline(always)]
    fn lend_to_receive(&mut self, wanted: Match, loan: Loan) -> Request {
        if let Some(mut worker) = self.enter_at_once()
            && worker.can_post(&wanted)
        {
            let id = worker.ops().post(&wanted, loan);
            return worker.ops()[id].request();
        }
        self.start(
            loan.moved(),
            #[inline(always)]
            move |worker, loan| worker.start_receive(&wanted, loan),
        )
    }

    #[inline(never)]
    pub(super) fn start(
        &mut self,
        loan: Loan,
        start: impl FnOnce(&mut Worker, Loan) -> OpId,
    ) -> Request {
        if let Some(mut worker) = self.try_enter() {
            worker.count_call();
            let id = start(&mut worker, loan);
            return worker.ops()[id].request();
        }
        self.refuse(loan.into_buffer())
    }

    /// Ends a forked child's request, without the worker.
    #[cold]
    #[inline(never)]
    fn refuse(&mut self, buffer: Option<Buffer>) -> Request {
        let request = Request(self.refused.last().map_or(0, |last| last.request.0 + 1));
        self.refused.push(Completion { request, result: Err(inherited()), buffer });
        request
    }

    /// The box lets the callers keep completions in registers.
    #[cold]
    #[inline(never)]
    fn take_refused(&mut self, request: Request) -> Result<Box<Completion>> {
        let at = self.refused.iter().position(|refused| refused.request == request);
        at.map(|at| Box::new(self.refused.remove(at))).ok_or_else(inherited)
    }

    /// The completion of `request`, if it has ended. Makes progress if it has not.
    ///
    /// # Errors
    /// Only if the request is stale. How it ended is in [`Completion::result`].
    #[inline(always)]
    pub fn test(&mut self, request: Request) -> Result<Option<Completion>> {
        if let Some(mut worker) = self.try_enter() {
            let id = find(&mut worker, request)?;
            if worker.ops()[id].state() != State::Done {
                worker.progress();
                if worker.ops()[id].state() != State::Done {
                    return Ok(None);
                }
            }
            return Ok(Some(worker.ops().take(id)));
        }
        Ok(Some(*self.take_refused(request)?))
    }

    /// Waits for the completion of `request`.
    ///
    /// # Errors
    /// If the request is stale, or with [`ErrorKind::TimedOut`], after which it goes on. How it
    /// ended is in [`Completion::result`].
    #[inline(always)]
    pub fn wait(&mut self, request: Request, timeout: Option<Duration>) -> Result<Completion> {
        if let Some(mut worker) = self.try_enter() {
            let id = find(&mut worker, request)?;
            worker.wait_for(timeout, is_done(id)).ok_or_else(|| still_running(timeout))?;
            return Ok(worker.ops().take(id));
        }
        Ok(*self.take_refused(request)?)
    }

    /// The oldest completion that has not been taken. Makes progress if there is none.
    #[inline]
    pub fn test_any(&mut self) -> Option<Completion> {
        let mut worker = self.try_enter()?;
        if worker.ops().oldest_done().is_none() {
            worker.progress();
        }
        let id = worker.ops().oldest_done()?;
        Some(worker.ops().take(id))
    }

    /// The oldest completion that has not been taken, without making progress.
    #[inline]
    pub fn take_any(&mut self) -> Option<Completion> {
        let mut worker = self.try_enter()?;
        let id = worker.ops().oldest_done()?;
        Some(worker.ops().take(id))
    }

    /// Waits for the oldest completion that has not been taken. `None` means that time is up.
    #[inline]
    pub fn wait_any(&mut self, timeout: Option<Duration>) -> Option<Completion> {
        let mut worker = self.try_enter()?;
        let id = worker.wait_for(timeout, |worker| worker.ops().oldest_done())?;
        Some(worker.ops().take(id))
    }

    /// Cancels a receive that has not matched, or a send that has not left. It then completes with
    /// [`ErrorKind::Cancelled`]. Returns false if it is too late, and the request runs its course.
    pub fn cancel(&mut self, request: Request) -> bool {
        self.end_early(request, |worker, id| worker.cancel(id, cancelled))
    }

    /// As [`Endpoint::cancel`], and a long or synchronous send that its receiver knows of is asked
    /// back. Its completion tells the outcome, and may wait for the receiver's next call: it succeeds
    /// after all if a receive had taken it first. A message that was only claimed may still go.
    pub fn recall(&mut self, request: Request) -> bool {
        self.end_early(request, Worker::cancel_or_recall)
    }

    fn end_early(&mut self, request: Request, end: fn(&mut Worker, OpId) -> bool) -> bool {
        let Some(mut worker) = self.try_enter() else { return false };
        // No turn comes first, which would let the request run its course.
        let is_in_time = worker.ops().find(request).is_some_and(|id| end(&mut worker, id));
        worker.count_call();
        is_in_time
    }
}

#[inline(always)]
pub(super) fn find(worker: &mut Worker, request: Request) -> Result<OpId> {
    worker.ops().find(request).ok_or_else(|| {
        Error::invalid(
            "the request's completion was taken already, or it belongs to another endpoint",
        )
    })
}

#[cold]
pub(super) fn still_running(timeout: Option<Duration>) -> Error {
    let timeout = timeout.unwrap_or_default();
    Error::new(
        ErrorKind::TimedOut,
        format!("the request did not end within {timeout:?}, and goes on"),
    )
}
