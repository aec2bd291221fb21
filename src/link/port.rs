//! The link's hold on its device: the completion queue, queue pairs and registered buffers.
//!
//! Whoever owns both a [`Queue`] and a [`Pool`] that it uses drops the queue first.
#![allow(unsafe_code)]

use std::{
    io,
    mem::ManuallyDrop,
    ptr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use super::{LinkAddress, LinkBuilder, Mode, wire::Offer};
use crate::{
    Error, ErrorKind, Result,
    units::Retry,
    verbs::{Device, raw::*},
};

/// Any value without the top bit, which is privileged.
const QKEY: u32 = 0x4c49_4e4b;

/// What a work request was for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Send,
    Recv,
    DatagramSend,
    DatagramRecv,
}

/// A `wr_id`. The epoch tells a buffer's current use from one whose completion is stale.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Ticket {
    pub purpose: Purpose,
    pub epoch: u64,
    pub buffer: u16,
}

impl Ticket {
    fn to_id(self) -> u64 {
        self.epoch << 18 | u64::from(self.buffer) << 2 | self.purpose as u64
    }

    pub fn of(completion: &Wc) -> Self {
        use Purpose::*;
        let id = completion.wr_id;
        let purpose = [Send, Recv, DatagramSend, DatagramRecv][id as usize & 3];
        Self { purpose, epoch: id >> 18, buffer: (id >> 2) as u16 }
    }
}

pub(super) struct Port {
    pub device: Device,
    pub settings: LinkBuilder,
    pub retry: Retry,
    pub channel: Arc<dyn Channel>,
    pub cq: Arc<dyn CompletionQueue>,
    epochs: u64,
    /// A queue pair could not be destroyed, so the device may still reach the buffers.
    stuck: Arc<AtomicBool>,
}

impl Port {
    pub fn new(device: &Device, settings: LinkBuilder, completions: u32) -> Result<Self> {
        let channel = device.context().clone().create_channel()?;
        Ok(Self {
            cq: device.context().clone().create_cq(completions, Some(&channel))?,
            channel,
            retry: settings.retry.unwrap_or(device.retry()),
            settings,
            device: device.clone(),
            epochs: 0,
            stuck: Arc::default(),
        })
    }

    /// A number that this link has not used before.
    pub fn new_epoch(&mut self) -> u64 {
        self.epochs += 1;
        self.epochs
    }

    pub fn poll<'a>(&mut self, into: &'a mut [Wc]) -> Result<&'a [Wc]> {
        // SAFETY: the queue is alive, and `&mut self` keeps other threads away.
        let count = usize::try_from(unsafe { self.cq.poller().poll(into) });
        match count {
            Ok(count) if !self.stuck.load(Ordering::Relaxed) => Ok(&into[..count]),
            _ => {
                let message =
                    format!("{} failed under a link; open both again", self.device.name());
                Err(Error::new(ErrorKind::Io, message))
            }
        }
    }

    pub fn pool(&self, buffers: u32, size: usize) -> Result<Pool> {
        let stride = size.next_multiple_of(64);
        let len = buffers as usize * stride;
        let block =
            Block::new(self.device.domain(), Pages::private(len)?, len, Access::LOCAL_WRITE)?;
        Ok(Pool {
            block: ManuallyDrop::new(block),
            buffers,
            size,
            stride,
            stuck: self.stuck.clone(),
        })
    }

    /// A queue pair in INIT.
    pub fn queue(
        &self,
        mode: Mode,
        send_depth: u32,
        recv_depth: u32,
        srq: Option<&Arc<dyn SharedRecvQueue>>,
    ) -> Result<Queue> {
        let kind = match mode {
            Mode::Rc => QpKind::Rc,
            Mode::Uc => QpKind::Uc,
            Mode::Ud => QpKind::Ud,
        };
        let capacity = QpCapacity { send_depth, recv_depth, send_sge: 1, recv_sge: 1, inline: 0 };
        let spec = QpSpec { kind, send_cq: &self.cq, recv_cq: &self.cq, srq, capacity };
        let qp = ManuallyDrop::new(self.device.domain().clone().create_qp(&spec)?);
        let queue = Queue { qp, stuck: self.stuck.clone() };
        self.init(&queue)?;
        Ok(queue)
    }

    pub fn init(&self, queue: &Queue) -> Result<()> {
        let (port, access) = (self.device.port_number(), Access::LOCAL_WRITE);
        let pkey_index = self.device.partition().index;
        queue.modify(&Transition::Init { port, pkey_index, access, qkey: QKEY })
    }

    /// This end of a new connection. Its first PSN is far from those of its predecessors.
    pub fn offer(&self, queue: &Queue, epoch: u64) -> Offer {
        let psn = (epoch as u32).wrapping_mul(0x9e_3779) & 0xff_ffff;
        Offer { qp: queue.number(), psn, mtu: self.settings.mtu as u32 }
    }

    /// Takes a connected queue pair from INIT to RTS.
    pub fn connect(
        &self,
        queue: &Queue,
        ours: Offer,
        peer: &LinkAddress,
        theirs: Offer,
    ) -> Result<()> {
        queue.modify(&Transition::Rtr(Some(RemoteQp {
            path: self.device.path_to(&peer.port()),
            mtu: self.device.mtu().min(peer.port_mtu),
            number: theirs.qp,
            psn: theirs.psn,
            max_dest_rd_atomic: 0,
            min_rnr_timer: self.retry.min_rnr_timer,
        })))?;
        queue.modify(&Transition::Rts { psn: ours.psn, retry: self.retry, max_rd_atomic: 0 })
    }
}

pub(super) struct Queue {
    qp: ManuallyDrop<Box<dyn QueuePair>>,
    stuck: Arc<AtomicBool>,
}

impl std::ops::Deref for Queue {
    type Target = dyn QueuePair;

    fn deref(&self) -> &Self::Target {
        &**self.qp
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: this is the last use of the field.
        if unsafe { ManuallyDrop::take(&mut self.qp) }.destroy().is_err() {
            self.stuck.store(true, Ordering::Relaxed);
        }
    }
}

/// Where receives are posted.
#[derive(Clone, Copy)]
pub(super) enum Receiver<'a> {
    Own(&'a Queue),
    Shared(&'a dyn SharedRecvQueue),
}

/// Registered buffers of one size. Bytes are only ever copied in and out, so no reference covers
/// them.
pub(super) struct Pool {
    block: ManuallyDrop<Block>,
    buffers: u32,
    size: usize,
    stride: usize,
    stuck: Arc<AtomicBool>,
}

impl Pool {
    pub fn indices(&self) -> std::ops::Range<u16> {
        0..self.buffers as u16
    }

    fn start(&self, buffer: u16, len: usize) -> *mut u8 {
        assert!(u32::from(buffer) < self.buffers && len <= self.size);
        self.block.start().wrapping_add(usize::from(buffer) * self.stride)
    }

    fn sge(&self, buffer: u16, len: usize) -> Sge {
        Sge { addr: self.start(buffer, len) as u64, length: len as u32, lkey: self.block.lkey }
    }

    pub fn write(&mut self, buffer: u16, bytes: &[u8]) {
        let target = self.start(buffer, bytes.len());
        // SAFETY: `start` checked the range, and no slice points into the pool.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), target, bytes.len()) };
    }

    /// Replaces the content of `into` with up to `len` bytes of a buffer.
    pub fn read(&self, buffer: u16, len: usize, into: &mut Vec<u8>) {
        let len = len.min(self.size);
        into.clear();
        into.reserve(len);
        // SAFETY: `start` checks the range, `into` has the room, and mapped bytes are initialised.
        unsafe {
            ptr::copy_nonoverlapping(self.start(buffer, len), into.as_mut_ptr(), len);
            into.set_len(len);
        }
    }

    /// Posts a signalled send. For a datagram, the caller keeps the handle until it completes.
    pub fn send(
        &mut self,
        queue: &Queue,
        ticket: Ticket,
        len: usize,
        to: Option<(&dyn AddressHandle, u32)>,
    ) -> Result<()> {
        let mut sge = self.sge(ticket.buffer, len);
        let mut request = SendWr::new(opcode::SEND);
        (request.wr_id, request.send_flags) = (ticket.to_id(), send_flag::SIGNALED);
        // An entry of length 0 means 2 GiB to some adapters.
        (request.sg_list, request.num_sge) = (&mut sge, (len > 0).into());
        if let Some((handle, remote_qpn)) = to {
            request.target.ud = DatagramTarget { ah: handle.raw(), remote_qpn, remote_qkey: QKEY };
        }
        // SAFETY: the request is valid, and the pool outlives the queue pair.
        unsafe { queue.send_poster().post(&mut request) }.map_err(refused)
    }

    pub fn receive(&mut self, on: Receiver<'_>, ticket: Ticket) -> Result<()> {
        let poster = match on {
            Receiver::Own(queue) => queue.recv_poster(),
            Receiver::Shared(srq) => srq.poster(),
        };
        let mut sge = self.sge(ticket.buffer, self.size);
        let mut request =
            RecvWr { wr_id: ticket.to_id(), next: ptr::null_mut(), sg_list: &mut sge, num_sge: 1 };
        // SAFETY: the request is valid, and the pool outlives every queue pair that can fill it.
        unsafe { poster.post(&mut request) }.map_err(refused)
    }
}

fn refused<Wr>(refused: Refused<Wr>) -> Error {
    Error::os("post a link's work request", io::Error::from_raw_os_error(refused.errno))
}

impl Drop for Pool {
    fn drop(&mut self) {
        if !self.stuck.load(Ordering::Relaxed) {
            // SAFETY: this is the last use of the field.
            unsafe { ManuallyDrop::drop(&mut self.block) }
        }
    }
}
