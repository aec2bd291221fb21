//! Memory keys: the table that peers check, and the owner's records behind it.

use std::{
    collections::VecDeque,
    os::fd::{OwnedFd, RawFd},
    sync::atomic::{
        AtomicU32, AtomicU64,
        Ordering::{Acquire, Relaxed, Release, SeqCst},
        fence,
    },
};

use crate::{
    Error, ErrorKind, Result,
    provider::{attributes::Access, shared_bytes::SharedBytes, work::Sge},
};

/// Covers all of the process's memory, locally. No region gets it, and none gets 0.
pub(super) const UNIVERSAL_LKEY: u32 = u32::MAX;

/// A key is a generation above a 16-bit index.
const ENTRIES: usize = 1 << 16;
const LAST_GENERATION: u32 = 0xfffe;

/// Dead entries rest until there are this many, so a key recurs after 16 million others at least.
const RESTING: usize = 256;

/// What a key allows.
#[derive(Clone, Copy)]
pub(super) struct Grant {
    pub start: u64,
    pub len: u64,
    pub access: Access,
    pub domain: u32,
    /// The memory is a file that peers can map.
    pub mappable: bool,
}

impl Grant {
    /// Its memory, in the process that made it.
    pub fn bytes(&self) -> SharedBytes {
        SharedBytes { start: self.start as *mut u8, len: self.len as usize }
    }

    #[inline]
    pub fn allows(&self, domain: u32, access: Access, address: u64, len: u64) -> bool {
        let offset = address.wrapping_sub(self.start);
        self.domain == domain
            && self.access.contains(access)
            && offset <= self.len
            && len <= self.len - offset
    }
}

/// Peers map it read-only, where only relaxed loads are allowed.
#[repr(C, align(32))]
pub(super) struct Entry {
    /// Equal to the key for as long as that lives, and then 0.
    pub key: AtomicU32,
    access: AtomicU32,
    domain: AtomicU32,
    mappable: AtomicU32,
    start: AtomicU64,
    len: AtomicU64,
}

impl Entry {
    /// Whether `key` has lived through all that this thread has read so far.
    #[inline]
    pub fn is_live(&self, key: u32) -> bool {
        fence(Acquire);
        key != 0 && self.key.load(Relaxed) == key
    }

    #[inline]
    pub fn grant(&self, key: u32) -> Option<Grant> {
        let was_live = self.is_live(key);
        fence(Acquire);
        let grant = Grant {
            start: self.start.load(Relaxed),
            len: self.len.load(Relaxed),
            access: Access(self.access.load(Relaxed)),
            domain: self.domain.load(Relaxed),
            mappable: self.mappable.load(Relaxed) != 0,
        };
        (was_live && self.is_live(key)).then_some(grant)
    }
}

/// Where `key` is in its table. Low places are used first.
#[inline]
pub(super) fn index(key: u32) -> usize {
    key as usize % ENTRIES
}

#[repr(C)]
pub(super) struct KeyTable([Entry; ENTRIES]);

impl KeyTable {
    #[inline]
    pub fn entry(&self, key: u32) -> &Entry {
        &self.0[index(key)]
    }

    /// Whether the local keys of `sges` cover them.
    #[inline]
    pub fn covers(&self, domain: u32, access: Access, sges: &[Sge]) -> bool {
        sges.iter().all(|sge| {
            let allows = |grant: Grant| grant.allows(domain, access, sge.addr, sge.length.into());
            sge.lkey == UNIVERSAL_LKEY
                || sge.length == 0
                || self.entry(sge.lkey).grant(sge.lkey).is_some_and(allows)
        })
    }
}

/// A live key, as its owner knows it.
pub(super) struct Registration {
    pub grant: Grant,
    /// Open until the key is revoked: the region's owner keeps it that long, or `shared_once` does.
    pub file: Option<RawFd>,
    /// The same file, if it is to be closed when a peer has mapped it.
    pub shared_once: Option<OwnedFd>,
}

#[derive(Default)]
pub(super) struct Registrations {
    /// By [`index`], with their keys.
    live: Vec<Option<(u32, Registration)>>,
    dead: VecDeque<u32>,
}

impl Registrations {
    pub fn get(&mut self, key: u32) -> Option<&mut Registration> {
        let (live, registration) = self.live.get_mut(index(key))?.as_mut()?;
        (*live == key).then_some(registration)
    }

    pub fn issue(&mut self, table: &KeyTable, registration: Registration) -> Result<u32> {
        let used = self.live.len();
        let key = if self.dead.len() < RESTING && used < ENTRIES {
            self.live.push(None);
            1 << 16 | used as u32
        } else {
            let old = self.dead.pop_front().ok_or_else(|| {
                let message = format!("cannot register memory on shm: all {ENTRIES} keys are used");
                Error::new(ErrorKind::Exhausted, message)
            })?;
            ((old >> 16) % LAST_GENERATION + 1) << 16 | old & 0xffff
        };
        let (entry, grant) = (table.entry(key), registration.grant);
        // Whoever reads these new fields under the entry's last key must then find that key dead.
        fence(Release);
        entry.start.store(grant.start, Relaxed);
        entry.len.store(grant.len, Relaxed);
        entry.access.store(grant.access.0, Relaxed);
        entry.domain.store(grant.domain, Relaxed);
        entry.mappable.store(grant.mappable.into(), Relaxed);
        entry.key.store(key, Release);
        self.live[index(key)] = Some((key, registration));
        Ok(key)
    }

    pub fn revoke(&mut self, table: &KeyTable, key: u32) {
        if self.live[index(key)].take().is_some() {
            table.entry(key).key.store(0, SeqCst);
            self.dead.push_back(key);
        }
    }
}
