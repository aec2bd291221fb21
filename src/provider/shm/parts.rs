//! Typed parts of a mapping that other processes write.

use std::{
    ops::Deref,
    os::fd::OwnedFd,
    ptr,
    sync::{Arc, atomic::AtomicU64},
};

use crate::{
    Result,
    provider::pages::{Pages, unfit},
};

/// Keeps `T` off its neighbours' cache lines, and off the lines that are prefetched with them.
#[repr(C, align(128))]
pub(super) struct Line<T>(T);

impl<T> Deref for Line<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}

/// A type that can live in memory which other processes write.
///
/// # Safety
/// Every bit pattern is a value, and every byte that is read is inside an `UnsafeCell`.
pub(super) unsafe trait Shareable {}

// SAFETY: it is an atomic.
unsafe impl Shareable for AtomicU64 {}

/// A `T` in a sealed `memfd`. Pages that nobody touches take no memory.
pub(super) struct Shared<T: ?Sized> {
    content: *const T,
    pages: Arc<Pages>,
}

// SAFETY: a `Shareable` allows any concurrent change, and a mapping belongs to no thread.
unsafe impl<T: ?Sized> Send for Shared<T> {}
// SAFETY: as above.
unsafe impl<T: ?Sized> Sync for Shared<T> {}

impl<T: ?Sized> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self { content: self.content, pages: self.pages.clone() }
    }
}

impl<T: ?Sized> Deref for Shared<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: `Parts` found it aligned and inside the mapping, which cannot shrink, and
        // `Shareable` allows any content and any concurrent change.
        unsafe { &*self.content }
    }
}

/// The room that [`Parts`] gives to `count` of `T`.
pub(super) fn bytes_for<T>(count: usize) -> usize {
    (count * size_of::<T>()).next_multiple_of(align_of::<Line<()>>())
}

/// Cuts a mapping into consecutive parts, each on a [`Line`] of its own.
pub(super) struct Parts {
    pages: Arc<Pages>,
    taken: usize,
}

impl Parts {
    pub fn new(pages: Pages) -> Self {
        Self { pages: Arc::new(pages), taken: 0 }
    }

    /// `len` bytes of zeros, and their file to hand to peers.
    pub fn create(len: usize) -> Result<(Self, OwnedFd)> {
        let mut pages = Pages::shareable(len)?;
        let file = pages.take_file().expect("shareable pages have a file");
        Ok((Self::new(pages), file))
    }

    pub fn skip(mut self, len: usize) -> Self {
        self.taken += len;
        self
    }

    pub fn take<T: Shareable>(&mut self) -> Result<Shared<T>> {
        let Shared { content, pages } = self.take_slice::<T>(1)?;
        Ok(Shared { content: content.cast(), pages })
    }

    pub fn take_slice<T: Shareable>(&mut self, count: usize) -> Result<Shared<[T]>> {
        let first = self.pages.start().wrapping_add(self.taken).cast::<T>();
        self.taken += bytes_for::<T>(count);
        if self.taken > self.pages.len() || !first.is_aligned() {
            return Err(unfit());
        }
        Ok(Shared { content: ptr::slice_from_raw_parts(first, count), pages: self.pages.clone() })
    }
}
