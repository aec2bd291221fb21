//! Reliable, ordered packets over datagrams that can be lost, doubled or reordered.
//!
//! A packet is cut into fragments. Each datagram acknowledges, cumulatively and selectively, what
//! came the other way. A hole behind an acknowledged fragment is resent at once. Silence resends
//! the first and the last fragment, with back-off and without end: whether the peer lives is for
//! the liveness probes to say, since it may only be computing.

use std::{collections::VecDeque, mem, time::Duration};

use super::Jitter;
use crate::{
    transport::wire::{PACKET_ROOM, Reader, Throttle, Violation},
    verbs::raw::{NEVER, Time},
};

/// Fragments in flight, one for each bit of a selective acknowledgement.
pub const WINDOW: usize = 32;
/// As many as an RC connection's least credits.
const NARROW_WINDOW: usize = 4;
const FIRST_TIMEOUT: Duration = Duration::from_millis(4);
const LONGEST_TIMEOUT: Duration = Duration::from_millis(256);

const FRAGMENT: u32 = 1;
const LAST: u32 = 2;
/// The other bits are the sender's news: two for its throttle, four for the share, and a count of
/// their changes, so that a late datagram cannot bring old news back.
const THROTTLE: u32 = 4;
const SHARE: u32 = 16;
const CHANGE: u32 = 256;

/// What a receiver can spare for one of its senders.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Share {
    /// The sender keeps to [`Reliable::narrow_window`].
    pub is_narrow: bool,
    /// How many times the sender doubles its first timeout, since it may be queued behind many.
    pub crowd: u8,
}

impl Share {
    pub const BITS: u32 = 4;
    pub const MOST_CROWD: u8 = 7;

    pub fn to_bits(self) -> u8 {
        self.crowd << 1 | u8::from(self.is_narrow)
    }

    /// Reads the low four.
    pub fn from_bits(bits: u8) -> Self {
        Self { is_narrow: bits & 1 != 0, crowd: bits >> 1 & Self::MOST_CROWD }
    }
}

/// What starts every datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DatagramHeader {
    /// Known only to the two ends.
    pub token: u64,
    sequence: u32,
    /// Everything before this has arrived.
    ack: u32,
    /// Bit `n` says that fragment `ack + n` has arrived.
    selective: u32,
    bits: u32,
}

impl DatagramHeader {
    pub const LEN: usize = 24;

    pub fn encode(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        let words = [self.sequence, self.ack, self.selective, self.bits].map(u32::to_le_bytes);
        bytes[..8].copy_from_slice(&self.token.to_le_bytes());
        bytes[8..].copy_from_slice(words.as_flattened());
        bytes
    }

    /// The header and the fragment after it.
    pub fn decode(datagram: &[u8]) -> Option<(Self, &[u8])> {
        let mut reader = Reader(datagram);
        let (token, sequence, ack) = (reader.u64()?, reader.u32()?, reader.u32()?);
        let (selective, bits) = (reader.u32()?, reader.u32()?);
        Some((Self { token, sequence, ack, selective, bits }, reader.0))
    }
}

struct Sent {
    bytes: Vec<u8>,
    last: bool,
    state: SentState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum SentState {
    New,
    InFlight,
    Lost,
    /// Only a timeout sends it again.
    Resent,
    Arrived,
}

pub struct Reliable {
    token: u64,
    fragment_len: usize,
    /// The sequence number of the front of `unacknowledged`.
    base: u32,
    unacknowledged: VecDeque<Sent>,
    /// That many of them may go whatever the window.
    forced: usize,
    timeout: Duration,
    jitter: Jitter,
    /// Set by the first tick after a send, so that sending reads no clock.
    deadline: Option<Time>,
    expected: u32,
    /// Fragments from `expected` on, and whether each ends its packet.
    arrived: VecDeque<Option<(Vec<u8>, bool)>>,
    assembly: Vec<u8>,
    ack_owed: bool,
    spare: Vec<Vec<u8>>,
    news: u32,
    peer_news: u32,
    retransmissions: u64,
}

impl Reliable {
    /// `seed` differs among the peers of the other end.
    pub fn new(token: u64, mtu: usize, seed: u32) -> Self {
        Self {
            token,
            fragment_len: mtu - DatagramHeader::LEN,
            base: 0,
            unacknowledged: VecDeque::new(),
            forced: 0,
            timeout: FIRST_TIMEOUT,
            jitter: Jitter(seed),
            deadline: None,
            expected: 0,
            arrived: VecDeque::new(),
            assembly: Vec::new(),
            ack_owed: false,
            spare: Vec::new(),
            news: 0,
            peer_news: 0,
            retransmissions: 0,
        }
    }

    pub fn token(&self) -> u64 {
        self.token
    }

    pub fn retransmissions(&self) -> u64 {
        self.retransmissions
    }

    pub fn set_throttle(&mut self, throttle: Throttle) {
        self.set_news(SHARE - THROTTLE, throttle as u32 * THROTTLE);
    }

    pub fn share(&self) -> Share {
        Share::from_bits((self.news / SHARE) as u8)
    }

    pub fn set_share(&mut self, share: Share) {
        self.set_news(CHANGE - SHARE, u32::from(share.to_bits()) * SHARE);
    }

    fn set_news(&mut self, mask: u32, bits: u32) {
        if self.news & mask != bits {
            self.news = (self.news & !mask | bits).wrapping_add(CHANGE);
        }
    }

    /// Has the news go out even if nothing else does.
    pub fn announce(&mut self) {
        self.ack_owed = true;
    }

    fn peer_share(&self) -> Share {
        Share::from_bits((self.peer_news / SHARE) as u8)
    }

    /// Takes the share that the handshake gave, unless a datagram has brought later news.
    pub fn start_with(&mut self, share: Share) {
        if self.peer_news == 0 {
            self.peer_news = u32::from(share.to_bits()) * SHARE;
        }
    }

    /// It holds the longest packet.
    pub fn narrow_window(&self) -> usize {
        self.fragments(PACKET_ROOM).clamp(NARROW_WINDOW, WINDOW)
    }

    pub fn window(&self) -> usize {
        if self.peer_share().is_narrow { self.narrow_window() } else { WINDOW }
    }

    /// Counts the fragments that have passed both ways, and wraps.
    pub fn traffic(&self) -> u32 {
        self.base.wrapping_add(self.expected)
    }

    /// Whether the fragment whose turn it is has come.
    pub fn has_fragment(&self) -> bool {
        self.arrived.front().is_some_and(Option::is_some)
    }

    pub fn peer_throttle(&self) -> Throttle {
        Throttle::from_bits((self.peer_news / THROTTLE).into())
    }

    pub fn is_acknowledged(&self) -> bool {
        self.unacknowledged.is_empty()
    }

    pub fn fragments(&self, packet_len: usize) -> usize {
        packet_len.div_ceil(self.fragment_len)
    }

    /// A packet of more fragments than the window goes when it is alone.
    pub fn has_room_for(&self, fragments: usize) -> bool {
        self.is_acknowledged() || self.unacknowledged.len() + fragments <= self.window()
    }

    /// Queues the packet that `parts` make up, if there is room. A narrow window takes as many packets
    /// as a connection would, although long ones may then wait here for an acknowledgement.
    pub fn push(&mut self, parts: [&[u8]; 2]) -> bool {
        let fragments = self.fragments(parts[0].len() + parts[1].len());
        let has_room = self.has_room_for(fragments)
            || self.unacknowledged.len() + fragments <= WINDOW
                && self.unacknowledged.iter().filter(|sent| sent.last).count() < NARROW_WINDOW;
        has_room.then(|| self.queue(parts)).is_some()
    }

    /// Queues it whatever the room, and lets all that waits go with it.
    pub fn force(&mut self, parts: [&[u8]; 2]) {
        self.queue(parts);
        self.forced = self.unacknowledged.len().min(WINDOW);
    }

    fn queue(&mut self, mut parts: [&[u8]; 2]) {
        for left in (0..self.fragments(parts[0].len() + parts[1].len())).rev() {
            let mut bytes = self.buffer();
            for part in &mut parts {
                let (taken, rest) = part.split_at(part.len().min(self.fragment_len - bytes.len()));
                bytes.extend_from_slice(taken);
                *part = rest;
            }
            self.unacknowledged.push_back(Sent { bytes, last: left == 0, state: SentState::New });
        }
    }

    /// Offers each datagram that is due to `send`, until that returns false.
    pub fn transmit(&mut self, mut send: impl FnMut(&DatagramHeader, &[u8]) -> bool) {
        let arrived = self.arrived.iter().enumerate().filter(|(_, slot)| slot.is_some());
        let selective = arrived.fold(0, |bits, (at, _)| bits | 1 << at);
        let bits = self.news;
        let bare =
            DatagramHeader { token: self.token, sequence: 0, ack: self.expected, selective, bits };
        let window = self.window().max(self.forced);
        for (at, sent) in (0..).zip(self.unacknowledged.iter_mut().take(window)) {
            let next = match sent.state {
                SentState::New => SentState::InFlight,
                SentState::Lost => SentState::Resent,
                _ => continue,
            };
            let bits = bits | FRAGMENT | if sent.last { LAST } else { 0 };
            let sequence = self.base.wrapping_add(at);
            if !send(&DatagramHeader { sequence, bits, ..bare }, &sent.bytes) {
                return;
            }
            self.retransmissions += u64::from(next == SentState::Resent);
            (sent.state, self.ack_owed) = (next, false);
        }
        if self.ack_owed && send(&bare, &[]) {
            self.ack_owed = false;
        }
    }

    /// Notes what silence has shown to be lost. Returns when to call again.
    pub fn tick(&mut self, now: Time) -> Time {
        if self.is_acknowledged() {
            return NEVER;
        }
        if self.deadline.take_if(|deadline| *deadline <= now).is_some() {
            let last = self.unacknowledged.len().min(self.window().max(self.forced)) - 1;
            for (at, sent) in self.unacknowledged.iter_mut().enumerate() {
                sent.state = match sent.state {
                    // It asks for the cumulative acknowledgement, which may have been lost.
                    SentState::Arrived if at == 0 => SentState::Lost,
                    SentState::InFlight | SentState::Resent if at == 0 || at == last => {
                        SentState::Lost
                    }
                    SentState::Resent => SentState::InFlight,
                    state => state,
                };
            }
            self.timeout = (self.timeout() * 2).min(LONGEST_TIMEOUT);
        }
        let timeout = self.timeout();
        *self.deadline.get_or_insert_with(|| now + self.jitter.shorten(timeout))
    }

    fn timeout(&self) -> Duration {
        self.timeout.max(FIRST_TIMEOUT * (1 << self.peer_share().crowd))
    }

    pub fn receive(&mut self, header: &DatagramHeader, fragment: &[u8]) -> Result<(), Violation> {
        self.acknowledge(header)?;
        let news = header.bits & !(THROTTLE - 1);
        if news.wrapping_sub(self.peer_news) as i32 > 0 {
            self.peer_news = news;
        }
        if header.bits & FRAGMENT == 0 {
            return Ok(());
        }
        // A duplicate is answered too, since it means that an acknowledgement was lost.
        self.ack_owed = true;
        let ahead = header.sequence.wrapping_sub(self.expected) as usize;
        if ahead < WINDOW {
            let mut bytes = self.buffer();
            bytes.extend_from_slice(fragment);
            self.arrived.resize(self.arrived.len().max(ahead + 1), None);
            self.arrived[ahead] = Some((bytes, header.bits & LAST != 0));
        }
        Ok(())
    }

    fn acknowledge(&mut self, header: &DatagramHeader) -> Result<(), Violation> {
        let Ok(newly) = usize::try_from(header.ack.wrapping_sub(self.base) as i32) else {
            return Ok(());
        };
        if newly > self.unacknowledged.len() {
            return Err("an acknowledgement of what was never sent");
        }

        if newly > 0 {
            self.forced = self.forced.saturating_sub(newly);
            self.spare.extend(self.unacknowledged.drain(..newly).map(|sent| sent.bytes));
            (self.base, self.timeout, self.deadline) = (header.ack, FIRST_TIMEOUT, None);
        }
        let reach = (u32::BITS - header.selective.leading_zeros()) as usize;
        for (at, sent) in self.unacknowledged.iter_mut().take(reach).enumerate() {
            if header.selective & 1 << at != 0 {
                sent.state = SentState::Arrived;
            } else if sent.state == SentState::InFlight {
                sent.state = SentState::Lost;
            }
        }
        Ok(())
    }

    /// Swaps the next whole packet into `packet`, if there is one.
    pub fn take_packet(&mut self, packet: &mut Vec<u8>) -> Result<bool, Violation> {
        while let Some((bytes, last)) = self.arrived.front_mut().and_then(Option::take) {
            self.arrived.pop_front();
            (self.expected, self.ack_owed) = (self.expected.wrapping_add(1), true);
            if self.assembly.len() + bytes.len() > PACKET_ROOM {
                return Err("a packet without an end");
            }
            self.assembly.extend_from_slice(&bytes);
            self.spare.push(bytes);
            if last {
                mem::swap(packet, &mut self.assembly);
                self.assembly.clear();
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Frees the buffers that a burst left behind.
    pub fn trim(&mut self) {
        self.spare.truncate(2);
    }

    fn buffer(&mut self) -> Vec<u8> {
        let mut bytes = self.spare.pop().unwrap_or_default();
        bytes.clear();
        bytes
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_lost_acknowledgement_is_asked_for_although_every_fragment_is_known_to_have_arrived() {
        fn pass(from: &mut Reliable, to: &mut Reliable) {
            from.transmit(|header, fragment| to.receive(header, fragment).is_ok());
        }
        let (mut sender, mut receiver) = (Reliable::new(9, 256, 0), Reliable::new(9, 256, 1));
        assert!(sender.push([b"one", b""]) && sender.push([b"two", b""]));
        pass(&mut sender, &mut receiver);
        pass(&mut receiver, &mut sender);
        assert!(receiver.take_packet(&mut Vec::new()).unwrap());
        pass(&mut receiver, &mut sender);
        assert!(receiver.take_packet(&mut Vec::new()).unwrap());
        receiver.transmit(|_, _| true);

        let due = sender.tick(Time::ZERO);
        sender.tick(due);
        pass(&mut sender, &mut receiver);
        pass(&mut receiver, &mut sender);
        assert!(sender.is_acknowledged());
    }

    proptest! {
        #[test]
        fn packets_arrive_once_and_in_order_whatever_befalls_the_datagrams(
            lengths in prop::collection::vec(16..PACKET_ROOM, 1..12),
            fates in prop::collection::vec(0..6u8, 0..400),
            first in prop::sample::select(vec![0, u32::MAX - 20]),
        ) {
            let packets: Vec<Vec<u8>> =
                lengths.iter().map(|&len| (0..len).map(|at| (at ^ len) as u8).collect()).collect();
            let mut ends = [Reliable::new(9, 256, 0), Reliable::new(9, 256, 1)];
            (ends[0].base, ends[1].expected) = (first, first);
            let (mut fates, mut wire) = (fates.into_iter(), VecDeque::new());
            let (mut pushed, mut received, mut packet) = (0, Vec::new(), Vec::new());
            for round in 0..2000 {
                while pushed < packets.len() && ends[0].push([&packets[pushed][..9], &packets[pushed][9..]]) {
                    pushed += 1;
                }
                for (from, end) in ends.iter_mut().enumerate() {
                    end.tick(LONGEST_TIMEOUT * round);
                    end.transmit(|header, fragment| {
                        let datagram = (1 - from, [&header.encode()[..], fragment].concat());
                        match fates.next() {
                            Some(0) => {}
                            Some(1) => wire.extend([datagram.clone(), datagram]),
                            Some(2) => wire.push_front(datagram),
                            Some(3) => return false,
                            _ => wire.push_back(datagram),
                        }
                        true
                    });
                }
                for (to, datagram) in wire.drain(..) {
                    let (header, fragment) = DatagramHeader::decode(&datagram).unwrap();
                    ends[to].receive(&header, fragment).unwrap();
                    while ends[to].take_packet(&mut packet).unwrap() {
                        received.push(packet.clone());
                    }
                }
            }
            prop_assert!(received == packets);
            prop_assert!(ends[0].is_acknowledged());
        }
    }
}
