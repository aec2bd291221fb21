//! A link's mode and address.

use std::{fmt, str::FromStr};

use crate::{
    Error, Result,
    units::{Mtu, not_allowed},
    verbs::PortAddress,
};

/// Of addresses and of the packets on the UD queue pair.
pub(super) const VERSION: u8 = 1;

/// How a link sends to one peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// Over reliable connections, which retransmit as the retry settings say.
    #[default]
    Rc,
    /// Over unreliable connections: long packets, and no acknowledgements.
    Uc,
    /// As datagrams of at most one port MTU. The link makes and takes no connections.
    Ud,
}

impl Mode {
    const ALL: [Self; 3] = [Self::Rc, Self::Uc, Self::Ud];
}

impl FromStr for Mode {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mode = Self::ALL.into_iter().find(|mode| text.eq_ignore_ascii_case(&mode.to_string()));
        mode.ok_or_else(|| not_allowed(text, "mode", "rc, uc or ud"))
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Rc => "rc",
            Self::Uc => "uc",
            Self::Ud => "ud",
        })
    }
}

/// What a peer needs in order to send to a link: its port, its UD queue pair and its mode.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkAddress {
    port: [u8; PortAddress::ENCODED_LEN],
    pub(super) qp: u32,
    mode: u8,
    pub(super) port_mtu: Mtu,
}

impl LinkAddress {
    pub(super) const LEN: usize = 7 + PortAddress::ENCODED_LEN;

    pub(super) fn new(port: PortAddress, qp: u32, mode: Mode, port_mtu: Mtu) -> Self {
        Self { port: port.to_bytes(), qp, mode: mode as u8, port_mtu }
    }

    /// The port that the link is on.
    pub fn port(&self) -> PortAddress {
        PortAddress::from_bytes(&self.port)
    }

    /// The link's mode.
    pub fn mode(&self) -> Mode {
        Mode::ALL[usize::from(self.mode)]
    }

    /// A few opaque bytes that carry a version.
    pub fn to_bytes(&self) -> Vec<u8> {
        let fixed = [VERSION, self.mode, self.port_mtu.code() as u8];
        [&fixed[..], &self.qp.to_be_bytes(), &self.port].concat()
    }

    /// The reverse of [`LinkAddress::to_bytes`].
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Self::decode(bytes).ok_or_else(|| {
            let len = bytes.len();
            Error::invalid(format!("these {len} bytes are not a link address of version {VERSION}"))
        })
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let &[VERSION, mode @ 0..3, mtu, 0, high, middle, low, ref port @ ..] = bytes else {
            return None;
        };
        Some(Self {
            port: PortAddress::from_bytes(port.try_into().ok()?).to_bytes(),
            qp: u32::from_be_bytes([0, high, middle, low]),
            mode,
            port_mtu: Mtu::from_code(mtu.into())?,
        })
    }
}

impl fmt::Display for LinkAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "queue pair {} at {}", self.qp, self.port())
    }
}

impl fmt::Debug for LinkAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "LinkAddress({self}, {})", self.mode())
    }
}
