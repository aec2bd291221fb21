//! A map whose keys are small numbers that someone else gives out.

pub struct Table<T>(Vec<Option<T>>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Table<T> {
    #[inline(always)]
    pub fn get(&self, index: usize) -> Option<&T> {
        self.0.get(index)?.as_ref()
    }

    #[inline(always)]
    pub fn take(&mut self, index: usize) -> Option<T> {
        self.0.get_mut(index)?.take()
    }

    #[inline(always)]
    pub fn set(&mut self, index: usize, value: T) {
        *self.entry(index) = Some(value);
    }

    #[inline(always)]
    pub fn entry(&mut self, index: usize) -> &mut Option<T> {
        if index < self.0.len() { &mut self.0[index] } else { self.grow_to(index) }
    }

    #[cold]
    #[inline(never)]
    fn grow_to(&mut self, index: usize) -> &mut Option<T> {
        self.0.resize_with(index + 1, || None);
        &mut self.0[index]
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.iter().flatten()
    }
}
