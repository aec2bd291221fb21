//! Filling a slot's gather or scatter list, within its queue's limits.
#![allow(unsafe_code)]

use std::ptr;

use super::Fault;
use crate::verbs::{Buffer, Device, device::DomainId, raw::Sge};

/// What one work queue accepts.
#[derive(Clone, Copy)]
#[expect(missing_debug_implementations, reason = "it is not exported")]
pub struct Limits {
    pub(in crate::verbs) domain: DomainId,
    /// At least 1.
    pub(in crate::verbs) segments: u32,
    pub(in crate::verbs) inline: u32,
    pub(in crate::verbs) gathers_inline: bool,
    pub(in crate::verbs) message: u32,
    /// Whether the peer serves reads and atomics.
    pub(in crate::verbs) reads: bool,
    /// Whether it does, and the device has atomics.
    pub(in crate::verbs) atomics: bool,
    pub(in crate::verbs) datagrams: bool,
    /// The builder's call that sets `segments`.
    pub(in crate::verbs) segments_setting: &'static str,
}

impl Limits {
    /// For a queue of `device` that takes no inline bytes, reads or atomics.
    pub(in crate::verbs) fn of(device: &Device, segments: u32, setting: &'static str) -> Self {
        Self {
            domain: device.domain_id(),
            segments,
            inline: 0,
            gathers_inline: device.gathers_inline(),
            message: device.port_attributes().max_message,
            atomics: false,
            reads: false,
            datagrams: false,
            segments_setting: setting,
        }
    }
}

/// Whether the device reads the local bytes or writes them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Source,
    Sink,
}

/// A slot's gather or scatter list, while it is being filled. It counts on past the limits, so
/// that an error can say what would have been enough.
#[expect(missing_debug_implementations, reason = "it is not exported")]
pub struct SegmentList<'a> {
    first: *mut Sge,
    pub(super) count: u32,
    /// The sum of the lengths, in 64 bits so that it cannot wrap.
    pub(super) bytes: u64,
    inline_bytes: u64,
    /// Noted at the push, since the limit would have to be loaded again after the push's stores.
    is_inline_too_long: bool,
    /// A buffer is the list, and nothing was pushed.
    is_buffer: bool,
    /// Where inline bytes are copied, if the request also has others.
    staging: Option<Sge>,
    pub(super) limits: &'a Limits,
}

impl<'a> SegmentList<'a> {
    /// # Safety
    /// For `'a`, `first` points to `limits.segments` entries, and `staging` to `limits.inline`
    /// bytes, that nothing else uses.
    #[inline(always)]
    pub(super) unsafe fn new(first: *mut Sge, staging: Option<Sge>, limits: &'a Limits) -> Self {
        let (is_inline_too_long, is_buffer) = (false, false);
        Self {
            first,
            count: 0,
            bytes: 0,
            inline_bytes: 0,
            is_inline_too_long,
            is_buffer,
            staging,
            limits,
        }
    }

    #[inline(always)]
    pub(super) fn push(&mut self, segment: Sge) {
        if self.count == 0 || self.count < self.limits.segments {
            // SAFETY: the index is 0 or below the limit, which is at least 1.
            unsafe { self.first.add(self.count as usize).write(segment) };
        }
        self.count = self.count.saturating_add(1);
        self.bytes = self.bytes.saturating_add(segment.length.into());
    }

    /// Leaves out an empty range, since some adapters take a length of 0 for 2 GiB. One that is too
    /// long for a segment is too long for a message, and is counted whole.
    #[inline(always)]
    pub(super) fn push_range(&mut self, addr: u64, len: usize, lkey: u32) {
        if len != 0 {
            let length = u32::try_from(len).unwrap_or(u32::MAX);
            self.push(Sge { addr, length, lkey });
            self.bytes = self.bytes.saturating_add(len as u64 - u64::from(length));
        }
    }

    #[inline(always)]
    pub(super) fn push_inline(&mut self, bytes: &[u8]) {
        let before = self.inline_bytes;
        self.inline_bytes = before.saturating_add(bytes.len() as u64);
        match self.staging {
            _ if self.inline_bytes > self.limits.inline.into() => self.is_inline_too_long = true,
            Some(Sge { addr, lkey, .. }) => {
                let place = ptr::with_exposed_provenance_mut((addr + before) as usize);
                // SAFETY: the staging bytes are this list's, and the sum is within them.
                unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), place, bytes.len()) };
                self.push_range(addr + before, bytes.len(), lkey);
            }
            None => self.push_range(bytes.as_ptr().expose_provenance() as u64, bytes.len(), 0),
        }
    }

    /// To be called once all is pushed, and before anything else is done with the list.
    #[inline(always)]
    pub(super) fn check_limits(&self) -> Result<(), Fault> {
        if self.is_inline_too_long {
            return Err(Fault::InlineTooLong { bytes: self.inline_bytes });
        }
        if self.count > 1 && self.count > self.limits.segments {
            return Err(Fault::TooManySegments { count: self.count.into() });
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn check_domain(&self, domain: DomainId) -> Result<(), Fault> {
        if domain == self.limits.domain { Ok(()) } else { Err(Fault::ForeignBuffer) }
    }

    /// Counts the bytes of `buffer`, which is its own list of one, and returns that list. A sink is
    /// yet to be [told its length](Buffer::await_bytes).
    #[inline(always)]
    pub(super) fn stand_for(&mut self, buffer: &Buffer, role: Role) -> Result<*mut Sge, Fault> {
        self.check_domain(buffer.domain())?;
        let segment = if role == Role::Sink { buffer.whole() } else { buffer.used() };
        (self.count, self.bytes, self.is_buffer) = (1, segment.length.into(), true);
        Ok(buffer.as_list())
    }

    /// Shortens the list to exactly `bytes`.
    #[inline(always)]
    pub(super) fn clip(&mut self, bytes: u64) -> Result<(), Fault> {
        if self.is_buffer && bytes <= self.bytes {
            (self.count, self.bytes) = ((bytes != 0).into(), bytes);
            return Ok(());
        }
        self.check_limits()?;
        if bytes > self.limits.message.into() {
            return Err(Fault::MessageTooLong { bytes });
        }
        if self.bytes < bytes {
            return Err(Fault::SinkTooSmall { wanted: bytes });
        }
        // SAFETY: a buffer's list has returned by now, so these were pushed, within the limit.
        let segments = unsafe { std::slice::from_raw_parts_mut(self.first, self.count as usize) };
        (self.count, self.bytes) = (0, bytes);
        let mut left = bytes;
        for segment in segments {
            segment.length = left.min(segment.length.into()) as u32;
            left -= u64::from(segment.length);
            self.count += u32::from(segment.length != 0);
        }
        Ok(())
    }
}
