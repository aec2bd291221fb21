//! One run: senders that never pause, and a receiver of a given speed.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use eagerlink::{
    Result,
    link::{Counters, Link, LinkAddress},
    units::Retry,
    verbs::Device,
};

use super::row::{Latencies, Load, Run, Tally, latencies, quantiles};
use crate::{
    common::Devices,
    lab::evidence::{Counts, errors_of},
};

/// Every packet starts with its number, and is filled with that number's low byte.
pub const SEQUENCE_BYTES: usize = 8;

/// How long an acknowledged packet may take to show at the receiver.
const SETTLING: Duration = Duration::from_secs(1);

/// Senders after the first start up to this much later, since real ones are never in step.
const LONGEST_HEAD_START_NS: u64 = 100_000;

fn write_packet(packet: &mut [u8], number: u64) {
    packet.fill(number as u8);
    packet[..SEQUENCE_BYTES].copy_from_slice(&number.to_le_bytes());
}

struct Sender {
    link: Link,
    device: Device,
    retry: Retry,
    load: Load,
    packet: Vec<u8>,
    starts_at: Duration,
    /// When each packet in flight was sent. One connection ends its packets in order.
    sent_at: VecDeque<Duration>,
    seen: Counters,
    /// The first send, and the latest end of one.
    span: Option<(Duration, Duration)>,
    abandoned: bool,
}

impl Sender {
    fn new(device: &Device, retry: Retry, load: Load) -> Result<Self> {
        let link = Link::builder().retry(retry).mtu(load.size).send_depth(load.window);
        Ok(Self {
            link: link.max_connections(0).open(device)?,
            device: device.clone(),
            retry,
            load,
            packet: vec![0; load.size],
            starts_at: Duration::ZERO,
            sent_at: VecDeque::new(),
            seen: Counters::default(),
            span: None,
            abandoned: false,
        })
    }

    /// Sends at most a window. Returns how long it may then sleep, or `None` when it is done.
    fn step(&mut self, to: &LinkAddress, latencies: &mut Latencies) -> Result<Option<Duration>> {
        let early = self.starts_at.saturating_sub(self.device.now());
        if !early.is_zero() {
            return Ok(Some(early));
        }
        self.take_note(latencies);
        if self.is_done() {
            return Ok(None);
        }
        let mut may_sleep = false;
        for _ in 0..self.load.window {
            write_packet(&mut self.packet, self.seen.sent);
            let (now, more) = (self.device.now(), self.seen.sent < self.load.messages);
            may_sleep = !(more && !self.abandoned && self.link.try_send(to, &self.packet)?);
            if !may_sleep {
                self.span.get_or_insert((now, now));
                self.sent_at.push_back(now);
            }
            self.take_note(latencies);
            if may_sleep {
                break;
            }
        }
        let silence = self.span.map_or(Duration::ZERO, |(_, last)| self.device.now() - last);
        let left = self.patience().saturating_sub(silence);
        if left.is_zero() || self.abandoned {
            self.abandoned = true;
            self.link.disconnect(to)?;
            self.take_note(latencies);
            return Ok(None);
        }
        Ok((!self.is_done()).then_some(if may_sleep { left } else { Duration::ZERO }))
    }

    fn is_done(&self) -> bool {
        self.seen.sent == self.load.messages && self.seen.in_flight() == 0
    }

    /// Soft-RoCE with `retry_cnt` 7, and any device with `ack_timeout` 0, would wait for ever.
    fn patience(&self) -> Duration {
        let rnr = self.retry.min_rnr_timer.duration() + self.load.delay;
        self.load.patience + self.retry.time_to_failure().unwrap_or_default() + rnr
    }

    fn take_note(&mut self, latencies: &mut Latencies) {
        let (before, now) = (self.seen, self.device.now());
        self.seen = self.link.counters();
        let completed = (self.seen.completed - before.completed) as usize;
        let ended = completed + (self.seen.failed() - before.failed()) as usize;
        for sent_at in self.sent_at.drain(..ended).take(completed) {
            // The histogram grows to fit, so this cannot fail.
            let _ = latencies.record((now - sent_at).as_nanos() as u64);
        }
        if let Some((_, last)) = self.span.as_mut().filter(|_| ended > 0) {
            *last = now;
        }
        // With no connection, every three packets would take a whole connection timeout.
        self.abandoned |= self.seen.unreachable > 0;
    }
}

/// All the senders of a run, in one thread.
pub struct Senders {
    all: Vec<Sender>,
    /// Each port that they use, with its counts at the start.
    ports: Vec<(Device, Counts)>,
    seed: Option<u64>,
    latencies: Latencies,
}

impl Senders {
    /// The senders take `ports` in turn.
    pub fn new(ports: Vec<Device>, retry: Retry, load: Load, seed: Option<u64>) -> Result<Self> {
        let on_ports = ports.iter().cycle().take(load.senders as usize);
        let mut all =
            on_ports.map(|port| Sender::new(port, retry, load)).collect::<Result<Vec<_>>>()?;
        let ports: Vec<_> =
            ports.into_iter().map(|port| (port.clone(), Counts::of(&port))).collect();
        let mut state = seed.unwrap_or(0);
        for sender in &mut all[1..] {
            state = state.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
            sender.starts_at =
                sender.device.now() + Duration::from_nanos(state % LONGEST_HEAD_START_NS);
        }
        Ok(Self { all, ports, seed, latencies: latencies() })
    }

    /// Gives each its turn. Returns how long they may then sleep, or `None` when all are done.
    pub fn step(&mut self, to: &LinkAddress, progress: &dyn Fn(u64)) -> Result<Option<Duration>> {
        let mut sleep = None;
        for sender in &mut self.all {
            sleep = sender.step(to, &mut self.latencies)?.into_iter().chain(sleep).min();
        }
        progress(self.all.iter().map(|it| it.seen.sent - it.seen.in_flight()).sum());
        Ok(sleep)
    }

    /// Sleeps on their links, and on `other`.
    pub fn wait(&mut self, other: Option<&mut Link>, time: Duration) -> Result<()> {
        let mut links: Vec<_> = self.all.iter_mut().map(|it| &mut it.link).chain(other).collect();
        Link::wait_any(&mut links, time)
    }

    pub fn acknowledged(&self) -> u64 {
        self.all.iter().map(|sender| sender.seen.completed).sum()
    }

    pub fn finish(self, tally: Tally) -> (Run, Latencies) {
        let spans = || self.all.iter().filter_map(|sender| sender.span);
        let sending = spans().map(|it| it.1).max().zip(spans().map(|it| it.0).min());
        let counts = self.ports.iter().map(|(port, before)| before.growth(port));
        let mut run = Run {
            seed: self.seed,
            counts: counts.fold(Counts::default(), Counts::plus).with_overflows(tally.overflows),
            delivered: tally.delivered,
            corrupt: tally.corrupt,
            elapsed: sending
                .map_or(Duration::ZERO, |(last, first)| last - first)
                .max(tally.elapsed),
            latency_ns: quantiles(&self.latencies),
            ..Run::default()
        };
        for Sender { link, seen, abandoned, .. } in &self.all {
            run.add(&Run {
                link: *seen,
                errors: errors_of(link),
                abandoned: *abandoned,
                ..Run::default()
            });
        }
        (run, self.latencies)
    }
}

pub struct Receiver {
    pub link: Link,
    tally: Tally,
    device: Device,
    counts_at_start: Counts,
    delay: Duration,
    packet: Vec<u8>,
    expected: Vec<u8>,
    next_numbers: HashMap<LinkAddress, u64>,
    first_at: Option<Duration>,
    busy_until: Duration,
}

impl Receiver {
    pub fn new(device: &Device, retry: Retry, load: Load) -> Result<Self> {
        let link = Link::builder().retry(retry).mtu(load.size).receive_depth(load.depth);
        Ok(Self {
            link: link.send_depth(1).max_connections(load.senders).open(device)?,
            tally: Tally::default(),
            device: device.clone(),
            counts_at_start: Counts::of(device),
            delay: load.delay,
            packet: Vec::new(),
            expected: vec![0; load.size],
            next_numbers: HashMap::new(),
            first_at: None,
            busy_until: Duration::ZERO,
        })
    }

    /// Takes what it has time for. Returns how long it is still busy, or `None` if it is idle.
    pub fn step(&mut self) -> Result<Option<Duration>> {
        loop {
            let now = self.device.now();
            if now < self.busy_until {
                return Ok(Some(self.busy_until - now));
            }
            let Some(from) = self.link.try_recv(&mut self.packet)? else { return Ok(None) };
            let now = self.device.now();
            self.busy_until = now + self.delay;
            self.tally.elapsed = self.busy_until - *self.first_at.get_or_insert(now);
            self.check(from);
        }
    }

    fn check(&mut self, from: LinkAddress) {
        let number = self.packet.first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes));
        write_packet(&mut self.expected, number);
        let next_number = self.next_numbers.entry(from).or_default();
        if number >= *next_number && self.packet == self.expected {
            *next_number = number.saturating_add(1);
            self.tally.delivered += 1;
        } else {
            self.tally.corrupt += 1;
        }
    }

    /// Takes what is left once the senders are done.
    pub fn finish(&mut self, acknowledged: u64) -> Result<Tally> {
        let mut waited = Duration::ZERO;
        loop {
            let started = self.device.now();
            match self.step()? {
                Some(busy) => self.link.wait(busy)?,
                None if self.tally.delivered < acknowledged && waited < SETTLING => {
                    self.link.wait(SETTLING)?;
                    waited += self.device.now() - started;
                }
                None => {
                    let overflows = self.counts_at_start.growth(&self.device).overflows();
                    return Ok(Tally { overflows, ..self.tally });
                }
            }
        }
    }
}

/// All ends in this thread, which makes a simulated run repeatable.
pub fn local(
    devices: &Devices<'_>,
    retry: Retry,
    load: Load,
    seed: Option<u64>,
    progress: &dyn Fn(u64),
) -> Result<(Run, Latencies)> {
    // Opening anew starts a simulated fabric from its seed, so that a run repeats alone.
    let (here, there) = devices.pair_with_seed(seed)?;
    let adapters = if here.is_simulated() { load.senders } else { 1 };
    let others = (1..adapters).map(|_| devices.here_with_seed(seed));
    let ports = [Ok(here)].into_iter().chain(others).collect::<Result<_>>()?;
    let mut receiver = Receiver::new(&there, retry, load)?;
    let mut senders = Senders::new(ports, retry, load, seed)?;
    while let Some(sleep) = senders.step(&receiver.link.address(), progress)? {
        let sleep = receiver.step()?.map_or(sleep, |busy| busy.min(sleep));
        senders.wait(Some(&mut receiver.link), sleep)?;
    }
    let tally = receiver.finish(senders.acknowledged())?;
    Ok(senders.finish(tally))
}
