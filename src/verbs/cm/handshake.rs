//! What the two sides of a connection do alike.

use std::{
    io,
    time::{Duration, Instant},
};

use super::Connection;
use crate::{
    Error, ErrorKind, Result,
    provider::{
        ibverbs::cm::{CmEvent, CmId, Offer, Proposal},
        real_time::spawn_without_signals,
    },
    verbs::{Init, QueuePair, Rc, raw::Transition},
};

/// The room for private data in InfiniBand's messages, which RoCE uses too.
pub(super) mod room {
    pub const REQUEST: usize = 56;
    pub const REPLY: usize = 196;
    pub const REJECT: usize = 148;
}

pub(super) struct Handshake {
    /// Dropped first: on iWARP it holds the queue pair, whose destruction would wait for it.
    pub id: CmId,
    queue_pair: QueuePair<Rc, Init>,
    /// Completes "cannot ...".
    action: String,
    timeout: Duration,
    deadline: Option<Instant>,
    max_rd_atomic: u8,
    max_dest_rd_atomic: u8,
}

impl Handshake {
    pub fn new(
        id: CmId,
        queue_pair: QueuePair<Rc, Init>,
        verb: &str,
        timeout: Duration,
    ) -> Result<Self> {
        let (name, used) = (super::device_name(&id)?, queue_pair.device().name());
        let action = format!("{verb} {} on {name}", id.addresses().1);
        if name != used {
            let message =
                format!("cannot {action} with a queue pair of {used}: build it on {name}");
            return Err(Error::invalid(message));
        }
        let reads = queue_pair.address().max_outstanding_reads();
        let deadline = Instant::now().checked_add(timeout);
        Ok(Self {
            id,
            queue_pair,
            action,
            timeout,
            deadline,
            max_rd_atomic: reads,
            max_dest_rd_atomic: reads,
        })
    }

    pub fn is_iwarp(&self) -> bool {
        self.queue_pair.device().attributes().iwarp
    }

    /// Keeps the number of outstanding reads, each way, within what the peer offers.
    pub fn limit_reads_to(&mut self, offer: &Offer) {
        self.max_rd_atomic = self.max_rd_atomic.min(offer.max_rd_atomic);
        self.max_dest_rd_atomic = self.max_dest_rd_atomic.min(offer.max_dest_rd_atomic);
    }

    pub fn proposal<'a>(&self, private_data: &'a [u8], room: usize) -> Result<Proposal<'a>> {
        check_private_data(&self.action, private_data, room)?;
        Ok(Proposal {
            qp_number: self.queue_pair.number(),
            on_srq: self.queue_pair.shares_receives(),
            max_rd_atomic: self.max_rd_atomic,
            max_dest_rd_atomic: self.max_dest_rd_atomic,
            private_data,
        })
    }

    /// Takes the queue pair to RTS along the path that rdma_cm found, with its own retry settings.
    /// On iWARP the kernel makes the last step, once TCP is connected.
    pub fn make_ready(&mut self) -> Result<()> {
        let (raw, retry) = (self.queue_pair.raw(), self.queue_pair.planned_retry());
        if self.is_iwarp() {
            return raw.modify(&Transition::Rtr(None));
        }
        let mut agreed =
            self.id.agreement(retry.min_rnr_timer).map_err(|cause| self.failure(cause))?;
        agreed.remote.max_dest_rd_atomic = self.max_dest_rd_atomic;
        agreed.remote.path = self.queue_pair.mark(agreed.remote.path);
        let (port, access) = (agreed.remote.path.port, self.queue_pair.access());
        raw.modify(&Transition::Init { port, pkey_index: agreed.pkey_index, access, qkey: 0 })?;
        raw.modify(&Transition::Rtr(Some(agreed.remote)))?;
        raw.modify(&Transition::Rts { psn: agreed.psn, retry, max_rd_atomic: self.max_rd_atomic })
    }

    pub fn next_event(&mut self) -> Result<CmEvent> {
        self.id.wait(self.deadline)?.ok_or_else(|| {
            self.error(ErrorKind::TimedOut, &format!("no answer came within {:?}", self.timeout))
        })
    }

    /// Gives up on a request that has had no answer. On iWARP the kernel will not destroy the
    /// identifier until its own attempt ends, many seconds later, so a thread waits for that.
    pub fn abandon(mut self) {
        if self.is_iwarp() {
            let _ = self.queue_pair.fail();
            // If there is no thread to be had, the handshake is dropped here.
            let _ = spawn_without_signals("eagerlink-cm", move || drop(self));
        }
    }

    pub fn finish(self, private_data: Vec<u8>) -> Connection {
        let (retry, peer) = (self.queue_pair.planned_retry(), self.id.addresses().1);
        let queue_pair = self.queue_pair.assume_connected(peer, retry, self.max_rd_atomic);
        Connection::new(self.id, queue_pair, private_data)
    }

    /// The error for an event that ends the handshake.
    pub fn ended_by(&self, event: CmEvent) -> Error {
        match event {
            CmEvent::Failed(cause) => self.failure(cause),
            _ => self.error(ErrorKind::PeerClosed, "the peer gave up"),
        }
    }

    pub fn failure(&self, cause: io::Error) -> Error {
        match cause.raw_os_error() {
            Some(libc::ENOMEM | libc::EMFILE | libc::EOPNOTSUPP) => Error::os(&self.action, cause),
            Some(libc::ECONNREFUSED) => self.error(ErrorKind::Rejected, "nothing listens there"),
            _ => self
                .error(ErrorKind::PeerFailed, &format!("{cause}; the peer is gone or unreachable")),
        }
    }

    pub fn error(&self, kind: ErrorKind, reason: &str) -> Error {
        Error::new(kind, format!("cannot {}: {reason}", self.action))
    }
}

/// iWARP has more room, but one limit keeps programs portable.
pub(super) fn check_private_data(action: &str, private_data: &[u8], room: usize) -> Result<()> {
    match private_data.len() {
        len if len <= room => Ok(()),
        len => Err(Error::invalid(format!(
            "cannot {action} with {len} bytes of private data: {room} fit"
        ))),
    }
}
