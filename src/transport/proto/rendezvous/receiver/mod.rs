//! The receiving half: matching an announcement, and fetching its bytes.
//!
//! The bytes go straight into the receive. They go into a copy of ours if there is no receive and
//! the sender needs none, or if the receive has timed out: the next one then finds the message in
//! its old place, and whole.
#![allow(unsafe_code)]

mod fetching;
mod undoing;

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
};

pub use self::undoing::withdrawn;
use super::{
    Chooser, Watch,
    fetch::{Fetch, LONGEST_PUSH, Stage},
};
use crate::transport::{
    lane::Path,
    matching::{Body, Matching},
    op::{self, OpId, Owner, State},
    peer::{Fault, Peer},
    rail::Rail,
    wire::{Announcement, Incoming, SEGMENT, Signal, Status, Terms, Way},
};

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
        if let (None, Some(entry)) = (receive, entry) {
            matching.notice(entry);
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
                let (cap, held) = (matching.unexpected.cap(), matching.unexpected.bytes());
                let is_bounded = match fetch.comes_once() {
                    true => len <= cap || fetch.may_be_pushed(),
                    // A receive without room is one that discards on purpose.
                    false => room != 0 && len <= cap.saturating_sub(held),
                };
                if room < len && is_bounded {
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
                copy.iter().for_each(|copy| matching.ops[id].fill(copy));
                match entry {
                    Some(entry) if matching.ops[id].watch.defers() => {
                        if matching.ops[id].watch != op::Watch::Dropped {
                            matching.unexpected.keep_hidden(entry);
                        }
                        // Its buffer cannot give back what did not fit.
                        if let Some(whole) =
                            copy.take_if(|_| status.len > matching.ops[id].memory().1)
                        {
                            matching.unexpected.replace(entry, Body::Whole(whole, None));
                        }
                        matching.ops[id].hold_place(entry);
                    }
                    Some(entry) => _ = matching.unexpected.remove(entry),
                    None => {}
                }
                copy.into_iter().for_each(|copy| matching.unexpected.recycle(copy));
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

    /// How far the message of a receive has come.
    pub fn moved(&self, serial: u64) -> Option<usize> {
        self.fetches.get(&serial).map(|fetch| fetch.moved)
    }
}
