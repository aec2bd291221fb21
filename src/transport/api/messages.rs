//! Blocking sends and receives on slices, and probes.

use std::time::Duration;

use super::{Endpoint, blocking};
use crate::{
    Result,
    transport::{
        op::Claim,
        wire::{Envelope, Match, PeerId, Status},
        worker::Reception,
    },
};

impl Endpoint {
    /// Sends `bytes`, and returns when they can be reused.
    ///
    /// Up to `rendezvous_threshold` bytes need no matching receive, only room at the peer. A longer
    /// message waits until a receive matches it. The wait ends with an error if the peer fails.
    #[inline(always)]
    pub fn send(&mut self, peer: PeerId, tag: u64, bytes: &[u8]) -> Result<()> {
        self.send_with(Envelope::new(peer, tag), bytes, None)
    }

    /// As [`Endpoint::send`], with side data or synchronously, and with a timeout.
    ///
    /// # Errors
    /// After [`TimedOut`](crate::ErrorKind::TimedOut) the message is not delivered, and nothing else
    /// is disturbed. For that, a long message with a timeout is always copied in packets.
    #[inline(always)]
    pub fn send_with(
        &mut self,
        envelope: Envelope,
        bytes: &[u8],
        timeout: Option<Duration>,
    ) -> Result<()> {
        #[inline(never)]
        fn send(
            this: &mut Endpoint,
            to: Envelope,
            bytes: &[u8],
            timeout: Option<Duration>,
        ) -> Result<()> {
            blocking::send(&mut *this.waiter()?, &to, bytes, timeout)
        }
        if self.send_short(&envelope, bytes) {
            Ok(())
        } else {
            send(self, envelope.copy(), bytes, timeout)
        }
    }

    #[inline(always)]
    fn send_short(&mut self, envelope: &Envelope, bytes: &[u8]) -> bool {
        let Some(mut worker) = self.enter_at_once() else { return false };
        worker.send::<true>(envelope, bytes)
    }

    /// Sends a message if it can go right now, and otherwise makes progress and returns false. One that
    /// is synchronous, or longer than [`Endpoint::EAGER_LIMIT`] or `rendezvous_threshold`, never can.
    ///
    /// A peer that is flooded takes little or nothing this way until it has received some of its messages.
    #[inline(always)]
    pub fn try_send(&mut self, envelope: Envelope, bytes: &[u8]) -> Result<bool> {
        #[inline(never)]
        fn send(this: &mut Endpoint, to: Envelope, bytes: &[u8]) -> Result<bool> {
            this.waiter()?.try_send(&to, bytes)
        }
        if self.send_short(&envelope, bytes) {
            Ok(true)
        } else {
            send(self, envelope.copy(), bytes)
        }
    }

    /// Receives the first message that `wanted` takes.
    ///
    /// # Errors
    /// A message that is longer than `buffer` fills it and gives a
    /// [`Truncated`](crate::ErrorKind::Truncated) error, whose [`status`](crate::Error::status) has
    /// the true length. If `wanted` names a peer, the wait ends with an error when that peer fails.
    #[inline(always)]
    pub fn recv(&mut self, wanted: Match, buffer: &mut [u8]) -> Result<Status> {
        blocking::recv(&mut *self.waiter()?, &wanted, buffer, None)
    }

    /// As [`Endpoint::recv`], but gives up if no message has matched within `timeout`.
    ///
    /// A transfer that has begun goes on while it moves. If its sender stops making calls, this one
    /// times out, and the message is kept for the next receive. Reads that an adapter has begun are
    /// waited for. After a timeout `buffer` may hold a part of a message.
    #[inline]
    pub fn recv_timeout(
        &mut self,
        wanted: Match,
        buffer: &mut [u8],
        timeout: Duration,
    ) -> Result<Status> {
        blocking::recv(&mut *self.waiter()?, &wanted, buffer, Some(timeout))
    }

    /// Receives a message of any length up to `limit` into a new vector.
    ///
    /// # Errors
    /// As for [`Endpoint::recv_timeout`]. A longer message is discarded, and gives
    /// [`Truncated`](crate::ErrorKind::Truncated). If there is no memory for it, it is kept.
    pub fn recv_vec(
        &mut self,
        wanted: Match,
        limit: usize,
        timeout: Option<Duration>,
    ) -> Result<(Status, Vec<u8>)> {
        let reception = Reception::allocating(wanted, limit);
        blocking::receive(&mut *self.enter()?, reception, timeout)?.into_message()
    }

    /// Receives a message if it is here whole and fits, after making progress if need be.
    ///
    /// `Some` is exactly what [`Endpoint::recv`] would have returned. `None` means only that nothing
    /// was received and `buffer` is unchanged, so follow it with an ordinary receive, which reports
    /// any error. Posting that receive in the first place is faster.
    ///
    /// ```
    /// # use eagerlink::{Config, Endpoint, Match};
    /// # let mut endpoint = Endpoint::open(Config::default().device("shm"))?;
    /// # let peer = endpoint.add_peer(&endpoint.address())?;
    /// # endpoint.send(peer, 1, b"hello")?;
    /// let (wanted, mut buffer) = (Match::peer(peer), vec![0; 64]);
    /// let status = match endpoint.try_recv_fast(wanted, &mut buffer) {
    ///     Some(status) => status,
    ///     None => {
    ///         let request = endpoint.start_recv(wanted, buffer);
    ///         endpoint.wait(request, None)?.result?
    ///     }
    /// };
    /// assert_eq!(status.len, 5);
    /// # Ok::<(), eagerlink::Error>(())
    /// ```
    pub fn try_recv_fast(&mut self, wanted: Match, buffer: &mut [u8]) -> Option<Status> {
        let mut waiter = self.waiter().ok()?;
        let (entry, status) = waiter.probe(&wanted).ok()??;
        let is_ready = status.len <= buffer.len() && waiter.is_whole(entry);
        is_ready.then(|| blocking::recv(&mut *waiter, &wanted, buffer, None).ok())?
    }

    /// The message that a receive for `wanted` would take now, without taking it.
    ///
    /// # Errors
    /// If there is none and the named peer has failed, or with
    /// [`Exhausted`](crate::ErrorKind::Exhausted) if its sender must hold it back because of
    /// `max_unexpected`. A receive would get it.
    pub fn probe(&mut self, wanted: Match) -> Result<Option<Status>> {
        Ok(self.waiter()?.probe(&wanted)?.map(|(_, status)| status))
    }

    /// Waits for a message that a receive for `wanted` would take, without taking it. It also finds
    /// one that its sender holds back.
    pub fn wait_probe(&mut self, wanted: Match, timeout: Option<Duration>) -> Result<Status> {
        blocking::receive(&mut *self.enter()?, Reception::probing(wanted), timeout)?.result
    }

    /// A matched probe: as [`Endpoint::probe`], and no other receive or probe sees the message again.
    ///
    /// ```
    /// # use eagerlink::{Config, Endpoint, Match};
    /// # let mut endpoint = Endpoint::open(Config::default().device("shm"))?;
    /// let me = endpoint.add_peer(&endpoint.address())?;
    /// endpoint.send(me, 1, b"of a length that the receiver does not know")?;
    /// let (claim, status) = loop {
    ///     if let Some(found) = endpoint.claim(Match::any())? {
    ///         break found;
    ///     }
    /// };
    /// let mut bytes = vec![0; status.len];
    /// endpoint.recv_claimed(claim, &mut bytes)?;
    /// assert!(bytes.ends_with(b"know"));
    /// # Ok::<(), eagerlink::Error>(())
    /// ```
    pub fn claim(&mut self, wanted: Match) -> Result<Option<(Claim, Status)>> {
        let mut worker = self.waiter()?;
        Ok(worker.probe(&wanted)?.map(|(entry, status)| (worker.claim(entry), status)))
    }

    /// Receives a claimed message.
    pub fn recv_claimed(&mut self, claim: Claim, buffer: &mut [u8]) -> Result<Status> {
        blocking::recv_claimed(&mut *self.waiter()?, claim, buffer)
    }
}
