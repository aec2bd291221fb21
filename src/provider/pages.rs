//! Whole pages of memory, for registering.
#![allow(unsafe_code)]

use std::{
    fs::File,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
    ptr::{self, NonNull},
};

use crate::{Error, Result};

const HUGE_PAGE: usize = 2 << 20;

/// A mapping, zeroed when new. It owns its pages, because fork protection hides whole pages of
/// registered memory from a child.
#[derive(Debug)]
pub(crate) struct Pages {
    start: NonNull<u8>,
    len: usize,
    file: Option<OwnedFd>,
}

/// A range of memory to register.
#[derive(Clone, Copy)]
pub(crate) struct Span<'a> {
    pub start: *mut u8,
    pub len: usize,
    /// A sealed `memfd` that is mapped at `start` from its offset 0.
    pub file: Option<BorrowedFd<'a>>,
}

// SAFETY: a mapping belongs to no thread, and `Pages` gives out only raw pointers.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    /// At least `len` bytes of this process alone.
    pub fn private(len: usize) -> Result<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        Self::map(round_up(len, page_size())?, flags, -1)
    }

    /// At least `len` bytes that `shm` can map into a peer. They hold a descriptor.
    pub fn shareable(len: usize) -> Result<Self> {
        Self::sealed(round_up(len, page_size())?, 0)
    }

    /// As [`Pages::shareable`], from the kernel's pool of 2 MiB pages.
    pub fn huge(len: usize) -> Result<Self> {
        let flags = libc::MFD_HUGETLB | libc::MFD_HUGE_2MB;
        Self::sealed(round_up(len, HUGE_PAGE)?, flags).map_err(|error| {
            let advice = "reserve huge pages with `sysctl vm.nr_hugepages=N`";
            Error::new(error.kind(), format!("{error}; {advice}"))
        })
    }

    /// Maps the first `len` bytes of `file`, which must be sealed against shrinking below that.
    pub fn of_file(file: BorrowedFd<'_>, len: usize) -> Result<Self> {
        Self::map(len, libc::MAP_SHARED, file.as_raw_fd())
    }

    fn sealed(len: usize, flags: libc::c_uint) -> Result<Self> {
        let action = || format!("allocate {len} bytes of shared memory");
        let flags = flags | libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
        // SAFETY: the name is a C string.
        let fd = unsafe { libc::memfd_create(c"eagerlink".as_ptr(), flags) };
        if fd < 0 {
            return Err(Error::last_os(action()));
        }
        // SAFETY: the descriptor is new, and nothing else owns it.
        let file = unsafe { File::from_raw_fd(fd) };
        file.set_len(len as u64).map_err(|cause| Error::os(action(), cause))?;
        // A file that shrank would fault in whoever maps it.
        let seals = libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL;
        // SAFETY: this command takes an integer.
        if unsafe { libc::fcntl(fd, libc::F_ADD_SEALS, seals) } < 0 {
            return Err(Error::last_os(action()));
        }
        let mut pages = Self::of_file(file.as_fd(), len)?;
        pages.file = Some(file.into());
        Ok(pages)
    }

    fn map(len: usize, flags: libc::c_int, fd: libc::c_int) -> Result<Self> {
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel chooses the address, so no existing memory is affected.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, protection, flags, fd, 0) };
        match NonNull::new(start.cast()) {
            Some(mapped) if start != libc::MAP_FAILED => {
                Ok(Self { start: mapped, len, file: None })
            }
            _ => Err(Error::last_os(format_args!("map {len} bytes"))),
        }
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

    /// The first `len` bytes, or all if there are fewer.
    pub fn span(&self, len: usize) -> Span<'_> {
        Span { start: self.start(), len: len.min(self.len), file: self.file() }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is the range that `map` got, and whoever took pointers into it keeps `self`
        // alive while they are in use.
        unsafe { libc::munmap(self.start().cast(), self.len) };
    }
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

fn page_size() -> usize {
    // SAFETY: `sysconf` takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

fn round_up(len: usize, page: usize) -> Result<usize> {
    len.max(1)
        .checked_next_multiple_of(page)
        .filter(|&rounded| rounded <= isize::MAX as usize)
        .ok_or_else(|| Error::invalid(format!("cannot allocate {len} bytes: too large")))
}
