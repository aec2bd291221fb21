//! Keeping a forked child away from what it inherited, at no cost to the small-message path.
//!
//! A child shares the parent's queue pairs and shared memory, so a single send from it would break
//! the parent's connection. Both types here lie in pages that the kernel zeroes for a child.
#![allow(unsafe_code)]

use std::{
    alloc::{Layout, handle_alloc_error},
    mem,
    ops::{Deref, DerefMut},
    ptr::{self, NonNull},
    slice,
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
pub(super) struct Origin {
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
pub(super) fn inherited() -> Error {
    Error::invalid(
        "a forked child cannot use its parent's endpoint, windows or registered buffers; open an \
         endpoint in the child",
    )
}

/// A growing table of boxes, which a forked child finds empty.
pub(super) struct ParentsOnly<T> {
    start: NonNull<Option<Box<T>>>,
    len: usize,
    pages: Option<Pages>,
}

// SAFETY: it owns its boxes, as a vector would.
unsafe impl<T: Send> Send for ParentsOnly<T> {}

impl<T> ParentsOnly<T> {
    /// Adds empty places until there are at least `len`.
    pub fn grow_to(&mut self, len: usize) {
        let bytes = len * size_of::<Option<Box<T>>>();
        if bytes > self.pages.as_ref().map_or(0, Pages::len) {
            let pages = wiped_on_fork(bytes.next_power_of_two());
            let start = NonNull::new(pages.start().cast()).expect("a mapping");
            // SAFETY: the new pages are larger, and the old are unmapped without dropping a box.
            unsafe { self.start.copy_to_nonoverlapping(start, self.len) };
            (self.start, self.pages) = (start, Some(pages));
        }
        self.len = self.len.max(len);
    }
}

impl<T> Default for ParentsOnly<T> {
    fn default() -> Self {
        Self { start: NonNull::dangling(), len: 0, pages: None }
    }
}

impl<T> Deref for ParentsOnly<T> {
    type Target = [Option<Box<T>>];

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        // SAFETY: the pages hold `len` places, and zeros are `None`.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl<T> DerefMut for ParentsOnly<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        // SAFETY: as in `deref`, and `&mut self` is the only way to them.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl<T> Drop for ParentsOnly<T> {
    fn drop(&mut self) {
        // SAFETY: this is the last use of the places; their pages go next.
        unsafe { ptr::drop_in_place(&raw mut **self) }
    }
}

/// Fails as the heap does.
fn wiped_on_fork(len: usize) -> Pages {
    let pages = Pages::private(len).unwrap_or_else(|_| {
        handle_alloc_error(Layout::array::<u8>(len).unwrap_or(Layout::new::<u8>()))
    });
    // Linux before 4.14 refuses, and a child's use then goes unnoticed.
    // SAFETY: the range is one mapping of ours, whose contents do not change in this process.
    unsafe { libc::madvise(pages.start().cast(), pages.len(), libc::MADV_WIPEONFORK) };
    pages
}
