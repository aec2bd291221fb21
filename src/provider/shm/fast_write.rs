//! Posting sends, and the short cut for the eager ring's request: one unsignalled inline write
//! under the same key as the last.

use std::{
    cell::{Cell, UnsafeCell},
    ffi::{c_int, c_void},
    ptr, slice,
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicU8, AtomicU32, AtomicU64,
            Ordering::{self, Relaxed, Release},
        },
    },
};

use super::{
    layout::Phase,
    link::{Link, Window},
    remote::RemoteInbox,
    request::total_len,
    send_queue::SendQueue,
};
use crate::provider::{
    copy::{copy, prefetch_to_write},
    work::{SendPoster, SendWr, Sge, opcode, send_flag},
};

/// Lets a reader that sees the last byte of a write, with acquire ordering, see all the others.
///
/// `memcpy` may use `rep movsb` or non-temporal stores, whose bytes land in any order, so it never
/// gets the last byte. Both are ordered before a later store: the first by the processor, and the
/// second by the `sfence` with which `memcpy` ends them.
#[inline(always)]
pub(crate) fn publish(copy_rest: impl FnOnce(), store_last: impl FnOnce(Ordering)) {
    copy_rest();
    store_last(Release);
}

/// Writes `leading` and then `last` to `to`, the very last byte last.
///
/// # Safety
/// The pieces are readable, `last` is not empty, and `to` has room for them all.
#[inline(always)]
pub(super) unsafe fn place(leading: &[Sge], last: Sge, mut to: *mut u8) {
    let (from, rest) = (last.addr as *const u8, last.length as usize - 1);
    // SAFETY: the caller's contract.
    unsafe {
        for sge in leading {
            copy(sge.addr as *const u8, to, sge.length as usize);
            to = to.add(sge.length as usize);
        }
        // A header that ends on a word boundary goes as the words that it was just written in.
        let word = rest.checked_sub(7).filter(|&at| to.add(at).cast::<u64>().is_aligned());
        publish(
            #[inline(always)]
            || copy(from, to, word.unwrap_or(rest)),
            #[inline(always)]
            |ordering| match word {
                Some(at) => AtomicU64::from_ptr(to.add(at).cast())
                    .store(from.add(at).cast::<u64>().read_unaligned(), ordering),
                None => AtomicU8::from_ptr(to.add(rest)).store(*from.add(rest), ordering),
            },
        );
    }
}

/// What the general path found when it last wrote under `key`. Rights and bounds never change
/// while a key lives and a queue pair keeps its phase, so four loads check all of it again.
pub(super) struct Shortcut {
    key: u32,
    /// Where the last write ended.
    last_end: Cell<u64>,
    start: u64,
    len: u64,
    mapped: *mut u8,
    key_liveness: *const AtomicU32,
    link_gone: *const AtomicBool,
    phases: [(*const AtomicU64, u64); 2],
    _targets: (Arc<Link>, Arc<RemoteInbox>, Arc<Window>),
}

impl Shortcut {
    /// `local` must outlive the result.
    pub fn new(
        key: u32,
        local: (&AtomicU64, Phase),
        (link, remote, phase): (Arc<Link>, Arc<RemoteInbox>, Phase),
        window: Arc<Window>,
    ) -> Self {
        Self {
            key,
            last_end: Cell::new(0),
            start: window.grant.start,
            len: window.grant.len,
            mapped: window.locate(window.grant.start),
            key_liveness: link.directory.keys.liveness(key),
            link_gone: &link.gone,
            phases: [(local.0, local.1.0), (&remote.header().phase, phase.0)],
            _targets: (link, remote, window),
        }
    }

    #[inline(always)]
    fn prefetch(&self, remote_addr: u64) {
        prefetch_to_write(self.mapped.wrapping_add(remote_addr.wrapping_sub(self.start) as usize));
    }

    #[inline(always)]
    fn holds(&self) -> bool {
        // SAFETY: the words are in `_targets`, or outlive `self` by the contract of `new`.
        unsafe {
            (*self.key_liveness).load(Relaxed) == self.key
                && self.phases.iter().all(|&(word, seen)| (*word).load(Relaxed) == seen)
                && !(*self.link_gone).load(Relaxed)
        }
    }
}

/// The posting thread's side of a send queue.
pub(super) struct Poster {
    /// Only while no request is stalled, which only this thread can bring about.
    shortcut: UnsafeCell<Option<Shortcut>>,
    max_sge: u32,
    max_inline: u32,
    pub queue: Arc<SendQueue>,
}

// SAFETY: the shortcut points into shared mappings that it keeps alive, and is tied to no thread.
unsafe impl Send for Poster {}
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

    /// # Safety
    /// It counts as posting.
    pub unsafe fn expect_write(&self, remote_addr: u64) {
        // SAFETY: one thread posts at a time.
        if let Some(shortcut) = unsafe { &*self.shortcut.get() } {
            shortcut.prefetch(remote_addr);
        }
    }

    /// Does `wr` if it is the kind of request that the shortcut is for.
    #[inline(always)]
    unsafe fn try_shortcut(&self, wr: &SendWr) -> Option<()> {
        // SAFETY: one thread posts at a time; any bits are a value of the target.
        let (shortcut, target) = unsafe { ((*self.shortcut.get()).as_ref()?, wr.target.rdma) };
        // The line is on its way while the request is checked.
        shortcut.prefetch(target.remote_addr);
        if !suits_shortcut(wr)
            || (wr.num_sge as u32).wrapping_sub(1) >= self.max_sge
            || target.rkey != shortcut.key
            || !shortcut.holds()
        {
            return None;
        }
        // SAFETY: the list is valid by the contract of posting.
        let sges = unsafe { slice::from_raw_parts(wr.sg_list, wr.num_sge as usize) };
        let (&last, leading) = sges.split_last()?;
        let len = match leading {
            [] => 0,
            [first] => first.length.into(),
            [first, second] => u64::from(first.length) + u64::from(second.length),
            _ => return None,
        } + u64::from(last.length);
        debug_assert_eq!(len, total_len(sges));
        let offset = target.remote_addr.wrapping_sub(shortcut.start);
        if last.length == 0
            || len > self.max_inline.into()
            || offset.checked_add(len)? > shortcut.len
        {
            return None;
        }
        // SAFETY: the range is inside the mapping, and inline bytes are readable now.
        unsafe { place(leading, last, shortcut.mapped.add(offset as usize)) };
        // Ring slots come at a constant stride. Owning the next ones keeps stores from queueing up.
        let end = target.remote_addr.wrapping_add(len);
        let stride = end.wrapping_sub(shortcut.last_end.replace(end));
        shortcut.prefetch(end.wrapping_add(stride.wrapping_mul(2)).wrapping_sub(1));
        Some(())
    }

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
            if queue.is_stalled() || shortcut.as_ref().is_some_and(|known| !known.holds()) {
                *shortcut = None;
            }
            if let Some(target) = wanted.filter(|_| !queue.is_stalled())
                && shortcut.as_ref().is_none_or(|known| known.key != target.rkey)
            {
                *shortcut = queue.shortcut(target);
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
