//! `fi_getinfo`: reading hints from C and writing the answer for C to free.

use std::{
    ffi::{CStr, c_char, c_int},
    mem,
    net::IpAddr,
    ptr,
};

use super::arguments::{status, text, version};
use crate::{
    errno::{Errno, Result, require},
    names::{Bytes, Name},
    offer::{Attributes, NAME},
    sys::*,
};

/// Set when a utility provider such as `ofi_rxm` looks for one to build on. None needs to.
const FOR_LAYERING: u64 = 1 << 59;

/// Later libfabrics have longer structures and copy them whole, so each gets this much zeroed room.
const ROOM: usize = 1024;

const NO_DATA: Errno = Errno(libc::ENODATA);

const BLANK: Attributes = Attributes::BLANK;

pub unsafe extern "C" fn get(
    api_version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    out: *mut *mut fi_info,
) -> c_int {
    status(|| {
        // Before 1.5 an error entry was shorter.
        require(api_version >= version(1, 5) && flags & FOR_LAYERING == 0, NO_DATA)?;
        // SAFETY: the contract, and libfabric itself provides `out`.
        unsafe {
            let hints = hints.as_ref();
            require(!hints.is_some_and(|hints| wants_peer_groups(hints, api_version)), NO_DATA)?;
            let answer = hints.map_or_else(|| BLANK.answer(), |hints| negotiate(hints));
            let answer = answer.ok_or(NO_DATA)?;
            let [mut source, mut destination] = hints.and_then(|it| names(it)).unwrap_or_default();
            if !node.is_null() || !service.is_null() {
                let (node, is_source) = (text(node)?, flags & FI_SOURCE != 0);
                let is_numeric = node.is_none_or(|node| node.parse::<IpAddr>().is_ok());
                require(is_numeric || flags & FI_NUMERICHOST == 0, NO_DATA)?;
                let place = Name::place(node, text(service)?, is_source).ok_or(NO_DATA)?;
                *if is_source { &mut source } else { &mut destination } = Some(place);
            }
            out.write(allocate(&answer, source.unwrap_or(Name::ANYWHERE), destination)?);
        }
        Ok(())
    })
}

/// # Safety
/// `hints` came from a libfabric that has `api_version`, so its structures are that long.
unsafe fn wants_peer_groups(hints: &fi_info, api_version: u32) -> bool {
    let domain = hints.domain_attr.cast::<fi_domain_attr_2_6>();
    // SAFETY: the caller's contract.
    api_version >= version(2, 0) && !domain.is_null() && unsafe { (*domain).max_group_id } > 0
}

/// The source and the destination that `info` names, unless one is no name of this provider's.
///
/// # Safety
/// The pointers in `info` are null or valid.
pub unsafe fn names(info: &fi_info) -> Option<[Option<Name>; 2]> {
    let read = |name: *mut libc::c_void, len| match name.is_null() {
        true => Some(None),
        false if len != size_of::<Bytes>() => None,
        // SAFETY: the caller's contract, and it has that length.
        false => Name::from_bytes(unsafe { &*name.cast() }).ok().map(Some),
    };
    Some([read(info.src_addr, info.src_addrlen)?, read(info.dest_addr, info.dest_addrlen)?])
}

/// What the provider gives for `info`, if it can give all that it asks for.
///
/// # Safety
/// The pointers in `info` are null or valid.
pub unsafe fn negotiate(info: &fi_info) -> Option<Attributes> {
    // SAFETY: the caller's contract.
    unsafe {
        let hints = Attributes {
            caps: info.caps,
            tx: info.tx_attr.as_ref().copied().unwrap_or(BLANK.tx),
            rx: info.rx_attr.as_ref().copied().unwrap_or(BLANK.rx),
            ep: info.ep_attr.as_ref().copied().unwrap_or(BLANK.ep),
            domain: info.domain_attr.as_ref().copied().unwrap_or(BLANK.domain),
        };
        let fabric = info.fabric_attr.as_ref().map_or(ptr::null_mut(), |fabric| fabric.name);
        let is_ours = |name: *mut c_char| name.is_null() || CStr::from_ptr(name) == NAME;
        let addressable = info.addr_format == 0 && names(info).is_some();
        hints.answer().filter(|_| addressable && is_ours(fabric) && is_ours(hints.domain.name))
    }
}

/// An `fi_info` whose every part `fi_freeinfo` can pass to `free`.
fn allocate(answer: &Attributes, source: Name, destination: Option<Name>) -> Result<*mut fi_info> {
    let mut heap = Heap::default();
    let name = NAME.to_bytes_with_nul();
    let destination = destination.map(Name::to_bytes);
    let domain = fi_domain_attr_2_6 {
        earlier: fi_domain_attr { name: heap.copy(name)?.cast(), ..answer.domain },
        max_ep_auth_key: 0,
        max_group_id: 0,
        max_cntr_value: u64::MAX,
        max_err_cntr_value: u64::MAX,
    };
    // libfabric fills in the provider's name and the versions.
    let fabric = fi_fabric_attr {
        fabric: ptr::null_mut(),
        name: heap.copy(name)?.cast(),
        prov_name: ptr::null_mut(),
        prov_version: 0,
        api_version: 0,
    };
    let info = fi_info {
        caps: answer.caps,
        src_addrlen: size_of::<Bytes>(),
        src_addr: heap.copy(&source.to_bytes())?.cast(),
        dest_addrlen: destination.map_or(0, |address| address.len()),
        dest_addr: destination.map_or(Ok(ptr::null_mut()), |address| heap.copy(&address))?.cast(),
        tx_attr: heap.copy(&[answer.tx])?,
        rx_attr: heap.copy(&[answer.rx])?,
        ep_attr: heap.copy(&[answer.ep])?,
        domain_attr: heap.copy(&[domain])?.cast(),
        fabric_attr: heap.copy(&[fabric])?,
        // SAFETY: it holds only numbers and raw pointers.
        ..unsafe { mem::zeroed() }
    };
    heap.copy(&[info]).inspect(|_| heap.0.clear())
}

/// Blocks from C's allocator, which are freed unless all of them could be had.
#[derive(Default)]
struct Heap(Vec<*mut libc::c_void>);

impl Heap {
    fn copy<T: Copy>(&mut self, values: &[T]) -> Result<*mut T> {
        // SAFETY: any size may be asked for.
        let block = unsafe { libc::calloc(1, size_of_val(values) + ROOM) };
        require(!block.is_null(), Errno(libc::ENOMEM))?;
        self.0.push(block);
        // SAFETY: the block is new, long enough and aligned for any of libfabric's types.
        unsafe { block.cast::<T>().copy_from_nonoverlapping(values.as_ptr(), values.len()) };
        Ok(block.cast())
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        // SAFETY: each block came from `calloc`, and nobody else has it.
        self.0.iter().for_each(|&block| unsafe { libc::free(block) });
    }
}
