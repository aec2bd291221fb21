//! Adapters, through libibverbs.
//!
//! The control path calls the library. The data path is the driver's own entries in the context's
//! ops table, handed out as they are.
#![allow(unsafe_code)]

mod adapter;
pub(crate) mod cm;
mod completion;
mod context;
mod convert;
mod domain;
mod events;
mod explain;
mod fork;
mod handle;
mod layout;
pub(crate) mod locked_memory;
mod mlx5;
mod multicast;
mod pd;
mod port;
mod queue_pair;
mod socket_address;
mod thread_domain;
mod window;

use std::{
    ffi::c_void,
    fs::File,
    io,
    path::{Path, PathBuf},
    slice,
    sync::Arc,
};

use super::{Context, Domain, process::on_large_stack};
use crate::{
    Error, ErrorKind, Result,
    sys::{self, c, verbs::Verbs},
    units::Quoted,
};
use adapter::Adapter;

const DEVICE_CLASS: &str = "/sys/class/infiniband_verbs";
/// The most that libibverbs has open while it lists the devices.
const LISTING_DESCRIPTORS: usize = 4;

pub(crate) fn open(name: &str) -> Result<Arc<dyn Context>> {
    on_large_stack(|| open_here(name))
}

fn open_here(name: &str) -> Result<Arc<dyn Context>> {
    let list = DeviceList::new().map_err(|error| {
        Error::new(error.kind(), format!("cannot open {}: {error}", Quoted(name)))
    })?;
    match list.devices().find(|(found, _)| found == name) {
        // SAFETY: the list keeps its devices alive.
        Some((_, device)) => Ok(checked(unsafe { Adapter::open(list.verbs, device) }?)?),
        None => Err(explain::no_such_device(name)),
    }
}

fn checked(adapter: Adapter) -> Result<Arc<Adapter>> {
    mlx5::check_locking(&adapter.attributes).map(|()| Arc::new(adapter))
}

/// Uses a context, and a domain unless that is null, which other code opened and will close.
///
/// # Safety
/// They are live objects of the libibverbs that this process loads, and outlive all that is made
/// from the result. The domain is one of the context's.
pub(crate) unsafe fn adopt(
    context: *mut c_void,
    domain: *mut c_void,
) -> Result<(Arc<dyn Context>, Arc<dyn Domain>)> {
    // SAFETY: the caller's contract.
    let adapter = checked(unsafe { Adapter::adopt(sys::verbs::get()?, context.cast()) }?)?;
    let domain = match domain.is_null() {
        true => pd::Pd::new(&adapter)?,
        // SAFETY: the caller's contract.
        false => unsafe { pd::Pd::adopt(&adapter, domain.cast()) }?,
    };
    Ok((adapter, Arc::new(domain)))
}

/// The adapters' names. An error says why libibverbs cannot be used here.
pub(crate) fn names() -> Result<Vec<String>> {
    on_large_stack(|| Ok(DeviceList::new()?.devices().map(|(name, _)| name).collect()))
}

/// The file that libibverbs was loaded from. Its name tells the release of rdma-core.
pub(crate) fn library_file() -> Option<PathBuf> {
    sys::library::file_of(sys::verbs::get().ok()?.ibv_open_device as *const _)
}

struct DeviceList {
    verbs: &'static Verbs,
    /// Null where the kernel has no RDMA support.
    start: *mut *mut c::ibv_device,
    len: usize,
}

impl DeviceList {
    fn new() -> Result<Self> {
        let verbs = sys::verbs::get()?;
        let mut len = 0;
        // SAFETY: the pointer is to a local.
        let start = unsafe { (verbs.ibv_get_device_list)(&mut len) };
        let cause = io::Error::last_os_error();
        if start.is_null() && cause.raw_os_error() != Some(libc::ENOSYS) {
            let error = Error::os("list the RDMA devices", cause);
            return Err(match error.kind() {
                ErrorKind::Exhausted => error,
                _ => Error::new(ErrorKind::Unavailable, error.to_string()),
            });
        }
        let list = Self { verbs, start, len: len.max(0) as usize };
        // libibverbs leaves out, without a word, the devices that it had no descriptors to look at.
        if list.len == 0 && Path::new(DEVICE_CLASS).exists() {
            let opened: io::Result<Vec<_>> =
                (0..LISTING_DESCRIPTORS).map(|_| File::open("/")).collect();
            let failure = opened.err().map(|cause| Error::os("list the RDMA devices", cause));
            if let Some(error) = failure.filter(|error| error.kind() == ErrorKind::Exhausted) {
                return Err(error);
            }
        }
        Ok(list)
    }

    fn devices(&self) -> impl Iterator<Item = (String, *mut c::ibv_device)> {
        let devices = if self.start.is_null() {
            &[]
        } else {
            // SAFETY: the list has this many entries until it is freed.
            unsafe { slice::from_raw_parts(self.start, self.len) }
        };
        // SAFETY: the list keeps its devices alive, and their names do not change.
        devices.iter().map(|&device| (convert::text(unsafe { &(*device).name }), device))
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        if !self.start.is_null() {
            // SAFETY: this is the list's last use. Devices that were opened outlive it.
            unsafe { (self.verbs.ibv_free_device_list)(self.start) };
        }
    }
}
