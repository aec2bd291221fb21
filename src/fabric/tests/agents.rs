//! A small subnet whose nodes answer datagrams. It reads and writes them by byte offset, so that it
//! shares no code with the client.
//!
//! ```text
//! node 0 (CA, LID 1) --1 node 1 (switch, LID 2) 3--1 node 3 (switch, LID 4) 2-- node 4 (CA, LID 5)
//! node 2 (CA, LID 3) --2
//! ```
//!
//! Node 2 has a second port, which is active in another subnet and has LID 5 there.

pub type Mad = [u8; 256];

pub const SWITCH_PORTS: u8 = 36;

#[derive(Clone)]
pub struct FakePort {
    pub peer: Option<(usize, u8)>,
    pub lid: u16,
    pub state: u8,
    /// Enabled, supported and active.
    pub widths: [u8; 3],
    /// Enabled, supported and active extended speeds.
    pub speeds: [u8; 3],
    pub symbol_errors: u16,
    pub wide_symbol_errors: u64,
    pub fdr10: bool,
}

#[derive(Clone)]
pub struct FakeNode {
    pub guid: u64,
    pub is_switch: bool,
    pub description: Vec<u8>,
    pub ports: Vec<FakePort>,
    /// By LID.
    pub table: Vec<u8>,
    pub top_lid: u16,
    pub has_wide_errors: bool,
    /// All of its ports have one GUID.
    pub has_planes: bool,
    /// The vendor and the device.
    pub ids: (u32, u16),
}

#[derive(Clone)]
pub struct Subnet(pub Vec<FakeNode>);

impl Subnet {
    pub fn new() -> Self {
        let down = FakePort {
            peer: None,
            lid: 0,
            state: 1,
            widths: [3, 3, 2],
            speeds: [3, 3, 2],
            symbol_errors: 0,
            wide_symbol_errors: 0,
            fdr10: false,
        };
        let node = |(index, ports): (usize, u8)| {
            let is_switch = ports == SWITCH_PORTS;
            let mut ports = vec![down.clone(); usize::from(ports) + 1];
            ports[usize::from(!is_switch)].lid = index as u16 + 1;
            let (guid, description) = (0x100 * (index as u64 + 1), format!("node{index}").into());
            FakeNode {
                guid,
                is_switch,
                description,
                ports,
                table: Vec::new(),
                top_lid: 5,
                has_wide_errors: false,
                has_planes: false,
                ids: (0, 0),
            }
        };
        let sizes = [1, SWITCH_PORTS, 2, SWITCH_PORTS, 1];
        let mut subnet = Self(sizes.into_iter().enumerate().map(node).collect());
        for (a, b) in [((0, 1), (1, 1)), ((2, 1), (1, 2)), ((1, 3), (3, 1)), ((3, 2), (4, 1))] {
            subnet.cable(a, b);
        }
        subnet.0[1].table = vec![255, 1, 0, 2, 3, 3];
        subnet.0[3].table = vec![255, 1, 1, 1, 0, 2];
        subnet.0[2].ports[2] = FakePort { lid: 5, state: 4, symbol_errors: 500, ..down };
        subnet
    }

    pub fn cable(&mut self, a: (usize, u8), b: (usize, u8)) {
        for (near, far) in [(a, b), (b, a)] {
            let port = &mut self.0[near.0].ports[usize::from(near.1)];
            (port.peer, port.state) = (Some(far), 4);
        }
    }

    /// The node that `request` reaches, and the port by which it comes in.
    pub fn destination(&self, lid: u16, request: &Mad) -> Option<(usize, u8)> {
        if request[1] == 0x81 {
            assert_eq!(request[32..36], [0xff; 4]);
            let mut path = request[129..][..request[7].into()].iter();
            return path
                .try_fold((0, 1), |(node, _), &port| self.0[node].ports[usize::from(port)].peer);
        }
        self.0.iter().enumerate().find_map(|(index, node)| {
            (node.ports[usize::from(!node.is_switch)].lid == lid).then_some((index, 1))
        })
    }

    pub fn answer(&self, lid: u16, request: &Mad) -> Option<Mad> {
        assert_eq!(request[3], 0x01, "the client may only read");
        let (index, entry) = self.destination(lid, request)?;
        let node = &self.0[index];
        let mut reply = *request;
        reply[3] = 0x81;
        reply[4] = request[1] & 0x80;
        reply[8..12].fill(0xa5);
        let data = &mut reply[64..];
        match (request[1], request[17]) {
            (0x04, 0x12) => {
                let count = match request[65] {
                    0xff => node.ports.iter().map(|port| port.symbol_errors).sum(),
                    number => node.ports[usize::from(number)].symbol_errors,
                };
                data[4..6].copy_from_slice(&count.to_be_bytes());
            }
            // Every agent has 64-bit traffic counters, and only some have such error counters.
            (0x04, 0x01) => {
                (data[2], data[7]) = (0x02, if node.has_wide_errors { 0x52 } else { 0x12 })
            }
            (0x04, 0x1d) => {
                let count = node.ports[usize::from(request[65])].wide_symbol_errors;
                data[72..80].copy_from_slice(&count.to_be_bytes());
            }
            (_, 0x90) => {
                let fdr10 = node.ports[usize::from(request[23])].fdr10.into();
                (data[7], data[11], data[15]) = (fdr10, fdr10, fdr10);
            }
            (_, 0x10) => data[..node.description.len()].copy_from_slice(&node.description),
            (_, 0x11) => {
                data[2] = if node.is_switch { 2 } else { 1 };
                data[3] = node.ports.len() as u8 - 1;
                data[12..20].copy_from_slice(&node.guid.to_be_bytes());
                let port_guid =
                    node.guid + if node.is_switch || node.has_planes { 0 } else { entry.into() };
                data[20..28].copy_from_slice(&port_guid.to_be_bytes());
                data[30..32].copy_from_slice(&node.ids.1.to_be_bytes());
                data[36..40].copy_from_slice(&node.ids.0.to_be_bytes());
                data[36] = entry;
            }
            (_, 0x12) => data[6..8].copy_from_slice(&node.top_lid.to_be_bytes()),
            (_, 0x15) => {
                let port = &node.ports[usize::from(request[23])];
                data[16..18].copy_from_slice(&port.lid.to_be_bytes());
                // Only port 0 of a switch has capability bits.
                data[22] = if node.is_switch && request[23] > 0 { 0 } else { 0x40 };
                data[28] = entry;
                data[29..32].copy_from_slice(&port.widths);
                data[32] = 0x70 | port.state;
                data[33] = if port.state == 1 { 0x20 } else { 0x50 };
                data[35] = 0x47;
                data[62] = port.speeds[2] << 4 | port.speeds[1];
                data[63] = port.speeds[0];
            }
            (_, 0x19) => data[..node.table.len()].copy_from_slice(&node.table),
            other => panic!("unexpected class and attribute {other:x?}"),
        }
        Some(reply)
    }
}
