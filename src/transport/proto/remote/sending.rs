//! Giving each protocol its turn to send.
#![allow(unsafe_code)]

use super::Remote;
use crate::{
    transport::{
        lane::{Doorbell, Lane},
        matching::Matching,
        memory::{MAX_RAILS, Registry},
        op::{OpId, Operations},
        peer::Fault,
        proto::{close::Close, eager, ring_grant::RingGrant},
        rail::Rail,
        wire::{Outgoing, Signal},
    },
    verbs::raw::{NEVER, Time},
};

impl Remote {
    pub fn enqueue(&mut self, ops: &mut Operations, id: OpId) {
        self.peer.enqueue(ops, id);
        self.finder.on_enqueue(&mut self.peer, ops[id].status.tag);
    }

    pub(super) fn queue_notices(&mut self, ops: &mut Operations) {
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

    /// Does what time has made due, after which it must be advanced. Returns when to call again.
    pub fn tick(
        &mut self,
        rails: &mut [Rail],
        matching: &mut Matching,
        registry: &Registry,
        now: Time,
    ) -> Time {
        let (throttle, peer) = (self.limiter.throttle(), &mut self.peer);
        let accesses =
            self.rma.iter_mut().zip(&*rails).filter_map(|(rma, rail)| Some((rma.as_mut()?, rail)));
        let mut next = accesses.fold(NEVER, |next, (rma, rail)| {
            next.min(rma.tick(peer, rail, &mut matching.ops, now))
        });
        let rail = &mut rails[peer.rail()];
        if peer.is_open() {
            next = next.min(self.sender.tick(peer, rail, &matching.ops, now));
            next = next.min(self.receiver.tick(peer, rail, matching, registry, throttle, now));
        }
        next.min(peer.lane.tick(now)).min(peer.standby.tick(now))
    }
}
