//! Values by small index, with ids that go stale when the value is removed.

use std::ops::{Index, IndexMut};

pub(super) struct Slab<T> {
    slots: Vec<Slot<T>>,
    free: Vec<u32>,
    /// The first generation, which differs between endpoints so that they refuse each other's ids.
    salt: u32,
}

struct Slot<T> {
    generation: u32,
    value: Option<T>,
}

impl<T> Slab<T> {
    pub fn new(salt: u32) -> Self {
        Self { slots: Vec::new(), free: Vec::new(), salt }
    }

    #[inline(always)]
    pub fn insert(&mut self, value: T) -> u32 {
        let index = self.free.pop().unwrap_or_else(|| self.grow());
        self.slots[index as usize].value = Some(value);
        index
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        self.slots.push(Slot { generation: self.salt, value: None });
        self.free.reserve(self.slots.len());
        self.slots.len() as u32 - 1
    }

    #[inline(always)]
    pub fn remove(&mut self, index: u32) -> T {
        let slot = &mut self.slots[index as usize];
        slot.generation = slot.generation.wrapping_add(1);
        self.free.push(index);
        slot.value.take().expect("a live slab index")
    }

    #[inline]
    pub fn id_of(&self, index: u32) -> u64 {
        u64::from(self.slots[index as usize].generation) << 32 | u64::from(index)
    }

    /// The index behind an id from outside, if it is live.
    #[inline]
    pub fn find(&self, id: u64) -> Option<u32> {
        let slot = self.slots.get(id as u32 as usize)?;
        (u64::from(slot.generation) == id >> 32 && slot.value.is_some()).then_some(id as u32)
    }

    pub fn indices_where(&self, wanted: impl Fn(&T) -> bool) -> Vec<u32> {
        let picked =
            (0..).zip(&self.slots).filter(|(_, slot)| slot.value.as_ref().is_some_and(&wanted));
        picked.map(|(index, _)| index).collect()
    }
}

impl<T> Index<u32> for Slab<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, index: u32) -> &T {
        self.slots[index as usize].value.as_ref().expect("a live slab index")
    }
}

impl<T> IndexMut<u32> for Slab<T> {
    #[inline(always)]
    fn index_mut(&mut self, index: u32) -> &mut T {
        self.slots[index as usize].value.as_mut().expect("a live slab index")
    }
}
