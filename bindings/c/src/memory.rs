//! Registered memory.

use std::ffi::c_void;

use eagerlink::{Buffer, Registration};

use crate::{
    arguments::{free_handle, new_handle, produce},
    endpoint::{eagerlink_endpoint, with},
    result::eagerlink_result,
};

/// Registered memory, from and to which long messages move without a copy. Through an adapter a
/// peer can read only the bytes that it is sent, unless `trusted_peers` is set.
pub struct eagerlink_memory {
    _allocated: Option<Buffer>,
    _registered: Option<Registration>,
}

/// Allocates `len` zeroed, registered bytes at `*start`. They count against the locked-memory limit
/// on an adapter and hold a descriptor on shm, so allocate a few large blocks and reuse them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_alloc(
    endpoint: *mut eagerlink_endpoint,
    len: usize,
    start: *mut *mut c_void,
    memory: *mut *mut eagerlink_memory,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            produce(memory, "memory", || {
                let mut buffer = None;
                produce(start, "start", || {
                    Ok(buffer.insert(endpoint.alloc(len)?).as_mut_ptr().cast())
                })?;
                Ok(new_handle(eagerlink_memory { _allocated: buffer, _registered: None }))
            })
        })
    }
}

/// Registers your own memory, which must stay mapped, writable and backed by the same pages until
/// eagerlink_memory_free(). shm reads it directly only where process_vm_readv() is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_register(
    endpoint: *mut eagerlink_endpoint,
    start: *mut c_void,
    len: usize,
    memory: *mut *mut eagerlink_memory,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            produce(memory, "memory", || {
                let registration = endpoint.register(start.cast(), len)?;
                Ok(new_handle(eagerlink_memory {
                    _allocated: None,
                    _registered: Some(registration),
                }))
            })
        })
    }
}

/// Deregisters memory, and frees it if eagerlink_alloc() made it. In that case every operation
/// within it must have completed. One within your own memory goes on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_memory_free(memory: *mut eagerlink_memory) {
    // SAFETY: the contract.
    unsafe { free_handle(memory) }
}
