//! Memory that peers read and write without the owner's help.
#![allow(unsafe_code)]

use std::{
    fmt, mem,
    sync::atomic::{Ordering, fence},
};

use super::{Buffer, MAX_RAILS, Pinned, window_key::Key, working};
use crate::{
    Error, Result,
    verbs::{
        Device,
        raw::{Access, RdmaTarget, SharedBytes},
    },
};

/// Memory that any holder of its [key](Window::key) can get from, and unless it is read-only, put to
/// and do atomics on.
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
    /// The program's memory, which no reference covers meanwhile.
    buffer: Option<Buffer>,
}

/// What peers may do to a [`Window`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rights {
    /// Gets.
    ReadOnly,
    /// Gets, puts and atomics.
    ReadWrite,
}

impl Rights {
    fn access(self, device: &Device) -> Access {
        let plain = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_READ;
        match self {
            _ if device.check_rc().is_err() => Access::LOCAL_READ,
            Self::ReadOnly => Access::REMOTE_READ,
            Self::ReadWrite if device.attributes().atomics => plain | Access::REMOTE_ATOMIC,
            Self::ReadWrite => plain,
        }
    }
}

/// Why a buffer could not be made a window, and that buffer.
#[derive(Debug)]
#[non_exhaustive]
pub struct ExposeError {
    /// The cause.
    pub error: Error,
    /// Unchanged.
    pub buffer: Buffer,
}

impl From<ExposeError> for Error {
    fn from(refused: ExposeError) -> Self {
        refused.error
    }
}

impl fmt::Display for ExposeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for ExposeError {}

impl Window {
    /// The length of [`Window::key`].
    pub const KEY_LEN: usize = 64;

    pub(in crate::transport) fn new(devices: &[Device], owner: u64, len: usize) -> Result<Self> {
        let rights = Rights::ReadWrite;
        let memory = Pinned::allocate(devices.iter(), len, |_, device| rights.access(device))?;
        let addresses = [memory.start() as u64; MAX_RAILS];
        Ok(Self::of(memory, devices, owner, rights, addresses))
    }

    /// # Safety
    /// As for [`Endpoint::expose_raw`](crate::Endpoint::expose_raw).
    pub(in crate::transport) unsafe fn over(
        devices: &[Device],
        owner: u64,
        (start, len): (*mut u8, usize),
        rights: Rights,
    ) -> Result<Self> {
        if len == 0
            || start.is_null()
            || len > isize::MAX as usize
            || start.addr().checked_add(len).is_none()
        {
            return Err(Error::invalid(format!(
                "cannot make a window of {len} bytes at {start:p}"
            )));
        }
        let (mut memory, mut addresses) = (Pinned::borrowed(start, len), [0; MAX_RAILS]);
        for (rail, device) in working(devices) {
            // SAFETY: the caller's contract.
            addresses[rail] = unsafe { memory.register_anew(rail, device, rights.access(device)) }?;
        }
        Ok(Self::of(memory, devices, owner, rights, addresses))
    }

    fn of(
        memory: Pinned,
        devices: &[Device],
        owner: u64,
        rights: Rights,
        addresses: [u64; MAX_RAILS],
    ) -> Self {
        let mut key = Key {
            owner,
            len: memory.len(),
            targets: [None; MAX_RAILS],
            rights,
            atomics_by_adapter: false,
        };
        let lacks_shm = devices.iter().all(|device| device.attributes().host_id.is_none());
        for ((rail, device), remote_addr) in devices.iter().enumerate().zip(addresses) {
            let is_adapter = device.attributes().host_id.is_none();
            let target = memory.region(rail).map(|it| RdmaTarget { remote_addr, rkey: it.rkey() });
            key.targets[rail + usize::from(lacks_shm)] =
                target.filter(|_| device.check_rc().is_ok());
            key.atomics_by_adapter |= is_adapter && device.attributes().atomics;
        }
        Self { memory, key, buffer: None }
    }

    /// Keeps the buffer that it lies over.
    pub(in crate::transport) fn holding(mut self, buffer: Buffer) -> Self {
        self.buffer = Some(buffer);
        self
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
    #[inline]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the range is the window's, to whose bytes no reference exists.
        unsafe { self.locate(offset, bytes.len())?.read(offset, bytes) };
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Copies bytes in, whatever the peers' rights. It is not atomic against their atomics.
    ///
    /// # Errors
    /// If the range is not within the window.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: as in `read`.
        unsafe { self.locate(offset, bytes.len())?.write(offset, bytes) };
        fence(Ordering::SeqCst);
        Ok(())
    }

    #[inline]
    fn locate(&self, offset: usize, len: usize) -> Result<SharedBytes> {
        self.memory.origin.check()?;
        self.key.check(offset, len).map(|()| SharedBytes { start: self.as_ptr(), len: self.len() })
    }

    /// Revokes the key, and gives back the buffer that it was made from, if any. No peer can reach the
    /// memory afterwards, not even one that was stopped in mid-access.
    ///
    /// # Errors
    /// If a device does not let go of the memory, which must then never be used again. A buffer is leaked.
    pub fn close(mut self) -> Result<Option<Buffer>> {
        self.revoke().map(|()| self.buffer.take())
    }

    fn revoke(&mut self) -> Result<()> {
        let revoked = self.memory.origin.check().and(self.memory.deregister());
        mem::forget(self.buffer.take_if(|_| revoked.is_err()));
        revoked
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        if let Err(error) = self.revoke()
            && !self.memory.origin.is_inherited()
        {
            tracing::warn!(%error, "leaking a window that cannot be deregistered");
        }
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window").field("len", &self.len()).finish_non_exhaustive()
    }
}
