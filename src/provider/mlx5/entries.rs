//! A completion queue's memory: a ring of 64-byte entries (CQEs), whose owner bit flips with each lap.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use super::driver::check_layout;
use crate::{Result, provider, sys::mlx5::mlx5dv_cq};

/// The records and the arming doorbell have 24 bits for a count of entries.
pub(super) const COUNT_MASK: u32 = 0xff_ffff;

/// The bits of [`Entry::kind_and_owner`].
pub(super) const OWNER: u8 = 0x01;
pub(super) const SCATTERED: u8 = 0x04;
pub(super) const FORMAT: u8 = 0x0c;
pub(super) const KIND: u8 = 0xf0;

pub(super) mod kind {
    pub const SENT: u8 = 0x00;
    pub const WRITTEN_WITH_IMM: u8 = 0x10;
    pub const RECEIVED: u8 = 0x20;
    pub const RECEIVED_WITH_IMM: u8 = 0x30;
    /// No endpoint sends one, but a peer that does must cost only its own connection.
    pub const RECEIVED_WITH_INVALIDATE: u8 = 0x40;
    pub const SEND_FAILED: u8 = 0xd0;
    pub const RECEIVE_FAILED: u8 = 0xe0;
    pub const INVALID: u8 = 0xf0;
}

/// Its fields are big-endian. A scattered message lies over the first 32 bytes.
#[repr(C, align(64))]
pub(super) struct Entry {
    _unused: [u8; 17],
    pub path_bits: u8,
    _vlan: [u8; 4],
    pub source_lid: u16,
    pub grh_level_and_source: u32,
    _offloads: u32,
    _user_index: u32,
    pub immediate: u32,
    _tag_matching: u32,
    pub len: u32,
    _timestamp: [u8; 6],
    pub vendor_syndrome: u8,
    pub syndrome: u8,
    pub code_and_number: u32,
    pub wqe: u16,
    _signature: u8,
    pub kind_and_owner: u8,
}

const _: () = assert!(std::mem::offset_of!(Entry, kind_and_owner) == 63);

/// The queue's memory, which a thread that adds a queue pair looks at too.
pub(super) struct Entries {
    pub start: *mut Entry,
    pub count: u64,
    /// The consumer's record, and then the record of arming.
    pub records: *mut u32,
    pub uar: *mut u8,
    pub number: u32,
    pub consumed: AtomicU64,
    _queue: Arc<dyn provider::CompletionQueue>,
}

// SAFETY: the pointers are to the memory of the queue, which it keeps alive.
unsafe impl Send for Entries {}
// SAFETY: only the one `CompletionQueue` writes through them.
unsafe impl Sync for Entries {}

impl Entries {
    pub fn new(layout: mlx5dv_cq, queue: Arc<dyn provider::CompletionQueue>) -> Result<Self> {
        let mlx5dv_cq { buf, dbrec, cqe_cnt, cqe_size, cq_uar, cqn, .. } = layout;
        let start = buf.cast::<Entry>();
        check_layout(
            cqe_size as usize == size_of::<Entry>()
                && cqe_cnt.is_power_of_two()
                && cqe_cnt <= COUNT_MASK
                && start.is_aligned()
                && !cq_uar.is_null(),
            format_args!("a completion queue of {cqe_cnt} entries of {cqe_size} bytes"),
        )?;
        for at in 0..cqe_cnt as usize {
            // As if of the lap before the first, so that the owner bit alone tells a new entry.
            // SAFETY: the entry is the queue's, to which nothing reports yet.
            unsafe { (*start.add(at)).kind_and_owner = kind::INVALID | OWNER };
        }
        let (count, consumed) = (cqe_cnt.into(), 0.into());
        Ok(Self { start, count, records: dbrec, uar: cq_uar, number: cqn, consumed, _queue: queue })
    }

    /// Where entry number `entry` is, and the owner bit that it has once it is written.
    #[inline(always)]
    pub fn locate(&self, entry: u64) -> (*const Entry, u8) {
        let at = (entry & (self.count - 1)) as usize;
        (self.start.wrapping_add(at), u8::from(entry & self.count != 0))
    }

    /// A number above that of every entry that is written and not consumed, and of no later one.
    pub fn written(&self) -> u64 {
        let is_written = |&entry: &u64| {
            let (entry, owner) = self.locate(entry);
            // SAFETY: the entry is the queue's.
            unsafe { (&raw const (*entry).kind_and_owner).read_volatile() & OWNER == owner }
        };
        let mut end = 0;
        // The poller may overtake the search, and the adapter then reuse the entries.
        loop {
            let start = self.consumed.load(Relaxed).max(end);
            end = start + (start..start + self.count).take_while(is_written).count() as u64;
            if self.consumed.load(Relaxed) <= end {
                return end;
            }
        }
    }
}
