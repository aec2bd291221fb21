//! Receive buffers, posted ahead of any credit that relies on them.
#![allow(unsafe_code)]

use std::{ptr, sync::Arc};

use parking_lot::Mutex;

use super::{
    budget::{Budget, Lease},
    work_id::Queue,
};
use crate::{
    Error, ErrorKind, Result,
    verbs::raw::{Access, Block, Domain, Pages, RecvPoster, RecvWr, Sge},
};

/// Receives posted behind one doorbell, and buffers registered at once.
pub(super) const RECEIVE_BATCH: usize = 16;

/// A line before each buffer holds its local key, so that an id is enough to post it again.
const PREFIX: usize = 64;

/// A buffer that a completion gave back. It is valid while its [`Receives`] lives.
#[derive(Clone, Copy)]
pub(super) struct RecvBuffer(pub u64);

impl RecvBuffer {
    pub fn start(self) -> *const u8 {
        ptr::with_exposed_provenance((self.0 & !Queue::BITS) as usize)
    }
}

/// The buffers of one receive queue, which must outlive every call here.
pub(super) struct Receives {
    poster: RecvPoster,
    domain: Arc<dyn Domain>,
    queue: Queue,
    depth: usize,
    pub room: usize,
    /// Takes what does not fit a buffer, where a receive that is too short would stop the queue.
    overflow: Option<(Block, u32)>,
    stock: Mutex<Stock>,
    /// Posted receives that no credit relies on yet.
    unpromised: Budget,
}

#[derive(Default)]
struct Stock {
    blocks: Vec<Block>,
    buffers: usize,
}

impl Receives {
    pub fn new(
        domain: &Arc<dyn Domain>,
        poster: RecvPoster,
        queue: Queue,
        depth: usize,
        room: usize,
    ) -> Self {
        let (domain, stock, unpromised) = (domain.clone(), Mutex::default(), Budget::new(0));
        Self { poster, domain, queue, depth, room, overflow: None, stock, unpromised }
    }

    /// Gives each receive a second element, which discards up to `len` more bytes.
    pub fn with_overflow(self, len: u32) -> Result<Self> {
        let pages = Pages::private(len as usize)?;
        let block = Block::new(&self.domain, pages, len as usize, Access::LOCAL_WRITE)?;
        Ok(Self { overflow: Some((block, len)), ..self })
    }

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

    /// Posts `count` new buffers, outside what can be promised.
    pub fn add(&self, count: usize) -> Result<()> {
        let mut stock = self.stock.lock();
        if stock.buffers + count > self.depth {
            return Err(Error::new(ErrorKind::Exhausted, "the receive queue is full"));
        }
        let stride = PREFIX + self.room.next_multiple_of(PREFIX);
        let len = count * stride;
        let block = Block::new(&self.domain, Pages::private(len)?, len, Access::LOCAL_WRITE)?;
        let buffers: Vec<_> = (0..count)
            .map(|at| {
                // SAFETY: the prefix is aligned, lies within the new block, and is never posted.
                let start = unsafe {
                    let prefix = block.start().add(at * stride);
                    prefix.cast::<u32>().write(block.lkey);
                    prefix.add(PREFIX)
                };
                RecvBuffer(start.expose_provenance() as u64 | self.queue as u64)
            })
            .collect();
        stock.blocks.push(block);
        stock.buffers += count;
        // SAFETY: the buffers are this queue's, and new.
        unsafe { self.post(&buffers) }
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
                // SAFETY: `add` wrote the key into the buffer's prefix.
                let lkey = unsafe { buffer.start().sub(PREFIX).cast::<u32>().read() };
                let sge = Sge { addr: buffer.start() as u64, length: self.room as u32, lkey };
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
