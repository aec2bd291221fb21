//! The way of one packet.

use std::collections::HashSet;

use super::{Tables, tables::Step, walk::Distances};
use crate::{
    Error, Result,
    fabric::{Node, Port, model::PortId},
    units::{Lid, not_allowed},
};

/// How a route ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Outcome {
    /// At its destination.
    Delivered,
    /// It comes back to a switch that it has passed.
    Loop,
    /// A switch has no entry for the LID.
    NoRoute,
    /// It is sent to a port that has no link.
    #[non_exhaustive]
    NoLink {
        /// That port of the last node.
        port: u8,
    },
    /// It is sent to a link that is up and not active.
    #[non_exhaustive]
    InactiveLink {
        /// That port of the last node.
        port: u8,
    },
    /// At a node that does not have the LID.
    WrongNode,
    /// At a switch whose entry for the LID was not read.
    Unknown,
}

/// The links that a packet crosses, from [`Tables::trace`].
#[derive(Clone, Debug)]
pub struct Trace<'t> {
    source: Port<'t>,
    lid: Lid,
    destination: Option<Port<'t>>,
    hops: Vec<Port<'t>>,
    outcome: Outcome,
    minimal_hops: Option<usize>,
}

impl<'t> Trace<'t> {
    /// Where it starts. For a switch that is port 0.
    pub fn source(&self) -> Port<'t> {
        self.source
    }

    /// The LID that it is sent to.
    pub fn lid(&self) -> Lid {
        self.lid
    }

    /// The port that has that LID, if the topology has one.
    pub fn destination(&self) -> Option<Port<'t>> {
        self.destination
    }

    /// For each link crossed, the port that the packet leaves by. A loop is followed once round.
    pub fn hops(&self) -> &[Port<'t>] {
        &self.hops
    }

    /// The node at which it ends.
    pub fn last_node(&self) -> Node<'t> {
        self.hops.last().and_then(|exit| exit.peer()).unwrap_or(self.source).node()
    }

    /// How it ends.
    pub fn outcome(&self) -> Outcome {
        self.outcome
    }

    /// The fewest active links that lead to the destination, if any do.
    pub fn minimal_hops(&self) -> Option<usize> {
        self.minimal_hops
    }
}

impl<'t> Tables<'t> {
    /// Follows the tables from the port at `from` towards `to`.
    ///
    /// No port need have `to`: when a peer's cable has died, the trace shows where its packets end.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if no port has `from`, or `to` is not unicast.
    pub fn trace(&self, from: Lid, to: Lid) -> Result<Trace<'t>> {
        Ok(self.trace_planes(from, to)?.swap_remove(0))
    }

    /// As [`Tables::trace`], from each plane of a multi-plane port. Any other port has one.
    pub fn trace_planes(&self, from: Lid, to: Lid) -> Result<Vec<Trace<'t>>> {
        if !to.is_unicast() {
            return Err(not_allowed(to, "unicast LID", "1 to 49151"));
        }
        let source = self.owner(from.get()).ok_or_else(|| {
            Error::invalid(format!(
                "no port of this subnet has LID {from}; if its link is down, trace towards it"
            ))
        })?;
        Ok(self.topology.0.planes(source).map(|plane| self.follow(plane, to.get())).collect())
    }

    pub(super) fn follow(&self, source: PortId, lid: u16) -> Trace<'t> {
        let destination = self.owner(lid);
        let mut step = match source.number {
            0 => self.step(source.node, lid),
            _ if destination.is_some_and(|it| self.topology.0.is_one_owner(it, source)) => {
                Step::Stop(Outcome::Delivered)
            }
            _ => self.leave(source, lid),
        };
        let (mut hops, mut passed) = (Vec::new(), HashSet::from([source.node]));
        let outcome = loop {
            step = match step {
                Step::Stop(outcome) => break outcome,
                Step::Last { exit, outcome } => {
                    hops.push(self.topology.port(exit));
                    Step::Stop(outcome)
                }
                Step::Forward { exit, switch } => {
                    hops.push(self.topology.port(exit));
                    if passed.insert(switch) {
                        self.step(switch, lid)
                    } else {
                        Step::Stop(Outcome::Loop)
                    }
                }
            };
        };
        Trace {
            source: self.topology.port(source),
            lid: Lid::new(lid),
            destination: destination.map(|port| self.topology.port(port)),
            hops,
            outcome,
            minimal_hops: destination
                .and_then(|port| Distances::between(self.topology, source, port)),
        }
    }
}
