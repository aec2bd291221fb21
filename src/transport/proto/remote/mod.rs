//! A peer with the state of every protocol, and what follows from all of them together.

mod ending;
mod receiving;
mod sending;

use super::{
    close::Close,
    flood::{Finder, Limiter},
    migration::Migration,
    rendezvous::{Chooser, Receiver, Sender},
    ring_grant::RingGrant,
    rma::{Access, Rma},
};
use crate::transport::{
    control::WindowWay,
    memory::MAX_RAILS,
    op::{Op, OpId, State},
    peer::{Counters, Peer},
    wire::{Match, Throttle},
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
    pub window_route: WindowRoute,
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

/// What is known of the adapters that reach a peer's windows.
#[derive(Clone, Copy)]
pub enum WindowRoute {
    Unknown,
    /// The control task has been asked.
    Sought,
    Found(WindowWay),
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
            window_route: WindowRoute::Unknown,
            sender: Sender::default(),
            chooser: Chooser::new(leads),
            finder: Finder::default(),
            rma: Default::default(),
            backlog_goes_first: false,
            is_abandoned: false,
            unmatched: None,
        }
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
