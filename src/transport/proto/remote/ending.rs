//! Ending operations early: one that is given up, or all when the peer is left or lost.

use super::Remote;
use crate::{
    Error,
    transport::{
        matching::Matching,
        op::{OpId, Operations},
        proto::close::Close,
        rail::Rail,
        wire::{Match, Signal},
    },
};

impl Remote {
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
}
