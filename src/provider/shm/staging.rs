//! The byte queue in which sends wait for the receiver's poll.
//!
//! A record starts on a cache line with a word that is not zero. The writer clears the word after
//! its record before it sets that first word, so the reader watches the queue itself, and a small
//! message costs it one cache miss. A record never wraps: it runs on into spare room at the end.

use std::{
    cell::UnsafeCell,
    sync::atomic::{
        AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use super::parts::Line;
use crate::provider::copy::prefetch_to_write;

/// An endpoint's widest window of its longest packets fits, so that none of its sends has to wait.
pub(super) const CAPACITY: u64 = 272 << 10;

/// Longer messages are cut into records of this size, so that the two copies overlap in time.
pub(super) const MAX_FRAGMENT: u32 = 32 << 10;

const ALIGNMENT: u64 = 64;
const HEADER_BYTES: usize = 24;
const BYTES: usize = (CAPACITY + ALIGNMENT) as usize + MAX_FRAGMENT as usize;

pub(super) mod flag {
    pub const PRESENT: u8 = 1;
    /// It completes the receive.
    pub const LAST: u8 = 1 << 1;
    pub const IMMEDIATE: u8 = 1 << 2;
    /// It announces an RDMA write of `offset` bytes.
    pub const WRITE: u8 = 1 << 3;
}

/// The header of a piece of a message.
#[derive(Clone, Copy, Default)]
pub(super) struct Record {
    pub flags: u8,
    pub len: u32,
    /// The receiving queue pair's, as the sender saw it.
    pub epoch: u32,
    /// The receive that the sender claimed.
    pub slot: u16,
    /// Where in the message this piece belongs.
    pub offset: u32,
    pub immediate: u32,
    pub source: u32,
}

impl Record {
    /// The position after this record, if it is at `position`.
    pub fn end(&self, position: u64) -> u64 {
        position.wrapping_add(footprint(self.len))
    }
}

/// A word that is above `absent` once a message has arrived, for a poll to watch.
#[derive(Clone, Copy)]
pub(super) struct Presence {
    pub word: *const AtomicU64,
    pub absent: u64,
}

fn footprint(len: u32) -> u64 {
    (HEADER_BYTES as u64 + u64::from(len)).next_multiple_of(ALIGNMENT)
}

#[repr(C)]
pub(super) struct Staging {
    writer: Line<Writer>,
    reader: Line<Reader>,
    bytes: UnsafeCell<[u8; BYTES]>,
}

#[repr(C)]
struct Writer {
    tail: AtomicU64,
    /// A copy of `head`, which spares a cache miss until the queue seems full.
    known_head: AtomicU64,
}

#[repr(C)]
struct Reader {
    /// All before this position has been read.
    head: AtomicU64,
    /// The end of the last record that was not discarded unread.
    delivered: AtomicU64,
}

impl Staging {
    #[inline]
    fn at(&self, position: u64) -> *mut u8 {
        let offset = position % CAPACITY / ALIGNMENT * ALIGNMENT;
        self.bytes.get().cast::<u8>().wrapping_add(offset as usize)
    }

    #[inline]
    fn header(&self, position: u64) -> &[AtomicU64; 3] {
        // SAFETY: `at` is aligned and inside `bytes` for any position, and any bits are atomics.
        unsafe { &*self.at(position).cast() }
    }

    /// The word that is zero until there is a record at `position`.
    #[inline]
    pub fn presence(&self, position: u64) -> &AtomicU64 {
        &self.header(position)[0]
    }

    /// The payload of the record at `position`. [`MAX_FRAGMENT`] bytes from there are mapped.
    #[inline]
    pub fn payload(&self, position: u64) -> *mut u8 {
        self.at(position).wrapping_add(HEADER_BYTES)
    }

    #[inline]
    pub fn has_room(&self, len: u32) -> bool {
        let tail = self.writer.tail.load(Relaxed);
        let fits = |head| tail.wrapping_sub(head) <= CAPACITY - ALIGNMENT - footprint(len);
        fits(self.writer.known_head.load(Relaxed)) || {
            let head = self.reader.head.load(Acquire);
            self.writer.known_head.store(head, Relaxed);
            fits(head)
        }
    }

    /// Appends `record`, for which there is room, and returns the position after it. `fill` gets
    /// the place for its payload.
    #[inline]
    pub fn push(&self, record: Record, fill: impl FnOnce(*mut u8)) -> u64 {
        debug_assert!(record.len <= MAX_FRAGMENT);
        let position = self.writer.tail.load(Relaxed);
        let end = record.end(position);
        self.presence(end).store(0, Relaxed);
        fill(self.payload(position));
        let [first, second, third] = self.header(position);
        second.store(pair(record.immediate, record.slot.into()), Relaxed);
        third.store(pair(record.offset, record.source), Relaxed);
        let flags = u32::from(record.flags | flag::PRESENT);
        first.store(pair(record.epoch, record.len << 8 | flags), Release);
        self.writer.tail.store(end, Release);
        // A short record that follows will clear this word, and its sender waits for that store.
        prefetch_to_write::<0>(self.at(end.wrapping_add(ALIGNMENT)));
        end
    }

    pub fn was_delivered(&self, end: u64) -> bool {
        self.reader.delivered.load(Acquire) >= end
    }

    /// The record at `position`, none of whose fields is checked.
    #[inline]
    pub fn peek(&self, position: u64) -> Option<Record> {
        let [first, second, third] = self.header(position);
        let first = Some(first.load(Acquire)).filter(|&word| word != 0)?;
        let (second, third) = (second.load(Relaxed), third.load(Relaxed));
        Some(Record {
            flags: first as u8,
            len: first as u32 >> 8,
            epoch: (first >> 32) as u32,
            slot: second as u16,
            immediate: (second >> 32) as u32,
            offset: (third >> 32) as u32,
            source: third as u32,
        })
    }

    /// Gives all before `position` back to the writer.
    #[inline]
    pub fn release(&self, position: u64, delivered: bool) {
        if delivered {
            self.reader.delivered.store(position, Release);
        }
        self.reader.head.store(position, Release);
    }

    /// Empties a queue whose record at `position` makes no sense.
    pub fn truncate(&self, position: u64) {
        self.presence(position).store(0, Relaxed);
        self.writer.tail.store(position, Relaxed);
        self.writer.known_head.store(position, Relaxed);
    }
}

fn pair(high: u32, low: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}
