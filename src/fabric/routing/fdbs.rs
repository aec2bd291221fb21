//! The tables in the format of `opensm.fdbs`, with the hops that packets really take.

use std::io::{self, BufWriter, Write};

use super::{
    NO_ROUTE, Outcome, Tables,
    walk::{Routes, next_switch},
};
use crate::{Error, Result, fabric::Node};

#[derive(Clone, Copy)]
enum Row {
    Unreachable,
    /// The switch has an entry, and the route loops or is lost.
    Broken {
        port: u8,
    },
    Minimal {
        port: u8,
        hops: u16,
    },
    Detour {
        port: u8,
        hops: u16,
        minimal: u16,
        better_port: u8,
    },
}

impl Tables<'_> {
    /// Writes the tables as OpenSM writes `opensm.fdbs`, but with hops counted along the route.
    /// A route that loops or is lost has `HOPS UNKNOWN`.
    ///
    /// # Errors
    ///
    /// If `out` fails, or if part of a table was not read, which the format cannot say.
    pub fn write_fdbs(&self, out: impl Write) -> Result<()> {
        let top_lid = self.destinations().last().map_or(0, |(lid, _)| lid);
        let mut switches = self.switches();
        let mut rows = vec![Vec::new(); self.topology.nodes().len()];
        for &switch in &switches {
            if self.destinations().any(|(lid, _)| self.tables[switch].get(lid).is_none()) {
                let switch = self.topology.node(switch);
                return Err(Error::invalid(format!(
                    "cannot write opensm.fdbs without the whole table of {switch}"
                )));
            }
            rows[switch] = vec![Row::Unreachable; usize::from(top_lid) + 1];
        }
        self.walk_all(|routes| {
            for &(switch, fate) in routes.fates {
                let hops = (fate.outcome == Outcome::Delivered).then_some(fate.hops);
                rows[switch][usize::from(routes.lid)] = self.row(routes, switch, hops);
            }
        });
        switches.sort_by_key(|&switch| self.topology.node(switch).guid());
        let mut out = BufWriter::new(out);
        switches
            .into_iter()
            .try_for_each(|switch| write_table(&mut out, self.topology.node(switch), &rows[switch]))
            .and_then(|()| out.flush())
            .map_err(|cause| Error::os("write the tables", cause))
    }

    fn row(&self, routes: &Routes<'_, '_>, switch: usize, hops: Option<usize>) -> Row {
        let port = self.tables[switch].get(routes.lid).unwrap_or(NO_ROUTE);
        match (hops, routes.minimal(switch)) {
            _ if port == NO_ROUTE => Row::Unreachable,
            (Some(hops), Some(minimal)) if hops > minimal => {
                let is_nearer = |next| routes.minimal(next).is_some_and(|rest| rest < minimal);
                let mut exits = self.topology.node(switch).ports();
                let better = exits.find(|&exit| next_switch(exit).is_some_and(is_nearer));
                let better_port = better.map_or(port, |exit| exit.number());
                Row::Detour { port, hops: hops as u16, minimal: minimal as u16, better_port }
            }
            (Some(hops), _) => Row::Minimal { port, hops: hops as u16 },
            (None, _) => Row::Broken { port },
        }
    }
}

fn write_table(out: &mut impl Write, switch: Node<'_>, rows: &[Row]) -> io::Result<()> {
    writeln!(out, "dump_ucast_routes: Switch {:#018x}", switch.guid())?;
    writeln!(out, "LID    : Port : Hops : Optimal")?;
    for (lid, row) in rows.iter().enumerate().skip(1) {
        write!(out, "0x{lid:04X} : ")?;
        match row {
            Row::Unreachable => writeln!(out, "UNREACHABLE"),
            Row::Broken { port } => writeln!(out, "{port:03}  : HOPS UNKNOWN"),
            Row::Minimal { port, hops } => writeln!(out, "{port:03}  : {hops:02}   : yes"),
            Row::Detour { port, hops, minimal, better_port } => writeln!(
                out,
                "{port:03}  : {hops:02}   : No {minimal} hop path possible via port {better_port}!"
            ),
        }?;
    }
    Ok(())
}
