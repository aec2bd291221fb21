//! `eagerlink lab retry`.

mod conclusion;
mod heat_map;
mod remote;
mod report;
mod trial;

use std::time::Duration;

use eagerlink::{
    Result,
    link::MAX_MTU,
    units::{AckTimeout, Retry, RetryCount, RnrRetry, RnrTimer, parse_duration, parse_size},
};
use serde_json::Value;

use super::{
    ends::{Devices, HostArgs},
    record,
};
use crate::common::{self, Outcome, Output, OutputFile, ParamsArgs, PortArgs, usage};
use trial::{Load, Row, SEQUENCE_BYTES};

const COMMAND: &str = "lab retry";
const MAX_SETTINGS: usize = 1024;
const MAX_MESSAGES: u64 = 10_000_000;

/// Sweep the retry settings over a link without flow control, and see which ones stop the losses
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    port: PortArgs,
    #[command(flatten)]
    files: ParamsArgs,
    #[command(flatten)]
    hosts: HostArgs,
    /// Values of retry_cnt to try, each 0 to 7
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "0,6")]
    retry_cnt: Vec<RetryCount>,
    /// Values of rnr_retry to try, each 0 to 7; 7 is without end
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "0,7")]
    rnr_retry: Vec<RnrRetry>,
    /// ACK timeouts to try, as codes or durations [default: the device's]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    ack_timeout: Vec<AckTimeout>,
    /// RNR timers to try, as codes or durations [default: the device's]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    min_rnr_timer: Vec<RnrTimer>,
    /// Packets to send with each setting
    #[arg(long, value_name = "N", default_value_t = 1000)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=MAX_MESSAGES))]
    messages: u64,
    /// The length of each packet, 8 to 65520
    #[arg(long, value_name = "SIZE", default_value = "16K", value_parser = packet_size)]
    size: usize,
    /// Packets that the sender keeps in flight
    #[arg(long, value_name = "N", default_value_t = 16)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=4096))]
    window: u32,
    /// What the receiving application spends on each packet [default: 0]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    receiver_delay: Option<Duration>,
    /// Receive buffers [default: 32]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=4096))]
    receiver_depth: Option<u32>,
    /// Abandon a setting when no send has ended for this long, beyond its own time to failure
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = parse_duration)]
    patience: Duration,
    /// Print CSV in place of the table
    #[arg(long, conflicts_with = "listen")]
    csv: bool,
    /// Draw a heat map of the delivered share
    #[arg(long, value_name = "FILE.svg", conflicts_with = "listen")]
    plot: Option<OutputFile>,
}

fn packet_size(text: &str) -> Result<usize> {
    let size =
        parse_size(text)?.try_into().ok().filter(|it| (SEQUENCE_BYTES..=MAX_MTU).contains(it));
    size.ok_or_else(|| usage(format!("a packet has {SEQUENCE_BYTES} to {MAX_MTU} bytes")))
}

/// A finished sweep.
struct Sweep {
    setup: Value,
    load: Load,
    rows: Vec<Row>,
}

pub fn run(args: &Args, out: &Output) -> Result<Outcome> {
    if args.csv && out.is_json() {
        return Err(usage("--csv and --json both take standard output; choose one"));
    }
    let devices = Devices { flags: &args.port, params: common::load(args.files.builder())? };
    if let Some(address) = &args.hosts.listen {
        return remote::serve(args, &devices.for_two_processes()?, address, out);
    }
    let settings = settings(args, devices.here()?.retry())?;
    args.plot.iter().try_for_each(OutputFile::check)?;
    let sweep = sweep(args, &devices, &settings)?;
    let conclusion = conclusion::draw(&sweep.rows).with_known_quirks(&sweep.setup["receiver"]);
    match args.csv {
        true => out.text(report::csv(&sweep))?,
        false => {
            out.report(&report::json(&sweep, &conclusion), report::text(&sweep, &conclusion))?
        }
    }
    if let Some(path) = &args.plot {
        let svg = heat_map::draw(&sweep, &conclusion)?;
        path.write(|file| file.write_all(svg.as_bytes()))?;
    }
    let ran = sweep.rows.iter().any(|row| row.link.connects > 0);
    let sound = sweep.rows.iter().all(Row::is_accounted_for);
    Ok(if ran && sound { Outcome::Fine } else { Outcome::Problem })
}

fn sweep(args: &Args, devices: &Devices<'_>, settings: &[Retry]) -> Result<Sweep> {
    let mut load = Load {
        messages: args.messages,
        size: args.size,
        window: args.window,
        delay: args.receiver_delay.unwrap_or_default(),
        depth: args.receiver_depth.unwrap_or(32),
        patience: args.patience,
    };
    let (setup, remote) = match &args.hosts.connect {
        Some(address) => {
            let device = devices.for_two_processes()?;
            let (dialogue, receiver) = remote::agree(address, &mut load)?;
            (record::setup(&record::describe(&device), &receiver), Some((device, dialogue)))
        }
        None => {
            let (here, there) = devices.pair()?;
            (record::setup(&record::describe(&here), &record::describe(&there)), None)
        }
    };
    let bar = common::progress(COMMAND, Some(settings.len() as u64 * load.messages));
    let mut rows = Vec::new();
    for &retry in settings {
        bar.set_message(retry.to_string());
        let before = rows.len() as u64 * load.messages;
        let progress = &|ended| bar.set_position(before + ended);
        rows.push(match &remote {
            Some((device, dialogue)) => {
                dialogue.share(remote::trial(dialogue, device, retry, load, progress))?
            }
            // Opening anew starts a simulated fabric from its seed, so that a row repeats alone.
            None => trial::local(&devices.pair()?, retry, load, progress)?,
        });
    }
    if let Some((_, dialogue)) = remote {
        dialogue.say(&Value::Null)?;
    }
    Ok(Sweep { setup, load, rows })
}

/// Every combination, once.
fn settings(args: &Args, default: Retry) -> Result<Vec<Retry>> {
    fn vary<T: Copy>(all: Vec<Retry>, values: &[T], set: fn(Retry, T) -> Retry) -> Vec<Retry> {
        if values.is_empty() {
            return all;
        }
        let mut seen = std::collections::HashSet::new();
        let varied = all.iter().flat_map(|&retry| values.iter().map(move |&it| set(retry, it)));
        varied.filter(|&retry| seen.insert(retry)).collect()
    }
    let all = vary(vec![default], &args.retry_cnt, Retry::with_retry_cnt);
    let all = vary(all, &args.ack_timeout, Retry::with_ack_timeout);
    let all = vary(all, &args.rnr_retry, Retry::with_rnr_retry);
    let all = vary(all, &args.min_rnr_timer, Retry::with_min_rnr_timer);
    match all.len() {
        ..=MAX_SETTINGS => Ok(all),
        count => Err(usage(format!("that is {count} settings; a sweep takes {MAX_SETTINGS}"))),
    }
}
