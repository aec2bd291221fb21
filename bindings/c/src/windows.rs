//! Memory that peers read and write without the owner's help.

use std::ffi::c_void;

use eagerlink::{RemoteWindow, Rights, Window};

use crate::{
    arguments::{
        bytes, bytes_mut, check_buffer, exclusive, free_handle, new_handle, offer, produce,
        required, shared,
    },
    endpoint::{eagerlink_endpoint, with},
    result::{eagerlink_result, guard},
};

/// The bytes of a window's key.
pub const EAGERLINK_WINDOW_KEY_LEN: usize = 64;

const _: () = assert!(EAGERLINK_WINDOW_KEY_LEN == Window::KEY_LEN);

/// Memory that any holder of its key can put to, get from and do atomics on.
pub struct eagerlink_window(Window);

/// A peer's window.
pub struct eagerlink_remote_window(pub(crate) RemoteWindow);

/// Makes a window of `len` zeroed bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_window_create(
    endpoint: *mut eagerlink_endpoint,
    len: usize,
    window: *mut *mut eagerlink_window,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            produce(window, "window", || {
                Ok(new_handle(eagerlink_window(endpoint.create_window(len)?)))
            })
        })
    }
}

/// Makes a window over the caller's memory, which must stay mapped until eagerlink_window_close() has
/// succeeded. On shared memory a thread of this process does what peers write, which is much slower.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_window_expose(
    endpoint: *mut eagerlink_endpoint,
    start: *mut c_void,
    len: usize,
    is_writable: bool,
    window: *mut *mut eagerlink_window,
) -> eagerlink_result {
    let rights = if is_writable { Rights::ReadWrite } else { Rights::ReadOnly };
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            produce(window, "window", || {
                let exposed = endpoint.expose_raw(check_buffer(start, len)?, len, rights)?;
                Ok(new_handle(eagerlink_window(exposed)))
            })
        })
    }
}

/// As eagerlink_window_free(). If it succeeds no peer can reach the memory, and otherwise that must
/// never be used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_window_close(window: *mut eagerlink_window) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        guard(|| {
            required(window, "window").and_then(|()| Box::from_raw(window).0.close().map(drop))
        })
    }
}

/// Frees a window and revokes its key. A later access, or the flush after a put, gives
/// EAGERLINK_ERR_INVALID, and the peers stay connected.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_window_free(window: *mut eagerlink_window) {
    // SAFETY: the contract.
    unsafe { free_handle(window) }
}

/// Writes the EAGERLINK_WINDOW_KEY_LEN bytes that peers pass to eagerlink_remote_window_open().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_window_key(
    window: *const eagerlink_window,
    key: *mut c_void,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe { guard(|| produce(key.cast(), "key", || Ok(shared(window, "window")?.0.key()))) }
}

/// The window's memory, for runtimes that order their own accesses against their peers'.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_window_start(
    window: *const eagerlink_window,
    start: *mut *mut c_void,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe { guard(|| produce(start, "start", || Ok(shared(window, "window")?.0.as_ptr().cast()))) }
}

/// Copies bytes out of a window. A put that is under way may be seen in part.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_window_read(
    window: *const eagerlink_window,
    offset: usize,
    buffer: *mut c_void,
    len: usize,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe { guard(|| shared(window, "window")?.0.read(offset, bytes_mut(buffer, len)?)) }
}

/// Copies bytes into a window. It is not atomic against peers' atomics.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_window_write(
    window: *mut eagerlink_window,
    offset: usize,
    buffer: *const c_void,
    len: usize,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe { guard(|| exclusive(window, "window")?.0.write(offset, bytes(buffer, len)?)) }
}

/// Finds the window with this key. Its owner must be a peer. `window_len` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_remote_window_open(
    endpoint: *mut eagerlink_endpoint,
    key: *const c_void,
    key_len: usize,
    window: *mut *mut eagerlink_remote_window,
    window_len: *mut usize,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            produce(window, "window", || {
                let found = endpoint.remote_window(bytes(key, key_len)?)?;
                offer(window_len, found.len());
                Ok(new_handle(eagerlink_remote_window(found)))
            })
        })
    }
}

/// Frees the handle of a peer's window.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_remote_window_free(window: *mut eagerlink_remote_window) {
    // SAFETY: the contract.
    unsafe { free_handle(window) }
}

/// Writes bytes at `offset`, and returns when the buffer can be reused. They are sure to be in the
/// window only after eagerlink_flush().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_put(
    endpoint: *mut eagerlink_endpoint,
    window: *const eagerlink_remote_window,
    offset: usize,
    buffer: *const c_void,
    len: usize,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            endpoint.put(&shared(window, "window")?.0, offset, bytes(buffer, len)?)
        })
    }
}

/// Reads the bytes at `offset`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_get(
    endpoint: *mut eagerlink_endpoint,
    window: *const eagerlink_remote_window,
    offset: usize,
    buffer: *mut c_void,
    len: usize,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            endpoint.get(&shared(window, "window")?.0, offset, bytes_mut(buffer, len)?)
        })
    }
}

/// Adds to the 64-bit word at `offset`, a multiple of 8. `old` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_fetch_add(
    endpoint: *mut eagerlink_endpoint,
    window: *const eagerlink_remote_window,
    offset: usize,
    value: u64,
    old: *mut u64,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            endpoint
                .fetch_add(&shared(window, "window")?.0, offset, value)
                .map(|was| offer(old, was))
        })
    }
}

/// Sets the 64-bit word at `offset`, a multiple of 8, to `desired` if it is `expected`. `old` may be
/// NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_compare_swap(
    endpoint: *mut eagerlink_endpoint,
    window: *const eagerlink_remote_window,
    offset: usize,
    expected: u64,
    desired: u64,
    old: *mut u64,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            endpoint
                .compare_swap(&shared(window, "window")?.0, offset, expected, desired)
                .map(|was| offer(old, was))
        })
    }
}

/// Returns once every earlier put to this window's owner is visible there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_flush(
    endpoint: *mut eagerlink_endpoint,
    window: *const eagerlink_remote_window,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe { with(endpoint, |endpoint| endpoint.flush(&shared(window, "window")?.0)) }
}
