//! Living in somebody else's process, which may fork, have small stacks, or have closed its standard streams.
#![allow(unsafe_code)]

use std::{
    cell::Cell,
    collections::BTreeSet,
    io,
    mem::{self, ManuallyDrop},
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd},
    panic,
    // Unlocking `parking_lot`'s mutex in a child can wait for a thread that was not copied.
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread,
};

use rustix::fs::{self, Mode, OFlags};

/// How many forks lie between the first process and this one.
static GENERATION: AtomicU64 = AtomicU64::new(0);

/// Locked across a fork, so that the child finds it whole.
static DESCRIPTORS: Mutex<Descriptors> =
    Mutex::new(Descriptors { close_on_fork: BTreeSet::new(), guards: 0, fillers: Vec::new() });

thread_local! {
    static FORKING: Cell<Option<ManuallyDrop<MutexGuard<'static, Descriptors>>>> =
        const { Cell::new(None) };
}

struct Descriptors {
    close_on_fork: BTreeSet<RawFd>,
    /// How many [`StdioGuard`]s there are, and what they keep in the places of closed streams.
    guards: usize,
    fillers: Vec<OwnedFd>,
}

fn descriptors() -> MutexGuard<'static, Descriptors> {
    watch_for_forks();
    DESCRIPTORS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn watch_for_forks() {
    extern "C" fn before() {
        FORKING.set(Some(ManuallyDrop::new(descriptors())));
    }
    extern "C" fn in_parent() {
        drop(FORKING.take().map(ManuallyDrop::into_inner));
    }
    extern "C" fn in_child() {
        GENERATION.fetch_add(1, Relaxed);
        let Some(mut descriptors) = FORKING.take().map(ManuallyDrop::into_inner) else { return };
        for fd in mem::take(&mut descriptors.close_on_fork) {
            // SAFETY: a `CloseOnFork` left it here, and neither uses nor closes it in a child.
            drop(unsafe { OwnedFd::from_raw_fd(fd) });
        }
        descriptors.guards = 0;
        descriptors.fillers.clear();
    }
    static WATCHING: AtomicBool = AtomicBool::new(false);
    if !WATCHING.swap(true, Relaxed) {
        // SAFETY: the C library forgets the handlers if this library is unloaded.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    }
}

/// The process that made something. Asking costs one load.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Origin(u64);

impl Origin {
    pub fn this_process() -> Self {
        watch_for_forks();
        Self(GENERATION.load(Relaxed))
    }

    /// Whether this is a forked child's copy.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != GENERATION.load(Relaxed)
    }
}

/// While one lives, no new descriptor is 0, 1 or 2, where the program's stray output would reach it.
///
/// Moving a descriptor afterwards would leave a moment for that, and cannot be done for libibverbs.
/// The fillers refuse reads and writes with `EBADF`, as a closed stream does.
pub(crate) struct StdioGuard(());

impl StdioGuard {
    pub fn new() -> Self {
        let mut descriptors = descriptors();
        descriptors.guards += 1;
        let filler = || fs::open(c"/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok();
        descriptors.fillers.extend(std::iter::from_fn(filler).take_while(|fd| fd.as_raw_fd() <= 2));
        Self(())
    }
}

impl Drop for StdioGuard {
    fn drop(&mut self) {
        let mut descriptors = descriptors();
        descriptors.guards = descriptors.guards.saturating_sub(1);
        if descriptors.guards == 0 {
            descriptors.fillers.clear();
        }
    }
}

/// Runs `open` under a [`StdioGuard`].
pub(crate) fn above_stdio<T>(open: impl FnOnce() -> T) -> T {
    let _guard = StdioGuard::new();
    open()
}

/// Runs `work` on a thread of its own if there can be one. Loading libibverbs and its drivers takes
/// more stack than a user-level thread has.
pub(crate) fn on_large_stack<T: Send>(work: impl Fn() -> T + Sync) -> T {
    thread::scope(|scope| match thread::Builder::new().spawn_scoped(scope, &work) {
        Ok(thread) => thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause)),
        Err(_) => work(),
    })
}

/// A descriptor that a forked child does not get, so its other end sees it close with this process.
pub(crate) struct CloseOnFork {
    fd: RawFd,
    origin: Origin,
}

impl CloseOnFork {
    /// `open` must not wait, since no thread can fork meanwhile.
    pub fn new(open: impl FnOnce() -> rustix::io::Result<OwnedFd>) -> io::Result<Self> {
        let _guard = StdioGuard::new();
        let mut descriptors = descriptors();
        let fd = open()?.into_raw_fd();
        descriptors.close_on_fork.insert(fd);
        Ok(Self { fd, origin: Origin::this_process() })
    }
}

impl AsFd for CloseOnFork {
    fn as_fd(&self) -> BorrowedFd<'_> {
        assert!(!self.origin.is_inherited(), "a forked child used its parent's socket");
        // SAFETY: in the process that opened it, it is open until `self` is dropped.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }
}

impl Drop for CloseOnFork {
    fn drop(&mut self) {
        if !self.origin.is_inherited() {
            let mut descriptors = descriptors();
            descriptors.close_on_fork.remove(&self.fd);
            // SAFETY: it is ours, and this is its last use.
            drop(unsafe { OwnedFd::from_raw_fd(self.fd) });
        }
    }
}

/// Whether some users have no id of their own here, and so all show as one.
pub(crate) fn in_user_namespace() -> bool {
    let map = std::fs::read_to_string("/proc/self/uid_map");
    map.is_ok_and(|map| map.split_whitespace().nth(2) != Some("4294967295"))
}
