//! Kernel-bypass RDMA transport: safe verbs, tagged messages and fabric diagnostics.

mod error;

pub mod exchange;

pub mod fabric;

pub mod link;

pub mod params;

#[allow(dead_code, unused_imports)]
mod provider;

pub mod sim;

mod sys;

mod transport;

pub mod units;

#[allow(dead_code, unused_imports)]
pub mod verbs;

pub use error::{Error, ErrorKind, Result};
pub use transport::{
    Address, Buffer, Claim, Completion, Config, Counters, Endpoint, Envelope, Match, Path, PeerId,
    PeerInfo, Registration, RemoteWindow, Request, SharedEndpoint, Status, Traffic, Transport,
    Window,
};
