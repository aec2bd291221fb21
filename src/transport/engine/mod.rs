//! The state behind an endpoint, with one file for each thing that can happen to it.
//!
//! Handlers of incoming packets never post: they queue, and mark the peer as pending. So a credit
//! cannot leave before the buffer behind it is free again.
#![allow(unsafe_code)]

mod blocking;
mod closing;
mod direct;
mod failure;
mod inbound;
mod one_sided;
mod outbound;
mod progress;
mod receive;
mod rendezvous;
mod rings;
mod stalled;
mod waiting;

use std::{
    hash::{BuildHasher, RandomState},
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

pub(super) use blocking::Blocking;

pub(super) use waiting::Waits;

use super::{
    address::Address,
    config::{Config, Pace, Transport},
    control::{Command, Control, Purpose},
    counters::Counters,
    matching::{Posted, Unexpected},
    message::PeerId,
    operation::Operations,
    peer::{Link, Peer, Peers},
    pinned::Registry,
    rail::Rail,
    wire::Signal,
};
use crate::{
    Error, ErrorKind, Result,
    units::Retry,
    verbs::{
        Device,
        raw::{Scheduler, Time, Wc},
    },
};

/// Completions taken in one poll.
const POLL_BATCH: usize = 16;

/// Fields drop in this order: the control task, queue pairs, and only then memory.
pub(super) struct Engine {
    pub control: Control,
    pub peers: Peers,
    pub rails: Vec<Rail>,
    pub operations: Operations,
    posted: Posted,
    pub unexpected: Unexpected,
    pub registry: Registry,
    /// Peers whose rings are polled, and where the next turn starts among them.
    rings: Vec<u32>,
    first_ring: usize,
    /// Peers to flush at the end of the turn. One that is blocked comes back when a packet or a
    /// completion may have freed it, so a turn costs nothing for peers that wait.
    pending: Vec<u32>,
    /// The peer whose channel packets stay in their buffers, for direct receives, until the next turn.
    held_back: Option<u32>,
    /// UD peers whose retransmission timers run, and when to look at those next.
    unacknowledged: Vec<u32>,
    next_tick: Time,
    /// The endpoint's own slot, while packets to itself wait.
    loopback: Option<u32>,
    /// Peers that were found lost and are not torn down yet.
    failing: Vec<u32>,
    /// Too much unexpected payload is held here.
    flooded: bool,
    max_unexpected: usize,
    turns: u32,
    next_housekeeping: Time,
    nap: Duration,
    completions: [Wc; POLL_BATCH],
    /// Sends that wait for their doorbell, and a packet being reassembled. Kept for their capacity.
    staged: Vec<u32>,
    packet: Vec<u8>,
    /// The counts of removed peers.
    retired: Counters,
    /// Why the adapter is not in use, if there is one.
    no_adapter: Option<Error>,
    pub scheduler: Arc<dyn Scheduler>,
    pub pace: Pace,
    /// Another thread sleeps on the same waiter, and may take a wake that was meant for this one.
    pub shares_waiter: bool,
}

impl Engine {
    pub fn open(config: &Config) -> Result<Self> {
        let datagrams_only = config.transport == Transport::Ud;
        let (first, adapter) = config.open_devices()?;
        let mut rails = vec![Rail::open(first, datagrams_only)?];
        let adapter = adapter
            .and_then(|found| found.map(|device| Rail::open(device, datagrams_only)).transpose());
        let no_adapter = adapter.map(|rail| rails.extend(rail)).err();
        if let Some(error) = &no_adapter {
            tracing::warn!(%error, "the adapter is unusable, so only this host can be reached");
        }
        let scheduler = rails[0].device().scheduler().clone();
        let (key, salt) = (random_key()?, RandomState::new().hash_one(0) as u32 >> 1);
        Ok(Self {
            control: Control::start(&rails, &*scheduler, key, salt)?,
            peers: Peers::default(),
            operations: Operations::new(salt),
            posted: Posted::default(),
            unexpected: Unexpected::new(salt),
            registry: Registry::default(),
            rings: Vec::with_capacity(8),
            first_ring: 0,
            pending: Vec::with_capacity(8),
            held_back: None,
            unacknowledged: Vec::with_capacity(8),
            next_tick: Time::ZERO,
            loopback: None,
            failing: Vec::new(),
            flooded: false,
            max_unexpected: rails
                .iter()
                .map(|rail| rail.device().settings().max_unexpected())
                .min()
                .unwrap_or(0),
            turns: 0,
            next_housekeeping: Time::ZERO,
            nap: Duration::ZERO,
            completions: Default::default(),
            staged: Vec::with_capacity(8),
            packet: Vec::new(),
            retired: Counters::default(),
            no_adapter,
            scheduler,
            pace: config.pace,
            shares_waiter: false,
            rails,
        })
    }

    pub fn devices(&self) -> impl Iterator<Item = &Device> + Clone {
        self.rails.iter().map(Rail::device)
    }

    /// The first device that reaches `address`. `shm` comes first, so both ends choose alike.
    pub fn rail_to(&self, address: &Address) -> Result<usize> {
        self.devices().position(|device| address.door(device).is_some()).ok_or_else(|| {
            let why = match (&self.no_adapter, address.network) {
                (Some(error), Some(_)) => format!("the adapter here is unusable: {error}"),
                (None, Some(_)) => {
                    "it is reached by an adapter, and this endpoint has none".to_owned()
                }
                (_, None) => "it has only shm, which reaches endpoints on shm of the same host, \
                              network namespace and user"
                    .to_owned(),
            };
            Error::new(ErrorKind::Unavailable, format!("cannot reach that address: {why}"))
        })
    }

    pub fn add_peer(&mut self, address: &Address, retry: Option<Retry>) -> Result<PeerId> {
        self.rail_to(address)?;
        self.control.shared.directory.lock().add(address, retry)
    }

    /// The slot of a listed peer, whose state is made if this is its first use.
    fn admit(&mut self, id: PeerId) -> Result<u32> {
        if self.peers.get(id).is_none() {
            let address = self.control.shared.directory.lock().get(id)?.address;
            let mut peer = Peer::new(id, address, self.rail_to(&address)?);
            if address == self.control.address {
                (peer.link, peer.ready) = (Link::Loopback(Box::default()), true);
            } else {
                self.control.command(
                    id,
                    address,
                    Command::Connect { rail: peer.rail, purpose: Purpose::Messages },
                );
            }
            self.peers.insert(peer);
        }
        Ok(id.slot())
    }

    /// As [`Engine::admit`], for a peer that must not have failed.
    #[inline]
    fn engage(&mut self, id: PeerId) -> Result<u32> {
        match self.peers.get(id) {
            Some(Peer { failure: Some(error), .. }) => Err(error.clone()),
            Some(_) => Ok(id.slot()),
            None => self.admit(id),
        }
    }

    #[inline]
    fn mark_pending(&mut self, slot: u32) {
        if !std::mem::replace(&mut self.peers[slot].pending, true) {
            self.pending.push(slot);
        }
    }

    fn signal(&mut self, slot: u32, signal: Signal) {
        self.peers[slot].signals.push_back(signal);
        self.mark_pending(slot);
    }

    pub fn counters(&self) -> Counters {
        let mut total = self.retired;
        self.peers.iter().for_each(|peer| total.add(&peer.current_counters()));
        for rail in &self.rails {
            total.work_requests += rail.datagrams.work_requests();
            total.doorbells += rail.datagrams.doorbells();
        }
        total.rejected_packets = self.control.shared.rejected_packets.load(Ordering::Relaxed);
        total
    }
}

fn random_key() -> Result<u64> {
    let mut key = [0; 8];
    // SAFETY: the pointer and the length are those of a local.
    match unsafe { libc::getrandom(key.as_mut_ptr().cast(), key.len(), 0) } {
        8 => Ok(u64::from_ne_bytes(key)),
        _ => Err(Error::last_os("make a random key")),
    }
}
