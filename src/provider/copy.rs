//! Copying a message.
#![allow(unsafe_code)]

use std::ptr;

/// `ptr::copy`, with no call for the short pieces that headers and small messages are.
///
/// # Safety
/// As for `ptr::copy`.
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    /// Copies between one and two `T`s as two that may overlap.
    #[inline(always)]
    unsafe fn ends<T>(from: *const u8, to: *mut u8, len: usize) {
        let back = len - size_of::<T>();
        // SAFETY: both values are inside the range that the caller vouches for.
        unsafe {
            let first = from.cast::<T>().read_unaligned();
            let second = from.add(back).cast::<T>().read_unaligned();
            to.cast::<T>().write_unaligned(first);
            to.add(back).cast::<T>().write_unaligned(second);
        }
    }
    use std::mem::MaybeUninit as Bytes;
    // SAFETY: the caller vouches for `len` bytes at both ends, and each arm stays inside them.
    unsafe {
        match len {
            16..=32 => ends::<Bytes<[u8; 16]>>(from, to, len),
            8..=15 => ends::<Bytes<u64>>(from, to, len),
            33..=64 => ends::<Bytes<[u8; 32]>>(from, to, len),
            4..=7 => ends::<Bytes<u32>>(from, to, len),
            0 => {}
            _ => ptr::copy(from, to, len),
        }
    }
}
