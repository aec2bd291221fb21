//! Two devices that reach each other, and what the cases share.

use std::{
    any::Any,
    collections::VecDeque,
    fmt::Debug,
    time::{Duration, Instant},
};

use eagerlink::{
    Error, ErrorKind,
    units::{Gid, Lid},
    verbs::{
        Buffer, Completion, CompletionQueue, Connected, Device, DeviceOptions, Init, Kind,
        QueuePair, QueuePairBuilder, Rc, Status, Ud,
    },
};

/// Longer than anything should take, even in an emulated machine.
pub const DEADLINE: Duration = Duration::from_secs(20);

/// Long enough for something that must not happen to show.
pub const A_WHILE: Duration = Duration::from_millis(30);

pub struct Rig {
    pub a: Device,
    pub b: Device,
    /// On a network that a test owns, this routes a multicast group to `b`.
    pub route_group: Option<fn() -> (Gid, Routed)>,
    options: DeviceOptions,
    names: [String; 2],
}

/// The network delivers a multicast group until this is dropped.
pub type Routed = Box<dyn Any>;

impl Rig {
    pub fn open(options: &DeviceOptions, a: &str, b: &str) -> eagerlink::Result<Self> {
        let (names, options) = ([a.into(), b.into()], options.clone());
        Ok(Self { a: options.open(a)?, b: options.open(b)?, route_group: None, options, names })
    }

    /// The same two devices, opened again.
    pub fn reopen(&self) -> Self {
        Self::open(&self.options, &self.names[0], &self.names[1]).unwrap()
    }

    /// Where Soft-RoCE is not as hardware is, a case says what it does instead.
    pub fn is_soft_roce(&self) -> bool {
        self.b.vendor_id() == 0xff_ffff
    }

    /// Whether the network is known to route multicast.
    pub fn is_managed(&self) -> bool {
        self.a.is_simulated() || self.route_group.is_some()
    }

    pub fn pair<K: Connected>(&self) -> Pair<K> {
        self.pair_with(|builder| builder)
    }

    pub fn pair_with<K: Connected>(&self, options: impl Options<K>) -> Pair<K> {
        Pair::connect(End::new(&self.a, &options), End::new(&self.b, &options))
    }

    pub fn datagram_pair(&self, options: impl Options<Ud>) -> Pair<Ud> {
        let [a, b] = [&self.a, &self.b]
            .map(|device| End::new(device, &options).then(|qp| qp.activate().unwrap()));
        Pair { a, b }
    }

    /// A multicast group, and whether the network delivers it to `b`. A real subnet would need a
    /// join at its administrator for that.
    pub fn multicast_group(&self) -> (Gid, Lid, Option<Routed>) {
        if let Some((group, routed)) = self.route_group.map(|route| route()) {
            return (group, Lid::new(0), Some(routed));
        }
        let routed = self.a.is_simulated().then(|| Box::new(()) as Routed);
        ("ff12:401b:ffff::5".parse().unwrap(), Lid::new(0xc001), routed)
    }
}

pub trait Options<K>: Fn(QueuePairBuilder<'_, K>) -> QueuePairBuilder<'_, K> {}
impl<K, F: Fn(QueuePairBuilder<'_, K>) -> QueuePairBuilder<'_, K>> Options<K> for F {}

/// A queue pair, its completion queue, and completions that nobody has asked for yet.
pub struct End<K, S = eagerlink::verbs::Rts> {
    pub qp: QueuePair<K, S>,
    pub cq: CompletionQueue,
    polled: VecDeque<Completion>,
}

impl<K: Kind> End<K, Init> {
    pub fn new(device: &Device, options: impl Options<K>) -> Self {
        Self::on(device.completion_queue(512).unwrap(), options(device.queue_pair()))
    }

    pub fn on(cq: CompletionQueue, builder: QueuePairBuilder<'_, K>) -> Self {
        Self { qp: builder.build(&cq).unwrap(), cq, polled: VecDeque::new() }
    }
}

impl<K, S> End<K, S> {
    pub fn then<T>(self, step: impl FnOnce(QueuePair<K, S>) -> QueuePair<K, T>) -> End<K, T> {
        End { qp: step(self.qp), cq: self.cq, polled: self.polled }
    }

    fn poll(&mut self) {
        while let Some(completion) = self.cq.poll().unwrap() {
            self.polled.push_back(completion);
        }
    }
}

/// Both ends are polled in every wait, because on `shm` each does its own share of the work.
pub struct Pair<K = Rc> {
    pub a: End<K>,
    pub b: End<K>,
}

impl<K: Connected> Pair<K> {
    pub fn connect(a: End<K, Init>, b: End<K, Init>) -> Self {
        let (to_a, to_b) = (a.qp.address(), b.qp.address());
        Self {
            a: a.then(|qp| qp.connect(&to_b).unwrap()),
            b: b.then(|qp| qp.connect(&to_a).unwrap()),
        }
    }

    pub fn reconnect(self) -> Self {
        Self::connect(self.a.then(|qp| qp.reset().unwrap()), self.b.then(|qp| qp.reset().unwrap()))
    }
}

impl<K: Kind> Pair<K> {
    #[track_caller]
    pub fn next_at_a(&mut self) -> Completion {
        self.until(|pair| pair.a.polled.pop_front())
    }

    #[track_caller]
    pub fn next_at_b(&mut self) -> Completion {
        self.until(|pair| pair.b.polled.pop_front())
    }

    #[track_caller]
    pub fn success_at_a(&mut self) -> Completion {
        successful(self.next_at_a())
    }

    #[track_caller]
    pub fn success_at_b(&mut self) -> Completion {
        successful(self.next_at_b())
    }

    /// The bytes of the next receive at `b`.
    #[track_caller]
    pub fn received(&mut self) -> Vec<u8> {
        self.success_at_b().into_buffers().flat_map(|buffer| buffer.to_vec()).collect()
    }

    #[track_caller]
    pub fn until<T>(&mut self, mut found: impl FnMut(&mut Self) -> Option<T>) -> T {
        until(&self.a.qp.device().clone(), || {
            self.a.poll();
            self.b.poll();
            found(self)
        })
    }

    /// Asserts that neither end has a completion within `time`.
    #[track_caller]
    pub fn assert_quiet(&mut self, time: Duration) {
        let end = self.a.qp.device().now() + time;
        self.until(|pair| (pair.a.qp.device().now() >= end).then_some(()));
        assert!(self.a.polled.is_empty(), "at a: {:?}", self.a.polled);
        assert!(self.b.polled.is_empty(), "at b: {:?}", self.b.polled);
    }
}

#[track_caller]
pub fn until<T>(device: &Device, mut found: impl FnMut() -> Option<T>) -> T {
    let (started, really_started) = (device.now(), Instant::now());
    loop {
        if let Some(value) = found() {
            return value;
        }
        let waited = device.now() - started;
        assert!(waited.max(really_started.elapsed()) < DEADLINE, "it never happened");
        device.sleep((waited / 8).clamp(Duration::from_micros(1), Duration::from_millis(1)));
    }
}

#[track_caller]
pub fn successful(completion: Completion) -> Completion {
    completion.result().unwrap();
    assert_eq!(completion.status(), Status::Success);
    completion
}

/// Bytes that differ with `seed`, and show a shift by any power of two.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let period: Vec<_> = (0..251).map(|index| ((index + seed) % 251 + 1) as u8).collect();
    let mut bytes = period.repeat(len / 251 + 1);
    bytes.truncate(len);
    bytes
}

pub fn filled(device: &Device, bytes: &[u8]) -> Buffer {
    let mut buffer = device.buffer(bytes.len().max(1)).unwrap();
    buffer.extend_from_slice(bytes).unwrap();
    buffer
}

/// Asserts that the call fails with this kind of error, and that its text has all these parts.
#[track_caller]
pub fn assert_fails<T: Debug>(
    result: Result<T, impl Into<Error>>,
    kind: ErrorKind,
    parts: &[&str],
) {
    let error = result.map_err(Into::into).unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    for part in parts {
        assert!(error.to_string().contains(part), "{part:?} is not in: {error}");
    }
}
