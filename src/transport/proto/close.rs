//! Leaving a peer: finishing what was started, saying goodbye, and hearing that all has arrived.
//!
//! On RC the goodbye is the lane's last packet, so it cannot be lost or overtake a message. The
//! control tasks then exchange one that also carries the count sent, for the ends that make no calls
//! and the lanes that did not get that far.

use crate::transport::{
    peer::{Fault, Life, Peer},
    rail::Rail,
    wire::Signal,
};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Close {
    #[default]
    NotAsked,
    /// What is under way is to end first.
    Finishing,
    /// Only what has completed is to arrive.
    Abandoning,
    /// The device has yet to complete the request at this position, on RC.
    Confirming(Option<u32>),
    /// The time is up, and the peer was asked for its count.
    Asking,
}

impl Close {
    /// Says goodbye once nothing else is to be sent. `is_busy` says that operations are under way.
    pub fn advance(&mut self, peer: &mut Peer, rail: &mut Rail, is_busy: bool) {
        let is_due = match self {
            Self::Finishing => !is_busy && peer.backlog().is_empty(),
            Self::Abandoning => true,
            Self::NotAsked | Self::Confirming(_) | Self::Asking => false,
        };
        // Flow control is of no use any more, and must not wait for a peer that is computing.
        if !is_due || peer.is_open() && peer.signals().iter().any(Signal::concerns_a_message) {
            return;
        }
        let (received, is_open) = (peer.counters.messages_received(), peer.is_open());
        let mut position = None;
        if let Some(lane) = peer.lane.rc().filter(|_| is_open) {
            // The completion that frees a slot brings us back.
            if !lane.queue().has_room_for(2) {
                return;
            }
            lane.queue_mut().request_completion();
            position = Some(lane.queue().position()).filter(|_| !lane.queue().is_drained());
            lane.send_reserved(rail, Signal::Goodbye { received });
        }
        *self = Self::Confirming(position);
        peer.close();
    }

    /// Whether there is nothing left to wait for on the lane.
    pub fn is_settled(self, peer: &Peer) -> bool {
        match (peer.life(), self) {
            (Life::Failing(_), _) => true,
            (_, Self::Confirming(Some(position))) => {
                peer.lane.as_rc().is_none_or(|lane| lane.queue().has_succeeded(position))
                    && peer.standby.is_confirmed()
            }
            (_, Self::Confirming(None)) => peer.is_confirmed(),
            _ => false,
        }
    }
}

/// The messages that were started to a peer, and those that have come from it.
pub fn counts(peer: &Peer) -> (u64, u64) {
    let sent = peer.counters.messages_sent() + peer.backlog().len() as u64;
    (sent, peer.counters.messages_received())
}

/// Whether a message whose send has completed may not have arrived.
pub fn is_short(peer: &Peer, fault: &Fault) -> bool {
    match fault {
        Fault::Closed { received, .. } => *received < peer.counters.messages_sent(),
        Fault::Dismissed => !peer.is_confirmed(),
        _ => !peer.is_confirmed() || peer.connection().is_some_and(|it| it.has_unread_stores()),
    }
}

/// A close whose count is not reached is a failure. `cut` messages have come only in part.
pub fn verdict(peer: &Peer, fault: Fault, cut: u64) -> Fault {
    let Fault::Closed { sent, .. } = fault else { return fault };
    match sent.saturating_sub(peer.counters.messages_received()).saturating_add(cut) {
        0 => fault,
        missing => Fault::Short(missing),
    }
}
