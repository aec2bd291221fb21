//! `fi_getinfo`: reading hints from C and writing the answer for C to free.

use std::{
    ffi::{CStr, c_char, c_int},
    mem, ptr,
};

use eagerlink::Address;

use super::{status, version};
use crate::{
    errno::{Errno, Result, require},
    offer::{Attributes, NAME},
    sys::*,
};

/// Set when a utility provider such as `ofi_rxm` looks for one to build on. None needs to.
const FOR_LAYERING: u64 = 1 << 59;

/// Later libfabrics have longer structures and copy them whole, so each gets this much zeroed room.
const ROOM: usize = 1024;

const NO_DATA: Errno = Errno(libc::ENODATA);

// SAFETY: it holds only numbers and raw pointers.
const BLANK: Attributes = unsafe { mem::zeroed() };

pub unsafe extern "C" fn get(
    api_version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    out: *mut *mut fi_info,
) -> c_int {
    status(|| {
        // Before 1.5 an error entry was shorter. Addresses are never made from names.
        require(api_version >= version(1, 5) && flags & FOR_LAYERING == 0, NO_DATA)?;
        require(node.is_null() && service.is_null(), NO_DATA)?;
        // SAFETY: the contract, and libfabric itself provides `out`.
        unsafe {
            let hints = hints.as_ref();
            require(!hints.is_some_and(|hints| wants_peer_groups(hints, api_version)), NO_DATA)?;
            let answer = hints.map_or_else(|| BLANK.answer(BLANK), |hints| negotiate(hints));
            out.write(allocate(&answer.ok_or(NO_DATA)?, hints)?);
        }
        Ok(())
    })
}

/// # Safety
/// `hints` came from a libfabric that has `api_version`, so its structures are that long.
unsafe fn wants_peer_groups(hints: &fi_info, api_version: u32) -> bool {
    let domain = hints.domain_attr.cast::<fi_domain_attr_2_0>();
    // SAFETY: the caller's contract.
    api_version >= version(2, 0) && !domain.is_null() && unsafe { (*domain).max_group_id } > 0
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
        let addressable = info.addr_format == 0
            && info.src_addr.is_null()
            && (info.dest_addr.is_null() || info.dest_addrlen == Address::ENCODED_LEN);
        hints.answer(BLANK).filter(|_| addressable && is_ours(fabric) && is_ours(hints.domain.name))
    }
}

/// An `fi_info` whose every part `fi_freeinfo` can pass to `free`.
///
/// # Safety
/// `hints` has passed [`negotiate`].
unsafe fn allocate(answer: &Attributes, hints: Option<&fi_info>) -> Result<*mut fi_info> {
    let mut heap = Heap::default();
    let name = NAME.to_bytes_with_nul();
    // SAFETY: an address that passed has this length.
    let destination =
        hints.and_then(|it| unsafe { it.dest_addr.cast::<[u8; Address::ENCODED_LEN]>().as_ref() });
    let domain = fi_domain_attr { name: heap.copy(name)?.cast(), ..answer.domain };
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
        dest_addrlen: destination.map_or(0, |address| address.len()),
        dest_addr: destination.map_or(Ok(ptr::null_mut()), |address| heap.copy(address))?.cast(),
        tx_attr: heap.copy(&[answer.tx])?,
        rx_attr: heap.copy(&[answer.rx])?,
        ep_attr: heap.copy(&[answer.ep])?,
        domain_attr: heap.copy(&[domain])?,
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
