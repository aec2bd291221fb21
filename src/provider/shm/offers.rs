//! Posted receives as senders see them: a ring of offers, claimed in order.
//!
//! An offer names one receive and its length. So the sender knows at once that there is none, or
//! that it is too short, and messages from several senders get the receives that an adapter would
//! have given them, in whatever order the owner polls. A claim leaves the claimant's mark in the
//! offer's place, which lets the owner take back exactly what a dead sender held.

use std::sync::atomic::{
    AtomicU32, AtomicU64,
    Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst},
};

use super::parts::{Line, Parts, Shareable, Shared, bytes_for};
use crate::Result;

const MAX_RING: usize = 1 << 15;

/// The ring is longer than the queue is deep, so it never wraps onto the cursor.
pub(super) const MAX_DEPTH: u32 = MAX_RING as u32 - 1;

/// The capacity offered for a receive whose local keys do not cover it.
pub(super) const UNPROTECTED: u32 = u32::MAX;

/// An entry is a 16-bit lap, this bit, a 15-bit slot, and 32 bits of capacity or of claimant.
const CLAIMED: u64 = 1 << 47;

#[derive(Clone)]
pub(super) struct Offers {
    counters: Shared<Counters>,
    /// Its length is a power of two.
    ring: Shared<[AtomicU64]>,
}

#[repr(C)]
struct Counters {
    settings: Line<Settings>,
    /// The ticket of the next offer to claim. Tickets count the offers ever made.
    cursor: Line<AtomicU64>,
}

// SAFETY: it is made of atomics.
unsafe impl Shareable for Counters {}

#[repr(C)]
struct Settings {
    id: AtomicU32,
    limit: AtomicU32,
    orphans: AtomicU32,
    /// The cursor when the limit was armed.
    armed_at: AtomicU64,
}

/// A receive that one sender has the right to fill.
#[derive(Clone, Copy)]
pub(super) struct Claim {
    pub ticket: u64,
    pub slot: u16,
    pub capacity: u32,
}

impl Offers {
    fn ring_len_for(depth: u32) -> usize {
        (depth.min(MAX_DEPTH) as usize + 1).next_power_of_two()
    }

    /// The room that [`Offers::new`] takes for a queue of `depth` receives.
    pub fn bytes(depth: u32) -> usize {
        bytes_for::<Counters>(1) + bytes_for::<AtomicU64>(Self::ring_len_for(depth))
    }

    pub fn new(parts: &mut Parts, depth: u32) -> Result<Self> {
        Ok(Self { counters: parts.take()?, ring: parts.take_slice(Self::ring_len_for(depth))? })
    }

    #[inline]
    pub fn ring_len(&self) -> u64 {
        self.ring.len() as u64
    }

    pub fn set_id(&self, id: u32) {
        self.counters.settings.id.store(id, Relaxed);
    }

    /// The shared receive queue that this belongs to.
    pub fn id(&self) -> u32 {
        self.counters.settings.id.load(Relaxed)
    }

    /// Where `ticket` goes, and the lap that marks it there.
    #[inline]
    fn place(&self, ticket: u64) -> (&AtomicU64, u64) {
        let lap = (ticket >> self.ring.len().trailing_zeros()).wrapping_add(1) & 0xffff;
        (&self.ring[ticket as usize & (self.ring.len() - 1)], lap)
    }

    #[inline]
    fn entry(&self, ticket: u64) -> Option<u64> {
        let (place, lap) = self.place(ticket);
        Some(place.load(Acquire)).filter(|entry| entry >> 48 == lap)
    }

    #[inline]
    pub fn offer(&self, ticket: u64, slot: u16, capacity: u32) {
        let (place, lap) = self.place(ticket);
        place.store(lap << 48 | u64::from(slot) << 32 | u64::from(capacity), Release);
    }

    /// The slot and the claimant of `ticket`, if it is claimed and still in the ring.
    #[inline]
    pub fn claimant(&self, ticket: u64) -> Option<(u16, u32)> {
        let entry = self.entry(ticket).filter(|entry| entry & CLAIMED != 0)?;
        Some((slot_of(entry), entry as u32))
    }

    /// Takes the oldest offer for the queue pair whose epoch is `claimant`.
    #[inline]
    pub fn claim(&self, claimant: u32) -> Option<Claim> {
        // Each further round means that another sender won. The bound is against a corrupt ring.
        for _ in 0..2 * MAX_RING {
            let ticket = self.counters.cursor.load(Acquire);
            let Some(entry) = self.entry(ticket) else {
                if self.counters.cursor.load(Acquire) == ticket {
                    return None;
                }
                continue;
            };
            let mark = entry >> 32 << 32 | CLAIMED | u64::from(claimant);
            let won = entry & CLAIMED == 0
                && self.place(ticket).0.compare_exchange(entry, mark, SeqCst, Relaxed).is_ok();
            // Losers move the cursor too, in case the winner has died.
            self.pass(ticket);
            if won {
                return Some(Claim { ticket, slot: slot_of(entry), capacity: entry as u32 });
            }
        }
        None
    }

    fn pass(&self, ticket: u64) {
        let _ =
            self.counters.cursor.compare_exchange(ticket, ticket.wrapping_add(1), AcqRel, Relaxed);
    }

    pub fn arm_limit(&self, limit: u32) {
        self.counters.settings.armed_at.store(self.counters.cursor.load(Acquire), SeqCst);
        self.counters.settings.limit.store(limit, SeqCst);
    }

    /// Whether `claim` left fewer offers than the armed limit.
    #[inline]
    pub fn is_below_limit(&self, claim: Claim) -> bool {
        let limit = self.counters.settings.limit.load(Relaxed);
        limit != 0 && self.entry(claim.ticket.wrapping_add(limit.into())).is_none()
    }

    /// For the owner, on word of such a claim, since a sender could be stopped between this and its
    /// word. Returns whether the limit was armed for that claim.
    pub fn disarm_limit(&self, ticket: u64) -> bool {
        let Settings { limit, armed_at, .. } = &*self.counters.settings;
        ticket >= armed_at.load(SeqCst) && limit.swap(0, SeqCst) != 0
    }

    /// Tells the owner of a claim for a queue pair that stopped meanwhile.
    pub fn report_orphan(&self) {
        self.counters.settings.orphans.store(1, SeqCst);
    }

    #[inline]
    pub fn take_orphan_report(&self) -> bool {
        self.counters.settings.orphans.load(Relaxed) != 0
            && self.counters.settings.orphans.swap(0, SeqCst) != 0
    }
}

fn slot_of(entry: u64) -> u16 {
    (entry >> 32) as u16 % MAX_RING as u16
}
