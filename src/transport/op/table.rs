//! All operations of an endpoint, and the two lists that every message passes through.
//!
//! The lists are circular and run through the records, with a record of their own as the head, so
//! joining and leaving takes no branch. A handle is an offset, so using it takes no arithmetic.

use std::{
    mem::ManuallyDrop,
    ops::{Index, IndexMut},
};

use super::{Completion, Loan, Op, Owner, Request, State, words};
use crate::{
    Error, ErrorKind,
    transport::wire::{Envelope, Match, PeerId, Status},
};

/// From one handle to the next. Handles count in words, which an address can scale for free.
pub(super) const STRIDE: usize = size_of::<Op>() / 8;
/// Records that stay allocated when a burst is over.
const KEPT: usize = 4096;

/// A live operation. Its holder lets go of it before the completion is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpId(u32);

impl OpId {
    /// The head of the requests that are done, oldest first. It also ends the free list.
    const DONE: Self = Self(0);
    /// The head of the posted receives, oldest first.
    const POSTED: Self = Self(STRIDE as u32);
    const HEADS: usize = 2;

    /// A small number for indexing tables.
    pub fn index(self) -> u32 {
        self.0 / STRIDE as u32
    }

    fn at(index: usize) -> Self {
        Self((index * STRIDE) as u32)
    }
}

pub struct Operations {
    records: Vec<Op>,
    free: OpId,
    next_serial: u64,
    ended: u64,
}

impl Operations {
    /// `salt` differs between endpoints, so that they refuse each other's requests.
    pub fn new(salt: u32) -> Self {
        let records = [OpId::DONE, OpId::POSTED].map(vacant).into();
        Self { records, free: OpId::DONE, next_serial: salt.into(), ended: 0 }
    }

    /// How many have ended so far.
    #[inline(always)]
    pub fn ended(&self) -> u64 {
        self.ended
    }

    /// A send that has gone already, and leaves only its completion behind.
    #[inline(always)]
    pub fn sent(&mut self, envelope: &Envelope, loan: Loan) -> OpId {
        let status = envelope.status(loan.len);
        let id = self.insert(State::Done, loan.owner, loan.buffer);
        self[id].status = status;
        if loan.owner == Owner::Request {
            self.link(OpId::DONE, id);
        }
        id
    }

    /// A receive at the end of the line.
    #[inline(always)]
    pub fn post(&mut self, wanted: &Match, loan: Loan) -> OpId {
        let id = self.insert(State::Posted, loan.owner, loan.buffer);
        let op = &mut self[id];
        (op.status.peer, op.status.tag, op.detail) = (wanted.peer, wanted.tag, wanted.mask);
        (op.start, op.room) = (loan.start, loan.len);
        self.link(OpId::POSTED, id);
        id
    }

    /// An operation in no list, for its protocol to keep.
    #[inline(always)]
    pub fn start(&mut self, state: State, envelope: &Envelope, loan: Loan) -> OpId {
        let id = self.insert(state, loan.owner, loan.buffer);
        let op = &mut self[id];
        (op.status, op.synchronous) = (envelope.status(loan.len), envelope.synchronous);
        (op.start, op.room) = (loan.start, loan.len);
        id
    }

    /// An operation that ends before it starts.
    #[cold]
    pub fn refuse(&mut self, loan: Loan, error: Error) -> OpId {
        let id = self.start(State::Queued, &Envelope::new(PeerId::ANY, 0), loan);
        self.fail(id, error);
        id
    }

    #[inline(always)]
    fn insert(
        &mut self,
        state: State,
        owner: Owner,
        buffer: ManuallyDrop<Option<super::Buffer>>,
    ) -> OpId {
        let id = if self.free == OpId::DONE { self.grow() } else { self.free };
        let serial = self.next_serial;
        let op = &mut self[id];
        (op.serial, op.state, op.owner) = (serial, state, owner);
        if buffer.is_some() {
            // A free record has no buffer to drop.
            words::write(&mut op.buffer, ManuallyDrop::into_inner(buffer));
        }
        (self.free, self.next_serial) = (op.next, serial + 1);
        id
    }

    #[cold]
    fn grow(&mut self) -> OpId {
        // That many records take 32 GiB.
        assert!(self.records.len() < u32::MAX as usize / STRIDE, "too many operations");
        self.records.push(vacant(OpId::DONE));
        OpId::at(self.records.len() - 1)
    }

    #[inline(always)]
    fn link(&mut self, head: OpId, id: OpId) {
        let last = std::mem::replace(&mut self[head].previous, id);
        self[last].next = id;
        (self[id].next, self[id].previous) = (head, last);
    }

    #[inline(always)]
    fn unlink(&mut self, id: OpId) {
        let Op { next, previous, .. } = self[id];
        self[previous].next = next;
        self[next].previous = previous;
    }

    /// The receive that is next in line after `id`, or the first.
    #[inline(always)]
    pub fn next_posted(&self, id: Option<OpId>) -> Option<OpId> {
        Some(self[id.unwrap_or(OpId::POSTED)].next).filter(|&next| next != OpId::POSTED)
    }

    /// Takes a receive out of the line.
    #[inline(always)]
    pub fn unpost(&mut self, id: OpId, state: State) {
        debug_assert_eq!(self[id].state, State::Posted);
        self.unlink(id);
        self[id].state = state;
    }

    /// Makes a receive that had matched want a message again.
    pub fn rewind(&mut self, id: OpId, wanted: &Match) {
        let op = &mut self[id];
        op.enter(State::Indexed, wanted.mask);
        (op.status.peer, op.status.tag) = (wanted.peer, wanted.tag);
    }

    /// Ends an operation that is in no list, and whose memory no device can reach any more.
    #[inline(always)]
    pub fn finish(&mut self, id: OpId) {
        debug_assert!(!matches!(self[id].state, State::Done | State::Posted | State::Free));
        self.ended += 1;
        self[id].state = State::Done;
        if self[id].owner == Owner::Request {
            self.link(OpId::DONE, id);
        }
    }

    #[cold]
    pub fn fail(&mut self, id: OpId, error: Error) {
        self[id].error = Some(error);
        self.finish(id);
    }

    /// Leaves the operation's buffer to a device that may yet write it. Returns false if it has none.
    pub fn leak_buffer(&mut self, id: OpId) -> bool {
        self[id].buffer.take().map(std::mem::forget).is_some()
    }

    /// Ends a receive that got all that fits of the message with this status.
    #[inline(always)]
    pub fn finish_receive(&mut self, id: OpId, status: Status) {
        self[id].status = status;
        if status.len > self[id].room { self.truncate(id) } else { self.finish(id) }
    }

    #[cold]
    fn truncate(&mut self, id: OpId) {
        let Op { status: status @ Status { peer, tag, len, .. }, room, .. } = self[id];
        let message = format!(
            "the message from {peer} with tag {tag:#x} has {len} bytes, and the buffer took only the first {room}"
        );
        self.fail(id, Error::new(ErrorKind::Truncated, message).about_message(status));
    }

    #[inline(always)]
    pub fn request(&self, id: OpId) -> Request {
        Request(self[id].serial << 32 | u64::from(id.0))
    }

    /// The operation behind bits from outside, if it is live and belongs to a request.
    #[inline(always)]
    pub fn find(&self, request: Request) -> Option<OpId> {
        let id = OpId(request.0 as u32);
        let op =
            self.records.get(request.index()).filter(|_| (id.0 as usize).is_multiple_of(STRIDE))?;
        (op.serial as u32 == (request.0 >> 32) as u32 && op.owner == Owner::Request).then_some(id)
    }

    /// The handle of a live operation with this [`OpId::index`].
    pub fn by_index(&self, index: u32) -> OpId {
        assert!(self.records[index as usize].state != State::Free);
        OpId::at(index as usize)
    }

    /// Whether the operation with this handle and serial is still a posted receive.
    pub fn is_posted(&self, id: OpId, serial: u64) -> bool {
        let op = self.records.get(id.index() as usize).filter(|op| op.serial == serial);
        op.is_some_and(|op| matches!(op.state, State::Posted | State::Indexed))
    }

    #[inline(always)]
    pub fn oldest_done(&self) -> Option<OpId> {
        Some(self[OpId::DONE].next).filter(|&id| id != OpId::DONE)
    }

    /// Takes the completion of a request that is done.
    #[inline(always)]
    pub fn take(&mut self, id: OpId) -> Completion {
        debug_assert_eq!(self[id].owner, Owner::Request);
        self.unlink(id);
        let (request, buffer) = (self.request(id), words::take(&mut self[id].buffer));
        // No request finds a free record.
        self[id].owner = Owner::Call;
        Completion { request, result: self.take_result(id), buffer }
    }

    /// Takes the result of a blocking call's operation that is done.
    #[inline(always)]
    pub fn take_result(&mut self, id: OpId) -> crate::Result<Status> {
        let free = std::mem::replace(&mut self.free, id);
        let op = &mut self[id];
        debug_assert!(op.state == State::Done && op.owner != Owner::Request);
        (op.state, op.next) = (State::Free, free);
        match op.error.take_if(|_| true) {
            None => Ok(words::status(&op.status)),
            Some(error) => {
                std::hint::cold_path();
                Err(error)
            }
        }
    }

    /// Gives back the memory of a burst that is over.
    pub fn trim(&mut self) {
        let is_free = |op: &&Op| op.state == State::Free;
        let unused = self.records.iter().skip(KEPT).rev().take_while(is_free).count();
        if unused < KEPT {
            return;
        }
        self.records.truncate(self.records.len() - unused);
        self.records.shrink_to_fit();
        self.free = OpId::DONE;
        for (index, op) in self.records.iter_mut().enumerate().skip(OpId::HEADS).rev() {
            if op.state == State::Free {
                op.next = std::mem::replace(&mut self.free, OpId::at(index));
            }
        }
    }
}

fn vacant(link: OpId) -> Op {
    Op {
        next: link,
        previous: link,
        serial: 0,
        state: State::Free,
        owner: Owner::Call,
        synchronous: false,
        status: Envelope::new(PeerId::ANY, 0).status(0),
        detail: 0,
        start: std::ptr::null_mut(),
        room: 0,
        buffer: None,
        error: None,
    }
}

impl Index<OpId> for Operations {
    type Output = Op;

    #[inline(always)]
    fn index(&self, id: OpId) -> &Op {
        debug_assert!((id.index() as usize) < self.records.len());
        // SAFETY: only this table makes handles, each for a record that it has, and `trim` removes
        // only free records, whose handles nobody holds.
        unsafe { &*self.records.as_ptr().byte_add(id.0 as usize * 8) }
    }
}

impl IndexMut<OpId> for Operations {
    #[inline(always)]
    fn index_mut(&mut self, id: OpId) -> &mut Op {
        debug_assert!((id.index() as usize) < self.records.len());
        // SAFETY: as in `index`.
        unsafe { &mut *self.records.as_mut_ptr().byte_add(id.0 as usize * 8) }
    }
}
