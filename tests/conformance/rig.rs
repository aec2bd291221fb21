//! Two devices that reach each other, and what the cases share.

use std::{
    collections::VecDeque,
    env,
    fmt::Debug,
    process::Command,
    sync::atomic::Ordering,
    time::{Duration, Instant},
};

use eagerlink::{
    Error, ErrorKind,
    sim::Fabric,
    units::{Gid, Lid},
    verbs::{
        Buffer, Completion, CompletionQueue, Connected, Device, Init, Kind, QueuePair,
        QueuePairBuilder, Rc, Status, Ud,
    },
};

use crate::mlx5_rig;

/// Longer than anything should take, even in an emulated machine.
pub const DEADLINE: Duration = Duration::from_secs(20);

/// Long enough for something that must not happen to show.
pub const A_WHILE: Duration = Duration::from_millis(30);

const SEED: u64 = 7;

pub struct Rig {
    pub a: Device,
    pub b: Device,
    names: [String; 2],
    network: Network,
}

enum Network {
    Simulated(Fabric),
    Veth,
    Unmanaged,
}

pub fn on_shm(case: fn(&Rig)) {
    case(&Rig::new("shm", "shm", Network::Unmanaged));
}

pub fn on_sim(case: fn(&Rig)) {
    println!("seed {SEED}");
    let fabric = Fabric::new(&format!("seed={SEED}")).unwrap();
    let name = fabric.device_name();
    case(&Rig::new(&name, &name, Network::Simulated(fabric)));
}

pub fn on_rxe(case: fn(&Rig)) {
    case(&Rig::new("rxe0", "rxe1", Network::Veth));
}

pub fn on_mlx5(case: fn(&Rig)) {
    mlx5_rig::run_with(&mlx5_rig::ADAPTERS, &[], || {
        case(&Rig::new("mlx5_0", "mlx5_1", Network::Unmanaged));
        // The rig checks that nothing is left, which these cases do not intend.
        if std::thread::current().name().is_some_and(|test| test.contains("::leaks::")) {
            mlx5_rig::controls().live_objects.store(0, Ordering::Relaxed);
        }
    });
}

pub fn on_named(case: fn(&Rig)) {
    let name = |variable| env::var(variable).expect("run scripts/conformance DEVICE");
    case(&Rig::new(&name("CONFORMANCE_DEVICE"), &name("CONFORMANCE_PEER"), Network::Unmanaged));
}

impl Rig {
    fn new(a: &str, b: &str, network: Network) -> Self {
        let [first, second] = [a, b].map(|name| Device::open(name).unwrap());
        Self { a: first, b: second, names: [a.into(), b.into()], network }
    }

    /// The same two devices, opened again.
    pub fn reopen(&self) -> Self {
        Self::new(&self.names[0], &self.names[1], Network::Unmanaged)
    }

    /// Where Soft-RoCE is not as hardware is, a case says what it does instead.
    pub fn is_soft_roce(&self) -> bool {
        self.b.vendor_id() == 0xff_ffff
    }

    /// Whether the network is the test's own, so that it is known to route multicast.
    pub fn is_managed(&self) -> bool {
        !matches!(self.network, Network::Unmanaged)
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

    /// Loses this share of the packets from `a` to `b`, until the result is dropped.
    pub fn lose(&self, percent: u32) -> Undo {
        match &self.network {
            Network::Simulated(fabric) => {
                fabric.set_loss(f64::from(percent) / 100.0).unwrap();
                let fabric = fabric.clone();
                Undo(Box::new(move || fabric.set_loss(0.0).unwrap()))
            }
            Network::Veth => Undo::commands(
                &format!("tc qdisc add dev veth0 root netem loss {percent}%"),
                "tc qdisc del dev veth0 root",
            ),
            Network::Unmanaged => unreachable!("this rig cannot lose packets"),
        }
    }

    /// A multicast group, and whether the network delivers it to `b`. A real subnet would need a
    /// join at its administrator for that.
    pub fn multicast_group(&self) -> (Gid, Lid, Option<Undo>) {
        let (group, lid) = ("ff12:401b:ffff::5".parse().unwrap(), Lid::new(0xc001));
        match self.network {
            Network::Simulated(_) => (group, lid, Some(Undo(Box::new(|| ())))),
            Network::Unmanaged => {
                let routed = env::var_os("CONFORMANCE_MULTICAST").is_some();
                (group, lid, routed.then(|| Undo(Box::new(|| ()))))
            }
            Network::Veth => {
                let joined = Undo::commands(
                    "ip addr add 239.1.2.5/32 dev veth1 autojoin",
                    "ip addr del 239.1.2.5/32 dev veth1",
                );
                ("239.1.2.5".parse().unwrap(), Lid::new(0), Some(joined))
            }
        }
    }
}

/// Puts the rig back as it was, also when a case fails.
pub struct Undo(Box<dyn Fn()>);

impl Undo {
    pub fn commands(change: &str, undo: &'static str) -> Self {
        let run = |line: &str| Command::new("sh").args(["-c", line]).status().unwrap().success();
        assert!(run(change), "{change}");
        Self(Box::new(move || assert!(run(undo) || std::thread::panicking(), "{undo}")))
    }
}

impl Drop for Undo {
    fn drop(&mut self) {
        self.0();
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
