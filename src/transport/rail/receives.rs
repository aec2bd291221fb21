//! Receive buffers, posted ahead of any credit that relies on them.
#![allow(unsafe_code)]

use std::{cell::UnsafeCell, io, mem::MaybeUninit, ptr, slice, sync::Arc};

use parking_lot::Mutex;

use super::{Budget, Lease, Queue};
use crate::{
    Error, ErrorKind, Result,
    verbs::raw::{Access, Block, Domain, Pages, RecvPoster, RecvWr, Sge, mlx5},
};

/// Receives posted behind one doorbell, and buffers registered at once.
pub const RECEIVE_BATCH: usize = 16;

const CACHE_LINE: usize = 64;
const ACCESS: Access = Access::LOCAL_WRITE.relaxed();

pub(super) enum RecvForm {
    Verbs(RecvPoster),
    Direct(Arc<mlx5::RecvQueue>),
}

/// A receive's id: the bits for its queue, its number and, in the upper half, a count of resets.
#[derive(Clone, Copy)]
pub struct RecvBuffer(pub u64);

/// The buffers of one receive queue, which must outlive every call here.
pub struct Receives {
    form: RecvForm,
    domain: Arc<dyn Domain>,
    queue: Queue,
    room: usize,
    /// Takes what does not fit a buffer, where a receive that is too short would stop the queue.
    overflow: Option<(Block, u32)>,
    /// One for each buffer that the queue may have, written when that is made. It belongs to whoever
    /// has the buffer.
    requests: Box<[MaybeUninit<UnsafeCell<Request>>]>,
    /// The memory, and how many buffers that is.
    blocks: Mutex<(Vec<Block>, usize)>,
    /// Posted receives that no credit relies on yet.
    unpromised: Budget,
}

struct Request {
    wr: RecvWr,
    list: [Sge; 2],
}

// SAFETY: the pointers lead into `requests`, each of which one thread has at a time.
unsafe impl Send for Receives {}
// SAFETY: as above.
unsafe impl Sync for Receives {}

impl Receives {
    pub(super) fn new(
        domain: &Arc<dyn Domain>,
        form: RecvForm,
        queue: Queue,
        depth: usize,
        room: usize,
    ) -> Self {
        Self {
            form,
            domain: domain.clone(),
            queue,
            room,
            overflow: None,
            requests: Box::new_uninit_slice(depth),
            blocks: Mutex::default(),
            unpromised: Budget::new(0),
        }
    }

    /// Gives each receive a second element, which discards up to `len` more bytes.
    pub fn with_overflow(self, len: u32) -> Result<Self> {
        let pages = Pages::private(len as usize)?;
        let block = Block::new(&self.domain, pages, len as usize, ACCESS)?;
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
            self.promise(RECEIVE_BATCH);
        }
        Ok(())
    }

    /// Lets credits rely on that many more of the posted receives.
    pub fn promise(&self, count: usize) {
        self.unpromised.add(count);
    }

    /// Posts `count` new buffers, a multiple of the batch, outside what can be promised.
    pub fn add(&self, count: usize) -> Result<()> {
        let (blocks, buffers) = &mut *self.blocks.lock();
        let (first, stride) = (*buffers, self.room.next_multiple_of(CACHE_LINE));
        let Some(requests) = self.requests.get(first..first + count) else {
            return Err(Error::new(ErrorKind::Exhausted, "the receive queue is full"));
        };
        let len = count * stride;
        let block = Block::new(&self.domain, Pages::private(len)?, len, ACCESS)?;
        let element = |block: &Block, offset, length| Sge {
            addr: (block.start().expose_provenance() + offset) as u64,
            length,
            lkey: block.lkey,
        };
        let overflow = self.overflow.as_ref().map(|(block, len)| element(block, 0, *len));
        let mut ids = Vec::with_capacity(count);
        for (at, request) in requests.iter().map(|it| UnsafeCell::raw_get(it.as_ptr())).enumerate()
        {
            let wr_id = ((first + at) as u64) << 3 | self.queue as u64;
            let list =
                [element(&block, at * stride, self.room as u32), overflow.unwrap_or_default()];
            let (next, num_sge) = (ptr::null_mut(), 1 + i32::from(overflow.is_some()));
            // SAFETY: nobody has this buffer yet.
            unsafe {
                let sg_list = (&raw mut (*request).list).cast();
                request.write(Request { wr: RecvWr { wr_id, next, sg_list, num_sge }, list });
            }
            ids.push(RecvBuffer(wr_id));
        }
        blocks.push(block);
        *buffers += count;
        // SAFETY: the buffers are this queue's, and new.
        ids.chunks(RECEIVE_BATCH).try_for_each(|batch| unsafe { self.post(batch) })
    }

    #[inline(always)]
    fn request(&self, buffer: RecvBuffer) -> *mut Request {
        UnsafeCell::raw_get(self.requests[(buffer.0 as u32 >> 3) as usize].as_ptr())
    }

    /// Posts every buffer again after `reset`. Completions from before are not
    /// [current](Receives::is_current) then.
    ///
    /// # Safety
    /// If `reset` succeeds it has emptied the queue, and nobody has a buffer.
    pub unsafe fn post_all(&self, reset: impl FnOnce() -> Result<()>) -> Result<()> {
        // Held throughout, so that no other thread adds buffers meanwhile.
        let (_, buffers) = &*self.blocks.lock();
        reset()?;
        (0..*buffers as u64).try_for_each(|number| {
            // SAFETY: the caller's contract.
            unsafe {
                let id = &mut (*self.request(RecvBuffer(number << 3))).wr.wr_id;
                *id = id.wrapping_add(1 << 32);
                self.post(&[RecvBuffer(*id)])
            }
        })
    }

    /// Whether the queue has not been reset since this receive was posted.
    ///
    /// # Safety
    /// A completion of this queue named `buffer`, and no other thread calls [`Receives::post_all`].
    pub unsafe fn is_current(&self, buffer: RecvBuffer) -> bool {
        // SAFETY: the request is written, and only `post_all` changes its id.
        unsafe { (*self.request(buffer)).wr.wr_id == buffer.0 }
    }

    /// # Safety
    /// A completion of this queue gave `buffer` back, and it is not posted again for `'a`, nor is
    /// `self` dropped.
    #[inline(always)]
    pub unsafe fn bytes<'a>(&self, buffer: RecvBuffer) -> &'a [u8] {
        // SAFETY: the caller has the buffer. It lies within a block, to which no peer has a key.
        unsafe {
            let Sge { addr, length, .. } = (*self.request(buffer)).list[0];
            slice::from_raw_parts(ptr::with_exposed_provenance(addr as usize), length as usize)
        }
    }

    /// # Safety
    /// The buffers came from this queue's completions, and nothing reads them any more.
    pub unsafe fn post(&self, buffers: &[RecvBuffer]) -> Result<()> {
        let poster = match &self.form {
            RecvForm::Verbs(poster) => poster,
            RecvForm::Direct(queue) => {
                // SAFETY: the caller has the buffers, and there are no more than the queue's depth.
                unsafe {
                    let list = |buffer: RecvBuffer| (*self.request(buffer)).list;
                    let overflow = buffers.first().filter(|_| self.overflow.is_some());
                    let receives = buffers.iter().map(|&buffer| (buffer.0, list(buffer)[0]));
                    queue.post(receives, overflow.map(|&buffer| list(buffer)[1]));
                }
                return Ok(());
            }
        };
        let mut first = ptr::null_mut();
        // SAFETY: the caller has the buffers, which stay registered as long as `self` lives.
        unsafe {
            for &buffer in buffers.iter().rev() {
                let wr = &raw mut (*self.request(buffer)).wr;
                (*wr).next = std::mem::replace(&mut first, wr);
            }
            poster.post(first)
        }
        .map_err(|refused| Error::os("post receives", io::Error::from_raw_os_error(refused.errno)))
    }
}
