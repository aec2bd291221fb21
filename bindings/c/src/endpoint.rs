//! Opening and closing, peers, progress and counters.

use std::{
    ffi::{c_char, c_int, c_void},
    os::fd::AsRawFd,
    process,
    time::Duration,
};

use eagerlink::{Address, Endpoint, Path, PeerId, Result};

use crate::{
    arguments::{bytes, invalid, new_handle, null, offer, produce, required, text, timeout},
    config::eagerlink_config,
    report,
    result::{eagerlink_result, guard, guard_or, record, record_bug},
    structures::{EAGERLINK_ANY_PEER, eagerlink_peer, eagerlink_traffic},
};

/// The bytes of an address.
pub const EAGERLINK_ADDRESS_LEN: usize = 64;
/// The longest message that goes in one packet, and the longest that eagerlink_try_send() takes.
pub const EAGERLINK_EAGER_LIMIT: usize = 8192;

// cbindgen needs them as numbers.
const _: () = assert!(
    EAGERLINK_ADDRESS_LEN == Address::ENCODED_LEN && EAGERLINK_EAGER_LIMIT == Endpoint::EAGER_LIMIT
);

/// A path: RDMA writes into the receiver's ring, one for each 8 KiB.
pub const EAGERLINK_PATH_EAGER_RDMA: c_int = 0;
/// A path: a send into a receive that was posted ahead.
pub const EAGERLINK_PATH_SEND_RECV: c_int = 1;
/// A path: announced first, and fetched by the receiver.
pub const EAGERLINK_PATH_RENDEZVOUS: c_int = 2;
/// A path: reliable UD.
pub const EAGERLINK_PATH_DATAGRAM: c_int = 3;
/// A path: from an endpoint to itself.
pub const EAGERLINK_PATH_LOOPBACK: c_int = 4;

/// Sends and receives tagged messages, with MPI's rules of matching and order. It makes progress
/// when it is called, and still answers handshakes and liveness probes while its owner computes.
pub struct eagerlink_endpoint {
    endpoint: Endpoint,
    /// A call has panicked.
    is_broken: bool,
    opened_by: u32,
}

/// Runs the body of a C function on an endpoint.
///
/// # Safety
/// `handle` is null, or live and used by no other thread.
#[inline(always)]
pub(crate) unsafe fn with(
    handle: *mut eagerlink_endpoint,
    body: impl FnOnce(&mut Endpoint) -> Result<()>,
) -> eagerlink_result {
    // SAFETY: the caller's contract.
    let Some(it) = (unsafe { handle.as_mut() }) else { return record(null("endpoint")) };
    if it.is_broken {
        return record_bug("an earlier call on this endpoint did not finish; close it");
    }
    // SAFETY: the handle is live.
    unsafe { guarded(handle, || body(&mut it.endpoint)) }
}

/// The endpoint, for the first half of a call. What a half declines is for [`with`] to explain.
///
/// # Safety
/// As for [`with`], for `'a`.
#[inline(always)]
pub(crate) unsafe fn usable<'a>(handle: *mut eagerlink_endpoint) -> Option<&'a mut Endpoint> {
    // SAFETY: the caller's contract.
    unsafe { handle.as_mut().map(|handle| &mut handle.endpoint) }
}

/// Runs a part of a C function that may panic, and so break the endpoint.
///
/// # Safety
/// `handle` is live, and only `part` borrows from it.
#[inline(always)]
pub(crate) unsafe fn guarded(
    handle: *mut eagerlink_endpoint,
    part: impl FnOnce() -> Result<()>,
) -> eagerlink_result {
    // SAFETY: the caller's contract, and `part` has unwound.
    guard_or(part, || unsafe {
        (*handle).is_broken = true;
        (*handle).endpoint.decline_halves();
    })
}

pub(crate) fn deadline(timeout_ms: i64) -> Duration {
    timeout(timeout_ms).unwrap_or(Duration::MAX)
}

fn path_numbered(number: c_int) -> Result<Path> {
    match number {
        EAGERLINK_PATH_EAGER_RDMA => Ok(Path::EagerRdma),
        EAGERLINK_PATH_SEND_RECV => Ok(Path::SendRecv),
        EAGERLINK_PATH_RENDEZVOUS => Ok(Path::Rendezvous),
        EAGERLINK_PATH_DATAGRAM => Ok(Path::Datagram),
        EAGERLINK_PATH_LOOPBACK => Ok(Path::Loopback),
        _ => Err(invalid(format!("{number} is not a path"))),
    }
}

/// Opens the devices of `config`, which may be NULL for the defaults, and starts answering peers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_open(
    config: *const eagerlink_config,
    endpoint: *mut *mut eagerlink_endpoint,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        guard(|| {
            produce(endpoint, "endpoint", || {
                let config = config
                    .as_ref()
                    .map_or_else(|| eagerlink_config::default().load(), eagerlink_config::load)?;
                Ok(new_handle(eagerlink_endpoint {
                    endpoint: Endpoint::open(config)?,
                    is_broken: false,
                    opened_by: process::id(),
                }))
            })
        })
    }
}

/// Waits until all that was sent is acknowledged, tells the peers, and frees the endpoint, whatever
/// the result. An error names the peers that may have missed messages.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_close(
    endpoint: *mut eagerlink_endpoint,
    timeout_ms: i64,
) -> eagerlink_result {
    // SAFETY: the contract; `eagerlink_open` boxed it.
    let handle = (!endpoint.is_null()).then(|| unsafe { Box::from_raw(endpoint) });
    guard(|| {
        handle.map_or(Ok(()), |handle| {
            // A forked child must not touch the devices.
            if handle.opened_by == process::id() {
                report::statistics(&handle.endpoint);
            }
            handle.endpoint.close(deadline(timeout_ms))
        })
    })
}

/// Writes the EAGERLINK_ADDRESS_LEN bytes that others pass to eagerlink_add_peer(). They hold a
/// random key, so treat them as a password for this endpoint.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_address(
    endpoint: *mut eagerlink_endpoint,
    address: *mut c_void,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            produce(address.cast(), "address", || Ok(endpoint.address().to_bytes()))
        })
    }
}

/// Makes an address known. Nothing is sent until the first send to it or receive from it.
/// An address that is known already keeps its id. The endpoint's own is a peer like any other.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_add_peer(
    endpoint: *mut eagerlink_endpoint,
    address: *const c_void,
    len: usize,
    peer: *mut eagerlink_peer,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            let address = Address::from_bytes(bytes(address, len)?)?;
            produce(peer, "peer", || endpoint.add_peer(&address).map(PeerId::to_bits))
        })
    }
}

/// Swaps addresses over TCP with the first eagerlink_connect() to "host:port", and adds that peer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_listen(
    endpoint: *mut eagerlink_endpoint,
    host_and_port: *const c_char,
    timeout_ms: i64,
    peer: *mut eagerlink_peer,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            let place = text(host_and_port, "host_and_port")?;
            produce(peer, "peer", || {
                endpoint.listen(place, deadline(timeout_ms)).map(PeerId::to_bits)
            })
        })
    }
}

/// Swaps addresses with the eagerlink_listen() at "host:port", and adds that peer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_connect(
    endpoint: *mut eagerlink_endpoint,
    host_and_port: *const c_char,
    timeout_ms: i64,
    peer: *mut eagerlink_peer,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            let place = text(host_and_port, "host_and_port")?;
            produce(peer, "peer", || {
                endpoint.connect(place, deadline(timeout_ms)).map(PeerId::to_bits)
            })
        })
    }
}

/// Disconnects a peer and frees all that it holds, its unreceived messages included. Its pending
/// operations end as cancelled. Completed sends are delivered first, for up to the parameter
/// `linger`. If one may be lost the call fails, and the peer is removed all the same.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_remove_peer(
    endpoint: *mut eagerlink_endpoint,
    peer: eagerlink_peer,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe { with(endpoint, |endpoint| endpoint.remove_peer(PeerId::from_bits(peer))) }
}

/// Takes in what has arrived and sends what is due, without blocking. `worked`, which may be NULL,
/// tells whether anything happened.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_progress(
    endpoint: *mut eagerlink_endpoint,
    worked: *mut bool,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            offer(worked, endpoint.progress());
            Ok(())
        })
    }
}

/// A descriptor for event loops, which the endpoint owns. See eagerlink_prepare_to_wait().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_event_fd(
    endpoint: *mut eagerlink_endpoint,
    fd: *mut c_int,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe { with(endpoint, |endpoint| produce(fd, "fd", || Ok(endpoint.event_fd()?.as_raw_fd()))) }
}

/// Call before each wait on the descriptor. If `may_wait` is true, it becomes readable when the
/// endpoint next needs progress. If false, look at your requests and call this again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_prepare_to_wait(
    endpoint: *mut eagerlink_endpoint,
    may_wait: *mut bool,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| produce(may_wait, "may_wait", || Ok(endpoint.prepare_to_wait())))
    }
}

/// What has passed to and from `peer`, or EAGERLINK_ANY_PEER, by one EAGERLINK_PATH_.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_count_traffic(
    endpoint: *mut eagerlink_endpoint,
    peer: eagerlink_peer,
    path: c_int,
    traffic: *mut eagerlink_traffic,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            required(traffic, "traffic")?;
            let path = path_numbered(path)?;
            let counters = match peer {
                EAGERLINK_ANY_PEER => endpoint.counters(),
                _ => endpoint.peer_info(PeerId::from_bits(peer))?.counters,
            };
            let (sent, received) = (counters.sent(path), counters.received(path));
            traffic.write_unaligned(eagerlink_traffic {
                size: size_of::<eagerlink_traffic>(),
                messages_sent: sent.messages,
                bytes_sent: sent.bytes,
                messages_received: received.messages,
                bytes_received: received.bytes,
            });
            Ok(())
        })
    }
}
