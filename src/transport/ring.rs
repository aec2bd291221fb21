//! The eager ring: the sender RDMA-writes a packet, and the receiver polls its last byte.
//!
//! Slots have one size, and a packet ends where its slot ends. So a flag's place depends on
//! nothing that arrives, no payload ever lies there, and a packet is one write that never wraps.
//! The flag alternates from lap to lap, so the receiver never writes to the ring.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

use super::wire::{
    Flag, Header, Incoming, Outgoing, PACKET_ROOM, RemoteMemory, SEGMENT, Signal, Violation,
};
use crate::{
    Result,
    verbs::{
        Device,
        raw::{
            Access, Block, Mapped, Pages, QueuePair, RdmaTarget, copy, order_device_loads,
            prefetch, publish,
        },
    },
};

/// How a flag is read, so that the payload is read after it.
pub(super) const FLAG_ORDERING: Ordering = Ordering::Acquire;

/// Slots lie too far apart for the processor to guess the next. Fetching this many ahead lets a
/// receiver that is behind wait for several at once, which doubles its rate.
const PREFETCH_DISTANCE: usize = 3;

/// The same for a sender that stores its packets itself.
const WRITE_AHEAD: u64 = 2;

/// The next slot, and the flag that it carries in this lap.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cursor {
    /// The address just past the slot.
    pub end: u64,
    pub flag: Flag,
    first_end: u64,
    last_end: u64,
}

impl Cursor {
    pub fn new(start: u64, slots: u8) -> Self {
        let end_of = |slot: u8| start.wrapping_add(u64::from(slot) * PACKET_ROOM as u64);
        Self { end: end_of(1), flag: Flag::FIRST, first_end: end_of(1), last_end: end_of(slots) }
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        if self.end == self.last_end {
            self.end = self.first_end;
            self.flag = self.flag.next();
        } else {
            self.end = self.end.wrapping_add(PACKET_ROOM as u64);
        }
    }
}

/// The sender's side of a peer's ring.
pub(super) struct RingWriter {
    pub cursor: Cursor,
    pub rkey: u32,
    /// Slots that the receiver has emptied.
    pub credits: u8,
    pub slots: u8,
    /// False without a ring, and while it is suspended.
    active: bool,
    /// The longest payload that goes inline whatever its header, or 0 unless active. One comparison
    /// then decides on the fast path.
    inline_payload: usize,
    /// All slots, aligned, where the device lets the processor store packets itself.
    mapped: Option<Mapped>,
}

impl RingWriter {
    pub fn none() -> Self {
        Self {
            cursor: Cursor::new(0, 0),
            rkey: 0,
            credits: 0,
            slots: 0,
            active: false,
            inline_payload: 0,
            mapped: None,
        }
    }

    pub fn offered(ring: RemoteMemory, slots: u64) -> Result<Self, Violation> {
        let slots = u8::try_from(slots).ok().filter(|slots| (2..=128).contains(slots));
        let slots = slots.ok_or("a ring with an impossible number of slots")?;
        let cursor = Cursor::new(ring.addr, slots);
        Ok(Self { cursor, rkey: ring.rkey, credits: slots, slots, ..Self::none() })
    }

    /// Maps the ring, if the device of `qp` can.
    pub fn map(&mut self, qp: &dyn QueuePair) {
        let start = self.cursor.first_end.wrapping_sub(PACKET_ROOM as u64);
        let len = u64::from(self.slots) * PACKET_ROOM as u64;
        let mapped = qp.map_for_writes(RdmaTarget { remote_addr: start, rkey: self.rkey });
        self.mapped = mapped.filter(|mapped| {
            mapped.covers(start, len) && mapped.locate(start).cast::<u64>().is_aligned()
        });
    }

    /// Starts or resumes writing, on a queue pair that takes `inline` bytes inline.
    pub fn activate(&mut self, inline: usize) {
        if self.mapped.is_none() {
            self.inline_payload = inline.saturating_sub(size_of::<Header>()).min(SEGMENT);
        }
        self.active = true;
    }

    /// Returns whether it was active.
    pub fn suspend(&mut self) -> bool {
        self.inline_payload = 0;
        std::mem::take(&mut self.active)
    }

    #[inline]
    pub fn is_active(&self) -> bool {
        self.active
    }

    /// Whether a payload of `len` bytes, not 0, can be written inline now.
    #[inline(always)]
    pub fn takes_inline(&self, len: usize) -> bool {
        len.wrapping_sub(1) < self.inline_payload && self.credits != 0
    }

    /// Whether the next packet can be stored now.
    #[inline(always)]
    pub fn takes_stores(&self) -> bool {
        let Some(mapped) = &self.mapped else { return false };
        self.active && self.credits != 0 && mapped.is_live()
    }

    /// Asks for the cache line of a slot that is soon to be stored to, `ahead` of the next.
    #[inline(always)]
    pub fn prefetch(&self, ahead: u64) {
        if let Some(mapped) = &self.mapped {
            mapped
                .prefetch(self.cursor.end.wrapping_add(ahead * PACKET_ROOM as u64).wrapping_sub(1));
        }
    }

    /// Stores a stamped packet in the next slot, if [`RingWriter::takes_stores`].
    #[inline(always)]
    pub fn store(&mut self, packet: &Outgoing<'_>) {
        let Some(mapped) = &self.mapped else { return };
        let (end, payload) = (mapped.locate(self.cursor.end), packet.payload);
        assert!(payload.len() <= SEGMENT);
        // SAFETY: `map` checked that every slot is mapped and aligned, and a packet fits a slot.
        unsafe {
            let field = |back: usize| AtomicU64::from_ptr(end.cast::<u64>().sub(back));
            publish(
                #[inline(always)]
                || {
                    let start = end.sub(packet.word.header_len() + payload.len());
                    copy(payload.as_ptr(), start, payload.len());
                    if packet.word.has_data() {
                        field(3).store(packet.data.to_le(), Ordering::Relaxed);
                    }
                    field(2).store(packet.tag.to_le(), Ordering::Relaxed);
                },
                #[inline(always)]
                |ordering| field(1).store(packet.word.0.to_le(), ordering),
            );
        }
        // Owning the slots ahead keeps stores from queueing up.
        self.prefetch(WRITE_AHEAD);
        self.claim(0);
    }

    pub fn exists(&self) -> bool {
        self.slots != 0
    }

    /// Takes the next slot, and returns where a packet of `len` bytes starts in it.
    #[inline(always)]
    pub fn claim(&mut self, len: usize) -> u64 {
        let start = self.cursor.end.wrapping_sub(len as u64);
        self.credits -= 1;
        self.cursor.advance();
        start
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RingState {
    Active,
    /// The sender was asked to stop, and may write until it confirms.
    Suspending,
    Suspended,
    /// The sender could not take it, and may be offered it again.
    Declined,
}

impl RingState {
    pub fn is_written(self) -> bool {
        matches!(self, Self::Active | Self::Suspending)
    }
}

/// The receiver's side. Its key covers this ring alone, and dies before the memory does.
pub(super) struct RingReader {
    cursor: Cursor,
    block: Block,
    pub slots: u8,
    pub state: RingState,
}

impl RingReader {
    pub fn new(device: &Device, slots: u8) -> Result<Self> {
        let len = usize::from(slots) * PACKET_ROOM;
        // Never with relaxed ordering, which would let the flag overtake the payload.
        let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
        let on_shm = device.attributes().host_id.is_some();
        let pages = if on_shm { Pages::shareable(len) } else { Pages::private(len) }?;
        let block = Block::new(device.domain(), pages, len, access)?;
        let cursor = Cursor::new(block.start().expose_provenance() as u64, slots);
        Ok(Self { cursor, block, slots, state: RingState::Active })
    }

    pub fn offer(&self) -> Signal {
        let ring = RemoteMemory { addr: self.block.start() as u64, rkey: self.block.rkey };
        Signal::RingOffer { ring, slots: self.slots.into() }
    }

    #[inline(always)]
    fn slot_end(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.cursor.end as usize)
    }

    /// Whether the next packet has arrived whole.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        // SAFETY: the cursor stays within the block, whose flags nothing here accesses otherwise.
        let flag = unsafe { AtomicU8::from_ptr(self.slot_end().sub(1)) };
        flag.load(FLAG_ORDERING) == self.cursor.flag.byte()
    }

    /// The next packet, if it has arrived whole.
    ///
    /// # Safety
    /// The packet's payload is not read once the ring is dropped.
    #[inline(always)]
    pub unsafe fn peek<'a>(&self) -> Option<Result<Incoming<'a>, Violation>> {
        if !self.is_ready() {
            return None;
        }
        order_device_loads();
        // SAFETY: the slot lies within the block, which the caller keeps.
        Some(unsafe { Incoming::ending_at(self.slot_end(), PACKET_ROOM) })
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        self.cursor.advance();
    }

    /// For a receiver that is behind. One that is not would take lines that the sender is about to write.
    #[inline(always)]
    pub fn look_ahead(&self) {
        prefetch(self.slot_end().wrapping_add(PREFETCH_DISTANCE * PACKET_ROOM - 1));
    }

    /// Fetches the next slot's header while this one's long payload is copied.
    #[inline(always)]
    pub fn look_at_next(&self) {
        prefetch(self.slot_end().wrapping_add(PACKET_ROOM - 1));
    }
}

#[cfg(all(test, loom))]
mod loom_model {
    use loom::{
        cell::UnsafeCell,
        sync::{Arc, atomic::AtomicU8},
        thread,
    };

    use super::*;
    use crate::transport::credits::Credits;

    const SLOTS: u8 = 2;

    #[derive(Default)]
    struct Slot {
        payload: UnsafeCell<u8>,
        flag: AtomicU8,
    }

    fn index(cursor: &Cursor) -> usize {
        cursor.end as usize / PACKET_ROOM - 1
    }

    /// Three packets through two slots, so that one slot is reused. Credits come back the way they
    /// do in a ping-pong: published by a ring write in the other direction.
    #[test]
    fn a_payload_is_read_after_it_is_written_and_before_it_is_overwritten() {
        loom::model(|| {
            let shared = Arc::new((<[Slot; SLOTS as usize]>::default(), AtomicU8::new(0)));
            let sender = thread::spawn({
                let shared = shared.clone();
                move || {
                    let (ring, returned) = &*shared;
                    let mut writer =
                        RingWriter::offered(RemoteMemory::default(), SLOTS.into()).unwrap();
                    for packet in 1..=3 {
                        while writer.credits == 0 {
                            writer.credits = returned.load(FLAG_ORDERING);
                            thread::yield_now();
                        }
                        let (slot, flag) =
                            (&ring[index(&writer.cursor)], writer.cursor.flag.byte());
                        writer.claim(2);
                        publish(
                            // SAFETY: loom checks that no other access races with this one.
                            || slot.payload.with_mut(|payload| unsafe { *payload = packet }),
                            |ordering| slot.flag.store(flag, ordering),
                        );
                    }
                }
            });
            let (ring, returned) = &*shared;
            let (mut cursor, mut credits) = (Cursor::new(0, SLOTS), Credits::new(0, 0));
            for packet in 1..=3 {
                let slot = &ring[index(&cursor)];
                while slot.flag.load(FLAG_ORDERING) != cursor.flag.byte() {
                    thread::yield_now();
                }
                // SAFETY: as above.
                assert_eq!(slot.payload.with(|payload| unsafe { *payload }), packet);
                cursor.advance();
                credits.free_slot();
                publish(|| (), |ordering| returned.store(credits.ring_owed, ordering));
            }
            sender.join().unwrap();
        });
    }
}
