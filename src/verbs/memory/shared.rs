//! Registered bytes that nobody may change, so any number of requests can read them.
#![allow(unsafe_code)]

use std::{
    fmt,
    ops::{Deref, RangeBounds},
    ptr, slice,
    sync::Arc,
};

use super::{Buffer, Registered, RemoteMemory, within};
use crate::Result;

/// A range of registered bytes that nobody can change, from [`Buffer::share`] or
/// [`MemoryOptions::share`](super::MemoryOptions::share).
///
/// Clones and slices share the bytes, on any thread. A request holds one until it is over, so the
/// same bytes can be on their way to many peers. Its completion gives nothing back.
///
/// ```
/// use eagerlink::verbs::{Device, Inline, Request};
/// use std::sync::Arc;
///
/// let table: Arc<[u8]> = Arc::from(*b"one two three");
/// let shared = Device::open("shm")?.memory().share(table)?;
/// let whole = Request::send(&shared);
/// let gathered = Request::send((Inline(b"found "), shared.slice(..4)?, shared.slice(8..)?));
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Clone)]
pub struct SharedBuffer {
    pub(in crate::verbs) frozen: Arc<Frozen>,
    pub(in crate::verbs) address: usize,
    len: usize,
}

pub(in crate::verbs) enum Frozen {
    Buffer(Buffer),
    /// Registered without any right to write.
    ReadOnly(Registered),
}

impl Buffer {
    /// Freezes the bytes in use, so that many requests can send them, or parts of them, at once.
    /// It allocates a reference count.
    pub fn share(self) -> SharedBuffer {
        let (address, len) = (self.used().addr as usize, self.len());
        SharedBuffer { frozen: Arc::new(Frozen::Buffer(self)), address, len }
    }
}

impl SharedBuffer {
    pub(super) fn over(memory: Registered) -> Self {
        let (address, len) = (memory.start.expose_provenance(), memory.len);
        Self { frozen: Arc::new(Frozen::ReadOnly(memory)), address, len }
    }

    /// Part of these bytes.
    ///
    /// # Errors
    /// If `range` is not within them.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = within(range, self.len)?;
        let address = self.address + range.start;
        Ok(Self { frozen: self.frozen.clone(), address, len: range.len() })
    }

    /// What a peer needs in order to read these bytes, if they were registered with
    /// [`remote_read`](super::MemoryOptions::remote_read). The key covers the whole registration.
    pub fn remote(&self) -> Option<RemoteMemory> {
        self.memory().readable(self.as_ptr(), self.len)
    }

    /// The whole buffer that [`Buffer::share`] froze.
    ///
    /// # Errors
    /// Gives `self` back while a clone or a request holds the bytes, or if they were no buffer.
    pub fn into_buffer(self) -> Result<Buffer, Self> {
        match Arc::try_unwrap(self.frozen) {
            Ok(Frozen::Buffer(buffer)) => Ok(buffer),
            Ok(read_only) => Err(Self { frozen: Arc::new(read_only), ..self }),
            Err(frozen) => Err(Self { frozen, ..self }),
        }
    }

    #[inline]
    pub(in crate::verbs) fn memory(&self) -> &Registered {
        match &*self.frozen {
            Frozen::Buffer(buffer) => buffer.memory(),
            Frozen::ReadOnly(memory) => memory,
        }
    }
}

impl Deref for SharedBuffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range is within what `frozen` keeps alive, and nothing can write that.
        unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(self.address), self.len) }
    }
}

impl AsRef<[u8]> for SharedBuffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for SharedBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedBuffer({} bytes)", self.len)
    }
}
