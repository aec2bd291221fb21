//! Receive queues. A WQE is a list of pointers, and there is no doorbell: the adapter reads a
//! record of how many were ever posted.
//!
//! A queue pair's own WQEs are a ring. A shared queue's complete in any order, so each begins with
//! a link to the next, and those that are free form a list. Its last is never posted.

use std::sync::{
    Arc,
    atomic::{AtomicPtr, AtomicU16, AtomicU64, Ordering::Relaxed},
};

use parking_lot::Mutex;

use super::{
    barrier,
    driver::check_layout,
    segment::{SEGMENT, Segment, pointer},
};
use crate::{
    Result,
    provider::{SharedRecvQueue, work::Sge},
    sys::mlx5::{mlx5dv_qp, mlx5dv_srq},
};

/// Two pointers, or a link and one.
const STRIDE: usize = 2 * SEGMENT;
const END_OF_LIST: Sge = Sge { addr: 0, length: 0, lkey: 0x100 };

pub(crate) struct RecvQueue {
    start: *mut u8,
    record: *mut u32,
    /// By WQE. Their number is a power of two.
    ids: Box<[AtomicU64]>,
    mask: usize,
    /// The next WQE to post, and the count of those that were.
    posting: Mutex<(u16, u16)>,
    /// The poller's: the link of a list's last free WQE, and the next WQE to complete of a ring.
    tail: AtomicPtr<u16>,
    oldest: AtomicU16,
    shared: Option<Arc<dyn SharedRecvQueue>>,
}

// SAFETY: the pointers are to the queue's memory, which belongs to no thread.
unsafe impl Send for RecvQueue {}
// SAFETY: posters take the lock, and the poller writes only the link of a WQE that they leave alone.
unsafe impl Sync for RecvQueue {}

impl RecvQueue {
    fn new(start: *mut u8, record: *mut u32, count: u32, stride: u32) -> Result<Self> {
        check_layout(
            stride as usize == STRIDE && count.is_power_of_two() && count <= 1 << 15,
            format_args!("a receive queue of {count} entries of {stride} bytes"),
        )?;
        let ids = (0..count).map(|_| AtomicU64::new(0)).collect();
        let (mask, (posting, tail, oldest)) = (count as usize - 1, Default::default());
        Ok(Self { start, record, ids, mask, posting, tail, oldest, shared: None })
    }

    pub(super) fn ring(layout: &mlx5dv_qp) -> Result<Self> {
        Self::new(layout.rq.buf, layout.dbrec, layout.rq.wqe_cnt, layout.rq.stride)
    }

    pub(super) fn list(layout: &mlx5dv_srq, srq: Arc<dyn SharedRecvQueue>) -> Result<Self> {
        let mlx5dv_srq { buf, dbrec, stride, head, tail, .. } = *layout;
        let queue = Self::new(buf, dbrec, tail.wrapping_add(1), stride)?;
        // SAFETY: the WQEs up to the tail are the queue's.
        let is_linked = |at| unsafe { queue.link(at).read() } == (at + 1).to_be();
        check_layout(
            head == 0 && (0..tail as u16).all(is_linked),
            format_args!("a shared receive queue that is not linked from {head} to {tail} in turn"),
        )?;
        Ok(Self { tail: queue.link(tail as u16).into(), shared: Some(srq), ..queue })
    }

    #[inline(always)]
    fn index(&self, wqe: u16) -> usize {
        usize::from(wqe) & self.mask
    }

    #[inline(always)]
    fn wqe(&self, wqe: u16) -> *mut Segment {
        self.start.wrapping_add(self.index(wqe) * STRIDE).cast()
    }

    #[inline(always)]
    fn link(&self, wqe: u16) -> *mut u16 {
        self.wqe(wqe).cast::<u16>().wrapping_add(1)
    }

    #[inline(always)]
    pub(super) fn id(&self, wqe: u16) -> &AtomicU64 {
        // SAFETY: the index is masked, and there is at least one id.
        unsafe { self.ids.get_unchecked(self.index(wqe)) }
    }

    /// Posts each id with its buffer, which on a queue pair's own queue may go on in a second
    /// element. Any thread may call it.
    ///
    /// # Safety
    /// The queue is alive. Counting these, no more receives than its depth have had no completion.
    /// A buffer has 32 bytes or more, which even a shorter message may overwrite, and is left to the
    /// device until its completion.
    #[inline(always)]
    pub unsafe fn post(&self, receives: impl Iterator<Item = (u64, Sge)>, second: Option<Sge>) {
        let mut posting = self.posting.lock();
        let (mut head, mut count) = *posting;
        // SAFETY: by the caller's contract the WQEs are free, and a list does not run out.
        unsafe {
            for (id, buffer) in receives {
                self.id(head).store(id, Relaxed);
                if self.shared.is_some() {
                    self.wqe(head).add(1).write(pointer(buffer));
                    head = u16::from_be(self.link(head).read());
                } else {
                    self.wqe(head).write(pointer(buffer));
                    self.wqe(head).add(1).write(pointer(second.unwrap_or(END_OF_LIST)));
                    head = head.wrapping_add(1);
                }
                count = count.wrapping_add(1);
            }
            barrier::before_record();
            self.record.write_volatile(u32::from(count).to_be());
        }
        *posting = (head, count);
    }

    /// Starts a ring over, as the adapter and libmlx5 do when its queue pair is reset.
    pub(super) fn rewind(&self) {
        *self.posting.lock() = (0, 0);
        self.oldest.store(0, Relaxed);
    }

    /// The id of the ring's receive that has just completed.
    pub(super) fn complete_next(&self) -> u64 {
        let wqe = self.oldest.load(Relaxed);
        self.oldest.store(wqe.wrapping_add(1), Relaxed);
        self.id(wqe).load(Relaxed)
    }

    /// # Safety
    /// The WQE is the list's, and has just completed.
    #[inline(always)]
    pub(super) unsafe fn buffer(&self, wqe: u16) -> *mut u8 {
        // SAFETY: the queue lives as long as `self`, and nobody posts to this WQE yet.
        let address = u64::from_be(unsafe { self.wqe(wqe).add(1).read()[1] });
        std::ptr::with_exposed_provenance_mut(address as usize)
    }

    /// Frees a WQE of the list. A short message comes in its completion entry,
    /// and is put into the buffer here.
    ///
    /// # Safety
    /// The WQE has just completed. `scattered` points to 32 bytes.
    #[inline(always)]
    pub(super) unsafe fn complete(&self, wqe: u16, scattered: Option<*const u8>) {
        let link = self.link(wqe);
        // SAFETY: the queue lives as long as `self`, and by the contract of `post` the buffer has
        // room. The tail is not posted, so the adapter does not read its link.
        unsafe {
            self.tail.load(Relaxed).write(wqe.to_be());
            if let Some(bytes) = scattered {
                bytes.copy_to_nonoverlapping(self.buffer(wqe), 32);
            }
        }
        self.tail.store(link, Relaxed);
    }
}
