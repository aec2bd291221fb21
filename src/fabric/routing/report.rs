//! Checking every route.

use std::collections::BTreeMap;

use super::{
    Outcome, Tables, Trace,
    tables::Step,
    walk::{Fate, Routes, anchor},
};
use crate::fabric::{Port, model::PortId};

/// How many LIDs get an example of each kind of fault.
const MAX_EXAMPLES: usize = 100;

/// The result of [`Tables::check`]. A route is the way from one switch to one assigned LID.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RouteReport<'t> {
    /// All routes.
    pub routes: u64,
    /// The routes that never end.
    pub loops: u64,
    /// The routes that end anywhere but at their destination.
    pub unreachable: u64,
    /// The routes that arrive over more links than they need.
    pub longer_than_minimal: u64,
    /// The missing routes between two switches that have no hosts. Engines such as ftree and updn
    /// leave them out on purpose, so they do not count as unreachable.
    pub missing_between_spines: u64,
    /// Those of `unreachable` that only lack an entry which no host needs. updn leaves out the
    /// routes that would go down and then up.
    pub unused_missing: u64,
    /// Those of `longer_than_minimal` that no packet between two hosts takes.
    pub unused_detours: u64,
    /// The routes that run into an entry that was not read.
    pub unchecked: u64,
    /// The pairs of a host's port and another host port's LID whose packets loop or are lost.
    pub broken_host_pairs: u64,
    /// How many such pairs are connected by each number of links.
    pub host_pairs_by_hops: BTreeMap<usize, u64>,
    /// One loop, one unreachable route and one detour for each LID that has any, up to 100 of each.
    /// Routes that start at a leaf are preferred, and the unused ones above are left out.
    pub examples: Vec<Trace<'t>>,
    /// The load on each cabled port of each switch.
    pub loads: Vec<LinkLoad<'t>>,
}

impl RouteReport<'_> {
    /// The routes that loop or are lost, but for the missing ones that no host needs.
    pub fn broken(&self) -> u64 {
        self.loops + self.unreachable - self.unused_missing
    }

    /// The routes that are longer than minimal and carry packets between hosts.
    pub fn detours(&self) -> u64 {
        self.longer_than_minimal - self.unused_detours
    }
}

/// The routes between hosts that leave a switch by one port.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LinkLoad<'t> {
    /// The port that they leave by.
    pub port: Port<'t>,
    /// The pairs of a source port and a destination LID.
    pub host_pairs: u64,
    /// The distinct destination LIDs.
    pub lids: u64,
}

#[derive(Clone, Copy)]
enum Fault {
    Loop,
    Unreachable,
    Detour,
}

struct Checker<'t> {
    report: RouteReport<'t>,
    /// By node: the host ports that send through that switch.
    hosts: Vec<u64>,
    /// By node: the host ports whose packets for the current LID pass that switch.
    flow: Vec<u64>,
    /// By node: whether a packet from any host to the current LID comes there, whatever its fate.
    is_used: Vec<bool>,
    /// By node and port number.
    loads: Vec<Vec<(u64, u64)>>,
    /// By fault: a LID, and a switch whose route to it shows the fault.
    examples: [Vec<(u16, usize)>; 3],
}

impl<'t> Tables<'t> {
    /// Follows the route from every switch to every assigned LID.
    pub fn check(&self) -> RouteReport<'t> {
        let topology = self.topology;
        let mut hosts = vec![0; topology.nodes().len()];
        let host_ports = topology.ports().filter(|port| port.node().is_host());
        host_ports.filter_map(anchor).for_each(|(switch, _)| hosts[switch] += 1);
        let mut checker = Checker {
            report: RouteReport::default(),
            flow: hosts.clone(),
            is_used: vec![false; hosts.len()],
            hosts,
            loads: topology.nodes().map(|node| vec![(0, 0); node.data().ports.len()]).collect(),
            examples: Default::default(),
        };
        self.walk_all(|routes| {
            checker.find_faults(routes);
            if routes.destination.node().is_host() {
                checker.add_traffic(routes);
            }
        });

        let Checker { mut report, loads, examples, .. } = checker;
        for mut examples in examples {
            examples.sort_unstable();
            let follow = |&(lid, node)| self.follow(PortId { node, number: 0 }, lid);
            report.examples.extend(examples.iter().take(MAX_EXAMPLES).map(follow));
        }
        let exits =
            topology.ports().filter(|port| port.node().data().is_switch() && port.peer().is_some());
        report.loads.extend(exits.map(|port| {
            let (host_pairs, lids) = loads[port.id.node][usize::from(port.number())];
            LinkLoad { port, host_pairs, lids }
        }));
        report
    }
}

impl Checker<'_> {
    /// The host ports at `switch` that may send to the destination.
    fn sources(&self, routes: &Routes<'_, '_>, switch: usize) -> u64 {
        let own = routes.anchors.iter().filter(|&&anchor| anchor == switch).count();
        self.hosts[switch].saturating_sub(own as u64)
    }

    /// Hosts send only management packets to a switch, so a detour costs nothing. They need the
    /// way to their own switch's neighbours and to other hosts' switches; engines leave out others.
    fn find_used(&mut self, routes: &Routes<'_, '_>) {
        if !routes.destination.node().is_host() {
            let has_hosts = routes.anchors.iter().any(|&switch| self.hosts[switch] > 0);
            let next_door = Some(1 + usize::from(routes.destination.number() > 0));
            for &(switch, fate) in routes.fates {
                self.is_used[switch] = fate.outcome != Outcome::Delivered
                    && self.hosts[switch] > 0
                    && (has_hosts || routes.minimal(switch) <= next_door);
            }
            return;
        }
        for &(switch, _) in routes.fates {
            self.is_used[switch] = self.sources(routes, switch) > 0;
        }
        for &(switch, fate) in routes.fates.iter().rev() {
            if let Step::Forward { switch: next, .. } = fate.step {
                self.is_used[next] |= self.is_used[switch];
            }
        }
    }

    fn find_faults(&mut self, routes: &Routes<'_, '_>) {
        self.report.routes += routes.fates.len() as u64;
        let is_minimal = |&(switch, fate): &(usize, Fate)| {
            fate.outcome == Outcome::Delivered && Some(fate.hops) == routes.minimal(switch)
        };
        if routes.fates.iter().all(is_minimal) {
            return;
        }
        self.find_used(routes);
        let report = &mut self.report;
        let is_spine = |switch: usize| self.hosts[switch] == 0;
        let to_spine = !routes.destination.node().is_host()
            && anchor(routes.destination).is_some_and(|(switch, _)| is_spine(switch));
        let mut best = [None; 3];
        for &(switch, Fate { outcome, hops, .. }) in
            routes.fates.iter().filter(|it| !is_minimal(it))
        {
            let (count, fault) = match outcome {
                Outcome::Delivered if !self.is_used[switch] => {
                    report.unused_detours += 1;
                    (&mut report.longer_than_minimal, None)
                }
                Outcome::Delivered => (&mut report.longer_than_minimal, Some(Fault::Detour)),
                Outcome::Loop => (&mut report.loops, Some(Fault::Loop)),
                Outcome::Unknown => (&mut report.unchecked, None),
                Outcome::NoRoute if to_spine && is_spine(switch) => {
                    (&mut report.missing_between_spines, None)
                }
                Outcome::NoRoute if !self.is_used[switch] => {
                    report.unused_missing += 1;
                    (&mut report.unreachable, None)
                }
                _ => (&mut report.unreachable, Some(Fault::Unreachable)),
            };
            *count += 1;
            if let Some(fault) = fault {
                let best = &mut best[fault as usize];
                *best = Some((!is_spine(switch), hops, switch)).max(*best);
            }
        }
        for (examples, best) in self.examples.iter_mut().zip(best) {
            examples.extend(best.map(|(_, _, switch)| (routes.lid, switch)));
        }
    }

    /// Sends one unit from every other host port to this LID, farthest switch first.
    fn add_traffic(&mut self, routes: &Routes<'_, '_>) {
        routes.fates.iter().for_each(|&(switch, _)| self.flow[switch] = 0);
        for &(switch, fate) in routes.fates.iter().rev() {
            let sources = self.sources(routes, switch);
            match fate.outcome {
                Outcome::Delivered => {}
                Outcome::Unknown => continue,
                _ => {
                    self.report.broken_host_pairs += sources;
                    continue;
                }
            }
            if sources > 0 {
                *self.report.host_pairs_by_hops.entry(fate.hops + 1).or_default() += sources;
            }
            let flow = self.flow[switch] + sources;
            if let Step::Forward { switch: next, .. } = fate.step {
                self.flow[next] += flow;
            }
            if let Step::Forward { exit, .. } | Step::Last { exit, .. } = fate.step {
                let (host_pairs, lids) = &mut self.loads[switch][usize::from(exit.number)];
                *host_pairs += flow;
                *lids += u64::from(flow > 0);
            }
        }
    }
}
