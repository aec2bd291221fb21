//! Reading the error counters of ports.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::{
    Baseline, Counter, Thresholds,
    counter::{COUNT, Counts, has_extended_errors},
};
use crate::{
    Error, Result,
    fabric::{
        Client, Failure, Port,
        discover::node_info,
        mad::{Address, Data, Query},
    },
};

/// The error counters of one port.
#[derive(Clone, Debug)]
pub struct Reading<'t> {
    port: Port<'t>,
    pub(super) totals: Counts,
    saturated: [bool; COUNT],
    baseline: Option<Counts>,
}

impl<'t> Reading<'t> {
    fn new(port: Port<'t>, totals: Counts) -> Self {
        let saturated = std::array::from_fn(|index| totals[index] == Counter::ALL[index].ceiling());
        Self { port, totals, saturated, baseline: None }
    }

    /// Takes the 64-bit value of each saturated counter. A lower one was cleared on its own, and
    /// says nothing of what the narrow one has missed.
    fn extend(&mut self, extended: &Data) {
        for (index, counter) in Counter::ALL.iter().enumerate() {
            let total = counter.decode_extended(extended);
            if self.saturated[index] && total >= self.totals[index] {
                (self.totals[index], self.saturated[index]) = (total, total == u64::MAX);
            }
        }
    }

    /// The port that counted.
    pub fn port(&self) -> Port<'t> {
        self.port
    }

    /// The count since the baseline, or the total without one. A counter that is below its
    /// baseline was cleared in between, so all of it is new.
    pub fn count(&self, counter: Counter) -> u64 {
        let before = self.baseline.unwrap_or([0; COUNT])[counter as usize];
        let total = self.total(counter);
        total.checked_sub(before).unwrap_or(total)
    }

    /// The count since the counter was last cleared.
    pub fn total(&self, counter: Counter) -> u64 {
        self.totals[counter as usize]
    }

    /// Whether the counter has stopped at its highest value, and so hides further errors. Where
    /// the port has a 64-bit counter as well, that is read in its place.
    pub fn is_saturated(&self, counter: Counter) -> bool {
        self.saturated[counter as usize]
    }

    /// Whether [`Sweep::since`] found this port in its baseline.
    pub fn has_baseline(&self) -> bool {
        self.baseline.is_some()
    }

    /// The checked counters that have reached their threshold or are saturated.
    pub fn exceeded(&self, thresholds: &Thresholds) -> impl Iterator<Item = Counter> {
        Counter::ALL.iter().copied().filter(move |&counter| {
            let is_bad = |threshold| self.count(counter) >= threshold || self.is_saturated(counter);
            thresholds.get(counter).is_some_and(is_bad)
        })
    }
}

/// The result of [`Client::sweep`]. Each port asked for is a reading or a failure.
#[derive(Clone, Debug)]
pub struct Sweep<'t> {
    readings: Vec<Reading<'t>>,
    failures: Vec<Failure<'t>>,
}

impl<'t> Sweep<'t> {
    /// The ports that answered, in the order asked for.
    pub fn readings(&self) -> &[Reading<'t>] {
        &self.readings
    }

    /// The ports that did not answer or could not be asked.
    pub fn failures(&self) -> &[Failure<'t>] {
        &self.failures
    }

    /// Counts from `baseline` on. A port that it lacks keeps its totals.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it has none of these ports.
    pub fn since(mut self, baseline: &Baseline) -> Result<Self> {
        for reading in &mut self.readings {
            reading.baseline = baseline.counts(reading.port);
        }
        if !self.readings.is_empty() && !self.readings.iter().any(Reading::has_baseline) {
            return Err(Error::invalid(
                "the baseline has none of the ports that were read: it is from another subnet",
            ));
        }
        Ok(self)
    }
}

impl Client {
    /// Reads the error counters of `ports`, which are of one topology. Nothing is cleared.
    ///
    /// Each port is asked for by its own LID and number. An adapter that is asked for "all ports"
    /// adds in the errors of a port in another subnet, so that is never done. If the topology is
    /// from a file, each LID is first checked to belong to the same port still.
    ///
    /// # Errors
    ///
    /// Only if the local port fails. See [`Sweep::failures`] for the rest.
    pub fn sweep<'t>(&mut self, ports: impl IntoIterator<Item = Port<'t>>) -> Result<Sweep<'t>> {
        self.begin("reading error counters");
        let ports: Vec<_> = ports.into_iter().collect();
        let untrusted = self.untrusted_lids(&ports)?;
        let (mut asked, mut queries, mut failures) = (Vec::new(), Vec::new(), Vec::new());
        for port in ports {
            let lid = match port.lid() {
                _ if !port.topology.0.is_reached(port.id) => Err("it is not in this subnet"),
                None => Err("it has no LID to ask by; check that a subnet manager is running"),
                Some(lid) => untrusted.get(&lid.get()).map_or(Ok(lid), |why| Err(why.as_str())),
            };
            match lid {
                Ok(lid) => {
                    asked.push(port);
                    queries.push(Query::PortCounters { lid: lid.get(), port: port.number() });
                }
                Err(reason) => failures.push(Failure::at(port, reason.to_owned())),
            }
        }
        let mut readings = Vec::with_capacity(asked.len());
        for ((port, answer), query) in asked.into_iter().zip(self.ask(&queries)?).zip(&queries) {
            match answer.map(|data| Counter::decode_all(&data)) {
                Ok(totals) => readings.push(Reading::new(port, totals)),
                Err(cause) => failures.push(Failure::at(port, format!("the {query} {cause}"))),
            }
        }
        self.see_past_saturation(&mut readings)?;
        Ok(Sweep { readings, failures })
    }

    /// The counters of PortCounters have 4 to 32 bits and stop when they are full. Newer agents
    /// count on in 64. Where these cannot be read, a counter stays marked as saturated.
    fn see_past_saturation(&mut self, readings: &mut [Reading<'_>]) -> Result<()> {
        let full = readings.iter_mut().filter(|reading| reading.saturated.contains(&true));
        let mut full: Vec<_> = full.filter_map(|it| Some((it.port.lid()?.get(), it))).collect();
        let lids: BTreeSet<_> = full.iter().map(|&(lid, _)| lid).collect();
        let queries: Vec<_> = lids.iter().map(|&lid| Query::CounterCapabilities { lid }).collect();
        let answers = lids.into_iter().zip(self.ask(&queries)?);
        let able =
            answers.filter(|(_, answer)| answer.is_ok_and(|info| has_extended_errors(&info)));
        let able: HashSet<_> = able.map(|(lid, _)| lid).collect();

        full.retain(|(lid, _)| able.contains(lid));
        let queries = full
            .iter()
            .map(|(lid, it)| Query::ExtendedCounters { lid: *lid, port: it.port.number() });
        let answers = self.ask(&queries.collect::<Vec<_>>())?;
        for ((_, reading), answer) in full.into_iter().zip(answers) {
            answer.iter().for_each(|extended| reading.extend(extended));
        }
        Ok(())
    }

    /// The LIDs at which some other port might answer, each with the reason.
    pub(in crate::fabric) fn untrusted_lids(
        &mut self,
        ports: &[Port<'_>],
    ) -> Result<HashMap<u16, String>> {
        let mut untrusted = HashMap::new();
        let duplicates = ports.first().map(|port| port.topology.0.duplicate_lids());
        for (lid, _) in duplicates.unwrap_or_default() {
            untrusted.insert(lid, format!("two ports have LID {lid}, so either might answer"));
        }
        let mut seen = HashSet::new();
        let unconfirmed: Vec<_> = ports
            .iter()
            .filter(|port| port.node().directed_path().is_none())
            .filter_map(|&port| Some((port.lid()?.get(), port)))
            .filter(|(lid, port)| port.topology.0.is_reached(port.id) && seen.insert(*lid))
            .collect();
        let queries: Vec<_> =
            unconfirmed.iter().map(|&(lid, _)| Query::NodeInfo(Address::Lid(lid))).collect();
        let answers = self.ask(&queries)?;
        for (((lid, port), query), answer) in unconfirmed.into_iter().zip(&queries).zip(answers) {
            let reason = match node_info(query, answer) {
                Ok(info) if info.port_guid == port.guid() => continue,
                Ok(info) => format!(
                    "LID {lid} now belongs to GUID {:#018x}: the topology is out of date",
                    info.port_guid
                ),
                Err(reason) => format!("the {reason}"),
            };
            untrusted.insert(lid, reason);
        }
        Ok(untrusted)
    }
}
