//! Non-blocking sends and receives.
#![allow(unsafe_code)]

use std::time::Duration;

use super::Endpoint;
use crate::{
    Error, ErrorKind, Result,
    transport::{
        buffer::Buffer,
        engine::{Engine, Waits},
        message::{Envelope, Match},
        operation::{Claim, Completion, Loan, Request, State},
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
    #[inline]
    pub fn start_send(&mut self, envelope: Envelope, buffer: impl Into<Buffer>) -> Request {
        // SAFETY: the operation owns the buffer.
        self.start(Loan::owned(buffer.into()), |engine, loan| unsafe {
            engine.start_send(&envelope, loan)
        })
    }

    /// Starts to receive into `buffer`. The completion gives it back, and reports any error.
    #[inline]
    pub fn start_recv(&mut self, wanted: Match, buffer: impl Into<Buffer>) -> Request {
        // SAFETY: the operation owns the buffer.
        self.start(Loan::owned(buffer.into()), |engine, loan| unsafe {
            engine.start_recv(&wanted, loan)
        })
    }

    /// Starts to receive a claimed message.
    pub fn start_recv_claimed(&mut self, claim: Claim, buffer: impl Into<Buffer>) -> Request {
        // SAFETY: the operation owns the buffer.
        self.start(Loan::owned(buffer.into()), |engine, loan| unsafe {
            engine.start_recv_claimed(claim, loan)
        })
    }

    /// As [`Endpoint::start_send`], from the caller's memory.
    ///
    /// # Safety
    /// The `len` bytes at `start` stay readable and unchanged until the request completes or the
    /// endpoint is dropped. `start` may be null if `len` is 0.
    #[inline]
    pub unsafe fn start_send_raw(
        &mut self,
        envelope: Envelope,
        start: *const u8,
        len: usize,
    ) -> Request {
        // SAFETY: the caller's contract.
        self.start(Loan::raw(start, len, true), |engine, loan| unsafe {
            engine.start_send(&envelope, loan)
        })
    }

    /// As [`Endpoint::start_recv`], into the caller's memory.
    ///
    /// # Safety
    /// The `len` bytes at `start` stay writable, and nothing else accesses them, until the request
    /// completes or the endpoint is dropped. `start` may be null if `len` is 0.
    #[inline]
    pub unsafe fn start_recv_raw(&mut self, wanted: Match, start: *mut u8, len: usize) -> Request {
        // SAFETY: the caller's contract.
        self.start(Loan::raw(start, len, true), |engine, loan| unsafe {
            engine.start_recv(&wanted, loan)
        })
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
        self.start(Loan::raw(start, len, true), |engine, loan| unsafe {
            engine.start_recv_claimed(claim, loan)
        })
    }

    #[inline(always)]
    fn start(&mut self, loan: Loan, start: impl FnOnce(&mut Engine, Loan) -> u32) -> Request {
        let index = match self.engine() {
            Ok(engine) => start(engine, loan),
            Err(error) => self.engine.operations.refuse(loan, error),
        };
        Request(self.engine.operations.id_of(index))
    }

    /// The completion of `request`, if it has ended. Makes progress if it has not.
    ///
    /// # Errors
    /// Only if the request is stale. How it ended is in [`Completion::result`].
    #[inline]
    pub fn test(&mut self, request: Request) -> Result<Option<Completion>> {
        if let Some(completion) = self.engine.take_completion(request) {
            return completion.map(Some);
        }
        self.engine()?.progress();
        self.engine.take_completion(request).transpose()
    }

    /// Waits for the completion of `request`.
    ///
    /// # Errors
    /// If the request is stale, or with [`ErrorKind::TimedOut`], after which it goes on. How it
    /// ended is in [`Completion::result`].
    #[inline]
    pub fn wait(&mut self, request: Request, timeout: Option<Duration>) -> Result<Completion> {
        wait_for_request(self.engine()?, request, timeout)
    }

    /// The oldest completion that has not been taken. Makes progress if there is none.
    #[inline]
    pub fn test_any(&mut self) -> Option<Completion> {
        self.take_any().or_else(|| self.progress().then(|| self.take_any()).flatten())
    }

    /// The oldest completion that has not been taken, without making progress.
    #[inline]
    pub fn take_any(&mut self) -> Option<Completion> {
        self.engine.take_oldest_completion()
    }

    /// Waits for the oldest completion that has not been taken. `None` means that time is up.
    #[inline]
    pub fn wait_any(&mut self, timeout: Option<Duration>) -> Option<Completion> {
        self.engine().ok()?.wait_for(timeout, Engine::take_oldest_completion)
    }

    /// Cancels a receive that has not matched, or a send that has not left. It then completes with
    /// [`ErrorKind::Cancelled`]. Returns false if it is too late, and the request runs its course.
    pub fn cancel(&mut self, request: Request) -> bool {
        let cancelled = || Error::new(ErrorKind::Cancelled, "the request was cancelled");
        let Ok(engine) = self.engine() else { return false };
        engine.find_request(request).is_some_and(|index| engine.cancel(index, cancelled))
    }
}

#[inline]
pub(in crate::transport) fn wait_for_request(
    waiter: &mut impl Waits,
    request: Request,
    timeout: Option<Duration>,
) -> Result<Completion> {
    waiter.wait_for(timeout, |engine| engine.take_completion(request)).unwrap_or_else(|| {
        let timeout = timeout.unwrap_or_default();
        Err(Error::new(
            ErrorKind::TimedOut,
            format!("the request did not end within {timeout:?}, and goes on"),
        ))
    })
}

impl Engine {
    /// A blocking call's operation is never found, whatever bits the request has.
    #[inline]
    fn find_request(&self, request: Request) -> Option<u32> {
        self.operations.find(request.0).filter(|&index| self.operations[index].public)
    }

    #[inline]
    fn take_completion(&mut self, request: Request) -> Option<Result<Completion>> {
        let Some(index) = self.find_request(request) else {
            return Some(Err(Error::invalid(
                "the request's completion was taken already, or it belongs to another endpoint",
            )));
        };
        (self.operations[index].state == State::Done).then(|| Ok(self.operations.take(index)))
    }

    #[inline]
    fn take_oldest_completion(&mut self) -> Option<Completion> {
        self.operations.oldest_done().map(|index| self.operations.take(index))
    }
}
