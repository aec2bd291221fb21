//! Where datagrams go: other queue pairs, and the sender of one that arrived.

use std::{fmt, sync::Arc};

use super::{QpAddress, QueuePair, Ud};
use crate::{
    Error, Result,
    units::Gid,
    verbs::{
        Completion, PortAddress,
        device::DomainId,
        raw::{AddressHandle, Path},
    },
};

/// An address handle, a queue-pair number and a Q_Key, for
/// [`Request::send_to`](crate::verbs::Request::send_to).
///
/// Making one can take a system call, so keep it. Any UD queue pair of the same
/// [`Device`](crate::verbs::Device) may use it, and it may be dropped while sends are in flight.
///
/// ```
/// use eagerlink::verbs::{Device, Inline, Request, Ud};
/// use std::time::Duration;
///
/// let device = Device::open("shm")?;
/// let mut cq = device.completion_queue(256)?;
/// let mut qp = device.queue_pair::<Ud>().build(&cq)?.activate()?;
/// qp.receive(0, device.buffer(5)?)?;
///
/// let itself = qp.destination(&qp.address())?;
/// qp.post(Request::send_to(Inline(b"hello"), &itself).unsignalled())?;
/// let received = cq.wait(Duration::from_secs(10))?;
/// assert_eq!(&received.buffer().unwrap()[..], b"hello");
/// assert_eq!(qp.reply_to(&received)?.qp_number(), qp.number());
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Clone)]
pub struct Destination {
    pub(in crate::verbs) handle: Arc<dyn AddressHandle>,
    pub(in crate::verbs) raw_handle: usize,
    pub(in crate::verbs) domain: DomainId,
    pub(in crate::verbs) queue_pair: u32,
    pub(in crate::verbs) qkey: u32,
    port: PortAddress,
}

impl Destination {
    /// The port or group that it leads to. The GID is zero on a path that goes by LID alone.
    pub fn port(&self) -> PortAddress {
        self.port
    }

    /// The number of the queue pair that it leads to.
    pub fn qp_number(&self) -> u32 {
        self.queue_pair
    }

    /// With another Q_Key.
    #[must_use]
    pub fn with_qkey(self, qkey: u32) -> Self {
        Self { qkey, ..self }
    }
}

impl fmt::Debug for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Destination(queue pair {:#x} at {})", self.queue_pair, self.port)
    }
}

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
