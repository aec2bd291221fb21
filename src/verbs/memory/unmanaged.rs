//! Raw pointers, for runtimes that manage their own memory.
#![allow(unsafe_code)]

use std::fmt;

use super::{Registered, RemoteMemory};
use crate::{Error, Result, verbs::raw::Sge};

/// Keys to memory that the caller manages, from [`register_raw`](super::MemoryOptions::register_raw).
pub struct RawRegistration(pub(in crate::verbs) Registered);

impl RawRegistration {
    /// Names `len` bytes at `start` for [`RawSegments`].
    ///
    /// # Errors
    /// If they are not within the registration, or are more than 4 GiB.
    #[inline]
    pub fn segment(&self, start: *const u8, len: usize) -> Result<Segment> {
        self.0.segment(start, len)
    }

    /// What a peer needs in order to reach this memory.
    pub fn remote(&self) -> RemoteMemory {
        self.0.remote()
    }

    /// As dropping, but reports failure, after which the memory must never be reused.
    pub fn deregister(mut self) -> Result<()> {
        self.0.deregister()
    }
}

impl fmt::Debug for RawRegistration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RawRegistration({} bytes on {})", self.0.len, self.0.device.name())
    }
}

impl Registered {
    pub(in crate::verbs) fn remote(&self) -> RemoteMemory {
        RemoteMemory::new(self.start.expose_provenance() as u64, self.len as u64, self.rkey)
    }

    #[inline]
    pub(super) fn segment(&self, start: *const u8, len: usize) -> Result<Segment> {
        let end = start.addr().checked_sub(self.start.addr()).and_then(|at| at.checked_add(len));
        match u32::try_from(len) {
            Ok(length) if end.is_some_and(|end| end <= self.len) => {
                Ok(Segment(Sge { addr: start.expose_provenance() as u64, length, lkey: self.lkey }))
            }
            _ => Err(Error::invalid(format!(
                "{len} bytes at {start:p} are not one segment of the {} registered at {:p}",
                self.len, self.start
            ))),
        }
    }
}

/// An address, a length and a local key. It keeps nothing alive.
#[derive(Clone, Copy, Debug)]
pub struct Segment(pub(in crate::verbs) Sge);

impl Segment {
    /// An `ibv_sge` for memory that other code registered, such as a dma-buf.
    pub const fn new(address: u64, len: u32, lkey: u32) -> Self {
        Self(Sge { addr: address, length: len, lkey })
    }
}

/// Segments to post in place of buffers, with any operation.
///
/// ```
/// use eagerlink::verbs::{Device, RawSegments, Rc, RemoteAccess, Request};
/// # use std::time::Duration;
/// # let device = Device::open("shm")?;
/// # let mut cq = device.completion_queue(256)?;
/// # let qp = device.queue_pair::<Rc>().build(&cq)?;
/// # let address = qp.address();
/// # let mut qp = qp.connect(&address)?;
/// # let target = device.expose(64, RemoteAccess::WRITE)?;
///
/// let mut bytes = [7_u8; 64];
/// let start = bytes.as_mut_ptr();
/// // SAFETY: `bytes` outlives the registration, and is left alone until the completion.
/// let keys = unsafe { device.memory().register_raw(start, 64, RemoteAccess::NONE) }?;
/// let segments = [keys.segment(start, 64)?];
/// qp.post(Request::write(unsafe { RawSegments::new(&segments) }, target.remote()))?;
/// cq.wait(Duration::MAX)?.result()?;
/// keys.deregister()?;
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Debug)]
pub struct RawSegments<'a>(pub(in crate::verbs) &'a [Segment]);

impl<'a> RawSegments<'a> {
    /// Vouches for `segments`, for one request.
    ///
    /// # Safety
    /// The segments are registered in the protection domain of the queue that they are posted to,
    /// and stay so until the post fails or the request is known to be over: its completion has been
    /// polled, or, if it is unsignalled, a later one of its queue. For that long nothing writes the
    /// bytes of a send or a write, and nothing touches those of a receive, a read or an atomic.
    #[inline]
    pub unsafe fn new(segments: &'a [Segment]) -> Self {
        Self(segments)
    }
}
