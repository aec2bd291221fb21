//! Nobody starves, and messages move while their sender computes.
//!
//! The tests judge by counts and order. Real time only bounds a wait that would never end.

use std::{
    thread,
    time::{Duration, Instant},
};

use eagerlink::{
    Endpoint, Envelope, ErrorKind, Match, PeerId, RemoteWindow, Request, Transport, Window,
    sim::Fabric,
};

use crate::support::{Pair, Random, Settings, config, eventually, pattern};

/// For what takes milliseconds unless it is stuck.
const STUCK: Duration = Duration::from_secs(20);

/// Where endpoints open. With a fabric they are simulated.
struct Link {
    fabric: Option<Fabric>,
    transport: Transport,
    settings: Settings<'static>,
}

impl Link {
    const SHM: Self = Self { fabric: None, transport: Transport::Rc, settings: &[] };
    const SHM_WITHOUT_RINGS: Self =
        Self { fabric: None, transport: Transport::Rc, settings: &[("use_eager_rdma", "0")] };
    const SHM_UD: Self = Self { fabric: None, transport: Transport::Ud, settings: &[] };

    fn sim(transport: Transport) -> Self {
        Self { fabric: Some(Fabric::new("").unwrap()), transport, settings: &[] }
    }

    fn reliable_connections() -> [Self; 2] {
        [Self::SHM, Self::sim(Transport::Rc)]
    }

    fn open(&self, more: Settings) -> Endpoint {
        let device = self.fabric.as_ref().map_or("shm".into(), Fabric::device_name);
        let settings = [&[("linger", "0ms")], self.settings, more].concat();
        Endpoint::open(config(&device, &settings).transport(self.transport)).unwrap()
    }

    fn pair(&self) -> Pair {
        println!("simulated: {}", self.fabric.is_some());
        Pair::of(self.open(&[]), self.open(&[]))
    }

    /// Lets what is on the wire arrive, without a call on any endpoint.
    fn settle(&self) {
        self.fabric.iter().for_each(|fabric| fabric.advance(Duration::from_micros(20)));
    }
}

/// An endpoint that talks to a server.
struct Client {
    endpoint: Endpoint,
    server: PeerId,
    /// As the server knows it.
    id: PeerId,
}

impl Client {
    fn new(mut endpoint: Endpoint, server: &mut Endpoint) -> Self {
        let id = server.add_peer(&endpoint.address()).unwrap();
        Self { server: endpoint.add_peer(&server.address()).unwrap(), id, endpoint }
    }

    /// Connected, and with rings both ways if the link has any.
    fn greeted(mut self, server: &mut Endpoint) -> Self {
        for _ in 0..50 {
            let ours = [
                self.endpoint.start_send(Envelope::new(self.server, 0), vec![]),
                self.endpoint.start_recv(Match::any().tag(0), vec![]),
            ];
            let theirs = [
                server.start_send(Envelope::new(self.id, 0), vec![]),
                server.start_recv(Match::peer(self.id).tag(0), vec![]),
            ];
            let (mut ours, mut theirs) = (ours.to_vec(), theirs.to_vec());
            eventually(|| {
                self.endpoint.progress();
                server.progress();
                let done = all_done(&mut self.endpoint, &mut ours) & all_done(server, &mut theirs);
                done.then_some(())
            });
        }
        self
    }
}

/// Takes the completions at the front of `requests`, each of which must have succeeded.
fn all_done(endpoint: &mut Endpoint, requests: &mut Vec<Request>) -> bool {
    while let Some(completion) = requests.first().and_then(|&first| endpoint.test(first).unwrap()) {
        completion.result.unwrap();
        requests.remove(0);
    }
    requests.is_empty()
}

/// A server that is in a loop over one call, while its other peers need it.
mod starvation {
    use super::*;

    /// The tags of the loop's messages, of those that never come, and of the other peers'.
    const LOOP: u64 = 1;
    const NEVER: u64 = 2;
    const DUTY: u64 = 3;

    /// Far more calls than any duty needs.
    const CALLS: usize = 20_000;

    struct Scene {
        link: Link,
        server: Endpoint,
        /// Always has a message or room for the loop.
        busy: Client,
        /// Makes no calls, so it has no room.
        deaf: Client,
        myself: PeerId,
        never: Request,
        remote: RemoteWindow,
        _window: Window,
    }

    impl Scene {
        /// Puts a message in front of the server, and returns what matches it.
        fn fed(&mut self) -> Match {
            let Client { endpoint, server, id } = &mut self.busy;
            endpoint.send_with(Envelope::new(*server, LOOP), &[1], Some(STUCK)).unwrap();
            self.link.settle();
            Match::peer(*id).tag(LOOP)
        }

        /// Takes what the server sent, and returns where it can send more.
        fn drained(&mut self) -> Envelope {
            self.link.settle();
            while let Some((claim, _)) = self.busy.endpoint.claim(Match::any()).unwrap() {
                self.busy.endpoint.recv_claimed(claim, &mut [0]).unwrap();
            }
            self.link.settle();
            Envelope::new(self.busy.id, LOOP)
        }

        fn started_send(&mut self) -> Request {
            let envelope = self.drained();
            self.server.start_send(envelope, vec![1])
        }

        fn started_recv(&mut self) -> Request {
            let wanted = self.fed();
            self.server.start_recv(wanted, vec![0])
        }
    }

    fn nothing() -> Match {
        Match::any().tag(NEVER)
    }

    type Loop = (&'static str, fn(&mut Scene));

    /// Calls that never have to wait, and calls that never succeed.
    const LOOPS: &[Loop] = &[
        ("send", |it| {
            it.drained();
            it.server.send(it.busy.id, LOOP, &[1]).unwrap()
        }),
        ("send_with", |it| {
            let envelope = it.drained().data(1);
            it.server.send_with(envelope, &[1], Some(STUCK)).unwrap()
        }),
        ("try_send", |it| {
            let envelope = it.drained();
            it.server.try_send(envelope, &[1]).unwrap();
        }),
        ("try_send without room", |it| {
            it.server.try_send(Envelope::new(it.deaf.id, LOOP), &[1]).unwrap();
        }),
        ("recv", |it| {
            let wanted = it.fed();
            it.server.recv(wanted, &mut [0]).unwrap();
        }),
        ("recv from any peer", |it| {
            it.fed();
            it.server.recv(Match::any().tag(LOOP), &mut [0]).unwrap();
        }),
        ("send and recv", |it| {
            let wanted = it.fed();
            it.server.recv(wanted, &mut [0]).unwrap();
            it.server.send(it.busy.id, LOOP, &[1]).unwrap();
            it.busy.endpoint.recv(Match::any(), &mut [0]).unwrap();
        }),
        ("send and recv to itself", |it| {
            it.server.send(it.myself, LOOP, &[1]).unwrap();
            it.server.recv(Match::peer(it.myself), &mut [0]).unwrap();
        }),
        ("recv_timeout", |it| {
            let wanted = it.fed();
            it.server.recv_timeout(wanted, &mut [0], STUCK).unwrap();
        }),
        ("recv_timeout of nothing", |it| {
            it.server.recv_timeout(nothing(), &mut [], Duration::ZERO).unwrap_err();
        }),
        ("try_recv_fast", |it| {
            let wanted = it.fed();
            if it.server.try_recv_fast(wanted, &mut [0]).is_none() {
                it.server.recv(wanted, &mut [0]).unwrap();
            }
        }),
        ("try_recv_fast of nothing", |it| {
            assert!(it.server.try_recv_fast(Match::peer(it.busy.id).tag(NEVER), &mut []).is_none())
        }),
        ("probe of nothing", |it| assert!(it.server.probe(nothing()).unwrap().is_none())),
        ("claim of nothing", |it| assert!(it.server.claim(nothing()).unwrap().is_none())),
        ("claim and recv_claimed", |it| {
            let wanted = it.fed();
            let (claim, _) = eventually(|| it.server.claim(wanted).unwrap());
            it.server.recv_claimed(claim, &mut [0]).unwrap();
        }),
        ("probe", |it| {
            if it.server.probe(Match::peer(it.myself)).unwrap().is_none() {
                it.server.send(it.myself, LOOP, &[1]).unwrap();
            }
        }),
        ("start_send and wait", |it| {
            let send = it.started_send();
            it.server.wait(send, None).unwrap();
        }),
        ("start_send and test", |it| {
            let send = it.started_send();
            eventually(|| it.server.test(send).unwrap());
        }),
        ("start_send and test_any", |it| {
            it.started_send();
            it.server.test_any();
        }),
        ("start_send and wait_any", |it| {
            it.started_send();
            it.server.wait_any(None);
        }),
        ("start_recv and wait", |it| {
            let recv = it.started_recv();
            it.server.wait(recv, None).unwrap();
        }),
        ("start_recv and test", |it| {
            let recv = it.started_recv();
            eventually(|| it.server.test(recv).unwrap());
        }),
        ("test of nothing", |it| assert!(it.server.test(it.never).unwrap().is_none())),
        ("wait for nothing", |it| {
            drop(it.server.wait(it.never, Some(Duration::ZERO)).unwrap_err())
        }),
        ("test_any of nothing", |it| drop(it.server.test_any())),
        ("wait_any for nothing", |it| drop(it.server.wait_any(Some(Duration::ZERO)))),
        ("put", |it| it.server.put(&it.remote, 0, &[1]).unwrap()),
        ("get", |it| it.server.get(&it.remote, 0, &mut [0]).unwrap()),
        ("fetch_add", |it| _ = it.server.fetch_add(&it.remote, 0, 1).unwrap()),
        ("compare_swap", |it| _ = it.server.compare_swap(&it.remote, 0, 1, 2).unwrap()),
        ("flush", |it| it.server.flush(&it.remote).unwrap()),
        ("progress", |it| _ = it.server.progress()),
        ("prepare_to_wait", |it| _ = it.server.prepare_to_wait()),
    ];

    #[derive(Clone, Copy, Debug, PartialEq)]
    enum Duty {
        /// Match a synchronous send to the receive that was posted for it.
        Match,
        /// Send what did not fit the peer's credits, and a long message.
        Backlog,
        Connect,
        Accept,
    }

    /// Starts a duty of the server's. Returns the client's requests, which end when it is done.
    fn start(duty: Duty, server: &mut Endpoint, client: &mut Client) -> Vec<Request> {
        let lengths = match duty {
            Duty::Match | Duty::Accept => {
                server.start_recv(Match::any().tag(DUTY), vec![]);
                let envelope = Envelope::new(client.server, DUTY).synchronous();
                return vec![client.endpoint.start_send(envelope, vec![])];
            }
            Duty::Backlog => [vec![4000; 200], vec![200_000]].concat(),
            Duty::Connect => vec![8, 100_000],
        };
        let transfer = |len| {
            server.start_send(Envelope::new(client.id, DUTY), vec![1; len]);
            client.endpoint.start_recv(Match::any().tag(DUTY), vec![0; len])
        };
        lengths.into_iter().map(transfer).collect()
    }

    fn no_loop_starves_another_peer(link: Link) {
        // Room for all the newcomers.
        let mut server = link.open(&[("max_connections", "100")]);
        let [mut busy, deaf, mut third] =
            [(); 3].map(|()| Client::new(link.open(&[]), &mut server).greeted(&mut server));
        let _window = busy.endpoint.create_window(8).unwrap();
        let remote = server.remote_window(&_window.key()).unwrap();
        server.get(&remote, 0, &mut [0]).unwrap();
        let myself = server.add_peer(&server.address()).unwrap();
        let never = server.start_recv(nothing(), vec![]);
        server.cancel(never);
        let mut scene = Scene { link, server, busy, deaf, myself, never, remote, _window };

        let mut starved = Vec::new();
        for &(name, call) in LOOPS {
            println!("{name}");
            // A receive that is always posted would keep the others off their shortest way.
            if name.ends_with("nothing") {
                scene.never = scene.server.start_recv(nothing(), vec![]);
            }
            for duty in [Duty::Match, Duty::Backlog, Duty::Connect, Duty::Accept] {
                let mut newcomer = matches!(duty, Duty::Connect | Duty::Accept)
                    .then(|| Client::new(scene.link.open(&[]), &mut scene.server));
                // A real handshake runs on threads, which a busy host may hold up.
                let threaded = newcomer.is_some() && scene.link.fabric.is_none();
                let client = newcomer.as_mut().unwrap_or(&mut third);
                (0..100).for_each(|_| call(&mut scene));
                let mut awaited = start(duty, &mut scene.server, client);
                let (began, mut calls) = (Instant::now(), 0);
                while !all_done(&mut client.endpoint, &mut awaited) {
                    call(&mut scene);
                    scene.link.settle();
                    calls += 1;
                    if calls > CALLS && (!threaded || began.elapsed() > STUCK / 4) {
                        starved.push(format!("{duty:?}, by {name}"));
                        break;
                    }
                }
                eventually(|| {
                    while scene.server.test_any().is_some() {}
                    all_done(&mut client.endpoint, &mut awaited).then_some(())
                });
            }
            scene.server.cancel(scene.never);
            scene.drained();
        }
        assert!(starved.is_empty(), "starved: {starved:#?}");
    }

    #[test]
    fn no_loop_over_one_call_starves_another_peer_on_shm() {
        no_loop_starves_another_peer(Link::SHM);
    }

    #[test]
    fn no_loop_over_one_call_starves_another_peer_on_shm_without_rings() {
        no_loop_starves_another_peer(Link::SHM_WITHOUT_RINGS);
    }

    #[test]
    fn no_loop_over_one_call_starves_another_peer_over_ud() {
        no_loop_starves_another_peer(Link::SHM_UD);
    }

    #[test]
    fn no_loop_over_one_call_starves_another_peer_on_an_adapter() {
        no_loop_starves_another_peer(Link::sim(Transport::Rc));
    }
}

/// Repeats `attempt` until it has succeeded `count` times. It is told how often it has.
#[track_caller]
fn succeeds(count: u64, what: &str, mut attempt: impl FnMut(u64) -> bool) {
    let (mut done, mut failures, mut since) = (0, 0, Instant::now());
    while done < count {
        if attempt(done) {
            (done, failures, since) = (done + 1, 0, Instant::now());
        } else {
            failures += 1;
            assert!(failures < 20_000 || since.elapsed() < STUCK / 4, "{what}: {done} of {count}");
        }
    }
}

#[test]
fn a_loop_over_try_send_connects_and_gets_its_credits_back() {
    for answers in [false, true] {
        Pair::each(&[], |Pair { mut a, mut b, to_b, to_a }| {
            let mut received = 0u64;
            let mut serve = || {
                while let Some((claim, _)) = b.claim(Match::any()).unwrap() {
                    let mut word = [0; 8];
                    b.recv_claimed(claim, &mut word).unwrap();
                    assert_eq!(word, received.to_le_bytes());
                    received += 1;
                    // Credits may travel with answers, which `a` never asks for.
                    if answers {
                        b.start_send(Envelope::new(to_a, 2), vec![0; 6]);
                    }
                }
                received
            };
            succeeds(1000, "try_send", |sent| {
                serve();
                a.try_send(Envelope::new(to_b, 1), &sent.to_le_bytes()).unwrap()
            });
            succeeds(1, "the last messages", |_| serve() == 1000);
        });
    }
}

#[test]
fn a_loop_over_any_receiving_call_gets_every_message() {
    type Attempt = fn(&mut Endpoint, Match) -> Option<u64>;
    let attempts: [(&str, Attempt); 4] = [
        ("try_recv_fast", |b, wanted| Some(b.try_recv_fast(wanted, &mut [0; 8])?.tag)),
        ("recv_timeout", |b, wanted| {
            Some(b.recv_timeout(wanted, &mut [0; 8], Duration::ZERO).ok()?.tag)
        }),
        ("probe", |b, wanted| {
            b.probe(wanted).unwrap()?;
            Some(b.recv(wanted, &mut [0; 8]).unwrap().tag)
        }),
        ("claim", |b, wanted| {
            let (claim, _) = b.claim(wanted).unwrap()?;
            Some(b.recv_claimed(claim, &mut [0; 8]).unwrap().tag)
        }),
    ];
    for ((name, attempt), named) in attempts.into_iter().flat_map(|it| [(it, true), (it, false)]) {
        Pair::each(&[], |Pair { mut a, mut b, to_b, to_a }| {
            let wanted = if named { Match::peer(to_a) } else { Match::any() };
            for tag in 0..400 {
                a.start_send(Envelope::new(to_b, tag), vec![0; 8]);
            }
            succeeds(400, name, |next| {
                a.progress();
                attempt(&mut b, wanted).inspect(|&tag| assert_eq!(tag, next)).is_some()
            });
        });
    }
}

/// Equal peers that always have messages for a server's wildcard receives.
mod fairness {
    use super::*;

    const PEERS: usize = 4;
    const IN_FLIGHT: usize = 64;
    const SAMPLE: usize = 2000;
    const CAP: usize = 1 << 20;

    struct Sender {
        client: Client,
        started: usize,
        completed: usize,
        served: usize,
    }

    impl Sender {
        fn keep_busy(&mut self) {
            let Client { endpoint, server, .. } = &mut self.client;
            for _ in 0..IN_FLIGHT {
                while self.started - self.completed < IN_FLIGHT {
                    let envelope = Envelope::new(*server, 1).data(self.started as u64);
                    endpoint.start_send(envelope, vec![0; 8]);
                    self.started += 1;
                }
                let Some(completion) = endpoint.test_any() else { return };
                completion.result.unwrap();
                self.completed += 1;
            }
        }
    }

    struct Crowd {
        server: Endpoint,
        senders: [Sender; PEERS],
        posted: bool,
    }

    impl Crowd {
        /// Returns whose message it was.
        fn serve_one(&mut self) -> usize {
            let recv = self.posted.then(|| self.server.start_recv(Match::any(), vec![0; 8]));
            let status = eventually(|| {
                self.senders.iter_mut().for_each(Sender::keep_busy);
                match recv {
                    Some(recv) => self.server.test(recv).unwrap().map(|it| it.result.unwrap()),
                    None => {
                        self.server.recv_timeout(Match::any(), &mut [0; 8], Duration::ZERO).ok()
                    }
                }
            });
            let from = self.senders.iter().position(|it| it.client.id == status.peer).unwrap();
            assert_eq!(status.data, Some(self.senders[from].served as u64));
            self.senders[from].served += 1;
            from
        }

        fn assert_fair(&mut self, when: &str) {
            for _ in 0..5 {
                let mut shares = [0; PEERS];
                (0..SAMPLE).for_each(|_| shares[self.serve_one()] += 1);
                let least = SAMPLE / PEERS / 4;
                assert!(shares.iter().all(|&share| share >= least), "{when} the flood: {shares:?}");
            }
        }
    }

    fn shares_are_fair_before_and_after_a_flood(link: Link, posted: bool) {
        let mut server = link.open(&[("max_unexpected", &CAP.to_string())]);
        let senders = [(); PEERS].map(|()| {
            let client = Client::new(link.open(&[]), &mut server).greeted(&mut server);
            Sender { client, started: 0, completed: 0, served: 0 }
        });
        let mut crowd = Crowd { server, senders, posted };
        crowd.assert_fair("before");

        // Until the first sender has been held back for a good while.
        let mut held_back = 0;
        eventually(|| {
            let before = crowd.senders[0].completed;
            crowd.senders[0].keep_busy();
            crowd.server.progress();
            held_back = if crowd.senders[0].completed == before { held_back + 1 } else { 0 };
            (held_back >= 200 && crowd.server.unexpected_bytes() >= CAP / 4).then_some(())
        });
        // Serving a backlog in the order of its arrival is fair enough.
        let flooded = crowd.senders[0].started;
        succeeds(1, "the flood's messages", |_| {
            crowd.serve_one();
            crowd.senders[0].served >= flooded
        });
        (0..flooded).for_each(|_| _ = crowd.serve_one());
        crowd.assert_fair("after");
    }

    #[test]
    fn posted_wildcard_receives_are_shared_fairly_before_and_after_a_flood() {
        shares_are_fair_before_and_after_a_flood(Link::SHM, true);
    }

    #[test]
    fn blocking_wildcard_receives_are_shared_fairly_before_and_after_a_flood() {
        shares_are_fair_before_and_after_a_flood(Link::SHM, false);
    }

    #[test]
    fn wildcard_receives_are_shared_fairly_without_rings() {
        shares_are_fair_before_and_after_a_flood(Link::SHM_WITHOUT_RINGS, true);
    }
}

/// Starts sends of these lengths, and receives them all before the sender makes another call.
#[track_caller]
fn arrive_while_the_sender_computes(pair: &mut Pair, wanted: Match, lengths: &[usize]) {
    let messages = || (0..).zip(lengths).map(|(tag, &len)| (tag, pattern(tag, len)));
    let start = |(tag, bytes)| pair.a.start_send(Envelope::new(pair.to_b, tag), bytes);
    let sends: Vec<_> = messages().map(start).collect();
    for (tag, bytes) in messages() {
        let recv = pair.b.start_recv(wanted, vec![0; bytes.len()]);
        let Ok(completion) = pair.b.wait(recv, Some(STUCK)) else {
            panic!("{tag} of {} messages of {} bytes arrived", lengths.len(), bytes.len())
        };
        assert_eq!(completion.result.unwrap().tag, tag);
        assert!(completion.buffer.unwrap()[..] == bytes, "message {tag} is corrupt");
    }
    sends.into_iter().for_each(|send| _ = pair.finish_on_a(send).result.unwrap());
}

#[test]
fn the_first_message_to_a_new_peer_arrives_while_its_sender_computes() {
    for link in Link::reliable_connections() {
        for len in [0, 64, 256] {
            let mut pair = link.pair();
            arrive_while_the_sender_computes(&mut pair, Match::any(), &[len]);
            // A receive that names the peer connects too, so the handshakes cross.
            let mut pair = link.pair();
            let named = Match::peer(pair.to_a);
            arrive_while_the_sender_computes(&mut pair, named, &[len]);
        }
    }
}

#[test]
fn a_row_of_128_small_messages_arrives_while_their_sender_computes() {
    for link in Link::reliable_connections() {
        let mut pair = link.pair().warm();
        // The row begins at different places in the ring, with different credits unreturned.
        for (len, between) in [(64, 0), (256, 1), (0, 7), (256, 33), (8, 100)] {
            (0..between).for_each(|seed| pair.transfer(seed, 200));
            for _ in 0..10 {
                link.settle();
                pair.b.progress();
                pair.a.progress();
            }
            arrive_while_the_sender_computes(&mut pair, Match::any(), &[len; 128]);
        }
    }
}

#[test]
fn long_messages_arrive_while_their_sender_computes() {
    for link in Link::reliable_connections() {
        let mut pair = link.pair().warm();
        // Often enough for the endpoint to have tried each way of moving them.
        for len in [8193, 64 << 10, (64 << 10) + 1, 1 << 20].repeat(8).into_iter().chain([4 << 20])
        {
            arrive_while_the_sender_computes(&mut pair, Match::any(), &[len]);
        }
        arrive_while_the_sender_computes(&mut pair, Match::any(), &[100_000, 8, 20_000, 1 << 20]);
    }
}

#[test]
fn two_ends_that_both_send_first_do_not_deadlock_up_to_64_kib() {
    for link in [Link::SHM, Link::SHM_WITHOUT_RINGS, Link::SHM_UD] {
        let Pair { a, b, to_b, to_a } = link.pair();
        let play = |mut endpoint: Endpoint, peer| {
            for (seed, len) in (0..).zip([8192, 8193, 32 << 10, 64 << 10].repeat(10)) {
                let mut bytes = pattern(seed, len);
                endpoint.send_with(Envelope::new(peer, seed), &bytes, Some(STUCK)).unwrap();
                bytes.fill(0);
                endpoint.recv_timeout(Match::peer(peer), &mut bytes, STUCK).unwrap();
                assert!(bytes == pattern(seed, len), "a message of {len} bytes is corrupt");
            }
            endpoint.close(STUCK).unwrap();
        };
        thread::scope(|scope| {
            scope.spawn(|| play(a, to_b));
            play(b, to_a);
        });
    }
}

#[test]
fn a_send_needs_its_receive_only_above_rendezvous_threshold_or_if_synchronous() {
    let settings: [(usize, Settings); 3] = [
        (64 << 10, &[]),
        (16 << 10, &[("rendezvous_threshold", "16K")]),
        (300 << 10, &[("rendezvous_threshold", "300K")]),
    ];
    for (threshold, settings) in settings {
        Pair::each(settings, |mut pair| {
            let standard = Envelope::new(pair.to_b, 1);
            for (envelope, len, completes) in [
                (standard, threshold, true),
                (standard, threshold + 1, false),
                (standard.synchronous(), threshold, false),
                (standard, 8193, true),
            ] {
                let send = pair.a.start_send(envelope, pattern(1, len));
                pair.until(|pair| pair.b.probe(Match::any()).unwrap());
                let mut ended = |_| {
                    pair.b.progress();
                    let Some(completion) = pair.a.test(send).unwrap() else { return false };
                    completion.result.unwrap();
                    completion.buffer.unwrap().fill(0);
                    true
                };
                if completes {
                    succeeds(1, &format!("a send of {len} bytes"), ended);
                } else {
                    assert!(!(0..2000).any(&mut ended), "{envelope:?} of {len} bytes did not wait");
                }
                let recv = pair.b.start_recv(Match::any(), vec![0; len]);
                assert!(pair.finish_on_b(recv).buffer.unwrap()[..] == pattern(1, len));
                if !completes {
                    pair.finish_on_a(send).result.unwrap();
                }
            }
        });
    }
}

#[test]
fn a_receive_that_times_out_or_is_cancelled_leaves_its_message_whole_and_in_order() {
    const ROOM: usize = 700_000;
    let pipelined: Settings = &[("register_threshold", "never")];
    for (seed, settings) in [(1, &[][..]), (2, pipelined)] {
        println!("seed {seed}");
        Pair::each(settings, |mut pair| {
            let mut random = Random(seed);
            let lengths = [ROOM, 8, 20_000, 0, 64 << 10, 8192, 100_000, 300].repeat(4);
            let (mut sent, mut received, mut given_up) = (0, 0, 0);
            succeeds(lengths.len() as u64, "receives that give up", |_| {
                while sent < lengths.len() && random.below(3) == 0 {
                    let envelope = Envelope::new(pair.to_b, sent as u64);
                    pair.a.start_send(envelope, pattern(sent as u64, lengths[sent]));
                    sent += 1;
                }
                (0..random.below(4)).for_each(|_| _ = pair.a.progress());
                let wanted = [Match::any(), Match::peer(pair.to_a)][random.below(2)];
                let mut bytes = vec![0; ROOM];
                let result = if random.below(2) == 0 {
                    pair.b.recv_timeout(wanted, &mut bytes, Duration::ZERO)
                } else {
                    let recv = pair.b.start_recv(wanted, bytes);
                    (0..random.below(3)).for_each(|_| _ = pair.b.progress());
                    let cancelled = pair.b.cancel(recv);
                    let completion = pair.finish_on_b(recv);
                    assert_eq!(completion.result.is_err(), cancelled, "{:?}", completion.result);
                    bytes = completion.buffer.unwrap().into_vec();
                    completion.result
                };
                match result {
                    Ok(status) => {
                        assert_eq!(
                            (status.tag, status.len),
                            (received, lengths[received as usize])
                        );
                        assert!(bytes[..status.len] == pattern(received, status.len), "{status:?}");
                        received += 1;
                        true
                    }
                    Err(error) => {
                        let kinds = [ErrorKind::TimedOut, ErrorKind::Cancelled];
                        assert!(kinds.contains(&error.kind()), "{error}");
                        given_up += 1;
                        false
                    }
                }
            });
            assert!(given_up > 0, "no receive gave up");
            assert!(pair.b.probe(Match::any()).unwrap().is_none(), "a message came twice");
        });
    }
}

#[test]
fn a_receive_that_times_out_with_too_short_a_buffer_leaves_its_message_whole() {
    const LEN: usize = 4 << 20;
    Pair::each(&[("register_threshold", "never")], |mut pair| {
        let send = pair.deliver(1, &pattern(1, LEN));
        let error =
            pair.b.recv_timeout(Match::any(), &mut vec![0; LEN / 2], Duration::ZERO).unwrap_err();
        // A receiver that can read the sender's memory may have finished instead.
        if error.kind() != ErrorKind::Truncated {
            assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
            let recv = pair.b.start_recv(Match::any(), vec![0; LEN]);
            let completion = pair.finish_on_b(recv);
            assert_eq!(completion.result.unwrap().len, LEN);
            assert!(completion.buffer.unwrap()[..] == pattern(1, LEN));
        }
        pair.finish_on_a(send).result.unwrap();
    });
}
