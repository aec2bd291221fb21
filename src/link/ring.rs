//! The receive buffers of one connection, or of all that share a receive queue.

use std::sync::Arc;

use super::port::{Pool, Port, Purpose, Queue, Receiver, Ticket};
use crate::{Result, verbs::raw::SharedRecvQueue};

#[derive(Clone, Copy, PartialEq)]
enum Use {
    Free,
    /// With its place in the order of posting.
    Posted(u64),
    /// It holds a packet that the application has not taken.
    Held,
}

pub(super) struct Ring {
    pub srq: Option<Arc<dyn SharedRecvQueue>>,
    pool: Pool,
    uses: Vec<Use>,
    /// Changes whenever all posted buffers are taken back.
    pub epoch: u64,
    posts: u64,
    latest_completed: u64,
    /// Connections that were replaced since a buffer last completed.
    pub failures: usize,
}

impl Ring {
    pub fn new(port: &mut Port) -> Result<Self> {
        let depth = port.settings.recv_depth;
        Ok(Self {
            srq: None,
            pool: port.pool(depth, port.settings.mtu)?,
            uses: vec![Use::Free; depth as usize],
            epoch: port.new_epoch(),
            posts: 0,
            latest_completed: 0,
            failures: 0,
        })
    }

    /// Posts every free buffer, to the shared queue if there is one and else to `own`.
    pub fn fill(&mut self, own: Option<&Queue>) -> Result<()> {
        self.pool.indices().try_for_each(|buffer| self.post(buffer, own))
    }

    fn post(&mut self, buffer: u16, own: Option<&Queue>) -> Result<()> {
        let receiver = self.srq.as_deref().map(Receiver::Shared).or(own.map(Receiver::Own));
        if let (Some(receiver), Use::Free) = (receiver, self.uses[usize::from(buffer)]) {
            let ticket = Ticket { purpose: Purpose::Recv, epoch: self.epoch, buffer };
            self.pool.receive(receiver, ticket)?;
            self.posts += 1;
            self.uses[usize::from(buffer)] = Use::Posted(self.posts);
        }
        Ok(())
    }

    /// The device has given a buffer back, with a packet or after an error.
    pub fn complete(&mut self, buffer: u16, with_packet: bool) {
        let now = if with_packet { Use::Held } else { Use::Free };
        if let Use::Posted(place) = std::mem::replace(&mut self.uses[usize::from(buffer)], now) {
            self.latest_completed = self.latest_completed.max(place);
            self.failures = 0;
        }
    }

    /// Copies a held packet out, and posts its buffer again.
    pub fn take(
        &mut self,
        buffer: u16,
        len: usize,
        into: &mut Vec<u8>,
        own: Option<&Queue>,
    ) -> Result<()> {
        self.pool.read(buffer, len, into);
        self.uses[usize::from(buffer)] = Use::Free;
        self.post(buffer, own)
    }

    pub fn holds_packets(&self) -> bool {
        self.uses.contains(&Use::Held)
    }

    /// Whether the shared queue may have lost most of its buffers.
    ///
    /// Soft-RoCE never completes the buffer of a message that was half received when its queue
    /// pair died. Buffers are used in the order of posting, so one that a later one has overtaken
    /// is lost, unless one of the `connections` is filling it.
    pub fn is_starved(&self, connections: usize) -> bool {
        let overtaken =
            |it: &&Use| matches!(it, Use::Posted(place) if *place < self.latest_completed);
        let lost = self.uses.iter().filter(overtaken).count().saturating_sub(connections);
        4 * (lost + self.failures) >= 3 * self.uses.len()
    }

    /// Takes back every posted buffer. No queue pair that used the ring is left.
    pub fn reclaim(&mut self, port: &mut Port) {
        (self.srq, self.epoch, self.failures) = (None, port.new_epoch(), 0);
        for state in self.uses.iter_mut().filter(|state| **state != Use::Held) {
            *state = Use::Free;
        }
    }
}
