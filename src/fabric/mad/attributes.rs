//! The fields of subnet-management attributes. Offsets are in bits, as the specification has them.

use super::Data;
use crate::fabric::{
    NodeKind, PhysicalState, PortState, Rate,
    model::{MAX_PORTS, printable},
    rate::{Modes, Speed},
};

/// The big-endian field of `width` bits, at most 64, that starts `offset` bits into `data`.
pub(in crate::fabric) fn bits(data: &[u8], offset: usize, width: usize) -> u64 {
    let end = offset + width;
    let bytes = &data[offset / 8..end.div_ceil(8)];
    let joined = bytes.iter().fold(0, |joined, &byte| joined << 8 | u128::from(byte));
    (joined >> (end.next_multiple_of(8) - end) & ((1 << width) - 1)) as u64
}

pub(in crate::fabric) fn node_description(data: &Data) -> String {
    let text = data.split(|&byte| byte == 0).next().unwrap_or_default();
    printable(&String::from_utf8_lossy(text))
}

#[derive(Clone, Copy, Debug)]
pub(in crate::fabric) struct NodeInfo {
    pub kind: NodeKind,
    pub port_count: u8,
    pub system_guid: u64,
    pub guid: u64,
    pub port_guid: u64,
    pub device_id: u16,
    /// The port by which the query came in.
    pub local_port: u8,
    pub vendor_id: u32,
}

impl NodeInfo {
    /// `None` if no node could be like this.
    pub(in crate::fabric) fn decode(data: &Data) -> Option<Self> {
        let (kind, first_port) = match bits(data, 16, 8) {
            1 => (NodeKind::Ca, 1),
            2 => (NodeKind::Switch, 0),
            3 => (NodeKind::Router, 1),
            _ => return None,
        };
        let info = Self {
            kind,
            port_count: bits(data, 24, 8) as u8,
            system_guid: bits(data, 32, 64),
            guid: bits(data, 96, 64),
            port_guid: bits(data, 160, 64),
            device_id: bits(data, 240, 16) as u16,
            local_port: bits(data, 288, 8) as u8,
            vendor_id: bits(data, 296, 24) as u32,
        };
        let possible = (1..=MAX_PORTS).contains(&info.port_count)
            && (first_port..=info.port_count).contains(&info.local_port);
        possible.then_some(info)
    }
}

#[derive(Clone, Copy, Debug)]
pub(in crate::fabric) struct SwitchInfo {
    /// The switch drops packets for any higher LID, whatever its table holds.
    pub top_lid: u16,
    pub enhanced_port0: bool,
}

impl SwitchInfo {
    pub(in crate::fabric) fn decode(data: &Data) -> Self {
        Self { top_lid: bits(data, 48, 16) as u16, enhanced_port0: bits(data, 132, 1) == 1 }
    }
}

/// PortInfo. Its LocalPortNum is the port by which the query came in, not the one described, so
/// it is not decoded.
#[derive(Clone, Copy, Debug)]
pub(in crate::fabric) struct PortInfo {
    pub lid: u16,
    pub lmc: u8,
    pub state: Option<PortState>,
    pub physical_state: Option<PhysicalState>,
    pub rate: Option<Rate>,
    pub supported: Modes,
    pub enabled: Modes,
}

impl PortInfo {
    /// `capabilities` is the PortInfo whose masks say which speed fields are valid: port 0's on a
    /// switch, and otherwise `data` itself.
    pub(in crate::fabric) fn decode(data: &Data, capabilities: Option<&Data>) -> Self {
        const HAS_EXTENDED_SPEEDS: u64 = 1 << 14;
        const HAS_SECOND_MASK: u64 = 1 << 15;
        const HAS_XDR: u64 = 1 << 11;
        const EXTENDED_SPEEDS_OFF: u64 = 30;

        let (mask, second_mask) =
            capabilities.map_or((0, 0), |port| (bits(port, 160, 32), bits(port, 480, 16)));
        let has_extended = mask & HAS_EXTENDED_SPEEDS != 0;
        let has_xdr = has_extended && mask & HAS_SECOND_MASK != 0 && second_mask & HAS_XDR != 0;
        let modes = |widths: u64, base: u64, extended: u64, xdr: u64| {
            let extended =
                if has_extended && extended != EXTENDED_SPEEDS_OFF { extended } else { 0 };
            Modes::new(widths as u8, base as u8, extended as u8, has_xdr && xdr != 0)
        };
        let field = |offset, width| bits(data, offset, width);
        let state = PortState::from_code(field(260, 4));
        let active = modes(field(248, 8), field(280, 4), field(496, 4), field(449, 2));
        // Without the masks an EDR link would pass for QDR, so its speed stays unknown.
        let rate = active.best().map(|rate| match capabilities {
            Some(_) => rate,
            None => Rate { speed: None, ..rate },
        });
        Self {
            lid: field(128, 16) as u16,
            lmc: field(277, 3) as u8,
            state,
            physical_state: PhysicalState::from_code(field(264, 4)),
            rate: rate.filter(|_| state != Some(PortState::Down)),
            supported: modes(field(240, 8), field(256, 4), field(500, 4), field(451, 2)),
            enabled: modes(field(232, 8), field(284, 4), field(507, 5), field(453, 3)),
        }
    }

    /// Whether only Mellanox's own attribute can tell this port's speed.
    pub(in crate::fabric) fn may_be_fdr10(&self, vendor_id: u32, device_id: u16) -> bool {
        const BULL: u32 = 0x119f;
        // ConnectX-3 to ConnectX-6, BlueField, SwitchX, Switch-IB and Quantum, which other
        // vendors sell too. Bull gives them ids of its own.
        let has_attribute = matches!(
            (vendor_id, device_id),
            (_, 0x1003..=0x101b | 0xa2d2 | 0xc738..=0xc73b | 0xc839 | 0xcb20 | 0xcf08 | 0xcf09 | 0xd2f0)
                | (BULL, 0x1b00..=0x1bff)
        );
        has_attribute && self.rate.is_some_and(|rate| rate.speed == Some(Speed::Qdr))
    }

    pub(in crate::fabric) fn add_fdr10(&mut self, vendor_info: &Data) {
        if bits(vendor_info, 63, 1) == 1 {
            self.supported.add(Speed::Fdr10);
        }
        if bits(vendor_info, 95, 1) == 1 {
            self.enabled.add(Speed::Fdr10);
        }
        if let (Some(rate), 1) = (&mut self.rate, bits(vendor_info, 127, 1)) {
            rate.speed = Some(Speed::Fdr10);
        }
    }
}
