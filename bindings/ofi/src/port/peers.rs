//! Between libfabric's addresses and the transport's peers, each found at first use.

use std::collections::BTreeSet;

use eagerlink::{Endpoint, Match, PeerId};

use super::table::Table;
use crate::{
    errno::{Errno, Result},
    resources::Resources,
    sys::*,
};

#[derive(Default)]
pub struct Peers {
    /// The address vector that the endpoint is bound to.
    pub vector: Option<usize>,
    by_address: Table<PeerId>,
    /// By the peer's index, which a later peer may get.
    addresses: Table<(PeerId, fi_addr_t)>,
    /// Those whose addresses were removed, and the one that was looked at last.
    forgotten: BTreeSet<PeerId>,
    swept: Option<PeerId>,
}

impl Peers {
    #[inline(always)]
    pub fn peer(
        &mut self,
        address: fi_addr_t,
        endpoint: &mut Endpoint,
        resources: &Resources,
    ) -> Result<PeerId> {
        match self.by_address.get(address as usize) {
            Some(&peer) => Ok(peer),
            None => self.add(address, endpoint, resources),
        }
    }

    #[cold]
    #[inline(never)]
    fn add(
        &mut self,
        address: fi_addr_t,
        endpoint: &mut Endpoint,
        resources: &Resources,
    ) -> Result<PeerId> {
        let vector = &resources.vectors[self.vector.ok_or(Errno(FI_ENOAV))?];
        let peer = endpoint.add_peer(vector.get(address)?)?;
        self.name(address, peer);
        Ok(peer)
    }

    fn name(&mut self, address: fi_addr_t, peer: PeerId) {
        self.by_address.set(address as usize, peer);
        self.forgotten.remove(&peer);
    }

    /// `None` for a peer that the address vector lacks.
    #[inline(never)]
    pub fn address(
        &mut self,
        peer: PeerId,
        endpoint: &Endpoint,
        resources: &Resources,
    ) -> Option<fi_addr_t> {
        let known = self.addresses.get(peer.index()).filter(|known| known.0 == peer);
        known.map(|known| known.1).or_else(|| {
            let vector = &resources.vectors[self.vector?];
            let address = vector.index_of(&endpoint.peer_info(peer).ok()?.address)?;
            self.addresses.set(peer.index(), (peer, address));
            // So that `forget` finds the entry.
            self.name(address, peer);
            Some(address)
        })
    }

    /// The connection stays until either end closes, since Open MPI removes addresses while its
    /// last messages may still be under way.
    pub fn forget(&mut self, address: fi_addr_t, endpoint: &mut Endpoint) {
        let Some(peer) = self.by_address.take(address as usize) else { return };
        self.addresses.take(peer.index());
        self.forgotten.insert(peer);
        self.remove_if_lost(peer, endpoint);
        // Two for each that joins them, so that those which are lost later do not pile up.
        for _ in 0..2 {
            let next =
                self.swept.and_then(|it| self.forgotten.range(it..).find(|&&next| next != it));
            self.swept = next.or(self.forgotten.first()).copied();
            self.swept.into_iter().for_each(|peer| self.remove_if_lost(peer, endpoint));
        }
    }

    /// Frees its record, and lets its address connect anew. One with messages to receive stays.
    fn remove_if_lost(&mut self, peer: PeerId, endpoint: &mut Endpoint) {
        let is_in_use = endpoint.peer_info(peer).is_ok_and(|info| info.failure.is_none());
        if !is_in_use && endpoint.probe(Match::peer(peer)).is_err() {
            self.forgotten.remove(&peer);
            let _ = endpoint.remove_peer(peer);
        }
    }
}
