//! The eager ring: the sender RDMA-writes a packet, and the receiver polls its last byte.
//!
//! The ring is filled from the top down, in cells. A packet ends where the one before it began, so
//! a flag's place depends only on packets that are confirmed. One that reaches past the last cell
//! runs on into spare room, so a packet is one write that never wraps. The flag alternates from lap
//! to lap, and the reader erases a payload byte that the next lap could take for one.
#![allow(unsafe_code)]

use std::{
    ptr,
    sync::atomic::{
        AtomicU64,
        Ordering::{Acquire, Release},
    },
};

#[cfg(all(test, loom))]
use self::loom_model::memory;
use crate::{
    transport::wire::{Flag, Incoming, Outgoing, PACKET_ROOM, Violation, Word},
    verbs::raw::{copy, order_device_loads, prefetch, prefetch_to_write},
};

/// Takes a message of 256 bytes. An odd number of cache lines spreads the flags over a cache's sets.
const CELL: usize = 320;
/// The cells of the longest packet, and the spare room below the ring.
const LONGEST: u32 = PACKET_ROOM.div_ceil(CELL) as u32;
/// Credits come back when half are spent, and 128 packets are to fit at any time.
const FEWEST_CELLS: u32 = 2 * 128 + LONGEST;
const MOST_CELLS: u32 = 128 * LONGEST;
/// How many cells ahead each end asks for a cache line. A reader that keeps up asks for one that it
/// still has, since the writer has not come that far.
const READ_AHEAD: usize = 8;
const WRITE_AHEAD: usize = 4;

/// The cells of a ring for that many of the longest packets, and its length in bytes.
pub const fn dimensions(packets: usize) -> (u32, usize) {
    let cells = packets as u32 * LONGEST;
    let cells = if cells < FEWEST_CELLS { FEWEST_CELLS } else { cells };
    (cells, len_of(cells))
}

const fn len_of(cells: u32) -> usize {
    (cells + LONGEST) as usize * CELL
}

#[inline(always)]
pub fn cells_of(wire_len: usize) -> u32 {
    if wire_len <= CELL {
        return 1;
    }
    std::hint::cold_path();
    wire_len.div_ceil(CELL) as u32
}

/// Where the next packet ends, and the flag that it carries.
#[derive(Clone, Copy, Debug)]
pub struct Cursor {
    pub end: u64,
    pub flag: Flag,
    cells: u32,
    /// A lap runs from `top` down to `bottom`.
    top: u64,
    bottom: u64,
}

impl Cursor {
    pub fn new(start: u64, cells: u32) -> Self {
        let top = start.wrapping_add(len_of(cells) as u64);
        Self {
            end: top,
            flag: Flag::FIRST,
            cells,
            top,
            bottom: start.wrapping_add(len_of(0) as u64),
        }
    }

    #[inline(always)]
    pub fn advance(&mut self, cells: u32) {
        self.end = self.end.wrapping_sub(u64::from(cells) * CELL as u64);
        if self.end <= self.bottom {
            std::hint::cold_path();
            (self.end, self.flag) = (self.top, self.flag.next());
        }
    }

    #[inline(always)]
    fn pointer(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.end as usize)
    }
}

/// The sender's side of a peer's ring.
pub struct Writer {
    cursor: Cursor,
    /// Cells that the reader has emptied.
    credits: u32,
}

impl Writer {
    /// One that has no ring.
    pub fn none() -> Self {
        Self::new(0, 0)
    }

    /// `start` is in this process if the packets are to be stored, and otherwise in the peer.
    pub fn new(start: u64, cells: u32) -> Self {
        Self { cursor: Cursor::new(start, cells), credits: cells }
    }

    /// The cells and the length of a ring that was offered with that many.
    pub fn check(cells: u64) -> Result<(u32, usize), Violation> {
        let cells = u32::try_from(cells).ok().filter(|it| (FEWEST_CELLS..=MOST_CELLS).contains(it));
        cells.map(|cells| (cells, len_of(cells))).ok_or("a ring of an impossible size")
    }

    #[inline(always)]
    pub fn has_room_for(&self, cells: u32) -> bool {
        cells <= self.credits
    }

    /// Whether the reader has said that it took every packet.
    pub fn is_confirmed(&self) -> bool {
        self.credits == self.cursor.cells
    }

    #[inline(always)]
    pub fn flag(&self) -> Flag {
        self.cursor.flag
    }

    /// Takes back credits that were spent. Those for a ring that is gone are ignored.
    #[inline(always)]
    pub fn regain(&mut self, credits: u32) -> Result<(), Violation> {
        if self.credits + credits <= self.cursor.cells {
            self.credits += credits;
        } else if self.cursor.cells != 0 {
            return Err("more ring credits than were spent");
        }
        Ok(())
    }

    /// Takes the cells for a packet, for which there must be room, and returns where it starts.
    #[inline(always)]
    pub fn claim(&mut self, wire_len: usize) -> u64 {
        let (start, cells) = (self.start_of(wire_len), cells_of(wire_len));
        self.credits -= cells;
        self.cursor.advance(cells);
        start
    }

    /// Where [`Writer::claim`] would have the packet start.
    #[inline(always)]
    pub fn start_of(&self, wire_len: usize) -> u64 {
        self.cursor.end.wrapping_sub(wire_len as u64)
    }

    /// Starts to take the cache line of the next packet, which may be anywhere.
    #[inline(always)]
    pub fn prepare(&self) {
        prefetch_to_write::<1>(self.cursor.pointer());
    }

    /// Stores a packet, for which there must be room.
    ///
    /// # Safety
    /// The whole ring is mapped here, aligned and writable.
    #[inline(always)]
    pub unsafe fn store(&mut self, packet: &Outgoing<'_>, word: Word) {
        let (end, payload, len) = (self.cursor.pointer(), packet.payload(), packet.wire_len());
        // SAFETY: the cursor stays above the spare room, which any packet fits.
        unsafe {
            let field = |back: usize| end.cast::<u64>().sub(back);
            memory::note_write(end.sub(len), len - 8);
            packet.fields(|back, value| field(back).write_volatile(value.to_le()));
            copy(payload.as_ptr(), end.sub(len), payload.len());
            // A copy may use `rep movsb` or non-temporal stores. The first is ordered before this
            // store by the processor, and the second by the `sfence` with which it ends.
            memory::store_word(field(1), word.0.to_le(), Release);
        }
        self.claim(len);
        // Owning the lines ahead keeps a stream's stores from queueing up. A packet that returns
        // credits is an answer, which fetching them would only delay.
        if word.ring_credits() == 0 {
            prefetch_to_write::<{ WRITE_AHEAD * CELL + 1 }>(end);
        }
    }
}

/// The receiver's side.
pub struct Reader(Cursor);

impl Reader {
    /// One that has no ring, and never finds a packet.
    pub fn none() -> Self {
        static NO_FLAG: AtomicU64 = AtomicU64::new(0);
        let end = NO_FLAG.as_ptr().wrapping_add(1).expose_provenance() as u64;
        Self(Cursor { end, ..Cursor::new(0, 0) })
    }

    /// # Safety
    /// A zeroed ring of that many cells stays at `start`, aligned, while the reader and its packets
    /// are in use.
    pub unsafe fn new(start: *mut u8, cells: u32) -> Self {
        Self(Cursor::new(start.expose_provenance() as u64, cells))
    }

    pub fn cells(&self) -> u32 {
        self.0.cells
    }

    #[inline(always)]
    pub fn has_packet(&self) -> bool {
        // SAFETY: the word below the cursor is in the ring, or stands in for one.
        let word = unsafe { memory::load_word(self.0.pointer().cast::<u64>().sub(1), Acquire) };
        word.to_ne_bytes()[7] == self.0.flag.byte()
    }

    /// The next packet, if it has arrived whole.
    #[inline(always)]
    pub fn peek<'a>(&self) -> Option<Result<Incoming<'a>, Violation>> {
        let end = self.has_packet().then(|| self.0.pointer())?;
        // SAFETY: the cursor stays above the spare room, which any packet fits.
        unsafe {
            order_device_loads();
            let packet = Incoming::ending_at(end, PACKET_ROOM);
            let len = packet.map_or(8, |packet| packet.word.wire_len());
            memory::note_read(end.sub(len), len - 8);
            Some(packet)
        }
    }

    /// The next packet, if it has arrived whole and [is a short message](Word::short_like).
    #[inline(always)]
    pub fn peek_short<'a>(&self, last: Word) -> Option<Incoming<'a>> {
        let end = self.0.pointer();
        // SAFETY: as in `has_packet` and `peek`. The word is read at once, so its flag vouches for it.
        unsafe {
            let word = Word(u64::from_le(memory::load_word(end.cast::<u64>().sub(1), Acquire)));
            let word = word.short_like(last, self.0.flag)?;
            order_device_loads();
            memory::note_read(end.sub(word.wire_len()), word.wire_len() - 8);
            Some(Incoming::with_word(end, word))
        }
    }

    /// Moves on from a packet whose payload has been copied, and returns its cells.
    #[inline(always)]
    pub fn advance(&mut self, packet: &Incoming<'_>) -> u32 {
        let cells = cells_of(packet.word.wire_len());
        if cells != 1 {
            self.erase_false_flags(cells);
        }
        self.0.advance(cells);
        prefetch(self.0.pointer().wrapping_sub(READ_AHEAD * CELL + 1));
        cells
    }

    #[cold]
    #[inline(never)]
    fn erase_false_flags(&self, cells: u32) {
        for cell in 1..cells.min(LONGEST) as usize {
            // SAFETY: the byte is within the packet, which is ours until its credits go back.
            unsafe {
                let byte = self.0.pointer().sub(cell * CELL + 1);
                if byte.read_volatile() == self.0.flag.next().byte() {
                    memory::note_write(byte, 1);
                    byte.write_volatile(0);
                }
            }
        }
    }
}

/// The accesses by which the two ends keep in step. The loom test has its own.
#[cfg(not(all(test, loom)))]
mod memory {
    use std::sync::atomic::{AtomicU64, Ordering};

    /// # Safety
    /// As for [`AtomicU64::from_ptr`].
    #[inline(always)]
    pub unsafe fn store_word(at: *mut u64, word: u64, ordering: Ordering) {
        // SAFETY: the caller's contract.
        unsafe { AtomicU64::from_ptr(at) }.store(word, ordering);
    }

    /// # Safety
    /// The same.
    #[inline(always)]
    pub unsafe fn load_word(at: *mut u64, ordering: Ordering) -> u64 {
        // SAFETY: the caller's contract.
        unsafe { AtomicU64::from_ptr(at) }.load(ordering)
    }

    #[inline(always)]
    pub fn note_write(_: *mut u8, _: usize) {}

    #[inline(always)]
    pub fn note_read(_: *mut u8, _: usize) {}
}

#[cfg(all(test, loom))]
#[path = "ring_loom.rs"]
mod loom_model;

#[cfg(all(test, not(loom)))]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::transport::wire::SEGMENT;

    proptest! {
        #[test]
        fn no_payload_is_taken_for_a_flag_in_a_later_lap(
            packets in prop::collection::vec((0..=SEGMENT, 0..8u32, any::<bool>()), 200),
        ) {
            let (cells, len) = dimensions(0);
            let mut ring = vec![0u64; len / 8];
            let start = ring.as_mut_ptr().cast::<u8>();
            let mut writer = Writer::new(start.expose_provenance() as u64, cells);
            // SAFETY: the ring outlives both ends.
            let mut reader = unsafe { Reader::new(start, cells) };
            for (len, shift, first_flag) in packets {
                let flag = if first_flag { Flag::FIRST } else { Flag::FIRST.next() };
                let payload = vec![flag.byte(); len >> shift];
                let packet = Outgoing::eager(7, None, &payload);
                prop_assert!(reader.peek().is_none());
                // SAFETY: as above.
                unsafe { writer.store(&packet, packet.word().stamped(Word(0), writer.flag())) };
                let (packet, mut got) = (reader.peek().unwrap().unwrap(), Vec::new());
                prop_assert!(packet.append_to(&mut got) && got == payload);
                writer.regain(reader.advance(&packet)).unwrap();
            }
        }
    }
}
