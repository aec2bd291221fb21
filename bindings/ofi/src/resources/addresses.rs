//! An address vector. Maps and tables are the same: an `fi_addr_t` is an index.

use std::collections::{BTreeSet, HashMap};

use eagerlink::Address;

use crate::{
    errno::{Errno, Result},
    sys::fi_addr_t,
};

#[derive(Default)]
pub struct AddressVector {
    entries: Vec<Option<Address>>,
    free: BTreeSet<usize>,
    /// Every index that an address has, since it may be inserted again.
    indexes: HashMap<Address, Vec<fi_addr_t>>,
}

impl AddressVector {
    /// Takes the lowest free index, as `FI_AV_TABLE` requires. A damaged address takes one too, so
    /// that those after it get the ones that were expected.
    pub fn insert(&mut self, address: Option<Address>) -> Option<fi_addr_t> {
        let index = self.free.pop_first().unwrap_or_else(|| {
            self.entries.push(None);
            self.entries.len() - 1
        });
        self.entries[index] = address;
        self.indexes.entry(address?).or_default().push(index as fi_addr_t);
        Some(index as fi_addr_t)
    }

    pub fn get(&self, index: fi_addr_t) -> Result<&Address> {
        let entry = usize::try_from(index).ok().and_then(|index| self.entries.get(index));
        entry.and_then(Option::as_ref).ok_or(Errno::INVALID)
    }

    pub fn index_of(&self, address: &Address) -> Option<fi_addr_t> {
        self.indexes.get(address)?.first().copied()
    }

    pub fn remove(&mut self, index: fi_addr_t) -> Result {
        let address = *self.get(index)?;
        self.entries[index as usize] = None;
        self.free.insert(index as usize);
        let mut others = self.indexes.remove(&address).unwrap_or_default();
        others.retain(|&other| other != index);
        self.indexes.extend((!others.is_empty()).then_some((address, others)));
        Ok(())
    }
}
