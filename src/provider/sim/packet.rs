//! What crosses the wire.

use crate::{
    provider::attributes::{Path, QpKind},
    units::{Gid, Lid, RnrTimer},
};

/// Packet sequence numbers have 24 bits.
pub(super) const PSN_MASK: u32 = 0xff_ffff;

/// Local route header, base transport header and both checksums.
const OVERHEAD_BYTES: u64 = 26;

/// How far `psn` is ahead of `base`; negative if it is in the half of the numbers behind it.
pub(super) fn distance(base: u32, psn: u32) -> i32 {
    (psn.wrapping_sub(base) << 8) as i32 >> 8
}

#[derive(Clone)]
pub(super) struct Packet {
    pub source: Lid,
    pub source_qp: u32,
    pub path: Path,
    pub destination_qp: u32,
    pub service: QpKind,
    pub pkey_index: u16,
    pub psn: u32,
    pub body: Body,
    pub data: Vec<u8>,
}

impl Packet {
    pub fn wire_bytes(&self) -> u64 {
        self.data.len() as u64 + OVERHEAD_BYTES
    }

    /// The packet's 40-byte global route header, if it has one.
    pub fn route_header(&self, source: Gid) -> Option<[u8; 40]> {
        const INFINIBAND_TRANSPORT: u8 = 0x1b;
        let route = self.path.global?;
        let class = 6 << 28 | u32::from(route.traffic_class) << 20 | route.flow_label & 0xf_ffff;
        let mut header = [0; 40];
        header[..4].copy_from_slice(&class.to_be_bytes());
        header[4..6].copy_from_slice(&(self.data.len() as u16).to_be_bytes());
        header[6..8].copy_from_slice(&[INFINIBAND_TRANSPORT, route.hop_limit]);
        header[8..24].copy_from_slice(&source.to_bytes());
        header[24..].copy_from_slice(&route.gid.to_bytes());
        Some(header)
    }
}

#[derive(Clone, Copy)]
pub(super) enum Body {
    Send(Part),
    Write(Part, Remote),
    Datagram(Part, u32),
    Read(Remote),
    Atomic(Remote, Atomic),
    Response(Response),
}

/// A packet's place in its message.
#[derive(Clone, Copy)]
pub(super) struct Part {
    pub first: bool,
    pub last: bool,
    pub solicited: bool,
    /// On the last packet only.
    pub immediate: Option<u32>,
}

/// The responder's memory, from this packet to the end of the message.
#[derive(Clone, Copy)]
pub(super) struct Remote {
    pub address: u64,
    pub key: u32,
    pub len: u64,
}

impl Remote {
    pub fn skip(self, bytes: u64) -> Self {
        Self { address: self.address.wrapping_add(bytes), len: self.len - bytes, ..self }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Atomic {
    CompareSwap { expected: u64, new: u64 },
    FetchAdd(u64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Response {
    /// Everything up to and including this PSN arrived.
    Ack,
    /// Part of a read, or the result of an atomic.
    Data,
    /// This PSN is missing.
    SequenceNak,
    /// No receive was posted for this PSN.
    RnrNak(RnrTimer),
    /// This PSN failed the connection, with this completion status.
    FatalNak(u32),
}
