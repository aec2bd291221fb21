//! What an endpoint has done, by peer and by path.

use std::fmt;

/// The way a message took.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Path {
    /// One RDMA write into the receiver's ring.
    EagerRdma,
    /// A send into a receive that was posted ahead.
    SendRecv,
    /// Announced first, and moved once a receive matched it.
    Rendezvous,
    /// Reliable UD.
    Datagram,
    /// From an endpoint to itself.
    Loopback,
}

const PATHS: usize = 5;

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

/// Messages in one direction on one path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// How many.
    pub messages: u64,
    /// Their lengths, added up.
    pub bytes: u64,
}

/// The counts of one peer, or of a whole endpoint.
///
/// ```
/// # use eagerlink::{Config, Endpoint, Path};
/// # let mut endpoint = Endpoint::open(Config::default().device("shm"))?;
/// let me = endpoint.add_peer(&endpoint.address())?;
/// endpoint.send(me, 1, b"hello")?;
/// let traffic = endpoint.counters().sent(Path::Loopback);
/// assert_eq!((traffic.messages, traffic.bytes), (1, 5));
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    sent: Tally,
    received: Tally,
    /// Requests posted to send queues, credits and other control packets included.
    pub work_requests: u64,
    /// Calls of the device's `post_send`.
    pub doorbells: u64,
    /// Datagrams that reliable UD sent again.
    pub retransmissions: u64,
    /// Rendezvous that read the sender's memory directly.
    pub zero_copy_receives: u64,
    /// Packets dropped for a wrong key or wire version. Only an endpoint's total has them.
    pub rejected_packets: u64,
}

impl Counters {
    /// What has left by `path`.
    pub fn sent(&self, path: Path) -> Traffic {
        self.sent.of(path)
    }

    /// What has arrived by `path`, whether or not a receive has taken it.
    pub fn received(&self, path: Path) -> Traffic {
        self.received.of(path)
    }

    #[inline(always)]
    pub(super) fn count_sent(&mut self, path: Path, len: usize) {
        self.sent.add(path, 1, len as u64);
    }

    #[inline(always)]
    pub(super) fn count_received(&mut self, path: Path, len: usize) {
        self.received.add(path, 1, len as u64);
    }

    pub(super) fn messages_sent(&self) -> u64 {
        self.sent.messages.iter().sum()
    }

    pub(super) fn messages_received(&self) -> u64 {
        self.received.messages.iter().sum()
    }

    pub(super) fn add(&mut self, other: &Self) {
        for (mine, theirs) in [(&mut self.sent, other.sent), (&mut self.received, other.received)] {
            for &path in Path::ALL {
                mine.add(path, theirs.of(path).messages, theirs.of(path).bytes);
            }
        }
        self.work_requests += other.work_requests;
        self.doorbells += other.doorbells;
        self.retransmissions += other.retransmissions;
        self.zero_copy_receives += other.zero_copy_receives;
    }
}

/// Two arrays, because the compiler turns adjacent counts into slower vector code.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Tally {
    messages: [u64; PATHS],
    bytes: [u64; PATHS],
}

impl Tally {
    fn of(&self, path: Path) -> Traffic {
        Traffic { messages: self.messages[path as usize], bytes: self.bytes[path as usize] }
    }

    /// A peer can announce any length, so the bytes may wrap.
    #[inline(always)]
    fn add(&mut self, path: Path, messages: u64, bytes: u64) {
        self.messages[path as usize] += messages;
        self.bytes[path as usize] = self.bytes[path as usize].wrapping_add(bytes);
    }
}
