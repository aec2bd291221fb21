//! One turn of a worker: poll the lanes, then the devices, then run whoever became runnable.
#![allow(unsafe_code)]

use super::{Entry, Worker};
use crate::transport::{
    lane::Path,
    matching::Matching,
    peer::Fault,
    proto::eager::{self, Earliest, LONGEST_RUN, Recipient, Run},
    rail::Rail,
    wire::Violation,
};

/// A full turn comes after this many calls that start something, at the latest. A turn that ends
/// early counts as four.
pub(super) const CALLS_PER_TURN: i32 = 64;
/// One full turn in this many reads the clock, and while timers run so does every idle one.
const TIMER_TURN: u32 = 64;
const HOUSEKEEPING_TURN: u32 = 4096;
/// A full turn that was put off counts as this many.
const LATE_TURN: u32 = 16;
/// The most packets that take the long way from one peer in one turn.
pub(super) const BURST: u32 = 64;
/// Looks at rings between two turns of a thread that spins. Together they cost about one turn.
const GLANCES: usize = 12;
/// A message that no receive waits for is left in its lane for this many turns, and one more for
/// each lane, since the next receive can take it from there with one copy.
const PATIENCE: u32 = 8;

impl Worker {
    /// Takes a turn. Returns whether anything happened.
    ///
    /// It ends early if the first lane with packets has messages that receives wait for.
    #[inline(always)]
    pub fn progress(&mut self) -> bool {
        if self.peers.polled() == 0 { self.poll_idle() } else { self.serve() }
    }

    /// As [`Worker::progress`], for a thread that spins. It watches the rings for a moment first, so
    /// that it is seldom busy with something else when a packet comes.
    #[inline(always)]
    pub fn spin(&mut self) -> bool {
        if self.peers.next_busy(GLANCES) { self.serve() } else { self.poll_idle() }
    }

    /// Counts a call that starts something. Returns whether it may go ahead without a turn or an
    /// allocation.
    #[inline(always)]
    pub fn admit_call(&mut self) -> bool {
        self.calls_left -= 1;
        self.calls_left >= 0 && self.matching.ops.has_room()
    }

    /// Counts a call that may need no turn, and takes one now and then, so that no loop over such
    /// calls starves anything.
    #[inline(always)]
    pub fn count_call(&mut self) {
        self.calls_left -= 1;
        if self.calls_left < 0 {
            std::hint::cold_path();
            self.finish_late_turn(None);
        }
    }

    /// The turn in which no lane has a packet.
    #[inline(always)]
    fn poll_idle(&mut self) -> bool {
        if self.has_arrivals() {
            return self.serve_arrival();
        }
        self.poll_devices(false, self.matching.ops.ended() + 1)
    }

    /// The turn that looks first for a packet in a receive buffer. It ends early as a ring's does.
    #[inline(never)]
    fn serve_arrival(&mut self) -> bool {
        let keep_until = self.matching.ops.ended() + 1;
        match self.take_arrival() {
            Some(was_last) => self.end_arrival(was_last, keep_until),
            None => self.poll_devices(false, keep_until),
        }
    }

    #[inline(always)]
    fn end_arrival(&mut self, was_last: bool, keep_until: u64) -> bool {
        if was_last { self.end_turn(None) } else { self.serve_the_rest(keep_until) }
    }

    /// Whether a turn starts with a polled lane, and not with a receive buffer.
    #[inline(always)]
    pub fn polls_lanes(&self) -> bool {
        self.peers.polled() != 0
    }

    /// Takes a turn within the caller if it starts with a short message for `recipient`, which comes
    /// `BY_RING` if the worker [polls lanes](Worker::polls_lanes). Otherwise it changes nothing, and
    /// returns false.
    #[inline(always)]
    pub fn progress_for<const BY_RING: bool>(&mut self, recipient: &mut impl Recipient) -> bool {
        if !BY_RING {
            let found = if self.has_arrivals() { self.deliver_arrival(recipient) } else { None };
            let Some(Some(was_last)) = found else { return false };
            return self.end_arrival(was_last, 0) | true;
        }
        let Some(entry) = self.peers.next_polled() else { return false };
        let run =
            eager::deliver_ring::<true>(&mut entry.remote.peer, &mut self.matching, 1, recipient);
        let slot = entry.slot();
        match run {
            Run::Empty => self.peers.poll_again(slot),
            Run::Delivered => {
                entry.passed_over = 0;
                match self.matching.ops.next_posted(None) {
                    None => self.end_turn(Some(slot)),
                    Some(_) => self.serve_more(slot),
                };
            }
            Run::Runnable => _ = self.end_run(slot, None),
            Run::Refuted(violation) => _ = self.end_run(slot, Some(violation)),
        }
        !matches!(run, Run::Empty)
    }

    /// Goes on with a run of which one message has been delivered.
    #[inline(never)]
    fn serve_more(&mut self, slot: u32) -> bool {
        let Some(Entry { remote, .. }) = self.peers.at(slot) else { return true };
        let (peer, matching) = (&mut remote.peer, &mut self.matching);
        match eager::deliver_ring::<true>(peer, matching, LONGEST_RUN - 1, &mut Earliest) {
            Run::Empty | Run::Delivered => self.end_turn(Some(slot)),
            Run::Runnable => self.end_run(slot, None),
            Run::Refuted(violation) => self.end_run(slot, Some(violation)),
        }
    }

    #[inline(never)]
    fn serve_the_rest(&mut self, keep_until: u64) -> bool {
        self.poll_lanes(keep_until, u32::MAX);
        self.poll_devices(true, keep_until)
    }

    /// The turn that starts with the next polled lane.
    #[inline(never)]
    fn serve(&mut self) -> bool {
        let Some(entry) = self.peers.next_polled() else { return false };
        let (peer, matching) = (&mut entry.remote.peer, &mut self.matching);
        let run = eager::deliver_ring::<true>(peer, matching, LONGEST_RUN, &mut Earliest);
        let slot = entry.slot();
        match run {
            Run::Empty if entry.is_idle() => self.serve_others(),
            Run::Empty => self.serve_any_packet(slot),
            Run::Delivered => {
                entry.passed_over = 0;
                self.end_turn(Some(slot))
            }
            Run::Runnable => self.end_run(slot, None),
            Run::Refuted(violation) => self.end_run(slot, Some(violation)),
        }
    }

    #[inline(never)]
    fn serve_others(&mut self) -> bool {
        if self.peers.polled() > 1 && self.peers.next_busy(0) {
            self.serve()
        } else {
            self.poll_idle()
        }
    }

    #[inline(never)]
    fn serve_any_packet(&mut self, slot: u32) -> bool {
        if self.deliver(slot) {
            return self.end_turn(Some(slot));
        }
        let keep_until = self.matching.ops.ended() + 1;
        let has_worked = self.visit(slot, keep_until);
        let has_worked = self.poll_lanes(keep_until, slot) | has_worked;
        self.poll_devices(has_worked, keep_until)
    }

    #[cold]
    #[inline(never)]
    fn end_run(&mut self, slot: u32, violation: Option<Violation>) -> bool {
        self.after_run(slot, violation.map_or(Run::Runnable, Run::Refuted));
        self.end_turn(Some(slot))
    }

    /// Ends a turn that has delivered, from the polled lane in `slot` if there is one.
    #[inline(always)]
    fn end_turn(&mut self, slot: Option<u32>) -> bool {
        // A little early, since the turn of the next call would have to look at this lane too.
        if self.calls_left < 8 {
            std::hint::cold_path();
            return self.finish_late_turn(slot) | true;
        }
        self.calls_left -= 4;
        self.peers.runnable() == 0 || self.run_and_end()
    }

    #[cold]
    #[inline(never)]
    fn run_and_end(&mut self) -> bool {
        self.run() | true
    }

    /// Does what the last turns and calls have put off, for all lanes but one that was just `served`.
    #[inline(never)]
    fn finish_late_turn(&mut self, served: Option<u32>) -> bool {
        self.turns |= LATE_TURN - 1;
        let has_others = self.peers.polled() > usize::from(served.is_some());
        let has_worked = has_others && self.poll_lanes(0, served.unwrap_or(u32::MAX));
        self.poll_devices(has_worked || served.is_some(), 0)
    }

    /// Gives the messages that are next in a polled lane to their receives. Returns whether it did.
    #[inline(always)]
    pub(super) fn deliver(&mut self, slot: u32) -> bool {
        let Some(Entry { remote, .. }) = self.peers.at(slot) else { return false };
        let run = eager::deliver_next(&mut remote.peer, &mut self.matching, &mut self.rails);
        self.after_run(slot, run)
    }

    #[inline(always)]
    pub(super) fn after_run(&mut self, slot: u32, run: Run) -> bool {
        let Some(entry) = self.peers.at(slot).filter(|_| !matches!(run, Run::Empty)) else {
            return false;
        };
        entry.passed_over = 0;
        match run {
            Run::Empty | Run::Delivered => {}
            Run::Runnable => self.after_packets(slot),
            Run::Refuted(violation) => self.fail(slot, violation.into()),
        }
        true
    }

    /// Polls every lane but `except`, and has the next turn start after the last one that ended an
    /// operation.
    ///
    /// Messages that no receive waits for are copied aside while fewer operations than `keep_until`
    /// have ended. After that, the caller's next receive is probably for them.
    #[inline(never)]
    fn poll_lanes(&mut self, keep_until: u64, except: u32) -> bool {
        let (mut has_worked, mut served) = (false, except);
        for _ in 0..self.peers.polled() {
            let Some(entry) = self.peers.next_polled() else { break };
            let (slot, ended) = (entry.slot(), self.matching.ops.ended());
            if slot != except && !entry.is_idle() {
                has_worked |= self.deliver(slot) || self.visit(slot, keep_until);
                served = if self.matching.ops.ended() == ended { served } else { slot };
            }
        }
        self.peers.poll_last(served);
        has_worked
    }

    /// Handles whatever is next in a polled lane. Returns whether there was anything.
    fn visit(&mut self, slot: u32, keep_until: u64) -> bool {
        let patience = PATIENCE + self.peers.polled() as u32;
        let Some(entry) = self.peers.at(slot) else { return false };

        let keep_until = if entry.passed_over > patience { u64::MAX } else { keep_until };
        match drain(entry, &mut self.rails, &mut self.matching, keep_until) {
            Ok(false) => {
                if !entry.remote.peer.needs_polling() {
                    self.peers.stop_polling(slot);
                }
                return false;
            }
            Ok(true) => self.after_packets(slot),
            Err(fault) => self.fail(slot, fault),
        }
        true
    }

    #[inline(never)]
    pub(super) fn after_packets(&mut self, slot: u32) {
        self.peers.wake(slot);
        let Some(Entry { remote, .. }) = self.peers.at(slot) else { return };
        let unmatched = remote.take_unmatched();
        if remote.peer.fault().is_some_and(Fault::ends_reading) {
            self.peers.stop_polling(slot);
        }
        if let Some((id, wanted)) = unmatched {
            // One that probes is not to take the withdrawn length for its limit.
            self.matching.ops[id].status.len = usize::MAX;
            self.matching.posted.put_back(&mut self.matching.ops, id, &wanted);
            self.match_posted(id);
        }
    }

    /// The rest of a turn: completion queues, the control task, timers and the run queue.
    #[inline(never)]
    fn poll_devices(&mut self, mut has_worked: bool, keep_until: u64) -> bool {
        (self.turns, self.calls_left) = (self.turns.wrapping_add(1), CALLS_PER_TURN);
        if self.poll_queues() {
            has_worked = true;
            if self.peers.polled() != 0 {
                self.poll_lanes(keep_until, u32::MAX);
            }
        }
        if self.control.has_notices() {
            has_worked |= self.take_notices();
        }
        if self.turns.is_multiple_of(HOUSEKEEPING_TURN)
            || self.peers.has_timers() && (!has_worked || self.turns.is_multiple_of(TIMER_TURN))
        {
            has_worked |= self.fire_timers();
        }
        self.peers.runnable() != 0 && self.run() || has_worked
    }
}

/// Handles the packets of one peer whose turn has come. A message that no receive waits for stays
/// in its lane once `keep_until` operations have ended. Returns whether there was any.
pub(super) fn drain(
    entry: &mut Entry,
    rails: &mut [Rail],
    matching: &mut Matching,
    keep_until: u64,
) -> Result<bool, Fault> {
    let (rail, remote, mut has_worked) = (entry.remote.peer.rail(), &mut entry.remote, false);
    for _ in 0..BURST {
        // SAFETY: the packet is consumed or forgotten below, and no handler frees a lane or a ring.
        let Some((packet, path)) = (unsafe { remote.peer.inbound().peek() })? else { break };
        // Only a lane with credits can leave a packet without holding up its acknowledgement.
        let keeps =
            matching.ops.ended() < keep_until || !matches!(path, Path::EagerRdma | Path::SendRecv);
        if !remote.receive(rails, matching, packet, path, keeps)? {
            entry.passed_over = entry.passed_over.saturating_add(1);
            break;
        }
        // SAFETY: it is the packet that was peeked.
        unsafe { remote.peer.lane_of(path).consume(&mut rails[rail], &packet, path) }?;
        (has_worked, entry.passed_over) = (true, 0);
        if remote.has_unmatched() {
            break;
        }
    }
    Ok(has_worked)
}
