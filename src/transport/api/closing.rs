//! Leaving peers, one or all: waiting for each step of [`close`](crate::transport::proto::close).

use std::time::Duration;

use super::wait::Waits;
use crate::{
    Error, ErrorKind, Result,
    transport::{control::Command, proto::Remote, wire::PeerId, worker::Worker},
};

/// A peer that is making calls has answered by then.
const ANSWER_WAIT: Duration = Duration::from_millis(2);
/// The longest that a peer which has all waits for its goodbye because another has not.
const LONGEST_ROUND: Duration = Duration::from_millis(50);
/// Longer than the control task repeats a goodbye, and than a queue pair may take to stop.
const GOODBYE_WAIT: Duration = Duration::from_millis(500);

/// Leaves every peer. With `cancel`, operations that have not completed end with that error.
pub(super) fn close(
    waiter: &mut impl Waits,
    timeout: Duration,
    cancel: Option<&Error>,
) -> Result<()> {
    waiter.worker().control().refuse_newcomers();
    let in_use = |worker: &mut Worker| {
        worker.take_notices();
        worker.remotes().map(|remote| remote.peer.id()).collect::<Vec<_>>()
    };
    let peers = waiter.with(in_use);
    let is_late = leave(waiter, &peers, timeout, cancel);
    // They had connected before newcomers were refused, and were sent nothing.
    let last = waiter.with(in_use);
    leave(waiter, &last, Duration::ZERO, cancel);
    let all = waiter.worker().control().directory().ids();
    report(&waiter.worker(), &all, is_late.then_some(timeout))
}

pub(super) fn remove_peer(waiter: &mut impl Waits, peer: PeerId, linger: Duration) -> Result<()> {
    waiter.worker().take_notices();
    let is_reported = waiter.worker().control().directory().get(peer).map(|listing| {
        listing.is_known = true;
        listing.is_reported
    })?;
    let error = Error::new(ErrorKind::Cancelled, format!("{peer} was removed")).about_peer(peer);
    waiter.worker().cancel_receives(peer, &error);
    let is_late = leave(waiter, &[peer], linger, Some(&error));
    // One that was not in use may have connected meanwhile.
    if waiter.worker().remote(peer).is_some() {
        leave(waiter, &[peer], Duration::ZERO, Some(&error));
    }
    let outcome = report(&waiter.worker(), &[peer], is_late.then_some(linger));
    waiter.worker().forget(peer)?;
    if is_reported { Ok(()) } else { outcome }
}

/// Returns whether the time ran out before all had been confirmed.
fn leave(
    waiter: &mut impl Waits,
    peers: &[PeerId],
    timeout: Duration,
    cancel: Option<&Error>,
) -> bool {
    waiter.with(|worker| peers.iter().for_each(|&peer| worker.leave(peer, cancel)));
    let is_settled = |remote: Option<&Remote>| remote.is_none_or(Remote::is_settled);
    let (mut left, mut waited) = (peers.to_vec(), Duration::ZERO);
    loop {
        let round = waited.clamp(ANSWER_WAIT, LONGEST_ROUND).min(timeout - waited);
        wait_for_each(waiter, &left, round, is_settled);
        let asks_to_drain = waited.is_zero() && timeout > round;
        waiter.with(|worker| {
            left.retain(|&id| {
                let remote = worker.remote(id).filter(|remote| !remote.is_settled());
                let Some(Remote { peer, .. }) = remote else {
                    worker.say_goodbye(id);
                    return false;
                };
                asks_to_drain.then(|| worker.control().command(id, peer.address(), Command::Drain));
                true
            });
        });
        waited += round;
        if left.is_empty() || waited >= timeout {
            break;
        }
    }
    // They hear the goodbye before their queue pairs stop answering, so that they do not take the one
    // for a failure.
    waiter.with(|worker| left.iter().for_each(|&peer| worker.say_goodbye(peer)));
    waiter.wait_for(Some(GOODBYE_WAIT), |worker| (!worker.control().is_leaving()).then_some(()));
    waiter.with(|worker| peers.iter().for_each(|&peer| worker.dismiss(peer)));
    wait_for_each(waiter, peers, Duration::MAX, |remote| remote.is_none());
    // A peer that had left first is owed our counts.
    waiter.wait_for(Some(GOODBYE_WAIT), |worker| (!worker.control().is_leaving()).then_some(()));
    !left.is_empty()
}

fn wait_for_each(
    waiter: &mut impl Waits,
    mut peers: &[PeerId],
    timeout: Duration,
    holds: impl Fn(Option<&Remote>) -> bool,
) {
    waiter.wait_for(Some(timeout), |worker| {
        peers = &peers[peers.iter().take_while(|&&peer| holds(worker.remote(peer))).count()..];
        peers.is_empty().then_some(())
    });
}

/// Names the peers that may have missed something.
fn report(worker: &Worker, peers: &[PeerId], timed_out: Option<Duration>) -> Result<()> {
    let mut directory = worker.control().directory();
    let mut short = peers.iter().filter_map(|&peer| {
        let listing = directory.get(peer).ok().filter(|it| it.is_short)?;
        Some((peer, worker.failure(peer, listing)?))
    });
    let Some((first, failure)) = short.next() else { return Ok(()) };
    let others = match short.count() {
        0 => String::new(),
        more => format!(" and {more} more peers"),
    };
    let (kind, why) = match timed_out {
        Some(timeout) if failure.kind() == ErrorKind::Cancelled => {
            (ErrorKind::TimedOut, format!("not acknowledged within {timeout:?}; {failure}"))
        }
        _ => (failure.kind(), failure.to_string()),
    };
    let message = format!("messages to {first}{others} may not have arrived: {why}");
    Err(Error::new(kind, message).about_peer(first))
}
