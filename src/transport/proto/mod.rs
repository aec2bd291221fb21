//! The protocols, one to a file, and [`Remote`], which gives each its packets and its turn to send.
//!
//! A packet's handler never posts. It queues, and the peer is then run. So a credit cannot leave
//! before the buffer behind it is free again.
#![allow(unsafe_code)]

pub mod close;
pub mod eager;
mod flood;
mod migration;
mod rendezvous;
mod ring_grant;
mod rma;

use self::{
    close::Close,
    flood::{Finder, Limiter},
    rendezvous::{Chooser, Receiver, Sender},
};
pub use self::{
    migration::Migration,
    rendezvous::withdrawn,
    ring_grant::{Demand, RingGrant},
    rma::{Access, Ending, LONGEST_COPY, Rma, Verb},
};
use super::{
    control::WindowWay,
    lane::{Doorbell, Lane, Path},
    matching::Matching,
    memory::{MAX_RAILS, Registry},
    op::{self, Op, OpId, Operations, State},
    peer::{Counters, Fault, Peer},
    rail::Rail,
    wire::{Incoming, Kind, Match, Outgoing, PeerId, Signal, Terms, Throttle},
};
use crate::{
    Error,
    verbs::raw::{NEVER, Time},
};

/// A peer, and the state of each protocol with it.
pub struct Remote {
    pub peer: Peer,
    pub receiver: Receiver,
    pub limiter: Limiter,
    pub grant: RingGrant,
    pub migration: Migration,
    pub close: Close,
    pub unrouted: Vec<Access>,
    /// Set once the control task has been asked, and to the way once it has found that.
    pub window_way: Option<Option<WindowWay>>,
    sender: Sender,
    chooser: Chooser,
    finder: Finder,
    rma: [Option<Box<Rma>>; MAX_RAILS],
    /// The backlog and the pulls take turns at going first, so that neither starves the other.
    backlog_goes_first: bool,
    /// Its sends were cancelled, so none of them counts as lost.
    is_abandoned: bool,
    /// A receive whose message was withdrawn.
    unmatched: Option<(OpId, Match)>,
}

impl Remote {
    /// Of two peers, exactly one `leads`.
    pub fn new(peer: Peer, leads: bool) -> Self {
        Self {
            peer,
            receiver: Receiver::default(),
            limiter: Limiter::default(),
            grant: RingGrant::default(),
            migration: Migration::default(),
            close: Close::default(),
            unrouted: Vec::new(),
            window_way: None,
            sender: Sender::default(),
            chooser: Chooser::new(leads),
            finder: Finder::default(),
            rma: Default::default(),
            backlog_goes_first: false,
            is_abandoned: false,
            unmatched: None,
        }
    }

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
        let matched = self.receiver.matched();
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
        if self.receiver.matched() > matched {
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

    pub fn enqueue(&mut self, ops: &mut Operations, id: OpId) {
        self.peer.enqueue(ops, id);
        self.finder.on_enqueue(&mut self.peer, ops[id].status.tag);
    }

    fn queue_notices(&mut self, ops: &mut Operations) {
        for rail in 0..MAX_RAILS {
            for id in self.rma[rail].as_mut().map(|rma| rma.take_notices()).unwrap_or_default() {
                ops[id].become_notice();
                self.enqueue(ops, id);
            }
        }
    }

    /// Does all that can be done without news from the peer or the device. Returns whether there is
    /// more of that, which was left so that others get their turn.
    ///
    /// # Safety
    /// No packet of the lane is in use.
    pub unsafe fn advance(
        &mut self,
        rails: &mut [Rail],
        matching: &mut Matching,
        registry: &Registry,
    ) -> Result<bool, Fault> {
        let (at, mut goes_on) = (self.peer.rail(), false);
        for (rma, rail) in self.rma.iter_mut().zip(&mut *rails) {
            goes_on |=
                rma.as_mut().map_or(Ok(false), |rma| rma.advance(rail, &mut matching.ops))?;
        }
        self.queue_notices(&mut matching.ops);
        if self.migration.is_moving() {
            self.migrate(&mut rails[at], &mut matching.ops)?;
        }
        if self.peer.is_open() {
            let Self { peer, receiver, chooser, .. } = self;
            // SAFETY: the caller's contract.
            unsafe { self.grant.advance(peer, rails[at].port()) };
            goes_on |= receiver.advance(peer, &rails[at], matching, registry, chooser);
            if self.limiter.undecided().is_some_and(|serial| !receiver.knows(serial)) {
                self.limiter.decide(peer, true);
            }
            self.limiter.review(peer, matching, receiver.len());
            // SAFETY: the lane is flushed next.
            let has_sent_all = unsafe { self.send_queued(rails, &mut matching.ops, registry) };
            self.sender.close_windows(&mut self.peer, &mut matching.ops);
            let has_flushed = self.peer.lane.flush(&mut rails[at]);
            self.peer.set_stalled(!has_sent_all || !has_flushed);
        } else if let Lane::Ud(_) = self.peer.lane {
            self.peer.lane.flush(&mut rails[at]);
        }
        if self.close != Close::NotAsked {
            let is_busy = self.is_busy();
            self.close.advance(&mut self.peer, &mut rails[at], is_busy);
            let unconfirmed = self.rma.iter_mut().flatten().filter(|rma| !rma.is_confirmed());
            unconfirmed.filter_map(|rma| rma.queue()).for_each(|queue| queue.request_completion());
        }
        self.peer.lane.mishap().map_or(Ok(goes_on), |error| Err(error.into()))
    }

    /// Whether operations are under way.
    fn is_busy(&self) -> bool {
        let is_accessing =
            !self.unrouted.is_empty() || self.rma.iter().flatten().any(|rma| !rma.is_idle());
        !self.sender.is_idle() || self.receiver.matched() != 0 || is_accessing
    }

    /// Whether something here would wait for ever if the peer had died.
    pub fn is_awaited(&self) -> bool {
        self.is_busy() || self.peer.is_blocked() || self.migration.is_moving() || self.is_timed()
    }

    #[cold]
    fn migrate(&mut self, rail: &mut Rail, ops: &mut Operations) -> Result<(), Fault> {
        let Self { peer, migration, .. } = self;
        // An honest peer leaves only when none of its messages can be read.
        if migration.is_behind() && !self.receiver.may_read() {
            migration.leave_connection(peer, rail);
        }
        if migration.advance(peer, rail) {
            self.sender.kill_keys(ops);
            self.grant = RingGrant::default();
        }
        migration.finish(peer, rail);
        peer.standby.mishap().map_or(Ok(()), |error| Err(error.into()))
    }

    /// Starts to move to UD, if nothing needs the connection. Returns whether it has.
    pub fn give_up_connection(&mut self, rail: &mut Rail) -> bool {
        let is_needed = !self.sender.is_idle()
            || self.sender.awaits_completions()
            || self.receiver.len() != 0
            || self.peer.is_blocked()
            || self.close != Close::NotAsked;
        !is_needed
            && !self.migration.is_moving()
            && self.migration.leave_connection(&mut self.peer, rail)
    }

    /// Returns false if something waits for credit or room.
    ///
    /// # Safety
    /// The lane is flushed before the end of an operation can be seen.
    unsafe fn send_queued(
        &mut self,
        rails: &mut [Rail],
        ops: &mut Operations,
        registry: &Registry,
    ) -> bool {
        let found = self.finder.search(&mut self.peer);
        self.backlog_goes_first ^= true;
        // SAFETY: the caller's contract.
        unsafe {
            if !self.send_signals(rails) {
                return false;
            }
            let Self { peer, sender, chooser, .. } = self;
            if let Some(entry) = found {
                let id = peer.backlog()[entry];
                let Some(serial) = sender.announce(peer, rails, ops, registry, chooser, id, true)
                else {
                    return false;
                };
                self.finder.answered(peer, entry, serial, ops[id].status.len);
            }
            if self.backlog_goes_first {
                self.send_backlog(rails, ops, registry);
            }
            let has_streamed = self.sender.stream(&mut self.peer, rails, ops, &mut self.chooser);
            self.send_backlog(rails, ops, registry);
            self.send_signals(rails) && has_streamed
        }
    }

    fn send_signals(&mut self, rails: &mut [Rail]) -> bool {
        while let Some(&signal) = self.peer.signals().front() {
            // SAFETY: there is no payload.
            if unsafe { self.peer.lane.send(rails, Outgoing::signal(&signal), Doorbell::Later) }
                .is_none()
            {
                return false;
            }
            self.peer.pop_signal();
            if let (Signal::RingSuspended, Some(lane)) = (signal, self.peer.lane.rc()) {
                lane.suspend_writing();
            }
        }
        true
    }

    /// # Safety
    /// As for [`Remote::send_queued`].
    unsafe fn send_backlog(
        &mut self,
        rails: &mut [Rail],
        ops: &mut Operations,
        registry: &Registry,
    ) {
        let Self { peer, sender, chooser, .. } = self;
        while self.finder.lets_backlog_go(peer)
            && let Some(entry) = peer.backlog().first()
        {
            let id = peer.backlog()[entry];
            let (envelope, bytes) = (ops[id].envelope(), ops[id].bytes());
            // SAFETY: the caller's contract.
            let has_gone = unsafe {
                if peer.takes_eagerly(bytes.len()) && envelope.is_standard() {
                    eager::send::<false>(peer, rails, &envelope, bytes, Doorbell::Later)
                        .map(|_| ops.finish(id))
                } else {
                    sender.announce(peer, rails, ops, registry, chooser, id, false).map(drop)
                }
            };
            let Some(()) = has_gone else { return };
            peer.dequeue(entry);
        }
    }

    /// Takes back an announced send, unless the receiver may be reading it.
    pub fn withdraw(&mut self, serial: u64) -> bool {
        let is_free = !self.sender.may_be_read(serial) && self.sender.retract(serial).is_some();
        is_free.then(|| self.peer.signal(Signal::Withdraw { serial })).is_some()
    }

    /// Cancels an announced send, or asks the receiver to. Returns false if it is too late.
    pub fn recall(&mut self, ops: &Operations, id: OpId) -> bool {
        self.sender.recall(&mut self.peer, ops, ops[id].detail())
    }

    /// Takes a message away from a receive that has timed out. Returns false if that cannot be done yet.
    pub fn detach(&mut self, matching: &mut Matching, serial: u64) -> bool {
        if self.limiter.undecided() != Some(serial) {
            return self.receiver.detach(&mut self.peer, matching, serial);
        }
        let Some(len) = self.receiver.give_back(matching, serial) else { return false };
        self.peer.counters.uncount_announcement(len);
        self.limiter.decide(&mut self.peer, false);
        true
    }

    /// How far the transfer of an operation has come, if it has begun.
    pub fn moved(&self, op: &Op) -> Option<usize> {
        match op.state() {
            State::Fetching => self.receiver.moved(op.detail()),
            State::Announced => self.sender.moved(op.detail()),
            _ => None,
        }
    }

    pub fn rma(&mut self, rail: usize) -> &mut Rma {
        self.rma[rail].get_or_insert_default()
    }

    /// Its accesses on the first rail, where `shm` is if the endpoint has that.
    #[inline(always)]
    pub fn first_rma(&self) -> Option<&Rma> {
        self.rma[0].as_deref().filter(|_| self.peer.fault().is_none())
    }

    pub fn trim(&mut self) {
        self.peer.lane.trim();
        self.peer.standby.trim();
        self.rma.iter_mut().flatten().for_each(|rma| rma.trim());
    }

    pub fn uses(&self, rail: usize) -> bool {
        self.peer.rail() == rail || self.rma[rail].is_some()
    }

    /// Whether the completion of a request on its lane lets it advance.
    pub fn awaits_completions(&self) -> bool {
        self.peer.is_blocked()
            || self.sender.awaits_completions()
            || self.receiver.is_timed()
            || self.migration.is_moving()
            || self.close != Close::NotAsked
    }

    pub fn is_throttled(&self) -> bool {
        self.limiter.throttle() != Throttle::Off
    }

    pub fn is_timed(&self) -> bool {
        self.peer.lane.is_timed()
            || self.migration.is_moving() && self.peer.standby.is_timed()
            || self.sender.is_timed()
            || self.receiver.is_timed()
            || self.rma.iter().flatten().any(|rma| rma.is_timed())
    }

    /// Does what time has made due, after which it must be advanced. Returns when to call again.
    pub fn tick(
        &mut self,
        rails: &mut [Rail],
        matching: &mut Matching,
        registry: &Registry,
        now: Time,
    ) -> Time {
        let (id, throttle, peer) = (self.peer.id(), self.limiter.throttle(), &mut self.peer);
        let accesses =
            self.rma.iter_mut().zip(&*rails).filter_map(|(rma, rail)| Some((rma.as_mut()?, rail)));
        let mut next = accesses
            .fold(NEVER, |next, (rma, rail)| next.min(rma.tick(id, rail, &mut matching.ops, now)));
        let rail = &mut rails[peer.rail()];
        if peer.is_open() {
            next = next.min(self.sender.tick(peer, rail, &matching.ops, now));
            next = next.min(self.receiver.tick(peer, rail, matching, registry, throttle, now));
        }
        next.min(peer.lane.tick(now)).min(peer.standby.tick(now))
    }

    pub fn has_said_goodbye(&self) -> bool {
        matches!(self.close, Close::Confirming(_))
    }

    /// Whether a peer that is being left has all that it was sent, or never will.
    pub fn is_settled(&self) -> bool {
        let has_puts = self.rma.iter().flatten().any(|rma| !rma.is_confirmed());
        self.close.is_settled(&self.peer) && (!has_puts || self.peer.fault().is_some())
    }

    /// Ends the sends that no device can reach, and tells the peer of those that it knows.
    pub fn cancel_sends(&mut self, ops: &mut Operations, error: &Error) {
        self.is_abandoned = true;
        self.cancel_backlog(ops, error);
        for (serial, id) in self.sender.serials() {
            self.withdraw(serial).then(|| ops.fail(id, error.clone()));
        }
    }

    /// Stops using lent memory for good, without telling the operations' owners.
    pub fn disown_memory(&mut self, rails: &mut [Rail], matching: &mut Matching, error: &Error) {
        for (rma, rail) in self.rma.iter_mut().zip(rails) {
            rma.iter_mut()
                .filter(|rma| rma.uses_lent_memory())
                .for_each(|rma| rma.fail(rail, &mut matching.ops, error));
        }
        self.unrouted.drain(..).for_each(|access| matching.ops.fail(access.op, error.clone()));
        self.cancel_sends(&mut matching.ops, error);
        self.sender.stop_streaming();
        self.receiver.stop_fetching();
    }

    fn cancel_backlog(&mut self, ops: &mut Operations, error: &Error) {
        while let Some(entry) = self.peer.with_backlog(|backlog| backlog.find(&Match::any())) {
            ops.fail(self.peer.dequeue(entry), error.clone());
        }
    }

    /// Destroys the queue pairs, and ends every operation but the posted receives. Returns whether
    /// a send or a put was lost with them.
    pub fn destroy(mut self, rails: &mut [Rail], matching: &mut Matching, error: &Error) -> bool {
        self.queue_notices(&mut matching.ops);
        let mut has_lost =
            !(self.is_abandoned || self.sender.is_idle() && self.peer.backlog().is_empty());
        for (rma, rail) in self.rma.iter_mut().zip(&mut *rails) {
            if let Some(rma) = rma {
                rma.fail(rail, &mut matching.ops, error);
                has_lost |= rma.take_lost_put().is_some();
            }
        }
        self.unrouted.iter().for_each(|access| matching.ops.fail(access.op, error.clone()));
        std::mem::take(&mut self.sender).fail(&mut matching.ops, error);
        // Reads that have been flushed are over, whether or not their queue pair can be destroyed.
        let is_drained = self.peer.connection().is_some_and(|lane| lane.queue().is_drained());
        let rail = &mut rails[self.peer.rail()];
        let is_stopped =
            self.peer.lane.destroy(rail) & self.peer.standby.destroy(rail) || is_drained;
        self.cancel_backlog(&mut matching.ops, error);
        self.receiver.fail(matching, error, is_stopped);
        has_lost
    }

    /// Its counters, with those that its queues keep.
    pub fn counters(&self) -> Counters {
        let mut counters = self.peer.counters;
        for lane in [&self.peer.lane, &self.peer.standby] {
            lane.count(&mut counters.work_requests, &mut counters.doorbells);
        }
        counters.retransmissions +=
            self.peer.datagrams().map_or(0, |lane| lane.reliable().retransmissions());
        self.rma.iter().flatten().for_each(|rma| rma.count(&mut counters));
        counters
    }
}
