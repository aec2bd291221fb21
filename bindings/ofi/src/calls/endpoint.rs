//! Opening, binding, enabling and closing an endpoint.

use std::{
    ffi::{c_int, c_void},
    ptr,
    sync::Arc,
};

use super::{
    address_vector,
    arguments::{copy_sized, required, status},
    atomics,
    completion_queue::{self, QueueObject},
    counter, info, messages,
    object::{EndpointObject, Object, header, shared},
    rma,
};
use crate::{
    endpoint::Endpoint,
    errno::{Errno, Result, require},
    names::Name,
    state::State,
    sys::*,
};

static FID: fi_ops =
    table!(fi_ops { close: close, bind: bind, control: control } refused ops_open tostr ops_set);
static CALLS: fi_ops_ep = table!(fi_ops_ep { cancel: cancel, getopt: get_option, setopt: set_option }
    refused tx_ctx rx_ctx rx_size_left tx_size_left);
static CONNECTIONS: fi_ops_cm = table!(fi_ops_cm { getname: name }
    refused setname getpeer connect listen accept reject shutdown join);
static COLLECTIVES: fi_ops_collective = table!(fi_ops_collective {}
    refused barrier broadcast alltoall allreduce allgather reduce_scatter reduce scatter gather msg
    barrier2);

/// Runs a control call on an endpoint.
///
/// # Safety
/// `handle` is an open endpoint.
unsafe fn configure<T>(handle: *mut fid, act: impl FnOnce(&mut Endpoint) -> T) -> T {
    // SAFETY: the caller's contract.
    let object = unsafe { EndpointObject::behind(handle.cast()) };
    // SAFETY: this has the lock, and leaves the rest of the state alone.
    object.domain.control(|_| act(unsafe { &mut *object.slot.as_ptr() }))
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
        rma: shared(&rma::CALLS),
        tagged: shared(&messages::TAGGED),
        atomic: shared(&atomics::CALLS),
        collective: shared(&COLLECTIVES),
    };
    // SAFETY: the contract.
    status(|| unsafe {
        let info = required(info)?;
        // An endpoint's address is its own, so a source that names another's is no more than a hint.
        let place = match info::names(info) {
            Some([Some(Name::Place(place)), _]) if place.port() != 0 => Some(place),
            _ => None,
        };
        let endpoint = Endpoint::open(&info::negotiate(info).ok_or(Errno::INVALID)?, place)?;
        let domain = &Object::of(domain).domain;
        Object::open(handle, domain, out, |state| Ok(state.add_endpoint(endpoint)))
    })
}

unsafe extern "C" fn close(handle: *mut fid) -> c_int {
    // SAFETY: the contract.
    let EndpointObject { domain, slot, .. } = unsafe { EndpointObject::behind(handle.cast()) };
    // Closing may wait, so it is done outside the domain's lock.
    domain.control(|state| state.remove_endpoint(*slot)).close();
    // SAFETY: the contract.
    unsafe { EndpointObject::free(handle.cast()) };
    0
}

unsafe extern "C" fn bind(handle: *mut fid, target: *mut fid, flags: u64) -> c_int {
    // SAFETY: the contract. A handle's table shows whether it is ours, and what it is.
    status(|| unsafe {
        let fid { fclass, ops, .. } = *required(target)?;
        let own = EndpointObject::behind(handle.cast());
        configure(handle, |Endpoint { port, .. }| {
            port.require_disabled()?;
            if ptr::eq(ops, &address_vector::FID) {
                let vector = *sibling(own, Object::of(target.cast::<fid_av>()))?;
                require(flags == 0, Errno(FI_EBADFLAGS))?;
                require(*port.peers.vector.get_or_insert(vector) == vector, Errno::INVALID)
            } else if ptr::eq(ops, &completion_queue::FID) {
                let queue = sibling(own, QueueObject::behind(target.cast()))?.0;
                port.outputs.bind_queue(queue, flags)
            } else if ptr::eq(ops, &counter::FID) {
                port.outputs
                    .bind_counter(*sibling(own, Object::of(target.cast::<fid_cntr>()))?, flags)
            } else {
                // No event ever comes, so there is nothing to remember of an event queue.
                require(fclass == FI_CLASS_EQ as usize, Errno::INVALID)
            }
        })
    })
}

/// The slot of `other`, if it is in the endpoint's domain.
fn sibling<'a, F, S>(endpoint: &EndpointObject, other: &'a Object<F, S>) -> Result<&'a S> {
    require(Arc::ptr_eq(&endpoint.domain, &other.domain), Errno(FI_EDOMAIN)).map(|()| &other.slot)
}

unsafe extern "C" fn control(handle: *mut fid, command: c_int, _: *mut c_void) -> c_int {
    status(|| {
        require(command == FI_ENABLE, Errno::NO_SUCH_CALL)?;
        // SAFETY: the contract.
        unsafe {
            configure(handle, |endpoint| endpoint.port.enable())?;
            EndpointObject::behind(handle.cast()).domain.control(State::watch);
        }
        Ok(())
    })
}

unsafe extern "C" fn name(handle: *mut fid, name: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the contract.
    status(|| unsafe {
        let address = configure(handle, |endpoint| endpoint.port.transport.address());
        require(copy_sized(&address.to_bytes(), name.cast(), len)?, Errno(FI_ETOOSMALL))
    })
}

unsafe extern "C" fn cancel(handle: *mut fid, context: *mut c_void) -> isize {
    // SAFETY: the contract.
    status(|| unsafe {
        let object = EndpointObject::behind(handle.cast());
        object.domain.operate(|state| (*object.slot.as_ptr()).cancel(context, &mut state.resources))
    }) as isize
}

/// Programs take `-FI_ENOPROTOOPT`, and no other error, to mean "use the default".
fn require_min_multi_recv(level: c_int, option: c_int) -> Result {
    let is_known = (level as u32, option as u32) == (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV);
    require(is_known, Errno(libc::ENOPROTOOPT))
}

unsafe extern "C" fn get_option(
    handle: *mut fid,
    level: c_int,
    option: c_int,
    value: *mut c_void,
    len: *mut usize,
) -> c_int {
    // SAFETY: the contract.
    status(|| unsafe {
        require_min_multi_recv(level, option)?;
        let least = configure(handle, |endpoint| endpoint.multi_receives.least_room);
        require(copy_sized(&least.to_ne_bytes(), value.cast(), len)?, Errno(FI_ETOOSMALL))
    })
}

unsafe extern "C" fn set_option(
    handle: *mut fid,
    level: c_int,
    option: c_int,
    value: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: the contract.
    status(|| unsafe {
        require_min_multi_recv(level, option)?;
        require(len == size_of::<usize>(), Errno::INVALID)?;
        let least = usize::from_ne_bytes(*required(value.cast())?);
        configure(handle, |endpoint| endpoint.multi_receives.least_room = least);
        Ok(())
    })
}
