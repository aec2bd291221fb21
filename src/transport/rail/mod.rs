//! One device of an endpoint, and the queues and pools that its connections share. Nothing outside
//! this folder posts or polls.
#![allow(unsafe_code)]

mod budget;
mod chain;
mod completions;
mod port;
mod receives;
mod send_buffers;
mod send_queue;
mod work_id;

use std::{mem, sync::Arc};

use self::port::{ACCESS_DEPTH, DATAGRAM_DEPTH, DEEP_ACCESS_DEPTH, MESSAGE_DEPTH};
pub use self::{
    budget::{Budget, Lease},
    completions::{Arrival, Completions},
    port::{OWN_RECEIVES, Port, datagram_queue},
    receives::{RECEIVE_BATCH, Receives, RecvBuffer},
    send_buffers::{SendBuffer, SendBuffers, Size},
    send_queue::{Destination, QKEY, SendQueue, Target, inline},
    work_id::{MAX_PEERS, Queue, peer_of, position_of},
};
use super::wire::PACKET_ROOM;
use crate::{
    Error, ErrorKind, Result,
    verbs::{
        Device,
        raw::{Channel, GRH_BYTES, Wc},
    },
};

/// Completions taken in one poll.
pub const POLL_BATCH: usize = 16;
/// Receives that busy connections share, beyond their base windows.
pub const SPARE_WINDOW: usize = 96;
/// The most receives that an idle connection keeps.
pub const RECEIVES_FOR_EACH: usize = 9;
/// Completion-queue entries for connections that carry window access.
const ACCESS_COMPLETIONS: usize = 256 * ACCESS_DEPTH as usize;
/// And for the first few of them, which take a whole batch behind one doorbell.
const DEEP_COMPLETIONS: usize = 4 * (DEEP_ACCESS_DEPTH as usize + 1);
const DATAGRAM_RECEIVES: usize = 128;
const SEND_BUFFERS: [Size; 2] =
    [Size { room: 320, chunk: 64, limit: 1024 }, Size { room: PACKET_ROOM, chunk: 16, limit: 128 }];

pub struct Rail {
    completions: Completions,
    port: Arc<Port>,
    datagrams: SendQueue,
    datagram_receives: Receives,
    buffers: SendBuffers,
    /// Shared receives that wait for a full batch. As many extra ones are posted, so no credit
    /// relies on them.
    unposted: Vec<RecvBuffer>,
    /// A packet found no buffer or no UD slot.
    ran_dry: bool,
}

impl Rail {
    pub fn open(device: Device, rail: usize, datagrams_only: bool) -> Result<Self> {
        if device.attributes().iwarp {
            let message = format!(
                "{} is an iWARP device, which has no UD queue pairs; an endpoint needs them to \
                 connect. Use `verbs::cm` on it, or another device",
                device.name()
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let direct = device.direct_verbs();
        match direct.and_then(|()| Self::new(device.clone(), rail, datagrams_only, true)) {
            Ok(rail) => return Ok(rail),
            Err(error) if error.kind() == ErrorKind::Io => {
                tracing::warn!(device = device.name(), "direct verbs are off: {error}");
            }
            Err(error) => tracing::debug!(device = device.name(), "direct verbs are off: {error}"),
        }
        Self::new(device, rail, datagrams_only, false)
    }

    fn new(device: Device, rail: usize, datagrams_only: bool, is_direct: bool) -> Result<Self> {
        let attributes = device.attributes();
        let connections = if datagrams_only { 0 } else { device.settings().max_connections() };
        let shared_depth = (connections * RECEIVES_FOR_EACH + SPARE_WINDOW + 2 * RECEIVE_BATCH)
            .min(attributes.max_srq_wr as usize)
            .min(attributes.max_cqe as usize / 4);
        // A receive that is lost cannot be told from one that is being filled, and so never be reused.
        let shared_depth =
            if device.context().flushes_shared_receives() { shared_depth } else { 0 };
        let fixed = shared_depth + DATAGRAM_RECEIVES + DATAGRAM_DEPTH as usize;
        let entries =
            fixed + connections * (MESSAGE_DEPTH as usize + OWN_RECEIVES) + ACCESS_COMPLETIONS;
        let entries = entries.min(attributes.max_cqe as usize).max(fixed);
        let deep = DEEP_COMPLETIONS.min((attributes.max_cqe as usize).saturating_sub(entries));

        let (domain, mut completions) =
            (device.domain(), Completions::new(&device, entries + deep, is_direct)?);
        let shared = if connections > 0 && shared_depth >= 2 * RECEIVE_BATCH {
            let srq = domain.clone().create_srq(shared_depth as u32, 1)?;
            let receives = Receives::new(
                domain,
                completions.shared_receives(&srq)?,
                Queue::SharedReceive,
                shared_depth,
                PACKET_ROOM,
            );
            receives.add(RECEIVE_BATCH)?;
            Some((srq, Arc::new(receives)))
        } else if is_direct && connections > 0 {
            return Err(Error::new(ErrorKind::Unsupported, "it needs a shared receive queue"));
        } else {
            None
        };
        let room = GRH_BYTES + device.port_attributes().active_mtu.bytes() as usize;
        let (datagrams, datagram_receives) =
            datagram_queue(&device, &mut completions, DATAGRAM_RECEIVES, room)?;
        Ok(Self {
            buffers: SendBuffers::new(domain, &SEND_BUFFERS)?,
            unposted: Vec::with_capacity(RECEIVE_BATCH),
            ran_dry: false,
            port: Arc::new(Port {
                rail,
                datagram_qpn: datagrams.number(),
                connections: Budget::new(connections),
                spare_window: Budget::new(SPARE_WINDOW),
                rings: Budget::new(device.settings().max_eager_rdma()),
                completions: Budget::new(entries - fixed),
                deep_completions: Budget::new(deep),
                queues: completions.queues().clone(),
                shared,
                device,
            }),
            completions,
            datagrams,
            datagram_receives,
        })
    }

    pub fn port(&self) -> &Arc<Port> {
        &self.port
    }

    pub fn device(&self) -> &Device {
        &self.port.device
    }

    pub fn channel(&self) -> &Arc<dyn Channel> {
        self.completions.channel()
    }

    pub fn datagrams(&self) -> &SendQueue {
        &self.datagrams
    }

    pub fn buffers(&mut self) -> &mut SendBuffers {
        &mut self.buffers
    }

    #[inline(always)]
    pub fn completions(&mut self) -> &mut Completions {
        &mut self.completions
    }

    /// Asks the channel to report the next completion. Returns whether it will.
    pub fn arm(&mut self) -> bool {
        self.completions.arm().is_ok()
    }

    /// A buffer for `len` bytes that `queue` is to send or fetch.
    pub fn take_buffer(&mut self, len: usize, holding: usize) -> Option<SendBuffer> {
        let buffer = self.buffers.take(len, holding);
        self.ran_dry |= buffer.is_none();
        buffer
    }

    /// Whether a packet had to wait for something that all peers share, since the last call.
    pub fn take_ran_dry(&mut self) -> bool {
        mem::take(&mut self.ran_dry)
    }

    pub fn has_buffers(&mut self, count: usize, len: usize, holding: usize) -> bool {
        let has_buffers = self.buffers.has(count, len, holding);
        self.ran_dry |= !has_buffers;
        has_buffers
    }

    pub fn has_room_for_datagrams(&mut self, count: usize, len: usize) -> bool {
        let has_slots = self.datagrams.has_room_for(count);
        self.ran_dry |= !has_slots;
        has_slots && self.has_buffers(count, len, 0)
    }

    /// False is back-pressure.
    pub fn send_datagram(&mut self, to: &Destination, immediate: u32, parts: &[&[u8]]) -> bool {
        let sent = self.datagrams.send_datagram(&mut self.buffers, to, immediate, parts);
        self.ran_dry |= !sent;
        sent
    }

    pub fn complete_datagram(&mut self, completion: &Wc) {
        self.datagrams.complete_datagram(completion, &mut self.buffers);
    }

    /// Shows `read` the datagram of a completion from this rail's UD receives, then posts its
    /// buffer again.
    ///
    /// # Safety
    /// The completion is a successful one of that queue, and is used only once.
    pub unsafe fn read_datagram<T>(
        &mut self,
        completion: &Wc,
        read: impl FnOnce(&[u8]) -> T,
    ) -> Result<T> {
        let buffer = RecvBuffer(completion.wr_id);
        // SAFETY: the completion gave the buffer back, and it is posted after its last use.
        unsafe {
            let bytes = self.datagram_receives.bytes(buffer);
            let outcome = read(bytes.get(GRH_BYTES..completion.byte_len as usize).unwrap_or(&[]));
            self.datagram_receives.post(&[buffer]).map(|()| outcome)
        }
    }

    /// Posts a buffer of the shared receive queue again, with the next full batch.
    ///
    /// # Safety
    /// As for [`Receives::post`].
    #[inline(always)]
    pub unsafe fn repost_shared(&mut self, buffer: RecvBuffer) -> Result<()> {
        self.unposted.push(buffer);
        if self.unposted.len() < RECEIVE_BATCH {
            return Ok(());
        }
        let receives = self.port.shared.as_ref().map(|(_, receives)| receives);
        // SAFETY: the caller's contract held for each buffer of the batch.
        let posted = receives.map_or(Ok(()), |it| unsafe { it.post(&self.unposted) });
        self.unposted.clear();
        posted
    }
}
