//! Keeping what a peer sends, and no receive takes, under `max_unexpected`.
//!
//! Past half the cap, a peer with more than its share is told to announce its messages and keep
//! their bytes, unless they are tiny. Past the cap it is told to hold them back. A receive may then wait for a message
//! that has not left, so the receiver asks: the sender searches its backlog, and announces the first
//! that fits out of order. That is right only if the earliest receive to take the message is one
//! that asked the very same, so the receiver gives a verdict, and the backlog waits for it.

use std::collections::VecDeque;

use crate::transport::{
    matching::{ANNOUNCEMENT_COST, Matching, Unexpected},
    op::{OpId, Watch},
    peer::Peer,
    wire::{Match, Signal, Status, Throttle, Violation},
};

/// Announcements that a peer may always have here, whatever the cap.
const FEW_ANNOUNCEMENTS: usize = 256;
/// Questions that are remembered. Beyond that they are gathered again from the posted receives.
const FEW_QUESTIONS: usize = 64;
/// What a window of the longest packets costs, twice over. A ring adds to it.
const WINDOW_COST: usize = 1 << 20;

/// The receiving half.
#[derive(Default)]
pub struct Limiter {
    throttle: Throttle,
    /// What has come past the cap although the throttle forbade it.
    excess: usize,
    /// Tiny messages that have come in place of announcements, and count as such.
    tiny: usize,
    questions: VecDeque<Match>,
    asked: Option<Match>,
    /// Every posted receive has yet to ask.
    asks_all: bool,
    /// The tag of a message that was found for no receive.
    beyond: Option<u64>,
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
        let in_flight = WINDOW_COST + ring_cells * ANNOUNCEMENT_COST;
        if self.excess > in_flight { Err("messages long after word of a flood") } else { Ok(()) }
    }

    /// Sets the throttle for a peer with that many `announcements` here, and asks what is to be asked.
    pub fn review(&mut self, peer: &mut Peer, matching: &Matching, announcements: usize) {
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
            if throttle < self.throttle {
                (self.excess, self.tiny) = (0, 0);
                peer.signal(Signal::Nudge);
            }
            (self.throttle, self.asks_all, self.beyond) = (throttle, true, None);
            self.questions = VecDeque::new();
            peer.lane.set_throttle(throttle);
        }
        if self.throttle == Throttle::Hold && self.asked.is_none() {
            if self.questions.is_empty() && std::mem::take(&mut self.asks_all) {
                let wanted =
                    matching.posted.iter(&matching.ops).map(|id| matching.ops[id].wanted());
                let mut all: Vec<_> = wanted.filter_map(|it| question(peer, &it)).collect();
                all.sort_unstable_by_key(|it| (it.mask, it.tag));
                all.dedup();
                self.questions = all.into();
            }
            self.asked = self.questions.pop_front();
            self.asked.inspect(|&Match { tag, mask, .. }| peer.signal(Signal::Find { tag, mask }));
        }
    }

    /// Notes a receive or a probe that no unexpected message fits. Returns whether the peer is to be asked.
    pub fn want(&mut self, peer: &Peer, wanted: &Match) -> bool {
        let question = question(peer, wanted).filter(|_| self.throttle == Throttle::Hold);
        match question {
            Some(_) if self.questions.len() >= FEW_QUESTIONS => self.asks_all = true,
            Some(question) if !self.questions.contains(&question) => {
                self.questions.push_back(question)
            }
            _ => {}
        }
        question.is_some()
    }

    /// Whether a message that `wanted` takes is held back, where no probe can see it.
    pub fn hides(&mut self, peer: &Peer, wanted: &Match) -> bool {
        self.beyond.take_if(|tag| wanted.accepts(peer.id(), *tag)).is_some()
    }

    pub fn on_not_found(&mut self) -> Result<(), Violation> {
        self.asked.take().map(drop).ok_or("an answer to no question")
    }

    pub fn on_more(&mut self) {
        self.asks_all = true;
    }

    /// Gives the verdict on a message that was found. Returns the receive that takes it.
    pub fn on_found(
        &mut self,
        peer: &mut Peer,
        matching: &mut Matching,
        status @ Status { tag, len, .. }: Status,
    ) -> Result<Option<OpId>, Violation> {
        let asked = self.asked.take().ok_or("an answer to no question")?;
        let Matching { ops, posted, .. } = matching;
        let earliest = posted.find(ops, peer.id(), tag);
        let its_question = earliest.and_then(|id| question(peer, &ops[id].wanted()));
        self.beyond = earliest.is_none().then_some(tag);
        if let Some(its_question) = its_question {
            self.questions.retain(|it| ![asked, its_question].contains(it));
            self.questions.push_back(asked);
            if its_question != asked {
                self.questions.push_front(its_question);
            }
        }
        let taker = earliest.filter(|_| its_question == Some(asked));
        taker.inspect(|&id| posted.remove(ops, id));
        let only_looks =
            |&id: &OpId| ops[id].watch == Watch::Probes && ops[id].memory().1 < len.max(1);
        let (looker, taker) = (taker.filter(only_looks), taker.filter(|id| !only_looks(id)));
        looker.inspect(|&id| ops.notice(id, status, true));
        peer.signal(Signal::Verdict { taken: taker.is_some() });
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
    owes_more: bool,
}

impl Finder {
    pub fn on_find(&mut self, peer: &Peer, tag: u64, mask: u64) -> Result<(), Violation> {
        let is_unanswered = peer.signals().back() == Some(&Signal::NotFound);
        let is_busy = self.question.is_some() || self.found.is_some() || is_unanswered;
        self.question = Some(Match::any().masked_tag(tag, mask));
        if is_busy { Err("a question before the last was settled") } else { Ok(()) }
    }

    pub fn on_enqueue(&mut self, peer: &mut Peer) {
        if std::mem::take(&mut self.owes_more) && peer.throttle() == Throttle::Hold {
            peer.signal(Signal::More);
        }
    }

    /// The place in the backlog of the message that answers the question, if there is one of each.
    pub fn search(&mut self, peer: &mut Peer) -> Option<u32> {
        let question = self.question?;
        let entry = peer.with_backlog(|backlog| backlog.find(&question));
        if entry.is_none() {
            (self.question, self.owes_more) = (None, true);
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
