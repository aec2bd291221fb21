//! One device of an endpoint, and the queues and pools that its connections share. Nothing outside
//! this folder posts or polls.
#![allow(unsafe_code)]

mod budget;
mod chain;
mod completions;
mod datagrams;
mod pinning;
mod port;
mod receives;
mod send_buffers;
mod send_queue;
mod sizes;
mod work_id;

use std::{mem, sync::Arc};

pub use self::{
    budget::{Budget, Lease},
    completions::{Arrival, Completions},
    datagrams::{Datagrams, Pool},
    pinning::Pinning,
    port::{OWN_RECEIVES, Port},
    receives::{RECEIVE_BATCH, Receives, RecvBuffer},
    send_buffers::{SendBuffer, SendBuffers, Size},
    send_queue::{Destination, QKEY, SendQueue, Target, inline},
    sizes::{RECEIVES_FOR_EACH, Sizes},
    work_id::{MAX_PEERS, Queue, peer_of, position_of},
};
use super::wire::PACKET_ROOM;
use crate::{
    Error, ErrorKind, Result,
    verbs::{
        Device,
        raw::{Channel, Wc},
    },
};

/// Completions taken in one poll.
pub const POLL_BATCH: usize = 16;

pub struct Rail {
    completions: Completions,
    datagrams: Datagrams,
    port: Arc<Port>,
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
        let datagrams_only = datagrams_only || device.check_rc().is_err();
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
        let sizes = Sizes::of(&device, datagrams_only);
        let entries = sizes.fixed_completions + sizes.completions + sizes.deep_completions;
        let (domain, mut completions) =
            (device.domain(), Completions::new(&device, entries, is_direct)?);
        let shared = if sizes.shared_receives != 0 {
            let srq = domain.clone().create_srq(sizes.shared_receives as u32, 1)?;
            let receives = Receives::new(
                domain,
                completions.shared_receives(&srq)?,
                Queue::SharedReceive,
                sizes.shared_receives,
                PACKET_ROOM,
            );
            receives.add(RECEIVE_BATCH)?;
            Some((srq, Arc::new(receives)))
        } else if is_direct && sizes.connections > 0 {
            return Err(Error::new(ErrorKind::Unsupported, "it needs a shared receive queue"));
        } else {
            None
        };
        let datagrams = Datagrams::open(&device, &mut completions, sizes.datagrams)?;
        // The rest are for acknowledgements.
        datagrams.receives().promise(sizes.datagrams.first / 4 * 3);
        Ok(Self {
            buffers: SendBuffers::new(domain, &sizes.send_buffers)?,
            unposted: Vec::with_capacity(RECEIVE_BATCH),
            ran_dry: false,
            port: Arc::new(Port {
                rail,
                sizes,
                datagram_qpn: datagrams.queue.number(),
                datagram_receives: datagrams.receives().clone(),
                datagram_peers: Budget::new(MAX_PEERS),
                wide_windows: Budget::new(sizes.wide_windows),
                connections: Budget::new(sizes.connections),
                spare_window: Budget::new(sizes.spare_window),
                rings: Budget::new(device.settings().max_eager_rdma()),
                completions: Budget::new(sizes.completions),
                deep_completions: Budget::new(sizes.deep_completions),
                queues: completions.queues().clone(),
                shared,
                device,
            }),
            completions,
            datagrams,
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
        &self.datagrams.queue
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
        let has_slots = self.datagrams.queue.has_room_for(count);
        self.ran_dry |= !has_slots;
        has_slots && self.has_buffers(count, len, 0)
    }

    /// False is back-pressure.
    pub fn send_datagram(&mut self, to: &Destination, immediate: u32, parts: &[&[u8]]) -> bool {
        let sent = self.datagrams.has_failed()
            || self.datagrams.queue.send_datagram(&mut self.buffers, to, immediate, parts);
        self.ran_dry |= !sent;
        sent
    }

    pub fn complete_datagram(&mut self, completion: &Wc) {
        self.datagrams.queue.complete_datagram(completion, &mut self.buffers);
    }

    /// # Safety
    /// As for [`Datagrams::read`].
    pub unsafe fn read_datagram<T>(
        &mut self,
        completion: &Wc,
        read: impl FnOnce(&[u8]) -> T,
    ) -> Option<T> {
        // SAFETY: the caller's contract.
        unsafe { self.datagrams.read(completion, read) }
    }

    /// Restarts the UD queue pair if it has failed.
    pub fn mend_datagrams(&mut self) -> Result<()> {
        if !self.datagrams.has_failed() {
            return Ok(());
        }
        self.datagrams.restart(&self.port.device, &mut self.completions, &mut self.buffers)
    }

    /// Has the next [`Rail::mend_datagrams`] restart the UD queue pair.
    pub fn fail_datagrams(&mut self) {
        self.datagrams.fail();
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
