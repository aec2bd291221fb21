//! One port of an endpoint, and which other ports it can talk to.

use std::{fmt, net::IpAddr};

use crate::{
    units::{Gid, Lid},
    verbs::{
        Device, GidKind, LinkLayer, PortAddress,
        partition::FULL_MEMBER,
        raw::address_of,
        sources::{Source, is_link_local},
    },
};

/// The UD queue pair that takes handshakes at one place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Contact {
    pub place: Place,
    pub qpn: u32,
    /// Which of the endpoint's two adapters it is on.
    pub adapter: u8,
    /// It is the port that the most peers are likely to reach.
    pub is_common: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// On `shm`. An address has room for 6 bytes of the id, and the last 7 of the GID.
    Host { id: [u8; 6], gid: [u8; 7] },
    /// `subnet` is the prefix, folded. A peer needs no more of it, since none is reached through a router.
    InfiniBand { subnet: u16, manager: Lid, pkey: u16, lid: Lid, guid: [u8; 8], is_global: bool },
    /// The subnet of an IPv6 address is taken to be its first half.
    Roce { gid: Gid, ipv4_prefix_len: u8, is_v2: bool },
    /// On a network that needs only a GID, such as EFA's.
    Other(Gid),
}

impl Place {
    /// Where `source` of `device` is, if its port has this LID, subnet manager and P_Key.
    pub fn new(device: &Device, source: &Source, (lid, manager, pkey): (Lid, Lid, u16)) -> Self {
        let (gid, kind) = (source.entry.gid, source.entry.kind);
        if let Some(id) = device.attributes().host_id {
            return Self::Host { id: part(&id.to_le_bytes(), 0), gid: part(&gid.to_bytes(), 9) };
        }
        match (device.link_layer(), kind) {
            (LinkLayer::InfiniBand, _) => {
                let bytes = gid.to_bytes();
                let words = [0, 2, 4, 6].map(|at| u16::from_be_bytes(part(&bytes, at)));
                let subnet = words.into_iter().fold(0, |sum, word| sum ^ word);
                let (guid, is_global) = (part(&bytes, 8), device.address().is_global());
                Self::InfiniBand { subnet, manager, pkey, lid, guid, is_global }
            }
            (_, GidKind::InfiniBand) => Self::Other(gid),
            _ => {
                let interface = source.interface.as_ref().filter(|it| it.address.is_ipv4());
                let ipv4_prefix_len = interface.map_or(0, |it| it.prefix_len);
                Self::Roce { gid, ipv4_prefix_len, is_v2: kind == GidKind::RoceV2 }
            }
        }
    }

    /// Where `device` was when it was opened.
    pub fn of(device: &Device, source: &Source) -> Self {
        let manager = device.port_attributes().sm_lid;
        Self::new(device, source, (device.lid(), manager, device.partition().key))
    }

    /// As `device` addresses it.
    pub fn port(&self, device: &Device) -> PortAddress {
        let like_ours = |end: &[u8]| {
            let mut gid = device.gid().to_bytes();
            gid[16 - end.len()..].copy_from_slice(end);
            Gid::from_bytes(gid)
        };
        match *self {
            Self::Host { gid, .. } => PortAddress::new(Lid::new(0), like_ours(&gid)),
            Self::InfiniBand { lid, guid, is_global, .. } => {
                PortAddress::routed(lid, like_ours(&guid), is_global)
            }
            Self::Roce { gid, .. } | Self::Other(gid) => PortAddress::new(Lid::new(0), gid),
        }
    }

    /// Whether the two are one port and GID, whatever a subnet manager has changed.
    pub fn is_at(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::InfiniBand { guid, .. }, Self::InfiniBand { guid: theirs, .. }) => {
                guid == theirs
            }
            (Self::Roce { gid, .. }, Self::Roce { gid: theirs, .. }) => gid == theirs,
            _ => self == other,
        }
    }

    /// Why no packet can pass between the two, if none can.
    pub fn obstacle_to(&self, other: &Self) -> Option<&'static str> {
        use Place::*;
        let kind = |gid| (address_of(gid).is_ipv4(), is_link_local(gid));
        match (*self, *other) {
            (Host { id, .. }, Host { id: theirs, .. }) => {
                (id != theirs).then_some("on different hosts")
            }
            (InfiniBand { subnet, pkey, .. }, InfiniBand { subnet: prefix, pkey: key, .. }) => {
                if subnet != prefix {
                    Some("on different fabrics, by their subnet prefixes")
                } else if (pkey ^ key) & !FULL_MEMBER != 0 {
                    Some("in different partitions; set `pkey` to one that both are in")
                } else {
                    ((pkey | key) & FULL_MEMBER == 0)
                        .then_some("both limited members of their partition, which cannot talk")
                }
            }
            (Roce { gid, is_v2, .. }, Roce { gid: theirs, is_v2: is_also_v2, .. }) => {
                if is_v2 != is_also_v2 {
                    Some("on different versions of RoCE; check `gid_index`")
                } else {
                    (kind(gid) != kind(theirs))
                        .then_some("on different fabrics, by their kinds of IP address")
                }
            }
            (Other(_), Other(_)) => None,
            _ => Some("on different fabrics"),
        }
    }

    /// Whether all that shows of the two says that they are on one subnet.
    pub fn is_beside(&self, other: &Self) -> bool {
        let is_alike = match (*self, *other) {
            (Self::InfiniBand { manager, .. }, Self::InfiniBand { manager: theirs, .. }) => {
                manager == theirs
            }
            (
                Self::Roce { gid, ipv4_prefix_len: len, is_v2: true },
                Self::Roce { gid: theirs, ipv4_prefix_len: their_len, .. },
            ) => {
                let [a, b] = [gid, theirs].map(|gid| u128::from_be_bytes(gid.to_bytes()));
                let bits = if address_of(gid).is_ipv4() { 96 + len.max(their_len) } else { 64 };
                (a ^ b).leading_zeros() >= bits.into()
            }
            _ => true,
        };
        is_alike && self.obstacle_to(other).is_none()
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Host { .. } => f.write_str("shm"),
            Self::InfiniBand { manager, pkey, lid, .. } => {
                write!(
                    f,
                    "InfiniBand LID {lid} with P_Key {pkey:#06x} and its subnet manager at LID {manager}"
                )
            }
            Self::Roce { gid, ipv4_prefix_len, is_v2 } => {
                write!(f, "RoCE v{} {}", 1 + u8::from(is_v2), address_of(gid))?;
                if ipv4_prefix_len == 0 { Ok(()) } else { write!(f, "/{ipv4_prefix_len}") }
            }
            Self::Other(gid) => write!(f, "GID {gid}"),
        }
    }
}

/// The low bits of a contact's first byte. 0 is no contact.
mod kind {
    pub const HOST: u8 = 1;
    pub const INFINIBAND: u8 = 2;
    pub const IPV4: u8 = 3;
    pub const IPV6: u8 = 4;
    pub const OTHER: u8 = 5;
}

impl Contact {
    pub const LEN: usize = 20;
    /// The first byte of one on `shm`.
    pub(super) const LOCAL: u8 = kind::HOST;

    pub fn encode(&self) -> [u8; Self::LEN] {
        let (kind, flag, body) = match self.place {
            Place::Host { id, gid } => (kind::HOST, false, [&id[..], &gid].concat()),
            Place::InfiniBand { subnet, manager, pkey, lid, guid, is_global } => {
                let words = [subnet, manager.get(), pkey, lid.get()].map(u16::to_le_bytes);
                (kind::INFINIBAND, is_global, [words.as_flattened(), &guid].concat())
            }
            Place::Roce { gid, ipv4_prefix_len, is_v2 } => match address_of(gid) {
                IpAddr::V4(ip) => {
                    (kind::IPV4, is_v2, [&ip.octets()[..], &[ipv4_prefix_len]].concat())
                }
                IpAddr::V6(ip) => (kind::IPV6, is_v2, ip.octets().into()),
            },
            Place::Other(gid) => (kind::OTHER, false, gid.to_bytes().into()),
        };
        let mut bytes = [0; Self::LEN];
        let flags = u8::from(flag) << 3 | self.adapter << 4 | u8::from(self.is_common) << 5;
        bytes[..4].copy_from_slice(&(self.qpn << 8 | u32::from(kind | flags)).to_le_bytes());
        bytes[4..][..body.len()].copy_from_slice(&body);
        bytes
    }

    /// Takes only what [`Contact::encode`] gives.
    pub fn decode(bytes: [u8; Self::LEN]) -> Option<Self> {
        let ([head, a, b, c, body @ ..], word) =
            (bytes, |at: usize| u16::from_le_bytes(part(&bytes, 4 + at)));
        let (flag, gid) = (head & 1 << 3 != 0, Gid::from_bytes(body));
        let place = match head & 7 {
            kind::HOST => Place::Host { id: part(&body, 0), gid: part(&body, 6) },
            kind::INFINIBAND => Place::InfiniBand {
                subnet: word(0),
                manager: word(2).into(),
                pkey: word(4),
                lid: word(6).into(),
                guid: part(&body, 8),
                is_global: flag,
            },
            kind::IPV4 if body[4] <= 32 => {
                let gid = std::net::Ipv4Addr::from(part::<4>(&body, 0)).to_ipv6_mapped().into();
                Place::Roce { gid, ipv4_prefix_len: body[4], is_v2: flag }
            }
            kind::IPV6 => Place::Roce { gid, ipv4_prefix_len: 0, is_v2: flag },
            kind::OTHER => Place::Other(gid),
            _ => return None,
        };
        let qpn = u32::from_le_bytes([a, b, c, 0]);
        Some(Self { place, qpn, adapter: head >> 4 & 1, is_common: head & 1 << 5 != 0 })
            .filter(|contact| contact.encode() == bytes)
    }

    pub fn is_local(&self) -> bool {
        matches!(self.place, Place::Host { .. })
    }
}

fn part<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|offset| bytes[at + offset])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn roce(address: &str, ipv4_prefix_len: u8) -> Place {
        Place::Roce { gid: address.parse().unwrap(), ipv4_prefix_len, is_v2: true }
    }

    fn infiniband(subnet: u16, manager: u16, pkey: u16) -> Place {
        let (manager, lid) = (manager.into(), 7.into());
        Place::InfiniBand { subnet, manager, pkey, lid, guid: [9; 8], is_global: true }
    }

    #[test]
    fn every_kind_of_contact_comes_back_from_its_bytes() {
        let (host, other) =
            (Place::Host { id: [1; 6], gid: [2; 7] }, Place::Other("fe80::1".parse().unwrap()));
        for place in
            [host, other, infiniband(1, 2, 3), roce("10.0.0.1", 24), roce("2001:db8::1", 0)]
        {
            let contact = Contact { place, qpn: 0xfe_dcba, adapter: 1, is_common: true };
            assert_eq!(Contact::decode(contact.encode()), Some(contact));
        }
    }

    #[test]
    fn places_are_on_one_subnet_or_may_be_joined_or_cannot() {
        let fabric = infiniband(0xfe80, 1, 0xffff);
        for (a, b, is_beside, obstacle) in [
            (roce("10.0.0.1", 23), roce("10.0.1.1", 23), true, None),
            (roce("10.0.0.1", 23), roce("10.0.1.1", 24), false, None),
            (roce("2001:db8::1", 0), roce("2001:db8::2", 0), true, None),
            (roce("2001:db8::1", 0), roce("2001:db8:1::1", 0), false, None),
            (roce("10.0.0.1", 8), roce("2001:db8::1", 0), false, Some("kinds of IP address")),
            (roce("fe80::1", 0), roce("2001:db8::1", 0), false, Some("kinds of IP address")),
            (fabric, infiniband(0xfe80, 1, 0x7fff), true, None),
            (fabric, infiniband(0xfe80, 2, 0xffff), false, None),
            (fabric, infiniband(0xfe81, 1, 0xffff), false, Some("subnet prefixes")),
            (fabric, infiniband(0xfe80, 1, 0x8001), false, Some("different partitions")),
            (infiniband(1, 1, 5), infiniband(1, 1, 5), false, Some("limited members")),
            (fabric, roce("10.0.0.1", 8), false, Some("different fabrics")),
        ] {
            for (a, b) in [(a, b), (b, a)] {
                let found = a.obstacle_to(&b);
                assert_eq!(
                    (a.is_beside(&b), found.is_some()),
                    (is_beside, obstacle.is_some()),
                    "{a}, {b}"
                );
                assert!(found.unwrap_or_default().contains(obstacle.unwrap_or_default()));
            }
        }
    }
}
