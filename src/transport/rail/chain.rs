//! The work requests of packets that wait for one call of the driver.
#![allow(unsafe_code)]

use std::ptr::{self, NonNull};

use super::inline;
use crate::{
    transport::wire::{Header, Outgoing, Word},
    verbs::raw::{SHORT_BELOW, SendPoster, SendWr, Sge, opcode},
};

/// Requests behind one doorbell. More would keep the first waiting for the copies of the rest.
pub const LONGEST: u8 = 8;

/// A work request and all that it points to, but for the payload.
struct Request {
    wr: SendWr,
    list: [Sge; 2],
    header: Header,
}

/// A request that is made once, with room for a whole packet: a driver takes longer over a second
/// element than this copy does.
struct Lone {
    wr: SendWr,
    element: Sge,
    bytes: [u8; SHORT_BELOW + size_of::<Header>()],
}

/// They point into themselves and each other, so they are only reached by raw pointers.
struct Requests {
    staged: [Request; LONGEST as usize],
    lone: Lone,
}

pub struct Chain {
    pub poster: SendPoster,
    requests: NonNull<Requests>,
}

// SAFETY: it owns its allocation, like the box that it came from.
unsafe impl Send for Chain {}

impl Chain {
    pub fn new(poster: SendPoster) -> Self {
        let wr = SendWr::new(opcode::WRITE);
        let blank = |_| Request { wr, list: Default::default(), header: Header::default() };
        let lone = Lone { wr, element: Sge::default(), bytes: [0; _] };
        let requests =
            Box::into_raw(Box::new(Requests { staged: std::array::from_fn(blank), lone }));
        // SAFETY: the pointer came from a box.
        unsafe {
            let lone = &raw mut (*requests).lone;
            (*lone).element.addr = (&raw mut (*lone).bytes).expose_provenance() as u64;
            ((*lone).wr.sg_list, (*lone).wr.num_sge) = (&raw mut (*lone).element, 1);
            Self { poster, requests: NonNull::new_unchecked(requests) }
        }
    }

    /// A request outside the chain, with a copy of a packet whose payload is below [`SHORT_BELOW`].
    #[inline(always)]
    pub fn lone(&mut self, packet: &Outgoing<'_>, word: Word) -> *mut SendWr {
        assert!(packet.payload().len() < SHORT_BELOW);
        // SAFETY: the request is live, and has room for such a packet.
        unsafe {
            let lone = &raw mut (*self.requests.as_ptr()).lone;
            packet.write_to((&raw mut (*lone).bytes).cast(), word);
            (*lone).element.length = packet.wire_len() as u32;
            &raw mut (*lone).wr
        }
    }

    /// Makes request number `at` the last, and has it gather `packet` for an inline post.
    #[inline(always)]
    pub fn set_inline(&mut self, at: u8, packet: &Outgoing<'_>, word: Word) -> *mut SendWr {
        let request = self.link(at);
        // To some adapters an element of length 0 means 2 GiB.
        let skipped = usize::from(packet.payload().is_empty());
        // SAFETY: the request is live.
        unsafe {
            let len = (*request).header.fill(packet, word).len();
            let end = (&raw mut (*request).header).add(1).expose_provenance();
            let header = Sge { addr: (end - len) as u64, length: len as u32, lkey: 0 };
            (*request).list = [inline(packet.payload()), header];
            (*request).wr.sg_list = (&raw mut (*request).list).cast::<Sge>().add(skipped);
            (*request).wr.num_sge = 2 - skipped as i32;
            &raw mut (*request).wr
        }
    }

    /// The same for one registered buffer.
    pub fn set_buffer(&mut self, at: u8, buffer: Sge) -> *mut SendWr {
        let request = self.link(at);
        // SAFETY: the request is live.
        unsafe {
            (*request).list[0] = buffer;
            (*request).wr.sg_list = (&raw mut (*request).list).cast();
            (*request).wr.num_sge = 1;
            &raw mut (*request).wr
        }
    }

    #[inline(always)]
    fn link(&mut self, at: u8) -> *mut Request {
        // SAFETY: the requests are live, and the index is checked.
        unsafe {
            let request = &raw mut (*self.requests.as_ptr()).staged[usize::from(at)];
            (*request).wr.next = ptr::null_mut();
            if at != 0 {
                (*request.sub(1)).wr.next = &raw mut (*request).wr;
            }
            request
        }
    }

    #[inline(always)]
    pub fn first(&mut self) -> *mut SendWr {
        // SAFETY: the requests are live.
        unsafe { &raw mut (*self.requests.as_ptr()).staged[0].wr }
    }
}

impl Drop for Chain {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box, and this is its last use.
        drop(unsafe { Box::from_raw(self.requests.as_ptr()) });
    }
}
