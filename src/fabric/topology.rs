//! Nodes, ports and the cables between them.

use std::{
    fmt,
    hash::{Hash, Hasher},
    ptr,
};

use super::{
    DirectedPath, NodeKind, PhysicalState, PortState, Rate,
    files::find,
    model::{Model, NodeData, PortData, PortId, lids},
};
use crate::units::Lid;

/// The nodes of a subnet and the links between them, from [`Client::discover`](super::Client::discover)
/// or a file. It displays in the format of `ibnetdiscover`, which ibsim loads too.
///
/// ```
/// use eagerlink::{fabric::Topology, units::Lid};
///
/// let topology: Topology = "\
/// CA 1 1 0x11 4x HDR - SW 2 7 0x20 ( 'node1' - 'leaf' )
/// SW 2 7 0x20 4x HDR - CA 1 1 0x11 ( 'leaf' - 'node1' )
/// ".parse()?;
/// let port = topology.port_with_lid(Lid::new(1)).unwrap();
/// assert_eq!(port.peer().unwrap().to_string(), "leaf port 7");
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Topology(pub(super) Model);

impl Topology {
    /// Every node, in the order found.
    pub fn nodes(&self) -> impl ExactSizeIterator<Item = Node<'_>> + Clone {
        (0..self.0.nodes.len()).map(|index| self.node(index))
    }

    /// Every port of this subnet: all of a switch's, cabled or not, and those of other nodes that
    /// a link leads to. An adapter's port that is down or in another subnet is not among them.
    pub fn ports(&self) -> impl Iterator<Item = Port<'_>> + Clone {
        self.nodes().flat_map(Node::ports).filter(|port| self.0.is_reached(port.id))
    }

    /// Every link once, as its two ends.
    pub fn links(&self) -> impl Iterator<Item = [Port<'_>; 2]> + Clone {
        let both_ways = self.ports().filter_map(|port| Some([port, port.peer()?]));
        both_ways.filter(|[near, far]| near.id < far.id)
    }

    /// The port that answers to `lid`. For a switch that is port 0.
    pub fn port_with_lid(&self, lid: Lid) -> Option<Port<'_>> {
        let owns = |&port: &PortId| lids(self.0[port].lid, self.0[port].lmc).contains(&lid.get());
        self.0.endpoints().find(owns).map(|port| self.port(port))
    }

    /// The port from which the subnet was explored, if that is known.
    pub fn origin(&self) -> Option<Port<'_>> {
        self.0.origin.map(|port| self.port(port))
    }

    /// The queries that got no answer. Nodes may be missing behind each.
    pub fn failures(&self) -> impl ExactSizeIterator<Item = Failure<'_>> {
        self.0.failures.iter().map(|failure| Failure {
            node: self.node(failure.node),
            port: failure.port,
            reason: failure.reason.clone(),
        })
    }

    /// Oddities for people to read, such as a LID that two ports claim.
    pub fn warnings(&self) -> &[String] {
        &self.0.warnings
    }

    /// False if a query failed, if the file has only a part of the subnet, or if it is not
    /// [consistent](Topology::is_consistent).
    pub fn is_complete(&self) -> bool {
        self.0.failures.is_empty() && !self.0.is_partial && self.is_consistent()
    }

    /// False if two ports claim one LID, or if the file gives two nodes one GUID, or one port two
    /// LIDs, GUIDs or rates. The [warnings](Topology::warnings) say where.
    pub fn is_consistent(&self) -> bool {
        !self.0.is_contradictory
    }

    /// How many lines of its file were a tool's messages, prompts or titles.
    pub fn skipped_lines(&self) -> usize {
        self.0.skipped_lines
    }

    pub(super) fn node(&self, index: usize) -> Node<'_> {
        Node { topology: self, index }
    }

    pub(super) fn port(&self, id: PortId) -> Port<'_> {
        Port { topology: self, id }
    }
}

/// A switch, adapter or router of a [`Topology`]. It displays as its description, or else its GUID.
#[derive(Clone, Copy)]
pub struct Node<'t> {
    pub(super) topology: &'t Topology,
    pub(super) index: usize,
}

impl<'t> Node<'t> {
    /// What it is.
    pub fn kind(self) -> NodeKind {
        self.data().kind
    }

    /// The node GUID. `ibnetdiscover -p` and `iblinkinfo` lack it, so there a port's GUID stands in.
    pub fn guid(self) -> u64 {
        self.data().guid
    }

    /// The GUID that the nodes of one chassis share.
    pub fn system_guid(self) -> u64 {
        self.data().system_guid
    }

    /// The maker's OUI, or 0 if it is not known.
    pub fn vendor_id(self) -> u32 {
        self.data().vendor_id
    }

    /// The maker's number for the chip, or 0 if it is not known.
    pub fn device_id(self) -> u16 {
        self.data().device_id
    }

    /// The name that the node gives itself or [was given](Topology::rename), with spaces for
    /// control characters. It need not be unique.
    pub fn description(self) -> &'t str {
        self.data().name.as_ref().unwrap_or(&self.data().description)
    }

    /// Whether all of it was read, whatever is missing elsewhere in the topology.
    pub fn is_complete(self) -> bool {
        let model = &self.topology.0;
        let has_failed = model.failures.iter().any(|failure| failure.node == self.index);
        !has_failed && !model.is_partial && !model.is_contradictory
    }

    /// Whether it is an adapter or router in its own right. The aggregation node inside a switch
    /// with SHARP also calls itself an adapter, and is not.
    pub fn is_host(self) -> bool {
        !self.data().is_switch() && find(&self.data().description, "Aggregation Node").is_none()
    }

    /// The route by which discovery reached it. Files do not give it.
    pub fn directed_path(self) -> Option<&'t DirectedPath> {
        self.data().path.as_ref()
    }

    /// The physical ports, in order from 1.
    pub fn ports(self) -> impl ExactSizeIterator<Item = Port<'t>> + Clone {
        let id = move |number| PortId { node: self.index, number };
        (1..=self.data().port_count()).map(move |number| self.topology.port(id(number)))
    }

    /// The port with this number. Only a switch has a port 0, which is its own address.
    pub fn port(self, number: u8) -> Option<Port<'t>> {
        let first = if self.data().is_switch() { 0 } else { 1 };
        let exists = (first..=self.data().port_count()).contains(&number);
        exists.then(|| self.topology.port(PortId { node: self.index, number }))
    }

    pub(super) fn data(self) -> &'t NodeData {
        &self.topology.0.nodes[self.index]
    }
}

impl fmt::Display for Node<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.description().trim() {
            "" => write!(f, "{:#018x}", self.guid()),
            description => f.write_str(description),
        }
    }
}

impl fmt::Debug for Node<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} ({:#018x})", self.description(), self.guid())
    }
}

impl PartialEq for Node<'_> {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.topology, other.topology) && self.index == other.index
    }
}

impl Eq for Node<'_> {}

impl Hash for Node<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.index.hash(state);
    }
}

/// A port of a [`Node`]. It displays as `leaf01 port 5`.
#[derive(Clone, Copy)]
pub struct Port<'t> {
    pub(super) topology: &'t Topology,
    pub(super) id: PortId,
}

impl<'t> Port<'t> {
    /// The node that it is part of.
    pub fn node(self) -> Node<'t> {
        self.topology.node(self.id.node)
    }

    /// Its number on that node.
    pub fn number(self) -> u8 {
        self.id.number
    }

    /// The port GUID, which the ports of a switch share, or 0 if it is not known.
    pub fn guid(self) -> u64 {
        self.addresses().guid
    }

    /// The base LID, which the ports of a switch share, if one is assigned and known.
    pub fn lid(self) -> Option<Lid> {
        Some(Lid::new(self.addresses().lid)).filter(|lid| lid.is_unicast())
    }

    /// The port answers to 2 to the power of this many LIDs. It is 0 if the file does not say.
    pub fn lmc(self) -> u8 {
        self.addresses().lmc
    }

    /// The other end of its cable.
    pub fn peer(self) -> Option<Port<'t>> {
        self.data().peer.map(|peer| self.topology.port(peer))
    }

    /// The logical state, if the port answered or the file gives it.
    pub fn state(self) -> Option<PortState> {
        self.data().state
    }

    /// The physical state, if the port answered.
    pub fn physical_state(self) -> Option<PhysicalState> {
        self.data().physical_state
    }

    /// The width and speed of its link.
    pub fn rate(self) -> Option<Rate> {
        self.data().rate
    }

    /// Whether it has a link that carries no data, because one end is known not to be active.
    pub fn has_inactive_link(self) -> bool {
        let inactive = |end: Port<'_>| end.state().is_some_and(|state| state != PortState::Active);
        self.peer().is_some_and(|peer| inactive(self) || inactive(peer))
    }

    pub(super) fn data(self) -> &'t PortData {
        &self.topology.0[self.id]
    }

    fn addresses(self) -> &'t PortData {
        &self.topology.0[self.topology.0.addressed(self.id)]
    }
}

impl fmt::Display for Port<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} port {}", self.node(), self.number())
    }
}

impl fmt::Debug for Port<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} port {}", self.node(), self.number())
    }
}

impl PartialEq for Port<'_> {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.topology, other.topology) && self.id == other.id
    }
}

impl Eq for Port<'_> {}

impl Hash for Port<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

/// Something that could not be read from a node. What it concerns is unknown, not healthy.
#[derive(Clone, Debug)]
pub struct Failure<'t> {
    pub(super) node: Node<'t>,
    pub(super) port: Option<u8>,
    pub(super) reason: String,
}

impl<'t> Failure<'t> {
    /// The node that was asked, or the last one before a neighbour that stayed silent.
    pub fn node(&self) -> Node<'t> {
        self.node
    }

    /// The port, unless it concerns the whole node.
    pub fn port(&self) -> Option<Port<'t>> {
        self.node.port(self.port?)
    }

    /// What was asked and what came of it, in words for people.
    pub fn reason(&self) -> &str {
        &self.reason
    }

    pub(super) fn at(port: Port<'t>, reason: String) -> Self {
        Self { node: port.node(), port: Some(port.number()), reason }
    }
}

impl fmt::Display for Failure<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port() {
            Some(port) => write!(f, "{port}: {}", self.reason),
            None => write!(f, "{}: {}", self.node, self.reason),
        }
    }
}
