//! The local side of a request: buffers, shared or exposed memory, inline bytes or raw segments.

use super::{
    Fault, Limits,
    ring::Holds,
    segments::{Role, SegmentList},
};
use crate::verbs::{Buffer, Buffers, ExposedSlice, RawSegments, SharedBuffer, Slice, raw::Sge};

/// What a send or a write can take its bytes from: any [`Piece`], [`RawSegments`], or `()` for no
/// bytes.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be sent",
    note = "move a `Buffer` into the request, `share` it, or have a few bytes copied with `Inline`"
)]
pub trait Source: Payload {}

/// What a receive, a read or an atomic can fill: a [`Buffer`], a [`Slice`], an [`ExposedSlice`], a
/// list of those, [`RawSegments`], or `()` for no bytes. Each is a [`Source`] too.
#[diagnostic::on_unimplemented(
    message = "the device cannot be left to write into `{Self}`",
    note = "move a `Buffer` into the request; its completion gives it back"
)]
pub trait Sink: Source {}

/// Part of a gather or scatter list: a [`Buffer`], a [`Slice`], a [`SharedBuffer`] or a reference
/// to one, an [`ExposedSlice`] or [`Inline`] bytes. So is a list itself: an array or a `Vec` of one
/// kind of piece, or a tuple of up to four kinds.
pub trait Piece: Payload {}

/// Bytes that are copied during the post, so they need no registration and are free again when it
/// returns. The limit is [`QueuePair::max_inline_data`](crate::verbs::QueuePair::max_inline_data).
///
/// Verbs cannot mix inline and registered bytes in one request. In a tuple with other pieces they
/// are therefore copied to memory of the queue's own, which the first such post registers.
#[derive(Clone, Copy, Debug)]
pub struct Inline<'a>(pub &'a [u8]);

/// Not exported, which seals the public traits.
pub trait Payload: Sized {
    /// All of it is inline.
    const INLINE: bool = false;
    const HAS_INLINE: bool = false;
    /// It may be more than one piece.
    const SEVERAL: bool = false;
    /// It may hold more than one buffer.
    const LIST: bool = false;
    /// It may leave something with its slot's [`Holds`].
    const HOLDS: bool = false;

    /// As a sink, each buffer adds exactly one segment.
    fn describe(&self, role: Role, list: &mut SegmentList<'_>) -> Result<(), Fault>;

    #[inline(always)]
    fn as_whole_buffer(&self) -> Option<&Buffer> {
        None
    }

    /// Whether it is worth posting by the code that is inlined into the caller.
    #[inline(always)]
    fn is_usual(&self, _: Role, _: &Limits) -> bool {
        true
    }

    /// For a request that was refused.
    #[inline(always)]
    fn into_buffers(self) -> Buffers {
        Buffers::default()
    }

    /// For a request that goes to the device. It adds at most one hold for each segment.
    #[inline(always)]
    fn into_slot(self, _: Role, _: &mut Holds<'_>) -> Buffers {
        self.into_buffers()
    }
}

impl Payload for Buffer {
    #[inline(always)]
    fn describe(&self, role: Role, list: &mut SegmentList<'_>) -> Result<(), Fault> {
        list.check_domain(self.domain())?;
        match role {
            Role::Source => list.push_range(self.used().addr, self.len(), self.used().lkey),
            Role::Sink => list.push(self.whole()),
        }
        Ok(())
    }

    #[inline(always)]
    fn as_whole_buffer(&self) -> Option<&Buffer> {
        Some(self)
    }

    #[inline(always)]
    fn is_usual(&self, role: Role, limits: &Limits) -> bool {
        (role == Role::Sink || self.used().length != 0) && self.domain() == limits.domain
    }

    #[inline(always)]
    fn into_buffers(self) -> Buffers {
        Buffers::one(self)
    }

    #[inline(always)]
    fn into_slot(mut self, role: Role, _: &mut Holds<'_>) -> Buffers {
        if role == Role::Sink {
            self.discard_hidden();
        }
        Buffers::one(self)
    }
}

impl Payload for Slice {
    #[inline(always)]
    fn describe(&self, role: Role, list: &mut SegmentList<'_>) -> Result<(), Fault> {
        let Self { buffer, range } = self;
        list.check_domain(buffer.domain())?;
        let least = usize::from(role == Role::Sink);
        if range.end < range.start.saturating_add(least) {
            return Err(Fault::EmptySlice);
        }
        if range.end > buffer.capacity() {
            return Err(Fault::SliceOutside { end: range.end as u64 });
        }
        let Sge { addr, length: most, lkey } = buffer.whole();
        let len = if role == Role::Sink { range.len().min(most as usize) } else { range.len() };
        list.push_range(addr + range.start as u64, len, lkey);
        Ok(())
    }

    #[inline(always)]
    fn into_buffers(self) -> Buffers {
        Buffers::one(self.buffer)
    }

    #[inline(always)]
    fn into_slot(self, role: Role, _: &mut Holds<'_>) -> Buffers {
        let Self { mut buffer, range } = self;
        match role {
            Role::Source => buffer.zero_up_to(range.end),
            Role::Sink => {
                buffer.zero_up_to(range.start);
                buffer.keep_contents();
            }
        }
        Buffers::one(buffer)
    }
}

impl Payload for SharedBuffer {
    const HOLDS: bool = true;

    #[inline]
    fn describe(&self, _: Role, list: &mut SegmentList<'_>) -> Result<(), Fault> {
        let memory = self.memory();
        list.check_domain(memory.device.domain_id())?;
        list.push_range(self.address as u64, self.len(), memory.lkey);
        Ok(())
    }

    #[inline]
    fn into_slot(self, _: Role, holds: &mut Holds<'_>) -> Buffers {
        if !self.is_empty() {
            holds.add(self.frozen);
        }
        Buffers::default()
    }
}

impl Payload for &SharedBuffer {
    const HOLDS: bool = true;

    #[inline]
    fn describe(&self, role: Role, list: &mut SegmentList<'_>) -> Result<(), Fault> {
        SharedBuffer::describe(self, role, list)
    }

    #[inline]
    fn into_slot(self, role: Role, holds: &mut Holds<'_>) -> Buffers {
        self.clone().into_slot(role, holds)
    }
}

impl Payload for ExposedSlice {
    const HOLDS: bool = true;

    #[inline]
    fn describe(&self, role: Role, list: &mut SegmentList<'_>) -> Result<(), Fault> {
        let Self { memory, range } = self;
        list.check_domain(memory.device.domain_id())?;
        let len = match role {
            Role::Source => range.len(),
            Role::Sink => memory.fit_one_message(range.len()) as usize,
        };
        list.push_range(memory.remote().address() + range.start as u64, len, memory.lkey);
        Ok(())
    }

    #[inline]
    fn into_slot(self, _: Role, holds: &mut Holds<'_>) -> Buffers {
        if !self.range.is_empty() {
            holds.add(self.memory);
        }
        Buffers::default()
    }
}

impl Payload for Inline<'_> {
    const INLINE: bool = true;
    const HAS_INLINE: bool = true;

    #[inline(always)]
    fn describe(&self, _: Role, list: &mut SegmentList<'_>) -> Result<(), Fault> {
        list.push_inline(self.0);
        Ok(())
    }

    #[inline(always)]
    fn is_usual(&self, _: Role, _: &Limits) -> bool {
        !self.0.is_empty()
    }
}

impl Payload for RawSegments<'_> {
    #[inline(always)]
    fn describe(&self, _: Role, list: &mut SegmentList<'_>) -> Result<(), Fault> {
        self.0.iter().for_each(|it| list.push_range(it.0.addr, it.0.length as usize, it.0.lkey));
        Ok(())
    }
}

impl Payload for () {
    #[inline(always)]
    fn describe(&self, _: Role, _: &mut SegmentList<'_>) -> Result<(), Fault> {
        Ok(())
    }
}

macro_rules! lists {
    ($([$($generics:tt)*] $list:ty;)*) => {$(
        impl<T: Piece, $($generics)*> Payload for $list {
            const INLINE: bool = T::INLINE;
            const HAS_INLINE: bool = T::HAS_INLINE;
            const SEVERAL: bool = true;
            const LIST: bool = !T::INLINE;
            const HOLDS: bool = T::HOLDS;

            #[inline]
            fn describe(&self, role: Role, list: &mut SegmentList<'_>) -> Result<(), Fault> {
                self.iter().try_for_each(|piece| piece.describe(role, list))
            }

            #[inline]
            fn into_buffers(self) -> Buffers {
                join(self.into_iter().map(T::into_buffers))
            }

            #[inline]
            fn into_slot(self, role: Role, holds: &mut Holds<'_>) -> Buffers {
                join(self.into_iter().map(|piece| piece.into_slot(role, holds)))
            }
        }

        impl<T: Piece, $($generics)*> Piece for $list {}
        impl<T: Piece + Source, $($generics)*> Source for $list {}
        impl<T: Piece + Sink, $($generics)*> Sink for $list {}
    )*};
}

lists! {
    [const N: usize] [T; N];
    [] Vec<T>;
}

macro_rules! tuples {
    ($($($kind:ident $index:tt),+;)*) => {$(
        impl<$($kind: Piece),+> Payload for ($($kind),+) {
            const INLINE: bool = $($kind::INLINE)&&+;
            const HAS_INLINE: bool = $($kind::HAS_INLINE)||+;
            const SEVERAL: bool = true;
            const LIST: bool = !Self::INLINE;
            const HOLDS: bool = $($kind::HOLDS)||+;

            #[inline]
            fn describe(&self, role: Role, list: &mut SegmentList<'_>) -> Result<(), Fault> {
                $(self.$index.describe(role, list)?;)+
                Ok(())
            }

            #[inline]
            fn into_buffers(self) -> Buffers {
                join([$(self.$index.into_buffers()),+].into_iter())
            }

            #[inline]
            fn into_slot(self, role: Role, holds: &mut Holds<'_>) -> Buffers {
                join([$(self.$index.into_slot(role, holds)),+].into_iter())
            }
        }

        impl<$($kind: Piece),+> Piece for ($($kind),+) {}
        impl<$($kind: Piece + Source),+> Source for ($($kind),+) {}
        impl<$($kind: Piece + Sink),+> Sink for ($($kind),+) {}
    )*};
}

tuples! {
    A 0, B 1;
    A 0, B 1, C 2;
    A 0, B 1, C 2, D 3;
}

#[inline]
fn join(lists: impl DoubleEndedIterator<Item = Buffers>) -> Buffers {
    lists.rfold(Buffers::default(), |rest, list| list.followed_by(rest))
}

impl Piece for Buffer {}
impl Piece for Slice {}
impl Piece for SharedBuffer {}
impl Piece for &SharedBuffer {}
impl Piece for ExposedSlice {}
impl Piece for Inline<'_> {}

impl Source for Buffer {}
impl Source for Slice {}
impl Source for SharedBuffer {}
impl Source for &SharedBuffer {}
impl Source for ExposedSlice {}
impl Source for Inline<'_> {}
impl Source for RawSegments<'_> {}
impl Source for () {}

impl Sink for Buffer {}
impl Sink for Slice {}
impl Sink for ExposedSlice {}
impl Sink for RawSegments<'_> {}
impl Sink for () {}
