//! One endpoint of a run, and its part in a round.
//!
//! It is `async` only so that the ranks of a simulated fabric can take [`turns`] on one thread. On a
//! real device nothing ever yields. `--verify` and `--touch` run the very code that is timed without them.

mod blocking;
mod posted;
mod requests;
mod turns;

use std::time::Duration;

use eagerlink::{
    Address, Buffer, Endpoint, Error, ErrorKind, Match, Path, PeerId, Result, verbs::Device,
};

use super::{
    flags::Calls,
    host,
    laps::Laps,
    payload::Payloads,
    round::{Pattern, Round, Tally},
};
pub use turns::take_turns;

/// The tag of a pair's messages. Among many ranks the tag is the distance, from 1 up.
const DATA: u64 = 1;

/// A wildcard receive outlives a dead peer, so it is interrupted this often to look for one.
const WILDCARD_PATIENCE: Duration = Duration::from_secs(1);

pub struct Rank {
    endpoint: Endpoint,
    number: usize,
    /// By rank; our own place is filled too.
    peers: Vec<PeerId>,
    /// The device that reaches the next rank, and so our clock.
    pub device: Device,
    /// Those that no request holds.
    buffers: Vec<Buffer>,
    payloads: Payloads,
    any_source: bool,
    /// The timeout of each wait.
    patience: Option<Duration>,
    takes_turns: bool,
    /// On `sim`, when the wait under way began.
    stuck_since: Option<Duration>,
}

impl Rank {
    pub fn new(mut endpoint: Endpoint, number: usize, roster: &[Address]) -> Result<Self> {
        let peers: Vec<_> =
            roster.iter().map(|address| endpoint.add_peer(address)).collect::<Result<_>>()?;
        let device = endpoint.peer_info(peers[(number + 1) % peers.len()])?.device;
        Ok(Self {
            payloads: Payloads::new(number, &peers),
            takes_turns: device.is_simulated(),
            endpoint,
            number,
            peers,
            device,
            buffers: Vec::new(),
            any_source: false,
            patience: None,
            stuck_since: None,
        })
    }

    fn next(&self) -> PeerId {
        self.peers[(self.number + 1) % self.peers.len()]
    }

    /// Serves the others between rounds. It fails if the next rank's host has vanished.
    pub fn idle(&mut self) -> Result<()> {
        self.endpoint.progress();
        let failure = self.endpoint.peer_info(self.next())?.failure;
        // One that closed its endpoint has said why, or that the run is over.
        failure.filter(|error| error.kind() != ErrorKind::PeerClosed).map_or(Ok(()), Err)
    }

    pub fn prepare(&mut self, round: &Round) -> Result<()> {
        self.buffers.clear();
        let count = round.buffers(self.peers.len());
        host::check_memory(round.size.saturating_mul(count))?;
        for _ in 0..count {
            let size = round.size as usize;
            let mut buffer = match round.registered && size > 0 {
                true => self.endpoint.alloc(size)?,
                false => host::filled(size, 0)?.into(),
            };
            // Untouched memory would all be one page of zeros, which is faster to read.
            buffer.fill(0xa5);
            self.buffers.push(buffer);
        }
        self.payloads.prepare(round);
        self.any_source = round.any_source;
        self.patience = round.any_source.then_some(WILDCARD_PATIENCE);
        Ok(())
    }

    pub async fn run(&mut self, round: Round, laps: Option<&mut Laps>) -> Result<Tally> {
        // A clock reading costs as much as a small message, and only a ping-pong can hide it.
        let mut laps =
            laps.filter(|laps| round.pattern == Pattern::PingPong || laps.samples.is_some());
        self.repeat(&round, round.warmup, None).await?;
        let warm = self.payloads.received();
        let (before, start) = (self.endpoint.counters(), self.device.now());
        if let Some(laps) = &mut laps {
            laps.start(start);
        }
        self.repeat(&round, round.iterations, laps).await?;
        let (elapsed, after) = (self.device.now() - start, self.endpoint.counters());

        let sent = |&path: &Path| after.sent(path).messages - before.sent(path).messages;
        let gate = match self.endpoint.peer_info(self.next())?.gate {
            Some(gate) => (gate.is_open(), gate.reason().into()),
            None => (false, "the transport is UD, and a ring needs a reliable connection".into()),
        };
        Ok(Tally {
            elapsed,
            sent: Path::ALL.iter().map(sent).collect(),
            work_requests: after.work_requests - before.work_requests,
            doorbells: after.doorbells - before.doorbells,
            peak_resident_bytes: host::peak_resident_bytes().unwrap_or(0),
            gate,
            delivered: self.payloads.received() - warm,
            corrupt: self.payloads.corrupt(),
        })
    }

    async fn repeat(&mut self, round: &Round, count: u64, laps: Option<&mut Laps>) -> Result<()> {
        let posted = round.calls == Calls::Posted;
        // A blocking call would stop every simulated rank, so requests stand in, one at a time.
        let blocks = !posted && !self.takes_turns;
        match round.pattern {
            _ if count == 0 => Ok(()),
            Pattern::PingPong if blocks => self.blocking_ping_pong(count, laps),
            Pattern::PingPong => self.posted_ping_pong(count, laps).await,
            Pattern::Stream if blocks => {
                self.blocking_stream(count, laps)?;
                self.reply().await
            }
            Pattern::Stream if self.number == 0 => self.posted_source(count, posted, laps).await,
            Pattern::Stream => self.posted_sink(count, posted).await,
            Pattern::AllToAll if blocks => self.blocking_all_to_all(count, laps),
            Pattern::AllToAll => self.posted_all_to_all(count, laps).await,
        }
    }

    /// At each distance, a rank hears the one that far behind and sends to the one that far ahead.
    /// The tag keeps a wildcard receive from taking a message of another step.
    fn steps(&self) -> Vec<(Match, PeerId, u64)> {
        let ranks = self.peers.len();
        let at = |distance| self.peers[(self.number + distance) % ranks];
        let step = |distance| {
            let tag = distance as u64;
            (self.wanted(at(ranks - distance), tag), at(distance), tag)
        };
        (1..ranks).map(step).collect()
    }

    fn wanted(&self, peer: PeerId, tag: u64) -> Match {
        if self.any_source { Match::any() } else { Match::peer(peer) }.tag(tag)
    }
}

#[inline(always)]
fn tick(laps: &mut Option<&mut Laps>, device: &Device) {
    if let Some(laps) = laps {
        laps.tick(device.now());
    }
}

/// Fails unless `error` is only a timeout, and all `peers` live.
#[cold]
fn keep_waiting(endpoint: &mut Endpoint, peers: &[PeerId], error: Error) -> Result<()> {
    if error.kind() != ErrorKind::TimedOut {
        return Err(error);
    }
    peers.iter().try_for_each(|&peer| endpoint.probe(Match::peer(peer).tag(u64::MAX)).map(drop))
}
