//! Two sets of queues over the same memory: libmlx5 drives one, and this module the other.

use std::{
    ptr, slice,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    super::{driver::describe, self_test::ALL, *},
    mlx5_rig,
};
use crate::{
    provider::QueuePair,
    provider::{
        self, AddressHandle, Channel, QpSpec, Region, SharedRecvQueue, Window,
        attributes::{Access, QpCapacity, QpKind},
        pages::Pages,
        work::{RecvWr, SendWr, Sge, Wc},
    },
    sys,
    sys::mlx5::{mlx5dv_cq, mlx5dv_qp, mlx5dv_srq},
    verbs::{Device, raw::Block},
};

pub const DEPTH: u32 = 4;
pub const ELEMENTS: usize = 5;
pub const MEMORY: usize = 1 << 16;

/// One queue pair that leads to itself, with its queues laid open.
pub struct Side {
    pub window: Option<Box<dyn Window>>,
    pub qp: Box<dyn QueuePair>,
    pub work: mlx5dv_qp,
    pub shared: Option<mlx5dv_srq>,
    pub completions: mlx5dv_cq,
    pub channel: Arc<dyn Channel>,
    srq: Option<Arc<dyn SharedRecvQueue>>,
    cq: Arc<dyn provider::CompletionQueue>,
    pub direct: Option<(SendQueue, Arc<RecvQueue>, CompletionQueue)>,
}

pub struct Twins {
    /// libmlx5's, and then ours.
    pub sides: [Side; 2],
    /// The memory once more, for windows to be bound to.
    pub region: Box<dyn Region>,
    pub memory: Block,
    pub handle: Arc<dyn AddressHandle>,
}

impl Twins {
    pub fn new(name: &str, kind: QpKind, inline: u32) -> Self {
        let device = Device::open(name).unwrap();
        let (pages, domain) = (Pages::private(MEMORY).unwrap(), device.domain());
        // SAFETY: the region is dropped before the block, which has the pages.
        let region = unsafe { domain.clone().register(pages.span(MEMORY), Access::WINDOWS) };
        let memory = Block::new(domain, pages, MEMORY, ALL);
        let loopback = device.loopback();
        Self {
            sides: [false, true].map(|is_direct| Side::new(&device, kind, inline, is_direct)),
            region: region.unwrap(),
            memory: memory.unwrap(),
            handle: device.domain().clone().create_ah(&loopback.path).unwrap(),
        }
    }

    pub fn element(&self, at: usize, len: usize) -> Sge {
        let addr = (self.memory.start().expose_provenance() + at) as u64;
        Sge { addr, length: len as u32, lkey: self.memory.lkey }
    }

    pub fn fill(&self, bytes: &[u8]) {
        // SAFETY: no request is under way.
        unsafe { slice::from_raw_parts_mut(self.memory.start(), MEMORY) }.copy_from_slice(bytes);
    }

    pub fn contents(&self) -> Vec<u8> {
        // SAFETY: no request is under way.
        unsafe { slice::from_raw_parts(self.memory.start(), MEMORY) }.to_vec()
    }
}

impl Side {
    fn new(device: &Device, kind: QpKind, inline: u32, is_direct: bool) -> Self {
        let (context, is_ud) = (device.context(), kind == QpKind::Ud);
        let channel = context.clone().create_channel().unwrap();
        let cq = context.clone().create_cq(2 * DEPTH, Some(&channel)).unwrap();
        let direct = is_direct
            .then(|| CompletionQueue::take_over(&**context, device.domain(), &cq).unwrap());
        let domain = direct.as_ref().map_or_else(
            || device.domain().clone().for_one_thread().unwrap(),
            |(direct, _)| direct.domain().clone(),
        );
        let srq = (!is_ud).then(|| device.domain().clone().create_srq(DEPTH, 1).unwrap());
        let send_sge = ELEMENTS as u32;
        let capacity =
            QpCapacity { send_depth: DEPTH, recv_depth: DEPTH, send_sge, recv_sge: 2, inline };
        let spec = QpSpec { kind, send_cq: &cq, recv_cq: &cq, srq: srq.as_ref(), capacity };
        let qp = domain.create_qp(&spec).unwrap();
        device.loopback().start(&*qp, kind).unwrap();
        let direct = direct.map(|(direct, mut cq)| {
            let receives = match &srq {
                Some(srq) => cq.shared_queue(srq),
                None => cq.recv_queue(&*qp),
            };
            (SendQueue::new(&direct, &*qp, is_ud).unwrap(), receives.unwrap(), cq)
        });
        let driver = sys::mlx5::get().unwrap();
        Self {
            window: device.domain().clone().create_window().ok(),
            work: describe(driver, qp.send_poster().queue).unwrap(),
            shared: srq.as_ref().map(|srq| describe(driver, srq.poster().queue).unwrap()),
            completions: describe(driver, cq.poller().queue).unwrap(),
            qp,
            channel,
            srq,
            cq,
            direct,
        }
    }

    pub fn post(&mut self, chain: &mut SendWr) -> i32 {
        // SAFETY: the tests keep to the depth, and their memory outlives the queue pairs.
        unsafe {
            match &mut self.direct {
                Some((sends, ..)) => {
                    let mut requests = std::iter::successors(Some(&*chain), |it| it.next.as_ref());
                    let errno = requests.try_for_each(|it| sends.push(it)).err();
                    sends.ring_doorbell();
                    errno.unwrap_or(0)
                }
                None => self.qp.send_poster().post_or_fail(chain),
            }
        }
    }

    /// Only UD takes the second element.
    pub fn receive(&self, id: u64, first: Sge, second: Option<Sge>) {
        let second = second.filter(|_| self.srq.is_none());
        let mut list = [first, second.unwrap_or_default()];
        let (sg_list, num_sge) = (list.as_mut_ptr(), 1 + i32::from(second.is_some()));
        let mut request = RecvWr { wr_id: id, next: ptr::null_mut(), sg_list, num_sge };
        let poster = self.srq.as_ref().map_or(self.qp.recv_poster(), |srq| srq.poster());
        // SAFETY: as in `post`.
        unsafe {
            match &self.direct {
                Some((_, receives, _)) => receives.post([(id, first)].into_iter(), second),
                None => assert_eq!(poster.post_or_fail(&mut request), 0),
            }
        }
    }

    pub fn poll(&mut self, into: &mut [Wc]) -> i32 {
        match &mut self.direct {
            Some((.., cq)) => cq.poll(into),
            // SAFETY: the queue is alive, and this thread's.
            None => unsafe { self.cq.poller().poll(into) },
        }
    }

    pub fn take(&mut self, count: usize) -> Vec<Wc> {
        let (mut taken, mut completions) = (0, vec![Wc::default(); count]);
        let start = Instant::now();
        while taken < count {
            taken += usize::try_from(self.poll(&mut completions[taken..])).unwrap();
            assert!(start.elapsed() < Duration::from_secs(60), "{taken} of {count} completed");
        }
        completions
    }

    pub fn arm(&mut self) {
        match &mut self.direct {
            Some((.., cq)) => cq.arm(),
            None => self.cq.arm(false).unwrap(),
        }
    }

    /// The records of sends, of receives, of the consumer and of arming.
    pub fn records(&self) -> [*mut u32; 4] {
        let receives = self.shared.as_ref().map_or(self.work.dbrec, |srq| srq.dbrec);
        let cq = self.completions.dbrec;
        [self.work.dbrec.wrapping_add(1), receives, cq, cq.wrapping_add(1)]
    }

    pub fn recorded(&self) -> [u32; 4] {
        // SAFETY: the queues are alive.
        self.records().map(|record| u32::from_be(unsafe { record.read_volatile() }))
    }

    pub fn send_ring(&self) -> &[u8] {
        // SAFETY: the queue is alive, and the adapter only reads it.
        unsafe { slice::from_raw_parts(self.work.sq.buf, self.work.sq.wqe_cnt as usize * 64) }
    }

    pub fn receive_ring(&self) -> &[u8] {
        let (start, count) = match &self.shared {
            Some(srq) => (srq.buf, srq.tail + 1),
            None => (self.work.rq.buf, self.work.rq.wqe_cnt),
        };
        // SAFETY: as above.
        unsafe { slice::from_raw_parts(start, count as usize * 32) }
    }

    /// The WQE that starts at this block, less what the adapter does not read, and with a queue-pair
    /// number of 0 wherever it has its own.
    pub fn wqe(&self, block: u32) -> Vec<u8> {
        let ring = self.send_ring();
        let bytes = ring.iter().copied().cycle().skip(block as usize * 64 % ring.len());
        let len = 16 * usize::from(bytes.clone().nth(7).unwrap());
        let mut wqe: Vec<_> = bytes.take(len).collect();
        let (number, is_ud) = (self.qp.number().to_be_bytes(), self.srq.is_none());
        for at in [4, 25].into_iter().take(1 + usize::from(is_ud)) {
            assert_eq!(wqe[at..at + 3], number[1..]);
            wqe[at..at + 3].fill(0);
        }
        if wqe[3] == 0x25 {
            return self.essence_of_umr(wqe);
        }
        let data = match wqe[3] {
            _ if is_ud => 64,
            0x0a | 0x0b => 16,
            0x11 | 0x12 => 48,
            _ => 32,
        };
        if wqe[3] == 0x12 {
            wqe[40..48].fill(0);
        }
        if wqe.get(data).is_some_and(|byte| byte & 0x80 != 0) {
            let inline = usize::from(u16::from_be_bytes([wqe[data + 2], wqe[data + 3]]));
            wqe[data + 4 + inline..].fill(0);
        }
        wqe
    }

    /// Leaves out the window's own number, and the fields of the key that the mask does not name.
    fn essence_of_umr(&self, mut wqe: Vec<u8>) -> Vec<u8> {
        assert_eq!(wqe[12..15], self.window.as_ref().unwrap().rkey().to_be_bytes()[..3]);
        let unread: &[_] = if wqe.len() == 192 {
            assert_eq!(wqe[68..71], self.qp.number().to_be_bytes()[1..]);
            &[12..15, 65..66, 67..71, 72..80, 96..128]
        } else {
            &[12..15, 65..68, 72..128]
        };
        unread.iter().for_each(|range| wqe[range.clone()].fill(0));
        wqe
    }

    /// Where in its register each word of the last doorbell went. They are checked to be those of
    /// the WQE at this block.
    pub fn doorbell(&self, block: u32) -> Vec<usize> {
        let ring = self.send_ring();
        let words =
            ring.as_chunks::<8>().0.iter().cycle().skip(block as usize * 8 % (ring.len() / 8));
        let place = |((address, value), word): ((usize, u64), &[u8; 8])| {
            assert_eq!(value.to_ne_bytes(), *word);
            address - self.work.bf.reg.addr()
        };
        mlx5_rig::take_doorbell_stores().into_iter().zip(words).map(place).collect()
    }
}
