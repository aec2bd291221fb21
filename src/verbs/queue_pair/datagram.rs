//! The way to another UD queue pair, or back to the sender of a datagram.

use super::{Destination, QpAddress, QueuePair, Ud};
use crate::{
    Error, Result,
    units::Gid,
    verbs::{Completion, PortAddress, raw::Path},
};

impl<S> QueuePair<Ud, S> {
    /// The way to `peer`, with this queue pair's service level, traffic class and hop limit.
    #[doc(alias = "ibv_create_ah")]
    pub fn destination(&self, peer: &QpAddress) -> Result<Destination> {
        self.resolve(self.options.path(self.device(), &peer.port), peer.number, peer.qkey)
    }

    /// The way back to the sender of a datagram that arrived on this device, also by multicast. A
    /// completion does not tell the sender's Q_Key, so this queue pair's is used.
    #[doc(alias = "ibv_create_ah_from_wc")]
    pub fn reply_to(&self, received: &Completion) -> Result<Destination> {
        let (header, sender) = received.header.zip(received.source_port()).ok_or_else(|| {
            Error::invalid("cannot reply: the completion is not that of a received datagram")
        })?;
        let device = self.device();
        let mut path = match received.multicast_group() {
            // The header names no GID of ours to answer from.
            Some(_) => {
                let path = self.options.path(device, &sender);
                Path { service_level: received.wc.sl, ..device.with_source_for(path)? }
            }
            None => device.domain().reply_path(device.port_number(), &received.wc, &header.0)?,
        };
        // libibverbs gives what the routers left of the sender's limit, which may not reach back.
        if let Some(route) = &mut path.global {
            route.hop_limit = u8::MAX;
        }
        self.resolve(self.options.mark(path), received.wc.src_qp, self.options.qkey)
    }

    pub(super) fn resolve(&self, path: Path, queue_pair: u32, qkey: u32) -> Result<Destination> {
        let handle = self.device().domain().clone().create_ah(&path)?;
        handle.prepare(queue_pair)?;
        Ok(Destination {
            raw_handle: handle.raw().expose_provenance(),
            handle,
            domain: self.device().domain_id(),
            queue_pair,
            qkey,
            port: PortAddress::new(path.lid, path.global.map_or_else(Gid::default, |it| it.gid)),
        })
    }
}
