//! What the worker and the control task share of a device: the means to make connections.

use std::sync::Arc;

use super::{
    Budget, Lease, QKEY, Queue, RECEIVE_BATCH, Receives, SendQueue, Sizes, completions::Queues,
    receives::RecvForm,
};
use crate::{
    Error, ErrorKind, Result,
    transport::wire::PACKET_ROOM,
    verbs::{
        Device,
        raw::{Access, QpCapacity, QpKind, QueuePair, SharedRecvQueue, Transition},
    },
};

/// 128 packets fit behind those that have not asked for a completion yet.
pub(super) const MESSAGE_DEPTH: u32 = 192;
pub(super) const ACCESS_DEPTH: u32 = 16;
pub(super) const DEEP_ACCESS_DEPTH: u32 = 272;
/// More would double the locked memory of a deep queue.
const DEEP_INLINE: u32 = 64;
pub(super) const DATAGRAM_DEPTH: u32 = 64;
/// The receive queue of a connection on a device without shared ones.
pub const OWN_RECEIVES: usize = RECEIVE_BATCH;

pub struct Port {
    pub device: Device,
    /// Which of the endpoint's rails it is.
    pub rail: usize,
    pub sizes: Sizes,
    pub datagram_qpn: u32,
    pub datagram_receives: Arc<Receives>,
    /// Counts the peers that send by UD, down from [`MAX_PEERS`](super::MAX_PEERS).
    pub datagram_peers: Budget,
    pub wide_windows: Budget,
    /// How many more RC connections may carry messages.
    pub connections: Budget,
    /// Receives that busy connections share, beyond their base windows.
    pub spare_window: Budget,
    pub rings: Budget,
    pub(super) completions: Budget,
    pub(super) deep_completions: Budget,
    pub(super) queues: Queues,
    pub(super) shared: Option<(Arc<dyn SharedRecvQueue>, Arc<Receives>)>,
}

impl Port {
    /// Whether the processor does the device's work, in memory that the two ends share.
    pub fn is_mapped(&self) -> bool {
        self.device.attributes().host_id.is_some()
    }

    /// An RC queue pair in INIT for messages, and the receives that feed it.
    pub fn message_queue(&self, peer: u32) -> Result<(SendQueue, Arc<Receives>)> {
        let inline = self.device.max_inline(QpKind::Rc);
        let recv_depth = if self.shared.is_some() { 0 } else { OWN_RECEIVES as u32 };
        let send_depth = MESSAGE_DEPTH.min(self.device.attributes().max_qp_wr);
        let capacity = QpCapacity { send_depth, recv_depth, send_sge: 2, recv_sge: 1, inline };
        let srq = self.shared.as_ref().map(|(srq, _)| srq);
        let mut queue =
            self.reliable_queue(Queue::MessageSend.first_send_id(peer), capacity, srq, None)?;
        if !self.device.gathers_inline() {
            queue.stop_gathering();
        }
        let own = || {
            let (domain, form) = (self.device.domain(), RecvForm::Verbs(queue.qp().recv_poster()));
            Arc::new(Receives::new(domain, form, Queue::OwnReceive, OWN_RECEIVES, PACKET_ROOM))
        };
        let receives = self.shared.as_ref().map_or_else(own, |(_, receives)| receives.clone());
        Ok((queue, receives))
    }

    /// An RC queue pair in INIT for access to the peer's windows.
    pub fn access_queue(&self, peer: u32) -> Result<SendQueue> {
        let inline = self.device.max_inline(QpKind::Rc);
        let capacity = QpCapacity {
            send_depth: ACCESS_DEPTH,
            recv_depth: 1,
            send_sge: 1,
            recv_sge: 1,
            inline,
        };
        let first_id = Queue::AccessSend.first_send_id(peer);
        let deep = QpCapacity {
            send_depth: DEEP_ACCESS_DEPTH,
            inline: inline.min(DEEP_INLINE),
            ..capacity
        };
        let lease = self.deep_completions.lease(DEEP_ACCESS_DEPTH as usize + 1);
        match lease.map(|lease| self.reliable_queue(first_id, deep, None, Some(lease))) {
            Some(Ok(queue)) => Ok(queue),
            _ => self.reliable_queue(first_id, capacity, None, None),
        }
    }

    /// Its other end, to which nothing is ever posted.
    pub fn target_queue_pair(&self) -> Result<Box<dyn QueuePair>> {
        let capacity =
            QpCapacity { send_depth: 1, recv_depth: 1, send_sge: 1, recv_sge: 1, inline: 0 };
        self.reliable_pair(capacity, None)
    }

    fn reliable_queue(
        &self,
        first_id: u64,
        capacity: QpCapacity,
        srq: Option<&Arc<dyn SharedRecvQueue>>,
        completions: Option<Lease>,
    ) -> Result<SendQueue> {
        let reserve = || self.reserve_completions(capacity.send_depth + capacity.recv_depth);
        let completions = completions.map_or_else(reserve, Ok)?;
        let qp = self.reliable_pair(capacity, srq)?;
        SendQueue::new(qp, &self.queues, first_id, capacity, Some(completions))
    }

    fn reliable_pair(
        &self,
        capacity: QpCapacity,
        srq: Option<&Arc<dyn SharedRecvQueue>>,
    ) -> Result<Box<dyn QueuePair>> {
        let mut access = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_READ;
        if self.device.attributes().atomics {
            access = access | Access::REMOTE_ATOMIC;
        }
        let qp = self.queues.create(&self.device, QpKind::Rc, capacity, srq)?;
        initialise(&self.device, &*qp, access)?;
        qp.connect_once();
        Ok(qp)
    }

    fn reserve_completions(&self, entries: u32) -> Result<Lease> {
        self.completions.lease(entries as usize).ok_or_else(|| {
            let name = self.device.name();
            let message = format!(
                "the completion queue on {name} has no room for another connection; raise max_connections"
            );
            Error::new(ErrorKind::Exhausted, message)
        })
    }
}

pub(super) fn initialise(device: &Device, qp: &dyn QueuePair, access: Access) -> Result<()> {
    let (port, pkey_index) = (device.port_number(), device.partition().index);
    qp.modify(&Transition::Init { port, pkey_index, access, qkey: QKEY })
}
