//! The scheduler of real devices: the monotonic clock, `epoll` and a thread.
#![allow(unsafe_code)]

use std::{
    any::Any,
    mem,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
    ptr,
    sync::{
        Arc, LazyLock, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{
    Channel, Context,
    schedule::{NEVER, Scheduler, Task, Time, Waiter},
};
use crate::{Error, Result};

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

pub(crate) struct RealTime;

impl Scheduler for RealTime {
    fn now(&self) -> Time {
        START.elapsed()
    }

    fn is_virtual(&self) -> bool {
        false
    }

    fn waiter(
        &self,
        channels: &[Arc<dyn Channel>],
        devices: &[Arc<dyn Context>],
    ) -> Result<Arc<dyn Waiter>> {
        let waiter = EpollWaiter {
            // SAFETY: the call takes no pointer, and its result is new.
            epoll: unsafe { owned(libc::epoll_create1(libc::EPOLL_CLOEXEC)) }?,
            wake: EventFd::new()?,
            alarm: OnceLock::new(),
            alarm_time: Mutex::new(NEVER),
            _channels: channels.to_vec(),
            _devices: devices.to_vec(),
        };
        waiter.watch(waiter.wake.as_fd())?;
        for channel in channels {
            waiter.watch(channel.fd()?)?;
        }
        for device in devices {
            waiter.watch(device.event_fd()?)?;
        }
        Ok(Arc::new(waiter))
    }

    fn spawn(
        &self,
        waiter: Arc<dyn Waiter>,
        task: Arc<dyn Task>,
    ) -> Result<Box<dyn Any + Send + Sync>> {
        let stop = Arc::new(AtomicBool::new(false));
        let thread = spawn_without_signals("eagerlink-ctl", {
            let (stop, waiter) = (stop.clone(), waiter.clone());
            move || {
                while !stop.load(Ordering::Acquire) {
                    waiter.wait(task.run(RealTime.now()));
                }
            }
        })?;
        let (thread, process) = (Some(thread), std::process::id());
        Ok(Box::new(Background { stop, waiter, thread, process }))
    }
}

/// Starts a thread that takes none of the application's signals.
pub(crate) fn spawn_without_signals(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>> {
    // SAFETY: both sets are plain data, which `sigfillset` and `pthread_sigmask` fill in.
    let before = unsafe {
        let (mut all, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        before
    };
    let thread = thread::Builder::new().name(name.into()).spawn(work);
    // SAFETY: `before` is the mask that this thread had.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut()) };
    thread.map_err(|cause| Error::os("start a thread", cause))
}

struct Background {
    stop: Arc<AtomicBool>,
    waiter: Arc<dyn Waiter>,
    thread: Option<JoinHandle<()>>,
    process: u32,
}

impl Drop for Background {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.process != std::process::id() {
            // A forked child has the handle but not the thread.
            return mem::forget(thread);
        }
        self.stop.store(true, Ordering::Release);
        self.waiter.wake();
        let _ = thread.map(JoinHandle::join);
    }
}

/// A descriptor that is readable from `set` until `clear`.
#[derive(Debug)]
pub(crate) struct EventFd(OwnedFd);

impl EventFd {
    pub fn new() -> Result<Self> {
        // SAFETY: the call takes no pointer, and its result is new.
        unsafe { owned(libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK)) }.map(Self)
    }

    pub fn set(&self) {
        // SAFETY: the call takes no pointer. It fails only when the counter is set already.
        unsafe { libc::eventfd_write(self.0.as_raw_fd(), 1) };
    }

    pub fn clear(&self) {
        // SAFETY: the pointer is to a local. It fails only when the counter is clear already.
        unsafe { libc::eventfd_read(self.0.as_raw_fd(), &mut 0) };
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A descriptor that becomes readable after a delay.
#[derive(Debug)]
pub(crate) struct TimerFd(OwnedFd);

impl TimerFd {
    pub fn new() -> Result<Self> {
        let flags = libc::TFD_CLOEXEC | libc::TFD_NONBLOCK;
        // SAFETY: the call takes no pointer, and its result is new.
        unsafe { owned(libc::timerfd_create(libc::CLOCK_MONOTONIC, flags)) }.map(Self)
    }

    /// Clears the descriptor, and with a delay starts it anew.
    pub fn restart(&self, delay: Option<Duration>) {
        // Zero would disarm it.
        let first = delay.map_or(Duration::ZERO, |delay| delay.max(Duration::from_nanos(1)));
        let setting =
            libc::itimerspec { it_interval: timespec(Duration::ZERO), it_value: timespec(first) };
        // SAFETY: the pointer is to a local, and the old setting is not asked for.
        unsafe { libc::timerfd_settime(self.0.as_raw_fd(), 0, &setting, ptr::null_mut()) };
    }
}

impl AsFd for TimerFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

struct EpollWaiter {
    epoll: OwnedFd,
    wake: EventFd,
    /// Made with the first use of the descriptor, which most waiters never have.
    alarm: OnceLock<TimerFd>,
    alarm_time: Mutex<Time>,
    _channels: Vec<Arc<dyn Channel>>,
    _devices: Vec<Arc<dyn Context>>,
}

impl EpollWaiter {
    fn watch(&self, fd: BorrowedFd<'_>) -> Result<()> {
        let mut event = libc::epoll_event { events: libc::EPOLLIN as u32, u64: 0 };
        let (epoll, fd) = (self.epoll.as_raw_fd(), fd.as_raw_fd());
        // SAFETY: the pointer is to a local.
        match unsafe { libc::epoll_ctl(epoll, libc::EPOLL_CTL_ADD, fd, &mut event) } {
            0 => Ok(()),
            _ => Err(Error::last_os("watch a descriptor")),
        }
    }
}

impl Waiter for EpollWaiter {
    fn wait(&self, until: Time) {
        self.set_alarm(NEVER);
        let fd = self.epoll.as_raw_fd();
        let timeout = timespec(until.saturating_sub(RealTime.now()));
        let mut poll = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
        // `epoll_wait` counts in milliseconds, which is too coarse for short naps.
        // SAFETY: the pointers are to locals, and the signal mask is left alone.
        if unsafe { libc::ppoll(&mut poll, 1, &timeout, ptr::null()) } > 0 {
            self.wake.clear();
        }
    }

    fn wake(&self) {
        self.wake.set();
    }

    fn fd(&self) -> Result<BorrowedFd<'_>> {
        if self.alarm.get().is_none() {
            let alarm = TimerFd::new()?;
            self.watch(alarm.as_fd())?;
            // The loser of a race closes its timer, which takes it out of the set again.
            let _ = self.alarm.set(alarm);
            let at = *self.alarm_time.lock();
            self.set_alarm(at);
        }
        Ok(self.epoll.as_fd())
    }

    fn set_alarm(&self, at: Time) {
        *self.alarm_time.lock() = at;
        if let Some(alarm) = self.alarm.get() {
            alarm.restart((at != NEVER).then(|| at.saturating_sub(RealTime.now())));
        }
    }
}

fn timespec(duration: Duration) -> libc::timespec {
    libc::timespec {
        tv_sec: duration.as_secs().min(i32::MAX as u64) as _,
        tv_nsec: duration.subsec_nanos() as _,
    }
}

/// Takes the result of a call that returns a descriptor.
///
/// # Safety
/// `fd` is negative, or open and owned by nobody.
pub(crate) unsafe fn owned(fd: libc::c_int) -> Result<OwnedFd> {
    if fd < 0 {
        return Err(Error::last_os("open a descriptor"));
    }
    // SAFETY: the caller's contract.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}
