//! Losing a peer, and nothing else.

use std::{mem, sync::atomic::Ordering, time::Duration};

use super::Engine;
use crate::{
    Error, Result,
    transport::{
        control::Command,
        fault::{Ends, Fault},
        message::PeerId,
        operation::{Operation, State},
        peer::{Link, Peer},
    },
    verbs::raw::status,
};

/// How long a stopped queue pair gets to flush before it is destroyed anyway.
const FLUSH_LIMIT: Duration = Duration::from_millis(100);
/// How long to wait for the event that some devices never raise.
const LAST_RECEIVE_LIMIT: Duration = Duration::from_millis(10);
/// Polls that empty any completion queue of what was in it when the peer was lost.
const SALVAGE_POLLS: usize = 4096;

impl Engine {
    /// Marks a peer as lost. It is torn down at the end of the turn, when no handler is running.
    #[cold]
    pub(super) fn fail(&mut self, slot: u32, fault: Fault) {
        let peer = &mut self.peers[slot];
        match &peer.fault {
            None => self.failing.push(slot),
            Some(earlier) if peer.failure.is_none() && fault.explains(earlier) => {}
            Some(_) => return,
        }
        peer.fault = Some(fault);
    }

    /// As [`Engine::fail`], from outside any handler, with the teardown done on return.
    #[cold]
    pub(super) fn fail_now(&mut self, slot: u32, fault: Fault) {
        self.fail(slot, fault);
        self.bury(slot);
    }

    #[cold]
    pub(super) fn fail_rail(
        &mut self,
        rail: usize,
        error: &Error,
        affected: impl Fn(&Peer) -> bool,
    ) {
        for slot in self.peers.slots() {
            let on_rail = |peer: &mut Peer| peer.rail == rail || peer.lanes[rail].is_some();
            if self.peers.at(slot).is_some_and(|peer| on_rail(peer) && affected(peer)) {
                self.fail(slot, Fault::Device(error.clone()));
            }
        }
    }

    #[cold]
    pub(super) fn bury_failed(&mut self) {
        while let Some(&slot) = self.failing.last() {
            self.bury(slot);
        }
    }

    fn bury(&mut self, slot: u32) {
        self.failing.retain(|&failing| failing != slot);
        if self.peers[slot].failure.is_some() {
            return;
        }
        self.salvage(slot);
        let unconfirmed = self.peers[slot].has_unconfirmed();
        let refused_put = self.peers[slot].was_put_to
            && matches!(
                self.peers[slot].fault,
                Some(Fault::Completion { status: status::REMOTE_ACCESS, .. })
            );
        self.stop_queues(slot);
        self.salvage(slot);
        self.take_notices();
        let peer = &self.peers[slot];
        let fault = peer.fault.clone().unwrap_or(Fault::Dismissed);
        let error = self.explain(peer, &fault);
        let stopped = self.tear_down(slot);

        let peer = &mut self.peers[slot];
        let id = peer.id;
        peer.shortfall = match fault {
            Fault::Closed { received } => received < peer.counters.messages_sent() || refused_put,
            _ => unconfirmed && (peer.counters.messages_sent() > 0 || peer.was_put_to),
        };
        self.control.command(id, peer.address, Command::Leave { received: None });
        peer.failure = Some(error.clone());
        for index in self.operations.indices_where(|operation| {
            operation.status.peer == id && operation.state != State::Done
        }) {
            let operation = &mut self.operations[index];
            let mut error = error.clone();
            match operation.state {
                State::Posted => self.posted.remove(index),
                State::Pulling | State::Reading => {
                    if operation.state == State::Reading && !stopped {
                        give_up_memory(operation);
                    }
                    // A wildcard receive has no other way to tell which peer it lost.
                    error = error.attach(operation.status);
                }
                _ => self.peers[slot].shortfall = true,
            }
            self.operations.end(index, Some(error));
        }
        match fault {
            Fault::Closed { .. } | Fault::Dismissed => tracing::debug!(%error, "disconnected"),
            _ => tracing::warn!(%error, "lost a peer"),
        }
    }

    /// Takes in what the peer sent before it was lost, so that it can still be received.
    pub(super) fn salvage(&mut self, slot: u32) {
        (0..SALVAGE_POLLS).any(|_| !self.poll_queues());
        // No credits go back any more, so an honest peer's packets run out well before this does.
        (0..SALVAGE_POLLS).any(|_| !matches!(self.next_packet(slot, true), Ok(true)));
    }

    /// Flushes the peer's queue pairs, so that the shared receives that they took come back.
    fn stop_queues(&mut self, slot: u32) {
        let flushing = self.peers[slot].queues().fold(true, |all, (_, queue)| queue.stop() && all);
        self.poll_until(FLUSH_LIMIT, |engine| {
            !flushing || engine.peers[slot].queues().all(|(_, queue)| queue.is_drained())
        });
        // A peer that died may have left a receive half filled, whose flush the marker does not cover.
        let peer = &mut self.peers[slot];
        let (rail, orderly) =
            (peer.rail, matches!(peer.fault, Some(Fault::Closed { .. } | Fault::Dismissed)));
        if let Some(connection) =
            peer.connection().filter(|connection| connection.receives.is_shared() && !orderly)
        {
            let number = connection.queue.number;
            self.poll_until(LAST_RECEIVE_LIMIT, |engine| {
                engine.control.shared.last_flushed[rail].load(Ordering::Acquire) == number
            });
        }
    }

    fn poll_until(&mut self, limit: Duration, done: impl Fn(&mut Self) -> bool) {
        let deadline = self.scheduler.now() + limit;
        while !done(self) && self.scheduler.now() < deadline {
            if !self.poll_queues() {
                std::thread::yield_now();
            }
        }
    }

    /// Destroys the peer's queue pairs and then frees their memory. Returns whether all are gone.
    fn tear_down(&mut self, slot: u32) -> bool {
        for list in [&mut self.rings, &mut self.pending, &mut self.unacknowledged] {
            list.retain(|&listed| listed != slot);
        }
        self.rails.iter_mut().for_each(|rail| rail.starved.retain(|&listed| listed != slot));
        self.loopback.take_if(|own| *own == slot);
        self.held_back.take_if(|held| *held == slot);
        let peer = &mut self.peers[slot];
        peer.counters = peer.current_counters();
        (peer.ready, peer.pending, peer.blocked) = (false, false, false);
        (peer.signals, peer.backlog, peer.streams, peer.reads) = Default::default();
        let mut stopped = true;
        for (rail, lane) in self.rails.iter_mut().zip(&mut peer.lanes) {
            stopped &= lane.take().is_none_or(|lane| lane.destroy(&mut rail.buffers));
        }
        if let Link::Rc(connection) = mem::replace(&mut peer.link, Link::None) {
            stopped &= connection.destroy(&mut self.rails[peer.rail]);
        }
        peer.leaked = !stopped;
        stopped
    }

    fn explain(&self, peer: &Peer, fault: &Fault) -> Error {
        let device = self.rails[peer.rail].device();
        let listed = self.control.shared.directory.lock().get(peer.id).ok();
        let ever_heard = match (&peer.link, fault) {
            (Link::Rc(connection), Fault::Completion { .. }) => connection.has_carried_packets(),
            _ => peer.ready,
        };
        fault.error(&Ends {
            peer: peer.id,
            device,
            remote: peer.address.door(device).map_or(device.address(), |door| door.port),
            retry: listed.and_then(|listing| listing.retry).unwrap_or(device.retry()),
            ever_heard,
            has_ring: matches!(&peer.link, Link::Rc(connection) if connection.reader.is_some()),
        })
    }

    pub fn remove_peer(&mut self, id: PeerId) -> Result<()> {
        self.take_notices();
        let address = self.control.shared.directory.lock().get(id)?.address;
        if self.peers.get(id).is_some() {
            self.dismiss(id.slot()..id.slot() + 1);
            self.retired.add(&self.peers[id.slot()].counters);
            self.unexpected.withdraw(|arrival| arrival.status.peer == id);
            self.forget_stalled(id);
            self.pending.retain(|&pending| pending != id.slot());
            self.peers.remove(id.slot());
            self.review_flood();
        }
        self.control.shared.directory.lock().remove(id)?;
        // Lets the control task forget it too.
        self.control.command(id, address, Command::Leave { received: Some(0) });
        Ok(())
    }
}

/// For a read whose queue pair could not be destroyed, and which may yet write.
fn give_up_memory(operation: &mut Operation) {
    match operation.buffer.take() {
        Some(buffer) => mem::forget(buffer),
        None => device_out_of_control(),
    }
}

/// Returning would let the device write memory that the caller is about to reuse.
pub(super) fn device_out_of_control() -> ! {
    eprintln!("eagerlink: a queue pair that is writing the caller's memory cannot be destroyed");
    std::process::abort()
}
