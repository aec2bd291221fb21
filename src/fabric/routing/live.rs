//! Reading forwarding tables from the switches.

use std::{collections::BTreeSet, ops::Range};

use super::{NO_ROUTE, Table, Tables};
use crate::{
    Error, Result,
    fabric::{
        Client, Failure, Topology,
        mad::{Address, LIDS_PER_BLOCK, Query, SwitchInfo},
        model::lids,
    },
    units::Lid,
};

fn lids_of(block: u16) -> Range<u16> {
    block * LIDS_PER_BLOCK..(block + 1) * LIDS_PER_BLOCK
}

impl Client {
    /// Reads every switch's routes to every assigned LID.
    ///
    /// # Errors
    ///
    /// If the local port fails, or if `topology` is from a file: the tables are read by directed
    /// routes, which work when the tables are wrong and which only discovery knows. See
    /// [`Tables::failures`] for the rest.
    pub fn tables<'t>(&mut self, topology: &'t Topology) -> Result<Tables<'t>> {
        let model = &topology.0;
        let assigned = model.endpoints().flat_map(|port| lids(model[port].lid, model[port].lmc));
        self.tables_for(topology, &assigned.map(Lid::new).collect::<Vec<_>>())
    }

    /// As [`Client::tables`], but only as much as traces to `destinations` need.
    pub fn tables_for<'t>(
        &mut self,
        topology: &'t Topology,
        destinations: &[Lid],
    ) -> Result<Tables<'t>> {
        self.begin("reading forwarding tables");
        let unicast = destinations.iter().filter(|lid| lid.is_unicast());
        let blocks: BTreeSet<_> = unicast.map(|lid| lid.get() / LIDS_PER_BLOCK).collect();
        let switches = topology.nodes().filter(|node| node.data().is_switch());
        let switches: Option<Vec<_>> = switches
            .map(|node| Some((node, Address::Directed(node.directed_path()?.clone()))))
            .collect();
        let switches = switches.ok_or_else(|| {
            Error::invalid("live tables need a discovered topology, not one from a file")
        })?;

        let mut tables = vec![Table::default(); topology.nodes().len()];
        let mut failures = Vec::new();
        let mut fail = |node, query: &Query, cause| {
            failures.push(Failure { node, port: None, reason: format!("the {query} {cause}") });
        };
        let queries: Vec<_> =
            switches.iter().map(|(_, to)| Query::SwitchInfo(to.clone())).collect();
        let (mut wanted, mut subjects) = (Vec::new(), Vec::new());
        for (((node, to), query), answer) in switches.iter().zip(&queries).zip(self.ask(&queries)?)
        {
            match answer.map(|data| SwitchInfo::decode(&data).top_lid) {
                Ok(top_lid) => {
                    let end_of_blocks = blocks.last().map_or(0, |block| block + 1) * LIDS_PER_BLOCK;
                    let length = usize::from(top_lid.min(end_of_blocks)) + 1;
                    let table = &mut tables[node.index];
                    *table = Table::new(vec![NO_ROUTE; length], top_lid <= end_of_blocks);
                    let all = 0..=top_lid.min(end_of_blocks) / LIDS_PER_BLOCK;
                    all.filter(|it| !blocks.contains(it)).for_each(|it| table.forget(lids_of(it)));
                    for &block in blocks.range(..=top_lid / LIDS_PER_BLOCK) {
                        wanted.push(Query::ForwardingBlock(to.clone(), block));
                        subjects.push((*node, block));
                    }
                }
                Err(cause) => fail(*node, query, cause),
            }
        }
        for (((node, block), query), answer) in
            subjects.into_iter().zip(&wanted).zip(self.ask(&wanted)?)
        {
            let (table, lids) = (&mut tables[node.index], lids_of(block));
            match answer {
                Ok(ports) => table.fill(lids.start, &ports[..lids.len()]),
                Err(cause) => {
                    table.forget(lids);
                    fail(node, query, cause);
                }
            }
        }
        Ok(Tables::new(topology, tables, failures))
    }
}
