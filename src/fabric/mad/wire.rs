//! Requests as bytes, and the checks that a reply must pass. The only method is Get.

use std::fmt;

use super::{DirectedPath, bits};
use crate::sys::umad::MAD_SIZE;

/// The attribute in a reply, padded with zeros.
pub(in crate::fabric) type Data = [u8; MAD_SIZE - DATA_OFFSET];

/// The entries in one block of a linear forwarding table.
pub(in crate::fabric) const LIDS_PER_BLOCK: u16 = 64;

const METHOD_GET: u8 = 0x01;
const METHOD_GET_RESPONSE: u8 = 0x81;
const STATUS_BUSY: u16 = 0x0001;
/// In a directed-route datagram this bit of the status says that it is on its way back.
const STATUS_RETURNING: u16 = 0x8000;
const DATA_OFFSET: usize = 64;
/// All attributes that are asked for fit in this, but for the extended counters.
const SHORT_DATA: usize = 64;
const PATH_OFFSET: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::fabric) enum Class {
    LidRouted = 0x01,
    Performance = 0x04,
    DirectedRoute = 0x81,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::fabric) enum Address {
    Lid(u16),
    Directed(DirectedPath),
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Lid(lid) => write!(f, "LID {lid}"),
            Self::Directed(path) => write!(f, "directed route {path}"),
        }
    }
}

/// One request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::fabric) enum Query {
    NodeDescription(Address),
    NodeInfo(Address),
    SwitchInfo(Address),
    PortInfo(Address, u8),
    /// Mellanox's addition to PortInfo, which alone tells FDR10 from QDR.
    VendorPortInfo(Address, u8),
    ForwardingBlock(Address, u16),
    PortCounters {
        lid: u16,
        port: u8,
    },
    /// The 64-bit counters.
    ExtendedCounters {
        lid: u16,
        port: u8,
    },
    /// Which counters the agent has.
    CounterCapabilities {
        lid: u16,
    },
}

/// Why a datagram with the right transaction id does not answer its request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BadReply {
    Malformed,
    Busy,
    Refused(u16),
}

impl Query {
    fn path(&self) -> Option<&DirectedPath> {
        match self.address()? {
            Address::Directed(path) => Some(path),
            Address::Lid(_) => None,
        }
    }

    fn address(&self) -> Option<&Address> {
        match self {
            Self::NodeDescription(to)
            | Self::NodeInfo(to)
            | Self::SwitchInfo(to)
            | Self::PortInfo(to, _)
            | Self::VendorPortInfo(to, _)
            | Self::ForwardingBlock(to, _) => Some(to),
            Self::PortCounters { .. }
            | Self::ExtendedCounters { .. }
            | Self::CounterCapabilities { .. } => None,
        }
    }

    /// The destination, unless the route is directed.
    pub(in crate::fabric) fn lid(&self) -> Option<u16> {
        match (self, self.address()) {
            (
                Self::PortCounters { lid, .. }
                | Self::ExtendedCounters { lid, .. }
                | Self::CounterCapabilities { lid },
                _,
            )
            | (_, Some(Address::Lid(lid))) => Some(*lid),
            _ => None,
        }
    }

    pub(in crate::fabric) fn class(&self) -> Class {
        match self.address() {
            Some(Address::Directed(_)) => Class::DirectedRoute,
            Some(Address::Lid(_)) => Class::LidRouted,
            None => Class::Performance,
        }
    }

    /// The attribute's name, id and modifier.
    fn attribute(&self) -> (&'static str, u16, u32) {
        match *self {
            Self::NodeDescription(_) => ("NodeDescription", 0x0010, 0),
            Self::NodeInfo(_) => ("NodeInfo", 0x0011, 0),
            Self::SwitchInfo(_) => ("SwitchInfo", 0x0012, 0),
            Self::PortInfo(_, port) => ("PortInfo", 0x0015, port.into()),
            Self::VendorPortInfo(_, port) => ("ExtendedPortInfo", 0xff90, port.into()),
            Self::ForwardingBlock(_, block) => ("LinearForwardingTable", 0x0019, block.into()),
            Self::PortCounters { .. } => ("PortCounters", 0x0012, 0),
            Self::ExtendedCounters { .. } => ("PortCountersExtended", 0x001d, 0),
            Self::CounterCapabilities { .. } => ("ClassPortInfo", 0x0001, 0),
        }
    }

    pub(in crate::fabric) fn encode(&self, transaction: u32, m_key: u64) -> [u8; MAD_SIZE] {
        let (_, attribute, modifier) = self.attribute();
        let mut mad = [0; MAD_SIZE];
        mad[..4].copy_from_slice(&[1, self.class() as u8, 1, METHOD_GET]);
        mad[12..16].copy_from_slice(&transaction.to_be_bytes());
        mad[16..18].copy_from_slice(&attribute.to_be_bytes());
        mad[20..24].copy_from_slice(&modifier.to_be_bytes());
        match self {
            Self::PortCounters { port, .. } | Self::ExtendedCounters { port, .. } => {
                mad[DATA_OFFSET + 1] = *port
            }
            Self::CounterCapabilities { .. } => {}
            _ => mad[24..32].copy_from_slice(&m_key.to_be_bytes()),
        }
        if let Some(ports) = self.path().map(DirectedPath::ports) {
            mad[7] = ports.len() as u8;
            // Both LIDs are permissive: the route is directed from end to end.
            mad[32..36].fill(0xff);
            mad[PATH_OFFSET + 1..][..ports.len()].copy_from_slice(ports);
        }
        mad
    }

    /// The attribute in `mad`, if that is a good reply to this request.
    pub(super) fn decode(&self, mad: &[u8]) -> Result<Data, BadReply> {
        let mut data: Data = [0; _];
        let len =
            if matches!(self, Self::ExtendedCounters { .. }) { data.len() } else { SHORT_DATA };
        data[..len]
            .copy_from_slice(mad.get(DATA_OFFSET..DATA_OFFSET + len).ok_or(BadReply::Malformed)?);
        let (_, attribute, modifier) = self.attribute();
        if mad[..4] != [1, self.class() as u8, 1, METHOD_GET_RESPONSE]
            || bits(mad, 128, 16) != attribute.into()
            || bits(mad, 160, 32) != modifier.into()
        {
            return Err(BadReply::Malformed);
        }
        let direction = if self.path().is_some() { STATUS_RETURNING } else { 0 };
        match (bits(mad, 32, 16) as u16 & !direction, self) {
            (STATUS_BUSY, _) => Err(BadReply::Busy),
            // Another port's counters, or the sum of all ports, must never be charged to this
            // one. An agent that leaves PortSelect empty is believed.
            (0, Self::PortCounters { port, .. } | Self::ExtendedCounters { port, .. })
                if ![0, *port].contains(&data[1]) =>
            {
                Err(BadReply::Malformed)
            }
            (0, _) => Ok(data),
            (status, _) => Err(BadReply::Refused(status)),
        }
    }
}

impl fmt::Display for Query {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.attribute().0;
        match self.address() {
            Some(address) => write!(f, "{name} query to {address}"),
            None => write!(f, "{name} query to LID {}", self.lid().unwrap_or_default()),
        }
    }
}

/// The low half of the transaction id. The kernel uses the high half to find the sender.
pub(super) fn transaction(mad: &[u8]) -> Option<u32> {
    mad.get(12..)?.first_chunk().copied().map(u32::from_be_bytes)
}

pub(super) fn explain_status(status: u16) -> &'static str {
    match (status & 0x2 != 0, status >> 2 & 0x7) {
        (true, _) => "the agent redirects requests",
        (_, 1) => "unsupported version",
        (_, 2) => "unsupported method",
        (_, 3) => "unsupported attribute",
        (_, 7) => "no such port or block",
        _ => "unknown cause",
    }
}
