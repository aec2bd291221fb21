//! A subnet by tiers, with what is wrong in it marked: the part that DOT and SVG share.

mod dot;
mod svg;

use std::collections::{HashMap, VecDeque};

use eagerlink::fabric::{Node, NodeKind, Port, SlowCause, Sweep, Thresholds, Topology};

use super::describe::{counts_text, slow_cause};

/// What is wrong, the worst last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Mark {
    Slow,
    Unanswered,
    Inactive,
    Errors,
}

impl Mark {
    fn colour(self) -> &'static str {
        match self {
            Self::Slow => "#b26a00",
            Self::Unanswered => "#7b2d9b",
            Self::Inactive => "#1565c0",
            Self::Errors => "#d32f2f",
        }
    }
}

struct Finding<'t> {
    mark: Mark,
    port: Port<'t>,
    text: String,
}

pub struct Drawing<'t> {
    topology: &'t Topology,
    title: String,
    /// The worst first.
    findings: Vec<Finding<'t>>,
    /// The worst finding about each port's link.
    worst: HashMap<Port<'t>, usize>,
    /// Switches by their distance from a host, leaves first. An adapter that is cabled to no switch
    /// stands among the leaves.
    tiers: Vec<Vec<Node<'t>>>,
}

impl<'t> Drawing<'t> {
    pub fn new(
        topology: &'t Topology,
        sweep: Option<&Sweep<'t>>,
        thresholds: &Thresholds,
        summary: String,
    ) -> Self {
        let findings = findings(topology, sweep, thresholds);
        let mut worst = HashMap::new();
        for (index, finding) in findings.iter().enumerate() {
            for end in [finding.port].into_iter().chain(finding.port.peer()) {
                worst.entry(end).or_insert(index);
            }
        }
        let title = if sweep.is_some() { summary } else { summary + " (error counters not read)" };
        Self { topology, title, findings, worst, tiers: tiers(topology) }
    }

    fn finding(&self, port: Port<'t>) -> Option<&Finding<'t>> {
        self.worst.get(&port).map(|&index| &self.findings[index])
    }

    /// The worst mark among the node's ports that have no link to show it on.
    fn node_mark(&self, node: Node<'t>) -> Option<Mark> {
        let unlinked = node.ports().chain(node.port(0)).filter(|port| port.peer().is_none());
        unlinked.filter_map(|port| self.finding(port)).map(|finding| finding.mark).max()
    }

    fn describe_link(&self, near: Port<'t>, far: Port<'t>) -> String {
        match (self.finding(near), near.rate()) {
            (Some(finding), _) => finding.text.clone(),
            (None, Some(rate)) => format!("{near} to {far}, {rate}"),
            (None, None) => format!("{near} to {far}"),
        }
    }
}

fn is_switch(node: Node<'_>) -> bool {
    node.kind() == NodeKind::Switch
}

fn neighbours(node: Node<'_>) -> impl Iterator<Item = Node<'_>> {
    node.ports().filter_map(Port::peer).map(Port::node)
}

fn findings<'t>(
    topology: &'t Topology,
    sweep: Option<&Sweep<'t>>,
    thresholds: &Thresholds,
) -> Vec<Finding<'t>> {
    let mut findings = Vec::new();
    let mut add = |mark, port: Port<'t>, what: String| {
        let text = match port.peer() {
            Some(peer) => format!("{port}, cabled to {peer}: {what}"),
            None => format!("{port}: {what}"),
        };
        findings.push(Finding { mark, port, text });
    };
    for reading in sweep.into_iter().flat_map(Sweep::readings) {
        if reading.exceeded(thresholds).next().is_some() {
            add(Mark::Errors, reading.port(), counts_text(reading, reading.exceeded(thresholds)));
        }
    }
    for [near, _] in topology.links().filter(|[near, _]| near.has_inactive_link()) {
        add(Mark::Inactive, near, "the link is not active".to_owned());
    }
    for failure in topology.failures().chain(sweep.into_iter().flat_map(Sweep::failures).cloned()) {
        let node = failure.node();
        if let Some(port) = failure.port().or(node.port(0)).or(node.port(1)) {
            add(Mark::Unanswered, port, failure.reason().to_owned());
        }
    }
    for link in topology.slow_links().iter().filter(|link| link.cause != SlowCause::Policy) {
        let what = format!("{}, not {}; {}", link.rate, link.expected, slow_cause(link).1);
        add(Mark::Slow, link.ends[0], what);
    }
    findings
}

fn tiers(topology: &Topology) -> Vec<Vec<Node<'_>>> {
    let is_leaf = |&node: &Node<'_>| match is_switch(node) {
        true => neighbours(node).any(Node::is_host),
        false => !neighbours(node).any(is_switch),
    };
    let mut queue: VecDeque<_> = topology.nodes().filter(is_leaf).collect();
    let mut tier_of: HashMap<_, _> = queue.iter().map(|&node| (node, 0)).collect();
    while let Some(node) = queue.pop_front() {
        let next = tier_of[&node] + 1;
        for neighbour in neighbours(node).filter(|&neighbour| is_switch(neighbour)) {
            tier_of.entry(neighbour).or_insert_with(|| {
                queue.push_back(neighbour);
                next
            });
        }
    }
    let mut tiers = vec![Vec::new(); tier_of.values().max().map_or(1, |top| top + 1)];
    for node in topology.nodes().filter(|node| is_switch(*node) || tier_of.contains_key(node)) {
        tiers[tier_of.get(&node).copied().unwrap_or(0)].push(node);
    }

    // Leaves go by name. Each switch above goes over the middle of those below it.
    let mut position = HashMap::new();
    for tier in &mut tiers {
        tier.sort_by_cached_key(|&node| {
            let below: Vec<usize> =
                neighbours(node).filter_map(|n| position.get(&n).copied()).collect();
            let middle = below.iter().sum::<usize>() / below.len().max(1);
            (middle, node.description().len(), node.description(), node.guid())
        });
        position = tier.iter().copied().zip(0..).collect();
    }
    tiers
}
