//! A batch of requests on their way: the window, the retries and the matching of replies.
//!
//! Replies come in any order. A lost datagram is sent again after later ones, agents work at
//! different speeds, and a transaction id implies no order. So a reply finds its request by id
//! alone. Every try has an id of its own, which the kernel insists on while the last is pending,
//! and whatever bears an id that is no longer awaited is dropped.
//!
//! This module does no I/O and reads no clock.

use std::{
    collections::{HashMap, VecDeque},
    fmt,
    time::Duration,
};

use super::wire::{self, BadReply, Data, Query};

/// The kernel reports each timeout itself. This long after it should have, we stop waiting for it.
const GRACE: Duration = Duration::from_millis(500);
/// Short tries get past losses quickly; a longer last one lets a slow agent be heard.
const LAST_TRY_FACTOR: u32 = 4;
/// A LID that left this many requests unanswered, and answered none, is asked no more.
const SILENCE_LIMIT: u8 = 3;

#[derive(Clone, Copy, Debug)]
pub(in crate::fabric) struct Limits {
    pub window: usize,
    pub timeout: Duration,
    pub retries: u8,
}

/// Why a request has no answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::fabric) enum NoAnswer {
    Silent { tries: u16 },
    Malformed,
    Busy,
    Refused(u16),
    Abandoned,
}

impl fmt::Display for NoAnswer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Silent { tries: 1 } => f.write_str("got no reply"),
            Self::Silent { tries } => write!(f, "got no reply in {tries} tries"),
            Self::Malformed => f.write_str("got a malformed reply"),
            Self::Busy => f.write_str("found the agent busy"),
            Self::Refused(status) => {
                write!(
                    f,
                    "was refused with status {status:#06x} ({})",
                    wire::explain_status(status)
                )
            }
            Self::Abandoned => f.write_str("was not sent, because that LID answers nothing"),
        }
    }
}

pub(in crate::fabric) type Answer = Result<Data, NoAnswer>;

/// A datagram to send now.
#[derive(Debug)]
pub(in crate::fabric) struct Outgoing<'q> {
    pub query: &'q Query,
    pub transaction: u32,
    pub timeout: Duration,
}

#[derive(Clone, Copy)]
struct Try {
    request: usize,
    /// The tries of this request that came before.
    earlier: u8,
}

struct Pending {
    attempt: Try,
    transaction: u32,
    deadline: Duration,
}

#[derive(Clone, Copy)]
enum Heard {
    Something,
    Nothing { unanswered: u8 },
}

pub(in crate::fabric) struct Exchange<'q> {
    queries: &'q [Query],
    limits: Limits,
    /// It outlives the batch, so that a straggler cannot pass for a reply in the next one.
    last_transaction: &'q mut u32,
    waiting: VecDeque<Try>,
    pending: Vec<Pending>,
    heard: HashMap<u16, Heard>,
    answers: Vec<Answer>,
}

impl<'q> Exchange<'q> {
    pub(in crate::fabric) fn new(
        queries: &'q [Query],
        limits: Limits,
        last_transaction: &'q mut u32,
    ) -> Self {
        Self {
            queries,
            limits,
            last_transaction,
            waiting: (0..queries.len()).map(|request| Try { request, earlier: 0 }).collect(),
            pending: Vec::with_capacity(limits.window),
            heard: HashMap::new(),
            answers: vec![Err(NoAnswer::Abandoned); queries.len()],
        }
    }

    /// The next datagram, if there is one and the window has room.
    pub(in crate::fabric) fn next_to_send(&mut self, now: Duration) -> Option<Outgoing<'q>> {
        while self.pending.len() < self.limits.window {
            let attempt = self.waiting.pop_front()?;
            let query = &self.queries[attempt.request];
            let heard = query.lid().and_then(|lid| self.heard.get(&lid));
            let silent = matches!(heard, Some(Heard::Nothing { unanswered: SILENCE_LIMIT.. }));
            if silent && attempt.earlier == 0 {
                continue;
            }
            let is_last_retry = attempt.earlier > 0 && attempt.earlier == self.limits.retries;
            let timeout = self.limits.timeout * if is_last_retry { LAST_TRY_FACTOR } else { 1 };
            let transaction = self.last_transaction.wrapping_add(1).max(1);
            *self.last_transaction = transaction;
            self.pending.push(Pending { attempt, transaction, deadline: now + timeout + GRACE });
            return Some(Outgoing { query, transaction, timeout });
        }
        None
    }

    /// When to call [`Exchange::expire`], or `None` if nothing is awaited.
    pub(in crate::fabric) fn deadline(&self) -> Option<Duration> {
        self.pending.iter().map(|pending| pending.deadline).min()
    }

    /// Takes a datagram from the fabric, and says whether it was awaited.
    pub(in crate::fabric) fn on_reply(&mut self, mad: &[u8]) -> bool {
        let Some(attempt) = self.claim(mad) else { return false };
        let query = &self.queries[attempt.request];
        if let Some(lid) = query.lid() {
            self.heard.insert(lid, Heard::Something);
        }
        match query.decode(mad) {
            Ok(data) => self.answers[attempt.request] = Ok(data),
            Err(BadReply::Refused(status)) => {
                self.answers[attempt.request] = Err(NoAnswer::Refused(status));
            }
            Err(BadReply::Busy) => self.retry(attempt, NoAnswer::Busy),
            Err(BadReply::Malformed) => self.retry(attempt, NoAnswer::Malformed),
        }
        true
    }

    /// Takes back a request that the kernel gave up on, and says whether it was awaited.
    pub(in crate::fabric) fn on_unanswered(&mut self, mad: &[u8]) -> bool {
        self.claim(mad).map(|attempt| self.on_silence(attempt)).is_some()
    }

    /// Gives up on the tries that are overdue.
    pub(in crate::fabric) fn expire(&mut self, now: Duration) {
        while let Some(overdue) = self.pending.iter().position(|pending| pending.deadline <= now) {
            let attempt = self.pending.swap_remove(overdue).attempt;
            self.on_silence(attempt);
        }
    }

    /// The number of requests whose fate is known.
    pub(in crate::fabric) fn settled(&self) -> usize {
        self.queries.len() - self.waiting.len() - self.pending.len()
    }

    /// The answers, in the order of the requests.
    pub(in crate::fabric) fn finish(self) -> Vec<Answer> {
        self.answers
    }

    fn claim(&mut self, mad: &[u8]) -> Option<Try> {
        let transaction = wire::transaction(mad)?;
        let slot = self.pending.iter().position(|pending| pending.transaction == transaction)?;
        Some(self.pending.swap_remove(slot).attempt)
    }

    fn on_silence(&mut self, attempt: Try) {
        self.retry(attempt, NoAnswer::Silent { tries: u16::from(attempt.earlier) + 1 });
        if attempt.earlier == self.limits.retries
            && let Some(lid) = self.queries[attempt.request].lid()
            && let Heard::Nothing { unanswered } =
                self.heard.entry(lid).or_insert(Heard::Nothing { unanswered: 0 })
        {
            *unanswered = unanswered.saturating_add(1);
        }
    }

    fn retry(&mut self, attempt: Try, cause: NoAnswer) {
        self.answers[attempt.request] = Err(cause);
        if attempt.earlier < self.limits.retries {
            self.waiting.push_front(Try { earlier: attempt.earlier + 1, ..attempt });
        }
    }
}
