//! The flags of the benchmarks.

use std::{ffi::OsString, time::Duration};

use clap::value_parser;
use eagerlink::units::{parse_duration, parse_size};
use serde::{Deserialize, Serialize};

use super::round::Pattern;
use crate::common::{DeviceArgs, OutputFile};

pub const MAX_WINDOW: u64 = 1 << 16;
pub const MAX_ITERATIONS: u64 = 1 << 48;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Transport {
    Rc,
    Ud,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Memory {
    Heap,
    Registered,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
pub enum Calls {
    Posted,
    Blocking,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
pub enum Op {
    Tag,
    Put,
    Get,
    FetchAdd,
    CompareSwap,
}

impl Op {
    #[inline]
    pub fn is_atomic(self) -> bool {
        matches!(self, Self::FetchAdd | Self::CompareSwap)
    }

    pub fn latency_pattern(self) -> Pattern {
        match self {
            Self::Tag | Self::Put => Pattern::PingPong,
            Self::Get | Self::FetchAdd | Self::CompareSwap => Pattern::Fetch,
        }
    }
}

/// As its flag spells it.
pub fn word(choice: impl clap::ValueEnum) -> String {
    choice.to_possible_value().expect("no choice is skipped").get_name().into()
}

#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Flags {
    /// What to measure: tagged messages, or accesses to a window
    #[arg(long, value_enum, default_value = "tag")]
    pub op: Op,
    /// Message sizes, such as 8,4K,1M [default: a range that suits the test]
    #[arg(long, value_name = "SIZES", value_delimiter = ',', value_parser = parse_size)]
    pub sizes: Vec<u64>,
    /// Timed iterations for each size [default: about a quarter of a second's; 10 for alltoall]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_ITERATIONS))]
    pub iters: Option<u64>,
    /// Iterations before the timing starts [default: about a tenth of the default --iters]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(0..=MAX_ITERATIONS))]
    pub warmup: Option<u64>,
    /// Start each receive before its message is sent, as MPI programs do, or block in each call
    #[arg(long, value_enum, default_value = "posted")]
    pub calls: Calls,
    /// Receive from any peer, in place of naming the sender
    #[arg(long)]
    pub any_source: bool,
    /// Write each payload before it is sent, and read it when it has arrived
    #[arg(long)]
    pub touch: bool,
    /// Posted requests in flight, each in a buffer of its own; a stream's receiver replies after
    /// that many [default: by size, up to 64]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_WINDOW))]
    pub window: Option<u64>,
    /// Stream in both directions at once, and report their sum
    #[arg(long)]
    pub bidirectional: bool,
    /// Reliable connections, or reliable datagrams
    #[arg(long, value_enum, default_value = "rc")]
    pub transport: Transport,
    /// Where the buffers are
    #[arg(long, value_enum, default_value = "heap")]
    pub memory: Memory,
    /// The CPUs to pin the ranks to, in turn; with --listen, the last one
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    pub cpus: Vec<usize>,
    /// How long an idle rank polls before it sleeps, which suspends its rings [default: 10s; for
    /// alltoall, the library's]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub sleep_after: Option<Duration>,
    /// Give each message other bytes and check them all; the times include that work
    #[arg(long)]
    pub verify: bool,
    /// Write the time of each iteration to this file, as CSV
    #[arg(long, value_name = "FILE")]
    pub samples: Option<OutputFile>,
    /// Print the results as CSV
    #[arg(long)]
    pub csv: bool,
    /// Plot the results by size
    #[arg(long, value_name = "FILE.svg")]
    pub plot: Option<OutputFile>,
    #[command(flatten)]
    pub device: DeviceArgs,
}

/// A run between two hosts.
#[derive(Debug, Default, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Hosts {
    /// Wait for one run from another host, which chooses the sizes and counts, and reports
    #[arg(long, value_name = "ADDR:PORT")]
    #[arg(conflicts_with_all = ["connect", "peer_device", "samples", "plot"])]
    pub listen: Option<String>,
    /// Run against a host that listens
    #[arg(long, value_name = "ADDR:PORT", conflicts_with = "peer_device")]
    pub connect: Option<String>,
}

impl Flags {
    /// The flags of another rank on this host. With `--peer-device`, odd ranks use that.
    pub fn of_rank(&self, rank: usize) -> Self {
        let mut flags = self.clone();
        let port = &mut flags.device.port;
        port.device = port.peer_device.take().filter(|_| rank % 2 == 1).or(port.device.take());
        flags.cpus = self.cpus.iter().copied().cycle().skip(rank).take(1).collect();
        flags
    }

    /// The command line of a child. Its rounds tell it the rest.
    pub fn to_argv(&self) -> Vec<OsString> {
        let mut argv = vec!["bench".into(), "follow".into()];
        argv.extend((self.transport == Transport::Ud).then(|| "--transport=ud".into()));
        argv.extend(self.cpus.iter().map(|cpu| format!("--cpus={cpu}").into()));
        argv.extend(
            self.sleep_after.map(|idle| format!("--sleep-after={}us", idle.as_micros()).into()),
        );
        argv.extend(self.device.to_argv());
        argv
    }
}
