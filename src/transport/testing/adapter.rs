//! The rogue's queue pairs, which post any bytes without regard to credits.
#![allow(unsafe_code)]

use std::{ptr, sync::Arc};

use crate::{
    transport::{
        lane::dimensions,
        rail::QKEY,
        wire::{PACKET_ROOM, RemoteMemory},
    },
    verbs::{Device, PortAddress, raw::*},
};

/// Buffers for sending, for UD receives and for RC receives, each.
const DEPTH: usize = 48;
/// More than a receive of the endpoint takes.
const STRIDE: usize = PACKET_ROOM + 256;

/// The memory that the endpoint may read and write. It starts with a ring.
const EXPOSED: usize = dimensions(0).1;

pub(super) enum Target {
    Datagram { qpn: u32, slot: u32 },
    Channel { slot: u32 },
    Memory(RemoteMemory),
}

pub(super) enum Arrival {
    Datagram(Vec<u8>),
    Channel(Vec<u8>),
}

/// Queue pairs drop before memory.
pub(super) struct Adapter {
    pub ud: Box<dyn QueuePair>,
    pub rc: Box<dyn QueuePair>,
    cq: Arc<dyn CompletionQueue>,
    handle: Arc<dyn AddressHandle>,
    buffers: Block,
    exposed: Block,
    free: Vec<usize>,
    endpoint: PortAddress,
    pub device: Device,
}

impl Adapter {
    pub fn open(device: Device, endpoint: PortAddress) -> Self {
        let domain = device.domain();
        let cq = device.context().clone().create_cq(4 * DEPTH as u32, None).unwrap();
        let remote = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_READ;
        let queue_pair = |kind| {
            let (send_depth, recv_depth) = (DEPTH as u32, DEPTH as u32);
            let capacity =
                QpCapacity { send_depth, recv_depth, send_sge: 1, recv_sge: 1, inline: 0 };
            let spec = QpSpec { kind, send_cq: &cq, recv_cq: &cq, srq: None, capacity };
            let qp = domain.clone().create_qp(&spec).unwrap();
            qp.modify(&Transition::Init { port: 1, pkey_index: 0, access: remote, qkey: QKEY })
                .unwrap();
            qp
        };
        let block = |len, access| Block::new(domain, Pages::private(len)?, len, access);
        let adapter = Self {
            ud: queue_pair(QpKind::Ud),
            rc: queue_pair(QpKind::Rc),
            handle: domain.clone().create_ah(&device.path_to(&endpoint)).unwrap(),
            buffers: block(3 * DEPTH * STRIDE, Access::LOCAL_WRITE).unwrap(),
            exposed: block(EXPOSED, remote).unwrap(),
            free: (0..DEPTH).collect(),
            cq,
            endpoint,
            device,
        };
        (DEPTH..3 * DEPTH).for_each(|buffer| adapter.post_receive(buffer));
        adapter.ud.modify(&Transition::Rtr(None)).unwrap();
        adapter.start_sending(&*adapter.ud);
        adapter
    }

    /// Connects the RC queue pair, if this is the first time. Its own first PSN is 0.
    pub fn connect(&self, number: u32, psn: u32) {
        if self.rc.state().unwrap() == QpState::Init {
            let remote = RemoteQp {
                path: self.device.path_to(&self.endpoint),
                mtu: self.device.mtu(),
                number,
                psn,
                max_dest_rd_atomic: 4,
                min_rnr_timer: self.device.retry().min_rnr_timer,
            };
            self.rc.modify(&Transition::Rtr(Some(remote))).unwrap();
            self.start_sending(&*self.rc);
        }
    }

    fn start_sending(&self, qp: &dyn QueuePair) {
        qp.modify(&Transition::Rts { psn: 0, retry: self.device.retry(), max_rd_atomic: 0 })
            .unwrap();
    }

    pub fn exposed(&self) -> RemoteMemory {
        RemoteMemory { addr: self.exposed.start() as u64, rkey: self.exposed.rkey }
    }

    /// The exposed memory, as of now. The fabric writes it only within calls.
    pub fn exposed_bytes(&mut self) -> &mut [u8] {
        // SAFETY: the block is that long, and the borrow ends before the fabric next runs.
        unsafe { std::slice::from_raw_parts_mut(self.exposed.start(), EXPOSED) }
    }

    fn sge(&self, buffer: usize, len: usize) -> Sge {
        Sge { addr: self.start(buffer) as u64, length: len as u32, lkey: self.buffers.lkey }
    }

    fn start(&self, buffer: usize) -> *mut u8 {
        self.buffers.start().wrapping_add(buffer * STRIDE)
    }

    fn post_receive(&self, buffer: usize) {
        let qp = if buffer < 2 * DEPTH { &self.ud } else { &self.rc };
        let (mut sge, next) = (self.sge(buffer, STRIDE), ptr::null_mut());
        let mut request = RecvWr { wr_id: buffer as u64, next, sg_list: &mut sge, num_sge: 1 };
        // SAFETY: the request is valid, and the buffer outlives the queue pair.
        assert!(unsafe { qp.recv_poster().post(&mut request) }.is_ok());
    }

    /// Whether the endpoint's device lets `len` bytes be read. A refusal ends the connection.
    #[cfg(test)]
    pub fn can_read(&mut self, RemoteMemory { addr, rkey }: RemoteMemory, len: usize) -> bool {
        let (mut request, mut sge) = (SendWr::new(opcode::READ), self.sge(0, len));
        (request.sg_list, request.num_sge) = (&mut sge, 1);
        request.target.rdma = RdmaTarget { remote_addr: addr, rkey };
        // SAFETY: the buffer outlives the queue pair, and no send is under way.
        assert!(unsafe { self.rc.send_poster().post(&mut request) }.is_ok());
        self.device.sleep(std::time::Duration::from_millis(1));
        self.rc.state().unwrap() == QpState::Rts
    }

    /// Takes one of the endpoint's receives, and puts nothing into its buffer.
    #[cfg(test)]
    pub fn write_with_immediate(&mut self, slot: u32) {
        let mut request = SendWr { imm_data: slot.to_be(), ..SendWr::new(opcode::WRITE_WITH_IMM) };
        // SAFETY: the request names no memory.
        assert!(unsafe { self.rc.send_poster().post(&mut request) }.is_ok());
    }

    /// Posts as much of the end of `bytes` as fits. Returns false if the queue pair took nothing.
    pub fn send(&mut self, target: Target, bytes: &[u8]) -> bool {
        let Some(&buffer) = self.free.last() else { return false };
        let (mut request, mut qp, mut room) =
            (SendWr::new(opcode::SEND_WITH_IMM), &self.rc, STRIDE);
        match target {
            Target::Datagram { qpn, slot } => {
                let ah = self.handle.raw();
                request.target.ud = DatagramTarget { ah, remote_qpn: qpn, remote_qkey: QKEY };
                (request.imm_data, qp) = (slot.to_be(), &self.ud);
                room = self.device.mtu().bytes() as usize;
            }
            Target::Channel { slot } => request.imm_data = slot.to_be(),
            Target::Memory(RemoteMemory { addr, rkey }) => {
                request.opcode = opcode::WRITE;
                request.target.rdma = RdmaTarget { remote_addr: addr, rkey };
            }
        }
        let bytes = &bytes[bytes.len().saturating_sub(room)..];
        let mut sge = self.sge(buffer, bytes.len());
        (request.wr_id, request.send_flags) = (buffer as u64, send_flag::SIGNALED);
        (request.sg_list, request.num_sge) = (&mut sge, (!bytes.is_empty()).into());
        // SAFETY: the bytes fit the buffer, which is free and outlives the queue pair.
        let posted = unsafe {
            ptr::copy_nonoverlapping(bytes.as_ptr(), self.start(buffer), bytes.len());
            qp.send_poster().post(&mut request)
        };
        self.free.pop_if(|_| posted.is_ok()).is_some()
    }

    pub fn receive(&mut self) -> Option<Arrival> {
        let mut completion = [Wc::default()];
        // SAFETY: `self` keeps the queue alive, and is its only poller.
        while unsafe { self.cq.poller().poll(&mut completion) } == 1 {
            let [Wc { wr_id, status, byte_len, .. }] = completion;
            let buffer = wr_id as usize;
            if buffer < DEPTH {
                self.free.push(buffer);
            } else if status == status::SUCCESS {
                // SAFETY: the completion gave the buffer back, and it is posted after the copy.
                let bytes =
                    unsafe { std::slice::from_raw_parts(self.start(buffer), byte_len as _) };
                let arrival = match buffer < 2 * DEPTH {
                    true => Arrival::Datagram(bytes[GRH_BYTES..].into()),
                    false => Arrival::Channel(bytes.into()),
                };
                self.post_receive(buffer);
                return Some(arrival);
            }
        }
        None
    }
}
