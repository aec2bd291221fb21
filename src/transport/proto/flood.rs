//! Keeping what a peer sends, and no receive takes, under `max_unexpected`.
//!
//! Past half the cap, a peer with more than its share is told to announce its messages and keep
//! their bytes, unless they are tiny. Past the cap it is told to hold them back. A receive may then wait for a message
//! that has not left, so the receiver asks: the sender searches its backlog, and announces the first
//! that fits out of order. That is right only if the earliest receive to take the message is one
//! that asked the very same, so the receiver gives a verdict, and the backlog waits for it. A
//! receive that may time out gives its verdict when it ends, so that the message can go back.

use std::collections::{HashSet, VecDeque};

use crate::transport::{
    matching::{ANNOUNCEMENT_COST, Matching, Unexpected},
    op::{OpId, Owner, Sighting, Watch},
    peer::Peer,
    wire::{Announcement, Match, PeerId, Signal, Status, Terms, Throttle, Violation},
};

/// Announcements that a peer may always have here, whatever the cap.
const FEW_ANNOUNCEMENTS: usize = 256;
/// Questions that may wait besides those of posted receives, such as those of probes.
const FEW_QUESTIONS: usize = 64;
/// What a window of the longest packets costs, twice over. A ring adds to it.
const WINDOW_COST: usize = 1 << 20;

/// The receiving half.
#[derive(Default)]
pub struct Limiter {
    throttle: Throttle,
    /// What has come past the cap although the throttle forbade it.
    excess: usize,
    /// Of its largest ring, whose packets may be in the excess after the ring has gone.
    ring_cells: usize,
    /// Tiny messages that have come in place of announcements, and count as such.
    tiny: usize,
    questions: Questions,
    asked: Option<Match>,
    /// The serial of a message that was found, while its receive may time out.
    undecided: Option<u64>,
    /// The tag of a message that was found for no receive.
    beyond: Option<u64>,
}

/// What is still to be asked of one peer.
#[derive(Default)]
struct Questions {
    line: VecDeque<Match>,
    in_line: HashSet<Match>,
    /// From this length on, the line is gathered anew from the posted receives. At 0 that is due.
    limit: usize,
}

impl Questions {
    fn push_front(&mut self, question: Match) {
        if self.in_line.insert(question) || self.line.front() != Some(&question) {
            self.line.push_front(question);
        }
        self.check_length();
    }

    fn push_back(&mut self, question: Match) {
        if self.in_line.insert(question) {
            self.line.push_back(question);
        }
        self.check_length();
    }

    fn check_length(&mut self) {
        if self.line.len() > self.limit {
            *self = Self::default();
        }
    }

    fn pop(&mut self, peer: &Peer, matching: &mut Matching) -> Option<Match> {
        if self.limit == 0 {
            let Matching { ops, posted, .. } = matching;
            let receives = [peer.id(), PeerId::ANY].map(|from| posted.naming(ops, from)).concat();
            self.limit = 2 * receives.len() + FEW_QUESTIONS;
            let questions = receives.into_iter().filter_map(|id| question(peer, &ops[id].wanted()));
            questions.for_each(|question| self.push_back(question));
        }
        // One that was moved to the front has left its old place behind.
        std::iter::from_fn(|| self.line.pop_front()).find(|question| self.in_line.remove(question))
    }
}

impl Limiter {
    pub fn throttle(&self) -> Throttle {
        self.throttle
    }

    /// Counts memory that a packet has just taken.
    pub fn charge(
        &mut self,
        unexpected: &Unexpected,
        cost: usize,
        ring_cells: usize,
    ) -> Result<(), Violation> {
        let is_allowed = match self.throttle {
            Throttle::Off => true,
            Throttle::Announce => {
                self.tiny += usize::from((1..ANNOUNCEMENT_COST).contains(&cost));
                cost <= ANNOUNCEMENT_COST
            }
            Throttle::Hold => false,
        };
        if !is_allowed && unexpected.bytes() > unexpected.cap() {
            self.excess = self.excess.saturating_add(cost);
        }
        // Every later credit brings word of the throttle.
        self.ring_cells = self.ring_cells.max(ring_cells);
        let in_flight = WINDOW_COST + self.ring_cells * ANNOUNCEMENT_COST;
        if self.excess > in_flight { Err("messages long after word of a flood") } else { Ok(()) }
    }

    /// Sets the throttle for a peer with that many `announcements` here, and asks what is to be asked.
    pub fn review(&mut self, peer: &mut Peer, matching: &mut Matching, announcements: usize) {
        let unexpected = &matching.unexpected;
        let (cap, all, own) =
            (unexpected.cap(), unexpected.bytes(), unexpected.bytes_of(peer.id()));
        if self.throttle == Throttle::Off && all <= cap / 2 {
            return;
        }
        let announcements = announcements + self.tiny;
        let share = cap / 4 / unexpected.holders().max(1);
        // Each level ends well below where it began, and half the cap is left for what is in flight.
        let (limits, holds) = match self.throttle {
            Throttle::Off => (own > share, false),
            Throttle::Announce => {
                (all > cap / 4 && own > share / 2, all > cap && announcements >= FEW_ANNOUNCEMENTS)
            }
            Throttle::Hold => {
                (own > share / 2, all > cap / 4 * 3 && announcements >= FEW_ANNOUNCEMENTS / 2)
            }
        };
        let throttle = Throttle::from_bits(u64::from(limits) + u64::from(limits && holds));
        if throttle != self.throttle {
            // Each level has its own packets in flight.
            self.excess = 0;
            if throttle < self.throttle {
                self.tiny = 0;
                peer.signal(Signal::Nudge);
            }
            (self.throttle, self.questions, self.beyond) = (throttle, Questions::default(), None);
            peer.set_throttle(throttle);
        }
        if self.throttle == Throttle::Hold && self.asked.is_none() && self.undecided.is_none() {
            self.asked = self.questions.pop(peer, matching);
            self.asked.inspect(|&Match { tag, mask, .. }| peer.signal(Signal::Find { tag, mask }));
        }
    }

    /// Notes a receive or a probe that no unexpected message fits. Returns whether the peer is to be asked.
    pub fn want(&mut self, peer: &Peer, wanted: &Match) -> bool {
        let question = question(peer, wanted).filter(|_| self.throttle == Throttle::Hold);
        question.inspect(|&question| self.questions.push_back(question));
        question.is_some()
    }

    /// Whether a message that `wanted` takes is held back, where no probe can see it.
    pub fn hides(&mut self, peer: &Peer, wanted: &Match) -> bool {
        self.beyond.take_if(|tag| wanted.accepts(peer.id(), *tag)).is_some()
    }

    pub fn awaits_answer(&self) -> bool {
        self.asked.is_some()
    }

    pub fn on_not_found(&mut self) -> Result<(), Violation> {
        self.asked.take().map(drop).ok_or("an answer to no question")
    }

    pub fn on_more(&mut self, peer: &Peer, matching: &mut Matching, tag: u64) {
        if matching.posted.find(&mut matching.ops, peer.id(), tag).is_some() {
            self.want(peer, &Match::any().tag(tag));
        }
    }

    /// Has every posted receive ask again.
    pub fn start_over(&mut self) {
        self.questions = Questions::default();
    }

    /// The message whose verdict waits for the end of its receive.
    pub fn undecided(&self) -> Option<u64> {
        self.undecided
    }

    pub fn decide(&mut self, peer: &mut Peer, taken: bool) {
        self.undecided = None;
        peer.signal(Signal::Verdict { taken });
    }

    /// Gives the verdict on a message that was found. Returns the receive that takes it.
    pub fn on_found(
        &mut self,
        peer: &mut Peer,
        matching: &mut Matching,
        status @ Status { tag, len, .. }: Status,
        Announcement { serial, terms, .. }: Announcement,
    ) -> Result<Option<OpId>, Violation> {
        let asked = self.asked.take().ok_or("an answer to no question")?;
        if !matching.admits(peer.id(), tag, None) {
            self.decide(peer, false);
            return Ok(None);
        }
        let Matching { ops, posted, .. } = matching;
        let earliest = posted.find(ops, peer.id(), tag);
        let its_question = earliest.and_then(|id| question(peer, &ops[id].wanted()));
        self.beyond = earliest.is_none().then_some(tag);
        if let Some(its_question) = its_question {
            self.questions.push_back(asked);
            if its_question != asked {
                self.questions.push_front(its_question);
            }
        }
        let taker = earliest.filter(|_| its_question == Some(asked));
        taker.inspect(|&id| posted.remove(ops, id));
        let only_looks = |&id: &OpId| {
            matches!(ops[id].watch, Watch::Probes | Watch::Peeks)
                && ops[id].memory().1 < len.max(1)
                && len <= ops[id].status.len
        };
        let (looker, taker) = (taker.filter(only_looks), taker.filter(|id| !only_looks(id)));
        looker.inspect(|&id| ops.notice(id, status, Sighting::HeldBack));
        let may_go_back = !terms.has(Terms::PUSHED) && !terms.has(Terms::COMMITS);
        match taker {
            Some(id) if may_go_back && ops[id].owner() == Owner::TimedCall => {
                self.undecided = Some(serial)
            }
            _ => self.decide(peer, taker.is_some()),
        }
        Ok(taker)
    }
}

/// What `wanted` asks of this peer.
fn question(peer: &Peer, wanted: &Match) -> Option<Match> {
    wanted.accepts(peer.id(), wanted.tag).then_some(Match { peer: peer.id(), ..*wanted })
}

/// The sending half.
#[derive(Default)]
pub struct Finder {
    question: Option<Match>,
    /// The place in the backlog, the serial and the length of the message that waits for its verdict.
    found: Option<(u32, u64, usize)>,
    /// Once a question has found nothing: the tag that the peer has since been told of last.
    told: Option<Option<u64>>,
}

impl Finder {
    pub fn on_find(&mut self, peer: &Peer, tag: u64, mask: u64) -> Result<(), Violation> {
        let is_unanswered = peer.signals().back() == Some(&Signal::NotFound);
        let is_busy = self.question.is_some() || self.found.is_some() || is_unanswered;
        self.question = Some(Match::any().masked_tag(tag, mask));
        if is_busy { Err("a question before the last was settled") } else { Ok(()) }
    }

    /// A receive that has asked in vain may take the new message.
    pub fn on_enqueue(&mut self, peer: &mut Peer, tag: u64) {
        self.told.take_if(|_| peer.throttle() != Throttle::Hold);
        if self.told.as_mut().is_some_and(|told| told.replace(tag) != Some(tag)) {
            // Word of sends that were cancelled is not to pile up.
            self.told.take_if(|_| peer.signals().len() > peer.backlog().len() + FEW_QUESTIONS);
            peer.signal(Signal::More { tag: self.told.flatten() });
        }
    }

    /// The place in the backlog of the message that answers the question, if there is one of each.
    pub fn search(&mut self, peer: &mut Peer) -> Option<u32> {
        let question = self.question?;
        let entry = peer.with_backlog(|backlog| backlog.find(&question));
        if entry.is_none() {
            (self.question, self.told) = (None, Some(None));
            peer.signal(Signal::NotFound);
        }
        entry
    }

    /// The message at `entry` has been announced.
    pub fn answered(&mut self, peer: &mut Peer, entry: u32, serial: u64, len: usize) {
        peer.with_backlog(|backlog| backlog.hide(entry, true));
        (self.question, self.found) = (None, Some((entry, serial, len)));
    }

    /// The message that a verdict is about.
    pub fn take_found(&mut self) -> Option<(u32, u64, usize)> {
        self.found.take()
    }

    /// Whether the backlog may go in its order.
    pub fn lets_backlog_go(&self, peer: &Peer) -> bool {
        self.found.is_none() && peer.throttle() != Throttle::Hold
    }
}
