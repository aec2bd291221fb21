//! The requests that bind and invalidate a memory window of type 2.
//!
//! Both are a UMR, which rewrites the fields of a memory key that its mask names. After the control
//! segment come three for the mask and four for the key. A bind adds a block of pointers to regions.

use std::ffi::c_int;

use super::segment::{Segment, pointer};
use crate::{
    provider::{
        attributes::Access,
        work::{Bind, Sge},
    },
    sys::c,
};

/// The segments of a bind, and of an invalidation, that follow the control segment.
pub(super) const BIND: usize = 11;
const INVALIDATION: usize = 7;

mod flag {
    pub const CHECK_QUEUE_PAIR: u64 = 0x08;
    pub const CHECK_FREE: u64 = 0x20;
    /// The pointers are in the WQE, and replace the key's from the first on.
    pub const INLINE: u64 = 0x90;
}

mod mask {
    /// Whether it is free, its queue pair, and the low byte of its number.
    pub const OWNER: u64 = 1 << 29 | 1 << 14 | 1 << 13;
    pub const RANGE: u64 = 1 << 6 | 1;
    pub const RIGHTS: u64 = 0xf << 18;
}

const FREE: u64 = 0x40;
const NO_QUEUE_PAIR: u64 = 0xff_ffff;
const RIGHTS: [(Access, u64); 4] = [
    (Access::LOCAL_WRITE, 0x08),
    (Access::REMOTE_READ, 0x10),
    (Access::REMOTE_WRITE, 0x20),
    (Access::REMOTE_ATOMIC, 0x40),
];

/// The window's present key, for the control segment, and the segments that bind it to queue pair
/// `number`. An error is the `errno` with which libmlx5 refuses.
///
/// # Safety
/// The window and the region are libibverbs', and alive.
pub(super) unsafe fn bind(bind: &Bind, number: u32) -> Result<(u32, [Segment; BIND]), c_int> {
    let length = match bind.length {
        0 => return Err(libc::EINVAL),
        1..=Bind::LONGEST => bind.length as u32,
        _ => return Err(libc::EOPNOTSUPP),
    };
    // SAFETY: the caller's contract.
    let (rkey, lkey) = unsafe {
        ((*bind.window.cast::<c::ibv_mw>()).rkey, (*bind.region.cast::<c::ibv_mr>()).lkey)
    };
    let given = RIGHTS.into_iter().filter(|&(right, _)| Access(bind.access).contains(right));
    let rights: u64 = given.map(|(_, bit)| bit).sum();
    let mut segments = [[0; 2]; BIND];
    segments[0] = [
        (flag::INLINE | flag::CHECK_FREE) << 56 | ((BIND - INVALIDATION) as u64) << 16,
        mask::OWNER | mask::RANGE | mask::RIGHTS,
    ];
    segments[3][0] = rights << 40 | u64::from(number) << 8 | u64::from(bind.rkey as u8);
    segments[4] = [bind.addr, bind.length];
    segments = segments.map(|segment| segment.map(u64::to_be));
    segments[INVALIDATION] = pointer(Sge { addr: bind.addr, length, lkey });
    Ok((rkey, segments))
}

/// The segments that free the window whose key is in the control segment.
pub(super) fn invalidation() -> [Segment; INVALIDATION] {
    let mut segments = [[0; 2]; INVALIDATION];
    segments[0] = [(flag::INLINE | flag::CHECK_QUEUE_PAIR) << 56, mask::OWNER];
    segments[3][0] = FREE << 56 | NO_QUEUE_PAIR << 8;
    segments.map(|segment| segment.map(u64::to_be))
}
