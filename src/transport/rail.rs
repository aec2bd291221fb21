//! One device of an endpoint, and the queues and pools that its connections share.

use std::{collections::VecDeque, sync::Arc};

use super::{
    budget::{Budget, Lease},
    credits::{BASE_WINDOW, CHANNEL_RESERVE, RING_RESERVE},
    receives::{RECEIVE_BATCH, Receives, RecvBuffer},
    send_buffers::SendBuffers,
    send_queue::{QKEY, SendQueue},
    wire::PACKET_ROOM,
    work_id::Queue,
    work_requests::Batch,
};
use crate::{
    Error, ErrorKind, Result,
    verbs::{
        Device,
        raw::{
            Access, Channel, CompletionQueue, GRH_BYTES, Poller, QpCapacity, QpKind, QpSpec,
            QueuePair, SharedRecvQueue, Transition,
        },
    },
};

/// An endpoint has a device for its own host, one for the network, or both.
pub(super) const MAX_RAILS: usize = 2;

const MESSAGE_DEPTH: u32 = 128;
const LANE_DEPTH: u32 = 16;
/// Completion-queue entries for connections that window access forces.
const LANE_COMPLETIONS: usize = 256 * LANE_DEPTH as usize;
const DATAGRAM_DEPTH: u32 = 64;
const DATAGRAM_RECEIVES: usize = 128;
const SEND_BUFFERS: usize = 128;
/// Receives that busy connections share, beyond their base windows.
pub(super) const SPARE_WINDOW: usize = 96;
/// The receive queue of a connection on a device without shared ones.
const OWN_RECEIVES: usize = RECEIVE_BATCH;

/// What both the owner and the control task use.
pub(super) struct Port {
    pub device: Device,
    pub cq: Arc<dyn CompletionQueue>,
    shared: Option<(Arc<dyn SharedRecvQueue>, Arc<Receives>)>,
    /// How many more RC connections may carry messages.
    pub connections: Budget,
    pub spare_window: Budget,
    completions: Budget,
    pub datagram_qpn: u32,
}

/// What the owner alone uses.
pub(super) struct Rail {
    pub port: Arc<Port>,
    pub channel: Arc<dyn Channel>,
    pub poller: Poller,
    pub datagrams: SendQueue,
    pub datagram_receives: Receives,
    pub buffers: SendBuffers,
    pub batch: Box<Batch>,
    /// Shared receives that wait for a full batch. As many extra ones are posted, so no credit
    /// relies on them.
    unposted: Vec<RecvBuffer>,
    /// Set when a packet finds no buffer or no UD slot, for its sender to see.
    pub ran_dry: bool,
    /// Peers that wait for one, oldest first.
    pub starved: VecDeque<u32>,
    pub rings: usize,
    pub ring_threshold: usize,
    /// A busy peer went without, so idle ones should give theirs up.
    pub ring_wanted: bool,
    pub window_wanted: bool,
}

impl Rail {
    pub fn open(device: Device, datagrams_only: bool) -> Result<Self> {
        let attributes = device.attributes();
        if attributes.iwarp {
            let message = format!(
                "{} is an iWARP device, which has no UD queue pairs; an endpoint needs them to \
                 connect. Use `verbs::cm` on it, or another device",
                device.name()
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let connections = if datagrams_only { 0 } else { device.settings().max_connections() };
        let each = usize::from(BASE_WINDOW) + CHANNEL_RESERVE + RING_RESERVE;
        let shared_depth = (connections * each + SPARE_WINDOW + 2 * RECEIVE_BATCH)
            .min(attributes.max_srq_wr as usize)
            .min(attributes.max_cqe as usize / 4);
        let fixed = shared_depth + DATAGRAM_RECEIVES + DATAGRAM_DEPTH as usize;
        let entries =
            fixed + connections * (MESSAGE_DEPTH as usize + OWN_RECEIVES) + LANE_COMPLETIONS;
        let entries = entries.min(attributes.max_cqe as usize).max(fixed);

        let (context, domain) = (device.context(), device.domain());
        let channel = context.clone().create_channel()?;
        let cq = context.clone().create_cq(entries as u32, Some(&channel))?;
        let shared = if connections > 0 && shared_depth >= 2 * RECEIVE_BATCH {
            let srq = domain.clone().create_srq(shared_depth as u32, 1)?;
            let receives = Receives::new(
                domain,
                srq.poster(),
                Queue::SharedReceive,
                shared_depth,
                PACKET_ROOM,
            );
            receives.add(RECEIVE_BATCH)?;
            Some((srq, Arc::new(receives)))
        } else {
            None
        };
        let room = GRH_BYTES + device.port_attributes().active_mtu.bytes() as usize;
        let (datagrams, datagram_receives) = datagram_queue(&device, &cq, DATAGRAM_RECEIVES, room)?;
        Ok(Self {
            channel,
            poller: cq.poller(),
            buffers: SendBuffers::new(domain, PACKET_ROOM, SEND_BUFFERS)?,
            batch: Box::default(),
            unposted: Vec::with_capacity(RECEIVE_BATCH),
            ran_dry: false,
            starved: VecDeque::new(),
            rings: 0,
            ring_threshold: device.settings().eager_rdma_threshold(),
            ring_wanted: false,
            window_wanted: false,
            port: Arc::new(Port {
                cq,
                shared,
                connections: Budget::new(connections),
                spare_window: Budget::new(SPARE_WINDOW),
                completions: Budget::new(entries - fixed),
                datagram_qpn: datagrams.number,
                device,
            }),
            datagrams,
            datagram_receives,
        })
    }

    pub fn device(&self) -> &Device {
        &self.port.device
    }

    /// Posts a buffer of the shared receive queue again, with the next full batch.
    ///
    /// # Safety
    /// As for [`Receives::post`].
    #[allow(unsafe_code)]
    #[inline]
    pub unsafe fn repost_shared(&mut self, buffer: RecvBuffer) -> Result<()> {
        self.unposted.push(buffer);
        let Some((_, receives)) =
            self.port.shared.as_ref().filter(|_| self.unposted.len() == RECEIVE_BATCH)
        else {
            return Ok(());
        };
        // SAFETY: the caller's contract held for each buffer of the batch.
        let posted = unsafe { receives.post(&self.unposted) };
        self.unposted.clear();
        posted
    }
}

impl Port {
    /// An RC queue pair in INIT for messages, and the receives that feed it.
    pub fn message_queue(&self, peer: u32) -> Result<(SendQueue, Arc<Receives>)> {
        let inline = self.device.max_inline(QpKind::Rc);
        let recv_depth = if self.shared.is_some() { 0 } else { OWN_RECEIVES as u32 };
        let capacity =
            QpCapacity { send_depth: MESSAGE_DEPTH, recv_depth, send_sge: 2, recv_sge: 1, inline };
        let srq = self.shared.as_ref().map(|(srq, _)| srq);
        let queue = self.reliable_queue(Queue::MessageSend.first_send_id(peer), capacity, srq)?;
        let receives =
            self.shared.as_ref().map(|(_, receives)| receives.clone()).unwrap_or_else(|| {
                let (domain, poster) = (self.device.domain(), queue.qp.recv_poster());
                Arc::new(Receives::new(
                    domain,
                    poster,
                    Queue::OwnReceive,
                    OWN_RECEIVES,
                    PACKET_ROOM,
                ))
            });
        Ok((queue, receives))
    }

    /// An RC queue pair in INIT for window access alone.
    pub fn lane_queue(&self, peer: u32) -> Result<SendQueue> {
        let inline = self.device.max_inline(QpKind::Rc);
        let capacity =
            QpCapacity { send_depth: LANE_DEPTH, recv_depth: 1, send_sge: 1, recv_sge: 1, inline };
        self.reliable_queue(Queue::LaneSend.first_send_id(peer), capacity, None)
    }

    fn reliable_queue(
        &self,
        first_id: u64,
        capacity: QpCapacity,
        srq: Option<&Arc<dyn SharedRecvQueue>>,
    ) -> Result<SendQueue> {
        let completions = self.reserve_completions(capacity.send_depth + capacity.recv_depth)?;
        let mut access = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_READ;
        if self.device.attributes().atomics {
            access = access | Access::REMOTE_ATOMIC;
        }
        let spec = QpSpec { kind: QpKind::Rc, send_cq: &self.cq, recv_cq: &self.cq, srq, capacity };
        let qp = initialised(&self.device, &spec, access)?;
        Ok(SendQueue::new(qp, first_id, capacity.send_depth, capacity.inline, Some(completions)))
    }

    fn reserve_completions(&self, entries: u32) -> Result<Lease> {
        self.completions.lease(entries as usize).ok_or_else(|| {
            let name = self.device.name();
            let message = format!("the completion queue on {name} has no room for another connection; raise max_connections");
            Error::new(ErrorKind::Exhausted, message)
        })
    }
}

/// A UD queue pair in RTS, with `depth` receives of `room` bytes posted.
pub(super) fn datagram_queue(
    device: &Device,
    cq: &Arc<dyn CompletionQueue>,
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
    let spec = QpSpec { kind: QpKind::Ud, send_cq: cq, recv_cq: cq, srq: None, capacity };
    let qp = initialised(device, &spec, Access::LOCAL_READ)?;
    let mut receives =
        Receives::new(device.domain(), qp.recv_poster(), Queue::DatagramReceive, depth, room);
    let mtu = device.port_attributes().active_mtu.bytes();
    if room < GRH_BYTES + mtu as usize {
        receives = receives.with_overflow(mtu)?;
    }
    receives.add(depth)?;
    qp.modify(&Transition::Rtr(None))?;
    qp.modify(&Transition::Rts { psn: 0, retry: device.retry(), max_rd_atomic: 0 })?;
    Ok((
        SendQueue::new(qp, Queue::DatagramSend.first_send_id(0), DATAGRAM_DEPTH, 0, None),
        receives,
    ))
}

fn initialised(device: &Device, spec: &QpSpec<'_>, access: Access) -> Result<Box<dyn QueuePair>> {
    let qp = device.domain().clone().create_qp(spec)?;
    let (port, pkey_index) = (device.port_number(), device.partition().index);
    qp.modify(&Transition::Init { port, pkey_index, access, qkey: QKEY })?;
    Ok(qp)
}
