//! Giving each packet to its protocol.

use super::Remote;
use crate::transport::{
    lane::Path,
    matching::Matching,
    op::{self, OpId, Operations, State},
    peer::Fault,
    proto::eager,
    rail::Rail,
    wire::{Incoming, Kind, Match, PeerId, Signal, Terms},
};

impl Remote {
    /// Handles any packet. Returns false for one that is to stay where it is: a message that no
    /// receive waits for, unless it `keeps` those and has the memory.
    pub fn receive(
        &mut self,
        rails: &[Rail],
        matching: &mut Matching,
        packet: Incoming<'_>,
        path: Path,
        keeps: bool,
    ) -> Result<bool, Fault> {
        self.peer.hear(packet.word.throttle());
        if matching.unexpected.lends_for(self.peer.id()) {
            self.peer.break_routine();
        }
        match self.dispatch(rails, matching, packet, path, keeps) {
            // Nothing is lost, but no receive is to hang for a message behind this one.
            Err(Fault::Local(shortage)) => {
                let error = shortage.about_peer(self.peer.id());
                [self.peer.id(), PeerId::ANY]
                    .iter()
                    .for_each(|&it| matching.fail_receives(it, &error));
                Ok(false)
            }
            outcome => outcome,
        }
    }

    fn dispatch(
        &mut self,
        rails: &[Rail],
        matching: &mut Matching,
        packet: Incoming<'_>,
        path: Path,
        keeps: bool,
    ) -> Result<bool, Fault> {
        let (peer, held) = (&mut self.peer, matching.unexpected.bytes());
        let (matched, has_asked) = (self.receiver.matched(), self.limiter.awaits_answer());
        match packet.word.kind() {
            Kind::Eager if !matching.admits(peer.id(), packet.tag, None) => {
                eager::keep(peer, matching, &packet, path)?
            }
            Kind::Eager
                if eager::deliver(peer.id(), &mut peer.counters, matching, &packet, path) => {}
            Kind::Eager if keeps => eager::keep(peer, matching, &packet, path)?,
            Kind::Eager => return Ok(false),
            Kind::Data => {
                let offset = packet.data().ok_or("data without an offset")?;
                self.on_piece(rails, matching, packet.tag, offset, &packet)?;
            }
            Kind::Signal | Kind::Reserved => {
                if !self.on_signal(rails, matching, &packet, path, keeps)? {
                    return Ok(false);
                }
            }
        }
        if self.receiver.matched() > matched || has_asked && !self.limiter.awaits_answer() {
            // The place that it keeps for a receive that may time out is not its sender's doing.
            return Ok(true);
        }
        let cost = matching.unexpected.bytes().saturating_sub(held);
        let ring_cells = self.peer.lane.as_rc().map_or(0, |lane| lane.ring_cells());
        Ok(self.limiter.charge(&matching.unexpected, cost, ring_cells).map(|()| true)?)
    }

    fn on_piece(
        &mut self,
        rails: &[Rail],
        matching: &mut Matching,
        serial: u64,
        offset: u64,
        packet: &Incoming<'_>,
    ) -> Result<(), Fault> {
        if self.receiver.on_piece(matching, serial, offset, packet)? {
            let rail = &rails[self.peer.rail()];
            self.receiver.complete(&mut self.peer, rail, matching, &mut self.chooser, serial);
        }
        Ok(())
    }

    fn on_signal(
        &mut self,
        rails: &[Rail],
        matching: &mut Matching,
        packet: &Incoming<'_>,
        path: Path,
        keeps: bool,
    ) -> Result<bool, Fault> {
        let (peer, signal) = (&mut self.peer, packet.signal()?);
        let needs_no_credit = matches!(
            signal,
            Signal::Nudge | Signal::Goodbye { .. } | Signal::RingResume | Signal::Moved
        );
        if packet.word.kind() == Kind::Reserved && !needs_no_credit {
            return Err("a packet without a credit".into());
        }
        match signal {
            Signal::Nudge => {}
            Signal::Goodbye { received } => {
                peer.fail(Fault::Closed {
                    sent: peer.counters.messages_received(),
                    received,
                    asks: false,
                });
            }
            Signal::Announce(announcement) => {
                if !self.receiver.is_plausible(&announcement) {
                    return Err("an impossible announcement".into());
                }
                let (is_found, serial) =
                    (announcement.terms.has(Terms::FOUND), announcement.serial);
                let (is_pushed, len) =
                    (announcement.terms.has(Terms::PUSHED), announcement.len as usize);
                let is_admitted = is_found || matching.admits(peer.id(), packet.tag, None);
                let receive = match is_found {
                    true => {
                        let status = announcement.status(peer.id(), packet);
                        self.limiter.on_found(peer, matching, status, announcement)?
                    }
                    false if is_admitted => {
                        matching.posted.take(&mut matching.ops, peer.id(), packet.tag)
                    }
                    false => None,
                };
                if receive.is_none() && (is_found || !keeps && is_admitted) {
                    return Ok(is_found);
                }
                if receive.is_none() && is_pushed && !matching.unexpected.reserve(len) {
                    return Err(Fault::out_of_memory(len));
                }
                self.receiver.on_announce(peer, matching, packet, announcement, path, receive);
                if is_pushed {
                    self.on_piece(rails, matching, serial, 0, packet)?;
                }
            }
            Signal::Pull { serial, from, to } => {
                self.sender.on_pull(&matching.ops, serial, from, to)?
            }
            Signal::Done { serial, way } => {
                self.sender.on_done(peer, rails, &mut matching.ops, &mut self.chooser, serial, way);
            }
            Signal::Withdraw { serial } => {
                self.unmatched = self.receiver.on_withdraw(matching, serial)?;
            }
            Signal::Recall { serial, tag } => {
                if self.receiver.on_recall(matching, &Match::peer(peer.id()).tag(tag), serial) {
                    peer.signal(Signal::Recalled { serial });
                }
            }
            Signal::Recalled { serial } => self.sender.on_recalled(&mut matching.ops, serial)?,
            Signal::Prefer { class, way } => self.chooser.follow(class, way),
            Signal::Find { tag, mask } => self.finder.on_find(peer, tag, mask)?,
            Signal::NotFound => self.limiter.on_not_found()?,
            Signal::More { tag: None } => self.limiter.start_over(),
            Signal::More { tag: Some(tag) } => self.limiter.on_more(peer, matching, tag),
            Signal::Verdict { taken } => {
                self.on_verdict(&mut matching.ops, taken).ok_or("a verdict on nothing")?
            }
            Signal::Moved => self.migration.on_moved(peer)?,
            Signal::Vacated => self.migration.on_vacated(peer),
            signal => self.grant.on_signal(peer, signal)?,
        }
        Ok(true)
    }

    /// A message that is not taken goes back to its place in the backlog, unless it has timed out.
    fn on_verdict(&mut self, ops: &mut Operations, is_taken: bool) -> Option<()> {
        let (entry, serial, len) = self.finder.take_found()?;
        if is_taken {
            self.peer.counters.count_sent(Path::Rendezvous, len);
        } else if self.sender.is_recalled(serial) {
            self.sender.retract(serial).inspect(|&id| ops.fail(id, op::cancelled()));
        } else if let Some(id) = self.sender.retract(serial) {
            ops[id].enter(State::Queued, entry.into());
            self.peer.with_backlog(|backlog| backlog.hide(entry, false));
            return Some(());
        }
        self.peer.dequeue(entry);
        Some(())
    }

    /// Whether a receive has lost its message, and must be matched again before the next packet is.
    #[inline(always)]
    pub fn has_unmatched(&self) -> bool {
        self.unmatched.is_some()
    }

    pub fn take_unmatched(&mut self) -> Option<(OpId, Match)> {
        self.unmatched.take()
    }
}
