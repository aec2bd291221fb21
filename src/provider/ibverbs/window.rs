//! Memory windows of type 2.

use std::{
    ffi::{c_int, c_void},
    sync::Arc,
};

use super::{domain::Pd, handle::Handle};
use crate::{Error, ErrorKind, Result, provider::Window, sys::c};

/// The driver's entries, which libibverbs calls from inline functions alone.
#[derive(Clone, Copy)]
pub(super) struct WindowOps {
    alloc: unsafe extern "C" fn(*mut c::ibv_pd, c::ibv_mw_type) -> *mut c::ibv_mw,
    dealloc: unsafe extern "C" fn(*mut c::ibv_mw) -> c_int,
}

impl WindowOps {
    pub fn new(ops: &c::ibv_context_ops, device: &c::ibv_device_attr) -> Option<Self> {
        let type_2 = c::IBV_DEVICE_MEM_WINDOW_TYPE_2A | c::IBV_DEVICE_MEM_WINDOW_TYPE_2B;
        let offered = device.device_cap_flags & type_2 != 0 && device.max_mw > 0;
        offered.then_some(Self { alloc: ops.alloc_mw?, dealloc: ops.dealloc_mw? })
    }
}

pub(super) struct Mw {
    handle: Handle<c::ibv_mw>,
    _domain: Arc<Pd>,
}

impl Mw {
    pub fn new(domain: Arc<Pd>) -> Result<Self> {
        let adapter = domain.adapter()?;
        let ops = adapter.window_ops.ok_or_else(|| {
            Error::new(ErrorKind::Unsupported, format!("{adapter} has no memory windows"))
        })?;
        // SAFETY: the domain is alive, and the result is a new window or null.
        let handle = unsafe {
            let raw = (ops.alloc)(domain.0.raw(), c::IBV_MW_TYPE_2);
            Handle::new(adapter, "memory window", raw, ops.dealloc)
        };
        let handle = handle.map_err(|cause| {
            Error::os(format_args!("create a memory window on {adapter}"), cause)
        })?;
        Ok(Self { handle, _domain: domain })
    }
}

impl Window for Mw {
    fn handle(&self) -> *mut c_void {
        self.handle.raw().cast()
    }

    fn rkey(&self) -> u32 {
        // SAFETY: the window is alive, and only `set_rkey` changes the field.
        unsafe { (*self.handle.raw()).rkey }
    }

    /// Drivers name the window by this field in the next bind, and leave it to us to keep.
    fn set_rkey(&mut self, rkey: u32) {
        // SAFETY: the window is alive, and ours alone.
        unsafe { (*self.handle.raw()).rkey = rkey };
    }

    fn destroy(mut self: Box<Self>) -> Result<()> {
        self.handle.release()
    }
}
