//! Sends and receives that are under way.

use std::{
    ops::{Index, IndexMut},
    sync::Arc,
};

use super::{
    buffer::Buffer,
    lists::Lists,
    message::{PeerId, Status},
    pinned::Pinned,
    slab::Slab,
    wire::RemoteMemory,
};
use crate::{Error, Result};

/// A non-blocking send or receive. It goes stale once its [`Completion`] has been taken.
///
/// It is only a name: the endpoint holds the buffer, and keeps the completion until it is taken.
///
/// ```
/// # use eagerlink::{Config, Endpoint, ErrorKind, Match};
/// # let mut endpoint = Endpoint::open(Config::default().device("shm"))?;
/// let request = endpoint.start_recv(Match::any(), vec![0; 64]);
/// assert!(endpoint.test(request)?.is_none());
///
/// assert!(endpoint.cancel(request));
/// let completion = endpoint.wait(request, None)?;
/// assert_eq!(completion.result.unwrap_err().kind(), ErrorKind::Cancelled);
/// assert_eq!(completion.buffer.unwrap().len(), 64);
/// assert!(endpoint.test(request).is_err());
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Request(pub(super) u64);

impl Request {
    /// A small number for indexing tables, unique among an endpoint's live requests.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as u32 as usize
    }

    /// The request as a number, to carry it through C.
    pub fn to_bits(self) -> u64 {
        self.0
    }

    /// The request that gave these bits. An endpoint refuses one that is not live.
    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }
}

/// A message that a matched probe took out of matching, so that only its holder can receive it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use = "a claimed message is kept until it is received"]
pub struct Claim(pub(super) u64);

impl Claim {
    /// The claim as a number, to carry it through C.
    pub fn to_bits(self) -> u64 {
        self.0
    }

    /// The claim that gave these bits. An endpoint refuses one that is not live.
    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }
}

/// The end of a [`Request`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The request that ended.
    pub request: Request,
    /// The message, or why it did not get through.
    pub result: Result<Status>,
    /// The buffer that the request was started with, also after an error. Raw requests have none.
    pub buffer: Option<Buffer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// A send in its peer's backlog.
    Queued,
    /// A send that waits for the receiver to match it.
    Announced,
    /// A send that the receiver is pulling.
    Streaming,
    /// A receive without a message.
    Posted,
    Pulling,
    Reading,
    Done,
}

pub(super) struct Operation {
    pub state: State,
    pub start: *mut u8,
    pub room: usize,
    pub status: Status,
    pub synchronous: bool,
    /// The caller holds a [`Request`] for it, rather than blocking on it.
    pub public: bool,
    pub buffer: Option<Buffer>,
    pub transfer: Transfer,
    pub error: Option<Error>,
}

// SAFETY: the memory behind `start` is lent to the operation alone, whichever thread drives it.
#[allow(unsafe_code)]
unsafe impl Send for Operation {}

impl Operation {
    /// Whether it belongs to no caller, and keeps a message whose receive timed out.
    pub fn is_keeper(&self) -> bool {
        !self.public && self.buffer.is_some()
    }
}

/// How far a rendezvous has come.
#[derive(Default)]
pub(super) struct Transfer {
    /// The other end's id for its operation.
    pub remote: u64,
    pub len: usize,
    pub requested: usize,
    pub moved: usize,
    pub source: RemoteMemory,
    pub lkey: u32,
    pub pinned: Option<Arc<Pinned>>,
    /// The message's place in the order of arrival.
    pub place: u64,
    /// The id that the sender puts on its packets, if that is an earlier receive's.
    pub pulled_as: Option<u64>,
}

/// The memory of an operation, and who is told when it ends.
pub(super) struct Loan {
    pub start: *mut u8,
    pub len: usize,
    pub buffer: Option<Buffer>,
    pub public: bool,
}

impl Loan {
    #[inline]
    pub fn owned(mut buffer: Buffer) -> Self {
        Self { len: buffer.len(), start: buffer.start(), buffer: Some(buffer), public: true }
    }

    #[inline]
    pub fn raw(start: *const u8, len: usize, public: bool) -> Self {
        // C passes null with a length of 0, which no copy may be given.
        let start = if len == 0 { std::ptr::dangling() } else { start };
        Self { start: start.cast_mut(), len, buffer: None, public }
    }
}

pub(super) struct Operations {
    slab: Slab<Operation>,
    /// Public operations that are done, oldest first.
    done: Lists,
    /// How many have ended so far.
    pub ended: u64,
}

impl Operations {
    pub fn new(salt: u32) -> Self {
        Self { slab: Slab::new(salt), done: Lists::new(1), ended: 0 }
    }

    #[inline(always)]
    pub fn insert(&mut self, state: State, status: Status, loan: Loan) -> u32 {
        let Loan { start, len: room, buffer, public } = loan;
        let transfer = Transfer::default();
        self.slab.insert(Operation {
            state,
            start,
            room,
            status,
            synchronous: false,
            public,
            buffer,
            transfer,
            error: None,
        })
    }

    /// An operation that ends before it starts.
    #[cold]
    pub fn refuse(&mut self, loan: Loan, error: Error) -> u32 {
        let status = Status { peer: PeerId::ANY, tag: 0, data: None, len: 0 };
        let index = self.insert(State::Done, status, loan);
        self.end(index, Some(error));
        index
    }

    #[inline]
    pub fn id_of(&self, index: u32) -> u64 {
        self.slab.id_of(index)
    }

    #[inline]
    pub fn find(&self, id: u64) -> Option<u32> {
        self.slab.find(id)
    }

    pub fn indices_where(&self, wanted: impl Fn(&Operation) -> bool) -> Vec<u32> {
        self.slab.indices_where(wanted)
    }

    /// Ends an operation that no queue lists and no device can reach any more.
    #[inline]
    pub fn end(&mut self, index: u32, error: Option<Error>) {
        let operation = &mut self.slab[index];
        (operation.state, operation.error, operation.transfer.pinned) = (State::Done, error, None);
        self.ended += 1;
        if operation.public {
            self.done.push(0, index);
        }
    }

    #[inline]
    pub fn oldest_done(&self) -> Option<u32> {
        self.done.iter(0).next()
    }

    /// Takes an operation that is done.
    #[inline]
    pub fn take(&mut self, index: u32) -> Completion {
        let request = Request(self.slab.id_of(index));
        let Operation { status, public, buffer, error, .. } = self.slab.remove(index);
        if public {
            self.done.remove(0, index);
        }
        Completion { request, result: error.map_or(Ok(status), Err), buffer }
    }
}

impl Index<u32> for Operations {
    type Output = Operation;

    #[inline(always)]
    fn index(&self, index: u32) -> &Operation {
        &self.slab[index]
    }
}

impl IndexMut<u32> for Operations {
    #[inline(always)]
    fn index_mut(&mut self, index: u32) -> &mut Operation {
        &mut self.slab[index]
    }
}
