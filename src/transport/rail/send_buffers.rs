//! Registered buffers for what cannot be sent inline.
#![allow(unsafe_code)]

use std::{ptr, sync::Arc};

use crate::{
    Result,
    verbs::raw::{Access, Block, Domain, Pages, Sge},
};

/// One buffer. Its holder is its only user, and keeps the pool alive.
pub struct SendBuffer {
    start: usize,
    room: u32,
    lkey: u32,
}

impl SendBuffer {
    fn start(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.start)
    }

    /// Copies `parts` in, end to end.
    pub fn fill(&mut self, parts: &[&[u8]]) -> Sge {
        let mut len = 0;
        for part in parts {
            assert!(part.len() <= self.room as usize - len);
            // SAFETY: the part fits, as just checked, and no request uses a buffer that is held here.
            unsafe { ptr::copy_nonoverlapping(part.as_ptr(), self.start().add(len), part.len()) };
            len += part.len();
        }
        self.first(len)
    }

    pub fn first(&self, len: usize) -> Sge {
        assert!(len <= self.room as usize);
        Sge { addr: self.start as u64, length: len as u32, lkey: self.lkey }
    }

    /// Copies out what a completed read or atomic left.
    pub fn copy_to(&self, bytes: &mut [u8]) {
        assert!(bytes.len() <= self.room as usize);
        // SAFETY: the range lies within the buffer, as just checked.
        unsafe { ptr::copy_nonoverlapping(self.start(), bytes.as_mut_ptr(), bytes.len()) };
    }
}

/// Buffers of one size.
#[derive(Clone, Copy)]
pub struct Size {
    pub room: usize,
    /// How many are registered at once.
    pub chunk: usize,
    /// How many there may be, besides one for each queue that would otherwise have none.
    pub limit: usize,
}

/// A pool for each size, which grows with demand.
///
/// No queue may hold more than is left for the others, so those of dead peers cannot take it all.
pub struct SendBuffers {
    domain: Arc<dyn Domain>,
    /// Smallest first.
    pools: Vec<Pool>,
}

struct Pool {
    size: Size,
    /// Growing failed, and is not tried again for every packet.
    stunted: bool,
    blocks: Vec<Block>,
    free: Vec<SendBuffer>,
}

impl SendBuffers {
    pub fn new(domain: &Arc<dyn Domain>, sizes: &[Size]) -> Result<Self> {
        let pool = |&size: &Size| {
            let free = Vec::with_capacity(size.limit);
            let mut pool = Pool { size, stunted: false, blocks: Vec::new(), free };
            pool.grow(domain).map(|()| pool)
        };
        Ok(Self { domain: domain.clone(), pools: sizes.iter().map(pool).collect::<Result<_>>()? })
    }

    /// Whether a queue that is `holding` that many can take `count` more for `len` bytes each, or
    /// as many as the pool has at least.
    pub fn has(&mut self, count: usize, len: usize, holding: usize) -> bool {
        let pool = self.pools.iter_mut().find(|pool| len <= pool.size.room);
        pool.is_some_and(|pool| pool.has(&self.domain, count, holding))
    }

    /// `None` is back-pressure: a completion will free one.
    pub fn take(&mut self, len: usize, holding: usize) -> Option<SendBuffer> {
        let pool = self.pools.iter_mut().find(|pool| len <= pool.size.room)?;
        pool.has(&self.domain, 1, holding).then(|| pool.free.pop())?
    }

    pub fn give_back(&mut self, buffer: SendBuffer) {
        let pool = self.pools.iter_mut().find(|pool| pool.size.room == buffer.room as usize);
        pool.expect("a buffer of this pool").free.push(buffer);
    }

    /// Lets pools that could not grow try again.
    pub fn retry_growth(&mut self) {
        self.pools.iter_mut().for_each(|pool| pool.stunted = false);
    }
}

impl Pool {
    fn total(&self) -> usize {
        self.blocks.len() * self.size.chunk
    }

    fn has(&mut self, domain: &Arc<dyn Domain>, count: usize, holding: usize) -> bool {
        let unmade = if self.stunted { 0 } else { self.size.limit.saturating_sub(self.total()) };
        if holding != 0 && holding + count > self.free.len() + unmade {
            return false;
        }
        while self.free.len() < count && !self.stunted {
            self.stunted = self.grow(domain).is_err();
        }
        self.free.len() >= count.min(self.total())
    }

    #[cold]
    fn grow(&mut self, domain: &Arc<dyn Domain>) -> Result<()> {
        let Size { room, chunk, .. } = self.size;
        let (len, access) = (chunk * room, Access::LOCAL_WRITE.relaxed());
        let block = Block::new(domain, Pages::private(len)?, len, access)?;
        let start = block.start().expose_provenance();
        let buffer =
            |at| SendBuffer { start: start + at * room, room: room as u32, lkey: block.lkey };
        self.free.extend((0..chunk).map(buffer));
        self.blocks.push(block);
        Ok(())
    }
}
