//! The receiving half: matching an announcement, and fetching its bytes.
//!
//! The bytes go straight into the receive. They go into a copy of ours if there is no receive and
//! the sender needs none, or if the receive has timed out: the next one then finds the message in
//! its old place, and whole.
#![allow(unsafe_code)]

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
    ops::Range,
};

use super::{
    Chooser, Watch,
    fetch::{Fetch, LONGEST_PUSH, Stage},
};
use crate::{
    Error, ErrorKind,
    transport::{
        lane::Path,
        matching::{Body, Matching},
        memory::{Registry, device_out_of_control},
        op::{self, OpId, Owner, State},
        peer::{Fault, Peer},
        rail::Rail,
        wire::{Announcement, Incoming, Match, SEGMENT, Signal, Status, Terms, Throttle, Way},
    },
    verbs::raw::{NEVER, SendWr, Sge, Time, opcode, send_flag},
};

/// What the processor reads in one turn before it lets the sender hear of it.
const ENOUGH_COPIED: usize = 128 << 10;
/// Beyond two readable messages, more are started only while fewer bytes than this are under way.
const UNDER_WAY: usize = 512 << 10;

#[derive(Default)]
pub struct Receiver {
    next_serial: u64,
    fetches: BTreeMap<u64, Fetch>,
    /// Readable messages that have somewhere to go: those that wait, and those under way.
    ready: VecDeque<u64>,
    started: Vec<u64>,
    /// An adapter's reads: the position in the send queue, the message and the length.
    reads: VecDeque<(u32, u64, usize)>,
    /// Spans the messages whose senders need no receive, and where that ended at the last tick.
    unmatched: Range<u64>,
    ripe: u64,
    /// How many have a receive.
    matched: usize,
    watch: Watch,
}

impl Receiver {
    /// How many announced messages it holds.
    pub fn len(&self) -> usize {
        self.fetches.len()
    }

    /// Whether it holds a message that it may read from its sender's memory.
    pub fn may_read(&self) -> bool {
        self.fetches.values().any(|fetch| fetch.source.is_some())
    }

    /// How many receives are in mid-transfer.
    pub fn matched(&self) -> usize {
        self.matched
    }

    /// Takes an announcement, with the receive that has matched it if there is one.
    pub fn on_announce(
        &mut self,
        peer: &mut Peer,
        matching: &mut Matching,
        packet: &Incoming<'_>,
        announcement: Announcement,
        path: Path,
        receive: Option<OpId>,
    ) {
        let Announcement { serial, source, terms, .. } = announcement;
        let status @ Status { len, .. } = announcement.status(peer.id(), packet);
        let is_pushed = terms.has(Terms::PUSHED);
        self.next_serial = serial.saturating_add(1);
        let is_eager = is_pushed && terms.has(Terms::COMMITS);
        peer.counters.count_received(if is_eager { path } else { Path::Rendezvous }, len);

        let is_hidden = receive.is_some_and(|id| matching.ops[id].owner() == Owner::TimedCall);
        let entry = (receive.is_none() || is_hidden)
            .then(|| matching.unexpected.push(status, Body::Announced { serial, kept: 0 }));
        let fetch = Fetch {
            status,
            terms,
            source: source.filter(|_| peer.lane.as_rc().is_some() && !is_pushed),
            stage: if is_pushed { Stage::Pulling } else { Stage::Announced },
            way: (is_eager && len > SEGMENT).then_some(Way::Pipeline),
            moved: 0,
            requested: 0,
            wanted: len,
            receive: None,
            entry,
            pinned: None,
            copy: None,
            is_recalled: false,
        };
        self.fetches.insert(serial, fetch);
        if receive.is_none() {
            matching.notice(status);
        }
        match receive {
            Some(id) => self.attach(peer, matching, serial, id, false),
            None if terms.has(Terms::BUFFERED) && !is_pushed => {
                let first = if self.unmatched.is_empty() { serial } else { self.unmatched.start };
                self.unmatched = first..self.next_serial;
            }
            None => {}
        }
    }

    /// Whether an announcement can be true.
    pub fn is_plausible(&self, announcement: &Announcement) -> bool {
        let Announcement { serial, len, terms, source } = *announcement;
        (self.next_serial..u64::MAX).contains(&serial)
            && (!terms.has(Terms::PUSHED) || len <= LONGEST_PUSH as u64)
            && (!terms.has(Terms::COMMITS) || source.is_none())
    }

    pub fn knows(&self, serial: u64) -> bool {
        self.fetches.contains_key(&serial)
    }

    /// Gives a message that it [knows](Receiver::knows) to a receive.
    pub fn attach(
        &mut self,
        peer: &mut Peer,
        matching: &mut Matching,
        serial: u64,
        id: OpId,
        is_claimed: bool,
    ) {
        let Some(fetch) = self.fetches.get_mut(&serial) else { return };
        let (op, len) = (&mut matching.ops[id], fetch.status.len);
        let (room, is_timed) = (op.memory().1, op.owner() == Owner::TimedCall);
        fetch.receive = Some((id, (!is_claimed).then(|| op.wanted())));
        op.status = fetch.status;
        op.enter(State::Fetching, serial);
        self.matched += 1;
        match fetch.entry {
            Some(entry) if is_timed => {
                matching.unexpected.lend(entry);
                peer.break_routine();
                // What does not fit this receive may be wanted by the next.
                let is_bounded = len <= matching.unexpected.cap() || fetch.may_be_pushed();
                if room < len && fetch.comes_once() && is_bounded {
                    fetch.keep(matching, serial);
                }
            }
            _ => fetch
                .entry
                .take()
                .into_iter()
                .for_each(|entry| _ = matching.unexpected.remove(entry)),
        }
        if fetch.copy.is_none() {
            fetch.wanted = len.min(room);
        }
        self.begin(peer, serial);
    }

    /// Asks for the bytes of a message that now has somewhere to go.
    fn begin(&mut self, peer: &mut Peer, serial: u64) {
        let fetch = self.fetches.get_mut(&serial).filter(|fetch| fetch.stage == Stage::Announced);
        match fetch {
            Some(fetch @ Fetch { source: Some(_), .. }) => {
                fetch.stage = Stage::Ready;
                self.ready.push_back(serial);
            }
            // Even nothing is pulled, so that a message that was withdrawn is never received.
            Some(fetch) => fetch.pull(peer, serial),
            None => {}
        }
    }

    /// Takes the bytes of a packet, which belong at `offset` of a message. Returns whether it is
    /// whole. Those of a pull that was replaced are dropped.
    pub fn on_piece(
        &mut self,
        matching: &mut Matching,
        serial: u64,
        offset: u64,
        packet: &Incoming<'_>,
    ) -> Result<bool, Fault> {
        let Some(fetch) = self.fetches.get_mut(&serial) else { return Ok(false) };
        let end =
            offset.checked_add(packet.len() as u64).filter(|&end| end <= fetch.status.len as u64);
        let (offset, end) = (offset as usize, end.ok_or("more data than it announced")? as usize);
        if offset > fetch.moved || fetch.requested > fetch.moved {
            return Ok(false);
        }
        if fetch.receive.is_none() && fetch.copy.is_none() {
            if !fetch.comes_once() {
                return Ok(false);
            }
            if !fetch.may_be_pushed() {
                return Err("data that was not asked for".into());
            }
            if !fetch.keep(matching, serial) {
                return Err(Fault::out_of_memory(fetch.status.len));
            }
        }
        let offset = offset.min(fetch.wanted);
        // SAFETY: the destination has `wanted` bytes, and no device is writing them.
        unsafe { packet.copy_to(fetch.destination(matching).add(offset), fetch.wanted - offset) };
        fetch.moved = fetch.moved.max(end.min(fetch.wanted));
        if fetch.stage == Stage::Announced {
            fetch.stage = Stage::Pulling;
        }
        self.watch.note_movement();
        Ok(fetch.moved == fetch.wanted)
    }

    /// Ends the transfer of a message whose bytes have all come.
    pub fn complete(
        &mut self,
        peer: &mut Peer,
        rail: &Rail,
        matching: &mut Matching,
        chooser: &mut Chooser,
        serial: u64,
    ) {
        let Some(fetch) = self.remove(serial) else { return };
        let Fetch { status, terms, way, moved, receive, entry, pinned, mut copy, .. } = fetch;
        drop(pinned);
        // SAFETY: the copy has room for the message, of which that much was written.
        copy.iter_mut().for_each(|copy| unsafe { copy.set_len(moved) });
        let is_awaited = !terms.has(Terms::COMMITS);
        let is_deferred = is_awaited && terms.has(Terms::SYNCHRONOUS) && receive.is_none();
        if is_awaited && !is_deferred {
            peer.signal(Signal::Done { serial, way });
        }
        match (receive, entry) {
            (Some((id, _)), _) => {
                if let Some(copy) = copy {
                    matching.ops[id].fill(&copy);
                    matching.unexpected.recycle(copy);
                }
                match entry {
                    Some(entry) if matching.ops[id].watch.defers() => {
                        if matching.ops[id].watch != op::Watch::Dropped {
                            matching.unexpected.keep_hidden(entry);
                        }
                        matching.ops[id].hold_place(entry);
                    }
                    Some(entry) => _ = matching.unexpected.remove(entry),
                    None => {}
                }
                matching.ops.finish_receive(id, status);
            }
            (None, Some(entry)) => {
                let body = Body::Whole(copy.unwrap_or_default(), is_deferred.then_some(serial));
                matching.unexpected.replace(entry, body);
            }
            (None, None) => {}
        }
        let way = way.filter(|_| rail.port().is_mapped());
        if let Some(signal) =
            way.and_then(|way| chooser.record(status.len, way, || rail.device().now()))
        {
            peer.signal(signal);
        }
    }

    fn remove(&mut self, serial: u64) -> Option<Fetch> {
        let fetch = self.fetches.remove(&serial)?;
        self.matched -= usize::from(fetch.receive.is_some());
        self.started.retain(|&started| started != serial);
        self.watch.note_movement();
        Some(fetch)
    }

    /// Forgets a message that its sender gave up. A receive that has got a part of it fails. One
    /// that has only matched it is returned, and wants another.
    pub fn on_withdraw(
        &mut self,
        matching: &mut Matching,
        serial: u64,
    ) -> Result<Option<(OpId, Match)>, Fault> {
        if self.fetches.get(&serial).is_some_and(|fetch| fetch.source.is_some()) {
            return Err("the withdrawal of a message that it let us read".into());
        }
        let Some(Fetch { status, entry, receive, moved, .. }) = self.remove(serial) else {
            return Ok(None);
        };
        // A claimed one stays, and fails when it is received.
        if let Some(entry) =
            entry.filter(|&it| receive.is_some() || !matching.unexpected.is_claimed(it))
        {
            matching.unexpected.remove(entry);
        }
        let receive = receive.map(|(id, wanted)| (id, wanted.filter(|_| moved == 0)));
        if let Some((id, None)) = receive {
            matching.ops.fail(id, withdrawn(status));
        }
        Ok(receive.and_then(|(id, wanted)| Some((id, wanted?))))
    }

    /// Drops a message whose sender wants it back, unless a receive or a claim has it, or it is being
    /// read. Returns whether it did.
    pub fn on_recall(&mut self, matching: &mut Matching, wanted: &Match, serial: u64) -> bool {
        let entry = match self.fetches.get_mut(&serial) {
            // It has been pulled, and its send ends with the last packet.
            Some(fetch) if fetch.terms.has(Terms::COMMITS) && fetch.copy.is_some() => None,
            Some(fetch) if fetch.receive.is_some() || fetch.requested > fetch.moved => {
                fetch.is_recalled = true;
                None
            }
            Some(fetch) => fetch.entry.filter(|&entry| !matching.unexpected.is_claimed(entry)),
            None => matching.unexpected.find_awaited(wanted, serial),
        };
        entry
            .inspect(|_| _ = self.remove(serial))
            .map(|it| matching.unexpected.remove(it))
            .is_some()
    }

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
            next = now + super::STALL;
        }
        if self.is_timed() { next } else { NEVER }
    }

    /// Copies nothing more into the receives that are in mid-transfer, which then never end.
    pub fn stop_fetching(&mut self) {
        (self.ready, self.started, self.reads) = Default::default();
        let receiving = self.fetches.values_mut().filter(|fetch| fetch.receive.is_some());
        receiving.for_each(|fetch| (fetch.stage, fetch.requested) = (Stage::Pausing, usize::MAX));
    }

    /// How far the message of a receive has come.
    pub fn moved(&self, serial: u64) -> Option<usize> {
        self.fetches.get(&serial).map(|fetch| fetch.moved)
    }

    /// Takes a message away from its receive, which has timed out, and leaves it for the next. Returns
    /// false if that cannot be done yet.
    pub fn detach(&mut self, peer: &mut Peer, matching: &mut Matching, serial: u64) -> bool {
        let Some(fetch) = self.fetches.get_mut(&serial) else { return false };
        let (Some(entry), Some((id, _))) = (fetch.entry, fetch.receive) else { return false };
        // The send ends with the part that fits this receive, so no other could have the rest.
        if fetch.terms.has(Terms::COMMITS) && fetch.wanted < fetch.status.len {
            matching.ops.fail(id, cut_off(fetch.status));
            matching.unexpected.remove(entry);
            self.remove(serial);
            return false;
        }
        // It has passed messages that are held back, and its sender cannot take it back.
        if fetch.terms.has(Terms::FOUND) {
            return fetch.go_on(peer, serial);
        }
        if fetch.copy.is_none() {
            if fetch.requested > fetch.moved {
                fetch.stage = Stage::Pausing;
                return false;
            }
            let (asked, bound) =
                (fetch.wanted, matching.ops[id].memory().1.max(matching.unexpected.cap()));
            let is_kept =
                (fetch.status.len <= bound || fetch.comes_once()) && fetch.keep(matching, serial);
            if !is_kept && fetch.comes_once() {
                return fetch.go_on(peer, serial);
            }
            if !is_kept {
                (fetch.moved, fetch.requested, fetch.pinned) = (0, 0, None);
            }
            if !is_kept || fetch.stage != Stage::Pulling || asked != fetch.wanted {
                fetch.stage = Stage::Announced;
                self.started.retain(|&started| started != serial);
            }
        }
        fetch.receive = None;
        self.matched -= 1;
        matching.unexpected.take_back(entry);
        let (status @ Status { peer: from, tag, .. }, has_copy) =
            (fetch.status, fetch.copy.is_some());
        if fetch.is_recalled && self.on_recall(matching, &Match::any(), serial) {
            peer.signal(Signal::Recalled { serial });
            return true;
        }
        if matching.admits(from, tag, Some(entry))
            && let Some(next) = matching.posted.take(&mut matching.ops, from, tag)
        {
            self.attach(peer, matching, serial, next, false);
            return true;
        }
        if has_copy {
            self.begin(peer, serial);
        }
        matching.notice(status);
        true
    }

    /// Forgets a message that goes back to its sender. Returns its length, unless reads are under way.
    pub fn give_back(&mut self, matching: &mut Matching, serial: u64) -> Option<usize> {
        let fetch = self.fetches.get_mut(&serial)?;
        if fetch.requested > fetch.moved {
            fetch.stage = Stage::Pausing;
            return None;
        }
        let Fetch { status, entry, .. } = self.remove(serial)?;
        entry.into_iter().for_each(|entry| _ = matching.unexpected.remove(entry));
        Some(status.len)
    }

    /// Messages whose sends have completed, and of which only a part has come.
    pub fn cut_short(&self) -> u64 {
        let is_cut = |it: &&Fetch| {
            it.terms.has(Terms::COMMITS) && (it.terms.has(Terms::PUSHED) || it.moved > 0)
        };
        self.fetches.values().filter(is_cut).count() as u64
    }

    /// Ends every receive, once the queue pair is gone or could not be stopped.
    pub fn fail(&mut self, matching: &mut Matching, error: &Error, is_stopped: bool) {
        for (serial, fetch) in mem::take(self).fetches {
            let Fetch { status, receive, entry, pinned, copy, .. } = fetch;
            drop(pinned);
            if fetch.requested > fetch.moved && !is_stopped {
                match (copy, receive) {
                    (None, Some((id, _))) if !matching.ops.leak_buffer(id) => {
                        device_out_of_control()
                    }
                    (copy, _) => mem::forget(copy),
                }
            }
            match (receive, entry) {
                (None, Some(entry)) => {
                    matching.unexpected.replace(entry, Body::Announced { serial, kept: 0 })
                }
                (_, entry) => {
                    entry.into_iter().for_each(|entry| _ = matching.unexpected.remove(entry))
                }
            }
            // A wildcard receive has no other way to tell which peer it lost.
            receive
                .into_iter()
                .for_each(|(id, _)| matching.ops.fail(id, error.about_message(status)));
        }
    }
}

fn cut_off(status @ Status { peer, tag, len, .. }: Status) -> Error {
    let message = format!(
        "the message from {peer} with tag {tag:#x} was discarded: its {len} bytes are more than \
         the buffer and max_unexpected hold, and time ran out"
    );
    Error::new(ErrorKind::Truncated, message).about_message(status)
}

pub fn withdrawn(status: Status) -> Error {
    let Status { peer, tag, .. } = status;
    let message = format!("{peer} gave up sending its message with tag {tag:#x}");
    Error::new(ErrorKind::Cancelled, message).about_message(status)
}
