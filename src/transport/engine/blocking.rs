//! Calls that borrow a slice, and so may not return or unwind while a device can reach it.

use std::time::Duration;

use super::{Engine, Waits};
use crate::{
    Error, ErrorKind, Result,
    transport::{
        fault::Fault,
        message::{Envelope, Match, Status},
        operation::{Claim, Loan, State},
        wire::Signal,
    },
};

/// A transfer that has begun may outlast its timeout, as long as it never stalls for this long.
const STALL_LIMIT: Duration = Duration::from_secs(1);
/// The same for a pull, which ends at no greater cost than a copy.
const PULL_STALL_LIMIT: Duration = Duration::from_millis(10);

pub(in crate::transport) trait Blocking: Waits + Sized {
    fn send_slice(
        &mut self,
        envelope: &Envelope,
        bytes: &[u8],
        timeout: Option<Duration>,
    ) -> Result<()> {
        let loan = Loan::raw(bytes.as_ptr(), bytes.len(), false);
        // SAFETY: `see_through` ends the operation before the borrow does.
        let index = self.with(|engine| unsafe { engine.start_send(envelope, loan) });
        see_through(self, index, timeout).map(drop)
    }

    fn recv_slice(
        &mut self,
        wanted: &Match,
        buffer: &mut [u8],
        timeout: Option<Duration>,
    ) -> Result<Status> {
        let loan = Loan::raw(buffer.as_mut_ptr(), buffer.len(), false);
        // SAFETY: as above.
        let index = self.with(|engine| unsafe { engine.start_recv(wanted, loan) });
        see_through(self, index, timeout)
    }

    fn recv_claimed_slice(&mut self, claim: Claim, buffer: &mut [u8]) -> Result<Status> {
        let loan = Loan::raw(buffer.as_mut_ptr(), buffer.len(), false);
        // SAFETY: as above.
        let index = self.with(|engine| unsafe { engine.start_recv_claimed(claim, loan) });
        see_through(self, index, None)
    }
}

impl<W: Waits> Blocking for W {}

/// Abandons the operation if the wait for it unwinds.
struct Borrowed<'a, W: Waits>(&'a mut W, u32);

impl<W: Waits> Drop for Borrowed<'_, W> {
    fn drop(&mut self) {
        self.0.with(|engine| {
            engine.abandon(self.1, Duration::ZERO);
            engine.operations.take(self.1);
        });
    }
}

#[inline]
fn see_through(waiter: &mut impl Waits, index: u32, timeout: Option<Duration>) -> Result<Status> {
    let guard = Borrowed(waiter, index);
    let done = |engine: &mut Engine| {
        (engine.operations[index].state == State::Done)
            .then(|| engine.operations.take(index).result)
    };
    let (mut allowed, mut moved) = (timeout, None);
    loop {
        if let Some(result) = guard.0.wait_for(allowed, done) {
            std::mem::forget(guard);
            return result;
        }
        let limit = guard.0.with(|engine| {
            let operation = &engine.operations[index];
            let begun =
                matches!(operation.state, State::Streaming | State::Pulling | State::Reading);
            let pulling = operation.state == State::Pulling;
            if !begun || moved.replace(operation.transfer.moved) == moved {
                engine.abandon(index, timeout.unwrap_or_default());
            }
            if pulling { PULL_STALL_LIMIT } else { STALL_LIMIT }
        });
        allowed = timeout.max(Some(limit));
    }
}

impl Engine {
    /// Ends an operation at once, so that nothing touches its memory any more.
    #[cold]
    fn abandon(&mut self, index: u32, timeout: Duration) {
        let operation = &self.operations[index];
        let (state, peer, exposed) =
            (operation.state, operation.status.peer, operation.transfer.pinned.is_some());
        let timed_out =
            |what| Error::new(ErrorKind::TimedOut, format!("timed out after {timeout:?} {what}"));
        let error = match state {
            State::Done => return,
            State::Posted => timed_out(format!("waiting for a message from {peer}")),
            State::Pulling => {
                let what =
                    format!("waiting for {peer} to send the rest of a message, which is kept");
                return self.set_aside(index, timed_out(what));
            }
            _ => timed_out(format!("waiting for {peer} to take the message; it was not delivered")),
        };
        if self.cancel(index, || error.clone()) {
            return;
        }
        let readable = exposed && self.peers[peer.slot()].connection().is_some();
        if matches!(state, State::Announced | State::Streaming) && !readable {
            self.peers[peer.slot()].streams.retain(|&streaming| streaming != index);
            self.signal(peer.slot(), Signal::Withdraw { send: self.operations.id_of(index) });
            self.operations.end(index, Some(error));
            self.flush(peer.slot());
            return;
        }
        self.fail_now(peer.slot(), Fault::Interrupted);
        if let Some(failure) = &mut self.operations[index].error {
            let error = timed_out(format!("in mid-transfer: {failure}"));
            *failure = failure.status().map_or(error.clone(), |status| error.attach(status));
        }
    }
}
