//! What libfabric calls an address: an endpoint's own, or a host and TCP port that hands one out.
//!
//! An endpoint's address holds a random key and exists only once it is open. So a program that names
//! a node and a service gets a place, where the endpoint that was opened with it answers callers.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use eagerlink::{
    Address, Error, ErrorKind,
    exchange::{self, Listener},
};

pub type Bytes = [u8; Address::ENCODED_LEN];

/// Starts a place, and no endpoint's address, whose first byte is a small version number.
const PLACE: &[u8; 4] = b"\xfftcp";
const GREETING: &[u8] = b"libfabric address";
/// The other program may still be starting.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);
/// How soon the thread that answers notices that its endpoint has closed.
const ANSWER_ROUND: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
pub enum Name {
    Endpoint(Address),
    Place(SocketAddr),
}

impl Name {
    /// The source of a program that names none. Nothing listens on port 0.
    pub const ANYWHERE: Self = Self::Place(SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0));

    /// Without a node, a source is every interface and a destination is this host.
    pub fn place(node: Option<&str>, service: Option<&str>, is_source: bool) -> Option<Self> {
        let node = node.unwrap_or(if is_source { "0.0.0.0" } else { "127.0.0.1" });
        let port = service.map_or(Ok(0), str::parse).ok()?;
        // Both ends must pick the same one of a host's addresses.
        (node, port).to_socket_addrs().ok()?.min_by_key(SocketAddr::is_ipv6).map(Self::Place)
    }

    pub fn from_bytes(bytes: &Bytes) -> eagerlink::Result<Self> {
        let place = bytes.strip_prefix(PLACE).and_then(|rest| {
            let (&port, rest) = rest.split_first_chunk()?;
            let host = Ipv6Addr::from(*rest.first_chunk::<16>()?).to_canonical();
            Some(Self::Place(SocketAddr::new(host, u16::from_be_bytes(port))))
        });
        place.map_or_else(|| Address::from_bytes(bytes).map(Self::Endpoint), Ok)
    }

    pub fn to_bytes(self) -> Bytes {
        let place = match self {
            Self::Endpoint(address) => return address.to_bytes(),
            Self::Place(place) => place,
        };
        let host = match place.ip() {
            IpAddr::V4(host) => host.to_ipv6_mapped(),
            IpAddr::V6(host) => host,
        };
        let (text, mut bytes) =
            ([&PLACE[..], &place.port().to_be_bytes(), &host.octets()].concat(), [0; _]);
        bytes[..text.len()].copy_from_slice(&text);
        bytes
    }

    /// The endpoint that it names. For a place this asks, and waits.
    pub fn resolve(self) -> eagerlink::Result<Address> {
        match self {
            Self::Endpoint(address) => Ok(address),
            Self::Place(place) => {
                let (answer, _) = exchange::connect(&place.to_string(), GREETING, LOOKUP_TIMEOUT)?;
                Address::from_bytes(&answer)
            }
        }
    }
}

/// Leaves out an address's key.
impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Endpoint(address) => write!(f, "{address:?}"),
            Self::Place(place) => write!(f, "{place}"),
        }
    }
}

/// Gives an endpoint's address to whoever asks at a place, until it is dropped.
pub struct Publication {
    is_over: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
    process: u32,
}

impl Publication {
    pub fn start(place: SocketAddr, address: Address) -> eagerlink::Result<Self> {
        let (mut listener, is_over) = (Listener::bind(&place.to_string())?, Arc::default());
        let should_stop: Arc<AtomicBool> = Arc::clone(&is_over);
        let check = |_, greeting: &[u8]| match greeting {
            GREETING => Ok(()),
            _ => Err(Error::new(ErrorKind::Rejected, "it is no libfabric program")),
        };
        let answer = move || {
            while !should_stop.load(Ordering::Relaxed) {
                match listener.accept(ANSWER_ROUND, check) {
                    // A caller that has gone reports that itself.
                    Ok(((), caller)) => drop(caller.answer(&address.to_bytes())),
                    Err(error) if error.kind() == ErrorKind::TimedOut => {}
                    Err(_) => thread::sleep(ANSWER_ROUND),
                }
            }
        };
        let thread = thread::Builder::new().name("eagerlink-name".into()).spawn(answer);
        let thread = thread.map_err(|cause| {
            Error::new(ErrorKind::Exhausted, format!("cannot start to answer on {place}: {cause}"))
        })?;
        Ok(Self { is_over, thread: Some(thread), process: std::process::id() })
    }
}

impl Drop for Publication {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::Relaxed);
        // A forked child has no such thread.
        match self.thread.take() {
            Some(thread) if self.process == std::process::id() => drop(thread.join()),
            inherited => std::mem::forget(inherited),
        }
    }
}
