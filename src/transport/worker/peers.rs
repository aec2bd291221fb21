//! The peers in use, by slot, and when each is looked at: one run queue, one set of timers, and the
//! lanes that must be polled. A peer that is in none of them costs a turn nothing.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
    mem,
    ops::Range,
    time::Duration,
};

use crate::{
    transport::{control::Hold, peer::Fault, proto::Remote, wire::PeerId},
    verbs::raw::{NEVER, Time},
};

/// How soon a peer that has begun to wait for something is first looked at.
const FIRST_TICK: Duration = Duration::from_micros(250);
/// The slot of no peer.
const NOWHERE: u32 = u32::MAX;

pub struct Entry {
    pub remote: Remote,
    /// Turns in a row that have left its next message in its lane.
    pub passed_over: u32,
    /// When its queue pair was stopped, if it has failed.
    pub stopped_at: Option<Time>,
    /// The control task was asked to assist, and has had no reason to stop.
    pub is_assisted: bool,
    /// Its backlog waits for a ring to be mapped, which takes as long as the peer is paused.
    pub hold: Option<Hold>,
    /// Since the last census, a call has asked it for something in vain and left no operation.
    pub is_awaited: bool,
    is_runnable: bool,
    /// The slots before and after it in the circle of polled lanes, or [`NOWHERE`].
    neighbours: [u32; 2],

    is_starved: bool,
    timer: Time,
}

impl Entry {
    #[inline(always)]
    pub fn slot(&self) -> u32 {
        self.remote.peer.id().slot()
    }

    /// Whether its ring is to be polled, and no packet has come.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.remote.peer.lane.as_rc().is_some_and(|lane| lane.is_idle())
    }

    fn is_polled(&self) -> bool {
        self.neighbours[1] != NOWHERE
    }
}

pub struct Peers {
    entries: Vec<Option<Box<Entry>>>,
    /// Theirs, or [`PeerId::ANY`], side by side.
    ids: Vec<PeerId>,
    /// The lane whose turn it is, and how many are in the circle.
    next_polled: u32,
    polled: usize,
    runnable: VecDeque<u32>,
    /// Those that wait for a buffer or a UD slot, oldest first.
    starved: VecDeque<u32>,
    /// A timer that is not its peer's any more is skipped.
    timers: BinaryHeap<Reverse<(Time, u32)>>,
    /// The last reading of the clock.
    now: Time,
}

impl Peers {
    pub fn new() -> Self {
        let (entries, runnable, starved, timers) = Default::default();
        Self {
            entries,
            ids: Vec::new(),
            next_polled: NOWHERE,
            polled: 0,
            runnable,
            starved,
            timers,
            now: Time::ZERO,
        }
    }

    #[inline(always)]
    pub fn at(&mut self, slot: u32) -> Option<&mut Entry> {
        self.entries.get_mut(slot as usize)?.as_deref_mut()
    }

    #[inline(always)]
    pub fn get(&mut self, id: PeerId) -> Option<&mut Entry> {
        if *self.ids.get(id.index())? != id {
            std::hint::cold_path();
            return None;
        }
        // SAFETY: there are as many entries as ids. An empty one's is `ANY`, which is of no slot.
        Some(unsafe {
            self.entries.get_unchecked_mut(id.index()).as_deref_mut().unwrap_unchecked()
        })
    }

    /// Whether it is in use, or is [`PeerId::ANY`].
    #[inline(always)]
    pub fn has(&self, id: PeerId) -> bool {
        match self.ids.get(id.index()) {
            Some(&present) => present == id,
            None => id == PeerId::ANY,
        }
    }

    pub fn find(&self, id: PeerId) -> Option<&Remote> {
        Some(&self.entries.get(id.index())?.as_ref()?.remote).filter(|it| it.peer.id() == id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Remote> {
        self.entries.iter().flatten().map(|entry| &entry.remote)
    }

    /// Whether a peer has work that cannot wait for the owner's next call.
    pub fn needs_help(&self) -> bool {
        let is_needy =
            |it: &Entry| it.is_assisted || it.is_runnable || it.remote.peer.fault().is_some();
        self.entries.iter().flatten().any(|entry| is_needy(entry))
    }

    /// Every slot that may be in use.
    pub fn slots(&self) -> Range<u32> {
        0..self.entries.len() as u32
    }

    pub fn insert(&mut self, remote: Remote) {
        let index = remote.peer.id().index();
        self.stop_polling(remote.peer.id().slot());
        self.entries.resize_with(self.entries.len().max(index + 1), || None);
        self.ids.resize(self.entries.len(), PeerId::ANY);
        self.ids[index] = remote.peer.id();
        self.entries[index] = Some(Box::new(Entry {
            remote,
            passed_over: 0,
            stopped_at: None,
            is_assisted: false,
            hold: None,
            is_awaited: false,
            is_runnable: false,
            neighbours: [NOWHERE; 2],
            is_starved: false,
            timer: NEVER,
        }));
    }

    pub fn remove(&mut self, slot: u32) -> Option<Remote> {
        self.stop_polling(slot);
        *self.ids.get_mut(slot as usize)? = PeerId::ANY;
        Some(self.entries[slot as usize].take()?.remote)
    }

    /// Puts a peer on the run queue.
    #[inline]
    pub fn wake(&mut self, slot: u32) {
        if self.at(slot).is_some_and(|entry| !mem::replace(&mut entry.is_runnable, true)) {
            self.runnable.push_back(slot);
        }
    }

    #[inline(always)]
    pub fn runnable(&self) -> usize {
        self.runnable.len()
    }

    pub fn next_runnable(&mut self) -> Option<u32> {
        let slot = self.runnable.pop_front()?;
        self.at(slot).into_iter().for_each(|entry| entry.is_runnable = false);
        Some(slot)
    }

    /// How many lanes are polled.
    #[inline(always)]
    pub fn polled(&self) -> usize {
        self.polled
    }

    /// The polled lanes in turn, round and round, which is fair to them under wildcard receives.
    #[inline(always)]
    pub fn next_polled(&mut self) -> Option<&mut Entry> {
        let entry = self.entries.get_mut(self.next_polled as usize)?.as_deref_mut()?;
        self.next_polled = entry.neighbours[1];
        Some(entry)
    }

    /// Passes over idle lanes, for at least that many `glances`. Returns whether the next is busy.
    #[inline(always)]
    pub fn next_busy(&mut self, glances: usize) -> bool {
        let mut looks = 0;
        while let Some(Some(entry)) = self.entries.get(self.next_polled as usize) {
            if !entry.is_idle() {
                return true;
            }
            (self.next_polled, looks) = (entry.neighbours[1], looks + 1);
            if looks >= self.polled.max(glances) {
                break;
            }
        }
        false
    }

    /// Undoes [`Peers::next_polled`], which gave this lane.
    #[inline(always)]
    pub fn poll_again(&mut self, slot: u32) {
        self.next_polled = slot;
    }

    /// Makes this lane the last to be polled, if it is polled.
    pub fn poll_last(&mut self, slot: u32) {
        if let Some(entry) = self.at(slot).filter(|entry| entry.is_polled()) {
            self.next_polled = entry.neighbours[1];
        }
    }

    #[inline]
    pub fn start_polling(&mut self, slot: u32) {
        let is_readable = |it: &Entry| !it.remote.peer.fault().is_some_and(Fault::ends_reading);
        if self.at(slot).is_some_and(|entry| !entry.is_polled() && is_readable(entry)) {
            let first = if self.polled == 0 { slot } else { self.next_polled };
            let last =
                self.at(first).filter(|it| it.is_polled()).map_or(slot, |it| it.neighbours[0]);
            self.join(last, slot);
            self.join(slot, first);
            (self.next_polled, self.polled) = (first, self.polled + 1);
        }
    }

    pub fn stop_polling(&mut self, slot: u32) {
        let Some(entry) = self.at(slot).filter(|entry| entry.is_polled()) else { return };
        let [before, after] = mem::replace(&mut entry.neighbours, [NOWHERE; 2]);
        self.polled -= 1;
        if self.polled == 0 {
            self.next_polled = NOWHERE;
            return;
        }
        self.join(before, after);
        if self.next_polled == slot {
            self.next_polled = after;
        }
    }

    fn join(&mut self, before: u32, after: u32) {
        self.at(before).into_iter().for_each(|entry| entry.neighbours[1] = after);
        self.at(after).into_iter().for_each(|entry| entry.neighbours[0] = before);
    }

    pub fn starve(&mut self, slot: u32) {
        if self.at(slot).is_some_and(|entry| !mem::replace(&mut entry.is_starved, true)) {
            self.starved.push_back(slot);
        }
    }

    pub fn starved(&self) -> usize {
        self.starved.len()
    }

    /// Wakes the peers that have waited longest for what a completion has freed.
    #[inline]
    pub fn feed(&mut self) {
        // Two, so that what one did not need is not left unused.
        for _ in 0..2 {
            let Some(slot) = self.starved.pop_front() else { return };
            self.at(slot).into_iter().for_each(|entry| entry.is_starved = false);
            self.wake(slot);
        }
    }

    #[inline(always)]
    pub fn has_timers(&self) -> bool {
        !self.timers.is_empty()
    }

    pub fn next_timer(&self) -> Time {
        self.timers.peek().map_or(NEVER, |timer| timer.0.0)
    }

    /// Sets a timer without reading the clock, so it may fire early.
    pub fn tick_soon(&mut self, slot: u32) {
        self.tick_at(slot, self.now + FIRST_TICK);
    }

    /// Keeps an earlier timer.
    pub fn tick_at(&mut self, slot: u32, at: Time) {
        if let Some(entry) = self.at(slot).filter(|entry| at < entry.timer) {
            entry.timer = at;
            self.timers.push(Reverse((at, slot)));
        }
    }

    /// Spares idle turns the clock, if that was the last one.
    pub fn stop_timer(&mut self, slot: u32) {
        self.at(slot).into_iter().for_each(|entry| entry.timer = NEVER);
        while let Some(&Reverse((at, slot))) = self.timers.peek()
            && self.at(slot).is_none_or(|entry| entry.timer != at)
        {
            self.timers.pop();
        }
    }

    /// A peer whose timer has run out.
    pub fn next_due(&mut self, now: Time) -> Option<u32> {
        self.now = now;
        while self.next_timer() <= now {
            let Reverse((at, slot)) = self.timers.pop()?;
            if let Some(entry) = self.at(slot).filter(|entry| entry.timer == at) {
                entry.timer = NEVER;
                return Some(slot);
            }
        }
        None
    }
}
