//! Blocking sends and receives, and probes.

use std::ffi::c_void;

use eagerlink::{Claim, PeerId};

use crate::{
    arguments::{bytes, bytes_mut, produce, timeout},
    endpoint::{eagerlink_endpoint, with},
    result::eagerlink_result,
    structures::{
        eagerlink_envelope, eagerlink_peer, eagerlink_status, read_envelope, report, wanted,
    },
};

/// A message that a matched probe took out of matching. It is kept until it is received.
pub type eagerlink_claim = u64;

/// Sends a message, and returns when the buffer can be reused. A message of up to the parameter
/// `rendezvous_threshold` needs only room at the peer. A longer one waits until a receive matches it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_send(
    endpoint: *mut eagerlink_endpoint,
    peer: eagerlink_peer,
    tag: u64,
    buffer: *const c_void,
    len: usize,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| endpoint.send(PeerId::from_bits(peer), tag, bytes(buffer, len)?))
    }
}

/// As eagerlink_send(), with an envelope and a timeout. After a timeout the message is not
/// delivered, and nothing else is disturbed. For that, a long one with a timeout is always copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_send_with(
    endpoint: *mut eagerlink_endpoint,
    envelope: *const eagerlink_envelope,
    buffer: *const c_void,
    len: usize,
    timeout_ms: i64,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            endpoint.send_with(read_envelope(envelope)?, bytes(buffer, len)?, timeout(timeout_ms))
        })
    }
}

/// Sends a message if it can go eagerly right now, and tells in `sent` whether it did. A peer that
/// is flooded takes nothing this way until it has received some of its messages.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_try_send(
    endpoint: *mut eagerlink_endpoint,
    envelope: *const eagerlink_envelope,
    buffer: *const c_void,
    len: usize,
    sent: *mut bool,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            produce(sent, "sent", || {
                endpoint.try_send(read_envelope(envelope)?, bytes(buffer, len)?)
            })
        })
    }
}

/// Receives the first message from `peer` whose tag equals `tag` in the bits set in `mask`.
/// `status` may be NULL.
///
/// A longer message fills the buffer and gives EAGERLINK_ERR_TRUNCATED, with its true length in
/// `status`. If `peer` is not EAGERLINK_ANY_PEER, the wait ends with an error when that peer fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_recv(
    endpoint: *mut eagerlink_endpoint,
    peer: eagerlink_peer,
    tag: u64,
    mask: u64,
    buffer: *mut c_void,
    len: usize,
    timeout_ms: i64,
    status: *mut eagerlink_status,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            let (wanted, buffer) = (wanted(peer, tag, mask), bytes_mut(buffer, len)?);
            match timeout(timeout_ms) {
                Some(timeout) => report(status, endpoint.recv_timeout(wanted, buffer, timeout)),
                None => report(status, endpoint.recv(wanted, buffer)),
            }
        })
    }
}

/// Tells in `found` whether a receive would take a message now, and if so describes it in
/// `status`, which may be NULL. EAGERLINK_ERR_EXHAUSTED means that its sender holds it back because
/// of the parameter `max_unexpected`; a receive would get it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_probe(
    endpoint: *mut eagerlink_endpoint,
    peer: eagerlink_peer,
    tag: u64,
    mask: u64,
    found: *mut bool,
    status: *mut eagerlink_status,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            produce(found, "found", || {
                let Some(message) = endpoint.probe(wanted(peer, tag, mask))? else {
                    return Ok(false);
                };
                report(status, Ok(message)).map(|()| true)
            })
        })
    }
}

/// As eagerlink_probe(), and no other receive or probe sees the message again. If `found`, pass
/// `claim` to eagerlink_recv_claimed() or eagerlink_start_recv_claimed().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_matched_probe(
    endpoint: *mut eagerlink_endpoint,
    peer: eagerlink_peer,
    tag: u64,
    mask: u64,
    found: *mut bool,
    claim: *mut eagerlink_claim,
    status: *mut eagerlink_status,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            produce(claim, "claim", || {
                let mut bits = 0;
                produce(found, "found", || {
                    let Some((claim, message)) = endpoint.claim(wanted(peer, tag, mask))? else {
                        return Ok(false);
                    };
                    bits = claim.to_bits();
                    report(status, Ok(message)).map(|()| true)
                })?;
                Ok(bits)
            })
        })
    }
}

/// Receives a claimed message. `status` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_recv_claimed(
    endpoint: *mut eagerlink_endpoint,
    claim: eagerlink_claim,
    buffer: *mut c_void,
    len: usize,
    status: *mut eagerlink_status,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            report(status, endpoint.recv_claimed(Claim::from_bits(claim), bytes_mut(buffer, len)?))
        })
    }
}
