//! The work requests of a connection: built ahead for the fast path, or gathered for one doorbell.
#![allow(unsafe_code)]

use std::ptr::{self, NonNull};

use super::{
    send_queue::inline,
    wire::{Header, Outgoing, Signal, Word},
};
use crate::verbs::raw::{SendWr, Sge, opcode};

/// Requests behind one doorbell. More would keep the first waiting for the copies of the rest.
const BATCH: usize = 8;

/// A work request and all that it points to, but for the payload.
pub(super) struct Request {
    pub wr: SendWr,
    list: [Sge; 2],
    header: Header,
}

impl Request {
    fn new() -> Self {
        Self { wr: SendWr::new(opcode::WRITE), list: Default::default(), header: Header::default() }
    }

    /// Points the request at one registered buffer.
    pub fn point_at(&mut self, buffer: Sge) {
        self.list[0] = buffer;
        (self.wr.sg_list, self.wr.num_sge) = (self.list.as_mut_ptr(), 1);
    }
}

/// Inline requests with everything filled in that does not change: a ring write and a send, each for
/// packets without side data and with. They point into themselves, so they are only reached through
/// a raw pointer.
pub(super) struct Prepared(NonNull<[Request; 4]>);

// SAFETY: it owns its allocation, like the box that it came from.
unsafe impl Send for Prepared {}

impl Prepared {
    /// `id` is any of the send queue's.
    pub fn new(id: u64) -> Self {
        let requests = Box::new(std::array::from_fn(|_| Request::new()));
        let prepared = Self(NonNull::from(Box::leak(requests)));
        for (sends, has_data) in [(false, false), (false, true), (true, false), (true, true)] {
            let request = prepared.request(sends, has_data);
            let len = Word::new(0, 0, has_data, false).header_len();
            // SAFETY: the request is live, and no reference to it exists.
            unsafe {
                (*request).wr.wr_id = id;
                (*request).wr.opcode = if sends { opcode::SEND_WITH_IMM } else { opcode::WRITE };
                let end = (&raw mut (*request).header).add(1).expose_provenance();
                (*request).list[1] = Sge { addr: (end - len) as u64, length: len as u32, lkey: 0 };
                ((*request).wr.sg_list, (*request).wr.num_sge) =
                    ((&raw mut (*request).list).cast(), 2);
            }
        }
        prepared
    }

    #[inline(always)]
    fn request(&self, sends: bool, has_data: bool) -> *mut Request {
        self.0
            .as_ptr()
            .cast::<Request>()
            .wrapping_add(2 * usize::from(sends) + usize::from(has_data))
    }

    pub fn set_rkey(&mut self, rkey: u32) {
        for has_data in [false, true] {
            // SAFETY: the request is live, and `&mut self` rules out any other access.
            unsafe { (*self.request(false, has_data)).wr.target.rdma.rkey = rkey };
        }
    }

    #[inline(always)]
    fn fill(&mut self, sends: bool, packet: &Outgoing<'_>, has_data: bool) -> &mut SendWr {
        let (request, payload) = (self.request(sends, has_data), inline(packet.payload));
        // SAFETY: as in `set_rkey`. No reference to the list or the header outlives this call.
        unsafe {
            (*request).header.set(packet, has_data);
            ((*request).list[0].addr, (*request).list[0].length) = (payload.addr, payload.length);
            &mut (*request).wr
        }
    }

    /// The write of `packet`, whose payload is not empty, to `remote_addr`.
    #[inline(always)]
    pub fn fill_write(
        &mut self,
        packet: &Outgoing<'_>,
        has_data: bool,
        remote_addr: u64,
    ) -> &mut SendWr {
        let wr = self.fill(false, packet, has_data);
        wr.target.rdma.remote_addr = remote_addr;
        wr
    }

    /// The send of `packet`, whose payload is not empty, to a peer that has us in `remote_slot`.
    #[inline(always)]
    pub fn fill_send(&mut self, packet: &Outgoing<'_>, remote_slot: u32) -> &mut SendWr {
        let wr = self.fill(true, packet, packet.word.has_data());
        wr.imm_data = remote_slot.to_be();
        wr
    }
}

impl Drop for Prepared {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box, and this is its last use.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// Requests that wait for one doorbell. It is empty whenever a call of the endpoint returns.
pub(super) struct Batch {
    requests: [Request; BATCH],
    /// Short payloads are copied, since a signal's is a temporary.
    payloads: [[u8; Signal::LEN]; BATCH],
    len: usize,
}

// SAFETY: its pointers are in use only within one call of the endpoint.
unsafe impl Send for Batch {}

impl Default for Batch {
    fn default() -> Self {
        Self {
            requests: std::array::from_fn(|_| Request::new()),
            payloads: Default::default(),
            len: 0,
        }
    }
}

impl Batch {
    pub fn is_full(&self) -> bool {
        self.len == BATCH
    }

    /// Adds a request, for which there must be room.
    pub fn push(&mut self) -> &mut Request {
        self.len += 1;
        &mut self.requests[self.len - 1]
    }

    /// Adds a request that gathers `packet` for an inline post.
    #[inline]
    pub fn push_inline(&mut self, packet: &Outgoing<'_>) -> &mut Request {
        let copy = self.payloads[self.len].get_mut(..packet.payload.len());
        let payload = inline(copy.map_or(packet.payload, |copy| {
            copy.copy_from_slice(packet.payload);
            copy
        }));
        let request = self.push();
        request.header = packet.header();
        request.list = [payload, inline(request.header.bytes(packet.word))];
        // To some adapters an element of length 0 means 2 GiB.
        let list = &mut request.list[usize::from(payload.length == 0)..];
        (request.wr.sg_list, request.wr.num_sge) = (list.as_mut_ptr(), list.len() as i32);
        request
    }

    /// Empties the batch, and returns its requests as a chain with their number.
    #[inline]
    pub fn take_chain(&mut self) -> (*mut SendWr, usize) {
        let (count, mut chain) = (std::mem::take(&mut self.len), ptr::null_mut());
        for request in self.requests[..count].iter_mut().rev() {
            request.wr.next = chain;
            chain = &raw mut request.wr;
        }
        (chain, count)
    }
}
