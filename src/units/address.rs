//! The addresses of a port.

use std::{
    fmt,
    net::{IpAddr, Ipv6Addr},
    str::FromStr,
};

use super::{not_allowed, parse_unsigned};
use crate::{Error, Result};

/// A local identifier: a port's address within one InfiniBand subnet. It is 0 on RoCE, and until
/// a subnet manager assigns one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lid(u16);

impl Lid {
    /// The LID with this number.
    pub const fn new(lid: u16) -> Self {
        Self(lid)
    }

    /// The number.
    pub const fn get(self) -> u16 {
        self.0
    }

    /// Whether it can name one port: 1 to 0xbfff.
    pub const fn is_unicast(self) -> bool {
        matches!(self.0, 1..=0xbfff)
    }
}

impl From<u16> for Lid {
    fn from(lid: u16) -> Self {
        Self(lid)
    }
}

impl From<Lid> for u16 {
    fn from(lid: Lid) -> Self {
        lid.0
    }
}

impl FromStr for Lid {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse_unsigned(text)
            .and_then(|lid| lid.try_into().ok().map(Self))
            .ok_or_else(|| not_allowed(text, "LID", "0 to 65535, in decimal or in hex after 0x"))
    }
}

impl fmt::Display for Lid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A global identifier: a port's 128-bit address, written like an IPv6 address.
///
/// ```
/// let gid: eagerlink::units::Gid = "10.0.0.1".parse()?;
/// assert_eq!(gid.to_string(), "::ffff:10.0.0.1");
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Gid([u8; 16]);

impl Gid {
    /// The GID with these bytes, in network order.
    pub const fn from_bytes(bytes: [u8; 16]) -> Self {
        Self(bytes)
    }

    /// The bytes, in network order.
    pub const fn to_bytes(self) -> [u8; 16] {
        self.0
    }

    /// Whether it is all zeros, as an empty entry of a GID table is.
    pub(crate) const fn is_zero(self) -> bool {
        u128::from_ne_bytes(self.0) == 0
    }
}

impl From<Ipv6Addr> for Gid {
    fn from(address: Ipv6Addr) -> Self {
        Self(address.octets())
    }
}

impl From<Gid> for Ipv6Addr {
    fn from(gid: Gid) -> Self {
        gid.0.into()
    }
}

impl FromStr for Gid {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().parse() {
            Ok(IpAddr::V6(address)) => Ok(address.into()),
            Ok(IpAddr::V4(address)) => Ok(address.to_ipv6_mapped().into()),
            Err(_) => Err(not_allowed(text, "GID", "an IPv6 or IPv4 address")),
        }
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(*self).fmt(f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gid({self})")
    }
}
