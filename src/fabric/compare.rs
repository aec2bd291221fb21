//! The live subnet, held against a saved topology.

use std::collections::HashMap;

use super::{
    Client, Port, PortState, Topology,
    model::{FailureData, PortId},
};
use crate::{Error, Result};

impl Client {
    /// Discovers the subnet, and adds what `saved` has and it has lost.
    ///
    /// A link between two switches that has gone down is kept, as an
    /// [inactive](Port::has_inactive_link) one. Any other link that is gone or leads elsewhere is a
    /// [failure](Topology::failures). Links that are new only cause a warning.
    ///
    /// # Errors
    ///
    /// If the local port fails, and [`InvalidInput`](crate::ErrorKind::InvalidInput) if `saved` is
    /// of another subnet.
    pub fn verify(&mut self, saved: &Topology) -> Result<Topology> {
        let live = self.discover()?;
        let Differences { down, failures, new_links } = compare(saved, &live)?;
        let mut model = live.0;
        // Both ends of each were found to be free.
        down.into_iter().for_each(|[a, b]| _ = model.connect(a, b));
        model.failures.extend(failures);
        saved.warnings().iter().for_each(|warning| model.warn(warning.clone()));
        if new_links > 0 {
            model.warn(format!("the saved topology lacks {new_links} of the subnet's links"));
        }
        // A link that the file lacks would not be missed.
        saved.failures().for_each(|failure| model.warn(failure.to_string()));
        model.is_partial = saved.0.is_partial || saved.failures().len() > 0;
        model.is_contradictory |= saved.0.is_contradictory;
        model.skipped_lines = saved.skipped_lines();
        Ok(Topology(model))
    }
}

#[derive(Default)]
struct Differences {
    down: Vec<[PortId; 2]>,
    failures: Vec<FailureData>,
    new_links: usize,
}

fn compare(saved: &Topology, live: &Topology) -> Result<Differences> {
    // Every format has port GUIDs, and they outlast LIDs and names.
    let key = |port: Port<'_>| (port.guid(), port.number());
    let ports: HashMap<_, _> = live.ports().map(|port| (key(port), port)).collect();
    let now = |port| ports.get(&key(port)).copied();
    if saved.ports().all(|port| now(port).is_none()) {
        return Err(Error::invalid(
            "the topology has none of the live ports: it is of another subnet",
        ));
    }
    let is_down = |port: Port<'_>| port.state() == Some(PortState::Down) && port.peer().is_none();
    let mut found = Differences { new_links: live.links().count(), ..Differences::default() };
    let mut unseen = Vec::new();
    for [a, b] in saved.links() {
        let (port, expected, other) = match (now(a), now(b)) {
            (Some(port), other) => (port, b, other),
            (None, Some(port)) => (port, a, None),
            (None, None) => {
                unseen.push(a);
                continue;
            }
        };
        let instead = match (port.peer(), other) {
            // `iblinkinfo` gives no GUID for a node that it does not list.
            (Some(peer), _) if Some(peer) == other || expected.guid() == 0 => {
                found.new_links = found.new_links.saturating_sub(1);
                continue;
            }
            (None, Some(other)) if is_down(port) && is_down(other) => {
                found.down.push([port.id, other.id]);
                continue;
            }
            (Some(peer), _) => format!("it leads to {peer}"),
            (None, _) if is_down(port) => "it is down".to_owned(),
            // Discovery has reported this one.
            (None, _) => continue,
        };
        let reason = format!("the saved topology has it cabled to {expected}, and {instead}");
        found.failures.push(FailureData { node: port.id.node, port: Some(port.number()), reason });
    }
    if let (Some(port), Some(origin)) = (unseen.first(), live.origin()) {
        let count = unseen.len();
        let reason =
            format!("it cannot reach {count} of the saved links, among them that of {port}");
        found.failures.push(FailureData { node: origin.id.node, port: None, reason });
    }
    Ok(found)
}
