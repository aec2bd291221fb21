//! A send request, and copying to and from scatter-gather lists.

use std::{ffi::c_int, ptr, slice};

use super::staging::{Record, flag};
use crate::provider::work::{SendWr, Sge, opcode, send_flag, wc_opcode};

/// A request whose list is valid, and names memory that the device may use as the opcode says.
#[derive(Clone, Copy)]
pub(super) struct Request<'a> {
    wr: &'a SendWr,
    sges: &'a [Sge],
    len: u64,
}

impl<'a> Request<'a> {
    /// # Safety
    /// For `'a`, the memory of `sges` is readable, and writable for a read or an atomic, unless
    /// their local keys say otherwise.
    #[inline]
    pub unsafe fn new(wr: &'a SendWr, sges: &'a [Sge]) -> Self {
        Self { wr, sges, len: total_len(sges) }
    }

    pub fn wr(&self) -> &'a SendWr {
        self.wr
    }

    pub fn sges(&self) -> &'a [Sge] {
        self.sges
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn has(&self, flag: u32) -> bool {
        self.wr.send_flags & flag != 0
    }

    /// Whether it brings bytes back.
    pub fn fetches(&self) -> bool {
        self.wr.opcode >= opcode::READ
    }

    pub fn is_inline(&self) -> bool {
        self.has(send_flag::INLINE) && !self.fetches()
    }

    pub fn completion_opcode(&self) -> u32 {
        match self.wr.opcode {
            opcode::WRITE | opcode::WRITE_WITH_IMM => wc_opcode::WRITE,
            opcode::READ => wc_opcode::READ,
            opcode::COMPARE_SWAP => wc_opcode::COMPARE_SWAP,
            opcode::FETCH_ADD => wc_opcode::FETCH_ADD,
            _ => wc_opcode::SEND,
        }
    }

    /// An empty record that completes the receive in `slot`.
    pub fn last_record(&self, epoch: u32, slot: u16, source: u32) -> Record {
        let kind = match self.wr.opcode {
            opcode::WRITE_WITH_IMM => flag::IMMEDIATE | flag::WRITE,
            opcode::SEND_WITH_IMM => flag::IMMEDIATE,
            _ => 0,
        };
        let (flags, offset, immediate) = (kind | flag::LAST, self.len as u32, self.wr.imm_data);
        Record { flags, len: 0, epoch, slot, offset, immediate, source }
    }

    /// Copies `len` bytes from `offset` of the message.
    ///
    /// # Safety
    /// `to` has room for them.
    #[inline]
    pub unsafe fn gather(&self, offset: usize, to: *mut u8, len: usize) {
        // SAFETY: the pieces are readable by the contract of `new`, and `at + len` stays in range.
        pieces(self.sges, offset, len, |piece, at, len| unsafe {
            ptr::copy(piece, to.add(at), len)
        })
    }
}

/// The list of a work request, if it has at most `max` entries.
///
/// # Safety
/// `list` has `count` entries, which stay unchanged for `'a`.
#[inline]
pub(super) unsafe fn list<'a>(list: *const Sge, count: c_int, max: u32) -> Option<&'a [Sge]> {
    match count as u32 {
        0 => Some(&[]),
        // SAFETY: the caller's contract.
        count if count <= max => Some(unsafe { slice::from_raw_parts(list, count as usize) }),
        _ => None,
    }
}

#[inline]
pub(super) fn total_len(sges: &[Sge]) -> u64 {
    sges.iter().map(|sge| u64::from(sge.length)).sum()
}

/// Copies `len` bytes to `offset` of the buffer that `sges` make up, as far as that reaches.
///
/// # Safety
/// `from` has that many bytes, and the memory of `sges` may be written.
#[inline]
pub(super) unsafe fn scatter(sges: &[Sge], offset: usize, from: *const u8, len: usize) {
    // SAFETY: the caller's contract.
    pieces(sges, offset, len, |piece, at, len| unsafe { ptr::copy(from.add(at), piece, len) })
}

/// Visits the pieces of the range of `len` bytes from `skip`: where each is in memory, where it
/// is in the range, and its length.
#[inline]
fn pieces(sges: &[Sge], mut skip: usize, len: usize, mut each: impl FnMut(*mut u8, usize, usize)) {
    let mut at = 0;
    for sge in sges {
        let count = (sge.length as usize).saturating_sub(skip).min(len - at);
        if count > 0 {
            each((sge.addr as *mut u8).wrapping_add(skip), at, count);
        }
        at += count;
        skip = skip.saturating_sub(sge.length as usize);
    }
}
