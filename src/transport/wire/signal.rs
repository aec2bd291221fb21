//! What the protocols say to each other: four fields, the last with the signal's number on top.

/// Memory that the peer may read or write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RemoteMemory {
    pub addr: u64,
    pub rkey: u32,
}

/// How a long message moves between processes of one host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// Two copies at once, through the lane.
    Pipeline = 0,
    /// One copy by the receiver.
    Read = 1,
}

/// Stands in for a message in matching. Its packet has the tag, the side data and perhaps the first
/// bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Announcement {
    /// The sender's number for the message, which no other on the lane has.
    pub serial: u64,
    pub len: u64,
    /// Where the receiver may read the message. Without it, it must pull.
    pub source: Option<RemoteMemory>,
    pub terms: Terms,
}

/// What the sender of an announcement will do, and what it waits for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Terms(pub u8);

impl Terms {
    /// All bytes follow without a pull.
    pub const PUSHED: Self = Self(1);
    /// The send completes with its last packet, so its bytes come only once.
    pub const COMMITS: Self = Self(1 << 1);
    /// The receiver is to take the bytes even if no receive matches.
    pub const BUFFERED: Self = Self(1 << 2);
    /// It is not done until a receive has it.
    pub const SYNCHRONOUS: Self = Self(1 << 3);
    /// The source stays registered, which makes reading it the best way on any device.
    pub const REGISTERED: Self = Self(1 << 4);
    /// It answers a [`Signal::Find`], out of order, and counts only if the verdict takes it.
    pub const FOUND: Self = Self(1 << 5);

    pub fn has(self, term: Self) -> bool {
        self.0 & term.0 != 0
    }

    #[must_use]
    pub fn and(self, term: Self, holds: bool) -> Self {
        Self(self.0 | (term.0 * u8::from(holds)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// Carries only its word's credits and throttle.
    Nudge,
    /// The lane's last packet, with the count of messages that its sender has received.
    Goodbye {
        received: u64,
    },

    Announce(Announcement),
    /// Asks for this range of a message, in place of any that was asked for before.
    Pull {
        serial: u64,
        from: u64,
        to: u64,
    },
    /// The receiver has all that it wants, by the way that it chose if it had a choice.
    Done {
        serial: u64,
        way: Option<Way>,
    },
    /// The sender gave up an announced message.
    Withdraw {
        serial: u64,
    },
    /// The sender would like an announced message back. If it is too late, that runs its course.
    Recall {
        serial: u64,
        tag: u64,
    },
    /// The receiver has dropped it.
    Recalled {
        serial: u64,
    },
    /// The way that messages of a size class are to take in both directions.
    Prefer {
        class: u64,
        way: Way,
    },

    /// Asks for the first message that is held back and fits.
    Find {
        tag: u64,
        mask: u64,
    },
    NotFound,
    Verdict {
        taken: bool,
    },
    /// A message with this tag is held back, after a [`Signal::NotFound`]. Without one, any may be.
    More {
        tag: Option<u64>,
    },

    /// A suspended ring. `patience` packets go by the channel before each later resumption.
    RingOffer {
        ring: RemoteMemory,
        cells: u64,
        patience: u64,
    },
    /// Precedes the writer's next ring packet.
    RingResume,
    RingSuspend,
    /// The writer's last ring packet.
    RingSuspended,
    RingRevoke,
    /// The writer will not use the ring again.
    RingReleased,
    /// Asks an idle sender for its spare channel credits.
    Shrink,
    Release {
        credits: u64,
    },

    /// The last packet on this lane. The next is on the other.
    Moved,
    /// Its sender has read all that came by the connection, and has nothing outstanding there.
    Vacated,
}

impl Signal {
    /// Whether a send or a receive may be waiting for it.
    pub fn concerns_a_message(&self) -> bool {
        matches!(
            self,
            Self::Pull { .. }
                | Self::Done { .. }
                | Self::Withdraw { .. }
                | Self::Recalled { .. }
                | Self::Verdict { taken: true }
        )
    }

    /// Whether it is of an RC connection's flow control, and means nothing on another lane.
    pub fn concerns_the_connection(&self) -> bool {
        matches!(
            self,
            Self::RingOffer { .. }
                | Self::RingResume
                | Self::RingSuspend
                | Self::RingSuspended
                | Self::RingRevoke
                | Self::RingReleased
                | Self::Shrink
                | Self::Release { .. }
        )
    }

    pub fn encode(&self) -> [u64; 4] {
        let (number, [a, b, c, d]): (u64, _) = match *self {
            Self::Nudge => (0, [0; 4]),
            Self::Goodbye { received } => (1, [received, 0, 0, 0]),
            Self::Announce(Announcement { serial, len, source, terms }) => {
                let RemoteMemory { addr, rkey } = source.unwrap_or_default();
                let bits = u64::from(source.is_some()) << 40 | u64::from(terms.0) << 32;
                (2, [serial, len, addr, bits | u64::from(rkey)])
            }
            Self::Pull { serial, from, to } => (3, [serial, from, to, 0]),
            Self::Done { serial, way } => (4, [serial, way.map_or(2, |way| way as u64), 0, 0]),
            Self::Withdraw { serial } => (5, [serial, 0, 0, 0]),
            Self::Prefer { class, way } => (6, [class, way as u64, 0, 0]),
            Self::Find { tag, mask } => (7, [tag, mask, 0, 0]),
            Self::NotFound => (8, [0; 4]),
            Self::Verdict { taken } => (9, [taken.into(), 0, 0, 0]),
            Self::More { tag } => (10, [tag.unwrap_or(0), tag.is_some().into(), 0, 0]),
            Self::RingOffer { ring, cells, patience } => {
                (11, [cells, patience, ring.addr, ring.rkey.into()])
            }
            Self::RingResume => (12, [0; 4]),
            Self::RingSuspend => (13, [0; 4]),
            Self::RingSuspended => (14, [0; 4]),
            Self::RingRevoke => (15, [0; 4]),
            Self::RingReleased => (16, [0; 4]),
            Self::Shrink => (17, [0; 4]),
            Self::Release { credits } => (18, [credits, 0, 0, 0]),
            Self::Recall { serial, tag } => (19, [serial, tag, 0, 0]),
            Self::Recalled { serial } => (20, [serial, 0, 0, 0]),
            Self::Moved => (21, [0; 4]),
            Self::Vacated => (22, [0; 4]),
        };
        [a, b, c, number << 56 | d]
    }

    pub fn decode([a, b, c, d]: [u64; 4]) -> Option<Self> {
        let memory = RemoteMemory { addr: c, rkey: d as u32 };
        let way = [Way::Pipeline, Way::Read].into_iter().find(|&way| way as u64 == b);
        Some(match d >> 56 {
            0 => Self::Nudge,
            1 => Self::Goodbye { received: a },
            2 => Self::Announce(Announcement {
                serial: a,
                len: b,
                source: (d >> 40 & 1 != 0).then_some(memory),
                terms: Terms((d >> 32) as u8),
            }),
            3 => Self::Pull { serial: a, from: b, to: c },
            4 => Self::Done { serial: a, way },
            5 => Self::Withdraw { serial: a },
            6 => Self::Prefer { class: a, way: way? },
            7 => Self::Find { tag: a, mask: b },
            8 => Self::NotFound,
            9 => Self::Verdict { taken: a != 0 },
            10 => Self::More { tag: (b != 0).then_some(a) },
            11 => Self::RingOffer { ring: memory, cells: a, patience: b },
            12 => Self::RingResume,
            13 => Self::RingSuspend,
            14 => Self::RingSuspended,
            15 => Self::RingRevoke,
            16 => Self::RingReleased,
            17 => Self::Shrink,
            18 => Self::Release { credits: a },
            19 => Self::Recall { serial: a, tag: b },
            20 => Self::Recalled { serial: a },
            21 => Self::Moved,
            22 => Self::Vacated,
            _ => return None,
        })
    }
}
