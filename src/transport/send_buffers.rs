//! Registered buffers for what cannot be sent inline.
#![allow(unsafe_code)]

use std::{ptr, sync::Arc};

use crate::{
    Result,
    verbs::raw::{Access, Block, Domain, Pages, Sge},
};

/// Buffers registered at once.
const CHUNK: usize = 16;

/// One buffer. Its holder is its only user, and keeps the pool alive.
pub(super) struct SendBuffer {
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

/// A pool that grows with demand, up to a limit.
pub(super) struct SendBuffers {
    domain: Arc<dyn Domain>,
    room: usize,
    limit: usize,
    /// Growing failed, and is not tried again for every packet.
    pub stunted: bool,
    blocks: Vec<Block>,
    free: Vec<SendBuffer>,
}

impl SendBuffers {
    pub fn new(domain: &Arc<dyn Domain>, room: usize, limit: usize) -> Result<Self> {
        let free = Vec::with_capacity(limit);
        let blocks = Vec::with_capacity(limit / CHUNK);
        let mut pool = Self { domain: domain.clone(), room, limit, stunted: false, blocks, free };
        pool.grow()?;
        Ok(pool)
    }

    /// Whether `count` are free, or as many as the smallest pool has.
    #[inline]
    pub fn has(&mut self, count: usize) -> bool {
        while self.free.len() < count && self.blocks.len() * CHUNK < self.limit && !self.stunted {
            self.stunted = self.grow().is_err();
        }
        self.free.len() >= count.min(self.blocks.len() * CHUNK)
    }

    /// `None` is back-pressure: a completion will free one.
    #[inline]
    pub fn take(&mut self) -> Option<SendBuffer> {
        self.has(1).then(|| self.free.pop()).flatten()
    }

    #[inline]
    pub fn give_back(&mut self, buffer: SendBuffer) {
        self.free.push(buffer);
    }

    #[cold]
    fn grow(&mut self) -> Result<()> {
        let len = CHUNK * self.room;
        let block = Block::new(&self.domain, Pages::private(len)?, len, Access::LOCAL_WRITE)?;
        let (start, room) = (block.start().expose_provenance(), self.room);
        let buffer =
            |at| SendBuffer { start: start + at * room, room: room as u32, lkey: block.lkey };
        self.free.extend((0..CHUNK).map(buffer));
        self.blocks.push(block);
        Ok(())
    }
}
