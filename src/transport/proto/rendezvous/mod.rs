//! Messages that are announced: long ones, synchronous ones, and all to a receiver that is flooded.
//!
//! | The message | Its bytes | The send ends |
//! |---|---|---|
//! | Up to `rendezvous_threshold`, with credit for all of it | Follow at once | With its last packet |
//! | Synchronous, of one packet | Come with the announcement | When a receive has it |
//! | With a timeout | Are pulled | With its last packet |
//! | Any other | Are read or pulled, as the receiver finds best | When the receiver has them |
//!
//! Neither end depends on the other's calls where it need not. A pull that stalls becomes a read,
//! and a message that needs no matching receive is pushed if nobody comes for it.

mod chooser;
mod fetch;
mod receiver;
mod sender;
mod source;

use std::time::Duration;

pub use self::{
    chooser::Chooser,
    receiver::{Receiver, withdrawn},
    sender::Sender,
};
use crate::verbs::raw::Time;

/// How long a transfer stands still before its other end counts as computing.
const STALL: Duration = Duration::from_micros(250);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// Notices that transfers stand still, with no clock read when they move.
#[derive(Default)]
struct Watch {
    /// `None` if something has moved since the last tick.
    still_since: Option<Time>,
}

impl Watch {
    fn note_movement(&mut self) {
        self.still_since = None;
    }

    /// Whether they have stalled, and when to look again.
    fn tick(&mut self, now: Time) -> (bool, Time) {
        let still = now.saturating_sub(*self.still_since.get_or_insert(now));
        (still >= STALL, now + still.clamp(STALL, LONGEST_PAUSE))
    }
}
