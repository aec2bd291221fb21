//! One end of a test, on the bare seam.

use std::{
    env,
    os::fd::BorrowedFd,
    process::Command,
    ptr,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, poll};

use crate::{
    provider::{
        AddressHandle, Channel, CompletionQueue, Context, Domain, QpSpec, QueuePair,
        SharedRecvQueue,
        attributes::*,
        mapped::Mapped,
        pages::Pages,
        shm::{device::Device, keys::UNIVERSAL_LKEY, link::Link},
        work::*,
    },
    units::{AckTimeout, Gid, Lid, Mtu, Retry},
    verbs::raw::Block,
};

pub const QKEY: u32 = 0x1234;
pub const ALL: Access = Access(0xf);
pub type Qp = Box<dyn QueuePair>;

pub struct End {
    pub device: Arc<Device>,
    pub domain: Arc<dyn Domain>,
    pub channel: Arc<dyn Channel>,
    pub cq: Arc<dyn CompletionQueue>,
}

impl End {
    pub fn new() -> Self {
        let device = Device::open().unwrap();
        let channel = device.clone().create_channel().unwrap();
        let cq = device.clone().create_cq(64, Some(&channel)).unwrap();
        Self { domain: device.clone().create_domain().unwrap(), device, channel, cq }
    }

    pub fn path(&self) -> Path {
        path_to(self.device.hub.gid)
    }

    pub fn link_to(&self, other: &Self) -> Arc<Link> {
        self.device.link_to(other.device.hub.gid).unwrap()
    }

    /// A way to queue pair `number` at `path` on which no datagram is lost.
    pub fn address(&self, path: Path, number: u32) -> Arc<dyn AddressHandle> {
        let address = self.domain.clone().create_ah(&path).unwrap();
        address.prepare(number).unwrap();
        address
    }

    /// In INIT, or for UD in RTS.
    pub fn qp(&self, kind: QpKind, srq: Option<&Arc<dyn SharedRecvQueue>>) -> Qp {
        self.qp_of_depth(kind, srq, 8)
    }

    pub fn datagram_qp(&self, recv_depth: u32) -> Qp {
        self.qp_of_depth(QpKind::Ud, None, recv_depth)
    }

    fn qp_of_depth(
        &self,
        kind: QpKind,
        srq: Option<&Arc<dyn SharedRecvQueue>>,
        recv_depth: u32,
    ) -> Qp {
        let capacity =
            QpCapacity { send_depth: 8, recv_depth, send_sge: 3, recv_sge: 2, inline: 512 };
        let spec = QpSpec { kind, send_cq: &self.cq, recv_cq: &self.cq, srq, capacity };
        let qp = self.domain.clone().create_qp(&spec).unwrap();
        initialise(&qp);
        if kind == QpKind::Ud {
            qp.modify(&Transition::Rtr(None)).unwrap();
            qp.modify(&rts(Retry::default())).unwrap();
        }
        qp
    }

    pub fn block(&self, len: usize) -> Block {
        Block::new(&self.domain, Pages::shareable(len).unwrap(), len, ALL).unwrap()
    }

    pub fn poll(&self) -> Option<Wc> {
        let mut completion = [Wc::default()];
        // SAFETY: each test polls an end from one thread.
        (unsafe { self.cq.poller().poll(&mut completion) } == 1).then_some(completion[0])
    }

    /// The id and the status of the next completion.
    pub fn outcome(&self) -> (u64, u32) {
        let completion = eventually(|| self.poll());
        (completion.wr_id, completion.status)
    }

    pub fn await_event(&self, wanted: Event) {
        eventually(|| self.device.next_event().filter(|&event| event == wanted));
    }
}

pub fn path_to(gid: Gid) -> Path {
    let route =
        GlobalRoute { gid, source_gid_index: 0, hop_limit: 1, traffic_class: 0, flow_label: 0 };
    Path { port: 1, lid: Lid::new(0), source_path_bits: 0, service_level: 0, global: Some(route) }
}

/// Gives up on a silent peer within a millisecond.
pub fn impatient() -> Retry {
    Retry::default().with_ack_timeout(AckTimeout::new(1).unwrap())
}

fn rts(retry: Retry) -> Transition {
    Transition::Rts { psn: 0, retry, max_rd_atomic: 1 }
}

pub fn initialise(qp: &Qp) {
    qp.modify(&Transition::Init { port: 1, pkey_index: 0, access: ALL, qkey: QKEY }).unwrap();
}

pub fn connect(qp: &Qp, path: Path, number: u32, retry: Retry) {
    let (mtu, min_rnr_timer) = (Mtu::MAX, retry.min_rnr_timer);
    let remote = RemoteQp { path, mtu, number, psn: 0, max_dest_rd_atomic: 1, min_rnr_timer };
    qp.modify(&Transition::Rtr(Some(remote))).unwrap();
    qp.modify(&rts(retry)).unwrap();
}

/// An RC connection; `srq` is on the second end.
pub fn pair(a: &End, b: &End, srq: Option<&Arc<dyn SharedRecvQueue>>) -> (Qp, Qp) {
    let (from, to) = (a.qp(QpKind::Rc, None), b.qp(QpKind::Rc, srq));
    connect(&from, b.path(), to.number(), Retry::default());
    connect(&to, a.path(), from.number(), Retry::default());
    (from, to)
}

pub fn sge(bytes: *const [u8]) -> Sge {
    Sge { addr: bytes.cast::<u8>() as u64, length: bytes.len() as u32, lkey: UNIVERSAL_LKEY }
}

pub fn request(opcode: u32, wr_id: u64, send_flags: u32) -> SendWr {
    SendWr { wr_id, send_flags, ..SendWr::new(opcode) }
}

pub fn aimed(mut wr: SendWr, block: &Block, offset: u64) -> SendWr {
    wr.target.rdma = RdmaTarget { remote_addr: block.start() as u64 + offset, rkey: block.rkey };
    wr
}

/// The test keeps the memory of `sges` until the request is complete.
pub fn post(qp: &Qp, mut wr: SendWr, sges: &[Sge]) {
    (wr.sg_list, wr.num_sge) = (sges.as_ptr().cast_mut(), sges.len() as _);
    // SAFETY: see above.
    assert!(unsafe { qp.send_poster().post(&mut wr) }.is_ok());
}

pub fn send(qp: &Qp, wr_id: u64, bytes: &[u8]) {
    post(qp, request(opcode::SEND, wr_id, send_flag::SIGNALED | send_flag::INLINE), &[sge(bytes)]);
}

pub fn send_datagram(qp: &Qp, to: &Arc<dyn AddressHandle>, number: u32, bytes: &[u8]) {
    let mut wr = request(opcode::SEND, 0, send_flag::INLINE);
    wr.target.ud = DatagramTarget { ah: to.raw(), remote_qpn: number, remote_qkey: QKEY };
    post(qp, wr, &[sge(bytes)]);
}

/// The test keeps `into` until the receive is complete.
pub fn receive(poster: RecvPoster, wr_id: u64, into: *mut [u8]) {
    let mut wr = RecvWr { wr_id, next: ptr::null_mut(), sg_list: &mut sge(into), num_sge: 1 };
    // SAFETY: see above.
    assert!(unsafe { poster.post(&mut wr) }.is_ok());
}

pub fn target(block: &Block) -> RdmaTarget {
    RdmaTarget { remote_addr: block.start() as u64, rkey: block.rkey }
}

/// Returns once writes to `block` no longer have to wait for its mapping.
pub fn map(qp: &Qp, block: &Block) -> Mapped {
    eventually(|| qp.map(target(block), Access::REMOTE_WRITE))
}

pub fn contents(block: &Block, len: usize) -> Vec<u8> {
    // SAFETY: the tests ask for no more than they allocated, while nothing is in flight.
    unsafe { std::slice::from_raw_parts(block.start(), len) }.to_vec()
}

pub fn is_readable(fd: BorrowedFd<'_>) -> bool {
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Default::default())) == Ok(1)
}

/// Runs the calling test again in a process of its own, whose limits and children are its alone.
pub fn alone(test: impl FnOnce()) {
    const ALONE: &str = "SHM_TEST_ALONE";
    if env::var_os(ALONE).is_some() {
        return test();
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([
        thread::current().name().unwrap(),
        "--exact",
        "--include-ignored",
        "--nocapture",
    ]);
    let output = command.env(ALONE, "1").output().unwrap();
    let [report, errors] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(report.contains("1 passed"), "{}: {report}{errors}", output.status);
}

#[track_caller]
pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(20);
    loop {
        if let Some(result) = attempt() {
            return result;
        }
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::yield_now();
    }
}
