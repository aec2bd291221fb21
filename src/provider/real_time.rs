//! The scheduler of real devices: the monotonic clock, `epoll` and a thread.
#![allow(unsafe_code)]

use std::{
    any::Any,
    mem,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr,
    sync::{
        Arc, LazyLock, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rustix::{
    event::{self, EventfdFlags, PollFd, PollFlags, Timespec, epoll},
    time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags},
};

use super::{
    Channel, Context, Scheduler, Waiter,
    process::{Origin, above_stdio},
    schedule::{NEVER, Task, Time},
};
use crate::{Error, ErrorKind, Result};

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
            epoll: Epoll::new()?,
            wake: EventFd::new()?,
            alarm: OnceLock::new(),
            alarm_time: Mutex::new(NEVER),
            _channels: channels.to_vec(),
            _devices: devices.to_vec(),
        };
        waiter.epoll.watch(waiter.wake.as_fd(), 0)?;
        for channel in channels {
            waiter.epoll.watch(channel.fd()?, 0)?;
        }
        for device in devices {
            waiter.epoll.watch(device.event_fd()?, 0)?;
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
        Ok(Box::new(Background {
            stop,
            waiter,
            thread: Some(thread),
            origin: Origin::this_process(),
        }))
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
    thread.map_err(|cause| {
        // The C library gives one `errno` for both.
        let advice = "`ulimit -u` caps threads, and `ulimit -v` their stacks";
        Error::new(ErrorKind::Exhausted, format!("cannot start a thread: {cause}; {advice}"))
    })
}

struct Background {
    stop: Arc<AtomicBool>,
    waiter: Arc<dyn Waiter>,
    thread: Option<JoinHandle<()>>,
    origin: Origin,
}

impl Drop for Background {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.origin.is_inherited() {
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
        open(|| event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)).map(Self)
    }

    pub fn set(&self) {
        // It fails only when the counter is set already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn clear(&self) {
        // It fails only when the counter is clear already.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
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
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        open(|| time::timerfd_create(TimerfdClockId::Monotonic, flags)).map(Self)
    }

    /// Clears the descriptor, and with a delay starts it anew.
    pub fn restart(&self, delay: Option<Duration>) {
        // Zero would disarm it.
        let first = delay.map_or(Duration::ZERO, |delay| delay.max(Duration::from_nanos(1)));
        let setting = Itimerspec { it_interval: Timespec::default(), it_value: timespec(first) };
        // It fails only for a setting out of range.
        let _ = time::timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &setting);
    }
}

impl AsFd for TimerFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A descriptor that is readable while one of those that it watches is readable or closed.
#[derive(Debug)]
pub(crate) struct Epoll(OwnedFd);

impl Epoll {
    pub fn new() -> Result<Self> {
        open(|| epoll::create(epoll::CreateFlags::CLOEXEC)).map(Self)
    }

    pub fn watch(&self, source: impl AsFd, token: u64) -> Result<()> {
        epoll::add(&self.0, source, epoll::EventData::new_u64(token), epoll::EventFlags::IN)
            .map_err(|cause| Error::os("watch a descriptor", cause))
    }

    /// Closing `source` is not enough while a child that is about to `exec` holds a copy.
    pub fn forget(&self, source: impl AsFd) {
        let _ = epoll::delete(&self.0, source);
    }

    /// The tokens of the sources that are ready.
    pub fn wait(&self, timeout: Option<Duration>) -> Vec<u64> {
        let mut room = [mem::MaybeUninit::uninit(); 32];
        let ready = epoll::wait(&self.0, &mut room, timeout.map(timespec).as_ref());
        ready.map_or(Vec::new(), |(events, _)| events.iter().map(|it| it.data.u64()).collect())
    }
}

impl AsFd for Epoll {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

struct EpollWaiter {
    epoll: Epoll,
    wake: EventFd,
    /// Made with the first use of the descriptor, which most waiters never have.
    alarm: OnceLock<TimerFd>,
    alarm_time: Mutex<Time>,
    _channels: Vec<Arc<dyn Channel>>,
    _devices: Vec<Arc<dyn Context>>,
}

impl Waiter for EpollWaiter {
    fn wait(&self, until: Time) {
        self.set_alarm(NEVER);
        let timeout = timespec(until.saturating_sub(RealTime.now()));
        let mut watched = [PollFd::new(&self.epoll, PollFlags::IN)];
        // `epoll_wait` counts in milliseconds, which is too coarse for short naps.
        if event::poll(&mut watched, Some(&timeout)).is_ok_and(|ready| ready > 0) {
            self.wake.clear();
        }
    }

    fn wake(&self) {
        self.wake.set();
    }

    fn fd(&self) -> Result<BorrowedFd<'_>> {
        if self.alarm.get().is_none() {
            let alarm = TimerFd::new()?;
            self.epoll.watch(alarm.as_fd(), 0)?;
            // The loser of a race closes its timer, which takes it out of the set again.
            let _ = self.alarm.set(alarm);
            let at = *self.alarm_time.lock();
            self.set_alarm(at);
        }
        Ok(self.epoll.as_fd())
    }

    fn forget(&self, channel: &Arc<dyn Channel>, device: Option<&Arc<dyn Context>>) {
        let sources = [channel.fd()].into_iter().chain(device.map(|device| device.event_fd()));
        sources.flatten().for_each(|source| self.epoll.forget(source));
    }

    fn set_alarm(&self, at: Time) {
        *self.alarm_time.lock() = at;
        if let Some(alarm) = self.alarm.get() {
            alarm.restart((at != NEVER).then(|| at.saturating_sub(RealTime.now())));
        }
    }
}

fn timespec(duration: Duration) -> Timespec {
    Timespec {
        tv_sec: duration.as_secs().min(i32::MAX as u64) as _,
        tv_nsec: duration.subsec_nanos() as _,
    }
}

fn open(call: impl FnOnce() -> rustix::io::Result<OwnedFd>) -> Result<OwnedFd> {
    above_stdio(call).map_err(|cause| Error::os("open a descriptor", cause))
}
