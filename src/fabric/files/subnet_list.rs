//! `opensm-subnet.lst`: a line for each direction of each link, with all numbers in hex.
//!
//! ```text
//! { CA Ports:01 SystemGUID:10 NodeGUID:10 PortGUID:11 VenID:2C9 DevID:0 Rev:0 {node1} LID:1 PN:1 }
//!   { SW ... } PHY=4x LOG=ACT SPD=50
//! ```

use std::collections::HashMap;

use super::{
    Lines,
    assembly::Assembly,
    scan::{self, Scan, physical_port},
};
use crate::{
    Result,
    fabric::{
        NodeKind, PortState, Rate,
        model::{Model, NodeData, PortId, printable},
    },
    units::Quoted,
};

pub(super) fn recognises(line: &str) -> bool {
    line.starts_with('{') && scan::find(line, "Ports:").is_some()
}

struct End<'a> {
    kind: NodeKind,
    is_manager: bool,
    port_count: u8,
    system_guid: u64,
    guid: u64,
    port_guid: u64,
    vendor_id: u32,
    device_id: u32,
    description: &'a str,
    lid: u16,
    number: u8,
}

fn field<T: TryFrom<u64>>(scan: &mut Scan<'_>, label: &str) -> Option<T> {
    scan.literal(label)?;
    scan.hex()
}

impl<'a> End<'a> {
    fn parse(scan: &mut Scan<'a>) -> Option<Self> {
        scan.literal("{")?;
        let kinds = [("SW", NodeKind::Switch), ("CA", NodeKind::Ca), ("Rt", NodeKind::Router)];
        let end = Self {
            kind: scan.one_of(&kinds)?,
            is_manager: scan.literal("-SM").is_some(),
            port_count: physical_port(field(scan, "Ports:")?)?,
            system_guid: field(scan, "SystemGUID:")?,
            guid: field(scan, "NodeGUID:")?,
            port_guid: field(scan, "PortGUID:")?,
            vendor_id: field(scan, "VenID:")?,
            device_id: field(scan, "DevID:")?,
            description: scan.until("{").and_then(|_| scan.until("} LID:"))?,
            lid: scan.hex()?,
            number: field(scan, "PN:")?,
        };
        scan.literal("}").map(|()| end)
    }

    fn node(&self) -> NodeData {
        // OpenSM prints the far end's device id in the upper half of 32 bits.
        let device_id = u16::try_from(self.device_id).unwrap_or((self.device_id >> 16) as u16);
        NodeData {
            system_guid: self.system_guid,
            vendor_id: self.vendor_id,
            device_id,
            description: printable(self.description),
            ..NodeData::new(self.kind, self.guid, self.port_count)
        }
    }
}

struct Row<'a> {
    ends: [End<'a>; 2],
    state: PortState,
    rate: Option<Rate>,
    has_speed: bool,
}

impl<'a> Row<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let mut scan = Scan(line);
        let ends = [End::parse(&mut scan)?, End::parse(&mut scan)?];
        let width = scan.literal("PHY=").and_then(|()| scan.word())?;
        scan.literal("LOG=")?;
        let state = scan.one_of(&[
            ("ACT", PortState::Active),
            ("ARM", PortState::Armed),
            ("INI", PortState::Initialize),
            ("DWN", PortState::Down),
        ])?;
        let speed = match scan.rest() {
            "" => None,
            _ => Some(scan.literal("SPD=").and_then(|()| scan.word())?),
        };
        let rate = scan::rate(width, speed.unwrap_or("??"))?;
        Some(Self { ends, state, rate, has_speed: speed.is_some() })
    }
}

pub(super) fn read(lines: &mut Lines<'_>) -> Result<Model> {
    let mut assembly = Assembly::default();
    let mut by_guid = HashMap::new();
    let (mut has_speeds, mut last, mut manager) = (false, None, None);
    while lines.advance()? {
        let row = Row::parse(lines.text()).filter(|row| row.has_speed || !has_speeds);
        let Some(row) = row else {
            lines.skip_foreign("a line of opensm-subnet.lst")?;
            continue;
        };
        assembly.count_line(lines, 0)?;
        has_speeds = row.has_speed;
        let mut port_of = |end: &End<'_>| -> Result<PortId> {
            let node = match by_guid.get(&(end.kind, end.guid)) {
                Some(&node) => node,
                None => assembly.add_node(lines, end.node())?,
            };
            by_guid.insert((end.kind, end.guid), node);
            let port = assembly.port(lines, lines.number(), node, end.number)?;
            manager = manager.or(end.is_manager.then_some(node));
            assembly.confirm(lines, lines.number(), port, end.port_guid, end.lid);
            let addressed = assembly.model.addressed(port);
            let addressed = &mut assembly.model[addressed];
            (addressed.guid, addressed.lid) = (end.port_guid, end.lid);
            Ok(port)
        };
        let ports = [port_of(&row.ends[0])?, port_of(&row.ends[1])?];
        assembly.set_rate(lines, lines.number(), ports[0], row.rate);
        assembly.model[ports[0]].state = Some(row.state);
        assembly.link(lines, lines.number(), ports)?;
        last = Some(ports[0]);
    }
    let mut model = assembly.finish(lines, manager)?;
    model.lacks_lmc = true;
    if let Some(last) = last.filter(|&last| may_go_on(&model, last)) {
        let name = Quoted(&model.nodes[last.node].description);
        let warning = format!(
            "the file ends at port {} of its only switch, {name}; if a higher port is cabled, \
             it is cut short",
            last.number
        );
        model.warn(lines.locate(lines.number(), warning));
        // A subnet with one adapter is far less likely than a cut.
        model.is_partial |= model.nodes.len() == 2;
    }
    Ok(model)
}

/// Whether a longer file may start with these very lines.
///
/// Nodes are listed one after another, each with its ports in order. A cut goes unnoticed only
/// inside the last switch, when all that is lost hangs on that switch alone. What is left is then,
/// byte for byte, the file of a smaller subnet, so it cannot be refused.
fn may_go_on(model: &Model, last: PortId) -> bool {
    let node = &model.nodes[last.node];
    let switches = model.nodes.iter().filter(|node| node.is_switch()).count();
    node.is_switch() && switches == 1 && last.number < node.port_count()
}
