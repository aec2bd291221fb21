//! Blocking sends and receives on slices, and probes.

use std::time::Duration;

use super::Endpoint;
use crate::{
    Result,
    transport::{
        engine::Blocking,
        message::{Envelope, Match, PeerId, Status},
        operation::Claim,
    },
};

impl Endpoint {
    /// Sends `bytes`, and returns when they can be reused.
    ///
    /// Up to [`Endpoint::EAGER_LIMIT`] bytes go at once while the peer has room. A longer message
    /// waits until a receive matches it. The wait ends with an error if the peer fails.
    #[inline]
    pub fn send(&mut self, peer: PeerId, tag: u64, bytes: &[u8]) -> Result<()> {
        let sent = self.engine.post_to_ring(&Envelope::new(peer, tag), bytes);
        sent.unwrap_or_else(|| self.send_plainly(peer, tag, bytes))
    }

    /// A function of its own, so that it costs an adapter's fast path no registers.
    #[inline(never)]
    fn send_plainly(&mut self, peer: PeerId, tag: u64, bytes: &[u8]) -> Result<()> {
        let envelope = Envelope::new(peer, tag);
        if self.engine.store_in_ring(&envelope, bytes).is_some() {
            return Ok(());
        }
        let sent = self.engine.send_promptly(&envelope, bytes);
        sent.unwrap_or_else(|| self.send_slowly(&envelope, bytes, None))
    }

    /// As [`Endpoint::send`], with side data or synchronously, and with a timeout.
    ///
    /// # Errors
    /// After [`TimedOut`](crate::ErrorKind::TimedOut) the message is not delivered, with one
    /// exception. If the peer was told to read `bytes` directly, only stopping the connection takes
    /// them back: the peer fails, and may have got the message. [`Endpoint::start_send`] and
    /// [`Endpoint::wait`] time out at no such cost.
    #[inline]
    pub fn send_with(
        &mut self,
        envelope: Envelope,
        bytes: &[u8],
        timeout: Option<Duration>,
    ) -> Result<()> {
        let sent = self.engine.send_by_ring(&envelope, bytes);
        sent.unwrap_or_else(|| self.send_slowly(&envelope, bytes, timeout))
    }

    #[inline(never)]
    fn send_slowly(
        &mut self,
        envelope: &Envelope,
        bytes: &[u8],
        timeout: Option<Duration>,
    ) -> Result<()> {
        if self.engine()?.try_send_slowly(envelope, bytes)? {
            return Ok(());
        }
        self.engine.send_slice(envelope, bytes, timeout)
    }

    /// Sends `bytes` if they can go eagerly right now, and otherwise returns false.
    ///
    /// A peer that is flooded takes nothing this way until it has received some of its messages.
    #[inline]
    pub fn try_send(&mut self, envelope: Envelope, bytes: &[u8]) -> Result<bool> {
        match self.engine.send_by_ring(&envelope, bytes) {
            Some(sent) => sent.map(|()| true),
            None => self.engine()?.try_send_slowly(&envelope, bytes),
        }
    }

    /// Receives the first message that `wanted` takes.
    ///
    /// # Errors
    /// A message that is longer than `buffer` fills it and gives a
    /// [`Truncated`](crate::ErrorKind::Truncated) error, whose [`status`](crate::Error::status) has
    /// the true length. If `wanted` names a peer, the wait ends with an error when that peer fails.
    #[inline]
    pub fn recv(&mut self, wanted: Match, buffer: &mut [u8]) -> Result<Status> {
        match self.engine.recv_directly(&wanted, buffer) {
            Some(status) => Ok(status),
            None => self.recv_slowly(wanted, buffer, None),
        }
    }

    /// As [`Endpoint::recv`], but gives up if no message has matched within `timeout`.
    ///
    /// A transfer that has begun goes on while it moves. If its sender stops making calls, this one
    /// times out, and the message is kept for the next receive. Only if the device itself stalls in
    /// writing `buffer`, for the timeout and at least a second, is the connection stopped and the
    /// peer failed. After a timeout `buffer` may hold a part of a message.
    #[inline]
    pub fn recv_timeout(
        &mut self,
        wanted: Match,
        buffer: &mut [u8],
        timeout: Duration,
    ) -> Result<Status> {
        match self.engine.recv_directly(&wanted, buffer) {
            Some(status) => Ok(status),
            None => self.recv_slowly(wanted, buffer, Some(timeout)),
        }
    }

    /// A shortcut to try before [`Endpoint::start_recv`], for runtimes that may not block: receives
    /// a message with no request, if that is quick. It spins for some microseconds at most.
    ///
    /// `Some` is exactly what [`Endpoint::recv`] would have returned. `None` means only that nothing
    /// was received and `buffer` is unchanged. The call may decline for any reason, also when the
    /// message is there, so follow it with an ordinary receive, which reports any error. It pays
    /// most for short messages from a named peer that sends often.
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
    #[inline]
    pub fn try_recv_fast(&mut self, wanted: Match, buffer: &mut [u8]) -> Option<Status> {
        self.engine.await_directly(&wanted, buffer, false)
    }

    #[inline(never)]
    fn recv_slowly(
        &mut self,
        wanted: Match,
        buffer: &mut [u8],
        timeout: Option<Duration>,
    ) -> Result<Status> {
        if let Some(status) = self.engine.await_directly(&wanted, buffer, true) {
            return Ok(status);
        }
        self.engine()?.recv_slice(&wanted, buffer, timeout)
    }

    /// The message that a receive for `wanted` would take now, without taking it. It is an error
    /// if there is none and the named peer has failed.
    pub fn probe(&mut self, wanted: Match) -> Result<Option<Status>> {
        Ok(self.engine()?.probe(&wanted)?.map(|entry| self.engine.unexpected.status(entry)))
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
        let found = self.engine()?.probe(&wanted)?;
        let unexpected = &mut self.engine.unexpected;
        Ok(found.map(|entry| (Claim(unexpected.claim(entry)), unexpected.status(entry))))
    }

    /// Receives a claimed message.
    pub fn recv_claimed(&mut self, claim: Claim, buffer: &mut [u8]) -> Result<Status> {
        self.engine()?.recv_claimed_slice(claim, buffer)
    }
}
