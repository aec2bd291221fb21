//! Messages that wait for a receive, and the memory that each peer's take.

use std::ops::Deref;

use super::{Lending, MessageQueue};
use crate::{
    transport::wire::{Incoming, Match, PeerId, Status},
    verbs::raw::Pages,
};

/// What a queued message costs besides its payload, so that empty ones count towards the cap.
const OVERHEAD: usize = 160;
/// The same for an announcement, which has a transfer's record too.
pub const ANNOUNCEMENT_COST: usize = 512;
/// How much buffer capacity is kept for the next messages.
const SPARE_BYTES: usize = 2 << 20;
/// From this many bytes on, the process's limits are tried before the queue grows.
const UNTRIED_BYTES: usize = 256 << 10;
/// For what is in flight when a flood is stopped, and for the program.
const HEADROOM: usize = 4 << 20;

pub struct Arrival {
    /// Counts the arrivals.
    number: u64,
    pub status: Status,
    pub body: Body,
}

pub enum Body {
    /// With the serial to acknowledge once it is received, if its sender waits for that.
    Whole(Vec<u8>, Option<u64>),
    /// With the memory that its transfer holds.
    Announced { serial: u64, kept: usize },
}

pub struct Unexpected {
    queue: MessageQueue<Arrival>,
    max_unexpected: usize,
    /// Lower than that once the process's limits have left no room for more.
    cap: usize,
    /// Up to this many bytes there was room.
    tried: usize,
    bytes: usize,
    /// By slot.
    bytes_of_peers: Vec<usize>,
    /// How many of those are not 0.
    holders: usize,
    arrivals: u64,
    lending: Lending,
    spare: Vec<Vec<u8>>,
    spare_bytes: usize,
}

impl Unexpected {
    pub fn new(salt: u32, cap: usize) -> Self {
        Self {
            queue: MessageQueue::new(salt),
            max_unexpected: cap,
            cap,
            tried: UNTRIED_BYTES,
            bytes: 0,
            bytes_of_peers: Vec::new(),
            holders: 0,
            arrivals: 0,
            lending: Lending::default(),
            spare: Vec::new(),
            spare_bytes: 0,
        }
    }

    pub fn cap(&self) -> usize {
        self.cap
    }

    #[inline(always)]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// How many have come so far.
    pub fn arrivals(&self) -> u64 {
        self.arrivals
    }

    pub fn bytes_of(&self, peer: PeerId) -> usize {
        self.bytes_of_peers.get(peer.index()).copied().unwrap_or(0)
    }

    /// How many peers have messages here.
    pub fn holders(&self) -> usize {
        self.holders
    }

    /// Copies a payload, into a buffer that was used before if there is one. `None` means that
    /// there is no memory.
    pub fn copy(&mut self, packet: &Incoming<'_>) -> Option<Vec<u8>> {
        let mut bytes = self.buffer(packet.len())?;
        packet.append_to(&mut bytes).then_some(bytes)
    }

    /// An empty buffer with room for `len` bytes, or `None` if there is no memory.
    pub fn buffer(&mut self, len: usize) -> Option<Vec<u8>> {
        let mut bytes = self.spare.pop().unwrap_or_default();
        self.spare_bytes = self.spare_bytes.saturating_sub(bytes.capacity() + OVERHEAD);
        bytes.clear();
        // While the queue is short, slack costs little and saves an allocation.
        if self.bytes > SPARE_BYTES {
            bytes.shrink_to(len);
        }
        bytes.try_reserve_exact(len).ok().map(|()| bytes)
    }

    /// Returns whether the next [`Unexpected::buffer`] of that length is sure to succeed.
    pub fn reserve(&mut self, len: usize) -> bool {
        let Some(bytes) = self.buffer(len) else { return false };
        self.spare_bytes += bytes.capacity() + OVERHEAD;
        self.spare.push(bytes);
        true
    }

    pub fn recycle(&mut self, bytes: Vec<u8>) {
        if self.spare_bytes + bytes.capacity() < SPARE_BYTES {
            self.spare_bytes += bytes.capacity() + OVERHEAD;
            self.spare.push(bytes);
        }
    }

    pub fn push(&mut self, status: Status, body: Body) -> u32 {
        self.account(status.peer, body.cost(), 0);
        if self.bytes > self.tried {
            self.try_limits();
        }
        self.arrivals += 1;
        self.queue.push(status.peer, status.tag, Arrival { number: self.arrivals, status, body })
    }

    /// Stops a flood while the queue and its tables can still grow, since those cannot fail to.
    #[cold]
    fn try_limits(&mut self) {
        self.tried = self.bytes + self.bytes / 2;
        if self.bytes < self.cap && Pages::private(2 * self.bytes + HEADROOM).is_err() {
            self.cap = self.bytes;
        }
    }

    pub fn replace(&mut self, entry: u32, body: Body) {
        let Arrival { status, body: old, .. } = &self.queue[entry];
        self.account(status.peer, body.cost(), old.cost());
        self.queue[entry].body = body;
    }

    pub fn remove(&mut self, entry: u32) -> Arrival {
        let arrival = self.queue.remove(entry);
        self.lending.end(arrival.number);
        self.account(arrival.status.peer, 0, arrival.body.cost());
        if self.bytes == 0 && self.cap != self.max_unexpected {
            (self.cap, self.tried) = (self.max_unexpected, UNTRIED_BYTES);
        }
        arrival
    }

    /// The earliest message that `wanted` takes, and may take now.
    pub fn find(&mut self, wanted: &Match) -> Option<u32> {
        let Self { queue, lending, .. } = self;
        let mut admits = |it: &Arrival| lending.admits(it.status.peer, it.number, Some(wanted));
        let first = queue.find(wanted)?;
        if admits(&queue[first]) {
            return Some(first);
        }
        // Only another peer's message can go ahead of it.
        (wanted.source().is_none() && self.holders > 1).then(|| queue.find_where(wanted, admits))?
    }

    /// The earliest message with this peer and tag, whether or not it may be taken now.
    pub fn first_like(&mut self, peer: PeerId, tag: u64) -> Option<u32> {
        self.queue.find(&Match::peer(peer).tag(tag))
    }

    /// The message that has come whole, and whose sender waits for the match of this serial.
    pub fn find_awaited(&mut self, wanted: &Match, serial: u64) -> Option<u32> {
        self.queue.find_even_hidden(
            wanted,
            |it| matches!(it.body, Body::Whole(_, it) if it == Some(serial)),
        )
    }

    /// Hides a message, and returns the id by which to [restore](Unexpected::restore) it.
    pub fn set_aside(&mut self, entry: u32) -> u64 {
        self.queue.hide(entry, true);
        self.queue.id_of(entry)
    }

    /// Shows it again, unless its sender has taken it back.
    pub fn restore(&mut self, id: u64) -> Option<u32> {
        self.queue.by_id(id).inspect(|&entry| self.queue.hide(entry, false))
    }

    /// Hides a message that a receive with a timeout has matched.
    pub fn lend(&mut self, entry: u32) {
        self.queue.hide(entry, true);
        let Arrival { number, status, .. } = self.queue[entry];
        self.lending.lend(number, status.peer, status.tag);
    }

    /// Leaves a message that was lent hidden, and lets later ones go ahead.
    pub fn keep_hidden(&mut self, entry: u32) {
        self.lending.end(self.queue[entry].number);
    }

    /// Shows a message again, in its old place.
    pub fn take_back(&mut self, entry: u32) {
        self.queue.hide(entry, false);
        self.lending.take_back(self.queue[entry].status.peer, self.queue[entry].number);
    }

    pub fn lends_for(&self, peer: PeerId) -> bool {
        self.lending.concerns(peer)
    }

    /// As [`Lending::admits`], for the message at `entry`, or else the one that is arriving.
    pub(super) fn admits(
        &mut self,
        peer: PeerId,
        entry: Option<u32>,
        wanted: Option<&Match>,
    ) -> bool {
        let number = entry.map_or(self.arrivals + 1, |entry| self.queue[entry].number);
        self.lending.admits(peer, number, wanted)
    }

    /// As [`Lending::resume`].
    pub fn resume(&mut self, peer: PeerId) -> bool {
        self.lending.resume(peer)
    }

    pub fn claim(&mut self, entry: u32) -> u64 {
        self.queue.claim(entry)
    }

    fn account(&mut self, peer: PeerId, more: usize, less: usize) {
        self.bytes_of_peers.resize(self.bytes_of_peers.len().max(peer.index() + 1), 0);
        let own = &mut self.bytes_of_peers[peer.index()];
        self.holders -= usize::from(*own != 0);
        (*own, self.bytes) = (*own + more - less, self.bytes + more - less);
        self.holders += usize::from(*own != 0);
    }
}

impl Deref for Unexpected {
    type Target = MessageQueue<Arrival>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.queue
    }
}

impl Body {
    fn cost(&self) -> usize {
        match self {
            Self::Whole(bytes, _) => bytes.len() + OVERHEAD,
            Self::Announced { kept, .. } => kept + ANNOUNCEMENT_COST,
        }
    }
}
