//! Posting sends, with a short cut for one unsignalled inline write under the same key as the last.

use std::{
    cell::UnsafeCell,
    ffi::{c_int, c_void},
    ptr,
    sync::Arc,
};

use super::{
    request::{list, total_len},
    send_queue::SendQueue,
};
use crate::provider::{
    mapped::{Mapped, place},
    work::{SendPoster, SendWr, opcode, send_flag},
};

/// The posting thread's side of a send queue.
pub(super) struct Poster {
    /// Only while no request is stalled, which only this thread can bring about.
    shortcut: UnsafeCell<Option<Mapped>>,
    max_sge: u32,
    max_inline: u32,
    pub queue: Arc<SendQueue>,
}

// SAFETY: only `post` touches the shortcut, and one thread at a time may post.
unsafe impl Sync for Poster {}

impl Poster {
    pub fn new(queue: Arc<SendQueue>) -> Self {
        let (max_sge, max_inline) = (queue.capacity.send_sge, queue.capacity.inline);
        Self { shortcut: UnsafeCell::new(None), max_sge, max_inline, queue }
    }

    pub fn handle(&self) -> SendPoster {
        SendPoster { post, queue: ptr::from_ref(self).cast_mut().cast() }
    }

    /// Does `wr` if it is the kind of request that the shortcut is for.
    ///
    /// # Safety
    /// The contract of posting.
    #[inline(always)]
    unsafe fn try_shortcut(&self, wr: &SendWr) -> Option<()> {
        // SAFETY: one thread posts at a time; any bits are a value of the target.
        let (shortcut, target) = unsafe { ((*self.shortcut.get()).as_ref()?, wr.target.rdma) };
        if !suits_shortcut(wr) || target.rkey != shortcut.key() || !shortcut.is_live() {
            return None;
        }
        // SAFETY: the list is valid by the contract of posting.
        let sges = unsafe { list(wr.sg_list, wr.num_sge, self.max_sge) }?;
        let ((&last, leading), len) = (sges.split_last()?, total_len(sges));
        let fits = len <= self.max_inline.into() && shortcut.covers(target.remote_addr, len);
        // SAFETY: the range is inside the mapping, and inline bytes are readable now.
        (fits && last.length != 0)
            .then(|| unsafe { place(leading, last, shortcut.locate(target.remote_addr)) })
    }

    /// # Safety
    /// The contract of posting.
    #[inline(never)]
    unsafe fn post_chain(&self, mut next: *mut SendWr, refused: *mut *mut SendWr) -> c_int {
        // SAFETY: one thread posts at a time, and the chain is valid by the contract of posting.
        unsafe {
            let shortcut = &mut *self.shortcut.get();
            let mut queue = self.queue.lock();
            let (mut errno, mut wanted) = (0, None);
            while let Some(wr) = next.as_ref() {
                if let Err(cause) = queue.post(wr) {
                    (errno, *refused) = (cause, next);
                    break;
                }
                wanted = suits_shortcut(wr).then_some(wr.target.rdma).or(wanted);
                next = wr.next;
            }
            shortcut.take_if(|known| queue.is_stalled() || !known.is_live());
            if let Some(target) = wanted.filter(|_| !queue.is_stalled())
                && shortcut.as_ref().is_none_or(|known| known.key() != target.rkey)
            {
                *shortcut = queue.map(target);
            }
            errno
        }
    }
}

#[inline(always)]
fn suits_shortcut(wr: &SendWr) -> bool {
    wr.opcode == opcode::WRITE && wr.send_flags == send_flag::INLINE && wr.next.is_null()
}

unsafe extern "C" fn post(queue: *mut c_void, wr: *mut SendWr, refused: *mut *mut SendWr) -> c_int {
    // SAFETY: `queue` is from `Poster::handle`, and the rest is the contract of posting.
    unsafe {
        let poster = &*queue.cast::<Poster>();
        match poster.try_shortcut(&*wr) {
            Some(()) => 0,
            None => poster.post_chain(wr, refused),
        }
    }
}
