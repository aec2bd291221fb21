//! The 40 bytes that come before a datagram.

use std::net::{Ipv4Addr, Ipv6Addr};

use crate::{units::Gid, verbs::raw::GRH_BYTES};

/// A global route header or an IPv6 header, which are alike. For RoCE v2 over IPv4 it is 20 bytes
/// of anything and then an IPv4 header.
#[derive(Clone, Copy)]
pub(in crate::verbs) struct Header(pub [u8; GRH_BYTES]);

impl Header {
    /// The GIDs of the sender, and of the port or the group that it addressed.
    pub fn ends(&self) -> (Gid, Gid) {
        let v4 = |at: usize| {
            let address = Ipv4Addr::from(std::array::from_fn::<u8, 4, _>(|byte| self.0[at + byte]));
            Gid::from_bytes(address.to_ipv6_mapped().octets())
        };
        let v6 = |at: usize| Gid::from_bytes(std::array::from_fn(|byte| self.0[at + byte]));
        if self.is_ipv4() { (v4(32), v4(36)) } else { (v6(8), v6(24)) }
    }

    pub fn is_multicast(&self) -> bool {
        Ipv6Addr::from(self.ends().1).to_canonical().is_multicast()
    }

    /// Where both versions are in their places, the IPv4 checksum decides.
    fn is_ipv4(&self) -> bool {
        let words = self.0[20..].as_chunks().0.iter().map(|&it| u32::from(u16::from_be_bytes(it)));
        self.0[0] >> 4 != 6 || self.0[20] == 0x45 && words.sum::<u32>().is_multiple_of(0xffff)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ipv4_header_is_found_behind_what_an_ipv6_packet_left() {
        let mut header = Header([0x60; GRH_BYTES]);
        let ip =
            [0x45, 0, 0, 0x73, 0, 0, 0x40, 0, 0x40, 0x11, 0x3f, 0x73, 10, 0, 0, 1, 239, 1, 2, 5];
        header.0[20..].copy_from_slice(&ip);
        assert_eq!(header.ends(), ("10.0.0.1".parse().unwrap(), "239.1.2.5".parse().unwrap()));
        assert!(header.is_multicast());
        header.0[31] ^= 1;
        assert_eq!(header.ends().0.to_bytes()[..], header.0[8..24]);
    }
}
