//! Memory that peers may write at any moment.
#![allow(unsafe_code)]

use std::{
    any::Any,
    fmt,
    sync::atomic::{AtomicU8, AtomicU64, Ordering},
};

use super::{RemoteMemory, Segment, registered::Registered};
use crate::{Error, Result, verbs::raw::order_device_loads};

const WORD: usize = size_of::<u64>();

/// Registered memory that peers may write, under a key of its own.
///
/// Its bytes can change at any time, so it gives out no reference to them: they are copied in and
/// out. A copy that overlaps a peer's write may see any mix of old and new bytes. Dropping it
/// kills the key before the memory is freed.
///
/// There is no local compare-and-swap, because an adapter's atomics are not atomic against the
/// CPU's. Use a queue pair that is connected to this port.
///
/// ```
/// use eagerlink::verbs::{Device, RemoteAccess};
///
/// let mut memory = Device::open("shm")?.expose(4096, RemoteAccess::WRITE)?;
/// let for_the_peer = memory.remote().to_bytes();
/// memory.write(8, &7_u64.to_ne_bytes())?;
/// assert_eq!(memory.load_u64(8)?, 7);
/// # Ok::<(), eagerlink::Error>(())
/// ```
pub struct ExposedMemory(pub(super) Registered);

#[expect(clippy::len_without_is_empty, reason = "it is never empty")]
impl ExposedMemory {
    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// What a peer needs in order to reach this memory.
    pub fn remote(&self) -> RemoteMemory {
        self.0.remote()
    }

    /// Copies the bytes at `offset` into `into`.
    ///
    /// # Errors
    /// Here and in the other accessors, if the range is not within the memory.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let mut source = self.locate(offset, into.len(), 1)?;
        let (head, rest) = into.split_at_mut(source.align_offset(WORD).min(into.len()));
        let (words, tail) = rest.as_chunks_mut::<WORD>();
        // SAFETY: `locate` checked the range, and the words are aligned. Volatile reads let the
        // compiler assume nothing about bytes that a device changes.
        unsafe {
            for byte in head {
                (*byte, source) = (source.read_volatile(), source.add(1));
            }
            for word in words {
                *word = source.cast::<u64>().read_volatile().to_ne_bytes();
                source = source.add(WORD);
            }
            for byte in tail {
                (*byte, source) = (source.read_volatile(), source.add(1));
            }
        }
        Ok(())
    }

    /// Copies `bytes` to `offset`.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let mut target = self.locate(offset, bytes.len(), 1)?;
        let (head, rest) = bytes.split_at(target.align_offset(WORD).min(bytes.len()));
        let (words, tail) = rest.as_chunks::<WORD>();
        // SAFETY: as in `read`, and `&mut self` keeps out this process's other accesses.
        unsafe {
            for &byte in head {
                target.write_volatile(byte);
                target = target.add(1);
            }
            for &word in words {
                target.cast::<u64>().write_volatile(u64::from_ne_bytes(word));
                target = target.add(WORD);
            }
            for &byte in tail {
                target.write_volatile(byte);
                target = target.add(1);
            }
        }
        Ok(())
    }

    /// Loads one byte, with acquire ordering. That it is the last of a write says nothing of the
    /// others, unless [`Device::eager_gate`](crate::verbs::Device::eager_gate) is open.
    #[inline]
    pub fn load_u8(&self, offset: usize) -> Result<u8> {
        let byte = self.locate(offset, 1, 1)?;
        // SAFETY: `locate` checked the range, and this process writes only through `&mut self`.
        let value = unsafe { AtomicU8::from_ptr(byte) }.load(Ordering::Acquire);
        order_device_loads();
        Ok(value)
    }

    /// Loads an aligned word in one piece, with acquire ordering.
    #[inline]
    pub fn load_u64(&self, offset: usize) -> Result<u64> {
        let word = self.locate(offset, WORD, WORD)?;
        // SAFETY: as in `load_u8`, and `locate` checked the alignment.
        let value = unsafe { AtomicU64::from_ptr(word.cast()) }.load(Ordering::Acquire);
        order_device_loads();
        Ok(value)
    }

    /// Stores an aligned word in one piece, with release ordering.
    #[inline]
    pub fn store_u64(&mut self, offset: usize, value: u64) -> Result<()> {
        let word = self.locate(offset, WORD, WORD)?;
        // SAFETY: as in `load_u64`.
        unsafe { AtomicU64::from_ptr(word.cast()) }.store(value, Ordering::Release);
        Ok(())
    }

    /// Names part of this memory for [`RawSegments`](super::RawSegments).
    pub fn segment(&self, offset: usize, len: usize) -> Result<Segment> {
        self.0.segment(self.locate(offset, len, 1)?, len)
    }

    /// Deregisters memory from [`MemoryOptions::expose_owned`](super::MemoryOptions::expose_owned),
    /// and returns the value that it was made from.
    ///
    /// # Errors
    /// If it was not made from a `T`, which drops it, or the device does not let go of it.
    pub fn into_owner<T: Any>(self) -> Result<T> {
        self.0.into_owner()
    }

    #[inline]
    fn locate(&self, offset: usize, len: usize, alignment: usize) -> Result<*mut u8> {
        let place = self.0.start.wrapping_add(offset);
        if offset.checked_add(len).is_none_or(|end| end > self.len()) {
            let size = self.len();
            return Err(Error::invalid(format!("{len} bytes at {offset} are not within {size}")));
        }
        if !place.addr().is_multiple_of(alignment) {
            return Err(Error::invalid(format!("offset {offset} is not aligned to {alignment}")));
        }
        Ok(place)
    }
}

impl fmt::Debug for ExposedMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ExposedMemory({} bytes on {})", self.len(), self.0.device.name())
    }
}
