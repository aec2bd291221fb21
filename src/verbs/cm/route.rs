//! The side that connects.

use std::{
    fmt, io,
    net::{IpAddr, SocketAddr, ToSocketAddrs},
    time::{Duration, Instant},
};

use super::{
    Connection,
    handshake::{Handshake, room},
};
use crate::{
    Error, ErrorKind, Result,
    provider::ibverbs::cm::{CmEvent, CmId},
    verbs::{Init, QueuePair, Rc},
};

/// Reasons in InfiniBand's reject message.
const NO_SUCH_SERVICE: i32 = 8;
const REFUSED_BY_PROGRAM: i32 = 28;

const FIRST_ATTEMPT: Duration = Duration::from_millis(100);
const LONGEST_ATTEMPT: Duration = Duration::from_secs(2);

/// The way to a peer's address, through one of this machine's adapters. See [the module](super).
pub struct Route {
    id: CmId,
    device_name: String,
}

impl Route {
    /// Finds the adapter and the path that lead to `peer`. Each address of a host name gets
    /// `timeout`. The peer's program is not contacted yet.
    ///
    /// # Errors
    /// [`Unavailable`](ErrorKind::Unavailable) without librdmacm, or if no adapter leads there.
    pub fn resolve(peer: impl ToSocketAddrs, timeout: Duration) -> Result<Self> {
        super::on_any_address(peer, |peer| Self::new(None, peer, timeout))
    }

    /// As [`resolve`](Self::resolve), through the adapter that has the address `source`.
    pub fn resolve_from(
        source: IpAddr,
        peer: impl ToSocketAddrs,
        timeout: Duration,
    ) -> Result<Self> {
        super::on_any_address(peer, |peer| Self::new(Some((source, 0).into()), peer, timeout))
    }

    /// The kernel can miss an ARP reply that comes at once, and then looks again only when its
    /// timeout ends. So it gets short timeouts, several times.
    fn new(source: Option<SocketAddr>, peer: SocketAddr, timeout: Duration) -> Result<Self> {
        let (start, mut patience) = (Instant::now(), FIRST_ATTEMPT);
        loop {
            match Self::attempt(source, peer, patience.min(timeout.saturating_sub(start.elapsed())))
            {
                Err(error) if error.kind() == ErrorKind::TimedOut && start.elapsed() < timeout => {
                    patience = (patience * 2).min(LONGEST_ATTEMPT);
                }
                result => return result,
            }
        }
    }

    fn attempt(source: Option<SocketAddr>, peer: SocketAddr, timeout: Duration) -> Result<Self> {
        let mut id = CmId::new()?;
        let failed = |cause| unresolved(source, peer, cause);
        // The kernel ends each step itself; this deadline is for one that never does.
        let resolved =
            |id: &mut CmId| match id.wait(Some(Instant::now() + timeout + LONGEST_ATTEMPT))? {
                Some(CmEvent::Resolved) => Ok(()),
                Some(CmEvent::Failed(cause)) => Err(failed(cause)),
                _ => Err(failed(io::Error::from_raw_os_error(libc::ETIMEDOUT))),
            };
        id.resolve_address(source, peer, timeout).map_err(failed)?;
        resolved(&mut id)?;
        id.resolve_route(timeout).map_err(failed)?;
        resolved(&mut id)?;
        Ok(Self { device_name: super::device_name(&id)?, id })
    }

    /// The device to build the queue pair on, for [`Device::open`](crate::verbs::Device::open).
    pub fn device_name(&self) -> &str {
        &self.device_name
    }

    /// This end's address.
    pub fn local_addr(&self) -> SocketAddr {
        self.id.addresses().0
    }

    /// The address that was resolved.
    pub fn peer_addr(&self) -> SocketAddr {
        self.id.addresses().1
    }

    /// Asks the peer for a connection, with up to 56 bytes of `private_data`, and waits for its
    /// answer. On iWARP this side must be the first to send.
    ///
    /// # Errors
    /// [`Rejected`](ErrorKind::Rejected) if the peer refuses or nothing listens, and
    /// [`TimedOut`](ErrorKind::TimedOut) after `timeout`. The queue pair is then dropped, and its
    /// receives come back through its completion queue.
    pub fn connect(
        self,
        queue_pair: QueuePair<Rc, Init>,
        private_data: &[u8],
        timeout: Duration,
    ) -> Result<Connection, ConnectError> {
        let mut handshake = Handshake::new(self.id, queue_pair, "connect to", timeout)?;
        let proposal = handshake.proposal(private_data, room::REQUEST)?;
        handshake.id.connect(&proposal).map_err(|cause| handshake.failure(cause))?;
        let answer = match handshake.next_event() {
            Ok(answer) => answer,
            Err(error) => {
                handshake.abandon();
                return Err(error.into());
            }
        };
        match answer {
            CmEvent::Response(offer) => {
                handshake.limit_reads_to(&offer);
                handshake.make_ready()?;
                handshake.id.establish().map_err(|cause| handshake.failure(cause))?;
                Ok(handshake.finish(offer.private_data))
            }
            // iWARP, whose drivers settle the read limits themselves.
            CmEvent::Established(offer) => Ok(handshake.finish(offer.private_data)),
            CmEvent::Rejected(reason, private_data) => {
                let error = handshake.error(ErrorKind::Rejected, &rejection(reason));
                Err(ConnectError { error, private_data })
            }
            other => Err(handshake.ended_by(other).into()),
        }
    }
}

impl fmt::Debug for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Route(to {} through {})", self.peer_addr(), self.device_name)
    }
}

fn unresolved(source: Option<SocketAddr>, peer: SocketAddr, cause: io::Error) -> Error {
    let from = source.map(|source| format!(" from {}", source.ip())).unwrap_or_default();
    let action = format!("find a route{from} to {peer}");
    let (kind, advice) = match cause.raw_os_error() {
        Some(libc::ETIMEDOUT) => (ErrorKind::TimedOut, "check that the address answers `ping`"),
        Some(libc::ENODEV | libc::ENETUNREACH | libc::EHOSTUNREACH | libc::EADDRNOTAVAIL) => (
            ErrorKind::Unavailable,
            "it must be reached through an adapter's interface: compare `ip route get` with `rdma link`",
        ),
        Some(libc::EINVAL) => (ErrorKind::InvalidInput, "both addresses must be of one IP version"),
        _ => return Error::os(action, cause),
    };
    Error::new(kind, format!("cannot {action}: {cause}; {advice}"))
}

fn rejection(reason: i32) -> String {
    match reason {
        NO_SUCH_SERVICE => "nothing listens there".into(),
        REFUSED_BY_PROGRAM => "the peer refused".into(),
        ..=0 => "the peer refused, or nothing listens there".into(),
        _ => format!("the peer's connection manager refused, with reason {reason}"),
    }
}

/// A failed [`Route::connect`]. `?` turns it into an [`Error`].
#[derive(Clone, Debug)]
pub struct ConnectError {
    error: Error,
    private_data: Vec<u8>,
}

impl ConnectError {
    /// What failed.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// What the peer sent with its refusal, which may be padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }
}

impl fmt::Display for ConnectError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl std::error::Error for ConnectError {}

impl From<Error> for ConnectError {
    fn from(error: Error) -> Self {
        Self { error, private_data: Vec::new() }
    }
}

impl From<ConnectError> for Error {
    fn from(failure: ConnectError) -> Self {
        failure.error
    }
}
