//! The driver as a tokio task.
#![allow(unsafe_code)]

use std::{
    future::poll_fn,
    os::fd::{AsRawFd, RawFd},
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use tokio::{
    io::{Interest, unix::AsyncFd},
    runtime::Handle,
    time::{self, Instant},
};

use super::{
    driver::{Rest, look, on_a_thread},
    hub::{DRIVER, Hub},
};
use crate::{Error, Result, transport::api::event_loop::arm, verbs::raw::Waiter};

/// Keeps the descriptor open.
struct Source(Arc<dyn Waiter>, RawFd);

impl AsRawFd for Source {
    fn as_raw_fd(&self) -> RawFd {
        self.1
    }
}

struct Driver {
    hub: Arc<Hub>,
    source: AsyncFd<Source>,
}

pub fn start(hub: Arc<Hub>) -> Result<()> {
    let runtime = Handle::try_current().map_err(|cause| Error::invalid(cause.to_string()))?;
    let waiter = hub.enter()?.endpoint().control().owner().clone();
    let fd = waiter.fd()?.as_raw_fd();
    // SAFETY: the waiter keeps its one descriptor open, and the source keeps the waiter.
    let source = unsafe { AsyncFd::register_with_interest(Source(waiter, fd), Interest::READABLE) };
    let source = source
        .map_err(|cause| Error::os("give tokio a descriptor", std::io::Error::from(cause)))?;
    let (driver, timer) = (Driver { hub, source }, time::sleep(Duration::ZERO));
    runtime.spawn(async move {
        let mut timer = pin!(timer);
        poll_fn(|context| driver.poll(context, timer.as_mut())).await
    });
    Ok(())
}

impl Driver {
    fn poll(&self, context: &mut Context<'_>, mut timer: Pin<&mut time::Sleep>) -> Poll<()> {
        let is_resting = match look(&self.hub, context.waker()) {
            Rest::Yield => false,
            Rest::Nap(nap) => {
                timer.as_mut().reset(Instant::now() + nap);
                timer.poll(context).is_pending()
            }
            Rest::Sleep(mut state) => {
                if !Arc::ptr_eq(state.endpoint().control().owner(), &self.source.get_ref().0) {
                    return Poll::Ready(());
                }
                let is_armed = arm(&mut state.worker());
                state.alarm = is_armed.then(|| context.waker().clone());
                drop(state);
                match self.source.poll_read_ready(context) {
                    Poll::Pending => is_armed,
                    Poll::Ready(Ok(mut ready)) => {
                        ready.clear_ready();
                        false
                    }
                    Poll::Ready(Err(_)) => return Poll::Ready(()),
                }
            }
            Rest::Park => true,
            Rest::Stop => return Poll::Ready(()),
        };
        if !is_resting {
            context.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

/// A thread takes over if the endpoint outlives the runtime, or is replaced.
impl Drop for Driver {
    fn drop(&mut self) {
        if self.hub.origin.is_inherited() {
            return;
        }
        let mut state = self.hub.lock();
        state.stop_watching(DRIVER);
        let (earlier, is_needed) = (state.idle_driver.take(), state.endpoint.is_some());
        drop((state, earlier));
        if is_needed && let Err(error) = on_a_thread(self.hub.clone()) {
            tracing::warn!(%error, "nothing wakes this endpoint's futures any more");
        }
    }
}
