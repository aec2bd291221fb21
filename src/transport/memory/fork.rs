//! Keeping a forked child away from what it inherited, at no cost to the small-message path.
//!
//! A child shares the parent's queue pairs and shared memory, so a single send from it would break
//! the parent's connection. It is told by pages that the kernel zeroes for it.
#![allow(unsafe_code)]

use std::{
    alloc::{Layout, handle_alloc_error},
    mem,
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use crate::{Error, Result, verbs::raw::Pages};

/// This process's number, or 0 until it first asks.
static CURRENT: LazyLock<&AtomicU64> = LazyLock::new(|| {
    let pages = wiped_on_fork(size_of::<AtomicU64>());
    let word = pages.start().cast();
    mem::forget(pages);
    // SAFETY: the page is aligned, zeroed and never unmapped, and this is the only way to it.
    unsafe { AtomicU64::from_ptr(word) }
});

/// A child inherits this, so its number differs from that of every ancestor.
static NEXT: AtomicU64 = AtomicU64::new(1);

/// The process that made something.
#[derive(Clone, Copy)]
pub struct Origin {
    current: &'static AtomicU64,
    number: u64,
}

impl Origin {
    pub fn this_process() -> Self {
        let current = *CURRENT;
        let _ = current.compare_exchange(0, NEXT.fetch_add(1, Relaxed), Relaxed, Relaxed);
        Self { current, number: current.load(Relaxed) }
    }

    #[inline(always)]
    pub fn is_inherited(self) -> bool {
        self.current.load(Relaxed) != self.number
    }

    #[inline(always)]
    pub fn check(self) -> Result<()> {
        if self.is_inherited() { Err(inherited()) } else { Ok(()) }
    }
}

#[cold]
pub fn inherited() -> Error {
    Error::invalid(
        "a forked child cannot use its parent's endpoint, windows or registered buffers; open an \
         endpoint in the child",
    )
}

/// Zeroed pages, which a forked child finds zeroed again. It fails as the heap does.
pub fn wiped_on_fork(len: usize) -> Pages {
    let pages = Pages::private(len).unwrap_or_else(|_| {
        handle_alloc_error(Layout::array::<u8>(len).unwrap_or(Layout::new::<u8>()))
    });
    // Linux before 4.14 refuses, and a child's use then goes unnoticed.
    // SAFETY: the range is one mapping of ours, whose contents do not change in this process.
    unsafe { libc::madvise(pages.start().cast(), pages.len(), libc::MADV_WIPEONFORK) };
    pages
}
