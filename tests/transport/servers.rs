//! Listeners, events, and the calls of a program that does not know what will come.

use std::{
    io::Write,
    net::TcpStream,
    pin::pin,
    task::{Context, Waker},
    thread,
    time::Duration,
};

use eagerlink::{AsyncEndpoint, Endpoint, Envelope, ErrorKind, Event, Listener, Match};
use tokio::time::timeout;

use crate::support::{
    MOMENT, PATIENCE, Pair, Process, STUCK, alone, announce, config, eventually, open, pattern,
    starter,
};

const CLIENTS: u64 = 8;

fn listener() -> (Listener, String) {
    let listener = Listener::bind("127.0.0.1:0").unwrap().secret("swordfish");
    let port = listener.local_addr().to_string();
    (listener, port)
}

/// Calls in every wrong way, and then as many clients that each send one message.
fn call(port: &str) {
    let _silent = TcpStream::connect(port).unwrap();
    TcpStream::connect(port).unwrap().write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    for secret in ["", "swordfis", "swordfishy", "Swordfish"] {
        let error = open("shm", &[]).connect_with_secret(port, secret, PATIENCE).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Rejected && error.to_string().contains("secret"),
            "{error}"
        );
    }
    thread::scope(|scope| {
        for tag in 0..CLIENTS {
            scope.spawn(move || {
                let mut client = open("shm", &[]);
                let server = client.connect_with_secret(port, "swordfish", PATIENCE).unwrap();
                client
                    .send_with(Envelope::new(server, tag).synchronous(), b"", Some(PATIENCE))
                    .unwrap();
            });
        }
    });
}

#[test]
fn a_listener_admits_every_client_with_the_secret_and_nobody_holds_it_up() {
    for patience in [PATIENCE, Duration::ZERO] {
        let ((mut listener, port), mut server) = (listener(), open("shm", &[]));
        let error = server.accept(&mut listener, Duration::ZERO).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        thread::scope(|scope| {
            scope.spawn(|| call(&port));
            let peers: Vec<_> = (0..CLIENTS)
                .map(|_| eventually(|| server.accept(&mut listener, patience).ok()))
                .collect();
            for &peer in &peers {
                server.recv_timeout(Match::peer(peer), &mut [], PATIENCE).unwrap();
            }
            assert_eq!(server.peers().len(), peers.len());
        });
    }
}

#[test]
fn an_endpoint_serves_its_peers_while_it_waits_for_a_client() {
    let ((mut listener, port), mut server, mut client) =
        (listener(), open("shm", &[]), open("shm", &[]));
    let to_server = client.add_peer(&server.address()).unwrap();
    server.start_recv(Match::any(), vec![]);
    thread::scope(|scope| {
        scope.spawn(|| {
            client
                .send_with(Envelope::new(to_server, 1).synchronous(), b"", Some(PATIENCE))
                .unwrap();
            client.connect_with_secret(&port, "swordfish", PATIENCE).unwrap();
        });
        server.accept(&mut listener, PATIENCE).unwrap();
    });
}

#[test]
fn an_endpoint_serves_its_peers_while_it_connects() {
    let ((mut listener, port), mut pair) = (listener(), Pair::on("shm", &[]));
    pair.b.start_recv(Match::any(), vec![]);
    thread::scope(|scope| {
        scope.spawn(|| {
            let envelope = Envelope::new(pair.to_b, 1).synchronous();
            pair.a
                .send(pair.to_b, 1, b"")
                .and_then(|()| pair.a.send_with(envelope, b"", Some(STUCK)))
                .unwrap();
            pair.a.accept(&mut listener, PATIENCE).unwrap();
        });
        pair.b.start_recv(Match::any(), vec![]);
        pair.b.connect_with_secret(&port, "swordfish", STUCK).unwrap();
    });
}

#[test]
fn a_client_that_leaves_without_a_message_is_an_event_too() {
    let (mut listener, port) = listener();
    let mut server = Endpoint::open(config("shm", &[]).peer_events(true)).unwrap();
    let client =
        thread::spawn(move || open("shm", &[]).connect_with_secret(&port, "swordfish", PATIENCE));
    let peer = server.accept(&mut listener, PATIENCE).unwrap();
    client.join().unwrap().unwrap();
    let end =
        eventually(|| server.next_event().unwrap().filter(|it| !matches!(it, Event::Joined(_))));
    assert_eq!(end.peer(), peer);
}

#[test]
fn a_connect_that_is_dropped_stops_calling() {
    alone(|| {
        let client = AsyncEndpoint::new(open("shm", &[])).unwrap();
        let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
        // One never answers, and nothing listens at the other.
        let (before, (_silent, first), (_, second)) = (threads(), listener(), listener());
        for port in [first, second] {
            let connecting = pin!(client.connect(&port, Duration::MAX));
            assert!(connecting.poll(&mut Context::from_waker(Waker::noop())).is_pending());
        }
        eventually(|| (threads() == before).then_some(()));
    });
}

#[tokio::test]
async fn an_accept_that_is_dropped_loses_no_client() {
    let (mut listener, port) = listener();
    let server = AsyncEndpoint::new(open("shm", &[])).unwrap();
    let callers = thread::spawn(move || call(&port));
    let (mut accepted, mut heard) = (0, 0);
    let serve = async {
        while accepted < CLIENTS || heard < CLIENTS {
            tokio::select! {
                peer = server.accept(&mut listener) => accepted += peer.map(|_| 1).unwrap(),
                ended = server.recv(Match::any(), vec![]) => heard += ended.result.map(|_| 1).unwrap(),
                () = tokio::time::sleep(MOMENT / 10) => {}
            }
        }
    };
    timeout(PATIENCE, serve).await.unwrap();
    callers.join().unwrap();
}

#[test]
fn events_tell_of_a_peer_that_joins_closes_or_fails() {
    if let Some(server) = starter() {
        let mut client = open("shm", &[]);
        announce(client.address());
        let server = client.add_peer(&server).unwrap();
        client.recv(Match::peer(server), &mut []).unwrap();
        return;
    }
    assert_eq!(open("shm", &[]).next_event().unwrap_err().kind(), ErrorKind::InvalidInput);
    let server = Endpoint::open(config("shm", &[]).peer_events(true)).unwrap();
    let (address, server) = (server.address(), AsyncEndpoint::new(server).unwrap());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let next = || {
        runtime.block_on(async { timeout(PATIENCE, server.next_event()).await }).unwrap().unwrap()
    };
    for is_killed in [false, true] {
        let (mut process, client) = Process::start(address);
        let Event::Joined(peer) = next() else { panic!("it did not join") };
        assert_eq!(server.with(|it| it.peer_info(peer)).unwrap().address, client);
        if !is_killed {
            server.blocking().send(peer, 0, b"").unwrap();
            assert!(process.succeeds());
        }
        drop(process);
        match next() {
            Event::Closed(closed) => assert!(closed == peer && !is_killed),
            Event::Failed(failed, error) => assert!(failed == peer && is_killed, "{error}"),
            event => panic!("{event:?}"),
        }
        runtime.block_on(server.remove_peer(peer)).unwrap();
    }
    assert!(server.with(|it| it.next_event().unwrap().is_none() && it.peers().is_empty()));
}

#[test]
fn a_receive_allocates_what_its_message_needs_up_to_its_limit() {
    const LIMIT: usize = 100_000;
    Pair::each(&[], |Pair { mut a, mut b, to_b, .. }| {
        let error = b.wait_probe(Match::any(), Some(MOMENT)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        for (tag, len) in (0..).zip([0, 1, 9000, LIMIT, LIMIT + 1, 8]) {
            let send = a.start_send(Envelope::new(to_b, tag), pattern(tag, len));
            let ended = |kind| kind != ErrorKind::TimedOut;
            let probed = eventually(|| {
                (a.progress(), b.wait_probe(Match::any(), Some(Duration::ZERO))).1.ok()
            });
            assert_eq!((probed.tag, probed.len), (tag, len));
            let received = eventually(|| {
                a.progress();
                let received = b.recv_vec(Match::any(), LIMIT, Some(Duration::ZERO));
                received.as_ref().err().is_none_or(|it| ended(it.kind())).then_some(received)
            });
            match received {
                Ok((status, bytes)) => assert!(status == probed && bytes == pattern(tag, len)),
                Err(error) => {
                    assert!(
                        len > LIMIT && error.to_string().contains("the limit is 100000"),
                        "{error}"
                    );
                    assert_eq!(
                        (error.kind(), error.status()),
                        (ErrorKind::Truncated, Some(probed))
                    );
                }
            }
            eventually(|| (b.progress(), a.test(send).unwrap()).1).result.unwrap();
        }
        assert_eq!(b.unexpected_bytes(), 0);
    });
}

/// An announced send is cancelled unless it has matched, and both ends agree.
pub fn cancel_announced(mut pair: Pair) {
    let registered = pair.a.alloc(200_000).unwrap();
    let buffers = [vec![0; 8].into(), vec![0; 20_000].into(), vec![0; 200_000].into(), registered];
    for (tag, buffer) in (0..).zip(buffers) {
        let (len, envelope) = (buffer.len(), Envelope::new(pair.to_b, tag).synchronous());
        let send = pair.a.start_send(envelope, buffer);
        pair.until(|pair| pair.b.probe(Match::any()).unwrap());
        assert!(!pair.a.cancel(send) && pair.a.recall(send));
        let ended = pair.finish_on_a(send);
        assert_eq!(ended.result.unwrap_err().kind(), ErrorKind::Cancelled);
        assert!(pair.b.probe(Match::any()).unwrap().is_none() && pair.b.unexpected_bytes() == 0);

        let send = pair.a.start_send(envelope, ended.buffer.unwrap());
        pair.until(|pair| pair.b.probe(Match::any()).unwrap());
        let recv = pair.b.start_recv(Match::any(), vec![0; len]);
        pair.a.recall(send);
        pair.finish_on_a(send).result.unwrap();
        assert_eq!(pair.finish_on_b(recv).result.unwrap().len, len);
    }
    pair.transfer(9, 100_000);
}

#[test]
fn an_announced_send_can_be_cancelled_until_it_has_matched() {
    Pair::each(&[], cancel_announced);
}
