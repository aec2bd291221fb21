//! Which messages move now, and whether by a read or a pull.

use std::mem;

use super::Receiver;
use crate::{
    transport::{
        matching::Matching,
        memory::Registry,
        peer::Peer,
        proto::rendezvous::{Chooser, STALL, fetch::Stage},
        rail::Rail,
        wire::{SEGMENT, Terms, Throttle, Way},
    },
    verbs::raw::{NEVER, SendWr, Sge, Time, opcode, send_flag},
};

/// What the processor reads in one turn before it lets the sender hear of it.
const ENOUGH_COPIED: usize = 128 << 10;
/// Beyond two readable messages, more are started only while fewer bytes than this are under way.
const UNDER_WAY: usize = 512 << 10;

impl Receiver {
    /// Starts and advances transfers. Returns whether it could go on at once.
    pub fn advance(
        &mut self,
        peer: &mut Peer,
        rail: &Rail,
        matching: &mut Matching,
        registry: &Registry,
        chooser: &mut Chooser,
    ) -> bool {
        while let Some(lane) = peer.lane.as_rc()
            && let Some((_, serial, len)) =
                self.reads.pop_front_if(|it| lane.queue().has_succeeded(it.0))
        {
            self.on_read(peer, rail, matching, chooser, serial, len);
        }
        let mut copied = 0;
        while copied < ENOUGH_COPIED {
            self.start_ready(peer, rail, matching, registry, chooser);
            let can_read =
                |serial: &&u64| self.fetches[*serial].next_read(matching, rail).is_some();
            let Some(&serial) = self.started.iter().find(can_read) else { return false };
            match self.read(peer, rail, matching, serial) {
                Some(len) if rail.port().is_mapped() => {
                    copied += len.max(SEGMENT);
                    self.on_read(peer, rail, matching, chooser, serial, len);
                }
                Some(_) => {}
                None if rail.port().is_mapped() => {}
                None => return false,
            }
        }
        !self.started.is_empty() || !self.ready.is_empty()
    }

    fn start_ready(
        &mut self,
        peer: &mut Peer,
        rail: &Rail,
        matching: &mut Matching,
        registry: &Registry,
        chooser: &Chooser,
    ) {
        while let Some(&serial) = self.ready.front() {
            let left = |serial| self.fetches[serial].wanted - self.fetches[serial].moved;
            if self.started.len() >= 2
                && self.started.iter().map(left).fold(0, usize::saturating_add) >= UNDER_WAY
                || self.started.len() == UNDER_WAY / SEGMENT
            {
                return;
            }
            self.ready.pop_front();
            let fetch = self.fetches.get_mut(&serial).filter(|fetch| fetch.stage == Stage::Ready);
            let Some(fetch) = fetch else { continue };
            if rail.port().is_mapped() && !fetch.terms.has(Terms::REGISTERED) {
                fetch.way = Some(chooser.way(fetch.status.len));
            }
            let threshold = rail.device().settings().register_threshold();
            if fetch.way == Some(Way::Pipeline)
                || !fetch.start_reading(matching, rail, registry, threshold)
            {
                fetch.pull(peer, serial);
            }
            self.started.push(serial);
            self.watch.note_movement();
        }
    }

    /// Reads the next part of a message, or posts its read. Returns its length.
    fn read(
        &mut self,
        peer: &mut Peer,
        rail: &Rail,
        matching: &Matching,
        serial: u64,
    ) -> Option<usize> {
        let fetch = self.fetches.get_mut(&serial)?;
        let (from, len, lkey) = fetch.next_read(matching, rail)?;
        let offset = fetch.requested.max(fetch.moved);
        let to = fetch.destination(matching).wrapping_add(offset);
        let queue = peer.lane.rc().map(|lane| lane.queue_mut());
        if rail.port().is_mapped() {
            // SAFETY: the range lies within the destination.
            if len != 0 && !queue.is_some_and(|queue| unsafe { queue.qp().read_now(from, to, len) })
            {
                fetch.pull(peer, serial);
                return None;
            }
            return Some(len);
        }
        let queue = queue.filter(|queue| queue.has_room_for(1))?;
        let mut wr = SendWr::new(opcode::READ);
        wr.target.rdma = from;
        let local = Sge { addr: to.expose_provenance() as u64, length: len as u32, lkey };
        // SAFETY: the destination stays until its reads are complete or the queue pair is destroyed.
        unsafe { queue.post_one(wr, local, send_flag::SIGNALED) };
        self.reads.push_back((queue.position(), serial, len));
        fetch.requested = offset + len;
        Some(len)
    }

    fn on_read(
        &mut self,
        peer: &mut Peer,
        rail: &Rail,
        matching: &mut Matching,
        chooser: &mut Chooser,
        serial: u64,
        len: usize,
    ) {
        let Some(fetch) = self.fetches.get_mut(&serial) else { return };
        fetch.moved += len;
        self.watch.note_movement();
        if fetch.moved == fetch.wanted {
            peer.counters.zero_copy_receives += u64::from(fetch.copy.is_none() && len != 0);
            self.complete(peer, rail, matching, chooser, serial);
        }
    }

    pub fn is_timed(&self) -> bool {
        !self.started.is_empty() || !self.unmatched.is_empty()
    }

    /// Reads what a computing sender does not give, and takes in what needs no receive. Returns when
    /// to call again.
    pub fn tick(
        &mut self,
        peer: &mut Peer,
        rail: &Rail,
        matching: &mut Matching,
        registry: &Registry,
        own_throttle: Throttle,
        now: Time,
    ) -> Time {
        let (has_stalled, mut next) = self.watch.tick(now);
        for serial in self.started.iter().filter(|_| has_stalled) {
            if let Some(fetch) =
                self.fetches.get_mut(serial).filter(|it| it.stage == Stage::Pulling)
            {
                fetch.start_reading(matching, rail, registry, 0);
            }
        }
        // A receive is often about to be posted, so each waits for one whole tick.
        let ripe = mem::replace(&mut self.ripe, self.unmatched.end).max(self.unmatched.start);
        while let Some((&serial, fetch)) = self.fetches.range_mut(self.unmatched.start..ripe).next()
        {
            let room = matching.unexpected.cap().saturating_sub(matching.unexpected.bytes());
            if fetch.stage == Stage::Announced && fetch.terms.has(Terms::BUFFERED) {
                let has_room = own_throttle == Throttle::Off && fetch.status.len <= room;
                if !has_room || !fetch.keep(matching, serial) {
                    return next;
                }
                self.begin(peer, serial);
            }
            self.unmatched.start = serial + 1;
        }
        self.unmatched.start = ripe;
        if !self.unmatched.is_empty() {
            next = now + STALL;
        }
        if self.is_timed() { next } else { NEVER }
    }
}
