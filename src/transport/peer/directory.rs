//! The peers that an endpoint knows. It is all that a peer costs before its first use, and after
//! its end.

use std::{
    fmt,
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use hashbrown::HashTable;
use smallvec::SmallVec;

use super::{Counters, Process};
use crate::{
    Error, ErrorKind, Result,
    params::GateDecision,
    transport::{
        rail::MAX_PEERS,
        wire::{Address, PeerId, Reader},
    },
    units::Retry,
    verbs::PortAddress,
};

pub struct Listing {
    pub address: Address,
    /// In place of the device's settings.
    pub retry: Option<Retry>,
    /// The program has had its id.
    pub is_known: bool,
    /// Its session has ended, and a late hello must not start it anew.
    pub is_over: bool,
    /// It is lost, and messages to it may not have arrived.
    pub is_short: bool,
    /// It is lost, and the program has been given its error.
    pub is_reported: bool,
    pub choice: Option<Box<Choice>>,
    pub departure: Option<Departure>,
    /// That of its id.
    generation: u32,
}

/// The ports between which a peer is reached. It displays the reason.
pub struct Choice {
    pub local: PortAddress,
    pub remote: PortAddress,
    pub why: &'static str,
    pub how: &'static str,
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.why, self.how)
    }
}

/// What is left of a peer that is lost. A server may have millions, so it is packed.
pub struct Departure {
    pub parting: Arc<Parting>,
    /// Its rank, its process id and its counters. Most fit without an allocation, which would pin the
    /// heap around it.
    packed: SmallVec<[u8; 23]>,
}

/// How a peer was lost. Those of one host that closed in good order share one.
pub struct Parting {
    /// `None` if it closed in good order.
    pub error: Option<Error>,
    pub gate: Option<Arc<GateDecision>>,
    pub rail: usize,
    /// The rest of its encoded process, if that was known.
    host: Vec<u8>,
}

/// The bytes of an encoded process that come before its host.
const RANK_AND_ID: usize = 8;

impl Departure {
    pub fn new(
        error: Option<Error>,
        gate: Option<Arc<GateDecision>>,
        rail: usize,
        (counters, process): (Counters, Option<Process>),
    ) -> Self {
        let mut packed = Vec::new();
        process.inspect(|process| process.encode(&mut packed));
        let host = packed.split_off(RANK_AND_ID.min(packed.len()));
        counters.pack(&mut packed);
        Self { parting: Arc::new(Parting { error, gate, rail, host }), packed: packed[..].into() }
    }

    pub fn unpack(&self) -> (Counters, Option<Process>) {
        let host = &self.parting.host[..];
        let (own, counters) = self.packed.split_at(if host.is_empty() { 0 } else { RANK_AND_ID });
        let process = Process::decode(&mut Reader(&[own, host].concat()));
        (Counters::unpack(&mut Reader(counters)), process)
    }
}

impl Parting {
    fn key(&self) -> (&[u8], usize, Option<*const GateDecision>) {
        (&self.host, self.rail, self.gate.as_ref().map(Arc::as_ptr))
    }
}

/// Listings that are allocated at once. One vector of all would leave each of its old selves behind.
const CHUNK: usize = 32;

pub struct Directory {
    places: Places,
    free: Vec<u32>,
    next_generation: u32,
    /// Slots, by the key of their address.
    by_key: HashTable<u32>,
    /// Those that are shared.
    partings: HashTable<Arc<Parting>>,
    hasher: RandomState,
}

/// Listings by slot.
#[derive(Default)]
struct Places(Vec<Box<[Option<Listing>]>>);

impl Places {
    fn get(&self, slot: u32) -> Option<&Listing> {
        self.0.get(slot as usize / CHUNK)?[slot as usize % CHUNK].as_ref()
    }

    fn place(&mut self, slot: u32) -> &mut Option<Listing> {
        &mut self.0[slot as usize / CHUNK][slot as usize % CHUNK]
    }

    fn key(&self, slot: u32) -> u64 {
        self.get(slot).map_or(0, |listing| listing.address.key)
    }

    fn id(&self, slot: u32) -> Option<PeerId> {
        Some(PeerId::from_bits(u64::from(self.get(slot)?.generation) << 32 | u64::from(slot)))
    }
}

impl Directory {
    /// `salt` differs between endpoints, so that they refuse each other's ids.
    pub fn new(salt: u32) -> Self {
        let (places, free, by_key, partings, hasher) = Default::default();
        Self { places, free, next_generation: salt, by_key, partings, hasher }
    }

    /// The id of `address`, which is new unless the address is known.
    pub fn add(&mut self, address: &Address) -> Result<(PeerId, &mut Listing)> {
        let id = self.find(address.key).map_or_else(|| self.insert(*address), Ok)?;
        let listing = self.get(id)?;
        if !listing.address.is_same_endpoint(address) {
            let message = format!("the address has the key of {id} but differs from its address");
            return Err(Error::invalid(message));
        }
        Ok((id, listing))
    }

    fn insert(&mut self, address: Address) -> Result<PeerId> {
        let Self { places, by_key, hasher, .. } = self;
        if by_key.len() == MAX_PEERS {
            let message = format!("an endpoint has at most {MAX_PEERS} peers; remove some");
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        let slot = self.free.pop().unwrap_or(by_key.len() as u32);
        if slot as usize == places.0.len() * CHUNK {
            places.0.push((0..CHUNK).map(|_| None).collect());
        }
        *places.place(slot) = Some(Listing {
            address,
            retry: None,
            is_known: false,
            is_over: false,
            is_short: false,
            is_reported: false,
            choice: None,
            departure: None,
            generation: self.next_generation,
        });
        self.next_generation = self.next_generation.wrapping_add(1);
        let hash = |&slot: &u32| hasher.hash_one(places.key(slot));
        by_key.insert_unique(hash(&slot), slot, hash);
        Ok(places.id(slot).expect("it was just listed"))
    }

    pub fn find(&self, key: u64) -> Option<PeerId> {
        let slot =
            self.by_key.find(self.hasher.hash_one(key), |&slot| self.places.key(slot) == key);
        self.places.id(*slot?)
    }

    pub fn ids(&self) -> Vec<PeerId> {
        (0..self.places.0.len() * CHUNK).filter_map(|slot| self.places.id(slot as u32)).collect()
    }

    fn place(&mut self, id: PeerId) -> Option<&mut Option<Listing>> {
        (self.places.id(id.slot())? == id).then(|| self.places.place(id.slot()))
    }

    pub fn get(&mut self, id: PeerId) -> Result<&mut Listing> {
        self.place(id).and_then(Option::as_mut).ok_or_else(|| unknown(id))
    }

    /// Keeps what is left of a lost peer until it is removed.
    pub fn depart(&mut self, id: PeerId, mut departure: Departure) -> Result<&mut Listing> {
        let is_orderly = departure.parting.error.is_none();
        self.get(id)?.choice.take_if(|_| is_orderly);
        if is_orderly {
            let (new, hash) =
                (&departure.parting, |it: &Arc<Parting>| self.hasher.hash_one(it.key()));
            let shared = self.partings.entry(hash(new), |it| it.key() == new.key(), hash);
            departure.parting = shared.or_insert_with(|| new.clone()).get().clone();
        }
        let listing = self.get(id)?;
        listing.departure = Some(departure);
        Ok(listing)
    }

    pub fn remove(&mut self, id: PeerId) -> Result<Listing> {
        let listing = self.place(id).and_then(Option::take).ok_or_else(|| unknown(id))?;
        let hash = self.hasher.hash_one(listing.address.key);
        let _ = self.by_key.find_entry(hash, |&slot| slot == id.slot()).map(|it| it.remove());
        if let Some(Departure { parting, .. }) = &listing.departure {
            let is_last =
                |it: &Arc<Parting>| Arc::ptr_eq(it, parting) && Arc::strong_count(it) == 2;
            let hash = self.hasher.hash_one(parting.key());
            let _ = self.partings.find_entry(hash, is_last).map(|it| it.remove());
        }
        self.free.push(id.slot());
        Ok(listing)
    }
}

fn unknown(id: PeerId) -> Error {
    Error::invalid(format!("{id} was removed, or belongs to another endpoint"))
}
