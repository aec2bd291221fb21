//! What a server hears of its peers.

use crate::{Error, transport::wire::PeerId};

/// A change in a peer, from [`Endpoint::next_event`](crate::Endpoint::next_event).
///
/// After the last two, its messages can still be received. Then
/// [`remove_peer`](crate::Endpoint::remove_peer) frees its record.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// It is connected: when it is accepted, or at its first message or ours.
    Joined(PeerId),
    /// It left in good order, and all that it sent has come.
    Closed(PeerId),
    /// It is lost for this reason, perhaps before it had joined.
    Failed(PeerId, Error),
}

impl Event {
    /// Whom it is about.
    pub fn peer(&self) -> PeerId {
        let (Self::Joined(peer) | Self::Closed(peer) | Self::Failed(peer, _)) = self;
        *peer
    }
}
