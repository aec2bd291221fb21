//! `eagerlink lab retry`.

mod conclusion;
mod heat_map;
mod remote;
mod report;
mod row;
mod trial;
mod words;

use std::time::Duration;

use eagerlink::{
    Result,
    link::MAX_MTU,
    units::{AckTimeout, Retry, RetryCount, RnrRetry, RnrTimer, parse_duration, parse_size},
};

use super::record::Setup;
use crate::common::{
    self, Devices, End, HostArgs, Outcome, Output, OutputFile, ParamsArgs, PortArgs, usage,
};
use remote::{COMMAND, Terms};
use row::{Load, MAX_DEPTH, MAX_SENDERS, Row, Run, Sweep};
use trial::SEQUENCE_BYTES;

const MAX_ROWS: usize = 1024;
const MAX_REPEAT: u32 = 1000;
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
    /// Numbers of senders to try, all sending to one receiver
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "1")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_SENDERS)))]
    senders: Vec<u32>,
    /// Runs of each row; on sim each has the next seed
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_REPEAT)))]
    repeat: u32,
    /// Packets that each sender sends in a run
    #[arg(long, value_name = "N", default_value_t = 1000)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=MAX_MESSAGES))]
    messages: u64,
    /// Lengths of the packets to try, each 8 to 65520
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "16K")]
    #[arg(value_parser = packet_size)]
    size: Vec<usize>,
    /// Numbers of packets that each sender keeps in flight
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "16")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_DEPTH)))]
    window: Vec<u32>,
    /// Times that the receiving application spends on each packet [default: 0]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_duration)]
    receiver_delay: Vec<Duration>,
    /// Receive buffers [default: 32]
    #[arg(long, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_DEPTH)))]
    receiver_depth: Option<u32>,
    /// Abandon a setting when no send has ended for this long, beyond its own time to failure
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = parse_duration)]
    patience: Duration,
    /// Print CSV in place of the table
    #[arg(long, conflicts_with = "listen")]
    csv: bool,
    /// Draw a heat map of the packets delivered and the sends that failed
    #[arg(long, value_name = "FILE.svg", value_parser = OutputFile::svg(), conflicts_with = "listen")]
    plot: Option<OutputFile>,
    /// Leave the title, the conclusion and the record of the run out of the plot
    #[arg(long, requires = "plot")]
    no_captions: bool,
}

fn packet_size(text: &str) -> Result<usize> {
    let size =
        parse_size(text)?.try_into().ok().filter(|it| (SEQUENCE_BYTES..=MAX_MTU).contains(it));
    size.ok_or_else(|| usage(format!("a packet has {SEQUENCE_BYTES} to {MAX_MTU} bytes")))
}

pub fn run(args: &Args, out: &Output) -> Result<Outcome> {
    if args.csv && out.is_json() {
        return Err(usage("--csv and --json both take standard output; choose one"));
    }
    let devices = Devices { flags: &args.port, params: common::load(args.files.builder())? };
    if let Some(address) = &args.hosts.listen {
        let (device, delays) = (devices.for_two_processes()?, args.receiver_delay.clone());
        let terms = Terms { end: End::of(&device), depth: args.receiver_depth, delays };
        return remote::serve(&terms, &device, address, out);
    }
    let settings = settings(args, devices.here()?.retry())?;
    loads(args, &args.receiver_delay, args.receiver_depth, settings.len())?;
    args.plot.iter().try_for_each(OutputFile::check)?;
    let sweep = sweep(args, &devices, &settings)?;
    let conclusion = conclusion::draw(&sweep);
    match args.csv {
        true => out.text(report::csv(&sweep))?,
        false => {
            out.report(&report::json(&sweep, &conclusion), report::text(&sweep, &conclusion))?
        }
    }
    if let Some(path) = &args.plot {
        let svg = heat_map::draw(&sweep, (!args.no_captions).then_some(&conclusion))?;
        path.write(|file| file.write_all(svg.as_bytes()))?;
    }
    let ran = sweep.rows.iter().any(|row| row.total.link.connects > 0);
    let sound = sweep.rows.iter().all(Row::is_accounted_for);
    Ok(if ran && sound { Outcome::Fine } else { Outcome::Problem })
}

fn sweep(args: &Args, devices: &Devices<'_>, settings: &[Retry]) -> Result<Sweep> {
    let (mut delays, mut depth) = (args.receiver_delay.clone(), args.receiver_depth);
    let (setup, remote) = match &args.hosts.connect {
        Some(address) => {
            let device = devices.for_two_processes()?;
            let (dialogue, terms) = remote::agree(address)?;
            depth = terms.depth.or(depth);
            if !terms.delays.is_empty() {
                delays = terms.delays;
            }
            (Setup::new(End::of(&device), terms.end), Some((device, dialogue)))
        }
        None => {
            let (here, there) = devices.pair()?;
            (Setup::new(End::of(&here), End::of(&there)), None)
        }
    };
    let loads = loads(args, &delays, depth, settings.len())?;
    let packets = |load: &Load| load.messages * u64::from(load.senders);
    let runs = settings.len() as u64 * u64::from(args.repeat);
    let bar = common::progress(COMMAND, Some(loads.iter().map(packets).sum::<u64>() * runs));
    let (mut rows, mut before) = (Vec::new(), 0);
    for (load, retry) in loads.iter().flat_map(|&load| settings.iter().map(move |&it| (load, it))) {
        bar.set_message(retry.to_string());
        let mut row = Row { load, retry, runs: Vec::new(), total: Run::default() };
        let mut all_latencies = row::latencies();
        for index in 0..args.repeat {
            let seed = setup.seed.map(|first| first.wrapping_add(index.into()));
            let progress = &|ended| bar.set_position(before + ended);
            let (run, latencies) = match &remote {
                Some((device, dialogue)) => {
                    dialogue.share(remote::trial(dialogue, device, retry, load, progress))?
                }
                None => trial::local(devices, retry, load, seed, progress)?,
            };
            // The histogram grows to fit, so this cannot fail.
            let _ = all_latencies.add(latencies);
            row.total.add(&run);
            row.runs.push(run);
            before += packets(&load);
        }
        row.total.latency_ns = row::quantiles(&all_latencies);
        rows.push(row);
    }
    if let Some((_, dialogue)) = remote {
        dialogue.say(&())?;
    }
    Ok(Sweep { setup, rows })
}

/// Each of `all` with each of `values`, once; or `all` if there are no values.
fn vary<T: Copy + PartialEq, V: Copy>(
    all: Vec<T>,
    values: &[V],
    set: fn(T, V) -> T,
) -> Result<Vec<T>> {
    if values.is_empty() {
        return Ok(all);
    }
    let mut varied = Vec::new();
    for next in all.iter().flat_map(|&one| values.iter().map(move |&value| set(one, value))) {
        if !varied.contains(&next) {
            varied.push(next);
            check_rows(varied.len())?;
        }
    }
    Ok(varied)
}

fn check_rows(count: usize) -> Result<()> {
    match count {
        ..=MAX_ROWS => Ok(()),
        _ => Err(usage(format!(
            "the lists make more than the {MAX_ROWS} settings that a sweep takes"
        ))),
    }
}

fn settings(args: &Args, default: Retry) -> Result<Vec<Retry>> {
    let all = vary(vec![default], &args.retry_cnt, Retry::with_retry_cnt)?;
    let all = vary(all, &args.ack_timeout, Retry::with_ack_timeout)?;
    let all = vary(all, &args.rnr_retry, Retry::with_rnr_retry)?;
    vary(all, &args.min_rnr_timer, Retry::with_min_rnr_timer)
}

fn loads(
    args: &Args,
    delays: &[Duration],
    depth: Option<u32>,
    settings: usize,
) -> Result<Vec<Load>> {
    let first = Load {
        senders: 1,
        messages: args.messages,
        size: SEQUENCE_BYTES,
        window: 1,
        delay: Duration::ZERO,
        depth: depth.unwrap_or(32),
        patience: args.patience,
    };
    let all = vary(vec![first], &args.senders, |load, senders| Load { senders, ..load })?;
    let all = vary(all, &args.size, |load, size| Load { size, ..load })?;
    let all = vary(all, &args.window, |load, window| Load { window, ..load })?;
    let all = vary(all, delays, |load, delay| Load { delay, ..load })?;
    check_rows(all.len() * settings).map(|()| all)
}
