//! The virtual time, and what is to happen when.

use std::{cmp::Ordering, collections::BinaryHeap, time::Duration};

use super::{packet::Packet, table::Id};
use crate::units::Lid;

pub(super) type Nanos = u64;

/// What an empty poll takes on a busy fabric.
pub(super) const SHORTEST_STEP: Nanos = 250;

/// After 146 years. Nothing is scheduled this late, and sums of two times cannot overflow.
pub(super) const NEVER: Nanos = 1 << 62;

pub(super) fn nanos(duration: Duration) -> Nanos {
    duration.as_nanos().min(NEVER.into()) as Nanos
}

pub(super) enum Happening {
    /// This adapter's link is free for another packet.
    Transmit(Lid),
    /// A packet reaches this adapter.
    Arrive(Lid, Box<Packet>),
    /// This adapter takes a step with the oldest packet in its buffer.
    Process(Lid),
    QpTimer(Id),
    /// This queue pair found its completion queue overrun.
    QpFatal(Id),
    TaskTimer(Id),
    Alarm(Id),
}

struct Entry {
    at: Nanos,
    /// Breaks ties, first come first served.
    serial: u64,
    what: Happening,
}

impl Ord for Entry {
    fn cmp(&self, other: &Self) -> Ordering {
        other.at.cmp(&self.at).then(other.serial.cmp(&self.serial))
    }
}

impl PartialOrd for Entry {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Entry {
    fn eq(&self, other: &Self) -> bool {
        self.serial == other.serial
    }
}

impl Eq for Entry {}

#[derive(Default)]
pub(super) struct Agenda {
    pub now: Nanos,
    /// A sleeping thread has something new to look at.
    pub stirred: bool,
    entries: BinaryHeap<Entry>,
    serial: u64,
}

impl Agenda {
    pub fn schedule(&mut self, at: Nanos, what: Happening) {
        if at < NEVER {
            self.stirred |= at < self.next();
            self.serial += 1;
            self.entries.push(Entry { at: at.max(self.now), serial: self.serial, what });
        }
    }

    pub fn next(&self) -> Nanos {
        self.entries.peek().map_or(NEVER, |entry| entry.at)
    }

    pub fn pop_due(&mut self) -> Option<Happening> {
        if self.next() > self.now {
            return None;
        }
        self.entries.pop().map(|entry| entry.what)
    }
}

/// Keeps one entry in the agenda for a deadline that mostly moves away. The entry may come early,
/// so its owner checks the deadline and sets the timer again.
pub(super) struct Timer(Nanos);

impl Timer {
    pub const IDLE: Self = Self(NEVER);

    pub fn set(&mut self, agenda: &mut Agenda, deadline: Nanos, what: Happening) {
        if deadline < self.0 {
            self.0 = deadline;
            agenda.schedule(deadline, what);
        }
    }

    pub fn fired(&mut self, now: Nanos) {
        if self.0 <= now {
            *self = Self::IDLE;
        }
    }
}
