//! The state that a context shares with its service thread.

use std::{
    collections::{HashMap, VecDeque},
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Arc, Weak,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use super::{
    channel::Sleeper,
    inbox::Inbox,
    keys::Registrations,
    layout::{Directory, Shared},
    link::Links,
    socket::{Epoll, Socket},
};
use crate::{
    Error, Result,
    provider::{attributes::Event, real_time::EventFd},
    units::Gid,
};

/// Past this many, the oldest events that nobody took are dropped.
const MAX_EVENTS: usize = 1 << 16;

/// None of these locks is held while waiting for a peer, so the service thread can take them.
pub(super) struct Hub {
    pub gid: Gid,
    pub directory: Shared<Directory>,
    pub registrations: Mutex<Registrations>,
    pub inboxes: Mutex<HashMap<u32, Arc<Inbox>>>,
    pub links: Mutex<Links>,
    pub sleepers: Mutex<Vec<Weak<Sleeper>>>,
    /// What the service thread sleeps on.
    pub epoll: Epoll,
    /// Makes the service thread look at its flags and timers again.
    pub nudge: EventFd,
    pub waker: Socket,
    events: Mutex<VecDeque<Event>>,
    has_events: EventFd,
    serial: AtomicU32,
    process: u32,
}

impl Hub {
    pub fn new(gid: Gid) -> Result<Self> {
        let failed = |cause| Error::os("open shm", cause);
        Ok(Self {
            gid,
            directory: Shared::create()?,
            registrations: Mutex::default(),
            inboxes: Mutex::default(),
            links: Mutex::default(),
            sleepers: Mutex::default(),
            epoll: Epoll::new().map_err(failed)?,
            nudge: EventFd::new()?,
            waker: Socket::waker().map_err(failed)?,
            events: Mutex::default(),
            has_events: EventFd::new()?,
            serial: AtomicU32::new(1),
            process: std::process::id(),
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
    /// sockets, which are the parent's, and the locks, whose holders were not copied.
    pub fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    /// Refuses `action` in a forked child.
    pub fn check_owner(&self, action: &str) -> crate::Result<()> {
        if self.is_inherited() {
            let message = format!("cannot {action} on shm: it belongs to the parent of this fork");
            return Err(crate::Error::invalid(message));
        }
        Ok(())
    }

    pub fn raise(&self, event: Event) {
        let mut events = self.events.lock();
        if events.len() == MAX_EVENTS {
            events.pop_front();
        }
        events.push_back(event);
        self.has_events.set();
    }

    pub fn next_event(&self) -> Option<Event> {
        let mut events = self.events.lock();
        let event = events.pop_front()?;
        if events.is_empty() {
            self.has_events.clear();
        }
        Some(event)
    }

    pub fn event_fd(&self) -> BorrowedFd<'_> {
        self.has_events.as_fd()
    }
}
