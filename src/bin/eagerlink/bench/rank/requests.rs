//! The loops that start requests and wait for them: for a window, for many ranks, and on `sim`.

use std::{
    collections::VecDeque,
    future::poll_fn,
    task::{Context, Poll},
    time::Duration,
};

use eagerlink::{Buffer, Envelope, Error, ErrorKind, Match, PeerId, Request, Result, Status};

use super::{DATA, Laps, Rank, payload};

/// A simulated request that takes this much virtual time is stuck.
const SIMULATED_PATIENCE: Duration = Duration::from_secs(120);

/// A request, and for a receive the iteration that it belongs to.
type Transfer = (Request, Option<u64>);

impl Rank {
    pub(super) async fn ping_pong_by_requests(
        &mut self,
        count: u64,
        mut laps: Option<&mut Laps>,
    ) -> Result<()> {
        let (peer, serves) = (self.next(), self.number == 0);
        for iteration in self.iteration..self.iteration + count {
            for sends in [serves, !serves] {
                let transfer = self.start(sends, peer, iteration);
                self.finish(transfer).await?;
            }
            laps.iter_mut().for_each(|laps| laps.tick(self.device.now()));
        }
        Ok(())
    }

    pub(super) async fn stream_by_requests(
        &mut self,
        count: u64,
        mut laps: Option<&mut Laps>,
    ) -> Result<()> {
        let (peer, window, end) = (self.next(), self.buffers.len(), self.iteration + count);
        let mut under_way = VecDeque::with_capacity(window);
        for iteration in self.iteration..end {
            under_way.push_back(self.start(self.number == 0, peer, iteration));
            let keep = if iteration + 1 == end { 0 } else { window - 1 };
            while under_way.len() > keep {
                self.finish(under_way.pop_front().expect("it is not empty")).await?;
                laps.iter_mut().for_each(|laps| laps.tick(self.device.now()));
            }
        }
        Ok(())
    }

    /// At each distance, a rank sends to the one that far ahead and hears the one that far behind.
    pub(super) async fn all_to_all(
        &mut self,
        count: u64,
        mut laps: Option<&mut Laps>,
    ) -> Result<()> {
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

    fn start(&mut self, sends: bool, peer: PeerId, iteration: u64) -> Transfer {
        if sends { self.start_send(peer, iteration) } else { self.start_recv(peer, iteration) }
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

    pub(super) async fn wait(&mut self, request: Request) -> Result<(Status, Option<Buffer>)> {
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

    fn count(&mut self, status: &Status, buffer: usize, iteration: u64) {
        let message = &self.buffers[buffer];
        let route = || self.route(status.peer, self.peers[self.number]);
        let intact = status.len == message.len()
            && (!self.verify || payload::is_intact(message, route(), iteration));
        self.tally.delivered += 1;
        self.tally.corrupt += u64::from(!intact);
    }
}
