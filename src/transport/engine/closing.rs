//! Closing: finish what was sent, hear it acknowledged, and say goodbye.

use std::{ops::Range, time::Duration};

use super::{Engine, Waits};
use crate::{
    Error, ErrorKind, Result,
    transport::{
        control::Command,
        fault::Fault,
        operation::{Operation, State},
    },
};

/// Longer than the control task repeats a goodbye.
const GOODBYE_WAIT: Duration = Duration::from_millis(500);

impl Engine {
    pub fn close(&mut self, timeout: Duration) -> Result<()> {
        let mut unfinished = self.operations.indices_where(is_under_way);
        let settled = self.wait_for(Some(timeout), |engine| {
            unfinished.retain(|&index| is_under_way(&engine.operations[index]));
            let quiet = engine.peers.slots().filter(|&slot| !engine.confirm(slot)).count() == 0;
            (quiet && unfinished.is_empty()).then_some(())
        });
        self.take_notices();
        self.dismiss(self.peers.slots());

        let mut short = self.peers.iter().filter(|peer| peer.shortfall);
        let Some((first, Some(failure))) = short.next().map(|peer| (peer, &peer.failure)) else {
            return Ok(());
        };
        let others = match short.count() {
            0 => String::new(),
            more => format!(" and {more} more peers"),
        };
        let (kind, why) = match first.fault {
            Some(Fault::Dismissed) if settled.is_none() => {
                (ErrorKind::TimedOut, format!("not acknowledged within {timeout:?}"))
            }
            _ => (failure.kind(), failure.to_string()),
        };
        Err(Error::new(
            kind,
            format!("messages to {}{others} may not have arrived: {why}", first.id),
        ))
    }

    /// Disconnects these peers. They hear the goodbye before their queue pairs stop answering, so
    /// that they do not take the one for a failure.
    pub(super) fn dismiss(&mut self, slots: Range<u32>) {
        self.bury_failed();
        for slot in slots.clone() {
            if self.peers.at(slot).is_some_and(|peer| peer.fault.is_none()) {
                self.peers[slot].fault = Some(Fault::Dismissed);
                self.salvage(slot);
                let peer = &self.peers[slot];
                let received = Some(peer.counters.messages_received());
                self.control.command(peer.id, peer.address, Command::Leave { received });
            }
        }
        self.wait_for(Some(GOODBYE_WAIT), |engine| (!engine.control.is_leaving()).then_some(()));
        for slot in slots {
            if self.peers.at(slot).is_some() {
                self.fail_now(slot, Fault::Dismissed);
            }
        }
    }

    /// Asks for the completions that vouch for all that was sent. Returns whether they have come.
    fn confirm(&mut self, slot: u32) -> bool {
        let Some(peer) = self.peers.at(slot).filter(|peer| peer.failure.is_none()) else {
            return true;
        };
        let mut unsignalled =
            peer.queues().filter(|(_, queue)| !queue.will_drain() && queue.has_room());
        let refusal = unsignalled.find_map(|(_, queue)| queue.post_marker().err());
        drop(unsignalled);
        // Flow control is of no use any more, and must not wait for a peer that is computing.
        let owes = peer.signals.iter().any(|signal| signal.concerns_a_message());
        let quiet = !owes && !peer.has_unconfirmed() && peer.fault.is_none();
        refusal.into_iter().for_each(|refusal| self.fail_now(slot, refusal.into()));
        quiet
    }
}

fn is_under_way(operation: &Operation) -> bool {
    !matches!(operation.state, State::Posted | State::Done) && !operation.is_keeper()
}
