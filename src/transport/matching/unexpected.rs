//! Messages that wait for a receive, and the memory that each peer's take.

use std::ops::Deref;

use super::MessageQueue;
use crate::transport::{
    op::Ticket,
    wire::{Incoming, Match, PeerId, Status},
};

/// What a queued message costs besides its payload, so that empty ones count towards the cap.
const OVERHEAD: usize = 160;
/// The same for an announcement, which has a transfer's record too.
pub const ANNOUNCEMENT_COST: usize = 512;
/// How much buffer capacity is kept for the next messages.
const SPARE_BYTES: usize = 2 << 20;

pub struct Arrival {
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
    cap: usize,
    bytes: usize,
    /// By slot.
    bytes_of_peers: Vec<usize>,
    /// How many of those are not 0.
    holders: usize,
    lent: Vec<(u32, Option<Ticket>)>,
    spare: Vec<Vec<u8>>,
    spare_bytes: usize,
}

impl Unexpected {
    pub fn new(salt: u32, cap: usize) -> Self {
        let (bytes_of_peers, lent, spare) = Default::default();
        let queue = MessageQueue::new(salt);
        Self { queue, cap, bytes: 0, bytes_of_peers, holders: 0, lent, spare, spare_bytes: 0 }
    }

    pub fn cap(&self) -> usize {
        self.cap
    }

    #[inline(always)]
    pub fn bytes(&self) -> usize {
        self.bytes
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

    pub fn recycle(&mut self, bytes: Vec<u8>) {
        if self.spare_bytes + bytes.capacity() < SPARE_BYTES {
            self.spare_bytes += bytes.capacity() + OVERHEAD;
            self.spare.push(bytes);
        }
    }

    pub fn push(&mut self, status: Status, body: Body) -> u32 {
        self.account(status.peer, body.cost(), 0);
        self.queue.push(status.peer, status.tag, Arrival { status, body })
    }

    pub fn replace(&mut self, entry: u32, body: Body) {
        let Arrival { status, body: old } = &self.queue[entry];
        self.account(status.peer, body.cost(), old.cost());
        self.queue[entry].body = body;
    }

    pub fn remove(&mut self, entry: u32) -> Arrival {
        self.lent.retain(|lent| lent.0 != entry);
        let arrival = self.queue.remove(entry);
        self.account(arrival.status.peer, 0, arrival.body.cost());
        arrival
    }

    /// The earliest message that `wanted` takes.
    pub fn find(&mut self, wanted: &Match) -> Option<u32> {
        self.queue.find(wanted)
    }

    /// The message that has come whole, and whose sender waits for the match of this serial.
    pub fn find_awaited(&mut self, wanted: &Match, serial: u64) -> Option<u32> {
        self.queue
            .find_where(wanted, |it| matches!(it.body, Body::Whole(_, it) if it == Some(serial)))
    }

    /// Hides a message that a receive with a timeout has matched. `rival` is a later receive that
    /// would take it too.
    pub fn lend(&mut self, entry: u32, rival: Option<Ticket>) {
        self.queue.hide(entry, true);
        self.lent.push((entry, rival));
    }

    /// Leaves a message that was lent hidden, with no more use for its rivals.
    pub fn keep_hidden(&mut self, entry: u32) {
        self.lent.retain(|lent| lent.0 != entry);
    }

    /// Shows a message again, in its old place.
    pub fn take_back(&mut self, entry: u32) {
        self.queue.hide(entry, false);
        self.lent.retain(|lent| lent.0 != entry);
    }

    /// Notes a new receive as the rival for the lent messages that it would take, and that have none.
    pub fn note_rival(&mut self, wanted: &Match, receive: Ticket) {
        for (entry, rival) in &mut self.lent {
            let Status { peer, tag, .. } = self.queue[*entry].status;
            *rival = rival.or(wanted.accepts(peer, tag).then_some(receive));
        }
    }

    /// Replaces a receive that has ended without a message by the `next` that takes each message.
    pub fn replace_rival(
        &mut self,
        receive: Ticket,
        mut next: impl FnMut(&Status) -> Option<Ticket>,
    ) {
        for (entry, rival) in self.lent.iter_mut().filter(|lent| lent.1 == Some(receive)) {
            *rival = next(&self.queue[*entry].status);
        }
    }

    pub fn rival(&self, entry: u32) -> Option<Ticket> {
        self.lent.iter().find(|lent| lent.0 == entry)?.1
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
