//! What contexts share.
//!
//! A peer can write any of it at any time, so every field is an atomic and every index read from
//! here is checked or masked. A change to a layout needs a new [`VERSION`].

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

use super::{
    cells::Cells,
    doorbell::Doorbell,
    keys::{Entry, KeyTable},
    parts::{Parts, Shareable, Shared, bytes_for},
    staging::Staging,
};
use crate::{
    Result,
    provider::attributes::{QpKind, QpState},
    units::Gid,
};

/// Part of every socket's name, so contexts that disagree about layouts never meet.
pub(super) const VERSION: u32 = 2;

pub(super) const MAX_CQ: usize = 2048;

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
// SAFETY: it is made of atomics, and of bytes that are reached only through raw pointers.
unsafe impl Shareable for Staging {}
