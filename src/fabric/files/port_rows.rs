//! The formats that have a line for each port and no node GUIDs: `ibnetdiscover -p` and `iblinkinfo`.

use std::collections::{HashMap, HashSet};

use super::{Lines, assembly::Assembly};
use crate::{
    Result,
    fabric::{
        NodeKind, PhysicalState, PortState, Rate,
        model::{FailureData, MAX_NODES, NodeData, PortId},
    },
};

/// The ports of one adapter have GUIDs at most this far apart.
const SIBLING_GUID_SPAN: u64 = 8;

pub(super) struct End {
    pub kind: NodeKind,
    pub lid: u16,
    pub number: u8,
    pub guid: u64,
    pub description: String,
}

impl End {
    /// The LID keeps two ports with one GUID apart.
    pub(super) fn key(&self) -> (NodeKind, u64, u16) {
        (self.kind, self.guid, self.lid)
    }

    /// Whether this is another port of the adapter in the line before.
    fn is_sibling_of(&self, previous: &Self, ascends: bool) -> bool {
        self.kind != NodeKind::Switch
            && (self.kind, &self.description) == (previous.kind, &previous.description)
            && if ascends { self.number > previous.number } else { self.number < previous.number }
            && self.guid.abs_diff(previous.guid) <= SIBLING_GUID_SPAN
    }
}

pub(super) struct Row {
    pub line: usize,
    pub near: End,
    pub state: Option<(PortState, Option<PhysicalState>)>,
    pub rate: Option<Rate>,
    pub far: Option<End>,
}

#[derive(Default)]
pub(super) struct Rows {
    pub rows: Vec<Row>,
    /// Whether a node's lowest port comes first.
    ascends: bool,
    /// The first GUID of each node, to refuse too many of them at once.
    nodes: HashSet<u64>,
    assembly: Assembly,
    by_key: HashMap<(NodeKind, u64, u16), usize>,
}

impl Rows {
    pub(super) fn ascending() -> Self {
        Self { ascends: true, ..Self::default() }
    }

    pub(super) fn push(&mut self, lines: &Lines<'_>, row: Row) -> Result<()> {
        let far = row.far.as_ref().map_or(0, |far| far.description.len());
        self.assembly.count_line(lines, row.near.description.len() + far)?;
        if !self.rows.last().is_some_and(|last| row.near.is_sibling_of(&last.near, self.ascends)) {
            self.nodes.insert(row.near.guid);
        }
        if self.nodes.len() > MAX_NODES {
            return Err(lines.over_limit(format_args!("{MAX_NODES} nodes")));
        }
        self.rows.push(row);
        Ok(())
    }

    /// Joins the rows up, and also gives the last row's node. Both tools list the nodes backwards,
    /// so that is where they ran.
    pub(super) fn assemble(&mut self, lines: &Lines<'_>) -> Result<(Assembly, Option<usize>)> {
        let rows = std::mem::take(&mut self.rows);
        let mut near_ports: Vec<PortId> = Vec::with_capacity(rows.len());
        for (index, row) in rows.iter().enumerate() {
            let previous = index
                .checked_sub(1)
                .filter(|&p| row.near.is_sibling_of(&rows[p].near, self.ascends));
            let sibling = previous.map(|p| near_ports[p].node);
            let near = self.port(lines, &row.near, sibling)?;
            self.assembly.set_rate(lines, row.line, near, row.rate);
            if let Some((state, physical_state)) = row.state {
                let model = &mut self.assembly.model;
                (model[near].state, model[near].physical_state) = (Some(state), physical_state);
                if state != PortState::Down && row.far.is_none() {
                    let reason = lines.locate(row.line, "the link was up, and nothing answered");
                    let (node, port) = (near.node, Some(near.number));
                    model.failures.push(FailureData { node, port, reason });
                }
            }
            near_ports.push(near);
        }
        let origin = near_ports.last().map(|port| port.node);
        for (row, near) in rows.iter().zip(near_ports) {
            if let Some(far) = &row.far {
                let far = self.port(lines, far, None)?;
                self.assembly.link(lines, row.line, [near, far])?;
                let far = &mut self.assembly.model[far];
                far.rate = far.rate.or(row.rate);
            }
        }
        let mut assembly = std::mem::take(&mut self.assembly);
        (assembly.model.lacks_lmc, assembly.model.lacks_node_guids) = (true, true);
        Ok((assembly, origin))
    }

    /// The port that `end` names. If it is new it joins `sibling`, or else a node of its own.
    fn port(&mut self, lines: &Lines<'_>, end: &End, sibling: Option<usize>) -> Result<PortId> {
        let index = match self.by_key.get(&end.key()).copied().or(sibling) {
            Some(index) => index,
            None => self.assembly.add_node(lines, NodeData::new(end.kind, end.guid, 0))?,
        };
        self.by_key.insert(end.key(), index);
        let port = PortId { node: index, number: end.number };
        self.assembly.grow_to(lines, port)?;
        let model = &mut self.assembly.model;
        if model.nodes[index].description.is_empty() {
            model.nodes[index].description.clone_from(&end.description);
        }
        let addressed = model.addressed(port);
        (model[addressed].guid, model[addressed].lid) = (end.guid, end.lid);
        Ok(port)
    }
}
