//! Long messages whose receive timed out while their sender was not making calls.
//!
//! The sender may only be computing, so neither it nor the message is given up. The pull goes on
//! into memory of the endpoint's own, and the message waits among the unexpected ones, in its old
//! place, for a receive to take it over.

use std::{mem, ptr};

use super::{Engine, receive::withdrawn};
use crate::{
    Error, ErrorKind,
    transport::{
        matching::{Arrival, Body},
        message::PeerId,
        operation::{Loan, Operation, State},
    },
};

impl Engine {
    /// Ends a pulling receive with `error`, and keeps its message for another.
    #[cold]
    pub(super) fn set_aside(&mut self, index: u32, error: Error) {
        let Operation { status, room, ref transfer, .. } = self.operations[index];
        let (len, place) = (room.min(transfer.len), transfer.place);
        // Only another thread can have posted a receive behind a blocking one.
        if let Some(waiting) = self.posted.find(status.peer, status.tag) {
            self.posted.remove(waiting);
            self.hand_over(index, waiting);
        } else {
            let loan = Loan { public: false, ..Loan::owned(vec![0; len].into()) };
            let keeper = self.operations.insert(State::Pulling, status, loan);
            self.hand_over(index, keeper);
            let body = Body::Stalled(self.operations.id_of(keeper));
            self.unexpected.put_back(Arrival { status, body }, place);
        }
        self.operations.end(index, Some(error));
    }

    /// Lets a receive take over the message that the operation with this id has kept.
    #[cold]
    pub(super) fn resume(&mut self, index: u32, keeper: u64) {
        let Some(keeper) = self.operations.find(keeper) else {
            return self.operations.end(index, Some(withdrawn(self.operations[index].status)));
        };
        let ended = self.operations[keeper].state == State::Done;
        self.hand_over(keeper, index);
        match self.operations.take(keeper).result {
            Err(error) if error.kind() != ErrorKind::Truncated => {
                self.operations.end(index, Some(error))
            }
            _ if ended => self.end_recv(index),
            _ => {}
        }
    }

    /// The receive that has taken over the pull which the sender knows by this id.
    #[cold]
    pub(super) fn heir_of(&self, peer: PeerId, id: u64) -> Option<u32> {
        let is_heir = |operation: &Operation| {
            (operation.state, operation.status.peer, operation.transfer.pulled_as)
                == (State::Pulling, peer, Some(id))
        };
        self.operations.indices_where(is_heir).pop()
    }

    /// Frees what is kept of a peer whose operations have all ended.
    pub(super) fn forget_stalled(&mut self, peer: PeerId) {
        let kept = |operation: &Operation| operation.is_keeper() && operation.status.peer == peer;
        for keeper in self.operations.indices_where(kept) {
            self.operations.take(keeper);
        }
    }

    /// Moves a pull, with the bytes that have come. What did not fit either receive is cut off.
    fn hand_over(&mut self, from: u32, to: u32) {
        let id = self.operations.id_of(from);
        let old = &mut self.operations[from];
        let (start, room, status) = (old.start, old.room, old.status);
        let mut transfer = mem::take(&mut old.transfer);
        transfer.pulled_as.get_or_insert(id);
        let new = &mut self.operations[to];
        new.room = new.room.min(room);
        // SAFETY: neither operation has been given back, and each has `new.room` bytes of its own.
        unsafe { ptr::copy_nonoverlapping(start, new.start, transfer.moved.min(new.room)) };
        (new.state, new.status, new.transfer) = (State::Pulling, status, transfer);
    }
}
