//! A completion queue. It grows as needed, so it never overruns.

use std::{collections::VecDeque, ffi::c_void, mem, ptr};

use eagerlink::{Error, Status};

use crate::{errno::Errno, offer::MAX_ERROR_TEXT, sys::*};

pub struct CompletionQueue {
    events: VecDeque<Event>,
    /// The bytes of an entry in the queue's format. Each format begins as the tagged one does.
    pub entry_size: usize,
    /// What `err_data` points to, for a reader who brings no buffer.
    pub error_text: Box<[u8; MAX_ERROR_TEXT]>,
    just_emptied: bool,
}

pub struct Event {
    pub entry: fi_cq_tagged_entry,
    pub failure: Option<Failure>,
}

pub struct Failure {
    pub errno: Errno,
    /// The bytes that did not fit.
    pub overflow: usize,
    pub cause: Option<Error>,
}

impl CompletionQueue {
    pub fn new(entry_size: usize) -> Self {
        let error_text = Box::new([0; MAX_ERROR_TEXT]);
        Self { events: VecDeque::with_capacity(64), entry_size, error_text, just_emptied: false }
    }

    #[inline(always)]
    pub(super) fn push(&mut self, event: Event) {
        self.events.push_back(event);
    }

    /// Whether this read should give `-FI_EAGAIN` without polling, because the last one took all.
    ///
    /// Open MPI reads until it gets `-FI_EAGAIN`. Polling in that last read would delay the answer
    /// to the message just taken, and copy the next ones aside before their receives are posted.
    #[inline]
    pub fn rests(&mut self) -> bool {
        mem::take(&mut self.just_emptied) && self.events.is_empty()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    /// The oldest event, unless it is a failure.
    #[inline]
    pub fn take_success(&mut self) -> Option<fi_cq_tagged_entry> {
        let event = self.events.pop_front_if(|event| event.failure.is_none())?;
        self.just_emptied = self.events.is_empty();
        Some(event.entry)
    }

    /// The oldest event, if it is a failure.
    pub fn take_failure(&mut self) -> Option<(fi_cq_tagged_entry, Failure)> {
        let event = self.events.pop_front_if(|event| event.failure.is_some())?;
        Some((event.entry, event.failure?))
    }
}

impl Event {
    /// A success that describes no message.
    #[inline]
    pub(super) fn new(op_context: *mut c_void, flags: u64) -> Self {
        let buf = ptr::null_mut();
        let entry = fi_cq_tagged_entry { op_context, flags, len: 0, buf, data: 0, tag: 0 };
        Self { entry, failure: None }
    }

    /// Adds what is known of a message that has arrived.
    #[inline]
    pub(super) fn describing(mut self, status: &Status) -> Self {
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

    pub(super) fn failing(self, errno: Errno) -> Self {
        Self { failure: Some(Failure { errno, overflow: 0, cause: None }), ..self }
    }

    /// For an operation whose buffer had `room`.
    #[cold]
    pub(super) fn failing_with(mut self, error: Error, room: usize) -> Self {
        if let Some(status) = error.status() {
            self = self.describing(&status);
        }
        let overflow = self.entry.len.saturating_sub(room);
        self.entry.len -= overflow;
        let failure = Failure { errno: Errno::reporting(&error), overflow, cause: Some(error) };
        Self { failure: Some(failure), ..self }
    }
}
