//! An endpoint for async tasks.

use std::{fmt, sync::Arc, time::Duration};

use super::{
    Job, SharedEndpoint, driver,
    futures::{Goal, NextEvent, Operation, Pending},
};
use crate::{
    Endpoint, Listener, Result,
    transport::{
        api::server,
        memory::{Buffer, RemoteWindow},
        op::{Atomic, Batch, Completion},
        peer::Event,
        wire::{Envelope, Match, PeerId, Status},
        worker::Reception,
    },
};

/// A thread that waits for a listener ends within this long after the listener has.
const LISTENING_ROUND: Duration = Duration::from_secs(2);

/// A handle to an [`Endpoint`], which tasks clone. Its futures run on any executor.
///
/// A future does nothing until it is polled, and may be dropped at any moment. The endpoint closes
/// with the last handle, which blocks as dropping an `Endpoint` does unless [`close`](Self::close)
/// came first.
///
/// ```
/// use eagerlink::{AsyncEndpoint, Config, Endpoint, Envelope, Match};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> eagerlink::Result<()> {
/// let open = || AsyncEndpoint::new(Endpoint::open(Config::default().device("shm"))?);
/// let (a, b) = (open()?, open()?);
/// let to_b = a.with(|a| a.add_peer(&b.with(|b| b.address())))?;
///
/// let sending = a.send(Envelope::new(to_b, 7), b"hello".to_vec());
/// let (sent, received) = tokio::join!(sending, b.recv_vec(Match::any(), 1 << 20));
/// sent.result?;
/// assert_eq!(received?.1, b"hello");
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct AsyncEndpoint(Arc<SharedEndpoint>);

impl AsyncEndpoint {
    /// Shares `endpoint`, and starts the thread that sleeps on it while its tasks are idle.
    pub fn new(endpoint: Endpoint) -> Result<Self> {
        let shared = SharedEndpoint::new(endpoint);
        driver::on_a_thread(shared.hub.clone()).map(|()| Self(Arc::new(shared)))
    }

    /// As [`AsyncEndpoint::new`], with a task of the current tokio runtime in place of the thread,
    /// which saves a switch between threads when an idle endpoint wakes.
    ///
    /// # Panics
    /// If the runtime lacks its I/O or its time driver, which `#[tokio::main]` enables.
    #[cfg(feature = "tokio")]
    pub fn on_tokio(endpoint: Endpoint) -> Result<Self> {
        let shared = SharedEndpoint::new(endpoint);
        super::on_tokio::start(shared.hub.clone()).map(|()| Self(Arc::new(shared)))
    }

    /// The same endpoint, for threads that block.
    pub fn blocking(&self) -> &SharedEndpoint {
        &self.0
    }

    /// Makes any call that does not block, as [`SharedEndpoint::with`] does.
    pub fn with<T>(&self, act: impl FnOnce(&mut Endpoint) -> T) -> T {
        self.0.with(act)
    }

    #[inline]
    fn pending<G: Goal>(&self, goal: G) -> Pending<'_, G> {
        Pending::new(&self.0.hub, goal)
    }

    /// As [`Endpoint::start_send`] and a wait. Dropping the future [recalls](Endpoint::recall) the
    /// send, and if that is too late the message is delivered whole.
    #[inline]
    pub fn send(
        &self,
        envelope: Envelope,
        buffer: impl Into<Buffer>,
    ) -> impl Future<Output = Completion> + Send + '_ {
        self.pending(Operation::new(buffer.into(), move |it, buffer| {
            it.start_send(envelope, buffer)
        }))
    }

    /// As [`Endpoint::start_recv`] and a wait. Dropping the future drops the buffer, and leaves the
    /// message whole and in its place, unless it had begun to come, and fits neither the buffer
    /// nor what is left of `max_unexpected`.
    #[inline]
    pub fn recv(
        &self,
        wanted: Match,
        buffer: impl Into<Buffer>,
    ) -> impl Future<Output = Completion> + Send + '_ {
        self.pending(Reception::into(wanted, buffer.into()))
    }

    /// As [`Endpoint::recv_vec`]. Dropping the future leaves the message whole and in its place.
    pub async fn recv_vec(&self, wanted: Match, limit: usize) -> Result<(Status, Vec<u8>)> {
        self.pending(Reception::allocating(wanted, limit)).await.into_message()
    }

    /// As [`Endpoint::wait_probe`].
    pub async fn probe(&self, wanted: Match) -> Result<Status> {
        self.pending(Reception::probing(wanted)).await.result
    }

    /// As [`Endpoint::start_put`] and a wait. Like the next three, it goes on if the future is dropped.
    pub fn put(
        &self,
        window: &RemoteWindow,
        offset: usize,
        buffer: impl Into<Buffer>,
    ) -> impl Future<Output = Completion> + Send {
        let window = *window;
        self.pending(Operation::new(buffer.into(), move |it, buffer| {
            it.start_put(&window, offset, buffer)
        }))
    }

    /// As [`Endpoint::start_get`] and a wait.
    pub fn get(
        &self,
        window: &RemoteWindow,
        offset: usize,
        buffer: impl Into<Buffer>,
    ) -> impl Future<Output = Completion> + Send {
        let window = *window;
        self.pending(Operation::new(buffer.into(), move |it, buffer| {
            it.start_get(&window, offset, buffer)
        }))
    }

    /// As [`Endpoint::start_batch`] and a wait.
    pub fn batch(
        &self,
        window: &RemoteWindow,
        batch: Batch,
        buffer: impl Into<Buffer>,
    ) -> impl Future<Output = Completion> + Send {
        let window = *window;
        self.pending(Operation::new(buffer.into(), move |it, buffer| {
            it.start_batch(&window, batch, buffer)
        }))
    }

    /// As [`Endpoint::start_atomic`] and a wait. Gives the word's old value.
    pub async fn atomic(
        &self,
        window: &RemoteWindow,
        offset: usize,
        atomic: Atomic,
    ) -> Result<u64> {
        let start =
            Operation::new(Vec::new().into(), |it, _| it.start_atomic(window, offset, atomic));
        Ok(self.pending(start).await.result?.data.unwrap_or(0))
    }

    /// Waits for [`Endpoint::next_event`].
    pub async fn next_event(&self) -> Result<Event> {
        self.pending(NextEvent).await
    }

    /// As [`Endpoint::connect`]. Dropping the future stops the attempts.
    pub async fn connect(&self, host_and_port: &str, timeout: Duration) -> Result<PeerId> {
        self.connect_with_secret(host_and_port, "", timeout).await
    }

    /// As [`Endpoint::connect_with_secret`].
    pub async fn connect_with_secret(
        &self,
        host_and_port: &str,
        secret: impl AsRef<[u8]>,
        timeout: Duration,
    ) -> Result<PeerId> {
        let own = self.0.hub.enter()?.endpoint().address();
        let address = server::call(host_and_port, own, secret.as_ref(), timeout).await?;
        self.0.hub.enter()?.endpoint().add_peer(&address)
    }

    /// As [`Endpoint::accept`], without a timeout. Dropping the future loses no client.
    pub async fn accept(&self, listener: &mut Listener) -> Result<PeerId> {
        loop {
            if let Some(waiting) = &mut listener.waiting {
                waiting.await;
                listener.waiting = None;
            }
            if let Some(peer) = listener.try_accept(self.0.hub.enter()?.endpoint())? {
                return Ok(peer);
            }
            let port = listener.port.readiness();
            listener.waiting = Some(Job::start(move || drop(port.wait(Some(LISTENING_ROUND))))?);
        }
    }

    /// As [`Endpoint::remove_peer`]. It goes on if the future is dropped.
    pub async fn remove_peer(&self, peer: PeerId) -> Result<()> {
        let shared = self.0.clone();
        Job::start(move || shared.remove_peer(peer))?.await
    }

    /// As [`Endpoint::close`], for all handles: futures that still wait, and later ones, fail with
    /// [`Cancelled`](crate::ErrorKind::Cancelled). It goes on if the future is dropped.
    pub async fn close(&self, timeout: Duration) -> Result<()> {
        let shared = self.0.clone();
        Job::start(move || shared.close(timeout))?.await
    }
}

impl fmt::Debug for AsyncEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AsyncEndpoint").finish_non_exhaustive()
    }
}
