//! The structures that C sees. A change to one's layout takes a new soname.

use std::ffi::c_char;

use eagerlink::{Envelope, Error, ErrorKind, Match, PeerId, Result, Status};

use crate::{
    arguments::{null, offer},
    result::eagerlink_result,
};

/// A peer of one endpoint, from eagerlink_add_peer() or a status.
pub type eagerlink_peer = u64;

/// A non-blocking send or receive. It goes stale once its completion has been taken.
pub type eagerlink_request = u64;

/// Stands for every peer, in a receive, a probe or eagerlink_count_traffic().
pub const EAGERLINK_ANY_PEER: eagerlink_peer = u64::MAX;

/// The mask that takes only the tag given.
pub const EAGERLINK_EXACT_TAG: u64 = u64::MAX;
/// The mask that takes every tag.
pub const EAGERLINK_ANY_TAG: u64 = 0;

/// A flag of an envelope or a status: its `data` is set.
pub const EAGERLINK_HAS_DATA: u64 = 1;
/// A flag of an envelope: the send completes only once a receive has matched it.
pub const EAGERLINK_SYNCHRONOUS: u64 = 2;

/// Where a message goes, and what it carries besides its bytes.
#[repr(C)]
#[derive(Debug)]
pub struct eagerlink_envelope {
    /// The structure's size. The library does not read it.
    pub size: usize,
    /// The receiver.
    pub peer: eagerlink_peer,
    /// What receives match on.
    pub tag: u64,
    /// EAGERLINK_HAS_DATA, EAGERLINK_SYNCHRONOUS, both or neither.
    pub flags: u64,
    /// 64 bits that take no part in matching, and arrive in the status.
    pub data: u64,
}

/// A message that was sent, received or found by a probe.
#[repr(C)]
#[derive(Debug)]
pub struct eagerlink_status {
    /// The structure's size. The library does not read it.
    pub size: usize,
    /// The other end.
    pub peer: eagerlink_peer,
    /// The whole tag, bits that the receive ignored included.
    pub tag: u64,
    /// EAGERLINK_HAS_DATA or 0.
    pub flags: u64,
    /// The envelope's data.
    pub data: u64,
    /// The message's true length, even if the receive buffer was shorter.
    pub len: usize,
}

/// The end of a request.
#[repr(C)]
#[derive(Debug)]
pub struct eagerlink_completion {
    /// The structure's size. The library does not read it.
    pub size: usize,
    /// The request that ended.
    pub request: eagerlink_request,
    /// How it ended. If it failed, eagerlink_last_error() says why.
    pub result: eagerlink_result,
    /// Zero.
    pub reserved: u32,
}

/// The messages that took one path, and their lengths added up.
#[repr(C)]
#[derive(Debug)]
pub struct eagerlink_traffic {
    /// The structure's size. The library does not read it.
    pub size: usize,
    /// Messages that have left.
    pub messages_sent: u64,
    /// Their bytes.
    pub bytes_sent: u64,
    /// Messages that have arrived, whether or not a receive has taken them.
    pub messages_received: u64,
    /// Their bytes.
    pub bytes_received: u64,
}

/// How a peer is reached. Each text ends with a NUL, and is cut short if need be.
#[repr(C)]
#[derive(Debug)]
pub struct eagerlink_route {
    /// The structure's size. The library does not read it.
    pub size: usize,
    /// The device, such as "shm" or "mlx5_0:2".
    pub device: [c_char; 80],
    /// The LID and GID of the port here; empty until it is chosen.
    pub local: [c_char; 80],
    /// Those of the peer's port.
    pub remote: [c_char; 80],
    /// Why that device and those ports.
    pub reason: [c_char; 256],
}

/// Describes the message in `out`, as far as it is known after an error too.
///
/// # Safety
/// `out` is null or writable.
#[inline(always)]
pub(crate) unsafe fn report(out: *mut eagerlink_status, result: Result<Status>) -> Result<()> {
    // SAFETY: the caller's contract.
    unsafe {
        match result {
            Ok(status) => offer(out, described(status)),
            Err(error) => return Err(report_failure(out, error)),
        }
    }
    Ok(())
}

/// # Safety
/// `out` is null or writable.
#[cold]
#[inline(never)]
unsafe fn report_failure(out: *mut eagerlink_status, error: Error) -> Error {
    let unknown = eagerlink_status {
        size: size_of::<eagerlink_status>(),
        peer: EAGERLINK_ANY_PEER,
        tag: 0,
        flags: 0,
        data: 0,
        len: 0,
    };
    // SAFETY: the caller's contract.
    unsafe { offer(out, error.status().map_or(unknown, described)) };
    error
}

#[inline(always)]
pub(crate) fn described(status: Status) -> eagerlink_status {
    eagerlink_status {
        size: size_of::<eagerlink_status>(),
        peer: status.peer.to_bits(),
        tag: status.tag,
        flags: status.data.map_or(0, |_| EAGERLINK_HAS_DATA),
        data: status.data.unwrap_or(0),
        len: status.len,
    }
}

/// # Safety
/// `envelope` is null or readable.
#[inline(always)]
pub(crate) unsafe fn read_envelope(envelope: *const eagerlink_envelope) -> Result<Envelope> {
    if envelope.is_null() {
        return Err(null("envelope"));
    }
    // SAFETY: the caller's contract.
    let given = unsafe { envelope.read_unaligned() };
    if given.flags & !(EAGERLINK_HAS_DATA | EAGERLINK_SYNCHRONOUS) != 0 {
        return Err(unknown_flags(given.flags));
    }
    let mut envelope = Envelope::new(PeerId::from_bits(given.peer), given.tag);
    if given.flags & EAGERLINK_HAS_DATA != 0 {
        envelope = envelope.data(given.data);
    }
    Ok(if given.flags & EAGERLINK_SYNCHRONOUS == 0 { envelope } else { envelope.synchronous() })
}

#[cold]
#[inline(never)]
fn unknown_flags(flags: u64) -> Error {
    let message = format!("`envelope` has unknown flags in {flags:#x}; start from EAGERLINK_INIT");
    Error::new(ErrorKind::Unsupported, message)
}

#[inline(always)]
pub(crate) fn wanted(peer: eagerlink_peer, tag: u64, mask: u64) -> Match {
    match peer {
        EAGERLINK_ANY_PEER => Match::any(),
        _ => Match::peer(PeerId::from_bits(peer)),
    }
    .masked_tag(tag, mask)
}
