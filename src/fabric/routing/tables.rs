//! The tables of a subnet, and one step through them.

use std::{collections::HashMap, fmt, ops::Range, ptr};

use super::Outcome;
use crate::{
    fabric::{
        Failure, Node, Topology,
        model::{PortId, lids},
    },
    units::Lid,
};

/// The entry of a LID that a switch drops.
pub(in crate::fabric) const NO_ROUTE: u8 = 255;

/// The port for each LID, as far as it was read.
#[derive(Clone, Default)]
pub(in crate::fabric) struct Table {
    entries: Vec<u8>,
    /// The entries that were not read, in order. They hold `NO_ROUTE`.
    unread: Vec<Range<u16>>,
    /// The switch drops every higher LID. Otherwise nothing is known of those.
    reaches_top: bool,
}

impl Table {
    pub(in crate::fabric) fn new(mut entries: Vec<u8>, reaches_top: bool) -> Self {
        entries.shrink_to_fit();
        Self { entries, unread: Vec::new(), reaches_top }
    }

    pub(in crate::fabric) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(in crate::fabric) fn is_known(&self) -> bool {
        self.reaches_top || !self.entries.is_empty()
    }

    /// Marks entries as not read.
    pub(in crate::fabric) fn forget(&mut self, lids: Range<u16>) {
        self.fill(lids.start, &vec![NO_ROUTE; lids.len()]);
        let at = self.unread.partition_point(|range| range.start < lids.start);
        let is_covered = at > 0 && self.unread[at - 1].end >= lids.end;
        if !lids.is_empty() && !is_covered {
            self.unread.insert(at, lids);
        }
    }

    /// Sets the entries from `first` on, as far as the table goes.
    pub(super) fn fill(&mut self, first: u16, ports: &[u8]) {
        let entries = self.entries.iter_mut().skip(first.into());
        entries.zip(ports).for_each(|(entry, &port)| *entry = port);
    }

    /// `None` if the entry was not read.
    pub(super) fn get(&self, lid: u16) -> Option<u8> {
        let entry = self.entries.get(usize::from(lid)).copied();
        let is_unread = || {
            let later = self.unread.partition_point(|range| range.start <= lid);
            self.unread[..later].iter().rev().take(2).any(|range| range.contains(&lid))
        };
        entry.or(self.reaches_top.then_some(NO_ROUTE)).filter(|&it| it != NO_ROUTE || !is_unread())
    }
}

/// The forwarding tables of a [`Topology`]'s switches, from [`Client::tables`](crate::fabric::Client::tables)
/// or from files.
///
/// ```
/// use eagerlink::{fabric::{Outcome, Tables, Topology}, units::Lid};
///
/// let topology: Topology = "\
/// CA 1 1 0x11 4x HDR - SW 2 7 0x20 ( 'node1' - 'leaf' )
/// SW 2 7 0x20 4x HDR - CA 1 1 0x11 ( 'leaf' - 'node1' )
/// ".parse()?;
/// let tables = Tables::parse(&topology, "\
/// dump_ucast_routes: Switch 0x20
/// 0x0001 : UNREACHABLE
/// 0x0002 : 000  : 00   : yes
/// ")?;
/// assert_eq!(tables.trace(Lid::new(1), Lid::new(2))?.outcome(), Outcome::Delivered);
/// assert_eq!(tables.trace(Lid::new(2), Lid::new(1))?.outcome(), Outcome::NoRoute);
/// assert_eq!(tables.check().unreachable, 1);
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Clone)]
pub struct Tables<'t> {
    pub(super) topology: &'t Topology,
    /// By node.
    pub(super) tables: Vec<Table>,
    /// By LID.
    owners: Vec<Option<PortId>>,
    failures: Vec<Failure<'t>>,
    pub(in crate::fabric) warnings: Vec<String>,
    pub(in crate::fabric) skipped_lines: usize,
}

/// What becomes of a packet at one node.
#[derive(Clone, Copy)]
pub(super) enum Step {
    /// It crosses the link at `exit` to a switch.
    Forward { exit: PortId, switch: usize },
    /// It crosses the link at `exit`, and goes no further.
    Last { exit: PortId, outcome: Outcome },
    /// It stays here.
    Stop(Outcome),
}

impl<'t> Tables<'t> {
    pub(in crate::fabric) fn new(
        topology: &'t Topology,
        tables: Vec<Table>,
        failures: Vec<Failure<'t>>,
    ) -> Self {
        let model = &topology.0;
        let mut this = Self {
            topology,
            tables,
            owners: Vec::new(),
            failures,
            warnings: Vec::new(),
            skipped_lines: 0,
        };
        model.endpoints().for_each(|port| this.assign(port, model[port].lmc));
        if model.lacks_lmc {
            let lmc = this.infer_lmc();
            let adapters = model.endpoints().filter(|port| port.number > 0);
            adapters.for_each(|port| this.assign(port, lmc));
        }
        this
    }

    /// The port by which `switch` forwards `lid`, where 0 is the switch itself. `None` if it has no
    /// route, if that part of its table was not read, or if it is of another topology.
    pub fn port_for(&self, switch: Node<'_>, lid: Lid) -> Option<u8> {
        let table = ptr::eq(switch.topology, self.topology).then(|| &self.tables[switch.index])?;
        table.get(lid.get()).filter(|&port| port != NO_ROUTE)
    }

    /// The switches of whose tables nothing was read.
    pub fn missing(&self) -> impl Iterator<Item = Node<'t>> {
        let switches = self.topology.nodes().filter(|node| node.data().is_switch());
        switches.filter(|switch| !self.tables[switch.index].is_known())
    }

    /// The queries that got no answer.
    pub fn failures(&self) -> &[Failure<'t>] {
        &self.failures
    }

    /// What a tool failed to put into the files, and which files had no table.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// How many lines of the files were a tool's messages, prompts or titles.
    pub fn skipped_lines(&self) -> usize {
        self.skipped_lines
    }

    /// The port that has `lid`; of several planes, the first.
    pub(super) fn owner(&self, lid: u16) -> Option<PortId> {
        self.owners.get(usize::from(lid)).copied().flatten()
    }

    /// Every assigned LID, in order, with its port.
    pub(super) fn destinations(&self) -> impl Iterator<Item = (u16, PortId)> {
        (0..).zip(&self.owners).filter_map(|(lid, owner)| Some((lid, (*owner)?)))
    }

    pub(super) fn switches(&self) -> Vec<usize> {
        let switches = self.topology.nodes().filter(|node| node.data().is_switch());
        switches.map(|node| node.index).collect()
    }

    /// What `switch` does with a packet for `lid`.
    pub(super) fn step(&self, switch: usize, lid: u16) -> Step {
        let here = PortId { node: switch, number: 0 };
        match self.tables[switch].get(lid) {
            // A switch takes packets for itself whatever its table says.
            _ if self.owner(lid) == Some(here) => Step::Stop(Outcome::Delivered),
            None => Step::Stop(Outcome::Unknown),
            Some(NO_ROUTE) => Step::Stop(Outcome::NoRoute),
            Some(0) => Step::Stop(Outcome::WrongNode),
            Some(number) => self.leave(PortId { number, ..here }, lid),
        }
    }

    /// What becomes of a packet for `lid` that is sent to `exit`.
    pub(super) fn leave(&self, exit: PortId, lid: u16) -> Step {
        let model = &self.topology.0;
        let port = model.nodes[exit.node].ports.get(usize::from(exit.number));
        let Some(peer) = port.and_then(|port| port.peer) else {
            return Step::Stop(Outcome::NoLink { port: exit.number });
        };
        if self.topology.port(exit).has_inactive_link() {
            Step::Stop(Outcome::InactiveLink { port: exit.number })
        } else if model.nodes[peer.node].is_switch() {
            Step::Forward { exit, switch: peer.node }
        } else if self.owner(lid).is_some_and(|owner| model.is_one_owner(owner, peer)) {
            Step::Last { exit, outcome: Outcome::Delivered }
        } else {
            Step::Last { exit, outcome: Outcome::WrongNode }
        }
    }

    fn assign(&mut self, port: PortId, lmc: u8) {
        let range = lids(self.topology.0[port].lid, lmc);
        self.owners.resize(self.owners.len().max(range.end.into()), None);
        for lid in range {
            self.owners[usize::from(lid)].get_or_insert(port);
        }
    }

    /// The subnet's LMC, for formats that do not give it. An adapter's further LIDs follow its
    /// base LID, and its own switch sends them to it. The adapters vote, so that a stale or a
    /// missing entry at one of them is not taken for the rule.
    fn infer_lmc(&self) -> u8 {
        let model = &self.topology.0;
        let mut votes = HashMap::new();
        for port in model.endpoints() {
            let Some(peer) = model[port].peer.filter(|peer| self.tables[peer.node].is_known())
            else {
                continue;
            };
            let base = model[port].lid;
            let leads_here = |lid| {
                self.owner(lid).is_none() && self.tables[peer.node].get(lid) == Some(peer.number)
            };
            let fits = |&lmc: &u8| {
                base.is_multiple_of(1 << lmc) && lids(base, lmc).skip(1).all(leads_here)
            };
            *votes.entry((1..=7).take_while(fits).last().unwrap_or(0)).or_insert(0_usize) += 1;
        }
        votes.into_iter().max_by_key(|&(lmc, count)| (count, lmc)).map_or(0, |(lmc, _)| lmc)
    }
}

impl fmt::Debug for Tables<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let known = self.tables.iter().filter(|table| table.is_known()).count();
        f.debug_struct("Tables").field("switches", &known).finish_non_exhaustive()
    }
}
