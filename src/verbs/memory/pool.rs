//! Many buffers under one registration.
#![allow(unsafe_code)]

use std::{fmt, sync::Arc};

use crossbeam_queue::ArrayQueue;

use super::{
    Buffer,
    buffer::{Arena, Descriptor},
    registered::Registered,
};
use crate::verbs::raw::Access;

/// Buffers of one size, registered once. A buffer returns when it is dropped, on any thread.
///
/// Clones share the buffers. The memory lives until the pool and all its buffers are gone.
///
/// ```
/// use eagerlink::verbs::Device;
///
/// let pool = Device::open("shm")?.buffer_pool(2, 1024)?;
/// let buffer = pool.take().unwrap();
/// assert_eq!(pool.available(), 1);
/// std::thread::spawn(move || drop(buffer)).join().unwrap();
/// assert_eq!(pool.available(), 2);
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Clone)]
pub struct BufferPool(Arc<Arena>);

impl BufferPool {
    /// Buffers start on cache lines of their own.
    pub(super) const ALIGNMENT: usize = 64;

    /// Cuts `memory` into buffers of `capacity` bytes.
    pub(super) fn new(memory: Registered, capacity: usize) -> Self {
        assert!(!memory.access.contains(Access::REMOTE_WRITE));
        let stride = capacity.next_multiple_of(Self::ALIGNMENT);
        let idle = ArrayQueue::new(memory.len / stride);
        for index in 0..idle.capacity() {
            // SAFETY: whole strides lie within the memory, and do not overlap.
            let _ = idle.push(unsafe { Descriptor::new(&memory, index * stride, capacity) });
        }
        Self(Arc::new(Arena { memory, idle: Some(idle) }))
    }

    /// An empty buffer, or `None` while all are out. It neither locks nor allocates.
    #[inline]
    pub fn take(&self) -> Option<Buffer> {
        let descriptor = self.0.idle.as_ref()?.pop()?;
        // SAFETY: an arena's queue holds only its own descriptors.
        Some(unsafe { Buffer::new(descriptor, self.0.clone()) })
    }

    /// How many buffers are in the pool now.
    pub fn available(&self) -> usize {
        self.0.idle.as_ref().map_or(0, ArrayQueue::len)
    }
}

impl fmt::Debug for BufferPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BufferPool({} available on {})", self.available(), self.0.memory.device.name())
    }
}
