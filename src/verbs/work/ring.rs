//! The table of requests in flight, shared by a work queue and the completion queues that serve it.
//!
//! A request's `wr_id` is the address of its slot. A slot belongs to the posting side while its
//! tag is [`Tag::FREE`], and to the polling side otherwise. Each hands it over with a release
//! store, so the two may be different threads and neither locks.
#![allow(unsafe_code)]

use std::{
    cell::UnsafeCell,
    mem::ManuallyDrop,
    ops::BitOr,
    ptr::{self, NonNull},
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicU32, Ordering},
    },
};

use parking_lot::Mutex;

use super::Operation;
use crate::{
    Result,
    verbs::{
        Buffers,
        raw::{Access, AddressHandle, Block, Domain, Pages, RecvWr, SendWr, Sge},
    },
};

/// What a slot holds. The common cases are bare operations, which one comparison finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd)]
pub struct Tag(u32);

impl Tag {
    pub const FREE: Self = Self(0);
    pub const SEND: Self = Self(1);
    pub const WRITE: Self = Self(2);
    pub const RECEIVE: Self = Self(3);
    pub const READ: Self = Self(4);
    pub const COMPARE_SWAP: Self = Self(5);
    pub const FETCH_ADD: Self = Self(6);
    /// An unsignalled request that has been reported. The next signalled one frees its slot.
    pub const REPORTED: Self = Self(7);
    pub const BIND: Self = Self(8);
    pub const INVALIDATE: Self = Self(9);
    const OPERATION: u32 = 15;

    pub const NONE: Self = Self(0);
    /// The device reports it only if it fails.
    pub const UNSIGNALLED: Self = Self(1 << 4);
    /// The caller hears of it only if it fails.
    pub const SILENT: Self = Self(1 << 5);
    /// It may hold several buffers, or how much it brought to each takes working out.
    pub const SCATTERED: Self = Self(1 << 6);
    /// A receive whose first segment takes the datagram's header.
    pub const DATAGRAM: Self = Self(1 << 7);
    /// The first request of its send queue.
    pub const FIRST: Self = Self(1 << 8);
    /// The slot has [`Holds`] to give up.
    pub const HOLDS: Self = Self(1 << 9);
    const RUN_SHIFT: u32 = 10;

    #[inline(always)]
    pub fn has(self, flag: Self) -> bool {
        self.0 & flag.0 != 0
    }

    /// Of a slot in flight.
    #[inline(always)]
    pub fn is_plain_send_or_write(self) -> bool {
        self.0 <= Self::WRITE.0
    }

    /// Whether it is a read or an atomic into one segment, with nothing else to do.
    #[inline(always)]
    pub fn is_plain_fetch(self) -> bool {
        (Self::READ.0..=Self::FETCH_ADD.0).contains(&self.0)
    }

    /// What it would be if it were signalled, and followed no run.
    #[inline(always)]
    pub fn out_of_run(self) -> Self {
        Self(self.0 & ((1 << Self::RUN_SHIFT) - 1) & !Self::UNSIGNALLED.0)
    }

    /// Whether the slot holds a request, and with it the request's buffers.
    pub fn is_in_flight(self) -> bool {
        self != Self::FREE && self != Self::REPORTED
    }

    #[inline(always)]
    pub fn operation(self) -> Operation {
        match Self(self.0 & Self::OPERATION) {
            Self::SEND => Operation::Send,
            Self::WRITE => Operation::Write,
            Self::READ => Operation::Read,
            Self::COMPARE_SWAP => Operation::CompareSwap,
            Self::FETCH_ADD => Operation::FetchAdd,
            Self::BIND => Operation::Bind,
            Self::INVALIDATE => Operation::Invalidate,
            _ => Operation::Receive,
        }
    }

    /// How many unsignalled requests came just before this one.
    #[inline(always)]
    pub fn run(self) -> u32 {
        self.0 >> Self::RUN_SHIFT
    }

    /// The least carry of a request that follows a run of `count`.
    #[inline(always)]
    pub fn after_run(count: u32) -> Self {
        Self(count << Self::RUN_SHIFT)
    }

    /// What this tag took from the one before.
    pub fn carried(self) -> Self {
        Self(self.run() << Self::RUN_SHIFT | self.0 & Self::FIRST.0)
    }
}

impl BitOr for Tag {
    type Output = Self;

    #[inline(always)]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Both kinds start with `wr_id`, `next`, `sg_list` and `num_sge`.
#[repr(C)]
pub union WorkRequest {
    pub(super) send: SendWr,
    pub(super) receive: RecvWr,
}

/// The part of a slot that belongs to one side at a time.
#[repr(C)]
#[expect(missing_debug_implementations, reason = "it is not exported")]
pub struct Entry {
    /// Built once; a post changes only what differs.
    pub(super) request: WorkRequest,
    pub(super) id: u64,
    /// Owned only while the tag says that a request is in flight, or a batch has staged one.
    pub(super) buffers: ManuallyDrop<Buffers>,
    /// The slot's own gather or scatter list.
    pub(super) segments: *mut Sge,
    /// The last address handle used here, kept so that repeated sends touch no reference count.
    pub(super) handle: Option<Arc<dyn AddressHandle>>,
    /// The tag that a batch will publish.
    pub(super) staged: Tag,
}

/// A share in memory that a request uses and does not own.
pub(in crate::verbs) type Hold = Arc<dyn Send + Sync>;

/// Where a request that is being posted leaves its holds.
#[expect(missing_debug_implementations, reason = "it is not exported")]
pub struct Holds<'a> {
    slot: &'a Slot,
    count: usize,
}

impl<'a> Holds<'a> {
    /// # Safety
    /// The slot is the caller's for `'a`.
    #[inline(always)]
    pub(super) unsafe fn of(slot: &'a Slot) -> Self {
        Self { slot, count: 0 }
    }

    #[inline]
    pub(super) fn add(&mut self, hold: Hold) {
        // SAFETY: the slot is ours, and with it its holds.
        drop(unsafe { self.slot.holds()[self.count].get().replace(Some(hold)) });
        self.count += 1;
    }
}

#[repr(C)]
pub(super) struct Slot {
    /// First, so that the slot's address is its request's.
    entry: UnsafeCell<Entry>,
    tag: AtomicU32,
    next: *const Slot,
    ring: *const Ring,
}

impl Slot {
    /// # Safety
    /// `wr_id` is that of a request whose ring outlives `'a`.
    #[inline(always)]
    pub unsafe fn of<'a>(wr_id: u64) -> &'a Self {
        // SAFETY: the caller's contract.
        unsafe { &*ptr::with_exposed_provenance(wr_id as usize) }
    }

    #[inline(always)]
    pub fn wr_id(&self) -> u64 {
        ptr::from_ref(self).expose_provenance() as u64
    }

    #[inline(always)]
    pub fn tag(&self) -> Tag {
        Tag(self.tag.load(Ordering::Acquire))
    }

    /// Hands the slot over. After the polling side has done so, the ring may be freed at once.
    #[inline(always)]
    pub fn set_tag(&self, tag: Tag) {
        self.tag.store(tag.0, Ordering::Release);
    }

    /// For the slot's owner alone to use.
    #[inline(always)]
    pub fn entry(&self) -> *mut Entry {
        self.entry.get()
    }

    #[inline(always)]
    pub fn next(&self) -> &Self {
        // SAFETY: the slots of a ring point to each other, and live equally long.
        unsafe { &*self.next }
    }

    #[inline]
    pub fn ring(&self) -> &Ring {
        // SAFETY: the ring owns the slot, and never moves out of its `Arc`.
        unsafe { &*self.ring }
    }

    /// The slot `count` places before this one.
    ///
    /// # Safety
    /// `count` is at most the ring's depth, as the length of any run is.
    pub unsafe fn before(&self, count: u32) -> &Self {
        let slots = self.ring().slots();
        debug_assert!(count as usize <= slots.len());
        let (first, back) = (slots.as_ptr(), count as usize * size_of::<Self>());
        let (offset, wraps) = (ptr::from_ref(self).addr() - first.addr()).overflowing_sub(back);
        let offset = if wraps { offset.wrapping_add(size_of_val(slots)) } else { offset };
        // SAFETY: it is a whole number of slots, and less than the ring's.
        unsafe { &*first.byte_add(offset) }
    }

    /// Gives up the request's holds, and then hands the slot over as `after`.
    ///
    /// # Safety
    /// The slot is the caller's, and the device has done with its request.
    #[inline]
    pub unsafe fn release(&self, after: Tag) {
        /// The last hold runs a caller's `Drop`, which may panic.
        struct HandOver<'a>(&'a Slot, Tag);

        impl Drop for HandOver<'_> {
            fn drop(&mut self) {
                self.0.set_tag(self.1);
            }
        }

        let _hand_over = HandOver(self, after);
        if self.tag().has(Tag::HOLDS) {
            // SAFETY: the slot is ours, and with it its holds.
            self.holds().iter().map_while(|it| unsafe { it.get().replace(None) }).for_each(drop);
        }
    }

    /// The slot's own `len` registered bytes, with the same `len` for all slots of the ring.
    pub fn staging(&self, domain: &Arc<dyn Domain>, len: u32) -> Result<Sge> {
        let ring = self.ring();
        let block = match ring.staging.get() {
            Some(block) => block,
            None => {
                let all = (ring.slots.len() * len as usize).max(1);
                let block = Block::new(domain, Pages::private(all)?, all, Access::LOCAL_READ)?;
                ring.staging.get_or_init(|| block)
            }
        };
        let addr = block.start().expose_provenance() + self.index() * len as usize;
        Ok(Sge { addr: addr as u64, length: len, lkey: block.lkey })
    }

    #[inline]
    fn holds(&self) -> &[UnsafeCell<Option<Hold>>] {
        let ring = self.ring();
        &ring.holds[self.index() * ring.holds_per_slot..][..ring.holds_per_slot]
    }

    #[inline]
    fn index(&self) -> usize {
        (ptr::from_ref(self).addr() - self.ring().slots.addr().get()) / size_of::<Self>()
    }
}

/// The slots of one work queue. It is dropped only once the device has let go of their buffers.
pub(in crate::verbs) struct Ring {
    slots: NonNull<[Slot]>,
    /// Each slot's gather or scatter list.
    segments: NonNull<[Sge]>,
    /// One place for each segment of each slot.
    holds: Box<[UnsafeCell<Option<Hold>>]>,
    holds_per_slot: usize,
    /// Where inline bytes go that are sent with registered ones.
    staging: OnceLock<Block>,
    /// Where datagram headers land.
    _headers: Option<Block>,
    /// The number of its queue pair; 0 for a shared receive queue.
    pub(super) queue_pair: u32,
    /// Who this is, for error messages.
    label: Mutex<String>,
}

// SAFETY: the pointers are to allocations that the ring owns. An entry, with its segments and
// holds, is used only by the side that the tag names, and all that it holds is `Send`.
unsafe impl Send for Ring {}
// SAFETY: as above.
unsafe impl Sync for Ring {}

impl Ring {
    /// `depth` slots, at least one, each with room for `segments`. If there are `headers`, each
    /// list gets one more segment in front, which names that many bytes of the block.
    pub fn new(
        queue_pair: u32,
        depth: u32,
        segments: u32,
        headers: Option<(Block, u32)>,
    ) -> Arc<Self> {
        let stride = segments as usize + usize::from(headers.is_some());
        let mut lists = vec![Sge::default(); depth as usize * stride].into_boxed_slice();
        if let Some((block, length)) = &headers {
            for (index, list) in (0..).zip(lists.chunks_mut(stride)) {
                let addr = block.start().expose_provenance() as u64 + index * u64::from(*length);
                list[0] = Sge { addr, length: *length, lkey: block.lkey };
            }
        }
        let holds_per_slot = segments as usize;
        let segments = NonNull::from(Box::leak(lists));
        Arc::new_cyclic(|ring| Self {
            slots: link_slots(ring, depth, segments.cast().as_ptr(), stride),
            segments,
            holds: (0..depth as usize * holds_per_slot).map(|_| UnsafeCell::new(None)).collect(),
            holds_per_slot,
            staging: OnceLock::new(),
            _headers: headers.map(|(block, _)| block),
            queue_pair,
            label: Mutex::default(),
        })
    }

    pub fn depth(&self) -> u32 {
        self.slots.len() as u32
    }

    pub fn label(&self) -> String {
        self.label.lock().clone()
    }

    pub fn set_label(&self, label: String) {
        *self.label.lock() = label;
    }

    /// Whether every request has been reported.
    pub fn is_idle(&self) -> bool {
        self.slots().iter().all(|slot| !slot.tag().is_in_flight())
    }

    #[inline]
    fn slots(&self) -> &[Slot] {
        // SAFETY: the ring owns the slots, and what changes in them is in cells.
        unsafe { self.slots.as_ref() }
    }
}

fn link_slots(ring: &Weak<Ring>, depth: u32, lists: *mut Sge, stride: usize) -> NonNull<[Slot]> {
    let first = Box::into_raw(Box::<[Slot]>::new_uninit_slice(depth as usize)).cast::<Slot>();
    for index in 0..depth {
        let place = first.wrapping_add(index as usize);
        let wr_id = place.expose_provenance() as u64;
        let send = SendWr {
            wr_id,
            sg_list: lists.wrapping_add(index as usize * stride),
            ..SendWr::new(0)
        };
        let slot = Slot {
            tag: AtomicU32::new(Tag::FREE.0),
            next: first.wrapping_add(((index + 1) % depth) as usize),
            entry: UnsafeCell::new(Entry {
                id: 0,
                buffers: ManuallyDrop::default(),
                request: WorkRequest { send },
                segments: send.sg_list,
                handle: None,
                staged: Tag::NONE,
            }),
            ring: ring.as_ptr(),
        };
        // SAFETY: the allocation has `depth` places.
        unsafe { place.write(slot) };
    }
    NonNull::slice_from_raw_parts(NonNull::new(first).expect("a box is not null"), depth as usize)
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: both came from boxes, fully initialised, and this is their last use.
        let (slots, _segments) =
            unsafe { (Box::from_raw(self.slots.as_ptr()), Box::from_raw(self.segments.as_ptr())) };
        for slot in slots {
            if slot.tag().is_in_flight() {
                drop(ManuallyDrop::into_inner(slot.entry.into_inner().buffers));
            }
        }
    }
}

/// A ring and one of its slots.
#[derive(Clone)]
pub(in crate::verbs) struct Position {
    slot: NonNull<Slot>,
    ring: Arc<Ring>,
}

// SAFETY: it is a shared reference into a `Ring`, which is `Sync`.
unsafe impl Send for Position {}
// SAFETY: as above.
unsafe impl Sync for Position {}

impl Position {
    pub fn start_of(ring: Arc<Ring>) -> Self {
        Self { slot: NonNull::from(&ring.slots()[0]), ring }
    }

    pub fn ring(&self) -> &Arc<Ring> {
        &self.ring
    }

    #[inline(always)]
    pub(super) fn slot(&self) -> &Slot {
        // SAFETY: the slot is one of `self.ring`'s.
        unsafe { self.slot.as_ref() }
    }

    #[inline(always)]
    pub(super) fn advance(&mut self) {
        self.slot = self.slot().next().into();
    }

    /// As [`Position::advance`], for a caller that has the slot's successor at hand.
    ///
    /// # Safety
    /// `slot` is one of this ring's.
    #[inline(always)]
    pub(super) unsafe fn move_to(&mut self, slot: NonNull<Slot>) {
        self.slot = slot;
    }
}
