//! Registered memory. Every access is checked against a live region at the moment it is made.
#![allow(unsafe_code)]

use std::{
    ptr,
    sync::atomic::{AtomicU8, AtomicU64, Ordering},
};

use super::{
    packet::{Atomic, Remote},
    queues::{Qp, WindowWork},
    table::{Id, Table},
};
use crate::{
    Result,
    provider::{attributes::Access, pages::Span, work::Sge},
};

/// The low bytes of keys differ, so that using one in place of the other fails.
const LOCAL_TAG: u32 = 0x4c;
const REMOTE_TAG: u32 = 0x52;

pub(super) fn local_key(region: Id) -> u32 {
    region << 8 | LOCAL_TAG
}

pub(super) fn remote_key(region: Id) -> u32 {
    region << 8 | REMOTE_TAG
}

pub(super) fn total_len(list: &[Sge]) -> u64 {
    list.iter().map(|sge| u64::from(sge.length)).sum()
}

struct Region {
    domain: u64,
    start: u64,
    /// What leads from an address of the region to one of the process.
    shift: u64,
    len: u64,
    access: Access,
    /// The low byte of the remote key.
    remote_tag: u32,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Region,
    FreeWindow,
    BoundWindow { region: Id, qp: Id },
}

/// The key, the bounds or the access rights forbid it.
pub(super) struct Denied;

#[derive(Default)]
pub(super) struct Memory(Table<Region>);

impl Memory {
    /// # Safety
    /// As for [`crate::provider::Domain::register`].
    pub unsafe fn register(&mut self, domain: u64, span: Span<'_>, access: Access) -> Result<Id> {
        let (start, shift) =
            (span.address, (span.start.expose_provenance() as u64).wrapping_sub(span.address));
        let (len, kind) = (span.len as u64, Kind::Region);
        self.0.insert(Region { domain, start, shift, len, access, remote_tag: REMOTE_TAG, kind })
    }

    /// [`Memory::deregister`] removes it.
    pub fn add_window(&mut self, domain: u64) -> Result<Id> {
        let (access, kind) = (Access::LOCAL_READ, Kind::FreeWindow);
        self.0.insert(Region {
            domain,
            start: 0,
            shift: 0,
            len: 0,
            access,
            remote_tag: REMOTE_TAG,
            kind,
        })
    }

    pub fn change_window(&mut self, qp: &Qp, work: WindowWork) -> Result<(), Denied> {
        let domain = qp.setup.domain;
        match work {
            WindowWork::Bind { window, region, range, access } => {
                let writes =
                    access.contains(Access::REMOTE_WRITE) || access.contains(Access::REMOTE_ATOMIC);
                let needed = if writes { Access::LOCAL_WRITE } else { Access::LOCAL_READ };
                let local = Remote { key: local_key(region), ..range };
                let place =
                    self.seen_by(qp).resolve(local, Side::Local, needed | Access::WINDOWS)?;
                let fits = |it: &&mut Region| it.kind == Kind::FreeWindow && it.domain == domain;
                let valid = range.key >> 8 == window && range.len != 0;
                *self.0.get_mut(window).filter(fits).filter(|_| valid).ok_or(Denied)? = Region {
                    domain,
                    start: range.address,
                    shift: (place.addr() as u64).wrapping_sub(range.address),
                    len: range.len,
                    access,
                    remote_tag: range.key & 0xff,
                    kind: Kind::BoundWindow { region, qp: qp.id },
                };
            }
            WindowWork::Invalidate(key) => {
                let window = self.0.get_mut(key >> 8).ok_or(Denied)?;
                let ours = matches!(window.kind, Kind::BoundWindow { qp: id, .. } if id == qp.id);
                if !ours || window.remote_tag != key & 0xff {
                    return Err(Denied);
                }
                window.kind = Kind::FreeWindow;
            }
        }
        Ok(())
    }

    pub fn deregister(&mut self, region: Id) {
        self.0.remove(region);
    }

    /// The regions of one protection domain.
    pub fn of(&self, domain: u64) -> View<'_> {
        View { regions: &self.0, domain, qp: None }
    }

    /// The regions of a queue pair's domain, and the windows that it has bound.
    pub fn seen_by(&self, qp: &Qp) -> View<'_> {
        View { qp: Some(qp.id), ..self.of(qp.setup.domain) }
    }
}

#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    regions: &'a Table<Region>,
    domain: u64,
    qp: Option<Id>,
}

/// Which of its keys names a region.
#[derive(Clone, Copy)]
enum Side {
    Local,
    Remote,
}

impl View<'_> {
    /// Whether a peer may do this. An empty range needs no key.
    pub fn allows(self, remote: Remote, access: Access) -> bool {
        remote.len == 0 || self.resolve(remote, Side::Remote, access).is_ok()
    }

    /// `len` bytes of `list`, from `offset` on.
    pub fn gather(self, list: &[Sge], offset: u64, len: u64) -> Result<Vec<u8>, Denied> {
        let mut data = Vec::with_capacity(len as usize);
        for range in ranges(list, offset, len) {
            self.load(range, Side::Local, Access::LOCAL_READ, &mut data)?;
        }
        Ok(data)
    }

    /// Stores `data` at `offset` of `list`, which is long enough.
    pub fn scatter(self, list: &[Sge], offset: u64, mut data: &[u8]) -> Result<(), Denied> {
        for range in ranges(list, offset, data.len() as u64) {
            let (now, later) = data.split_at(range.len as usize);
            self.store(range, Side::Local, Access::LOCAL_WRITE, now)?;
            data = later;
        }
        Ok(())
    }

    pub fn read(self, remote: Remote) -> Result<Vec<u8>, Denied> {
        let mut data = Vec::new();
        if remote.len > 0 {
            self.load(remote, Side::Remote, Access::REMOTE_READ, &mut data)?;
        }
        Ok(data)
    }

    /// Stores `data` at the start of `remote`.
    pub fn write(self, remote: Remote, data: &[u8]) -> Result<(), Denied> {
        self.store(remote, Side::Remote, Access::REMOTE_WRITE, data)
    }

    /// Returns the value before.
    pub fn atomic(self, remote: Remote, operation: Atomic) -> Result<u64, Denied> {
        let word =
            self.resolve(Remote { len: 8, ..remote }, Side::Remote, Access::REMOTE_ATOMIC)?;
        if !word.cast::<AtomicU64>().is_aligned() {
            return Err(Denied);
        }
        // SAFETY: the word is aligned and in a live region whose owner lets peers change it.
        let word = unsafe { AtomicU64::from_ptr(word.cast()) };
        Ok(match operation {
            Atomic::FetchAdd(amount) => word.fetch_add(amount, Ordering::AcqRel),
            Atomic::CompareSwap { expected, new } => word
                .compare_exchange(expected, new, Ordering::AcqRel, Ordering::Acquire)
                .unwrap_or_else(|found| found),
        })
    }

    fn resolve(self, range: Remote, side: Side, access: Access) -> Result<*mut u8, Denied> {
        let region = self.regions.get(range.key >> 8).ok_or(Denied)?;
        let offset = range.address.checked_sub(region.start).ok_or(Denied)?;
        let tag = match (region.kind, side) {
            (Kind::Region, Side::Local) => LOCAL_TAG,
            (Kind::Region, Side::Remote) => region.remote_tag,
            (Kind::BoundWindow { region: under, qp }, Side::Remote)
                if self.qp == Some(qp) && self.regions.get(under).is_some() =>
            {
                region.remote_tag
            }
            _ => return Err(Denied),
        };
        let allowed = range.key & 0xff == tag
            && region.domain == self.domain
            && region.access.contains(access)
            && offset.checked_add(range.len).is_some_and(|end| end <= region.len);
        let place = range.address.wrapping_add(region.shift) as usize;
        allowed.then(|| ptr::with_exposed_provenance_mut(place)).ok_or(Denied)
    }

    fn load(
        self,
        range: Remote,
        side: Side,
        access: Access,
        data: &mut Vec<u8>,
    ) -> Result<(), Denied> {
        let (source, len) = (self.resolve(range, side, access)?, range.len as usize);
        data.reserve(len);
        // SAFETY: the source is in a live region, which stays mapped, and `data` has the room.
        unsafe {
            ptr::copy_nonoverlapping(source, data.as_mut_ptr().add(data.len()), len);
            data.set_len(data.len() + len);
        }
        Ok(())
    }

    /// The last byte goes last, and publishes the others to a thread that polls it.
    fn store(self, range: Remote, side: Side, access: Access, data: &[u8]) -> Result<(), Denied> {
        let Some((&last, rest)) = data.split_last() else { return Ok(()) };
        let target = self.resolve(Remote { len: data.len() as u64, ..range }, side, access)?;
        // SAFETY: the target is in a live region that the device may write, so no reference
        // covers it.
        unsafe {
            ptr::copy_nonoverlapping(rest.as_ptr(), target, rest.len());
            AtomicU8::from_ptr(target.add(rest.len())).store(last, Ordering::Release);
        }
        Ok(())
    }
}

/// The pieces of `list` that make up `len` bytes from `offset` on.
fn ranges(list: &[Sge], mut offset: u64, mut len: u64) -> impl Iterator<Item = Remote> {
    list.iter().filter_map(move |sge| {
        let skipped = offset.min(sge.length.into());
        let taken = len.min(u64::from(sge.length) - skipped);
        (offset, len) = (offset - skipped, len - taken);
        let address = sge.addr.wrapping_add(skipped);
        (taken > 0).then_some(Remote { address, key: sge.lkey, len: taken })
    })
}
