//! Messages in their order, which a receive can search: the unexpected ones, or a backlog.

use std::ops::{Index, IndexMut};

use super::{Class, Lists, MAX_CLASSES, SHORT_QUEUE, Slab, Table};
use crate::transport::wire::{Match, PeerId};

/// Entries that stay allocated when a burst is over.
const KEPT: usize = 4096;

pub struct MessageQueue<T> {
    entries: Slab<Entry<T>>,
    order: Lists,
    listed: usize,
    /// One for each class that has searched a long queue.
    tables: Vec<Table>,
}

struct Entry<T> {
    peer: PeerId,
    tag: u64,
    standing: Standing,
    value: T,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    Listed,
    /// No search finds it, but it keeps its place.
    Hidden,
    Claimed,
}

impl<T> MessageQueue<T> {
    pub fn new(salt: u32) -> Self {
        Self { entries: Slab::new(salt), order: Lists::new(1), listed: 0, tables: Vec::new() }
    }

    /// Whether it has only claimed messages, or none.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.listed == 0
    }

    pub fn push(&mut self, peer: PeerId, tag: u64, value: T) -> u32 {
        let entry = self.entries.insert(Entry { peer, tag, standing: Standing::Listed, value });
        self.order.push(0, entry);
        self.listed += 1;
        for at in 0..self.tables.len() {
            if self.tables[at].is_crowded(self.listed) {
                self.tables[at] = self.table_for(self.tables[at].class);
            } else {
                self.tables[at].insert(peer, tag, entry);
            }
        }
        entry
    }

    /// The earliest message, unless it is hidden.
    pub fn first(&self) -> Option<u32> {
        self.order.iter(0).next().filter(|&entry| self.entries[entry].standing == Standing::Listed)
    }

    /// The earliest message that `wanted` takes.
    pub fn find(&mut self, wanted: &Match) -> Option<u32> {
        self.find_where(wanted, |_| true)
    }

    /// The earliest message that `wanted` takes and that is `admitted`.
    pub fn find_where(
        &mut self,
        wanted: &Match,
        mut admitted: impl FnMut(&T) -> bool,
    ) -> Option<u32> {
        self.search(wanted, |it| it.standing == Standing::Listed && admitted(&it.value))
    }

    /// The same, and it may be hidden.
    pub fn find_even_hidden(&mut self, wanted: &Match, is_it: impl Fn(&T) -> bool) -> Option<u32> {
        self.search(wanted, |it| is_it(&it.value))
    }

    fn search(
        &mut self,
        wanted: &Match,
        mut admitted: impl FnMut(&Entry<T>) -> bool,
    ) -> Option<u32> {
        let mut fits = |it: &Entry<T>| wanted.accepts(it.peer, it.tag) && admitted(it);
        let first = self.order.iter(0).next()?;
        if fits(&self.entries[first]) {
            return Some(first);
        }
        let class = Class::of(wanted);
        let mut table = self.tables.iter().position(|table| table.class == class);
        if table.is_none() && self.listed > SHORT_QUEUE && self.tables.len() < MAX_CLASSES {
            table = Some(self.tables.len());
            self.tables.push(self.table_for(class));
        }
        let fits = |&at: &u32| fits(&self.entries[at]);
        match table {
            Some(at) => self.tables[at].candidates(wanted.peer, wanted.tag).find(fits),
            None => self.order.iter(0).find(fits),
        }
    }

    #[cold]
    fn table_for(&self, class: Class) -> Table {
        let mut table = Table::new(class, self.listed);
        for entry in self.order.iter(0) {
            table.insert(self.entries[entry].peer, self.entries[entry].tag, entry);
        }
        table
    }

    pub fn hide(&mut self, entry: u32, hidden: bool) {
        if self.entries[entry].standing != Standing::Claimed {
            self.entries[entry].standing = if hidden { Standing::Hidden } else { Standing::Listed };
        }
    }

    /// Takes a message out of the order for good, and returns the id by which to find it.
    pub fn claim(&mut self, entry: u32) -> u64 {
        let Entry { peer, tag, ref mut standing, .. } = self.entries[entry];
        if std::mem::replace(standing, Standing::Claimed) != Standing::Claimed {
            self.order.remove(0, entry);
            self.tables.iter_mut().for_each(|table| table.remove(peer, tag, entry));
            self.listed -= 1;
        }
        self.id_of(entry)
    }

    /// Unlike the entry, it goes stale with the message.
    pub fn id_of(&self, entry: u32) -> u64 {
        self.entries.id_of(entry)
    }

    pub fn by_id(&self, id: u64) -> Option<u32> {
        self.entries.find(id)
    }

    pub fn is_claimed(&self, entry: u32) -> bool {
        self.entries[entry].standing == Standing::Claimed
    }

    /// The claimed message with this id.
    pub fn claimed(&self, id: u64) -> Option<u32> {
        self.by_id(id).filter(|&entry| self.is_claimed(entry))
    }

    pub fn remove(&mut self, entry: u32) -> T {
        self.claim(entry);
        let value = self.entries.remove(entry).value;
        if self.entries.peak() > KEPT && self.entries.is_empty() {
            self.entries.clear();
            (self.order, self.tables) = (Lists::new(1), Vec::new());
        }
        value
    }

    pub fn len(&self) -> usize {
        self.listed
    }
}

impl<T> Index<u32> for MessageQueue<T> {
    type Output = T;

    fn index(&self, entry: u32) -> &T {
        &self.entries[entry].value
    }
}

impl<T> IndexMut<u32> for MessageQueue<T> {
    fn index_mut(&mut self, entry: u32) -> &mut T {
        &mut self.entries[entry].value
    }
}
