//! Checking what C passes. Each `name` is the argument's name in the header.
//!
//! Only handles are taken to be aligned: anything else may lie in a packed structure.

use std::{
    ffi::{CStr, c_char, c_void},
    hint, ptr, slice,
    time::Duration,
};

use eagerlink::{Error, ErrorKind, Result};

use crate::result::guard;

/// A timeout that never passes.
pub const EAGERLINK_FOREVER: i64 = -1;

#[cold]
pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

#[cold]
#[inline(never)]
pub(crate) fn null(name: &str) -> Error {
    invalid(format!("`{name}` is NULL"))
}

/// # Safety
/// `pointer` is null, or readable for `'a`.
#[inline(always)]
pub(crate) unsafe fn shared<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    // SAFETY: the caller's contract.
    unsafe { pointer.as_ref() }.ok_or_else(|| null(name))
}

/// # Safety
/// `pointer` is null, or valid and used by nothing else for `'a`.
#[inline(always)]
pub(crate) unsafe fn exclusive<'a, T>(pointer: *mut T, name: &str) -> Result<&'a mut T> {
    // SAFETY: the caller's contract.
    unsafe { pointer.as_mut() }.ok_or_else(|| null(name))
}

/// Checks a result's place before the call does anything that it could not report.
#[inline(always)]
pub(crate) fn required<T>(out: *mut T, name: &str) -> Result<()> {
    if out.is_null() { Err(null(name)) } else { Ok(()) }
}

/// Writes what `make` gives to `out`. If `out` is null, `make` does not run.
///
/// # Safety
/// `out` is null or writable.
#[inline(always)]
pub(crate) unsafe fn produce<T>(
    out: *mut T,
    name: &str,
    make: impl FnOnce() -> Result<T>,
) -> Result<()> {
    required(out, name)?;
    let value = make()?;
    // SAFETY: the caller's contract.
    unsafe { out.write_unaligned(value) };
    Ok(())
}

/// Writes a result that the caller may not want.
///
/// # Safety
/// `out` is null or writable.
#[inline(always)]
pub(crate) unsafe fn offer<T>(out: *mut T, value: T) {
    if !out.is_null() {
        // SAFETY: the caller's contract.
        unsafe { out.write_unaligned(value) }
    }
}

/// One test that passes nearly all buffers: a null pointer or too great a length sets the top bit.
#[inline(always)]
pub(crate) fn is_plain_buffer(buffer: *const c_void, len: usize) -> bool {
    (buffer.addr().wrapping_sub(1) | len) <= isize::MAX as usize
}

/// The buffer's start, which is not null even if the buffer is empty.
#[inline(always)]
pub(crate) fn check_buffer(buffer: *const c_void, len: usize) -> Result<*mut u8> {
    if !is_plain_buffer(buffer, len) {
        hint::cold_path();
        if buffer.is_null() || len > isize::MAX as usize {
            return if len == 0 { Ok(ptr::dangling_mut()) } else { Err(bad_buffer(buffer, len)) };
        }
    }
    // SAFETY: a null pointer has returned above.
    unsafe { hint::assert_unchecked(!buffer.is_null()) };
    Ok(buffer.cast_mut().cast())
}

#[cold]
#[inline(never)]
fn bad_buffer(buffer: *const c_void, len: usize) -> Error {
    invalid(match buffer.is_null() {
        true => format!("a buffer of {len} bytes is NULL"),
        false => format!("no buffer has {len} bytes"),
    })
}

/// # Safety
/// `buffer` is null, or has `len` bytes that stay unchanged for `'a`.
#[inline(always)]
pub(crate) unsafe fn bytes<'a>(buffer: *const c_void, len: usize) -> Result<&'a [u8]> {
    // SAFETY: the caller's contract, and the check.
    Ok(unsafe { slice::from_raw_parts(check_buffer(buffer, len)?, len) })
}

/// # Safety
/// `buffer` is null, or has `len` writable bytes that nothing else uses for `'a`.
#[inline(always)]
pub(crate) unsafe fn bytes_mut<'a>(buffer: *mut c_void, len: usize) -> Result<&'a mut [u8]> {
    // SAFETY: the caller's contract, and the check.
    Ok(unsafe { slice::from_raw_parts_mut(check_buffer(buffer, len)?, len) })
}

/// # Safety
/// `string` is null, or ends in a NUL and stays unchanged for `'a`.
pub(crate) unsafe fn c_string<'a>(string: *const c_char, name: &str) -> Result<&'a CStr> {
    // SAFETY: the caller's contract.
    (!string.is_null()).then(|| unsafe { CStr::from_ptr(string) }).ok_or_else(|| null(name))
}

/// # Safety
/// As for [`c_string`].
pub(crate) unsafe fn text<'a>(string: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: the caller's contract.
    unsafe { c_string(string, name) }?
        .to_str()
        .map_err(|_| invalid(format!("`{name}` is not UTF-8")))
}

#[inline(always)]
pub(crate) fn timeout(milliseconds: i64) -> Option<Duration> {
    u64::try_from(milliseconds).ok().map(Duration::from_millis)
}

pub(crate) fn new_handle<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

/// # Safety
/// `handle` is null, or came from [`new_handle`] and is not used again.
pub(crate) unsafe fn free_handle<T>(handle: *mut T) {
    guard(|| {
        // SAFETY: the caller's contract.
        drop((!handle.is_null()).then(|| unsafe { Box::from_raw(handle) }));
        Ok(())
    });
}
