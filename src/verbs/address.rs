//! Where a port is, and the choice of its GID.

use std::{fmt, net::Ipv6Addr};

use super::raw::{GidEntry, GidKind, LinkLayer};
use crate::units::{Gid, Lid};

/// What a peer needs in order to reach one port.
///
/// ```
/// use eagerlink::verbs::{Device, PortAddress};
///
/// let address = Device::open("shm")?.address();
/// assert_eq!(PortAddress::from_bytes(&address.to_bytes()), address);
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PortAddress {
    lid: Lid,
    gid: Gid,
    global: bool,
}

impl PortAddress {
    /// The length of [`PortAddress::to_bytes`].
    pub const ENCODED_LEN: usize = 19;

    /// The address that another verbs program gave. As in rdma-core's own tools, a GID other than
    /// zero asks for a global route.
    pub const fn new(lid: Lid, gid: Gid) -> Self {
        Self { lid, gid, global: !gid.is_zero() }
    }

    pub(super) const fn routed(lid: Lid, gid: Gid, global: bool) -> Self {
        Self { lid, gid, global }
    }

    /// The port's LID, which is 0 off InfiniBand.
    pub const fn lid(&self) -> Lid {
        self.lid
    }

    /// The port's GID.
    pub const fn gid(&self) -> Gid {
        self.gid
    }

    /// Whether packets to this port need a global route header even within its subnet.
    pub const fn is_global(&self) -> bool {
        self.global
    }

    /// The LID (big-endian), the GID and a byte of flags.
    pub fn to_bytes(&self) -> [u8; Self::ENCODED_LEN] {
        let mut bytes = [0; Self::ENCODED_LEN];
        bytes[..2].copy_from_slice(&self.lid.get().to_be_bytes());
        bytes[2..18].copy_from_slice(&self.gid.to_bytes());
        bytes[18] = self.global.into();
        bytes
    }

    /// The reverse of [`PortAddress::to_bytes`]. Unknown flags are ignored.
    pub fn from_bytes(bytes: &[u8; Self::ENCODED_LEN]) -> Self {
        let [high, low, gid @ .., flags] = *bytes;
        Self::routed(
            Lid::new(u16::from_be_bytes([high, low])),
            Gid::from_bytes(gid),
            flags & 1 != 0,
        )
    }

    /// Whether a packet between the two ports needs a global route header.
    pub(super) fn needs_global_route_to(&self, peer: &Self) -> bool {
        let other_subnet =
            !peer.gid.is_zero() && self.gid.to_bytes()[..8] != peer.gid.to_bytes()[..8];
        self.global || peer.global || other_subnet
    }
}

impl fmt::Display for PortAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.lid.get(), self.gid.is_zero()) {
            (0, false) => write!(f, "GID {}", self.gid),
            (lid, false) => write!(f, "LID {lid}, GID {}", self.gid),
            (lid, true) => write!(f, "LID {lid}"),
        }
    }
}

/// The entry most likely to reach a peer. On Ethernet that is RoCE v2 before v1, and within each
/// IPv4, then global IPv6, then link-local addresses.
pub(super) fn best_gid(link: LinkLayer, table: &[GidEntry]) -> Option<GidEntry> {
    let rank = |entry: &GidEntry| {
        let address = Ipv6Addr::from(entry.gid);
        let scope = match address.to_ipv4_mapped() {
            Some(v4) if !v4.is_link_local() => 0,
            None if !address.is_unicast_link_local() => 1,
            _ => 2,
        };
        (entry.kind != GidKind::RoceV2, scope)
    };
    table
        .iter()
        .filter(|entry| is_usable(entry))
        .min_by_key(|entry| ((link == LinkLayer::Ethernet).then(|| rank(entry)), entry.index))
        .copied()
}

/// Whether a RoCE packet can go between the two: both are IPv4, or both IPv6 and of one scope.
pub(super) fn can_reach(source: Gid, target: Gid) -> bool {
    let (source, target) = (Ipv6Addr::from(source), Ipv6Addr::from(target));
    let same_scope = source.is_unicast_link_local() == target.is_unicast_link_local();
    source.to_ipv4_mapped().is_some() == target.to_ipv4_mapped().is_some()
        && (same_scope || target.is_multicast())
}

/// A path names its source GID in one byte.
pub(super) fn is_usable(entry: &GidEntry) -> bool {
    !entry.gid.is_zero() && u8::try_from(entry.index).is_ok()
}

#[cfg(test)]
mod tests {
    use super::{GidKind::*, *};

    fn chosen(link: LinkLayer, table: &[(u32, &str, GidKind)]) -> Option<u32> {
        let entry = |&(index, gid, kind): &(u32, &str, GidKind)| GidEntry {
            index,
            gid: gid.parse().unwrap(),
            kind,
        };
        best_gid(link, &table.iter().map(entry).collect::<Vec<_>>()).map(|entry| entry.index)
    }

    #[test]
    fn roce_prefers_a_routable_v2_gid_to_index_0() {
        let table = [
            (0, "fe80::1", RoceV1),
            (1, "fe80::1", RoceV2),
            (2, "10.0.0.1", RoceV1),
            (3, "169.254.0.9", RoceV2),
            (4, "2001:db8::1", RoceV2),
            (5, "10.0.0.1", RoceV2),
        ];
        assert_eq!(chosen(LinkLayer::Ethernet, &table), Some(5));
    }

    #[test]
    fn holes_in_the_table_are_skipped() {
        let table = [(0, "::", RoceV2), (7, "fe80::1", RoceV2), (9, "10.0.0.1", RoceV2)];
        assert_eq!(chosen(LinkLayer::Ethernet, &table), Some(9));
        assert_eq!(chosen(LinkLayer::Ethernet, &table[..1]), None);
    }

    #[test]
    fn an_ipv6_only_port_uses_its_global_address() {
        let table =
            [(1, "fe80::1", RoceV2), (2, "2001:db8::1", RoceV1), (3, "2001:db8::1", RoceV2)];
        assert_eq!(chosen(LinkLayer::Ethernet, &table), Some(3));
    }

    #[test]
    fn infiniband_uses_the_port_gid() {
        let table = [(0, "fe80::1", InfiniBand), (1, "fec0::2", InfiniBand)];
        assert_eq!(chosen(LinkLayer::InfiniBand, &table), Some(0));
    }

    #[test]
    fn a_lid_is_enough_only_within_one_subnet() {
        let port =
            |gid: &str, global| PortAddress::routed(Lid::new(3), gid.parse().unwrap(), global);
        let local = port("fe80::1", false);
        assert!(!local.needs_global_route_to(&port("fe80::2", false)));
        assert!(!local.needs_global_route_to(&port("::", false)));
        assert!(local.needs_global_route_to(&port("fe80::2", true)));
        assert!(local.needs_global_route_to(&port("fec0:0:0:1::2", false)));
    }
}
