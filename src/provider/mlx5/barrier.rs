//! The orderings that the adapter relies on. On x86-64 they are those of rdma-core's
//! `udma_barrier.h`; no queue is taken over on any other host.

use std::sync::atomic::{Ordering::SeqCst, compiler_fence};

macro_rules! fence {
    ($instruction:literal) => {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a fence changes nothing.
        unsafe {
            std::arch::asm!($instruction, options(nostack, preserves_flags));
        }
    };
}

/// Between a work request and the record that announces it, and between the last read of a
/// completion entry and the record that frees it. The processor keeps both orders by itself.
#[inline(always)]
pub(super) fn before_record() {
    compiler_fence(SeqCst);
}

/// Stores to a write-combining register could pass the record, which the adapter reads at once.
#[inline(always)]
pub(super) fn before_doorbell() {
    fence!("sfence");
}

/// Sends the doorbell on its way, and ahead of the next, which may come from another core.
#[inline(always)]
pub(super) fn after_doorbell() {
    fence!("sfence");
}

/// Between a completion entry's owner bit and the rest of it.
#[inline(always)]
pub(super) fn after_ownership() {
    fence!("lfence");
}
