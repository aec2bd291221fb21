//! A peer's region that this processor can reach, which spares an access its work request.
#![allow(unsafe_code)]

use std::sync::atomic::{
    AtomicBool, AtomicU8, AtomicU32, AtomicU64,
    Ordering::{self, Acquire, Relaxed, Release},
    fence,
};

use super::{attributes::Access, copy::copy, work::Sge};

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

/// Where to see that a key and the peer behind it still live.
pub(super) struct Life {
    key: u32,
    published: *const AtomicU32,
    is_gone: *const AtomicBool,
}

impl Life {
    pub fn new(key: u32, published: &AtomicU32, is_gone: &AtomicBool) -> Self {
        Self { key, published, is_gone }
    }
}

/// A peer's region, mapped here.
pub(crate) struct Mapped {
    /// Added to one of the peer's addresses, it gives ours.
    origin: *mut u8,
    start: u64,
    len: u64,
    access: Access,
    life: Life,
    _owner: Box<dyn Send + Sync>,
}

// SAFETY: the pointers are into what `_owner` keeps alive, which belongs to no thread.
unsafe impl Send for Mapped {}

impl Mapped {
    /// The `len` bytes that the peer has at `start`, and this process at `here`.
    ///
    /// # Safety
    /// While `owner` lives, those bytes are mapped for what `access` allows, and `life` may be looked at.
    pub(super) unsafe fn new(
        (start, len): (u64, u64),
        here: *mut u8,
        access: Access,
        life: Life,
        owner: Box<dyn Send + Sync>,
    ) -> Self {
        Self { origin: here.wrapping_sub(start as usize), start, len, access, life, _owner: owner }
    }

    #[inline(always)]
    pub fn rkey(&self) -> u32 {
        self.life.key
    }

    #[inline(always)]
    pub fn allows(&self, access: Access) -> bool {
        self.access.contains(access)
    }

    /// Whether the region and its owner have lived through all that this thread has read so far.
    #[inline(always)]
    pub fn is_live(&self) -> bool {
        fence(Acquire);
        let Life { key, published, is_gone } = self.life;
        // SAFETY: the contract of `new`.
        unsafe { (*published).load(Relaxed) == key && !(*is_gone).load(Relaxed) }
    }

    #[inline(always)]
    pub fn covers(&self, address: u64, len: u64) -> bool {
        address.wrapping_sub(self.start).checked_add(len).is_some_and(|end| end <= self.len)
    }

    /// Where the peer's `address` is here. It may be used if the mapping covers it.
    #[inline(always)]
    pub fn locate(&self, address: u64) -> *mut u8 {
        self.origin.wrapping_add(address as usize)
    }
}
