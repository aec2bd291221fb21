//! Carrying out the packets that reach a queue pair.

use std::ops::Range;

use super::{
    memory::total_len,
    packet::{Body, Packet, Part, Remote, Response},
    queues::Qp,
    responder::Arrival,
    table::Id,
    world::{World, gid},
};
use crate::{
    provider::{
        attributes::{Access, Event, GlobalRoute, QpKind, QpState},
        work::{GRH_BYTES, Wc, status, wc_flag, wc_opcode},
    },
    units::Lid,
};

/// Within a message, one packet in this many is acknowledged.
const ACK_INTERVAL: u32 = 4;

/// Why a request packet was not carried out.
#[derive(Clone, Copy)]
enum Refusal {
    NoReceive,
    Invalid,
    AccessDenied,
    ReceiveTooShort,
    ReceiveNotWritable,
}

impl World {
    /// `unplaced` is what shuffled placement has left of a write; empty stands for all of it.
    pub fn receive(&mut self, lid: Lid, packet: &Packet, unplaced: &[Range<usize>]) {
        let id = packet.destination_qp;
        let Some(qp) = self.addressee(lid, packet) else {
            self.counters.discarded += 1;
            return;
        };
        if qp.state == QpState::Rtr && qp.peer.is_some() && !qp.heard_from_peer {
            self.qps[id].heard_from_peer = true;
            self.raise(lid, Event::CommunicationEstablished(id));
        }
        match (packet.body, packet.service) {
            (Body::Response(response), _) => self.receive_response(id, packet, response),
            (_, QpKind::Rc) => self.receive_reliably(id, packet, unplaced),
            _ => self.receive_unreliably(id, packet, unplaced),
        }
    }

    /// The queue pair that is about to take this write, if nothing stands in its way.
    pub fn would_take_write(&self, lid: Lid, packet: &Packet, remote: Remote) -> Option<Id> {
        let qp = self.addressee(lid, packet)?;
        let Body::Write(part, _) = packet.body else { return None };
        let in_turn = qp.responder.classify(packet.psn) == Arrival::Expected;
        let in_turn = match qp.setup.kind {
            QpKind::Rc => in_turn,
            _ => part.first || (in_turn && qp.received.is_some()),
        };
        (in_turn && self.check_access(qp, remote, Access::REMOTE_WRITE).is_ok()).then_some(qp.id)
    }

    fn addressee(&self, lid: Lid, packet: &Packet) -> Option<&Qp> {
        let qp = self.qps.get(packet.destination_qp)?;
        let to_this_port =
            |route: GlobalRoute| route.gid == gid(lid) || !packet.path.lid.is_unicast();
        let welcome = qp.lid == lid
            && qp.setup.kind == packet.service
            && matches!(qp.state, QpState::Rtr | QpState::Rts | QpState::SendError)
            && qp.pkey_index == packet.pkey_index
            && packet.path.global.is_none_or(to_this_port)
            && match packet.body {
                Body::Datagram(_, qkey) => qkey == qp.qkey,
                _ => qp.peer.is_some_and(|peer| peer.path.lid == packet.source),
            };
        welcome.then_some(qp)
    }

    fn receive_reliably(&mut self, id: Id, packet: &Packet, unplaced: &[Range<usize>]) {
        let responder = &mut self.qps[id].responder;
        match (responder.classify(packet.psn), packet.body) {
            (Arrival::StillGap, _) => {}
            (Arrival::Gap, _) => {
                self.counters.sequence_naks += 1;
                responder.refuse(Response::SequenceNak);
            }
            (Arrival::Duplicate, Body::Read(remote)) => {
                if self.check_access(&self.qps[id], remote, Access::REMOTE_READ).is_ok() {
                    self.qps[id].responder.repeat_read(packet.psn, remote);
                }
            }
            (Arrival::Duplicate, Body::Atomic(..)) => responder.repeat_atomic(packet.psn),
            (Arrival::Duplicate, _) => responder.acknowledge(),
            (Arrival::Expected, body) => match (self.carry_out(id, packet, unplaced), body) {
                (Err(refusal), _) => self.send_nak(id, refusal),
                (Ok(()), Body::Send(part) | Body::Write(part, _))
                    if part.last || packet.psn.is_multiple_of(ACK_INTERVAL) =>
                {
                    self.qps[id].responder.acknowledge();
                }
                _ => {}
            },
        }
        self.answer(id);
    }

    fn send_nak(&mut self, id: Id, refusal: Refusal) {
        let qp = &mut self.qps[id];
        let status = match refusal {
            Refusal::NoReceive => {
                self.counters.rnr_naks += 1;
                let timer = qp.peer.map(|peer| peer.min_rnr_timer).unwrap_or_default();
                qp.responder.refuse(Response::RnrNak(timer));
                if self.adapters[qp.lid].options.nak_after_rnr {
                    qp.responder.allow_another_nak();
                }
                return;
            }
            Refusal::Invalid | Refusal::ReceiveTooShort => status::REMOTE_INVALID_REQUEST,
            Refusal::AccessDenied => status::REMOTE_ACCESS,
            Refusal::ReceiveNotWritable => status::REMOTE_OPERATION,
        };
        qp.responder.refuse(Response::FatalNak(status));
        self.report_and_fail(id, refusal);
    }

    fn receive_unreliably(&mut self, id: Id, packet: &Packet, unplaced: &[Range<usize>]) {
        let qp = &mut self.qps[id];
        let first = matches!(packet.body, Body::Send(part) | Body::Write(part, _) if part.first);
        if first || qp.responder.classify(packet.psn) != Arrival::Expected {
            qp.received = None;
        }
        match self.carry_out(id, packet, unplaced) {
            Ok(()) => {}
            Err(refusal @ (Refusal::ReceiveTooShort | Refusal::ReceiveNotWritable)) => {
                self.report_and_fail(id, refusal);
            }
            Err(_) => {
                self.qps[id].received = None;
                self.counters.discarded += 1;
            }
        }
    }

    /// The fault goes into the receive's completion if it lies there, and else into an event.
    fn report_and_fail(&mut self, id: Id, refusal: Refusal) {
        let lid = self.qps[id].lid;
        let mut fail_receive = |status| {
            if let Some(work) = self.qps[id].filling.take() {
                self.fail_receive(id, &work, status);
            }
        };
        match refusal {
            Refusal::ReceiveTooShort => fail_receive(status::LOCAL_LENGTH),
            Refusal::ReceiveNotWritable => fail_receive(status::LOCAL_PROTECTION),
            Refusal::AccessDenied => self.raise(lid, Event::QpAccessViolation(id)),
            _ => self.raise(lid, Event::QpInvalidRequest(id)),
        }
        self.fail_qp(id);
    }

    fn carry_out(
        &mut self,
        id: Id,
        packet: &Packet,
        unplaced: &[Range<usize>],
    ) -> Result<(), Refusal> {
        let qp = &self.qps[id];
        match packet.body {
            Body::Datagram(part, _) => {
                if self.random.chance(self.adapters[qp.lid].options.ud_errors) {
                    return self.claim_receive(id).and(Err(Refusal::ReceiveTooShort));
                }
                self.fill_receive(id, GRH_BYTES as u64, &packet.data)?;
                if let Some(header) = packet.route_header(gid(packet.source)) {
                    self.fill_receive(id, 0, &header)?;
                }
                self.end_packet(id, packet, part, GRH_BYTES as u64);
            }
            Body::Send(part) => {
                let offset = offset_in_message(qp, packet, part)?;
                self.fill_receive(id, offset, &packet.data)?;
                self.end_packet(id, packet, part, offset);
            }
            Body::Write(part, remote) => {
                let offset = offset_in_message(qp, packet, part)?;
                self.check_access(qp, remote, Access::REMOTE_WRITE)?;
                if part.immediate.is_some() {
                    self.claim_receive(id)?;
                }
                let whole = 0..packet.data.len();
                for piece in unplaced.iter().chain(unplaced.is_empty().then_some(&whole)) {
                    let (target, data) =
                        (remote.skip(piece.start as u64), &packet.data[piece.clone()]);
                    self.memory
                        .seen_by(&self.qps[id])
                        .write(target, data)
                        .or(Err(Refusal::AccessDenied))?;
                }
                self.end_packet(id, packet, part, offset);
            }
            Body::Read(remote) if qp.responder.can_fetch() => {
                self.check_access(qp, remote, Access::REMOTE_READ)?;
                self.qps[id].responder.accept_read(packet.psn, remote);
            }
            Body::Atomic(remote, atomic) if remote.address.is_multiple_of(8) => {
                self.check_access(qp, remote, Access::REMOTE_ATOMIC)?;
                let memory = self.memory.seen_by(qp);
                let before = memory.atomic(remote, atomic).or(Err(Refusal::AccessDenied))?;
                self.qps[id].responder.accept_atomic(packet.psn, before);
            }
            _ => return Err(Refusal::Invalid),
        }
        Ok(())
    }

    fn check_access(&self, qp: &Qp, remote: Remote, access: Access) -> Result<(), Refusal> {
        if !qp.access.contains(access) {
            return Err(Refusal::Invalid);
        }
        let allowed = self.memory.seen_by(qp).allows(remote, access);
        allowed.then_some(()).ok_or(Refusal::AccessDenied)
    }

    /// Makes sure that the current message has a receive.
    fn claim_receive(&mut self, id: Id) -> Result<(), Refusal> {
        let qp = &mut self.qps[id];
        if qp.filling.is_some() {
            return Ok(());
        }
        let Some(shared) = qp.setup.srq else {
            qp.filling = Some(qp.receives.posted.pop_front().ok_or(Refusal::NoReceive)?);
            return Ok(());
        };
        let (srq, lid) = (&mut self.srqs[shared], qp.lid);
        qp.filling = Some(srq.queue.posted.pop_front().ok_or(Refusal::NoReceive)?);
        if srq.queue.posted.len() < srq.limit as usize {
            srq.limit = 0;
            self.raise(lid, Event::SrqLimitReached(shared.into()));
        }
        Ok(())
    }

    fn fill_receive(&mut self, id: Id, offset: u64, data: &[u8]) -> Result<(), Refusal> {
        self.claim_receive(id)?;
        let qp = &self.qps[id];
        let list = qp.filling.as_ref().map_or(&[][..], |work| &work.list);
        if offset + data.len() as u64 > total_len(list) {
            return Err(Refusal::ReceiveTooShort);
        }
        let domain = qp.setup.srq.map_or(qp.setup.domain, |srq| self.srqs[srq].domain);
        self.memory.of(domain).scatter(list, offset, data).or(Err(Refusal::ReceiveNotWritable))
    }

    /// Counts a packet that was placed at `offset`, and completes the receive after the last.
    fn end_packet(&mut self, id: Id, packet: &Packet, part: Part, offset: u64) {
        let (qp, len) = (&mut self.qps[id], offset + packet.data.len() as u64);
        qp.responder.accept(packet.psn, 1);
        qp.received = (!part.last).then_some(len);
        let write = matches!(packet.body, Body::Write(..));
        let completes = part.last && (!write || part.immediate.is_some());
        let Some(work) = qp.filling.take_if(|_| completes) else { return };
        let routed = packet.service == QpKind::Ud && packet.path.global.is_some();
        let completion = Wc {
            wr_id: work.wr_id,
            opcode: if write { wc_opcode::RECV_WRITE_WITH_IMM } else { wc_opcode::RECV },
            byte_len: len as u32,
            imm_data: part.immediate.unwrap_or(0),
            qp_num: id,
            src_qp: if packet.service == QpKind::Ud { packet.source_qp } else { 0 },
            wc_flags: part.immediate.map_or(0, |_| wc_flag::WITH_IMM)
                | if routed { wc_flag::GRH } else { 0 },
            pkey_index: qp.pkey_index,
            slid: packet.source.get(),
            sl: packet.path.service_level,
            ..Wc::default()
        };
        let (cq, slot) = (qp.setup.recv_cq, qp.recv_slot());
        self.complete(cq, completion, slot, part.solicited);
    }
}

/// Also checks that the packet continues its message, and was cut at this end's MTU.
fn offset_in_message(qp: &Qp, packet: &Packet, part: Part) -> Result<u64, Refusal> {
    let len = packet.data.len() as u64;
    let well_cut = if part.last { len <= qp.mtu() } else { len == qp.mtu() };
    match qp.received {
        None if part.first && well_cut => Ok(0),
        Some(offset) if !part.first && well_cut => Ok(offset),
        _ => Err(Refusal::Invalid),
    }
}
