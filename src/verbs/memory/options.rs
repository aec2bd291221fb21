//! The ways to get registered memory.

use std::fmt;

use bytemuck::Pod;

use super::{
    Buffer, BufferPool, ExposedMemory, RawRegistration, RemoteAccess, SharedBuffer,
    registered::{Loan, Registered, check_len},
};
use crate::{
    Error, Result,
    verbs::{
        Device,
        raw::{Access, Pages, Span},
    },
};

impl Device {
    /// For registered memory other than the three plain kinds below.
    #[doc(alias = "ibv_reg_mr")]
    pub fn memory(&self) -> MemoryOptions<'_> {
        MemoryOptions { device: self, access: Access::LOCAL_WRITE, huge_pages: false }
    }

    /// An empty buffer with a registration of its own.
    pub fn buffer(&self, capacity: usize) -> Result<Buffer> {
        self.memory().buffer(capacity)
    }

    /// `count` buffers of `capacity` bytes, under one registration.
    pub fn buffer_pool(&self, count: usize, capacity: usize) -> Result<BufferPool> {
        self.memory().buffer_pool(count, capacity)
    }

    /// `len` zeroed bytes that peers may use as `access` says.
    pub fn expose(&self, len: usize, access: RemoteAccess) -> Result<ExposedMemory> {
        self.memory().expose(len, access)
    }
}

/// How to allocate and register memory, from [`Device::memory`].
///
/// ```
/// use eagerlink::verbs::Device;
///
/// let device = Device::open("shm")?;
/// let readable = device.memory().remote_read().buffer(1 << 20)?;
/// assert!(readable.remote().is_some());
///
/// let buffer = device.memory().register(vec![1_u8, 2, 3])?;
/// assert_eq!(buffer.into_owner::<Vec<u8>>()?, [1, 2, 3]);
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct MemoryOptions<'a> {
    pub(super) device: &'a Device,
    access: Access,
    huge_pages: bool,
}

impl MemoryOptions<'_> {
    /// Lets peers read the memory. One key covers a whole pool.
    pub fn remote_read(self) -> Self {
        Self { access: self.access | Access::REMOTE_READ, ..self }
    }

    /// Lets the host place incoming bytes in any order, which is faster for bulk data on some
    /// machines. Completions still imply that the data is there; polling the memory does not.
    pub fn relaxed_ordering(self) -> Self {
        Self { access: self.access | Access::RELAXED_ORDERING, ..self }
    }

    /// Pins nothing: the adapter faults pages in as it needs them, so the memory does not count
    /// against the locked-memory limit. Registering is [`Unsupported`](crate::ErrorKind::Unsupported)
    /// on an adapter without on-demand paging.
    pub fn on_demand(self) -> Self {
        Self { access: self.access | Access::ON_DEMAND, ..self }
    }

    /// Allocates from the kernel's reserve of 2 MiB pages, and fails if that is too small.
    pub fn huge_pages(self) -> Self {
        Self { huge_pages: true, ..self }
    }

    /// An empty buffer with a registration of its own.
    pub fn buffer(&self, capacity: usize) -> Result<Buffer> {
        self.allocate(capacity, self.access).map(Buffer::sole)
    }

    /// `count` buffers of `capacity` bytes, under one registration.
    pub fn buffer_pool(&self, count: usize, capacity: usize) -> Result<BufferPool> {
        check_len(self.device, capacity)?;
        let len = capacity.next_multiple_of(BufferPool::ALIGNMENT).saturating_mul(count);
        Ok(BufferPool::new(self.allocate(len, self.access)?, capacity))
    }

    /// `len` zeroed bytes that peers may use as `access` says.
    pub fn expose(&self, len: usize, access: RemoteAccess) -> Result<ExposedMemory> {
        self.allocate(len, self.exposed_access(access)).map(ExposedMemory::new)
    }

    /// A full buffer over the caller's bytes: a `Vec<u8>`, a `Box<[u8]>`, a mapped file.
    /// [`Buffer::into_owner`] gives them back.
    ///
    /// Where libibverbs' fork protection is on, a child loses every page that they touch.
    pub fn register<T>(&self, owner: T) -> Result<Buffer, RegisterError<T>>
    where
        T: AsMut<[u8]> + Send + 'static,
    {
        self.register_slice::<T, u8>(owner)
    }

    /// As [`register`](Self::register), for any plain data: a `Vec<f64>`, or an array of structures
    /// that derive [`bytemuck::Pod`]. Lengths and ranges count bytes, and [`bytemuck::cast_slice`]
    /// gives the elements.
    pub fn register_slice<T, E>(&self, owner: T) -> Result<Buffer, RegisterError<T>>
    where
        T: AsMut<[E]> + Send + 'static,
        E: Pod,
    {
        let mut buffer = Buffer::sole(self.borrow(owner, self.access, writable)?);
        buffer.set_end(usize::MAX);
        Ok(buffer)
    }

    /// Registers the caller's plain data for reading alone: an `Arc<[u8]>`, a `&'static [u8]`, a
    /// file that is mapped read-only. It is dropped with the last clone of the result.
    pub fn share<T, E>(&self, owner: T) -> Result<SharedBuffer, RegisterError<T>>
    where
        T: AsRef<[E]> + Send + 'static,
        E: Pod,
    {
        self.borrow(owner, self.access, read_only).map(SharedBuffer::over)
    }

    /// Lets peers use the caller's bytes as `access` says, where the device's
    /// [`Capabilities`](crate::verbs::Capabilities) allow. [`ExposedMemory::into_owner`] gives them
    /// back.
    pub fn expose_owned<T>(
        &self,
        owner: T,
        access: RemoteAccess,
    ) -> Result<ExposedMemory, RegisterError<T>>
    where
        T: AsMut<[u8]> + Send + 'static,
    {
        self.expose_slice::<T, u8>(owner, access)
    }

    /// As [`expose_owned`](Self::expose_owned), for any plain data.
    pub fn expose_slice<T, E>(
        &self,
        owner: T,
        access: RemoteAccess,
    ) -> Result<ExposedMemory, RegisterError<T>>
    where
        T: AsMut<[E]> + Send + 'static,
        E: Pod,
    {
        self.borrow(owner, self.exposed_access(access), writable).map(ExposedMemory::new)
    }

    /// Registers `len` bytes at `start` without owning them. Nothing is cached by address.
    ///
    /// # Safety
    /// The bytes are readable and writable, and stay mapped to the same pages until
    /// [`RawRegistration::deregister`] succeeds or the registration is dropped. If `access` lets peers
    /// write, no Rust reference covers them for that long.
    #[allow(unsafe_code)]
    pub unsafe fn register_raw(
        &self,
        start: *mut u8,
        len: usize,
        access: RemoteAccess,
    ) -> Result<RawRegistration> {
        check_len(self.device, len)?;
        let span = Span::new(start, len);
        // SAFETY: the caller's contract. Local writes need a post, which has a contract of its own.
        unsafe { Registered::of_span(self.device, span, self.access(access)) }.map(RawRegistration)
    }

    fn access(&self, remote: RemoteAccess) -> Access {
        self.access | remote.0
    }

    fn exposed_access(&self, remote: RemoteAccess) -> Access {
        // Not every driver binds windows to memory that is paged on demand.
        match self.device.context().has_windows() && !self.access.contains(Access::ON_DEMAND) {
            true => self.access(remote) | Access::WINDOWS,
            false => self.access(remote),
        }
    }

    fn borrow<T: Send + 'static>(
        &self,
        owner: T,
        access: Access,
        bytes_of: impl FnOnce(&mut T) -> Loan<'_>,
    ) -> Result<Registered, RegisterError<T>> {
        Registered::of_owner(self.device, owner, access, bytes_of)
            .map_err(|(error, owner)| RegisterError { error, owner })
    }

    fn allocate(&self, len: usize, access: Access) -> Result<Registered> {
        check_len(self.device, len)?;
        let remote = [Access::REMOTE_READ, Access::REMOTE_WRITE, Access::REMOTE_ATOMIC];
        // Shareable pages cost a descriptor, and only peers that map memory need them.
        let shared = self.device.attributes().host_id.is_some()
            && remote.into_iter().any(|right| access.contains(right));
        let pages = match (self.huge_pages, shared) {
            (true, _) => Pages::huge(len),
            (false, true) => Pages::shareable(len),
            (false, false) => Pages::private(len),
        }?;
        // Fork protection cannot hide part of a huge page.
        let covered = if self.huge_pages { pages.len() } else { len };
        let mut memory = Registered::of_pages(self.device, pages, covered, access)?;
        memory.len = len;
        Ok(memory)
    }
}

fn writable<T: AsMut<[E]>, E: Pod>(owner: &mut T) -> Loan<'_> {
    Loan::Writable(bytemuck::cast_slice_mut(owner.as_mut()))
}

fn read_only<T: AsRef<[E]>, E: Pod>(owner: &mut T) -> Loan<'_> {
    Loan::ReadOnly(bytemuck::cast_slice(T::as_ref(owner)))
}

/// A failure to register the caller's memory, which it gives back.
pub struct RegisterError<T> {
    error: Error,
    owner: T,
}

impl<T> RegisterError<T> {
    /// What went wrong.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The memory that was not registered.
    pub fn into_owner(self) -> T {
        self.owner
    }
}

impl<T> fmt::Display for RegisterError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<T> fmt::Debug for RegisterError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<T> std::error::Error for RegisterError<T> {}

impl<T> From<RegisterError<T>> for Error {
    fn from(failure: RegisterError<T>) -> Self {
        failure.error
    }
}
