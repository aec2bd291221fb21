//! What contexts share, and the mappings that hold it.
//!
//! A peer can write any of it at any time, so every field is an atomic and every index read from
//! here is checked or masked. A change to a layout needs a new [`VERSION`].

use std::{
    cell::UnsafeCell,
    fs::File,
    marker::PhantomData,
    ops::Deref,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst},
};

use super::{doorbell::Doorbell, keys::KeyTable, offers::Offers, staging::Staging};
use crate::{
    Error, ErrorKind, Result,
    provider::{attributes::QpState, pages::Pages},
    units::Gid,
};

/// Part of every socket's name, so contexts that disagree about layouts never meet.
pub(super) const VERSION: u32 = 1;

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

/// One for each context, mapped by all its peers.
#[repr(C)]
pub(super) struct Directory {
    pub keys: KeyTable,
    pub doorbells: [Doorbell; MAX_CQ],
}

/// One for each queue pair, mapped by whoever sends to it.
#[repr(C)]
pub(super) struct Mailbox {
    pub header: Line<Header>,
    /// Orders the writers of a UD queue pair.
    pub writers: Line<UnsafeCell<libc::pthread_mutex_t>>,
    pub staging: Staging,
    /// Unused on a shared receive queue.
    pub offers: Offers,
}

/// The part of a [`Mailbox`] that every request reads, and that seldom changes.
#[repr(C)]
pub(super) struct Header {
    /// A [`Phase`].
    pub phase: AtomicU64,
    /// The [`fingerprint`] of the queue pair that this one is connected to.
    pub peer: AtomicU64,
    pub kind: AtomicU32,
    pub domain: AtomicU32,
    pub access: AtomicU32,
    pub qkey: AtomicU32,
    pub rnr_timer: AtomicU32,
    /// The doorbell of the receive completion queue, and this queue pair's bit in it.
    pub doorbell: AtomicU32,
    pub member: AtomicU32,
    /// Set while the completion queue watches the staging queue itself, and needs no doorbell.
    pub hot: AtomicU32,
    /// Set from the death of a UD writer until the owner has been told to look for its claim.
    pub writer_died: AtomicU32,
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
// SAFETY: it is made of atomics and of plain bytes in `UnsafeCell`s.
unsafe impl Shareable for Mailbox {}
// SAFETY: it is made of atomics.
unsafe impl Shareable for Offers {}
// SAFETY: its cells are reached only through raw pointers, or by `pthread_mutex_*`.
unsafe impl Sync for Mailbox {}

/// A `T` in a sealed `memfd`. Pages that nobody touches take no memory.
pub(super) struct Shared<T> {
    pages: Pages,
    content: PhantomData<T>,
}

impl<T: Shareable> Shared<T> {
    /// A `T` of zeros, with a file to hand to peers.
    pub fn create() -> Result<Self> {
        Ok(Self { pages: Pages::shareable(size_of::<T>())?, content: PhantomData })
    }

    /// Maps a peer's `T`, and closes the file.
    pub fn adopt(file: OwnedFd) -> Result<Self> {
        Ok(Self { pages: map_sealed(file, size_of::<T>() as u64)?, content: PhantomData })
    }

    pub fn file(&self) -> Option<BorrowedFd<'_>> {
        self.pages.file()
    }
}

impl<T: Shareable> Deref for Shared<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the mapping is page-aligned, holds a `T` and cannot shrink, and `Shareable`
        // allows any content and any concurrent change.
        unsafe { &*self.pages.start().cast() }
    }
}

/// Maps all of a peer's file, if it holds `at_least` bytes and always will.
pub(super) fn map_sealed(file: OwnedFd, at_least: u64) -> Result<Pages> {
    let file = File::from(file);
    // SAFETY: this command takes no argument.
    let seals = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GET_SEALS) };
    let sealed = seals >= 0 && seals & libc::F_SEAL_SHRINK != 0;
    let len = file.metadata().ok().and_then(|facts| usize::try_from(facts.len()).ok());
    match len {
        Some(len) if sealed && len as u64 >= at_least => Pages::of_file(file.as_fd(), len),
        _ => Err(Error::new(
            ErrorKind::PeerFailed,
            "a peer on shm handed over memory that is unsealed or too small",
        )),
    }
}
