//! The flags of the benchmarks.

use std::{ffi::OsString, time::Duration};

use clap::value_parser;
use eagerlink::{
    Config, Endpoint, Result,
    params::Params,
    units::{parse_duration, parse_size},
};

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Calls {
    Posted,
    Blocking,
}

#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Flags {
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
    pub fn open(&self, params: Params) -> Result<Endpoint> {
        let transport = match self.transport {
            Transport::Rc => eagerlink::Transport::Rc,
            Transport::Ud => eagerlink::Transport::Ud,
        };
        let (config, port) =
            (Config::default().params(params).transport(transport), &self.device.port);
        let config = self.sleep_after.into_iter().fold(config, Config::sleep_after);
        let config = port.device.iter().fold(config, Config::device);
        Endpoint::open(port.gid_index.into_iter().map(u32::from).fold(config, Config::gid_index))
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
        argv.extend((self.transport == Transport::Ud).then(|| "--transport=ud".into()));
        argv.extend(self.cpus.iter().map(|cpu| format!("--cpus={cpu}").into()));
        argv.extend(
            self.sleep_after.map(|idle| format!("--sleep-after={}us", idle.as_micros()).into()),
        );
        argv.extend(self.device.to_argv());
        argv
    }
}
