//! The local side of a request: buffers, inline bytes or raw segments.
#![allow(unsafe_code)]

use super::Fault;
use crate::verbs::{Buffer, Buffers, RawSegments, Slice, device::DomainId, raw::Sge};

/// What a send or a write can take its bytes from: a [`Buffer`], a [`Slice`], [`Inline`] bytes, an
/// array or a `Vec` of one of those, [`RawSegments`], or `()` for no bytes.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be sent",
    note = "move a `Buffer` into the request, or have a few bytes copied with `Inline`"
)]
pub trait Source: Payload {}

/// What a receive, a read or an atomic can fill: a [`Buffer`], a [`Slice`], an array or a `Vec` of
/// one of those, [`RawSegments`], or `()` for no bytes. Each is a [`Source`] too.
#[diagnostic::on_unimplemented(
    message = "the device cannot be left to write into `{Self}`",
    note = "move a `Buffer` into the request; its completion gives it back"
)]
pub trait Sink: Source {}

/// One element of a gather or scatter list: a [`Buffer`], a [`Slice`] or [`Inline`] bytes.
pub trait Piece: Payload {}

/// Bytes that are copied into the request itself, so they need no registration and are free
/// again when the post returns. The limit is
/// [`QueuePair::max_inline_data`](crate::verbs::QueuePair::max_inline_data).
#[derive(Clone, Copy, Debug)]
pub struct Inline<'a>(pub &'a [u8]);

/// What one work queue accepts.
#[derive(Clone, Copy)]
pub struct Limits {
    pub(in crate::verbs) domain: DomainId,
    /// At least 1.
    pub(in crate::verbs) segments: u32,
    pub(in crate::verbs) inline: u32,
    pub(in crate::verbs) message: u32,
    pub(in crate::verbs) atomics: bool,
    /// Whether the peer serves reads and atomics.
    pub(in crate::verbs) reads: bool,
}

/// Whether the device reads the local bytes or writes them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Source,
    Sink,
}

/// A slot's gather or scatter list, while it is being filled.
#[expect(missing_debug_implementations, reason = "it is not exported")]
pub struct SegmentList<'a> {
    first: *mut Sge,
    pub(super) count: u32,
    /// The sum of the lengths, in 64 bits so that it cannot wrap.
    pub(super) bytes: u64,
    pub(super) limits: &'a Limits,
}

impl<'a> SegmentList<'a> {
    /// # Safety
    /// For `'a`, `first` points to `limits.segments` entries that nothing else uses.
    #[inline(always)]
    pub(super) unsafe fn new(first: *mut Sge, limits: &'a Limits) -> Self {
        Self { first, count: 0, bytes: 0, limits }
    }

    #[inline(always)]
    fn push(&mut self, segment: Sge) -> Result<(), Fault> {
        if self.count != 0 && self.count >= self.limits.segments {
            return Err(Fault::TooManySegments);
        }
        // SAFETY: the index is 0 or below the limit, which is at least 1.
        unsafe { self.first.add(self.count as usize).write(segment) };
        self.count += 1;
        self.bytes += u64::from(segment.length);
        Ok(())
    }

    /// Leaves out an empty segment, since some adapters take a length of 0 for 2 GiB.
    #[inline(always)]
    fn push_unless_empty(&mut self, segment: Sge) -> Result<(), Fault> {
        if segment.length == 0 { Ok(()) } else { self.push(segment) }
    }

    #[inline(always)]
    fn check_domain(&self, buffer: &Buffer) -> Result<(), Fault> {
        if buffer.domain() == self.limits.domain { Ok(()) } else { Err(Fault::ForeignBuffer) }
    }

    /// Counts the bytes in use of `buffer`, which is its own list of one, and returns that list.
    #[inline(always)]
    pub(super) fn stand_for(&mut self, buffer: &Buffer) -> Result<*mut Sge, Fault> {
        self.check_domain(buffer)?;
        (self.count, self.bytes) = (1, buffer.used().length.into());
        Ok(buffer.as_list())
    }

    /// Shortens the list to exactly `bytes`.
    pub(super) fn clip(&mut self, bytes: u64) -> Result<(), Fault> {
        if self.bytes < bytes {
            return Err(Fault::SinkTooSmall { wanted: bytes });
        }
        // SAFETY: these entries have been pushed.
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

/// Not exported, which seals the public traits.
pub trait Payload: Sized {
    const INLINE: bool = false;
    /// It may hold more than one buffer.
    const LIST: bool = false;

    /// As a sink, each buffer adds exactly one segment.
    fn describe(&self, role: Role, list: &mut SegmentList<'_>) -> Result<(), Fault>;

    #[inline(always)]
    fn as_whole_buffer(&self) -> Option<&Buffer> {
        None
    }

    #[inline(always)]
    fn into_buffers(self) -> Buffers {
        Buffers::default()
    }
}

impl Payload for Buffer {
    #[inline(always)]
    fn describe(&self, role: Role, list: &mut SegmentList<'_>) -> Result<(), Fault> {
        list.check_domain(self)?;
        match role {
            Role::Source => list.push_unless_empty(self.used()),
            Role::Sink => list.push(self.whole()),
        }
    }

    #[inline(always)]
    fn as_whole_buffer(&self) -> Option<&Buffer> {
        Some(self)
    }

    #[inline(always)]
    fn into_buffers(self) -> Buffers {
        Buffers::one(self)
    }
}

impl Payload for Slice {
    #[inline(always)]
    fn describe(&self, role: Role, list: &mut SegmentList<'_>) -> Result<(), Fault> {
        let Self { buffer, range } = self;
        list.check_domain(buffer)?;
        let least = usize::from(role == Role::Sink);
        if range.end > buffer.capacity() || range.end < range.start.saturating_add(least) {
            return Err(Fault::BadSlice);
        }
        let Sge { addr, lkey, .. } = buffer.used();
        let length = range.len() as u32;
        list.push_unless_empty(Sge { addr: addr + range.start as u64, length, lkey })
    }

    #[inline(always)]
    fn into_buffers(self) -> Buffers {
        Buffers::one(self.buffer)
    }
}

impl Payload for Inline<'_> {
    const INLINE: bool = true;

    #[inline(always)]
    fn describe(&self, _: Role, list: &mut SegmentList<'_>) -> Result<(), Fault> {
        let bytes = list.bytes + self.0.len() as u64;
        if bytes > list.limits.inline.into() {
            return Err(Fault::InlineTooLong { bytes });
        }
        let addr = self.0.as_ptr().expose_provenance() as u64;
        list.push_unless_empty(Sge { addr, length: self.0.len() as u32, lkey: 0 })
    }
}

impl Payload for RawSegments<'_> {
    #[inline(always)]
    fn describe(&self, _: Role, list: &mut SegmentList<'_>) -> Result<(), Fault> {
        self.0.iter().try_for_each(|segment| list.push_unless_empty(segment.0))
    }
}

impl Payload for () {
    #[inline(always)]
    fn describe(&self, _: Role, _: &mut SegmentList<'_>) -> Result<(), Fault> {
        Ok(())
    }
}

impl<T: Piece, const N: usize> Payload for [T; N] {
    const INLINE: bool = T::INLINE;
    const LIST: bool = !T::INLINE;

    #[inline]
    fn describe(&self, role: Role, list: &mut SegmentList<'_>) -> Result<(), Fault> {
        self.iter().try_for_each(|piece| piece.describe(role, list))
    }

    #[inline]
    fn into_buffers(self) -> Buffers {
        join(self.into_iter())
    }
}

impl<T: Piece> Payload for Vec<T> {
    const INLINE: bool = T::INLINE;
    const LIST: bool = !T::INLINE;

    fn describe(&self, role: Role, list: &mut SegmentList<'_>) -> Result<(), Fault> {
        self.iter().try_for_each(|piece| piece.describe(role, list))
    }

    fn into_buffers(self) -> Buffers {
        join(self.into_iter())
    }
}

#[inline]
fn join(pieces: impl DoubleEndedIterator<Item: Piece>) -> Buffers {
    pieces.rfold(Buffers::default(), |rest, piece| piece.into_buffers().followed_by(rest))
}

impl Piece for Buffer {}
impl Piece for Slice {}
impl Piece for Inline<'_> {}

impl Source for Buffer {}
impl Source for Slice {}
impl Source for Inline<'_> {}
impl Source for RawSegments<'_> {}
impl Source for () {}
impl<T: Piece + Source, const N: usize> Source for [T; N] {}
impl<T: Piece + Source> Source for Vec<T> {}

impl Sink for Buffer {}
impl Sink for Slice {}
impl Sink for RawSegments<'_> {}
impl Sink for () {}
impl<T: Piece + Sink, const N: usize> Sink for [T; N] {}
impl<T: Piece + Sink> Sink for Vec<T> {}
