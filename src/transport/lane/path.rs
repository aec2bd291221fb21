//! The ways that a message can take.

use std::fmt;

/// The way a message took.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Path {
    /// RDMA writes into the receiver's ring, one for each 8 KiB.
    EagerRdma,
    /// A send into a receive that was posted ahead.
    SendRecv,
    /// Announced first, and fetched by the receiver.
    Rendezvous,
    /// Reliable UD.
    Datagram,
    /// From an endpoint to itself.
    Loopback,
}

impl Path {
    /// Every path. A later release may add to the end.
    pub const ALL: &[Self] =
        &[Self::EagerRdma, Self::SendRecv, Self::Rendezvous, Self::Datagram, Self::Loopback];
}

/// `eager-rdma`, `send-recv`, `rendezvous`, `datagram` or `loopback`.
impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::EagerRdma => "eager-rdma",
            Self::SendRecv => "send-recv",
            Self::Rendezvous => "rendezvous",
            Self::Datagram => "datagram",
            Self::Loopback => "loopback",
        })
    }
}
