//! Whole pages of memory, for registering.
#![allow(unsafe_code)]

use std::{
    ffi::c_void,
    ops::Range,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr::{self, NonNull},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use rustix::{
    fs::{self, MemfdFlags, SealFlags},
    io::Errno,
    mm::{self, Advice, MapFlags, MremapFlags, ProtFlags},
    param::page_size,
    process::{Resource, getrlimit},
};

use super::process::{Origin, above_stdio};
use crate::{Error, ErrorKind, Result};

const ANYWHERE: *mut c_void = ptr::null_mut();
const HUGE_PAGE: usize = 2 << 20;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A mapping, zeroed when new. It owns its pages, because fork protection hides whole pages of
/// registered memory from a child.
#[derive(Debug)]
pub(crate) struct Pages {
    start: NonNull<u8>,
    len: usize,
    file: Option<OwnedFd>,
    /// Set for shared pages, which a forked child lacks.
    shared_by: Option<Origin>,
}

/// A range of memory to register.
#[derive(Clone, Copy)]
pub(crate) struct Span<'a> {
    pub start: *mut u8,
    pub len: usize,
    /// What work requests call `start`. It lies as far into a page.
    pub address: u64,
    /// A sealed `memfd` that is mapped at `start` from its offset 0.
    pub file: Option<BorrowedFd<'a>>,
}

impl Span<'_> {
    pub fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len, address: start.expose_provenance() as u64, file: None }
    }

    /// Gives it an address as new as those of [`Pages::at_new_address`].
    pub fn at_new_address(self) -> Self {
        let lead = self.start.addr() % page_size();
        let pages = (lead + self.len).next_multiple_of(page_size());
        Self { address: new_address(pages) + lead as u64, ..self }
    }
}

fn new_address(len: usize) -> u64 {
    /// Far from the heap and from where the kernel maps by itself. One that lacks it ignores it.
    const RANGE: Range<u64> = 2 << 44..3 << 44;
    static USED: AtomicU64 = AtomicU64::new(0);
    RANGE.start + USED.fetch_add(len as u64, Relaxed) % (RANGE.end - RANGE.start)
}

// SAFETY: a mapping belongs to no thread, and `Pages` gives out only raw pointers.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    /// At least `len` bytes of this process alone.
    pub fn private(len: usize) -> Result<Self> {
        Self::anonymous(round_up(len, page_size())?, ANYWHERE)
    }

    /// Private or shareable pages at an address that none has had for the last 16 TiB of them.
    /// Devices reuse keys, and this keeps an old key and address from reaching new memory.
    pub fn at_new_address(len: usize, is_shareable: bool) -> Result<Self> {
        let len = round_up(len, page_size())?;
        let hint = ptr::without_provenance_mut(new_address(len) as usize);
        if is_shareable {
            Self::sealed(len, MemfdFlags::empty(), hint)
        } else {
            Self::anonymous(len, hint)
        }
    }

    fn anonymous(len: usize, hint: *mut c_void) -> Result<Self> {
        // SAFETY: the kernel takes a hint only if nothing is there, so no existing memory is affected.
        let start = unsafe { mm::mmap_anonymous(hint, len, READ_WRITE, MapFlags::PRIVATE) };
        Ok(Self { start: mapped(start, len)?, len, file: None, shared_by: None })
    }

    /// At least `len` bytes that `shm` can map into a peer. They hold a descriptor, and a forked
    /// child does not get them.
    pub fn shareable(len: usize) -> Result<Self> {
        Self::sealed(round_up(len, page_size())?, MemfdFlags::empty(), ANYWHERE)
    }

    /// As [`Pages::shareable`], from the kernel's pool of 2 MiB pages.
    pub fn huge(len: usize) -> Result<Self> {
        let flags = MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB;
        Self::sealed(round_up(len, HUGE_PAGE)?, flags, ANYWHERE).map_err(|error| {
            let advice = "reserve huge pages with `sysctl vm.nr_hugepages=N`";
            Error::new(error.kind(), format!("{error}; {advice}"))
        })
    }

    /// Maps `len` bytes of a peer's file from the page at `offset`, and keeps them out of core dumps.
    pub fn of_peer(file: BorrowedFd<'_>, offset: usize, len: usize, write: bool) -> Result<Self> {
        if sealed_len(file)? < offset.saturating_add(len) {
            return Err(unfit());
        }
        let pages = Self::of_file(
            file,
            offset,
            len,
            if write { READ_WRITE } else { ProtFlags::READ },
            ANYWHERE,
        )?;
        pages.advise(Advice::LinuxDontDump)?;
        Ok(pages)
    }

    fn sealed(len: usize, flags: MemfdFlags, hint: *mut c_void) -> Result<Self> {
        let create = || {
            // The kernel would end the process with `SIGXFSZ`.
            if getrlimit(Resource::Fsize).current.is_some_and(|limit| len as u64 > limit) {
                return Err(Errno::FBIG);
            }
            let flags = flags | MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            let file = above_stdio(|| fs::memfd_create(c"eagerlink", flags))?;
            fs::ftruncate(&file, len as u64)?;
            // A file that shrank would fault in whoever maps it.
            fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
            Ok(file)
        };
        let file = create().map_err(|cause| {
            Error::os(format_args!("allocate {len} bytes of shared memory"), cause)
        })?;
        let mut pages = Self::of_file(file.as_fd(), 0, len, READ_WRITE, hint)?;
        pages.file = Some(file);
        Ok(pages)
    }

    fn of_file(
        file: BorrowedFd<'_>,
        offset: usize,
        len: usize,
        rights: ProtFlags,
        hint: *mut c_void,
    ) -> Result<Self> {
        // SAFETY: as in `anonymous`.
        let start = unsafe { mm::mmap(hint, len, rights, MapFlags::SHARED, file, offset as u64) };
        let shared_by = Some(Origin::this_process());
        let pages = Self { start: mapped(start, len)?, len, file: None, shared_by };
        pages.advise(Advice::LinuxDontFork)?;
        Ok(pages)
    }

    fn advise(&self, advice: Advice) -> Result<()> {
        // SAFETY: the range is ours, and neither advice that is given changes it in this process.
        unsafe { mm::madvise(self.start().cast(), self.len, advice) }
            .map_err(|cause| Error::os("keep shared memory from children and core dumps", cause))
    }

    /// Maps more of the same file, which needs no descriptor. The pages may move.
    ///
    /// # Safety
    /// The file is sealed at `len` bytes or more past the start, and nothing points into `self`.
    pub unsafe fn grow(&mut self, len: usize) -> Result<()> {
        // SAFETY: the caller's contract.
        let start = unsafe { mm::mremap(self.start().cast(), self.len, len, MremapFlags::MAYMOVE) };
        (self.start, self.len) = (mapped(start, len)?, len);
        Ok(())
    }

    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn file(&self) -> Option<BorrowedFd<'_>> {
        self.file.as_ref().map(AsFd::as_fd)
    }

    pub fn take_file(&mut self) -> Option<OwnedFd> {
        self.file.take()
    }

    /// The first `len` bytes, or all if there are fewer.
    pub fn span(&self, len: usize) -> Span<'_> {
        Span { file: self.file(), ..Span::new(self.start(), len.min(self.len)) }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // In a child the range is a hole, where anything may lie by now.
        if !self.shared_by.is_some_and(Origin::is_inherited) {
            // SAFETY: the range is our mapping, and whoever took pointers into it keeps `self`
            // alive while they are in use.
            let _ = unsafe { mm::munmap(self.start().cast(), self.len) };
        }
    }
}

/// The length of a peer's file, if it can never become shorter.
pub(super) fn sealed_len(file: BorrowedFd<'_>) -> Result<usize> {
    let sealed = fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
    let len = fs::fstat(file).ok().and_then(|facts| usize::try_from(facts.st_size).ok());
    len.filter(|_| sealed).ok_or_else(unfit)
}

pub(super) fn unfit() -> Error {
    let message = "a peer on shm handed over memory that is unsealed or too small";
    Error::new(ErrorKind::PeerFailed, message)
}

fn mapped(start: rustix::io::Result<*mut c_void>, len: usize) -> Result<NonNull<u8>> {
    start
        .and_then(|start| NonNull::new(start.cast()).ok_or(Errno::NOMEM))
        .map_err(|cause| Error::os(format_args!("map {len} bytes"), cause))
}

/// Follows the acquire load of a flag that a device wrote, before the loads of what it announces.
///
/// On AArch64 an adapter lies outside the inner shareable domain that an acquire load orders.
#[inline(always)]
pub(crate) fn order_device_loads() {
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a barrier touches no memory.
    unsafe {
        std::arch::asm!("dmb oshld", options(nostack, preserves_flags));
    }
}

fn round_up(len: usize, page: usize) -> Result<usize> {
    len.max(1)
        .checked_next_multiple_of(page)
        .filter(|&rounded| rounded <= isize::MAX as usize)
        .ok_or_else(|| Error::invalid(format!("cannot allocate {len} bytes: too large")))
}
