//! The functions that libfabric and its applications call.
//!
//! They are all `unsafe`, under libfabric's contract: a handle is one that the provider made and
//! that is still open, any other pointer is null or valid for what the manual says, and calls are
//! serialised as far as the domain's threading model demands. "The contract" in a safety note means
//! that. A panic cannot unwind out of them: it aborts the process.

#[macro_use]
mod refusal;

mod address_vector;
mod completion_queue;
mod domain;
mod endpoint;
mod fabric;
mod info;
mod messages;
mod object;

use std::{
    ffi::{c_char, c_int},
    ptr,
};

use crate::{
    errno::{Errno, Result, require},
    offer::NAME,
    sys::*,
};

/// libfabric hides the provider from a program that asks for a later API, as Open MPI 5 does with
/// 1.18. Raise it after reading what a release adds to the hints, which must be met or refused.
const LATEST_API: u32 = version(2, 6);

/// Writable, because libfabric keeps its own notes in `context`.
static mut PROVIDER: fi_provider = fi_provider {
    version: version(
        number(env!("CARGO_PKG_VERSION_MAJOR")),
        number(env!("CARGO_PKG_VERSION_MINOR")),
    ),
    fi_version: LATEST_API,
    context: fi_context { internal: [ptr::null_mut(); 4] },
    name: NAME.as_ptr(),
    getinfo: Some(info::get),
    fabric: Some(fabric::open),
    cleanup: None,
};

/// The one symbol that libfabric looks up.
#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut fi_provider {
    &raw mut PROVIDER
}

const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

const fn number(digits: &str) -> u32 {
    match u32::from_str_radix(digits, 10) {
        Ok(number) => number,
        Err(_) => panic!("cargo's versions are numbers"),
    }
}

/// The return value of a call: 0, or the negated error.
#[inline(always)]
fn status(call: impl FnOnce() -> Result) -> c_int {
    call().map_or_else(|Errno(number)| -number, |()| 0)
}

/// An argument that must not be null.
///
/// # Safety
/// `pointer` is null, or readable for `'a`.
#[inline(always)]
unsafe fn required<'a, T>(pointer: *const T) -> Result<&'a T> {
    // SAFETY: the caller's contract.
    unsafe { pointer.as_ref() }.ok_or(Errno::INVALID)
}

/// Copies as much of `bytes` as `*len` has room for, and sets `*len` to their full length.
/// Returns whether all of them fitted.
///
/// # Safety
/// `len` is null or valid, and `to` is null or has `*len` writable bytes.
unsafe fn copy_sized(bytes: &[u8], to: *mut u8, len: *mut usize) -> Result<bool> {
    // SAFETY: the caller's contract.
    let len = unsafe { len.as_mut() }.ok_or(Errno::INVALID)?;
    let fitting = bytes.len().min(*len);
    if fitting > 0 {
        require(!to.is_null(), Errno::INVALID)?;
        // SAFETY: `to` has room for `*len` bytes.
        unsafe { to.copy_from(bytes.as_ptr(), fitting) };
    }
    *len = bytes.len();
    Ok(fitting == bytes.len())
}

/// Copies as much of `text` as fits, and a NUL. Returns the bytes written.
///
/// # Safety
/// `to` is null or has `room` writable bytes.
unsafe fn copy_text(text: &[u8], to: *mut c_char, room: usize) -> usize {
    if to.is_null() || room == 0 {
        return 0;
    }
    let len = text.len().min(room - 1);
    // SAFETY: `len` and the NUL are within `room`. The ranges may overlap.
    unsafe {
        to.copy_from(text.as_ptr().cast(), len);
        to.add(len).write(0);
    }
    len + 1
}
