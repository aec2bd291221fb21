//! Starting and finishing requests, each on a buffer from the rank's pool.
//!
//! A wait is a future. On `sim` it polls its request, and on a real device it is ready at once.

use std::{
    hint,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use eagerlink::{Completion, Envelope, Error, ErrorKind, Match, PeerId, Request, Result};

use super::{EndpointRank, keep_waiting};

/// A simulated request that takes this much virtual time is stuck.
const SIMULATED_PATIENCE: Duration = Duration::from_secs(120);

/// The tag of the empty message with which a stream's receiver answers.
const REPLY: u64 = 0;

impl EndpointRank {
    #[inline(always)]
    pub(super) fn start_send(&mut self, peer: PeerId, tag: u64) -> Request {
        if self.payloads.are_touched() {
            self.payloads.write(self.buffers.last_mut().expect("the window has room"), peer);
        }
        let buffer = self.buffers.pop().expect("the window has room");
        self.endpoint.start_send(Envelope::new(peer, tag), buffer)
    }

    #[inline(always)]
    pub(super) fn start_recv(&mut self, wanted: Match) -> Request {
        let buffer = self.buffers.pop().expect("the window has room");
        self.endpoint.start_recv(wanted, buffer)
    }

    #[inline(always)]
    pub(super) fn finish_send(&mut self, request: Request) -> impl Future<Output = Result<()>> {
        Polled(
            #[inline(always)]
            move || self.poll_send(request),
        )
    }

    #[inline(always)]
    pub(super) fn finish_recv(&mut self, request: Request) -> impl Future<Output = Result<()>> {
        Polled(
            #[inline(always)]
            move || self.poll_recv(request),
        )
    }

    #[inline(always)]
    pub(super) fn finish(&mut self, request: Request) -> impl Future<Output = Result<Completion>> {
        Polled(
            #[inline(always)]
            move || self.poll(request),
        )
    }

    /// Rank 1 sends an empty message, and rank 0 waits for it.
    pub(super) async fn reply(&mut self) -> Result<()> {
        self.signal(self.number == 1).await
    }

    /// Each rank of a pair waits until the other has come here too.
    pub(super) async fn barrier(&mut self) -> Result<()> {
        self.signal(true).await?;
        self.signal(false).await
    }

    async fn signal(&mut self, sends: bool) -> Result<()> {
        let peer = self.next();
        let request = match sends {
            true => self.endpoint.start_send(Envelope::new(peer, REPLY), Vec::new()),
            false => self.endpoint.start_recv(Match::peer(peer).tag(REPLY), Vec::new()),
        };
        self.finish(request).await?.result.map(drop)
    }

    #[inline(always)]
    fn poll_send(&mut self, request: Request) -> Poll<Result<()>> {
        let Poll::Ready(completion) = self.poll(request)? else { return Poll::Pending };
        self.buffers.push(completion.buffer.expect("the request had a buffer"));
        Poll::Ready(completion.result.map(drop))
    }

    #[inline(always)]
    fn poll_recv(&mut self, request: Request) -> Poll<Result<()>> {
        let Poll::Ready(completion) = self.poll(request)? else { return Poll::Pending };
        let buffer = self.buffers.push_mut(completion.buffer.expect("the request had a buffer"));
        self.payloads.read(buffer, &completion.result?);
        Poll::Ready(Ok(()))
    }

    #[inline(always)]
    fn poll(&mut self, request: Request) -> Poll<Result<Completion>> {
        if self.takes_turns {
            hint::cold_path();
            return *self.poll_simulated(request);
        }
        loop {
            match self.endpoint.wait(request, self.patience) {
                Ok(completion) => return Poll::Ready(Ok(completion)),
                Err(error) => keep_waiting(&mut self.endpoint, &self.peers, error)?,
            }
        }
    }

    /// The box lets a real device's completion stay in registers.
    #[inline(never)]
    fn poll_simulated(&mut self, request: Request) -> Box<Poll<Result<Completion>>> {
        Box::new(self.test_simulated(request))
    }

    fn test_simulated(&mut self, request: Request) -> Poll<Result<Completion>> {
        if let Some(completion) = self.endpoint.test(request)? {
            self.stuck_since = None;
            return Poll::Ready(Ok(completion));
        }
        let now = self.device.now();
        if now < *self.stuck_since.get_or_insert(now) + SIMULATED_PATIENCE {
            return Poll::Pending;
        }
        let message =
            format!("a message did not arrive in {SIMULATED_PATIENCE:?} of simulated time");
        Poll::Ready(Err(Error::new(ErrorKind::TimedOut, message)))
    }
}

/// `poll_fn`, but sure to be inlined, which saves a call for each request.
struct Polled<F>(F);

impl<T, F: FnMut() -> Poll<T> + Unpin> Future for Polled<F> {
    type Output = T;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<T> {
        (self.0)()
    }
}
