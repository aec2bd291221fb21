//! Waiting for an endpoint among a program's other descriptors.

use std::{os::fd::BorrowedFd, thread, time::Duration};

use super::Endpoint;
use crate::{Result, transport::worker::Worker, verbs::raw::Time};

/// The longest that a busy endpoint keeps an event loop from its other descriptors.
const LONGEST_SPIN: Duration = Duration::from_micros(50);

impl Endpoint {
    /// A descriptor for event loops. After [`Endpoint::prepare_to_wait`] has returned true, it
    /// becomes readable when the endpoint next needs [`Endpoint::progress`].
    pub fn event_fd(&self) -> Result<BorrowedFd<'_>> {
        self.check()?;
        self.control().owner().fd()
    }

    /// Call before each wait on [`Endpoint::event_fd`]. False means that something has happened:
    /// look at your requests, then call it again.
    ///
    /// A ring write wakes nobody. So until the endpoint has been idle for
    /// [`sleep_after`](crate::Config::sleep_after), this polls for up to 50 µs and then leaves the
    /// descriptor readable.
    pub fn prepare_to_wait(&mut self) -> bool {
        let mut news = self.last_news;
        let may_wait = self.prepare_to_wait_knowing(&mut news);
        self.last_news = news;
        may_wait
    }

    /// For a waiter that has looked at the [news](Worker::news) up to `known`.
    pub(super) fn prepare_to_wait_knowing(&mut self, known: &mut u64) -> bool {
        let last_wait = self.last_wait;
        let Some(mut worker) = self.try_enter() else { return false };
        let (pace, clock) = (worker.habits.pace, worker.scheduler());
        let (is_virtual, mut now) = (clock.is_virtual(), clock.now());
        let idle = worker.idle_for();
        if is_virtual || idle >= pace.sleep_after {
            // Another call, or the control thread, may have taken in what the program has not looked for since.
            let may_wait = worker.news() == *known && arm(&mut worker);
            *known = worker.news();
            return may_wait;
        }
        if idle >= pace.yield_after {
            thread::yield_now();
        }

        loop {
            if (0..8).any(|_| worker.spin()) {
                worker.note_work();
                return false;
            }
            if now.saturating_sub(last_wait) >= LONGEST_SPIN {
                break;
            }
            now = worker.scheduler().now();
        }
        worker.control().owner().wake();
        drop(worker);
        self.last_wait = now;
        true
    }
}

/// Makes the owner's descriptor readable at the next event. Returns false if one came meanwhile.
pub(super) fn arm(worker: &mut Worker) -> bool {
    worker.control().owner().wait(Time::ZERO);
    let until = worker.prepare_to_sleep(worker.habits.shares_waiter);
    until.map(|until| worker.control().owner().set_alarm(until)).is_some()
}
