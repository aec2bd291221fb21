//! Values by small index, with ids that go stale when the value is removed.

use std::ops::{Index, IndexMut};

pub struct Slab<T> {
    slots: Vec<Option<(u32, T)>>,
    free: Vec<u32>,
    next_generation: u32,
}

impl<T> Slab<T> {
    /// `salt` differs between endpoints, so that they refuse each other's ids.
    pub fn new(salt: u32) -> Self {
        Self { slots: Vec::new(), free: Vec::new(), next_generation: salt }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.slots.len() == self.free.len()
    }

    /// The most that it has held since it was made or cleared.
    pub fn peak(&self) -> usize {
        self.slots.len()
    }

    /// Frees its memory. Old ids stay stale.
    pub fn clear(&mut self) {
        *self = Self::new(self.next_generation);
    }

    #[inline]
    pub fn insert(&mut self, value: T) -> u32 {
        let index = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() as u32 - 1
        });
        self.slots[index as usize] = Some((self.next_generation, value));
        self.next_generation = self.next_generation.wrapping_add(1);
        index
    }

    #[inline]
    pub fn remove(&mut self, index: u32) -> T {
        self.free.push(index);
        self.slots[index as usize].take().expect("a live slab index").1
    }

    pub fn id_of(&self, index: u32) -> u64 {
        let (generation, _) = self.slots[index as usize].as_ref().expect("a live slab index");
        u64::from(*generation) << 32 | u64::from(index)
    }

    /// The index behind an id from outside, if it is live.
    pub fn find(&self, id: u64) -> Option<u32> {
        let (generation, _) = self.slots.get(id as u32 as usize)?.as_ref()?;
        (u64::from(*generation) == id >> 32).then_some(id as u32)
    }
}

impl<T> Index<u32> for Slab<T> {
    type Output = T;

    #[inline]
    fn index(&self, index: u32) -> &T {
        &self.slots[index as usize].as_ref().expect("a live slab index").1
    }
}

impl<T> IndexMut<u32> for Slab<T> {
    #[inline]
    fn index_mut(&mut self, index: u32) -> &mut T {
        &mut self.slots[index as usize].as_mut().expect("a live slab index").1
    }
}
