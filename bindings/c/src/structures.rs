//! The structures that C sees. Each begins with its size and grows only at its end.

use std::{mem::offset_of, slice};

use eagerlink::{Envelope, Error, ErrorKind, Match, PeerId, Result, Status};

use crate::{
    arguments::{invalid, null},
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
#[derive(Debug, Default)]
pub struct eagerlink_envelope {
    /// Set by EAGERLINK_INIT.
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
#[derive(Debug, Default)]
pub struct eagerlink_status {
    /// Set by EAGERLINK_INIT.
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
#[derive(Debug, Default)]
pub struct eagerlink_completion {
    /// Set by EAGERLINK_INIT.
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
#[derive(Debug, Default)]
pub struct eagerlink_traffic {
    /// Set by EAGERLINK_INIT.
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

/// No structure will grow past this, so a greater size was never set.
const LARGEST: usize = 4096;

/// A structure that begins with its size.
pub(crate) trait Growing: Sized {
    /// Its size in the first release, which old programs go on passing.
    const FIRST_SIZE: usize;
}

/// Takes the last field of the first release. Padding after it could later hide a new field from
/// the size, so there must be none.
macro_rules! growing {
    ($($structure:ident ended with $field:ident: $kind:ty;)*) => {$(
        impl Growing for $structure {
            const FIRST_SIZE: usize = offset_of!(Self, $field) + size_of::<$kind>();
        }
        const _: () = assert!($structure::FIRST_SIZE.is_multiple_of(align_of::<$structure>()));
    )*};
}

growing! {
    eagerlink_envelope ended with data: u64;
    eagerlink_status ended with len: usize;
    eagerlink_completion ended with reserved: u32;
    eagerlink_traffic ended with bytes_received: u64;
}

/// # Safety
/// `structure` is null, or its first field is readable.
#[inline]
unsafe fn size_given<T: Growing>(structure: *const T, name: &str) -> Result<usize> {
    if structure.is_null() {
        return Err(null(name));
    }
    // SAFETY: the caller's contract.
    let size = unsafe { structure.cast::<usize>().read_unaligned() };
    if (T::FIRST_SIZE..=LARGEST).contains(&size) {
        return Ok(size);
    }
    Err(invalid(format!("`{name}` has the size {size}; initialise it with EAGERLINK_INIT")))
}

/// The caller's structure, checked before the call does anything that could not be reported.
pub(crate) struct Output<T> {
    start: *mut T,
    size: usize,
}

impl<T: Growing> Output<T> {
    /// # Safety
    /// `start` is null, or is writable for the size that it begins with, until the output is filled.
    #[inline]
    pub unsafe fn required(start: *mut T, name: &str) -> Result<Self> {
        // SAFETY: the caller's contract.
        Ok(Self { start, size: unsafe { size_given(start, name) }? })
    }

    /// # Safety
    /// As for [`Output::required`].
    #[inline]
    pub unsafe fn optional(start: *mut T, name: &str) -> Result<Self> {
        if start.is_null() {
            return Ok(Self { start, size: size_of::<usize>() });
        }
        // SAFETY: the caller's contract.
        unsafe { Self::required(start, name) }
    }

    /// Leaves the size alone, and zeroes the fields that this version does not know.
    #[inline]
    pub fn fill(self, value: T) {
        if self.start.is_null() {
            return;
        }
        let (to, known) = (self.start.cast::<u8>(), self.size.min(size_of::<T>()));
        // SAFETY: the structure has `size` bytes, and `known` exceeds neither it nor the value.
        unsafe {
            to.copy_from_nonoverlapping((&raw const value).cast(), known);
            to.add(known).write_bytes(0, self.size - known);
            to.cast::<usize>().write_unaligned(self.size);
        }
    }
}

impl Output<eagerlink_status> {
    /// Fills in whatever is known of the message, also after an error.
    #[inline]
    pub fn report(self, result: Result<Status>) -> Result<()> {
        let unknown = eagerlink_status { peer: EAGERLINK_ANY_PEER, ..Default::default() };
        let known = result.as_ref().map_or_else(Error::status, |status| Some(*status));
        self.fill(known.map_or(unknown, |status| eagerlink_status {
            size: 0,
            peer: status.peer.to_bits(),
            tag: status.tag,
            flags: status.data.map_or(0, |_| EAGERLINK_HAS_DATA),
            data: status.data.unwrap_or(0),
            len: status.len,
        }));
        result.map(drop)
    }
}

/// # Safety
/// `envelope` is null, or readable for the size that it begins with.
#[inline]
pub(crate) unsafe fn read_envelope(envelope: *const eagerlink_envelope) -> Result<Envelope> {
    let mut given = eagerlink_envelope::default();
    // SAFETY: the caller's contract. Neither range passes the size given.
    let unknown_fields = unsafe {
        let size = size_given(envelope, "envelope")?;
        let (from, known) = (envelope.cast::<u8>(), size.min(size_of_val(&given)));
        from.copy_to_nonoverlapping((&raw mut given).cast(), known);
        slice::from_raw_parts(from.add(known), size - known)
    };
    let unknown_flags = given.flags & !(EAGERLINK_HAS_DATA | EAGERLINK_SYNCHRONOUS);
    if unknown_flags != 0 || unknown_fields.iter().any(|&byte| byte != 0) {
        let message = "`envelope` sets a flag or a field that this version of eagerlink lacks";
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    let mut envelope = Envelope::new(PeerId::from_bits(given.peer), given.tag);
    if given.flags & EAGERLINK_HAS_DATA != 0 {
        envelope = envelope.data(given.data);
    }
    Ok(if given.flags & EAGERLINK_SYNCHRONOUS == 0 { envelope } else { envelope.synchronous() })
}

#[inline]
pub(crate) fn wanted(peer: eagerlink_peer, tag: u64, mask: u64) -> Match {
    match peer {
        EAGERLINK_ANY_PEER => Match::any(),
        _ => Match::peer(PeerId::from_bits(peer)),
    }
    .masked_tag(tag, mask)
}
