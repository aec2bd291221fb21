//! Builds a topology from the lines of a file, and checks that it is whole.
//!
//! No topology format has an end mark, but each lists every link from both of its ends. A link
//! that is listed from one end only is how a lost part of the file shows.

use std::collections::HashSet;

use super::Lines;
use crate::{
    Result,
    fabric::model::{MAX_NODES, Model, NodeData, PortId},
    units::Quoted,
};

#[derive(Default)]
pub(super) struct Assembly {
    pub model: Model,
    /// Each port that a line lists a link from, and that line.
    listed: Vec<(PortId, usize)>,
}

impl Assembly {
    pub(super) fn add_node(&mut self, lines: &Lines<'_>, node: NodeData) -> Result<usize> {
        if self.model.nodes.len() == MAX_NODES {
            return Err(lines.error(format_args!("a subnet cannot have over {MAX_NODES} nodes")));
        }
        self.model.nodes.push(node);
        Ok(self.model.nodes.len() - 1)
    }

    pub(super) fn port(
        &self,
        lines: &Lines<'_>,
        line: usize,
        node: usize,
        number: u8,
    ) -> Result<PortId> {
        let NodeData { description, .. } = &self.model.nodes[node];
        let count = self.model.nodes[node].port_count();
        if !(1..=count).contains(&number) {
            let message =
                format!("{} has ports 1 to {count}, and no port {number}", Quoted(description));
            return Err(lines.error_at(line, message));
        }
        Ok(PortId { node, number })
    }

    pub(super) fn link(
        &mut self,
        lines: &Lines<'_>,
        line: usize,
        [near, far]: [PortId; 2],
    ) -> Result<()> {
        if !self.model.connect(near, far) {
            let (near, far) = (self.name(near), self.name(far));
            let message = format!("{near} is cabled to {far} here, which another line contradicts");
            return Err(lines.error_at(line, message));
        }
        self.listed.push((near, line));
        Ok(())
    }

    /// The line of the first link that is listed from one end only, and what is wrong with it.
    pub(super) fn one_sided_link(&self) -> Option<(usize, String)> {
        let listed: HashSet<_> = self.listed.iter().map(|&(port, _)| port).collect();
        self.listed.iter().find_map(|&(near, line)| {
            let far = self.model[near].peer.filter(|far| !listed.contains(far))?;
            let (near, far) = (self.name(near), self.name(far));
            Some((line, format!("{near} is cabled to {far}, which no line confirms")))
        })
    }

    pub(super) fn finish(self, lines: &Lines<'_>) -> Result<Model> {
        if let Some((line, problem)) = self.one_sided_link() {
            return Err(cut_short(lines, line, &problem));
        }
        if self.listed.is_empty() {
            return Err(lines.error("the file ends before any link; is it cut short?"));
        }
        Ok(self.model)
    }

    fn name(&self, port: PortId) -> String {
        format!("{} port {}", Quoted(&self.model.nodes[port.node].description), port.number)
    }
}

pub(super) fn cut_short(lines: &Lines<'_>, line: usize, problem: &str) -> crate::Error {
    let end = lines.number();
    lines.error_at(line, format_args!("{problem}; is the file cut short at line {end}?"))
}
