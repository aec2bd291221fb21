//! Opening, binding, enabling and closing an endpoint.

use std::{
    ffi::{c_int, c_void},
    ptr,
    sync::Arc,
};

use super::{
    address_vector, completion_queue, copy_sized, info, messages,
    object::{Object, header, shared},
    required, status,
};
use crate::{
    errno::{Errno, Result, require},
    state::{Binding, Port, Targets},
    sys::*,
};

static FID: fi_ops =
    table!(fi_ops { close: close, bind: bind, control: control } refused ops_open tostr ops_set);
static CALLS: fi_ops_ep = table!(fi_ops_ep { cancel: cancel, getopt: get_option, setopt: set_option }
    refused tx_ctx rx_ctx rx_size_left tx_size_left);
static CONNECTIONS: fi_ops_cm = table!(fi_ops_cm { getname: name }
    refused setname getpeer connect listen accept reject shutdown join);
static RMA: fi_ops_rma = table!(fi_ops_rma {}
    refused read readv readmsg write writev writemsg inject writedata injectdata);
static ATOMICS: fi_ops_atomic = table!(fi_ops_atomic {}
    refused write writev writemsg inject readwrite readwritev readwritemsg compwrite compwritev
    compwritemsg writevalid readwritevalid compwritevalid);
static COLLECTIVES: fi_ops_collective = table!(fi_ops_collective {}
    refused barrier broadcast alltoall allreduce allgather reduce_scatter reduce scatter gather msg
    barrier2);

/// Runs `act` on an endpoint's state.
///
/// # Safety
/// As for [`Object::enter`].
#[inline(always)]
pub unsafe fn enter<T>(handle: *mut fid_ep, act: impl FnOnce(&mut Port, &mut Targets) -> T) -> T {
    // SAFETY: the caller's contract.
    unsafe {
        Object::enter(
            handle,
            #[inline(always)]
            |state, slot| act(&mut state.ports[slot], &mut state.targets),
        )
    }
}

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    let handle = fid_ep {
        fid: header(FI_CLASS_EP, context, &FID),
        ops: shared(&CALLS),
        cm: shared(&CONNECTIONS),
        msg: shared(&messages::UNTAGGED),
        rma: shared(&RMA),
        tagged: shared(&messages::TAGGED),
        atomic: shared(&ATOMICS),
        collective: shared(&COLLECTIVES),
    };
    // SAFETY: the contract.
    status(|| unsafe {
        let port = Port::open(&info::negotiate(required(info)?).ok_or(Errno::INVALID)?)?;
        Object::open(handle, &Object::of(domain).domain, out, |state| state.ports.insert(port))
    })
}

unsafe extern "C" fn close(handle: *mut fid) -> c_int {
    status(|| {
        let handle = handle.cast::<fid_ep>();
        // SAFETY: the contract.
        let port = unsafe { Object::close(handle, |state, slot| Ok(state.ports.remove(slot))) }?;
        // Closing may wait, so it is done outside the domain's lock.
        port.into_iter().for_each(Port::close);
        Ok(())
    })
}

unsafe extern "C" fn bind(handle: *mut fid, target: *mut fid, flags: u64) -> c_int {
    let handle = handle.cast::<fid_ep>();
    // SAFETY: the contract. A handle's table shows whether it is ours, and what it is.
    status(|| unsafe {
        let fid { fclass, ops, .. } = *required(target)?;
        if ptr::eq(ops, &address_vector::FID) {
            let vector = sibling(handle, target.cast::<fid_av>())?;
            require(flags == 0, Errno(FI_EBADFLAGS))?;
            enter(handle, |port, _| port.bind_vector(vector))
        } else if ptr::eq(ops, &completion_queue::FID) {
            let queue = sibling(handle, target.cast::<fid_cq>())?;
            let binding = Binding { queue, selective: flags & FI_SELECTIVE_COMPLETION != 0 };
            enter(handle, |port, _| port.bind_queue(binding, flags & !FI_SELECTIVE_COMPLETION))
        } else {
            // No event ever comes, so there is nothing to remember of an event queue.
            require(fclass == FI_CLASS_EQ as usize, Errno::INVALID)
        }
    })
}

/// The slot of `other`, if it is in the endpoint's domain.
///
/// # Safety
/// Both handles are open objects of this provider.
unsafe fn sibling<F>(endpoint: *mut fid_ep, other: *mut F) -> Result<usize> {
    // SAFETY: the caller's contract.
    let (endpoint, other) = unsafe { (Object::of(endpoint), Object::of(other)) };
    require(Arc::ptr_eq(&endpoint.domain, &other.domain), Errno(FI_EDOMAIN)).map(|()| other.slot)
}

unsafe extern "C" fn control(handle: *mut fid, command: c_int, _: *mut c_void) -> c_int {
    status(|| {
        require(command == FI_ENABLE, Errno::NO_SUCH_CALL)?;
        // SAFETY: the contract.
        unsafe { enter(handle.cast(), |port, _| port.enable()) }
    })
}

unsafe extern "C" fn name(handle: *mut fid, name: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the contract.
    status(|| unsafe {
        let address = enter(handle.cast(), |port, _| port.address());
        require(copy_sized(&address.to_bytes(), name.cast(), len)?, Errno(FI_ETOOSMALL))
    })
}

unsafe extern "C" fn cancel(handle: *mut fid, context: *mut c_void) -> isize {
    // SAFETY: the contract.
    status(|| unsafe { enter(handle.cast(), |port, targets| port.cancel(context, targets)) })
        as isize
}

/// An endpoint has no options. Programs take this error, and no other, to mean "use the default".
const NO_SUCH_OPTION: c_int = -libc::ENOPROTOOPT;

extern "C" fn get_option(_: *mut fid, _: c_int, _: c_int, _: *mut c_void, _: *mut usize) -> c_int {
    NO_SUCH_OPTION
}

extern "C" fn set_option(_: *mut fid, _: c_int, _: c_int, _: *const c_void, _: usize) -> c_int {
    NO_SUCH_OPTION
}
