//! `eagerlink bench`: messages and accesses through the public `Endpoint` API.
//!
//! Rank 0 is this process. It decides on one [`round::Round`] after another, and its [`crew`] of
//! other ranks, which are child processes, another host, or on `sim` more endpoints in this thread,
//! runs each of them with it. The loops that are timed are in [`endpoint`].

mod crew;
mod endpoint;
mod flags;
mod follower;
mod host;
mod laps;
mod partner;
mod payload;
mod plot;
mod rank;
mod report;
mod round;
mod setup;
mod wait;

use std::time::Duration;

use eagerlink::{Error, ErrorKind, Result};

use crate::common::{Outcome, Output, note, progress, usage, warn};
use crew::Crew;
use flags::{Calls, Flags, Hosts, Op, word};
use report::{Measurement, Report};
use round::{Pattern, Round};

/// Without `--iters`, each size is timed for about this long.
const MEASURE_FOR: Duration = Duration::from_millis(250);

/// A trial of this length gives the speed, and time for a ring to be granted.
const TRIAL: Duration = Duration::from_millis(20);

/// Two ranks poll, as those of other benchmarks do. If one slept whenever the other lost its CPU
/// for a moment, the path would depend on the host's load.
const POLL_FOR: Duration = Duration::from_secs(10);

/// Measure latency, message rate and bandwidth
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    test: Test,
}

#[derive(Debug, clap::Subcommand)]
enum Test {
    /// Half the round trip of a ping-pong
    Latency(Pair),
    /// A one-way stream of small messages
    Rate(Pair),
    /// A one-way stream of large messages
    Bandwidth(Pair),
    /// Every rank sends to every other; with two ranks, an exchange
    Alltoall(Many),
    /// A rank that takes its orders from standard input
    #[command(hide = true)]
    Follow(Flags),
}

#[derive(Debug, clap::Args)]
struct Pair {
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    hosts: Hosts,
}

#[derive(Debug, clap::Args)]
struct Many {
    /// How many ranks, each a process of this host
    #[arg(long, value_name = "N", default_value_t = 4)]
    #[arg(value_parser = clap::value_parser!(u16).range(2..=1024))]
    ranks: u16,
    #[command(flatten)]
    flags: Flags,
}

pub fn run(args: Args, out: &Output) -> Result<Outcome> {
    const K: u64 = 1 << 10;
    let (name, pattern, sizes, Pair { mut flags, hosts }, ranks): (_, _, &[u64], _, _) =
        match args.test {
            Test::Latency(pair) => {
                let sizes = &[8, 64, 512, 4 * K, 32 * K, 256 * K, K * K];
                ("latency", pair.flags.op.latency_pattern(), sizes, pair, 2)
            }
            Test::Rate(pair) => ("rate", Pattern::Stream, &[8, 64, 512, 4 * K], pair, 2),
            Test::Bandwidth(pair) => {
                ("bandwidth", Pattern::Stream, &[4 * K, 32 * K, 256 * K, K * K, 4 * K * K], pair, 2)
            }
            Test::Alltoall(Many { ranks, flags }) => {
                let pair = Pair { flags, hosts: Hosts::default() };
                ("alltoall", Pattern::AllToAll, &[8, K, 32 * K], pair, ranks.into())
            }
            Test::Follow(flags) => return follower::follow_parent(&flags),
        };
    if pattern != Pattern::AllToAll {
        flags.sleep_after.get_or_insert(POLL_FOR);
    }
    if let Some(address) = &hosts.listen {
        return follower::follow_host(&flags, address, out);
    }
    if flags.csv && out.is_json() {
        return Err(Error::new(ErrorKind::InvalidInput, "give --csv or --json, not both"));
    }
    if flags.calls == Calls::Blocking && flags.window.replace(1).is_some_and(|window| window > 1) {
        warn("a blocking call has one message in flight, so --window is 1");
    }
    check(&flags, pattern)?;
    let sizes = if flags.op.is_atomic() { &[8] } else { sizes };
    let sizes = if flags.sizes.is_empty() { sizes } else { &flags.sizes };
    report::check_files(&flags)?;

    let mut crew = Crew::assemble(&flags, hosts.connect.as_deref(), ranks)?;
    let measurements = measure(&mut crew, &flags, name, pattern, sizes);
    let report = measurements.map(|measurements| Report::new(name, &flags, &crew, measurements));
    crew.dismiss(report.as_ref().err());
    let report = report?;
    report.publish(&flags, out)?;
    Ok(verdict(report.corrupt()))
}

fn check(flags: &Flags, pattern: Pattern) -> Result<()> {
    let op = word(flags.op);
    let refusal = if flags.op != Op::Tag && pattern == Pattern::AllToAll {
        format!("alltoall sends tagged messages; measure --op {op} with latency, rate or bandwidth")
    } else if flags.op != Op::Tag && flags.any_source {
        format!("--any-source is about receives, and --op {op} has none")
    } else if flags.op.is_atomic() && flags.sizes.iter().any(|&size| size != 8) {
        format!("--op {op} works on 8 bytes; leave out --sizes")
    } else if flags.bidirectional && pattern != Pattern::Stream {
        "--bidirectional is for rate and bandwidth".into()
    } else if flags.bidirectional && flags.op == Op::Tag && flags.calls == Calls::Blocking {
        "two blocking sends may wait for each other, so --bidirectional needs --calls posted".into()
    } else {
        return Ok(());
    };
    Err(usage(refusal))
}

fn verdict(corrupt: u64) -> Outcome {
    if corrupt == 0 {
        return Outcome::Fine;
    }
    note(format_args!(
        "error: {corrupt} messages were corrupt; if a params file vouches for this device's \
         placement order, check it with `eagerlink lab order`"
    ));
    Outcome::Problem
}

fn measure(
    crew: &mut Crew,
    flags: &Flags,
    name: &str,
    pattern: Pattern,
    sizes: &[u64],
) -> Result<Vec<Measurement>> {
    let on_shm = crew.device().provider() == "shm";
    let plan = |size| Round {
        pattern,
        op: flags.op,
        calls: flags.calls,
        bidirectional: flags.bidirectional,
        any_source: flags.any_source,
        size,
        warmup: 1,
        iterations: 1,
        window: flags
            .window
            .filter(|_| !pattern.is_latency())
            .unwrap_or_else(|| default_window(pattern, size, on_shm)),
        registered: flags.memory == flags::Memory::Registered,
        touch: flags.touch,
        verify: crew.verifies,
    };
    let rounds: Vec<_> = sizes.iter().copied().map(plan).collect();
    rounds.iter().try_for_each(|round| crew.check_memory(round))?;
    let bar = progress(name, Some(rounds.len() as u64));
    let each = |round| {
        let (round, corrupt) = choose_counts(crew, flags, round)?;
        let mut measurement = crew.run(round, flags.samples.is_some())?;
        measurement.tallies[0].corrupt += corrupt;
        bar.inc(1);
        Ok(measurement)
    };
    rounds.into_iter().map(each).collect()
}

/// Each place in a window is another buffer. For long messages on shared memory, that costs more in
/// cache misses than overlapping gains.
fn default_window(pattern: Pattern, size: u64, on_shm: bool) -> u64 {
    let bytes_in_flight: u64 = match pattern {
        Pattern::PingPong | Pattern::Fetch => 0,
        Pattern::Stream if on_shm => 256 << 10,
        Pattern::Stream => 2 << 20,
        Pattern::AllToAll => 4 << 20,
    };
    (bytes_in_flight / size.max(1)).clamp(1, 64)
}

/// Fills in the counts that the user left open. Also gives the corrupt messages of any trials.
fn choose_counts(crew: &mut Crew, flags: &Flags, mut round: Round) -> Result<(Round, u64)> {
    let mut corrupt = 0;
    let (warmup, iterations) = if round.pattern == Pattern::AllToAll {
        (1, 10)
    } else if crew.device().is_simulated() {
        // Not by time, so that a seed repeats a run.
        let iterations = ((2 << 20) / round.size.max(1)).clamp(4, 1000);
        (iterations.div_ceil(4), iterations)
    } else if let (Some(warmup), Some(iterations)) = (flags.warmup, flags.iters) {
        (warmup, iterations)
    } else {
        loop {
            let trial = crew.run(round, false)?;
            corrupt += trial.corrupt();
            if trial.elapsed() >= TRIAL && round.iterations > 1 {
                let scale = MEASURE_FOR.div_duration_f64(trial.elapsed());
                let iterations = ((round.iterations as f64 * scale) as u64).max(10);
                break (iterations.div_ceil(10), iterations);
            }
            let growth = TRIAL.div_duration_f64(trial.elapsed()).clamp(2.0, 50.0);
            round.iterations = (round.iterations as f64 * growth) as u64;
        }
    };
    (round.warmup, round.iterations) =
        (flags.warmup.unwrap_or(warmup), flags.iters.unwrap_or(iterations));
    Ok((round, corrupt))
}
