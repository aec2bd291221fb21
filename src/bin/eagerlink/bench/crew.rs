//! All the ranks of a run, as rank 0 directs them.

use eagerlink::{Error, ErrorKind, Result, verbs::Device};
use serde_json::{Value, json};

use super::{
    flags::Flags,
    host,
    laps::Laps,
    partner::{Partner, nonsense, parse},
    rank::{self, Rank, take_turns},
    report::Measurement,
    round::Round,
};

/// About what an idle rank's process takes.
const BYTES_PER_PROCESS: u64 = 4 << 20;

pub struct Crew {
    /// Rank 0, and on `sim` all the others.
    own: Vec<Box<dyn Rank>>,
    partners: Vec<Partner>,
    across_hosts: bool,
    /// Rank 1's.
    pub peer_device: String,
    /// Either side of a run between hosts can ask for it.
    pub verifies: bool,
}

impl Crew {
    pub fn assemble(flags: &Flags, connect: Option<&str>, ranks: usize) -> Result<Self> {
        let params = flags.device.params()?;
        let mut own = vec![rank::open(flags, params.clone())?];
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
                None if simulated => own.push(rank::open(&flags, params.clone())?),
                None => {
                    host::check_memory(BYTES_PER_PROCESS * (ranks - rank) as u64)?;
                    partners.push(Partner::child(format!("rank {rank}"), flags.to_argv())?);
                }
            }
        }
        let (across_hosts, verifies) = (connect.is_some(), flags.verify);
        let mut crew = Self { own, partners, across_hosts, peer_device: String::new(), verifies };
        // Pinned last, so that neither the children nor the endpoint's threads inherit it.
        let pin = |()| flags.cpus.first().map_or(Ok(()), |&cpu| host::pin(cpu));
        match crew.introduce().and_then(pin) {
            Ok(()) => Ok(crew),
            Err(error) => {
                crew.dismiss(Some(&error));
                Err(error)
            }
        }
    }

    fn introduce(&mut self) -> Result<()> {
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
        let devices = self.hear_all()?;
        let peer_device = self.own.get(1).map(|rank| rank.device().name());
        self.peer_device =
            peer_device.or_else(|| devices.first()?.as_str()).ok_or_else(nonsense)?.into();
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

    pub fn run(&mut self, round: Round, keep_samples: bool) -> Result<Measurement> {
        let mut laps = Laps::new(self.device(), keep_samples);
        laps.make_room(round.iterations)?;
        self.partners.iter_mut().for_each(|partner| partner.say(json!(round)));
        let own: Result<Vec<_>> = self.own.iter_mut().map(|rank| rank.prepare(&round)).collect();
        let keys = [own?, self.hear_all()?].concat();
        for (number, rank) in self.own.iter_mut().enumerate() {
            rank.aim(&keys[usize::from(number == 0)])?;
        }
        self.partners.iter_mut().for_each(|partner| partner.say(keys[0].clone()));
        // Each says when it is ready.
        self.hear_all()?;
        // A tick costs as much as a small message.
        let ticks = round.pattern.is_latency() || laps.keeps_samples();
        let mut tallies = take_turns(&mut self.own, round, ticks.then_some(&mut laps))?;
        for tally in self.hear_all()? {
            tallies.push(parse(&tally)?);
        }
        Ok(Measurement { round, tallies, laps })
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

pub fn one_process_only() -> Error {
    let message = "a simulated fabric is inside one process: it reaches no other device or host";
    Error::new(ErrorKind::InvalidInput, message)
}
