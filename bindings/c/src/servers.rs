//! Accepting many clients, and following their coming and going.

use std::ffi::{c_char, c_int, c_void};

use eagerlink::{Event, Listener, PeerId};

use crate::{
    arguments::{
        c_string, exclusive, free_handle, new_handle, offer, produce, required, text, timeout,
    },
    endpoint::{deadline, eagerlink_endpoint, with},
    result::{eagerlink_result, guard, record},
    structures::{EAGERLINK_ANY_PEER, eagerlink_peer, eagerlink_status, report, wanted},
};

/// There is no event.
pub const EAGERLINK_EVENT_NONE: c_int = 0;
/// The peer is connected.
pub const EAGERLINK_EVENT_JOINED: c_int = 1;
/// The peer left in good order, and all that it sent has come.
pub const EAGERLINK_EVENT_CLOSED: c_int = 2;
/// The peer is lost, and eagerlink_last_error() says why.
pub const EAGERLINK_EVENT_FAILED: c_int = 3;

/// A TCP port at which any number of clients swap addresses with an endpoint.
pub struct eagerlink_listener(Listener);

/// Listens on "host:port", where port 0 takes any free one. With a `secret`, which may be NULL, it
/// answers only an eagerlink_connect_with_secret() that gives the same. `port` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_listener_new(
    host_and_port: *const c_char,
    secret: *const c_char,
    listener: *mut *mut eagerlink_listener,
    port: *mut u16,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        guard(|| {
            produce(listener, "listener", || {
                let mut bound = Listener::bind(text(host_and_port, "host_and_port")?)?;
                if !secret.is_null() {
                    bound = bound.secret(c_string(secret, "secret")?.to_bytes());
                }
                offer(port, bound.local_addr().port());
                Ok(new_handle(eagerlink_listener(bound)))
            })
        })
    }
}

/// Stops listening.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_listener_free(listener: *mut eagerlink_listener) {
    // SAFETY: the contract.
    unsafe { free_handle(listener) }
}

/// Adds the listener's next client as a peer, and makes progress meanwhile. With a timeout of 0 it
/// does not block. No client can cause an error but EAGERLINK_ERR_TIMED_OUT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_accept(
    endpoint: *mut eagerlink_endpoint,
    listener: *mut eagerlink_listener,
    timeout_ms: i64,
    peer: *mut eagerlink_peer,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            let listener = &mut exclusive(listener, "listener")?.0;
            produce(peer, "peer", || {
                endpoint.accept(listener, deadline(timeout_ms)).map(PeerId::to_bits)
            })
        })
    }
}

/// As eagerlink_connect(), to a listener that has a secret.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_connect_with_secret(
    endpoint: *mut eagerlink_endpoint,
    host_and_port: *const c_char,
    secret: *const c_char,
    timeout_ms: i64,
    peer: *mut eagerlink_peer,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            let (place, secret) =
                (text(host_and_port, "host_and_port")?, c_string(secret, "secret")?);
            produce(peer, "peer", || {
                let joined =
                    endpoint.connect_with_secret(place, secret.to_bytes(), deadline(timeout_ms));
                joined.map(PeerId::to_bits)
            })
        })
    }
}

/// Takes the oldest event, such as EAGERLINK_EVENT_JOINED, and makes progress if there is none. The
/// endpoint needs eagerlink_config_set_peer_events().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_next_event(
    endpoint: *mut eagerlink_endpoint,
    event: *mut c_int,
    peer: *mut eagerlink_peer,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            required(peer, "peer")?;
            produce(event, "event", || {
                let next = endpoint.next_event()?;
                offer(peer, next.as_ref().map_or(EAGERLINK_ANY_PEER, |it| it.peer().to_bits()));
                Ok(match next {
                    Some(Event::Joined(_)) => EAGERLINK_EVENT_JOINED,
                    Some(Event::Closed(_)) => EAGERLINK_EVENT_CLOSED,
                    Some(Event::Failed(_, error)) => {
                        record(error);
                        EAGERLINK_EVENT_FAILED
                    }
                    _ => EAGERLINK_EVENT_NONE,
                })
            })
        })
    }
}

/// A message that eagerlink_recv_new() has allocated.
pub struct eagerlink_message(Vec<u8>);

/// As eagerlink_recv(), into memory of the message's length. One longer than `limit` is discarded,
/// with EAGERLINK_ERR_TRUNCATED. `start` is valid until eagerlink_message_free().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_recv_new(
    endpoint: *mut eagerlink_endpoint,
    peer: eagerlink_peer,
    tag: u64,
    mask: u64,
    limit: usize,
    timeout_ms: i64,
    message: *mut *mut eagerlink_message,
    start: *mut *mut c_void,
    status: *mut eagerlink_status,
) -> eagerlink_result {
    let wanted = wanted(peer, tag, mask);
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            required(start, "start")?;
            produce(message, "message", || {
                let mut kept = eagerlink_message(Vec::new());
                let received = endpoint.recv_vec(wanted, limit, timeout(timeout_ms));
                report(
                    status,
                    received.map(|(status, bytes)| {
                        kept.0 = bytes;
                        status
                    }),
                )?;
                offer(start, kept.0.as_mut_ptr().cast());
                Ok(new_handle(kept))
            })
        })
    }
}

/// Frees a message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_message_free(message: *mut eagerlink_message) {
    // SAFETY: the contract.
    unsafe { free_handle(message) }
}
