//! The datagrams that control tasks exchange.

use crate::{
    transport::{
        lane::{BASE_WINDOW, MAX_WINDOW, Share},
        peer::Process,
        wire::{Address, Contact, Reader, WIRE_VERSION},
    },
    units::Mtu,
};

const MAGIC: [u8; 3] = *b"egl";

/// Of a queue pair's number or a PSN. A driver may put higher bits into a neighbouring field.
const MAX_24_BITS: u32 = 0xff_ffff;

/// No packet is longer.
pub(super) const MAX_LEN: usize = 208;

/// What one end of a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::transport) enum Purpose {
    Messages = 0,
    /// Access to the other end's windows.
    Access = 1,
    /// The other end of that, which posts nothing.
    Target = 2,
}

impl Purpose {
    pub(super) fn opposite(self) -> Self {
        [Self::Messages, Self::Target, Self::Access][self as usize]
    }
}

/// What a route is sought for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Quest {
    Messages = 0,
    Windows = 1,
}

/// What an end that closes says of its messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::transport) struct Counts {
    pub sent: u64,
    pub received: u64,
    /// It does not know whether all of them have arrived, and waits for the other end's counts.
    pub asks: bool,
}

impl Counts {
    pub const NONE: Self = Self { sent: 0, received: 0, asks: false };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Offer {
    pub qpn: u32,
    pub psn: u32,
    pub credits: u8,
    pub max_rd_atomic: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Hello {
    pub purpose: Purpose,
    /// Counts the connections that have been made for this purpose. A later one replaces an earlier.
    pub generation: u32,
    pub process: Process,
    pub mtu: Mtu,
    pub datagram_qpn: u32,
    /// The connection is RC if both ends offer it.
    pub offer: Option<Offer>,
    /// Of its UD receives, once it is ready.
    pub share: Share,
    /// The sender can receive.
    pub ready: bool,
    /// The sender knows that we can.
    pub established: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Body {
    Hello(Hello),
    Probe,
    Alive,
    /// With counts if the sender closed in good order.
    Goodbye(Option<Counts>),
    GoodbyeSeen,
    /// The sender is about to leave, and waits for us to take in what it has sent.
    Drain,
    /// Asks whether this route works. It needs no session, and starts none.
    Seek(Quest),
    /// It does. The flag says whether the sender's windows take atomics by it.
    Found(Quest, bool),
}

pub(super) const UNKNOWN: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Ids {
    pub sender: u64,
    pub receiver: u64,
}

/// Where a packet was sent from and to. An address need not hold its sender's end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Ends {
    pub from: Contact,
    pub to: Contact,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::transport) struct Packet {
    /// The receiver's key.
    pub(super) key: u64,
    pub(super) from: Address,
    pub(super) ends: Ends,
    /// The ids that the two ends have for each other, which tell one session from the next. The
    /// receiver's is [`UNKNOWN`] until the sender has heard from it.
    pub(super) ids: Ids,
    /// The sender's [`crowd`](super::liveness::crowd).
    pub(super) crowd: u16,
    pub(super) body: Body,
}

impl Packet {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(MAX_LEN);
        bytes.extend(MAGIC.into_iter().chain([WIRE_VERSION]));
        bytes.extend(self.key.to_le_bytes().into_iter().chain(self.from.to_bytes()));
        bytes.extend([self.ends.from.encode(), self.ends.to.encode()].as_flattened());
        bytes.extend([self.ids.sender, self.ids.receiver].map(u64::to_le_bytes).as_flattened());
        bytes.extend(self.crowd.to_le_bytes());
        match self.body {
            Body::Hello(hello) => {
                let bits = u8::from(hello.ready)
                    | u8::from(hello.established) << 1
                    | hello.share.to_bits() << 2;
                bytes.extend([0, hello.purpose as u8, bits, hello.mtu.code() as u8]);
                bytes.extend(
                    [hello.datagram_qpn, hello.generation].map(u32::to_le_bytes).as_flattened(),
                );
                hello.process.encode(&mut bytes);
                if let Some(offer) = hello.offer {
                    bytes
                        .extend(offer.qpn.to_le_bytes().into_iter().chain(offer.psn.to_le_bytes()));
                    bytes.extend([offer.credits, offer.max_rd_atomic]);
                }
            }
            Body::Probe => bytes.push(1),
            Body::Alive => bytes.push(2),
            Body::Goodbye(None) => bytes.push(3),
            Body::Goodbye(Some(Counts { sent, received, asks })) => bytes.extend(
                [if asks { 7 } else { 4 }]
                    .iter()
                    .chain([sent, received].map(u64::to_le_bytes).as_flattened()),
            ),
            Body::Drain => bytes.push(6),
            Body::GoodbyeSeen => bytes.push(5),
            Body::Seek(quest) => bytes.push(16 | quest as u8),
            Body::Found(quest, has_atomics) => {
                bytes.push(20 | u8::from(has_atomics) << 1 | quest as u8)
            }
        }
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader(bytes);
        if reader.array()? != MAGIC || reader.u8()? != WIRE_VERSION {
            return None;
        }
        let key = reader.u64()?;
        let from = Address::from_bytes(&reader.array::<{ Address::ENCODED_LEN }>()?).ok()?;
        let mut contact = || Contact::decode(reader.array()?);
        let ends = Ends { from: contact()?, to: contact()? };
        let quest = |kind: u8| if kind & 1 == 0 { Quest::Messages } else { Quest::Windows };
        let ids = Ids { sender: reader.u64()?, receiver: reader.u64()? };
        let crowd = u16::from_le_bytes(reader.array()?);
        let body = match reader.u8()? {
            0 => Body::Hello(Hello::decode(&mut reader)?),
            1 => Body::Probe,
            2 => Body::Alive,
            3 => Body::Goodbye(None),
            kind @ (4 | 7) => Body::Goodbye(Some(Counts {
                sent: reader.u64()?,
                received: reader.u64()?,
                asks: kind == 7,
            })),
            5 => Body::GoodbyeSeen,
            6 => Body::Drain,
            kind @ 16..18 => Body::Seek(quest(kind)),
            kind @ 20..24 => Body::Found(quest(kind), kind & 2 != 0),
            _ => return None,
        };
        reader.0.is_empty().then_some(Self { key, from, ends, ids, crowd, body })
    }
}

impl Hello {
    fn decode(reader: &mut Reader<'_>) -> Option<Self> {
        let [purpose, bits, mtu] = reader.array()?;
        let purpose =
            *[Purpose::Messages, Purpose::Access, Purpose::Target].get(usize::from(purpose))?;
        let (mtu, datagram_qpn) = (Mtu::from_code(mtu.into())?, reader.u32()?);
        let (generation, process) = (reader.u32()?, Process::decode(reader)?);
        let mut offer = None;
        if !reader.0.is_empty() {
            let (qpn, psn, [credits, max_rd_atomic]) =
                (reader.u32()?, reader.u32()?, reader.array()?);
            if (qpn | psn) > MAX_24_BITS || !(BASE_WINDOW..=MAX_WINDOW).contains(&credits) {
                return None;
            }
            offer = Some(Offer { qpn, psn, credits, max_rd_atomic });
        }
        let (ready, established) = (bits & 1 != 0, bits & 2 != 0);
        let share = Share::from_bits(bits >> 2);
        let hello = Self {
            purpose,
            generation,
            process,
            mtu,
            datagram_qpn,
            offer,
            share,
            ready,
            established,
        };
        (bits < 4 << Share::BITS && datagram_qpn <= MAX_24_BITS).then_some(hello)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decodes(qpn: u32, psn: u32, datagram_qpn: u32, bits: u8) -> bool {
        let [datagram_qpn, qpn, psn] = [datagram_qpn, qpn, psn].map(u32::to_le_bytes);
        let bytes =
            [&[0, bits, 1][..], &datagram_qpn, &[0; 13], &qpn, &psn, &[BASE_WINDOW, 1]].concat();
        Hello::decode(&mut Reader(&bytes)).is_some()
    }

    #[test]
    fn a_hello_with_a_number_too_wide_or_an_unknown_bit_is_refused() {
        let (widest, wider) = (MAX_24_BITS, MAX_24_BITS + 1);
        assert!(decodes(widest, widest, widest, 3));
        assert!(!decodes(wider, 0, 0, 0) && !decodes(0, wider, 0, 0) && !decodes(0, 0, wider, 0));
        assert!(!decodes(0, 0, 0, 64));
    }
}
