//! The fate of every route, in time proportional to the size of the tables.
//!
//! The routes to one LID merge and never part, so each switch is stepped through once for each
//! LID, and takes its fate from the next switch.

use std::collections::VecDeque;

use super::{Outcome, Tables, tables::Step};
use crate::fabric::{Port, Topology, model::PortId};

/// The switch through which a port is reached, and the links between the two.
pub(super) fn anchor(port: Port<'_>) -> Option<(usize, usize)> {
    if port.node().data().is_switch() {
        return Some((port.id.node, 0));
    }
    next_switch(port).map(|switch| (switch, 1))
}

/// The switches through which the LIDs of `port` are reached: one for each plane.
pub(super) fn anchors(topology: &Topology, port: PortId) -> impl Iterator<Item = usize> {
    let planes = topology.0.planes(port);
    planes.filter_map(|plane| anchor(topology.port(plane))).map(|(switch, _)| switch)
}

/// The switch at the other end of an active link.
pub(super) fn next_switch(port: Port<'_>) -> Option<usize> {
    let peer = port.peer().filter(|_| !port.has_inactive_link())?.node();
    peer.data().is_switch().then_some(peer.index)
}

/// The fewest links from each switch to the nearest of some switches.
pub(super) struct Distances(Vec<Option<usize>>);

impl Distances {
    fn to(topology: &Topology, targets: impl IntoIterator<Item = usize>) -> Self {
        let mut distances = vec![None; topology.nodes().len()];
        let mut queue = VecDeque::from_iter(targets.into_iter().map(|switch| (switch, 0)));
        queue.iter().for_each(|&(switch, _)| distances[switch] = Some(0));
        while let Some((switch, distance)) = queue.pop_front() {
            for neighbour in topology.node(switch).ports().filter_map(next_switch) {
                if distances[neighbour].is_none() {
                    distances[neighbour] = Some(distance + 1);
                    queue.push_back((neighbour, distance + 1));
                }
            }
        }
        Self(distances)
    }

    pub(super) fn between(topology: &Topology, from: PortId, to: PortId) -> Option<usize> {
        let (model, from) = (&topology.0, topology.port(from));
        if model.is_one_owner(from.id, to) {
            return Some(0);
        }
        if from.peer().is_some_and(|peer| model.is_one_owner(peer.id, to))
            && !from.has_inactive_link()
        {
            return Some(1);
        }
        let (first, before) = anchor(from)?;
        Some(
            before
                + Self::to(topology, anchors(topology, to)).0[first]?
                + usize::from(to.number > 0),
        )
    }
}

/// How the route from one switch ends.
#[derive(Clone, Copy)]
pub(super) struct Fate {
    pub outcome: Outcome,
    /// The links crossed. It means nothing for a loop.
    pub hops: usize,
    /// The first step.
    pub step: Step,
}

/// The routes from every switch to one LID.
pub(super) struct Routes<'a, 't> {
    pub lid: u16,
    pub destination: Port<'t>,
    /// The destination's own switches.
    pub anchors: &'a [usize],
    /// Each switch comes after the one that it forwards to, unless they are on a loop.
    pub fates: &'a [(usize, Fate)],
    distances: &'a Distances,
}

impl Routes<'_, '_> {
    /// The fewest links from `switch` to the destination.
    pub(super) fn minimal(&self, switch: usize) -> Option<usize> {
        Some(self.distances.0[switch]? + usize::from(self.destination.number() > 0))
    }
}

#[derive(Clone, Copy)]
enum Mark {
    Unseen,
    OnThisWalk,
    Done(Outcome, usize),
}

impl<'t> Tables<'t> {
    /// Calls `visit` for each assigned LID, in no useful order.
    pub(super) fn walk_all(&self, mut visit: impl FnMut(&Routes<'_, 't>)) {
        let topology = self.topology;
        let last_switches = |port| Vec::from_iter(anchors(topology, port));
        let mut destinations: Vec<_> =
            self.destinations().map(|(lid, port)| (last_switches(port), lid, port)).collect();
        destinations.sort_unstable();
        let switches = self.switches();
        let mut marks = vec![Mark::Unseen; topology.nodes().len()];
        let mut fates = Vec::with_capacity(switches.len());
        for group in destinations.chunk_by(|a, b| a.0 == b.0) {
            let anchors = &group[0].0;
            let distances = &Distances::to(topology, anchors.iter().copied());
            for &(_, lid, port) in group {
                self.walk(lid, &switches, &mut marks, &mut fates);
                visit(&Routes {
                    lid,
                    destination: topology.port(port),
                    anchors,
                    fates: &fates,
                    distances,
                });
            }
        }
    }

    fn walk(
        &self,
        lid: u16,
        switches: &[usize],
        marks: &mut [Mark],
        fates: &mut Vec<(usize, Fate)>,
    ) {
        switches.iter().for_each(|&switch| marks[switch] = Mark::Unseen);
        fates.clear();
        let mut trail = Vec::new();
        for &start in switches {
            let mut here = start;
            // The outcome, and the hops after the last step of the trail.
            let (outcome, mut hops) = loop {
                match marks[here] {
                    Mark::Done(outcome, hops) => break (outcome, hops),
                    Mark::OnThisWalk => break (Outcome::Loop, 0),
                    Mark::Unseen => marks[here] = Mark::OnThisWalk,
                }
                let step = self.step(here, lid);
                trail.push((here, step));
                match step {
                    Step::Forward { switch, .. } => here = switch,
                    Step::Last { outcome, .. } | Step::Stop(outcome) => break (outcome, 0),
                }
            };
            while let Some((switch, step)) = trail.pop() {
                hops += usize::from(!matches!(step, Step::Stop(_)));
                marks[switch] = Mark::Done(outcome, hops);
                fates.push((switch, Fate { outcome, hops, step }));
            }
        }
    }
}
