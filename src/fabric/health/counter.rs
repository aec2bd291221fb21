//! The error counters of the PortCounters and PortCountersExtended attributes.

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
    /// Of its 64 bits in PortCountersExtended.
    extended_offset: usize,
    default_threshold: u64,
    meaning: &'static str,
}

/// Declares each counter once.
macro_rules! counters {
    ($($name:ident $old:literal, $offset:literal + $width:literal or $extended:literal,
        $limit:literal, $meaning:literal;)*) => {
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
            extended_offset: $extended,
            default_threshold: $limit,
            meaning: $meaning,
        }),*];
    };
}

counters! {
    SymbolErrorCounter "SymbolErrors", 32 + 16 or 576, 10,
        "bit errors on the wire: reseat, clean or replace the cable";
    LinkErrorRecoveryCounter "LinkRecovers", 48 + 8 or 640, 10,
        "times that the link trained again after errors: suspect the cable";
    LinkDownedCounter "LinkDowned", 56 + 8 or 704, 10,
        "times that the link went down: a reboot, or a failing cable or port";
    PortRcvErrors "RcvErrors", 64 + 16 or 768, 10,
        "packets damaged on this link: suspect the cable";
    PortRcvRemotePhysicalErrors "RcvRemotePhysErrors", 80 + 16 or 832, 100,
        "packets damaged on an earlier link: look upstream";
    PortRcvSwitchRelayErrors "RcvSwRelayErrors", 96 + 16 or 896, 100,
        "packets that the switch had no route for: check the routes";
    PortXmitDiscards "XmtDiscards", 112 + 16 or 960, 100,
        "packets dropped because the port was down or stalled, or its MTU too small";
    PortXmitConstraintErrors "XmtConstraintErrors", 128 + 8 or 1024, 100,
        "outgoing packets stopped by partition enforcement: check the P_Keys";
    PortRcvConstraintErrors "RcvConstraintErrors", 136 + 8 or 1088, 100,
        "incoming packets stopped by partition enforcement: check the P_Keys";
    LocalLinkIntegrityErrors "LinkIntegrityErrors", 152 + 4 or 1152, 10,
        "bursts of physical errors: suspect the cable";
    ExcessiveBufferOverrunErrors "ExcBufOverrunErrors", 156 + 4 or 1216, 10,
        "runs of receive-buffer overruns: the two ends disagree on flow control";
    QP1Dropped "QP1Dropped", 160 + 16 or 1408, 0,
        "general management datagrams dropped for lack of buffers";
    VL15Dropped "VL15Dropped", 176 + 16 or 1280, 100,
        "subnet-management packets dropped for lack of buffers";
    PortXmitWait "XmtWait", 320 + 32 or 1344, 0,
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

    /// The value at which it stops counting in PortCounters.
    pub(super) fn ceiling(self) -> u64 {
        (1 << self.field().width) - 1
    }

    pub(super) fn default_thresholds() -> Counts {
        FIELDS.map(|field| field.default_threshold)
    }

    pub(in crate::fabric) fn decode_all(data: &Data) -> Counts {
        FIELDS.map(|field| bits(data, field.offset, field.width))
    }

    pub(super) fn decode_extended(self, data: &Data) -> u64 {
        bits(data, self.field().extended_offset, 64)
    }

    fn field(self) -> &'static Field {
        &FIELDS[self as usize]
    }
}

/// Whether an agent with this ClassPortInfo has its error counters in PortCountersExtended too.
pub(super) fn has_extended_errors(class_info: &Data) -> bool {
    const EXTENDED_WIDTH: u64 = 1 << 9 | 1 << 10;
    const ADDITIONAL_COUNTERS: u64 = 1 << 1;
    bits(class_info, 16, 16) & EXTENDED_WIDTH != 0
        && bits(class_info, 32, 27) & ADDITIONAL_COUNTERS != 0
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
