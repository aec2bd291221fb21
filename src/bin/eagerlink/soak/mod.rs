//! `eagerlink soak`: a long run of verified traffic, with peers that come and go.

mod flags;
mod holdings;
mod hub;
mod peer;
mod problem;
mod report;
mod traffic;

use std::{
    sync::{
        Arc,
        atomic::Ordering::Relaxed,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use eagerlink::{Error, ErrorKind, Result};

pub use self::flags::Args;
use self::{hub::Hub, problem::Problem, report::Board};
use crate::common::{Outcome, Output, progress};

const WATCH_INTERVAL: Duration = Duration::from_millis(100);

pub fn run(args: Args, out: &Output) -> Result<Outcome> {
    if let Some(number) = args.serve {
        return Ok(peer::serve(&args, number));
    }
    let (start, board) = (Instant::now(), Arc::new(Board::new(&args)));
    let hub = Hub::assemble(args.clone(), board.clone())?;
    let problem = watch(hub, &args, &board)?;
    board.publish(problem, start.elapsed(), out)
}

/// Runs the hub on a thread of its own, so that this one can report it if it hangs.
fn watch(hub: Hub, args: &Args, board: &Board) -> Result<Option<Problem>> {
    let (sender, end) = mpsc::channel();
    thread::Builder::new()
        .spawn(move || sender.send(hub.run().err()))
        .map_err(|cause| Error::new(ErrorKind::Io, format!("cannot start a thread: {cause}")))?;
    let bar = progress("soak", Some(args.messages));
    // Silence is added up, not read off the clock, so that a suspended run is not a hung one.
    let (mut last, mut silence) = (0, Duration::ZERO);
    while silence <= args.timeout {
        match end.recv_timeout(WATCH_INTERVAL) {
            Ok(problem) => return Ok(problem),
            Err(RecvTimeoutError::Disconnected) => return Ok(Some(Problem::failure("a panic"))),
            Err(RecvTimeoutError::Timeout) => {}
        }
        let pulse = board.pulse.load(Relaxed);
        silence = if pulse == last { silence + WATCH_INTERVAL } else { Duration::ZERO };
        last = pulse;
        bar.set_position(board.tally().messages);
    }
    Ok(Some(Problem::hang(format_args!("no message moved for {:?}", args.timeout))))
}
