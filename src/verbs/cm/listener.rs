//! The side that listens.

use std::{
    fmt, io,
    net::{SocketAddr, ToSocketAddrs},
    os::fd::{AsFd, BorrowedFd},
    time::{Duration, Instant},
};

use super::{
    Connection,
    handshake::{Handshake, check_private_data, room},
};
use crate::{
    Error, ErrorKind, Result,
    provider::ibverbs::cm::{CmEvent, CmId, Offer},
    verbs::{Init, QueuePair, Rc},
};

/// The kernel's own cap on requests that wait to be taken.
const BACKLOG: i32 = 1024;

/// Takes requests for connections. Its descriptor is readable while one waits.
///
/// ```no_run
/// use eagerlink::verbs::{Device, Rc, cm::Listener};
/// use std::time::Duration;
///
/// let mut listener = Listener::bind("192.0.2.1:7174")?;
/// let request = listener.next_request(Duration::MAX)?;
/// if !request.private_data().starts_with(b"version 1") {
///     return request.reject(b"wrong version");
/// }
/// let device = Device::open(request.device_name())?;
/// let mut cq = device.completion_queue(128)?;
/// let mut queue_pair = device.queue_pair::<Rc>().build(&cq)?;
/// queue_pair.receive(0, device.buffer(4096)?)?;
///
/// let connection = request.accept(queue_pair, b"", Duration::from_secs(5))?;
/// println!("{} bytes from {}", cq.wait(Duration::MAX)?.byte_len(), connection.peer_addr());
/// # Ok::<(), eagerlink::Error>(())
/// ```
pub struct Listener {
    id: CmId,
}

impl Listener {
    /// Listens on an adapter's address, or on all adapters with `0.0.0.0` or `[::]`. Port 0 takes a
    /// free one. The ports are not TCP's, except on iWARP.
    pub fn bind(address: impl ToSocketAddrs) -> Result<Self> {
        super::on_any_address(address, |address| {
            let mut id = CmId::new()?;
            id.listen(address, BACKLOG).map_err(|cause| cannot_listen(address, cause))?;
            Ok(Self { id })
        })
    }

    /// The address and the port that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.id.addresses().0
    }

    /// Waits for a peer to ask. A `timeout` of zero only looks.
    ///
    /// # Errors
    /// [`TimedOut`](ErrorKind::TimedOut) if none does. The listener stays usable.
    pub fn next_request(&mut self, timeout: Duration) -> Result<ConnectRequest> {
        let (address, deadline) = (self.local_addr(), Instant::now().checked_add(timeout));
        loop {
            match self.id.wait(deadline)? {
                Some(CmEvent::Request(id, offer)) => {
                    return Ok(ConnectRequest { device_name: super::device_name(&id)?, id, offer });
                }
                Some(CmEvent::Failed(cause)) => return Err(cannot_listen(address, cause)),
                Some(_) => {}
                None => {
                    let message = format!("nobody connected to {address} within {timeout:?}");
                    return Err(Error::new(ErrorKind::TimedOut, message));
                }
            }
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.id.fd()
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Listener({})", self.local_addr())
    }
}

fn cannot_listen(address: SocketAddr, cause: io::Error) -> Error {
    let advice = match cause.raw_os_error() {
        Some(libc::EADDRINUSE | libc::EACCES) => "choose another port",
        Some(libc::ENODEV | libc::EADDRNOTAVAIL) => {
            "use the address of an adapter's interface, which `rdma link` names"
        }
        _ => return Error::os(format_args!("listen on {address}"), cause),
    };
    Error::new(ErrorKind::Unavailable, format!("cannot listen on {address}: {cause}; {advice}"))
}

/// A peer that waits for an answer. Dropping it refuses the peer.
pub struct ConnectRequest {
    id: CmId,
    offer: Offer,
    device_name: String,
}

impl ConnectRequest {
    /// The device to build the queue pair on, for [`Device::open`](crate::verbs::Device::open).
    pub fn device_name(&self) -> &str {
        &self.device_name
    }

    /// Who asks.
    pub fn peer_addr(&self) -> SocketAddr {
        self.id.addresses().1
    }

    /// What the peer sent along, which may be padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.offer.private_data
    }

    /// Accepts, with up to 196 bytes of `private_data`, and waits until the peer has confirmed.
    /// Post receives first: the peer may send at once.
    ///
    /// # Errors
    /// If the peer has given up, or does not confirm within `timeout`. The queue pair is then
    /// dropped, and its receives come back through its completion queue.
    pub fn accept(
        self,
        queue_pair: QueuePair<Rc, Init>,
        private_data: &[u8],
        timeout: Duration,
    ) -> Result<Connection> {
        let mut handshake = Handshake::new(self.id, queue_pair, "accept", timeout)?;
        handshake.limit_reads_to(&self.offer);
        let proposal = handshake.proposal(private_data, room::REPLY)?;
        // A peer that has given up meanwhile leaves nothing to ask the path of.
        if let Some(event) = handshake.id.wait(Some(Instant::now()))? {
            return Err(handshake.ended_by(event));
        }
        handshake.make_ready()?;
        handshake.id.accept(&proposal).map_err(|cause| handshake.failure(cause))?;
        match handshake.next_event()? {
            CmEvent::Established(_) => Ok(handshake.finish(self.offer.private_data)),
            other => Err(handshake.ended_by(other)),
        }
    }

    /// Refuses, with up to 148 bytes of `private_data`. More is an error, and refuses without them.
    pub fn reject(mut self, private_data: &[u8]) -> Result<()> {
        let action = format!("reject {} on {}", self.peer_addr(), self.device_name);
        check_private_data(&action, private_data, room::REJECT)?;
        self.id.reject(private_data).map_err(|cause| Error::os(action, cause))
    }
}

impl fmt::Debug for ConnectRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ConnectRequest(from {} on {})", self.peer_addr(), self.device_name)
    }
}
