//! From a send's completion entry, which names a queue pair and a place, to the request's id.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

const CACHED: usize = 64;

/// The ids of one send queue's requests, by the block that each starts at.
pub(super) struct Ledger {
    number: u32,
    /// Earlier entries with this number are of a queue pair that was destroyed.
    first_entry: u64,
    is_closed: AtomicBool,
    pub ids: Box<[AtomicU64]>,
}

/// The open ledgers, by queue-pair number.
#[derive(Default)]
pub(super) struct Ledgers(Mutex<HashMap<u32, Arc<Ledger>>>);

impl Ledgers {
    pub fn open(&self, number: u32, blocks: u32, first_entry: u64) -> Arc<Ledger> {
        let ids = (0..blocks).map(|_| AtomicU64::new(0)).collect();
        let ledger = Arc::new(Ledger { number, first_entry, is_closed: false.into(), ids });
        if let Some(replaced) = self.0.lock().insert(number, ledger.clone()) {
            replaced.is_closed.store(true, Relaxed);
        }
        ledger
    }

    pub fn close(&self, ledger: &Ledger) {
        let mut open = self.0.lock();
        if !ledger.is_closed.swap(true, Relaxed) {
            open.remove(&ledger.number);
        }
    }
}

/// Spares the poller the lock. Adapters give out numbers in runs, so they seldom collide here.
pub(super) struct Cache(Box<[Option<Arc<Ledger>>; CACHED]>);

impl Cache {
    pub fn new() -> Self {
        Self(Box::new([const { None }; CACHED]))
    }

    /// The id that completion entry number `entry` stands for, unless its queue pair is gone.
    #[inline]
    pub fn id(&mut self, ledgers: &Ledgers, entry: u64, number: u32, block: u16) -> Option<u64> {
        let cached = &mut self.0[number as usize % CACHED];
        if cached.as_ref().is_none_or(|it| it.number != number || it.is_closed.load(Relaxed)) {
            *cached = ledgers.0.lock().get(&number).cloned();
        }
        let ledger = cached.as_ref().filter(|ledger| entry >= ledger.first_entry)?;
        Some(ledger.ids[usize::from(block) & (ledger.ids.len() - 1)].load(Relaxed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reused_number_gets_none_of_the_completions_of_its_last_user() {
        let (ledgers, mut cache) = (Ledgers::default(), Cache::new());
        let old = ledgers.open(7, 4, 0);
        old.ids[1].store(11, Relaxed);
        assert_eq!(cache.id(&ledgers, 0, 7, 5), Some(11));
        let new = ledgers.open(7, 4, 3);
        new.ids[1].store(22, Relaxed);
        ledgers.close(&old);
        assert_eq!([2, 3].map(|entry| cache.id(&ledgers, entry, 7, 1)), [None, Some(22)]);
        assert_eq!(cache.id(&ledgers, 4, 7 + CACHED as u32, 1), None);
        ledgers.close(&new);
        assert_eq!(cache.id(&ledgers, 5, 7, 1), None);
    }
}
