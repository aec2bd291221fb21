//! The packets by which the two ends run rendezvous, rings and credits: four words each.

use super::Reader;

/// Memory that the peer may read or write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::transport) struct RemoteMemory {
    pub addr: u64,
    pub rkey: u32,
}

/// The start of a rendezvous.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::transport) struct Announcement {
    pub send: u64,
    pub len: u64,
    /// Where the receiver may read the message. Without it, it must pull.
    pub source: Option<RemoteMemory>,
}

/// A packet of the protocol's own. `send` and `recv` name requests of the two ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::transport) enum Signal {
    /// Stands in for a message in matching, with its tag and side data.
    Announce(Announcement),
    /// Asks for the first `len` bytes as [`DATA`](super::kind::DATA).
    Pull {
        send: u64,
        recv: u64,
        len: u64,
    },
    /// The receiver has read all that it wants.
    Done {
        send: u64,
    },
    /// The sender gave up an announced message.
    Withdraw {
        send: u64,
    },
    RingOffer {
        ring: RemoteMemory,
        slots: u64,
    },
    RingDecline,
    RingSuspend,
    /// Follows the sender's last ring packet.
    RingSuspended,
    RingResume,
    /// A suspended ring is gone.
    RingRevoke,
    /// Asks an idle sender for its spare channel credits.
    Shrink,
    Release {
        credits: u64,
    },
    /// Carries only its header's bits.
    Nudge,
}

impl Signal {
    pub const LEN: usize = 32;

    pub fn concerns_a_message(&self) -> bool {
        matches!(self, Self::Pull { .. } | Self::Done { .. } | Self::Withdraw { .. })
    }

    pub fn encode(self) -> (u8, [u8; Self::LEN]) {
        let (kind, words) = match self {
            Self::Announce(Announcement { send, len, source }) => {
                let key = source.map_or(0, |source| 1 << 32 | u64::from(source.rkey));
                (3, [send, len, source.map_or(0, |source| source.addr), key])
            }
            Self::Pull { send, recv, len } => (4, [send, recv, len, 0]),
            Self::Done { send } => (5, [send, 0, 0, 0]),
            Self::Withdraw { send } => (6, [send, 0, 0, 0]),
            Self::RingOffer { ring, slots } => (7, [ring.addr, ring.rkey.into(), slots, 0]),
            Self::RingDecline => (8, [0; 4]),
            Self::RingSuspend => (9, [0; 4]),
            Self::RingSuspended => (10, [0; 4]),
            Self::RingResume => (11, [0; 4]),
            Self::RingRevoke => (12, [0; 4]),
            Self::Shrink => (13, [0; 4]),
            Self::Release { credits } => (14, [credits, 0, 0, 0]),
            Self::Nudge => (15, [0; 4]),
        };
        let mut body = [0; Self::LEN];
        body.copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
        (kind, body)
    }

    pub(super) fn decode(kind: u8, body: &[u8]) -> Option<Self> {
        let mut reader = Reader(body);
        let [a, b, c, d] = [reader.u64()?, reader.u64()?, reader.u64()?, reader.u64()?];
        Some(match kind {
            3 => {
                let source = (d >> 32 != 0).then_some(RemoteMemory { addr: c, rkey: d as u32 });
                Self::Announce(Announcement { send: a, len: b, source })
            }
            4 => Self::Pull { send: a, recv: b, len: c },
            5 => Self::Done { send: a },
            6 => Self::Withdraw { send: a },
            7 => Self::RingOffer { ring: RemoteMemory { addr: a, rkey: b as u32 }, slots: c },
            8 => Self::RingDecline,
            9 => Self::RingSuspend,
            10 => Self::RingSuspended,
            11 => Self::RingResume,
            12 => Self::RingRevoke,
            13 => Self::Shrink,
            14 => Self::Release { credits: a },
            15 => Self::Nudge,
            _ => return None,
        })
    }
}
