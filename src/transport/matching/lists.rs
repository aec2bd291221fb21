//! Doubly linked lists of slab indices. An index is in at most one list at a time.

const NONE: u32 = u32::MAX;

#[derive(Clone, Copy)]
struct Ends {
    first: u32,
    last: u32,
}

#[derive(Clone, Copy)]
struct Neighbours {
    before: u32,
    after: u32,
}

#[derive(Default)]
pub struct Lists {
    ends: Vec<Ends>,
    neighbours: Vec<Neighbours>,
}

impl Lists {
    pub fn new(count: usize) -> Self {
        Self { ends: vec![Ends { first: NONE, last: NONE }; count], neighbours: Vec::new() }
    }

    /// Adds lists until there is `list`.
    pub fn reach(&mut self, list: usize) {
        self.ends.resize(self.ends.len().max(list + 1), Ends { first: NONE, last: NONE });
    }

    pub fn count(&self) -> usize {
        self.ends.len()
    }

    #[inline]
    pub fn push(&mut self, list: usize, index: u32) {
        self.insert(list, index, None);
    }

    /// Puts `index` before `after`, or at the end.
    #[inline]
    pub fn insert(&mut self, list: usize, index: u32, after: Option<u32>) {
        let ends = &mut self.ends[list];
        let link_back = after.map_or(&mut ends.last, |at| &mut self.neighbours[at as usize].before);
        let before = std::mem::replace(link_back, index);
        let links = Neighbours { before, after: after.unwrap_or(NONE) };
        match self.neighbours.get_mut(index as usize) {
            Some(known) => *known = links,
            None => self.neighbours.resize(index as usize + 1, links),
        }
        match self.neighbours.get_mut(before as usize) {
            Some(before) => before.after = index,
            None => ends.first = index,
        }
    }

    #[inline]
    pub fn remove(&mut self, list: usize, index: u32) {
        let Neighbours { before, after } = self.neighbours[index as usize];
        let ends = &mut self.ends[list];
        match self.neighbours.get_mut(before as usize) {
            Some(neighbour) => neighbour.after = after,
            None => ends.first = after,
        }
        match self.neighbours.get_mut(after as usize) {
            Some(neighbour) => neighbour.before = before,
            None => ends.last = before,
        }
    }

    #[inline]
    pub fn iter(&self, list: usize) -> impl Iterator<Item = u32> {
        let mut next = self.ends[list].first;
        std::iter::from_fn(move || {
            let after = self.neighbours.get(next as usize)?.after;
            Some(std::mem::replace(&mut next, after))
        })
    }
}
