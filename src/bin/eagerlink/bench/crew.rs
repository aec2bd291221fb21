//! All the ranks of a run, as rank 0 directs them.

use eagerlink::{Error, ErrorKind, Result, params::Params, verbs::Device};
use serde_json::{Value, json};

use super::{
    crowding::{Seat, Warnings},
    endpoint::EndpointRank,
    flags::{Flags, Layer, word},
    host,
    laps::Laps,
    partner::Partner,
    rank::{Rank, take_turns},
    round::{Round, Tally},
    text::plain,
    verbs::VerbsRank,
};
use crate::common::{dialogue::parse, printable, usage};

/// About what an idle rank's process takes.
const BYTES_PER_PROCESS: u64 = 4 << 20;

pub struct Crew {
    /// Rank 0, and on `sim` all the others.
    own: Vec<Box<dyn Rank>>,
    partners: Vec<Partner>,
    across_hosts: bool,
    /// Rank 1's.
    pub peer_device: String,
    pub peer_mtu: u32,
    /// Either side of a run between hosts can ask for it.
    pub verifies: bool,
    pub warnings: Warnings,
}

impl Crew {
    pub fn assemble(flags: &Flags, connect: Option<&str>, ranks: usize) -> Result<Self> {
        let params = flags.device.params()?;
        let mut own = vec![open_rank(flags, params.clone())?];
        let simulated = own[0].device().is_simulated();
        let peer_simulated = (flags.device.port.peer_device.as_deref())
            .map_or(simulated, |name| name.split(':').next() == Some("sim"));
        if simulated != peer_simulated || simulated && connect.is_some() {
            return Err(one_process_only());
        }
        let mut partners = Vec::new();
        for rank in 1..ranks {
            let flags = flags.of_rank(rank);
            match connect {
                Some(address) => partners.push(Partner::connect(address, &own[0].address())?),
                None if simulated => own.push(open_rank(&flags, params.clone())?),
                None => {
                    host::check_memory(BYTES_PER_PROCESS * (ranks - rank) as u64)?;
                    partners.push(Partner::child(format!("rank {rank}"), flags.to_argv())?);
                }
            }
        }
        let (across_hosts, verifies) = (connect.is_some(), flags.verify);
        let mut crew = Self {
            own,
            partners,
            across_hosts,
            peer_device: String::new(),
            peer_mtu: 0,
            verifies,
            warnings: Warnings::default(),
        };
        match crew.introduce(flags) {
            Ok(()) => Ok(crew),
            Err(error) => {
                crew.dismiss(Some(&error));
                Err(error)
            }
        }
    }

    fn introduce(&mut self, flags: &Flags) -> Result<()> {
        let mut roster: Vec<_> = self.own.iter().map(|rank| rank.address()).collect();
        for partner in &self.partners {
            let greeting = partner.greeting()?;
            roster.push(greeting["address"].clone());
            self.verifies |= greeting["verify"] == true;
        }
        for (rank, partner) in (1..).zip(&mut self.partners) {
            partner.say(json!({ "rank": rank, "roster": roster }));
        }
        for (number, rank) in self.own.iter_mut().enumerate() {
            rank.join(number, &roster)?;
        }
        let answers = self.hear_all()?;
        (self.peer_device, self.peer_mtu) = match self.own.get(1) {
            Some(rank) => (rank.device().name().into(), rank.device().mtu().bytes()),
            None => (parse(&answers[0]["device"])?, parse(&answers[0]["mtu"])?),
        };
        // An endpoint's transport is fixed when it opens, so the other host cannot follow.
        let theirs = answers.first().map(|answer| plain(&answer["transport"]));
        let differs = |it: &String| flags.layer == Layer::Endpoint && *it != word(flags.transport);
        if let Some(theirs) = theirs.filter(differs) {
            let theirs = printable(theirs);
            return Err(usage(format!(
                "the other end has --transport {theirs}; give both the same"
            )));
        }
        // Pinned last, so that neither the children nor the endpoint's threads inherit it.
        flags.cpus.first().map_or(Ok(()), |&cpu| host::pin(cpu))?;
        let seats = answers.iter().map(|answer| parse(&answer["seat"]));
        let seats: Result<Vec<_>> = [Ok(Seat::fixed())].into_iter().chain(seats).collect();
        self.warnings.check_seats(&seats?);
        Ok(())
    }

    fn hear_all(&mut self) -> Result<Vec<Value>> {
        self.partners.iter().map(|partner| partner.hear(|| self.own[0].idle())).collect()
    }

    pub fn ranks(&self) -> usize {
        self.own.len() + self.partners.len()
    }

    pub fn device(&self) -> &Device {
        self.own[0].device()
    }

    /// Checks that this host can hold the buffers of all its ranks.
    pub fn check_memory(&self, round: &Round) -> Result<()> {
        let here = if self.across_hosts { 1 } else { self.ranks() as u64 };
        host::check_memory(round.bytes(self.ranks()).saturating_mul(here))
    }

    /// Gives the tallies by rank. `laps` are rank 0's.
    pub fn run(&mut self, mut round: Round, laps: Option<&mut Laps>) -> Result<Vec<Tally>> {
        self.partners.iter_mut().for_each(|partner| partner.say(json!(round)));
        let own: Result<Vec<_>> = self.own.iter_mut().map(|rank| rank.prepare(&round)).collect();
        let keys = [own?, self.hear_all()?].concat();
        round.polls = true;
        for (number, rank) in self.own.iter_mut().enumerate() {
            round.polls &= rank.aim(&keys[usize::from(number == 0)])?;
        }
        let order = json!({ "keys": keys[0], "polls": round.polls });
        self.partners.iter_mut().for_each(|partner| partner.say(order.clone()));
        // Each answers when it is ready.
        round.polls &= self.hear_all()?.iter().all(|polls| polls == true);
        let mut tallies = take_turns(&mut self.own, round, laps)?;
        for tally in self.hear_all()? {
            tallies.push(parse(&tally)?);
        }
        Ok(tallies)
    }

    /// Warns if the ranks of a round that counts did not each have a core.
    pub fn check_crowding(&mut self, tallies: &[Tally]) {
        if self.device().is_simulated() {
            return;
        }
        self.warnings.check_seats(&Vec::from_iter(tallies.iter().map(|tally| tally.seat.clone())));
        for (rank, Tally { stalled: (stalled, elapsed), .. }) in tallies.iter().enumerate() {
            self.warnings.check_stall(rank, *stalled, *elapsed);
        }
    }

    /// Ends the run. Another host is told of `error`; children just end.
    pub fn dismiss(mut self, error: Option<&Error>) {
        for partner in &mut self.partners {
            match error {
                Some(error) => partner.fail(error),
                None => partner.part(),
            }
        }
    }
}

pub fn open_rank(flags: &Flags, params: Params) -> Result<Box<dyn Rank>> {
    Ok(match flags.layer {
        Layer::Endpoint => Box::new(EndpointRank::open(flags, params)?),
        Layer::Verbs => Box::new(VerbsRank::open(flags, params)?),
    })
}

pub fn one_process_only() -> Error {
    let message = "a simulated fabric is inside one process: it reaches no other device or host";
    Error::new(ErrorKind::InvalidInput, message)
}
