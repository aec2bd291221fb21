//! The node-name map of infiniband-diags and OpenSM: a node GUID and a name on each line.

use std::{
    collections::{HashMap, HashSet},
    path::Path,
    str::FromStr,
};

use super::{Limit, Lines, scan::Scan};
use crate::{
    Error, Result,
    fabric::{Topology, model::printable},
};

const LIMIT: Limit = Limit { of: "a node-name map", mebibytes: 64, lines: 1 << 20 };
/// A word processor curls them.
const QUOTES: [char; 3] = ['"', '\u{201c}', '\u{201d}'];

/// The names that a site gives its nodes, for [`Topology::rename`].
///
/// ```
/// use eagerlink::fabric::{NodeNames, Topology};
///
/// let mut topology: Topology = "\
/// CA 1 1 0x11 4x HDR - SW 2 7 0x20 ( 'node1' - 'leaf' )
/// SW 2 7 0x20 4x HDR - CA 1 1 0x11 ( 'leaf' - 'node1' )
/// ".parse()?;
/// topology.rename(&r#"0x20 "rack 4, top""#.parse::<NodeNames>()?);
/// assert!(topology.nodes().any(|node| node.description() == "rack 4, top"));
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct NodeNames(HashMap<u64, String>);

impl NodeNames {
    /// Reads a map. As in infiniband-diags, the first line for a GUID counts.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), with the line, if one has no GUID.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        Self::from_lines(Lines::open(path.as_ref(), LIMIT)?)
    }

    fn from_lines(mut lines: Lines<'_>) -> Result<Self> {
        let mut names = HashMap::new();
        while lines.advance()? {
            let (guid, name) = entry(lines.text()).ok_or_else(|| {
                lines.expected(r#"a node GUID and a name, as in 0x2c903 "leaf 1""#)
            })?;
            if !name.is_empty() {
                names.entry(guid).or_insert_with(|| printable(name));
            }
        }
        Ok(Self(names))
    }
}

fn entry(line: &str) -> Option<(u64, &str)> {
    let mut scan = Scan(line);
    let is_bare_hex = { scan }.word()?.len() == 16 && line.starts_with('0');
    let guid = if is_bare_hex { scan.hex()? } else { scan.number()? };
    if scan.0.starts_with(|c: char| !c.is_whitespace() && c != '#') {
        return None;
    }
    let name = match scan.rest().strip_prefix(QUOTES) {
        Some(quoted) => quoted.split(QUOTES).next(),
        None => scan.rest().split('#').next().map(str::trim_end),
    };
    Some((guid, name?))
}

impl FromStr for NodeNames {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::from_lines(Lines::from_text(text, LIMIT))
    }
}

impl Topology {
    /// Gives each node that `names` has that name in place of its description.
    ///
    /// Where the file had only port GUIDs, an adapter's node GUID is taken to be its port's, or
    /// that less the port's number, which are the two ways in which makers assign them.
    pub fn rename(&mut self, names: &NodeNames) {
        let taken: HashSet<_> = self.0.nodes.iter().map(|node| node.guid).collect();
        for node in &mut self.0.nodes {
            let is_unsure = self.0.lacks_node_guids && !node.is_switch();
            let ports = (0..).zip(&node.ports).filter(|(_, port)| is_unsure && port.guid != 0);
            let guesses = ports.map(|(number, port)| port.guid.wrapping_sub(number));
            let mut guids = [node.guid].into_iter().chain(guesses.filter(|it| !taken.contains(it)));
            node.name = guids.find_map(|guid| names.0.get(&guid)).cloned();
        }
    }
}
