//! Every kind of request, from a port to itself on queues made for the purpose, with each byte and
//! completion checked. The queues are so short that they all wrap.

use std::{
    mem::ManuallyDrop,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use super::{
    completion::CompletionQueue,
    driver::driver_of,
    receive::RecvQueue,
    send::{Inline, LONGEST_SHORT, Operation, SendQueue},
};
use crate::{
    Error, ErrorKind, Result,
    provider::{
        AddressHandle, Channel, Context, Domain, QpSpec, QueuePair, Region, SharedRecvQueue,
        Window,
        attributes::{Access, Path, QpCapacity, QpKind, RemoteQp, Transition},
        pages::Pages,
        work::{
            AtomicTarget, Bind, DatagramTarget, GRH_BYTES, RdmaTarget, SendWr, Sge, Wc, opcode,
            send_flag, status,
        },
    },
    units::{Mtu, Retry},
};

const PATIENCE: Duration = Duration::from_secs(5);
pub(super) const QKEY: u32 = 0x5e1f_7e57;
const IMMEDIATE: u32 = 0x0102_0304;
const INLINE: usize = LONGEST_SHORT;
const DEPTH: u32 = 2;
/// The memory has two areas of this size: the source, and then the target.
const AREA: usize = 512;

/// How a port reaches itself.
#[derive(Clone, Copy)]
pub(crate) struct Loopback {
    pub path: Path,
    pub pkey_index: u16,
    pub mtu: Mtu,
}

impl Loopback {
    /// Takes a new queue pair to RTS. One that is connected is so to itself.
    pub(super) fn start(&self, qp: &dyn QueuePair, kind: QpKind) -> Result<()> {
        let (Self { path, pkey_index, mtu }, retry) = (*self, Retry::default());
        let remote = RemoteQp {
            path,
            mtu,
            number: qp.number(),
            psn: 0,
            max_dest_rd_atomic: 1,
            min_rnr_timer: retry.min_rnr_timer,
        };
        qp.modify(&Transition::Init { port: path.port, pkey_index, access: ALL, qkey: QKEY })?;
        qp.modify(&Transition::Rtr((kind != QpKind::Ud).then_some(remote)))?;
        qp.modify(&Transition::Rts { psn: 0, retry, max_rd_atomic: 1 })
    }
}

pub(super) const ALL: Access = Access(
    Access::LOCAL_WRITE.0
        | Access::REMOTE_WRITE.0
        | Access::REMOTE_READ.0
        | Access::REMOTE_ATOMIC.0,
);

/// Whether a [`Direct`] can be trusted on this port. The error says why not.
pub(crate) fn self_test(
    context: &Arc<dyn Context>,
    domain: &Arc<dyn Domain>,
    loopback: &Loopback,
) -> Result<()> {
    driver_of(&**context)?;
    let mut test = Test::new(context, domain, loopback)?;
    let outcome = test.run(context.attributes().atomics);
    let Test { window, queue_pairs, region, pages, .. } = test;
    let closed = window.map_or(Ok(()), |window| window.destroy());
    let stopped = queue_pairs.into_iter().try_for_each(|qp| qp.destroy()).and(closed);
    if stopped.and_then(|()| ManuallyDrop::into_inner(region).deregister()).is_ok() {
        drop(ManuallyDrop::into_inner(pages));
    }
    outcome.map_err(|(request, problem)| {
        Error::new(ErrorKind::Io, format!("its self-test failed at {request}: {problem}"))
    })
}

type Outcome<T = ()> = std::result::Result<T, String>;

struct Test {
    /// If the device has windows.
    window: Option<Box<dyn Window>>,
    /// RC, and UD.
    queue_pairs: [Box<dyn QueuePair>; 2],
    sends: [SendQueue; 2],
    receives: [Arc<RecvQueue>; 2],
    cq: CompletionQueue,
    channel: Arc<dyn Channel>,
    handle: Arc<dyn AddressHandle>,
    region: ManuallyDrop<Box<dyn Region>>,
    pages: ManuallyDrop<Pages>,
    /// Numbers the steps. It is the id of their requests, and varies their bytes.
    step: u64,
}

impl Test {
    fn new(context: &Arc<dyn Context>, domain: &Arc<dyn Domain>, to: &Loopback) -> Result<Self> {
        let channel = context.clone().create_channel()?;
        let verbs_cq = context.clone().create_cq(2 * DEPTH, Some(&channel))?;
        let (direct, mut cq) = CompletionQueue::take_over(&**context, domain, &verbs_cq)?;
        let srq = domain.clone().create_srq(1, 1)?;
        let create = |kind, srq: Option<&Arc<dyn SharedRecvQueue>>, inline| {
            let capacity =
                QpCapacity { send_depth: DEPTH, recv_depth: 1, send_sge: 2, recv_sge: 2, inline };
            let spec = QpSpec { kind, send_cq: &verbs_cq, recv_cq: &verbs_cq, srq, capacity };
            let qp = direct.domain().clone().create_qp(&spec)?;
            to.start(&*qp, kind).map(|()| qp)
        };
        let (rc, ud) =
            (create(QpKind::Rc, Some(&srq), INLINE as u32)?, create(QpKind::Ud, None, 0)?);
        let sends = [SendQueue::new(&direct, &*rc, false)?, SendQueue::new(&direct, &*ud, true)?];
        let receives = [cq.shared_queue(&srq)?, cq.recv_queue(&*ud)?];
        let (handle, pages) = (domain.clone().create_ah(&to.path)?, Pages::private(2 * AREA)?);
        let window = domain.clone().create_window().ok();
        let access = if window.is_some() { ALL | Access::WINDOWS } else { ALL };
        // SAFETY: the pages are freed only after the region, and are reached by raw pointers.
        let region = unsafe { domain.clone().register(pages.span(2 * AREA), access) }?;
        let (region, pages) = (ManuallyDrop::new(region), ManuallyDrop::new(pages));
        let queue_pairs = [rc, ud];
        Ok(Self {
            window,
            queue_pairs,
            sends,
            receives,
            cq,
            channel,
            handle,
            region,
            pages,
            step: 0,
        })
    }

    fn run(&mut self, has_atomics: bool) -> std::result::Result<(), (&'static str, String)> {
        let at = |request| move |problem| (request, problem);
        for len in [24, 100] {
            self.inline_write(len).map_err(at("an inline write"))?;
            self.inline_send(len).map_err(at("an inline send"))?;
            self.datagram(len).map_err(at("a datagram"))?;
            self.wake().map_err(at("a completion event"))?;
        }
        while !self.sends[0].would_wrap(16) {
            self.transfer(opcode::WRITE, 0).map_err(at("an empty write"))?;
        }
        self.inline_write(INLINE).map_err(at("an inline write round the queue's end"))?;
        self.transfer(opcode::WRITE, AREA).map_err(at("a write"))?;
        self.transfer(opcode::SEND_WITH_IMM, AREA).map_err(at("a send"))?;
        for len in [8, AREA] {
            self.transfer(opcode::READ, len).map_err(at("a read"))?;
        }
        self.batch().map_err(at("two writes behind one doorbell"))?;
        if has_atomics {
            self.atomic(opcode::FETCH_ADD).map_err(at("a fetch-and-add"))?;
            self.atomic(opcode::COMPARE_SWAP).map_err(at("a compare-and-swap"))?;
        }
        // The second bind works only if the first was undone.
        for _ in 0..2 {
            self.read_through_window().map_err(at("a memory window"))?;
        }
        self.flush().map_err(at("a request to a failed queue pair"))
    }

    /// Starts a step: fills the source, and clears the target. Returns the source's bytes.
    fn prepare(&mut self) -> Vec<u8> {
        self.step += 1;
        let bytes: Vec<_> =
            (0..AREA).map(|at| ((at + self.step as usize) % 251) as u8 + 1).collect();
        // SAFETY: both areas are in the pages, and the last step's requests have completed.
        unsafe {
            self.pages.start().copy_from_nonoverlapping(bytes.as_ptr(), AREA);
            self.pages.start().add(AREA).write_bytes(0, AREA);
        }
        bytes
    }

    fn element(&self, at: usize, len: usize) -> Sge {
        let addr = (self.pages.start().expose_provenance() + at) as u64;
        Sge { addr, length: len as u32, lkey: self.region.lkey() }
    }

    fn remote(&self, at: usize) -> RdmaTarget {
        RdmaTarget { remote_addr: self.element(at, 0).addr, rkey: self.region.rkey() }
    }

    /// Checks that `expected` lies at this offset.
    fn find(&self, at: usize, expected: &[u8]) -> Outcome {
        // SAFETY: the callers' ranges are in the pages.
        let byte = |offset| unsafe { self.pages.start().add(at + offset).read_volatile() };
        let is_intact = (0..expected.len()).map(byte).eq(expected.iter().copied());
        is_intact.then_some(()).ok_or_else(|| "the wrong bytes arrived".into())
    }

    fn post_receive(&self, queue: usize) {
        let receive = (!self.step, self.element(AREA, AREA));
        // SAFETY: it is the queue's only receive, and the memory outlives the queue pairs.
        unsafe { self.receives[queue].post([receive].into_iter(), None) };
    }

    fn post(&mut self, queue: usize, mut request: SendWr, elements: &mut [Sge]) -> Outcome {
        (request.sg_list, request.num_sge) = (elements.as_mut_ptr(), elements.len() as i32);
        (request.wr_id, request.send_flags) = (self.step, send_flag::SIGNALED);
        if request.opcode == opcode::SEND_WITH_IMM {
            request.imm_data = IMMEDIATE.to_be();
        }
        // SAFETY: a step posts at most `DEPTH` requests, and the memory outlives the queue pairs.
        let posted = unsafe {
            self.sends[queue].push(&request).map(|()| _ = self.sends[queue].ring_doorbell())
        };
        posted.map_err(|errno| std::io::Error::from_raw_os_error(errno).to_string())
    }

    fn post_inline(&mut self, operation: Operation, bytes: &[u8], rings: bool) {
        let (request, id) =
            (Inline { operation, len: bytes.len(), is_signalled: rings }, self.step);
        // SAFETY: as in `post`, and no caller has more bytes than `INLINE`.
        unsafe {
            let fill = |to: *mut u8| to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            if rings && self.sends[0].short_posts() != 0 {
                return self.sends[0].post_short(request, || id, fill);
            }
            self.sends[0].push_inline(request, id, fill);
            if rings {
                self.sends[0].ring_doorbell();
            }
        }
    }

    /// The next completion, which may be taken either way.
    fn next_completion(&mut self) -> Outcome<Wc> {
        let mut completion = [Wc::default()];
        let count = wait_for("completion", || match self.cq.take_arrival() {
            Some(arrival) => {
                let [it] = &mut completion;
                (it.wr_id, it.qp_num, it.byte_len) = (arrival.id, arrival.qp_num, arrival.len);
                it.imm_data = arrival.immediate.to_be();
                Some(1)
            }
            None => Some(self.cq.poll(&mut completion)).filter(|&count| count != 0),
        })?;
        if count < 0 { Err("its completion makes no sense".into()) } else { Ok(completion[0]) }
    }

    /// Waits for this step's request, and for a receive of that many bytes.
    fn complete(&mut self, queue: usize, mut received: Option<usize>) -> Outcome {
        let mut sent = Some(());
        while sent.is_some() || received.is_some() {
            let it = self.next_completion()?;
            if it.status != status::SUCCESS {
                return Err(status::describe(it.status).into());
            }
            let is_expected = if it.wr_id == !self.step {
                received.take() == Some(it.byte_len as usize) && it.imm_data == IMMEDIATE.to_be()
            } else {
                it.wr_id == self.step && sent.take().is_some()
            };
            if !is_expected || it.qp_num != self.queue_pairs[queue].number() {
                return Err("its completion is another's".into());
            }
        }
        Ok(())
    }

    /// A write has landed once a later send has arrived.
    fn settle_writes(&mut self) -> Outcome {
        // SAFETY: as in `post_receive`.
        unsafe { self.receives[0].post([(!self.step, self.element(0, AREA))].into_iter(), None) };
        self.post(0, SendWr::new(opcode::SEND_WITH_IMM), &mut [])?;
        self.complete(0, Some(0))
    }

    fn inline_write(&mut self, len: usize) -> Outcome {
        let bytes = self.prepare();
        self.post_inline(Operation::Write(self.remote(AREA)), &bytes[..len], true);
        self.complete(0, None)?;
        self.settle_writes()?;
        self.find(AREA, &[&bytes[..len], &[0]].concat())
    }

    fn inline_send(&mut self, len: usize) -> Outcome {
        let bytes = self.prepare();
        self.post_receive(0);
        self.post_inline(Operation::Send(IMMEDIATE), &bytes[..len], true);
        self.complete(0, Some(len))?;
        self.find(AREA, &bytes[..len])
    }

    fn batch(&mut self) -> Outcome {
        let bytes = self.prepare();
        self.post_inline(Operation::Write(self.remote(AREA)), &bytes[..60], false);
        self.post_inline(Operation::Write(self.remote(AREA + 60)), &bytes[60..70], true);
        self.complete(0, None)?;
        self.settle_writes()?;
        self.find(AREA, &bytes[..70])
    }

    /// Moves `len` bytes from the source to the target, with two elements.
    fn transfer(&mut self, opcode: u32, len: usize) -> Outcome {
        let (bytes, mut request) = (self.prepare(), SendWr::new(opcode));
        let (local, remote) = if opcode == opcode::READ { (AREA, 0) } else { (0, AREA) };
        request.target.rdma = self.remote(remote);
        let received = (opcode == opcode::SEND_WITH_IMM).then(|| self.post_receive(0));
        let half = len / 2;
        self.post(0, request, &mut [self.element(local, half), self.element(local + half, half)])?;
        self.complete(0, received.map(|()| len))?;
        if opcode == opcode::WRITE && len != 0 {
            self.settle_writes()?;
        }
        self.find(AREA, &bytes[..len])
    }

    /// Both kinds add 3 to the source's first word, and leave what it was in the target.
    fn atomic(&mut self, opcode: u32) -> Outcome {
        let (bytes, mut request) = (self.prepare(), SendWr::new(opcode));
        let old = u64::from_ne_bytes(std::array::from_fn(|at| bytes[at]));
        let RdmaTarget { remote_addr, rkey } = self.remote(0);
        let compare_add = if opcode == opcode::FETCH_ADD { 3 } else { old };
        request.target.atomic = AtomicTarget { remote_addr, compare_add, swap: old + 3, rkey };
        self.post(0, request, &mut [self.element(AREA, 8)])?;
        self.complete(0, None)?;
        self.find(AREA, &bytes[..8]).and(self.find(0, &(old + 3).to_ne_bytes()))
    }

    /// Binds the window to the source, reads that by the new key, and invalidates it.
    fn read_through_window(&mut self) -> Outcome {
        let Some(window) = &self.window else { return Ok(()) };
        let (window, rkey, region) = (window.handle(), window.next_rkey(), self.region.handle());
        let (bytes, addr) = (self.prepare(), self.element(0, 0).addr);
        let [mut bind, mut read, mut invalidate] =
            [opcode::BIND, opcode::READ, opcode::INVALIDATE].map(SendWr::new);
        let (length, access) = (AREA as u64, Access::REMOTE_READ.0);
        bind.bind = Bind { window, rkey, region, addr, length, access };
        (read.target.rdma, invalidate.imm_data) = (RdmaTarget { remote_addr: addr, rkey }, rkey);
        self.post(0, bind, &mut [])?;
        self.window.iter_mut().for_each(|window| window.set_rkey(rkey));
        self.post(0, read, &mut [self.element(AREA, AREA)])?;
        self.complete(0, None).and_then(|()| self.complete(0, None))?;
        self.post(0, invalidate, &mut [])?;
        self.complete(0, None).and_then(|()| self.find(AREA, &bytes))
    }

    fn datagram(&mut self, len: usize) -> Outcome {
        let (bytes, mut request) = (self.prepare(), SendWr::new(opcode::SEND_WITH_IMM));
        let remote_qpn = self.queue_pairs[1].number();
        request.target.ud = DatagramTarget { ah: self.handle.raw(), remote_qpn, remote_qkey: QKEY };
        self.post_receive(1);
        self.post(1, request, &mut [self.element(0, len)])?;
        self.complete(1, Some(GRH_BYTES + len))?;
        self.find(AREA + GRH_BYTES, &bytes[..len])
    }

    fn wake(&mut self) -> Outcome {
        self.cq.arm();
        self.transfer(opcode::WRITE, 0)?;
        wait_for("event", || self.channel.next_event()).map(|_| self.cq.count_events(1))
    }

    fn flush(&mut self) -> Outcome {
        self.prepare();
        self.queue_pairs[0].modify(&Transition::Error).map_err(|error| error.to_string())?;
        self.post(0, SendWr::new(opcode::WRITE), &mut [])?;
        let Wc { wr_id, status, .. } = self.next_completion()?;
        let is_flushed = (wr_id, status) == (self.step, status::FLUSHED);
        is_flushed.then_some(()).ok_or_else(|| "it was not flushed".into())
    }
}

/// It looks once more after the time is up, in case this process was stopped.
fn wait_for<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> Outcome<T> {
    let start = Instant::now();
    loop {
        let is_late = start.elapsed() > PATIENCE;
        match look() {
            Some(found) => return Ok(found),
            None if is_late => return Err(format!("no {what} came within {PATIENCE:?}")),
            None => thread::yield_now(),
        }
    }
}
