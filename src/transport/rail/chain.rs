//! The work requests of packets that wait for one doorbell.
#![allow(unsafe_code)]

use std::ptr::{self, NonNull};

use super::inline;
use crate::{
    transport::wire::{Header, Outgoing, Word},
    verbs::raw::{SendWr, Sge, opcode},
};

/// Requests behind one doorbell. More would keep the first waiting for the copies of the rest.
const LONGEST: usize = 8;

/// A work request and all that it points to, but for the payload.
struct Request {
    wr: SendWr,
    list: [Sge; 2],
    header: Header,
}

/// Its requests point into themselves and each other, so they are only reached by raw pointers.
pub struct Chain {
    requests: NonNull<[Request; LONGEST]>,
    len: usize,
}

// SAFETY: it owns its allocation, like the box that it came from.
unsafe impl Send for Chain {}

impl Chain {
    pub fn new() -> Self {
        let blank = |_| Request {
            wr: SendWr::new(opcode::WRITE),
            list: Default::default(),
            header: Header::default(),
        };
        Self { requests: NonNull::from(Box::leak(Box::new(std::array::from_fn(blank)))), len: 0 }
    }

    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.len == LONGEST
    }

    /// Adds a request that gathers `packet` for an inline post.
    #[inline(always)]
    pub fn push_inline(&mut self, packet: &Outgoing<'_>, word: Word) -> &mut SendWr {
        let request = self.push();
        // To some adapters an element of length 0 means 2 GiB.
        let skipped = usize::from(packet.payload().is_empty());
        // SAFETY: the request is live, and the only reference that outlives this call is to `wr`.
        unsafe {
            let len = (*request).header.fill(packet, word).len();
            let end = (&raw mut (*request).header).add(1).expose_provenance();
            let header = Sge { addr: (end - len) as u64, length: len as u32, lkey: 0 };
            (*request).list = [inline(packet.payload()), header];
            (*request).wr.sg_list = (&raw mut (*request).list).cast::<Sge>().add(skipped);
            (*request).wr.num_sge = 2 - skipped as i32;
            &mut (*request).wr
        }
    }

    /// Adds a request for one registered buffer.
    pub fn push_buffer(&mut self, buffer: Sge) -> &mut SendWr {
        let request = self.push();
        // SAFETY: as in `push_inline`.
        unsafe {
            (*request).list[0] = buffer;
            (*request).wr.sg_list = (&raw mut (*request).list).cast();
            (*request).wr.num_sge = 1;
            &mut (*request).wr
        }
    }

    #[inline(always)]
    fn push(&mut self) -> *mut Request {
        assert!(self.len < LONGEST);
        // SAFETY: the request, and the one before it if there is one, are within the array.
        unsafe {
            let request = self.requests.as_ptr().cast::<Request>().add(self.len);
            (*request).wr.next = ptr::null_mut();
            if self.len != 0 {
                (*request.sub(1)).wr.next = &raw mut (*request).wr;
            }
            self.len += 1;
            request
        }
    }

    /// Empties the chain, and returns its first request.
    #[inline(always)]
    pub fn take(&mut self) -> Option<*mut SendWr> {
        // SAFETY: the array is live.
        let first = unsafe { &raw mut (*self.requests.as_ptr().cast::<Request>()).wr };
        (std::mem::take(&mut self.len) != 0).then_some(first)
    }
}

impl Drop for Chain {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box, and this is its last use.
        drop(unsafe { Box::from_raw(self.requests.as_ptr()) });
    }
}
