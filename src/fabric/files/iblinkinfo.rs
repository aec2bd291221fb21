//! The output of `iblinkinfo`: a heading for each node, and a line for each of its ports.
//!
//! ```text
//! CA: node1:
//!       0x11   1    1[  ] ==( 4X  53.125 Gbps Active/  LinkUp)==>   2    7[  ] "leaf" ( )
//! Switch: 0x20 leaf:
//!              2    7[  ] ==( 4X  53.125 Gbps Active/  LinkUp)==>   1    1[  ] "node1" ( )
//! ```
//!
//! With `--line` there are no headings, and so no kinds, and both ends have their GUIDs.

use std::collections::HashMap;

use super::{
    Lines,
    port_rows::{End, Row, Rows},
    scan::{self, Scan, physical_port, starts_with},
};
use crate::{
    Result,
    fabric::{
        NodeKind, PhysicalState, PortState, Rate,
        model::{Model, printable},
        rate::Speed,
    },
};

const KINDS: [(&str, NodeKind); 4] = [
    ("Switch:", NodeKind::Switch),
    ("Switch ", NodeKind::Switch),
    ("CA:", NodeKind::Ca),
    ("Router:", NodeKind::Router),
];
const STATES: [(&str, PortState); 4] = [
    ("Down", PortState::Down),
    ("Initialize", PortState::Initialize),
    ("Armed", PortState::Armed),
    ("Active", PortState::Active),
];
const PHYSICAL_STATES: [(&str, PhysicalState); 7] = [
    ("Sleep", PhysicalState::Sleep),
    ("Polling", PhysicalState::Polling),
    ("Disabled", PhysicalState::Disabled),
    ("PortConfigurationTraining", PhysicalState::Training),
    ("LinkUp", PhysicalState::LinkUp),
    ("LinkErrorRecovery", PhysicalState::LinkErrorRecovery),
    ("PhyTest", PhysicalState::PhyTest),
];
const MAX_PLANES: usize = 4;

pub(super) fn recognises(line: &str) -> bool {
    Heading::parse(line).is_some() || line.contains("] ==(")
}

struct Heading {
    kind: NodeKind,
    /// A switch's. Other nodes have one in each line.
    guid: Option<u64>,
    description: String,
}

impl Heading {
    fn parse(line: &str) -> Option<Self> {
        let mut scan = Scan(line.strip_suffix(':')?);
        let kind = scan.one_of(&KINDS)?;
        let guid = if kind == NodeKind::Switch { Some(guid(&mut scan)??) } else { None };
        Some(Self { kind, guid, description: printable(scan.rest()) })
    }
}

/// A GUID, if one comes next.
fn guid(scan: &mut Scan<'_>) -> Option<Option<u64>> {
    if starts_with(scan.0, "0x") { scan.hex().map(Some) } else { Some(None) }
}

/// `2    7[  ]`, where the brackets may hold a chassis's own number for the port.
fn lid_and_port(scan: &mut Scan<'_>) -> Option<(u16, u8)> {
    let (lid, number) = (scan.decimal()?, physical_port(scan.decimal()?)?);
    scan.literal("[").and_then(|()| scan.until("]")).map(|_| (lid, number))
}

/// A description in quotes, which may itself hold some, and what follows it.
fn description<'a>(scan: &mut Scan<'a>) -> Option<String> {
    scan.literal("\"")?;
    let (description, rest) = scan.0.rsplit_once('"')?;
    scan.0 = rest;
    Some(printable(description.trim_start()))
}

fn row(text: &str, line: usize, heading: Option<&Heading>) -> Option<Row> {
    let (near, rest) = text.split_once(" ==(")?;
    let (link, far) = rest.split_once("==>")?;
    let mut scan = Scan(near);
    let own_guid = guid(&mut scan)?;
    let (kind, description) = match heading {
        _ if scan.rest().starts_with('"') => (NodeKind::Ca, self::description(&mut scan)?),
        Some(heading) => (heading.kind, heading.description.clone()),
        None => return None,
    };
    let (lid, number) = lid_and_port(&mut scan)?;
    let near = End { kind, lid, number, guid: own_guid.or_else(|| heading?.guid)?, description };

    let (rate_and_state, physical) = link.split_once('/')?;
    let (rate, state) = rate_and_state.rsplit_once(' ').unwrap_or(("", rate_and_state));
    let state = Scan(state).one_of(&STATES)?;
    let rate = if state == PortState::Down { None } else { self::rate(rate) };
    let state = Some((state, Scan(physical).one_of(&PHYSICAL_STATES)));

    let mut scan = Scan(far);
    if scan.literal("[").or_else(|| scan.literal("\"Port not available\"")).is_some() {
        return Some(Row { line, near, state, rate, far: None });
    }
    let (guid, (lid, number)) = (guid(&mut scan)?.unwrap_or(0), lid_and_port(&mut scan)?);
    let far =
        End { kind: NodeKind::Ca, lid, number, guid, description: self::description(&mut scan)? };
    scan.0.ends_with(')').then_some(Row { line, near, state, rate, far: Some(far) })
}

/// `4X  25.78125 Gbps`. A release prints `undefined` for a width or a speed that is newer than it.
fn rate(text: &str) -> Option<Rate> {
    let mut scan = Scan(text);
    let width = scan.word()?;
    let is_fdr10 = scan::find(text, "FDR10").is_some();
    let speed = if is_fdr10 { Some(Speed::Fdr10) } else { scan.word().and_then(Speed::parse) };
    Rate::from_width(width, speed)
}

pub(super) fn read(lines: &mut Lines<'_>) -> Result<Model> {
    let (mut rows, mut heading) = (Rows::ascending(), None);
    while lines.advance()? {
        if let Some(row) = row(lines.text(), lines.number(), heading.as_ref()) {
            rows.push(lines, row)?;
        } else if let Some(next) = Heading::parse(lines.text()) {
            heading = Some(next);
        } else {
            lines.skip_foreign("a node's heading or a port of `iblinkinfo`")?;
        }
    }
    if heading.is_none() {
        find_switches(&mut rows.rows);
    }
    identify_far_ends(&mut rows.rows, lines)?;
    let (mut assembly, origin) = rows.assemble(lines)?;
    // The tool has several flags that leave nodes out, and nothing tells that from a cut.
    assembly.allow_one_sided_links(lines, "the file lists only a part of the subnet");
    assembly.finish(lines, origin)
}

/// A switch's ports share a GUID. So do the planes of an XDR adapter, which are few and all up.
fn find_switches(rows: &mut [Row]) {
    for node in rows.chunk_by_mut(|a, b| a.near.guid == b.near.guid) {
        let is_plane = |row: &Row| row.rate.is_some_and(|rate| rate.speed == Some(Speed::Xdr));
        if node.len() > MAX_PLANES || node.len() > 1 && !node.iter().all(is_plane) {
            node.iter_mut().for_each(|row| row.near.kind = NodeKind::Switch);
        }
    }
}

/// Gives each far end the kind and the GUID that it has in its own line.
fn identify_far_ends(rows: &mut [Row], lines: &Lines<'_>) -> Result<()> {
    // Before a subnet manager has run, every LID is 0.
    let key = |end: &End, has_guids: bool| match (has_guids, end.lid) {
        (true, _) => (end.guid, end.number, String::new()),
        (false, 0) => (0, end.number, end.description.clone()),
        (false, lid) => (lid.into(), end.number, String::new()),
    };
    let has_guids = rows.iter().flat_map(|row| &row.far).any(|far| far.guid != 0);
    let mut known = HashMap::new();
    for Row { near, .. } in rows.iter().filter(|row| row.far.is_some()) {
        let own = Some((near.kind, near.guid));
        let entry = known.entry(key(near, has_guids)).or_insert(own);
        *entry = entry.filter(|_| *entry == own);
    }
    for row in rows {
        let Some(far) = &mut row.far else { continue };
        match known.get(&key(far, has_guids)) {
            Some(&Some(identity)) => (far.kind, far.guid) = identity,
            Some(None) => {
                let problem = "two ports fit this line's far end; use `iblinkinfo --line`";
                return Err(lines.error_at(row.line, problem));
            }
            None => {}
        }
    }
    Ok(())
}
