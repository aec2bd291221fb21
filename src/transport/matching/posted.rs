//! Receives that wait for a message.
//!
//! They stand in one line. Only those that a message has passed are hashed, each once, so all that
//! are hashed are older than all that are not.

use std::iter;

use super::{Class, Lists, MAX_CLASSES, SHORT_QUEUE, Table};
use crate::transport::{
    op::{OpId, Operations, State, Watch},
    wire::{Match, PeerId},
};

/// A line up to this long is searched for a peer's receives, and a longer one is hashed.
const SHORT_LINE: usize = 256;

#[derive(Default)]
pub struct Posted {
    indexed: usize,
    groups: Vec<Group>,
    /// By the operation's index.
    group_of: Vec<u8>,
    /// Those that are hashed, by [`list_of`] the peer that they name.
    by_peer: Lists,
}

struct Group {
    table: Table,
    len: usize,
}

impl Posted {
    #[inline(always)]
    pub fn is_empty(&self, ops: &Operations) -> bool {
        ops.next_posted(None).is_none() && self.indexed == 0
    }

    /// Whether `first`, which is that of the line, is the earliest receive that takes this message.
    #[inline(always)]
    pub fn first_takes(&self, ops: &Operations, first: OpId, peer: PeerId, tag: u64) -> bool {
        self.indexed == 0 && ops[first].wanted().accepts(peer, tag)
    }

    /// The earliest receive that takes this message, if it is near the front of the line.
    #[inline(always)]
    pub fn find_near(&self, ops: &Operations, peer: PeerId, tag: u64) -> Option<OpId> {
        let mut id = (self.indexed == 0).then_some(ops.first_posted())?;
        if ops[id].wanted().accepts(peer, tag) {
            return Some(id);
        }
        std::hint::cold_path();
        for _ in 0..SHORT_QUEUE {
            id = ops.next_posted(Some(id))?;
            if ops[id].wanted().accepts(peer, tag) {
                return Some(id);
            }
        }
        None
    }

    /// Matches a message with the earliest receive that takes it, unless that one defers.
    #[inline(always)]
    pub fn take(&mut self, ops: &mut Operations, peer: PeerId, tag: u64) -> Option<OpId> {
        match self.find_near(ops, peer, tag) {
            Some(id) if ops[id].watch.defers() => self.take_far(ops, peer, tag),
            Some(id) => Some(id).inspect(|&id| ops.unpost(id, State::Fetching)),
            None if self.is_empty(ops) => None,
            None => self.take_far(ops, peer, tag),
        }
    }

    #[inline(never)]
    fn take_far(&mut self, ops: &mut Operations, peer: PeerId, tag: u64) -> Option<OpId> {
        let id = self.find_taker(ops, peer, tag).filter(|&id| !ops[id].watch.defers());
        id.inspect(|&id| self.remove(ops, id))
    }

    /// The earliest receive or probe for this message.
    #[inline]
    pub fn find(&mut self, ops: &mut Operations, peer: PeerId, tag: u64) -> Option<OpId> {
        self.search(ops, peer, tag, true)
    }

    /// The earliest receive that takes this message.
    #[inline]
    pub fn find_taker(&mut self, ops: &mut Operations, peer: PeerId, tag: u64) -> Option<OpId> {
        self.search(ops, peer, tag, false)
    }

    #[inline]
    fn search(
        &mut self,
        ops: &mut Operations,
        peer: PeerId,
        tag: u64,
        probes: bool,
    ) -> Option<OpId> {
        let fits = |ops: &Operations, id: OpId| {
            ops[id].wanted().accepts(peer, tag) && (probes || ops[id].watch != Watch::Peeks)
        };
        let mut earliest: Option<OpId> = None;
        for group in &self.groups {
            let mut candidates = group.table.candidates(peer, tag).map(|at| ops.by_index(at));
            if let Some(id) = candidates.find(|&id| fits(ops, id))
                && earliest.is_none_or(|other| ops[id].serial() < ops[other].serial())
            {
                earliest = Some(id);
            }
        }
        if earliest.is_some() {
            return earliest;
        }
        let (mut passed, mut next) = (0, ops.next_posted(None));
        while let Some(id) = next.filter(|&id| !fits(ops, id)) {
            (passed, next) = (passed + 1, ops.next_posted(Some(id)));
        }
        if passed > SHORT_QUEUE {
            self.index_while(ops, |_, id| Some(id) != next);
        }
        next
    }

    /// Takes a receive out of matching.
    #[inline]
    pub fn remove(&mut self, ops: &mut Operations, id: OpId) {
        if ops[id].state() == State::Posted {
            return ops.unpost(id, State::Fetching);
        }
        let (wanted, index) = (ops[id].wanted(), ops.index_of(id));
        let group = &mut self.groups[usize::from(self.group_of[index as usize])];
        group.table.remove(wanted.peer, wanted.tag, index);
        self.by_peer.remove(list_of(wanted.peer), index);
        group.len -= 1;
        self.indexed -= 1;
        ops[id].enter(State::Fetching, wanted.mask);
    }

    /// Gives a receive whose message was withdrawn its old place.
    pub fn put_back(&mut self, ops: &mut Operations, id: OpId, wanted: &Match) {
        let serial = ops[id].serial();
        self.index_while(ops, |ops, other| ops[other].serial() < serial);
        ops.rewind(id, wanted);
        let at = self.group_for(Class::of(wanted));
        let table = &self.groups[at].table;
        let is_behind = |&other: &u32| {
            let other = &ops[ops.by_index(other)];
            other.serial() > serial && (at == MAX_CLASSES || other.wanted() == *wanted)
        };
        let behind = table.candidates(wanted.peer, wanted.tag).find(is_behind);
        self.index(ops, id, at, behind);
    }

    /// Every posted receive, in the order of posting.
    pub fn all(&self, ops: &Operations) -> Vec<OpId> {
        let hashed = (0..self.by_peer.count()).flat_map(|list| self.by_peer.iter(list));
        let mut all: Vec<_> = hashed.map(|at| ops.by_index(at)).chain(line(ops)).collect();
        all.sort_unstable_by_key(|&id| ops[id].serial());
        all
    }

    /// The receives that name `peer`, which may be [`PeerId::ANY`], in no order.
    pub fn naming(&mut self, ops: &mut Operations, peer: PeerId) -> Vec<OpId> {
        if line(ops).nth(SHORT_LINE).is_some() {
            self.index_while(ops, |_, _| true);
        }
        let list = Some(list_of(peer)).filter(|&list| list < self.by_peer.count());
        let hashed = list.into_iter().flat_map(|list| self.by_peer.iter(list));
        let candidates = hashed.map(|at| ops.by_index(at)).chain(line(ops));
        candidates.filter(|&id| ops[id].wanted().peer == peer).collect()
    }

    /// The peers that receives name, some of them more than once.
    pub fn peers(&self, ops: &Operations) -> impl Iterator<Item = PeerId> {
        let hashed = (0..self.by_peer.count()).filter_map(|list| self.by_peer.iter(list).next());
        hashed.map(|at| ops.by_index(at)).chain(line(ops)).map(|id| ops[id].wanted().peer)
    }

    /// Gives back the memory of a burst that is over.
    pub fn trim(&mut self) {
        if self.indexed == 0 && self.group_of.len() > 4096 {
            *self = Self::default();
        }
    }

    #[cold]
    fn index_while(&mut self, ops: &mut Operations, holds: impl Fn(&Operations, OpId) -> bool) {
        while let Some(id) = ops.next_posted(None).filter(|&id| holds(ops, id)) {
            ops.unpost(id, State::Indexed);
            let at = self.group_for(Class::of(&ops[id].wanted()));
            self.index(ops, id, at, None);
        }
    }

    fn index(&mut self, ops: &Operations, id: OpId, at: usize, before: Option<u32>) {
        let (wanted, index, group) = (ops[id].wanted(), ops.index_of(id), &mut self.groups[at]);
        self.group_of.resize(self.group_of.len().max(index as usize + 1), 0);
        self.group_of[index as usize] = at as u8;
        group.table.lists.insert(group.table.list_of(wanted.peer, wanted.tag), index, before);
        self.by_peer.reach(list_of(wanted.peer));
        self.by_peer.push(list_of(wanted.peer), index);
        group.len += 1;
        self.indexed += 1;
        if group.table.is_crowded(group.len) {
            group.enlarge(ops);
        }
    }

    fn group_for(&mut self, class: Class) -> usize {
        let hashed = &mut self.groups[..];
        let count = hashed.len().min(MAX_CLASSES);
        if let Some(known) = hashed[..count].iter().position(|group| group.table.class == class) {
            return known;
        }
        if count == MAX_CLASSES
            && let Some(empty) = hashed[..count].iter().position(|group| group.len == 0)
        {
            hashed[empty].table.class = class;
            return empty;
        }
        if self.groups.len() <= MAX_CLASSES {
            let class = if count == MAX_CLASSES { Class::LINEAR } else { class };
            self.groups.push(Group { table: Table::new(class, 0), len: 0 });
        }
        self.groups.len() - 1
    }
}

impl Group {
    /// Equal keys share a list, so moving list by list keeps their order.
    #[cold]
    fn enlarge(&mut self, ops: &Operations) {
        let (mut larger, old) = (Table::new(self.table.class, self.len), &self.table.lists);
        for at in (0..old.count()).flat_map(|list| old.iter(list)) {
            let wanted = ops[ops.by_index(at)].wanted();
            larger.insert(wanted.peer, wanted.tag, at);
        }
        self.table = larger;
    }
}

fn line(ops: &Operations) -> impl Iterator<Item = OpId> {
    iter::successors(ops.next_posted(None), |&id| ops.next_posted(Some(id)))
}

/// The first list is for any peer.
fn list_of(peer: PeerId) -> usize {
    peer.slot().wrapping_add(1) as usize
}
