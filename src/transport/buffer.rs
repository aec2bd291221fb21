//! Memory that non-blocking calls own while they run.
#![allow(unsafe_code)]

use std::{
    fmt,
    ops::{Deref, DerefMut},
    slice,
    sync::Arc,
};

use super::pinned::Pinned;

/// Bytes for a non-blocking send or receive: a `Vec<u8>`, or registered memory from
/// [`Endpoint::alloc`](crate::Endpoint::alloc).
///
/// Long messages move without a copy from any slice of registered memory, in blocking calls too.
/// Peers that were sent a part of such a buffer can read all of it for as long as it lives.
///
/// ```
/// let mut buffer = eagerlink::Buffer::from(b"hello world".to_vec());
/// buffer.set_len(5);
/// assert_eq!(&buffer[..], b"hello");
/// ```
pub struct Buffer {
    storage: Storage,
    len: usize,
}

enum Storage {
    Heap(Vec<u8>),
    Registered(Arc<Pinned>),
}

impl Buffer {
    pub(super) fn registered(pinned: Arc<Pinned>) -> Self {
        Self { len: pinned.len(), storage: Storage::Registered(pinned) }
    }

    /// The length that the buffer was made with.
    pub fn capacity(&self) -> usize {
        match &self.storage {
            Storage::Heap(bytes) => bytes.len(),
            Storage::Registered(pinned) => pinned.len(),
        }
    }

    /// Sets how many bytes a send takes and a receive may fill. No byte is changed.
    ///
    /// # Panics
    /// If `len` exceeds the capacity.
    pub fn set_len(&mut self, len: usize) {
        assert!(len <= self.capacity(), "length {len} exceeds the capacity {}", self.capacity());
        self.len = len;
    }

    /// Whether it came from [`Endpoint::alloc`](crate::Endpoint::alloc).
    pub fn is_registered(&self) -> bool {
        matches!(self.storage, Storage::Registered(_))
    }

    /// The bytes as a vector. Registered memory is copied.
    pub fn into_vec(self) -> Vec<u8> {
        match self.storage {
            Storage::Heap(mut bytes) => {
                bytes.truncate(self.len);
                bytes
            }
            Storage::Registered(_) => self.to_vec(),
        }
    }

    /// Stays valid when the buffer is moved.
    pub(super) fn start(&mut self) -> *mut u8 {
        match &mut self.storage {
            Storage::Heap(bytes) => bytes.as_mut_ptr(),
            Storage::Registered(pinned) => pinned.start(),
        }
    }
}

impl From<Vec<u8>> for Buffer {
    fn from(bytes: Vec<u8>) -> Self {
        Self { len: bytes.len(), storage: Storage::Heap(bytes) }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.storage {
            Storage::Heap(bytes) => &bytes[..self.len],
            // SAFETY: the pages are initialised and no peer may write them. The device writes them
            // only for an operation, which owns or mutably borrows this buffer.
            Storage::Registered(pinned) => unsafe {
                slice::from_raw_parts(pinned.start(), self.len)
            },
        }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and no other buffer has this memory.
        unsafe { slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("len", &self.len)
            .field("registered", &self.is_registered())
            .finish()
    }
}

/// Keeps the caller's memory registered: see [`Endpoint::register`](crate::Endpoint::register).
#[must_use = "the memory is deregistered when this is dropped"]
pub struct Registration(pub(super) Arc<Pinned>);

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registration")
            .field("start", &self.0.start())
            .field("len", &self.0.len())
            .finish()
    }
}
