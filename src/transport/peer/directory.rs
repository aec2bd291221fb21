//! The peers that an endpoint knows. It is all that a peer costs before its first use, and after
//! its end.

use std::{collections::HashMap, fmt, sync::Arc};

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
    pub choice: Option<Box<Choice>>,
    pub departure: Option<Departure>,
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
    /// `None` if it closed in good order.
    pub error: Option<Error>,
    pub gate: Option<Arc<GateDecision>>,
    /// Messages to it may not have arrived.
    pub is_short: bool,
    /// The program has been given its error.
    pub is_reported: bool,
    pub rail: u8,
    has_process: bool,
    /// Most fit without an allocation, which would pin the heap around it.
    packed: SmallVec<[u8; 36]>,
}

impl Departure {
    pub fn new(rail: usize, counters: &Counters, process: Option<Process>) -> Self {
        let mut packed = Vec::new();
        process.inspect(|process| process.encode(&mut packed));
        counters.pack(&mut packed);
        Self {
            error: None,
            gate: None,
            is_short: false,
            is_reported: false,
            rail: rail as u8,
            has_process: process.is_some(),
            packed: packed[..].into(),
        }
    }

    pub fn unpack(&self) -> (Counters, Option<Process>) {
        let reader = &mut Reader(&self.packed);
        let process = self.has_process.then(|| Process::decode(reader)).flatten();
        (Counters::unpack(reader), process)
    }
}

/// Listings that are allocated at once. One vector of all would leave each of its old selves behind.
const CHUNK: usize = 32;

/// A listing, with the generation of its id.
type Place = Option<(u32, Listing)>;

pub struct Directory {
    /// By slot.
    chunks: Vec<Box<[Place]>>,
    free: Vec<u32>,
    next_generation: u32,
    by_key: HashMap<u64, u32>,
}

impl Directory {
    /// `salt` differs between endpoints, so that they refuse each other's ids.
    pub fn new(salt: u32) -> Self {
        Self { chunks: Vec::new(), free: Vec::new(), next_generation: salt, by_key: HashMap::new() }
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
        if self.by_key.len() == MAX_PEERS {
            let message = format!("an endpoint has at most {MAX_PEERS} peers; remove some");
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        let slot = self.free.pop().unwrap_or(self.by_key.len() as u32);
        if slot as usize == self.chunks.len() * CHUNK {
            self.chunks.push((0..CHUNK).map(|_| None).collect());
        }
        let listing = Listing {
            address,
            retry: None,
            is_known: false,
            is_over: false,
            choice: None,
            departure: None,
        };
        let generation = self.next_generation;
        self.next_generation = generation.wrapping_add(1);
        self.chunks[slot as usize / CHUNK][slot as usize % CHUNK] = Some((generation, listing));
        self.by_key.insert(address.key, slot);
        Ok(id(generation, slot))
    }

    fn id_of(&self, slot: u32) -> Option<PeerId> {
        let (generation, _) =
            self.chunks.get(slot as usize / CHUNK)?[slot as usize % CHUNK].as_ref()?;
        Some(id(*generation, slot))
    }

    pub fn find(&self, key: u64) -> Option<PeerId> {
        self.id_of(*self.by_key.get(&key)?)
    }

    pub fn ids(&self) -> Vec<PeerId> {
        (0..self.chunks.len() * CHUNK).filter_map(|slot| self.id_of(slot as u32)).collect()
    }

    fn place(&mut self, id: PeerId) -> Option<&mut Place> {
        (self.id_of(id.slot())? == id)
            .then(|| &mut self.chunks[id.index() / CHUNK][id.index() % CHUNK])
    }

    pub fn get(&mut self, id: PeerId) -> Result<&mut Listing> {
        self.place(id).and_then(Option::as_mut).map(|it| &mut it.1).ok_or_else(|| unknown(id))
    }

    pub fn remove(&mut self, id: PeerId) -> Result<Listing> {
        let (_, listing) = self.place(id).and_then(Option::take).ok_or_else(|| unknown(id))?;
        self.by_key.remove(&listing.address.key);
        self.free.push(id.slot());
        Ok(listing)
    }
}

fn id(generation: u32, slot: u32) -> PeerId {
    PeerId::from_bits(u64::from(generation) << 32 | u64::from(slot))
}

fn unknown(id: PeerId) -> Error {
    Error::invalid(format!("{id} was removed, or belongs to another endpoint"))
}
