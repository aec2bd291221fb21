//! What contexts share, and the mappings that hold it.
//!
//! A peer can write any of it at any time, so every field is an atomic and every index read from
//! here is checked or masked. A change to a layout needs a new [`VERSION`].

use std::{
    ops::Deref,
    os::fd::OwnedFd,
    ptr,
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, Ordering::SeqCst},
    },
};

use super::{
    cells::Cells,
    doorbell::Doorbell,
    keys::{Entry, KeyTable},
    staging::Staging,
};
use crate::{
    Result,
    provider::{
        attributes::{QpKind, QpState},
        pages::{Pages, unfit},
    },
    units::Gid,
};

/// Part of every socket's name, so contexts that disagree about layouts never meet.
pub(super) const VERSION: u32 = 2;

pub(super) const MAX_CQ: usize = 2048;

/// Keeps `T` off its neighbours' cache lines, and off the lines that are prefetched with them.
#[repr(C, align(128))]
pub(super) struct Line<T>(T);

impl<T> Deref for Line<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}

/// One for each context, of which a peer maps the keys and the doorbells that it rings.
#[repr(C)]
pub(super) struct Directory {
    pub keys: KeyTable,
    pub doorbells: [Doorbell; MAX_CQ],
}

/// One for each queue pair, mapped by whoever sends to it. In its file there follow the queue pair's
/// offers, unless it is on a shared receive queue.
pub(super) struct Mailbox {
    pub header: Shared<Header>,
    pub arrivals: Arrivals,
}

/// Where messages wait for the receiver's poll.
pub(super) enum Arrivals {
    Connected(Shared<Staging>),
    Datagrams(Cells),
}

impl Mailbox {
    /// The room that it takes for a queue pair that is fed by `depth` receives.
    pub fn bytes(kind: QpKind, depth: u32) -> usize {
        bytes_for::<Header>(1)
            + if kind == QpKind::Ud { Cells::bytes(depth) } else { bytes_for::<Staging>(1) }
    }

    /// Takes what follows `header`, as its kind and depth say.
    pub fn new(header: Shared<Header>, parts: &mut Parts) -> Result<Self> {
        let arrivals = if header.kind.load(SeqCst) == QpKind::Ud as u32 {
            Arrivals::Datagrams(Cells::new(parts, header.depth.load(SeqCst))?)
        } else {
            Arrivals::Connected(parts.take()?)
        };
        Ok(Self { header, arrivals })
    }
}

/// The part of a [`Mailbox`] that every request reads, and that seldom changes.
#[repr(C)]
pub(super) struct Header {
    /// A [`Phase`].
    pub phase: AtomicU64,
    /// The [`fingerprint`] of the queue pair that this one is connected to.
    pub peer: AtomicU64,
    pub kind: AtomicU32,
    /// That of its receive queue.
    pub depth: AtomicU32,
    pub domain: AtomicU32,
    pub access: AtomicU32,
    pub qkey: AtomicU32,
    pub rnr_timer: AtomicU32,
    /// The doorbell of the receive completion queue, and this queue pair's bit in it.
    pub doorbell: AtomicU32,
    pub member: AtomicU32,
    /// Set while the completion queue watches the arrivals itself, and needs no doorbell.
    pub hot: AtomicU32,
}

impl Header {
    #[inline]
    pub fn phase(&self) -> Phase {
        Phase(self.phase.load(SeqCst))
    }

    /// Moves to `state` if the present phase is `allowed`, and says whether it was.
    pub fn enter(&self, state: QpState, allowed: impl Fn(Phase) -> bool) -> bool {
        let next = |word| allowed(Phase(word)).then(|| Phase::new(Phase(word).epoch(), state).0);
        self.phase.fetch_update(SeqCst, SeqCst, next).is_ok()
    }
}

/// A queue pair's state, and its epoch: a number that is new after each reset, unique in its
/// context and never 0. A destroyed queue pair is in the error state with epoch 0.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Phase(pub u64);

impl Phase {
    const STATES: [QpState; 5] =
        [QpState::Reset, QpState::Init, QpState::Rtr, QpState::Rts, QpState::SendError];

    pub fn new(epoch: u32, state: QpState) -> Self {
        let code = Self::STATES.iter().position(|&known| known == state);
        Self(u64::from(epoch) << 32 | code.unwrap_or(Self::STATES.len()) as u64)
    }

    pub fn epoch(self) -> u32 {
        (self.0 >> 32) as u32
    }

    pub fn state(self) -> QpState {
        Self::STATES.get(self.0 as u32 as usize).copied().unwrap_or(QpState::Error)
    }

    pub fn receives(self) -> bool {
        matches!(self.state(), QpState::Rtr | QpState::Rts | QpState::SendError)
    }
}

/// Tells a queue pair from all others on the host, as GIDs are random.
pub(super) fn fingerprint(gid: Gid, number: u32) -> u64 {
    (u128::from_be_bytes(gid.to_bytes()) as u64) ^ u64::from(number)
}

/// A type that can live in memory which other processes write.
///
/// # Safety
/// Every bit pattern is a value, and every byte that is read is inside an `UnsafeCell`.
pub(super) unsafe trait Shareable {}

// SAFETY: it is made of atomics.
unsafe impl Shareable for Directory {}
// SAFETY: as above.
unsafe impl Shareable for KeyTable {}
// SAFETY: as above.
unsafe impl<const N: usize> Shareable for [Entry; N] {}
// SAFETY: as above.
unsafe impl Shareable for Doorbell {}
// SAFETY: as above.
unsafe impl Shareable for Header {}
// SAFETY: it is an atomic.
unsafe impl Shareable for AtomicU64 {}
// SAFETY: it is made of atomics, and of bytes that are reached only through raw pointers.
unsafe impl Shareable for Staging {}

/// A `T` in a sealed `memfd`. Pages that nobody touches take no memory.
pub(super) struct Shared<T: ?Sized> {
    content: *const T,
    pages: Arc<Pages>,
}

// SAFETY: a `Shareable` allows any concurrent change, and a mapping belongs to no thread.
unsafe impl<T: ?Sized> Send for Shared<T> {}
// SAFETY: as above.
unsafe impl<T: ?Sized> Sync for Shared<T> {}

impl<T: ?Sized> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self { content: self.content, pages: self.pages.clone() }
    }
}

impl<T: ?Sized> Deref for Shared<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: `Parts` found it aligned and inside the mapping, which cannot shrink, and
        // `Shareable` allows any content and any concurrent change.
        unsafe { &*self.content }
    }
}

/// The room that [`Parts`] gives to `count` of `T`.
pub(super) fn bytes_for<T>(count: usize) -> usize {
    (count * size_of::<T>()).next_multiple_of(align_of::<Line<()>>())
}

/// Cuts a mapping into consecutive parts, each on a [`Line`] of its own.
pub(super) struct Parts {
    pages: Arc<Pages>,
    taken: usize,
}

impl Parts {
    pub fn new(pages: Pages) -> Self {
        Self { pages: Arc::new(pages), taken: 0 }
    }

    /// `len` bytes of zeros, and their file to hand to peers.
    pub fn create(len: usize) -> Result<(Self, OwnedFd)> {
        let mut pages = Pages::shareable(len)?;
        let file = pages.take_file().expect("shareable pages have a file");
        Ok((Self::new(pages), file))
    }

    pub fn skip(mut self, len: usize) -> Self {
        self.taken += len;
        self
    }

    pub fn take<T: Shareable>(&mut self) -> Result<Shared<T>> {
        let Shared { content, pages } = self.take_slice::<T>(1)?;
        Ok(Shared { content: content.cast(), pages })
    }

    pub fn take_slice<T: Shareable>(&mut self, count: usize) -> Result<Shared<[T]>> {
        let first = self.pages.start().wrapping_add(self.taken).cast::<T>();
        self.taken += bytes_for::<T>(count);
        if self.taken > self.pages.len() || !first.is_aligned() {
            return Err(unfit());
        }
        Ok(Shared { content: ptr::slice_from_raw_parts(first, count), pages: self.pages.clone() })
    }
}
