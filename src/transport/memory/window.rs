//! Memory that peers read and write without the owner's help.
#![allow(unsafe_code)]

use std::{
    fmt, ptr,
    sync::atomic::{Ordering, fence},
};

use super::Pinned;
use crate::{
    Error, Result,
    transport::wire::{PeerId, Reader, WIRE_VERSION},
    verbs::{Device, raw::Access},
};

/// Zeroed memory that any holder of its [key](Window::key) can put to, get from and do atomics on.
///
/// Peers may write it at any time, so it is copied in and out and never borrowed. Dropping it
/// revokes the key; a later access fails, and harms nothing else.
///
/// ```
/// # use eagerlink::{Config, Endpoint};
/// # let open = || Endpoint::open(Config::default().device("shm"));
/// let (mut owner, mut other) = (open()?, open()?);
/// let window = owner.create_window(4096)?;
///
/// other.add_peer(&owner.address())?;
/// let remote = other.remote_window(&window.key())?;
/// other.put(&remote, 8, b"hello")?;
/// other.flush(&remote)?;
/// assert_eq!(other.fetch_add(&remote, 0, 5)?, 0);
///
/// let mut bytes = [0; 5];
/// window.read(8, &mut bytes)?;
/// assert_eq!(&bytes, b"hello");
/// # Ok::<(), eagerlink::Error>(())
/// ```
pub struct Window {
    memory: Pinned,
    key: Key,
}

/// A peer's [`Window`], from [`Endpoint::remote_window`](crate::Endpoint::remote_window).
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct RemoteWindow {
    peer: PeerId,
    key: Key,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    owner: u64,
    addr: u64,
    len: usize,
    /// For `shm` and for the adapter.
    rkeys: [Option<u32>; 2],
    /// An adapter's atomics are not atomic against the CPU's, so if any peer may use the adapter's,
    /// all do.
    atomics_by_adapter: bool,
}

impl Window {
    /// The length of [`Window::key`].
    pub const KEY_LEN: usize = 64;

    pub(in crate::transport) fn new(devices: &[Device], owner: u64, len: usize) -> Result<Self> {
        let access = |_, device: &Device| {
            let plain = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_READ;
            if device.attributes().atomics { plain | Access::REMOTE_ATOMIC } else { plain }
        };
        let memory = Pinned::allocate(devices.iter(), len, access)?;
        let addr = memory.start() as u64;
        let mut key = Key { owner, addr, len, rkeys: [None; 2], atomics_by_adapter: false };
        for (rail, device) in devices.iter().enumerate() {
            let is_adapter = device.attributes().host_id.is_none();
            key.rkeys[usize::from(is_adapter)] = memory.region(rail).map(|region| region.rkey());
            key.atomics_by_adapter |= is_adapter && device.attributes().atomics;
        }
        Ok(Self { memory, key })
    }

    /// Opaque bytes for [`Endpoint::remote_window`](crate::Endpoint::remote_window). They hold the
    /// secret of the owner's [`Address`](crate::Address), so give them only to those who may have that.
    pub fn key(&self) -> [u8; Self::KEY_LEN] {
        self.key.encode()
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.key.len
    }

    /// Whether the length is 0.
    pub fn is_empty(&self) -> bool {
        self.key.len == 0
    }

    /// The memory, for runtimes that order their own accesses against their peers'.
    pub fn as_ptr(&self) -> *mut u8 {
        self.memory.start()
    }

    /// Copies bytes out. A put that is under way may be seen in part.
    ///
    /// # Errors
    /// If the range is not within the window.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let from = self.locate(offset, bytes.len())?;
        fence(Ordering::SeqCst);
        // SAFETY: the range is the window's, to whose bytes no reference exists. A put that races
        // with the copy changes only which bytes it gets.
        unsafe { ptr::copy_nonoverlapping(from, bytes.as_mut_ptr(), bytes.len()) };
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Copies bytes in. It is not atomic against peers' atomics.
    ///
    /// # Errors
    /// If the range is not within the window.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let to = self.locate(offset, bytes.len())?;
        // SAFETY: as in `read`.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), to, bytes.len()) };
        fence(Ordering::SeqCst);
        Ok(())
    }

    fn locate(&self, offset: usize, len: usize) -> Result<*mut u8> {
        self.memory.origin.check()?;
        self.key.check(offset, len).map(|()| self.as_ptr().wrapping_add(offset))
    }
}

impl RemoteWindow {
    pub(in crate::transport) fn new(
        key: &[u8],
        find: impl FnOnce(u64) -> Option<PeerId>,
    ) -> Result<Self> {
        let key = Key::decode(key).ok_or_else(|| {
            Error::invalid("not the key of an eagerlink window of this wire version")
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

    pub(in crate::transport) fn address_of(&self, offset: usize, len: usize) -> Result<u64> {
        self.key.check(offset, len).map(|()| self.key.addr.wrapping_add(offset as u64))
    }

    pub(in crate::transport) fn rkey(&self, by_adapter: bool) -> Option<u32> {
        self.key.rkeys[usize::from(by_adapter)]
    }

    pub(in crate::transport) fn atomics_by_adapter(&self) -> bool {
        self.key.atomics_by_adapter
    }
}

impl Key {
    fn check(&self, offset: usize, len: usize) -> Result<()> {
        if offset.checked_add(len).is_some_and(|end| end <= self.len) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "{len} bytes at offset {offset} do not fit a window of {} bytes",
            self.len
        )))
    }

    fn encode(&self) -> [u8; Window::KEY_LEN] {
        let [local, adapter] = self.rkeys;
        let head = [
            WIRE_VERSION,
            b'w',
            local.is_some().into(),
            adapter.is_some().into(),
            self.atomics_by_adapter.into(),
            0,
            0,
            0,
        ];
        let rkeys = u64::from(local.unwrap_or(0)) | u64::from(adapter.unwrap_or(0)) << 32;
        let words = [u64::from_le_bytes(head), self.owner, self.addr, self.len as u64, rkeys];
        let mut bytes = [0; Window::KEY_LEN];
        // The rest is room for later wire versions.
        bytes[..size_of_val(&words)].copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
        bytes
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader(bytes);
        let [_, _, local, adapter, atomics, ..] = reader.array::<8>()?;
        let (owner, addr, len) = (reader.u64()?, reader.u64()?, reader.u64()?.try_into().ok()?);
        let rkeys =
            [(local != 0).then_some(reader.u32()?), (adapter != 0).then_some(reader.u32()?)];
        Some(Self { owner, addr, len, rkeys, atomics_by_adapter: atomics != 0 })
            .filter(|key| key.encode() == bytes)
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window").field("len", &self.len()).finish_non_exhaustive()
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
