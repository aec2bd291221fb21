//! Connecting RC queue pairs by IP address and port, through rdma_cm.
//!
//! It is the only way onto iWARP, and it talks to any program that uses librdmacm. The address
//! decides the adapter, so each side learns the device's name first, then builds a queue pair
//! there, posts its first receives, and hands the queue pair over.
//!
//! ```no_run
//! use eagerlink::verbs::{Device, Inline, Rc, Request, cm::Route};
//! use std::time::Duration;
//!
//! let timeout = Duration::from_secs(5);
//! let route = Route::resolve("192.0.2.1:7174", timeout)?;
//! let device = Device::open(route.device_name())?;
//! let mut cq = device.completion_queue(128)?;
//! let queue_pair = device.queue_pair::<Rc>().build(&cq)?;
//!
//! let mut connection = route.connect(queue_pair, b"version 1", timeout)?;
//! connection.queue_pair_mut().post(Request::send(Inline(b"hello")))?;
//! cq.wait(timeout)?.result()?;
//! # Ok::<(), eagerlink::Error>(())
//! ```
//!
//! The queue pair keeps the retry settings that it was built with, and they govern its own sends,
//! as everywhere in this crate. Its MTU, partition, service level and traffic class come from the
//! route.

mod connection;
mod handshake;
mod listener;
mod route;

pub use connection::Connection;
pub use listener::{ConnectRequest, Listener};
pub use route::{ConnectError, Route};

use std::{
    io,
    net::{SocketAddr, ToSocketAddrs},
};

use crate::{Error, ErrorKind, Result, provider::ibverbs::cm::CmId};

/// The first success of `attempt` among the addresses of a name, or else the last failure.
fn on_any_address<T>(
    addresses: impl ToSocketAddrs,
    mut attempt: impl FnMut(SocketAddr) -> Result<T>,
) -> Result<T> {
    let addresses = addresses.to_socket_addrs().map_err(|cause| {
        let malformed = cause.kind() == io::ErrorKind::InvalidInput;
        let kind = if malformed { ErrorKind::InvalidInput } else { ErrorKind::Unavailable };
        Error::new(kind, format!("cannot look up the address: {cause}; write HOST:PORT"))
    })?;
    let mut result = Err(Error::invalid("no address was given"));
    for address in addresses {
        result = attempt(address);
        if result.is_ok() {
            break;
        }
    }
    result
}

/// The port that an identifier is bound to, as [`Device::name`](super::Device::name) gives it.
fn device_name(id: &CmId) -> Result<String> {
    match id.adapter() {
        Some((adapter, 1)) => Ok(adapter),
        Some((adapter, port)) => Ok(format!("{adapter}:{port}")),
        None => Err(Error::new(ErrorKind::Unavailable, "rdma_cm chose no adapter")),
    }
}
