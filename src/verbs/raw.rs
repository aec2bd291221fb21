//! Verbs without ownership tracking, for the layers above that count their own buffers.
#![allow(unsafe_code)]

use std::{mem::ManuallyDrop, sync::Arc};

use crate::Result;
pub(crate) use crate::provider::{
    AddressHandle, COMMON_LOCKED_MEMORY, Channel, CompletionQueue, Context, Domain, Join,
    Membership, QpSpec, QueuePair, Region, Scheduler, SharedRecvQueue, Waiter, Window,
    attributes::*,
    copy::{SHORT_BELOW, copy, prefetch, prefetch_to_write},
    interfaces::address_of,
    mapped::Mapped,
    mlx5,
    pages::*,
    real_time::spawn_without_signals,
    schedule::*,
    shared_bytes::SharedBytes,
    work::*,
};

/// Pages and their registration. Drop it only once no work request names it.
pub(crate) struct Block {
    pages: ManuallyDrop<Pages>,
    region: Option<Box<dyn Region>>,
    pub lkey: u32,
    pub rkey: u32,
}

impl Block {
    /// Registers the first `len` bytes of `pages`.
    pub fn new(domain: &Arc<dyn Domain>, pages: Pages, len: usize, access: Access) -> Result<Self> {
        // SAFETY: the pages are unmapped only after a successful deregistration, and the block
        // gives out nothing but a raw pointer.
        let region = unsafe { domain.clone().register(pages.span(len), access) }?;
        let (lkey, rkey) = (region.lkey(), region.rkey());
        Ok(Self { pages: ManuallyDrop::new(pages), region: Some(region), lkey, rkey })
    }

    /// Promises that only one peer will map the block, which then holds no descriptor.
    pub fn share_once(&mut self) {
        if let (Some(region), Some(file)) = (&self.region, self.pages.take_file()) {
            region.share_once(file);
        }
    }

    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.pages.start()
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.region.take().is_some_and(|region| region.deregister().is_ok()) {
            // SAFETY: this is the last use of the field, and the device has let go of the pages.
            unsafe { ManuallyDrop::drop(&mut self.pages) }
        }
    }
}
