//! Tag matching by MPI's rules, in constant time however many receives or messages wait.
//!
//! The first in line is tried first, since it nearly always fits. Behind it, receives that care about
//! the same tag bits, and agree on whether they name a peer, form a class. Within a class a match is
//! an equality, so a hash finds it. MPI libraries use a handful of classes; past [`MAX_CLASSES`] the
//! search is linear and the result the same.

mod lending;
mod lists;
mod posted;
mod queue;
mod slab;
mod unexpected;

use self::{lending::Lending, lists::Lists, slab::Slab};
pub use self::{
    posted::Posted,
    queue::MessageQueue,
    unexpected::{ANNOUNCEMENT_COST, Arrival, Body, Unexpected},
};
use super::{
    op::{OpId, Operations, Sighting, Watch},
    wire::{Match, PeerId, Status},
};
use crate::Error;

/// Where receives and messages meet.
pub struct Matching {
    pub ops: Operations,
    pub posted: Posted,
    pub unexpected: Unexpected,
}

impl Matching {
    /// Tells the probes, and the receive that has left it there, of a message that is now among the unexpected ones.
    #[inline]
    pub fn notice(&mut self, entry: u32) {
        let Status { peer, tag, .. } = self.unexpected[entry].status;
        // One that must wait for an earlier message is told of when that wait ends.
        if !self.ops.has_deferred() || !self.admits(peer, tag, Some(entry)) {
            return;
        }
        while let Some(id) = self.posted.find(&mut self.ops, peer, tag)
            && self.ops[id].watch.defers()
        {
            self.posted.remove(&mut self.ops, id);
            self.tell(id, entry);
            if self.ops[id].watch != Watch::Peeks {
                return;
            }
        }
    }

    /// Tells an operation that defers of a message. A receive gets it reserved, so that receives match
    /// in the order of their posting, and not of their next steps.
    pub fn tell(&mut self, id: OpId, entry: u32) {
        let sighting = match self.ops[id].watch {
            Watch::Peeks => Sighting::Listed,
            _ => Sighting::Reserved(self.unexpected.set_aside(entry)),
        };
        self.ops.notice(id, self.unexpected[entry].status, sighting);
    }

    /// Whether a message may be matched now, or must wait for one that is lent. Without an `entry`
    /// among the unexpected ones, it is arriving.
    pub fn admits(&mut self, peer: PeerId, tag: u64, entry: Option<u32>) -> bool {
        !self.unexpected.lends_for(peer) || {
            let receive = self.posted.find_taker(&mut self.ops, peer, tag);
            self.unexpected.admits(peer, entry, receive.map(|id| self.ops[id].wanted()).as_ref())
        }
    }

    /// Ends the posted receives that name `peer`, which may be [`PeerId::ANY`].
    pub fn fail_receives(&mut self, peer: PeerId, error: &Error) {
        for id in self.posted.naming(&mut self.ops, peer) {
            self.posted.remove(&mut self.ops, id);
            self.ops.fail(id, error.clone());
        }
    }
}

/// Up to this many entries are searched without a table.
const SHORT_QUEUE: usize = 8;
const MAX_CLASSES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Class {
    tag_mask: u64,
    /// All ones if its receives name a peer.
    peer_mask: u64,
}

impl Class {
    /// Puts everything in one list.
    const LINEAR: Self = Self { tag_mask: 0, peer_mask: 0 };

    #[inline]
    fn of(wanted: &Match) -> Self {
        Self { tag_mask: wanted.mask, peer_mask: wanted.source().map_or(0, |_| u64::MAX) }
    }
}

/// Entries hashed by one class, each list in the order of insertion.
struct Table {
    class: Class,
    lists: Lists,
    /// 64 less the bits of a list number.
    shift: u32,
}

impl Table {
    /// Sparse enough for `entries`, so that most searches meet an empty list.
    fn new(class: Class, entries: usize) -> Self {
        let lists = (entries * 4).next_power_of_two().max(256);
        Self { class, lists: Lists::new(lists), shift: 64 - lists.ilog2() }
    }

    fn is_crowded(&self, entries: usize) -> bool {
        entries * 2 > self.lists.count()
    }

    #[inline]
    fn list_of(&self, peer: PeerId, tag: u64) -> usize {
        let source = (peer.index() as u64 & self.class.peer_mask).rotate_right(21);
        let key = (tag & self.class.tag_mask) ^ source;
        // Tags in a row get lists in a row, so that a large table is not one cache miss for each.
        let block = (key >> 6 ^ key >> 35).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> self.shift;
        (block ^ key & 63) as usize
    }

    #[inline]
    fn insert(&mut self, peer: PeerId, tag: u64, entry: u32) {
        self.lists.push(self.list_of(peer, tag), entry);
    }

    #[inline]
    fn remove(&mut self, peer: PeerId, tag: u64, entry: u32) {
        self.lists.remove(self.list_of(peer, tag), entry);
    }

    #[inline]
    fn candidates(&self, peer: PeerId, tag: u64) -> impl Iterator<Item = u32> {
        self.lists.iter(self.list_of(peer, tag))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::transport::op::Loan;

    fn any_match() -> impl Strategy<Value = Match> {
        // Sixteen masks, directed or not, are more classes than there are tables.
        (0..4u64, 0..16u64, 0..16u64).prop_map(|(peer, tag, mask)| {
            let source =
                if peer == 3 { Match::any() } else { Match::peer(PeerId::from_bits(peer)) };
            source.masked_tag(tag, mask | !0xf)
        })
    }

    fn steps() -> impl Strategy<Value = Vec<(Match, u64, u64, u8)>> {
        prop::collection::vec((any_match(), 0..3u64, 0..16u64, 0..6u8), 0..400)
    }

    proptest! {
            #[test]
            fn a_message_takes_the_earliest_receive_also_if_that_was_put_back(steps in steps()) {
                let (mut ops, mut posted) = (Operations::new(0), Posted::default());
                let (mut reference, mut matched) = (Vec::<(OpId, Match)>::new(), Vec::new());
                for (wanted, peer, tag, action) in steps {
                    let peer = PeerId::from_bits(peer);
                    if action > 2 {
                        ops.make_room();
    reference.push((ops.post(&wanted, Loan::owned(Vec::new().into())), wanted));
                    } else if action > 0 {
                        let expected = reference.iter().position(|(_, it)| it.accepts(peer, tag));
                        let expected = expected.map(|at| reference.remove(at));
                        prop_assert_eq!(posted.take(&mut ops, peer, tag), expected.map(|it| it.0));
                        matched.extend(expected);
                    } else if let Some((id, wanted)) = matched.pop() {
                        posted.put_back(&mut ops, id, &wanted);
                        reference.push((id, wanted));
                        reference.sort_by_key(|&(id, _)| ops[id].serial());
                    }
                }
            }

            #[test]
            fn a_receive_takes_the_earliest_message(steps in steps()) {
                let (mut queue, mut reference) = (MessageQueue::new(0), Vec::new());
                for (number, (wanted, peer, tag, action)) in steps.into_iter().enumerate() {
                    let peer = PeerId::from_bits(peer);
                    if action > 1 {
                        queue.push(peer, tag, number);
                        reference.push((peer, tag, number));
                        continue;
                    }
                    let expected = reference.iter().position(|it| wanted.accepts(it.0, it.1));
                    let found = queue.find(&wanted).map(|entry| queue.remove(entry));
                    prop_assert_eq!(found, expected.map(|at| reference.remove(at).2));
                }
            }
        }
}
