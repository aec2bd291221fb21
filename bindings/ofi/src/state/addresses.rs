//! An address vector. Maps and tables are the same: an `fi_addr_t` is an index.

use eagerlink::Address;

use super::Slots;
use crate::{
    errno::{Errno, Result},
    sys::fi_addr_t,
};

/// A damaged address keeps its index, so that those after it get the ones that were expected.
#[derive(Default)]
pub struct AddressVector(Slots<Option<Address>>);

impl AddressVector {
    pub fn insert(&mut self, bytes: &[u8]) -> Result<fi_addr_t> {
        let address = Address::from_bytes(bytes);
        let index = self.0.insert(address.as_ref().ok().copied());
        Ok(address.map(|_| index as fi_addr_t)?)
    }

    pub fn get(&self, index: fi_addr_t) -> Result<&Address> {
        let entry = usize::try_from(index).ok().and_then(|index| self.0.get(index));
        entry.and_then(Option::as_ref).ok_or(Errno::INVALID)
    }

    pub(super) fn remove(&mut self, index: fi_addr_t) -> Result {
        self.get(index)?;
        self.0.remove(index as usize);
        Ok(())
    }
}
