//! Calls that borrow a slice: start, then turn the worker until done. They may not return or
//! unwind while anything can still reach the slice.
#![allow(unsafe_code)]

use std::{mem, time::Duration};

use super::wait::Waits;
use crate::{
    Error, ErrorKind, Result,
    transport::{
        op::{Claim, Completion, Loan, OpId, Owner, State},
        wire::{Envelope, Match, Status},
        worker::{Reception, Worker},
    },
};

/// A transfer that has begun outlasts its timeout, as long as it never stalls for this long.
const STALL_LIMIT: Duration = Duration::from_millis(10);

#[inline(always)]
pub(super) fn send(
    waiter: &mut impl Waits,
    envelope: &Envelope,
    bytes: &[u8],
    timeout: Option<Duration>,
) -> Result<()> {
    let has_gone = waiter.with(
        #[inline(always)]
        |worker| worker.send::<false>(envelope, bytes),
    );
    if has_gone { Ok(()) } else { enqueue(waiter, *envelope, bytes, timeout) }
}

#[inline(never)]
fn enqueue(
    waiter: &mut impl Waits,
    envelope: Envelope,
    bytes: &[u8],
    timeout: Option<Duration>,
) -> Result<()> {
    let start = |worker: &mut Worker, loan| worker.enqueue(&envelope, loan);
    // SAFETY: a send only reads.
    unsafe { call(waiter, bytes.as_ptr(), bytes.len(), timeout, start) }.map(drop)
}

#[inline(always)]
pub(super) fn recv(
    waiter: &mut impl Waits,
    wanted: &Match,
    buffer: &mut [u8],
    timeout: Option<Duration>,
) -> Result<Status> {
    // SAFETY: the buffer is borrowed mutably.
    unsafe {
        call(
            waiter,
            buffer.as_mut_ptr(),
            buffer.len(),
            timeout,
            #[inline(always)]
            |worker, loan| worker.start_receive(wanted, loan),
        )
    }
}

pub(super) fn recv_claimed(
    waiter: &mut impl Waits,
    claim: Claim,
    buffer: &mut [u8],
) -> Result<Status> {
    let start = |worker: &mut Worker, loan| worker.start_claimed(claim, loan);
    // SAFETY: the buffer is borrowed mutably.
    unsafe { call(waiter, buffer.as_mut_ptr(), buffer.len(), None, start) }
}

/// Lends the range to the operation that `start` begins, and waits for that to end.
///
/// # Safety
/// The range is valid during this call for what the operation does with it.
#[inline(always)]
pub(super) unsafe fn call(
    waiter: &mut impl Waits,
    bytes: *const u8,
    len: usize,
    timeout: Option<Duration>,
    start: impl FnOnce(&mut Worker, Loan) -> OpId,
) -> Result<Status> {
    let owner = if timeout.is_some() { Owner::TimedCall } else { Owner::Call };
    // SAFETY: the operation ends before this call does, even if that unwinds.
    let loan = unsafe { Loan::raw(bytes, len, owner) };
    let id = waiter.with(
        #[inline(always)]
        |worker| start(worker, loan),
    );
    waiter.sleep_on(id);
    let guard = Borrowed(waiter, id);
    if guard.0.wait_for(timeout, is_done(id)).is_none() {
        expire(guard.0, id, timeout.unwrap_or_default());
    }
    mem::forget(guard);
    waiter.worker().ops().take_result(id)
}

#[inline(always)]
pub(super) fn is_done(id: OpId) -> impl Fn(&mut Worker) -> Option<()> {
    #[inline(always)]
    move |worker| (worker.ops()[id].state() == State::Done).then_some(())
}

/// Ends an operation whose time is up, unless its transfer is moving.
#[cold]
fn expire(waiter: &mut impl Waits, id: OpId, timeout: Duration) {
    let mut last = None;
    loop {
        let moved = waiter.worker().moved(id);
        if moved.is_none() || mem::replace(&mut last, moved) == moved {
            break;
        }
        if waiter.wait_for(Some(timeout.min(STALL_LIMIT)), is_done(id)).is_some() {
            return;
        }
    }
    let peer = waiter.worker().ops()[id].status.peer;
    let timed_out = |state| {
        let what = match state {
            State::Posted | State::Indexed => format!("a message from {peer}"),
            State::Fetching => format!("{peer} to send the rest of a message, which is kept"),
            _ => format!("{peer} to take the message; it was not delivered"),
        };
        let message = format!("timed out after {timeout:?} waiting for {what}");
        Error::new(ErrorKind::TimedOut, message).about_peer(peer)
    };
    while !waiter.with(|worker| worker.give_up(id, timed_out)) {
        waiter.wait_for(Some(STALL_LIMIT), is_done(id));
    }
}

/// Waits for a receive or a probe that owns its memory. As for any other, a transfer that is moving
/// outlasts the timeout.
pub(super) fn receive(
    worker: &mut Worker,
    mut reception: Reception,
    timeout: Option<Duration>,
) -> Result<Completion> {
    let (mut patience, mut last) = (timeout, None);
    let ended = loop {
        if let Some(ended) = worker.wait_for(patience, |worker| reception.step(worker)) {
            break Some(ended);
        }
        let moved = reception.moved(worker);
        let has_stalled = moved.is_none() || mem::replace(&mut last, moved) == moved;
        if has_stalled && reception.abandon(worker) {
            break None;
        }
        patience = Some(STALL_LIMIT);
    };
    ended.ok_or_else(|| {
        let (timeout, peer) = (timeout.unwrap_or_default(), reception.wanted().peer);
        let message = format!("timed out after {timeout:?} waiting for a message from {peer}");
        Error::new(ErrorKind::TimedOut, message).about_peer(peer)
    })
}

/// Ends the operation if the wait for it unwinds.
struct Borrowed<'a, W: Waits>(&'a mut W, OpId);

impl<W: Waits> Drop for Borrowed<'_, W> {
    #[cold]
    fn drop(&mut self) {
        self.0.with(|worker| worker.interrupt(self.1));
    }
}
