//! Running the ranks of a simulated fabric on one thread.

use std::{
    cell::Cell,
    future::poll_fn,
    task::{Context, Poll, Waker},
};

use eagerlink::{Error, Result};

use super::{Laps, Rank, Round, Tally};

/// Runs a round on the ranks of this thread. `laps` are the first one's.
pub fn take_turns(
    ranks: &mut [Rank],
    round: Round,
    mut laps: Option<&mut Laps>,
) -> Result<Vec<Tally>> {
    let unfinished = &Cell::new(ranks.len());
    let mut tallies = vec![Tally::default(); ranks.len()];
    let mut tasks: Vec<_> = (ranks.iter_mut().zip(&mut tallies))
        .map(|(rank, tally)| {
            let laps = laps.take();
            Box::pin(async move {
                *tally = rank.run(round, laps).await?;
                unfinished.set(unfinished.get() - 1);
                // The others may still need a retransmission or a credit from this one.
                while unfinished.get() > 0 {
                    rank.endpoint.progress();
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
    let corrupt: u64 = ranks.iter().map(|rank| rank.payloads.corrupt()).sum();
    match failure {
        None => Ok(tallies),
        Some(error) if corrupt == 0 => Err(error),
        Some(error) => Err(Error::new(
            error.kind(),
            format!("{corrupt} messages were corrupt, and then {error}"),
        )),
    }
}

async fn yield_now() {
    let mut polled = false;
    poll_fn(|_| if std::mem::replace(&mut polled, true) { Poll::Ready(()) } else { Poll::Pending })
        .await
}
