//! One-sided access: making windows, and putting, getting and atomics on those of peers.
#![allow(unsafe_code)]

use std::{
    ptr,
    sync::atomic::{Ordering, fence},
};

use super::{Endpoint, blocking};
use crate::{
    Result,
    transport::{
        memory::{Buffer, ExposeError, RemoteWindow, Rights, Window},
        op::{Atomic, Batch, Loan, Owner, Request},
        proto::{Ending, Verb},
        worker::Worker,
    },
};

impl Endpoint {
    /// A window of `len` zeroed bytes. It has the costs and errors of [`Endpoint::alloc`].
    pub fn create_window(&mut self, len: usize) -> Result<Window> {
        self.check()?;
        Window::new(self.all_devices(), self.address().key, len)
    }

    /// A window over the program's own buffer, which [`Window::close`] gives back.
    ///
    /// On `shm` the owner's device thread does what peers write, since a mapping could not be taken
    /// back. That is much slower than [`Endpoint::create_window`]'s memory.
    ///
    /// # Errors
    /// If the buffer is empty or cannot be registered. The error holds it.
    pub fn expose(
        &mut self,
        buffer: impl Into<Buffer>,
        rights: Rights,
    ) -> Result<Window, ExposeError> {
        let mut buffer = buffer.into();
        let (start, len) = buffer.memory();
        // SAFETY: the window keeps the buffer, and gives it back only once no device reaches it.
        match unsafe { self.expose_raw(start, len, rights) } {
            Ok(window) => Ok(window.holding(buffer)),
            Err(error) => Err(ExposeError { error, buffer }),
        }
    }

    /// As [`Endpoint::expose`], over the caller's memory.
    ///
    /// # Safety
    /// The range stays mapped and backed by the same pages, and no reference covers it, until
    /// [`Window::close`] has succeeded. Dropping the window closes it too, but cannot tell of a failure.
    /// The range is writable, unless the window is read-only and [`Window::write`] is never called.
    pub unsafe fn expose_raw(
        &mut self,
        start: *mut u8,
        len: usize,
        rights: Rights,
    ) -> Result<Window> {
        self.check()?;
        // SAFETY: the caller's contract.
        unsafe { Window::over(self.all_devices(), self.address().key, (start, len), rights) }
    }

    /// The window with this [key](Window::key). Its owner must be a peer.
    pub fn remote_window(&self, key: &[u8]) -> Result<RemoteWindow> {
        self.check()?;
        RemoteWindow::new(key, |owner| {
            let mut directory = self.control().directory();
            directory
                .find(owner)
                .inspect(|&peer| _ = directory.get(peer).map(|it| it.is_known = true))
        })
    }

    /// Starts to write `buffer` at `offset`. It is in the window when the request has completed.
    ///
    /// Accesses that are under way at once land in no order. One that is out of bounds or not allowed
    /// fails with [`InvalidInput`](crate::ErrorKind::InvalidInput). If only the owner's device could tell,
    /// as of a closed window, those that were under way behind it fail too.
    #[inline]
    pub fn start_put(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        buffer: impl Into<Buffer>,
    ) -> Request {
        self.start_transfer(window, offset, Verb::Put, Loan::owned(buffer.into()))
    }

    /// Starts to fill `buffer` from `offset`, as [`Endpoint::start_put`] writes it.
    #[inline]
    pub fn start_get(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        buffer: impl Into<Buffer>,
    ) -> Request {
        self.start_transfer(window, offset, Verb::Get, Loan::owned(buffer.into()))
    }

    /// Starts an atomic on the word at `offset`.
    pub fn start_atomic(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        atomic: Atomic,
    ) -> Request {
        // SAFETY: it is empty.
        let loan = unsafe { Loan::raw(ptr::null(), 0, Owner::Request) };
        self.start(loan, move |worker, loan| worker.start_atomic(window, offset, atomic, loan))
    }

    /// Starts a batch of puts from `buffer`, or of gets into it. If any block is out of bounds, none moves.
    pub fn start_batch(
        &mut self,
        window: &RemoteWindow,
        batch: Batch,
        buffer: impl Into<Buffer>,
    ) -> Request {
        self.start(Loan::owned(buffer.into()), |worker, loan| {
            worker.start_batch(window, batch, loan)
        })
    }

    /// As [`Endpoint::start_put`], from the caller's memory.
    ///
    /// # Safety
    /// As for [`Endpoint::start_send_raw`].
    pub unsafe fn start_put_raw(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        start: *const u8,
        len: usize,
    ) -> Request {
        // SAFETY: the caller's contract.
        self.start_transfer(window, offset, Verb::Put, unsafe {
            Loan::raw(start, len, Owner::Request)
        })
    }

    /// As [`Endpoint::start_get`], into the caller's memory.
    ///
    /// # Safety
    /// As for [`Endpoint::start_recv_raw`].
    pub unsafe fn start_get_raw(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        start: *mut u8,
        len: usize,
    ) -> Request {
        // SAFETY: the caller's contract.
        self.start_transfer(window, offset, Verb::Get, unsafe {
            Loan::raw(start, len, Owner::Request)
        })
    }

    /// As [`Endpoint::start_batch`], on the caller's memory.
    ///
    /// # Safety
    /// As for [`Endpoint::start_put_raw`] or [`Endpoint::start_get_raw`], for the whole range.
    pub unsafe fn start_batch_raw(
        &mut self,
        window: &RemoteWindow,
        batch: Batch,
        start: *mut u8,
        len: usize,
    ) -> Request {
        // SAFETY: the caller's contract.
        let loan = unsafe { Loan::raw(start, len, Owner::Request) };
        self.start(loan, |worker, loan| worker.start_batch(window, batch, loan))
    }

    #[inline(always)]
    fn start_transfer(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        verb: Verb,
        loan: Loan,
    ) -> Request {
        self.start(loan, move |worker, loan| worker.start_transfer(window, offset, verb, loan))
    }

    /// Writes `bytes` at `offset`, and returns when they can be reused. They are sure to be in the
    /// window only after [`Endpoint::flush`].
    #[inline]
    pub fn put(&mut self, window: &RemoteWindow, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: a put only reads.
        unsafe { self.access(window, offset, Verb::Put, (bytes.as_ptr().cast_mut(), bytes.len())) }
            .map(drop)
    }

    /// Reads the bytes at `offset`.
    #[inline]
    pub fn get(&mut self, window: &RemoteWindow, offset: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the bytes are borrowed mutably.
        unsafe { self.access(window, offset, Verb::Get, (bytes.as_mut_ptr(), bytes.len())) }
            .map(drop)
    }

    /// Adds to the 64-bit word at `offset`, a multiple of 8, and returns its old value.
    #[inline]
    pub fn fetch_add(&mut self, window: &RemoteWindow, offset: usize, value: u64) -> Result<u64> {
        self.atomic(window, offset, Atomic::FetchAdd(value))
    }

    /// Sets the 64-bit word at `offset`, a multiple of 8, to `new` if it is `expected`, and returns
    /// its old value.
    #[inline]
    pub fn compare_swap(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        expected: u64,
        new: u64,
    ) -> Result<u64> {
        self.atomic(window, offset, Atomic::CompareSwap { expected, new })
    }

    /// Returns once every earlier put to this window's owner is visible there.
    ///
    /// # Errors
    /// If one that had returned was refused, as by a window that is closed.
    pub fn flush(&mut self, window: &RemoteWindow) -> Result<()> {
        let (mut waiter, mut byte) = (self.waiter()?, [0]);
        let start = |worker: &mut Worker, loan| worker.start_flush(window, loan);
        fence(Ordering::SeqCst);
        // SAFETY: the byte is a local.
        let outcome = unsafe { blocking::call(&mut *waiter, byte.as_mut_ptr(), 1, None, start) };
        waiter.take_lost_put(window).map_or(outcome.map(drop), Err)
    }

    #[inline(always)]
    fn atomic(&mut self, window: &RemoteWindow, offset: usize, atomic: Atomic) -> Result<u64> {
        // SAFETY: an atomic uses no local memory.
        unsafe { self.access(window, offset, Verb::Atomic(atomic), (ptr::null_mut(), 0)) }
    }

    /// Returns what an atomic found.
    ///
    /// # Safety
    /// The range is readable for a put, and writable for a get.
    #[inline(always)]
    unsafe fn access(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        verb: Verb,
        memory: (*mut u8, usize),
    ) -> Result<u64> {
        #[inline(never)]
        unsafe fn wait(
            worker: &mut Worker,
            window: &RemoteWindow,
            offset: usize,
            verb: Verb,
            (start, len): (*mut u8, usize),
        ) -> Result<u64> {
            let how = (verb, if verb == Verb::Put { Ending::Early } else { Ending::Complete });
            let begin =
                |worker: &mut Worker, loan| worker.enqueue_access(window, offset, how, loan);
            // SAFETY: the caller's contract.
            Ok(unsafe { blocking::call(worker, start, len, None, begin) }?.data.unwrap_or(0))
        }
        let mut worker = self.waiter()?;
        // SAFETY: the caller's contract.
        unsafe {
            let found = worker.access_now(window, offset, verb, memory);
            found.map_or_else(|| wait(&mut worker, window, offset, verb, memory), Ok)
        }
    }
}
