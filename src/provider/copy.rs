//! Copying a message.
#![allow(unsafe_code)]

use std::ptr;

const LINE: usize = 64;
/// [`copy`] calls no function for fewer bytes than this.
pub(crate) const SHORT_BELOW: usize = 128;
/// From this length on, a copy fetches both sides early, by these distances.
const LONG: usize = 2048;
const READ_AHEAD: usize = 1024;
const WRITE_AHEAD: usize = 256;
/// What it asks for on both sides before it starts.
const FIRST_FETCH: usize = 512;

/// `ptr::copy` for a packet that goes to or comes from another core or a device, with no call for
/// the short pieces that headers and small messages are.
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
            8..=16 => ends::<Bytes<u64>>(from, to, len),
            17..=32 => ends::<Bytes<[u8; 16]>>(from, to, len),
            33..=64 => ends::<Bytes<[u8; 32]>>(from, to, len),
            4..=7 => ends::<Bytes<u32>>(from, to, len),
            2..=3 => ends::<Bytes<u16>>(from, to, len),
            1 => ends::<Bytes<u8>>(from, to, len),
            0 => {}
            65..SHORT_BELOW => ends::<Bytes<[u8; 64]>>(from, to, len),
            _ => {
                // So that registers are saved here, where that is cheap beside the copy.
                std::hint::cold_path();
                if len < LONG { ptr::copy(from, to, len) } else { copy_long(from, to, len) }
            }
        }
    }
}

/// Most of a long copy's time goes into waiting for lines that another core holds, and the
/// processor's own prefetcher stops at each page.
///
/// # Safety
/// As for `ptr::copy`.
#[inline(never)]
unsafe fn copy_long(from: *const u8, to: *mut u8, len: usize) {
    /// Wider stores keep more lines in flight.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    unsafe fn copy_wide_lines(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the same contract.
        unsafe { copy_lines(from, to, len) }
    }

    if from.addr().abs_diff(to.addr()) < len {
        // SAFETY: the caller's contract.
        return unsafe { ptr::copy(from, to, len) };
    }
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has the feature, and the ranges do not overlap.
        return unsafe { copy_wide_lines(from, to, len) };
    }
    // SAFETY: the ranges do not overlap.
    unsafe { copy_lines(from, to, len) }
}

/// # Safety
/// As for `ptr::copy_nonoverlapping`, and `len` is at least a line.
#[inline(always)]
unsafe fn copy_lines(from: *const u8, to: *mut u8, len: usize) {
    let fetch = |source, target| {
        prefetch(from.wrapping_add(source));
        prefetch_to_write(to.wrapping_add(target));
    };
    // SAFETY: each line lies within the ranges, which do not overlap.
    let copy_line = |at| unsafe { ptr::copy_nonoverlapping(from.add(at), to.add(at), LINE) };
    (0..FIRST_FETCH).step_by(LINE).for_each(|at| fetch(at, at));
    // Stores that straddle two lines would wait for both.
    copy_line(0);
    for at in (to.align_offset(LINE)..len - LINE).step_by(LINE) {
        fetch(at + READ_AHEAD, at + WRITE_AHEAD);
        copy_line(at);
    }
    copy_line(len - LINE);
}

/// Starts to fetch the cache line of `address`, which need not be valid.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    // SAFETY: a prefetch never faults and changes nothing.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// As [`prefetch`], and takes the line away from other cores.
#[inline(always)]
pub(crate) fn prefetch_to_write(address: *const u8) {
    // SAFETY: as above. The 64-bit processors that lack `prefetchw` and can run a current kernel
    // skip it.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}
