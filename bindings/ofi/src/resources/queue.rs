//! A completion queue. It grows as needed, so it never overruns.

use std::{collections::VecDeque, ffi::c_void, mem, ptr};

use eagerlink::{Error, Status};

use crate::{errno::Errno, offer::MAX_ERROR_TEXT, sys::*};

pub struct CompletionQueue {
    events: Vec<Event>,
    /// How many of those have been taken.
    taken: usize,
    /// Why the events that are marked have failed, in their order.
    failures: VecDeque<Failure>,
    /// The bytes of an entry in the queue's format. Each format begins as the tagged one does.
    pub entry_size: usize,
    /// What `err_data` points to, for a reader who brings no buffer.
    pub error_text: Box<[u8; MAX_ERROR_TEXT]>,
    /// `fi_cq_signal` was called, and no blocking read has returned for it yet.
    pub is_signalled: bool,
}

#[derive(Clone, Copy)]
pub struct Event {
    pub entry: fi_cq_tagged_entry,
    /// The sender, for `fi_cq_readfrom`.
    pub source: fi_addr_t,
}

pub struct Failure {
    pub errno: Errno,
    /// The bytes that did not fit.
    pub overflow: usize,
    pub cause: Option<Error>,
}

/// Marks an event's flags. It is a bit that libfabric leaves to providers.
const FAILED: u64 = 1 << 63;

impl CompletionQueue {
    pub fn new(entry_size: usize) -> Self {
        Self {
            events: Vec::with_capacity(64),
            taken: 0,
            failures: VecDeque::new(),
            entry_size,
            error_text: Box::new([0; MAX_ERROR_TEXT]),
            is_signalled: false,
        }
    }

    #[inline(always)]
    pub fn push(&mut self, event: Event) {
        if self.events.len() == self.events.capacity() {
            self.make_room();
        }
        self.events.push(event);
    }

    #[cold]
    #[inline(never)]
    fn make_room(&mut self) {
        self.events.drain(..mem::take(&mut self.taken));
        self.events.reserve(self.events.len().max(1));
    }

    pub fn push_failure(&mut self, mut event: Event, failure: Failure) {
        event.entry.flags |= FAILED;
        self.push(event);
        self.failures.push_back(failure);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    /// The oldest event, unless it is a failure.
    #[inline]
    pub fn take_success(&mut self) -> Option<Event> {
        self.take_if(false)
    }

    /// The oldest event, if it is a failure.
    pub fn take_failure(&mut self) -> Option<(fi_cq_tagged_entry, Failure)> {
        let mut entry = self.take_if(true)?.entry;
        entry.flags &= !FAILED;
        Some((entry, self.failures.pop_front()?))
    }

    #[inline(always)]
    fn take_if(&mut self, has_failed: bool) -> Option<Event> {
        let oldest = self.events.get(self.taken);
        let event = *oldest.filter(|event| (event.entry.flags & FAILED != 0) == has_failed)?;
        self.taken += 1;
        if self.taken == self.events.len() {
            self.events.clear();
            self.taken = 0;
        }
        Some(event)
    }
}

impl Event {
    /// One that describes no message.
    #[inline]
    pub fn new(op_context: *mut c_void, flags: u64) -> Self {
        let buf = ptr::null_mut();
        let entry = fi_cq_tagged_entry { op_context, flags, len: 0, buf, data: 0, tag: 0 };
        Self { entry, source: FI_ADDR_UNSPEC }
    }

    /// Adds what is known of a message that has arrived.
    #[inline]
    pub fn describing(mut self, status: &Status) -> Self {
        self.entry.len = status.len;
        if self.entry.flags & FI_TAGGED != 0 {
            self.entry.tag = status.tag;
        }
        if let Some(data) = status.data {
            self.entry.data = data;
            self.entry.flags |= FI_REMOTE_CQ_DATA;
        }
        self
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { errno: Errno::reporting(&error), overflow: 0, cause: Some(error) }
    }
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        Self { errno, overflow: 0, cause: None }
    }
}
