//! What a runtime such as an MPI needs to keep its own requests and registrations beside ours.

use std::ffi::c_char;

use eagerlink::{PeerId, PeerInfo, Request, verbs::Device};

use crate::{
    arguments::{invalid, produce, required, timeout},
    endpoint::{eagerlink_endpoint, with},
    requests::complete,
    result::eagerlink_result,
    structures::{
        EAGERLINK_ANY_PEER, eagerlink_completion, eagerlink_peer, eagerlink_request,
        eagerlink_route, eagerlink_status, report, wanted,
    },
};

/// A small number for indexing tables, unique among an endpoint's live requests.
#[unsafe(no_mangle)]
pub extern "C" fn eagerlink_request_index(request: eagerlink_request) -> usize {
    Request::from_bits(request).index()
}

/// Takes up to `room` completions and their statuses, oldest first, and tells in `count` how many.
/// It makes progress only if there is none. It stops after one that failed, so that
/// eagerlink_last_error() is about that one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_test_some(
    endpoint: *mut eagerlink_endpoint,
    completions: *mut eagerlink_completion,
    statuses: *mut eagerlink_status,
    room: usize,
    count: *mut usize,
) -> eagerlink_result {
    // SAFETY: the contract, by which each array has `room` elements.
    unsafe {
        with(endpoint, |endpoint| {
            required(completions, "completions")?;
            required(statuses, "statuses")?;
            if room == 0 {
                return Err(invalid("`room` is 0"));
            }
            produce(count, "count", || {
                let (mut taken, mut next) = (0, endpoint.test_any());
                while let Some(ended) = next {
                    let has_failed = ended.result.is_err();
                    complete(ended, completions.add(taken), statuses.add(taken));
                    taken += 1;
                    next = if has_failed || taken == room { None } else { endpoint.take_any() };
                }
                Ok(taken)
            })
        })
    }
}

/// Waits for a message that a receive would take, and describes it in `status`, which may be NULL.
/// Unlike eagerlink_probe(), it also finds one that its sender holds back.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_wait_probe(
    endpoint: *mut eagerlink_endpoint,
    peer: eagerlink_peer,
    tag: u64,
    mask: u64,
    timeout_ms: i64,
    status: *mut eagerlink_status,
) -> eagerlink_result {
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            report(status, endpoint.wait_probe(wanted(peer, tag, mask), timeout(timeout_ms)))
        })
    }
}

/// Tells whether `peer`, or with EAGERLINK_ANY_PEER some peer, is reached through an adapter. Only
/// then does it pay to keep buffers registered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_uses_adapter(
    endpoint: *mut eagerlink_endpoint,
    peer: eagerlink_peer,
    answer: *mut bool,
) -> eagerlink_result {
    let is_adapter = |device: &Device| device.provider() != "shm";
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            produce(answer, "answer", || match peer {
                EAGERLINK_ANY_PEER => Ok(endpoint.devices().any(is_adapter)),
                _ => Ok(is_adapter(&endpoint.peer_info(PeerId::from_bits(peer))?.device)),
            })
        })
    }
}

/// Tells which device and ports reach `peer`, and why.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eagerlink_peer_info(
    endpoint: *mut eagerlink_endpoint,
    peer: eagerlink_peer,
    route: *mut eagerlink_route,
) -> eagerlink_result {
    let describe = |info: PeerInfo| {
        let ports = info.ports.map(|(local, remote)| (local.to_string(), remote.to_string()));
        let (local, remote) = ports.unwrap_or_default();
        eagerlink_route {
            size: size_of::<eagerlink_route>(),
            device: field(info.device.name()),
            local: field(&local),
            remote: field(&remote),
            reason: field(&info.reason),
        }
    };
    // SAFETY: the contract.
    unsafe {
        with(endpoint, |endpoint| {
            produce(route, "route", || endpoint.peer_info(PeerId::from_bits(peer)).map(describe))
        })
    }
}

fn field<const N: usize>(text: &str) -> [c_char; N] {
    let bytes = &text.as_bytes()[..text.floor_char_boundary(N - 1)];
    std::array::from_fn(|at| bytes.get(at).map_or(0, |&byte| byte as c_char))
}
