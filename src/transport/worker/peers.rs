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
    transport::{proto::Remote, wire::PeerId},
    verbs::raw::{NEVER, Time},
};

/// How soon a peer that has begun to wait for something is first looked at.
const FIRST_TICK: Duration = Duration::from_micros(250);

pub struct Entry {
    pub remote: Remote,
    /// Turns in a row that have left its next message in its lane.
    pub passed_over: u32,
    /// When its queue pair was stopped, if it has failed.
    pub stopped_at: Option<Time>,
    /// The control task was asked to assist, and has had no reason to stop.
    pub is_assisted: bool,
    is_runnable: bool,
    is_polled: bool,
    is_starved: bool,
    timer: Time,
}

#[derive(Default)]
pub struct Peers {
    entries: Vec<Option<Box<Entry>>>,
    polled: Vec<u32>,
    runnable: VecDeque<u32>,
    /// Those that wait for a buffer or a UD slot, oldest first.
    starved: VecDeque<u32>,
    /// A timer that is not its peer's any more is skipped.
    timers: BinaryHeap<Reverse<(Time, u32)>>,
    /// The last reading of the clock.
    now: Time,
}

impl Peers {
    #[inline(always)]
    pub fn at(&mut self, slot: u32) -> Option<&mut Entry> {
        self.entries.get_mut(slot as usize)?.as_deref_mut()
    }

    #[inline(always)]
    pub fn get(&mut self, id: PeerId) -> Option<&mut Entry> {
        self.at(id.slot()).filter(|entry| entry.remote.peer.id() == id)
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
        self.entries.resize_with(self.entries.len().max(index + 1), || None);
        self.entries[index] = Some(Box::new(Entry {
            remote,
            passed_over: 0,
            stopped_at: None,
            is_assisted: false,
            is_runnable: false,
            is_polled: false,
            is_starved: false,
            timer: NEVER,
        }));
    }

    pub fn remove(&mut self, slot: u32) -> Option<Remote> {
        self.stop_polling(slot);
        Some(self.entries.get_mut(slot as usize)?.take()?.remote)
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

    #[inline(always)]
    pub fn polled(&self) -> &[u32] {
        &self.polled
    }

    /// Whether a polled lane has a packet, or needs polling no more.
    #[inline(always)]
    pub fn is_busy(&self, slot: u32) -> bool {
        let entry = self.entries.get(slot as usize).and_then(|entry| entry.as_ref());
        !entry.and_then(|entry| entry.remote.peer.lane.as_rc()).is_some_and(|lane| lane.is_idle())
    }

    /// The place of the first polled lane that is busy. It takes at least that many `glances`.
    #[inline(always)]
    pub fn first_busy(&self, mut glances: usize) -> Option<usize> {
        loop {
            let busy = self.polled.iter().position(|&slot| self.is_busy(slot));
            if busy.is_some() || !(1..glances).contains(&self.polled.len()) {
                return busy;
            }
            glances -= self.polled.len();
        }
    }

    #[inline]
    pub fn start_polling(&mut self, slot: u32) {
        let Some(entry) = self.at(slot).filter(|entry| !entry.is_polled) else { return };
        if !entry.remote.peer.fault().is_some_and(|fault| fault.ends_reading()) {
            entry.is_polled = true;
            self.polled.push(slot);
        }
    }

    pub fn stop_polling(&mut self, slot: u32) {
        if self.at(slot).is_some_and(|entry| mem::take(&mut entry.is_polled)) {
            self.polled.retain(|&polled| polled != slot);
        }
    }

    /// Moves the first `count` polled peers behind the others.
    #[inline(always)]
    pub fn rotate_polled(&mut self, count: usize) {
        if count < self.polled.len() {
            self.polled.rotate_left(count);
        }
    }

    pub fn starve(&mut self, slot: u32) {
        if self.at(slot).is_some_and(|entry| !mem::replace(&mut entry.is_starved, true)) {
            self.starved.push_back(slot);
        }
    }

    /// Wakes the peer that has waited longest for what a completion has freed.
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
