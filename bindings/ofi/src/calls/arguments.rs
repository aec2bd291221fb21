//! Reading C's arguments and writing its results.

use std::ffi::{c_char, c_int, c_void};

use crate::errno::{Errno, Result, require};

pub type Source = *const c_void;
pub type Sink = *mut c_void;
pub type Context = *mut c_void;
/// No local buffer needs registering, so descriptors are ignored.
pub type Descriptor = *mut c_void;

pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

/// The return value of a call: 0, or the negated error.
#[inline(always)]
pub fn status(call: impl FnOnce() -> Result) -> c_int {
    let Err(Errno(number)) = call() else { return 0 };
    std::hint::cold_path();
    -number
}

/// An argument that must not be null.
///
/// # Safety
/// `pointer` is null, or readable for `'a`.
#[inline(always)]
pub unsafe fn required<'a, T>(pointer: *const T) -> Result<&'a T> {
    // SAFETY: the caller's contract.
    unsafe { pointer.as_ref() }.ok_or(Errno::INVALID)
}

/// Copies as much of `bytes` as `*len` has room for, and sets `*len` to their full length.
/// Returns whether all of them fitted.
///
/// # Safety
/// `len` is null or valid, and `to` is null or has `*len` writable bytes.
pub unsafe fn copy_sized(bytes: &[u8], to: *mut u8, len: *mut usize) -> Result<bool> {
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
pub unsafe fn copy_text(text: &[u8], to: *mut c_char, room: usize) -> usize {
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

/// The one entry of a list, or `None` if it has none. Every `iov_limit` is 1.
///
/// # Safety
/// `list` is null or has `count` entries.
#[inline(always)]
pub unsafe fn single<T: Copy>(list: *const T, count: usize) -> Result<Option<T>> {
    match count {
        0 => Ok(None),
        // SAFETY: the caller's contract.
        1 => unsafe { required(list) }.map(|&entry| Some(entry)),
        _ => Err(Errno::INVALID),
    }
}

/// The start and length of a buffer that is given as a list.
///
/// # Safety
/// As for [`single`].
#[inline(always)]
pub unsafe fn buffer(iov: *const libc::iovec, count: usize) -> Result<(Sink, usize)> {
    // SAFETY: the caller's contract.
    let iov = unsafe { single(iov, count) }?;
    Ok(iov.map_or((std::ptr::null_mut(), 0), |iov| (iov.iov_base, iov.iov_len)))
}

/// A string that may be missing.
///
/// # Safety
/// `string` is null, or ends in a NUL and is readable for `'a`.
pub unsafe fn text<'a>(string: *const c_char) -> Result<Option<&'a str>> {
    // SAFETY: the caller's contract.
    let string = (!string.is_null()).then(|| unsafe { std::ffi::CStr::from_ptr(string) });
    string.map(|string| string.to_str().map_err(|_| Errno::INVALID)).transpose()
}
