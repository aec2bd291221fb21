//! The record of a send, a receive or a window access that is under way.
#![allow(unsafe_code)]

mod access;
mod request;
mod table;
mod words;

use std::{mem::ManuallyDrop, ptr, slice, sync::LazyLock};

pub use self::{
    access::{Atomic, Batch, Block},
    request::{Claim, Completion, Request},
    table::{OpId, Operations},
};
use super::{
    memory::Buffer,
    wire::{Envelope, Match, Mode, Status},
};
use crate::{Error, ErrorKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Its completion waits to be taken.
    Done,
    /// A receive in the line of posted ones.
    Posted,
    /// A posted receive that a message has passed, which is now found by hashing.
    Indexed,
    /// A receive that has matched an announcement.
    Fetching,
    /// A send in its peer's backlog.
    Queued,
    Announced,
    /// An access to a window.
    Accessing,
    /// A receive that [defers](Watch::Defers), for which a message has come. Its status describes that, and
    /// [`Op::sighting`] says where it is.
    Noticed,
    Free,
}

/// Where the message is that an operation has [noticed](State::Noticed).
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sighting {
    /// Among the unexpected ones, for anybody.
    Listed,
    /// There, and hidden from others under this id.
    Reserved(u64),
    HeldBack,
}

/// No message has these ids, since no queue has that many entries.
const LISTED: u64 = u64::MAX;
const HELD_BACK: u64 = u64::MAX - 1;

/// Who is told when an operation ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// The holder of its [`Request`], through the queue of completions.
    Request,
    /// A blocking call, or a future.
    Call,
    /// One that may give up, as after a timeout.
    TimedCall,
}

/// What an operation does for a task or a thread that is away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Watch {
    None,
    /// Its end is listed for [`Operations::next_woken`].
    Wakes,
    /// The same, and it is a receive that may be dropped. So a message that it matches stays among
    /// the unexpected ones, and it is only [noticed](State::Noticed). If it must take a long one, that
    /// keeps its place there.
    Defers,
    /// As [`Watch::Defers`], and it takes a message that does not fit only if that is longer than the
    /// `len` of its status, to discard it.
    Probes,
    /// A probe. It is told of a message that no receive takes, and stands in no receive's way.
    Peeks,
    /// A receive that was dropped in mid-transfer. Later messages wait until it has given its own back.
    Dropped,
    /// One of those once it is done, and `detail` is that place.
    HoldsPlace,
}

impl Watch {
    #[inline(always)]
    pub fn defers(self) -> bool {
        matches!(self, Self::Defers | Self::Probes | Self::Peeks | Self::Dropped)
    }
}

/// Where the empty message of a notice starts. A flag would cost every other operation a store.
const NOTICE: *mut u8 = std::ptr::without_provenance_mut(usize::MAX);

/// All share one, so that cancelling allocates nothing.
pub fn cancelled() -> Error {
    static ERROR: LazyLock<Error> =
        LazyLock::new(|| Error::new(ErrorKind::Cancelled, "the request was cancelled"));
    ERROR.clone()
}

/// The memory of an operation, and whose it is.
pub struct Loan {
    start: *mut u8,
    len: usize,
    /// Every loan goes into a record. Without a destructor it gets there in registers.
    buffer: ManuallyDrop<Option<Buffer>>,
    owner: Owner,
}

impl Loan {
    #[inline(always)]
    pub fn owned(mut buffer: Buffer) -> Self {
        let ((start, len), owner) = (buffer.memory(), Owner::Request);
        Self { start, len, buffer: ManuallyDrop::new(Some(buffer)), owner }
    }

    /// For a caller that takes the completion by its handle.
    pub fn for_owner(self, owner: Owner) -> Self {
        Self { owner, ..self }
    }

    /// # Safety
    /// Until the operation is done, the range stays readable and unchanged for a send, or writable
    /// and left alone for a receive. `start` may be null if `len` is 0.
    #[inline(always)]
    pub unsafe fn raw(start: *const u8, len: usize, owner: Owner) -> Self {
        Self { start: start.cast_mut(), len, buffer: ManuallyDrop::new(None), owner }
    }

    /// Moves it here, so that it can stay in registers until then.
    #[inline(always)]
    pub fn moved(self) -> Self {
        Self { start: self.start, len: self.len, buffer: self.buffer, owner: self.owner }
    }

    #[inline(always)]
    pub fn memory(&self) -> (*mut u8, usize) {
        (self.start, self.len)
    }

    /// What a send sends.
    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the loan owns the memory, or has it by the contract of `raw`.
        unsafe { readable(self.start, self.len) }
    }

    #[inline(always)]
    pub fn into_buffer(self) -> Option<Buffer> {
        ManuallyDrop::into_inner(self.buffer)
    }
}

/// # Safety
/// As for `slice::from_raw_parts`, but `start` may be null if `len` is 0.
#[inline(always)]
unsafe fn readable<'a>(start: *const u8, len: usize) -> &'a [u8] {
    // SAFETY: the caller's contract.
    unsafe { slice::from_raw_parts(if start.is_null() { ptr::dangling() } else { start }, len) }
}

#[repr(C, align(64))]
pub struct Op {
    next: OpId,
    previous: OpId,
    /// The record's index, and above it a count that makes old requests stale.
    request: Request,
    state: State,
    owner: Owner,
    pub watch: Watch,
    mode: Mode,
    /// What a receive wants until it has matched, and then what it got.
    pub status: Status,
    /// A posted receive's mask, a queued send's place in the backlog, or a transfer's serial.
    detail: u64,
    start: *mut u8,
    room: usize,
    buffer: Option<Buffer>,
    error: Option<Error>,
    /// Orders the receives that were posted.
    serial: u64,
}

// SAFETY: the memory behind `start` is lent to the operation alone, whichever thread drives it.
unsafe impl Send for Op {}

impl Op {
    #[inline(always)]
    pub fn state(&self) -> State {
        self.state
    }

    pub fn owner(&self) -> Owner {
        self.owner
    }

    #[inline(always)]
    pub fn request(&self) -> Request {
        self.request
    }

    pub fn serial(&self) -> u64 {
        self.serial
    }

    /// For a receive that is in no list.
    pub fn backdate(&mut self, serial: u64) {
        self.serial = serial;
    }

    pub fn detail(&self) -> u64 {
        self.detail
    }

    /// Moves between the states in which the table has it in no list.
    pub fn enter(&mut self, state: State, detail: u64) {
        let is_listed = |state| matches!(state, State::Done | State::Posted | State::Free);
        assert!(!is_listed(self.state) && !is_listed(state));
        (self.state, self.detail) = (state, detail);
    }

    fn note(&mut self, status: Status, sighting: Sighting) {
        let detail = match sighting {
            Sighting::Listed => LISTED,
            Sighting::Reserved(id) => id,
            Sighting::HeldBack => HELD_BACK,
        };
        self.enter(State::Noticed, detail);
        self.status = status;
    }

    /// `None` unless it has noticed a message.
    pub fn sighting(&self) -> Option<Sighting> {
        (self.state == State::Noticed).then_some(match self.detail {
            LISTED => Sighting::Listed,
            HELD_BACK => Sighting::HeldBack,
            id => Sighting::Reserved(id),
        })
    }

    /// Lets a receive that defers keep its message's place among the unexpected ones.
    pub fn hold_place(&mut self, entry: u32) {
        (self.watch, self.detail) = (Watch::HoldsPlace, entry.into());
    }

    /// Turns an access that is over into the send of its notice, which is empty.
    pub fn become_notice(&mut self) {
        (self.start, self.room, self.status.len) = (NOTICE, 0, 0);
    }

    /// Its data has moved, so it is too late to cancel it.
    pub fn is_notice(&self) -> bool {
        self.start == NOTICE
    }

    /// The lent memory, which is the caller's again once the operation is done.
    #[inline(always)]
    pub fn memory(&self) -> (*mut u8, usize) {
        (self.start, self.room)
    }

    /// What a send sends.
    pub fn bytes(&self) -> &[u8] {
        assert!(matches!(self.state, State::Queued | State::Announced | State::Accessing));
        // SAFETY: the memory is on loan until the operation is done, which takes `&mut self`.
        unsafe { readable(self.start, self.room) }
    }

    /// Copies as much of `bytes` as fits into a receive.
    pub fn fill(&mut self, bytes: &[u8]) {
        assert!(matches!(self.state, State::Fetching));
        // SAFETY: a receive's memory is writable until it is done, and nothing else refers to it.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.start, bytes.len().min(self.room)) };
    }

    /// Of a send.
    pub fn envelope(&self) -> Envelope {
        let Status { peer, tag, data, .. } = self.status;
        Envelope { peer, tag, data, mode: self.mode }
    }

    /// Of a posted receive.
    #[inline(always)]
    pub fn wanted(&self) -> Match {
        Match { peer: self.status.peer, tag: self.status.tag, mask: self.detail }
    }
}
