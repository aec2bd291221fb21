//! `fi_domain`.

use std::{
    ffi::{c_int, c_void},
    sync::Arc,
};

use super::{
    address_vector,
    arguments::{required, status},
    atomics, completion_queue, counter, endpoint, info, memory_region,
    object::{Domain, Fabric, Object, header, shared},
};
use crate::{
    errno::{Errno, require},
    sys::*,
};

static FID: fi_ops = table!(fi_ops { close: close } refused bind control ops_open tostr ops_set);
static CALLS: fi_ops_domain = table!(fi_ops_domain {
    av_open: address_vector::open,
    cq_open: completion_queue::open,
    endpoint: endpoint::open,
    cntr_open: counter::open,
    query_atomic: atomics::query,
} refused scalable_ep poll_open stx_ctx srx_ctx query_collective endpoint2);

pub unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    let fid = header(FI_CLASS_DOMAIN, context, &FID);
    let handle = fid_domain { fid, ops: shared(&CALLS), mr: shared(&memory_region::CALLS) };
    // SAFETY: the contract.
    status(|| unsafe {
        let attributes = info::negotiate(required(info)?).ok_or(Errno::INVALID)?;
        let domain =
            Domain::new(attributes.domain.threading, (*fabric.cast::<Fabric>()).family.clone());
        Object::open(handle, &Arc::new(domain), out, |_| Ok(0usize))
    })
}

unsafe extern "C" fn close(handle: *mut fid) -> c_int {
    let handle = handle.cast::<fid_domain>();
    // SAFETY: the contract.
    status(|| unsafe {
        require(Arc::strong_count(&Object::of(handle).domain) == 1, Errno::BUSY)?;
        Object::close(handle, |_, _| Ok(()))
    })
}
