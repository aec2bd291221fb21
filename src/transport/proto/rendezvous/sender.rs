//! The sending half: announcing a message, and giving its bytes to a pull.
#![allow(unsafe_code)]

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
};

use super::{
    Chooser, Watch,
    source::{Source, Windows},
};
use crate::{
    Error,
    transport::{
        lane::{Doorbell, Path},
        memory::Registry,
        op::{OpId, Operations, Owner, State, cancelled},
        peer::Peer,
        rail::Rail,
        wire::{Announcement, Mode, Outgoing, SEGMENT, Signal, Terms, Throttle, Violation, Way},
    },
    verbs::raw::{NEVER, Time},
};

#[derive(Default)]
pub struct Sender {
    next_serial: u64,
    sends: BTreeMap<u64, Send>,
    /// Those with bytes to give, oldest first.
    streams: VecDeque<u64>,
    /// Those that need no matching receive, and may be pushed if nobody comes for them.
    offers: VecDeque<u64>,
    windows: Windows,
    watch: Watch,
    is_stopped: bool,
}

struct Send {
    op: OpId,
    /// Lets the receiver read it.
    source: Option<Source>,
    /// It ends with its last packet.
    commits: bool,
    /// What is left of a push or a pull.
    stream: Option<Range<usize>>,
    /// The way to count it for when it commits, if there was a choice.
    way: Option<Way>,
    /// The receiver was asked to drop it.
    is_recalled: bool,
}

impl Sender {
    pub fn is_idle(&self) -> bool {
        self.sends.is_empty()
    }

    /// Announces a queued send, if there is room, and returns its serial. `is_found` says that it
    /// goes out of order, as the answer to a question.
    ///
    /// # Safety
    /// The lane is flushed before the caller returns.
    #[allow(clippy::too_many_arguments)]
    pub unsafe fn announce(
        &mut self,
        peer: &mut Peer,
        rails: &mut [Rail],
        ops: &mut Operations,
        registry: &Registry,
        chooser: &mut Chooser,
        id: OpId,
        is_found: bool,
    ) -> Option<u64> {
        let rail = &mut rails[peer.rail()];
        // Asked first, so that a send that must wait is not registered again and again.
        if !peer.lane.has_room_for(rail, 1) {
            return None;
        }
        let (envelope, (start, len)) = (ops[id].envelope(), ops[id].memory());
        let (device, is_mapped) = (rail.device(), rail.port().is_mapped());
        let is_timed = ops[id].owner() == Owner::TimedCall;
        let is_synchronous = envelope.mode == Mode::Synchronous;
        // One that is found has a receive, which may yet time out and give it back.
        let is_buffered =
            len <= device.settings().rendezvous_threshold() && !is_synchronous && !is_found;
        // It may complete without word from the receiver.
        let is_unanswered = is_buffered && envelope.is_standard();

        // A key cannot be taken back from a reader, so a send that may time out gives none.
        let is_readable = len > SEGMENT && !is_timed && peer.lane.as_rc().is_some();
        let registered = is_readable.then(|| registry.find(peer.rail(), start, len)).flatten();
        // Registering costs more than copying a short message, but lets it move while its sender computes.
        let threshold = device.settings().register_threshold();
        let may_register = is_readable
            && device.attributes().remote_read_of_any_memory
            && (len >= threshold || threshold != usize::MAX && ops[id].owner() == Owner::Request);
        let has_choice = is_mapped && may_register && registered.is_none();
        let prefers_read =
            is_mapped && registered.is_some() || has_choice && chooser.way(len) == Way::Read;
        let is_pushed = !prefers_read
            && (is_found || peer.throttle() == Throttle::Off)
            && (is_unanswered || len <= SEGMENT && !is_timed)
            && peer.lane.has_room_for(rail, len.div_ceil(SEGMENT));

        let is_registered = registered.is_some() && !is_pushed;
        let mut source =
            registered.as_ref().and_then(|pinned| Source::standing(pinned, rail, start));
        // One that is found may go back to the backlog, which cannot wait for a window to close.
        if let (None, Some(pinned), Some(lane)) = (&source, registered, peer.lane.rc())
            && !is_pushed
            && !is_found
        {
            if !lane.queue().has_room_for(2) {
                return None;
            }
            source = self.windows.bind(&pinned, rail, lane.queue_mut(), (start, len));
        }
        // SAFETY: the memory is lent to the operation, and this is dropped before that ends.
        let register = || may_register.then(|| unsafe { Source::register(rail, (start, len)) })?;
        let source = if is_pushed { None } else { source.or_else(register) };
        let commits = source.is_none() && (is_timed || is_unanswered);
        let terms = Terms::default()
            .and(Terms::PUSHED, is_pushed)
            .and(Terms::COMMITS, commits)
            .and(Terms::BUFFERED, is_buffered)
            .and(Terms::SYNCHRONOUS, is_synchronous || len <= SEGMENT && !is_buffered)
            .and(Terms::REGISTERED, is_registered)
            .and(Terms::FOUND, is_found);
        let memory = source.as_ref().map(|source| source.memory);

        let (serial, first) = (self.next_serial, if is_pushed { len.min(SEGMENT) } else { 0 });
        let signal =
            Signal::Announce(Announcement { serial, len: len as u64, source: memory, terms });
        let packet = Outgoing::eager(envelope.tag, envelope.data, &ops[id].bytes()[..first]);
        // SAFETY: the doorbell is rung at once.
        let Some(path) = (unsafe { peer.lane.send(rails, packet.with(&signal), Doorbell::Now) })
        else {
            self.windows.close(source, None, ops);
            return None;
        };
        if !is_found {
            peer.counters
                .count_sent(if is_pushed && commits { path } else { Path::Rendezvous }, len);
        }
        self.next_serial += 1;
        ops[id].enter(State::Announced, serial);
        let way = (has_choice && is_pushed).then_some(Way::Pipeline);
        let mut send = Send { op: id, source, commits, stream: None, way, is_recalled: false };
        if is_pushed && commits {
            send.stream = Some(first..len);
            if first == len || send.stream_to(peer, rails, ops, serial) {
                self.finish(send, peer, rails, ops, chooser);
                return Some(serial);
            }
            self.streams.push_back(serial);
        } else if is_unanswered
            && peer.throttle() == Throttle::Off
            && (commits || is_mapped && !is_registered)
        {
            // A later push must kill the key, or a read could meet the reused buffer. A standing key
            // cannot be killed, and only on a device that maps does a dead one cost its reader nothing.
            self.offers.push_back(serial);
            self.watch.note_movement();
        }
        self.sends.insert(serial, send);
        Some(serial)
    }

    pub fn on_pull(
        &mut self,
        ops: &Operations,
        serial: u64,
        from: u64,
        to: u64,
    ) -> Result<(), Violation> {
        // The send may have been withdrawn or pushed meanwhile.
        let Some(send) = self.sends.get_mut(&serial).filter(|_| !self.is_stopped) else {
            return Ok(());
        };
        if from > to || to > ops[send.op].memory().1 as u64 {
            return Err("a request for more than the message");
        }
        if send.stream.replace(from as usize..to as usize).is_none() {
            self.streams.push_back(serial);
        }
        self.watch.note_movement();
        Ok(())
    }

    pub fn on_done(
        &mut self,
        peer: &mut Peer,
        rails: &[Rail],
        ops: &mut Operations,
        chooser: &mut Chooser,
        serial: u64,
        way: Option<Way>,
    ) {
        if let Some(send) = self.sends.remove(&serial) {
            self.finish(Send { way, ..send }, peer, rails, ops, chooser);
        }
        self.watch.note_movement();
    }

    fn finish(
        &mut self,
        send: Send,
        peer: &mut Peer,
        rails: &[Rail],
        ops: &mut Operations,
        chooser: &mut Chooser,
    ) {
        let (len, now) = (ops[send.op].status.len, || rails[peer.rail()].device().now());
        self.windows.close(send.source, Some(send.op), ops);
        if let Some(signal) = send.way.and_then(|way| chooser.record(len, way, now)) {
            peer.signal(signal);
        }
    }

    /// Ends the sends that wait only for their keys to die.
    pub fn close_windows(&mut self, peer: &mut Peer, ops: &mut Operations) {
        if let Some(lane) = peer.lane.rc() {
            self.windows.advance(lane.queue_mut(), ops);
        }
    }

    /// Kills every key, once the connection has drained for good. The receiver pulls instead.
    pub fn kill_keys(&mut self, ops: &mut Operations) {
        self.sends.values_mut().for_each(|send| send.source = None);
        std::mem::take(&mut self.windows).destroy(ops);
    }

    pub fn awaits_completions(&self) -> bool {
        self.windows.is_closing()
    }

    /// Sends what was pulled, as far as there is room. Returns false if some is left.
    ///
    /// # Safety
    /// The lane is flushed before the caller returns.
    pub unsafe fn stream(
        &mut self,
        peer: &mut Peer,
        rails: &mut [Rail],
        ops: &mut Operations,
        chooser: &mut Chooser,
    ) -> bool {
        while let Some(&serial) = self.streams.front() {
            if let Some(send) = self.sends.get_mut(&serial) {
                self.watch.note_movement();
                if !send.stream_to(peer, rails, ops, serial) {
                    return false;
                }
                if send.commits
                    && let Some(send) = self.sends.remove(&serial)
                {
                    self.finish(send, peer, rails, ops, chooser);
                }
            }
            self.streams.pop_front();
        }
        while self.offers.pop_front_if(|serial| !self.sends.contains_key(serial)).is_some() {}
        true
    }

    pub fn is_timed(&self) -> bool {
        !self.offers.is_empty()
    }

    /// Pushes what the receiver is not coming for. Returns when to call again.
    pub fn tick(&mut self, peer: &mut Peer, rail: &mut Rail, ops: &Operations, now: Time) -> Time {
        let (has_stalled, next) = self.watch.tick(now);
        let mut packets = 0;
        while has_stalled && let Some(&serial) = self.offers.front() {
            let is_due = |send: &&mut Send| {
                send.stream.is_none() && !send.is_recalled && peer.throttle() == Throttle::Off
            };
            if let Some(send) = self.sends.get_mut(&serial).filter(is_due) {
                let len = ops[send.op].memory().1;
                // A part would leave the rest without a key, and waiting for this end's next call.
                packets += len.div_ceil(SEGMENT);
                if !peer.lane.has_room_for(rail, packets) {
                    break;
                }
                send.way = send.source.take().map(|_| Way::Read);
                (send.commits, send.stream) = (true, Some(0..len));
                self.streams.push_back(serial);
            }
            self.offers.pop_front();
        }
        if self.is_timed() { next } else { NEVER }
    }

    /// Returns false if it is too late. The receiver decides, so no receive loses a message that it has matched.
    pub fn recall(&mut self, peer: &mut Peer, ops: &Operations, serial: u64) -> bool {
        let send = self.sends.get_mut(&serial).filter(|send| send.stream.is_none());
        let Some(send) = send else { return false };
        if !std::mem::replace(&mut send.is_recalled, true) {
            peer.signal(Signal::Recall { serial, tag: ops[send.op].status.tag });
        }
        true
    }

    pub fn on_recalled(&mut self, ops: &mut Operations, serial: u64) -> Result<(), Violation> {
        if self.sends.get(&serial).is_some_and(|send| !send.is_recalled) {
            return Err("the return of a message that was not recalled");
        }
        if let Some(Send { op, source, .. }) = self.sends.remove(&serial) {
            ops.set_error(op, cancelled());
            self.windows.close(source, Some(op), ops);
        }
        Ok(())
    }

    pub fn is_recalled(&self, serial: u64) -> bool {
        self.sends.get(&serial).is_some_and(|send| send.is_recalled)
    }

    /// Takes back a send that the receiver will not read.
    pub fn retract(&mut self, serial: u64) -> Option<OpId> {
        self.sends.remove(&serial).map(|send| send.op)
    }

    pub fn serials(&self) -> Vec<(u64, OpId)> {
        self.sends.iter().map(|(&serial, send)| (serial, send.op)).collect()
    }

    /// Gives no more bytes to anybody.
    pub fn stop_streaming(&mut self) {
        (self.is_stopped, self.streams, self.offers) = (true, VecDeque::new(), VecDeque::new());
    }

    pub fn moved(&self, serial: u64) -> Option<usize> {
        Some(self.sends.get(&serial)?.stream.as_ref()?.start)
    }

    pub fn may_be_read(&self, serial: u64) -> bool {
        self.sends.get(&serial).is_some_and(|send| send.source.is_some())
    }

    /// Kills every key and ends every send. The queue pair is destroyed next.
    pub fn fail(self, ops: &mut Operations, error: &Error) {
        self.windows.destroy(ops);
        for Send { op, source, .. } in self.sends.into_values() {
            drop(source);
            ops.fail(op, error.clone());
        }
    }
}

impl Send {
    /// Returns whether the stream has ended. Even an empty one has a packet, which commits it.
    fn stream_to(
        &mut self,
        peer: &mut Peer,
        rails: &mut [Rail],
        ops: &Operations,
        serial: u64,
    ) -> bool {
        while let Some(rest) = &mut self.stream {
            let piece = rest.start..rest.end.min(rest.start + SEGMENT);
            let packet = Outgoing::piece(serial, piece.start, &ops[self.op].bytes()[piece.clone()]);
            // SAFETY: the callers flush the lane before the operation's end can be seen.
            if unsafe { peer.lane.send(rails, packet, Doorbell::Later) }.is_none() {
                return false;
            }
            rest.start = piece.end;
            self.stream.take_if(|rest| rest.start == rest.end);
        }
        true
    }
}
