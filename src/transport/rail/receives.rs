//! Receive buffers, posted ahead of any credit that relies on them.
#![allow(unsafe_code)]

use std::{
    ptr,
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;

use super::{Budget, Lease, Queue};
use crate::{
    Error, ErrorKind, Result,
    verbs::raw::{Access, Block, Domain, Pages, RecvPoster, RecvWr, Sge},
};

/// Receives posted behind one doorbell, and buffers registered at once.
pub const RECEIVE_BATCH: usize = 16;

const CACHE_LINE: usize = 64;

/// A receive's id: its block, its offset there, and its queue.
#[derive(Clone, Copy)]
pub struct RecvBuffer(pub u64);

/// The buffers of one receive queue, which must outlive every call here.
pub struct Receives {
    poster: RecvPoster,
    domain: Arc<dyn Domain>,
    queue: Queue,
    depth: usize,
    room: usize,
    /// Takes what does not fit a buffer, where a receive that is too short would stop the queue.
    overflow: Option<(Block, u32)>,
    /// Set one by one as the queue grows, so that posting reads them without a lock.
    blocks: Box<[OnceLock<Block>]>,
    buffers: Mutex<usize>,
    /// Posted receives that no credit relies on yet.
    unpromised: Budget,
}

impl Receives {
    pub fn new(
        domain: &Arc<dyn Domain>,
        poster: RecvPoster,
        queue: Queue,
        depth: usize,
        room: usize,
    ) -> Self {
        Self {
            poster,
            domain: domain.clone(),
            queue,
            depth,
            room,
            overflow: None,
            blocks: (0..depth / RECEIVE_BATCH).map(|_| OnceLock::new()).collect(),
            buffers: Mutex::new(0),
            unpromised: Budget::new(0),
        }
    }

    /// Gives each receive a second element, which discards up to `len` more bytes.
    pub fn with_overflow(self, len: u32) -> Result<Self> {
        let pages = Pages::private(len as usize)?;
        let block = Block::new(&self.domain, pages, len as usize, Access::LOCAL_WRITE)?;
        Ok(Self { overflow: Some((block, len)), ..self })
    }

    #[inline(always)]
    pub fn is_shared(&self) -> bool {
        self.queue == Queue::SharedReceive
    }

    pub fn empty_lease(&self) -> Lease {
        self.unpromised.empty_lease()
    }

    /// Adds `count` posted receives to `lease`, posting new buffers if too few are unpromised.
    pub fn back(&self, lease: &mut Lease, count: usize) -> Result<()> {
        while !lease.grow(count) {
            self.add(RECEIVE_BATCH)?;
            self.unpromised.add(RECEIVE_BATCH);
        }
        Ok(())
    }

    /// Posts `count` new buffers, a multiple of the batch, outside what can be promised.
    pub fn add(&self, count: usize) -> Result<()> {
        let mut buffers = self.buffers.lock();
        if *buffers + count > self.depth {
            return Err(Error::new(ErrorKind::Exhausted, "the receive queue is full"));
        }
        let (index, stride) = (*buffers / RECEIVE_BATCH, self.room.next_multiple_of(CACHE_LINE));
        let len = count * stride;
        let block = Block::new(&self.domain, Pages::private(len)?, len, Access::LOCAL_WRITE)?;
        self.blocks[index].get_or_init(|| block);
        *buffers += count;
        let id = |offset| RecvBuffer((index as u64) << 32 | offset as u64 | self.queue as u64);
        // SAFETY: the buffers are this queue's, and new.
        unsafe { self.post(&(0..len).step_by(stride).map(id).collect::<Vec<_>>()) }
    }

    /// Where the `room` bytes of one of this queue's buffers start, and their local key.
    #[inline]
    fn locate(&self, buffer: RecvBuffer) -> (*const u8, u32) {
        let block = self.blocks[(buffer.0 >> 32) as usize].get().expect("a posted buffer");
        (block.start().wrapping_add((buffer.0 & !Queue::BITS) as u32 as usize), block.lkey)
    }

    /// # Safety
    /// A completion of this queue gave `buffer` back, and it is not posted again for `'a`, nor is
    /// `self` dropped.
    #[inline]
    pub unsafe fn bytes<'a>(&self, buffer: RecvBuffer) -> &'a [u8] {
        // SAFETY: the range lies within a block, to which no peer has a key.
        unsafe { std::slice::from_raw_parts(self.locate(buffer).0, self.room) }
    }

    /// # Safety
    /// The buffers came from this queue's completions, and nothing reads them any more.
    pub unsafe fn post(&self, buffers: &[RecvBuffer]) -> Result<()> {
        let overflow = self.overflow.as_ref().map_or(Sge::default(), |(block, length)| Sge {
            addr: block.start() as u64,
            length: *length,
            lkey: block.lkey,
        });
        let num_sge = 1 + i32::from(self.overflow.is_some());
        for batch in buffers.chunks(RECEIVE_BATCH) {
            let mut requests =
                [const { std::mem::MaybeUninit::<(RecvWr, [Sge; 2])>::uninit() }; RECEIVE_BATCH];
            let mut next = ptr::null_mut();
            for (request, buffer) in requests.iter_mut().zip(batch.iter().rev()) {
                let (start, lkey) = self.locate(*buffer);
                let sge =
                    Sge { addr: start.expose_provenance() as u64, length: self.room as u32, lkey };
                let wr = RecvWr { wr_id: buffer.0, next, sg_list: ptr::null_mut(), num_sge };
                let (wr, list) = request.write((wr, [sge, overflow]));
                wr.sg_list = list.as_mut_ptr();
                next = wr;
            }
            // SAFETY: the chain is local, and the buffers stay registered as long as `self` lives.
            unsafe { self.poster.post(next) }.map_err(|refused| {
                Error::os("post receives", std::io::Error::from_raw_os_error(refused.errno))
            })?;
        }
        Ok(())
    }
}
