//! `fi_mr_*`. Nothing is pinned: a region is an entry that the target checks accesses against.

use std::{ffi::c_int, ptr, sync::Arc};

use super::{
    arguments::{Context, Source, buffer, required, status},
    object::{Object, header},
    waiting,
};
use crate::{
    access::Region,
    errno::{Errno, require},
    report,
    state::State,
    sys::*,
};

type Handle = Object<fid_mr, (u64, Arc<Region>)>;

pub static CALLS: fi_ops_mr =
    table!(fi_ops_mr { reg: register, regv: register_list, regattr: register_attributes });
static FID: fi_ops = table!(fi_ops { close: close } refused bind control ops_open tostr ops_set);

unsafe extern "C" fn register(
    domain: *mut fid,
    start: Source,
    len: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: Context,
) -> c_int {
    let handle = fid_mr { fid: header(FI_CLASS_MR, context, &FID), mem_desc: ptr::null_mut(), key };
    let (is_readable, is_writable) = (access & FI_REMOTE_READ != 0, access & FI_REMOTE_WRITE != 0);
    let region =
        Arc::new(Region { start: start.expose_provenance(), len, is_readable, is_writable });
    let insert = |state: &mut State| {
        // One for local use needs no key, and programs give them all the same.
        if is_readable || is_writable {
            state.resources.regions.insert(key, region.clone())?;
            state.watch();
        }
        Ok((key, region))
    };
    status(|| {
        require(flags == 0, Errno(FI_EBADFLAGS))?;
        require(offset == 0, Errno::INVALID)?;
        // SAFETY: the contract.
        unsafe {
            Handle::open(handle, &Object::of(domain.cast::<fid_domain>()).domain, out, insert)
        }
    })
}

unsafe extern "C" fn register_list(
    domain: *mut fid,
    iov: *const iovec,
    count: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: Context,
) -> c_int {
    // SAFETY: the contract.
    unsafe {
        let Ok((start, len)) = buffer(iov, count) else { return -libc::EINVAL };
        register(domain, start, len, access, offset, key, flags, out, context)
    }
}

unsafe extern "C" fn register_attributes(
    domain: *mut fid,
    attributes: *const fi_mr_attr,
    flags: u64,
    out: *mut *mut fid_mr,
) -> c_int {
    // SAFETY: the contract.
    unsafe {
        let Ok(it @ fi_mr_attr { auth_key_size: 0, .. }) = required(attributes) else {
            return -libc::EINVAL;
        };
        let fi_mr_attr { mr_iov, iov_count, access, offset, requested_key, context, .. } = *it;
        register_list(domain, mr_iov, iov_count, access, offset, requested_key, flags, out, context)
    }
}

/// Once it has returned 0, no peer touches the memory again.
unsafe extern "C" fn close(handle: *mut fid) -> c_int {
    let handle = handle.cast::<fid_mr>();
    // SAFETY: the contract.
    let Handle { domain, slot: (key, region), .. } = unsafe { Handle::behind(handle) };
    let linger = domain.control(|state| state.withdraw_region(*key, region));
    let unused = || (Arc::strong_count(region) == 1).then_some(());
    let look = || {
        unused().map_or_else(|| (None, domain.control(State::poll_fully)), |it| (Some(it), true))
    };
    if waiting::until(linger, look).or_else(unused).is_none() {
        report::once(format_args!(
            "the memory region with the key {key:#x} cannot close: a peer has not ended its access within {linger:?}"
        ));
        return -libc::EBUSY;
    }
    // SAFETY: the contract.
    unsafe { Handle::free(handle) };
    0
}
