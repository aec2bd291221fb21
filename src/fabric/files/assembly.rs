//! Builds a topology from the lines of a file, and checks that it is whole and agrees with itself.
//!
//! No topology format has an end mark, but each lists every link from both of its ends. A link
//! that is listed from one end only is how a lost part of the file shows.

use std::{
    collections::{HashMap, HashSet},
    fmt::Display,
};

use super::{Lines, failures};
use crate::{
    Result,
    fabric::{
        Rate,
        model::{MAX_NODES, MAX_SUBNET_PORTS, Model, NodeData, PortData, PortId},
    },
    units::Quoted,
};

/// Of all the names that a reader holds. A node's own description has at most 64 bytes.
const MAX_NAME_BYTES: usize = 64 << 20;

#[derive(Default)]
pub(super) struct Assembly {
    pub model: Model,
    /// Each port that a line lists a link from, and that line.
    listed: Vec<(PortId, usize)>,
    allows_one_sided_links: bool,
    ports: usize,
    port_lines: usize,
    name_bytes: usize,
}

impl Assembly {
    /// Counts a port's line, of which `name_bytes` are held, against the limits.
    pub(super) fn count_line(&mut self, lines: &Lines<'_>, name_bytes: usize) -> Result<()> {
        self.port_lines += 1;
        self.count_names(lines, name_bytes)
    }

    pub(super) fn count_names(&mut self, lines: &Lines<'_>, bytes: usize) -> Result<()> {
        self.name_bytes += bytes;
        if self.ports.max(self.port_lines) > MAX_SUBNET_PORTS {
            return Err(lines.over_limit(format_args!("{MAX_SUBNET_PORTS} ports")));
        }
        if self.name_bytes > MAX_NAME_BYTES {
            return Err(lines.over_limit("64 MiB of names"));
        }
        Ok(())
    }

    pub(super) fn add_node(&mut self, lines: &Lines<'_>, node: NodeData) -> Result<usize> {
        if self.model.nodes.len() == MAX_NODES {
            return Err(lines.over_limit(format_args!("{MAX_NODES} nodes")));
        }
        self.ports += usize::from(node.port_count());
        self.count_names(lines, node.description.len())?;
        self.model.nodes.push(node);
        Ok(self.model.nodes.len() - 1)
    }

    /// For the formats that do not say how many ports a node has.
    pub(super) fn grow_to(&mut self, lines: &Lines<'_>, port: PortId) -> Result<()> {
        let node = &mut self.model.nodes[port.node];
        let more = usize::from(port.number.saturating_sub(node.port_count()));
        node.ports.resize(node.ports.len() + more, PortData::default());
        self.ports += more;
        self.count_names(lines, 0)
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
        if let (Some(here), Some(there)) = (self.model[near].rate, self.model[far].rate)
            && here.contradicts(there)
        {
            self.contradiction(lines, line, near, here, there);
        }
        self.listed.push((near, line));
        Ok(())
    }

    pub(super) fn set_rate(
        &mut self,
        lines: &Lines<'_>,
        line: usize,
        port: PortId,
        rate: Option<Rate>,
    ) {
        match (std::mem::replace(&mut self.model[port].rate, rate), rate) {
            (Some(earlier), Some(rate)) if rate.contradicts(earlier) => {
                self.contradiction(lines, line, port, rate, earlier);
            }
            _ => {}
        }
    }

    /// Checks what `line` says of a port's GUID and LID, where 0 is nothing, against what is known.
    pub(super) fn confirm(
        &mut self,
        lines: &Lines<'_>,
        line: usize,
        port: PortId,
        guid: u64,
        lid: u16,
    ) {
        let PortData { guid: known_guid, lid: known_lid, .. } =
            self.model[self.model.addressed(port)];
        if lid != known_lid && lid != 0 && known_lid != 0 {
            self.contradiction(lines, line, port, format_args!("LID {lid}"), known_lid);
        } else if guid != known_guid && guid != 0 && known_guid != 0 {
            let (here, there) = (format!("GUID {guid:#018x}"), format!("{known_guid:#018x}"));
            self.contradiction(lines, line, port, here, there);
        }
    }

    fn contradiction(
        &mut self,
        lines: &Lines<'_>,
        line: usize,
        port: PortId,
        here: impl Display,
        there: impl Display,
    ) {
        let message = format!("{} has {here} here, and {there} in another line", self.name(port));
        self.model.contradict(lines.locate(line, message));
    }

    /// Takes links that are listed from one end only as a sign that `why`.
    pub(super) fn allow_one_sided_links(&mut self, lines: &Lines<'_>, why: &str) {
        self.allows_one_sided_links = true;
        if let Some((line, problem)) = self.one_sided_link() {
            self.model.is_partial = true;
            self.model.warn(lines.locate(line, format_args!("{problem}; {why}")));
        }
    }

    /// The line of the first link that is listed from one end only, and what is wrong with it.
    fn one_sided_link(&self) -> Option<(usize, String)> {
        let listed: HashSet<_> = self.listed.iter().map(|&(port, _)| port).collect();
        self.listed.iter().find_map(|&(near, line)| {
            let far = self.model[near].peer.filter(|far| !listed.contains(far))?;
            let (near, far) = (self.name(near), self.name(far));
            Some((line, format!("{near} is cabled to {far}, which no line confirms")))
        })
    }

    /// `origin` is the node on which the tool ran, if that is known.
    pub(super) fn finish(mut self, lines: &Lines<'_>, origin: Option<usize>) -> Result<Model> {
        if !self.allows_one_sided_links
            && let Some((line, problem)) = self.one_sided_link()
        {
            return Err(cut_short(lines, line, &problem));
        }
        if self.listed.is_empty() {
            return Err(lines.error("the file ends before any link; is it cut short?"));
        }
        let mut by_guid = HashMap::new();
        for index in 0..self.model.nodes.len() {
            let guid = self.model.nodes[index].guid;
            if let Some(other) = by_guid.insert(guid, index).filter(|_| guid != 0) {
                let [a, b] = [other, index].map(|it| Quoted(&self.model.nodes[it].description));
                self.model.contradict(format!("GUID {guid:#018x} belongs to both {a} and {b}"));
            }
        }
        failures::record(&mut self.model, origin, lines);
        self.model.skipped_lines = lines.skipped;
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
