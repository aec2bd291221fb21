//! The doorbell register of a thread domain.

use std::{
    ptr,
    sync::atomic::{AtomicPtr, Ordering::Relaxed},
};

use super::barrier;

/// Each of the two halves of a BlueFlame register.
pub(super) const HALF: usize = 256;

/// The half of a thread domain's BlueFlame register that takes the next doorbell.
#[derive(Default)]
pub(super) struct Register(AtomicPtr<u64>);

impl Register {
    /// Whether `start` is the register of every queue pair so far.
    pub fn adopt(&self, start: *mut u64) -> bool {
        let known = self.0.compare_exchange(ptr::null_mut(), start, Relaxed, Relaxed).err();
        known.is_none_or(|half| half.addr() & !HALF == start.addr())
    }

    /// Lets `store` write to the half whose turn it is.
    #[inline(always)]
    pub fn ring(&self, store: impl FnOnce(*mut u64)) {
        let half = self.0.load(Relaxed);
        barrier::before_doorbell();
        store(half);
        barrier::after_doorbell();
        self.0.store(half.map_addr(|half| half ^ HALF), Relaxed);
    }
}
