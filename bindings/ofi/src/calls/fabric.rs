//! The fabric, and its event queue, which has nothing to tell: `fi_pingpong` insists on one.

use std::{
    ffi::{c_int, c_void},
    sync::Arc,
};

use super::{
    arguments::{required, status},
    domain,
    object::{Fabric, header, shared},
};
use crate::{
    errno::{Errno, require},
    sys::*,
};

#[repr(C)]
struct EventQueue {
    handle: fid_eq,
    _fabric: Arc<()>,
}

static FID: fi_ops = table!(fi_ops { close: close } refused bind control ops_open tostr ops_set);
static CALLS: fi_ops_fabric = table!(fi_ops_fabric { domain: domain::open, eq_open: open_events }
    refused passive_ep wait_open trywait domain2);

static EVENTS_FID: fi_ops =
    table!(fi_ops { close: close_events } refused bind control ops_open tostr ops_set);
static EVENTS_CALLS: fi_ops_eq =
    table!(fi_ops_eq { read: no_event, readerr: no_error } refused write sread strerror);

pub unsafe extern "C" fn open(
    _: *mut fi_fabric_attr,
    out: *mut *mut fid_fabric,
    context: *mut c_void,
) -> c_int {
    status(|| {
        require(!out.is_null(), Errno::INVALID)?;
        let fid = header(FI_CLASS_FABRIC, context, &FID);
        let handle = fid_fabric { fid, ops: shared(&CALLS), api_version: 0 };
        let fabric = Box::new(Fabric { handle, family: Arc::default() });
        // SAFETY: the contract.
        unsafe { out.write(Box::into_raw(fabric).cast()) };
        Ok(())
    })
}

unsafe extern "C" fn close(handle: *mut fid) -> c_int {
    let fabric = handle.cast::<Fabric>();
    // SAFETY: the contract; `open` boxed the fabric.
    status(|| unsafe {
        require(Arc::strong_count(&(*fabric).family) == 1, Errno::BUSY)?;
        drop(Box::from_raw(fabric));
        Ok(())
    })
}

unsafe extern "C" fn open_events(
    fabric: *mut fid_fabric,
    attributes: *mut fi_eq_attr,
    out: *mut *mut fid_eq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the contract.
    status(|| unsafe {
        let fi_eq_attr { wait_obj, flags, .. } = *required(attributes)?;
        let plain = matches!(wait_obj, FI_WAIT_NONE | FI_WAIT_UNSPEC) && flags == 0;
        require(plain, Errno::NO_SUCH_CALL)?;
        require(!out.is_null(), Errno::INVALID)?;
        let fid = header(FI_CLASS_EQ, context, &EVENTS_FID);
        let handle = fid_eq { fid, ops: shared(&EVENTS_CALLS) };
        let _fabric = (*fabric.cast::<Fabric>()).family.clone();
        out.write(Box::into_raw(Box::new(EventQueue { handle, _fabric })).cast());
        Ok(())
    })
}

unsafe extern "C" fn close_events(handle: *mut fid) -> c_int {
    // SAFETY: the contract; `open_events` boxed the queue.
    drop(unsafe { Box::from_raw(handle.cast::<EventQueue>()) });
    0
}

extern "C" fn no_event(_: *mut fid_eq, _: *mut u32, _: *mut c_void, _: usize, _: u64) -> isize {
    -libc::EAGAIN as isize
}

extern "C" fn no_error(_: *mut fid_eq, _: *mut fi_eq_err_entry, _: u64) -> isize {
    -libc::EAGAIN as isize
}
