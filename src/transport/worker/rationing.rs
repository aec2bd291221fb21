//! Giving what there is too little of for all peers to those that need it: connections, wide UD
//! windows and liveness probes.

use std::cmp::Reverse;

use super::{Entry, Worker};
use crate::transport::{control::Command, memory::MAX_RAILS, proto::Remote};

/// Periods of housekeeping without a message, after which a connection can be taken back.
const IDLE_PERIODS: u32 = 5;
/// In one period, on one rail. Each costs a millisecond or so of system calls.
const MOST_MOVES: usize = 8;
/// A turn in which a peer lacks a connection counts as this many, which brings on housekeeping.
const WANTING_TURN: u32 = 64;

impl Worker {
    /// Asks for a connection to a peer that has become busy, if one is free.
    pub(super) fn connect_if_busy(&mut self, slot: u32) {
        let Some(Entry { remote, .. }) = self.peers.at(slot) else { return };
        let Remote { peer, migration, .. } = remote;
        if !migration.wants_connection(peer) {
            return;
        }
        if self.rails[peer.rail()].port().connections.left() != 0 {
            self.control.command(peer.id(), peer.address(), Command::Upgrade(migration.request()));
        } else {
            self.turns |= WANTING_TURN - 1;
        }
    }

    /// Takes back from idle peers what busy ones on UD lack.
    pub(super) fn ration(&mut self) {
        let (mut wanting, mut lack_windows) = ([0usize; MAX_RAILS], [false; MAX_RAILS]);
        for slot in self.peers.slots() {
            let Some(Entry { remote, .. }) = self.peers.at(slot) else { continue };
            let Remote { peer, migration, .. } = remote;
            let (rail, is_busy) = (peer.rail(), migration.is_busy(peer));
            let wants_connection = migration.wants_connection(peer);
            migration.keep_house(peer);
            let (port, is_active) = (self.rails[rail].port(), migration.idle_periods() == 0);
            wanting[rail] += usize::from(wants_connection && is_active);
            if let Some(lane) = peer.lane.ud() {
                lack_windows[rail] |= is_busy && is_active && !lane.widen(port);
                lane.review_share(port);
            }
        }
        for rail in 0..self.rails.len() {
            if lack_windows[rail] {
                self.narrow_windows(rail);
            }
            let lacking = wanting[rail].saturating_sub(self.rails[rail].port().connections.left());
            if lacking != 0 {
                self.free_connections(rail, lacking.min(MOST_MOVES));
            }
        }
    }

    /// The peers on a rail that have been idle for that many periods, longest first.
    fn idle_peers(&self, rail: usize, periods: u32) -> Vec<u32> {
        let is_idle =
            |it: &&Remote| it.peer.rail() == rail && it.migration.idle_periods() >= periods;
        let mut idle: Vec<_> = self.peers.iter().filter(is_idle).collect();
        idle.sort_by_key(|remote| Reverse(remote.migration.idle_periods()));
        idle.into_iter().map(|remote| remote.peer.id().slot()).collect()
    }

    fn narrow_windows(&mut self, rail: usize) {
        for slot in self.idle_peers(rail, 1) {
            let lane = self.peers.at(slot).and_then(|entry| entry.remote.peer.lane.ud());
            if lane.is_some_and(|lane| lane.narrow(self.rails[rail].port())) {
                self.peers.wake(slot);
            }
        }
    }

    /// One that does not answer keeps its connection, and the next period takes another's.
    fn free_connections(&mut self, rail: usize, mut count: usize) {
        for slot in self.idle_peers(rail, IDLE_PERIODS) {
            let Some(Entry { remote, .. }) = self.peers.at(slot) else { continue };
            if count != 0 && remote.give_up_connection(&mut self.rails[rail]) {
                tracing::debug!(peer = %remote.peer.id(), "taking back an idle connection");
                count -= 1;
            }
            if remote.migration.is_moving() {
                self.control.command(remote.peer.id(), remote.peer.address(), Command::Prompt);
                self.peers.wake(slot);
            }
        }
    }

    /// Tells the control task which peers something waits for. It probes the others seldom.
    pub(super) fn report_awaited(&mut self) {
        for id in self.matching.posted.peers(&self.matching.ops) {
            self.peers.get(id).into_iter().for_each(|entry| entry.is_awaited = true);
        }
        for slot in self.peers.slots() {
            let Some(Entry { remote, is_awaited, .. }) = self.peers.at(slot) else { continue };
            if std::mem::take(is_awaited) || remote.is_awaited() {
                self.control.command(remote.peer.id(), remote.peer.address(), Command::Watch);
            }
        }
    }
}
