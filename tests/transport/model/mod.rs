//! Random traffic among several endpoints, compared with a reference matcher.

mod accesses;

use std::{
    collections::{HashMap, HashSet},
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use eagerlink::{
    Buffer, Completion, Config, Counters, Endpoint, Envelope, ErrorKind, Match, Path, PeerId,
    Request, Result, Status, Traffic, Transport, sim::Fabric, verbs::Device,
};

use self::accesses::Windows;
use crate::support::{
    Random, Settings, alone, config, eventually, forbid_process_vm_readv, pattern, scale,
};

/// Small limits, so that a short run meets every one of them.
const TIGHT: Settings = &[
    ("eager_rdma_threshold", "4"),
    ("eager_rdma_num", "8"),
    ("max_eager_rdma", "2"),
    ("max_unexpected", "64K"),
    ("register_threshold", "40K"),
    ("ack_timeout", "8"),
    ("rnr_retry", "0"),
];

/// Tags from here up are each a single use's: the number of a message, times this.
const UNIQUE: u64 = 1 << 8;

/// Short enough for calls to time out often.
const MOMENT: Duration = Duration::from_micros(200);

struct Message {
    from: usize,
    to: usize,
    tag: u64,
    len: usize,
    cancelled: bool,
    /// It leaves when its data has moved, so it has no fixed place among the others.
    is_notice: bool,
}

/// A receive or a probe.
struct Query {
    at: usize,
    from: Option<usize>,
    tag: u64,
    mask: u64,
    consumes: bool,
    outcome: Outcome,
}

#[derive(Debug, PartialEq)]
enum Outcome {
    /// Still posted, although every message has arrived.
    Unmatched,
    Cancelled,
    Found(usize),
}

#[derive(Clone, Copy)]
enum Started {
    Send(usize),
    Query(usize),
    /// To the window of this endpoint.
    Access(usize),
}

struct World {
    endpoints: Vec<Endpoint>,
    ids: Vec<Vec<PeerId>>,
    windows: Windows,
    messages: Vec<Message>,
    queries: Vec<Query>,
    live: HashMap<(usize, Request), Started>,
    history: Vec<(usize, Request)>,
    reused: [Option<Buffer>; 16],
    random: Random,
    /// Whether a call may block while a second thread drives the other endpoints.
    threaded: bool,
    /// The calls on slices that have moved a message.
    succeeded: HashSet<&'static str>,
}

impl World {
    fn new(configs: Vec<Config>, seed: u64) -> Self {
        let mut endpoints: Vec<_> =
            configs.into_iter().map(|config| Endpoint::open(config).unwrap()).collect();
        let addresses: Vec<_> = endpoints.iter().map(Endpoint::address).collect();
        let add_all = |endpoint: &mut Endpoint| {
            addresses.iter().map(|it| endpoint.add_peer(it).unwrap()).collect()
        };
        let ids = endpoints.iter_mut().map(add_all).collect();
        // A second thread ties a simulated fabric to real time, so most seeds do without, and repeat.
        let threaded = !endpoints[0].devices().any(Device::is_simulated) || seed % 3 == 2;
        let (random, (messages, queries, live, history, reused, succeeded)) =
            (Random(seed), Default::default());
        Self {
            windows: Windows::new(&mut endpoints),
            endpoints,
            ids,
            messages,
            queries,
            live,
            history,
            reused,
            random,
            threaded,
            succeeded,
        }
    }

    fn length(&mut self) -> usize {
        match self.random.below(16) {
            0 => 0,
            1 => Endpoint::EAGER_LIMIT - 2 + self.random.below(5),
            2 => self.random.below(100_000),
            3 if self.random.below(4) == 0 => (64 << 10) - 2 + self.random.below(5),
            3..6 => self.random.below(9000),
            _ => self.random.below(300),
        }
    }

    fn buffer(&mut self, at: usize, bytes: Vec<u8>) -> Buffer {
        if bytes.len() < 4096 || self.random.below(3) != 0 {
            return bytes.into();
        }
        let mut buffer = self.endpoints[at].alloc(bytes.len()).unwrap();
        buffer.copy_from_slice(&bytes);
        buffer
    }

    fn started(&mut self, at: usize, request: Request, what: Started) {
        self.live.insert((at, request), what);
        self.history.push((at, request));
    }

    /// The next message, which counts as sent, and its bytes.
    fn compose(&mut self, from: usize, to: usize, tag: u64) -> (usize, Envelope, Buffer) {
        let (number, len) = (self.messages.len(), self.length());
        let mut envelope = Envelope::new(self.ids[from][to], tag).data(number as u64);
        match self.random.below(10) {
            0 => envelope = envelope.synchronous(),
            1 => envelope = envelope.acknowledged(),
            _ => {}
        }
        self.messages.push(Message { from, to, tag, len, cancelled: false, is_notice: false });
        (number, envelope, self.buffer(from, pattern(number as u64, len)))
    }

    fn common_tag(&mut self) -> u64 {
        self.random.below(4) as u64
    }

    fn unique_tag(&self) -> u64 {
        (self.messages.len() as u64 + 1) * UNIQUE
    }

    fn start_send(&mut self, from: usize, to: usize, tag: u64) {
        let (number, envelope, buffer) = self.compose(from, to, tag);
        let request = self.endpoints[from].start_send(envelope, buffer);
        self.started(from, request, Started::Send(number));
    }

    fn try_send(&mut self, from: usize, to: usize) {
        let tag = self.common_tag();
        let (number, envelope, mut buffer) = self.compose(from, to, tag);
        if self.endpoints[from].try_send(envelope, &buffer).unwrap() {
            self.succeeded.insert("try_send");
        } else {
            self.messages[number].cancelled = true;
        }
        buffer.fill(0x55);
    }

    /// A receive is posted for it first, so it ends even if it has to be matched.
    fn send(&mut self, from: usize, to: usize) {
        let tag = self.unique_tag();
        let (query, wanted) = self.query_for(to, from, tag);
        self.start_recv(query, |endpoint, buffer| endpoint.start_recv(wanted, buffer));
        let (_, envelope, mut buffer) = self.compose(from, to, tag);
        let (peer, plain) = (self.ids[from][to], self.random.below(2) == 0);
        let sent = self.block(from, |endpoint| match plain {
            true => endpoint.send(peer, tag, &buffer),
            false => endpoint.send_with(envelope, &buffer, None),
        });
        sent.unwrap();
        self.succeeded.insert("send");
        buffer.fill(0x55);
    }

    /// Its message is started first, and one more for each posted receive that could take it.
    fn recv(&mut self, at: usize, from: usize) {
        let takes_it = |started: &&Started| match started {
            Started::Query(query) => {
                let Query { at: there, from: source, mask, .. } = self.queries[*query];
                there == at && mask == 0 && source.is_none_or(|source| source == from)
            }
            _ => false,
        };
        let (rivals, tag) = (self.live.values().filter(takes_it).count(), self.unique_tag());
        (0..=rivals).for_each(|_| self.start_send(from, at, tag));
        let (query, wanted) = self.query_for(at, from, tag);
        self.recv_slice("recv", query, |endpoint, buffer| Some(endpoint.recv(wanted, buffer)));
    }

    /// Makes a call that may wait for the other endpoints.
    fn block<T>(&mut self, at: usize, call: impl FnOnce(&mut Endpoint) -> T) -> T {
        if !self.threaded {
            return call(&mut self.endpoints[at]);
        }
        let (before, rest) = self.endpoints.split_at_mut(at);
        let (own, after) = rest.split_first_mut().unwrap();
        let returned = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                eventually(|| {
                    before.iter_mut().chain(&mut *after).for_each(|other| _ = other.progress());
                    returned.load(Ordering::Relaxed).then_some(())
                })
            });
            let result = call(own);
            returned.store(true, Ordering::Relaxed);
            result
        })
    }

    fn query_for(&mut self, at: usize, from: usize, tag: u64) -> (Query, Match) {
        let from = Some(from).filter(|_| self.random.below(2) == 0);
        let wanted = from.map_or(Match::any(), |from| Match::peer(self.ids[at][from]));
        let outcome = Outcome::Unmatched;
        (Query { at, from, tag, mask: !0, consumes: true, outcome }, wanted.tag(tag))
    }

    fn query(&mut self, at: usize, consumes: bool) -> (Query, Match) {
        let from =
            Some(self.random.below(self.ids.len() + 2)).filter(|&from| from < self.ids.len());
        let (tag, mask) = (self.random.below(4) as u64, [0, !1, !2, !0][self.random.below(4)]);
        let wanted = from.map_or(Match::any(), |from| Match::peer(self.ids[at][from]));
        (
            Query { at, from, tag, mask, consumes, outcome: Outcome::Unmatched },
            wanted.masked_tag(tag, mask),
        )
    }

    fn room(&mut self, at: usize) -> Buffer {
        let room = if self.random.below(8) == 0 { self.length() } else { 100_000 };
        self.buffer(at, vec![0xee; room])
    }

    /// A receive into a slice. `None` from `call` says that it declined.
    fn recv_slice(
        &mut self,
        name: &'static str,
        query: Query,
        call: impl FnOnce(&mut Endpoint, &mut [u8]) -> Option<Result<Status>>,
    ) {
        let mut buffer = self.room(query.at);
        let result = match name {
            "try_recv_fast" => call(&mut self.endpoints[query.at], &mut buffer),
            _ => self.block(query.at, |endpoint| call(endpoint, &mut buffer)),
        };
        match result {
            None => assert!(buffer[..] == vec![0xee; buffer.len()], "{name} declined, yet wrote"),
            Some(Err(error)) if error.kind() == ErrorKind::TimedOut && name == "recv_timeout" => {}
            Some(result) => {
                let outcome = Outcome::Found(self.check(query.at, result, &buffer));
                self.queries.push(Query { outcome, ..query });
                self.succeeded.insert(name);
            }
        }
    }

    fn recv_vec(&mut self, at: usize) {
        let (query, wanted) = self.query(at, true);
        match self.block(at, |endpoint| endpoint.recv_vec(wanted, usize::MAX, Some(MOMENT))) {
            Err(error) => assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}"),
            Ok((status, bytes)) => {
                let outcome = Outcome::Found(self.check(at, Ok(status), &bytes));
                self.queries.push(Query { outcome, ..query });
                self.succeeded.insert("recv_vec");
            }
        }
    }

    fn start_recv(&mut self, query: Query, start: impl FnOnce(&mut Endpoint, Buffer) -> Request) {
        let (at, buffer) = (query.at, self.room(query.at));
        let request = start(&mut self.endpoints[at], buffer);
        self.started(at, request, Started::Query(self.queries.len()));
        self.queries.push(query);
    }

    fn step(&mut self) {
        let (at, other) = (self.random.below(self.ids.len()), self.random.below(self.ids.len()));
        match self.random.below(25) {
            0..2 => {
                for _ in 0..=self.random.below(6) {
                    let tag = self.common_tag();
                    self.start_send(at, other, tag);
                }
            }
            2..7 => {
                let (query, wanted) = self.query(at, true);
                self.start_recv(query, |endpoint, buffer| endpoint.start_recv(wanted, buffer));
            }
            7 => {
                let (query, wanted) = self.query(at, false);
                if let Some(status) = self.endpoints[at].probe(wanted).unwrap() {
                    self.queries.push(Query {
                        outcome: Outcome::Found(self.identify(at, status)),
                        ..query
                    });
                }
            }
            8 => {
                let (query, wanted) = self.query(at, true);
                let Some((claim, _)) = self.endpoints[at].claim(wanted).unwrap() else { return };
                if self.threaded && self.random.below(2) == 0 {
                    self.recv_slice("recv_claimed", query, |endpoint, buffer| {
                        Some(endpoint.recv_claimed(claim, buffer))
                    });
                } else {
                    self.start_recv(query, |endpoint, buffer| {
                        endpoint.start_recv_claimed(claim, buffer)
                    });
                }
            }
            9 if !self.history.is_empty() => {
                let back = self.random.below(self.history.len().min(20));
                let (at, request) = self.history[self.history.len() - 1 - back];
                self.endpoints[at].recall(request);
            }
            // Suspends the rings.
            10 if other == 0 => drop(self.endpoints[0].prepare_to_wait()),
            11 => (0..=self.random.below(4)).for_each(|_| self.try_send(at, other)),
            12..14 => {
                let (query, wanted) = self.query(at, true);
                self.recv_slice("try_recv_fast", query, |endpoint, buffer| {
                    endpoint.try_recv_fast(wanted, buffer).map(Ok)
                });
            }
            14 => {
                let (query, wanted) = self.query(at, true);
                self.recv_slice("recv_timeout", query, |endpoint, buffer| {
                    Some(endpoint.recv_timeout(wanted, buffer, MOMENT))
                });
            }
            15 if self.threaded => self.send(at, other),
            16 if self.threaded => self.recv(at, other),
            17 => {
                let newest = self.history.last().filter(|last| self.live.contains_key(last));
                let (at, ended) = match newest {
                    Some(&(at, request)) if other % 2 == 0 => {
                        (at, self.endpoints[at].wait(request, Some(MOMENT)).ok())
                    }
                    _ => (at, self.endpoints[at].wait_any(Some(MOMENT))),
                };
                ended.into_iter().for_each(|completion| self.complete(at, completion));
            }
            18 => self.start_access(at, other),
            19 => self.recv_vec(at),
            _ => (0..self.random.below(12)).for_each(|_| self.turn()),
        }
    }

    fn turn(&mut self) {
        for at in 0..self.endpoints.len() {
            while let Some(completion) = self.endpoints[at].test_any() {
                self.complete(at, completion);
            }
        }
    }

    /// The message that a status describes, all of whose fields must be right.
    fn identify(&self, at: usize, status: Status) -> usize {
        // A plain `send` has no data.
        let number = status.data.unwrap_or_else(|| status.tag / UNIQUE - 1) as usize;
        let message = &self.messages[number];
        assert_eq!(
            (at, status.peer, status.tag, status.len),
            (message.to, self.ids[at][message.from], message.tag, message.len)
        );
        if message.is_notice {
            self.windows.check_notice(message.from, at, number);
        }
        number
    }

    /// The message that a receive took, of which `buffer` must hold what fits and no more.
    fn check(&self, at: usize, result: Result<Status>, buffer: &[u8]) -> usize {
        let status = result
            .clone()
            .unwrap_or_else(|error| error.status().unwrap_or_else(|| panic!("{error}")));
        assert_eq!(
            result.err().map(|error| error.kind()),
            (status.len > buffer.len()).then_some(ErrorKind::Truncated),
            "{status:?} into {} bytes",
            buffer.len()
        );
        let (number, filled) = (self.identify(at, status), status.len.min(buffer.len()));
        assert!(
            buffer[..filled] == pattern(number as u64, status.len)[..filled],
            "message {number} is corrupt"
        );
        assert!(
            buffer[filled..] == vec![0xee; buffer.len() - filled],
            "wrote past message {number}"
        );
        number
    }

    fn complete(&mut self, at: usize, completion: Completion) {
        let started = self.live.remove(&(at, completion.request)).unwrap();
        let mut buffer = completion.buffer.unwrap_or(Vec::new().into());
        match (started, completion.result) {
            (Started::Access(owner), result) => {
                self.succeeded.insert(self.windows.check(at, owner, result, &buffer));
            }
            (Started::Send(number), Err(error)) if error.kind() == ErrorKind::Cancelled => {
                self.messages[number].cancelled = true
            }
            (Started::Send(_), result) => {
                result.unwrap();
                // A late read of it would find its key alive, and other bytes.
                buffer.fill(0x55);
                self.reused[self.messages.len() % 16] = Some(buffer);
            }
            (Started::Query(query), Err(error)) if error.kind() == ErrorKind::Cancelled => {
                self.queries[query].outcome = Outcome::Cancelled
            }
            (Started::Query(query), result) => {
                self.queries[query].outcome = Outcome::Found(self.check(at, result, &buffer));
            }
        }
    }

    fn finish(&mut self) {
        // A send that was cancelled after its announcement counts too.
        eventually(|| {
            self.turn();
            let count = |traffic: fn(&Counters, Path) -> Traffic| {
                let all = self.endpoints.iter().map(Endpoint::counters);
                all.flat_map(|it| Path::ALL.iter().map(move |&path| traffic(&it, path).messages))
                    .sum::<u64>()
            };
            let due = self.messages.iter().filter(|message| !message.cancelled).count() as u64;
            (count(Counters::received) >= due.max(count(Counters::sent))).then_some(())
        });
        for (at, request) in self.history.clone() {
            if matches!(self.live.get(&(at, request)), Some(Started::Query(_)))
                && self.endpoints[at].cancel(request)
            {
                self.endpoints[at].wait(request, None).unwrap();
                self.live.remove(&(at, request));
            }
        }
        eventually(|| {
            self.receive_the_rest();
            self.turn();
            let received = self
                .queries
                .iter()
                .filter(|it| it.consumes && matches!(it.outcome, Outcome::Found(_)));
            let due = self.messages.iter().filter(|message| !message.cancelled);
            let is_sending = self.live.values().any(|it| !matches!(it, Started::Query(_)));
            (!is_sending && received.count() >= due.count()).then_some(())
        });
    }

    fn receive_the_rest(&mut self) {
        for at in 0..self.endpoints.len() {
            while self.endpoints[at].probe(Match::any()).unwrap().is_some() {
                let query = Query {
                    at,
                    from: None,
                    tag: 0,
                    mask: 0,
                    consumes: true,
                    outcome: Outcome::Unmatched,
                };
                self.start_recv(query, |endpoint, buffer| {
                    endpoint.start_recv(Match::any(), buffer)
                });
            }
        }
    }

    /// The reference: in the order posted, each receive takes its sender's first message that fits.
    /// Which sender a wildcard finds is the one thing left to timing.
    fn compare_with_reference(&self) {
        let mut left: Vec<_> =
            self.messages.iter().enumerate().filter(|(_, message)| !message.cancelled).collect();
        for (number, query) in self.queries.iter().enumerate() {
            let from = match query.outcome {
                Outcome::Cancelled => continue,
                Outcome::Found(message) if !query.consumes && self.messages[message].cancelled => {
                    continue;
                }
                Outcome::Found(message) => query.from.or(Some(self.messages[message].from)),
                Outcome::Unmatched => query.from,
            };
            let is_notice =
                matches!(query.outcome, Outcome::Found(it) if self.messages[it].is_notice);
            let first = left.iter().position(|(number, message)| {
                message.to == query.at
                    && (!(is_notice || message.is_notice)
                        || query.outcome == Outcome::Found(*number))
                    && from.is_none_or(|from| from == message.from)
                    && (message.tag ^ query.tag) & query.mask == 0
            });
            assert_eq!(
                query.outcome,
                first.map_or(Outcome::Unmatched, |at| Outcome::Found(left[at].0)),
                "query {number}"
            );
            if let Some(at) = first.filter(|_| query.consumes) {
                left.remove(at);
            }
        }
        assert!(left.is_empty(), "{} messages were never received", left.len());
    }
}

fn play(mut configs: Vec<Config>, seed: u64, steps: usize) -> World {
    configs[0] = configs[0].clone().sleep_after(Duration::ZERO);
    println!("seed {seed}");
    let mut world = World::new(configs, seed);
    (0..steps).for_each(|_| world.step());
    world.finish();
    world.compare_with_reference();
    world
}

/// Returns the counters of the first endpoint.
pub fn run(configs: Vec<Config>, seed: u64, steps: usize) -> Counters {
    play(configs, seed, steps).endpoints[0].counters()
}

/// Runs each seed on four endpoints, and checks that `paths` and every call moved messages.
fn run_seeds(
    device: impl Fn(u64) -> (Option<Fabric>, String),
    transport: Transport,
    more: Settings,
    paths: &[Path],
) {
    let (mut taken, mut succeeded) = (Vec::new(), HashSet::<&str>::new());
    for seed in 0..scale("EAGERLINK_TEST_SEEDS", 3) {
        let (_fabric, name) = device(seed);
        let config = config(&name, &[TIGHT, more].concat()).transport(transport);
        let world = play(vec![config; 4], seed, 1500);
        let counters = world.endpoints[0].counters();
        succeeded.extend(&world.succeeded);
        taken.extend(Path::ALL.iter().filter(|&&path| counters.received(path).messages > 0));
    }
    assert!(paths.iter().all(|path| taken.contains(path)), "only {taken:?} were taken");
    let sends = ["send", "try_send"].into_iter();
    let receives = ["recv", "recv_timeout", "recv_claimed", "recv_vec", "try_recv_fast"];
    for call in sends.chain(receives).chain(["put", "get", "atomic", "refusal"]) {
        assert!(succeeded.contains(call), "no {call} succeeded");
    }
}

fn shm(_: u64) -> (Option<Fabric>, String) {
    (None, "shm".into())
}

fn faulty(options: &'static str) -> impl Fn(u64) -> (Option<Fabric>, String) {
    move |seed| {
        let fabric =
            Fabric::new(&format!("loss=0.05,duplicate=0.05,reorder=0.05,seed={seed}{options}"))
                .unwrap();
        let name = fabric.device_name();
        (Some(fabric), name)
    }
}

const RC_PATHS: &[Path] = &[Path::EagerRdma, Path::SendRecv, Path::Rendezvous, Path::Loopback];

#[test]
fn agrees_with_the_reference_on_shm() {
    run_seeds(shm, Transport::Rc, &[("ack_timeout", "18")], RC_PATHS);
}

#[test]
fn agrees_with_the_reference_on_shm_without_process_vm_readv() {
    alone(|| {
        forbid_process_vm_readv();
        run_seeds(shm, Transport::Rc, &[("ack_timeout", "18")], RC_PATHS);
    });
}

#[test]
fn agrees_with_the_reference_over_ud_on_shm() {
    run_seeds(shm, Transport::Ud, &[], &[Path::Datagram, Path::Rendezvous]);
}

#[test]
fn agrees_with_the_reference_over_rc_on_a_faulty_fabric() {
    run_seeds(faulty(""), Transport::Rc, &[], RC_PATHS);
}

#[test]
fn agrees_with_the_reference_on_a_lesser_adapter() {
    run_seeds(
        faulty(",srq=no,max_message=16K"),
        Transport::Rc,
        &[("max_inline_data", "0")],
        RC_PATHS,
    );
}

#[test]
fn agrees_with_the_reference_on_an_adapter_that_places_out_of_order() {
    run_seeds(faulty(",placement=shuffled"), Transport::Rc, &[], &[Path::SendRecv]);
}

#[test]
fn agrees_with_the_reference_over_ud_on_a_faulty_fabric() {
    run_seeds(faulty(""), Transport::Ud, &[("mtu", "1024")], &[Path::Datagram, Path::Rendezvous]);
}

#[test]
fn agrees_with_the_reference_past_the_cap_on_connections() {
    run_seeds(
        faulty(""),
        Transport::Rc,
        &[("max_connections", "1")],
        &[Path::Datagram, Path::SendRecv],
    );
}
