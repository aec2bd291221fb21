//! Ownership of one libibverbs object.

use std::{ffi::c_int, io, mem, ptr, sync::Arc};

use super::{adapter::Adapter, convert::check};
use crate::{Error, Result};

/// A live object of an adapter. A struct that holds one lists it before the object's parents, so
/// that it is destroyed first.
pub(super) struct Handle<T> {
    raw: *mut T,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    noun: &'static str,
    pub adapter: Arc<Adapter>,
}

// SAFETY: libibverbs lets any thread use any object, and locks inside.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Takes the result of a call that creates an object, before anything else can change `errno`.
    ///
    /// # Safety
    /// `raw` is null, or an object of `adapter` that nothing else owns and that `destroy` destroys.
    pub unsafe fn new(
        adapter: &Arc<Adapter>,
        noun: &'static str,
        raw: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        if raw.is_null() {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { raw, destroy, noun, adapter: adapter.clone() })
    }

    pub fn raw(&self) -> *mut T {
        self.raw
    }

    /// Destroys the object, or leaks it. The handle is not to be used afterwards.
    pub fn release(&mut self) -> Result<()> {
        let raw = mem::replace(&mut self.raw, ptr::null_mut());
        if raw.is_null() {
            return Ok(());
        }
        let result = self.adapter.check_process().and_then(|()| {
            // SAFETY: the object is ours, and this is its last use. Events are acknowledged as they
            // are read, so the call has none to wait for.
            match check(unsafe { (self.destroy)(raw) }) {
                // `EIO` follows a reset or the driver's unloading, which have released it already.
                Err(cause) if cause.raw_os_error() != Some(libc::EIO) => {
                    let action = format!("destroy a {} on {}", self.noun, self.adapter);
                    Err(Error::os(action, cause))
                }
                _ => Ok(()),
            }
        });
        if result.is_err() {
            // The object may still be at work, and needs its context's doorbell pages for that.
            mem::forget(self.adapter.clone());
        }
        result
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        if let Err(error) = self.release()
            && self.adapter.in_own_process()
        {
            tracing::warn!("{error}; it is leaked");
        }
    }
}
