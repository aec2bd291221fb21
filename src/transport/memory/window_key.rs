//! A window as its peers know it.

use std::fmt;

use super::{MAX_RAILS, Rights, Window};
use crate::{
    Error, Result,
    transport::wire::{PeerId, Reader, WIRE_VERSION},
    verbs::raw::RdmaTarget,
};

/// A peer's [`Window`], from [`Endpoint::remote_window`](crate::Endpoint::remote_window).
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct RemoteWindow {
    peer: PeerId,
    key: Key,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub owner: u64,
    pub len: usize,
    /// Its start for `shm`, and for each adapter.
    pub targets: [Option<RdmaTarget>; MAX_RAILS],
    pub rights: Rights,
    /// An adapter's atomics are not atomic against the CPU's, so if any peer may use the adapter's,
    /// all do.
    pub atomics_by_adapter: bool,
}

impl RemoteWindow {
    pub(in crate::transport) fn new(
        key: &[u8],
        find: impl FnOnce(u64) -> Option<PeerId>,
    ) -> Result<Self> {
        let key = Key::decode(key).ok_or_else(|| {
            Error::invalid(
                "not the key of an eagerlink window of this wire version, or a damaged one",
            )
        })?;
        let peer = find(key.owner);
        Ok(Self {
            peer: peer.ok_or_else(|| {
                Error::invalid("the window's owner is not a peer; add its address first")
            })?,
            key,
        })
    }

    /// The window's owner.
    #[inline]
    pub fn peer(&self) -> PeerId {
        self.peer
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.key.len
    }

    /// Whether the length is 0.
    pub fn is_empty(&self) -> bool {
        self.key.len == 0
    }

    /// What its owner allows.
    pub fn rights(&self) -> Rights {
        self.key.rights
    }

    #[inline(always)]
    pub(in crate::transport) fn covers(&self, offset: usize, len: usize) -> bool {
        self.key.covers(offset, len)
    }

    pub(in crate::transport) fn check(&self, offset: usize, len: usize) -> Result<()> {
        self.key.check(offset, len)
    }

    /// Its start.
    #[inline(always)]
    pub(in crate::transport) fn target(&self, by_adapter: bool) -> Option<RdmaTarget> {
        self.key.targets[usize::from(by_adapter)]
    }

    /// Its start on one of its owner's two adapters.
    pub(in crate::transport) fn adapter_target(&self, adapter: u8) -> Option<RdmaTarget> {
        *self.key.targets.get(1 + usize::from(adapter))?
    }

    #[inline(always)]
    pub(in crate::transport) fn atomics_by_adapter(&self) -> bool {
        self.key.atomics_by_adapter
    }
}

impl Key {
    #[inline(always)]
    fn covers(&self, offset: usize, len: usize) -> bool {
        offset.checked_add(len).is_some_and(|end| end <= self.len)
    }

    #[inline]
    pub fn check(&self, offset: usize, len: usize) -> Result<()> {
        if self.covers(offset, len) { Ok(()) } else { Err(self.misfit(offset, len)) }
    }

    #[cold]
    fn misfit(&self, offset: usize, len: usize) -> Error {
        Error::invalid(format!(
            "{len} bytes at offset {offset} do not fit a window of {} bytes",
            self.len
        ))
    }

    pub fn encode(&self) -> [u8; Window::KEY_LEN] {
        let is_writable = self.rights == Rights::ReadWrite;
        let flags =
            self.targets.iter().map(Option::is_some).chain([self.atomics_by_adapter, is_writable]);
        let flags = flags.rev().fold(0, |high, flag| high << 1 | u8::from(flag));
        let [local, first, second] = self.targets.map(Option::unwrap_or_default);
        let mut words = [
            u64::from(u32::from_le_bytes([WIRE_VERSION, b'w', flags, 0]))
                | u64::from(second.rkey) << 32,
            self.owner,
            self.len as u64,
            local.remote_addr,
            first.remote_addr,
            second.remote_addr,
            u64::from(local.rkey) | u64::from(first.rkey) << 32,
            0,
        ];
        // Each step is a bijection, so damage to any one word changes the sum.
        words[7] = words.iter().fold(0, |sum: u64, word| {
            (sum ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
        });
        bytemuck::cast(words.map(u64::to_le))
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader(bytes);
        let ([_, _, flags, _], last_rkey) = (reader.array()?, reader.u32()?);
        let (owner, len) = (reader.u64()?, reader.u64()?.try_into().ok()?);
        let addresses = [reader.u64()?, reader.u64()?, reader.u64()?];
        let rkeys = [reader.u32()?, reader.u32()?, last_rkey];
        let flag = |at: usize| flags >> at & 1 != 0;
        let target =
            |at| flag(at).then_some(RdmaTarget { remote_addr: addresses[at], rkey: rkeys[at] });
        let rights = if flag(4) { Rights::ReadWrite } else { Rights::ReadOnly };
        Some(Self {
            owner,
            len,
            targets: std::array::from_fn(target),
            rights,
            atomics_by_adapter: flag(3),
        })
        .filter(|key| key.encode() == bytes)
    }
}

impl fmt::Debug for RemoteWindow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteWindow")
            .field("peer", &self.peer)
            .field("len", &self.len())
            .finish_non_exhaustive()
    }
}
