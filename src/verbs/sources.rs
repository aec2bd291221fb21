//! The GIDs that a port can send from, best first.

use std::net::IpAddr;

use super::raw::{GidEntry, GidKind, LinkLayer};
use crate::{
    provider::interfaces::{self, Interface, address_of},
    units::Gid,
};

/// A GID, and on RoCE the interface that has its address.
#[derive(Clone, Debug)]
pub(crate) struct Source {
    pub entry: GidEntry,
    pub interface: Option<Interface>,
}

/// The entries of `table` that are worth trying. On InfiniBand that is the port's own GID. On RoCE it
/// is each that a router passes, IPv4 before IPv6, and within each those with a default route first.
/// Without such a one it is the best of the rest: v2 before v1, and link-local addresses last.
pub(super) fn sources(link: LinkLayer, table: &[GidEntry]) -> Vec<Source> {
    let class = |entry: &GidEntry| {
        let scope =
            if is_link_local(entry.gid) { 2 } else { address_of(entry.gid).is_ipv6().into() };
        (link == LinkLayer::Ethernet).then_some((entry.kind != GidKind::RoceV2, scope))
    };
    let mut table: Vec<_> = table.iter().filter(|entry| is_usable(entry)).copied().collect();
    table.sort_by_key(|entry| (class(entry), entry.index));
    let routable = table.iter().filter(|entry| class(entry).is_some_and(|it| it < (false, 2u8)));
    table.truncate(routable.count().max(1));

    let is_roce = table.iter().any(|entry| entry.kind != GidKind::InfiniBand);
    let interfaces = is_roce.then(interfaces::all).flatten().unwrap_or_default();
    let source = |entry: GidEntry| {
        let interface = interfaces.iter().find(|it| it.address == address_of(entry.gid));
        Source { entry, interface: interface.cloned() }
    };
    let mut sources: Vec<_> = table.into_iter().map(source).collect();
    sources.sort_by_cached_key(|it| {
        (class(&it.entry), !it.interface.as_ref().is_some_and(Interface::has_default_route))
    });
    sources
}

pub(super) fn best_gid(link: LinkLayer, table: &[GidEntry]) -> Option<GidEntry> {
    sources(link, table).first().map(|source| source.entry)
}

pub(crate) fn is_link_local(gid: Gid) -> bool {
    match address_of(gid) {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    }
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
}
