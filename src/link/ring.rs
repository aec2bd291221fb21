//! The receive buffers of one connection, or of all that share a receive queue.

use std::collections::BTreeSet;

use super::port::{Port, Queue, Ticket};
use crate::{
    Result,
    verbs::{BufferPool, Rc, SharedReceiveQueue},
};

pub(super) struct Ring {
    pub srq: Option<SharedReceiveQueue<Rc>>,
    pool: BufferPool,
    /// Packets that the application has not taken.
    pub held: usize,
    /// The places, in the order of posting, of the buffers that the shared queue has.
    posted: BTreeSet<u64>,
    latest_completed: u64,
    /// Connections that were replaced since a buffer last completed.
    pub failures: usize,
}

impl Ring {
    pub fn new(port: &Port) -> Result<Self> {
        Ok(Self {
            srq: None,
            pool: port.device.buffer_pool(port.settings.recv_depth as usize, port.settings.mtu)?,
            held: 0,
            posted: BTreeSet::new(),
            latest_completed: 0,
            failures: 0,
        })
    }

    /// Posts every idle buffer, to the shared queue if there is one and else to `own`.
    pub fn fill<S>(&mut self, port: &mut Port, mut own: Option<&mut Queue<S>>) -> Result<()> {
        while let Some(buffer) = self.pool.take() {
            let place = port.new_serial();
            match (&self.srq, &mut own) {
                (Some(srq), _) => {
                    srq.receive(Ticket::Receive(place).id(), buffer)?;
                    self.posted.insert(place);
                }
                (None, Some(queue)) => queue.receive(Ticket::Receive(place).id(), buffer)?,
                (None, None) => break,
            }
        }
        Ok(())
    }

    /// The device has given a buffer back. Returns whether it is one of the shared queue's.
    pub fn complete(&mut self, place: u64) -> bool {
        let ours = self.posted.remove(&place);
        if ours {
            (self.latest_completed, self.failures) = (self.latest_completed.max(place), 0);
        }
        ours
    }

    /// Whether the shared queue may have lost most of its buffers.
    ///
    /// Soft-RoCE never completes the buffer of a message that was half received when its queue
    /// pair died. Buffers are used in the order of posting, so one that a later one has overtaken
    /// is lost, unless one of the `connections` is filling it.
    pub fn is_starved(&self, connections: usize, depth: u32) -> bool {
        let lost = self.posted.range(..self.latest_completed).count().saturating_sub(connections);
        4 * (lost + self.failures) >= 3 * depth as usize
    }

    /// Gives up the shared queue, which no queue pair uses any more, to get all its buffers back.
    pub fn reclaim(&mut self) {
        (self.srq, self.failures) = (None, 0);
        self.posted.clear();
    }
}
