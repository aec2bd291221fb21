//! Who may use the worker: its owner, or while the owner is in no call, the control task.
//!
//! It is a lock that costs the owner two stores and a load. The owner raises a flag and then checks
//! a gate; a borrower shuts the gate and then checks the flag. Each needs a fence in between, and
//! the borrower pays for both with `membarrier`. Where that is refused the gate stays shut, and the
//! owner takes a mutex. A forked child finds the gate zeroed, which keeps it from its parent's queues.
#![allow(unsafe_code)]

use std::{
    cell::UnsafeCell,
    ops::{Deref, DerefMut},
    sync::atomic::{
        AtomicBool, AtomicU8,
        Ordering::{Acquire, Relaxed, Release, SeqCst},
        compiler_fence,
    },
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::{transport::memory::wiped_on_fork, verbs::raw::Pages};

const IN_A_CHILD: u8 = 0;
const OPEN: u8 = 1;
const SHUT: u8 = 2;

#[repr(C)]
pub struct Handoff<T> {
    /// It comes first, so that one register points to both.
    value: UnsafeCell<T>,
    /// Its first byte is the gate.
    page: Pages,
    is_entered: AtomicBool,
    /// Held by a borrower throughout, and by an owner that passes a shut gate.
    lock: Mutex<()>,
    has_barrier: bool,
    /// The gate is not opened again.
    stays_shut: AtomicBool,
}

// SAFETY: one thread at a time reaches the value, as with a mutex.
unsafe impl<T: Send> Sync for Handoff<T> {}

/// The owner's use of the value.
pub struct Entered<'a, T>(&'a Handoff<T>);

/// Asks for the barrier, and returns whether it works. That is slow once a process has threads.
pub fn register_barrier() -> bool {
    membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED)
}

fn membarrier(command: libc::c_int) -> bool {
    // SAFETY: the call takes no pointer.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

impl<T> Handoff<T> {
    pub fn new(value: T, has_barrier: bool) -> Self {
        let (page, value) = (wiped_on_fork(1), UnsafeCell::new(value));
        let (is_entered, stays_shut) = (false.into(), (!has_barrier).into());
        let this = Self { page, is_entered, lock: Mutex::new(()), has_barrier, stays_shut, value };
        this.open();
        this
    }

    #[inline(always)]
    fn gate(&self) -> &AtomicU8 {
        // SAFETY: the page is ours, and is only ever reached through this.
        unsafe { AtomicU8::from_ptr(self.page.start()) }
    }

    fn open(&self) {
        self.gate().store(if self.stays_shut.load(Relaxed) { SHUT } else { OPEN }, Release);
    }

    pub fn is_inherited(&self) -> bool {
        self.gate().load(Relaxed) == IN_A_CHILD
    }

    /// `None` in a forked child.
    ///
    /// # Safety
    /// No other [`Entered`] of this value exists meanwhile.
    #[inline(always)]
    pub unsafe fn enter(&self) -> Option<Entered<'_, T>> {
        (self.raise_flag() || self.pass_shut_gate()).then(|| Entered(self))
    }

    /// As [`Handoff::enter`], unless the gate is shut.
    ///
    /// # Safety
    /// The same.
    #[inline(always)]
    pub unsafe fn enter_if_open(&self) -> Option<Entered<'_, T>> {
        Some(Entered(self)).filter(|_| self.raise_flag())
    }

    /// Raises the flag, and returns whether the gate is open.
    #[inline(always)]
    fn raise_flag(&self) -> bool {
        self.is_entered.store(true, Relaxed);
        compiler_fence(SeqCst);
        #[cfg(all(target_arch = "x86_64", not(miri)))]
        // SAFETY: it is the acquiring load below, which the compiler would not fold into the test.
        unsafe {
            let gate = self.gate().as_ptr();
            std::arch::asm!("cmp byte ptr [{}], {}", "jne {}", in(reg) gate, const OPEN, label { return false }, options(nostack));
            true
        }
        #[cfg(not(all(target_arch = "x86_64", not(miri))))]
        {
            self.gate().load(Acquire) == OPEN
        }
    }

    /// The flag is raised under the lock, so whoever takes that next sees it.
    #[cold]
    #[inline(never)]
    fn pass_shut_gate(&self) -> bool {
        self.is_entered.store(false, Release);
        if self.is_inherited() {
            return false;
        }
        let _lock = self.lock.lock();
        self.is_entered.store(true, Relaxed);
        true
    }

    /// Runs `act` unless the owner is in a call.
    pub fn borrow<R>(&self, act: impl FnOnce(&mut T) -> R) -> Option<R> {
        if self.is_entered.load(Relaxed) { None } else { self.borrow_within(Duration::ZERO, act) }
    }

    /// As [`Handoff::borrow`], but waits that long for another borrower, and for the owner's call to end.
    pub fn borrow_within<R>(&self, patience: Duration, act: impl FnOnce(&mut T) -> R) -> Option<R> {
        /// Also when `act` unwinds.
        struct Reopen<'a, T>(&'a Handoff<T>);
        impl<T> Drop for Reopen<'_, T> {
            fn drop(&mut self) {
                self.0.open();
            }
        }
        if self.is_inherited() {
            return None;
        }
        let (_lock, _reopen) = (self.lock.try_lock_for(patience)?, Reopen(self));
        self.gate().store(SHUT, SeqCst);
        let is_fenced = !self.has_barrier || membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED);
        let start = Instant::now();
        let is_free = loop {
            let is_free = !self.is_entered.load(Acquire);
            if is_free || start.elapsed() >= patience {
                break is_free;
            }
            thread::yield_now();
        };
        // SAFETY: either the owner's flag is seen here, or the owner sees the gate shut and waits
        // for the lock.
        (is_fenced && is_free).then(|| act(unsafe { &mut *self.value.get() }))
    }
}

impl<T> Entered<'_, T> {
    /// Leaves, and makes every later [`Handoff::enter_if_open`] fail.
    pub fn shut_for_good(self) {
        let handoff = self.0;
        drop(self);
        let _lock = handoff.lock.lock();
        handoff.stays_shut.store(true, Relaxed);
        handoff.gate().store(SHUT, Release);
    }
}

impl<T> Deref for Entered<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: no borrower gets past the flag, and there is no other owner.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Entered<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Entered<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.is_entered.store(false, Release);
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[test]
    fn the_owner_and_a_borrower_never_have_the_value_at_once() {
        const EACH: u64 = 2000;
        for has_barrier in [register_barrier(), false] {
            let (handoff, is_over) = (Handoff::new(0u64, has_barrier), AtomicBool::new(false));
            let add = |count: &mut u64| *count = (0..20).fold(*count, |it, _| black_box(it)) + 1;
            let mut own = 0;
            thread::scope(|scope| {
                scope.spawn(|| {
                    std::iter::repeat_with(|| handoff.borrow(add))
                        .flatten()
                        .take(EACH as usize)
                        .count();
                    is_over.store(true, Release);
                });
                while !is_over.load(Acquire) {
                    // SAFETY: this thread is the only owner.
                    add(&mut unsafe { handoff.enter() }.unwrap());
                    own += 1;
                    (0..own % 64).for_each(|_| std::hint::spin_loop());
                }
            });
            assert_eq!(handoff.borrow(|count| *count), Some(own + EACH));
        }
    }
}
