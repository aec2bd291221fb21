//! Emptying a slot into a [`Completion`].
#![allow(unsafe_code)]

use std::{mem::ManuallyDrop, ptr, slice};

use super::{
    Completion, Header, Operation,
    completion::explain,
    ledger::Retired,
    ring::{Slot, Tag},
};
use crate::verbs::{
    Buffers,
    raw::{GRH_BYTES, RecvWr, Sge, Wc, status, wc_opcode},
};

/// Makes up flush completions for the next of a retired ring's requests. Returns their number.
pub(super) fn sweep(retired: &mut Retired, into: &mut [Wc]) -> usize {
    let mut count = 0;
    while retired.unswept != 0 && count < into.len() {
        let slot = retired.position.slot();
        // A silent request was never known to have failed, and what it holds goes with the ring.
        if slot.tag().is_in_flight() && !slot.tag().has(Tag::SILENT) {
            let (wr_id, qp_num) = (slot.wr_id(), slot.ring().queue_pair);
            into[count] = Wc { wr_id, qp_num, status: status::FLUSHED, ..Wc::default() };
            count += 1;
        }
        retired.position.advance();
        retired.unswept -= 1;
    }
    count
}

/// Frees the slot of a request that succeeded.
///
/// # Safety
/// The slot's request is over, and `tag` is its tag.
#[inline(always)]
pub(super) unsafe fn take(slot: &Slot, tag: Tag, wc: Wc) -> Completion {
    let entry = slot.entry();
    // SAFETY: the slot is the polling side's, and the tag below says that it owns nothing more.
    let (id, buffers) = unsafe { ((*entry).id, (&raw const (*entry).buffers).read()) };
    slot.set_tag(Tag::FREE);
    Completion {
        id,
        operation: tag.operation(),
        buffers,
        error: ManuallyDrop::new(None),
        plain: true,
        wc,
        header: None,
    }
}

/// As [`take`], for a [plain](Tag::is_plain_fetch) read or atomic.
///
/// # Safety
/// As for [`take`].
#[inline(always)]
pub(super) unsafe fn take_fetched(slot: &Slot, tag: Tag, wc: Wc) -> Completion {
    // SAFETY: the caller's contract. The list has one segment, of the slot's or of its buffer's.
    let mut completion = unsafe {
        let byte_len = (*(*slot.entry()).request.send.sg_list).length;
        take(slot, tag, Wc { byte_len, ..wc })
    };
    if let Some(buffer) = completion.buffers.first_mut() {
        buffer.accept_awaited();
    }
    completion
}

/// Ends any request, and leaves the slot as `after`. Gives nothing for one that was reported
/// before, or is to succeed in silence.
///
/// # Safety
/// The slot's request is over, as `wc` says.
pub(super) unsafe fn report(slot: &Slot, mut wc: Wc, after: Tag) -> Option<Completion> {
    let (tag, entry) = (slot.tag(), slot.entry());
    let failed = wc.status != status::SUCCESS;
    if !tag.is_in_flight() || tag.has(Tag::SILENT) && !failed {
        if tag != Tag::FREE {
            // SAFETY: the slot is the polling side's, and its request is over.
            unsafe { slot.release(after) };
        }
        return None;
    }
    let operation = tag.operation();
    if failed {
        wc =
            Wc { status: wc.status, vendor_err: wc.vendor_err, qp_num: wc.qp_num, ..Wc::default() };
    }
    let only;
    // SAFETY: the slot is the polling side's, and `after` says that it owns nothing more. Both
    // kinds of request keep their list in the same place.
    let (id, mut buffers, mut segments) = unsafe {
        let RecvWr { sg_list, num_sge, .. } = (*entry).request.receive;
        let list = if num_sge == 1 {
            // It may lie in the buffer, which is about to change.
            only = [sg_list.read()];
            &only
        } else {
            slice::from_raw_parts((*entry).segments, num_sge as usize)
        };
        ((*entry).id, (&raw const (*entry).buffers).read(), list)
    };
    let mut header = None;
    if tag.has(Tag::DATAGRAM) {
        let place = ptr::with_exposed_provenance::<[u8; GRH_BYTES]>(segments[0].addr as usize);
        // SAFETY: these are the slot's bytes of the ring's headers, and the device is done.
        header = (!failed).then(|| Header(unsafe { place.read() }));
        wc.byte_len = wc.byte_len.saturating_sub(GRH_BYTES as u32);
        segments = &segments[1..];
    }
    let error = failed.then(|| {
        let room = segments.iter().map(|it| u64::from(it.length)).sum();
        explain(&wc, operation, &slot.ring().label(), tag.has(Tag::FIRST), room)
    });
    match operation {
        Operation::Send | Operation::Write | Operation::Bind | Operation::Invalidate => {
            wc.byte_len = 0
        }
        Operation::Receive if wc.opcode == wc_opcode::RECV_WRITE_WITH_IMM => {
            set_lengths(&mut buffers, segments, 0);
        }
        Operation::Receive => set_lengths(&mut buffers, segments, wc.byte_len),
        _ => {
            wc.byte_len = if failed { 0 } else { segments.iter().map(|it| it.length).sum() };
            set_lengths(&mut buffers, segments, wc.byte_len);
        }
    }
    // SAFETY: the slot is the polling side's, and its request is over.
    unsafe { slot.release(after) };
    Some(Completion {
        id,
        operation,
        buffers,
        error: ManuallyDrop::new(error),
        plain: false,
        wc,
        header,
    })
}

/// Ends each buffer where its share of the `bytes` that arrived ends.
fn set_lengths(buffers: &mut Buffers, segments: &[Sge], mut bytes: u32) {
    let mut shares = segments.iter().map(|segment| {
        let share = bytes.min(segment.length);
        bytes -= share;
        (segment.addr, share)
    });
    buffers.for_each_mut(|buffer| {
        // Segments of exposed memory may lie between those of the buffers.
        let (start, capacity) = (buffer.used().addr, buffer.capacity() as u64);
        let own = shares.find(|(addr, _)| addr.wrapping_sub(start) < capacity);
        buffer.set_end(match own {
            Some((addr, share @ 1..)) => (addr - start) as usize + share as usize,
            _ => 0,
        });
    });
}
