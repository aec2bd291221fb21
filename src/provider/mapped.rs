//! A peer's region that this processor can store to, which spares a write its work request.
#![allow(unsafe_code)]

use std::sync::atomic::{
    AtomicBool, AtomicU8, AtomicU32, AtomicU64,
    Ordering::{self, Relaxed, Release},
};

use super::{
    copy::{copy, prefetch_to_write},
    work::Sge,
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
        // A reader of the last word would otherwise wait for two stores.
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

/// The words that change when a write would no longer succeed, with the values that they must keep.
/// Rights and bounds stay as they are while a key lives and both queue pairs keep their phase.
pub(super) struct Witnesses {
    pub key: (*const AtomicU32, u32),
    pub phases: [(*const AtomicU64, u64); 2],
    pub peer_gone: *const AtomicBool,
}

/// A range of a peer's region, mapped here, that a write request was found to be allowed in.
pub(crate) struct Mapped {
    /// Added to one of the peer's addresses, it gives ours.
    origin: *mut u8,
    start: u64,
    len: u64,
    witnesses: Witnesses,
    _owners: Box<dyn Send + Sync>,
}

// SAFETY: the pointers are into mappings that `_owners` keeps alive, which belong to no thread.
unsafe impl Send for Mapped {}

impl Mapped {
    /// The `len` bytes that the peer has at `start`, and this process at `here`.
    ///
    /// # Safety
    /// While `owners` lives, those bytes are writable and the witnesses readable.
    pub(super) unsafe fn new(
        (start, len): (u64, u64),
        here: *mut u8,
        witnesses: Witnesses,
        owners: Box<dyn Send + Sync>,
    ) -> Self {
        Self { origin: here.wrapping_sub(start as usize), start, len, witnesses, _owners: owners }
    }

    /// Whether a write request would still succeed. If not, post one to learn why.
    #[inline(always)]
    pub fn is_live(&self) -> bool {
        let Witnesses { key, phases, peer_gone } = &self.witnesses;
        // SAFETY: the contract of `new`.
        unsafe {
            (*key.0).load(Relaxed) == key.1
                && phases.iter().all(|&(word, seen)| (*word).load(Relaxed) == seen)
                && !(**peer_gone).load(Relaxed)
        }
    }

    #[inline(always)]
    pub fn covers(&self, address: u64, len: u64) -> bool {
        address.wrapping_sub(self.start).checked_add(len).is_some_and(|end| end <= self.len)
    }

    /// Where the peer's `address` is here. It may be written if the mapping covers it.
    #[inline(always)]
    pub fn locate(&self, address: u64) -> *mut u8 {
        self.origin.wrapping_add(address as usize)
    }

    /// Starts to take the cache line of the peer's `address`, which need not be covered.
    #[inline(always)]
    pub fn prefetch(&self, address: u64) {
        prefetch_to_write(self.locate(address));
    }
}
