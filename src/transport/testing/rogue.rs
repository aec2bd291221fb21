//! The peer that breaks the rules. It notes what it is told, so that its lies can be plausible.

use std::mem;

use super::{
    LENGTHS, TAGS,
    adapter::{Adapter, Arrival, Target},
};
use crate::{
    fuzz::Choices,
    transport::{
        Address,
        control::fuzz::{Caller, Terms},
        lane::{Cursor, DatagramHeader, Reliable, cells_of, dimensions},
        wire::{
            self, Announcement, Flag, Header, Incoming, Kind, Outgoing, RemoteMemory, SEGMENT,
            Signal, Throttle, Way, Word,
        },
    },
    verbs::Device,
};

const RING_CELLS: u32 = dimensions(0).0;

/// Every byte of every message for the rogue, so that any other was read out of bounds.
pub(super) const MEANT_FOR_THE_ROGUE: u8 = 0x5a;

/// A packet that has no sequence number or credits yet.
pub(super) struct Forgery {
    kind: Kind,
    signal: Signal,
    tag: u64,
    data: Option<u64>,
    throttle: Throttle,
    payload: Vec<u8>,
}

impl Forgery {
    pub fn eager(len: usize) -> Self {
        let (kind, signal, throttle) = (Kind::Eager, Signal::Nudge, Throttle::Off);
        Self { kind, signal, tag: 0, data: None, throttle, payload: vec![0xbd; len] }
    }

    pub fn signal(signal: Signal) -> Self {
        Self { kind: Kind::Signal, signal, ..Self::eager(0) }
    }

    fn reserved(signal: Signal) -> Self {
        Self { kind: Kind::Reserved, ..Self::signal(signal) }
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.stamped(0, Word::default(), Flag::NONE)
    }

    fn stamped(&self, sequence: u16, news: Word, flag: Flag) -> Vec<u8> {
        let plain = Outgoing::eager(self.tag, self.data, &self.payload);
        let has_signal = matches!(self.kind, Kind::Signal | Kind::Reserved);
        let packet = if has_signal { plain.with(&self.signal) } else { plain };
        let word = Word::new(self.kind, self.payload.len(), self.data.is_some());
        let word =
            word.stamped(Word(news.0 | u64::from(sequence)), flag).with_throttle(self.throttle);
        [&self.payload, Header::default().fill(&packet, word)].concat()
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
    pub adapter: Adapter,
    pub caller: Caller,
    /// It answers hellos and probes.
    pub is_polite: bool,
    /// It gives no credits back, and acknowledges no fragments.
    pub hoards_credits: bool,
    reliable: Option<Reliable>,
    sequence: u16,
    /// The credits that it owes.
    owed: Word,
    next_serial: u64,
    /// Its place in the ring that it was granted, the key, and whether it has resumed writing.
    granted: Option<(Cursor, u32, bool)>,
    offered: Option<Cursor>,
    /// What the endpoint has announced, and the serials and ranges that it awaits.
    pub announced: Vec<Announcement>,
    pulled: Vec<(u64, u64, u64)>,
}

impl Rogue {
    pub fn new(device: Device, endpoint: Address, wants_rc: bool) -> Self {
        let port = endpoint.network().next().unwrap().place.port(&device);
        let adapter = Adapter::open(device, port);
        let rc = wants_rc.then(|| adapter.rc.number());
        Self {
            caller: Caller::new(&adapter.device, adapter.ud.number(), rc, endpoint),
            adapter,
            is_polite: true,
            hoards_credits: false,
            reliable: None,
            sequence: 0,
            owed: Word::default(),
            next_serial: 0,
            granted: None,
            offered: None,
            announced: Vec::new(),
            pulled: Vec::new(),
        }
    }

    /// Sends a control packet.
    pub fn call(&mut self, bytes: &[u8]) {
        self.adapter.send(Target::Datagram { qpn: self.caller.contact(), slot: 0 }, bytes);
    }

    pub fn forge(&mut self, choices: &mut Choices<'_>) -> Forgery {
        let own = self.adapter.exposed();
        let len = choices.pick(&LENGTHS);
        let mut memory = || RemoteMemory {
            addr: choices.number(own.addr),
            rkey: choices.number(own.rkey.into()) as u32,
        };
        let (memory, own_serial) =
            (memory(), self.next_serial.wrapping_sub(1 + choices.below(4) as u64));
        let theirs = self.announced.iter().rev().nth(choices.below(2));
        let (serial, whole) = theirs.map_or((0, 0), |announced| (announced.serial, announced.len));
        let (serial, tag) = (choices.number(serial), choices.below(TAGS) as u64);
        let mut packet = match choices.below(32) {
            0..8 => Forgery::eager(len.min(SEGMENT)),
            8 => Forgery::reserved(Signal::Nudge),
            9..14 if !self.pulled.is_empty() || choices.rarely() => {
                let (serial, from, to) = self.pulled.pop().unwrap_or_default();
                let len =
                    choices.number(to.saturating_sub(from).min(SEGMENT as u64)).min(SEGMENT as u64);
                let next = from.saturating_add(len);
                self.pulled.extend((next < to).then_some((serial, next, to)));
                let (tag, data) = (choices.number(serial), Some(choices.number(from)));
                return Forgery { kind: Kind::Data, tag, data, ..Forgery::eager(len as usize) };
            }
            9..18 => self.announcement(len, memory, choices),
            18..21 => Forgery::signal(Signal::Pull {
                serial,
                from: choices.number(0),
                to: choices.number(whole),
            }),
            21 => {
                Forgery::signal(Signal::Done { serial, way: choices.flip().then_some(Way::Read) })
            }
            22 if choices.rarely() => Forgery::signal(Signal::Withdraw { serial: own_serial }),
            22 | 23 if choices.rarely() => Forgery::signal(choices.pick(&[
                Signal::Find { tag, mask: u64::MAX },
                Signal::Verdict { taken: true },
                Signal::Verdict { taken: false },
                Signal::NotFound,
                Signal::More { tag: None },
                Signal::More { tag: Some(tag) },
                Signal::Prefer { class: serial, way: Way::Pipeline },
                Signal::Goodbye { received: serial },
                Signal::Moved,
                Signal::Vacated,
            ])),
            _ if self.reliable.is_some() && !choices.rarely() => Forgery::signal(Signal::Nudge),
            _ => Forgery::signal(self.flow_signal(memory, choices)),
        };
        (packet.tag, packet.data) = (tag, choices.flip().then_some(0));
        if choices.rarely() {
            packet.throttle = Throttle::from_bits(choices.byte().into());
        }
        packet
    }

    fn announcement(
        &mut self,
        len: usize,
        memory: RemoteMemory,
        choices: &mut Choices<'_>,
    ) -> Forgery {
        let terms =
            wire::Terms(if choices.rarely() { choices.byte() } else { choices.byte() & 0x1f });
        let (serial, first) = (choices.number(self.next_serial), len.min(SEGMENT));
        self.next_serial += 1;
        let is_pushed = terms.has(wire::Terms::PUSHED);
        self.pulled.extend((is_pushed && first < len).then_some((
            serial,
            first as u64,
            len as u64,
        )));
        let (len, source) = (choices.number(len as u64), choices.flip().then_some(memory));
        let signal = Signal::Announce(Announcement { serial, len, source, terms });
        Forgery { kind: Kind::Signal, signal, ..Forgery::eager(if is_pushed { first } else { 0 }) }
    }

    fn flow_signal(&mut self, ring: RemoteMemory, choices: &mut Choices<'_>) -> Signal {
        match choices.below(10) {
            0..3 if self.offered.is_none() || choices.rarely() => {
                self.adapter.exposed_bytes().fill(0);
                self.offered = Some(Cursor::new(0, RING_CELLS));
                Signal::RingOffer {
                    ring,
                    cells: choices.number(RING_CELLS.into()),
                    patience: choices.number(2),
                }
            }
            3 => Signal::RingSuspend,
            4 => {
                self.owed.0 -= u64::from(self.owed.ring_credits()) * Word::RING_CREDIT;
                self.offered = None;
                Signal::RingRevoke
            }
            5 | 6 if self.granted.is_some() || choices.rarely() => {
                choices.pick(&[Signal::RingSuspended, Signal::RingReleased, Signal::RingResume])
            }
            7 => Signal::Shrink,
            8 => {
                let credits = choices.below(4) as u64;
                Signal::Release { credits: choices.number(credits) }
            }
            _ => Signal::Nudge,
        }
    }

    /// Numbers a packet, loads it with credits, perhaps damages it, and sends it.
    pub fn send(&mut self, packet: &Forgery, route: Route, choices: &mut Choices<'_>) {
        let Some(Terms { slot, .. }) = self.caller.terms() else { return };
        if let Some((_, _, is_resumed @ false)) = &mut self.granted
            && route == Route::Ring
        {
            *is_resumed = true;
            self.send(&Forgery::reserved(Signal::RingResume), Route::Channel, &mut Choices(&[]));
        }
        let ring = self.granted.as_mut().filter(|_| route == Route::Ring);
        let flag = ring.as_ref().map_or(Flag::NONE, |(cursor, ..)| cursor.flag);
        let mut news =
            if self.hoards_credits { Word::default() } else { mem::take(&mut self.owed) };
        let mut sequence = self.sequence;
        if choices.rarely() {
            sequence = choices.number(sequence.into()) as u16;
            news.0 = u64::from(choices.byte() >> 2) * Word::CHANNEL_CREDIT
                + u64::from(choices.byte()) * Word::RING_CREDIT;
        }
        let mut bytes = packet.stamped(sequence, news, flag);
        choices.damage(&mut bytes);
        let sent = if let Some(reliable) = &mut self.reliable {
            reliable.push([&bytes, &[]]);
            return self.transmit(choices);
        } else if let Some((cursor, rkey, is_resumed)) = ring {
            *is_resumed &= packet.signal != Signal::RingSuspended;
            let addr = cursor.end.wrapping_sub(bytes.len() as u64);
            let sent =
                self.adapter.send(Target::Memory(RemoteMemory { addr, rkey: *rkey }), &bytes);
            sent.then(|| cursor.advance(cells_of(bytes.len()))).is_some()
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
        if choices.rarely() {
            reliable.set_throttle(Throttle::from_bits(choices.byte().into()));
        }
        reliable.transmit(|header, fragment| {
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

    /// Writes anywhere near a flag of its ring, or where it was only meant to read.
    pub fn scribble(&mut self, choices: &mut Choices<'_>) {
        let ahead = choices.below(4);
        let slot = self.granted.map(|(mut cursor, rkey, _)| {
            cursor.advance(ahead as u32);
            RemoteMemory { addr: cursor.end.wrapping_sub(8), rkey }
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
                    if word.kind() != Kind::Reserved && self.owed.channel_credits() < 63 {
                        self.owed.0 += Word::CHANNEL_CREDIT;
                    }
                }
            }
        }
        while let Some(cursor) = &mut self.offered {
            let ring = &self.adapter.exposed_bytes()[..cursor.end as usize];
            // A ring that was offered askew holds nonsense, through no fault of the endpoint.
            let has_flag = |_: &Incoming<'_>| ring.last() == Some(&cursor.flag.byte());
            let Some(packet) = Incoming::parse(ring).ok().filter(has_flag) else { break };
            let (cells, signal) = (cells_of(packet.word.wire_len()), packet.signal());
            cursor.advance(cells);
            if self.owed.ring_credits() < RING_CELLS {
                self.owed.0 += u64::from(cells) * Word::RING_CREDIT;
            }
            if let Ok(signal) = signal {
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
        assert!(bytes[..packet.len()].iter().all(|&byte| byte == MEANT_FOR_THE_ROGUE));
        if let Kind::Signal | Kind::Reserved = packet.word.kind() {
            self.on_signal(packet.signal().unwrap());
        }
        packet.word
    }

    fn on_signal(&mut self, signal: Signal) {
        match signal {
            Signal::Announce(announcement) => self.announced.push(announcement),
            Signal::Pull { serial, from, to } => self.pulled.push((serial, from, to)),
            Signal::RingOffer { ring, cells, .. } => {
                self.granted = Some((Cursor::new(ring.addr, cells as u32), ring.rkey, false));
            }
            Signal::RingRevoke => self.granted = None,
            _ => {}
        }
    }
}
