//! Memory that non-blocking calls own while they run.
#![allow(unsafe_code)]

use std::{
    fmt,
    mem::ManuallyDrop,
    ops::{Deref, DerefMut},
    ptr::NonNull,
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
    // Two words move in registers. Any more are copied by wide loads, and such a load of recent stores
    // waits for every store before it, a ring's included.
    /// The bytes of a small vector, or else a boxed [`Storage`].
    pointer: NonNull<u8>,
    /// The length, and above it either [`BOXED`] or the vector's own length and capacity.
    sizes: u64,
}

const SIZE_BITS: u32 = 21;
const LARGEST_SMALL: usize = (1 << SIZE_BITS) - 1;
const BOXED: u64 = 1 << 63;

enum Storage {
    Heap(Vec<u8>),
    Registered(Arc<Pinned>),
}

// SAFETY: it owns a `Storage`, which is both.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    pub(in crate::transport) fn registered(pinned: Arc<Pinned>) -> Self {
        Self::in_a_box(pinned.len(), Storage::Registered(pinned))
    }

    fn in_a_box(len: usize, storage: Storage) -> Self {
        let pointer = NonNull::from(Box::leak(Box::new(storage))).cast();
        Self { pointer, sizes: BOXED | len as u64 }
    }

    #[inline(always)]
    fn is_boxed(&self) -> bool {
        self.sizes & BOXED != 0
    }

    fn boxed(&self) -> Option<&Storage> {
        // SAFETY: `in_a_box` made the pointer, and the buffer owns the box.
        self.is_boxed().then(|| unsafe { self.pointer.cast().as_ref() })
    }

    /// The bits of `sizes` that hold the length.
    #[inline(always)]
    fn len_mask(&self) -> u64 {
        if self.is_boxed() { !BOXED } else { LARGEST_SMALL as u64 }
    }

    /// The length that the buffer was made with.
    pub fn capacity(&self) -> usize {
        match self.boxed() {
            None => small_size(self.sizes, 1),
            Some(Storage::Heap(bytes)) => bytes.len(),
            Some(Storage::Registered(pinned)) => pinned.len(),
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
        self.sizes = self.sizes & !self.len_mask() | len as u64;
        Ok(())
    }

    /// Whether it came from [`Endpoint::alloc`](crate::Endpoint::alloc).
    pub fn is_registered(&self) -> bool {
        matches!(self.boxed(), Some(Storage::Registered(_)))
    }

    /// The bytes as a vector. Registered memory is copied.
    pub fn into_vec(self) -> Vec<u8> {
        if self.is_registered() {
            return self.to_vec();
        }
        let (len, this) = (self.len(), ManuallyDrop::new(self));
        // SAFETY: the buffer is not dropped.
        let Storage::Heap(mut bytes) = (unsafe { unpack(this.pointer, this.sizes) }) else {
            unreachable!("it is not registered")
        };
        bytes.truncate(len);
        bytes
    }

    /// Its start and length, which stay valid when the buffer is moved.
    #[inline]
    pub(in crate::transport) fn memory(&mut self) -> (*mut u8, usize) {
        if !self.is_boxed() {
            return (self.pointer.as_ptr(), small_size(self.sizes, 0));
        }
        // SAFETY: as in `boxed`.
        let start = match unsafe { self.pointer.cast().as_mut() } {
            Storage::Heap(bytes) => bytes.as_mut_ptr(),
            Storage::Registered(pinned) => own(pinned),
        };
        (start, (self.sizes & !BOXED) as usize)
    }
}

#[inline(always)]
fn small_size(sizes: u64, field: u32) -> usize {
    (sizes >> (field * SIZE_BITS)) as usize & LARGEST_SMALL
}

/// # Safety
/// These are the fields of a buffer that is neither used nor dropped afterwards.
unsafe fn unpack(pointer: NonNull<u8>, sizes: u64) -> Storage {
    let (len, capacity) = (small_size(sizes, 1), small_size(sizes, 2));
    // SAFETY: they came from such a vector or box.
    unsafe {
        match sizes & BOXED {
            0 => Storage::Heap(Vec::from_raw_parts(pointer.as_ptr(), len, capacity)),
            _ => *Box::from_raw(pointer.cast().as_ptr()),
        }
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        /// Takes values, so that a caller's buffer needs no address.
        #[inline(never)]
        unsafe fn free(pointer: NonNull<u8>, sizes: u64) {
            // SAFETY: as below.
            drop(unsafe { unpack(pointer, sizes) });
        }
        // SAFETY: this is its last use.
        unsafe { free(self.pointer, self.sizes) }
    }
}

impl From<Vec<u8>> for Buffer {
    #[inline]
    fn from(bytes: Vec<u8>) -> Self {
        if bytes.capacity() > LARGEST_SMALL {
            return Self::in_a_box(bytes.len(), Storage::Heap(bytes));
        }
        let (start, len, capacity) = bytes.into_raw_parts();
        let (len, capacity) = (len as u64, capacity as u64);
        let sizes = len | len << SIZE_BITS | capacity << (2 * SIZE_BITS);
        Self { pointer: NonNull::new(start).expect("no vector is at null"), sizes }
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
        let start = match self.boxed() {
            None => self.pointer.as_ptr(),
            Some(Storage::Heap(bytes)) => bytes.as_ptr(),
            Some(Storage::Registered(pinned)) => own(pinned),
        };
        // SAFETY: that many bytes are initialised, and no peer may write them. The device writes them
        // only for an operation, which owns or mutably borrows this buffer.
        unsafe { slice::from_raw_parts(start, (self.sizes & self.len_mask()) as usize) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        let (start, len) = self.memory();
        // SAFETY: as in `deref`, and no other buffer has this memory.
        unsafe { slice::from_raw_parts_mut(start, len) }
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
            .field("len", &(self.sizes & self.len_mask()))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vector_comes_back_as_it_was_on_both_sides_of_the_largest_small_one() {
        for capacity in [0, 9, LARGEST_SMALL, LARGEST_SMALL + 1] {
            for len in [0, capacity / 2, capacity] {
                let mut bytes = Vec::with_capacity(capacity);
                bytes.resize(len, 7);
                let (start, mut buffer) = (bytes.as_ptr(), Buffer::from(bytes));
                assert_eq!((buffer.as_ptr(), buffer.len()), (start, len));
                assert!(buffer.set_len(len + 1).is_err());
                buffer.set_len(len / 3).unwrap();
                assert_eq!((buffer.as_mut().len(), buffer.capacity()), (len / 3, len));
                let bytes = buffer.into_vec();
                assert!(bytes.capacity() == capacity && bytes == vec![7; len / 3]);
            }
        }
    }
}
