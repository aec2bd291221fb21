//! Cutting requests and replies into packets, and completing sends.

use super::{
    agenda::Happening,
    memory::{Denied, View},
    packet::{Body, Packet, Part, Response},
    queues::{Operation, Payload, Qp, SendWork},
    requester::Turn,
    responder::Reply,
    table::Id,
    world::World,
};
use crate::{
    provider::{
        attributes::{Event, QpKind, QpState},
        work::{send_flag, status},
    },
    units::Lid,
};

/// A Q_Key with this bit stands for the sending queue pair's own.
const OWN_QKEY: u32 = 1 << 31;

impl World {
    /// Lets a queue pair take its turn on the link, if it has something to transmit.
    pub fn get_in_line(&mut self, id: Id) {
        let qp = &mut self.qps[id];
        if !qp.in_line && (qp.responder.peek().is_some() || qp.requester.turn().is_some()) {
            qp.in_line = true;
            let lid = qp.lid;
            self.adapters[lid].senders.push_back(id);
            self.schedule_transmit(lid);
        }
    }

    fn schedule_transmit(&mut self, lid: Lid) {
        let adapter = &mut self.adapters[lid];
        if !adapter.transmit_scheduled && !adapter.senders.is_empty() {
            adapter.transmit_scheduled = true;
            self.agenda.schedule(adapter.link_free_at, Happening::Transmit(lid));
        }
    }

    pub fn transmit(&mut self, lid: Lid) {
        let Some(adapter) = self.adapters.get_mut(lid) else { return };
        adapter.transmit_scheduled = false;
        if let Some(id) = adapter.senders.pop_front()
            && let Some(qp) = self.qps.get_mut(id)
        {
            qp.in_line = false;
            match qp.responder.peek() {
                Some(_) => self.transmit_reply(id),
                None => self.transmit_request(id),
            }
            self.settle(id);
        }
        self.schedule_transmit(lid);
    }

    fn transmit_request(&mut self, id: Id) {
        let qp = &mut self.qps[id];
        let Some(turn) = qp.requester.turn() else { return };
        let max_message = self.adapters[qp.lid].options.max_message.into();
        match build(id, qp, &turn, self.memory.seen_by(qp), max_message) {
            Ok(packet) => {
                let again = u64::from(qp.requester.transmitted(self.agenda.now));
                self.counters.retransmitted += again;
                self.adapters[qp.lid].tally.retransmitted += again;
                if qp.setup.kind != QpKind::Rc {
                    qp.requester.assume_delivered();
                }
                self.launch(packet);
            }
            Err(status) => qp.requester.cannot_transmit(status),
        }
    }

    /// Sends what needs no memory at once, so that closing after a receive loses no ACK.
    pub fn answer(&mut self, id: Id) {
        while let Some(Reply::Plain(_) | Reply::Atomic(_)) = self.qps[id].responder.peek() {
            self.transmit_reply(id);
        }
        self.get_in_line(id);
    }

    fn transmit_reply(&mut self, id: Id) {
        let qp = &mut self.qps[id];
        let Some((psn, reply)) = qp.responder.pop() else { return };
        let (response, data) = match reply {
            Reply::Plain(response) => (response, Vec::new()),
            Reply::Atomic(before) => (Response::Data, before.to_ne_bytes().into()),
            Reply::Read { remote, repeated } => {
                match self.memory.seen_by(qp).read(remote) {
                    Ok(data) => (Response::Data, data),
                    // A late copy of a read can outlive the read and its region.
                    Err(Denied) if repeated => return,
                    Err(Denied) => {
                        qp.responder.forget_replies();
                        let lid = qp.lid;
                        self.raise(lid, Event::QpAccessViolation(id));
                        self.fail_qp(id);
                        (Response::FatalNak(status::REMOTE_ACCESS), Vec::new())
                    }
                }
            }
        };
        if let Some(packet) = to_peer(id, &self.qps[id], psn, Body::Response(response), data) {
            self.launch(packet);
        }
    }

    pub fn receive_response(&mut self, id: Id, packet: &Packet, response: Response) {
        let qp = &mut self.qps[id];
        let nak = matches!(response, Response::SequenceNak | Response::RnrNak(_));
        self.adapters[qp.lid].tally.naks_received += u64::from(nak);
        let (memory, mtu) = (self.memory.seen_by(qp), qp.mtu());
        qp.requester.on_response(self.agenda.now, packet.psn, response, |turn| {
            let offset = turn.index * mtu;
            match &turn.work.payload {
                Payload::List(list)
                    if packet.data.len() as u64 == mtu.min(turn.work.len - offset) =>
                {
                    memory.scatter(list, offset, &packet.data).or(Err(status::LOCAL_PROTECTION))
                }
                _ => Err(status::BAD_RESPONSE),
            }
        });
        self.settle(id);
    }

    pub fn qp_timer(&mut self, id: Id) {
        if let Some(qp) = self.qps.get_mut(id) {
            qp.timer.fired(self.agenda.now);
            let overdue = u64::from(qp.requester.on_timer(self.agenda.now));
            self.counters.ack_timeouts += overdue;
            self.adapters[qp.lid].tally.ack_timeouts += overdue;
            self.settle(id);
        }
    }

    /// Acts on whatever the requester has just decided.
    pub fn settle(&mut self, id: Id) {
        while let Some((work, status)) = self.qps[id].requester.pop_finished() {
            self.complete_send(id, &work, status);
            let qp = &mut self.qps[id];
            match (status, qp.setup.kind) {
                (status::SUCCESS, _) => {}
                (_, QpKind::Rc) => self.fail_qp(id),
                _ => {
                    qp.state = QpState::SendError;
                    self.flush_sends(id);
                }
            }
        }
        let qp = &mut self.qps[id];
        qp.timer.set(&mut self.agenda, qp.requester.deadline(), Happening::QpTimer(id));
        self.get_in_line(id);
    }
}

/// Reads the sender's memory, which happens anew for every retransmission.
fn build(
    id: Id,
    qp: &Qp,
    turn: &Turn<'_, SendWork>,
    memory: View<'_>,
    max_message: u64,
) -> Result<Packet, u32> {
    let (work, mtu) = (turn.work, qp.mtu());
    let allowed = match work.operation {
        Operation::Datagram { .. } => 0..=mtu,
        Operation::Atomic(..) => 8..=8,
        _ => 0..=max_message,
    };
    if !allowed.contains(&work.len) {
        return Err(status::LOCAL_LENGTH);
    }
    let offset = turn.index * mtu;
    let len = mtu.min(work.len - offset);
    let last = offset + len == work.len;
    let part = Part {
        first: offset == 0,
        last,
        solicited: work.flags & send_flag::SOLICITED != 0,
        immediate: work.immediate.filter(|_| last),
    };
    let data = match (&work.payload, work.operation) {
        (_, Operation::Read(_) | Operation::Atomic(..)) => Vec::new(),
        (Payload::Inline(bytes), _) => bytes[offset as usize..][..len as usize].into(),
        (Payload::List(list), _) => {
            memory.gather(list, offset, len).or(Err(status::LOCAL_PROTECTION))?
        }
    };
    let body = match work.operation {
        Operation::Send => Body::Send(part),
        Operation::Write(remote) => Body::Write(part, remote.skip(offset)),
        Operation::Read(remote) => Body::Read(remote.skip(offset)),
        Operation::Atomic(remote, atomic) => Body::Atomic(remote, atomic),
        Operation::Window(_) => return Err(status::WINDOW_BIND),
        Operation::Datagram { path, qp: destination_qp, qkey } => {
            return Ok(Packet {
                source: qp.lid,
                source_qp: id,
                path,
                destination_qp,
                service: QpKind::Ud,
                pkey_index: qp.pkey_index,
                psn: turn.psn,
                body: Body::Datagram(part, if qkey & OWN_QKEY == 0 { qkey } else { qp.qkey }),
                data,
            });
        }
    };
    to_peer(id, qp, turn.psn, body, data).ok_or(status::LOCAL_OPERATION)
}

fn to_peer(id: Id, qp: &Qp, psn: u32, body: Body, data: Vec<u8>) -> Option<Packet> {
    let peer = qp.peer?;
    Some(Packet {
        source: qp.lid,
        source_qp: id,
        path: peer.path,
        destination_qp: peer.number,
        service: qp.setup.kind,
        pkey_index: qp.pkey_index,
        psn,
        body,
        data,
    })
}
