//! Peers that move between UD and RC, as they become busy or idle.

use std::{collections::HashMap, time::Duration};

use eagerlink::{
    Atomic, Buffer, Endpoint, Envelope, ErrorKind, Match, Path, PeerId, RemoteWindow, Request,
    Transport::{self, Rc, Ud},
    Window,
    sim::Fabric,
};

use crate::support::{
    PATIENCE, Pair, Process, Random, Settings, announce, eventually, open, pattern, scale, starter,
};

const ONE: Settings = &[("max_connections", "1")];
/// Between two rounds of an endpoint's housekeeping.
const PERIOD: Duration = Duration::from_millis(100);

/// Sends from `a`, with no calls on any third endpoint, until both ends are on a connection.
fn until_connected(pair: &mut Pair, fabric: Option<&Fabric>) {
    eventually(|| {
        pair.transfer(0, 100);
        fabric.inspect(|fabric| fabric.advance(PERIOD / 20));
        let ends = [pair.a.peer_info(pair.to_b), pair.b.peer_info(pair.to_a)];
        ends.iter().all(|end| end.as_ref().unwrap().transport == Some(Rc)).then_some(())
    });
}

/// Connects a new endpoint to `hub`, which is `b`.
fn join(hub: Endpoint, device: &str, expected: Transport) -> Pair {
    let mut pair = Pair::of(open(device, &[]), hub);
    pair.transfer(0, 8);
    assert_eq!(pair.b.peer_info(pair.to_a).unwrap().transport, Some(expected));
    pair
}

#[test]
fn a_busy_peer_gets_a_connection_that_has_become_free() {
    let fabric = Fabric::new("").unwrap();
    let device = fabric.device_name();
    let Pair { a: first, b: hub, .. } = join(open(&device, ONE), &device, Rc);
    let mut second = join(hub, &device, Ud);
    drop(first);
    until_connected(&mut second, Some(&fabric));
    let mut second = second.warm();
    second.transfer(1, 1 << 20);
    assert_eq!(second.b.counters().zero_copy_receives, 1);
}

#[test]
fn a_busy_peer_gets_the_connection_of_an_idle_one_that_makes_no_calls() {
    let fabric = Fabric::new("").unwrap();
    for (device, fabric) in [(fabric.device_name(), Some(&fabric)), ("shm".into(), None)] {
        let Pair { a: idle, b: hub, .. } = join(open(&device, ONE), &device, Rc).warm();
        let mut busy = join(hub, &device, Ud);
        until_connected(&mut busy, fabric);

        let mut first = Pair::of(idle, busy.b);
        assert_eq!(first.b.peer_info(first.to_a).unwrap().transport, Some(Ud));
        first.transfer(1, 100_000);
        until_connected(&mut first, fabric);
        first.warm().transfer(2, 100_000);
    }
}

#[test]
fn a_peer_in_use_keeps_its_connection_and_a_quiet_one_asks_for_none() {
    let fabric = Fabric::new("").unwrap();
    let device = fabric.device_name();
    let Pair { a: mut first, b: mut hub, .. } = join(open(&device, ONE), &device, Rc);
    let mut second = open(&device, &[]);
    // The messages of each in a period.
    for counts in [[1, 40], [0, 1]] {
        for _ in 0..30 {
            let mut one = Pair::of(first, hub);
            (0..counts[0]).for_each(|seed| one.transfer(seed, 8));
            assert_eq!(one.b.peer_info(one.to_a).unwrap().transport, Some(Rc));
            let mut two = Pair::of(second, one.b);
            (0..counts[1]).for_each(|seed| two.transfer(seed, 8));
            two.b
                .recv_timeout(Match::any(), &mut [], PERIOD * (3 - counts[0] as u32 * 2))
                .unwrap_err();
            (first, second, hub) = (one.a, two.a, two.b);
        }
    }
}

#[test]
fn a_stopped_peer_keeps_its_connection_holds_up_nobody_and_loses_nothing() {
    if let Some(hub) = starter() {
        let mut echo = open("shm", &[]);
        let (peer, mut bytes) = (echo.add_peer(&hub).unwrap(), [0; 8]);
        announce(echo.address());
        while let Ok(status) = echo.recv(Match::peer(peer), &mut bytes) {
            echo.send(peer, status.tag, &bytes).unwrap();
        }
        return;
    }
    let mut hub = open("shm", &[("max_connections", "2")]);
    let (process, address) = Process::start(hub.address());
    let stopped = hub.add_peer(&address).unwrap();
    let expect = |hub: &mut Endpoint, tag| {
        let mut bytes = [0; 8];
        let status = hub.recv_timeout(Match::peer(stopped), &mut bytes, PATIENCE).unwrap();
        assert_eq!((status.tag, &bytes[..]), (tag, &pattern(tag, 8)[..]));
    };
    hub.send(stopped, 0, &pattern(0, 8)).unwrap();
    expect(&mut hub, 0);
    process.stop();
    hub.send(stopped, 1, &pattern(1, 8)).unwrap();

    let Pair { a: _idle, b: hub, .. } = join(hub, "shm", Rc);
    let mut busy = join(hub, "shm", Ud);
    until_connected(&mut busy, None);
    let hub = &mut busy.b;
    assert_eq!(hub.peer_info(stopped).unwrap().transport, Some(Ud), "it was idle for longest");
    (2..10).for_each(|tag| hub.send(stopped, tag, &pattern(tag, 8)).unwrap());
    process.resume();
    (1..10).for_each(|tag| expect(hub, tag));
}

const RANKS: usize = 3;
/// One connection among three ranks, and limits that a short run meets.
const SCARCE: Settings = &[
    ("max_connections", "1"),
    ("mtu", "512"),
    ("eager_rdma_threshold", "2"),
    ("eager_rdma_num", "8"),
    ("max_unexpected", "16K"),
    ("rendezvous_threshold", "10K"),
    ("register_threshold", "12K"),
    ("ack_timeout", "15"),
    ("rnr_retry", "0"),
    ("linger", "0ms"),
];

/// What one rank has sent to another.
#[derive(Default)]
struct Flow {
    lengths: Vec<usize>,
    /// The messages that receives have been started for, each of which takes any tag.
    asked: usize,
    additions: u64,
}

enum Pending {
    Send { to: usize },
    Receive { from: usize, number: usize },
    Addition { to: usize, before: u64 },
}

/// Three ranks, of which two are busy with each other at any time.
struct Job {
    ranks: Vec<Endpoint>,
    ids: Vec<Vec<PeerId>>,
    windows: Vec<Vec<RemoteWindow>>,
    _exposed: Vec<Window>,
    /// By sender and receiver.
    flows: [[Flow; RANKS]; RANKS],
    pending: HashMap<(usize, Request), Pending>,
    transports: [[Option<Transport>; RANKS]; RANKS],
    busy: [usize; 2],
    /// The rank whose link is down, and until when.
    outage: Option<(usize, Duration)>,
    /// Before then no link goes down, so that retries get through.
    calm_until: Duration,
    /// Times that an end has changed its transport, and that a link has changed its state.
    moves: u64,
    link_changes: u64,
    random: Random,
    fabric: Fabric,
}

impl Job {
    fn new(seed: u64) -> Self {
        println!("seed {seed}");
        let srq = ["yes", "yes", "no"][seed as usize % 3];
        let options = format!("loss=0.01,duplicate=0.02,reorder=0.02,srq={srq},seed={seed}");
        let fabric = Fabric::new(&options).unwrap();
        let mut ranks: Vec<_> = (0..RANKS).map(|_| open(&fabric.device_name(), SCARCE)).collect();
        let addresses: Vec<_> = ranks.iter().map(Endpoint::address).collect();
        // The first tests the device, and would wait out a link that is down.
        ranks.iter_mut().for_each(|rank| drop(rank.alloc(8).unwrap()));
        let exposed: Vec<_> =
            ranks.iter_mut().map(|it| it.create_window(8 * RANKS).unwrap()).collect();
        let meet = |rank: &mut Endpoint| {
            let ids = addresses.iter().map(|it| rank.add_peer(it).unwrap()).collect();
            (ids, exposed.iter().map(|it| rank.remote_window(&it.key()).unwrap()).collect())
        };
        let (ids, windows) = ranks.iter_mut().map(meet).unzip();
        Self {
            ranks,
            ids,
            windows,
            _exposed: exposed,
            flows: Default::default(),
            pending: HashMap::new(),
            transports: Default::default(),
            busy: [0, 1],
            outage: None,
            calm_until: Duration::ZERO,
            moves: 0,
            link_changes: 0,
            random: Random(seed),
            fabric,
        }
    }

    fn buffer(&mut self, at: usize, bytes: Vec<u8>) -> Buffer {
        if bytes.len() <= Endpoint::EAGER_LIMIT || self.random.below(2) == 0 {
            return bytes.into();
        }
        let mut buffer = self.ranks[at].alloc(bytes.len()).unwrap();
        buffer.copy_from_slice(&bytes);
        buffer
    }

    fn send(&mut self, from: usize, to: usize, len: usize) {
        let number = self.flows[from][to].lengths.len() as u64;
        self.flows[from][to].lengths.push(len);
        let envelope = Envelope::new(self.ids[from][to], number);
        let envelope = if self.random.below(12) == 0 { envelope.synchronous() } else { envelope };
        let buffer = self.buffer(from, pattern(number, len));
        let request = self.ranks[from].start_send(envelope, buffer);
        self.pending.insert((from, request), Pending::Send { to });
    }

    fn receive_all(&mut self, at: usize, from: usize) {
        while let Some(&len) = self.flows[from][at].lengths.get(self.flows[from][at].asked) {
            let (number, buffer) = (self.flows[from][at].asked, self.buffer(at, vec![0; len]));
            self.flows[from][at].asked += 1;
            let request = self.ranks[at].start_recv(Match::peer(self.ids[at][from]), buffer);
            self.pending.insert((at, request), Pending::Receive { from, number });
        }
    }

    fn add(&mut self, at: usize, to: usize) {
        let before = self.flows[at][to].additions;
        self.flows[at][to].additions += 1;
        let request =
            self.ranks[at].start_atomic(&self.windows[at][to], 8 * at, Atomic::FetchAdd(1));
        self.pending.insert((at, request), Pending::Addition { to, before });
    }

    /// Checks what has ended at one rank. What concerns the rank that has `left` may fail.
    fn reap(&mut self, at: usize, left: Option<usize>) {
        while let Some(completion) = self.ranks[at].test_any() {
            match (self.pending.remove(&(at, completion.request)).unwrap(), completion.result) {
                (Pending::Send { to } | Pending::Addition { to, .. }, Err(_))
                    if left == Some(to) => {}
                (_, Err(error)) => {
                    let others = (0..RANKS)
                        .filter_map(|it| self.ranks[it].peer_info(self.ids[it][at]).ok()?.failure);
                    panic!("at rank {at}: {error}; at the others: {:?}", others.collect::<Vec<_>>())
                }
                // A late read of it would find other bytes.
                (Pending::Send { .. }, _) => completion.buffer.unwrap().fill(0x55),
                (Pending::Addition { before, .. }, Ok(status)) => {
                    assert_eq!(status.data, Some(before))
                }
                (Pending::Receive { from, number }, Ok(status)) => {
                    let len = self.flows[from][at].lengths[number];
                    assert_eq!((status.tag, status.len), (number as u64, len), "{from} to {at}");
                    assert!(completion.buffer.unwrap()[..] == pattern(number as u64, len));
                }
            }
        }
    }

    fn set_link(&mut self, rank: usize, is_up: bool) {
        let lid = self.ranks[rank].devices().next().unwrap().lid();
        self.fabric.set_link(lid, is_up).unwrap();
        self.link_changes += 1;
    }

    /// Takes a link down, or brings it up again.
    fn flap(&mut self) {
        let now = self.fabric.now();
        if let Some((rank, _)) = self.outage.take() {
            self.set_link(rank, true);
        } else if now >= self.calm_until {
            let rank = self.random.below(RANKS);
            self.set_link(rank, false);
            let longest = [PERIOD / 1000, PERIOD / 20, 2 * PERIOD][self.random.below(3)];
            (self.outage, self.calm_until) = (Some((rank, now + longest)), now + longest * 2);
        }
    }

    fn pass(&mut self, time: Duration) {
        let end = self.fabric.now() + time;
        if let Some((_, until)) = self.outage.filter(|outage| outage.1 < end) {
            self.fabric.advance(until.saturating_sub(self.fabric.now()));
            self.flap();
        }
        self.fabric.advance(end.saturating_sub(self.fabric.now()));
    }

    /// Counts the moves of one rank.
    fn look(&mut self, at: usize) {
        for other in (0..RANKS).filter(|&other| other != at) {
            let now = self.ranks[at].peer_info(self.ids[at][other]).unwrap().transport;
            let before = std::mem::replace(&mut self.transports[at][other], now);
            self.moves += u64::from(before.is_some() && before != now);
        }
    }

    /// Two ranks of which only one has moved.
    fn halfway(&self) -> Option<[usize; 2]> {
        let differ = |&[a, b]: &[usize; 2]| {
            self.transports[a][b]
                .zip(self.transports[b][a])
                .is_some_and(|(one, other)| one != other)
        };
        [[0, 1], [0, 2], [1, 2]].into_iter().find(differ)
    }

    fn act(&mut self, [at, other]: [usize; 2]) {
        match self.random.below(400) {
            0 => (0..300).for_each(|_| self.send(at, other, 8)),
            1..20 => self.add(at, other),
            20..60 => self.flap(),
            60..110 => {
                let len = 7000 + self.random.below(8000);
                self.send(at, other, len);
            }
            110..200 => {
                for _ in 0..=self.random.below(3) {
                    let len = self.random.below(700);
                    self.send(at, other, len);
                }
            }
            _ => self.receive_all(at, other),
        }
    }

    fn step(&mut self) {
        let [a, b] = self.busy;
        let is_served = self.transports[a][b] == Some(Rc) && self.halfway().is_none();
        let mut pair = self.halfway().filter(|_| self.random.below(4) == 0).unwrap_or(self.busy);
        pair.rotate_left(self.random.below(2));
        self.act(pair);
        if is_served && self.random.below(4) == 0 {
            [[a, b], [b, a]].into_iter().for_each(|[at, from]| self.receive_all(at, from));
            self.busy = [pair[0], RANKS - a - b];
        }
        // What is left over would keep a connection in use.
        let [at, from] = [(); 2].map(|()| self.random.below(RANKS));
        self.receive_all(at, from);
        let time = [PERIOD / 50_000, PERIOD / 5000, PERIOD][self.random.below(3)];
        self.pass(time);
        for at in 0..RANKS {
            // Otherwise it computes.
            if self.random.below(4) != 0 {
                self.reap(at, None);
                (time == PERIOD).then(|| self.ranks[at].prepare_to_wait());
            }
            self.look(at);
        }
    }

    fn post_the_rest(&mut self) {
        self.pass(2 * PERIOD + PERIOD / 2);
        (0..RANKS * RANKS).for_each(|it| self.receive_all(it / RANKS, it % RANKS));
    }

    fn finish(&mut self) {
        self.post_the_rest();
        let deadline = self.fabric.now() + PATIENCE;
        while !self.pending.is_empty() {
            assert!(self.fabric.now() < deadline, "{} requests are stuck", self.pending.len());
            self.pass(PERIOD / 50);
            (0..RANKS).for_each(|at| self.reap(at, None));
        }
    }
}

#[test]
fn every_byte_arrives_in_order_through_ten_thousand_moves_and_link_changes() {
    let moments = scale("EAGERLINK_TEST_MOMENTS", 10_000);
    let (mut moves, mut link_changes, mut paths) = (0, 0, Vec::new());
    for seed in 0.. {
        let mut job = Job::new(seed);
        (0..3000).for_each(|_| job.step());
        job.finish();
        assert!(job.moves > 20, "only {} moves", job.moves);
        (moves, link_changes) = (moves + job.moves, link_changes + job.link_changes);
        let counters = job.ranks[0].counters();
        paths.extend(Path::ALL.iter().filter(|&&path| counters.received(path).messages != 0));
        if moves + link_changes >= moments {
            break;
        }
    }
    println!("{moves} moves and {link_changes} link changes");
    assert!(moves.min(link_changes) > moments / 4);
    let expected = [Path::EagerRdma, Path::SendRecv, Path::Rendezvous, Path::Datagram];
    assert!(expected.iter().all(|path| paths.contains(path)));
}

#[test]
fn an_end_that_closes_halfway_through_a_move_delivers_all_that_it_sent() {
    for seed in 0..scale("EAGERLINK_TEST_SEEDS", 40) {
        let mut job = Job::new(seed);
        let mut pair = eventually(|| {
            job.step();
            job.halfway().filter(|_| job.moves > seed % 8)
        });
        pair.rotate_left(job.random.below(2));
        let [closer, other] = pair;
        (0..3).for_each(|_| job.send(closer, other, 100));
        job.outage.is_some().then(|| job.flap());
        (0..RANKS * RANKS).for_each(|it| job.receive_all(it / RANKS, it % RANKS));
        let stand_in = open(&job.fabric.device_name(), &[]);
        std::mem::replace(&mut job.ranks[closer], stand_in).close(PATIENCE).unwrap();

        let is_due = |(&(at, _), it): (&(usize, Request), &Pending)| {
            at == other && matches!(it, Pending::Receive { from, .. } if *from == closer)
        };
        eventually(|| {
            job.reap(other, Some(closer));
            (!job.pending.iter().any(is_due)).then_some(())
        });
        let end = job.ranks[other].recv(Match::peer(job.ids[other][closer]), &mut []);
        assert_eq!(end.unwrap_err().kind(), ErrorKind::PeerClosed);
    }
}
