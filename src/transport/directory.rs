//! The peers that an endpoint knows. It is all that a peer costs until its first use.

use std::collections::HashMap;

use super::{address::Address, message::PeerId, slab::Slab, work_id::MAX_PEERS};
use crate::{Error, ErrorKind, Result, units::Retry};

#[derive(Clone, Copy)]
pub(super) struct Listing {
    pub address: Address,
    /// In place of the device's settings.
    pub retry: Option<Retry>,
}

pub(super) struct Directory {
    listings: Slab<Listing>,
    by_key: HashMap<u64, u32>,
}

impl Directory {
    pub fn new(salt: u32) -> Self {
        Self { listings: Slab::new(salt), by_key: HashMap::new() }
    }

    /// The id of `address`, which is new unless the address is known.
    pub fn add(&mut self, address: &Address, retry: Option<Retry>) -> Result<PeerId> {
        if let Some(known) = self.find(address.key) {
            let listing = &mut self.listings[known.slot()];
            if listing.address != *address {
                return Err(Error::invalid(format!(
                    "the address has the key of {known} but differs from its address"
                )));
            }
            listing.retry = retry.or(listing.retry);
            return Ok(known);
        }
        if self.by_key.len() == MAX_PEERS {
            let message = format!("an endpoint has at most {MAX_PEERS} peers; remove some");
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        let slot = self.listings.insert(Listing { address: *address, retry });
        self.by_key.insert(address.key, slot);
        Ok(PeerId::from_bits(self.listings.id_of(slot)))
    }

    pub fn find(&self, key: u64) -> Option<PeerId> {
        self.by_key.get(&key).map(|&slot| PeerId::from_bits(self.listings.id_of(slot)))
    }

    pub fn ids(&self) -> Vec<PeerId> {
        let slots = self.listings.indices_where(|_| true).into_iter();
        slots.map(|slot| PeerId::from_bits(self.listings.id_of(slot))).collect()
    }

    pub fn get(&self, id: PeerId) -> Result<Listing> {
        let slot = self.listings.find(id.to_bits());
        let unknown =
            || Error::invalid(format!("{id} was removed, or belongs to another endpoint"));
        slot.map(|slot| self.listings[slot]).ok_or_else(unknown)
    }

    pub fn remove(&mut self, id: PeerId) -> Result<()> {
        self.by_key.remove(&self.get(id)?.address.key);
        self.listings.remove(id.slot());
        Ok(())
    }
}
