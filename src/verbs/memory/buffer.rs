//! Owned pieces of registered memory.
#![allow(unsafe_code)]

use std::{
    any::Any,
    fmt, io,
    ops::{Deref, DerefMut, Range},
    ptr::NonNull,
    slice,
    sync::Arc,
};

use crossbeam_queue::ArrayQueue;

use super::{
    RemoteMemory,
    registered::{Registered, not_owned_by},
};
use crate::{
    Error, Result,
    verbs::{
        device::DomainId,
        raw::{Access, Sge},
    },
};

/// One registration, cut into buffers that never overlap. No peer can write it.
pub(super) struct Arena {
    pub memory: Registered,
    /// Where a pool's buffers wait.
    pub idle: Option<ArrayQueue<Box<Descriptor>>>,
}

/// A buffer's particulars, behind a pointer so that posting moves one word.
#[repr(C)]
pub(super) struct Descriptor {
    /// The start, the length in use and the local key. The length is 0 if it is more than one
    /// message, so that the test for an empty buffer takes both off the short path. While a read
    /// or an atomic is to fill the buffer, the length is what that will bring.
    used: Sge,
    /// The same with the capacity, cut to one message.
    whole: Sge,
    domain: DomainId,
    len: usize,
    capacity: usize,
    /// Bytes up to here are the present user's even if they are past `len`, because they were in
    /// use when a slice was posted.
    kept: usize,
    /// The rest of a [`Buffers`] list.
    next: Option<Buffer>,
    /// `None` while idle, since the arena then owns the descriptor.
    arena: Option<Arc<Arena>>,
}

impl Descriptor {
    /// # Safety
    /// The range lies within `memory`, which no peer may write, and no other descriptor covers it.
    pub unsafe fn new(memory: &Registered, offset: usize, capacity: usize) -> Box<Self> {
        let addr = memory.start.wrapping_add(offset).expose_provenance() as u64;
        let used = Sge { addr, length: 0, lkey: memory.lkey };
        let domain = memory.device.domain_id();
        Box::new(Self {
            used,
            whole: Sge { length: memory.fit_one_message(capacity), ..used },
            domain,
            len: 0,
            capacity,
            kept: 0,
            next: None,
            arena: None,
        })
    }
}

/// Registered bytes with one owner: the caller, or the queue that they were posted to.
///
/// Like a `Vec<u8>` that cannot grow, a buffer has a capacity, and derefs to the bytes in use. A
/// send or a write takes the bytes in use. A receive or a read may fill the capacity, and its
/// completion sets the length. No peer can write to a buffer in any other way.
///
/// It may be longer than one message, and is then posted in [slices](Buffer::slice).
///
/// ```
/// use eagerlink::verbs::Device;
///
/// let mut buffer = Device::open("shm")?.buffer(4096)?;
/// buffer.extend_from_slice(b"hello")?;
/// buffer[0] = b'j';
/// assert_eq!(&buffer[..], b"jello");
/// # Ok::<(), eagerlink::Error>(())
/// ```
pub struct Buffer(NonNull<Descriptor>);

// SAFETY: a buffer owns its descriptor and its bytes as a `Box` would, and the arena is `Sync`.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// # Safety
    /// `descriptor` was made for the memory of `arena`.
    pub(super) unsafe fn new(mut descriptor: Box<Descriptor>, arena: Arc<Arena>) -> Self {
        (descriptor.used.length, descriptor.len, descriptor.kept) = (0, 0, 0);
        descriptor.arena = Some(arena);
        Self(Box::leak(descriptor).into())
    }

    /// One buffer over all of `memory`.
    pub(super) fn sole(memory: Registered) -> Self {
        assert!(!memory.access.contains(Access::REMOTE_WRITE));
        // SAFETY: this is the only descriptor that the memory will have.
        unsafe {
            let descriptor = Descriptor::new(&memory, 0, memory.len);
            Self::new(descriptor, Arc::new(Arena { memory, idle: None }))
        }
    }

    /// The most bytes that the buffer can hold.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.descriptor().capacity
    }

    /// Sets the length in use. Bytes that come into view are zeros, except those that the receive
    /// or the read of a [`Slice`] took out of view.
    ///
    /// # Errors
    /// If `len` is more than the capacity.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        if len > self.capacity() {
            return Err(self.too_small(len));
        }
        if len < self.len() {
            self.discard_hidden();
        }
        self.zero_up_to(len);
        self.set_end(len);
        Ok(())
    }

    /// Sets the length to 0.
    #[inline]
    pub fn clear(&mut self) {
        self.discard_hidden();
        self.set_end(0);
    }

    /// Appends `bytes`.
    ///
    /// # Errors
    /// If they do not all fit; the buffer is then unchanged.
    #[inline]
    pub fn extend_from_slice(&mut self, bytes: &[u8]) -> Result<()> {
        let (start, end) = (self.len(), self.len() + bytes.len());
        if end > self.capacity() {
            return Err(self.too_small(end));
        }
        self.set_end(end);
        self[start..].copy_from_slice(bytes);
        Ok(())
    }

    /// For posting only `range` of the capacity. The completion gives back the whole buffer.
    #[inline]
    pub fn slice(self, range: Range<usize>) -> Slice {
        Slice { buffer: self, range }
    }

    /// What a peer needs in order to read the bytes in use, if the buffer was made with
    /// [`MemoryOptions::remote_read`](super::MemoryOptions::remote_read). The key covers the
    /// buffer's whole pool, for as long as that lives.
    pub fn remote(&self) -> Option<RemoteMemory> {
        self.memory().readable(self.start(), self.len())
    }

    /// Deregisters a buffer from [`MemoryOptions::register`](super::MemoryOptions::register), and
    /// returns the value that it was made from.
    ///
    /// # Errors
    /// If it was not made from a `T`, which drops it, or the device does not let go of it.
    pub fn into_owner<T: Any>(mut self) -> Result<T> {
        let sole = self.descriptor_mut().arena.take_if(|arena| arena.idle.is_none());
        sole.and_then(Arc::into_inner).ok_or_else(not_owned_by::<T>)?.memory.into_owner()
    }

    #[inline(always)]
    pub(in crate::verbs) fn domain(&self) -> DomainId {
        self.descriptor().domain
    }

    #[inline(always)]
    pub(in crate::verbs) fn used(&self) -> Sge {
        self.descriptor().used
    }

    /// [`Buffer::used`] as a gather list, which stays in place when the buffer moves.
    #[inline(always)]
    pub(in crate::verbs) fn as_list(&self) -> *mut Sge {
        self.0.as_ptr().cast()
    }

    #[inline(always)]
    pub(in crate::verbs) fn whole(&self) -> Sge {
        self.descriptor().whole
    }

    /// Sets the length to what a device reported, which is not trusted to fit.
    #[inline(always)]
    pub(in crate::verbs) fn set_received(&mut self, len: u32) {
        let descriptor = self.descriptor_mut();
        descriptor.used.length = len.min(descriptor.whole.length);
        descriptor.len = descriptor.used.length as usize;
    }

    /// Makes [`Buffer::as_list`] name the first `len` bytes, which fit one message, for the device
    /// to fill. [`Buffer::accept_awaited`] or [`Buffer::set_end`] follows before a caller sees it.
    #[inline(always)]
    pub(in crate::verbs) fn await_bytes(&mut self, len: u32) {
        debug_assert!(len <= self.whole().length);
        self.descriptor_mut().used.length = len;
    }

    #[inline(always)]
    pub(in crate::verbs) fn accept_awaited(&mut self) {
        self.descriptor_mut().len = self.used().length as usize;
    }

    /// Sets the length, within the capacity, and zeroes nothing.
    #[inline]
    pub(in crate::verbs) fn set_end(&mut self, end: usize) {
        let descriptor = self.descriptor_mut();
        descriptor.len = end.min(descriptor.capacity);
        let fits = descriptor.len <= descriptor.whole.length as usize;
        descriptor.used.length = if fits { descriptor.len as u32 } else { 0 };
    }

    #[inline(always)]
    pub(in crate::verbs) fn discard_hidden(&mut self) {
        self.descriptor_mut().kept = 0;
    }

    /// Lets [`Buffer::set_len`] bring back what is in use now, after a completion has shortened it.
    #[inline]
    pub(in crate::verbs) fn keep_contents(&mut self) {
        let descriptor = self.descriptor_mut();
        descriptor.kept = descriptor.kept.max(descriptor.len);
    }

    /// Zeroes what an earlier user or message left before `end`.
    #[inline]
    pub(in crate::verbs) fn zero_up_to(&mut self, end: usize) {
        let Descriptor { len, kept, capacity, .. } = *self.descriptor();
        let (from, to) = (len.max(kept), end.min(capacity));
        if from < to {
            // SAFETY: the range is within the capacity, which `&mut self` owns.
            unsafe { self.start().add(from).write_bytes(0, to - from) };
        }
    }

    pub(in crate::verbs) fn memory(&self) -> &Registered {
        &self.descriptor().arena.as_ref().expect("only an idle descriptor has no arena").memory
    }

    #[inline(always)]
    fn descriptor(&self) -> &Descriptor {
        // SAFETY: the buffer owns the descriptor.
        unsafe { self.0.as_ref() }
    }

    #[inline(always)]
    fn descriptor_mut(&mut self) -> &mut Descriptor {
        // SAFETY: the buffer owns the descriptor.
        unsafe { self.0.as_mut() }
    }

    #[inline(always)]
    fn start(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.used().addr as usize)
    }

    #[cold]
    fn too_small(&self, len: usize) -> Error {
        Error::invalid(format!(
            "{len} bytes do not fit a buffer of {}; make it with a `capacity` of {len} or more",
            self.capacity()
        ))
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the length is within the capacity, all of which is initialised and kept alive by
        // the arena. The device writes it only while it is posted, and then the queue owns `self`.
        unsafe { slice::from_raw_parts(self.start(), self.descriptor().len) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and no other buffer overlaps this one.
        unsafe { slice::from_raw_parts_mut(self.start(), self.descriptor().len) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl io::Write for Buffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let taken = bytes.len().min(self.capacity() - self.len());
        self.extend_from_slice(&bytes[..taken]).map_err(io::Error::other)?;
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the pointer came from `Box::leak`, and this is its last use.
        recycle(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// Apart from `drop`, so that a buffer's address is never taken and it can stay in a register.
#[inline(never)]
fn recycle(mut descriptor: Box<Descriptor>) {
    // A loop, because a refused batch can make a list too long for recursion.
    Buffers(descriptor.next.take()).for_each(drop);
    if let Some(arena) = descriptor.arena.take()
        && let Some(idle) = &arena.idle
    {
        // The queue has room for every buffer of the pool.
        let _ = idle.push(descriptor);
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} of {} bytes)", self.len(), self.capacity())
    }
}

/// Part of a [`Buffer`], for posting. A range past the capacity fails the post.
///
/// After a receive or a read into a slice, the buffer's length is the end of what arrived, and
/// [`Buffer::set_len`] brings back the bytes beyond that were in use. Where a slice reaches past
/// the bytes in use, it finds zeros.
#[derive(Debug)]
pub struct Slice {
    pub(in crate::verbs) buffer: Buffer,
    pub(in crate::verbs) range: Range<usize>,
}

/// The buffers of a request, in the order in which they were posted.
#[derive(Default)]
pub struct Buffers(Option<Buffer>);

impl Buffers {
    #[inline(always)]
    pub(in crate::verbs) fn one(buffer: Buffer) -> Self {
        Self(Some(buffer))
    }

    #[inline(always)]
    pub(in crate::verbs) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    #[inline(always)]
    pub(in crate::verbs) fn first(&self) -> Option<&Buffer> {
        self.0.as_ref()
    }

    #[inline(always)]
    pub(in crate::verbs) fn first_mut(&mut self) -> Option<&mut Buffer> {
        self.0.as_mut()
    }

    /// The buffer of a list that has at most one.
    #[inline(always)]
    pub(in crate::verbs) fn into_only(self) -> Option<Buffer> {
        self.0
    }

    pub(in crate::verbs) fn for_each_mut(&mut self, mut visit: impl FnMut(&mut Buffer)) {
        let mut link = &mut self.0;
        while let Some(buffer) = link {
            visit(buffer);
            link = &mut buffer.descriptor_mut().next;
        }
    }

    /// These buffers, then those of `rest`.
    #[inline]
    pub(in crate::verbs) fn followed_by(mut self, rest: Self) -> Self {
        let mut link = &mut self.0;
        while let Some(buffer) = link {
            link = &mut buffer.descriptor_mut().next;
        }
        *link = rest.0;
        self
    }
}

impl Iterator for Buffers {
    type Item = Buffer;

    #[inline]
    fn next(&mut self) -> Option<Buffer> {
        let mut first = self.0.take()?;
        self.0 = first.descriptor_mut().next.take();
        Some(first)
    }
}

impl fmt::Debug for Buffers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = std::iter::successors(self.first(), |it| it.descriptor().next.as_ref());
        f.debug_list().entries(all).finish()
    }
}
