//! Awaiting a call that blocks, on a thread of its own.

use std::{
    panic::{self, AssertUnwindSafe},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
    thread,
};

use parking_lot::Mutex;

use crate::{Result, verbs::raw::spawn_without_signals};

/// The call runs to its end even if this is dropped.
pub struct Job<T>(Arc<Mutex<(Option<thread::Result<T>>, Waker)>>);

impl<T: Send + 'static> Job<T> {
    pub fn start(call: impl FnOnce() -> T + Send + 'static) -> Result<Self> {
        let job = Self(Arc::new(Mutex::new((None, Waker::noop().clone()))));
        let slot = job.0.clone();
        spawn_without_signals("eagerlink-job", move || {
            let outcome =
                (Some(panic::catch_unwind(AssertUnwindSafe(call))), Waker::noop().clone());
            let (_, waker) = std::mem::replace(&mut *slot.lock(), outcome);
            waker.wake();
        })?;
        Ok(job)
    }
}

impl<T> Future for Job<T> {
    type Output = T;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        let (outcome, _) = std::mem::replace(&mut *self.0.lock(), (None, context.waker().clone()));
        outcome.map_or(Poll::Pending, |it| {
            Poll::Ready(it.unwrap_or_else(|it| panic::resume_unwind(it)))
        })
    }
}
