//! What an endpoint has done, by peer and by path.

use crate::transport::{lane::Path, wire::Reader};

const PATHS: usize = Path::ALL.len();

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
    pub(in crate::transport) fn count_sent(&mut self, path: Path, len: usize) {
        self.sent.count(path, len);
    }

    #[inline(always)]
    pub(in crate::transport) fn count_received(&mut self, path: Path, len: usize) {
        self.received.count(path, len);
    }

    /// For an announced message that has gone back to its sender.
    pub(in crate::transport) fn uncount_announcement(&mut self, len: usize) {
        let (Tally { messages, bytes }, at) = (&mut self.received, Path::Rendezvous as usize);
        (messages[at], bytes[at]) = (messages[at] - 1, bytes[at].wrapping_sub(len as u64));
    }

    pub(in crate::transport) fn messages_sent(&self) -> u64 {
        self.sent.messages.iter().sum()
    }

    pub(in crate::transport) fn messages_received(&self) -> u64 {
        self.received.messages.iter().sum()
    }

    fn fields(&mut self) -> impl Iterator<Item = &mut u64> {
        let Self {
            sent,
            received,
            work_requests,
            doorbells,
            retransmissions,
            zero_copy_receives,
            ..
        } = self;
        let tallies =
            [sent, received].into_iter().flat_map(|it| it.messages.iter_mut().chain(&mut it.bytes));
        tallies.chain([work_requests, doorbells, retransmissions, zero_copy_receives])
    }

    pub(in crate::transport) fn add(&mut self, mut other: Self) {
        for (mine, theirs) in self.fields().zip(other.fields()) {
            *mine = mine.wrapping_add(*theirs);
        }
    }

    /// Leaves out the many zeros: each other count is its place and its length, then that many bytes.
    pub(super) fn pack(mut self, bytes: &mut Vec<u8>) {
        for (at, count) in (0..).zip(self.fields()).filter(|(_, count)| **count != 0) {
            let len = 8 - count.leading_zeros() as u8 / 8;
            bytes.extend([at << 3 | (len - 1)].iter().chain(&count.to_le_bytes()[..len.into()]));
        }
    }

    pub(super) fn unpack(reader: &mut Reader<'_>) -> Self {
        let mut counters = Self::default();
        while let Some(head) = reader.u8()
            && let Some(bytes) = reader.0.split_off(..=usize::from(head & 7))
            && let Some(count) = counters.fields().nth(usize::from(head >> 3))
        {
            *count = bytes.iter().rfold(0, |high, &byte| high << 8 | u64::from(byte));
        }
        counters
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
    fn count(&mut self, path: Path, len: usize) {
        self.messages[path as usize] += 1;
        self.bytes[path as usize] = self.bytes[path as usize].wrapping_add(len as u64);
    }
}
