//! What became of a link's packets and connections.

/// A link's counters. Each packet in `sent` is in flight, or in `completed`, or in one of the
/// counters that make up [`Counters::failed`].
///
/// A packet that failed may have arrived all the same, with only its acknowledgement lost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Packets that the link took for sending.
    pub sent: u64,
    /// Packets acknowledged on RC, or put on the wire on UC and UD.
    pub completed: u64,
    /// Packets that used up `retry_cnt`.
    pub retry_exceeded: u64,
    /// Packets that used up `rnr_retry`.
    pub rnr_retry_exceeded: u64,
    /// Packets that failed in another way, or were longer than the MTU that the peer then gave.
    pub other_errors: u64,
    /// Packets that were still queued when their connection failed or was closed.
    pub flushed: u64,
    /// Packets dropped because the peer did not answer, refused a connection or has no route.
    pub unreachable: u64,
    /// Packets that the application has taken.
    pub received: u64,
    /// Datagrams dropped because the application had a full queue of them waiting.
    pub overflowed: u64,
    /// Datagrams that were not packets of a link of this version.
    pub malformed: u64,
    /// Outgoing connections made.
    pub connects: u64,
    /// Times that a send error made the link ask for a new connection.
    pub reconnects: u64,
    /// Incoming connections taken.
    pub accepted: u64,
    /// Requests for a connection that this link refused.
    pub refused: u64,
    /// Connections of either direction that this link closed as idle.
    pub reaped: u64,
}

impl Counters {
    /// Packets that ended in any way but completion.
    pub fn failed(&self) -> u64 {
        self.retry_exceeded
            + self.rnr_retry_exceeded
            + self.other_errors
            + self.flushed
            + self.unreachable
    }

    /// Packets that have neither completed nor failed.
    pub fn in_flight(&self) -> u64 {
        self.sent.saturating_sub(self.completed + self.failed())
    }
}
