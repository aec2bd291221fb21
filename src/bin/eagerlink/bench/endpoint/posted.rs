//! The timed loops of `--calls posted`. Each does `count` iterations.

use eagerlink::{Request, Result};

use super::{DATA, EndpointRank};
use crate::bench::{
    laps::{Laps, tick},
    rank::yield_now,
};

impl EndpointRank {
    /// Each receive is started before the message that causes the peer to send. The clock is read
    /// while the ping is on its way, so that it adds nothing to the round trip.
    pub(super) async fn posted_ping_pong(
        &mut self,
        count: u64,
        mut laps: Option<&mut Laps>,
    ) -> Result<()> {
        let (peer, serves) = (self.next(), self.number == 0);
        let wanted = self.wanted(peer, DATA);
        for leg in 0..count {
            let recv = self.start_recv(wanted);
            if leg > 0 || serves {
                let send = self.start_send(peer, DATA);
                self.finish_send(send).await?;
            }
            if leg > 0 {
                tick(&mut laps);
            }
            self.finish_recv(recv).await?;
        }
        if !serves {
            let send = self.start_send(peer, DATA);
            self.finish_send(send).await?;
        }
        tick(&mut laps);
        Ok(())
    }

    /// On `sim` the receiver gets its turns meanwhile. Without them the fabric would fall idle, and
    /// its clock would race ahead.
    #[inline(always)]
    async fn start_sends(&mut self, count: u64, sends: &mut Vec<Request>) {
        let peer = self.next();
        let run = if self.takes_turns { 16 } else { count };
        for started in (0..count).step_by(run as usize) {
            if started != 0 {
                yield_now().await;
            }
            for _ in 0..run.min(count - started) {
                sends.push(self.start_send(peer, DATA));
            }
        }
    }

    /// Starts a window of sends whenever the last has completed and, if `paced`, been replied to.
    pub(super) async fn posted_source(
        &mut self,
        mut count: u64,
        paced: bool,
        mut laps: Option<&mut Laps>,
    ) -> Result<()> {
        let window = self.buffers.len();
        let mut sends = Vec::with_capacity(window);
        while count > 0 {
            if paced {
                self.reply().await?;
            }
            sends.clear();
            self.start_sends(count.min(window as u64), &mut sends).await;
            for &send in &sends {
                self.finish_send(send).await?;
                tick(&mut laps);
            }
            count -= sends.len() as u64;
        }
        self.reply().await
    }

    /// Replaces each receive as it completes, so a whole window is posted at every reply.
    pub(super) async fn posted_sink(&mut self, mut count: u64, paced: bool) -> Result<()> {
        let (wanted, window) = (self.wanted(self.next(), DATA), self.buffers.len() as u64);
        let mut recvs: Vec<_> = (0..count.min(window)).map(|_| self.start_recv(wanted)).collect();
        while count > 0 {
            if paced {
                self.reply().await?;
            }
            for recv in &mut recvs[..count.min(window) as usize] {
                self.finish_recv(*recv).await?;
                if count > window {
                    *recv = self.start_recv(wanted);
                }
                count -= 1;
            }
        }
        self.reply().await
    }

    /// Both ranks start a window of receives, and once both have, a window of sends.
    pub(super) async fn posted_both_ways(
        &mut self,
        mut count: u64,
        mut laps: Option<&mut Laps>,
    ) -> Result<()> {
        let (wanted, window) = (self.wanted(self.next(), DATA), self.buffers.len() / 2);
        let (mut recvs, mut sends) = (Vec::with_capacity(window), Vec::with_capacity(window));
        while count > 0 {
            let run = count.min(window as u64);
            recvs.extend((0..run).map(|_| self.start_recv(wanted)));
            self.barrier().await?;
            self.start_sends(run, &mut sends).await;
            for (send, recv) in sends.drain(..).zip(recvs.drain(..)) {
                self.finish_send(send).await?;
                self.finish_recv(recv).await?;
                tick(&mut laps);
            }
            count -= run;
        }
        Ok(())
    }

    /// With two ranks this is an exchange: both ends post, send and wait at once.
    pub(super) async fn posted_all_to_all(
        &mut self,
        count: u64,
        mut laps: Option<&mut Laps>,
    ) -> Result<()> {
        let (steps, window) = (self.steps(), self.buffers.len() / 2);
        let mut under_way = Vec::with_capacity(window);
        for _ in 0..count {
            for steps in steps.chunks(window) {
                under_way.clear();
                for &(wanted, peer, tag) in steps {
                    under_way.push((self.start_recv(wanted), self.start_send(peer, tag)));
                }
                for &(recv, send) in &under_way {
                    self.finish_send(send).await?;
                    self.finish_recv(recv).await?;
                }
            }
            tick(&mut laps);
        }
        Ok(())
    }
}
