//! Memory that is registered with an endpoint's devices.
#![allow(unsafe_code)]

use std::mem;

use super::Origin;
use crate::{
    Result,
    verbs::{
        Device,
        raw::{Access, Pages, Region, Span},
    },
};

/// An endpoint has a device for its own host, up to two ports for the network, or both.
pub const MAX_RAILS: usize = 3;

pub struct Pinned {
    start: usize,
    len: usize,
    regions: [Option<(Box<dyn Region>, Access)>; MAX_RAILS],
    /// `None` for the caller's memory.
    pages: Option<Pages>,
    /// A forked child shares the pages with its parent, or lacks them.
    pub origin: Origin,
}

impl Pinned {
    /// New zeroed memory, registered with each device for what `access` gives it.
    pub fn allocate<'a>(
        devices: impl Iterator<Item = &'a Device> + Clone,
        len: usize,
        mut access: impl FnMut(usize, &Device) -> Access,
    ) -> Result<Self> {
        let on_shm = devices.clone().any(|device| device.attributes().host_id.is_some());
        let pages = Pages::at_new_address(len, on_shm)?;
        let mut pinned = Self::borrowed(pages.start(), len);
        pinned.pages = Some(pages);
        for (rail, device) in working(devices) {
            // SAFETY: the pages are ours, and `drop` frees them only after deregistering.
            unsafe { pinned.register(rail, device, access(rail, device)) }?;
        }
        Ok(pinned)
    }

    /// The caller's memory, not registered anywhere yet.
    pub fn borrowed(start: *mut u8, len: usize) -> Self {
        let (start, origin) = (start.expose_provenance(), Origin::this_process());
        Self { start, len, regions: Default::default(), pages: None, origin }
    }

    /// # Safety
    /// As for [`Domain::register`](crate::verbs::raw::Domain::register), until `self` is dropped.
    pub unsafe fn register(&mut self, rail: usize, device: &Device, access: Access) -> Result<()> {
        let file = self.pages.as_ref().and_then(Pages::file);
        let span = Span { file, ..Span::new(self.start(), self.len.max(1)) };
        // SAFETY: the caller's contract.
        self.regions[rail] =
            Some((unsafe { device.domain().clone().register(span, access) }?, access));
        Ok(())
    }

    /// As [`Pinned::register`], at an address that no earlier key had, which it returns. On `shm` it is
    /// the keys that do not recur.
    ///
    /// # Safety
    /// The same.
    pub unsafe fn register_anew(
        &mut self,
        rail: usize,
        device: &Device,
        access: Access,
    ) -> Result<u64> {
        let span = Span::new(self.start(), self.len);
        let span = if device.attributes().host_id.is_some() { span } else { span.at_new_address() };
        // SAFETY: the caller's contract.
        self.regions[rail] =
            Some((unsafe { device.domain().clone().register(span, access) }?, access));
        Ok(span.address)
    }

    /// Kills its keys. After an error a device may still reach the memory.
    pub fn deregister(&mut self) -> Result<()> {
        let regions = self.regions.iter_mut().filter_map(Option::take);
        let error = regions.filter_map(|(region, _)| region.deregister().err()).last();
        if error.is_some() || self.origin.is_inherited() {
            // Under libibverbs' fork protection a child's range is a hole, where anything may lie by now.
            mem::forget(self.pages.take());
        }
        error.map_or(Ok(()), Err)
    }

    #[inline]
    pub fn start(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.start)
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn region(&self, rail: usize) -> Option<&dyn Region> {
        self.region_for(rail, Access::LOCAL_READ)
    }

    /// Its region on `rail`, if that allows `access`.
    pub fn region_for(&self, rail: usize, access: Access) -> Option<&dyn Region> {
        self.regions[rail].as_ref().filter(|it| it.1.contains(access)).map(|it| &*it.0)
    }
}

/// Each with its rail. One that has failed is left out, so that the others go on.
pub fn working<'a>(
    devices: impl IntoIterator<Item = &'a Device>,
) -> impl Iterator<Item = (usize, &'a Device)> {
    devices.into_iter().enumerate().filter(|(_, device)| !device.context().has_failed())
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if let Err(error) = self.deregister() {
            tracing::warn!(%error, "leaking memory that cannot be deregistered");
        }
    }
}

/// For a queue pair that cannot be destroyed while it may write memory that is only borrowed.
/// Returning would let it write what the caller is about to reuse.
pub fn device_out_of_control() -> ! {
    eprintln!("eagerlink: a queue pair that is writing the caller's memory cannot be destroyed");
    std::process::abort()
}
