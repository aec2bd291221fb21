//! An established connection, and its end.

use std::{
    fmt,
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd},
    time::{Duration, Instant},
};

use crate::{
    Result,
    provider::ibverbs::cm::{CmEvent, CmId},
    units::Retry,
    verbs::{QueuePair, Rc},
};

/// A queue pair that rdma_cm connected. Dropping it disconnects.
///
/// Its descriptor becomes readable when the peer disconnects or its process ends; then call
/// [`wait_for_disconnect`](Self::wait_for_disconnect). A host that crashes says nothing, and is
/// noticed only by a send that fails.
pub struct Connection {
    /// Dropped first: on iWARP it holds the queue pair, whose destruction would wait for it.
    id: CmId,
    queue_pair: QueuePair<Rc>,
    private_data: Vec<u8>,
    closed: bool,
}

impl Connection {
    pub(super) fn new(id: CmId, queue_pair: QueuePair<Rc>, private_data: Vec<u8>) -> Self {
        Self { id, queue_pair, private_data, closed: false }
    }

    /// The connected queue pair.
    pub fn queue_pair(&self) -> &QueuePair<Rc> {
        &self.queue_pair
    }

    /// The connected queue pair, to post to. Leave it in place: on iWARP, dropping it waits until
    /// its connection is dropped.
    pub fn queue_pair_mut(&mut self) -> &mut QueuePair<Rc> {
        &mut self.queue_pair
    }

    /// What the peer sent with its request or its acceptance, which may be padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// This end's address.
    pub fn local_addr(&self) -> SocketAddr {
        self.id.addresses().0
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.id.addresses().1
    }

    /// The retry settings as the device holds them; `None` on iWARP, where they are not applicable.
    pub fn retry(&self) -> Result<Option<Retry>> {
        let iwarp = self.queue_pair.device().attributes().iwarp;
        (!iwarp).then(|| self.queue_pair.retry()).transpose()
    }

    /// Tells the peer and stops the queue pair, without waiting. What is in flight completes as
    /// [`Flushed`](crate::verbs::Status::Flushed), so wait for the last send's completion first.
    pub fn disconnect(&mut self) -> Result<()> {
        if !self.closed {
            // This is first because it fails in a forked child, which must not go on.
            self.queue_pair.fail()?;
            self.closed = true;
            // It fails only if the connection is gone already.
            let _ = self.id.disconnect();
        }
        Ok(())
    }

    /// Whether the connection has ended, after waiting up to `timeout` for the peer to end it. Zero
    /// only looks. If it has, what was in flight is flushed.
    pub fn wait_for_disconnect(&mut self, timeout: Duration) -> Result<bool> {
        let deadline = Instant::now().checked_add(timeout);
        loop {
            // Once closed, this still takes what is there, so that the descriptor falls silent.
            match self.id.wait(if self.closed { Some(Instant::now()) } else { deadline })? {
                Some(CmEvent::Disconnected | CmEvent::Rejected(..) | CmEvent::Failed(_)) => {
                    self.disconnect()?
                }
                Some(_) => {}
                None => return Ok(self.closed),
            }
        }
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.id.fd()
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Connection").field(&self.queue_pair).finish()
    }
}
