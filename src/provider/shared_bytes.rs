//! Copying to and from memory that a device or another thread may be writing, without a data race.
#![allow(unsafe_code)]

use std::{
    ops::Range,
    slice,
    sync::atomic::{AtomicU8, AtomicU64, Ordering},
};

const WORD: usize = size_of::<u64>();

/// The whole of such a memory.
#[derive(Clone, Copy)]
pub(crate) struct SharedBytes {
    pub start: *mut u8,
    pub len: usize,
}

/// The cells that hold a run of bytes. Atomics of different sizes must not race, so each byte is
/// always reached in one way: as part of its aligned word, unless the memory ends within that.
enum Cells<'a> {
    Byte(&'a AtomicU8),
    Part(&'a AtomicU64, Range<usize>),
    Words(&'a [AtomicU64]),
}

impl SharedBytes {
    /// # Safety
    /// The range is within the memory, which is mapped, and which no reference to plain bytes covers.
    #[inline]
    pub unsafe fn read(&self, offset: usize, into: &mut [u8]) {
        // SAFETY: the caller's contract.
        unsafe {
            self.for_cells(offset, into.len(), |cells, at| match cells {
                Cells::Byte(byte) => into[at.start] = byte.load(Ordering::Relaxed),
                Cells::Part(word, part) => {
                    into[at].copy_from_slice(&word.load(Ordering::Relaxed).to_ne_bytes()[part]);
                }
                Cells::Words(words) => {
                    for (bytes, word) in into[at].as_chunks_mut().0.iter_mut().zip(words) {
                        *bytes = word.load(Ordering::Relaxed).to_ne_bytes();
                    }
                }
            })
        }
    }

    /// What others write next to the bytes meanwhile is not disturbed.
    ///
    /// # Safety
    /// As for [`SharedBytes::read`], and the memory is writable.
    #[inline]
    pub unsafe fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: the caller's contract.
        unsafe {
            self.for_cells(offset, bytes.len(), |cells, at| match cells {
                Cells::Byte(byte) => byte.store(bytes[at.start], Ordering::Relaxed),
                Cells::Part(word, part) => {
                    let _ = word.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |old| {
                        let mut new = old.to_ne_bytes();
                        new[part.clone()].copy_from_slice(&bytes[at.clone()]);
                        Some(u64::from_ne_bytes(new))
                    });
                }
                Cells::Words(words) => {
                    for (bytes, word) in bytes[at].as_chunks().0.iter().zip(words) {
                        word.store(u64::from_ne_bytes(*bytes), Ordering::Relaxed);
                    }
                }
            })
        }
    }

    /// Visits the cells of `len` bytes at `offset` in order, each with its place among those bytes.
    ///
    /// # Safety
    /// As for [`SharedBytes::read`].
    #[inline(always)]
    unsafe fn for_cells(
        &self,
        offset: usize,
        len: usize,
        mut visit: impl FnMut(Cells<'_>, Range<usize>),
    ) {
        let first = self.start.wrapping_add(offset);
        let mut done = 0;
        while done < len {
            let (place, left) = (first.wrapping_add(done), len - done);
            let skip = place.addr() % WORD;
            let word = place.wrapping_sub(skip);
            let inside = (offset + done).checked_sub(skip).is_some_and(|at| at + WORD <= self.len);
            // SAFETY: the cells are aligned and within the memory, which no reference to plain
            // bytes covers. Whether a byte is `inside` a word does not depend on the access.
            let (cells, count) = unsafe {
                if !inside {
                    (Cells::Byte(AtomicU8::from_ptr(place)), 1)
                } else if skip != 0 || left < WORD {
                    let count = left.min(WORD - skip);
                    (Cells::Part(AtomicU64::from_ptr(word.cast()), skip..skip + count), count)
                } else {
                    let words = slice::from_raw_parts(word.cast(), left / WORD);
                    (Cells::Words(words), size_of_val(words))
                }
            };
            visit(cells, done..done + count);
            done += count;
        }
    }
}
