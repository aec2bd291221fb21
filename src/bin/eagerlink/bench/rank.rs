//! One end of a run, on either layer.
//!
//! A round is a future only so that the ranks of a simulated fabric can take turns on one thread.
//! On a real device nothing ever yields.

use std::{
    cell::Cell,
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll, Waker},
    time::Instant,
};

use eagerlink::{Error, Result, verbs::Device};
use serde_json::Value;

use super::{
    crowding::Seat,
    host,
    laps::Laps,
    round::{Round, Tally},
};

pub type Running<'a> = Pin<Box<dyn Future<Output = Result<Tally>> + 'a>>;

pub trait Rank {
    /// What the others need in order to [`Rank::join`] this one.
    fn address(&self) -> Value;

    /// `roster` has every rank's address, and `number` is this one's place in it.
    fn join(&mut self, number: usize, roster: &[Value]) -> Result<()>;

    /// The one that reaches the next rank, and so our clock.
    fn device(&self) -> &Device;

    /// Serves the others between rounds. It fails if the next rank's host has vanished.
    fn idle(&mut self) -> Result<()>;

    /// Makes the round's memory. Gives the keys to it, for the other rank of a pair.
    fn prepare(&mut self, round: &Round) -> Result<Value>;

    /// Takes the other rank's keys. Says whether this one may poll the last byte of a write.
    fn aim(&mut self, keys: &Value) -> Result<bool>;

    fn run<'a>(&'a mut self, round: Round, laps: Option<&'a mut Laps>) -> Running<'a>;

    /// The corrupt messages of this round so far.
    fn corrupt(&self) -> u64;
}

/// Runs a round on the ranks of this thread. `laps` are the first one's.
pub fn take_turns(
    ranks: &mut [Box<dyn Rank>],
    round: Round,
    mut laps: Option<&mut Laps>,
) -> Result<Vec<Tally>> {
    let unfinished = &Cell::new(ranks.len());
    let mut tallies = vec![Tally::default(); ranks.len()];
    let mut tasks: Vec<_> = (ranks.iter_mut().zip(&mut tallies))
        .map(|(rank, tally)| {
            let laps = laps.take();
            Box::pin(async move {
                let (start, stalled) = (Instant::now(), host::time_stalled());
                *tally = rank.run(round, laps).await?;
                tally.stalled = (host::time_stalled().saturating_sub(stalled), start.elapsed());
                tally.seat = Seat::now();
                tally.peak_resident_bytes = host::peak_resident_bytes().unwrap_or(0);
                unfinished.set(unfinished.get() - 1);
                // The others may still need a retransmission or a credit from this one.
                while unfinished.get() > 0 {
                    rank.idle()?;
                    yield_now().await;
                }
                Ok::<_, Error>(())
            })
        })
        .collect();
    let mut context = Context::from_waker(Waker::noop());
    let mut failure = None;
    while unfinished.get() > 0 && failure.is_none() {
        for task in &mut tasks {
            if let Poll::Ready(result) = task.as_mut().poll(&mut context) {
                failure = result.err();
                break;
            }
        }
    }
    drop(tasks);
    let corrupt: u64 = ranks.iter().map(|rank| rank.corrupt()).sum();
    match failure {
        None => Ok(tallies),
        Some(error) if corrupt == 0 => Err(error),
        Some(error) => Err(Error::new(
            error.kind(),
            format!("{corrupt} messages were corrupt, and then {error}"),
        )),
    }
}

pub async fn yield_now() {
    let mut polled = false;
    poll_fn(|_| if std::mem::replace(&mut polled, true) { Poll::Ready(()) } else { Poll::Pending })
        .await
}
