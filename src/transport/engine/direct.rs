//! Receives that are never posted: they take the named peer's next packet from where the device put
//! it, if that is what matching would do. `None` sends the caller the long way.

use std::hint;

use super::Engine;
use crate::transport::{
    counters::Path,
    message::{Match, Status},
    peer::Link,
    wire::{Incoming, kind},
};

/// Polls of the completion queues before a receive is posted instead.
const AWAIT_POLLS: u32 = 64;

/// A peer that keeps its ring or window full lets the others have a turn after this many returns of credits.
const LONGEST_STREAK: u8 = 4;

/// How a receive looks at one peer's ring.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Look {
    /// Once, knowing that no other receive is posted.
    Alone,
    /// Once, expecting a packet.
    Behind,
    /// Until a packet comes, for a moment.
    Waiting { prompt: bool },
}

impl Engine {
    /// The fast path: a message that is in its ring already, with nothing else to match.
    #[inline(always)]
    pub fn recv_directly(&mut self, wanted: &Match, buffer: &mut [u8]) -> Option<Status> {
        if !self.posted.is_empty() || !self.unexpected.is_empty() {
            return None;
        }
        self.glance(wanted, buffer, Look::Alone)
    }

    /// Waits a moment for the named peer's next packet, which spares a reply the cost of being posted.
    /// `prompt` says that a reply would follow within a few dozen instructions.
    #[inline(always)]
    pub fn await_directly(
        &mut self,
        wanted: &Match,
        buffer: &mut [u8],
        prompt: bool,
    ) -> Option<Status> {
        if self.unexpected.find(wanted).is_some() {
            return None;
        }
        let Some(reader) = &self.peers.get(wanted.peer)?.connection()?.reader else {
            return self.await_on_channel(wanted, buffer);
        };
        if reader.is_ready() {
            return self.glance(wanted, buffer, Look::Behind);
        }
        // Completions are taken now, while the reply is still on its way.
        let worked = self.release_held_back() | self.poll_queues();
        if self.follow_up() || worked && self.unexpected.find(wanted).is_some() {
            return None;
        }
        self.glance(wanted, buffer, Look::Waiting { prompt })
    }

    /// Copies the next message of the peer's ring straight into `buffer`, if that is what matching
    /// would do. No unexpected message may fit `wanted`.
    #[inline(always)]
    fn glance(&mut self, wanted: &Match, buffer: &mut [u8], look: Look) -> Option<Status> {
        let peer = self.peers.get(wanted.peer).filter(|peer| !peer.blocked)?;
        let Link::Rc(connection) = &mut peer.link else { return None };
        let connection = &mut **connection;
        if let Look::Waiting { prompt } = look {
            connection.await_ring(peer.counters.sent(Path::EagerRdma).messages, prompt);
        }
        let reader = connection.reader.as_ref()?;
        // SAFETY: the ring stays until the payload has been copied.
        let packet = unsafe { reader.peek() }?.ok()?;
        if !matches!(look, Look::Waiting { .. }) {
            reader.look_ahead();
        }
        let (word, tag) = (packet.word, packet.tag);
        if !word.is_plain(kind::EAGER, connection.expected) {
            return None;
        }
        if tag & wanted.mask != wanted.tag
            || (look != Look::Alone && self.posted.find(peer.id, tag).is_some())
        {
            return None;
        }
        if packet.len() > buffer.len() || connection.accept(word).is_err() {
            return None;
        }
        connection.free_slot();
        let credits_due = connection.credits.ring_is_due();
        peer.flooded = false;
        peer.counters.count_received(Path::EagerRdma, packet.len());
        packet.copy_to(buffer);
        if credits_due {
            self.return_due_credits(wanted.peer.slot());
        }
        Some(Status { peer: wanted.peer, tag, data: packet.data, len: packet.len() })
    }

    /// The same for a peer that has no ring. No unexpected message may fit `wanted`.
    #[inline(never)]
    fn await_on_channel(&mut self, wanted: &Match, buffer: &mut [u8]) -> Option<Status> {
        let slot = wanted.peer.slot();
        if self.held_back != Some(slot) {
            self.release_held_back();
            self.held_back = Some(slot);
        }
        // On a virtual clock each poll lets time pass.
        let mut polls = if self.scheduler.is_virtual() { 1 } else { AWAIT_POLLS };
        let (receive, len) = loop {
            if self.follow_up() {
                return None;
            }
            if let Some(&first) = self.peers[slot].connection()?.early.front() {
                break first;
            }
            polls = polls.checked_sub(1)?;
            if !self.poll_queues() {
                hint::spin_loop();
            }
        };
        let peer = self.peers.at(slot).filter(|peer| !peer.blocked && peer.fault.is_none())?;
        let Link::Rc(connection) = &mut peer.link else { return None };
        // SAFETY: the buffer is posted again only after the payload has been copied.
        let packet = Incoming::parse(&unsafe { connection.receives.bytes(receive) }[..len]).ok()?;
        let (word, tag) = (packet.word, packet.tag);
        if !word.is_plain(kind::EAGER, connection.expected)
            || !wanted.accepts(peer.id, tag)
            || self.posted.find(peer.id, tag).is_some()
            || packet.len() > buffer.len()
            || connection.accept(word).is_err()
        {
            return None;
        }
        (peer.ready, peer.flooded) = (true, false);
        peer.counters.count_received(Path::SendRecv, packet.len());
        packet.copy_to(buffer);
        let status = Status { peer: peer.id, tag, data: packet.data, len: packet.len() };
        if let Err(fault) = self.retire_channel_packet(slot, true) {
            self.fail_now(slot, fault);
        } else if !self.follow_up()
            && self.peers[slot].connection().is_some_and(|it| it.credits.is_due())
        {
            self.return_due_credits(slot);
        }
        Some(status)
    }

    /// Handles the packets that were kept for direct receives. Returns whether there were any.
    #[inline(always)]
    pub(super) fn release_held_back(&mut self) -> bool {
        self.held_back.take().is_some_and(|slot| self.drain(slot, false))
    }

    #[cold]
    #[inline(never)]
    fn return_due_credits(&mut self, slot: u32) {
        let peer = &mut self.peers[slot];
        let Link::Rc(connection) = &mut peer.link else { return };
        connection.streaks = (connection.streaks + 1) % LONGEST_STREAK;
        match connection.return_credits(&mut self.rails[peer.rail], self.flooded) {
            Ok(true) if connection.streaks != 0 => return,
            Ok(true) => {}
            Ok(false) => self.mark_pending(slot),
            Err(refusal) => self.fail(slot, refusal.into()),
        }
        self.turn(false);
    }
}
