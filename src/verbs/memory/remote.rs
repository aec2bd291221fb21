//! A peer's memory, and what peers may do to ours.

use std::{
    fmt,
    ops::{BitOr, BitOrAssign, Range},
};

use crate::verbs::raw::Access;

/// A range of a peer's memory and the key to it. It is plain data: the peer's device checks it.
///
/// ```
/// use eagerlink::verbs::RemoteMemory;
///
/// let remote = RemoteMemory::from_bytes(&RemoteMemory::new(0x1000, 64, 7).to_bytes());
/// assert_eq!(remote.slice(8..16), Some(RemoteMemory::new(0x1008, 8, 7)));
/// assert_eq!(remote.slice(60..68), None);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteMemory {
    address: u64,
    len: u64,
    rkey: u32,
}

impl RemoteMemory {
    /// The length of [`RemoteMemory::to_bytes`].
    pub const ENCODED_LEN: usize = 20;

    /// The range that another verbs program gave.
    #[inline]
    pub const fn new(address: u64, len: u64, rkey: u32) -> Self {
        Self { address, len, rkey }
    }

    /// The start, in the peer's address space.
    #[inline]
    pub const fn address(&self) -> u64 {
        self.address
    }

    /// The length in bytes.
    #[inline]
    pub const fn len(&self) -> u64 {
        self.len
    }

    /// Whether the length is 0.
    #[inline]
    pub const fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The remote key.
    #[inline]
    pub const fn rkey(&self) -> u32 {
        self.rkey
    }

    /// A part of the range, or `None` if `range` is not within it.
    #[inline]
    pub fn slice(&self, range: Range<u64>) -> Option<Self> {
        let len = range.end.checked_sub(range.start).filter(|_| range.end <= self.len)?;
        Some(Self::new(self.address.checked_add(range.start)?, len, self.rkey))
    }

    /// The address, the length and the key, each big-endian.
    pub fn to_bytes(&self) -> [u8; Self::ENCODED_LEN] {
        let mut bytes = [0; Self::ENCODED_LEN];
        bytes[..8].copy_from_slice(&self.address.to_be_bytes());
        bytes[8..16].copy_from_slice(&self.len.to_be_bytes());
        bytes[16..].copy_from_slice(&self.rkey.to_be_bytes());
        bytes
    }

    /// The reverse of [`RemoteMemory::to_bytes`].
    pub fn from_bytes(bytes: &[u8; Self::ENCODED_LEN]) -> Self {
        let [range @ .., a, b, c, d] = *bytes;
        let range = u128::from_be_bytes(range);
        Self::new((range >> 64) as u64, range as u64, u32::from_be_bytes([a, b, c, d]))
    }
}

/// What peers may do to a range of memory. Combine rights with `|`.
///
/// ```
/// use eagerlink::verbs::RemoteAccess;
///
/// let access = RemoteAccess::READ | RemoteAccess::ATOMIC;
/// assert!(access.contains(RemoteAccess::READ) && !access.contains(RemoteAccess::WRITE));
/// assert_eq!(format!("{access:?}"), "READ | ATOMIC");
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct RemoteAccess(pub(in crate::verbs) Access);

impl RemoteAccess {
    /// Nothing.
    pub const NONE: Self = Self(Access::LOCAL_READ);
    /// RDMA reads.
    pub const READ: Self = Self(Access::REMOTE_READ);
    /// RDMA writes.
    pub const WRITE: Self = Self(Access::REMOTE_WRITE);
    /// Compare-and-swap and fetch-and-add.
    pub const ATOMIC: Self = Self(Access::REMOTE_ATOMIC);

    /// Whether these rights include all of `other`.
    pub fn contains(self, other: Self) -> bool {
        self.0.contains(other.0)
    }
}

impl BitOr for RemoteAccess {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for RemoteAccess {
    fn bitor_assign(&mut self, other: Self) {
        *self = *self | other;
    }
}

impl fmt::Debug for RemoteAccess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = [(Self::READ, "READ"), (Self::WRITE, "WRITE"), (Self::ATOMIC, "ATOMIC")];
        let held: Vec<_> = all.iter().filter(|it| self.contains(it.0)).map(|it| it.1).collect();
        if held.is_empty() { f.write_str("NONE") } else { f.write_str(&held.join(" | ")) }
    }
}
