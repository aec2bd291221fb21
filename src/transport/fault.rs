//! Why a peer is lost, and the error that explains it.

use std::{fmt::Write, io, time::Duration};

use super::{message::PeerId, send_queue::PostFailed, wire::Violation};
use crate::{
    Error, ErrorKind,
    units::Retry,
    verbs::{
        Device, PortAddress,
        raw::{LinkLayer, status},
    },
};

#[derive(Clone, Debug)]
pub(super) enum Fault {
    /// It closed in good order, having got this many of our messages.
    Closed {
        received: u64,
    },
    /// It gave up on us.
    Aborted,
    /// Its device is gone, which only `shm` can tell.
    Gone,
    Silent {
        timeout: Duration,
        cause: Option<Error>,
    },
    Completion {
        status: u32,
        vendor_error: u32,
    },
    Violation(Violation),
    Device(Error),
    /// A blocking call gave up while the device or the peer could still reach its buffer.
    Interrupted,
    /// This end closed or removed it.
    Dismissed,
}

impl From<PostFailed> for Fault {
    fn from(PostFailed(errno): PostFailed) -> Self {
        Self::Device(Error::os("post a request", io::Error::from_raw_os_error(errno)))
    }
}

impl From<Violation> for Fault {
    fn from(violation: Violation) -> Self {
        Self::Violation(violation)
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Device(error)
    }
}

/// The two ends of a lost connection.
pub(super) struct Ends<'a> {
    pub peer: PeerId,
    pub device: &'a Device,
    pub remote: PortAddress,
    pub retry: Retry,
    pub ever_heard: bool,
    pub has_ring: bool,
}

impl Fault {
    /// Whether `self` is the cause of `earlier`, which was only noticed first.
    pub fn explains(&self, earlier: &Self) -> bool {
        match earlier {
            Self::Completion { status: status::FLUSHED, .. } => true,
            Self::Dismissed => matches!(self, Self::Closed { .. }),
            Self::Completion { status: status::RETRY_EXCEEDED, .. } => {
                matches!(self, Self::Closed { .. } | Self::Aborted | Self::Gone)
            }
            _ => false,
        }
    }

    pub fn error(&self, ends: &Ends<'_>) -> Error {
        let Ends { peer, device, remote, retry, .. } = ends;
        let (kind, what) = match self {
            Self::Closed { .. } => (ErrorKind::PeerClosed, "closed its endpoint".to_owned()),
            Self::Dismissed => (ErrorKind::Cancelled, "was disconnected by this end".to_owned()),
            _ => (ErrorKind::PeerFailed, format!("failed: {}", self.cause(ends))),
        };
        let (name, local) = (device.name(), device.address());
        let mut message = format!("{peer} {what} (from {name} at {local} to {remote}; {retry})");
        if let Some(advice) = self.advice(ends) {
            let _ = write!(message, ". {advice}");
        }
        Error::new(kind, message)
    }

    fn cause(&self, ends: &Ends<'_>) -> String {
        let never = if ends.ever_heard { "" } else { ", and no packet of it ever arrived" };
        match self {
            Self::Aborted | Self::Closed { .. } | Self::Dismissed => {
                "it gave up the connection".into()
            }
            Self::Gone => "its process died, or its endpoint is gone".into(),
            Self::Silent { cause: Some(cause), .. } | Self::Device(cause) => cause.to_string(),
            Self::Silent { timeout, .. } => format!("it answered no probe for {timeout:?}{never}"),
            Self::Completion { status, vendor_error } => {
                format!("{}, vendor error {vendor_error:#x}{never}", status::describe(*status))
            }
            Self::Violation(what) => format!("it broke the protocol by sending {what}"),
            Self::Interrupted => {
                "a blocking call timed out in mid-transfer, so the connection was stopped".into()
            }
        }
    }

    fn advice(&self, ends: &Ends<'_>) -> Option<String> {
        let setting = match self {
            Self::Silent { cause: None, .. } => "peer_timeout",
            Self::Completion { status: status::RETRY_EXCEEDED, .. } => "retry_cnt or ack_timeout",
            Self::Completion { status: status::REMOTE_ACCESS, .. } => {
                return Some("Check that the peer still has the window or buffer".into());
            }
            Self::Completion { status: status::FLUSHED, .. } => {
                return Some("Check the local port with `eagerlink doctor`".into());
            }
            Self::Violation(_) if ends.has_ring => {
                return Some("A packet in the eager ring may be corrupt: if a params file vouches for this device, check it with `eagerlink lab order`".into());
            }
            Self::Aborted => return Some("Its own error for this end says why".into()),
            Self::Interrupted => {
                return Some("Allow more time, or use the non-blocking calls".into());
            }
            _ => return None,
        };
        let path = match ends.device.link_layer() {
            LinkLayer::InfiniBand => {
                let (from, to) = (ends.device.lid().get(), ends.remote.lid().get());
                format!(", look for a bad link with `eagerlink fabric trace {from} {to}`")
            }
            LinkLayer::Ethernet => {
                format!(", check that GID index {} can reach it", ends.device.gid_index())
            }
            // Reaching a peer's queues, ring or buffer on `shm` takes a descriptor for a moment.
            _ => " and that neither end is out of descriptors (`ulimit -n`)".to_owned(),
        };
        Some(format!("Check that it is running{path}, or raise {setting}"))
    }
}
