//! Receives that wait for a message.

use super::{Class, MAX_CLASSES, Table};
use crate::transport::message::{Match, PeerId};

#[derive(Default)]
pub(in crate::transport) struct Posted {
    groups: Vec<Group>,
    /// By request index.
    entries: Vec<Entry>,
    next_stamp: u64,
    len: usize,
}

struct Group {
    table: Table,
    len: usize,
}

#[derive(Clone, Copy)]
struct Entry {
    wanted: Match,
    /// Decides between groups: the receive that was posted first wins.
    stamp: u64,
    group: usize,
}

impl Posted {
    #[inline]
    pub fn insert(&mut self, request: u32, wanted: Match) {
        let class = Class::of(&wanted);
        let known = self.groups.iter().position(|group| group.table.class == class);
        let group = known.unwrap_or_else(|| self.new_group(class));
        let entry = Entry { wanted, stamp: self.next_stamp, group };
        match self.entries.get_mut(request as usize) {
            Some(known) => *known = entry,
            None => self.entries.resize(request as usize + 1, entry),
        }
        self.next_stamp += 1;
        self.len += 1;
        let group = &mut self.groups[group];
        group.table.insert(wanted.peer, wanted.tag, request);
        group.len += 1;
        if group.table.is_crowded(group.len) {
            group.enlarge(&self.entries);
        }
    }

    #[cold]
    fn new_group(&mut self, class: Class) -> usize {
        if self.groups.len() < MAX_CLASSES {
            return self.add_group(class);
        }
        if let Some(empty) = self.groups[..MAX_CLASSES].iter().position(|group| group.len == 0) {
            self.groups[empty].table.class = class;
            return empty;
        }
        if self.groups.len() == MAX_CLASSES { self.add_group(Class::LINEAR) } else { MAX_CLASSES }
    }

    fn add_group(&mut self, class: Class) -> usize {
        self.groups.push(Group { table: Table::new(class, 0), len: 0 });
        self.groups.len() - 1
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The earliest receive that takes this message.
    #[inline(always)]
    pub fn find(&self, peer: PeerId, tag: u64) -> Option<u32> {
        if self.len == 0 { None } else { self.search(peer, tag) }
    }

    fn search(&self, peer: PeerId, tag: u64) -> Option<u32> {
        let (mut best, mut best_stamp) = (None, u64::MAX);
        for group in self.groups.iter().filter(|group| group.len != 0) {
            for request in group.table.candidates(peer, tag) {
                let entry = &self.entries[request as usize];
                if entry.wanted.accepts(peer, tag) {
                    if entry.stamp < best_stamp {
                        (best, best_stamp) = (Some(request), entry.stamp);
                    }
                    break;
                }
            }
        }
        best
    }

    #[inline]
    pub fn remove(&mut self, request: u32) {
        let Entry { wanted, group, .. } = &self.entries[request as usize];
        let group = &mut self.groups[*group];
        group.table.remove(wanted.peer, wanted.tag, request);
        group.len -= 1;
        self.len -= 1;
    }
}

impl Group {
    /// Equal keys share a list, so moving list by list keeps their order.
    #[cold]
    fn enlarge(&mut self, entries: &[Entry]) {
        let mut larger = Table::new(self.table.class, self.len);
        let old = &self.table.lists;
        for request in (0..old.count()).flat_map(|list| old.iter(list)) {
            let wanted = &entries[request as usize].wanted;
            larger.insert(wanted.peer, wanted.tag, request);
        }
        self.table = larger;
    }
}
