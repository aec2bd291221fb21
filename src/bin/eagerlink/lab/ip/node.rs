//! One TUN device and its link.

use std::{
    collections::BTreeMap,
    os::fd::BorrowedFd,
    time::{Duration, Instant},
};

use eagerlink::{
    Result,
    link::{Link, LinkAddress, LinkBuilder},
    verbs::Device,
};
use serde_json::{Value, json};

use super::{neighbours::Neighbours, rendezvous::Member, tun::Tun};
use crate::{
    common::{note, warn},
    lab::evidence::{Counts, accumulate, errors_of},
};

/// Packets in one direction before the other gets its turn.
const BATCH: usize = 16;
/// How long a node that does not take a connection may hold up the packets for the others.
const LONGEST_STALL: Duration = Duration::from_millis(50);

struct Peer {
    member: Member,
    /// Since when its packets have found no room while it is being connected to.
    stalled_since: Option<Instant>,
}

pub struct Node {
    pub own: Member,
    link: Link,
    tun: Tun,
    device: Device,
    counts_at_start: Counts,
    peers: BTreeMap<LinkAddress, Peer>,
    neighbours: Neighbours<LinkAddress>,
    mtu: usize,
    outgoing: Vec<u8>,
    outgoing_len: usize,
    /// The peers that have yet to get the packet in `outgoing`.
    owed: Vec<LinkAddress>,
    incoming: Vec<u8>,
    too_long: u64,
    /// Packets for a stalled peer.
    dropped: u64,
    /// Packets from a link that is no member, or that the kernel would not take.
    discarded: u64,
}

impl Node {
    pub fn new(name: &str, device: Device, settings: &LinkBuilder) -> Result<Self> {
        let link = settings.open(&device)?;
        let own = Member::new(link.address(), link.mtu_to(&link.address()));
        let tun = Tun::create(name)?;
        tun.set_mtu(own.mtu)?;
        note(format_args!(
            "{name}: {} on {}, {}",
            own.address.mode(),
            device.name(),
            device.retry()
        ));
        Ok(Self {
            own,
            link,
            tun,
            counts_at_start: Counts::of(&device),
            device,
            peers: BTreeMap::new(),
            neighbours: Neighbours::new(),
            mtu: own.mtu,
            outgoing: vec![0; 1 << 16],
            outgoing_len: 0,
            owed: Vec::new(),
            incoming: Vec::new(),
            too_long: 0,
            dropped: 0,
            discarded: 0,
        })
    }

    /// Takes `members` as all the nodes that there are now.
    pub fn meet(&mut self, members: &[Member]) -> Result<()> {
        let name = self.tun.name();
        let gone = self.peers.extract_if(.., |_, peer| !members.contains(&peer.member));
        for (address, _) in gone {
            self.link.disconnect(&address)?;
            self.neighbours.forget(address);
            self.owed.retain(|owed| *owed != address);
            note(format_args!("{name}: {address} has left"));
        }
        for &member in members.iter().filter(|it| it.address != self.own.address) {
            self.peers.entry(member.address).or_insert_with(|| {
                match members.len() {
                    2 => note(format_args!("{name}: the other end is {}", member.address)),
                    _ => note(format_args!("{name}: {} has joined", member.address)),
                }
                Peer { member, stalled_since: None }
            });
        }
        let limits = self.peers.iter().map(|(to, it)| it.member.mtu.min(self.link.mtu_to(to)));
        let mtu = limits.min().map_or(self.mtu, |least| least.min(self.own.mtu));
        if std::mem::replace(&mut self.mtu, mtu) != mtu {
            note(format_args!("{name}: the MTU is {mtu}"));
            self.tun.set_mtu(mtu).unwrap_or_else(warn);
        }
        Ok(())
    }

    /// Forwards some packets each way. Returns how long it may then sleep on [`Node::fds`].
    pub fn step(&mut self) -> Result<Duration> {
        let more = !self.peers.is_empty() && self.forward_incoming()? | self.forward_outgoing()?;
        let sleep = self.link.prepare_to_wait()?;
        Ok(if more { Duration::ZERO } else { sleep })
    }

    pub fn fds(&self) -> Result<impl Iterator<Item = BorrowedFd<'_>>> {
        // While the link has no room, the kernel's queue holds packets and then drops them.
        let reads = !self.peers.is_empty() && self.owed.is_empty();
        Ok([self.link.event_fd()?].into_iter().chain(reads.then(|| self.tun.fd())))
    }

    /// Returns whether there may be more.
    fn forward_incoming(&mut self) -> Result<bool> {
        for _ in 0..BATCH {
            let Some(from) = self.link.try_recv(&mut self.incoming)? else { return Ok(false) };
            let known = self.peers.contains_key(&from);
            if known {
                self.neighbours.learn(&self.incoming, from, Instant::now());
            }
            self.discarded += u64::from(!known || !self.tun.write(&self.incoming));
        }
        Ok(true)
    }

    /// Returns whether there may be more.
    fn forward_outgoing(&mut self) -> Result<bool> {
        for _ in 0..BATCH {
            if self.owed.is_empty() {
                let Some(len) = self.tun.read(&mut self.outgoing)? else { return Ok(false) };
                self.outgoing_len = len;
                match self.neighbours.target(&self.outgoing[..len]) {
                    Some(peer) => self.owed.push(peer),
                    None => self.owed.extend(self.peers.keys()),
                }
            }
            while let Some(&to) = self.owed.last() {
                if !self.send(&to)? {
                    return Ok(false);
                }
                self.owed.pop();
            }
        }
        Ok(true)
    }

    /// Returns whether `to` is done with the outgoing packet, in whatever way.
    fn send(&mut self, to: &LinkAddress) -> Result<bool> {
        if self.outgoing_len > self.mtu.min(self.link.mtu_to(to)) {
            self.too_long += 1;
            return Ok(true);
        }
        let sent = self.link.try_send(to, &self.outgoing[..self.outgoing_len])?;
        let holds_up_others = self.link.is_connecting(to) && self.peers.len() > 1;
        let Some(Peer { stalled_since, .. }) = self.peers.get_mut(to) else { return Ok(true) };
        if !holds_up_others {
            *stalled_since = None;
        } else if !sent && stalled_since.get_or_insert_with(Instant::now).elapsed() >= LONGEST_STALL
        {
            self.dropped += 1;
            return Ok(true);
        }
        Ok(sent)
    }

    pub fn counters(&self) -> Value {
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
            "dropped": self.dropped,
            "too_long": self.too_long,
            "received": link.received,
            "discarded": self.discarded + link.overflowed + link.malformed,
            "connects": link.connects,
            "reconnects": link.reconnects,
            "errors": errors_of(&self.link),
        })
    }

    /// Its counters, with its names and its device's counts.
    pub fn report(&self) -> Value {
        let mut report = json!({ "tun": self.tun.name(), "device": self.device.name() });
        let counts = Value::Object(self.counts_at_start.growth(&self.device).fields());
        [self.counters(), counts].iter().for_each(|it| accumulate(&mut report, it));
        report
    }
}
