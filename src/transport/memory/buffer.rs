//! Memory that non-blocking calls own while they run.
#![allow(unsafe_code)]

use std::{
    fmt,
    ops::{Deref, DerefMut},
    slice,
    sync::Arc,
};

use super::{Pinned, inherited};
use crate::{Error, Result};

/// Bytes for a non-blocking send or receive: a `Vec<u8>`, or registered memory from
/// [`Endpoint::alloc`](crate::Endpoint::alloc).
///
/// Long messages move without a copy from any slice of registered memory, in blocking calls too.
/// Through an adapter a peer can read only the bytes that it is sent, and only until the send ends,
/// unless `trusted_peers` is set.
///
/// # Panics
/// A forked child that uses a registered buffer panics: the bytes are its parent's.
///
/// # Examples
/// ```
/// # use eagerlink::{Buffer, Config, Endpoint};
/// # let mut endpoint = Endpoint::open(Config::default().device("shm"))?;
/// let mut registered = endpoint.alloc(1 << 20)?;
/// registered.set_len(5)?;
/// registered.copy_from_slice(b"hello");
///
/// let heap = Buffer::from(b"hello".to_vec());
/// assert_eq!(registered[..], heap[..]);
/// # Ok::<(), eagerlink::Error>(())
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
    pub(in crate::transport) fn registered(pinned: Arc<Pinned>) -> Self {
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
    /// # Errors
    /// If `len` is more than the capacity.
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        let capacity = self.capacity();
        if len > capacity {
            return Err(Error::invalid(format!("{len} bytes do not fit a buffer of {capacity}")));
        }
        self.len = len;
        Ok(())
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

    /// Its start and length, which stay valid when the buffer is moved.
    #[inline]
    pub(in crate::transport) fn memory(&mut self) -> (*mut u8, usize) {
        match &mut self.storage {
            Storage::Heap(bytes) => (bytes.as_mut_ptr(), self.len),
            Storage::Registered(pinned) => (own(pinned), self.len),
        }
    }
}

impl From<Vec<u8>> for Buffer {
    #[inline]
    fn from(bytes: Vec<u8>) -> Self {
        Self { len: bytes.len(), storage: Storage::Heap(bytes) }
    }
}

impl From<Buffer> for Vec<u8> {
    fn from(buffer: Buffer) -> Self {
        buffer.into_vec()
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.storage {
            Storage::Heap(bytes) => &bytes[..self.len],
            // SAFETY: the pages are initialised and no peer may write them. The device writes them
            // only for an operation, which owns or mutably borrows this buffer.
            Storage::Registered(pinned) => unsafe { slice::from_raw_parts(own(pinned), self.len) },
        }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.storage {
            Storage::Heap(bytes) => &mut bytes[..self.len],
            // SAFETY: as in `deref`, and no other buffer has this memory.
            Storage::Registered(pinned) => unsafe {
                slice::from_raw_parts_mut(own(pinned), self.len)
            },
        }
    }
}

/// The start of pages that no other process holds a reference to.
#[inline]
fn own(pinned: &Pinned) -> *mut u8 {
    #[cold]
    fn refuse() -> ! {
        panic!("{}", inherited())
    }
    if pinned.origin.is_inherited() { refuse() } else { pinned.start() }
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
pub struct Registration(pub(in crate::transport) Arc<Pinned>);

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registration")
            .field("start", &self.0.start())
            .field("len", &self.0.len())
            .finish()
    }
}
