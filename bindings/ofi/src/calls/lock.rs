//! A domain's lock, which costs data calls no atomic operation under `FI_THREAD_DOMAIN`.
//!
//! In that model a program serialises its data calls, and may still make a control call from any
//! thread. A data call then only raises a flag and looks at another, and the control call fences for
//! both threads with `membarrier`. In other models, and where that is refused, all take the mutex.

use std::{
    sync::atomic::{AtomicBool, Ordering, compiler_fence},
    thread,
};

use parking_lot::{Mutex, MutexGuard};
use rustix::thread::{MembarrierCommand, membarrier};

pub struct Lock {
    mutex: Mutex<()>,
    /// Data calls take the mutex only while a control call has it.
    is_biased: bool,
    needs_mutex: AtomicBool,
    in_data_call: AtomicBool,
}

impl Lock {
    pub fn new(data_calls_take_turns: bool) -> Self {
        let is_biased = data_calls_take_turns
            && membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok();
        let needs_mutex = AtomicBool::new(!is_biased);
        Self { mutex: Mutex::new(()), is_biased, needs_mutex, in_data_call: AtomicBool::new(false) }
    }

    /// Lets a data call in, unless it must [wait](Lock::wait).
    ///
    /// # Safety
    /// If data calls were said to take turns, no other is under way.
    #[inline(always)]
    pub unsafe fn try_enter(&self) -> Option<Turn<'_>> {
        self.in_data_call.store(true, Ordering::Relaxed);
        compiler_fence(Ordering::SeqCst);
        let turn = Turn(self);
        (!self.needs_mutex.load(Ordering::Acquire)).then_some(turn)
    }

    /// Lets a data call in that could not enter at once.
    pub fn wait(&self) -> MutexGuard<'_, ()> {
        self.mutex.lock()
    }

    /// Runs `act` while no other call runs.
    pub fn control<T>(&self, act: impl FnOnce() -> T) -> T {
        let _turn = self.mutex.lock();
        if !self.is_biased {
            return act();
        }
        self.needs_mutex.store(true, Ordering::Relaxed);
        // Now a data call has either seen that, or its flag is seen here.
        membarrier(MembarrierCommand::PrivateExpedited).expect("the process is registered for it");
        while self.in_data_call.load(Ordering::Acquire) {
            thread::yield_now();
        }
        let result = act();
        self.needs_mutex.store(false, Ordering::Release);
        result
    }
}

/// While it lives, no other call runs.
#[repr(transparent)]
pub struct Turn<'a>(&'a Lock);

impl Drop for Turn<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.in_data_call.store(false, Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_control_call_waits_for_a_data_call_and_keeps_the_next_one_out() {
        let (lock, has_left) = (Lock::new(true), AtomicBool::new(false));
        // SAFETY: no two data calls overlap here.
        let try_enter = || unsafe { lock.try_enter() };
        let turn = try_enter().ok_or_else(|| lock.wait());
        thread::scope(|scope| {
            scope.spawn(|| {
                lock.control(|| assert!(has_left.load(Ordering::SeqCst) && try_enter().is_none()));
            });
            thread::sleep(Duration::from_millis(100));
            has_left.store(true, Ordering::SeqCst);
            drop(turn);
        });
        assert_eq!(try_enter().is_some(), lock.is_biased);
    }
}
