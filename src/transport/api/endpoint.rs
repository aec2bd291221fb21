//! The endpoint's public face: opening, peers, progress and closing.
#![allow(unsafe_code)]

use std::{
    cell::Cell,
    fmt,
    hash::{BuildHasher, RandomState},
    marker::PhantomData,
    mem::ManuallyDrop,
    process,
    sync::{Arc, Weak},
    time::Duration,
};

use super::{Config, Transport, closing, exit};
use crate::{
    Error, Result,
    params::GateDecision,
    transport::{
        control::{Assistant, Control, Running},
        lane::Lane,
        memory::inherited,
        op::Completion,
        peer::Counters,
        proto::Remote,
        rail::Rail,
        wire::{Address, PeerId, SEGMENT, Throttle},
        worker::{Entered, Habits, Handoff, Worker, register_barrier},
    },
    units::Retry,
    verbs::{Device, PortAddress, raw::Time},
};

/// Sends and receives tagged messages, with MPI's rules of matching and order.
///
/// An endpoint belongs to one thread at a time and makes progress when it is called;
/// [`SharedEndpoint`](crate::SharedEndpoint) lets threads share one, and
/// [`AsyncEndpoint`](crate::AsyncEndpoint) tasks. While its owner computes it still
/// answers handshakes and probes, sends the first messages to a new peer, and takes in the last of
/// one that leaves.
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
    /// A forked child shares the parent's queue pairs, and must leave them alone.
    parts: ManuallyDrop<Parts>,

    /// The requests that a forked child has tried to start.
    pub(super) refused: Vec<Completion>,
    /// Tells a forked child on any kernel, at the cost of a system call.
    process: u32,
    pub(super) is_closed: bool,
    /// When an event loop was last let wait.
    pub(super) last_wait: Time,
    /// What the program knew when it last made ready to sleep.
    pub(super) last_news: u64,
    /// Calls by `&self` use the worker too.
    _one_thread: PhantomData<Cell<()>>,
}

/// The control task stops first.
struct Parts {
    _running: Running,
    worker: Arc<Handoff<Worker>>,
    control: Arc<Control>,
    devices: Vec<Device>,
}

/// How a peer is reached, and what has passed between the two ends.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PeerInfo {
    /// The peer's address.
    pub address: Address,
    /// The device that reaches it.
    pub device: Device,
    /// The port and GID here that reach it, and its own. `None` until they are chosen, and after it has
    /// closed.
    pub ports: Option<(PortAddress, PortAddress)>,
    /// Why that device and those ports, in words.
    pub reason: String,
    /// What carries messages to it just now. `None` until it is connected, after it has failed, and for
    /// the endpoint itself.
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
    /// The longest message that goes in one packet, and so by [`Endpoint::try_send`]. A later release
    /// may change the value.
    pub const EAGER_LIMIT: usize = SEGMENT;

    /// Opens the devices of `config` and starts answering peers.
    ///
    /// # Errors
    /// [`Unavailable`](crate::ErrorKind::Unavailable) if a named device is missing or down,
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if it has no UD,
    /// [`Exhausted`](crate::ErrorKind::Exhausted) without enough descriptors, locked memory or queue
    /// pairs, and [`InvalidInput`](crate::ErrorKind::InvalidInput) for bad params.
    pub fn open(config: Config) -> Result<Self> {
        let has_barrier = register_barrier();
        let (rails, no_adapter) = config.open_devices()?.open(config.transport == Transport::Ud)?;
        let salt = RandomState::new().hash_one(0) as u32 >> 1;
        let devices: Vec<_> = rails.iter().map(|rail| rail.device().clone()).collect();
        let (control, _running) =
            Control::start(&rails, &**devices[0].scheduler(), random_key()?, salt)?;
        let worker = new_worker(&config, rails, control.clone(), salt, no_adapter, has_barrier);
        control.set_assistant(Arc::downgrade(&worker) as Weak<dyn Assistant>);
        let endpoint = Self {
            parts: ManuallyDrop::new(Parts { _running, worker, control, devices }),

            refused: Vec::new(),
            process: process::id(),
            is_closed: false,
            last_wait: Time::ZERO,
            last_news: 0,
            _one_thread: PhantomData,
        };
        // A simulated fabric ends with its process.
        if !endpoint.parts.devices[0].is_simulated() {
            exit::watch(&endpoint.parts.worker, endpoint.linger());
        }
        Ok(endpoint)
    }

    /// What others pass to [`Endpoint::add_peer`] to reach this endpoint. It changes if a port gets
    /// another LID or loses its GID.
    pub fn address(&self) -> Address {
        self.parts.control.address()
    }

    /// The devices in use: `shm` if it is one, and then up to two ports of adapters, the best first.
    pub fn devices(&self) -> impl Iterator<Item = &Device> {
        self.parts.devices.iter()
    }

    /// Makes an address known. Nothing is sent until the first send to it or receive from it.
    ///
    /// An address that is known already keeps its id, and so does one that contacted us first.
    /// The endpoint's own address is a peer like any other.
    ///
    /// # Errors
    /// [`Unavailable`](crate::ErrorKind::Unavailable) if no device here reaches the address, as when it is
    /// on another kind of fabric or in another partition.
    pub fn add_peer(&mut self, address: &Address) -> Result<PeerId> {
        self.list(address, None)
    }

    /// As [`Endpoint::add_peer`], with retry settings for this connection alone. They have no
    /// effect on a connection that exists already.
    pub fn add_peer_with_retry(&mut self, address: &Address, retry: Retry) -> Result<PeerId> {
        self.list(address, Some(retry))
    }

    fn list(&mut self, address: &Address, retry: Option<Retry>) -> Result<PeerId> {
        self.enter()?.check_reach(address)?;
        let mut directory = self.parts.control.directory();
        let (peer, listing) = directory.add(address)?;
        listing.address = *address;
        (listing.retry, listing.is_known) = (retry.or(listing.retry), true);
        Ok(peer)
    }

    /// Disconnects a peer and frees all that it holds, its unreceived messages included.
    /// Its pending operations end as cancelled. A failed peer keeps a small record until then.
    ///
    /// Sends that have completed are delivered first, which takes up to the `linger` setting. The two
    /// ends can meet again once each has removed the other.
    ///
    /// # Errors
    /// If a peer that was not lost before may have missed such a send. It is removed all the same.
    pub fn remove_peer(&mut self, peer: PeerId) -> Result<()> {
        let linger = self.linger();
        closing::remove_peer(&mut *self.waiter()?, peer, linger)
    }

    /// Every peer: those that were added, and those that contacted us first. A server can use it to
    /// find and remove the ones that have gone.
    pub fn peers(&self) -> Vec<PeerId> {
        let Ok(()) = self.check() else { return Vec::new() };
        let mut directory = self.parts.control.directory();
        let mut peers = directory.ids();
        peers.retain(|&peer| directory.get(peer).map(|listing| listing.is_known = true).is_ok());
        peers
    }

    /// How `peer` is reached, and its counters.
    pub fn peer_info(&self, peer: PeerId) -> Result<PeerInfo> {
        let worker = self.view().ok_or_else(inherited)?;
        let mut directory = worker.control().directory();
        let listing = directory.get(peer)?;
        let failure = worker.report_failure(peer, listing);
        let (remote, departure) = (worker.remote(peer), listing.departure.as_ref());
        let lane = remote.map(|remote| &remote.peer.lane);
        let rc = lane.and_then(Lane::as_rc);
        let gate =
            remote.and_then(|it| it.peer.gate()).or_else(|| departure?.parting.gate.as_ref());
        let rail = remote.map(|it| it.peer.rail()).or(departure.map(|it| it.parting.rail));
        let rail = rail.unwrap_or_else(|| worker.control().first_rail(&listing.address));
        Ok(PeerInfo {
            address: listing.address,
            device: self.parts.devices[rail].clone(),
            ports: listing.choice.as_ref().map(|choice| (choice.local, choice.remote)),
            reason: match (&listing.choice, lane) {
                (_, Some(Lane::Loopback(_))) => "the peer is this endpoint".into(),
                (Some(choice), _) => choice.to_string(),
                (None, _) => "the peer is not connected".into(),
            },
            transport: match lane {
                Some(Lane::Rc(_)) => Some(Transport::Rc),
                Some(Lane::Ud(_)) => Some(Transport::Ud),
                _ => None,
            },
            retry: rc.and_then(|lane| lane.queue().qp().retry().ok()),
            gate: gate.map(|gate| (**gate).clone()),
            sending_by_ring: rc.is_some_and(|lane| lane.sends_by_ring()),
            receiving_by_ring: rc.is_some_and(|lane| lane.ring_is_written()),
            counters: remote
                .map(|it| it.counters())
                .or(departure.map(|it| it.unpack().0))
                .unwrap_or_default(),
            failure,
        })
    }

    /// The counts of all peers together, removed ones included.
    pub fn counters(&self) -> Counters {
        self.view().map(|worker| worker.counters()).unwrap_or_default()
    }

    /// The memory held by messages that no receive has taken, which `max_unexpected` caps.
    pub fn unexpected_bytes(&self) -> usize {
        self.view().map_or(0, |worker| worker.unexpected_bytes())
    }

    /// Whether `peer` is so far past its `max_unexpected` that messages to it wait here, until it
    /// posts a receive for them or has taken others.
    pub fn holds_back_for(&self, peer: PeerId) -> bool {
        let holds = |remote: &Remote| remote.peer.throttle() == Throttle::Hold;
        self.view().is_some_and(|worker| worker.remote(peer).is_some_and(holds))
    }

    /// Takes in what has arrived and sends what is due, without blocking. Returns whether anything
    /// happened.
    #[inline]
    pub fn progress(&mut self) -> bool {
        self.try_enter().is_some_and(|mut worker| worker.progress())
    }

    /// Waits until all that was sent is acknowledged, and tells the peers. The error names the
    /// peers that may have missed messages.
    ///
    /// Dropping an endpoint does the same, with the `linger` setting as its timeout. So does a normal
    /// exit of the process, for the sends that have completed.
    pub fn close(mut self, timeout: Duration) -> Result<()> {
        if self.process != process::id() {
            return Err(inherited());
        }
        self.is_closed = true;
        closing::close(&mut *self.waiter()?, timeout, None)
    }

    pub(super) fn linger(&self) -> Duration {
        self.devices().map(|device| device.settings().linger()).max().unwrap_or_default()
    }

    /// The worker, for the length of a call. A forked child gets none.
    #[inline(always)]
    pub(super) fn try_enter(&mut self) -> Option<Entered<'_, Worker>> {
        self.view()
    }

    #[inline(always)]
    pub(super) fn enter(&mut self) -> Result<Entered<'_, Worker>> {
        self.view().ok_or_else(inherited)
    }

    /// As [`Endpoint::enter`], for a call that starts something and may need no turn of its own.
    #[inline(always)]
    pub(super) fn waiter(&mut self) -> Result<Entered<'_, Worker>> {
        let mut worker = self.enter()?;
        worker.count_call();
        Ok(worker)
    }

    /// As [`Endpoint::waiter`], unless that would take a function call.
    #[inline(always)]
    pub(super) fn enter_at_once(&mut self) -> Option<Entered<'_, Worker>> {
        let mut worker = self.enter_if_open()?;
        worker.admit_call().then_some(worker)
    }

    /// As [`Endpoint::try_enter`], unless that would take a function call.
    #[inline(always)]
    pub(super) fn enter_if_open(&mut self) -> Option<Entered<'_, Worker>> {
        // SAFETY: as in `view`.
        unsafe { self.parts.worker.enter_if_open() }
    }

    /// The caller holds `&mut self`, or runs no code of the program's while it has the worker.
    #[inline(always)]
    pub(in crate::transport) fn view(&self) -> Option<Entered<'_, Worker>> {
        // SAFETY: one thread has the endpoint, and so no call of it is under way but the caller.
        unsafe { self.parts.worker.enter() }
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.parts.worker.is_inherited() { Err(inherited()) } else { Ok(()) }
    }

    pub(super) fn control(&self) -> &Control {
        &self.parts.control
    }

    pub(super) fn all_devices(&self) -> &[Device] {
        &self.parts.devices
    }
}

/// Its frame holds whole workers, and so must not lie under libibverbs' on a small stack.
#[inline(never)]
fn new_worker(
    config: &Config,
    rails: Vec<Rail>,
    control: Arc<Control>,
    salt: u32,
    no_adapter: Option<Error>,
    has_barrier: bool,
) -> Arc<Handoff<Worker>> {
    let habits = Habits { pace: config.pace, shares_waiter: false };
    let mut worker = Worker::new(rails, control, salt, habits, no_adapter);
    worker.events = config.peer_events.then(Default::default);
    Arc::new(Handoff::new(worker, has_barrier))
}

fn random_key() -> Result<u64> {
    let mut key = [0; 8];
    // SAFETY: the pointer and the length are those of a local.
    match unsafe { libc::getrandom(key.as_mut_ptr().cast(), key.len(), 0) } {
        8 => Ok(u64::from_ne_bytes(key)),
        _ => Err(Error::last_os("make a random key")),
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if self.process != process::id() {
            return;
        }
        let linger = self.linger();
        if !self.is_closed
            && let Err(error) =
                self.waiter().and_then(|mut it| closing::close(&mut *it, linger, None))
        {
            tracing::warn!(%error, "dropped an endpoint");
        }
        // SAFETY: this is the last use of the field.
        unsafe { ManuallyDrop::drop(&mut self.parts) }
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint")
            .field("devices", &self.devices().collect::<Vec<_>>())
            .finish_non_exhaustive()
    }
}
