//! No loop over one call keeps a server from its other peers, or from its own goal.

use std::time::{Duration, Instant};

use eagerlink::{Endpoint, Envelope, Match, PeerId, RemoteWindow, Request, Transport, Window};

use crate::{
    links::{Client, Link, all_done},
    support::{Pair, STUCK, eventually, succeeds},
};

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
    ("wait for nothing", |it| drop(it.server.wait(it.never, Some(Duration::ZERO)).unwrap_err())),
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
