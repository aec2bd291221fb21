//! Keeping the order of messages that receives with timeouts have matched.
//!
//! Such a message is only lent, and may come back for the next receive. Should that receive be about
//! to take a later message of the same peer, the peer's messages from that one on wait for the outcome.

use crate::transport::wire::{Match, PeerId};

#[derive(Default)]
pub struct Lending {
    /// The number of arrival, the peer and the tag of each message.
    lent: Vec<(u64, PeerId, u64)>,
    pauses: Vec<Pause>,
}

struct Pause {
    peer: PeerId,
    /// The number of the first message that waits.
    from: u64,
    /// A loan has ended, but the receives that waited have yet to be matched.
    is_over: bool,
}

impl Lending {
    /// Whether each message of `peer` must pass [`Lending::admits`].
    pub fn concerns(&self, peer: PeerId) -> bool {
        self.lent.iter().any(|lent| lent.1 == peer) || self.pauses.iter().any(|it| it.peer == peer)
    }

    pub fn lend(&mut self, number: u64, peer: PeerId, tag: u64) {
        self.lent.push((number, peer, tag));
    }

    /// The message is gone, if it was lent.
    pub fn end(&mut self, number: u64) {
        if let Some(at) = self.lent.iter().position(|lent| lent.0 == number) {
            let (_, peer, _) = self.lent.swap_remove(at);
            self.pauses.iter_mut().for_each(|pause| pause.is_over |= pause.peer == peer);
        }
    }

    /// The message is back. If later ones wait, it waits with them to be matched first.
    pub fn take_back(&mut self, peer: PeerId, number: u64) {
        let pause = self.pauses.iter_mut().find(|pause| pause.peer == peer);
        pause.into_iter().for_each(|pause| pause.from = pause.from.min(number));
        self.end(number);
    }

    /// Whether the message of `peer` with this number may go to the receive for `wanted` now.
    pub fn admits(&mut self, peer: PeerId, number: u64, wanted: Option<&Match>) -> bool {
        let pause = self.pauses.iter_mut().find(|pause| pause.peer == peer);
        if pause.as_ref().is_some_and(|pause| pause.from <= number) {
            return false;
        }
        let overtakes = self.lent.iter().any(|&(earlier, from, tag)| {
            from == peer && earlier < number && wanted.is_some_and(|it| it.accepts(peer, tag))
        });
        match pause {
            _ if !overtakes => {}
            Some(pause) => pause.from = number,
            None => self.pauses.push(Pause { peer, from: number, is_over: false }),
        }
        !overtakes
    }

    /// Ends a pause of `peer` that is over. Returns whether it did, and so all posted receives are to
    /// be matched again, in their order.
    pub fn resume(&mut self, peer: PeerId) -> bool {
        let over = self.pauses.iter().position(|pause| pause.peer == peer && pause.is_over);
        over.map(|at| self.pauses.swap_remove(at)).is_some()
    }
}
