//! A peer's registered memory, as a requester reaches it: by its keys, mappings and the kernel.

use std::{
    io,
    os::fd::BorrowedFd,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use super::{
    keys::{Entry, Grant, KeyTable, index},
    parts::{Parts, Shared},
};
use crate::{
    Error, ErrorKind, Result,
    provider::{
        attributes::Access,
        pages::{Pages, sealed_len, unfit},
    },
};

/// Few peers ever have more keys at once, and the whole table would be most of a peer's cost.
const FIRST_KEYS: usize = 4096;

pub(super) struct PeerMemory {
    first_keys: Shared<[Entry; FIRST_KEYS]>,
    all_keys: OnceLock<Shared<KeyTable>>,
    /// The table's first page, until it is grown into `all_keys`.
    spare: Mutex<Option<Pages>>,
    process: libc::pid_t,
    pub may_read_directly: AtomicBool,
}

impl PeerMemory {
    /// The key table is at the start of `directory`.
    pub fn adopt(directory: BorrowedFd<'_>, process: libc::pid_t) -> Result<Self> {
        if sealed_len(directory)? < size_of::<KeyTable>() {
            return Err(unfit());
        }
        let map = |len| Pages::of_peer(directory, 0, len, false);
        Ok(Self {
            first_keys: Parts::new(map(FIRST_KEYS * size_of::<Entry>())?).take()?,
            all_keys: OnceLock::new(),
            spare: Mutex::new(Some(map(1)?)),
            process,
            may_read_directly: AtomicBool::new(true),
        })
    }

    /// Where the peer publishes `key`. It fails only for lack of address space.
    #[inline]
    pub fn key(&self, key: u32) -> Result<&Entry> {
        match self.first_keys.get(index(key)) {
            Some(entry) => Ok(entry),
            None => Ok(self.all_keys.get().map_or_else(|| self.map_all_keys(), Ok)?.entry(key)),
        }
    }

    #[cold]
    fn map_all_keys(&self) -> Result<&Shared<KeyTable>> {
        let mut spare = self.spare.lock();
        if let Some(pages) = &mut *spare {
            // SAFETY: `adopt` checked the file's length, and nothing else uses these pages.
            unsafe { pages.grow(size_of::<KeyTable>()) }?;
        }
        if let Some(pages) = spare.take() {
            let _ = self.all_keys.set(Parts::new(pages).take()?);
        }
        self.all_keys.get().ok_or_else(unfit)
    }

    /// Maps `file`, which is the region of `key`: for writing only if the key allows that.
    pub fn map(&self, key: u32, file: BorrowedFd<'_>) -> Result<Window> {
        let grant = self.key(key)?.grant(key).ok_or_else(|| {
            Error::new(ErrorKind::PeerFailed, "a peer on shm has deregistered the region")
        })?;
        let writes = [Access::REMOTE_WRITE, Access::REMOTE_ATOMIC];
        let write = writes.into_iter().any(|right| grant.access.contains(right));
        // All of it, since huge pages cannot be mapped in part.
        let len = sealed_len(file)?.max(grant.len as usize);
        Ok(Window { grant, pages: Pages::of_peer(file, 0, len, write)? })
    }

    /// Has the kernel copy from the peer's `address`, if that is allowed.
    ///
    /// # Safety
    /// `len` bytes at `to` may be written.
    pub unsafe fn read_directly(&self, address: u64, to: *mut u8, len: usize) -> bool {
        let mut done = 0;
        while done < len && self.may_read_directly.load(Relaxed) {
            let (from, to) = (address.wrapping_add(done as u64), to.wrapping_add(done));
            // SAFETY: the caller's contract.
            match unsafe { read_process(self.process, from, to, len - done) } {
                Ok(count @ 1..) => done += count,
                Err(cause)
                    if !matches!(cause.raw_os_error(), Some(libc::EFAULT | libc::ENOMEM)) =>
                {
                    self.may_read_directly.store(false, Relaxed);
                }
                _ => break,
            }
        }
        done == len
    }
}

/// `process_vm_readv` for one range.
///
/// # Safety
/// `len` bytes at `to` may be written.
pub(super) unsafe fn read_process(
    process: libc::pid_t,
    from: u64,
    to: *mut u8,
    len: usize,
) -> io::Result<usize> {
    let [local, remote] =
        [to, from as *mut u8].map(|start| libc::iovec { iov_base: start.cast(), iov_len: len });
    // SAFETY: the kernel writes only to `local`, which the caller vouches for.
    let count = unsafe { libc::process_vm_readv(process, &local, 1, &remote, 1, 0) };
    usize::try_from(count).map_err(|_| io::Error::last_os_error())
}

/// A peer's region, mapped here.
pub(super) struct Window {
    /// As it was when the mapping was made and found to be long enough.
    pub grant: Grant,
    pages: Pages,
}

impl Window {
    /// Where the peer's `address` is, if the grant covers it.
    pub fn locate(&self, address: u64) -> *mut u8 {
        self.pages.start().wrapping_add(address.wrapping_sub(self.grant.start) as usize)
    }
}
