//! Memory keys: the table that peers check, and the owner's records behind it.

use std::{
    collections::{HashMap, VecDeque},
    os::fd::RawFd,
    sync::atomic::{
        AtomicU32, AtomicU64,
        Ordering::{Acquire, Relaxed, Release, SeqCst},
        fence,
    },
};

use crate::{
    Error, ErrorKind, Result,
    provider::{attributes::Access, work::Sge},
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
    #[inline]
    pub fn allows(&self, domain: u32, access: Access, address: u64, len: u64) -> bool {
        let offset = address.wrapping_sub(self.start);
        self.domain == domain
            && self.access.contains(access)
            && offset <= self.len
            && len <= self.len - offset
    }
}

#[repr(C, align(32))]
struct Entry {
    /// 0 when dead.
    key: AtomicU32,
    access: AtomicU32,
    domain: AtomicU32,
    mappable: AtomicU32,
    start: AtomicU64,
    len: AtomicU64,
}

#[repr(C)]
pub(super) struct KeyTable([Entry; ENTRIES]);

impl KeyTable {
    fn entry(&self, key: u32) -> &Entry {
        &self.0[key as usize % ENTRIES]
    }

    /// The word that equals `key` for as long as the key lives.
    pub fn liveness(&self, key: u32) -> &AtomicU32 {
        &self.entry(key).key
    }

    /// Whether `key` has lived through all that this thread has read so far.
    pub fn is_live(&self, key: u32) -> bool {
        fence(Acquire);
        key != 0 && self.liveness(key).load(Acquire) == key
    }

    pub fn grant(&self, key: u32) -> Option<Grant> {
        let entry = self.entry(key);
        let grant = self.is_live(key).then(|| Grant {
            start: entry.start.load(Relaxed),
            len: entry.len.load(Relaxed),
            access: Access(entry.access.load(Relaxed)),
            domain: entry.domain.load(Relaxed),
            mappable: entry.mappable.load(Relaxed) != 0,
        });
        grant.filter(|_| self.is_live(key))
    }

    /// Whether the local keys of `sges` cover them.
    #[inline]
    pub fn covers(&self, domain: u32, access: Access, sges: &[Sge]) -> bool {
        sges.iter().all(|sge| {
            let allows = |grant: Grant| grant.allows(domain, access, sge.addr, sge.length.into());
            sge.lkey == UNIVERSAL_LKEY
                || sge.length == 0
                || self.grant(sge.lkey).is_some_and(allows)
        })
    }
}

/// A live key, as its owner knows it.
pub(super) struct Registration {
    pub grant: Grant,
    /// Open until the key is revoked, because the region's owner keeps its pages that long.
    pub file: Option<RawFd>,
}

#[derive(Default)]
pub(super) struct Registrations {
    live: HashMap<u32, Registration>,
    dead: VecDeque<u32>,
}

impl Registrations {
    pub fn get(&self, key: u32) -> Option<&Registration> {
        self.live.get(&key)
    }

    pub fn issue(&mut self, table: &KeyTable, registration: Registration) -> Result<u32> {
        let used = self.live.len() + self.dead.len();
        let key = if self.dead.len() < RESTING && used < ENTRIES {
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
        self.live.insert(key, registration);
        Ok(key)
    }

    pub fn revoke(&mut self, table: &KeyTable, key: u32) {
        if self.live.remove(&key).is_some() {
            table.liveness(key).store(0, SeqCst);
            self.dead.push_back(key);
        }
    }
}
