//! Memory that peers may write at any moment.
#![allow(unsafe_code)]

use std::{
    any::Any,
    fmt,
    ops::{Range, RangeBounds},
    sync::{
        Arc,
        atomic::{AtomicU8, AtomicU64, Ordering},
    },
};

use super::{Registered, RemoteMemory, Segment, within};
use crate::{
    Error, Result,
    verbs::raw::{SharedBytes, order_device_loads},
};

const WORD: usize = size_of::<u64>();

/// Registered memory that peers may write, under a key of its own.
///
/// Its bytes can change at any time, so it gives out no reference to them: they are copied in and
/// out, by any number of threads at once. A copy that overlaps a write, a peer's or a thread's, may
/// see any mix of old and new bytes. The key dies, and then the memory is freed, when this is
/// dropped and no [`ExposedSlice`], request or [window](crate::verbs::MemoryWindow) uses it.
///
/// There is no local compare-and-swap, because an adapter's atomics are not atomic against the
/// CPU's. Use a queue pair that is connected to this port.
///
/// ```
/// use eagerlink::verbs::{Device, RemoteAccess};
///
/// let memory = Device::open("shm")?.expose(4096, RemoteAccess::WRITE)?;
/// let for_the_peer = memory.remote().to_bytes();
/// memory.write(8, &7_u64.to_ne_bytes())?;
/// assert_eq!(memory.load_u64(8)?, 7);
/// # Ok::<(), eagerlink::Error>(())
/// ```
pub struct ExposedMemory(pub(in crate::verbs) Arc<Registered>);

/// A range of [`ExposedMemory`] to post: a request may send it, or receive or read into it, while
/// threads and peers go on using it. The completion gives nothing back.
#[derive(Clone)]
pub struct ExposedSlice {
    pub(in crate::verbs) memory: Arc<Registered>,
    pub(in crate::verbs) range: Range<usize>,
}

#[expect(clippy::len_without_is_empty, reason = "it is never empty")]
impl ExposedMemory {
    pub(super) fn new(memory: Registered) -> Self {
        Self(Arc::new(memory))
    }

    /// The length in bytes.
    #[inline]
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
    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.locate(offset, into.len())?;
        // SAFETY: the range is within the memory, which no reference to plain bytes covers.
        unsafe { self.bytes().read(offset, into) };
        Ok(())
    }

    /// Copies `bytes` to `offset`. What others write next to them meanwhile is not disturbed.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.locate(offset, bytes.len())?;
        // SAFETY: as in `read`.
        unsafe { self.bytes().write(offset, bytes) };
        Ok(())
    }

    #[inline]
    fn bytes(&self) -> SharedBytes {
        SharedBytes { start: self.0.start, len: self.0.len }
    }

    /// Loads one byte, with acquire ordering. That it is the last of a write says nothing of the
    /// others, unless [`Device::eager_gate`](crate::verbs::Device::eager_gate) is open.
    #[inline]
    pub fn load_u8(&self, offset: usize) -> Result<u8> {
        let place = self.locate(offset, 1)?;
        let skip = place.addr() % WORD;
        // SAFETY: it is the cell that `for_cells` takes for this byte: its word if all of that is
        // within the memory, and otherwise the byte.
        let value = unsafe {
            match offset.checked_sub(skip).is_some_and(|start| start + WORD <= self.len()) {
                true => AtomicU64::from_ptr(place.sub(skip).cast())
                    .load(Ordering::Acquire)
                    .to_ne_bytes()[skip],
                false => AtomicU8::from_ptr(place).load(Ordering::Acquire),
            }
        };
        order_device_loads();
        Ok(value)
    }

    /// Loads an aligned word in one piece, with acquire ordering.
    #[inline]
    pub fn load_u64(&self, offset: usize) -> Result<u64> {
        let value = self.word(offset)?.load(Ordering::Acquire);
        order_device_loads();
        Ok(value)
    }

    /// Stores an aligned word in one piece, with release ordering.
    #[inline]
    pub fn store_u64(&self, offset: usize, value: u64) -> Result<()> {
        self.word(offset).map(|word| word.store(value, Ordering::Release))
    }

    /// Part of this memory, to send from or to fill.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<ExposedSlice> {
        Ok(ExposedSlice { range: within(range, self.len())?, memory: self.0.clone() })
    }

    /// Names part of this memory for [`RawSegments`](super::RawSegments).
    pub fn segment(&self, offset: usize, len: usize) -> Result<Segment> {
        self.0.segment(self.locate(offset, len)?, len)
    }

    /// Whether a slice, a request or a window uses the memory, and would outlast a drop.
    pub fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    /// Deregisters memory from [`MemoryOptions::expose_owned`](super::MemoryOptions::expose_owned),
    /// and returns the value that it was made from.
    ///
    /// # Errors
    /// If it [is in use](Self::is_in_use) or was not made from a `T`, either of which drops it, or
    /// the device does not let go of it.
    pub fn into_owner<T: Any>(self) -> Result<T> {
        let in_use = || Error::invalid("a slice, a request or a window still uses this memory");
        Arc::into_inner(self.0).ok_or_else(in_use)?.into_owner()
    }

    #[inline]
    fn word(&self, offset: usize) -> Result<&AtomicU64> {
        let place = self.locate(offset, WORD)?;
        if !place.addr().is_multiple_of(WORD) {
            return Err(Error::invalid(format!("offset {offset} is not aligned to {WORD}")));
        }
        // SAFETY: it is an aligned word within the memory, which `for_cells` takes whole too.
        Ok(unsafe { AtomicU64::from_ptr(place.cast()) })
    }

    #[inline]
    fn locate(&self, offset: usize, len: usize) -> Result<*mut u8> {
        if offset.checked_add(len).is_none_or(|end| end > self.len()) {
            return Err(self.misfit(offset, len));
        }
        Ok(self.0.start.wrapping_add(offset))
    }

    #[cold]
    fn misfit(&self, offset: usize, len: usize) -> Error {
        Error::invalid(format!("{len} bytes at {offset} are not within {}", self.len()))
    }
}

impl fmt::Debug for ExposedMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ExposedMemory({} bytes on {})", self.len(), self.0.device.name())
    }
}

impl fmt::Debug for ExposedSlice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ExposedSlice({:?} on {})", self.range, self.memory.device.name())
    }
}
