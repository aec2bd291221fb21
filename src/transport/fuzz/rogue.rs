//! The peer that breaks the rules. It notes what it is told, so that its lies can be plausible.

use std::mem;

use super::{
    LENGTHS, TAGS,
    adapter::{Adapter, Arrival, RING_SLOTS, Target},
};
use crate::{
    fuzz::Choices,
    transport::{
        Address,
        control::fuzz::{Caller, Terms},
        reliable::{DatagramHeader, Reliable},
        ring::Cursor,
        wire::{
            Announcement, Flag, Incoming, Outgoing, PACKET_ROOM, RemoteMemory, SEGMENT, Signal,
            Word, kind,
        },
    },
    verbs::Device,
};

/// Every byte of every message for the rogue, so that any other was read out of bounds.
pub(super) const MEANT_FOR_THE_ROGUE: u8 = 0x5a;

/// A packet that has no sequence number or credits yet.
pub(super) struct Forgery {
    word: Word,
    tag: u64,
    payload: Vec<u8>,
}

impl Forgery {
    pub fn new(kind: u8, tag: u64, len: usize) -> Self {
        Self { word: Word::new(kind, len, false, false), tag, payload: vec![0xbd; len] }
    }

    pub fn signal(signal: Signal) -> Self {
        let (kind, body) = signal.encode();
        Self { payload: body.into(), ..Self::new(kind, 0, body.len()) }
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.with_word(self.word)
    }

    fn with_word(&self, word: Word) -> Vec<u8> {
        let packet = Outgoing { word, tag: self.tag, data: 0, payload: &self.payload };
        [packet.payload, packet.header().bytes(word)].concat()
    }
}

/// How a packet travels on RC. Without a ring it takes the channel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Route {
    Ring,
    Channel,
}

impl Route {
    pub fn choose(choices: &mut Choices<'_>) -> Self {
        choices.pick(&[Self::Ring, Self::Ring, Self::Ring, Self::Channel])
    }
}

pub(super) struct Rogue {
    adapter: Adapter,
    pub caller: Caller,
    /// It answers hellos and probes.
    pub is_polite: bool,
    /// It gives no credits back, and acknowledges no fragments.
    pub hoards_credits: bool,
    reliable: Option<Reliable>,
    sequence: u16,
    /// Channel credits, then ring credits.
    owed: [u8; 2],
    /// The next slot of the ring that it was granted, and its key.
    granted: Option<(Cursor, u32)>,
    offered: Option<Cursor>,
    /// What the endpoint has announced, and the ids and lengths that it has pulled.
    announced: Vec<Announcement>,
    pulled: Vec<(u64, u64)>,
}

impl Rogue {
    pub fn new(device: Device, endpoint: Address, wants_rc: bool) -> Self {
        let adapter = Adapter::open(device, endpoint.network.unwrap().port);
        let rc = wants_rc.then(|| adapter.rc.number());
        Self {
            caller: Caller::new(&adapter.device, adapter.ud.number(), rc, endpoint),
            adapter,
            is_polite: true,
            hoards_credits: false,
            reliable: None,
            sequence: 0,
            owed: [0; 2],
            granted: None,
            offered: None,
            announced: Vec::new(),
            pulled: Vec::new(),
        }
    }

    /// Sends a control packet.
    pub fn call(&mut self, bytes: &[u8]) {
        self.adapter.send(Target::Datagram { qpn: self.caller.door(), slot: 0 }, bytes);
    }

    pub fn forge(&mut self, choices: &mut Choices<'_>) -> Forgery {
        let own = self.adapter.exposed();
        let len = choices.pick(&LENGTHS);
        let mut memory = || RemoteMemory {
            addr: choices.number(own.addr),
            rkey: choices.number(own.rkey.into()) as u32,
        };
        let (memory, own_id) = (memory(), choices.below(4) as u64);
        let theirs = self.announced.iter().rev().nth(choices.below(2));
        let (send, whole) = theirs.map_or((0, 0), |announced| (announced.send, announced.len));
        let send = choices.number(send);
        let mut packet = match choices.below(32) {
            0..8 => Forgery::new(kind::EAGER, 0, len.min(SEGMENT)),
            8..10 => Forgery::new(kind::CREDIT, 0, 0),
            10..15 if !self.pulled.is_empty() || choices.rarely() => {
                let (recv, left) = self.pulled.pop().unwrap_or_default();
                let len = choices.number(left.min(SEGMENT as u64)).min(SEGMENT as u64);
                self.pulled.extend((left > len).then(|| (recv, left - len)));
                return Forgery::new(kind::DATA, choices.number(recv), len as usize);
            }
            10..19 => Forgery::signal(Signal::Announce(Announcement {
                send: own_id,
                len: choices.number(len as u64),
                source: choices.flip().then_some(memory),
            })),
            19..22 => Forgery::signal(Signal::Pull { send, recv: 0, len: choices.number(whole) }),
            22 => Forgery::signal(Signal::Done { send }),
            23 => Forgery::signal(Signal::Withdraw { send: own_id }),
            _ if self.reliable.is_some() && !choices.rarely() => Forgery::signal(Signal::Nudge),
            _ => Forgery::signal(self.flow_signal(memory, choices)),
        };
        packet.tag = choices.below(TAGS) as u64;
        packet.word =
            Word::new(packet.word.kind(), packet.word.len(), choices.flip(), choices.rarely());
        packet
    }

    fn flow_signal(&mut self, ring: RemoteMemory, choices: &mut Choices<'_>) -> Signal {
        match choices.below(10) {
            0..3 if self.offered.is_none() || choices.rarely() => {
                self.adapter.exposed_bytes().fill(0);
                self.offered = Some(Cursor::new(0, RING_SLOTS));
                Signal::RingOffer { ring, slots: choices.number(RING_SLOTS.into()) }
            }
            3 => Signal::RingSuspend,
            4 => {
                (self.offered, self.owed[1]) = (None, 0);
                Signal::RingRevoke
            }
            5 | 6 if self.granted.is_some() || choices.rarely() => {
                choices.pick(&[Signal::RingSuspended, Signal::RingDecline])
            }
            7 => Signal::Shrink,
            8 => {
                let credits = choices.below(4) as u64;
                Signal::Release { credits: choices.number(credits) }
            }
            _ => Signal::RingResume,
        }
    }

    /// Numbers a packet, loads it with credits, perhaps damages it, and sends it.
    pub fn send(&mut self, packet: &Forgery, route: Route, choices: &mut Choices<'_>) {
        let Some(Terms { slot, .. }) = self.caller.terms() else { return };
        let ring = self.granted.as_mut().filter(|_| route == Route::Ring);
        let flag = ring.as_ref().map_or(Flag::NONE, |(cursor, _)| cursor.flag);
        let owed = if self.hoards_credits { [0; 2] } else { mem::take(&mut self.owed) };
        let mut word = packet.word.stamped(self.sequence, owed[0], owed[1], flag);
        if choices.rarely() {
            let sequence = choices.number(self.sequence.into()) as u16;
            word = packet.word.stamped(sequence, choices.byte() >> 2, choices.byte() >> 4, flag);
        }
        let mut bytes = packet.with_word(word);
        choices.damage(&mut bytes);
        let sent = if let Some(reliable) = &mut self.reliable {
            reliable.push([&bytes, &[]]);
            return self.transmit(choices);
        } else if let Some((cursor, rkey)) = ring {
            let addr = cursor.end.wrapping_sub(bytes.len() as u64);
            let sent =
                self.adapter.send(Target::Memory(RemoteMemory { addr, rkey: *rkey }), &bytes);
            sent.then(|| cursor.advance()).is_some()
        } else {
            self.adapter.send(Target::Channel { slot: choices.number(slot.into()) as u32 }, &bytes)
        };
        self.sequence = self.sequence.wrapping_add(sent.into());
    }

    /// Sends the fragments that are due, and loses, doubles or damages a few.
    fn transmit(&mut self, choices: &mut Choices<'_>) {
        let (Some(reliable), Some(terms)) = (&mut self.reliable, self.caller.terms()) else {
            return;
        };
        reliable.tick(self.adapter.device.now());
        reliable.transmit(choices.rarely(), |header, fragment| {
            let (mut header, mut copies, mut slot) = (header.encode().to_vec(), 1, terms.slot);
            if choices.rarely() {
                (copies, slot) = (choices.pick(&[1, 0, 2]), choices.number(slot.into()) as u32);
                let (words, _) = header[8..].as_chunks_mut();
                let word = &mut words[choices.below(words.len())];
                let near = u32::from_le_bytes(*word).wrapping_add_signed(choices.byte() as i8 as _);
                *word = (choices.number(near.into()) as u32).to_le_bytes();
                choices.damage(&mut header);
            }
            let target = || Target::Datagram { qpn: terms.datagram_qpn, slot };
            (0..copies).all(|_| self.adapter.send(target(), &[&header, fragment].concat()))
        });
    }

    /// Writes anywhere near a slot of its ring, or where it was only meant to read.
    pub fn scribble(&mut self, choices: &mut Choices<'_>) {
        let ahead = choices.below(4) * PACKET_ROOM;
        let slot = self.granted.map(|(cursor, rkey)| RemoteMemory {
            addr: cursor.end.wrapping_add(ahead as u64).wrapping_sub(8),
            rkey,
        });
        let source = self.announced.last().and_then(|announced| announced.source);
        let Some(RemoteMemory { addr, rkey }) = choices.pick(&[slot, slot, source]) else { return };
        let target = Target::Memory(RemoteMemory { addr: choices.number(addr), rkey });
        self.adapter.send(target, &[(); 8].map(|()| choices.byte()));
    }

    /// Takes in all that has come.
    pub fn listen(&mut self) {
        while let Some(arrival) = self.adapter.receive() {
            match arrival {
                Arrival::Datagram(bytes) => self.on_datagram(&bytes),
                Arrival::Channel(bytes) => {
                    let word = self.on_packet(&bytes);
                    self.owed[0] = self.owed[0].wrapping_add((word.kind() != kind::CREDIT).into());
                }
            }
        }
        while let Some(cursor) = &mut self.offered {
            let slot = &self.adapter.exposed_bytes()[..cursor.end as usize];
            if slot.last() != Some(&cursor.flag.byte()) {
                break;
            }
            cursor.advance();
            self.owed[1] = self.owed[1].wrapping_add(1);
            // A ring that was offered askew holds nonsense, through no fault of the endpoint.
            if let Ok(signal) = Incoming::parse(slot).and_then(|packet| packet.signal()) {
                self.on_signal(signal);
            }
        }
        if !self.hoards_credits {
            self.transmit(&mut Choices(&[]));
        }
    }

    fn on_datagram(&mut self, bytes: &[u8]) {
        let Some(answer) = self.caller.hear(bytes) else { return self.on_fragment(bytes) };
        if let Some(answer) = answer.filter(|_| self.is_polite) {
            self.call(&answer);
        }
        match self.caller.terms() {
            Some(Terms { queue_pair: Some((number, psn)), .. }) => {
                self.adapter.connect(number, psn)
            }
            Some(Terms { token, mtu, .. }) if self.reliable.is_none() => {
                self.reliable = Some(Reliable::new(token, mtu, 0));
            }
            _ => {}
        }
    }

    fn on_fragment(&mut self, bytes: &[u8]) {
        let (header, fragment) = DatagramHeader::decode(bytes).unwrap();
        let ours = |reliable: &&mut Reliable| reliable.token() == header.token;
        let Some(reliable) = self.reliable.as_mut().filter(ours) else { return };
        // After a forged sequence number the endpoint may acknowledge what was never sent.
        let _ = reliable.receive(&header, fragment);
        let mut packet = Vec::new();
        while self.reliable.as_mut().is_some_and(|it| it.take_packet(&mut packet).unwrap()) {
            self.on_packet(&packet);
        }
    }

    fn on_packet(&mut self, bytes: &[u8]) -> Word {
        let packet = Incoming::parse(bytes).unwrap();
        match packet.word.kind() {
            kind::EAGER | kind::DATA | kind::CREDIT => {
                assert!(bytes[..packet.len()].iter().all(|&byte| byte == MEANT_FOR_THE_ROGUE));
            }
            _ => self.on_signal(packet.signal().unwrap()),
        }
        packet.word
    }

    fn on_signal(&mut self, signal: Signal) {
        match signal {
            Signal::Announce(announcement) => self.announced.push(announcement),
            Signal::Pull { recv, len, .. } => self.pulled.push((recv, len)),
            Signal::RingOffer { ring, slots } => {
                self.granted = Some((Cursor::new(ring.addr, slots as u8), ring.rkey));
            }
            Signal::RingRevoke => self.granted = None,
            _ => {}
        }
    }
}
