//! Where a port is.

use std::{fmt, net::Ipv6Addr};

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

    pub(crate) const fn routed(lid: Lid, gid: Gid, global: bool) -> Self {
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

/// Whether a RoCE packet can go between the two: both are IPv4, or both IPv6 and of one scope.
pub(super) fn can_reach(source: Gid, target: Gid) -> bool {
    let (source, target) = (Ipv6Addr::from(source), Ipv6Addr::from(target));
    let same_scope = source.is_unicast_link_local() == target.is_unicast_link_local();
    source.to_ipv4_mapped().is_some() == target.to_ipv4_mapped().is_some()
        && (same_scope || target.is_multicast())
}

#[cfg(test)]
mod tests {
    use super::*;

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
