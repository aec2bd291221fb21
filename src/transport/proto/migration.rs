//! Moving a peer from UD to an RC connection when it is busy, and back when another needs that.
//!
//! A peer keeps its UD lane for life, so that lane's numbering never starts over. Each end moves by
//! itself: it sends [`Signal::Moved`] as its last packet on the old lane, and goes on at once on the
//! new one. Its peer reads the old lane up to that packet, and then the new one. So order holds, and
//! no send waits for the other end, which may be computing or stopped.
//!
//! A connection is destroyed once both ends have said [`Signal::Vacated`]: neither has a request
//! outstanding on it then, which the other's going could fail.

use crate::transport::{
    lane::{Lane, RcLane},
    peer::Peer,
    rail::Rail,
    wire::{Signal, Violation},
};

/// A peer on UD is busy once this many fragments have passed in [`BUSY_PERIODS`] of housekeeping.
const BUSY_FRAGMENTS: u32 = 32;
const BUSY_PERIODS: u32 = 10;
/// Each request for a connection doubles the periods before the next, this many times.
const MOST_DOUBLINGS: u32 = 8;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Settled,
    /// The standby is a new connection, on which the peer may not be ready yet.
    Offered,
    /// We have moved, and read the old lane until the peer has.
    Ahead,
    /// The peer has moved, and we have yet to.
    Behind,
    /// Both have. Some of what we sent on the old lane is not acknowledged.
    Draining,
    /// We are done with the connection, and wait for the peer to be.
    Vacated,
}

#[derive(Default)]
pub struct Migration {
    stage: Stage,
    peer_has_vacated: bool,
    /// That of the last handshake.
    generation: u32,
    requests: u32,
    /// Periods until it may ask again.
    pause: u32,
    /// The count of fragments at the start of this measurement, and the periods since.
    mark: (u32, u32),
    /// All that had passed at the last housekeeping, and the periods since that has changed.
    idleness: (u64, u32),
}

/// The move.
impl Migration {
    #[inline(always)]
    pub fn is_moving(&self) -> bool {
        self.stage != Stage::Settled
    }

    /// Takes the outcome of a handshake at this end. The peer has no use for an earlier connection
    /// then, so that goes.
    pub fn on_offer(
        &mut self,
        peer: &mut Peer,
        rail: &mut Rail,
        generation: u32,
        lane: Option<Box<RcLane>>,
    ) -> Result<(), Violation> {
        self.generation = generation;
        if peer.lane.as_ud().is_none()
            || !matches!(self.stage, Stage::Settled | Stage::Offered | Stage::Vacated)
        {
            return Err("a hello for a second connection");
        }
        self.drop_connection(peer, rail);
        if let Some(lane) = lane {
            (peer.standby, self.stage) = (Lane::Rc(lane), Stage::Offered);
        }
        Ok(())
    }

    /// The peer's end of that handshake is ready, with a connection or without.
    pub fn on_ready(&mut self, peer: &mut Peer, rail: &mut Rail, is_connected: bool) {
        match self.stage {
            Stage::Offered if is_connected => self.enter_connection(peer, Stage::Ahead),
            Stage::Offered => self.drop_connection(peer, rail),
            _ => {}
        }
    }

    pub fn on_moved(&mut self, peer: &mut Peer) -> Result<(), Violation> {
        match self.stage {
            Stage::Ahead => self.stage = Stage::Draining,
            Stage::Offered => {
                self.stage = Stage::Behind;
                // At once, so that a long message right behind this packet can be read.
                self.enter_connection(peer, Stage::Draining);
            }
            Stage::Settled | Stage::Draining if peer.lane.as_rc().is_some() => {
                self.stage = Stage::Behind
            }
            _ => return Err("a move to a lane that it does not have"),
        }
        peer.read_other_lane();
        Ok(())
    }

    /// It may come late, when a new handshake has already shown as much.
    pub fn on_vacated(&mut self, peer: &Peer) {
        self.peer_has_vacated = peer.standby.as_rc().is_some()
            && matches!(self.stage, Stage::Draining | Stage::Vacated);
    }

    fn enter_connection(&mut self, peer: &mut Peer, next: Stage) {
        if peer.is_open() {
            peer.lane.ud().into_iter().for_each(|lane| lane.queue(Signal::Moved));
            peer.send_on_other_lane();
            (self.stage, self.requests, self.idleness.1) = (next, 0, 0);
        }
    }

    /// Returns false if there is no room just now. No read on the connection may be due.
    pub fn leave_connection(&mut self, peer: &mut Peer, rail: &mut Rail) -> bool {
        let is_open = peer.is_open();
        let lane = peer.lane.rc().filter(|lane| is_open && lane.queue().has_room_for(2));
        // It takes the receive that is set aside for a goodbye, which will now go by UD.
        if !lane.is_some_and(|lane| lane.send_reserved(rail, Signal::Moved)) {
            return false;
        }
        peer.lane.rc().into_iter().for_each(|lane| lane.queue_mut().request_completion());
        peer.send_on_other_lane();
        peer.lane.ud().into_iter().for_each(|lane| lane.take_up(rail.port()));
        self.stage = if self.stage == Stage::Behind { Stage::Draining } else { Stage::Ahead };
        true
    }

    /// Whether the peer has left the connection, and this end has not.
    pub fn is_behind(&self) -> bool {
        self.stage == Stage::Behind
    }

    /// Ends a move that both have made. Returns true when the device has just finished with the
    /// connection, so that all else that belongs to it can go.
    pub fn advance(&mut self, peer: &mut Peer, rail: &mut Rail) -> bool {
        let (is_open, mut has_drained) = (peer.is_open(), false);
        match (self.stage, &mut peer.standby, &mut peer.lane) {
            (Stage::Draining, Lane::Ud(old), _) if old.reliable().is_acknowledged() => {
                old.lay_down(rail.port());
                self.stage = Stage::Settled;
            }
            (Stage::Draining, Lane::Rc(old), Lane::Ud(new))
                if old.queue().is_drained() && is_open =>
            {
                new.queue(Signal::Vacated);
                (self.stage, has_drained) = (Stage::Vacated, true);
            }
            _ => {}
        }
        peer.standby.ud().into_iter().for_each(|lane| lane.flush(rail));
        has_drained
    }

    /// Call after [`Migration::advance`].
    pub fn finish(&mut self, peer: &mut Peer, rail: &mut Rail) {
        if self.stage == Stage::Vacated && self.peer_has_vacated {
            self.drop_connection(peer, rail);
        }
    }

    fn drop_connection(&mut self, peer: &mut Peer, rail: &mut Rail) {
        peer.drop_standby(rail);
        (self.stage, self.peer_has_vacated) = (Stage::Settled, false);
    }
}

/// Who should move.
impl Migration {
    pub fn is_busy(&self, peer: &Peer) -> bool {
        let fragments = peer.lane.as_ud().map(|lane| lane.reliable().traffic());
        fragments.is_some_and(|it| it.wrapping_sub(self.mark.0) >= BUSY_FRAGMENTS)
    }

    pub fn wants_connection(&self, peer: &Peer) -> bool {
        self.pause == 0 && !self.is_moving() && peer.is_open() && self.is_busy(peer)
    }

    /// Returns the generation of the handshake to ask for.
    pub fn request(&mut self) -> u32 {
        self.pause = 1 << self.requests;
        self.requests = MOST_DOUBLINGS.min(self.requests + 1);
        self.generation.saturating_add(1)
    }

    /// Periods of housekeeping in which nothing has passed.
    pub fn idle_periods(&self) -> u32 {
        self.idleness.1
    }

    /// Counts a period of housekeeping.
    pub fn keep_house(&mut self, peer: &Peer) {
        let fragments = peer.datagrams().map_or(0, |lane| lane.reliable().traffic());
        let messages = peer.counters.messages_sent() + peer.counters.messages_received();
        let (traffic, (before, periods)) = (messages + u64::from(fragments), self.idleness);
        self.idleness = (traffic, if traffic == before { periods.saturating_add(1) } else { 0 });
        self.pause = self.pause.saturating_sub(1);
        self.mark.1 += 1;
        if self.mark.1 > BUSY_PERIODS || peer.lane.as_ud().is_none() {
            self.mark = (fragments, 0);
        }
    }
}
