//! One endpoint of a run, and its part in a round.
//!
//! It is `async` only so that the ranks of a simulated fabric can take [`turns`] on one thread. On a
//! real device nothing ever yields.

mod blocking;
mod requests;
mod turns;

use eagerlink::{
    Address, Buffer, Endpoint, Envelope, ErrorKind, Match, Path, PeerId, Result, verbs::Device,
};

use super::{
    host,
    laps::Laps,
    payload,
    round::{Pattern, Round, Tally},
};
pub use turns::take_turns;

const DATA: u64 = 1;
const CONFIRMATION: u64 = 2;

pub struct Rank {
    endpoint: Endpoint,
    number: usize,
    /// By rank; our own place is filled too.
    peers: Vec<PeerId>,
    /// The device that reaches the next rank, and so our clock.
    pub device: Device,
    takes_turns: bool,
    buffers: Vec<Buffer>,
    verify: bool,
    /// Numbers the iterations across rounds, so that no payload is an earlier round's.
    iteration: u64,
    tally: Tally,
}

impl Rank {
    pub fn new(mut endpoint: Endpoint, number: usize, roster: &[Address]) -> Result<Self> {
        let peers: Vec<_> =
            roster.iter().map(|address| endpoint.add_peer(address)).collect::<Result<_>>()?;
        let device = endpoint.peer_info(peers[(number + 1) % peers.len()])?.device;
        let (takes_turns, (buffers, verify, iteration, tally)) =
            (device.is_simulated(), Default::default());
        Ok(Self { endpoint, number, peers, device, takes_turns, buffers, verify, iteration, tally })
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
                false => vec![0; size].into(),
            };
            // Untouched memory would all be one page of zeros, which is faster to read.
            buffer.fill(0xa5);
            self.buffers.push(buffer);
        }
        self.verify = round.verify;
        Ok(())
    }

    pub async fn run(&mut self, round: Round, mut laps: Option<&mut Laps>) -> Result<Tally> {
        self.tally = Tally::default();
        self.repeat(round.pattern, round.warmup, None).await?;
        self.tally.delivered = 0;
        let (before, start) = (self.endpoint.counters(), self.device.now());
        if let Some(laps) = &mut laps {
            laps.start(start);
        }
        self.repeat(round.pattern, round.iterations, laps).await?;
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
            ..self.tally
        })
    }

    async fn repeat(
        &mut self,
        pattern: Pattern,
        count: u64,
        laps: Option<&mut Laps>,
    ) -> Result<()> {
        match pattern {
            _ if count == 0 => {}
            Pattern::PingPong if self.takes_turns => {
                self.ping_pong_by_requests(count, laps).await?
            }
            Pattern::PingPong if self.verify => self.ping_pong::<true>(count, laps)?,
            Pattern::PingPong => self.ping_pong::<false>(count, laps)?,
            Pattern::Stream => self.confirmed_stream(count, laps).await?,
            Pattern::AllToAll => self.all_to_all(count, laps).await?,
        }
        self.iteration += count;
        Ok(())
    }

    /// It ends when the receiver has confirmed the last message.
    async fn confirmed_stream(&mut self, count: u64, laps: Option<&mut Laps>) -> Result<()> {
        // A clock reading costs as much as a small message.
        let laps = laps.filter(|laps| laps.samples.is_some());
        if self.takes_turns || self.buffers.len() > 1 {
            self.stream_by_requests(count, laps).await?;
        } else if self.verify {
            self.stream::<true>(count, laps)?;
        } else {
            self.stream::<false>(count, laps)?;
        }
        let peer = self.next();
        let confirmation = match self.number {
            0 => self.endpoint.start_recv(Match::peer(peer).tag(CONFIRMATION), Vec::new()),
            _ => self.endpoint.start_send(Envelope::new(peer, CONFIRMATION), Vec::new()),
        };
        self.wait(confirmation).await.map(drop)
    }

    /// A number for the two ranks that is the same at both.
    fn route(&self, from: PeerId, to: PeerId) -> u64 {
        let rank = |peer| self.peers.iter().position(|&known| known == peer).unwrap_or(0) as u64;
        rank(from) << 32 | rank(to)
    }
}
