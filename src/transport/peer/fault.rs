//! Why a peer is lost, and the error that explains it.

use std::{fmt::Write, time::Duration};

use super::Process;
use crate::{
    Error, ErrorKind,
    transport::wire::{PeerId, Violation},
    units::Retry,
    verbs::{
        Device, PortAddress,
        raw::{LinkLayer, Wc, address_of, status},
    },
};

#[derive(Clone, Debug)]
pub enum Fault {
    /// It closed, having started `sent` messages to us and received `received` of ours.
    Closed {
        sent: u64,
        received: u64,
        /// It waits to hear how many of its own have arrived.
        asks: bool,
    },
    /// It closed, and this many of its messages never arrived.
    Short(u64),
    /// It gave up on us.
    Aborted,
    /// It lives, but no device that both ends have is allowed between them.
    Refused(Error),
    /// Its device is gone, which only `shm` can tell.
    Gone,
    Silent(Duration),
    Completion {
        status: u32,
        vendor_error: u32,
    },
    Violation(Violation),
    /// Something went wrong at this end.
    Local(Error),
    /// A blocking call unwound while the device or the peer could still reach its buffer.
    Interrupted,
    /// This end closed or removed it.
    Dismissed,
}

impl From<Violation> for Fault {
    fn from(violation: Violation) -> Self {
        Self::Violation(violation)
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Local(error)
    }
}

impl From<&Wc> for Fault {
    fn from(completion: &Wc) -> Self {
        Self::Completion { status: completion.status, vendor_error: completion.vendor_err }
    }
}

/// The two ends of a lost connection.
pub struct Ends<'a> {
    pub peer: PeerId,
    pub process: Option<Process>,
    pub device: &'a Device,
    pub local: PortAddress,
    pub remote: PortAddress,
    pub retry: Retry,
    pub ever_heard: bool,
    pub has_ring: bool,
}

impl Fault {
    #[cold]
    pub fn out_of_memory(len: usize) -> Self {
        let action = format_args!("keep a message of {len} bytes that no receive takes");
        Self::Local(Error::out_of_memory(action))
    }

    /// Whether `self` is the cause of `earlier`, which was only noticed first.
    pub fn explains(&self, earlier: &Self) -> bool {
        match earlier {
            Self::Completion { status: status::FLUSHED, .. } => true,
            Self::Dismissed | Self::Gone | Self::Aborted => matches!(self, Self::Closed { .. }),
            Self::Completion { status: status::RETRY_EXCEEDED, .. } => {
                matches!(self, Self::Closed { .. } | Self::Aborted | Self::Gone)
            }
            _ => false,
        }
    }

    /// Whether both ends meant it, so that no packet was cut off halfway.
    pub fn is_orderly(&self) -> bool {
        matches!(self, Self::Closed { .. } | Self::Dismissed)
    }

    /// Whether the packets that are left cannot be trusted.
    pub fn ends_reading(&self) -> bool {
        matches!(self, Self::Violation(_))
    }

    pub fn error(&self, ends: &Ends<'_>) -> Error {
        let Ends { peer, device, local, remote, retry, .. } = ends;
        let never = if ends.ever_heard { "" } else { ", and no packet of it ever arrived" };
        let failed = |why: &str| (ErrorKind::PeerFailed, format!("failed: {why}"));
        let (kind, what) = match self {
            Self::Closed { .. } => (ErrorKind::PeerClosed, "closed its endpoint".to_owned()),
            Self::Dismissed => (ErrorKind::Cancelled, "was disconnected by this end".to_owned()),
            Self::Local(cause) => {
                (ErrorKind::PeerFailed, format!("is cut off by a failure at this end: {cause}"))
            }
            Self::Interrupted => (
                ErrorKind::PeerFailed,
                "was cut off by this end, whose blocking call unwound in mid-transfer".to_owned(),
            ),
            Self::Short(missing) => {
                failed(&format!("it closed before {missing} of its messages had arrived"))
            }
            Self::Refused(cause) => failed(&cause.to_string()),
            Self::Aborted => failed("it gave up the connection"),
            Self::Gone => failed("its process or its endpoint is gone, without a goodbye"),
            Self::Silent(timeout) => {
                failed(&format!("it answered no probe for {timeout:?}{never}"))
            }
            Self::Completion { status, vendor_error } => failed(&format!(
                "{}, vendor error {vendor_error:#x}{never}",
                status::describe(*status)
            )),
            Self::Violation(what) => failed(&format!("it broke the protocol by sending {what}")),
        };
        let who = ends.process.map_or(String::new(), |process| format!("{process}; "));
        let name = device.name();
        let mut message =
            format!("{peer} {what} ({who}from {name} at {local} to {remote}; {retry})");
        if let Some(advice) = self.advice(ends) {
            let _ = write!(message, ". {advice}");
        }
        Error::new(kind, message).about_peer(*peer)
    }

    fn advice(&self, ends: &Ends<'_>) -> Option<String> {
        let setting = match self {
            Self::Silent(_) => "peer_timeout",
            Self::Completion { status: status::RETRY_EXCEEDED, .. } => "retry_cnt or ack_timeout",
            Self::Completion { status: status::FLUSHED, .. } => {
                return Some("Check the local port with `eagerlink doctor`".into());
            }
            Self::Violation(_) if ends.has_ring => {
                return Some("A packet in the eager ring may be corrupt: if a params file vouches for this device, check it with `eagerlink lab order`".into());
            }
            Self::Aborted | Self::Short(_) => {
                return Some("Its own error for this end says why".into());
            }
            _ => return None,
        };
        let path = match ends.device.link_layer() {
            LinkLayer::InfiniBand => {
                let (from, to) = (ends.local.lid().get(), ends.remote.lid().get());
                format!(", look for a bad link with `eagerlink fabric trace {from} {to}`")
            }
            LinkLayer::Ethernet => {
                format!(", check that {} can ping it", address_of(ends.local.gid()))
            }
            _ => String::new(),
        };
        Some(format!("Check that it is running{path}, or raise {setting}"))
    }
}
