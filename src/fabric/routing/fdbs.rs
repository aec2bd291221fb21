//! The tables in the format of `opensm.fdbs`, with the hops that packets really take.
//!
//! It is worked out a switch at a time as it is written, since the whole is many times the size of
//! the tables.

use std::{
    collections::VecDeque,
    fmt::{self, Display, Formatter},
    io::{BufWriter, Write},
};

use super::{
    NO_ROUTE, Outcome, Tables,
    tables::Step,
    walk::{anchors, next_switch},
};
use crate::{Error, Result};

/// The fewest links to a switch, and the lowest port by which such a way starts.
type Shortest = Option<(usize, u8)>;

impl Tables<'_> {
    /// The tables as OpenSM writes `opensm.fdbs`, but with hops counted along the route.
    /// A route that loops or is lost has `HOPS UNKNOWN`.
    ///
    /// # Errors
    ///
    /// If part of a table was not read, which the format cannot say.
    pub fn fdbs(&self) -> Result<impl Display> {
        let mut switches = self.switches();
        for &switch in &switches {
            if self.destinations().any(|(lid, _)| self.tables[switch].get(lid).is_none()) {
                let switch = self.topology.node(switch);
                return Err(Error::invalid(format!(
                    "cannot write opensm.fdbs without the whole table of {switch}"
                )));
            }
        }
        switches.sort_by_key(|&switch| self.topology.node(switch).guid());
        Ok(fmt::from_fn(move |f| switches.iter().try_for_each(|&it| self.write_table(f, it))))
    }

    /// Writes [`Tables::fdbs`] to `out`.
    pub fn write_fdbs(&self, out: impl Write) -> Result<()> {
        let mut out = BufWriter::new(out);
        (write!(out, "{}", self.fdbs()?).and_then(|()| out.flush()))
            .map_err(|cause| Error::os("write the tables", cause))
    }

    fn write_table(&self, f: &mut Formatter<'_>, switch: usize) -> fmt::Result {
        writeln!(f, "dump_ucast_routes: Switch {:#018x}", self.topology.node(switch).guid())?;
        writeln!(f, "LID    : Port : Hops : Optimal")?;
        let shortest = self.shortest_ways_from(switch);
        for lid in 1..=self.destinations().last().map_or(0, |(lid, _)| lid) {
            let port = self.tables[switch].get(lid).filter(|&port| port != NO_ROUTE);
            let Some((owner, port)) = self.owner(lid).zip(port) else {
                writeln!(f, "0x{lid:04X} : UNREACHABLE")?;
                continue;
            };
            write!(f, "0x{lid:04X} : {port:03}  : ")?;
            let best = anchors(self.topology, owner).filter_map(|last| shortest[last]).min();
            let last_link = usize::from(owner.number > 0);
            match (self.hops(switch, lid), best) {
                (Some(hops), Some((links, exit))) if hops > links + last_link => {
                    let (minimal, exit) = (links + last_link, if links == 0 { port } else { exit });
                    writeln!(f, "{hops:02}   : No {minimal} hop path possible via port {exit}!")
                }
                (Some(hops), _) => writeln!(f, "{hops:02}   : yes"),
                (None, _) => writeln!(f, "HOPS UNKNOWN"),
            }?;
        }
        Ok(())
    }

    /// By node. A breadth-first search that tries ports in order finds the lowest one first.
    fn shortest_ways_from(&self, start: usize) -> Vec<Shortest> {
        let mut shortest = vec![None; self.topology.nodes().len()];
        shortest[start] = Some((0, 0));
        let mut queue = VecDeque::from([(start, 0, None)]);
        while let Some((switch, links, first)) = queue.pop_front() {
            for exit in self.topology.node(switch).ports() {
                if let Some(next) = next_switch(exit).filter(|&next| shortest[next].is_none()) {
                    let first = first.unwrap_or(exit.number());
                    shortest[next] = Some((links + 1, first));
                    queue.push_back((next, links + 1, Some(first)));
                }
            }
        }
        shortest
    }

    /// The links that a packet crosses, if it arrives. Loops are found by Brent's method.
    fn hops(&self, mut here: usize, lid: u16) -> Option<usize> {
        let (mut hops, mut landmark) = (0_usize, here);
        loop {
            match self.step(here, lid) {
                Step::Forward { switch, .. } if switch != landmark => here = switch,
                Step::Last { outcome: Outcome::Delivered, .. } => return Some(hops + 1),
                Step::Stop(Outcome::Delivered) => return Some(hops),
                _ => return None,
            }
            hops += 1;
            if hops.is_power_of_two() {
                landmark = here;
            }
        }
    }
}
