//! A queue pair's state, its transitions, posting and flushing.

use std::{collections::VecDeque, ffi::c_int};

use super::{
    agenda::Timer,
    completion::Slot,
    memory::WindowWork,
    packet::{Atomic, Remote},
    requester::{Requester, Shape},
    responder::{MAX_FETCHES, Responder},
    table::Id,
    world::World,
};
use crate::{
    provider::{
        attributes::{Access, Event, Path, QpCapacity, QpKind, QpState, RemoteQp, Transition},
        work::{Sge, Wc, send_flag, status, wc_opcode},
    },
    units::{Gid, Lid, Mtu, Retry},
};

/// The default partition, and one more to try isolation with.
pub(super) const PKEYS: [u16; 2] = [0xffff, 0x8001];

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

pub(super) fn check_path(path: &Path) -> Result<(), String> {
    match path {
        Path { port: 2.. | 0, .. } => Err(format!("there is no port {}", path.port)),
        Path { service_level: 16.., .. } => Err("the service level is above 15".into()),
        Path { global: Some(route), .. } if route.source_gid_index != 0 => {
            Err(format!("there is no GID index {}", route.source_gid_index))
        }
        _ => Ok(()),
    }
}

fn check_fetches(depth: u8) -> Result<(), String> {
    match depth {
        ..=MAX_FETCHES => Ok(()),
        _ => Err(format!("{depth} outstanding reads are more than its {MAX_FETCHES}")),
    }
}

impl World {
    /// A refusal gives its reason and changes nothing.
    pub fn modify(&mut self, id: Id, transition: &Transition) -> Result<(), String> {
        let qp = &mut self.qps[id];
        match (qp.state, *transition) {
            (_, Transition::Reset) => self.reset_qp(id),
            (_, Transition::Error) => {
                qp.responder.forget_replies();
                self.fail_qp(id);
            }
            (
                QpState::Reset | QpState::Init,
                Transition::Init { port, pkey_index, access, qkey },
            ) => {
                if port != 1 || usize::from(pkey_index) >= PKEYS.len() {
                    return Err(format!("there is no P_Key index {pkey_index} on port {port}"));
                }
                (qp.pkey_index, qp.access, qp.qkey) = (pkey_index, access, qkey);
                qp.state = QpState::Init;
            }
            (QpState::Init, Transition::Rtr(peer)) => {
                if qp.setup.kind != QpKind::Ud {
                    let peer = peer.ok_or("a connected queue pair needs a peer")?;
                    check_path(&peer.path)?;
                    check_fetches(peer.max_dest_rd_atomic)?;
                    qp.peer = Some(peer);
                    qp.responder = Responder::new(peer.psn, qp.mtu(), peer.max_dest_rd_atomic);
                }
                qp.state = QpState::Rtr;
            }
            (QpState::Rtr | QpState::SendError, Transition::Rts { psn, retry, max_rd_atomic }) => {
                check_fetches(max_rd_atomic)?;
                qp.requester = Requester::new(psn, retry, max_rd_atomic);
                qp.state = QpState::Rts;
            }
            (state, _) => return Err(format!("that transition is not allowed from {state:?}")),
        }
        Ok(())
    }

    pub fn post_send(&mut self, id: Id, mut work: SendWork) -> Result<(), c_int> {
        let qp = &mut self.qps[id];
        if matches!(qp.state, QpState::Reset | QpState::Init | QpState::Rtr) {
            return Err(libc::EINVAL);
        }
        if qp.sends_posted - qp.sends_freed == qp.setup.capacity.send_depth.into() {
            return Err(libc::ENOMEM);
        }
        work.serial = qp.sends_posted;
        qp.sends_posted += 1;
        if qp.state != QpState::Rts {
            self.complete_send(id, &work, status::FLUSHED);
            return Ok(());
        }
        // One that fails takes a turn on the link, where it fails in its place in the queue.
        let done = matches!(work.operation, Operation::Window(change)
            if self.memory.change_window(qp, change).is_ok());
        let shape = Shape {
            packets: if done { 0 } else { work.len.div_ceil(qp.mtu()).max(1) },
            fetches: matches!(work.operation, Operation::Read(_) | Operation::Atomic(..)),
            fence: work.flags & send_flag::FENCE != 0,
        };
        qp.requester.push(work, shape);
        match done {
            true => self.settle(id),
            false => self.get_in_line(id),
        }
        Ok(())
    }

    pub fn post_recv(&mut self, id: Id, work: RecvWork) -> Result<(), c_int> {
        let qp = &mut self.qps[id];
        if qp.state == QpState::Reset || qp.setup.srq.is_some() {
            return Err(libc::EINVAL);
        }
        qp.receives.push(work)?;
        if qp.state == QpState::Error {
            self.flush_receives(id);
        }
        Ok(())
    }

    pub fn complete_send(&mut self, id: Id, work: &SendWork, status: u32) {
        let mut completion = Wc { wr_id: work.wr_id, status, qp_num: id, ..Wc::default() };
        if status == status::SUCCESS {
            if work.flags & send_flag::SIGNALED == 0 {
                return;
            }
            completion.byte_len = work.len as u32;
            completion.opcode = match work.operation {
                Operation::Send | Operation::Datagram { .. } => wc_opcode::SEND,
                Operation::Write(_) => wc_opcode::WRITE,
                Operation::Read(_) => wc_opcode::READ,
                Operation::Atomic(_, Atomic::CompareSwap { .. }) => wc_opcode::COMPARE_SWAP,
                Operation::Atomic(_, Atomic::FetchAdd(_)) => wc_opcode::FETCH_ADD,
                Operation::Window(WindowWork::Bind { .. }) => wc_opcode::BIND,
                Operation::Window(WindowWork::Invalidate(_)) => wc_opcode::INVALIDATE,
            };
        }
        self.complete(self.qps[id].setup.send_cq, completion, Slot::Send(work.serial), false);
    }

    /// Completes a receive with an error.
    pub fn fail_receive(&mut self, id: Id, work: &RecvWork, status: u32) {
        let completion = Wc { wr_id: work.wr_id, status, qp_num: id, ..Wc::default() };
        let qp = &self.qps[id];
        self.complete(qp.setup.recv_cq, completion, qp.recv_slot(), false);
    }

    /// Enters the error state. Replies that are owed still go out.
    pub fn fail_qp(&mut self, id: Id) {
        let qp = &mut self.qps[id];
        if std::mem::replace(&mut qp.state, QpState::Error) == QpState::Error {
            return;
        }
        let (lid, shared) = (qp.lid, qp.setup.srq.is_some());
        self.flush_sends(id);
        self.flush_receives(id);
        if shared {
            self.raise(lid, Event::LastWqeReached(id));
        }
    }

    pub fn flush_sends(&mut self, id: Id) {
        for work in self.qps[id].requester.drain() {
            self.complete_send(id, &work, status::FLUSHED);
        }
    }

    fn flush_receives(&mut self, id: Id) {
        let qp = &mut self.qps[id];
        for work in qp.filling.take().into_iter().chain(std::mem::take(&mut qp.receives.posted)) {
            self.fail_receive(id, &work, status::FLUSHED);
        }
    }

    fn reset_qp(&mut self, id: Id) {
        let qp = &mut self.qps[id];
        let (setup, slot) = (qp.setup, qp.recv_slot());
        if qp.filling.take().is_some() {
            self.free_slot(id, slot);
        }
        self.purge_completions(setup.send_cq, id);
        self.purge_completions(setup.recv_cq, id);
        let qp = &mut self.qps[id];
        let groups = std::mem::take(&mut qp.groups);
        *qp = Qp { id, in_line: qp.in_line, groups, ..Qp::new(qp.lid, setup) };
    }

    pub fn remove_qp(&mut self, id: Id) {
        self.reset_qp(id);
        while let Some(&group) = self.qps[id].groups.last() {
            self.leave(id, group);
        }
        self.adapters[self.qps[id].lid].held.queue_pairs -= 1;
        self.qps.remove(id);
    }

    pub fn join(&mut self, id: Id, group: (Gid, Lid)) {
        if !self.qps[id].groups.contains(&group) {
            self.qps[id].groups.push(group);
            self.groups.entry(group).or_default().push(id);
        }
    }

    /// Returns whether it was a member.
    pub fn leave(&mut self, id: Id, group: (Gid, Lid)) -> bool {
        let was_member = self.qps[id].groups.contains(&group);
        self.qps[id].groups.retain(|joined| *joined != group);
        if let Some(members) = self.groups.get_mut(&group) {
            members.retain(|member| *member != id);
            if members.is_empty() {
                self.groups.remove(&group);
            }
        }
        was_member
    }
}
