//! All operations of an endpoint, and the two lists that every message passes through.
//!
//! The lists are circular and run through the records, with a record of their own as the head, so
//! joining and leaving takes no branch. Records never move, so a handle is a pointer.

use std::{
    collections::VecDeque,
    mem::ManuallyDrop,
    ops::{Index, IndexMut},
    ptr::NonNull,
};

use super::{Completion, Loan, Op, Owner, Request, Sighting, State, Watch, words};
use crate::{
    Error, ErrorKind,
    transport::wire::{Envelope, Match, Mode, PeerId, Status},
};

/// Records are allocated this many at a time.
const CHUNK: usize = 32;
/// Records that stay allocated when a burst is over.
const KEPT: usize = 4096;
/// What each use of a record adds to its request.
const GENERATION: u64 = 1 << 32;

/// A live operation. Its holder lets go of it before the completion is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpId(NonNull<Op>);

// SAFETY: it is only ever followed through the table that owns the record.
unsafe impl Send for OpId {}

pub struct Operations {
    /// Every record, by its index. Each chunk's first owns the chunk.
    records: Vec<OpId>,
    /// The head of the requests that are done, oldest first. It also ends the free list.
    done: OpId,
    /// The head of the posted receives, oldest first.
    posted: OpId,
    free: OpId,
    next_serial: u64,
    ended: u64,
    /// The indices of watched operations that have ended.
    woken: VecDeque<u32>,
    /// Whether anybody takes them.
    pub lists_woken: bool,
    /// Whether any receive has ever deferred.
    has_deferred: bool,
    /// Where new records start, which is past all that were trimmed.
    generation: u32,
}

impl Operations {
    /// `salt` differs between endpoints, so that they refuse each other's requests.
    pub fn new(salt: u32) -> Self {
        let records: Vec<_> = chunk(0, salt).collect();
        let (done, posted) = (records[0], records[1]);
        let mut this = Self {
            records,
            done,
            posted,
            free: done,
            next_serial: 0,
            ended: 0,
            woken: VecDeque::new(),
            lists_woken: false,
            has_deferred: false,
            generation: salt,
        };
        for head in [done, posted] {
            (this[head].next, this[head].previous) = (head, head);
        }
        this[done].error = Some(Error::invalid("the head of a list"));
        // No tag is 1 under a mask of 0.
        this[posted].status.tag = 1;
        this.collect_free(2);
        this
    }

    /// How many have ended so far.
    #[inline(always)]
    pub fn ended(&self) -> u64 {
        self.ended
    }

    /// Whether another operation can start without an allocation.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.free != self.done
    }

    /// Makes sure that it can.
    #[inline(always)]
    pub fn make_room(&mut self) {
        if !self.has_room() {
            self.grow();
        }
    }

    #[cold]
    fn grow(&mut self) {
        let first = self.records.len();
        // That many records take 512 GiB.
        self.records.extend(chunk(first.try_into().expect("fewer operations"), self.generation));
        self.collect_free(first);
    }

    /// Makes the free records from this index on the free list, lowest first.
    fn collect_free(&mut self, first: usize) {
        self.free = self.done;
        for index in (first..self.records.len()).rev() {
            let id = self.records[index];
            if self[id].state == State::Free {
                self[id].next = std::mem::replace(&mut self.free, id);
            }
        }
    }

    /// A request's send or access that is over already, and leaves only its completion behind. There must
    /// [be room](Operations::has_room).
    #[inline(always)]
    pub fn sent(&mut self, envelope: &Envelope, loan: Loan) -> OpId {
        self.describe_next(envelope, loan.len);
        self.sent_as_described(loan)
    }

    /// The first half of [`Operations::sent`]. It changes only a free record, so it may come before
    /// the send, which then has that many more registers.
    #[inline(always)]
    pub fn describe_next(&mut self, envelope: &Envelope, len: usize) -> Request {
        debug_assert!(self.has_room());
        let id = self.free;
        self[id].status = envelope.status(len);
        self[id].request
    }

    #[inline(always)]
    pub fn sent_as_described(&mut self, loan: Loan) -> OpId {
        let done = self.done;
        let id = self.insert(State::Done, Owner::Request, loan.buffer);
        self.link(done, id);
        id
    }

    /// A receive at the end of the line. There must [be room](Operations::has_room).
    #[inline(always)]
    pub fn post(&mut self, wanted: &Match, loan: Loan) -> OpId {
        let id = self.insert(State::Posted, loan.owner, loan.buffer);
        let op = &mut self[id];
        (op.status.peer, op.status.tag, op.detail) = (wanted.peer, wanted.tag, wanted.mask);
        (op.start, op.room) = (loan.start, loan.len);
        self[id].serial = self.next_serial;
        self.next_serial += 1;
        self.link(self.posted, id);
        id
    }

    /// An operation in no list, for its protocol to keep.
    #[inline(always)]
    pub fn start(&mut self, state: State, envelope: &Envelope, loan: Loan) -> OpId {
        self.make_room();
        let id = self.insert(state, loan.owner, loan.buffer);
        let op = &mut self[id];
        (op.status, op.mode) = (envelope.status(loan.len), envelope.mode);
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
        debug_assert!(self.has_room());
        let id = self.free;
        self.free = self[id].next;
        let op = &mut self[id];
        (op.state, op.owner, op.watch, op.mode) = (state, owner, Watch::None, Mode::Standard);
        if buffer.is_some() {
            // A free record has no buffer to drop.
            words::write(&mut op.buffer, ManuallyDrop::into_inner(buffer));
        }
        id
    }

    #[inline(always)]
    fn link(&mut self, head: OpId, id: OpId) {
        let last = std::mem::replace(&mut self[head].previous, id);
        self[id].next = head;
        self[last].next = id;
        self[id].previous = last;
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
        Some(self[id.unwrap_or(self.posted)].next).filter(|&next| next != self.posted)
    }

    /// The first receive in the line, or if there is none a record that accepts no message.
    #[inline(always)]
    pub fn first_posted(&self) -> OpId {
        self[self.posted].next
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
        self.end(id);
        if self[id].watch != Watch::None {
            self.wake(id);
        }
    }

    #[cold]
    fn wake(&mut self, id: OpId) {
        let index = self.index_of(id);
        if self.lists_woken {
            self.woken.push_back(index);
        }
    }

    pub fn watch(&mut self, id: OpId, watch: Watch) {
        self.has_deferred |= watch.defers();
        self[id].watch = watch;
    }

    #[inline(always)]
    pub fn has_deferred(&self) -> bool {
        self.has_deferred
    }

    /// Tells a receive that defers, and is in no list, of a message.
    pub fn notice(&mut self, id: OpId, status: Status, sighting: Sighting) {
        self[id].note(status, sighting);
        self.ended += 1;
        self.wake(id);
    }

    #[inline(always)]
    pub fn has_woken(&self) -> bool {
        !self.woken.is_empty()
    }

    /// The index of a watched operation that has ended. It may have been taken since.
    pub fn next_woken(&mut self) -> Option<u32> {
        self.woken.pop_front()
    }

    /// Takes a request away from [`Operations::find`] and [`Operations::oldest_done`].
    #[inline(always)]
    pub fn adopt(&mut self, id: OpId) {
        if self[id].state == State::Done {
            self.unlink(id);
        }
        self[id].owner = Owner::Call;
    }

    /// Ends a receive in the line that is not watched, and got all of the message with this status.
    #[inline(always)]
    pub fn finish_posted(&mut self, id: OpId, status: Status) {
        debug_assert_eq!(self[id].state, State::Posted);
        self[id].status = status;
        self.unlink(id);
        self.end(id);
    }

    #[inline(always)]
    fn end(&mut self, id: OpId) {
        self.ended += 1;
        self[id].state = State::Done;
        if self[id].owner == Owner::Request {
            self.link(self.done, id);
        }
    }

    #[cold]
    pub fn fail(&mut self, id: OpId, error: Error) {
        self.set_error(id, error);
        self.finish(id);
    }

    /// Makes it fail when it is finished.
    pub fn set_error(&mut self, id: OpId, error: Error) {
        self[id].error = Some(error);
    }

    /// Leaves the operation's buffer to a device that may yet write it. Returns false if it has none.
    pub fn leak_buffer(&mut self, id: OpId) -> bool {
        self[id].buffer.take().map(std::mem::forget).is_some()
    }

    /// Ends a receive that got all that fits of the message with this status.
    #[inline(always)]
    pub fn finish_receive(&mut self, id: OpId, status: Status) {
        let is_truncated = status.len > self[id].room;
        self[id].status = status;
        if is_truncated { self.truncate(id) } else { self.finish(id) }
    }

    #[cold]
    fn truncate(&mut self, id: OpId) {
        let Op { status: status @ Status { peer, tag, len, .. }, room, .. } = self[id];
        let message = format!(
            "the message from {peer} with tag {tag:#x} has {len} bytes, and the buffer took only the first {room}"
        );
        self.fail(id, Error::new(ErrorKind::Truncated, message).about_message(status));
    }

    /// The operation behind bits from outside, if it is live and belongs to a request.
    #[inline(always)]
    pub fn find(&self, request: Request) -> Option<OpId> {
        let id = *self.records.get(request.index())?;
        (self[id].request == request && self[id].owner == Owner::Request).then_some(id)
    }

    /// As [`Operations::find`], for the oldest request that is done, and with no look at the table.
    /// Forged bits may find the list's head, which has not [succeeded](Operations::has_succeeded).
    #[inline(always)]
    pub fn find_oldest_done(&self, request: Request) -> Option<OpId> {
        Some(self[self.done].next).filter(|&id| self[id].request == request)
    }

    /// The same for the first receive in the line.
    #[inline(always)]
    pub fn find_first_posted(&self, request: Request) -> Option<OpId> {
        let id = self.first_posted();
        (self[id].request == request && self[id].owner == Owner::Request).then_some(id)
    }

    /// As [`Operations::find`], for any owner. The bits must not come from outside.
    #[inline(always)]
    pub fn find_own(&self, request: Request) -> Option<OpId> {
        let id = *self.records.get(request.index())?;
        (self[id].request == request && self[id].state != State::Free).then_some(id)
    }

    /// A small number for indexing tables.
    #[inline(always)]
    pub fn index_of(&self, id: OpId) -> u32 {
        self[id].request.index() as u32
    }

    /// The handle of a live operation with this index.
    #[inline(always)]
    pub fn by_index(&self, index: u32) -> OpId {
        let id = self.records[index as usize];
        assert!(self[id].state != State::Free);
        id
    }

    #[inline(always)]
    pub fn oldest_done(&self) -> Option<OpId> {
        Some(self[self.done].next).filter(|&id| id != self.done)
    }

    /// Takes the completion of a request that is done.
    #[inline(always)]
    pub fn take(&mut self, id: OpId) -> Completion {
        debug_assert_eq!(self[id].owner, Owner::Request);
        self.unlink(id);
        self.take_own(id)
    }

    /// Takes the completion of an operation that is done or noticed, and in no list.
    #[inline(always)]
    pub fn take_own(&mut self, id: OpId) -> Completion {
        let (request, buffer) = (self[id].request, words::take(&mut self[id].buffer));
        self.retire(id);
        Completion { request, result: self.take_result(id), buffer }
    }

    /// Whether an operation that is done has no error.
    #[inline(always)]
    pub fn has_succeeded(&self, id: OpId) -> bool {
        debug_assert!(self[id].state == State::Done || id == self.done);
        self[id].error.is_none()
    }

    #[inline(always)]
    pub fn status(&self, id: OpId) -> Status {
        words::status(&self[id].status)
    }

    /// As [`Operations::take`], for a request that has succeeded and has no buffer to give back.
    #[inline(always)]
    pub fn forget(&mut self, id: OpId) {
        debug_assert!(self.has_succeeded(id) && self[id].buffer.is_none());
        self.unlink(id);
        self.retire(id);
        self.release(id);
    }

    /// As [`Operations::finish_posted`] and then [`Operations::forget`].
    #[inline(always)]
    pub fn forget_posted(&mut self, id: OpId) {
        debug_assert_eq!(self[id].state, State::Posted);
        (self[id].state, self.ended) = (State::Done, self.ended + 1);
        self.forget(id);
    }

    /// No request finds the record after this.
    #[inline(always)]
    fn retire(&mut self, id: OpId) {
        let op = &mut self[id];
        (op.request, op.owner) = (Request(op.request.0.wrapping_add(GENERATION)), Owner::Call);
    }

    #[inline(always)]
    fn release(&mut self, id: OpId) {
        let op = &mut self[id];
        debug_assert!(
            matches!(op.state, State::Done | State::Noticed) && op.owner != Owner::Request
        );
        op.state = State::Free;
        self[id].next = std::mem::replace(&mut self.free, id);
    }

    /// Takes the result of a blocking call's operation that is done.
    #[inline(always)]
    pub fn take_result(&mut self, id: OpId) -> crate::Result<Status> {
        self.release(id);
        let op = &mut self[id];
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
        let is_free = |id: &&OpId| self[**id].state == State::Free;
        let unused = self.records.iter().skip(KEPT).rev().take_while(is_free).count();
        if unused < KEPT {
            return;
        }
        let kept = (self.records.len() - unused).next_multiple_of(CHUNK);
        let ahead = |&id: &OpId| ((self[id].request.0 >> 32) as u32).wrapping_sub(self.generation);
        let ahead = self.records[kept..].iter().map(|id| ahead(id) as i32).fold(0, i32::max);
        self.generation = self.generation.wrapping_add_signed(ahead);
        self.truncate_to(kept);
        self.records.shrink_to_fit();
        self.woken.shrink_to_fit();
        self.collect_free(2);
    }

    fn truncate_to(&mut self, len: usize) {
        for first in self.records.drain(len..).step_by(CHUNK) {
            // SAFETY: `chunk` made it from such a box, and its handles are gone.
            drop(unsafe { Box::from_raw(first.0.cast::<[Op; CHUNK]>().as_ptr()) });
        }
    }
}

impl Drop for Operations {
    fn drop(&mut self) {
        self.truncate_to(0);
    }
}

/// New free records, whose indices start at `first`.
fn chunk(first: u32, generation: u32) -> impl Iterator<Item = OpId> {
    let vacant = |index| Op {
        next: OpId(NonNull::dangling()),
        previous: OpId(NonNull::dangling()),
        request: Request(u64::from(generation) * GENERATION + u64::from(index)),
        state: State::Free,
        owner: Owner::Call,
        watch: Watch::None,
        mode: Mode::Standard,
        status: Envelope::new(PeerId::ANY, 0).status(0),
        detail: 0,
        start: std::ptr::null_mut(),
        room: 0,
        buffer: None,
        error: None,
        serial: 0,
    };
    let records: Box<[Op]> = (first..).take(CHUNK).map(vacant).collect();
    let start = NonNull::from(Box::leak(records)).cast::<Op>();
    // SAFETY: each is within the allocation.
    (0..CHUNK).map(move |at| OpId(unsafe { start.add(at) }))
}

impl Index<OpId> for Operations {
    type Output = Op;

    #[inline(always)]
    fn index(&self, id: OpId) -> &Op {
        // SAFETY: only this table makes handles, each for a record that it owns, and `trim` frees
        // only free records, whose handles nobody holds.
        unsafe { id.0.as_ref() }
    }
}

impl IndexMut<OpId> for Operations {
    #[inline(always)]
    fn index_mut(&mut self, mut id: OpId) -> &mut Op {
        // SAFETY: as in `index`, and the table is borrowed for as long as the record is.
        unsafe { id.0.as_mut() }
    }
}
