//! All the state behind an endpoint, its run queue and its timers. Nothing here waits.
#![allow(unsafe_code)]

mod accesses;
mod calls;
mod completions;
mod handoff;
mod membership;
mod peers;
mod rationing;
mod reception;
mod turn;

use std::{collections::VecDeque, sync::Arc, time::Duration};

use self::{
    completions::Batch,
    peers::{Entry, Peers},
    turn::{BURST, CALLS_PER_TURN},
};
pub use self::{
    handoff::{Entered, Handoff, register_barrier},
    reception::Reception,
};
use super::{
    control::{Assistant, Command, Control},
    matching::{Matching, Posted, Unexpected},
    memory::{MAX_RAILS, Registry},
    op::Operations,
    peer::{Counters, Event},
    proto::Demand,
    rail::Rail,
};
use crate::{
    Error,
    verbs::raw::{NEVER, Scheduler, Time},
};

const HOUSEKEEPING_PERIOD: Duration = Duration::from_millis(100);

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
    /// A second adapter costs a turn nothing until a peer uses it.
    polled_rails: usize,
    rail_failures: Vec<Error>,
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
    batch: Batch,
    /// `None` unless the program has asked for them.
    pub events: Option<VecDeque<Event>>,
    /// Counts events, and runs of a peer, which may have opened it, lost it or given it room.
    changes: u64,
    /// How many operations had ended when it was last seen to be busy, and when that was.
    last_busy: (u64, Option<Time>),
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
            batch: Batch::default(),
            events: None,
            changes: 0,
            last_busy: (0, None),
            departed: Counters::default(),
            no_adapter,
            polled_rails: rails.iter().position(|it| !it.port().is_mapped()).unwrap_or(0) + 1,
            rail_failures: Vec::new(),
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
        let Some(Entry { remote, is_assisted, hold, .. }) = self.peers.at(slot) else {
            return false;
        };
        self.changes += 1;
        let was_throttled = remote.is_throttled();
        if remote.peer.fault().is_none() {
            // SAFETY: packets are in use only within `drain`.
            let advanced =
                unsafe { remote.advance(&mut self.rails, &mut self.matching, &self.registry) };
            let (id, peer, is_timed) = (remote.peer.id(), &remote.peer, remote.is_timed());
            let has_backlog = !peer.backlog().is_empty();
            let lacks_ring = has_backlog && peer.lane.as_rc().is_some_and(|it| it.awaits_mapping());
            let needs_help = lacks_ring || has_backlog && (!peer.is_open() || *is_assisted);
            let is_new = needs_help && !*is_assisted || lacks_ring && hold.is_none();
            *hold = lacks_ring.then(|| self.control.hold_assistance());
            if is_new {
                self.control.command(peer.id(), peer.address(), Command::Assist);
            }
            *is_assisted = needs_help;
            match (was_throttled, remote.is_throttled()) {
                (false, true) => self.throttled.push(slot),
                (true, false) => self.throttled.retain(|&throttled| throttled != slot),
                _ => {}
            }
            if peer.needs_polling() {
                self.peers.start_polling(slot);
            }
            if self.rails.iter_mut().fold(false, |any, rail| any | rail.take_ran_dry()) {
                self.peers.starve(slot);
            }
            if !is_timed {
                self.peers.stop_timer(slot);
            } else if has_news {
                self.peers.tick_soon(slot);
            }
            self.resume_matching(id);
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
        (0..self.rails.len()).for_each(|rail| self.mend_datagrams(rail));
        // The last completions may have gone to peers that no longer needed anything.
        (0..self.peers.starved()).for_each(|_| self.peers.feed());
        for slot in self.peers.slots() {
            let Some(Entry { remote, .. }) = self.peers.at(slot) else { continue };
            let rail = remote.peer.rail();
            remote.trim();
            remote.grant.keep_house(&mut remote.peer, self.rails[rail].port(), demands[rail]);
            if remote.peer.is_open() && !remote.peer.signals().is_empty() {
                self.peers.wake(slot);
            }
        }
        self.ration();
        self.matching.ops.trim();
        self.matching.posted.trim();
    }

    /// Changes with whatever a program could find by looking.
    pub fn news(&self) -> u64 {
        self.matching.ops.ended() + self.matching.unexpected.arrivals() + self.changes
    }

    /// Counts it as busy, although no operation may have ended.
    #[inline(always)]
    pub fn note_work(&mut self) {
        self.last_busy.0 = u64::MAX;
    }

    /// How long ago a call of this first saw the latest work.
    pub fn idle_for(&mut self) -> Duration {
        let (now, ended) = (self.scheduler.now(), self.matching.ops.ended());
        if self.last_busy.0 != ended {
            self.last_busy = (ended, Some(now));
        }
        self.last_busy.1.map_or(Duration::MAX, |then| now.saturating_sub(then))
    }

    /// Makes sure that whatever happens next wakes the owner's waiter. Returns when to look again at
    /// the latest, or `None` if something happened meanwhile. `naps` says that another thread may
    /// take the wake.
    pub fn prepare_to_sleep(&mut self, naps: bool) -> Option<Time> {
        // In this order, or a timer could give up on an answer that has come.
        let has_news = self.take_notices() | self.fire_timers();
        self.matching.ops.trim();
        for _ in 0..self.peers.polled() {
            let Some(Entry { remote, .. }) = self.peers.next_polled() else { break };
            remote.grant.suspend(&mut remote.peer);
            let slot = remote.peer.id().slot();
            self.peers.wake(slot);
        }
        if self.rail_failures.len() == self.rails.len()
            && !self.matching.posted.is_empty(&self.matching.ops)
        {
            self.cancel_all_receives(&self.rail_failures[0].clone());
            return None;
        }
        let is_armed =
            self.rails[..self.polled_rails].iter_mut().fold(true, |all, rail| all & rail.arm());
        if self.progress() || has_news {
            self.nap = Duration::ZERO;
            return None;
        }
        let mut until = self.peers.next_timer();
        if self.peers.starved() != 0 {
            until = until.min(self.next_housekeeping);
        }
        if self.peers.polled() != 0 || !is_armed || naps {
            self.nap = (self.nap * 2).clamp(FIRST_NAP, LONGEST_NAP);
            until = until.min(self.scheduler.now() + self.nap);
        }
        Some(until)
    }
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
