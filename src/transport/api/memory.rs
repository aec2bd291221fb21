//! Registered memory.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::{Endpoint, ports::worth_registering};
use crate::{
    Error, Result,
    transport::memory::{Buffer, Pinned, Registration, working},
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
        let pinned = Arc::new(Pinned::allocate(
            worth_registering(self.all_devices()).iter(),
            len,
            |rail, device| self.access_for(rail, device),
        )?);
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
        for (rail, device) in working(worth_registering(self.all_devices())) {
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
}
