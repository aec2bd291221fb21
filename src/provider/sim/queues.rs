//! The state of queue pairs, completion queues and shared receive queues, and the work in them.

use std::{collections::VecDeque, ffi::c_int};

use super::{
    agenda::{Nanos, Timer},
    packet::{Atomic, Remote},
    requester::Requester,
    responder::Responder,
    table::Id,
};
use crate::{
    provider::{
        attributes::{Access, Path, QpCapacity, QpKind, QpState, RemoteQp},
        work::{Sge, Wc},
    },
    units::{Gid, Lid, Mtu, Retry},
};

/// What polling a completion frees. As on an adapter, a slot is taken until then.
#[derive(Clone, Copy)]
pub(super) enum Slot {
    /// The send with this serial number, and all before it.
    Send(u64),
    Recv,
    Shared(Id),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Armed {
    No,
    ForSolicited,
    ForAny,
}

pub(super) struct Cq {
    pub lid: Lid,
    pub capacity: usize,
    pub entries: VecDeque<(Wc, Slot)>,
    pub channel: Option<Id>,
    pub armed: Armed,
    pub overrun: bool,
    /// When it was last found empty.
    pub polled_at: Nanos,
}

impl Cq {
    pub fn new(lid: Lid, capacity: u32, channel: Option<Id>) -> Self {
        Self {
            lid,
            capacity: capacity as usize,
            entries: VecDeque::new(),
            channel,
            armed: Armed::No,
            overrun: false,
            polled_at: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }
}

pub(super) struct Srq {
    pub domain: u64,
    pub queue: RecvQueue,
    /// 0 while it is not armed.
    pub limit: u32,
}

#[derive(Clone, Copy)]
pub(super) enum Operation {
    Send,
    Datagram { path: Path, qp: u32, qkey: u32 },
    Write(Remote),
    Read(Remote),
    Atomic(Remote, Atomic),
    Window(WindowWork),
}

pub(super) enum Payload {
    Inline(Vec<u8>),
    List(Vec<Sge>),
}

pub(super) struct SendWork {
    pub wr_id: u64,
    /// Counts the queue pair's sends; set when it is posted.
    pub serial: u64,
    pub operation: Operation,
    pub flags: u32,
    pub immediate: Option<u32>,
    pub payload: Payload,
    pub len: u64,
}

pub(super) struct RecvWork {
    pub wr_id: u64,
    pub list: Vec<Sge>,
}

pub(super) struct RecvQueue {
    pub posted: VecDeque<RecvWork>,
    /// Slots in use: posted, being filled, or completed and not yet polled.
    pub taken: u32,
    depth: u32,
}

impl RecvQueue {
    pub fn new(depth: u32) -> Self {
        Self { posted: VecDeque::new(), taken: 0, depth }
    }

    pub fn push(&mut self, work: RecvWork) -> Result<(), c_int> {
        if self.taken == self.depth {
            return Err(libc::ENOMEM);
        }
        self.taken += 1;
        self.posted.push_back(work);
        Ok(())
    }
}

/// What is fixed when a queue pair is made.
#[derive(Clone, Copy)]
pub(super) struct QpSetup {
    pub kind: QpKind,
    pub domain: u64,
    pub send_cq: Id,
    pub recv_cq: Id,
    pub srq: Option<Id>,
    pub first_inline: bool,
    pub capacity: QpCapacity,
}

pub(super) struct Qp {
    /// Set once it is in its table.
    pub id: Id,
    pub lid: Lid,
    pub setup: QpSetup,
    pub state: QpState,
    pub pkey_index: u16,
    pub access: Access,
    pub qkey: u32,
    pub peer: Option<RemoteQp>,
    pub requester: Requester<SendWork>,
    pub sends_posted: u64,
    pub sends_freed: u64,
    pub timer: Timer,
    /// It is among its adapter's senders.
    pub in_line: bool,
    pub responder: Responder,
    pub receives: RecvQueue,
    /// The receive that the current message goes to. On UC it outlasts a broken message.
    pub filling: Option<RecvWork>,
    /// The bytes so far of a message that has begun and not ended.
    pub received: Option<u64>,
    pub heard_from_peer: bool,
    pub groups: Vec<(Gid, Lid)>,
}

impl Qp {
    pub fn new(lid: Lid, setup: QpSetup) -> Self {
        Self {
            id: 0,
            lid,
            setup,
            state: QpState::Reset,
            pkey_index: 0,
            access: Access::LOCAL_READ,
            qkey: 0,
            peer: None,
            requester: Requester::new(0, Retry::default(), 0),
            sends_posted: 0,
            sends_freed: 0,
            timer: Timer::IDLE,
            in_line: false,
            responder: Responder::new(0, Mtu::MAX.bytes().into(), 0),
            receives: RecvQueue::new(setup.capacity.recv_depth),
            filling: None,
            received: None,
            heard_from_peer: false,
            groups: Vec::new(),
        }
    }

    pub fn mtu(&self) -> u64 {
        self.peer.map_or(Mtu::MAX, |peer| peer.mtu).bytes().into()
    }

    pub fn recv_slot(&self) -> Slot {
        self.setup.srq.map_or(Slot::Recv, Slot::Shared)
    }
}

/// A request that its own adapter carries out, with no packet.
#[derive(Clone, Copy)]
pub(super) enum WindowWork {
    Bind { window: Id, region: Id, range: Remote, access: Access },
    Invalidate(u32),
}
