//! Accesses that got no answer. A device that refuses one stops its queue pair and says so only once,
//! so a lost refusal looks like a dead peer. The handshake for the next queue pair tells them apart.

use std::time::Duration;

use crate::{
    Error, ErrorKind,
    transport::{op::OpId, peer::Fault, wire::PeerId},
};

/// Long enough for five attempts at that handshake.
pub const PATIENCE: Duration = Duration::from_secs(1);

pub struct Doubt {
    pub ops: Vec<OpId>,
    /// What they fail with if the peer answers.
    pub error: Error,
    /// What the peer fails with if it does not.
    pub fault: Fault,
}

impl Doubt {
    pub fn new(peer: PeerId, fault: Fault) -> Self {
        let message = format!(
            "{peer} is alive, but did not answer an access to its windows within retry_cnt tries: the \
             link was down, or a refusal was lost. Check that the window is still open"
        );
        let error = Error::new(ErrorKind::TimedOut, message).about_peer(peer);
        Self { ops: Vec::new(), error, fault }
    }
}
