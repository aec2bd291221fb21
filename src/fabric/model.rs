//! How a topology is stored. [`super::topology`] is the public view of it.

use std::{
    collections::HashMap,
    ops::{Index, IndexMut, Range},
};

use super::{DirectedPath, NodeKind, PhysicalState, PortState, Rate, Topology, rate::Modes};

/// Port number 255 means "no port" in a forwarding table and "all ports" in a counter query.
pub(super) const MAX_PORTS: u8 = 254;
pub(super) const MAX_UNICAST_LID: u16 = 0xbfff;
/// More than a subnet has LIDs for.
pub(super) const MAX_NODES: usize = 65_536;
/// A fat tree of four levels that uses up the LIDs has about a third of this.
pub(super) const MAX_SUBNET_PORTS: usize = 1 << 20;
const MAX_WARNINGS: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct PortId {
    pub node: usize,
    pub number: u8,
}

#[derive(Clone, Debug)]
pub(super) struct NodeData {
    pub kind: NodeKind,
    pub guid: u64,
    pub system_guid: u64,
    pub vendor_id: u32,
    pub device_id: u16,
    pub description: String,
    /// From a node-name map.
    pub name: Option<String>,
    pub enhanced_port0: bool,
    /// How discovery got here. Files do not say.
    pub path: Option<DirectedPath>,
    /// By number. A switch keeps its addresses in port 0, which other nodes leave empty.
    pub ports: Vec<PortData>,
}

impl NodeData {
    pub(super) fn new(kind: NodeKind, guid: u64, port_count: u8) -> Self {
        Self {
            kind,
            guid,
            system_guid: guid,
            vendor_id: 0,
            device_id: 0,
            description: String::new(),
            name: None,
            enhanced_port0: false,
            path: None,
            ports: vec![PortData::default(); usize::from(port_count) + 1],
        }
    }

    pub(super) fn is_switch(&self) -> bool {
        self.kind == NodeKind::Switch
    }

    pub(super) fn port_count(&self) -> u8 {
        (self.ports.len() - 1) as u8
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct PortData {
    pub guid: u64,
    pub lid: u16,
    pub lmc: u8,
    pub peer: Option<PortId>,
    pub state: Option<PortState>,
    pub physical_state: Option<PhysicalState>,
    pub rate: Option<Rate>,
    pub supported: Modes,
    pub enabled: Modes,
}

#[derive(Clone, Debug)]
pub(super) struct FailureData {
    pub node: usize,
    pub port: Option<u8>,
    pub reason: String,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Model {
    pub nodes: Vec<NodeData>,
    /// The port from which the subnet was explored.
    pub origin: Option<PortId>,
    pub failures: Vec<FailureData>,
    pub warnings: Vec<String>,
    unlisted_warnings: usize,
    pub skipped_lines: usize,
    /// It was read from a file that lacks a part of the subnet.
    pub is_partial: bool,
    pub is_contradictory: bool,
    /// It was read from a format that has only port GUIDs.
    pub lacks_node_guids: bool,
    /// It was read from a format that has no LMC.
    pub lacks_lmc: bool,
}

impl Model {
    pub(super) fn warn(&mut self, warning: String) {
        if self.warnings.len() < MAX_WARNINGS {
            return self.warnings.push(warning);
        }
        self.unlisted_warnings += 1;
        self.warnings.truncate(MAX_WARNINGS);
        self.warnings.push(format!("{} more warnings", self.unlisted_warnings));
    }

    pub(super) fn contradict(&mut self, warning: String) {
        self.is_contradictory = true;
        self.warn(warning);
    }

    /// Whether two ports are one, or are planes of one: a multi-plane adapter has a port on each
    /// plane, all with one GUID and LID.
    pub(super) fn is_one_owner(&self, a: PortId, b: PortId) -> bool {
        let addresses = |port| (self[port].guid, self[port].lid);
        a == b || a.node == b.node && self[a].guid != 0 && addresses(a) == addresses(b)
    }

    /// `port`, and the other planes of it that are in this subnet.
    pub(super) fn planes(&self, port: PortId) -> impl Iterator<Item = PortId> {
        let last = if port.number == 0 { 0 } else { self.nodes[port.node].port_count() };
        let all = (port.number.min(1)..=last).map(move |number| PortId { number, ..port });
        all.filter(move |&it| it == port || self.is_one_owner(it, port) && self.is_reached(it))
    }

    /// The port that holds the GUID and LIDs for `port`.
    pub(super) fn addressed(&self, port: PortId) -> PortId {
        if self.nodes[port.node].is_switch() { PortId { number: 0, ..port } } else { port }
    }

    /// The ports that have LIDs in this subnet, each with its base LID.
    pub(super) fn endpoints(&self) -> impl Iterator<Item = PortId> {
        let all = self.nodes.iter().enumerate().flat_map(|(node, data)| {
            let numbers = if data.is_switch() { 0..=0 } else { 1..=data.port_count() };
            numbers.map(move |number| PortId { node, number })
        });
        all.filter(|&port| self.is_reached(port) && !lids(self[port].lid, 0).is_empty())
    }

    /// Whether `port` is known to be in this subnet. An adapter's other port may be in another,
    /// where its LID means something else.
    pub(super) fn is_reached(&self, port: PortId) -> bool {
        self.nodes[port.node].is_switch() || self[port].peer.is_some() || self.origin == Some(port)
    }

    /// Cables two ports together, unless one of them already leads elsewhere.
    #[must_use]
    pub(super) fn connect(&mut self, a: PortId, b: PortId) -> bool {
        let free = self[a].peer.is_none_or(|peer| peer == b)
            && self[b].peer.is_none_or(|peer| peer == a)
            && a != b;
        if free {
            self[a].peer = Some(b);
            self[b].peer = Some(a);
        }
        free
    }

    /// The LIDs that two ports claim, each with its first two claimants.
    pub(super) fn duplicate_lids(&self) -> Vec<(u16, [PortId; 2])> {
        let mut owners = HashMap::new();
        let mut duplicates = Vec::new();
        for port in self.endpoints() {
            let mut claimed = lids(self[port].lid, self[port].lmc);
            duplicates.extend(claimed.find_map(|lid| {
                let rival = owners.insert(lid, port).filter(|&it| !self.is_one_owner(it, port))?;
                Some((lid, [rival, port]))
            }));
        }
        duplicates
    }

    pub(super) fn finish(self) -> Topology {
        let mut topology = Topology(self);
        for (lid, ports) in topology.0.duplicate_lids() {
            let [first, second] = ports.map(|port| topology.port(port));
            let warning = format!("LID {lid} belongs to both {first} and {second}");
            topology.0.contradict(warning);
        }
        topology
    }
}

impl Index<PortId> for Model {
    type Output = PortData;

    fn index(&self, port: PortId) -> &PortData {
        &self.nodes[port.node].ports[usize::from(port.number)]
    }
}

impl IndexMut<PortId> for Model {
    fn index_mut(&mut self, port: PortId) -> &mut PortData {
        &mut self.nodes[port.node].ports[usize::from(port.number)]
    }
}

/// The unicast LIDs of a port. `lmc` is at most 7.
pub(super) fn lids(base: u16, lmc: u8) -> Range<u16> {
    match base {
        1..=MAX_UNICAST_LID => base..(base + (1 << lmc)).min(MAX_UNICAST_LID + 1),
        _ => 0..0,
    }
}

/// `text` with a space for each character that could steer a terminal or that XML forbids. Any
/// host can set its own description, so each passes through here.
pub(super) fn printable(text: &str) -> String {
    let is_hazard = |c: char| {
        c.is_control()
            || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
    };
    text.replace(is_hazard, " ")
}
