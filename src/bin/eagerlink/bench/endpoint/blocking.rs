//! The timed loops of `--calls blocking`. Each does `count` iterations.

use std::time::Duration;

use eagerlink::{Endpoint, Match, PeerId, Result};

use super::{DATA, EndpointRank, Payloads, keep_waiting};
use crate::bench::laps::{Laps, tick};

/// The parts of a rank that its blocking calls use, looked up once.
struct Caller<'a> {
    endpoint: &'a mut Endpoint,
    peers: &'a [PeerId],
    payloads: &'a mut Payloads,
    patience: Option<Duration>,
}

impl Caller<'_> {
    #[inline(always)]
    fn send(&mut self, peer: PeerId, tag: u64, buffer: &mut [u8]) -> Result<()> {
        if self.payloads.are_touched() {
            self.payloads.write(buffer, peer);
        }
        self.endpoint.send(peer, tag, buffer)
    }

    #[inline(always)]
    fn recv(&mut self, wanted: Match, buffer: &mut [u8]) -> Result<()> {
        let status = loop {
            let Some(patience) = self.patience else { break self.endpoint.recv(wanted, buffer)? };
            match self.endpoint.recv_timeout(wanted, buffer, patience) {
                Ok(status) => break status,
                Err(error) => keep_waiting(self.endpoint, self.peers, error)?,
            }
        };
        self.payloads.read(buffer, &status);
        Ok(())
    }
}

impl EndpointRank {
    /// Also gives the first and the last buffer. A stream has only the first.
    #[inline(always)]
    fn caller(&mut self) -> (Caller<'_>, &mut [u8], &mut [u8]) {
        let Self { endpoint, peers, payloads, patience, buffers, .. } = self;
        let (first, rest) = buffers.split_first_mut().expect("there is a buffer");
        let last = rest.last_mut().map_or(&mut [][..], |buffer| buffer);
        (Caller { endpoint, peers, payloads, patience: *patience }, first, last)
    }

    /// The clock is read while the ping is on its way, so that it adds nothing to the round trip.
    #[inline(never)]
    pub(super) fn blocking_ping_pong(
        &mut self,
        count: u64,
        mut laps: Option<&mut Laps>,
    ) -> Result<()> {
        let (peer, serves) = (self.next(), self.number == 0);
        let wanted = self.wanted(peer, DATA);
        let (mut caller, outgoing, incoming) = self.caller();
        for leg in 0..count {
            if leg > 0 || serves {
                caller.send(peer, DATA, outgoing)?;
            }
            if leg > 0 {
                tick(&mut laps);
            }
            caller.recv(wanted, incoming)?;
        }
        if !serves {
            caller.send(peer, DATA, outgoing)?;
        }
        tick(&mut laps);
        Ok(())
    }

    #[inline(never)]
    pub(super) fn blocking_stream(
        &mut self,
        count: u64,
        mut laps: Option<&mut Laps>,
    ) -> Result<()> {
        let (peer, sends) = (self.next(), self.number == 0);
        let wanted = self.wanted(peer, DATA);
        let (mut caller, buffer, _) = self.caller();
        if sends {
            for _ in 0..count {
                caller.send(peer, DATA, buffer)?;
                tick(&mut laps);
            }
        } else {
            for _ in 0..count {
                caller.recv(wanted, buffer)?;
            }
        }
        Ok(())
    }

    #[inline(never)]
    pub(super) fn blocking_all_to_all(
        &mut self,
        count: u64,
        mut laps: Option<&mut Laps>,
    ) -> Result<()> {
        let (steps, number, ranks) = (self.steps(), self.number, self.peers.len());
        let (mut caller, outgoing, incoming) = self.caller();
        for _ in 0..count {
            for (distance, &(wanted, peer, tag)) in (1..).zip(&steps) {
                // Every cycle of senders has a rank of each kind, so long messages cannot deadlock.
                if number + distance < ranks {
                    caller.send(peer, tag, outgoing)?;
                    caller.recv(wanted, incoming)?;
                } else {
                    caller.recv(wanted, incoming)?;
                    caller.send(peer, tag, outgoing)?;
                }
            }
            tick(&mut laps);
        }
        Ok(())
    }
}
