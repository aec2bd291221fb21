//! Reliable UD to one peer, over the queue pair that its rail shares among all.

use super::{DatagramHeader, Reliable, reliable::WINDOW};
use crate::{
    transport::{
        rail::{Destination, Rail},
        wire::{Header, Incoming, Outgoing, PACKET_ROOM, Violation},
    },
    verbs::raw::Time,
};

pub struct UdLane {
    reliable: Reliable,
    to: Destination,
    remote_slot: u32,
    mtu: usize,
    rail: usize,
    /// The packet that is being processed, or nothing.
    packet: Vec<u8>,
}

impl UdLane {
    pub fn new(
        rail: usize,
        to: Destination,
        remote_slot: u32,
        token: u64,
        mtu: usize,
    ) -> Box<Self> {
        let reliable = Reliable::new(token, mtu, remote_slot);
        Box::new(Self { reliable, to, remote_slot, mtu, rail, packet: Vec::new() })
    }

    pub fn reliable(&self) -> &Reliable {
        &self.reliable
    }

    pub(super) fn reliable_mut(&mut self) -> &mut Reliable {
        &mut self.reliable
    }

    /// What is taken goes out at once, since its send is about to be called complete.
    #[inline(never)]
    pub(super) fn send(&mut self, rails: &mut [Rail], packet: Outgoing<'_>) -> bool {
        let (rail, len) = (&mut rails[self.rail], packet.wire_len());
        let longest = self.mtu.min(len + DatagramHeader::LEN);
        let taken = rail.has_room_for_datagrams(self.reliable.fragments(len), longest)
            && self
                .reliable
                .push([packet.payload(), Header::default().fill(&packet, packet.word())]);
        self.flush(rail);
        taken
    }

    pub(super) fn has_room_for(&mut self, rail: &mut Rail, packets: usize) -> bool {
        let fragments = packets.saturating_mul(self.reliable.fragments(PACKET_ROOM));
        fragments <= WINDOW
            && self.reliable.has_room_for(fragments)
            && rail.has_room_for_datagrams(fragments, self.mtu)
    }

    /// Sends the fragments and the acknowledgement that are due.
    pub(super) fn flush(&mut self, rail: &mut Rail) {
        self.reliable.transmit(|header, fragment| {
            rail.send_datagram(&self.to, self.remote_slot, &[&header.encode(), fragment])
        });
    }

    /// `None` means that the datagram is not of this lane.
    pub fn arrive(&mut self, datagram: &[u8]) -> Option<Result<(), Violation>> {
        let (header, fragment) = DatagramHeader::decode(datagram)?;
        (header.token == self.reliable.token()).then(|| self.reliable.receive(&header, fragment))
    }

    pub(super) fn peek(&mut self) -> Result<Option<Incoming<'_>>, Violation> {
        if self.packet.is_empty() && !self.reliable.take_packet(&mut self.packet)? {
            return Ok(None);
        }
        Ok(Some(Incoming::parse(&self.packet)?.with_throttle(self.reliable.peer_throttle())))
    }

    /// Whether a packet was left where it is.
    pub(super) fn has_packet(&self) -> bool {
        !self.packet.is_empty()
    }

    pub(super) fn consume(&mut self) {
        self.packet.clear();
    }

    /// Notices losses. Returns when to call again.
    pub(super) fn tick(&mut self, now: Time) -> Time {
        self.reliable.tick(now).1
    }
}
