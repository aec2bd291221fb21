//! One setting: a sender that never pauses, and a receiver of a given speed.

use std::{collections::VecDeque, time::Duration};

use eagerlink::{
    Result,
    link::{Counters, Link, LinkAddress},
    units::Retry,
    verbs::Device,
};
use hdrhistogram::Histogram;

/// Every packet starts with its number, and is filled with that number's low byte.
pub const SEQUENCE_BYTES: usize = 8;

/// How long an acknowledged packet may take to show at the receiver.
const SETTLING: Duration = Duration::from_secs(1);

/// What stays the same over a sweep.
#[derive(Clone, Copy)]
pub struct Load {
    pub messages: u64,
    pub size: usize,
    pub window: u32,
    pub delay: Duration,
    pub depth: u32,
    pub patience: Duration,
}

/// What the receiver saw.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    /// Whole packets, each counted once.
    pub delivered: u64,
    /// Packets that were damaged, repeated or out of order.
    pub corrupt: u64,
    /// From the first packet to the last.
    pub elapsed: Duration,
}

/// The result of one setting.
#[derive(Clone, Copy, Default)]
pub struct Row {
    pub retry: Retry,
    pub link: Counters,
    pub tally: Tally,
    pub bytes_per_s: f64,
    /// From handing a packet to the link until its acknowledgement: median, 99%, longest.
    pub latency_ns: Option<[u64; 3]>,
    /// The sender gave up before it had sent everything.
    pub abandoned: bool,
}

impl Row {
    pub fn lost(&self) -> u64 {
        self.link.sent.saturating_sub(self.tally.delivered)
    }

    pub fn is_clean(&self) -> bool {
        !self.abandoned && self.link.failed() == 0 && self.is_accounted_for()
    }

    /// Whatever was acknowledged arrived, and nothing arrived that was not sent.
    pub fn is_accounted_for(&self) -> bool {
        let arrived = self.link.completed..=self.link.sent;
        self.tally.corrupt == 0 && arrived.contains(&self.tally.delivered)
    }
}

fn write_packet(packet: &mut [u8], number: u64) {
    packet.fill(number as u8);
    packet[..SEQUENCE_BYTES].copy_from_slice(&number.to_le_bytes());
}

pub struct Sender {
    pub link: Link,
    device: Device,
    retry: Retry,
    load: Load,
    packet: Vec<u8>,
    /// When each packet in flight was sent. One connection ends its packets in order.
    sent_at: VecDeque<Duration>,
    seen: Counters,
    latency: Histogram<u64>,
    /// The first send, and the latest end of one.
    span: Option<(Duration, Duration)>,
    abandoned: bool,
}

impl Sender {
    pub fn new(device: &Device, retry: Retry, load: Load) -> Result<Self> {
        let link = Link::builder().retry(retry).mtu(load.size).send_depth(load.window);
        Ok(Self {
            link: link.max_connections(0).open(device)?,
            device: device.clone(),
            retry,
            load,
            packet: vec![0; load.size],
            sent_at: VecDeque::new(),
            seen: Counters::default(),
            latency: Histogram::new(3).expect("three digits are within range"),
            span: None,
            abandoned: false,
        })
    }

    /// Sends at most a window. Returns how long it may then sleep, or `None` when it is done.
    pub fn step(&mut self, to: &LinkAddress, progress: &dyn Fn(u64)) -> Result<Option<Duration>> {
        self.take_note();
        let mut may_sleep = false;
        for _ in 0..self.load.window {
            write_packet(&mut self.packet, self.seen.sent);
            let (now, more) = (self.device.now(), self.seen.sent < self.load.messages);
            may_sleep = !(more && !self.abandoned && self.link.try_send(to, &self.packet)?);
            if !may_sleep {
                self.span.get_or_insert((now, now));
                self.sent_at.push_back(now);
            }
            self.take_note();
            if may_sleep {
                break;
            }
        }
        progress(self.seen.sent - self.seen.in_flight());
        let silence = self.span.map_or(Duration::ZERO, |(_, last)| self.device.now() - last);
        let left = self.patience().saturating_sub(silence);
        if left.is_zero() || self.abandoned {
            self.abandoned = true;
            self.link.disconnect(to)?;
            self.take_note();
            return Ok(None);
        }
        let done = self.seen.sent == self.load.messages && self.seen.in_flight() == 0;
        Ok((!done).then_some(if may_sleep { left } else { Duration::ZERO }))
    }

    /// Soft-RoCE with `retry_cnt` 7, and any device with `ack_timeout` 0, would wait for ever.
    fn patience(&self) -> Duration {
        let rnr = self.retry.min_rnr_timer.duration() + self.load.delay;
        self.load.patience + self.retry.time_to_failure().unwrap_or_default() + rnr
    }

    fn take_note(&mut self) {
        let (before, now) = (self.seen, self.device.now());
        self.seen = self.link.counters();
        let completed = (self.seen.completed - before.completed) as usize;
        let ended = completed + (self.seen.failed() - before.failed()) as usize;
        for sent_at in self.sent_at.drain(..ended).take(completed) {
            // The histogram grows to fit, so this cannot fail.
            let _ = self.latency.record((now - sent_at).as_nanos() as u64);
        }
        if let Some((_, last)) = self.span.as_mut().filter(|_| ended > 0) {
            *last = now;
        }
        // With no connection, every three packets would take a whole connection timeout.
        self.abandoned |= self.seen.unreachable > 0;
    }

    pub fn row(&self, tally: Tally) -> Row {
        let sending = self.span.map_or(Duration::ZERO, |(first, last)| last - first);
        let seconds = sending.max(tally.elapsed).as_secs_f64().max(1e-9);
        let latency = [0.5, 0.99, 1.0].map(|quantile| self.latency.value_at_quantile(quantile));
        Row {
            retry: self.retry,
            link: self.seen,
            tally,
            bytes_per_s: tally.delivered as f64 * self.load.size as f64 / seconds,
            latency_ns: (!self.latency.is_empty()).then_some(latency),
            abandoned: self.abandoned,
        }
    }
}

pub struct Receiver {
    pub link: Link,
    pub tally: Tally,
    device: Device,
    delay: Duration,
    packet: Vec<u8>,
    expected: Vec<u8>,
    next_number: u64,
    first_at: Option<Duration>,
    busy_until: Duration,
}

impl Receiver {
    pub fn new(device: &Device, retry: Retry, load: Load) -> Result<Self> {
        let link = Link::builder().retry(retry).mtu(load.size).receive_depth(load.depth);
        Ok(Self {
            link: link.send_depth(1).max_connections(1).open(device)?,
            tally: Tally::default(),
            device: device.clone(),
            delay: load.delay,
            packet: Vec::new(),
            expected: vec![0; load.size],
            next_number: 0,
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
            if self.link.try_recv(&mut self.packet)?.is_none() {
                return Ok(None);
            }
            let now = self.device.now();
            self.busy_until = now + self.delay;
            self.tally.elapsed = self.busy_until - *self.first_at.get_or_insert(now);
            self.check();
        }
    }

    fn check(&mut self) {
        let number = self.packet.first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes));
        write_packet(&mut self.expected, number);
        if number >= self.next_number && self.packet == self.expected {
            self.next_number = number.saturating_add(1);
            self.tally.delivered += 1;
        } else {
            self.tally.corrupt += 1;
        }
    }

    /// Takes what is left once the sender is done.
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
                None => return Ok(self.tally),
            }
        }
    }
}

/// Both ends in this thread, which makes a simulated run repeatable.
pub fn local(
    (here, there): &(Device, Device),
    retry: Retry,
    load: Load,
    progress: &dyn Fn(u64),
) -> Result<Row> {
    let mut sender = Sender::new(here, retry, load)?;
    let mut receiver = Receiver::new(there, retry, load)?;
    while let Some(sleep) = sender.step(&receiver.link.address(), progress)? {
        let sleep = receiver.step()?.map_or(sleep, |busy| busy.min(sleep));
        Link::wait_any(&mut [&mut sender.link, &mut receiver.link], sleep)?;
    }
    let tally = receiver.finish(sender.link.counters().completed)?;
    Ok(sender.row(tally))
}
