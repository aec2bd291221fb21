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
    proto::{Demand, eager},
    rail::{POLL_BATCH, Rail},
};
use crate::{
    Error,
    verbs::raw::{Scheduler, Time, Wc},
};

/// One turn in this many does everything, even if a ring has just ended an operation.
const FULL_TURN: u32 = 16;
/// One turn in this many reads the clock, and while timers run so does every idle one.
const TIMER_TURN: u32 = 64;
const HOUSEKEEPING_TURN: u32 = 4096;
const HOUSEKEEPING_PERIOD: Duration = Duration::from_millis(100);
/// The most packets from one peer in one turn.
const BURST: u32 = 64;
/// A message that no receive waits for is left in its lane for this many turns, and one more for
/// each lane, since the next receive can take it from there with one copy.
const PATIENCE: u32 = 8;
/// A ring write wakes nobody, so until its writer confirms the suspension a ring is polled between
/// naps, which lengthen while it stays silent.
const FIRST_NAP: Duration = Duration::from_micros(100);
const LONGEST_NAP: Duration = Duration::from_millis(20);

/// Fields drop in this order: queue pairs, and only then memory.
pub struct Worker {
    peers: Peers,
    rails: Vec<Rail>,
    matching: Matching,
    registry: Registry,
    control: Arc<Control>,
    scheduler: Arc<dyn Scheduler>,
    /// Wraps once in 64 calls.
    calls: u8,
    turns: u32,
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

/// What a visit to a lane found.
#[derive(Default)]
struct Visit {
    has_worked: bool,
    /// The peer has something to do.
    is_runnable: bool,
}

impl Worker {
    pub fn new(
        rails: Vec<Rail>,
        control: Arc<Control>,
        salt: u32,
        no_adapter: Option<Error>,
    ) -> Self {
        let caps = rails.iter().map(|rail| rail.device().settings().max_unexpected());
        let unexpected = Unexpected::new(salt, caps.min().unwrap_or(0));
        Self {
            peers: Peers::default(),
            matching: Matching {
                ops: Operations::new(salt),
                posted: Posted::default(),
                unexpected,
            },
            registry: Registry::default(),
            control,
            scheduler: rails[0].device().scheduler().clone(),
            calls: 0,
            turns: 0,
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

    /// Advances every peer. Returns whether anything happened.
    #[inline(always)]
    pub fn progress(&mut self) -> bool {
        self.turn(true)
    }

    /// Counts a call that may need no turn, and takes one now and then, so that no loop over such
    /// calls starves anything.
    #[inline(always)]
    pub fn count_call(&mut self) {
        self.calls = self.calls.wrapping_add(4);
        if self.calls == 0 {
            std::hint::cold_path();
            self.turn(false);
        }
    }

    /// Messages that no receive waits for are copied aside only if `is_waiting`, and only until an
    /// operation has ended: the caller's next receive is then probably for them.
    #[inline(never)]
    fn turn(&mut self, is_waiting: bool) -> bool {
        self.turns = self.turns.wrapping_add(1);
        let ended = self.matching.ops.ended();
        let keep_until = ended + u64::from(is_waiting);
        let mut has_worked = self.poll_lanes(keep_until);
        if self.matching.ops.ended() == ended || self.turns.is_multiple_of(FULL_TURN) {
            has_worked = self.poll_devices(has_worked, keep_until);
        }
        if self.peers.runnable() != 0 {
            has_worked |= self.run();
        }
        has_worked
    }

    /// Messages that no receive waits for are kept while fewer operations than `keep_until` have ended.
    #[inline(always)]
    fn poll_lanes(&mut self, keep_until: u64) -> bool {
        let (mut at, mut has_worked, mut served) = (0, false, 0);
        while let Some(&slot) = self.peers.polled().get(at) {
            let (patience, ended) =
                (PATIENCE + self.peers.polled().len() as u32, self.matching.ops.ended());
            let Some(entry) = self.peers.at(slot) else { break };
            let keep_until = if entry.passed_over > patience { u64::MAX } else { keep_until };
            match drain(entry, &mut self.rails, &mut self.matching, keep_until) {
                Ok(Visit { has_worked: false, .. }) if !entry.remote.peer.lane.needs_polling() => {
                    self.peers.stop_polling(slot);
                    continue;
                }
                Ok(Visit { has_worked: false, .. }) => {}
                Ok(Visit { is_runnable, .. }) => {
                    has_worked = true;
                    if is_runnable {
                        self.after_packets(slot);
                    }
                }
                Err(fault) => {
                    self.fail(slot, fault);
                    return true;
                }
            }
            at += 1;
            if self.matching.ops.ended() != ended {
                // Starting after it next time is fair to the others under wildcard receives.
                served = at;
                let Matching { ops, posted, .. } = &self.matching;
                if posted.is_empty(ops) && !self.turns.is_multiple_of(FULL_TURN) {
                    break;
                }
            }
        }
        if served != 0 {
            self.peers.rotate_polled(served);
        }
        has_worked
    }

    #[inline(never)]
    fn after_packets(&mut self, slot: u32) {
        self.peers.wake(slot);
        if let Some((id, wanted)) =
            self.peers.at(slot).and_then(|entry| entry.remote.take_unmatched())
        {
            self.matching.posted.put_back(&mut self.matching.ops, id, &wanted);
            self.match_posted(id);
        }
    }

    /// The rest of a turn's polling: completion queues, the control task and timers.
    #[inline(never)]
    fn poll_devices(&mut self, mut has_worked: bool, keep_until: u64) -> bool {
        if self.poll_queues() {
            has_worked = true;
            self.poll_lanes(keep_until);
        }
        if self.control.has_notices() {
            has_worked |= self.take_notices();
        }
        if self.turns.is_multiple_of(HOUSEKEEPING_TURN)
            || self.peers.has_timers() && (!has_worked || self.turns.is_multiple_of(TIMER_TURN))
        {
            has_worked |= self.fire_timers();
        }
        has_worked
    }

    /// Returns whether an operation has ended.
    #[inline(never)]
    fn fire_timers(&mut self) -> bool {
        let (now, ended) = (self.scheduler.now(), self.matching.ops.ended());
        while let Some(slot) = self.peers.next_due(now) {
            let Some(entry) = self.peers.at(slot) else { continue };
            let next = entry.remote.tick(&mut self.rails, &mut self.matching, &self.registry, now);
            self.peers.tick_at(slot, next.max(now + Duration::from_nanos(1)));
            self.advance(slot, false);
        }
        if now >= self.next_housekeeping {
            self.next_housekeeping = now + HOUSEKEEPING_PERIOD;
            self.keep_house();
        }
        self.matching.ops.ended() != ended
    }

    /// Advances the peers that are runnable now. Returns whether that got anybody further.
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
            let needs_help = lacks_lane && !peer.backlog().is_empty();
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
        for at in 0..self.peers.polled().len() {
            let slot = self.peers.polled()[at];
            if let Some(Entry { remote, .. }) = self.peers.at(slot) {
                remote.grant.suspend(&mut remote.peer);
                self.peers.wake(slot);
            }
        }
        let is_armed = self.rails.iter_mut().fold(true, |all, rail| all & rail.arm());
        if self.progress() || has_ended {
            self.nap = Duration::ZERO;
            return None;
        }
        let mut until = self.peers.next_timer();
        if !self.peers.polled().is_empty() || !is_armed || naps {
            self.nap = (self.nap * 2).clamp(FIRST_NAP, LONGEST_NAP);
            until = until.min(self.scheduler.now() + self.nap);
        }
        Some(until)
    }
}

/// Handles the packets of one peer whose turn has come. A message that no receive waits for stays
/// in its lane once `keep_until` operations have ended.
#[inline(always)]
fn drain(
    entry: &mut Entry,
    rails: &mut [Rail],
    matching: &mut Matching,
    keep_until: u64,
) -> Result<Visit, Fault> {
    let (remote, mut visit) = (&mut entry.remote, Visit::default());
    for _ in 0..BURST {
        // SAFETY: the packet is consumed or forgotten below, and no handler frees a lane or a ring.
        let Some((packet, path)) = (unsafe { remote.peer.lane.peek() })? else { break };
        let is_last = if remote.peer.is_routine(packet.word)
            && eager::deliver(&mut remote.peer, matching, &packet, path)
        {
            matching.posted.is_empty(&matching.ops)
        } else {
            // Only a lane with credits can leave a packet without holding up its acknowledgement.
            let keeps = matching.ops.ended() < keep_until
                || !matches!(path, Path::EagerRdma | Path::SendRecv);
            if !remote.receive(rails, matching, packet, path, keeps)? {
                entry.passed_over = entry.passed_over.saturating_add(1);
                return Ok(visit);
            }
            visit.is_runnable = true;
            remote.has_unmatched()
        };
        // SAFETY: it is the packet that was peeked.
        visit.is_runnable |= unsafe { remote.peer.lane.consume(rails, &packet, path) }?;
        (visit.has_worked, entry.passed_over) = (true, 0);
        if is_last {
            break;
        }
    }
    visit.is_runnable |= remote.peer.is_blocked();
    Ok(visit)
}

impl Assistant for Handoff<Worker> {
    fn assist(&self) -> bool {
        let assisted = self.borrow(|worker| {
            let has_worked = (0..BURST).take_while(|_| worker.progress()).count() != 0;
            if has_worked {
                // An event loop may be waiting for what has now happened.
                worker.control.owner().wake();
            }
            has_worked
        });
        assisted.unwrap_or(false)
    }
}
