//! The sending half of a connection: go-back-N, its two retry counters and its timer.
//!
//! It takes the time as an argument and does no I/O. Positions are PSNs that do not wrap.

use std::collections::VecDeque;

use super::{
    agenda::{NEVER, Nanos, nanos},
    packet::{PSN_MASK, Response, distance},
};
use crate::{
    provider::work::status,
    units::{Retry, RnrRetry, RnrTimer},
};

/// Packets that may be unacknowledged.
const WINDOW: u64 = 1024;

/// What sequencing needs to know of a work request.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    /// Its own packets, or those of the response if it fetches.
    pub packets: u64,
    /// A read or an atomic: only its response completes it.
    pub fetches: bool,
    pub fence: bool,
}

struct Request<W> {
    work: W,
    shape: Shape,
    first: u64,
    /// Fetching requests ever queued before it.
    earlier_fetches: u64,
    fault: Option<u32>,
}

impl<W> Request<W> {
    fn end(&self) -> u64 {
        self.first + self.shape.packets
    }
}

/// A packet of a request.
pub(super) struct Turn<'a, W> {
    pub work: &'a W,
    pub index: u64,
    pub psn: u32,
}

pub(super) struct Requester<W> {
    queue: VecDeque<Request<W>>,
    retry: Retry,
    max_fetches: u64,
    fetches_queued: u64,
    /// The oldest position that is not acknowledged.
    unacked: u64,
    /// The position to transmit next.
    next: u64,
    /// One past the highest position ever transmitted.
    frontier: u64,
    retries_used: u8,
    rnr_retries_used: u8,
    deadline: Nanos,
    /// The deadline ends an RNR wait, and is no ACK timeout.
    paused: bool,
    /// Went back and has had no progress since, so further gaps in the responses are old news.
    recovering: bool,
    failure: Option<u32>,
}

impl<W> Requester<W> {
    pub fn new(psn: u32, retry: Retry, max_fetches: u8) -> Self {
        let start = u64::from(psn & PSN_MASK);
        Self {
            queue: VecDeque::new(),
            retry,
            max_fetches: max_fetches.max(1).into(),
            fetches_queued: 0,
            unacked: start,
            next: start,
            frontier: start,
            retries_used: 0,
            rnr_retries_used: 0,
            deadline: NEVER,
            paused: false,
            recovering: false,
            failure: None,
        }
    }

    pub fn retry(&self) -> Retry {
        self.retry
    }

    /// When to call [`Requester::on_timer`].
    pub fn deadline(&self) -> Nanos {
        self.deadline
    }

    pub fn push(&mut self, work: W, shape: Shape) {
        let first = self.queue.back().map_or(self.unacked, Request::end);
        let earlier_fetches = self.fetches_queued;
        self.fetches_queued += u64::from(shape.fetches);
        self.queue.push_back(Request { work, shape, first, earlier_fetches, fault: None });
    }

    /// The packet that may go out now.
    pub fn turn(&self) -> Option<Turn<'_, W>> {
        let request = self.queue.get(self.index_of(self.next))?;
        let fetching = request.earlier_fetches - self.queue[0].earlier_fetches;
        let held = self.paused
            || request.fault.is_some()
            || self.next - self.unacked >= WINDOW
            || (request.shape.fence && fetching > 0)
            || (request.shape.fetches && fetching >= self.max_fetches);
        (!held).then(|| Self::turn_at(request, self.next))
    }

    /// The packet of [`Requester::turn`] went out. Returns whether it had done so before.
    pub fn transmitted(&mut self, now: Nanos) -> bool {
        let repeated = self.next < self.frontier;
        let request = &self.queue[self.index_of(self.next)];
        self.next = if request.shape.fetches { request.end() } else { self.next + 1 };
        self.frontier = self.frontier.max(self.next);
        if self.deadline == NEVER {
            self.restart_timer(now);
        }
        repeated
    }

    /// On an unreliable service, what is transmitted is done.
    pub fn assume_delivered(&mut self) {
        self.unacked = self.next;
        self.deadline = NEVER;
    }

    /// The packet of [`Requester::turn`] cannot be built. Its request fails once it is the oldest.
    pub fn cannot_transmit(&mut self, status: u32) {
        let index = self.index_of(self.next);
        self.queue[index].fault = Some(status);
    }

    /// Takes in a response. For data that is next in line, `place` stores it or gives a status.
    pub fn on_response(
        &mut self,
        now: Nanos,
        psn: u32,
        response: Response,
        place: impl FnOnce(Turn<'_, W>) -> Result<(), u32>,
    ) {
        let Ok(ahead) = u64::try_from(distance(self.unacked as u32, psn)) else { return };
        let position = self.unacked + ahead;
        if position >= self.frontier {
            return;
        }
        // Every response acknowledges what came before it, but cannot stand in for lost data.
        let end = position + u64::from(response == Response::Ack);
        self.progress(now, self.first_unanswered_fetch(end).unwrap_or(end));
        if self.unacked < end {
            if !self.recovering {
                self.go_back();
            }
            return;
        }
        match response {
            Response::Ack => {}
            Response::Data => {
                let request = &self.queue[self.index_of(position)];
                let placed = match request.shape.fetches {
                    true => place(Self::turn_at(request, position)),
                    false => Err(status::BAD_RESPONSE),
                };
                match placed {
                    Ok(()) => self.progress(now, position + 1),
                    Err(status) => self.failure = Some(status),
                }
            }
            Response::RnrNak(_) if self.paused => {}
            Response::SequenceNak => self.go_back(),
            Response::RnrNak(timer) => self.pause(now, timer),
            Response::FatalNak(status) => self.failure = Some(status),
        }
    }

    /// Returns whether an acknowledgement was overdue.
    pub fn on_timer(&mut self, now: Nanos) -> bool {
        if now < self.deadline {
            return false;
        }
        self.deadline = NEVER;
        let timed_out = !std::mem::take(&mut self.paused);
        if timed_out {
            self.go_back();
        }
        timed_out
    }

    /// The oldest request and its status, if it is over. After a failure, drain the rest.
    pub fn pop_finished(&mut self) -> Option<(W, u32)> {
        let oldest = self.queue.front()?;
        let status = match oldest.end() <= self.unacked {
            true => status::SUCCESS,
            false => self.failure.or(oldest.fault)?,
        };
        self.queue.pop_front().map(|request| (request.work, status))
    }

    /// Gives up every request.
    pub fn drain(&mut self) -> impl Iterator<Item = W> + use<W> {
        let fresh = Self::new(self.frontier as u32, self.retry, self.max_fetches as u8);
        std::mem::replace(self, fresh).queue.into_iter().map(|request| request.work)
    }

    fn index_of(&self, position: u64) -> usize {
        self.queue.partition_point(|request| request.end() <= position)
    }

    fn turn_at(request: &Request<W>, position: u64) -> Turn<'_, W> {
        let psn = position as u32 & PSN_MASK;
        Turn { work: &request.work, index: position - request.first, psn }
    }

    fn first_unanswered_fetch(&self, end: u64) -> Option<u64> {
        let mut before_end = self.queue.iter().take_while(|request| request.first < end);
        let fetch = before_end.find(|request| request.shape.fetches)?;
        Some(fetch.first.max(self.unacked))
    }

    fn progress(&mut self, now: Nanos, unacked: u64) {
        if unacked > self.unacked {
            self.unacked = unacked;
            self.next = self.next.max(unacked);
            (self.retries_used, self.rnr_retries_used) = (0, 0);
            (self.paused, self.recovering) = (false, false);
            self.restart_timer(now);
        }
    }

    fn restart_timer(&mut self, now: Nanos) {
        let timeout = self.retry.ack_timeout.duration().filter(|_| self.next > self.unacked);
        self.deadline = timeout.map_or(NEVER, |timeout| now + nanos(timeout));
    }

    fn go_back(&mut self) {
        if self.retries_used == self.retry.retry_cnt.get() {
            self.failure = Some(status::RETRY_EXCEEDED);
            return;
        }
        self.retries_used += 1;
        (self.next, self.recovering) = (self.unacked, true);
        if !self.paused {
            self.deadline = NEVER;
        }
    }

    fn pause(&mut self, now: Nanos, timer: RnrTimer) {
        if self.retry.rnr_retry != RnrRetry::INFINITE {
            if self.rnr_retries_used == self.retry.rnr_retry.get() {
                self.failure = Some(status::RNR_RETRY_EXCEEDED);
                return;
            }
            self.rnr_retries_used += 1;
        }
        // The peer answered, so earlier losses no longer count against it.
        self.retries_used = 0;
        (self.paused, self.recovering) = (true, true);
        (self.next, self.deadline) = (self.unacked, now + nanos(timer.duration()));
    }
}
