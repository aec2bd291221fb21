//! Copying a message.
#![allow(unsafe_code)]

use std::{mem::MaybeUninit, ptr};

/// Sixteen bytes that stay in a register. An array of them would go by the stack.
#[cfg(target_arch = "x86_64")]
type Vector = std::arch::x86_64::__m128i;
#[cfg(not(target_arch = "x86_64"))]
type Vector = u128;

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
    /// Copies between `N` and twice as many `T`s, as two parts that may overlap.
    #[inline(always)]
    unsafe fn ends<T: Copy, const N: usize>(from: *const u8, to: *mut u8, len: usize) {
        let starts = [0, len - N * size_of::<T>()];
        let mut parts = [[MaybeUninit::<T>::uninit(); N]; 2];
        // SAFETY: both parts are inside the range that the caller vouches for.
        unsafe {
            for (part, start) in parts.iter_mut().zip(starts) {
                for (at, it) in part.iter_mut().enumerate() {
                    *it = from.add(start).cast::<MaybeUninit<T>>().add(at).read_unaligned();
                }
            }
            for (part, start) in parts.iter().zip(starts) {
                for (at, it) in part.iter().enumerate() {
                    to.add(start).cast::<MaybeUninit<T>>().add(at).write_unaligned(*it);
                }
            }
        }
    }
    // The tests are in order, so that a caller which knows that `len` is short is left with no call.
    // SAFETY: the caller vouches for `len` bytes at both ends, and each arm stays inside them.
    unsafe {
        if (8..=16).contains(&len) {
            ends::<u64, 1>(from, to, len)
        } else if len < 8 {
            match len {
                4.. => ends::<u32, 1>(from, to, len),
                2.. => ends::<u16, 1>(from, to, len),
                1 => ends::<u8, 1>(from, to, len),
                0 => {}
            }
        } else if len <= 32 {
            ends::<Vector, 1>(from, to, len)
        } else if len <= 64 {
            ends::<Vector, 2>(from, to, len)
        } else if len < SHORT_BELOW {
            ends::<Vector, 4>(from, to, len)
        } else {
            // So that registers are saved here, where that is cheap beside the copy.
            std::hint::cold_path();
            if len < LONG { ptr::copy(from, to, len) } else { copy_long(from, to, len) }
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
        prefetch_to_write::<0>(to.wrapping_add(target));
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

/// As [`prefetch`], for the byte that far `BELOW` the address, and takes its line from other cores.
#[inline(always)]
pub(crate) fn prefetch_to_write<const BELOW: usize>(address: *const u8) {
    // SAFETY: as above. The 64-bit processors that lack `prefetchw` and can run a current kernel
    // skip it.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{} - {}]", in(reg) address, const BELOW, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address.wrapping_sub(BELOW), options(nostack, readonly, preserves_flags));
    }
}
