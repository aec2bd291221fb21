//! Between libfabric's addresses and the transport's peers, each found at first use.

use eagerlink::{Endpoint, PeerId};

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
    /// By the peer's index.
    addresses: Table<fi_addr_t>,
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
        self.by_address.set(address as usize, peer);
        Ok(peer)
    }

    /// `None` for a peer that the address vector lacks.
    #[inline(never)]
    pub fn address(
        &mut self,
        peer: PeerId,
        endpoint: &Endpoint,
        resources: &Resources,
    ) -> Option<fi_addr_t> {
        self.addresses.get(peer.index()).copied().or_else(|| {
            let vector = &resources.vectors[self.vector?];
            let address = vector.index_of(&endpoint.peer_info(peer).ok()?.address)?;
            self.addresses.set(peer.index(), address);
            // So that `forget` finds the entry.
            self.by_address.set(address as usize, peer);
            Some(address)
        })
    }

    /// The connection stays until either end closes, since Open MPI removes addresses while its
    /// last messages may still be under way.
    pub fn forget(&mut self, address: fi_addr_t) {
        if let Some(peer) = self.by_address.take(address as usize) {
            self.addresses.take(peer.index());
        }
    }
}
