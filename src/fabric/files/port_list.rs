//! The output of `ibnetdiscover -p`: a line for each port, node after node, highest port first.
//!
//! ```text
//! SW  2  8 0x0000000000000020 4x SDR                                   'leaf'
//! SW  2  7 0x0000000000000020 4x HDR - CA  1  1 0x0000000000000011 ( 'leaf' - 'node1' )
//! ```

use std::collections::HashMap;

use super::{
    Lines,
    assembly::{Assembly, cut_short},
    scan::{self, Scan, physical_port},
};
use crate::{
    Result,
    fabric::{
        NodeKind, Rate,
        model::{Model, NodeData, PortData, PortId, printable},
    },
};

/// The ports of one adapter have GUIDs at most this far apart.
const SIBLING_GUID_SPAN: u64 = 8;

pub(super) fn recognises(line: &str) -> bool {
    ["SW", "CA", "RT"].iter().any(|kind| line.starts_with(kind)) && line.contains("0x")
}

struct End {
    kind: NodeKind,
    lid: u16,
    number: u8,
    guid: u64,
    description: String,
}

impl End {
    fn parse(scan: &mut Scan<'_>) -> Option<Self> {
        let kind = match scan.word()? {
            "SW" => NodeKind::Switch,
            "CA" => NodeKind::Ca,
            "RT" => NodeKind::Router,
            _ => return None,
        };
        let (lid, number) = (scan.decimal()?, physical_port(scan.decimal()?)?);
        Some(Self { kind, lid, number, guid: scan.hex()?, description: String::new() })
    }

    /// The format has no node GUIDs. The LID keeps two ports with one GUID apart.
    fn key(&self) -> (NodeKind, u64, u16) {
        (self.kind, self.guid, self.lid)
    }

    /// Whether this is a lower port of the adapter in the line before.
    fn is_sibling_of(&self, previous: &Self) -> bool {
        self.kind != NodeKind::Switch
            && (self.kind, &self.description) == (previous.kind, &previous.description)
            && self.number < previous.number
            && self.guid.abs_diff(previous.guid) <= SIBLING_GUID_SPAN
    }
}

struct Row {
    line: usize,
    near: End,
    rate: Option<Rate>,
    far: Option<End>,
}

impl Row {
    fn parse(text: &str, line: usize) -> Option<Self> {
        let mut scan = Scan(text);
        let mut near = End::parse(&mut scan)?;
        let rate = scan::rate(scan.word()?, scan.word()?)?;
        if scan.literal("'").is_some() {
            near.description = printable(scan.0.strip_suffix('\'')?);
            return Some(Self { line, near, rate: None, far: None });
        }
        scan.literal("-")?;
        let mut far = End::parse(&mut scan)?;
        scan.literal("(")?;
        scan.literal("'")?;
        let names = scan.0.strip_suffix(')')?.trim_end().strip_suffix('\'')?;
        let (near_name, far_name) = names.split_once("' - '")?;
        (near.description, far.description) = (printable(near_name), printable(far_name));
        Some(Self { line, near, rate, far: Some(far) })
    }
}

#[derive(Default)]
struct Reader {
    assembly: Assembly,
    by_key: HashMap<(NodeKind, u64, u16), usize>,
}

impl Reader {
    /// The port that `end` names. If it is new it joins `sibling_node`, or else a node of its own.
    fn port(
        &mut self,
        lines: &Lines<'_>,
        end: &End,
        sibling_node: Option<usize>,
    ) -> Result<PortId> {
        let index = match self.by_key.get(&end.key()).copied().or(sibling_node) {
            Some(index) => index,
            None => self.assembly.add_node(lines, NodeData::new(end.kind, end.guid, 0))?,
        };
        self.by_key.insert(end.key(), index);
        let node = &mut self.assembly.model.nodes[index];
        node.ports.resize(node.ports.len().max(usize::from(end.number) + 1), PortData::default());
        if node.description.is_empty() {
            node.description.clone_from(&end.description);
        }
        let port = PortId { node: index, number: end.number };
        let addressed = self.assembly.model.addressed(port);
        let addressed = &mut self.assembly.model[addressed];
        (addressed.guid, addressed.lid) = (end.guid, end.lid);
        Ok(port)
    }
}

pub(super) fn read(lines: &mut Lines<'_>) -> Result<Model> {
    let mut rows = Vec::new();
    while lines.advance()? {
        let row = Row::parse(lines.text(), lines.number());
        rows.push(row.ok_or_else(|| lines.expected("a line of `ibnetdiscover -p`"))?);
    }
    let mut reader = Reader::default();
    let mut near_ports: Vec<PortId> = Vec::with_capacity(rows.len());
    for (index, row) in rows.iter().enumerate() {
        let previous = index.checked_sub(1).filter(|&p| row.near.is_sibling_of(&rows[p].near));
        near_ports.push(reader.port(lines, &row.near, previous.map(|p| near_ports[p].node))?);
    }
    for (row, near) in rows.iter().zip(near_ports) {
        if let Some(far) = &row.far {
            let far = reader.port(lines, far, None)?;
            reader.assembly.link(lines, row.line, [near, far])?;
            for end in [near, far] {
                reader.assembly.model[end].rate = row.rate;
            }
        }
    }
    let mut assembly = reader.assembly;
    assembly.model.lacks_lmc = true;
    match assembly.one_sided_link() {
        Some((line, problem)) if is_excerpt(&rows) => {
            let warning = format!("{problem}; the file is an excerpt, not a whole subnet");
            assembly.model.warnings.push(lines.locate(line, warning));
            Ok(Model { is_excerpt: true, ..assembly.model })
        }
        Some((line, problem)) => Err(cut_short(lines, line, &problem)),
        None if stops_inside_a_switch(&rows) && !is_excerpt(&rows) => {
            Err(lines.error("the file is cut short: it ends before port 1 of this switch"))
        }
        None => assembly.finish(lines),
    }
}

/// Whether somebody picked these lines out, as with `grep`. The tool itself lists each switch down
/// to port 1 before it goes on to another node, however early its output is cut.
fn is_excerpt(rows: &[Row]) -> bool {
    rows.windows(2).any(|pair| {
        let (this, next) = (&pair[0].near, &pair[1].near);
        this.kind == NodeKind::Switch && this.number > 1 && next.key() != this.key()
    })
}

fn stops_inside_a_switch(rows: &[Row]) -> bool {
    let [.., Row { near: before, .. }, Row { near: last, .. }] = rows else { return false };
    before.key() == last.key() && (2..before.number).contains(&last.number)
}
