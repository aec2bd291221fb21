//! One announced message at its receiver: where its bytes go, and how far they have come.
#![allow(unsafe_code)]

use std::{ptr, sync::Arc};

use crate::{
    transport::{
        matching::{Body, Matching},
        memory::{Pinned, Registry},
        op::{OpId, Owner},
        peer::Peer,
        rail::Rail,
        wire::{Match, RemoteMemory, SEGMENT, Signal, Status, Terms, Way},
    },
    verbs::raw::{Access, RdmaTarget},
};

/// No lane has credits for more at once.
pub const LONGEST_PUSH: usize = 256 * SEGMENT;
/// The most that the processor reads in one turn.
const LONGEST_COPY: usize = 4 << 20;
/// The longest read of an adapter. Each ends in a completion, which shows that the transfer is alive.
const LONGEST_READ: usize = 16 << 20;
/// What is under way for a receive with a timeout, which must wait for it before it returns.
const TIMED_READ: usize = 256 << 10;
const TIMED_READS: usize = 4;

pub struct Fetch {
    pub status: Status,
    pub terms: Terms,
    pub source: Option<RemoteMemory>,
    pub stage: Stage,
    pub way: Option<Way>,
    /// The bytes that have come, those that reads were posted for, and those that are needed.
    pub moved: usize,
    pub requested: usize,
    pub wanted: usize,
    /// The receive, and what it asked for unless it was for a claim.
    pub receive: Option<(OpId, Option<Match>)>,
    /// Its place among the unexpected messages, which it keeps while its receive may time out.
    pub entry: Option<u32>,
    /// Covers the destination, and so is dropped before it.
    pub pinned: Option<Arc<Pinned>>,
    pub copy: Option<Vec<u8>>,
    /// Its sender wants it back, which holds if its receive lets go of it.
    pub is_recalled: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// Nothing is asked for.
    Announced,
    Ready,
    Pulling,
    /// With the local key.
    Reading(u32),
    /// Its receive has timed out, and waits for the reads that are posted.
    Pausing,
}

impl Fetch {
    /// Whether the sender may complete without hearing from us, so that no byte can be asked for again.
    pub fn comes_once(&self) -> bool {
        self.terms.has(Terms::COMMITS) || self.may_be_pushed()
    }

    /// Whether its bytes may come without a pull.
    pub fn may_be_pushed(&self) -> bool {
        (self.terms.has(Terms::BUFFERED) || self.terms.has(Terms::PUSHED))
            && self.status.len <= LONGEST_PUSH
    }

    /// Where the bytes go. It has room for `wanted` of them.
    pub fn destination(&mut self, matching: &Matching) -> *mut u8 {
        match (&mut self.copy, self.receive) {
            (Some(copy), _) => copy.as_mut_ptr(),
            (None, Some((id, _))) => matching.ops[id].memory().0,
            (None, None) => unreachable!("a message with nowhere to go is not fetched"),
        }
    }

    /// Makes a copy of ours the destination, if there is memory. No read may be under way.
    pub fn keep(&mut self, matching: &mut Matching, serial: u64) -> bool {
        let (len, Some(entry)) = (self.status.len, self.entry) else { return false };
        if self.copy.is_none() {
            let Some(mut copy) = matching.unexpected.buffer(len) else { return false };
            if self.moved != 0 {
                // SAFETY: that much of the destination is written, and the copy has room for it.
                unsafe {
                    ptr::copy_nonoverlapping(
                        self.destination(matching),
                        copy.as_mut_ptr(),
                        self.moved,
                    )
                };
            }
            (self.pinned, self.copy, self.wanted) = (None, Some(copy), len);
            matching.unexpected.replace(entry, Body::Announced { serial, kept: len });
        }
        true
    }

    pub fn pull(&mut self, peer: &mut Peer, serial: u64) {
        self.stage = Stage::Pulling;
        peer.signal(Signal::Pull { serial, from: self.moved as u64, to: self.wanted as u64 });
    }

    /// For a receive that must stay although it has timed out. Returns false.
    pub fn go_on(&mut self, peer: &mut Peer, serial: u64) -> bool {
        if self.stage == Stage::Pausing && self.requested <= self.moved {
            self.pull(peer, serial);
        }
        false
    }

    /// Returns false if the device cannot reach the destination, which is registered for this
    /// transfer only if it has at least `threshold` bytes.
    pub fn start_reading(
        &mut self,
        matching: &Matching,
        rail: &Rail,
        registry: &Registry,
        threshold: usize,
    ) -> bool {
        let (device, at) = (rail.device(), rail.port().rail);
        let (start, len) = (self.destination(matching), self.wanted);
        let lkey = device.domain().universal_lkey().or_else(|| {
            // A runtime's cache may still hold a registration of pages that the heap has since reused.
            let registered = registry.find(at, start, len).filter(|_| self.copy.is_none());
            self.pinned = registered.or_else(|| {
                let is_worth_it =
                    len >= threshold.max(1) && device.settings().register_threshold() != usize::MAX;
                let mut pinned = is_worth_it.then(|| Pinned::borrowed(start, len))?;
                // SAFETY: this is dropped before the destination is given back.
                unsafe { pinned.register(at, device, Access::LOCAL_WRITE.relaxed()) }.ok()?;
                Some(Arc::new(pinned))
            });
            Some(self.pinned.as_ref()?.region(at)?.lkey())
        });
        let lkey = lkey.filter(|_| self.moved < len || rail.port().is_mapped());
        lkey.inspect(|&lkey| self.stage = Stage::Reading(lkey)).is_some()
    }

    /// The source, length and local key of the read that can start now.
    pub fn next_read(&self, matching: &Matching, rail: &Rail) -> Option<(RdmaTarget, usize, u32)> {
        let (Stage::Reading(lkey), Some(RemoteMemory { addr, rkey })) = (self.stage, self.source)
        else {
            return None;
        };
        let offset = self.requested.max(self.moved);
        let is_timed =
            self.receive.is_some_and(|(id, _)| matching.ops[id].owner() == Owner::TimedCall);
        let longest = match is_timed {
            _ if rail.port().is_mapped() => LONGEST_COPY,
            _ if offset == self.wanted => return None,
            true if offset - self.moved >= TIMED_READS * TIMED_READ => return None,
            true => TIMED_READ,
            false => LONGEST_READ,
        };
        let len = (self.wanted - offset)
            .min(longest)
            .min(rail.device().port_attributes().max_message as usize);
        Some((RdmaTarget { remote_addr: addr.wrapping_add(offset as u64), rkey }, len, lkey))
    }
}
