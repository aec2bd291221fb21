//! Between two adapters: rates, delay, faults, and the receiver's buffer.

use super::{
    agenda::{Happening, Nanos, SHORTEST_STEP},
    packet::{Body, PSN_MASK, Packet},
    world::{Stage, World},
};
use crate::{
    provider::{attributes::Access, work::MULTICAST_QPN},
    units::Lid,
};

/// 100 Gb/s.
const LINK_BYTES_PER_SECOND: u64 = 12_500_000_000;
/// A reordered packet or a copy is late by up to this, plus the fabric's delay.
const LONGEST_HOLD: Nanos = 2_000;
/// Shuffled placement cuts a packet into this many pieces.
const PIECES: usize = 4;

fn time_for(bytes: u64, rate: u64) -> Nanos {
    (bytes * 1_000_000_000).div_ceil(rate)
}

impl World {
    /// Sends a packet as soon as its adapter's link is free.
    pub fn launch(&mut self, packet: Packet) {
        self.last_activity = self.agenda.now;
        let adapter = &mut self.adapters[packet.source];
        let start = adapter.link_free_at.max(self.agenda.now);
        adapter.link_free_at = start + time_for(packet.wire_bytes(), LINK_BYTES_PER_SECOND);
        let (arrival, link_up) = (adapter.link_free_at + self.options.delay, adapter.link_up);
        if !link_up {
            self.counters.sent += 1;
            self.counters.unreachable += 1;
        } else if let Some(members) = self.multicast_members(&packet) {
            for (lid, destination_qp) in members {
                self.carry(arrival, lid, Box::new(Packet { destination_qp, ..packet.clone() }));
            }
        } else {
            self.carry(arrival, packet.path.lid, Box::new(packet));
        }
    }

    fn multicast_members(&self, packet: &Packet) -> Option<Vec<(Lid, u32)>> {
        if packet.destination_qp != MULTICAST_QPN {
            return None;
        }
        let members = self.groups.get(&(packet.path.global?.gid, packet.path.lid))?;
        Some(members.iter().map(|&qp| (self.qps[qp].lid, qp)).collect())
    }

    fn carry(&mut self, mut arrival: Nanos, to: Lid, packet: Box<Packet>) {
        self.counters.sent += 1;
        if self.random.chance(self.options.loss) {
            self.counters.lost += 1;
            return;
        }
        if self.random.chance(self.options.duplicate) {
            self.counters.duplicated += 1;
            let late = arrival + self.hold();
            self.agenda.schedule(late, Happening::Arrive(to, packet.clone()));
        }
        if self.random.chance(self.options.reorder) {
            self.counters.reordered += 1;
            arrival += self.hold();
        }
        self.agenda.schedule(arrival, Happening::Arrive(to, packet));
    }

    fn hold(&mut self) -> Nanos {
        1 + self.random.below(LONGEST_HOLD + self.options.delay)
    }

    pub fn arrive(&mut self, lid: Lid, packet: Box<Packet>) {
        let Some(adapter) = self.adapters.get_mut(lid).filter(|adapter| adapter.link_up) else {
            self.counters.unreachable += 1;
            return;
        };
        let (inbox, bytes) = (&mut adapter.inbox, packet.wire_bytes());
        let idle = inbox.packets.is_empty();
        if !idle && inbox.bytes + bytes > adapter.options.rx_buffer {
            self.counters.overflowed += 1;
            adapter.tally.overflowed += 1;
            return;
        }
        inbox.bytes += bytes;
        inbox.packets.push_back((packet, Stage::Arrived));
        match adapter.options.rx_rate {
            None if idle => self.process(lid),
            _ if idle => self.schedule_processing(lid),
            _ => {}
        }
    }

    pub fn process(&mut self, lid: Lid) {
        self.last_activity = self.agenda.now;
        let oldest = self.adapters.get_mut(lid).and_then(|it| it.inbox.packets.pop_front());
        let Some((packet, mut stage)) = oldest else { return };
        // No pause is shorter than the step of a poll, so that a reader sees each state.
        let mut pause = self.let_overtake(lid, &packet, &mut stage);
        if pause.is_none() && stage != Stage::Placed && self.place_one_piece(lid, &packet) {
            pause = Some(SHORTEST_STEP);
        }
        if let Some(pause) = pause {
            self.adapters[lid].inbox.packets.push_front((packet, stage));
            return self.agenda.schedule(self.agenda.now + pause, Happening::Process(lid));
        }
        let inbox = &mut self.adapters[lid].inbox;
        inbox.bytes -= packet.wire_bytes();
        let mut unplaced = std::mem::take(&mut inbox.unplaced);
        unplaced.sort_by_key(|piece| piece.start);
        if stage == Stage::Placed {
            unplaced.push(0..0);
        }
        self.counters.delivered += 1;
        self.receive(lid, &packet, &unplaced);
        self.schedule_processing(lid);
    }

    fn schedule_processing(&mut self, lid: Lid) {
        let adapter = &self.adapters[lid];
        if let Some((packet, _)) = adapter.inbox.packets.front() {
            let rate = adapter.options.rx_rate.unwrap_or(u64::MAX);
            let done = self.agenda.now + time_for(packet.wire_bytes(), rate);
            self.agenda.schedule(done, Happening::Process(lid));
        }
    }

    /// Holds back the end of every other write, and stores what has arrived of the next meanwhile.
    /// Packets are still accepted in turn, so acknowledgements and completions keep their order.
    fn let_overtake(&mut self, lid: Lid, packet: &Packet, stage: &mut Stage) -> Option<Nanos> {
        let Body::Write(part, remote) = packet.body else { return None };
        if !self.adapters[lid].options.adaptive || !part.last || part.immediate.is_some() {
            return None;
        }
        let qp = self.would_take_write(lid, packet, remote)?;
        match *stage {
            Stage::Arrived if self.random.chance(0.5) => {
                *stage = Stage::Held;
                return Some(SHORTEST_STEP + self.hold());
            }
            Stage::Held => *stage = Stage::Due,
            Stage::Arrived => {
                *stage = Stage::Due;
                return None;
            }
            Stage::Due | Stage::Placed => return None,
        }
        let memory = self.memory.seen_by(&self.qps[qp]);
        let behind = self.adapters[lid].inbox.packets.iter_mut();
        let behind = behind.filter(|(it, _)| it.destination_qp == qp && it.source == packet.source);
        let requests = behind.filter(|(it, _)| !matches!(it.body, Body::Response(_)));
        for ((next, stage), psn) in requests.zip(packet.psn + 1..) {
            let Body::Write(part, remote) = next.body else { break };
            let may_write = memory.allows(remote, Access::REMOTE_WRITE);
            if next.psn != psn & PSN_MASK || !may_write || memory.write(remote, &next.data).is_err()
            {
                break;
            }
            *stage = Stage::Placed;
            if part.last {
                break;
            }
        }
        Some(SHORTEST_STEP)
    }

    /// Stores part of a write ahead of the rest, if placement is out of order here. The final
    /// piece is left for [`World::receive`], so that no acknowledgement or completion is early.
    fn place_one_piece(&mut self, lid: Lid, packet: &Packet) -> bool {
        let Body::Write(_, remote) = packet.body else { return false };
        let Some(qp) = self.would_take_write(lid, packet, remote) else { return false };
        let (memory, adapter) = (self.memory.seen_by(&self.qps[qp]), &mut self.adapters[lid]);
        let (unplaced, len) = (&mut adapter.inbox.unplaced, packet.data.len());
        let shuffled = adapter.options.shuffled || memory.allows(remote, Access::RELAXED_ORDERING);
        if shuffled && unplaced.is_empty() {
            let pieces = (0..PIECES).map(|piece| len * piece / PIECES..len * (piece + 1) / PIECES);
            unplaced.extend(pieces.filter(|piece| !piece.is_empty()));
            self.random.shuffle(unplaced);
        }
        if unplaced.len() < 2 {
            return false;
        }
        let piece = unplaced.swap_remove(0);
        memory.write(remote.skip(piece.start as u64), &packet.data[piece]).is_ok()
    }
}
