//! The memory regions that peers may access, by key.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    sync::Arc,
};

use crate::{
    access::Region,
    errno::{Errno, Result},
    sys::FI_ENOKEY,
};

/// A transfer holds a clone of its region for as long as it may touch the memory.
#[derive(Default)]
pub struct Regions(BTreeMap<u64, Arc<Region>>);

impl Regions {
    pub fn insert(&mut self, key: u64, region: Arc<Region>) -> Result {
        let Entry::Vacant(entry) = self.0.entry(key) else { return Err(Errno(FI_ENOKEY)) };
        entry.insert(region);
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, key: u64) -> Option<&Arc<Region>> {
        self.0.get(&key)
    }

    /// Frees the key, unless it is another region's.
    pub fn remove(&mut self, key: u64, region: &Arc<Region>) {
        if self.get(key).is_some_and(|listed| Arc::ptr_eq(listed, region)) {
            self.0.remove(&key);
        }
    }
}
