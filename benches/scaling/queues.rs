//! What one operation costs among 100,000 others and among a million.
//!
//! One thread drives both ends, and its processor time is what counts.

use std::{thread, time::Duration};

use eagerlink::{
    Address, Config, Endpoint, Envelope, ErrorKind, Match, PeerId, Request, Result, params::Params,
};
use rustix::time::{ClockId, clock_gettime};

const COUNTS: [u64; 2] = [100_000, 1_000_000];
const REPEATS: usize = 3;
/// How much dearer an operation may be among the most than among the fewest.
const MOST_RATIO: f64 = 2.0;
/// Operations that are timed where a queue stays as it is.
const SAMPLE: u64 = 20_000;
/// No queued entry has this tag.
const OTHER: u64 = u64::MAX;
const ROOMY: &str = "4G";
const TIGHT: &str = "64K";

/// Nanoseconds for one operation, by its name.
type Costs = Vec<(&'static str, f64)>;

struct Scene {
    sender: Endpoint,
    receiver: Endpoint,
    to_receiver: PeerId,
    to_sender: PeerId,
    count: u64,
    costs: Costs,
}

fn open(max_unexpected: &str) -> Result<Endpoint> {
    let params = Params::builder().set("max_unexpected", max_unexpected).set("linger", "0");
    Endpoint::open(Config::default().device("shm").params(params.load()?))
}

/// The nanoseconds that `work` takes for each of that many operations.
fn timed<T>(operations: u64, work: impl FnOnce() -> T) -> (f64, T) {
    let now = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let (start, outcome) = (now(), work());
    ((now() - start).as_nanos() as f64 / operations as f64, outcome)
}

impl Scene {
    fn new(count: u64, max_unexpected: &str) -> Result<Self> {
        let (mut sender, mut receiver) = (open(max_unexpected)?, open(max_unexpected)?);
        let to_receiver = sender.add_peer(&receiver.address())?;
        let to_sender = receiver.add_peer(&sender.address())?;
        let mut scene = Self { sender, receiver, to_receiver, to_sender, count, costs: Vec::new() };
        while !scene.sender.peer_info(to_receiver)?.sending_by_ring {
            scene.transfer(OTHER);
        }
        Ok(scene)
    }

    /// Times `act` for each number below `operations`, from the last to the first.
    fn each<T>(
        &mut self,
        name: &'static str,
        operations: u64,
        mut act: impl FnMut(&mut Self, u64) -> T,
    ) {
        let (cost, ()) =
            timed(operations, || (0..operations).rev().for_each(|at| drop(act(self, at))));
        self.costs.push((name, cost));
    }

    fn start_send(&mut self, tag: u64) -> Request {
        self.sender.start_send(Envelope::new(self.to_receiver, tag), Vec::new())
    }

    fn start_recv(&mut self, tag: u64) -> Request {
        self.receiver.start_recv(Match::peer(self.to_sender).tag(tag), Vec::new())
    }

    fn all(&mut self, start: fn(&mut Self, u64) -> Request) -> Vec<Request> {
        (0..self.count).map(|tag| start(self, tag)).collect()
    }

    fn finish_recv(&mut self, recv: Request) {
        while self.receiver.test(recv).unwrap().map(|done| done.result.unwrap()).is_none() {
            self.sender.progress();
        }
    }

    fn finish_send(&mut self, send: Request) {
        while self.sender.test(send).unwrap().map(|done| done.result.unwrap()).is_none() {
            self.receiver.progress();
        }
    }

    fn send(&mut self, tag: u64) {
        let send = self.start_send(tag);
        self.finish_send(send);
    }

    fn recv(&mut self, tag: u64) {
        let recv = self.start_recv(tag);
        self.finish_recv(recv);
    }

    fn transfer(&mut self, tag: u64) {
        let (recv, send) = (self.start_recv(tag), self.start_send(tag));
        self.finish_recv(recv);
        self.finish_send(send);
    }

    fn settle(&mut self) {
        while self.sender.progress() | self.receiver.progress() {}
    }

    fn remove_sender(&mut self, name: &'static str) {
        let (cost, removed) = timed(self.count, || self.receiver.remove_peer(self.to_sender));
        self.costs.push((name, removed.map(|()| cost).unwrap()));
    }
}

fn posted_receives(it: &mut Scene) {
    let count = it.count;
    it.each("post a receive", count, Scene::start_recv);
    it.each("match the oldest receive", count, Scene::send);
    it.settle();
    it.each("take the oldest completion", count, |it, _| it.receiver.test_any().unwrap());
    let receives = it.all(Scene::start_recv);
    it.each("match the newest receive", count, Scene::send);
    it.settle();
    it.each("take the newest completion", count, |it, at| it.finish_recv(receives[at as usize]));
    let receives = it.all(Scene::start_recv);
    it.each("cancel a receive", count, |it, at| assert!(it.receiver.cancel(receives[at as usize])));
    while it.receiver.test_any().is_some() {}
    it.each("a message after a burst of receives", SAMPLE, |it, _| it.transfer(OTHER));
    it.all(Scene::start_recv);
    it.transfer(OTHER);
    it.each("a message past posted receives", SAMPLE, |it, _| it.transfer(OTHER));
    let mut visit = |visits| {
        let mut visitors: Vec<_> = (0..visits).map(|_| open(ROOMY).unwrap()).collect();
        let mut greet = |visitor: &mut Endpoint| {
            let peer = visitor.add_peer(&it.receiver.address())?;
            visitor.send(peer, OTHER, &[])?;
            it.receiver.recv(Match::any().tag(OTHER), &mut []).map(|status| status.peer)
        };
        let peers: Vec<_> = visitors.iter_mut().map(|visitor| greet(visitor).unwrap()).collect();
        timed(visits, || peers.iter().for_each(|&peer| it.receiver.remove_peer(peer).unwrap())).0
    };
    let cost = [1, 20].map(&mut visit)[1];
    it.costs.push(("remove another peer, past posted receives", cost));
    it.remove_sender("remove their peer, for each receive");
}

fn unexpected_messages(it: &mut Scene) {
    let (count, nothing) = (it.count, Match::any().tag(OTHER));
    it.each("keep an unexpected message", count, Scene::send);
    it.settle();
    it.each("receive the oldest message", count, Scene::recv);
    (0..count).for_each(|tag| it.send(tag));
    it.settle();
    it.each("receive the newest message", count, Scene::recv);
    it.each("a message after a burst of messages", SAMPLE, |it, _| it.transfer(OTHER));
    (0..count).for_each(|tag| it.send(tag));
    it.settle();
    it.receiver.probe(nothing).unwrap();
    it.each("probe in vain", SAMPLE, |it, _| {
        assert!(it.receiver.probe(nothing).unwrap().is_none())
    });
    it.each("time out in vain", SAMPLE, |it, _| {
        it.receiver.recv_timeout(nothing, &mut [], Duration::ZERO).unwrap_err()
    });
    it.each("claim and receive", SAMPLE, |it, tag| {
        let (claim, _) = it.receiver.claim(Match::any().tag(tag)).unwrap().unwrap();
        it.receiver.recv_claimed(claim, &mut []).unwrap()
    });
    it.remove_sender("remove their peer, for each message");
}

fn announcements(it: &mut Scene) {
    let count = it.count;
    it.each("announce a synchronous send", count, |it, at| {
        it.sender
            .start_send(Envelope::new(it.to_receiver, count - 1 - at).synchronous(), Vec::new());
        it.receiver.progress()
    });
    it.settle();
    it.each("match the newest announcement", count, |it, tag| {
        it.recv(tag);
        it.sender.progress()
    });
}

fn backlog(it: &mut Scene) {
    let (count, mut sends) = (it.count, Vec::new());
    it.each("queue a send", count, |it, tag| sends.push(it.start_send(tag)));
    it.each("cancel a send", count, |it, at| it.sender.cancel(sends[at as usize]));
    it.settle();
    while it.sender.test_any().is_some() {}
    it.all(|it, _| it.start_send(OTHER));
    it.each("drain a backlog", count, |it, _| it.recv(OTHER));
    it.all(|it, _| it.start_send(OTHER));
    let sender = std::mem::replace(&mut it.sender, open(ROOMY).unwrap());
    let cost = thread::scope(|scope| {
        let recv = |_| it.receiver.recv(Match::any().tag(OTHER), &mut []).map(drop);
        scope.spawn(move || (0..count).try_for_each(recv).unwrap());
        let (cost, closed) = timed(count, || sender.close(Duration::MAX));
        closed.map(|()| cost).unwrap()
    });
    it.costs.push(("close, for each queued send", cost));
}

/// The sender is past the receiver's `max_unexpected`, and holds its messages back.
fn flood(it: &mut Scene) {
    it.all(|it, _| it.start_send(0));
    it.settle();
    it.transfer(OTHER);
    it.each("a message past held ones", SAMPLE, |it, _| it.transfer(OTHER));
    it.each("receive a held one, timing out often", SAMPLE, |it, _| {
        while let Err(error) = it.receiver.recv_timeout(Match::any(), &mut [], Duration::ZERO) {
            assert_eq!(error.kind(), ErrorKind::TimedOut);
            it.sender.progress();
        }
    });
}

fn known_peers(it: &mut Scene) {
    let (count, mut bytes, mut peers) = (it.count, it.sender.address().to_bytes(), Vec::new());
    it.each("add a peer", count, |it, key| {
        // Other keys make other addresses, and nothing is ever sent to them.
        bytes[2..10].copy_from_slice(&key.to_le_bytes());
        peers.push(it.receiver.add_peer(&Address::from_bytes(&bytes).unwrap()).unwrap())
    });
    it.each("a message, among known peers", SAMPLE, |it, _| it.transfer(OTHER));
    it.each("remove an unused peer", 500, |it, at| {
        it.receiver.remove_peer(peers[at as usize]).unwrap()
    });
}

/// Prints each operation's best cost at both counts. Returns whether all keep to the ratio.
pub fn compare() -> Result<bool> {
    let scripts: [(fn(&mut Scene), _); _] = [
        (posted_receives, ROOMY),
        (unexpected_messages, ROOMY),
        (announcements, ROOMY),
        (backlog, ROOMY),
        (flood, TIGHT),
        (known_peers, ROOMY),
    ];
    // Otherwise the allocator keeps the pages of the smaller runs, and only the larger ones fault.
    // SAFETY: the call takes no pointer.
    unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10) };
    let mut all_hold = true;
    println!("{:<44} {:>9} {:>9}", "ns for one operation, among", COUNTS[0], COUNTS[1]);
    for (script, max_unexpected) in scripts {
        let mut runs: [Vec<Costs>; 2] = Default::default();
        for (at, count) in COUNTS.into_iter().enumerate().cycle().take(2 * REPEATS) {
            let mut scene = Scene::new(count, max_unexpected)?;
            script(&mut scene);
            runs[at].push(scene.costs);
        }
        for (row, (name, _)) in runs[0][0].iter().enumerate() {
            let best =
                |runs: &Vec<Costs>| runs.iter().map(|run| run[row].1).fold(f64::MAX, f64::min);
            let [few, many] = runs.each_ref().map(best);
            println!("{name:<44} {few:9.0} {many:9.0}  {:.2} x", many / few);
            all_hold &= many <= MOST_RATIO * few;
        }
    }
    Ok(all_hold)
}
