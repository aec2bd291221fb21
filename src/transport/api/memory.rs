//! Registered memory and windows.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::{Endpoint, blocking};
use crate::{
    Error, Result,
    transport::{
        memory::{Buffer, Pinned, Registration, RemoteWindow, Window},
        proto::Verb,
        worker::Worker,
    },
    verbs::{Device, raw::Access},
};

impl Endpoint {
    /// Zeroed, registered memory, from which long messages move without a copy.
    ///
    /// It counts against the locked-memory limit on an adapter and holds a descriptor on `shm`, so
    /// allocate a few large buffers and reuse them.
    ///
    /// # Errors
    /// [`Exhausted`](crate::ErrorKind::Exhausted) at either limit, until something is freed.
    pub fn alloc(&mut self, len: usize) -> Result<Buffer> {
        self.check()?;
        let pinned = Arc::new(Pinned::allocate(self.all_devices().iter(), len, |rail, device| {
            self.access_for(rail, device)
        })?);
        self.enter()?.registry().insert(&pinned);
        Ok(Buffer::registered(pinned))
    }

    /// Registers the caller's memory, so that long messages within it need no registration of their
    /// own. A device whose `register_threshold` is `never` keeps to its pipeline.
    ///
    /// # Safety
    /// The range stays mapped, writable and backed by the same pages until the registration is
    /// dropped and every operation within it has completed. With `trusted_peers`, or on `shm`,
    /// peers may read all of it meanwhile.
    pub unsafe fn register(&mut self, start: *mut u8, len: usize) -> Result<Registration> {
        if start.is_null() || len == 0 || start.addr().checked_add(len).is_none() {
            return Err(Error::invalid(format!("cannot register {len} bytes at {start:p}")));
        }
        let mut pinned = Pinned::borrowed(start, len);
        self.check()?;
        for (rail, device) in self.devices().enumerate() {
            if device.attributes().remote_read_of_any_memory
                && device.settings().register_threshold() != usize::MAX
            {
                // SAFETY: the caller's contract. The device writes only for a receive into the range.
                unsafe { pinned.register(rail, device, self.access_for(rail, device)) }?;
            }
        }
        let pinned = Arc::new(pinned);
        self.enter()?.registry().insert(&pinned);
        Ok(Registration(pinned))
    }

    fn access_for(&self, rail: usize, device: &Device) -> Access {
        let access = self.view().map(|mut worker| worker.registry().access(rail, device));
        access.unwrap_or(Access::LOCAL_WRITE).relaxed()
    }

    /// A window of `len` zeroed bytes. It has the costs and errors of [`Endpoint::alloc`].
    pub fn create_window(&mut self, len: usize) -> Result<Window> {
        self.check()?;
        Window::new(self.all_devices(), self.address().key, len)
    }

    /// The window with this [key](Window::key). Its owner must be a peer.
    pub fn remote_window(&self, key: &[u8]) -> Result<RemoteWindow> {
        self.check()?;
        RemoteWindow::new(key, |owner| {
            let mut directory = self.control().directory();
            directory
                .find(owner)
                .inspect(|&peer| _ = directory.get(peer).map(|it| it.is_known = true))
        })
    }

    /// Writes `bytes` at `offset`, and returns when they can be reused. They are sure to be in the
    /// window only after [`Endpoint::flush`].
    pub fn put(&mut self, window: &RemoteWindow, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: a put only reads.
        unsafe { self.access(window, offset, Verb::Put, bytes.as_ptr(), bytes.len()) }
    }

    /// Reads the bytes at `offset`.
    pub fn get(&mut self, window: &RemoteWindow, offset: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the bytes are borrowed mutably.
        unsafe { self.access(window, offset, Verb::Get, bytes.as_mut_ptr(), bytes.len()) }
    }

    /// Adds to the 64-bit word at `offset`, a multiple of 8, and returns its old value.
    pub fn fetch_add(&mut self, window: &RemoteWindow, offset: usize, value: u64) -> Result<u64> {
        self.atomic(window, offset, Verb::FetchAdd(value))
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
        self.atomic(window, offset, Verb::CompareSwap { expected, new })
    }

    /// Returns once every earlier put to this window's owner is visible there.
    ///
    /// # Errors
    /// If one of them was refused, as by a window that is closed.
    pub fn flush(&mut self, window: &RemoteWindow) -> Result<()> {
        let (mut waiter, mut byte) = (self.waiter()?, [0]);
        let start = |worker: &mut Worker, loan| worker.start_flush(window, loan);
        // SAFETY: the byte is a local.
        let outcome = unsafe { blocking::call(&mut *waiter, byte.as_mut_ptr(), 1, None, start) };
        waiter.take_lost_put(window).map_or(outcome.map(drop), Err)
    }

    fn atomic(&mut self, window: &RemoteWindow, offset: usize, verb: Verb) -> Result<u64> {
        let mut old = [0; 8];
        // SAFETY: the bytes are a local.
        unsafe { self.access(window, offset, verb, old.as_mut_ptr(), old.len()) }?;
        Ok(u64::from_ne_bytes(old))
    }

    /// # Safety
    /// The range is readable for a put, and otherwise writable.
    unsafe fn access(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        verb: Verb,
        bytes: *const u8,
        len: usize,
    ) -> Result<()> {
        let start = |worker: &mut Worker, loan| worker.start_access(window, offset, verb, loan);
        // SAFETY: the caller's contract.
        unsafe { blocking::call(&mut *self.waiter()?, bytes, len, None, start) }.map(drop)
    }
}
