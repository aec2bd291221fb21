//! The events of one completion channel.

use std::{
    collections::{HashSet, VecDeque},
    mem,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;

use crate::verbs::raw::{Channel, Waiter};

/// The device's events, and our own for the flushes that no device reports: those of a queue pair
/// that was dropped or reset.
pub(in crate::verbs) struct ChannelEvents {
    pub channel: Arc<dyn Channel>,
    pub waiter: Arc<dyn Waiter>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    armed: HashSet<u64>,
    raised: VecDeque<u64>,
    /// The waiter may still hold a wake of ours.
    woken: bool,
    /// Who sleeps on this channel among others.
    guest: Option<Weak<dyn Waiter>>,
}

impl ChannelEvents {
    pub fn new(channel: Arc<dyn Channel>, waiter: Arc<dyn Waiter>) -> Self {
        Self { channel, waiter, state: Mutex::default() }
    }

    /// Has our own events wake `guest` too.
    pub fn also_wake(&self, guest: &Arc<dyn Waiter>) {
        self.state.lock().guest = Some(Arc::downgrade(guest));
    }

    /// Either a later [`ChannelEvents::raise`] finds the queue armed, or the caller's next poll
    /// sees all that came before the last one.
    pub fn note_armed(&self, queue: u64) {
        self.state.lock().armed.insert(queue);
    }

    /// Raises an event for `queue`, if it is armed.
    pub fn raise(&self, queue: u64) {
        let mut state = self.state.lock();
        if state.armed.remove(&queue) {
            state.raised.push_back(queue);
            state.woken = true;
            self.waiter.wake();
            state.guest.iter().filter_map(Weak::upgrade).for_each(|guest| guest.wake());
        }
    }

    /// For a queue that is dropped.
    pub fn forget(&self, queue: u64) {
        let mut state = self.state.lock();
        state.armed.remove(&queue);
        state.raised.retain(|&raised| raised != queue);
    }

    pub fn next(&self) -> Option<u64> {
        let mut state = self.state.lock();
        if mem::take(&mut state.woken) {
            // This uses up the wake, so that the descriptor falls silent.
            self.waiter.wait(Duration::ZERO);
        }
        let queue = state.raised.pop_front().or_else(|| self.channel.next_event())?;
        state.armed.remove(&queue);
        if !state.raised.is_empty() {
            state.woken = true;
            self.waiter.wake();
        }
        Some(queue)
    }
}
