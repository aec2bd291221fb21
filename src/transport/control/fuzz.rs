//! The control packets of a peer that a fuzzer drives.

use super::packet::{
    Body, Counts, Ends, Hello, Ids, MAX_LEN, Offer, Packet, Purpose, Quest, UNKNOWN,
};
use crate::{
    fuzz::Choices,
    transport::{
        lane::{FIRST_WINDOW, Share},
        peer::Process,
        wire::{Address, Contact, PeerId, Place},
    },
    units::Mtu,
    verbs::Device,
};

/// What decodes is short enough to be sent, and encodes to the same bytes.
pub(in crate::transport) fn check_decoder(bytes: &[u8]) {
    if let Some(packet) = Packet::decode(bytes) {
        assert!(bytes.len() <= MAX_LEN && packet.encode() == bytes, "{packet:?}");
    }
}

/// What the handshake has settled.
#[derive(Clone, Copy)]
pub(in crate::transport) struct Terms {
    /// The caller's slot at the endpoint.
    pub slot: u32,
    pub token: u64,
    pub mtu: usize,
    pub datagram_qpn: u32,
    /// The endpoint's RC queue pair and its first PSN, if both ends offered one.
    pub queue_pair: Option<(u32, u32)>,
}

pub(in crate::transport) struct Caller {
    pub address: Address,
    endpoint: Address,
    ends: Ends,
    hello: Hello,
    ids: Ids,
    heard: Option<Hello>,
}

impl Caller {
    /// `ud` takes both control packets and fragments.
    pub fn new(device: &Device, ud: u32, rc: Option<u32>, endpoint: Address) -> Self {
        let place = Place::of(device, &device.sources().unwrap()[0]);
        let from = Contact { place, qpn: ud, adapter: 0, is_common: false };
        let hello = Hello {
            purpose: Purpose::Messages,
            generation: 0,
            process: Process::this(),
            mtu: device.mtu(),
            datagram_qpn: ud,
            offer: rc.map(|qpn| Offer { qpn, psn: 0, credits: FIRST_WINDOW, max_rd_atomic: 4 }),
            share: Share::default(),
            ready: false,
            established: false,
        };
        Self {
            address: Address::new(1, None, [Some(from), None]),
            ends: Ends { from, to: endpoint.network().next().unwrap() },
            endpoint,
            hello,
            ids: Ids { sender: 0, receiver: UNKNOWN },
            heard: None,
        }
    }

    /// The queue pair to which control packets go.
    pub fn contact(&self) -> u32 {
        self.ends.to.qpn
    }

    pub fn terms(&self) -> Option<Terms> {
        let theirs = self.heard.filter(|hello| hello.ready)?;
        let Ids { sender, receiver } = self.ids;
        Some(Terms {
            slot: PeerId::from_bits(receiver).slot(),
            token: self.address.key ^ self.endpoint.key ^ sender.wrapping_add(receiver),
            mtu: self.hello.mtu.bytes() as usize,
            datagram_qpn: theirs.datagram_qpn,
            queue_pair: theirs.offer.map(|offer| (offer.qpn, offer.psn)),
        })
    }

    fn packet(&self, body: Body) -> Packet {
        Packet {
            key: self.endpoint.key,
            from: self.address,
            ends: self.ends,
            ids: self.ids,
            crowd: 0,
            body,
        }
    }

    pub fn first_hello(&self) -> Vec<u8> {
        self.packet(Body::Hello(self.hello)).encode()
    }

    pub fn goodbye(&self) -> Vec<u8> {
        self.packet(Body::Goodbye(None)).encode()
    }

    /// If `bytes` are a control packet, what an honest peer would answer.
    pub fn hear(&mut self, bytes: &[u8]) -> Option<Option<Vec<u8>>> {
        let Packet { key, from, ids, body, .. } = Packet::decode(bytes)?;
        assert_eq!(from, self.endpoint);
        let answer = match body {
            _ if key != self.address.key => None,
            // It stays on the lane that it has.
            Body::Hello(theirs)
                if theirs.purpose == Purpose::Messages && theirs.generation != 0 =>
            {
                let mine = Hello { offer: None, ready: true, established: theirs.ready, ..theirs };
                (!theirs.established).then_some(Body::Hello(mine))
            }
            Body::Hello(theirs) if theirs.purpose == Purpose::Messages => {
                (self.ids.receiver, self.heard) = (ids.sender, Some(theirs));
                let mine = Hello { ready: true, established: theirs.ready, ..self.hello };
                (!theirs.established).then_some(Body::Hello(mine))
            }
            Body::Probe | Body::Drain => Some(Body::Alive),
            Body::Goodbye(_) => Some(Body::GoodbyeSeen),
            _ => None,
        };
        Some(answer.map(|body| self.packet(body).encode()))
    }

    /// Any packet, unless it would speak from the port of one of `others`. Nothing on a fabric
    /// stops a host from doing that, and queue pairs there would then disturb each other.
    pub fn forge(&self, choices: &mut Choices<'_>, others: &[Address]) -> Option<Vec<u8>> {
        let body = match choices.below(16) {
            0..11 => Body::Hello(self.forge_hello(choices)),
            11 if choices.rarely() => Body::Seek(choices.pick(&[Quest::Messages, Quest::Windows])),
            11 => Body::Probe,
            12 if choices.rarely() => Body::Found(Quest::Messages, choices.flip()),
            12 => Body::Alive,
            13 => Body::GoodbyeSeen,
            14 => Body::Goodbye(None),
            _ if choices.flip() => Body::Drain,
            _ => Body::Goodbye(Some(Counts {
                sent: choices.number(0),
                received: choices.number(0),
                asks: choices.flip(),
            })),
        };
        let mut packet = self.packet(body);
        // Far apart, as real keys are. Close ones can give two of its links one token, and their
        // fragments would then mingle at the rogue.
        let [second, third, fourth] =
            [2, 3, 4].map(|nth| 0x9e37_79b9_7f4a_7c15u64.wrapping_mul(nth));
        packet.from.key = choices.pick(&[1, 1, 1, 1, second, third, fourth, self.endpoint.key]);
        packet.ids.sender = choices.number(self.ids.sender);
        let receiver = choices.pick(&[self.ids.receiver, UNKNOWN]);
        packet.ids.receiver = choices.number(receiver);
        let mut bytes = packet.encode();
        choices.damage(&mut bytes);
        check_decoder(&bytes);
        let lid = |contact: Contact| match contact.place {
            Place::InfiniBand { lid, .. } => Some(lid),
            _ => None,
        };
        let packet = Packet::decode(&bytes);
        let mut claimed =
            packet.iter().flat_map(|it| it.from.network().chain([it.ends.from])).map(lid);
        let theirs: Vec<_> = others.iter().flat_map(Address::network).map(lid).collect();
        (!claimed.any(|lid| theirs.contains(&lid))).then_some(bytes)
    }

    fn forge_hello(&self, choices: &mut Choices<'_>) -> Hello {
        let offer = self.hello.offer.filter(|_| !choices.rarely()).map(|offer| Offer {
            qpn: choices.number(offer.qpn.into()) as u32,
            psn: choices.number(offer.psn.into()) as u32,
            credits: choices.number(offer.credits.into()) as u8,
            max_rd_atomic: choices.number(offer.max_rd_atomic.into()) as u8,
        });
        Hello {
            purpose: choices.pick(&[
                Purpose::Messages,
                Purpose::Messages,
                Purpose::Access,
                Purpose::Target,
            ]),
            generation: choices.number(0) as u32,
            process: self.hello.process,
            mtu: choices.pick(&[self.hello.mtu, self.hello.mtu, Mtu::MIN]),
            datagram_qpn: choices.number(self.hello.datagram_qpn.into()) as u32,
            offer,
            share: Share::from_bits(choices.number(0) as u8),
            ready: choices.flip(),
            established: choices.flip(),
        }
    }
}
