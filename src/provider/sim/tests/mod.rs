//! The fabric through the seam, which reaches what the safe wrappers rule out.
#![allow(unsafe_code)]

mod faults;
mod limits;
mod retries;
mod time;

use std::{ptr, sync::Arc, time::Duration};

use crate::{
    provider,
    sim::Fabric,
    units::{AckTimeout, Lid, Mtu, Retry, RetryCount, RnrRetry},
    verbs::raw::*,
};

const MEMORY: usize = 1 << 20;
const DEPTH: u32 = 64;
/// Close to the end of the 24 bits, so that most tests wrap.
const FIRST_PSN: u32 = 0xff_fff0;
const ALL: Access = Access(0b1111);
const PATIENCE: Duration = Duration::from_secs(600);

fn retry(retry_cnt: u8, rnr_retry: u8) -> Retry {
    Retry::default()
        .with_retry_cnt(RetryCount::new(retry_cnt).unwrap())
        .with_rnr_retry(RnrRetry::new(rnr_retry).unwrap())
        .with_ack_timeout(AckTimeout::new(10).unwrap())
}

/// An adapter with one queue pair and some memory.
struct End {
    qp: Box<dyn QueuePair>,
    block: Block,
    cq: Arc<dyn CompletionQueue>,
    channel: Arc<dyn Channel>,
    waiter: Arc<dyn Waiter>,
    device: Arc<dyn Context>,
}

impl End {
    fn new(name: &str, kind: QpKind, cq_entries: u32) -> Self {
        let device = provider::open(name).unwrap();
        let domain = device.clone().create_domain().unwrap();
        let channel = device.clone().create_channel().unwrap();
        let cq = device.clone().create_cq(cq_entries, Some(&channel)).unwrap();
        let capacity = QpCapacity {
            send_depth: DEPTH,
            recv_depth: DEPTH,
            send_sge: 1,
            recv_sge: 1,
            inline: 0,
        };
        let spec = QpSpec { kind, send_cq: &cq, recv_cq: &cq, srq: None, capacity };
        let qp = domain.clone().create_qp(&spec).unwrap();
        qp.modify(&Transition::Init { port: 1, pkey_index: 0, access: ALL, qkey: 0 }).unwrap();
        let block = Block::new(&domain, Pages::private(MEMORY).unwrap(), MEMORY, ALL).unwrap();
        let waiter = device.scheduler().waiter(std::slice::from_ref(&channel), &[]).unwrap();
        Self { qp, block, cq, channel, waiter, device }
    }

    fn lid(&self) -> Lid {
        self.device.port(1).unwrap().lid
    }

    fn connect(&self, peer: &Self, retry: Retry) {
        let path =
            Path { port: 1, lid: peer.lid(), source_path_bits: 0, service_level: 0, global: None };
        let remote = RemoteQp {
            path,
            mtu: Mtu::MAX,
            number: peer.qp.number(),
            psn: FIRST_PSN,
            max_dest_rd_atomic: 4,
            min_rnr_timer: retry.min_rnr_timer,
        };
        self.qp.modify(&Transition::Rtr(Some(remote))).unwrap();
        assert_ne!(self.qp.in_order(), Some(true), "the query says no before RTS");
        self.qp.modify(&Transition::Rts { psn: FIRST_PSN, retry, max_rd_atomic: 4 }).unwrap();
    }

    fn sge(&self, at: usize, len: usize) -> Sge {
        Sge {
            addr: self.block.start() as u64 + at as u64,
            length: len as u32,
            lkey: self.block.lkey,
        }
    }

    fn fill(&self, at: usize, bytes: &[u8]) {
        assert!(at + bytes.len() <= MEMORY);
        // SAFETY: the range is in the block.
        unsafe { ptr::copy(bytes.as_ptr(), self.block.start().add(at), bytes.len()) };
    }

    fn bytes(&self, at: usize, len: usize) -> Vec<u8> {
        assert!(at + len <= MEMORY);
        // SAFETY: the range is in the block, and no test lets time pass meanwhile.
        unsafe { std::slice::from_raw_parts(self.block.start().add(at), len) }.into()
    }

    fn try_post(&self, mut request: SendWr, mut sge: Sge) -> Result<(), i32> {
        (request.sg_list, request.num_sge) = (&mut sge, 1);
        // SAFETY: the request is valid, and the block outlives the queue pair.
        unsafe { self.qp.send_poster().post(&mut request) }.map_err(|refused| refused.errno)
    }

    fn send(&self, at: usize, len: usize) {
        self.try_post(signalled(opcode::SEND), self.sge(at, len)).unwrap();
    }

    /// A write, a read or an increment, at the same offset of both blocks.
    fn request(opcode: u32, peer: &Self, at: usize) -> SendWr {
        let (remote_addr, rkey) = (peer.sge(at, 0).addr, peer.block.rkey);
        let target = match opcode {
            opcode::FETCH_ADD => {
                Target { atomic: AtomicTarget { remote_addr, compare_add: 1, swap: 0, rkey } }
            }
            _ => Target { rdma: RdmaTarget { remote_addr, rkey } },
        };
        SendWr { target, ..signalled(opcode) }
    }

    fn access(&self, opcode: u32, peer: &Self, at: usize, len: usize) {
        self.try_post(Self::request(opcode, peer, at), self.sge(at, len)).unwrap();
    }

    fn recv(&self, at: usize, len: usize) {
        let mut sge = self.sge(at, len);
        let mut request =
            RecvWr { wr_id: at as u64, next: ptr::null_mut(), sg_list: &mut sge, num_sge: 1 };
        // SAFETY: the request is valid, and the block outlives the queue pair.
        assert!(unsafe { self.qp.recv_poster().post(&mut request) }.is_ok());
    }

    fn poll(&self) -> Option<Wc> {
        let mut completion = [Wc::default()];
        // SAFETY: the queue is alive, and one thread uses this end.
        let count = unsafe { self.cq.poller().poll(&mut completion) };
        assert!(count >= 0, "the completion queue failed");
        (count == 1).then_some(completion[0])
    }

    fn next(&self) -> Wc {
        let clock = self.device.scheduler();
        let deadline = clock.now() + PATIENCE;
        while clock.now() < deadline {
            while self.channel.next_event().is_some() {}
            self.cq.arm(false).unwrap();
            match self.poll() {
                Some(completion) => return completion,
                None => self.waiter.wait(deadline),
            }
        }
        panic!("no completion on {}", self.device.attributes().name);
    }
}

fn signalled(opcode: u32) -> SendWr {
    SendWr { send_flags: send_flag::SIGNALED, ..SendWr::new(opcode) }
}

fn pair(options: &str, kind: QpKind, retry: Retry) -> (Fabric, End, End) {
    let fabric = Fabric::new(options).unwrap();
    let [a, b] = [(); 2].map(|()| End::new(&fabric.device_name(), kind, 2 * DEPTH));
    a.connect(&b, retry);
    b.connect(&a, retry);
    (fabric, a, b)
}

fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| ((at + 7 * seed) % 251) as u8 + 1).collect()
}
