//! What a work request's id says. After an error it is nearly all that a completion tells.

/// The queue that a request was posted to, in the id's low three bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Queue {
    /// A receive on the shared queue. The rest of the id names the buffer.
    SharedReceive = 0,
    /// A receive of one connection, whose buffers are freed with it.
    OwnReceive = 1,
    DatagramReceive = 2,
    DatagramSend = 3,
    /// The rest of the id is the peer's slot and the request's position in the queue.
    MessageSend = 4,
    /// As [`Queue::MessageSend`], on a connection that exists for window access alone.
    LaneSend = 5,
}

/// The most peers of one endpoint: what fits between the queue and the position.
pub(super) const MAX_PEERS: usize = 1 << 24;

impl Queue {
    pub const BITS: u64 = 7;

    #[inline]
    pub fn of(id: u64) -> Self {
        match id & Self::BITS {
            0 => Self::SharedReceive,
            1 => Self::OwnReceive,
            2 => Self::DatagramReceive,
            3 => Self::DatagramSend,
            4 => Self::MessageSend,
            _ => Self::LaneSend,
        }
    }

    /// The id of this queue's request at position 0.
    pub fn first_send_id(self, peer: u32) -> u64 {
        u64::from(peer) << 3 | self as u64
    }
}

/// What one more request adds to a send id. The position wraps at 32 bits.
pub(super) const POSITION_STEP: u64 = 8 * MAX_PEERS as u64;

pub(super) fn peer_of(send_id: u64) -> u32 {
    (send_id % POSITION_STEP) as u32 >> 3
}

#[inline(always)]
pub(super) fn position_of(send_id: u64) -> u32 {
    (send_id / POSITION_STEP) as u32
}
