//! `fi_av_*`.

use std::{
    ffi::{c_char, c_int, c_void},
    ptr,
};

use eagerlink::Address;

use super::{
    arguments::{copy_sized, copy_text, required, status, text},
    object::{Object, header, shared},
};
use crate::{
    errno::{Errno, require},
    names::{Bytes, Name},
    offer::within,
    report,
    resources::AddressVector,
    state::State,
    sys::*,
};

// Open MPI has no more room for a name.
const _: () = assert!(Address::ENCODED_LEN <= FI_NAME_MAX as usize);

pub static FID: fi_ops =
    table!(fi_ops { close: close } refused bind control ops_open tostr ops_set);
static CALLS: fi_ops_av = table!(fi_ops_av {
    insert: insert,
    insertsvc: insert_service,
    remove: remove,
    lookup: lookup,
    straddr: describe,
} refused insertsym av_set);

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attributes: *mut fi_av_attr,
    out: *mut *mut fid_av,
    context: *mut c_void,
) -> c_int {
    let handle = fid_av { fid: header(FI_CLASS_AV, context, &FID), ops: shared(&CALLS) };
    // SAFETY: the contract.
    status(|| unsafe {
        let fi_av_attr { type_, rx_ctx_bits, name, flags, .. } = *required(attributes)?;
        require(type_ <= FI_AV_TABLE, Errno::INVALID)?;
        let plain = rx_ctx_bits == 0 && name.is_null() && within(flags, FI_SYMMETRIC);
        require(plain, Errno::NO_SUCH_CALL)?;
        if type_ == FI_AV_UNSPEC {
            (*attributes).type_ = FI_AV_TABLE;
        }
        let insert =
            |state: &mut State| Ok(state.resources.vectors.insert(AddressVector::default()));
        Object::open(handle, &Object::of(domain).domain, out, insert)
    })
}

unsafe extern "C" fn close(handle: *mut fid) -> c_int {
    // SAFETY: the contract.
    status(|| unsafe { Object::close(handle.cast::<fid_av>(), State::close_vector) })
}

unsafe extern "C" fn insert(
    handle: *mut fid_av,
    names: *const c_void,
    count: usize,
    out: *mut fi_addr_t,
    flags: u64,
    _: *mut c_void,
) -> c_int {
    if (names.is_null() && count > 0) || c_int::try_from(count).is_err() {
        return -libc::EINVAL;
    }
    // SAFETY: the contract: there are `count` names.
    let names = (0..count).map(|at| Name::from_bytes(unsafe { &*names.cast::<Bytes>().add(at) }));
    // SAFETY: the contract.
    unsafe { insert_all(handle, names, out, flags) }
}

unsafe extern "C" fn insert_service(
    handle: *mut fid_av,
    node: *const c_char,
    service: *const c_char,
    out: *mut fi_addr_t,
    flags: u64,
    _: *mut c_void,
) -> c_int {
    // SAFETY: the contract.
    unsafe {
        let (Ok(node), Ok(service)) = (text(node), text(service)) else { return -libc::EINVAL };
        let Some(place) = Name::place(node, service, false) else { return -libc::EINVAL };
        insert_all(handle, [Ok(place)].into_iter(), out, flags)
    }
}

/// Returns how many of the names were good.
///
/// # Safety
/// `handle` is open, and `out` is null or has a place for each name.
unsafe fn insert_all(
    handle: *mut fid_av,
    names: impl Iterator<Item = eagerlink::Result<Name>>,
    out: *mut fi_addr_t,
    flags: u64,
) -> c_int {
    if !within(flags, FI_MORE) {
        return -FI_EBADFLAGS;
    }
    // Resolving may wait, so it is done outside the domain's lock.
    let addresses: Vec<_> =
        names.map(|name| name.and_then(Name::resolve).map_err(report::once).ok()).collect();
    // SAFETY: the caller's contract.
    unsafe {
        Object::control(handle, |state, slot| {
            for (at, &address) in addresses.iter().enumerate() {
                let index = state.resources.vectors[slot].insert(address);
                if !out.is_null() {
                    out.add(at).write(index.unwrap_or(FI_ADDR_UNSPEC));
                }
            }
        });
    }
    addresses.iter().flatten().count() as c_int
}

unsafe extern "C" fn remove(
    handle: *mut fid_av,
    addresses: *mut fi_addr_t,
    count: usize,
    flags: u64,
) -> c_int {
    status(|| {
        require(flags == 0, Errno(FI_EBADFLAGS))?;
        require(!addresses.is_null() || count == 0, Errno::INVALID)?;
        // SAFETY: the contract: there are `count` addresses.
        unsafe {
            Object::control(handle, |state, slot| {
                (0..count).try_for_each(|at| state.remove_address(slot, addresses.add(at).read()))
            })
        }
    })
}

unsafe extern "C" fn lookup(
    handle: *mut fid_av,
    address: fi_addr_t,
    name: *mut c_void,
    len: *mut usize,
) -> c_int {
    // SAFETY: the contract.
    status(|| unsafe {
        let found = Object::control(handle, |state, slot| {
            state.resources.vectors[slot].get(address).map(Address::to_bytes)
        });
        copy_sized(&found?, name.cast(), len).map(drop)
    })
}

unsafe extern "C" fn describe(
    _: *mut fid_av,
    name: *const c_void,
    buffer: *mut c_char,
    len: *mut usize,
) -> *const c_char {
    // SAFETY: the contract.
    let (Some(name), Some(len)) = (unsafe { (name.cast::<Bytes>().as_ref(), len.as_mut()) }) else {
        return ptr::null();
    };
    let text = Name::from_bytes(name).map_or_else(|it| it.to_string(), |it| it.to_string());
    // SAFETY: the contract: the buffer has `*len` bytes.
    unsafe { copy_text(text.as_bytes(), buffer, *len) };
    *len = text.len() + 1;
    buffer
}
