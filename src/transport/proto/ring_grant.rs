//! Who has a ring or a wide window: granting to busy peers, suspending, and taking back.
//!
//! A ring write wakes nobody, and every ring that may be written must be polled. So the reader asks
//! the writer to suspend before it sleeps, and when the ring is idle. The writer resumes by itself,
//! with a packet on the channel, once it is busy again or short of credits there.
#![allow(unsafe_code)]

use crate::transport::{
    peer::Peer,
    rail::Port,
    wire::{Signal, Violation},
};

/// Periods of housekeeping without a packet, after which a ring is suspended.
const IDLE_PERIODS: u32 = 10;
/// Answers that may wait for one peer. An honest one causes a handful.
const MOST_ANSWERS: u32 = 128;

#[derive(Default)]
pub struct RingGrant {
    is_suspending: bool,
    is_revoking: bool,
    is_shrinking: bool,

    /// The ring is freed when no packet of it is in use.
    is_released: bool,
    /// The lane's traffic at the last housekeeping, and how many have passed without any.
    idleness: (u16, u32),
    /// Answers that were queued since the peer last had no signal waiting.
    answers: u32,
}

/// What other peers of a rail have gone without.
#[derive(Clone, Copy, Default)]
pub struct Demand {
    pub ring: bool,
    pub window: bool,
}

impl RingGrant {
    /// Lets a peer without a ring earn one, if its gate is open.
    pub fn allow(peer: &mut Peer, port: &Port) {
        let is_open = peer.gate().is_some_and(|gate| gate.is_open());
        if let Some(lane) = peer.connection_mut().filter(|lane| is_open && !lane.has_ring()) {
            lane.offer_ring_after(port.device.settings().eager_rdma_threshold());
        }
    }

    /// Frees a ring that was released, and offers one to a peer that has earned it.
    ///
    /// # Safety
    /// No packet of the lane is in use.
    pub unsafe fn advance(&mut self, peer: &mut Peer, port: &Port) {
        let id = peer.id();
        let Some(lane) = peer.lane.rc() else { return };
        if self.is_released {
            // SAFETY: the caller's contract.
            unsafe { lane.free_ring() };
            (self.is_suspending, self.is_revoking, self.is_released) = (false, false, false);
        }
        // Whatever comes of it, housekeeping allows the next try.
        if lane.take_earned_ring()
            && let Some(under_cap) = port.rings.lease(1)
        {
            match lane.create_ring(port, under_cap) {
                Ok(offer) => peer.signal(offer),
                Err(error) => {
                    port.rings.note_demand();
                    tracing::debug!(peer = %id, %error, "no eager ring for now");
                }
            }
        }
    }

    pub fn on_signal(&mut self, peer: &mut Peer, signal: Signal) -> Result<(), Violation> {
        if peer.signals().is_empty() {
            self.answers = 0;
        }
        let lane = peer.connection_mut().ok_or("flow control without a connection")?;
        let answer = match signal {
            Signal::RingOffer { ring, cells, patience } => {
                (!lane.adopt_ring(ring, cells, patience)?).then_some(Signal::RingReleased)
            }
            Signal::RingSuspend => Some(Signal::RingSuspended),
            Signal::RingRevoke => lane.release_ring().then_some(Signal::RingReleased),
            Signal::RingResume | Signal::RingSuspended | Signal::RingReleased => {
                lane.set_ring_written(signal == Signal::RingResume && !self.is_released)?;
                self.is_suspending = false;
                self.is_released |= signal == Signal::RingReleased;
                None
            }
            Signal::Shrink => Some(Signal::Release { credits: lane.surrender_credits().into() }),
            Signal::Release { credits } => {
                self.is_shrinking = false;
                lane.narrow(credits).map(|()| None)?
            }
            _ => return Err("a packet of an unknown kind"),
        };
        // An end that has left the connection has no way to answer, and no need.
        let answer = answer.filter(|_| peer.lane.as_rc().is_some());
        self.answers += u32::from(answer.is_some());
        answer.into_iter().for_each(|answer| peer.signal(answer));
        if self.answers > MOST_ANSWERS {
            Err("more questions than it takes answers to")
        } else {
            Ok(())
        }
    }

    /// Asks the writer to go back to the channel. The ring is polled until it confirms.
    pub fn suspend(&mut self, peer: &mut Peer) {
        let is_written = peer.lane.as_rc().is_some_and(|lane| lane.ring_is_written());
        if is_written && !self.is_revoking && !std::mem::replace(&mut self.is_suspending, true) {
            peer.signal(Signal::RingSuspend);
        }
    }

    /// Takes back what an idle peer holds and another wants.
    pub fn keep_house(&mut self, peer: &mut Peer, port: &Port, demand: Demand) {
        Self::allow(peer, port);
        let Some(lane) = peer.lane.as_rc() else { return };
        let (before, periods) = self.idleness;
        let periods = if lane.traffic() == before { periods.saturating_add(1) } else { 0 };
        self.idleness = (lane.traffic(), periods);
        let (has_ring, is_wide) = (lane.has_ring(), lane.is_wide());
        if periods > 0
            && demand.window
            && is_wide
            && !std::mem::replace(&mut self.is_shrinking, true)
        {
            peer.signal(Signal::Shrink);
        }
        if periods > 0 && demand.ring && has_ring && !std::mem::replace(&mut self.is_revoking, true)
        {
            tracing::debug!(peer = %peer.id(), "reclaiming an idle ring");
            peer.signal(Signal::RingRevoke);
        }
        if periods >= IDLE_PERIODS {
            self.suspend(peer);
        }
    }
}
