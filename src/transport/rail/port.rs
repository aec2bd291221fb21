//! What the worker and the control task share of a device: the means to make connections.

use std::sync::Arc;

use super::{
    Budget, Completions, Lease, QKEY, Queue, RECEIVE_BATCH, Receives, SendQueue,
    completions::Queues, receives::RecvForm,
};
use crate::{
    Error, ErrorKind, Result,
    transport::wire::PACKET_ROOM,
    verbs::{
        Device,
        raw::{Access, GRH_BYTES, QpCapacity, QpKind, QueuePair, SharedRecvQueue, Transition},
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
    pub datagram_qpn: u32,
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
        let queue =
            self.reliable_queue(Queue::MessageSend.first_send_id(peer), capacity, srq, None)?;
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
        initialised(&self.device, qp, access).inspect(|qp| qp.connect_once())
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

/// A UD queue pair in RTS, with `depth` receives of `room` bytes posted.
pub fn datagram_queue(
    device: &Device,
    completions: &mut Completions,
    depth: usize,
    room: usize,
) -> Result<(SendQueue, Receives)> {
    let capacity = QpCapacity {
        send_depth: DATAGRAM_DEPTH,
        recv_depth: depth as u32,
        send_sge: 1,
        recv_sge: 2,
        inline: 0,
    };
    let qp = completions.queues().create(device, QpKind::Ud, capacity, None)?;
    let qp = initialised(device, qp, Access::LOCAL_READ)?;
    let form = completions.datagram_receives(&*qp)?;
    let mut receives = Receives::new(device.domain(), form, Queue::DatagramReceive, depth, room);
    let mtu = device.port_attributes().active_mtu.bytes();
    if room < GRH_BYTES + mtu as usize {
        receives = receives.with_overflow(mtu)?;
    }
    receives.add(depth)?;
    qp.modify(&Transition::Rtr(None))?;
    qp.modify(&Transition::Rts { psn: 0, retry: device.retry(), max_rd_atomic: 0 })?;
    let first_id = Queue::DatagramSend.first_send_id(0);
    Ok((SendQueue::new(qp, completions.queues(), first_id, capacity, None)?, receives))
}

fn initialised(
    device: &Device,
    qp: Box<dyn QueuePair>,
    access: Access,
) -> Result<Box<dyn QueuePair>> {
    let (port, pkey_index) = (device.port_number(), device.partition().index);
    qp.modify(&Transition::Init { port, pkey_index, access, qkey: QKEY })?;
    Ok(qp)
}
