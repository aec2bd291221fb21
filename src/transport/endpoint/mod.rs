//! The endpoint's public face: opening, peers, progress and closing.

mod memory;
mod messages;
mod requests;

use std::{fmt, mem::ManuallyDrop, os::fd::BorrowedFd, process, time::Duration};

pub(super) use requests::wait_for_request;

use super::{
    address::Address,
    config::{Config, Transport},
    counters::Counters,
    engine::Engine,
    fork::{Origin, inherited},
    message::PeerId,
    peer::Link,
};
use crate::{
    Error, Result, exchange,
    params::GateDecision,
    units::Retry,
    verbs::{Device, raw::Time},
};

/// Sends and receives tagged messages, with MPI's rules of matching and order.
///
/// An endpoint belongs to one thread at a time and makes progress when it is called;
/// [`SharedEndpoint`](crate::SharedEndpoint) lets threads share one. It still answers handshakes
/// and liveness probes while its owner computes.
///
/// # Errors
/// Besides what each call lists, one that names a peer gives
/// [`PeerFailed`](crate::ErrorKind::PeerFailed) or [`PeerClosed`](crate::ErrorKind::PeerClosed)
/// once that peer is lost, and [`InvalidInput`](crate::ErrorKind::InvalidInput) for an id that is
/// stale or another endpoint's. In a forked child every call is refused or does nothing.
///
/// # Examples
/// ```
/// use eagerlink::{Config, Endpoint, Match};
///
/// let mut a = Endpoint::open(Config::default())?;
/// let mut b = Endpoint::open(Config::default())?;
/// let to_b = a.add_peer(&b.address())?;
///
/// a.send(to_b, 7, b"hello")?;
/// let mut buffer = [0; 64];
/// let status = b.recv(Match::any().tag(7), &mut buffer)?;
/// assert_eq!(&buffer[..status.len], b"hello");
/// # Ok::<(), eagerlink::Error>(())
/// ```
pub struct Endpoint {
    pub(super) engine: ManuallyDrop<Engine>,
    pub(super) origin: Origin,
    /// Tells a forked child on any kernel, at the cost of a system call.
    process: u32,
    closed: bool,
}

/// How a peer is reached, and what has passed between the two ends.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PeerInfo {
    /// The peer's address.
    pub address: Address,
    /// The device that reaches it.
    pub device: Device,
    /// `None` until it is connected, after it has failed, and for the endpoint itself.
    pub transport: Option<Transport>,
    /// The settings of its RC queue pair, read back from the device.
    pub retry: Option<Retry>,
    /// Whether messages from it may come by an eager ring, and why. Only RC connections have one.
    pub gate: Option<GateDecision>,
    /// Messages to it go by its ring just now.
    pub sending_by_ring: bool,
    /// It may write to its ring here just now.
    pub receiving_by_ring: bool,
    /// Its counts.
    pub counters: Counters,
    /// Why it is lost, if it is.
    pub failure: Option<Error>,
}

impl Endpoint {
    /// The longest message that can go without waiting for its receive to be posted. A later
    /// release may change the value.
    pub const EAGER_LIMIT: usize = super::wire::SEGMENT;

    /// Opens the devices of `config` and starts answering peers.
    ///
    /// # Errors
    /// [`Unavailable`](crate::ErrorKind::Unavailable) if a named device is missing or down,
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if it has no UD,
    /// [`Exhausted`](crate::ErrorKind::Exhausted) without enough descriptors, locked memory or queue
    /// pairs, and [`InvalidInput`](crate::ErrorKind::InvalidInput) for bad params.
    pub fn open(config: Config) -> Result<Self> {
        Ok(Self {
            engine: ManuallyDrop::new(Engine::open(&config)?),
            origin: Origin::this_process(),
            process: process::id(),
            closed: false,
        })
    }

    /// What others pass to [`Endpoint::add_peer`] to reach this endpoint.
    pub fn address(&self) -> Address {
        self.engine.control.address
    }

    /// The devices in use: one, or `shm` and then the adapter.
    pub fn devices(&self) -> impl Iterator<Item = &Device> {
        self.engine.devices()
    }

    /// Makes an address known. Nothing is sent until the first send to it or receive from it.
    ///
    /// An address that is known already keeps its id, and so does one that contacted us first.
    /// The endpoint's own address is a peer like any other.
    ///
    /// # Errors
    /// [`Unavailable`](crate::ErrorKind::Unavailable) if no device here reaches the address.
    pub fn add_peer(&mut self, address: &Address) -> Result<PeerId> {
        self.engine()?.add_peer(address, None)
    }

    /// As [`Endpoint::add_peer`], with retry settings for this connection alone. They have no
    /// effect on a connection that exists already.
    pub fn add_peer_with_retry(&mut self, address: &Address, retry: Retry) -> Result<PeerId> {
        self.engine()?.add_peer(address, Some(retry))
    }

    /// Swaps addresses with the first [`Endpoint::connect`] to `host:port`, and adds that peer.
    ///
    /// Nothing is authenticated: whoever connects first gets this endpoint's address.
    pub fn listen(&mut self, host_and_port: &str, timeout: Duration) -> Result<PeerId> {
        self.origin.check()?;
        self.add_peer(&exchange::listen_for_address(host_and_port, &self.address(), timeout)?)
    }

    /// Swaps addresses with the [`Endpoint::listen`] at `host:port`, and adds that peer.
    pub fn connect(&mut self, host_and_port: &str, timeout: Duration) -> Result<PeerId> {
        self.origin.check()?;
        self.add_peer(&exchange::call_for_address(host_and_port, &self.address(), timeout)?)
    }

    /// Disconnects a peer and frees all that it holds, its unreceived messages included.
    /// Its pending operations end as cancelled. A failed peer keeps a small record until then.
    ///
    /// It waits up to half a second for the peer to hear of it. The two ends can meet again once
    /// each has removed the other.
    pub fn remove_peer(&mut self, peer: PeerId) -> Result<()> {
        self.engine()?.remove_peer(peer)
    }

    /// Every peer: those that were added, and those that contacted us first. A server can use it to
    /// find and remove the ones that have gone.
    pub fn peers(&self) -> Vec<PeerId> {
        if self.origin.is_inherited() {
            return Vec::new();
        }
        self.engine.control.shared.directory.lock().ids()
    }

    /// How `peer` is reached, and its counters.
    pub fn peer_info(&self, peer: PeerId) -> Result<PeerInfo> {
        self.origin.check()?;
        let address = self.engine.control.shared.directory.lock().get(peer)?.address;
        let state = self.engine.peers.find(peer);
        let (transport, connection) = match state.map(|state| &state.link) {
            Some(Link::Rc(connection)) => (Some(Transport::Rc), Some(connection)),
            Some(Link::Ud(_)) => (Some(Transport::Ud), None),
            _ => (None, None),
        };
        let reader = connection.and_then(|connection| connection.reader.as_ref());
        Ok(PeerInfo {
            address,
            device: self.engine.rails[self.engine.rail_to(&address)?].device().clone(),
            transport,
            retry: connection.and_then(|connection| connection.queue.qp.retry().ok()),
            gate: state.and_then(|state| state.gate.clone()),
            sending_by_ring: connection.is_some_and(|connection| connection.writer.is_active()),
            receiving_by_ring: reader.is_some_and(|reader| reader.state.is_written()),
            counters: state.map(|state| state.current_counters()).unwrap_or_default(),
            failure: state.and_then(|state| state.failure.clone()),
        })
    }

    /// The counts of all peers together, removed ones included.
    pub fn counters(&self) -> Counters {
        self.engine.counters()
    }

    /// The memory held by messages that no receive has taken, which `max_unexpected` caps.
    pub fn unexpected_bytes(&self) -> usize {
        self.engine.unexpected.bytes()
    }

    /// Takes in what has arrived and sends what is due, without blocking. Returns whether anything
    /// happened.
    #[inline]
    pub fn progress(&mut self) -> bool {
        !self.origin.is_inherited() && self.engine.progress()
    }

    /// A descriptor for event loops. After [`Endpoint::prepare_to_wait`] has returned true, it
    /// becomes readable when the endpoint next needs [`Endpoint::progress`].
    pub fn event_fd(&self) -> Result<BorrowedFd<'_>> {
        self.origin.check()?;
        self.engine.control.shared.owner.fd()
    }

    /// Call before each wait on [`Endpoint::event_fd`]. False means that something has happened:
    /// look at your requests, then call it again.
    pub fn prepare_to_wait(&mut self) -> bool {
        if self.origin.is_inherited() {
            return false;
        }
        let waiter = self.engine.control.shared.owner.clone();
        waiter.wait(Time::ZERO);
        self.engine.prepare_to_sleep().map(|until| waiter.set_alarm(until)).is_some()
    }

    /// Waits until all that was sent is acknowledged, and tells the peers. The error names the
    /// peers that may have missed messages.
    ///
    /// Dropping an endpoint does the same, with the `linger` setting as its timeout.
    pub fn close(mut self, timeout: Duration) -> Result<()> {
        if self.process != process::id() {
            return Err(inherited());
        }
        self.closed = true;
        self.engine.close(timeout)
    }

    /// The way to the engine for all but the fast paths, which a forked child never gets through.
    #[inline(always)]
    fn engine(&mut self) -> Result<&mut Engine> {
        self.origin.check().map(|()| &mut *self.engine)
    }
}

impl Drop for Endpoint {
    #[allow(unsafe_code)]
    fn drop(&mut self) {
        // A forked child shares the parent's queue pairs, and must leave them alone.
        if self.process != process::id() {
            return;
        }
        if !self.closed {
            let linger =
                self.devices().map(|device| device.settings().linger()).max().unwrap_or_default();
            if let Err(error) = self.engine.close(linger) {
                tracing::warn!(%error, "dropped an endpoint");
            }
        }
        // SAFETY: this is the last use of the field.
        unsafe { ManuallyDrop::drop(&mut self.engine) }
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint")
            .field("devices", &self.devices().collect::<Vec<_>>())
            .finish_non_exhaustive()
    }
}
