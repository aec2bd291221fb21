//! All the state behind an endpoint, and one turn of it: poll, dispatch, run whoever became
//! runnable, and fire timers. Nothing here waits.
#![allow(unsafe_code)]

mod calls;
mod completions;
mod handoff;
mod membership;
mod peers;

use std::{sync::Arc, time::Duration};

pub use self::handoff::{Entered, Handoff, register_barrier};
use self::peers::{Entry, Peers};
use super::{
    control::{Assistant, Command, Control},
    lane::Path,
    matching::{Matching, Posted, Unexpected},
    memory::{MAX_RAILS, Registry},
    op::Operations,
    peer::{Counters, Fault},
    proto::{
        Demand,
        eager::{self, Run},
    },
    rail::{POLL_BATCH, Rail},
    wire::Violation,
};
use crate::{
    Error,
    verbs::raw::{NEVER, Scheduler, Time, Wc},
};

/// A full turn comes after this many calls that start something, at the latest. A turn that ends
/// early counts as four.
const CALLS_PER_TURN: i32 = 64;
/// One full turn in this many reads the clock, and while timers run so does every idle one.
const TIMER_TURN: u32 = 64;
const HOUSEKEEPING_TURN: u32 = 4096;
/// A full turn that was put off counts as this many.
const LATE_TURN: u32 = 16;
const HOUSEKEEPING_PERIOD: Duration = Duration::from_millis(100);

/// The most packets that take the long way from one peer in one turn.
const BURST: u32 = 64;
/// Looks at rings between two turns of a thread that spins. Together they cost about one turn.
const GLANCES: usize = 12;
/// A message that no receive waits for is left in its lane for this many turns, and one more for
/// each lane, since the next receive can take it from there with one copy.
const PATIENCE: u32 = 8;
/// A ring write wakes nobody, so until its writer confirms the suspension a ring is polled between
/// naps, which lengthen while it stays silent.
const FIRST_NAP: Duration = Duration::from_micros(100);
const LONGEST_NAP: Duration = Duration::from_millis(20);

/// How a blocking call spends its time while nothing happens.
#[derive(Clone, Copy, Debug)]
pub struct Pace {
    pub yield_after: Duration,
    pub sleep_after: Duration,
}

/// How the worker's owner waits.
#[derive(Clone, Copy)]
pub struct Habits {
    pub pace: Pace,
    /// Another thread sleeps on the same waiter, and may take a wake that was meant for this one.
    pub shares_waiter: bool,
}

/// Fields drop in this order: queue pairs, and only then memory.
pub struct Worker {
    peers: Peers,
    rails: Vec<Rail>,
    matching: Matching,
    registry: Registry,
    control: Arc<Control>,
    scheduler: Arc<dyn Scheduler>,
    pub habits: Habits,
    calls_left: i32,
    turns: u32,
    assisted_turn: u32,
    /// The peers that were told to send less.
    throttled: Vec<u32>,
    next_housekeeping: Time,
    nap: Duration,
    completions: Box<[Wc; POLL_BATCH]>,
    /// The counts of lost peers.
    departed: Counters,
    /// Why the adapter is not in use, if there is one.
    no_adapter: Option<Error>,
}

impl Worker {
    pub fn new(
        rails: Vec<Rail>,
        control: Arc<Control>,
        salt: u32,
        habits: Habits,
        no_adapter: Option<Error>,
    ) -> Self {
        let caps = rails.iter().map(|rail| rail.device().settings().max_unexpected());
        let unexpected = Unexpected::new(salt, caps.min().unwrap_or(0));
        Self {
            peers: Peers::new(),
            matching: Matching {
                ops: Operations::new(salt),
                posted: Posted::default(),
                unexpected,
            },
            registry: Registry::default(),
            control,
            scheduler: rails[0].device().scheduler().clone(),
            habits,
            calls_left: CALLS_PER_TURN,
            turns: 0,
            assisted_turn: 0,
            throttled: Vec::new(),
            next_housekeeping: Time::ZERO,
            nap: Duration::ZERO,
            completions: Default::default(),
            departed: Counters::default(),
            no_adapter,
            rails,
        }
    }

    #[inline(always)]
    pub fn ops(&mut self) -> &mut Operations {
        &mut self.matching.ops
    }

    pub fn scheduler(&self) -> &dyn Scheduler {
        &*self.scheduler
    }

    pub fn control(&self) -> &Control {
        &self.control
    }

    pub fn registry(&mut self) -> &mut Registry {
        &mut self.registry
    }

    pub fn unexpected_bytes(&self) -> usize {
        self.matching.unexpected.bytes()
    }

    /// Takes a turn. Returns whether anything happened.
    #[inline(always)]
    pub fn progress(&mut self) -> bool {
        self.turn(0)
    }

    /// As [`Worker::progress`], for a thread that spins. It watches the rings for a moment first, so
    /// that it is seldom busy with something else when a packet comes.
    #[inline(always)]
    pub fn spin(&mut self) -> bool {
        self.turn(GLANCES)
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
            self.finish_late_turn(false, self.matching.ops.ended());
        }
    }

    #[inline(always)]
    fn turn(&mut self, glances: usize) -> bool {
        match self.peers.next_busy(glances) {
            true => self.serve(),
            false => self.poll_devices(false, self.matching.ops.ended() + 1),
        }
    }

    /// The turn ends early if the first lane with packets has messages that receives wait for.
    #[inline(never)]
    fn serve(&mut self) -> bool {
        let Some(entry) = self.peers.next_polled() else { return false };
        let run = eager::deliver_ring::<true>(&mut entry.remote.peer, &mut self.matching);
        let slot = entry.slot();
        match run {
            Run::Empty => self.serve_any_packet(slot),
            Run::Delivered => {
                entry.passed_over = 0;
                self.end_turn()
            }
            Run::Runnable => self.end_run(slot, None),
            Run::Refuted(violation) => self.end_run(slot, Some(violation)),
        }
    }

    #[inline(never)]
    fn serve_any_packet(&mut self, slot: u32) -> bool {
        if self.deliver(slot) {
            return self.end_turn();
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
        self.end_turn()
    }

    /// Ends a turn that has delivered something.
    #[inline(always)]
    fn end_turn(&mut self) -> bool {
        self.calls_left -= 4;
        if self.calls_left < 0 {
            return self.finish_late_turn(true, 0);
        }
        self.peers.runnable() == 0 || self.run_and_end()
    }

    #[cold]
    #[inline(never)]
    fn run_and_end(&mut self) -> bool {
        self.run() | true
    }

    /// Messages that no receive waits for are copied aside while fewer operations than `keep_until`
    /// have ended. After that, the caller's next receive is probably for them.
    #[inline(never)]
    fn finish_late_turn(&mut self, has_worked: bool, keep_until: u64) -> bool {
        self.turns |= LATE_TURN - 1;
        let has_worked = self.poll_lanes(keep_until, u32::MAX) | has_worked;
        self.poll_devices(has_worked, keep_until)
    }

    /// Gives the messages that are next in a polled lane to their receives. Returns whether it did.
    #[inline(always)]
    fn deliver(&mut self, slot: u32) -> bool {
        let Some(Entry { remote, .. }) = self.peers.at(slot) else { return false };
        let run = eager::deliver_next(&mut remote.peer, &mut self.matching, &mut self.rails);
        self.after_run(slot, run)
    }

    #[inline(always)]
    fn after_run(&mut self, slot: u32, run: Run) -> bool {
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
                if !entry.remote.peer.lane.needs_polling() {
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
    fn after_packets(&mut self, slot: u32) {
        self.peers.wake(slot);
        let Some(Entry { remote, .. }) = self.peers.at(slot) else { return };
        let unmatched = remote.take_unmatched();
        if remote.peer.fault().is_some_and(Fault::ends_reading) {
            self.peers.stop_polling(slot);
        }
        if let Some((id, wanted)) = unmatched {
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

    /// Returns whether an operation has ended.
    #[inline(never)]
    fn fire_timers(&mut self) -> bool {
        let (now, ended) = (self.scheduler.now(), self.matching.ops.ended());
        while let Some(slot) = self.peers.next_due(now) {
            let Some(entry) = self.peers.at(slot) else { continue };
            let next = entry.remote.tick(&mut self.rails, &mut self.matching, &self.registry, now);
            self.peers.tick_at(slot, next.max(now + Duration::from_nanos(1)));
            self.advance(slot, next == NEVER);
        }
        if now >= self.next_housekeeping {
            self.next_housekeeping = now + HOUSEKEEPING_PERIOD;
            self.keep_house();
        }
        self.matching.ops.ended() != ended
    }

    /// Advances the peers that are runnable now. Returns whether that got anybody further.
    #[cold]
    #[inline(never)]
    fn run(&mut self) -> bool {
        let (ended, mut has_worked) = (self.matching.ops.ended(), false);
        for _ in 0..self.peers.runnable() {
            let Some(slot) = self.peers.next_runnable() else { break };
            has_worked |= self.advance(slot, true);
        }
        has_worked || self.peers.runnable() != 0 || self.matching.ops.ended() != ended
    }

    /// Lets a peer do what it can, and files it under what it then waits for. `has_news` says that
    /// its timer may have been set before it began to wait for that. Returns whether it is gone.
    fn advance(&mut self, slot: u32, has_news: bool) -> bool {
        let Some(Entry { remote, is_assisted, .. }) = self.peers.at(slot) else { return false };
        let was_throttled = remote.is_throttled();
        if remote.peer.fault().is_none() {
            // SAFETY: packets are in use only within `drain`.
            let advanced =
                unsafe { remote.advance(&mut self.rails, &mut self.matching, &self.registry) };
            let (peer, is_timed) = (&remote.peer, remote.is_timed());
            let lacks_lane =
                !peer.is_open() || peer.lane.as_rc().is_some_and(|it| it.awaits_mapping());
            let needs_help = (lacks_lane || *is_assisted) && !peer.backlog().is_empty();
            if needs_help && !*is_assisted {
                self.control.command(peer.id(), peer.address(), Command::Assist);
            }
            *is_assisted = needs_help;
            match (was_throttled, remote.is_throttled()) {
                (false, true) => self.throttled.push(slot),
                (true, false) => self.throttled.retain(|&throttled| throttled != slot),
                _ => {}
            }
            if peer.lane.needs_polling() {
                self.peers.start_polling(slot);
            }
            if self.rails.iter_mut().fold(false, |any, rail| any | rail.take_ran_dry()) {
                self.peers.starve(slot);
            }
            if is_timed && has_news {
                self.peers.tick_soon(slot);
            }
            match advanced {
                Ok(goes_on) => return goes_on.then(|| self.peers.wake(slot)).is_some(),
                Err(fault) => self.fail(slot, fault),
            }
        }
        self.reap(slot)
    }

    /// Takes back what idle peers hold, and what bursts have left behind.
    #[cold]
    fn keep_house(&mut self) {
        let mut demands = [Demand::default(); MAX_RAILS];
        for (demand, rail) in demands.iter_mut().zip(&mut self.rails) {
            let port = rail.port();
            *demand =
                Demand { ring: port.rings.take_demand(), window: port.spare_window.take_demand() };
            rail.buffers().retry_growth();
        }
        for slot in self.peers.slots() {
            let Some(Entry { remote, .. }) = self.peers.at(slot) else { continue };
            let rail = remote.peer.rail();
            remote.peer.lane.trim();
            remote.grant.keep_house(&mut remote.peer, self.rails[rail].port(), demands[rail]);
            if remote.peer.is_open() && !remote.peer.signals().is_empty() {
                self.peers.wake(slot);
            }
        }
        self.matching.ops.trim();
        self.matching.posted.trim();
    }

    /// Makes sure that whatever happens next wakes the owner's waiter. Returns when to look again at
    /// the latest, or `None` if something happened meanwhile. `naps` says that another thread may
    /// take the wake.
    pub fn prepare_to_sleep(&mut self, naps: bool) -> Option<Time> {
        let has_ended = self.fire_timers();
        self.matching.ops.trim();
        for _ in 0..self.peers.polled() {
            let Some(Entry { remote, .. }) = self.peers.next_polled() else { break };
            remote.grant.suspend(&mut remote.peer);
            let slot = remote.peer.id().slot();
            self.peers.wake(slot);
        }
        let is_armed = self.rails.iter_mut().fold(true, |all, rail| all & rail.arm());
        if self.progress() || has_ended {
            self.nap = Duration::ZERO;
            return None;
        }
        let mut until = self.peers.next_timer();
        if self.peers.polled() != 0 || !is_armed || naps {
            self.nap = (self.nap * 2).clamp(FIRST_NAP, LONGEST_NAP);
            until = until.min(self.scheduler.now() + self.nap);
        }
        Some(until)
    }
}

/// Handles the packets of one peer whose turn has come. A message that no receive waits for stays
/// in its lane once `keep_until` operations have ended. Returns whether there was any.
fn drain(
    entry: &mut Entry,
    rails: &mut [Rail],
    matching: &mut Matching,
    keep_until: u64,
) -> Result<bool, Fault> {
    let (rail, remote, mut has_worked) = (entry.remote.peer.rail(), &mut entry.remote, false);
    for _ in 0..BURST {
        // SAFETY: the packet is consumed or forgotten below, and no handler frees a lane or a ring.
        let Some((packet, path)) = (unsafe { remote.peer.lane.peek() })? else { break };
        // Only a lane with credits can leave a packet without holding up its acknowledgement.
        let keeps =
            matching.ops.ended() < keep_until || !matches!(path, Path::EagerRdma | Path::SendRecv);
        if !remote.receive(rails, matching, packet, path, keeps)? {
            entry.passed_over = entry.passed_over.saturating_add(1);
            break;
        }
        // SAFETY: it is the packet that was peeked.
        unsafe { remote.peer.lane.consume(&mut rails[rail], &packet, path) }?;
        (has_worked, entry.passed_over) = (true, 0);
        if remote.has_unmatched() {
            break;
        }
    }
    Ok(has_worked)
}

impl Assistant for Handoff<Worker> {
    fn assist(&self, drains: bool) -> bool {
        let assisted = self.borrow(|worker| {
            // An owner that has taken turns since the last time drains its peers by itself.
            let drains = drains && worker.turns == worker.assisted_turn;
            let is_needed = |worker: &Worker| {
                drains || worker.control.has_notices() || worker.peers.needs_help()
            };
            let has_worked =
                (0..BURST).take_while(|_| is_needed(worker) && worker.progress()).count() != 0;
            worker.assisted_turn = worker.turns;
            if has_worked {
                // An event loop may be waiting for what has now happened.
                worker.control.owner().wake();
            }
            has_worked
        });
        assisted.unwrap_or(false)
    }
}
