//! `eagerlink lab ip`.

mod neighbours;
mod node;
mod rendezvous;
mod signals;
mod tun;

use std::{sync::atomic::Ordering, time::Duration};

use eagerlink::{
    Result,
    link::{Link, MAX_MTU, Mode},
    units::parse_size,
    verbs::Device,
};
use serde_json::{Value, json};

use super::evidence::accumulate;
use crate::common::{DeviceArgs, Devices, HostArgs, Outcome, Output, Table, usage};
use node::Node;
use rendezvous::{LEAST_MTU, Rendezvous};

/// The longest sleep, which bounds how late a signal, a new node or a stalled one is noticed.
const LONGEST_SLEEP: Duration = Duration::from_millis(50);

/// Carry IP between TUN devices over RC, UC or UD, until interrupted
#[derive(Debug, clap::Args)]
#[command(mut_arg("listen", |flag| flag.help("Wait here for other nodes")))]
#[command(mut_arg("connect", |flag| flag.help("Join the nodes of the listener here")))]
#[command(mut_arg("peer_device", |flag| flag.help("The device behind each --tun but the first [default: the same]")))]
pub struct Args {
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    hosts: HostArgs,
    /// The TUN devices to create, each a node; give them addresses and bring them up with `ip`
    #[arg(long, value_name = "NAME", value_parser = tun::parse_name)]
    #[arg(required = true, value_delimiter = ',')]
    tun: Vec<String>,
    /// Turn callers away while there are this many nodes, the listener's included [default: any]
    #[arg(long, value_name = "N", requires = "listen")]
    #[arg(value_parser = clap::value_parser!(u32).range(2..))]
    nodes: Option<u32>,
    /// How packets travel: rc, uc or ud
    #[arg(long, default_value_t)]
    mode: Mode,
    /// The longest packet; ud lowers it to fit one datagram
    #[arg(long, value_name = "SIZE", default_value_t = MAX_MTU, value_parser = parse_mtu)]
    mtu: usize,
}

fn parse_mtu(text: &str) -> Result<usize> {
    let mtu = parse_size(text)?.try_into().ok().filter(|it| (LEAST_MTU..=MAX_MTU).contains(it));
    mtu.ok_or_else(|| usage(format!("an MTU is {LEAST_MTU} to {MAX_MTU} bytes")))
}

pub fn run(args: &Args, out: &Output) -> Result<Outcome> {
    let stop = signals::catch_stop_signals();
    let devices = open_devices(args)?;
    let rendezvous = Rendezvous::new(&args.hosts)?;
    let settings = Link::builder().mode(args.mode).mtu(args.mtu);
    let nodes =
        args.tun.iter().zip(devices).map(|(name, device)| Node::new(name, device, &settings));
    let mut nodes = nodes.collect::<Result<Vec<_>>>()?;
    let most = args.nodes.map_or(usize::MAX, |most| most as usize);
    let lists = rendezvous.start(nodes.iter().map(|node| node.own).collect(), most)?;

    let mut met = false;
    let mut turn = || {
        for members in lists.try_iter() {
            let members = members?;
            met |= members.len() > 1;
            nodes.iter_mut().try_for_each(|node| node.meet(&members))?;
        }
        step(&mut nodes)
    };
    let mut outcome = Ok(());
    while outcome.is_ok() && !stop.load(Ordering::Relaxed) {
        outcome = turn();
    }
    if met || outcome.is_ok() {
        report(&nodes, out)?;
    }
    outcome.map(|()| Outcome::Fine)
}

/// One for each TUN device.
fn open_devices(args: &Args) -> Result<Vec<Device>> {
    let devices = Devices { flags: &args.device.port, params: args.device.params()? };
    let count = args.tun.len();
    if args.hosts.listen.is_some() || args.hosts.connect.is_some() {
        return Ok(vec![devices.for_two_processes()?; count]);
    }
    if count == 1 {
        return Err(usage(
            "one node has nobody to talk to: add --listen, --connect or another --tun",
        ));
    }
    let (first, second) = devices.pair()?;
    [Ok(first), Ok(second)].into_iter().chain((2..count).map(|_| devices.there(None))).collect()
}

fn step(nodes: &mut [Node]) -> Result<()> {
    let mut sleep = LONGEST_SLEEP;
    for node in nodes.iter_mut() {
        sleep = sleep.min(node.step()?);
    }
    let mut fds = Vec::new();
    for node in nodes.iter() {
        fds.extend(node.fds()?);
    }
    if !sleep.is_zero() {
        tun::wait(&fds, sleep);
    }
    Ok(())
}

/// The totals, and each node's own figures.
fn report(nodes: &[Node], out: &Output) -> Result<()> {
    let reports: Vec<_> = nodes.iter().map(Node::report).collect();
    let mut total = json!({});
    nodes.iter().for_each(|node| accumulate(&mut total, &node.counters()));

    let keys = |object: &Value| {
        Vec::from_iter(object.as_object().into_iter().flatten().map(|it| it.0.clone()))
    };
    let names = reports.iter().filter_map(|report| report["tun"].as_str());
    let mut table = Table::new(["counter"].into_iter().chain(names));
    for key in keys(&reports[0]).into_iter().filter(|key| reports[0][key].is_number()) {
        let counts =
            reports.iter().map(|it| it[&key].as_u64().map_or("-".into(), |n| n.to_string()));
        table.row([key.clone()].into_iter().chain(counts));
    }
    for status in keys(&total["errors"]) {
        let counts =
            reports.iter().map(|it| it["errors"][&status].as_u64().unwrap_or(0).to_string());
        table.row([status.clone()].into_iter().chain(counts));
    }
    total["nodes"] = reports.into();
    out.report(&total, table)
}
