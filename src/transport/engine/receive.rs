//! Receives, and how they meet messages.

use std::ptr;

use super::Engine;
use crate::{
    Error, ErrorKind,
    transport::{
        counters::Path,
        matching::{Arrival, Body},
        message::{Match, PeerId, Status},
        operation::{Claim, Loan, State},
        wire::{Announcement, Incoming, Signal},
    },
};

/// More eager packets than a ring and a window hold. Every later credit brings word of the flood.
const MOST_PAST_CAP: u8 = 200;

impl Engine {
    /// Starts a receive, and returns its operation.
    ///
    /// # Safety
    /// The loan's memory stays writable, and is left alone, until the operation is done.
    #[inline]
    pub unsafe fn start_recv(&mut self, wanted: &Match, loan: Loan) -> u32 {
        let status = Status { peer: wanted.peer, tag: wanted.tag, data: None, len: 0 };
        let index = self.operations.insert(State::Posted, status, loan);
        if let Some(entry) = self.unexpected.find(wanted) {
            self.take_unexpected(index, entry);
        } else if let Some(Err(error)) = wanted.source().map(|peer| self.engage(peer)) {
            self.operations.end(index, Some(error));
        } else {
            self.posted.insert(index, *wanted);
        }
        index
    }

    /// Starts to receive a claimed message.
    ///
    /// # Safety
    /// As for [`Engine::start_recv`].
    pub unsafe fn start_recv_claimed(&mut self, claim: Claim, loan: Loan) -> u32 {
        let status = Status { peer: PeerId::ANY, tag: 0, data: None, len: 0 };
        let index = self.operations.insert(State::Posted, status, loan);
        match self.unexpected.claimed(claim.0) {
            Some(entry) => self.take_unexpected(index, entry),
            None => {
                let error = Error::invalid(
                    "the claim was received already, or belongs to another endpoint",
                );
                self.operations.end(index, Some(error));
            }
        }
        index
    }

    /// The entry of the first message that `wanted` would take.
    pub fn probe(&mut self, wanted: &Match) -> crate::Result<Option<u32>> {
        if self.unexpected.find(wanted).is_none() {
            self.progress();
        }
        let found = self.unexpected.find(wanted);
        match wanted.source() {
            Some(peer) if found.is_none() => self.engage(peer).map(|_| None),
            _ => Ok(found),
        }
    }

    fn take_unexpected(&mut self, index: u32, entry: u32) {
        let place = self.unexpected.place_of(entry);
        let Arrival { status, body } = self.unexpected.take(entry);
        let operation = &mut self.operations[index];
        operation.status = status;
        match body {
            Body::Eager(bytes) => {
                // SAFETY: the operation's memory is writable, and no more than its room is copied.
                unsafe {
                    ptr::copy_nonoverlapping(
                        bytes.as_ptr(),
                        operation.start,
                        bytes.len().min(operation.room),
                    )
                };
                self.unexpected.recycle(bytes);
                self.end_recv(index);
                self.review_flood();
            }
            Body::Announced(announcement) => match self.engage(status.peer) {
                Ok(slot) => {
                    self.fetch(slot, index, announcement, place);
                    self.flush(slot);
                }
                Err(error) => self.operations.end(index, Some(error.attach(status))),
            },
            Body::Withdrawn => self.operations.end(index, Some(withdrawn(status))),
            Body::Stalled(keeper) => self.resume(index, keeper),
        }
    }

    /// Handles a whole message, or the announcement of one.
    #[inline(always)]
    pub(super) fn on_message(
        &mut self,
        slot: u32,
        path: Path,
        packet: &Incoming<'_>,
        announced: Option<Announcement>,
    ) {
        let peer = &mut self.peers[slot];
        let len = announced
            .map_or(packet.len(), |announced| usize::try_from(announced.len).unwrap_or(usize::MAX));
        peer.counters.count_received(path, len);
        let status = Status { peer: peer.id, tag: packet.tag, data: packet.data, len };
        let Some(index) = self.posted.find(status.peer, status.tag) else {
            return self.keep_unexpected(status, packet, announced);
        };
        self.posted.remove(index);
        let operation = &mut self.operations[index];
        operation.status = status;
        if let Some(announcement) = announced {
            let place = self.unexpected.new_place();
            return self.fetch(slot, index, announcement, place);
        }
        // SAFETY: the operation's memory is writable until it is done.
        unsafe { packet.copy_to_raw(operation.start, operation.room) };
        self.end_recv(index);
    }

    fn keep_unexpected(
        &mut self,
        status: Status,
        packet: &Incoming<'_>,
        announced: Option<Announcement>,
    ) {
        let body = announced.map_or_else(|| self.unexpected.keep(packet), Body::Announced);
        self.unexpected.push(Arrival { status, body });
        // Half the cap is left for what is in flight by the time that senders hear of it.
        self.flooded |= self.unexpected.bytes() > self.max_unexpected / 2;
        if announced.is_none() && self.unexpected.bytes() > self.max_unexpected {
            let past_cap = &mut self.peers[status.peer.slot()].past_cap;
            *past_cap = past_cap.saturating_add(1);
            if *past_cap > MOST_PAST_CAP {
                self.fail(status.peer.slot(), "eager messages long after word of a flood".into());
            }
        }
    }

    /// Lets peers send eagerly again once most of the unexpected payload has been received.
    #[inline]
    pub(super) fn review_flood(&mut self) {
        if self.flooded && self.unexpected.bytes() <= self.max_unexpected / 4 {
            self.end_flood();
        }
    }

    #[cold]
    fn end_flood(&mut self) {
        self.flooded = false;
        for slot in self.peers.slots() {
            let Some(peer) = self.peers.at(slot) else { continue };
            peer.past_cap = 0;
            if peer.ready && peer.signals.is_empty() {
                self.signal(slot, Signal::Nudge);
                self.flush(slot);
            }
        }
    }

    /// Ends a receive that got all that fits.
    #[inline]
    pub(super) fn end_recv(&mut self, index: u32) {
        let operation = &self.operations[index];
        let error = (operation.status.len > operation.room)
            .then(|| truncated(operation.status, operation.room));
        self.operations.end(index, error);
    }

    /// Ends an operation that no peer knows of yet. Returns false if it is too late.
    pub fn cancel(&mut self, index: u32, error: impl FnOnce() -> Error) -> bool {
        let operation = &self.operations[index];
        match operation.state {
            State::Posted => self.posted.remove(index),
            State::Queued => {
                self.peers[operation.status.peer.slot()].backlog.retain(|&queued| queued != index)
            }
            _ => return false,
        }
        self.operations.end(index, Some(error()));
        true
    }
}

#[cold]
fn truncated(status: Status, room: usize) -> Error {
    let Status { peer, tag, len, .. } = status;
    let message = format!(
        "the message from {peer} with tag {tag:#x} has {len} bytes, and the buffer took only the first {room}"
    );
    Error::new(ErrorKind::Truncated, message).attach(status)
}

pub(super) fn withdrawn(status: Status) -> Error {
    let Status { peer, tag, .. } = status;
    let message = format!("{peer} gave up sending its message with tag {tag:#x}");
    Error::new(ErrorKind::Cancelled, message).attach(status)
}
