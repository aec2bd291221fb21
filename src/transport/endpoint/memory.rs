//! Registered memory and windows.

use std::sync::Arc;

use super::Endpoint;
use crate::{
    Error, Result,
    transport::{
        buffer::{Buffer, Registration},
        pinned::Pinned,
        window::{RemoteWindow, Window},
    },
    verbs::raw::Access,
};

/// Rendezvous reads the sender's memory into the receiver's. No peer can write either.
const RENDEZVOUS: Access = Access(Access::LOCAL_WRITE.0 | Access::REMOTE_READ.0);

impl Endpoint {
    /// Zeroed, registered memory, from which long messages move without a copy.
    ///
    /// It counts against the locked-memory limit on an adapter and holds a descriptor on `shm`, so
    /// allocate a few large buffers and reuse them.
    ///
    /// # Errors
    /// [`Exhausted`](crate::ErrorKind::Exhausted) at either limit, until something is freed.
    pub fn alloc(&mut self, len: usize) -> Result<Buffer> {
        let pinned = Arc::new(Pinned::allocate(self.engine()?.devices(), len, |_| RENDEZVOUS)?);
        self.engine.registry.insert(&pinned);
        Ok(Buffer::registered(pinned))
    }

    /// Registers the caller's memory, so that long messages within it need no registration of their
    /// own. A device whose `register_threshold` is `never`, as `shm`'s is, keeps to its pipeline.
    ///
    /// # Safety
    /// The range stays mapped, writable and backed by the same pages until the registration is
    /// dropped and every operation within it has completed. Peers may read all of it meanwhile.
    #[allow(unsafe_code)]
    pub unsafe fn register(&mut self, start: *mut u8, len: usize) -> Result<Registration> {
        if start.is_null() || len == 0 || start.addr().checked_add(len).is_none() {
            return Err(Error::invalid(format!("cannot register {len} bytes at {start:p}")));
        }
        let mut pinned = Pinned::borrowed(start, len);
        for (rail, device) in self.engine()?.devices().enumerate() {
            if device.attributes().remote_read_of_any_memory
                && device.settings().register_threshold() != usize::MAX
            {
                // SAFETY: the caller's contract. The device writes only for a receive into the range.
                unsafe { pinned.register(rail, device, RENDEZVOUS) }?;
            }
        }
        let pinned = Arc::new(pinned);
        self.engine.registry.insert(&pinned);
        Ok(Registration(pinned))
    }

    /// A window of `len` zeroed bytes. It has the costs and errors of [`Endpoint::alloc`].
    pub fn create_window(&mut self, len: usize) -> Result<Window> {
        Window::new(self.engine()?, len)
    }

    /// The window with this [key](Window::key). Its owner must be a peer.
    pub fn remote_window(&self, key: &[u8]) -> Result<RemoteWindow> {
        self.origin.check()?;
        RemoteWindow::new(&self.engine, key)
    }

    /// Writes `bytes` at `offset`, and returns when they can be reused. They are sure to be in the
    /// window only after [`Endpoint::flush`].
    pub fn put(&mut self, window: &RemoteWindow, offset: usize, bytes: &[u8]) -> Result<()> {
        self.engine()?.put(window, offset, bytes)
    }

    /// Reads the bytes at `offset`.
    pub fn get(&mut self, window: &RemoteWindow, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.engine()?.get(window, offset, bytes)
    }

    /// Adds to the 64-bit word at `offset`, a multiple of 8, and returns its old value.
    pub fn fetch_add(&mut self, window: &RemoteWindow, offset: usize, value: u64) -> Result<u64> {
        self.engine()?.atomic(window, offset, value, None)
    }

    /// Sets the 64-bit word at `offset`, a multiple of 8, to `new` if it is `expected`, and returns
    /// its old value.
    pub fn compare_swap(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        expected: u64,
        new: u64,
    ) -> Result<u64> {
        self.engine()?.atomic(window, offset, expected, Some(new))
    }

    /// Returns once every earlier put to this window's owner is visible there.
    pub fn flush(&mut self, window: &RemoteWindow) -> Result<()> {
        self.engine()?.flush_window(window)
    }
}
