//! Who has a ring or a wide window: granting to busy peers, suspending, and taking back from idle
//! ones.

use std::time::Duration;

use super::Engine;
use crate::{
    transport::{
        credits::BASE_WINDOW,
        peer::Link,
        ring::{RingReader, RingState, RingWriter},
        wire::{Signal, Violation},
    },
    verbs::raw::Time,
};

const HOUSEKEEPING_PERIOD: Duration = Duration::from_millis(100);
/// Periods without a packet after which a ring is taken back although nobody else wants it.
const IDLE_PERIODS: u32 = 10;
/// Flow-control signals that may wait for one peer. An honest one causes a handful.
const MOST_ANSWERS: usize = 128;

impl Engine {
    /// Counts a channel packet, and gives its sender a ring once there have been enough.
    #[inline]
    pub(super) fn consider_ring(&mut self, slot: u32) {
        let peer = &mut self.peers[slot];
        let threshold = self.rails[peer.rail].ring_threshold;
        let Some(connection) = peer.connection().filter(|connection| connection.may_have_ring)
        else {
            return;
        };
        connection.channel_packets += 1;
        if connection.channel_packets >= threshold {
            connection.channel_packets = 0;
            self.grant_ring(slot);
        }
    }

    #[cold]
    fn grant_ring(&mut self, slot: u32) {
        let peer = &mut self.peers[slot];
        let (id, rail) = (peer.id, &mut self.rails[peer.rail]);
        let Some(connection) = peer.connection() else { return };
        let settings = rail.port.device.settings();
        let signal = match &mut connection.reader {
            Some(reader) if reader.state == RingState::Suspended => {
                reader.state = RingState::Active;
                Signal::RingResume
            }
            Some(reader) if reader.state == RingState::Declined => {
                reader.state = RingState::Active;
                reader.offer()
            }
            Some(_) => return,
            None if rail.rings >= settings.max_eager_rdma() => return rail.ring_wanted = true,
            None => {
                match RingReader::new(rail.device(), settings.eager_rdma_num() as u8) {
                    Ok(reader) => {
                        tracing::debug!(peer = %id, "granting an eager ring");
                        rail.rings += 1;
                        connection.credits.set_ring(Some(reader.slots));
                        connection.reader.insert(reader).offer()
                    }
                    Err(error) => {
                        // Housekeeping allows another try.
                        (connection.may_have_ring, rail.ring_wanted) = (false, true);
                        return tracing::debug!(peer = %id, %error, "no eager ring for now");
                    }
                }
            }
        };
        self.rings.push(slot);
        self.signal(slot, signal);
    }

    pub(super) fn on_flow_signal(&mut self, slot: u32, signal: Signal) -> Result<(), Violation> {
        let answers = self.peers[slot].signals.iter().filter(|it| !it.concerns_a_message());
        if answers.count() >= MOST_ANSWERS {
            return Err("more questions than it takes answers to");
        }
        let connection =
            self.peers[slot].connection().ok_or("flow control without a connection")?;
        let answer = match signal {
            Signal::RingOffer { .. } if connection.writer.exists() => return Err("a second ring"),
            Signal::RingOffer { ring, slots } => (!connection
                .adopt_ring(RingWriter::offered(ring, slots)?))
            .then_some(Signal::RingDecline),
            Signal::RingSuspend => connection.writer.suspend().then_some(Signal::RingSuspended),
            Signal::RingResume if !connection.writer.exists() => Some(Signal::RingDecline),
            Signal::RingResume => {
                connection.writer.activate(connection.queue.inline);
                None
            }
            Signal::RingRevoke => {
                connection.give_up_ring();
                None
            }
            Signal::RingSuspended | Signal::RingDecline => {
                let reader =
                    connection.reader.as_mut().ok_or("news of a ring that it does not have")?;
                let declined = signal == Signal::RingDecline;
                reader.state = if declined { RingState::Declined } else { RingState::Suspended };
                // Housekeeping allows another offer.
                connection.may_have_ring &= !declined;
                connection.channel_packets = 0;
                self.rings.retain(|&polled| polled != slot);
                None
            }
            Signal::Shrink => {
                Some(Signal::Release { credits: connection.credits.surrender().into() })
            }
            Signal::Release { credits } => connection.narrow(credits).map(|()| None)?,
            _ => return Err("a packet of an unknown kind"),
        };
        answer.into_iter().for_each(|answer| self.signal(slot, answer));
        Ok(())
    }

    /// Asks the sender to stop writing to its ring. The ring is polled until it confirms.
    pub(super) fn suspend_ring(&mut self, slot: u32) {
        let reader =
            self.peers[slot].connection().and_then(|connection| connection.reader.as_mut());
        if let Some(reader) = reader.filter(|reader| reader.state == RingState::Active) {
            reader.state = RingState::Suspending;
            self.signal(slot, Signal::RingSuspend);
        }
    }

    /// Takes back what idle peers hold, if a period has passed.
    #[cold]
    pub(super) fn keep_house(&mut self, now: Time) {
        if now < self.next_housekeeping {
            return;
        }
        self.next_housekeeping = now + HOUSEKEEPING_PERIOD;
        for slot in self.peers.slots() {
            let Some(peer) = self.peers.at(slot).filter(|peer| peer.fault.is_none()) else {
                continue;
            };
            let rail = &mut self.rails[peer.rail];
            let connection = match &mut peer.link {
                Link::Rc(connection) => connection,
                Link::Ud(link) if !peer.timed => {
                    link.reliable.trim();
                    continue;
                }
                _ => continue,
            };
            connection.may_have_ring = peer.gate.as_ref().is_some_and(|gate| gate.is_open());
            let traffic = peer.counters.messages_received() + connection.data_packets;
            let (before, periods) = connection.idleness;
            let periods = if traffic == before { periods.saturating_add(1) } else { 0 };
            connection.idleness = (traffic, periods);
            let shrink =
                periods > 0 && rail.window_wanted && connection.credits.window > BASE_WINDOW;
            let shrink = shrink && connection.receives.is_shared() && peer.signals.is_empty();
            if periods >= if rail.ring_wanted { 1 } else { IDLE_PERIODS } {
                if connection.reader.take_if(|reader| !reader.state.is_written()).is_some() {
                    tracing::debug!(peer = %peer.id, "reclaiming an idle ring");
                    connection.credits.set_ring(None);
                    rail.rings -= 1;
                    self.signal(slot, Signal::RingRevoke);
                }
                self.suspend_ring(slot);
            }
            if shrink {
                self.signal(slot, Signal::Shrink);
            }
        }
        for rail in &mut self.rails {
            (rail.ring_wanted, rail.window_wanted, rail.buffers.stunted) = (false, false, false);
        }
    }
}
