//! What travels on the UD queue pair: the sender's address, a kind, a spare byte, and a body.
//!
//! Packets on a connection have no header.

use super::{LinkAddress, MAX_MTU};

pub(super) const HEADER_BYTES: usize = LinkAddress::LEN + 2;

const DATA: u8 = 0;
const REQUEST: u8 = 1;
const ACCEPT: u8 = 2;
const REFUSE: u8 = 3;
const SENDER_CLOSED: u8 = 4;
const RECEIVER_CLOSED: u8 = 5;
const PROBE: u8 = 6;
const MULTICAST: u8 = 7;

/// Names a connection. Its sender chooses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ConnectionId {
    /// Tells a link from an earlier one that had the same address.
    pub incarnation: u64,
    pub serial: u64,
}

/// One end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Offer {
    pub qp: u32,
    pub psn: u32,
    pub mtu: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Control {
    Request(Offer),
    Accept(Offer),
    Refuse,
    SenderClosed,
    ReceiverClosed,
    /// Draws [`Control::ReceiverClosed`] if the connection is gone, which UC would never tell.
    Probe,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Datagram<'a> {
    Data(&'a [u8]),
    Multicast(&'a [u8]),
    Control(ConnectionId, Control),
}

impl<'a> Datagram<'a> {
    pub fn encode(&self, from: &LinkAddress) -> Vec<u8> {
        let frame = |kind, body| [&from.to_bytes()[..], &[kind, 0], body].concat();
        let (id, control) = match *self {
            Self::Data(packet) => return frame(DATA, packet),
            Self::Multicast(packet) => return frame(MULTICAST, packet),
            Self::Control(id, control) => (id, control),
        };
        let (kind, offer) = match control {
            Control::Request(offer) => (REQUEST, Some(offer)),
            Control::Accept(offer) => (ACCEPT, Some(offer)),
            Control::Refuse => (REFUSE, None),
            Control::SenderClosed => (SENDER_CLOSED, None),
            Control::ReceiverClosed => (RECEIVER_CLOSED, None),
            Control::Probe => (PROBE, None),
        };
        let mut bytes = frame(kind, &[]);
        bytes.extend([id.incarnation, id.serial].into_iter().flat_map(u64::to_be_bytes));
        let offer = offer.into_iter().flat_map(|offer| [offer.qp, offer.psn, offer.mtu]);
        bytes.extend(offer.flat_map(u32::to_be_bytes));
        bytes
    }

    pub fn decode(bytes: &'a [u8]) -> Option<(LinkAddress, Self)> {
        let (header, body) = bytes.split_at_checked(HEADER_BYTES)?;
        let (from, kind) =
            (LinkAddress::decode(&header[..LinkAddress::LEN])?, header[LinkAddress::LEN]);
        match kind {
            DATA => return Some((from, Self::Data(body))),
            MULTICAST => return Some((from, Self::Multicast(body))),
            _ => {}
        }
        let (incarnation, body) = body.split_first_chunk()?;
        let (serial, body) = body.split_first_chunk()?;
        let [incarnation, serial] = [*incarnation, *serial].map(u64::from_be_bytes);
        let offer = || {
            let [qp, psn, mtu] = body.as_chunks().0.first_chunk()?.map(u32::from_be_bytes);
            let valid = (qp | psn) >> 24 == 0 && (1..=MAX_MTU as u32).contains(&mtu);
            valid.then_some(Offer { qp, psn, mtu })
        };
        let control = match kind {
            REQUEST => Control::Request(offer()?),
            ACCEPT => Control::Accept(offer()?),
            REFUSE => Control::Refuse,
            SENDER_CLOSED => Control::SenderClosed,
            RECEIVER_CLOSED => Control::ReceiverClosed,
            PROBE => Control::Probe,
            _ => return None,
        };
        Some((from, Self::Control(ConnectionId { incarnation, serial }, control)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        link::Mode,
        units::{Gid, Lid, Mtu},
        verbs::PortAddress,
    };

    #[test]
    fn a_request_survives_whole_and_is_refused_cut_short_or_out_of_range() {
        let port = PortAddress::new(Lid::new(3), Gid::default());
        let from = LinkAddress::new(port, 77, Mode::Uc, Mtu::MAX);
        let id = ConnectionId { incarnation: u64::MAX, serial: 2 };
        let request = |mtu| Datagram::Control(id, Control::Request(Offer { qp: 5, psn: 6, mtu }));
        let bytes = request(9000).encode(&from);
        assert_eq!(Datagram::decode(&bytes), Some((from, request(9000))));
        assert!((0..bytes.len()).all(|len| Datagram::decode(&bytes[..len]).is_none()));
        assert!(
            [0, 65_521].iter().all(|&mtu| Datagram::decode(&request(mtu).encode(&from)).is_none())
        );
    }
}
