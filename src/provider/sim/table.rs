//! Objects by number.

use std::{
    collections::VecDeque,
    ops::{Index, IndexMut},
};

use crate::{Error, ErrorKind, Result};

/// A slot and its generation in 24 bits, so that it can serve as a queue pair's number.
pub(super) type Id = u32;

const SLOT_BITS: u32 = 18;
const SLOT_MASK: Id = (1 << SLOT_BITS) - 1;
const GENERATIONS: Id = 63;
/// Freed slots that wait before one is reused, so that a stale number or key stays dead for long.
const QUARANTINE: usize = 256;

/// The last slot is left out: its last generation is the multicast queue pair's number.
pub(super) const CAPACITY: u32 = SLOT_MASK;

pub(super) struct Table<T> {
    slots: Vec<(Id, Option<T>)>,
    free: VecDeque<usize>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), free: VecDeque::new() }
    }
}

impl<T> Table<T> {
    pub fn insert(&mut self, item: T) -> Result<Id> {
        if self.free.len() <= QUARANTINE && self.slots.len() < CAPACITY as usize {
            self.free.push_front(self.slots.len());
            self.slots.push((0, None));
        }
        let slot = self.free.pop_front().ok_or_else(|| {
            let message = format!("a simulated fabric holds {CAPACITY} objects of one kind");
            Error::new(ErrorKind::Exhausted, message)
        })?;
        let generation = (self.slots[slot].0 >> SLOT_BITS) % GENERATIONS + 1;
        let id = generation << SLOT_BITS | slot as Id;
        self.slots[slot] = (id, Some(item));
        Ok(id)
    }

    pub fn get(&self, id: Id) -> Option<&T> {
        match self.slots.get((id & SLOT_MASK) as usize) {
            Some((held, Some(item))) if *held == id => Some(item),
            _ => None,
        }
    }

    pub fn get_mut(&mut self, id: Id) -> Option<&mut T> {
        match self.slots.get_mut((id & SLOT_MASK) as usize) {
            Some((held, Some(item))) if *held == id => Some(item),
            _ => None,
        }
    }

    pub fn remove(&mut self, id: Id) -> Option<T> {
        self.get(id)?;
        let slot = (id & SLOT_MASK) as usize;
        self.free.push_back(slot);
        self.slots[slot].1.take()
    }
}

/// For ids that a live handle vouches for.
impl<T> Index<Id> for Table<T> {
    type Output = T;

    fn index(&self, id: Id) -> &T {
        self.get(id).expect("a handle keeps its object in the table")
    }
}

impl<T> IndexMut<Id> for Table<T> {
    fn index_mut(&mut self, id: Id) -> &mut T {
        self.get_mut(id).expect("a handle keeps its object in the table")
    }
}
