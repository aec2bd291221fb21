//! Memory windows of type 2.

use std::{ffi::c_void, sync::Arc};

use super::{handle::Handle, pd::Pd};
use crate::{Error, ErrorKind, Result, provider::Window, sys::c};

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
