//! The flags of the benchmarks.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::value_parser;
use eagerlink::{
    Result,
    units::{parse_duration, parse_size},
};
use serde::{Deserialize, Serialize};

use crate::common::{DeviceArgs, OutputFile, usage};

pub const MAX_WINDOW: u64 = 1 << 16;
pub const MAX_ITERATIONS: u64 = 1 << 48;
pub const MAX_QPS: u64 = 1 << 12;

/// Two endpoints poll, as those of other benchmarks do. If one slept whenever the other lost its
/// CPU for a moment, the path would depend on the host's load.
const POLL_FOR: Duration = Duration::from_secs(10);

const VERBS: &str = "With --layer verbs";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Layer {
    Endpoint,
    Verbs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
pub enum Transport {
    Rc,
    Uc,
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
    Send,
    Write,
    Read,
    FetchAdd,
    CompareSwap,
}

impl Op {
    #[inline]
    pub fn is_atomic(self) -> bool {
        matches!(self, Self::FetchAdd | Self::CompareSwap)
    }

    /// Whether it brings something back.
    #[inline(always)]
    pub fn fetches(self) -> bool {
        self.is_atomic() || matches!(self, Self::Get | Self::Read)
    }

    /// The same operation, by the name that it has on `layer`.
    pub fn on(self, layer: Layer) -> Self {
        let names = match self {
            Self::Tag | Self::Send => [Self::Tag, Self::Send],
            Self::Put | Self::Write => [Self::Put, Self::Write],
            Self::Get | Self::Read => [Self::Get, Self::Read],
            Self::FetchAdd | Self::CompareSwap => [self; 2],
        };
        names[layer as usize]
    }
}

/// As its flag spells it.
pub fn word(choice: impl clap::ValueEnum) -> String {
    choice.to_possible_value().expect("no choice is skipped").get_name().into()
}

#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Flags {
    /// Go through the endpoint, or post bare work requests as perftest does
    #[arg(long, value_enum, default_value = "endpoint")]
    pub layer: Layer,
    /// The endpoint has tag, put and get; verbs have send, write and read; both have the atomics
    /// [default: tag, or send]
    #[arg(long, value_enum)]
    op: Option<Op>,
    /// Message sizes, such as 8,4K,1M, or 8..1M for the powers of two [default: a range that suits
    /// the test]
    #[arg(long, value_name = "SIZES", value_delimiter = ',', value_parser = sizes)]
    sizes: Vec<Sizes>,
    /// Timed iterations for each size [default: about a quarter of a second's; 10 for alltoall]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_ITERATIONS))]
    pub iters: Option<u64>,
    /// Time each size for this long, such as 10s
    #[arg(long, value_name = "TIME", value_parser = duration, conflicts_with = "iters")]
    pub duration: Option<Duration>,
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
    /// Posted requests in flight, each in a buffer of its own [default: by size, up to 64, or for
    /// each queue pair up to 128]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_WINDOW))]
    pub window: Option<u64>,
    /// Stream in both directions at once, and report their sum
    #[arg(long)]
    pub bidirectional: bool,
    /// The kind of queue pair. The endpoint has rc, and ud made reliable
    #[arg(long, value_enum, default_value = "rc")]
    pub transport: Transport,
    /// Where an endpoint's buffers are [default: heap]
    #[arg(long, value_enum)]
    pub memory: Option<Memory>,
    /// The CPUs to pin the ranks to, in turn; with --listen, the last one
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    pub cpus: Vec<usize>,
    /// How long an idle rank polls before it sleeps, which suspends its rings [default: 10s; for
    /// alltoall, the library's; for verbs, never]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub sleep_after: Option<Duration>,
    /// Give each message other bytes and check them all; the times include that work
    #[arg(long)]
    pub verify: bool,
    /// Show each figure beside that of a report that was saved from --json
    #[arg(long, value_name = "FILE.json")]
    pub baseline: Option<PathBuf>,
    /// Write the time of each iteration to this file, as CSV
    #[arg(long, value_name = "FILE")]
    pub samples: Option<OutputFile>,
    /// Print the results as CSV
    #[arg(long)]
    pub csv: bool,
    /// Plot the results by size
    #[arg(long, value_name = "FILE.svg", value_parser = OutputFile::svg())]
    pub plot: Option<OutputFile>,
    #[command(flatten)]
    pub device: DeviceArgs,
    /// Stream on this many queue pairs, each with its own --window and --iters [default: 1]
    #[arg(long, value_name = "N", help_heading = VERBS)]
    #[arg(value_parser = value_parser!(u64).range(1..=MAX_QPS))]
    pub qps: Option<u64>,
    /// Copy payloads of up to this size into the work request [default: for latency, the
    /// max_inline_data parameter; else 0]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, help_heading = VERBS)]
    pub inline: Option<u64>,
    /// Ask for the completion of each Nth request of a stream [default: up to 8K, 64 or half
    /// the window; else 1]
    #[arg(long, value_name = "N", help_heading = VERBS)]
    #[arg(value_parser = value_parser!(u64).range(1..=64))]
    pub signal_every: Option<u64>,
    /// Post this many requests of a stream behind one doorbell [default: 1]
    #[arg(long, value_name = "N", help_heading = VERBS)]
    #[arg(value_parser = value_parser!(u64).range(1..=MAX_WINDOW))]
    pub post_list: Option<u64>,
}

/// A run between two hosts.
#[derive(Debug, Default, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Hosts {
    /// Wait for one run from another host, which chooses what is measured, and reports
    #[arg(long, value_name = "ADDR:PORT")]
    #[arg(conflicts_with_all = ["connect", "peer_device", "samples", "plot", "baseline"])]
    pub listen: Option<String>,
    /// Run against a host that listens
    #[arg(long, value_name = "ADDR:PORT", conflicts_with = "peer_device")]
    pub connect: Option<String>,
}

impl Flags {
    pub fn op(&self) -> Op {
        self.op.unwrap_or(Op::Tag.on(self.layer))
    }

    pub fn sizes(&self) -> Vec<u64> {
        self.sizes.iter().flat_map(|sizes| sizes.0.iter().copied()).collect()
    }

    /// With the defaults of a run between two ranks.
    pub fn of_pair(mut self) -> Self {
        self.sleep_after = self.sleep_after.or((self.layer == Layer::Endpoint).then_some(POLL_FOR));
        self
    }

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
        argv.push(format!("--layer={}", word(self.layer)).into());
        argv.push(format!("--transport={}", word(self.transport)).into());
        argv.extend(self.cpus.iter().map(|cpu| format!("--cpus={cpu}").into()));
        argv.extend(
            self.sleep_after.map(|idle| format!("--sleep-after={}us", idle.as_micros()).into()),
        );
        argv.extend(self.device.to_argv());
        argv
    }
}

/// One size, or a range of them.
#[derive(Clone, Debug)]
struct Sizes(Vec<u64>);

fn sizes(text: &str) -> Result<Sizes> {
    let Some((least, most)) = text.split_once("..") else {
        return Ok(Sizes(vec![parse_size(text)?]));
    };
    let range = parse_size(least)?..=parse_size(most)?;
    let powers: Vec<_> = (0..64).map(|power| 1 << power).filter(|it| range.contains(it)).collect();
    match powers.is_empty() {
        true => Err(usage("the range holds no power of two; write the smaller size first")),
        false => Ok(Sizes(powers)),
    }
}

fn duration(text: &str) -> Result<Duration> {
    let duration = Some(parse_duration(text)?).filter(|duration| !duration.is_zero());
    duration.ok_or_else(|| usage("a run takes some time"))
}
