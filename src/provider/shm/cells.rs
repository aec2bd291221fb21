//! Where datagrams wait for the receiver's poll. Any number of processes write here, with no lock.
//!
//! A writer takes a free cell, fills it, and then appends the cell's number to a ring with one
//! compare-and-swap. So one that is stopped at any instruction holds a cell and nothing else, and
//! one that died leaves its name on that cell. Receives are not claimed until the poll.

use std::{
    cell::UnsafeCell,
    sync::atomic::{
        AtomicU32, AtomicU64,
        Ordering::{AcqRel, Acquire, Relaxed, Release},
    },
};

use super::{
    MTU_BYTES,
    parts::{Line, Parts, Shareable, Shared, bytes_for},
    staging::{Presence, Record},
};
use crate::{
    Result,
    provider::{copy::prefetch_to_write, work::GRH_BYTES},
};

const PAYLOAD_BYTES: usize = GRH_BYTES + MTU_BYTES as usize;

/// So many writers can be stopped in mid-copy before a posted receive goes without a cell.
const SPARE_CELLS: u32 = 16;
const MAX_CELLS: u32 = 4096;

/// An entry of the ring is the position after it, above the number of a cell.
const CELL_BITS: u32 = 16;

pub(super) struct Cells {
    counters: Shared<Counters>,
    /// Its length is a power of two, and at least that of `cells`, so it is never full.
    ring: Shared<[AtomicU64]>,
    cells: Shared<[Cell]>,
}

#[repr(C)]
struct Counters {
    /// A hint: all positions before it are taken.
    tail: Line<AtomicU64>,
    receives: Line<Receives>,
}

#[repr(C)]
struct Receives {
    /// The first position for which no receive is posted.
    end: AtomicU64,
    /// A datagram that is no longer than this cannot fail.
    shortest: AtomicU32,
}

#[repr(C, align(64))]
struct Cell {
    /// The client that has taken it, or 0.
    writer: AtomicU32,
    flags: AtomicU32,
    len: AtomicU32,
    epoch: AtomicU32,
    immediate: AtomicU32,
    source: AtomicU32,
    payload: UnsafeCell<[u8; PAYLOAD_BYTES]>,
}

// SAFETY: it is made of atomics.
unsafe impl Shareable for Counters {}
// SAFETY: it is made of atomics, and of bytes that are reached only through raw pointers.
unsafe impl Shareable for Cell {}

/// A cell that one writer holds.
pub(super) struct Taken(usize);

impl Cells {
    fn count(depth: u32) -> usize {
        depth.saturating_add(SPARE_CELLS).min(MAX_CELLS) as usize
    }

    /// The room that [`Cells::new`] takes for a queue of `depth` receives.
    pub fn bytes(depth: u32) -> usize {
        let count = Self::count(depth);
        bytes_for::<Counters>(1)
            + bytes_for::<AtomicU64>(count.next_power_of_two())
            + bytes_for::<Cell>(count)
    }

    pub fn new(parts: &mut Parts, depth: u32) -> Result<Self> {
        let (count, counters) = (Self::count(depth), parts.take()?);
        let ring = parts.take_slice(count.next_power_of_two())?;
        Ok(Self { counters, ring, cells: parts.take_slice(count)? })
    }

    #[inline]
    fn entry(&self, position: u64) -> &AtomicU64 {
        &self.ring[position as usize & (self.ring.len() - 1)]
    }

    /// The cell that a lone writer uses for `position`.
    #[inline]
    fn usual_cell(&self, position: u64) -> usize {
        (position as u32 % self.cells.len() as u32) as usize
    }

    /// A free cell for the client `writer`, if there is one and a receive is posted.
    #[inline]
    pub fn take(&self, writer: u32) -> Option<Taken> {
        let tail = self.counters.tail.load(Relaxed);
        if tail >= self.counters.receives.end.load(Relaxed) {
            return None;
        }
        let first = self.usual_cell(tail);
        let take = |&index: &usize| {
            self.cells[index].writer.compare_exchange(0, writer, Acquire, Relaxed).is_ok()
        };
        (first..self.cells.len()).chain(0..first).find(take).map(Taken)
    }

    /// Appends `record`, or says that no receive is left for it. `fill` gets the place for a route
    /// header and the MTU.
    #[inline]
    pub fn push(&self, Taken(index): Taken, record: Record, fill: impl FnOnce(*mut u8)) -> bool {
        let cell = &self.cells[index];
        fill(cell.payload.get().cast());
        cell.flags.store(record.flags.into(), Relaxed);
        cell.len.store(record.len, Relaxed);
        cell.epoch.store(record.epoch, Relaxed);
        cell.immediate.store(record.immediate, Relaxed);
        cell.source.store(record.source, Relaxed);
        let mut position = self.counters.tail.load(Relaxed);
        // Each further round means that another writer won. The bound is against a corrupt ring.
        for _ in 0..1 << 20 {
            if position >= self.counters.receives.end.load(Relaxed) {
                break;
            }
            let (place, next) = (self.entry(position), position + 1);
            let found = place.load(Acquire);
            if found >> CELL_BITS > position {
                position = found >> CELL_BITS;
            } else if place
                .compare_exchange(found, next << CELL_BITS | index as u64, AcqRel, Relaxed)
                .is_ok()
            {
                self.counters.tail.store(next, Relaxed);
                prefetch_to_write::<0>((&raw const self.cells[self.usual_cell(next)]).cast());
                return true;
            }
        }
        cell.writer.store(0, Release);
        false
    }

    /// Whether a datagram of `len` bytes might be too long for its receive.
    #[inline]
    pub fn may_overflow(&self, len: u32) -> bool {
        len > self.counters.receives.shortest.load(Relaxed)
    }

    /// Lets in datagrams up to position `end`, for receives of at least `shortest` bytes.
    #[inline]
    pub fn allow(&self, end: u64, shortest: u32) {
        self.counters.receives.shortest.store(shortest, Relaxed);
        self.counters.receives.end.store(end, Relaxed);
    }

    #[inline]
    pub fn presence(&self, position: u64) -> Presence {
        Presence { word: self.entry(position), absent: ((position + 1) << CELL_BITS) - 1 }
    }

    #[inline]
    fn cell_at(&self, position: u64) -> Option<usize> {
        let entry = self.entry(position).load(Acquire);
        (entry >> CELL_BITS == position + 1)
            .then(|| (entry as u16 as usize).min(self.cells.len() - 1))
    }

    /// Frees the datagram at `position`, if there is one. First `read` gets it with its payload,
    /// unless its length makes no sense.
    #[inline]
    pub fn pop(&self, position: u64, read: impl FnOnce(Record, *const u8)) -> bool {
        let Some(index) = self.cell_at(position) else { return false };
        let cell = &self.cells[index];
        let record = Record {
            flags: cell.flags.load(Relaxed) as u8,
            len: cell.len.load(Relaxed),
            epoch: cell.epoch.load(Relaxed),
            immediate: cell.immediate.load(Relaxed),
            source: cell.source.load(Relaxed),
            ..Record::default()
        };
        if record.len as usize <= PAYLOAD_BYTES {
            read(record, cell.payload.get().cast());
        }
        cell.writer.store(0, Release);
        true
    }

    /// The cells of the datagrams from position `head` on.
    pub fn waiting(&self, head: u64) -> impl Iterator<Item = usize> {
        (head..).take(self.ring.len()).map_while(|position| self.cell_at(position))
    }

    /// Frees the cells that `writer`, which is gone, had taken and not appended.
    pub fn reclaim(&self, writer: u32, head: u64) {
        let mut appended = vec![false; self.cells.len()];
        self.waiting(head).for_each(|index| appended[index] = true);
        for (cell, _) in self.cells.iter().zip(appended).filter(|(_, appended)| !appended) {
            if cell.writer.load(Relaxed) == writer {
                cell.writer.store(0, Release);
            }
        }
    }
}
