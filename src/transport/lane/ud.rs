//! Reliable UD to one peer, over the queue pair that its rail shares among all.
//!
//! A datagram that finds no receive is lost. So the rail posts receives for each peer's window, as
//! far as locked memory allows. A few peers have a wide window, and the others a narrow one.

use super::{DatagramHeader, Reliable, Share, reliable::WINDOW};
use crate::{
    transport::{
        rail::{Destination, Lease, MAX_PEERS, Port, Rail},
        wire::{Header, Incoming, Outgoing, PACKET_ROOM, Signal, Violation},
    },
    verbs::raw::Time,
};

/// Up to this many senders wait no longer for an acknowledgement than one does.
const FEW_SENDERS: usize = 32;

/// What a lane has of its rail while the peer may send on it.
struct Holdings {
    receives: Lease,
    wide_window: Option<Lease>,
    _place: Option<Lease>,
}

pub struct UdLane {
    reliable: Reliable,
    to: Destination,
    remote_slot: u32,
    mtu: usize,
    rail: usize,
    /// The packet that is being processed, or nothing.
    packet: Vec<u8>,
    holdings: Option<Holdings>,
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
        Box::new(Self { reliable, to, remote_slot, mtu, rail, packet: Vec::new(), holdings: None })
    }

    pub fn reliable(&self) -> &Reliable {
        &self.reliable
    }

    pub fn reliable_mut(&mut self) -> &mut Reliable {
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

    /// Puts a signal behind all that was sent, whatever the window. It goes with the next flush.
    pub fn queue(&mut self, signal: Signal) {
        let packet = Outgoing::signal(&signal);
        self.reliable.force([&[], Header::default().fill(&packet, packet.word())]);
    }

    pub(super) fn has_room_for(&mut self, rail: &mut Rail, packets: usize) -> bool {
        let fragments = packets.saturating_mul(self.reliable.fragments(PACKET_ROOM));
        // At the least MTU one packet has more fragments than any window.
        (packets == 1 || fragments <= self.reliable.window())
            && self.reliable.has_room_for(fragments)
            && rail.has_room_for_datagrams(fragments, self.mtu)
    }

    /// Sends the fragments and the acknowledgement that are due.
    pub fn flush(&mut self, rail: &mut Rail) {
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
        !self.packet.is_empty() || self.reliable.has_fragment()
    }

    pub(super) fn consume(&mut self) {
        self.packet.clear();
    }

    /// Notices losses. Returns when to call again.
    pub(super) fn tick(&mut self, now: Time) -> Time {
        self.reliable.tick(now)
    }
}

/// Its share of the rail's receives. On `shm` datagrams wait in memory that is there anyway.
impl UdLane {
    /// The peer is going to send on it.
    pub fn take_up(&mut self, port: &Port) {
        if self.holdings.is_none() && !port.is_mapped() {
            let mut receives = port.datagram_receives.empty_lease();
            // Without them more is lost, and sent again.
            let _ = port.datagram_receives.back(&mut receives, self.reliable.narrow_window());
            let _place = port.datagram_peers.lease(1);
            self.holdings = Some(Holdings { receives, wide_window: None, _place });
            self.widen(port);
            self.review_share(port);
        }
    }

    /// The peer sends on a connection.
    pub fn lay_down(&mut self, port: &Port) {
        self.holdings = None;
        self.review_share(port);
    }

    /// Returns whether the peer has a wide window now.
    pub fn widen(&mut self, port: &Port) -> bool {
        let Some(Holdings { receives, wide_window: wide @ None, .. }) = &mut self.holdings else {
            return true;
        };
        *wide = port.wide_windows.lease(1);
        if wide.is_some() {
            let _ = port.datagram_receives.back(receives, WINDOW - self.reliable.narrow_window());
        }
        wide.is_some()
    }

    /// Takes a wide window from an idle peer, which the next flush tells. Returns whether it had one.
    pub fn narrow(&mut self, port: &Port) -> bool {
        let Some(holdings) = self.holdings.as_mut().filter(|it| it.wide_window.is_some()) else {
            return false;
        };
        holdings.wide_window = None;
        holdings.receives.shrink(WINDOW - self.reliable.narrow_window());
        self.review_share(port);
        self.reliable.announce();
        true
    }

    pub fn review_share(&mut self, port: &Port) {
        let is_wide = self.holdings.as_ref().is_some_and(|it| it.wide_window.is_some());
        let senders = (MAX_PEERS - port.datagram_peers.left()).div_ceil(FEW_SENDERS);
        let crowd = (senders.next_power_of_two().ilog2() as u8).min(Share::MOST_CROWD);
        self.reliable.set_share(Share { is_narrow: !is_wide && !port.is_mapped(), crowd });
    }
}
