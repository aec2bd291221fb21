//! The records of `ibnetdiscover`, and ibsim's net files, which are the same with less in them.
//!
//! ```text
//! switchguid=0x20(20)
//! Switch  8 "S-0000000000000020"  # "leaf" base port 0 lid 2 lmc 0
//! [7]  "H-0000000000000010"[1](11)  # "node1" lid 1 4xHDR
//!
//! caguid=0x10
//! Ca  1 "H-0000000000000010"  # "node1"
//! [1](11)  "S-0000000000000020"[7]  # lid 1 lmc 0 "leaf" lid 2 4xHDR
//! ```

use std::collections::HashMap;

use super::{
    Lines,
    assembly::{Assembly, cut_short},
    scan::{self, Scan, after, find, physical_port, starts_with},
};
use crate::{
    Result,
    fabric::{
        NodeKind, Rate,
        model::{Model, NodeData, PortId, printable},
    },
    units::Quoted,
};

/// Our own writer puts this first when queries failed, so that the file does not pass for whole.
pub(super) const INCOMPLETE_MARK: &str = "# Incomplete:";

const KEYS: [&str; 7] =
    ["vendid", "devid", "sysimgguid", "switchguid", "caguid", "hcaguids", "rtguid"];
const KINDS: [(&str, NodeKind); 4] = [
    ("Switch", NodeKind::Switch),
    ("Ca", NodeKind::Ca),
    ("Hca", NodeKind::Ca),
    ("Rt", NodeKind::Router),
];
/// The headings that `ibnetdiscover -g` adds.
const HEADINGS: [&str; 3] = ["Chassis ", "Non-Chassis Nodes", "Hostname: "];

pub(super) fn recognises(line: &str) -> bool {
    key_of(line).is_some() || NodeLine::parse(line).is_some() || LinkLine::parse(line).is_some()
}

fn key_of(line: &str) -> Option<(&str, Scan<'_>)> {
    let (key, value) = line.split_once('=')?;
    KEYS.into_iter().find(|it| it.eq_ignore_ascii_case(key.trim_end())).zip(Some(Scan(value)))
}

/// What the `key=value` lines say about the next node.
#[derive(Default, PartialEq)]
struct Identity {
    vendor_id: Option<u32>,
    device_id: Option<u16>,
    system_guid: Option<u64>,
    guid: Option<u64>,
    port_guid: Option<u64>,
}

impl Identity {
    fn set(&mut self, key: &str, mut value: Scan<'_>) -> Option<()> {
        match key {
            "vendid" => self.vendor_id = Some(value.number()?),
            "devid" => self.device_id = Some(value.number()?),
            "sysimgguid" => self.system_guid = Some(value.number()?),
            _ => (self.guid, self.port_guid) = (Some(value.number()?), port_guid(&mut value)?),
        }
        (value.rest().is_empty() || value.rest().starts_with('#')).then_some(())
    }
}

/// An optional `(guid)`.
fn port_guid(scan: &mut Scan<'_>) -> Option<Option<u64>> {
    if scan.literal("(").is_none() {
        return Some(None);
    }
    let guid = scan.hex()?;
    scan.literal(")").map(|()| Some(guid))
}

/// A comment, split around the description. That may itself hold quotes.
#[derive(Default)]
struct Comment<'a> {
    before: &'a str,
    description: Option<&'a str>,
    after: &'a str,
}

impl<'a> Comment<'a> {
    fn parse(rest: &'a str) -> Option<Self> {
        let Some((_, comment)) = rest.split_once('#') else { return Some(Self::default()) };
        let Some((before, quoted)) = comment.split_once('"') else {
            return Some(Self { before: comment, description: None, after: comment });
        };
        let (description, after) = quoted.rsplit_once('"')?;
        Some(Self { before, description: Some(description), after })
    }
}

/// The optional `lid N` and `lmc N` in `text`.
fn lid_and_lmc(text: &str) -> Option<(u16, u8)> {
    let field = |name| after(text, name).map_or(Some(0), |mut rest| rest.number::<u16>());
    Some((field("lid")?, field("lmc").filter(|&lmc| lmc <= 7)? as u8))
}

struct NodeLine<'a> {
    kind: NodeKind,
    port_count: u8,
    id: &'a str,
    comment: Comment<'a>,
}

impl<'a> NodeLine<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let mut scan = Scan(line);
        // A terminal's log may have lost the tab that follows.
        let kind = scan.one_of(&KINDS)?;
        let port_count = physical_port(scan.decimal()?)?;
        Some(Self { kind, port_count, id: scan.quoted()?, comment: Comment::parse(scan.rest())? })
    }

    /// `fallback_guid` is for ibsim's files, which need not give any.
    fn into_node(self, identity: &Identity, fallback_guid: u64) -> Option<NodeData> {
        let guid_in_id = self.id.get(2..).filter(|digits| digits.len() == 16);
        let guid_in_id = guid_in_id.and_then(|digits| u64::from_str_radix(digits, 16).ok());
        let guid = identity.guid.or(guid_in_id).unwrap_or(fallback_guid);
        let mut node = NodeData::new(self.kind, guid, self.port_count);
        node.system_guid = identity.system_guid.unwrap_or(guid);
        node.vendor_id = identity.vendor_id.unwrap_or_default();
        node.device_id = identity.device_id.unwrap_or_default();
        node.description = printable(self.comment.description.unwrap_or(self.id));
        if node.is_switch() {
            node.enhanced_port0 = find(self.comment.after, "enhanced port 0").is_some();
            let own = &mut node.ports[0];
            own.guid = identity.port_guid.unwrap_or(guid);
            (own.lid, own.lmc) = lid_and_lmc(self.comment.after)?;
        }
        Some(node)
    }
}

struct LinkLine<'a> {
    number: u8,
    guid: Option<u64>,
    lid_and_lmc: (u16, u8),
    peer_id: &'a str,
    peer_number: u8,
    /// The far end's GUID and LID, or 0.
    peer_addresses: (u64, u16),
    /// The outer `None` means that the line has no such field.
    rate: Option<Option<Rate>>,
}

impl<'a> LinkLine<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let mut scan = Scan(line);
        let (number, guid) = Self::port(&mut scan)?;
        let peer_id = scan.quoted()?;
        let (peer_number, peer_guid) = Self::port(&mut scan)?;
        let comment = Comment::parse(scan.rest())?;
        let is_rate = |word: &&str| {
            word.starts_with("??")
                || word.trim_start_matches(char::is_numeric).starts_with(['x', 'X'])
        };
        let rate = match comment.after.split_whitespace().find(is_rate) {
            Some(word) => Some(match word.find(['x', 'X']) {
                Some(x) => scan::rate(&word[..=x], &word[x + 1..])?,
                None => None,
            }),
            None => None,
        };
        let peer_lid = comment.description.and_then(|_| after(comment.after, "lid")?.number());
        let peer_addresses = (peer_guid.unwrap_or(0), peer_lid.unwrap_or(0));
        let lid_and_lmc = lid_and_lmc(comment.before)?;
        Some(Self { number, guid, lid_and_lmc, peer_id, peer_number, peer_addresses, rate })
    }

    /// `[5]`, then perhaps `[ext 3]` for a chassis's own numbering, then perhaps `(guid)`.
    fn port(scan: &mut Scan<'_>) -> Option<(u8, Option<u64>)> {
        scan.literal("[")?;
        let number = scan.decimal()?;
        scan.literal("]")?;
        if scan.literal("[ext").is_some() {
            scan.until("]")?;
        }
        Some((number, port_guid(scan)?))
    }
}

/// A link whose far node may come later in the file.
struct Cable {
    line: usize,
    near: PortId,
    peer_id: String,
    peer_number: u8,
    peer_addresses: (u64, u16),
    has_rate: bool,
}

#[derive(Default)]
struct Reader {
    assembly: Assembly,
    identity: Identity,
    by_id: HashMap<String, usize>,
    cables: Vec<Cable>,
}

pub(super) fn read(lines: &mut Lines<'_>) -> Result<Model> {
    let mut reader = Reader::default();
    while lines.advance()? {
        let text = lines.text();
        if let Some(link) = LinkLine::parse(text) {
            reader.add_link(lines, &link)?;
        } else if let Some((key, value)) = key_of(text) {
            reader.identity.set(key, value).ok_or_else(|| lines.expected("a number after `=`"))?;
        } else if let Some(node) = NodeLine::parse(text) {
            reader.add_node(lines, node)?;
        } else if HEADINGS.iter().any(|heading| starts_with(text, heading)) {
            lines.pass_over()?;
        } else if text.starts_with('[') {
            lines.skip_foreign(r#"a port such as [1] "S-..."[5] # "name" lid 2 4xEDR"#)?;
        } else {
            lines.skip_foreign("a Switch, Ca or Rt line of ibnetdiscover, or one of its ports")?;
        }
    }
    reader.finish(lines)
}

impl Reader {
    fn add_node(&mut self, lines: &Lines<'_>, line: NodeLine<'_>) -> Result<()> {
        self.assembly.count_names(lines, line.id.len())?;
        let index = self.by_id.len();
        if self.by_id.insert(line.id.to_owned(), index).is_some() {
            return Err(lines.error(format_args!("{} has a record already", Quoted(line.id))));
        }
        let identity = std::mem::take(&mut self.identity);
        let node = line
            .into_node(&identity, (index as u64 + 1) << 8)
            .ok_or_else(|| lines.expected("a LID up to 65535 and an LMC up to 7"))?;
        self.assembly.add_node(lines, node).map(drop)
    }

    fn add_link(&mut self, lines: &Lines<'_>, link: &LinkLine<'_>) -> Result<()> {
        self.assembly.count_line(lines, link.peer_id.len())?;
        let node = self.by_id.len().checked_sub(1).filter(|_| self.identity == Identity::default());
        let node =
            node.ok_or_else(|| lines.error("this port has no Switch, Ca or Rt line above it"))?;
        let near = self.assembly.port(lines, lines.number(), node, link.number)?;
        let node = &mut self.assembly.model.nodes[node];
        let (is_switch, node_guid) = (node.is_switch(), node.guid);
        self.assembly.set_rate(lines, lines.number(), near, link.rate.flatten());
        if !is_switch {
            let (guid, (lid, _)) = (link.guid.unwrap_or(0), link.lid_and_lmc);
            self.assembly.confirm(lines, lines.number(), near, guid, lid);
            let port = &mut self.assembly.model[near];
            // This is how ibsim numbers ports that a file gives no GUID.
            port.guid = link.guid.unwrap_or(node_guid.wrapping_add(link.number.into()));
            (port.lid, port.lmc) = link.lid_and_lmc;
        }
        self.cables.push(Cable {
            line: lines.number(),
            near,
            peer_id: link.peer_id.to_owned(),
            peer_number: link.peer_number,
            peer_addresses: link.peer_addresses,
            has_rate: link.rate.is_some(),
        });
        Ok(())
    }

    fn finish(mut self, lines: &Lines<'_>) -> Result<Model> {
        if self.identity != Identity::default() {
            return Err(lines.error("the file is cut short: it ends inside a record"));
        }
        // A cut in the last line's comment would turn `lid 123` into `lid 1`.
        if let [earlier @ .., last] = &self.cables[..]
            && !last.has_rate
            && !earlier.is_empty()
            && earlier.iter().all(|cable| cable.has_rate)
        {
            return Err(cut_short(lines, last.line, "this port has no rate, unlike all others"));
        }
        for cable in &self.cables {
            let &peer = self.by_id.get(&cable.peer_id).ok_or_else(|| {
                cut_short(lines, cable.line, &format!("{} has no record", Quoted(&cable.peer_id)))
            })?;
            let far = self.assembly.port(lines, cable.line, peer, cable.peer_number)?;
            self.assembly.link(lines, cable.line, [cable.near, far])?;
            let (guid, lid) = cable.peer_addresses;
            self.assembly.confirm(lines, cable.line, far, guid, lid);
        }
        let model = &mut self.assembly.model;
        for comment in lines.first_comments() {
            model.origin = model.origin.or_else(|| origin(model, comment));
            let mut why = Scan(comment);
            if why.literal(INCOMPLETE_MARK).is_some() {
                model.is_partial = true;
                model.warn(format!("the file says that it is incomplete:{}", printable(why.0)));
            }
        }
        let origin = model.origin.map(|port| port.node);
        self.assembly.finish(lines, origin)
    }
}

fn origin(model: &Model, comment: &str) -> Option<PortId> {
    let mut scan = Scan(comment);
    scan.literal("# Initiated from node")?;
    let node_guid: u64 = scan.hex()?;
    scan.literal("port")?;
    let port_guid: u64 = scan.hex()?;
    let node = model.nodes.iter().position(|node| node.guid == node_guid)?;
    let number =
        model.nodes[node].ports.iter().position(|port| port.guid == port_guid && port_guid != 0)?;
    Some(PortId { node, number: number as u8 })
}
