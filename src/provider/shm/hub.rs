//! The state that all of a context's objects share, with each other and with its service thread.

use std::{
    collections::VecDeque,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::atomic::{
        AtomicBool, AtomicU32,
        Ordering::{Relaxed, SeqCst},
    },
};

use parking_lot::Mutex;

use super::{
    keys::Registrations,
    layout::Directory,
    parts::{Parts, Shared},
    socket::WakeSocket,
};
use crate::{
    Error, Result,
    provider::{
        attributes::Event,
        process::Origin,
        real_time::{Epoll, EventFd},
    },
    units::Gid,
};

/// Past this many, the oldest events that nobody took are dropped.
const MAX_EVENTS: usize = 1 << 16;

/// None of these locks is held while waiting for a peer, so the service thread can take them.
pub(super) struct Hub {
    pub gid: Gid,
    /// The effective user when the device was opened.
    pub opened_by: libc::uid_t,
    pub directory: Shared<Directory>,
    pub directory_file: OwnedFd,
    pub registrations: Mutex<Registrations>,
    /// What the service thread sleeps on.
    pub epoll: Epoll,
    /// Makes the service thread look at its flags and timers again.
    pub nudge: EventFd,
    /// A link has something that it could not send.
    pub retry_due: AtomicBool,
    pub waker: WakeSocket,
    events: Mutex<Events>,
    has_events: EventFd,
    serial: AtomicU32,
    origin: Origin,
}

#[derive(Default)]
struct Events {
    queue: VecDeque<Event>,
    /// Whether `has_events` is set, which it can be for a `resolve` alone.
    signalled: bool,
}

impl Hub {
    pub fn new(gid: Gid) -> Result<Self> {
        let (mut parts, directory_file) = Parts::create(size_of::<Directory>())?;
        Ok(Self {
            gid,
            opened_by: rustix::process::geteuid().as_raw(),
            directory: parts.take()?,
            directory_file,
            registrations: Mutex::default(),
            epoll: Epoll::new()?,
            nudge: EventFd::new()?,
            retry_due: AtomicBool::new(false),
            waker: WakeSocket::new().map_err(|cause| Error::os("open shm", cause))?,
            events: Mutex::default(),
            has_events: EventFd::new()?,
            serial: AtomicU32::new(1),
            origin: Origin::this_process(),
        })
    }

    /// A number for an object or an epoch; never 0.
    pub fn serial(&self) -> u32 {
        match self.serial.fetch_add(1, Relaxed) {
            0 => self.serial(),
            serial => serial,
        }
    }

    /// Whether this is a forked child's copy. Its drops must leave alone the shared memory and the
    /// sockets, which it lacks, and the locks, whose holders were not copied.
    pub fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    /// Refuses `action` in a forked child.
    pub fn check_owner(&self, action: &str) -> crate::Result<()> {
        if self.is_inherited() {
            let message = format!("cannot {action} on shm: it belongs to the parent of this fork");
            return Err(crate::Error::invalid(message));
        }
        Ok(())
    }

    /// Has the service thread try again, after a pause, what links could not send.
    pub fn retry_soon(&self) {
        if !self.retry_due.swap(true, SeqCst) {
            self.nudge.set();
        }
    }

    pub fn raise(&self, event: Event) {
        let mut events = self.events.lock();
        if events.queue.len() == MAX_EVENTS {
            events.queue.pop_front();
        }
        events.queue.push_back(event);
        events.signalled = true;
        self.has_events.set();
    }

    /// Makes the event descriptor readable without an event.
    pub fn signal(&self) {
        let mut events = self.events.lock();
        events.signalled = true;
        self.has_events.set();
    }

    pub fn next_event(&self) -> Option<Event> {
        let mut events = self.events.lock();
        let event = events.queue.pop_front();
        if events.queue.is_empty() && std::mem::take(&mut events.signalled) {
            self.has_events.clear();
        }
        event
    }

    pub fn event_fd(&self) -> BorrowedFd<'_> {
        self.has_events.as_fd()
    }
}
