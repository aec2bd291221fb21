//! The network interfaces behind RoCE's GIDs, as this thread's network namespace has them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use if_addrs::IfAddr;
use rustix::{
    io,
    net::{self, AddressFamily, SocketFlags, SocketType},
};

use super::process::above_stdio;
use crate::units::Gid;

/// One address of an interface.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Interface {
    pub name: String,
    pub index: u32,
    pub address: IpAddr,
    pub prefix_len: u8,
    mac: Option<[u8; 6]>,
}

/// `None` if they cannot be listed.
pub(crate) fn all() -> Option<Vec<Interface>> {
    let convert = |it: if_addrs::Interface| Interface {
        index: it.index.unwrap_or(0),
        address: it.ip(),
        prefix_len: match &it.addr {
            IfAddr::V4(address) => address.prefixlen,
            IfAddr::V6(address) => address.prefixlen,
        },
        mac: it.mac_addr.map(|mac| mac.octets()),
        name: it.name,
    };
    Some(if_addrs::get_if_addrs().ok()?.into_iter().map(convert).collect())
}

pub(crate) fn address_of(gid: Gid) -> IpAddr {
    Ipv6Addr::from(gid).to_canonical()
}

impl Interface {
    /// Whether Linux makes this GID for it: from its address, or the link-local one from its MAC.
    pub fn has(&self, gid: Gid) -> bool {
        let from_mac = |[a, b, c, d, e, f]: [u8; 6]| {
            [0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f]
        };
        self.address == address_of(gid) || self.mac.map(from_mac) == Some(gid.to_bytes())
    }

    /// Whether a route leads from this address, through this interface, to `target`. That is the
    /// look-up that Linux makes for a RoCE path, so policy routing counts. Nothing is sent there.
    /// Where the kernel cannot be asked, the answer is yes.
    pub fn has_route_to(&self, target: IpAddr) -> bool {
        self.look_up(target).unwrap_or(true)
    }

    pub fn has_default_route(&self) -> bool {
        // These are reserved for documentation, so no other route covers them.
        self.has_route_to(match self.address {
            IpAddr::V4(_) => Ipv4Addr::new(198, 51, 100, 1).into(),
            IpAddr::V6(_) => Ipv6Addr::new(0x3fff, 0, 0, 0, 0, 0, 0, 1).into(),
        })
    }

    fn look_up(&self, target: IpAddr) -> io::Result<bool> {
        /// Without it, any target counts as a neighbour of an interface that is named.
        const RTM_F_FIB_MATCH: u32 = 0x2000;
        let octets = |address| match address {
            IpAddr::V4(address) => address.octets().to_vec(),
            IpAddr::V6(address) => address.octets().to_vec(),
        };
        let (family, bits) =
            if target.is_ipv4() { (libc::AF_INET, 32) } else { (libc::AF_INET6, 128) };
        // An `nlmsghdr`, whose length is filled in last, an `rtmsg`, and its attributes.
        let mut request = vec![0; 4];
        request.extend(
            [libc::RTM_GETROUTE, libc::NLM_F_REQUEST as u16].map(u16::to_ne_bytes).concat(),
        );
        request.extend([[0; 8], [family as u8, bits, bits, 0, 0, 0, 0, 0]].concat());
        request.extend(RTM_F_FIB_MATCH.to_ne_bytes());
        for (kind, value) in [
            (libc::RTA_DST, octets(target)),
            (libc::RTA_SRC, octets(self.address)),
            (libc::RTA_OIF, self.index.to_ne_bytes().to_vec()),
        ] {
            request.extend([4 + value.len() as u16, kind].map(u16::to_ne_bytes).concat());
            request.extend(value);
        }
        let len = request.len() as u32;
        request[..4].copy_from_slice(&len.to_ne_bytes());

        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket =
            above_stdio(|| net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None))?;
        // The kernel answers within the write: with the route, or with an error.
        io::write(&socket, &request)?;
        let mut answer = [0; 6];
        io::read(&socket, &mut answer)?;
        Ok(answer[4..] == libc::RTM_NEWROUTE.to_ne_bytes())
    }
}
