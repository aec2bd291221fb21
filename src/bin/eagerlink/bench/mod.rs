//! `eagerlink bench`: latency, rate and bandwidth, through the [`endpoint`] or on bare [`verbs`].
//!
//! Rank 0 is this process. It decides on one [`round::Round`] after another, and its [`crew`] of
//! other ranks, which are child processes, another host, or on `sim` more ranks in this thread,
//! runs each of them with it.

mod baseline;
mod crew;
mod crowding;
mod endpoint;
mod flags;
mod follower;
mod host;
mod laps;
mod measure;
mod measurement;
mod partner;
mod payload;
mod plan;
mod plot;
mod rank;
mod report;
mod round;
mod setup;
mod text;
mod verbs;
mod wait;

use eagerlink::Result;

use crate::common::{Outcome, Output, progress, usage, warn};
use baseline::Baseline;
use crew::Crew;
use flags::{Flags, Hosts};
use measurement::{Measurement, verdict};
use report::Report;
use round::Pattern;

/// Measure latency, message rate and bandwidth
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    test: Test,
}

#[derive(Debug, clap::Subcommand)]
enum Test {
    /// Half the round trip of a ping-pong, or all of a read's or an atomic's
    Latency(Pair),
    /// A stream of small messages
    Rate(Pair),
    /// A stream of large messages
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
    hosts: Hosts,
    #[command(flatten)]
    flags: Flags,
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
    let (name, pattern, sizes, Pair { flags, hosts }, ranks): (_, _, &[u64], _, _) = match args.test
    {
        Test::Latency(pair) => {
            let sizes = &[8, 64, 512, 4 * K, 32 * K, 256 * K, K * K];
            ("latency", Pattern::latency_of(pair.flags.op()), sizes, pair, 2)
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
    plan::check(&flags, pattern)?;
    if let Some(address) = &hosts.listen {
        plan::warn_listener(&flags);
        return follower::follow_host(flags, address, out);
    }
    if flags.csv && out.is_json() {
        return Err(usage("give --csv or --json, not both"));
    }
    let baseline = flags.baseline.as_ref().map(|file| Baseline::open(file, pattern)).transpose()?;
    let sizes = baseline.as_ref().map_or_else(|| sizes.into(), Baseline::sizes);
    if baseline.is_some() && flags.sizes().iter().any(|size| !sizes.contains(size)) {
        warn(
            "the baseline lacks some of these sizes; leave out --sizes to measure those that it has",
        );
    }
    report::check_files(&flags)?;

    let of_ranks =
        if pattern == Pattern::AllToAll { flags.clone() } else { flags.clone().of_pair() };
    let mut crew = Crew::assemble(&of_ranks, hosts.connect.as_deref(), ranks)?;
    let report = measure_all(&mut crew, &flags, name, pattern, &sizes)
        .map(|measurements| Report::new(name, &flags, &crew, measurements, baseline));
    crew.dismiss(report.as_ref().err());
    let report = report?;
    report.publish(&flags, out)?;
    Ok(verdict(report.corrupt()))
}

fn measure_all(
    crew: &mut Crew,
    flags: &Flags,
    name: &str,
    pattern: Pattern,
    default_sizes: &[u64],
) -> Result<Vec<Measurement>> {
    let mut rounds = plan::rounds(flags, pattern, default_sizes, crew.device())?;
    rounds.iter_mut().for_each(|round| round.verify = crew.verifies);
    rounds.iter().try_for_each(|round| crew.check_memory(round))?;
    let bar = progress(name, Some(rounds.len() as u64));
    let each = |round| measure::measure(crew, flags, round).inspect(|_| bar.inc(1));
    rounds.into_iter().map(each).collect()
}
