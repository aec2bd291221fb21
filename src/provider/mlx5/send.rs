//! Send queues: work requests (WQEs) and doorbells.
//!
//! A queue is a ring of 64-byte blocks. A WQE starts a block, is made of 16-byte segments with
//! big-endian fields, and may wrap round the ring's end.

use std::{
    ffi::c_int,
    ptr, slice,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use super::{
    barrier,
    direct::Direct,
    driver::{check_layout, describe},
    ledger::Ledger,
    register::HALF,
    segment::{SEGMENT, Segment, pointer},
    window,
};
use crate::{
    Result,
    provider::{
        QueuePair,
        work::{RdmaTarget, SendWr, Sge, opcode, send_flag},
    },
    sys::mlx5::{mlx5dv_ah, mlx5dv_qp},
};

const BLOCK: usize = 64;
const BLOCK_SEGMENTS: usize = BLOCK / SEGMENT;
/// The count is a field of six bits.
const MOST_SEGMENTS: usize = 63;
/// The length in front of inline data.
const INLINE_HEADER: usize = 4;
/// The most inline bytes of a write that goes through the register whole.
pub(crate) const LONGEST_SHORT: usize = HALF - 2 * SEGMENT - INLINE_HEADER;
const IS_INLINE: u32 = 1 << 31;
const FULL_ADDRESS: u32 = 1 << 31;

/// A WQE's opcodes, which its completion entry repeats.
pub(super) mod code {
    pub const WRITE: u8 = 0x08;
    pub const WRITE_WITH_IMM: u8 = 0x09;
    pub const SEND: u8 = 0x0a;
    pub const SEND_WITH_IMM: u8 = 0x0b;
    pub const READ: u8 = 0x10;
    pub const COMPARE_SWAP: u8 = 0x11;
    pub const FETCH_ADD: u8 = 0x12;
    /// Binds or invalidates a window.
    pub const CHANGE_KEY: u8 = 0x25;
}

mod flag {
    pub const SOLICITED: u8 = 0x02;
    pub const SIGNALLED: u8 = 0x08;
    /// Waits for an earlier change of a key.
    pub const SMALL_FENCE: u8 = 0x20;
    pub const FENCE: u8 = 0x80;
}

#[inline(always)]
fn remote(address: u64, rkey: u32) -> Segment {
    [address.to_be(), (u64::from(rkey) << 32).to_be()]
}

/// The stores must stay whole and in order, which `memcpy` does not promise. They take a segment
/// each, as UCX's do; libmlx5's take half of one.
///
/// # Safety
/// Both point to a block.
#[inline(always)]
unsafe fn copy_block(from: *const u64, to: *mut u64) {
    #[cfg(target_arch = "x86_64")]
    type Unit = std::arch::x86_64::__m128i;
    #[cfg(not(target_arch = "x86_64"))]
    type Unit = u64;
    for at in 0..BLOCK / size_of::<Unit>() {
        // SAFETY: the caller's contract.
        unsafe { to.cast::<Unit>().add(at).write_volatile(from.cast::<Unit>().add(at).read()) };
    }
}

/// What an [`Inline`] request does with its bytes.
#[derive(Clone, Copy)]
pub(crate) enum Operation {
    Write(RdmaTarget),
    /// With this immediate, in host order.
    Send(u32),
}

/// A request of an RC queue pair that carries its bytes.
#[derive(Clone, Copy)]
pub(crate) struct Inline {
    pub operation: Operation,
    pub len: usize,
    pub is_signalled: bool,
}

impl Inline {
    /// The bytes of its WQE that come before its own.
    #[inline(always)]
    fn headers(&self) -> usize {
        let segments = if matches!(self.operation, Operation::Write(_)) { 2 } else { 1 };
        segments * SEGMENT + INLINE_HEADER
    }

    /// Its WQE's segments or blocks.
    #[inline(always)]
    fn size(&self, unit: usize) -> usize {
        (self.len + (self.headers() + unit - 1)) / unit
    }
}

/// A WQE's first word, big-endian.
#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Head {
    _modifier: u8,
    index: u16,
    _code: u8,
    /// The queue pair's, with the count of segments as the low byte.
    number: u32,
}

/// The send side of a queue pair.
///
/// Every call that posts has this contract: the queue pair is alive and in RTS, or failed; no other
/// thread is posting to a send queue of the same [`Direct`]; and counting the new requests, no more
/// than the queue pair's depth are waiting for their own completion or a later one. libmlx5 sized
/// the ring so that as many of the longest fit.
pub(crate) struct SendQueue {
    start: *mut u8,
    /// The next WQE's place, while [short posts](SendQueue::short_posts) are allowed.
    next: *mut u64,
    /// Where the ledger's ids would start if the ring did at address 0.
    ids: *const AtomicU64,
    /// The low half of the record. The other stays 0.
    record: *mut u16,
    direct: Arc<Direct>,
    /// The next WQE's first word if it is a write, but for its size. The index counts blocks.
    head: Head,
    /// The blocks of the ring, less one.
    mask: usize,
    /// How many WQEs wait for the doorbell, and where the last of them starts.
    unrung: u16,
    last: u16,
    /// The flag that the next WQE needs, so that no peer hears of a key before it works.
    fence: u8,
    is_ud: bool,
    most_inline: usize,
    most_elements: usize,
    /// Where inline data is put together if it will wrap.
    spill: Box<[Segment]>,
    ledger: Arc<Ledger>,
}

// SAFETY: the pointers are to the queue pair's memory and the ledger, which belong to no thread.
unsafe impl Send for SendQueue {}

impl SendQueue {
    /// Takes over the sends of a new queue pair of [`Direct::domain`].
    pub fn new(direct: &Arc<Direct>, qp: &dyn QueuePair, is_ud: bool) -> Result<Self> {
        let (layout, direct) = (&describe(direct.driver, qp.send_poster().queue)?, direct.clone());
        let (mlx5dv_qp { sq, bf, .. }, capacity) = (layout, qp.capacity());
        let (most_inline, most_elements) = (capacity.inline as usize, capacity.send_sge as usize);
        let (inline, pointers) = ((INLINE_HEADER + most_inline).div_ceil(SEGMENT), most_elements);
        let data = inline.max(pointers);
        let longest = if is_ud { 4 + data } else { (2 + data).max(1 + window::BIND) };
        let needed = capacity.send_depth as usize * longest.div_ceil(BLOCK_SEGMENTS);
        check_layout(
            sq.stride as usize == BLOCK
                && sq.buf.addr().is_multiple_of(BLOCK)
                && sq.wqe_cnt.is_power_of_two()
                && (needed..=1 << 15).contains(&(sq.wqe_cnt as usize))
                && longest <= MOST_SEGMENTS,
            format_args!(
                "a send queue of {} blocks of {} bytes, for {} requests of {longest} segments",
                sq.wqe_cnt, sq.stride, capacity.send_depth
            ),
        )?;
        // Without BlueFlame, a thread domain gets the register that all threads share.
        check_layout(
            bf.size as usize == HALF
                && bf.reg.addr().is_multiple_of(2 * HALF)
                && direct.register.adopt(bf.reg.cast()),
            format_args!("no BlueFlame register of {HALF} bytes for one thread (size {})", bf.size),
        )?;
        let ledger = direct.ledgers.open(qp.number(), sq.wqe_cnt, direct.entries.written());
        Ok(Self {
            start: sq.buf,
            next: sq.buf.cast(),
            ids: ledger.ids.as_ptr().wrapping_sub(sq.buf.addr() / BLOCK),
            record: layout.dbrec.cast::<u16>().wrapping_add(3),
            direct,
            head: Head {
                index: 0,
                number: (qp.number() << 8).to_be(),
                _modifier: 0,
                _code: code::WRITE,
            },
            mask: sq.wqe_cnt as usize - 1,
            unrung: 0,
            last: 0,
            fence: 0,
            is_ud,
            most_inline,
            most_elements,
            spill: vec![[0; 2]; longest].into(),
            ledger,
        })
    }

    #[inline(always)]
    fn produced(&self) -> u16 {
        u16::from_be(self.head.index)
    }

    #[inline(always)]
    fn produce(&mut self, blocks: usize) {
        self.head.index = self.produced().wrapping_add(blocks as u16).to_be();
    }

    #[inline(always)]
    fn block(&self, index: u16) -> *mut u64 {
        self.start.wrapping_add((usize::from(index) & self.mask) * BLOCK).cast()
    }

    /// Where the next WQE has its segment number `at`.
    fn segment(&self, at: usize) -> *mut Segment {
        let block = self.block(self.produced().wrapping_add((at / BLOCK_SEGMENTS) as u16));
        block.cast::<Segment>().wrapping_add(at % BLOCK_SEGMENTS)
    }

    /// Writes the next WQE's first segment. The immediate is in host order. Stores that overlap take
    /// fewer instructions than putting the words together would.
    ///
    /// # Safety
    /// There is room for it at `to`.
    #[inline(always)]
    unsafe fn write_control(
        &self,
        to: *mut Segment,
        code: u8,
        segments: usize,
        flags: u8,
        immediate: u32,
    ) {
        // SAFETY: the caller's contract.
        unsafe {
            to.cast::<Head>().write(self.head);
            if code != code::WRITE {
                to.byte_add(3).cast::<u8>().write(code);
            }
            to.byte_add(7).cast::<u8>().write(segments as u8);
            to.cast::<u64>()
                .add(1)
                .write((u64::from(flags) << 32).to_be() | u64::from(immediate).to_be());
        }
    }

    /// # Safety
    /// `block` is one of the ring's.
    #[inline(always)]
    unsafe fn note_id(&self, block: *const u64, id: u64) {
        // SAFETY: the ledger has an id for each block, and blocks are aligned.
        unsafe {
            std::hint::assert_unchecked(block.addr().is_multiple_of(BLOCK));
            (*self.ids.wrapping_add(block.addr() / BLOCK)).store(id, Relaxed);
        }
    }

    /// Counts the next WQE as written.
    #[inline(always)]
    fn advance(&mut self, segments: usize) {
        (self.last, self.unrung, self.fence) = (self.produced(), self.unrung + 1, 0);
        self.produce(segments.div_ceil(BLOCK_SEGMENTS));
    }

    /// How many calls of [`SendQueue::post_short`] may come next: none while a WQE waits for the
    /// doorbell or the next needs a fence, and none that could reach past the ring's end.
    pub fn short_posts(&mut self) -> u32 {
        self.next = self.block(self.produced());
        let blocks = self.mask + 1 - (usize::from(self.produced()) & self.mask);
        if self.unrung == 0 && self.fence == 0 { (blocks / (HALF / BLOCK)) as u32 } else { 0 }
    }

    /// Lets `fill` write a request's bytes straight into its WQE, and rings. It calls no function.
    /// The id can wait until the adapter is at work.
    ///
    /// # Safety
    /// As for [`SendQueue::push_inline`]. The queue [allows it](SendQueue::short_posts), and it has
    /// at most [`LONGEST_SHORT`] bytes.
    #[inline(always)]
    pub unsafe fn post_short(
        &mut self,
        request: Inline,
        id: impl FnOnce() -> u64,
        fill: impl FnOnce(*mut u8),
    ) {
        let wqe = self.next;
        debug_assert!(self.short_posts() != 0 && self.next == wqe && request.len <= LONGEST_SHORT);
        // SAFETY: the WQE's blocks are free and side by side, and fit the register's half.
        unsafe {
            if request.len <= BLOCK - request.headers() {
                self.write_wqe(wqe.cast(), request, 0, fill);
                self.ring_whole(wqe, 1);
            } else {
                self.write_wqe(wqe.cast(), request, 0, fill);
                self.ring_whole(wqe, request.size(BLOCK));
            }
            self.note_id(wqe, id());
        }
    }

    /// # Safety
    /// See [`SendQueue`]. The next WQE is written, lies at `wqe` in one piece, and is the only one.
    #[inline(always)]
    unsafe fn ring_whole(&mut self, wqe: *mut u64, blocks: usize) {
        self.next = wqe.wrapping_byte_add(blocks * BLOCK);
        self.produce(blocks);
        // SAFETY: the caller's contract.
        unsafe {
            self.write_record();
            self.direct.register.ring(
                #[inline(always)]
                |half| {
                    copy_block(wqe, half);
                    for at in (BLOCK..HALF).step_by(BLOCK) {
                        if at >= blocks * BLOCK {
                            break;
                        }
                        copy_block(wqe.byte_add(at), half.byte_add(at));
                    }
                },
            );
        }
    }

    /// Lets `fill` write the bytes of a request, which then waits for the next doorbell.
    ///
    /// # Safety
    /// See [`SendQueue`]. The queue pair is RC, `request.len` is from 1 to its inline limit, and
    /// `fill` writes that many bytes.
    #[inline(always)]
    pub unsafe fn push_inline(&mut self, request: Inline, id: u64, fill: impl FnOnce(*mut u8)) {
        let segments = request.size(SEGMENT);
        let wraps = self.would_wrap(segments);
        let wqe = if wraps { self.spill.as_mut_ptr() } else { self.block(self.produced()).cast() };
        // SAFETY: the segments lie side by side, in free blocks or in the spill.
        unsafe {
            self.write_wqe(wqe, request, self.fence, fill);
            self.note_id(self.block(self.produced()), id);
        }
        if wraps {
            std::hint::cold_path();
            // SAFETY: the caller's contract.
            unsafe { self.write_segments(0, &self.spill[..segments]) };
        }
        self.advance(segments);
    }

    /// # Safety
    /// As for [`SendQueue::push_inline`], and there is room for the WQE at `wqe`.
    #[inline(always)]
    unsafe fn write_wqe(
        &self,
        wqe: *mut Segment,
        request: Inline,
        fence: u8,
        fill: impl FnOnce(*mut u8),
    ) {
        debug_assert!(!self.is_ud && (1..=self.most_inline).contains(&request.len));
        let flags = if request.is_signalled { flag::SIGNALLED | fence } else { fence };
        // SAFETY: the caller's contract.
        unsafe {
            let (code, immediate, data) = match request.operation {
                Operation::Write(target) => {
                    wqe.add(1).write(remote(target.remote_addr, target.rkey));
                    (code::WRITE, 0, wqe.add(2).cast::<u32>())
                }
                Operation::Send(immediate) => (code::SEND_WITH_IMM, immediate, wqe.add(1).cast()),
            };
            self.write_control(wqe, code, request.size(SEGMENT), flags, immediate);
            data.write((request.len as u32 + IS_INLINE).to_be());
            fill(data.add(1).cast());
        }
    }

    /// Whether a WQE of that many segments would, if it were the next.
    #[inline(always)]
    pub(super) fn would_wrap(&self, segments: usize) -> bool {
        (usize::from(self.produced()) & self.mask) + (segments - 1) / BLOCK_SEGMENTS > self.mask
    }

    /// Writes the WQE of one request, which then waits for the next doorbell. An error is the
    /// `errno` with which libmlx5 refuses it.
    ///
    /// # Safety
    /// See [`SendQueue`], and [`Poster::post`](crate::provider::work::Poster::post).
    pub unsafe fn push(&mut self, request: &SendWr) -> Result<(), c_int> {
        // SAFETY: the caller's contract.
        let (code, segments, immediate) = unsafe {
            match request.opcode {
                opcode::BIND if !self.is_ud => {
                    let (key, segments) =
                        window::bind(&request.bind, u32::from_be(self.head.number) >> 8)?;
                    (code::CHANGE_KEY, self.write_segments(1, &segments), key)
                }
                opcode::INVALIDATE if !self.is_ud => {
                    let segments = self.write_segments(1, &window::invalidation());
                    (code::CHANGE_KEY, segments, request.imm_data)
                }
                _ => self.write_transfer(request)?,
            }
        };
        let has = |flag| request.send_flags & flag != 0;
        let flags = (u8::from(has(send_flag::SIGNALED)) * flag::SIGNALLED)
            | (u8::from(has(send_flag::SOLICITED)) * flag::SOLICITED)
            | if has(send_flag::FENCE) { flag::FENCE } else { self.fence };
        // SAFETY: by the caller's contract the block is free.
        unsafe {
            self.write_control(self.segment(0), code, segments, flags, immediate);
            self.note_id(self.block(self.produced()), request.wr_id);
        }
        self.advance(segments);
        if code == code::CHANGE_KEY {
            self.fence = flag::SMALL_FENCE;
        }
        Ok(())
    }

    /// Writes the next WQE's segments from number `first` on, and returns the number after them.
    ///
    /// # Safety
    /// See [`SendQueue`]. They end within the longest WQE that the queue pair takes.
    #[inline(always)]
    unsafe fn write_segments(&self, first: usize, segments: &[Segment]) -> usize {
        for (at, segment) in (first..).zip(segments) {
            // SAFETY: by the caller's contract the segment is in a free block.
            unsafe { self.segment(at).write(*segment) };
        }
        first + segments.len()
    }

    /// Writes all but the control segment of a request that moves bytes. Returns its opcode, its
    /// segments and its immediate.
    ///
    /// # Safety
    /// As for [`SendQueue::push`].
    unsafe fn write_transfer(&self, request: &SendWr) -> Result<(u8, usize, u32), c_int> {
        let elements = match usize::try_from(request.num_sge) {
            Ok(0) => &[],
            // SAFETY: the caller's contract.
            Ok(count) if count <= self.most_elements => unsafe {
                slice::from_raw_parts(request.sg_list, count)
            },
            _ => return Err(libc::ENOMEM),
        };
        // SAFETY: the caller's contract. The checks keep the WQE within the longest that may be.
        unsafe {
            let (code, mut segments) = self.write_headers(request, elements)?;
            if request.send_flags & send_flag::INLINE != 0 {
                segments += self.write_inline(segments, elements)?;
            } else {
                // A length of 0 would mean 2 GiB.
                for element in elements.iter().filter(|element| element.length != 0) {
                    self.segment(segments).write(pointer(*element));
                    segments += 1;
                }
            }
            let has_immediate = matches!(code, code::SEND_WITH_IMM | code::WRITE_WITH_IMM);
            Ok((code, segments, if has_immediate { u32::from_be(request.imm_data) } else { 0 }))
        }
    }

    /// Writes what lies between the control segment and the data. Returns the opcode, and the
    /// number of the first data segment.
    ///
    /// # Safety
    /// As for [`SendQueue::push`].
    unsafe fn write_headers(&self, wr: &SendWr, elements: &[Sge]) -> Result<(u8, usize), c_int> {
        let is_inline = wr.send_flags & send_flag::INLINE != 0;
        let is_word = !is_inline && matches!(elements, [Sge { length: 8, .. }]);
        let code = match wr.opcode {
            opcode::SEND => code::SEND,
            opcode::SEND_WITH_IMM => code::SEND_WITH_IMM,
            _ if self.is_ud => return Err(libc::EINVAL),
            opcode::WRITE => code::WRITE,
            opcode::WRITE_WITH_IMM => code::WRITE_WITH_IMM,
            opcode::READ if !is_inline => code::READ,
            opcode::COMPARE_SWAP if is_word => code::COMPARE_SWAP,
            opcode::FETCH_ADD if is_word => code::FETCH_ADD,
            _ => return Err(libc::EINVAL),
        };
        // SAFETY: the opcode and the queue pair's kind say which member of the union is set. An
        // address handle keeps its vector, and the segments are in the WQE's first block.
        unsafe {
            let put = |headers: &[Segment]| {
                ptr::copy_nonoverlapping(headers.as_ptr(), self.segment(1), headers.len());
                Ok((code, 1 + headers.len()))
            };
            match code {
                _ if self.is_ud => {
                    let to = wr.target.ud;
                    let handle = self.direct.driver.describe::<mlx5dv_ah>(to.ah);
                    let mut vector = handle.map_err(|_| libc::EINVAL)?.av.read();
                    let fields = vector.as_mut_ptr().cast::<u32>();
                    fields.write(to.remote_qkey.to_be());
                    fields.add(2).write((to.remote_qpn | FULL_ADDRESS).to_be());
                    put(&vector)
                }
                code::SEND | code::SEND_WITH_IMM => put(&[]),
                code::COMPARE_SWAP | code::FETCH_ADD => {
                    let it = wr.target.atomic;
                    let operands = match code {
                        code::COMPARE_SWAP => [it.swap, it.compare_add],
                        _ => [it.compare_add, 0],
                    };
                    put(&[remote(it.remote_addr, it.rkey), operands.map(u64::to_be)])
                }
                _ => put(&[remote(wr.target.rdma.remote_addr, wr.target.rdma.rkey)]),
            }
        }
    }

    /// Copies the elements' bytes in, from segment `first` on. Returns the segments that they take.
    ///
    /// # Safety
    /// As for [`SendQueue::push`].
    unsafe fn write_inline(&self, first: usize, elements: &[Sge]) -> Result<usize, c_int> {
        let len: usize = elements.iter().map(|element| element.length as usize).sum();
        if len == 0 || len > self.most_inline {
            return if len == 0 { Ok(0) } else { Err(libc::ENOMEM) };
        }
        let (header, size) = (self.segment(first).cast::<u32>(), (self.mask + 1) * BLOCK);
        let mut at = header.addr() - self.start.addr() + INLINE_HEADER;
        // SAFETY: the bytes are readable by the caller's contract, and each part ends in the ring.
        unsafe {
            header.write((len as u32 | IS_INLINE).to_be());
            for element in elements.iter().filter(|element| element.length != 0) {
                let from = ptr::with_exposed_provenance::<u8>(element.addr as usize);
                let (whole, part) = (element.length as usize, size - at);
                ptr::copy_nonoverlapping(from, self.start.add(at), whole.min(part));
                if whole > part {
                    ptr::copy_nonoverlapping(from.add(part), self.start, whole - part);
                }
                at = (at + whole) & (size - 1);
            }
        }
        Ok((INLINE_HEADER + len).div_ceil(SEGMENT))
    }

    /// Hands the adapter all that waits. Returns whether there was anything.
    ///
    /// # Safety
    /// See [`SendQueue`].
    #[inline(always)]
    pub unsafe fn ring_doorbell(&mut self) -> bool {
        // SAFETY: the caller's contract.
        (self.unrung != 0).then(|| unsafe { self.ring_for_last() }).is_some()
    }

    /// A WQE that is alone and fits goes through the register whole, which saves the adapter a
    /// read. Otherwise the last one's first word does.
    ///
    /// # Safety
    /// See [`SendQueue`]. A WQE waits.
    #[inline(never)]
    unsafe fn ring_for_last(&mut self) {
        let is_alone = std::mem::take(&mut self.unrung) == 1;
        // SAFETY: the blocks are the queue's, and the copy stays within the register's half.
        unsafe {
            let first = self.block(self.last).read();
            let segments = usize::from(u64::from_be(first) as u8);
            self.write_record();
            self.direct.register.ring(|half| {
                if !is_alone || !(2..=HALF / SEGMENT).contains(&segments) {
                    return half.write_volatile(first);
                }
                for at in 0..segments.div_ceil(BLOCK_SEGMENTS) {
                    let block = self.block(self.last.wrapping_add(at as u16));
                    copy_block(block, half.byte_add(at * BLOCK));
                }
            });
        }
    }

    /// # Safety
    /// The queue pair is alive.
    #[inline(always)]
    unsafe fn write_record(&self) {
        let (record, count) = (self.record, self.head.index);
        barrier::before_record();
        // SAFETY: the caller's contract.
        unsafe { record.write_volatile(count) };
    }
}

impl Drop for SendQueue {
    fn drop(&mut self) {
        self.direct.ledgers.close(&self.ledger);
    }
}
