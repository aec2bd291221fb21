//! Tag matching by MPI's rules, in constant time however many receives or messages wait.
//!
//! Receives that care about the same tag bits, and agree on whether they name a peer, form a
//! class. Within a class a match is an equality, so a hash finds it. MPI libraries use a handful
//! of classes; past [`MAX_CLASSES`] the search is linear and the result the same.

mod posted;
mod unexpected;

pub(super) use posted::Posted;
pub(super) use unexpected::{Arrival, Body, Unexpected};

use super::{
    lists::Lists,
    message::{Match, PeerId},
};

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
        let lists = (entries * 8).next_power_of_two().max(256);
        Self { class, lists: Lists::new(lists), shift: 64 - lists.ilog2() }
    }

    fn is_crowded(&self, entries: usize) -> bool {
        entries * 4 > self.lists.count()
    }

    #[inline]
    fn list_of(&self, peer: PeerId, tag: u64) -> usize {
        let source = (peer.index() as u64 & self.class.peer_mask).rotate_right(21);
        let key = (tag & self.class.tag_mask) ^ source;
        ((key ^ key >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> self.shift) as usize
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
    use crate::transport::message::Status;

    fn any_match() -> impl Strategy<Value = Match> {
        // Sixteen masks, directed or not, are more classes than there are tables.
        (0..4u32, 0..16u64, 0..16u64).prop_map(|(peer, tag, mask)| {
            let source =
                if peer == 3 { Match::any() } else { Match::peer(PeerId::from_bits(peer.into())) };
            source.masked_tag(tag, mask | !0xf)
        })
    }

    proptest! {
        #[test]
        fn a_message_takes_the_earliest_posted_receive(
            steps in prop::collection::vec((any_match(), 0..3u32, 0..16u64, 0..4u8), 0..400),
        ) {
            let (mut posted, mut reference) = (Posted::default(), Vec::<(u32, Match)>::new());
            for (request, (wanted, peer, tag, action)) in (0..).zip(steps) {
                let peer = PeerId::from_bits(peer.into());
                if action > 0 {
                    posted.insert(request, wanted);
                    reference.push((request, wanted));
                    continue;
                }
                let expected = reference.iter().position(|(_, wanted)| wanted.accepts(peer, tag));
                let expected = expected.map(|at| reference.remove(at).0);
                prop_assert_eq!(posted.find(peer, tag), expected);
                expected.into_iter().for_each(|request| posted.remove(request));
            }
        }

        #[test]
        fn a_receive_takes_the_earliest_message(
            steps in prop::collection::vec((any_match(), 0..3u32, 0..16u64, 0..4u8), 0..400),
        ) {
            let (mut unexpected, mut reference) = (Unexpected::new(0), Vec::<Status>::new());
            for (len, (wanted, peer, tag, action)) in steps.into_iter().enumerate() {
                if action > 0 {
                    let status = Status { peer: PeerId::from_bits(peer.into()), tag, data: None, len };
                    unexpected.push(Arrival { status, body: Body::Eager(Vec::new()) });
                    reference.push(status);
                    continue;
                }
                let expected = reference.iter().position(|s| wanted.accepts(s.peer, s.tag));
                let found = unexpected.find(&wanted).map(|entry| unexpected.take(entry).status);
                prop_assert_eq!(found, expected.map(|at| reference.remove(at)));
            }
        }
    }
}
