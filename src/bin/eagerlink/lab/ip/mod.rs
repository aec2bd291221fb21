//! `eagerlink lab ip`.

mod rendezvous;
mod signals;
mod tun;

use std::{sync::atomic::Ordering, time::Duration};

use eagerlink::{
    Result,
    link::{Link, LinkAddress, MAX_MTU, Mode},
    units::parse_size,
};
use serde_json::{Value, json};

use super::ends::{Devices, HostArgs};
use crate::common::{DeviceArgs, Outcome, Output, Table, note, usage, warn};
use rendezvous::{End, Rendezvous};
use tun::Tun;

/// The longest sleep, which bounds how late a signal or a restarted peer is noticed.
const LONGEST_SLEEP: Duration = Duration::from_millis(200);
/// Packets in one direction before the other gets its turn.
const BATCH: usize = 16;
/// The least that IPv4 works with.
const LEAST_MTU: usize = 68;

/// Carry IP between two TUN devices over RC, UC or UD, until interrupted
#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("end").args(["listen", "connect"]).required(true))]
#[command(mut_arg("listen", |flag| flag.help("Wait here for the other end")))]
#[command(mut_arg("connect", |flag| flag.help("Reach the other end here")))]
#[command(mut_arg("peer_device", |flag| flag.hide(true)))]
pub struct Args {
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    hosts: HostArgs,
    /// The TUN device to create; give it an address and bring it up with `ip`
    #[arg(long, value_name = "NAME", value_parser = tun::parse_name)]
    tun: String,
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

struct Tunnel {
    link: Link,
    tun: Tun,
    peer: Option<LinkAddress>,
    mtu: usize,
    outgoing: Vec<u8>,
    /// The length of a packet in `outgoing` that the link has had no room for.
    pending: Option<usize>,
    incoming: Vec<u8>,
    too_long: u64,
    /// Packets from another link than the peer, or that the kernel would not take.
    discarded: u64,
}

pub fn run(args: &Args, out: &Output) -> Result<Outcome> {
    let stop = signals::catch_stop_signals();
    let devices = Devices { flags: &args.device.port, params: args.device.params()? };
    let device = devices.for_two_processes()?;
    let link = Link::builder().mode(args.mode).mtu(args.mtu).open(&device)?;
    let (address, mtu) = (link.address(), link.mtu_to(&link.address()));
    let rendezvous = Rendezvous::new(&args.hosts)?;
    let tun = Tun::create(&args.tun)?;
    tun.set_mtu(mtu)?;
    let peers = rendezvous.start(End { address, mtu })?;
    note(format_args!("{}: {} on {}, {}", args.tun, args.mode, device.name(), device.retry()));
    let mut tunnel = Tunnel {
        link,
        tun,
        peer: None,
        mtu,
        outgoing: vec![0; 1 << 16],
        pending: None,
        incoming: Vec::new(),
        too_long: 0,
        discarded: 0,
    };
    let mut outcome = Ok(());
    while outcome.is_ok() && !stop.load(Ordering::Relaxed) {
        let met = peers.try_iter().try_for_each(|peer| tunnel.meet(peer?, mtu, &args.tun));
        outcome = met.and_then(|()| tunnel.step());
    }
    if tunnel.peer.is_some() || outcome.is_ok() {
        let counters = tunnel.counters();
        let mut table = Table::new(["counter", "count"]);
        for (name, count) in counters.as_object().into_iter().flatten() {
            table.row([name, &count.to_string()]);
        }
        out.report(&counters, table)?;
    }
    outcome.map(|()| Outcome::Fine)
}

impl Tunnel {
    fn meet(&mut self, peer: End, own_mtu: usize, name: &str) -> Result<()> {
        if let Some(old) = self.peer.replace(peer.address) {
            self.link.disconnect(&old)?;
        }
        let mtu = own_mtu.min(peer.mtu).min(self.link.mtu_to(&peer.address));
        if std::mem::replace(&mut self.mtu, mtu) != mtu {
            self.tun.set_mtu(mtu).unwrap_or_else(warn);
        }
        note(format_args!("{name}: the other end is {}; MTU {mtu}", peer.address));
        Ok(())
    }

    fn step(&mut self) -> Result<()> {
        let more = self.forward_incoming()? | self.forward_outgoing()?;
        let sleep = self.link.prepare_to_wait()?.min(LONGEST_SLEEP);
        if !more && !sleep.is_zero() {
            // While the link has no room, the kernel's queue holds packets and then drops them.
            self.tun.wait(
                self.peer.is_some() && self.pending.is_none(),
                self.link.event_fd()?,
                sleep,
            );
        }
        Ok(())
    }

    /// Returns whether there may be more.
    fn forward_incoming(&mut self) -> Result<bool> {
        for _ in 0..if self.peer.is_some() { BATCH } else { 0 } {
            let Some(from) = self.link.try_recv(&mut self.incoming)? else { return Ok(false) };
            self.discarded += u64::from(Some(from) != self.peer || !self.tun.write(&self.incoming));
        }
        Ok(self.peer.is_some())
    }

    /// Returns whether there may be more.
    fn forward_outgoing(&mut self) -> Result<bool> {
        let Some(peer) = self.peer else { return Ok(false) };
        for _ in 0..BATCH {
            if self.pending.is_none() {
                self.pending = self.tun.read(&mut self.outgoing)?;
            }
            let Some(len) = self.pending else { return Ok(false) };
            if len > self.mtu.min(self.link.mtu_to(&peer)) {
                self.too_long += 1;
            } else if !self.link.try_send(&peer, &self.outgoing[..len])? {
                return Ok(false);
            }
            self.pending = None;
        }
        Ok(true)
    }

    fn counters(&self) -> Value {
        let link = self.link.counters();
        json!({
            "sent": link.sent,
            "completed": link.completed,
            "in_flight": link.in_flight(),
            "retry_exceeded": link.retry_exceeded,
            "rnr_retry_exceeded": link.rnr_retry_exceeded,
            "other_errors": link.other_errors,
            "flushed": link.flushed,
            "unreachable": link.unreachable,
            "too_long": self.too_long,
            "received": link.received,
            "discarded": self.discarded + link.overflowed + link.malformed,
            "connects": link.connects,
            "reconnects": link.reconnects,
        })
    }
}
