//! A table whose entries keep their numbers.

use std::{
    collections::BTreeSet,
    ops::{Index, IndexMut},
};

pub struct Slots<T> {
    entries: Vec<Option<T>>,
    free: BTreeSet<usize>,
}

impl<T> Default for Slots<T> {
    fn default() -> Self {
        Self { entries: Vec::new(), free: BTreeSet::new() }
    }
}

impl<T> Slots<T> {
    /// Takes the lowest free number, as `FI_AV_TABLE` requires.
    pub fn insert(&mut self, entry: T) -> usize {
        let slot = self.free.pop_first().unwrap_or_else(|| {
            self.entries.push(None);
            self.entries.len() - 1
        });
        self.entries[slot] = Some(entry);
        slot
    }

    pub fn remove(&mut self, slot: usize) -> Option<T> {
        let entry = self.entries.get_mut(slot)?.take()?;
        self.free.insert(slot);
        Some(entry)
    }

    pub fn get(&self, slot: usize) -> Option<&T> {
        self.entries.get(slot)?.as_ref()
    }

    #[inline]
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.entries.iter_mut().flatten()
    }
}

impl<T> Index<usize> for Slots<T> {
    type Output = T;

    #[inline]
    fn index(&self, slot: usize) -> &T {
        self.entries[slot].as_ref().expect("an open object keeps its slot")
    }
}

impl<T> IndexMut<usize> for Slots<T> {
    #[inline]
    fn index_mut(&mut self, slot: usize) -> &mut T {
        self.entries[slot].as_mut().expect("an open object keeps its slot")
    }
}
