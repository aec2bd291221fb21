//! A registration, and the memory that must outlive it.
#![allow(unsafe_code)]

use std::{
    any::Any,
    ffi::c_void,
    mem,
    ops::{Bound, Range, RangeBounds},
    ptr::{self, NonNull},
};

use crate::{
    Error, ErrorKind, Result,
    verbs::{
        Device, RemoteMemory,
        raw::{Access, Pages, Region, Span},
    },
};

/// A range of memory under a pair of keys. It is freed only after the device has let go of it.
pub(in crate::verbs) struct Registered {
    region: Option<Box<dyn Region>>,
    backing: Backing,
    pub start: *mut u8,
    pub len: usize,
    pub lkey: u32,
    pub rkey: u32,
    pub access: Access,
    pub device: Device,
}

// SAFETY: the only part that is not `Sync` is the owner, which is `Send` and is never reached
// through `&self`. `start` is an address whose users argue for their own accesses.
unsafe impl Send for Registered {}
// SAFETY: as above.
unsafe impl Sync for Registered {}

#[derive(Default)]
enum Backing {
    Pages {
        _mapping: Pages,
    },
    Owner(Owner),
    #[default]
    Unmanaged,
}

/// A caller's value whose bytes are on loan. It is a raw pointer because moving a `Box` would
/// assert that nothing else points into it.
struct Owner(NonNull<dyn Any + Send>);

impl Owner {
    fn into_inner<T: Any>(self) -> Option<T> {
        // SAFETY: the pointer came from `Box::leak`, and forgetting `self` makes this its last use.
        let boxed = unsafe { Box::from_raw(mem::ManuallyDrop::new(self).0.as_ptr()) };
        boxed.downcast().ok().map(|owner| *owner)
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `Box::leak`, and this is its last use.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// The bytes of a caller's value.
pub(in crate::verbs) enum Loan<'a> {
    Writable(&'a mut [u8]),
    ReadOnly(&'a [u8]),
}

impl Registered {
    pub fn of_pages(device: &Device, pages: Pages, len: usize, access: Access) -> Result<Self> {
        // SAFETY: the pages become the backing, which is freed only after deregistration, and
        // nothing refers to them yet.
        let mut registered = unsafe { Self::of_span(device, pages.span(len), access) }?;
        registered.backing = Backing::Pages { _mapping: pages };
        Ok(registered)
    }

    /// Registers the bytes that `bytes_of` borrows from `owner`, or gives it back.
    pub fn of_owner<T: Send + 'static>(
        device: &Device,
        owner: T,
        access: Access,
        bytes_of: impl FnOnce(&mut T) -> Loan<'_>,
    ) -> Result<Self, (Error, T)> {
        let mut place = NonNull::from(Box::leak(Box::new(owner)));
        let owner = Owner(place);
        // SAFETY: the box is ours. This borrow of it lasts until `owner` ends it: `T` is not used
        // in between, so no `AsMut` can move or share the bytes.
        let (len, start, access) = match bytes_of(unsafe { place.as_mut() }) {
            Loan::Writable(bytes) => (bytes.len(), bytes.as_mut_ptr(), access),
            Loan::ReadOnly(bytes) => {
                let reading = Access::REMOTE_READ | Access::RELAXED_ORDERING | Access::ON_DEMAND;
                (bytes.len(), bytes.as_ptr().cast_mut(), Access(access.0 & reading.0))
            }
        };
        let span = Span::new(start, len);
        let registered = check_len(device, len).and_then(|()| {
            // SAFETY: the owner becomes the backing, and the only reference has been given up.
            unsafe { Self::of_span(device, span, access) }
        });
        match registered {
            Ok(mut registered) => {
                registered.backing = Backing::Owner(owner);
                Ok(registered)
            }
            Err(error) => Err((error, owner.into_inner().expect("the owner is a `T`"))),
        }
    }

    /// # Safety
    /// As for [`Domain::register`](crate::verbs::raw::Domain::register).
    pub unsafe fn of_span(device: &Device, span: Span<'_>, access: Access) -> Result<Self> {
        if span.file.is_none() {
            check_reach(device, access)?;
        }
        // SAFETY: the caller's contract.
        let region = unsafe { device.domain().clone().register(span, access) }?;
        Ok(Self {
            lkey: region.lkey(),
            rkey: region.rkey(),
            region: Some(region),
            backing: Backing::Unmanaged,
            start: span.start,
            len: span.len,
            access,
            device: device.clone(),
        })
    }

    /// What a peer needs in order to read `len` bytes at `start`, if it may.
    pub fn readable(&self, start: *const u8, len: usize) -> Option<RemoteMemory> {
        let remote = RemoteMemory::new(start.expose_provenance() as u64, len as u64, self.rkey);
        self.access.contains(Access::REMOTE_READ).then_some(remote)
    }

    /// `len`, or as much of it as one message can fill.
    #[inline]
    pub fn fit_one_message(&self, len: usize) -> u32 {
        len.min(self.device.port_attributes().max_message as usize) as u32
    }

    pub fn region_handle(&self) -> *mut c_void {
        self.region.as_ref().map_or(ptr::null_mut(), |region| region.handle())
    }

    /// After an error the memory is leaked, since the device may still reach it.
    pub fn deregister(&mut self) -> Result<()> {
        let outcome = self.region.take().map_or(Ok(()), Region::deregister);
        if outcome.is_err() {
            mem::forget(mem::take(&mut self.backing));
        }
        outcome
    }

    pub fn into_owner<T: Any>(mut self) -> Result<T> {
        self.deregister()?;
        match mem::take(&mut self.backing) {
            Backing::Owner(owner) => owner.into_inner(),
            _ => None,
        }
        .ok_or_else(not_owned_by::<T>)
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        if let Err(error) = self.deregister() {
            tracing::warn!(%error, bytes = self.len, "leaking memory that is still registered");
        }
    }
}

pub(super) fn not_owned_by<T>() -> Error {
    Error::invalid(format!("this memory was not registered from a {}", std::any::type_name::<T>()))
}

/// `bounds` as a range within `len` bytes.
pub(in crate::verbs) fn within(
    bounds: impl RangeBounds<usize>,
    len: usize,
) -> Result<Range<usize>> {
    let start = match bounds.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match bounds.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    if start > end || end > len {
        return Err(Error::invalid(format!("bytes {start}..{end} are not within {len}")));
    }
    Ok(start..end)
}

pub(super) fn check_len(device: &Device, len: usize) -> Result<()> {
    let max = isize::MAX as usize;
    if (1..=max).contains(&len) {
        return Ok(());
    }
    let name = device.name();
    Err(Error::invalid(format!("cannot register {len} bytes on {name}: the range is 1 to {max}")))
}

fn check_reach(device: &Device, access: Access) -> Result<()> {
    if !access.contains(Access::REMOTE_READ) || device.capabilities().remote_read_of_caller_memory {
        return Ok(());
    }
    let name = device.name();
    let message =
        format!("peers on {name} cannot read the caller's memory; let the device allocate it");
    Err(Error::new(ErrorKind::Unsupported, message))
}
