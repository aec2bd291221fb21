//! What a work request's id says. After an error it is nearly all that a completion tells.

/// The queue that a request was posted to, in the id's low three bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// A receive on the shared queue. The rest of the id names the buffer.
    SharedReceive = 0,
    /// A receive of one connection, whose buffers are freed with it.
    OwnReceive = 1,
    DatagramReceive = 2,
    DatagramSend = 3,
    /// The rest of the id is the peer's slot and, above that, the request's position.
    MessageSend = 4,
    /// As [`Queue::MessageSend`], on a connection for window access.
    AccessSend = 5,
}

/// The most peers of one endpoint.
pub const MAX_PEERS: usize = 1 << 24;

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
            _ => Self::AccessSend,
        }
    }

    /// The id of this queue's request at position 0.
    pub fn first_send_id(self, peer: u32) -> u64 {
        u64::from(peer) << 3 | self as u64
    }
}

/// What one more request adds to a send id.
pub const POSITION_STEP: u64 = (MAX_PEERS as u64) << 3;

pub fn peer_of(send_id: u64) -> u32 {
    (send_id % POSITION_STEP) as u32 >> 3
}

#[inline(always)]
pub fn position_of(send_id: u64) -> u32 {
    (send_id / POSITION_STEP) as u32
}
