//! The error counters of the PortCounters attribute.

use std::{fmt, str::FromStr};

use crate::{
    Error, Result,
    fabric::mad::{Data, bits},
    units::not_allowed,
};

/// One value for each [`Counter`].
pub(super) type Counts = [u64; COUNT];

pub(super) const COUNT: usize = Counter::ALL.len();

struct Field {
    name: &'static str,
    /// Its name in older threshold files.
    old_name: &'static str,
    offset: usize,
    width: usize,
    default_threshold: u64,
    meaning: &'static str,
}

/// Declares each counter once.
macro_rules! counters {
    ($($name:ident $old:literal, $offset:literal + $width:literal, $limit:literal, $meaning:literal;)*) => {
        /// An error counter of a port, named as by `perfquery`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum Counter {
            $(#[doc = concat!("Counts ", $meaning, ".")] $name,)*
        }

        impl Counter {
            /// Every counter.
            pub const ALL: &[Self] = &[$(Self::$name),*];
        }

        const FIELDS: [Field; COUNT] = [$(Field {
            name: stringify!($name),
            old_name: $old,
            offset: $offset,
            width: $width,
            default_threshold: $limit,
            meaning: $meaning,
        }),*];
    };
}

counters! {
    SymbolErrorCounter "SymbolErrors", 32 + 16, 10,
        "bit errors on the wire: reseat, clean or replace the cable";
    LinkErrorRecoveryCounter "LinkRecovers", 48 + 8, 10,
        "times that the link trained again after errors: suspect the cable";
    LinkDownedCounter "LinkDowned", 56 + 8, 10,
        "times that the link went down: a reboot, or a failing cable or port";
    PortRcvErrors "RcvErrors", 64 + 16, 10,
        "packets damaged on this link: suspect the cable";
    PortRcvRemotePhysicalErrors "RcvRemotePhysErrors", 80 + 16, 100,
        "packets damaged on an earlier link: look upstream";
    PortRcvSwitchRelayErrors "RcvSwRelayErrors", 96 + 16, 100,
        "packets that the switch had no route for: check the routes";
    PortXmitDiscards "XmtDiscards", 112 + 16, 100,
        "packets dropped because the port was down or stalled, or its MTU too small";
    PortXmitConstraintErrors "XmtConstraintErrors", 128 + 8, 100,
        "outgoing packets stopped by partition enforcement: check the P_Keys";
    PortRcvConstraintErrors "RcvConstraintErrors", 136 + 8, 100,
        "incoming packets stopped by partition enforcement: check the P_Keys";
    LocalLinkIntegrityErrors "LinkIntegrityErrors", 152 + 4, 10,
        "bursts of physical errors: suspect the cable";
    ExcessiveBufferOverrunErrors "ExcBufOverrunErrors", 156 + 4, 10,
        "runs of receive-buffer overruns: the two ends disagree on flow control";
    QP1Dropped "QP1Dropped", 160 + 16, 0,
        "general management datagrams dropped for lack of buffers";
    VL15Dropped "VL15Dropped", 176 + 16, 100,
        "subnet-management packets dropped for lack of buffers";
    PortXmitWait "XmtWait", 320 + 32, 0,
        "ticks spent waiting for credit: congestion beyond this port, not damage";
}

impl Counter {
    /// The name, as `perfquery` prints it.
    pub fn name(self) -> &'static str {
        self.field().name
    }

    /// What it counts and what to suspect, in words for people.
    pub fn meaning(self) -> &'static str {
        self.field().meaning
    }

    /// The value at which it stops counting.
    pub(super) fn ceiling(self) -> u64 {
        (1 << self.field().width) - 1
    }

    pub(super) fn default_thresholds() -> Counts {
        FIELDS.map(|field| field.default_threshold)
    }

    pub(in crate::fabric) fn decode_all(data: &Data) -> Counts {
        FIELDS.map(|field| bits(data, field.offset, field.width))
    }

    fn field(self) -> &'static Field {
        &FIELDS[self as usize]
    }
}

impl FromStr for Counter {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_named = |counter: &Self| {
            [counter.name(), counter.field().old_name].iter().any(|n| n.eq_ignore_ascii_case(text))
        };
        Self::ALL.iter().copied().find(is_named).ok_or_else(|| {
            not_allowed(text, "error counter", &FIELDS.map(|field| field.name).join(", "))
        })
    }
}

impl fmt::Display for Counter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
