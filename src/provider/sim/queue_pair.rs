//! A queue pair's transitions, posting and flushing.

use std::ffi::c_int;

use super::{
    packet::Atomic,
    queues::{Operation, Qp, RecvWork, SendWork, Slot, WindowWork},
    requester::{Requester, Shape},
    responder::{MAX_FETCHES, Responder},
    table::Id,
    world::World,
};
use crate::{
    provider::{
        attributes::{Event, Path, QpKind, QpState, Transition},
        work::{Wc, send_flag, status, wc_opcode},
    },
    units::{Gid, Lid},
};

/// The default partition, and one more to try isolation with.
pub(super) const PKEYS: [u16; 2] = [0xffff, 0x8001];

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
