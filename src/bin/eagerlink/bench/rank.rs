//! One endpoint of a run, and the loops that are timed.
//!
//! The loops are `async` only so that the ranks of a simulated fabric can take turns on one thread.
//! On a real device nothing ever yields, and they are plain loops around blocking calls.

use std::{
    cell::Cell,
    collections::VecDeque,
    future::poll_fn,
    task::{Context, Poll, Waker},
    time::Duration,
};

use eagerlink::{
    Address, Buffer, Endpoint, Envelope, Error, ErrorKind, Match, Path, PeerId, Request, Result,
    Status, verbs::Device,
};
use hdrhistogram::Histogram;

use super::{
    host, payload,
    round::{Pattern, Round, Tally},
};

const DATA: u64 = 1;
const CONFIRMATION: u64 = 2;

/// A simulated request that takes this much virtual time is stuck.
const SIMULATED_PATIENCE: Duration = Duration::from_secs(120);

/// The times between ticks, in nanoseconds.
pub struct Laps {
    pub histogram: Histogram<u64>,
    pub samples: Option<Vec<u64>>,
    last: Duration,
}

impl Laps {
    pub fn new(samples: Option<u64>) -> Self {
        let histogram = Histogram::new_with_max(1 << 42, 3).expect("the bounds are valid");
        let samples = samples.map(|count| {
            // Written once now, so that no page faults in the timed loop.
            let mut samples = vec![1; count as usize];
            samples.clear();
            samples
        });
        Self { histogram, samples, last: Duration::ZERO }
    }

    #[inline]
    fn tick(&mut self, now: Duration) {
        let lap = (now - self.last).as_nanos() as u64;
        self.last = now;
        self.histogram.saturating_record(lap);
        if let Some(samples) = &mut self.samples {
            samples.push(lap);
        }
    }
}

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
            laps.last = start;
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
            Pattern::PingPong if !self.takes_turns && !self.verify => {
                self.bare_ping_pong(count, laps)?
            }
            Pattern::PingPong => self.ping_pong(count, laps).await?,
            Pattern::Stream => self.stream(count, laps).await?,
            Pattern::AllToAll => self.all_to_all(count, laps).await?,
        }
        self.iteration += count;
        Ok(())
    }

    /// The clock is read while the ping is on its way, so that it adds nothing to the round trip.
    async fn ping_pong(&mut self, count: u64, mut laps: Option<&mut Laps>) -> Result<()> {
        let (peer, first) = (self.next(), self.iteration);
        for iteration in first..first + count {
            if self.number == 1 {
                self.recv(peer, 1, iteration).await?;
            }
            self.send(peer, 0, iteration).await?;
            if let Some(laps) = laps.as_mut().filter(|_| iteration > first) {
                laps.tick(self.device.now());
            }
            if self.number == 0 {
                self.recv(peer, 1, iteration).await?;
            }
        }
        laps.into_iter().for_each(|laps| laps.tick(self.device.now()));
        Ok(())
    }

    /// The same calls with nothing between a receive and its reply, where every instruction counts.
    #[inline(never)]
    fn bare_ping_pong(&mut self, count: u64, mut laps: Option<&mut Laps>) -> Result<()> {
        let (peer, serves) = (self.next(), self.number == 0);
        let [outgoing, incoming] = &mut self.buffers[..] else {
            unreachable!("a ping-pong has two buffers")
        };
        let (outgoing, incoming) = (&outgoing[..], &mut incoming[..]);
        for leg in 0..count + u64::from(serves) {
            if leg > 0 || !serves {
                let len = self.endpoint.recv(Match::peer(peer).tag(DATA), incoming)?.len;
                self.tally.corrupt += u64::from(len != incoming.len());
            }
            if leg < count {
                self.endpoint.send(peer, DATA, outgoing)?;
            }
            if let Some(laps) = laps.as_mut().filter(|_| leg > 0) {
                laps.tick(self.device.now());
            }
        }
        self.tally.delivered += count;
        Ok(())
    }

    /// It ends when the receiver has confirmed the last message.
    async fn stream(&mut self, count: u64, laps: Option<&mut Laps>) -> Result<()> {
        // A clock reading costs as much as a small message.
        let mut laps = laps.filter(|laps| laps.samples.is_some());
        let (peer, iterations) = (self.next(), self.iteration..self.iteration + count);
        let sampled = laps.is_some();
        let (sends, window) = (self.number == 0, self.buffers.len());
        let mut tick = |rank: &Self| laps.iter_mut().for_each(|laps| laps.tick(rank.device.now()));
        if window > 1 {
            let mut under_way = VecDeque::with_capacity(window);
            for iteration in iterations.clone() {
                under_way.push_back(match sends {
                    true => self.start_send(peer, iteration),
                    false => self.start_recv(peer, iteration),
                });
                let keep = if iteration + 1 == iterations.end { 0 } else { window - 1 };
                while under_way.len() > keep {
                    self.finish(under_way.pop_front().expect("it is not empty")).await?;
                    tick(self);
                }
            }
        } else if !self.takes_turns && !self.verify && !sampled {
            self.bare_stream(count)?;
        } else if sends {
            for iteration in iterations {
                self.send(peer, 0, iteration).await?;
                tick(self);
            }
        } else {
            for iteration in iterations {
                self.recv(peer, 0, iteration).await?;
            }
        }
        let confirmation = match sends {
            true => self.endpoint.start_recv(Match::peer(peer).tag(CONFIRMATION), Vec::new()),
            false => self.endpoint.start_send(Envelope::new(peer, CONFIRMATION), Vec::new()),
        };
        self.wait(confirmation).await.map(drop)
    }

    /// A stream of blocking calls with nothing else in the loop.
    #[inline(never)]
    fn bare_stream(&mut self, count: u64) -> Result<()> {
        let (peer, buffer) = (self.next(), &mut self.buffers[0][..]);
        if self.number == 0 {
            return (0..count).try_for_each(|_| self.endpoint.send(peer, DATA, buffer));
        }
        for _ in 0..count {
            let len = self.endpoint.recv(Match::peer(peer).tag(DATA), buffer)?.len;
            self.tally.corrupt += u64::from(len != buffer.len());
        }
        self.tally.delivered += count;
        Ok(())
    }

    /// At each distance, a rank sends to the one that far ahead and hears the one that far behind.
    async fn all_to_all(&mut self, count: u64, mut laps: Option<&mut Laps>) -> Result<()> {
        let (ranks, window) = (self.peers.len(), self.buffers.len() / 2);
        let mut under_way = Vec::with_capacity(2 * window);
        for iteration in self.iteration..self.iteration + count {
            for distance in 1..ranks {
                let behind = self.peers[(self.number + ranks - distance) % ranks];
                under_way.push(self.start_recv(behind, iteration));
                let ahead = self.peers[(self.number + distance) % ranks];
                under_way.push(self.start_send(ahead, iteration));
                if self.buffers.is_empty() || distance + 1 == ranks {
                    for transfer in under_way.drain(..) {
                        self.finish(transfer).await?;
                    }
                }
            }
            laps.iter_mut().for_each(|laps| laps.tick(self.device.now()));
        }
        Ok(())
    }

    #[inline(always)]
    async fn send(&mut self, peer: PeerId, buffer: usize, iteration: u64) -> Result<()> {
        if self.takes_turns {
            let transfer = self.start_send(peer, iteration);
            return Box::pin(self.finish(transfer)).await;
        }
        if self.verify {
            let route = self.route(self.peers[self.number], peer);
            payload::fill(&mut self.buffers[buffer], route, iteration);
        }
        self.endpoint.send(peer, DATA, &self.buffers[buffer])
    }

    #[inline(always)]
    async fn recv(&mut self, peer: PeerId, buffer: usize, iteration: u64) -> Result<()> {
        if self.takes_turns {
            let transfer = self.start_recv(peer, iteration);
            return Box::pin(self.finish(transfer)).await;
        }
        let status = self.endpoint.recv(Match::peer(peer).tag(DATA), &mut self.buffers[buffer])?;
        self.count(&status, buffer, iteration);
        Ok(())
    }

    fn start_send(&mut self, peer: PeerId, iteration: u64) -> Transfer {
        let mut buffer = self.buffers.pop().expect("the window has room");
        if self.verify {
            payload::fill(&mut buffer, self.route(self.peers[self.number], peer), iteration);
        }
        (self.endpoint.start_send(Envelope::new(peer, DATA), buffer), None)
    }

    fn start_recv(&mut self, peer: PeerId, iteration: u64) -> Transfer {
        let buffer = self.buffers.pop().expect("the window has room");
        (self.endpoint.start_recv(Match::peer(peer).tag(DATA), buffer), Some(iteration))
    }

    async fn finish(&mut self, (request, received): Transfer) -> Result<()> {
        let (status, buffer) = self.wait(request).await?;
        self.buffers.extend(buffer);
        if let Some(iteration) = received {
            self.count(&status, self.buffers.len() - 1, iteration);
        }
        Ok(())
    }

    async fn wait(&mut self, request: Request) -> Result<(Status, Option<Buffer>)> {
        let completion = if self.takes_turns {
            let deadline = self.device.now() + SIMULATED_PATIENCE;
            let look = |_: &mut Context<'_>| match self.endpoint.test(request).transpose() {
                Some(outcome) => Poll::Ready(outcome),
                None if self.device.now() < deadline => Poll::Pending,
                None => Poll::Ready(Err(Error::new(
                    ErrorKind::TimedOut,
                    format!("a message did not arrive in {SIMULATED_PATIENCE:?} of simulated time"),
                ))),
            };
            poll_fn(look).await?
        } else {
            self.endpoint.wait(request, None)?
        };
        Ok((completion.result?, completion.buffer))
    }

    #[inline(always)]
    fn count(&mut self, status: &Status, buffer: usize, iteration: u64) {
        let message = &self.buffers[buffer];
        let route = || self.route(status.peer, self.peers[self.number]);
        let intact = status.len == message.len()
            && (!self.verify || payload::is_intact(message, route(), iteration));
        self.tally.delivered += 1;
        self.tally.corrupt += u64::from(!intact);
    }

    /// A number for the two ranks that is the same at both.
    fn route(&self, from: PeerId, to: PeerId) -> u64 {
        let rank = |peer| self.peers.iter().position(|&known| known == peer).unwrap_or(0) as u64;
        rank(from) << 32 | rank(to)
    }
}

/// A request, and for a receive the iteration that it belongs to.
type Transfer = (Request, Option<u64>);

/// Runs a round on the ranks of this thread. `laps` are the first one's.
pub fn take_turns(
    ranks: &mut [Rank],
    round: Round,
    mut laps: Option<&mut Laps>,
) -> Result<Vec<Tally>> {
    let unfinished = &Cell::new(ranks.len());
    let mut tallies = vec![Tally::default(); ranks.len()];
    let mut tasks: Vec<_> = (ranks.iter_mut().zip(&mut tallies))
        .map(|(rank, tally)| {
            let laps = laps.take();
            Box::pin(async move {
                *tally = rank.run(round, laps).await?;
                unfinished.set(unfinished.get() - 1);
                // The others may still need a retransmission or a credit from this one.
                while unfinished.get() > 0 {
                    rank.endpoint.progress();
                    yield_now().await;
                }
                Ok::<_, Error>(())
            })
        })
        .collect();
    let mut context = Context::from_waker(Waker::noop());
    let mut failure = None;
    while unfinished.get() > 0 && failure.is_none() {
        for task in &mut tasks {
            if let Poll::Ready(result) = task.as_mut().poll(&mut context) {
                failure = result.err();
                break;
            }
        }
    }
    drop(tasks);
    let corrupt: u64 = ranks.iter().map(|rank| rank.tally.corrupt).sum();
    match failure {
        None => Ok(tallies),
        Some(error) if corrupt == 0 => Err(error),
        Some(error) => Err(Error::new(
            error.kind(),
            format!("{corrupt} messages were corrupt, and then {error}"),
        )),
    }
}

async fn yield_now() {
    let mut polled = false;
    poll_fn(|_| if std::mem::replace(&mut polled, true) { Poll::Ready(()) } else { Poll::Pending })
        .await
}
