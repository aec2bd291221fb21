//! What a rank does with its messages' bytes: nothing, `--touch` or `--verify`.

use std::collections::HashMap;

use eagerlink::{PeerId, Status};

use crate::bench::{payload, round::Round};

/// Writes and reads one rank's messages, and counts those that it received in this round.
#[derive(Default)]
pub struct Payloads {
    touch: bool,
    verify: bool,
    /// They run on across rounds, so that no payload is an earlier round's.
    to: HashMap<PeerId, Route>,
    from: HashMap<PeerId, Route>,
    /// What `--touch` wrote last.
    filler: u8,
    received: u64,
    corrupt: u64,
}

/// The messages from one rank to another.
struct Route {
    /// The same at both ends.
    id: u64,
    messages: u64,
}

impl Route {
    fn next_number(&mut self) -> u64 {
        self.messages += 1;
        self.messages
    }
}

impl Payloads {
    /// `peers` are by rank.
    pub fn new(own: usize, peers: &[PeerId]) -> Self {
        let route =
            |from: usize, to: usize| Route { id: (from as u64) << 32 | to as u64, messages: 0 };
        let ranks = || peers.iter().copied().zip(0..);
        Self {
            to: ranks().map(|(peer, rank)| (peer, route(own, rank))).collect(),
            from: ranks().map(|(peer, rank)| (peer, route(rank, own))).collect(),
            ..Self::default()
        }
    }

    pub fn prepare(&mut self, round: &Round) {
        (self.touch, self.verify) = (round.touches(), round.verify);
        (self.received, self.corrupt) = (0, 0);
    }

    pub fn received(&self) -> u64 {
        self.received
    }

    pub fn corrupt(&self) -> u64 {
        self.corrupt
    }

    pub fn count_received(&mut self, accesses: u64) {
        self.received += accesses;
    }

    #[inline(always)]
    pub fn count_corrupt(&mut self, is_corrupt: bool) {
        self.corrupt += u64::from(is_corrupt);
    }

    #[inline(always)]
    pub fn are_touched(&self) -> bool {
        self.touch
    }

    #[inline(never)]
    pub fn write(&mut self, message: &mut [u8], peer: PeerId) {
        if self.verify {
            let route = self.to.get_mut(&peer).expect("messages go to ranks");
            payload::write(message, true, route.id, route.next_number());
        } else {
            self.filler = self.filler.wrapping_add(1);
            payload::write(message, false, 0, self.filler.into());
        }
    }

    /// `message` is the whole receive buffer.
    #[inline(always)]
    pub fn read(&mut self, message: &[u8], status: &Status) {
        self.received += 1;
        if self.touch || status.len != message.len() {
            self.examine(message, status.peer, status.len);
        }
    }

    #[inline(never)]
    fn examine(&mut self, message: &[u8], peer: PeerId, len: usize) {
        let intact = if self.verify {
            let check =
                |route: &mut Route| payload::read(message, true, route.id, route.next_number());
            self.from.get_mut(&peer).is_some_and(check)
        } else {
            payload::read(message, false, 0, 0)
        };
        self.corrupt += u64::from(!intact || len != message.len());
    }
}
