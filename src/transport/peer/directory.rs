//! The peers that an endpoint knows. It is all that a peer costs before its first use, and after
//! its end.

use std::{collections::HashMap, sync::Arc};

use super::{Counters, Process};
use crate::{
    Error, ErrorKind, Result,
    params::GateDecision,
    transport::{
        matching::Slab,
        rail::MAX_PEERS,
        wire::{Address, PeerId, Reader},
    },
    units::Retry,
};

pub struct Listing {
    pub address: Address,
    /// In place of the device's settings.
    pub retry: Option<Retry>,
    /// The program has had its id.
    pub is_known: bool,
    /// Its session has ended, and a late hello must not start it anew.
    pub is_over: bool,
    pub departure: Option<Departure>,
}

/// What is left of a peer that is lost. A server may have millions, so it is packed.
pub struct Departure {
    /// `None` if it closed in good order.
    pub error: Option<Error>,
    pub gate: Option<Arc<GateDecision>>,
    /// Messages to it may not have arrived.
    pub is_short: bool,
    /// The program has been given its error.
    pub is_reported: bool,
    packed: Box<[u8]>,
}

impl Departure {
    pub fn new(counters: &Counters, process: Option<Process>) -> Self {
        let mut packed = Vec::new();
        counters.pack(&mut packed);
        process.inspect(|process| process.encode(&mut packed));
        Self {
            error: None,
            gate: None,
            is_short: false,
            is_reported: false,
            packed: packed[..].into(),
        }
    }

    pub fn unpack(&self) -> (Counters, Option<Process>) {
        let reader = &mut Reader(&self.packed);
        (Counters::unpack(reader), Process::decode(reader))
    }
}

pub struct Directory {
    listings: Slab<Listing>,
    by_key: HashMap<u64, u32>,
}

impl Directory {
    pub fn new(salt: u32) -> Self {
        Self { listings: Slab::new(salt), by_key: HashMap::new() }
    }

    /// The id of `address`, which is new unless the address is known.
    pub fn add(&mut self, address: &Address) -> Result<(PeerId, &mut Listing)> {
        let slot = match self.find(address.key) {
            Some(known) if self.listings[known.slot()].address != *address => {
                let message =
                    format!("the address has the key of {known} but differs from its address");
                return Err(Error::invalid(message));
            }
            Some(known) => known.slot(),
            None if self.by_key.len() == MAX_PEERS => {
                let message = format!("an endpoint has at most {MAX_PEERS} peers; remove some");
                return Err(Error::new(ErrorKind::Exhausted, message));
            }
            None => {
                let (address, is_known, is_over) = (*address, false, false);
                let listing = Listing { address, retry: None, is_known, is_over, departure: None };
                let slot = self.listings.insert(listing);
                *self.by_key.entry(address.key).or_insert(slot)
            }
        };
        Ok((self.id_of(slot), &mut self.listings[slot]))
    }

    fn id_of(&self, slot: u32) -> PeerId {
        PeerId::from_bits(self.listings.id_of(slot))
    }

    pub fn find(&self, key: u64) -> Option<PeerId> {
        self.by_key.get(&key).map(|&slot| self.id_of(slot))
    }

    pub fn ids(&self) -> Vec<PeerId> {
        self.listings.indices().map(|slot| self.id_of(slot)).collect()
    }

    pub fn get(&mut self, id: PeerId) -> Result<&mut Listing> {
        let slot = self.listings.find(id.to_bits());
        let unknown =
            || Error::invalid(format!("{id} was removed, or belongs to another endpoint"));
        slot.map(|slot| &mut self.listings[slot]).ok_or_else(unknown)
    }

    pub fn remove(&mut self, id: PeerId) -> Result<Listing> {
        let key = self.get(id)?.address.key;
        self.by_key.remove(&key);
        Ok(self.listings.remove(id.slot()))
    }
}
