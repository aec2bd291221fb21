//! Closing loses nothing, or says what it lost.

use std::{process, thread, time::Duration};

use eagerlink::{Address, Endpoint, Envelope, ErrorKind, Match, PeerId, Transport, sim::Fabric};
use rustix::process::Resource;

use crate::support::{
    MOMENT, PATIENCE, Pair, Process, STUCK, alone, announce, config, eventually, open, pattern,
    set_limit, starter, stop_self,
};

/// Long enough for any loaded host.
const LINGERING: (&str, &str) = ("linger", "120s");
const REPLY: [usize; 4] = [8192, 8, 5000, 8192];

fn send_reply(endpoint: &mut Endpoint, peer: PeerId) {
    (0..).zip(REPLY).for_each(|(tag, len)| endpoint.send(peer, tag, &pattern(tag, len)).unwrap());
}

/// Receives the whole reply, and then an ordinary close.
fn receive_reply(endpoint: &mut Endpoint, peer: PeerId) {
    let mut got = [0; 8192];
    for (tag, len) in (0..).zip(REPLY) {
        let status = endpoint.recv_timeout(Match::peer(peer), &mut got, PATIENCE).unwrap();
        assert!(got[..status.len] == pattern(tag, len), "part {tag} is corrupt");
    }
    let end = endpoint.recv_timeout(Match::peer(peer), &mut got, PATIENCE).unwrap_err();
    assert_eq!((end.kind(), end.peer()), (ErrorKind::PeerClosed, Some(peer)), "{end}");
}

#[test]
fn completed_sends_reach_a_receiver_that_computes_whichever_way_their_sender_leaves() {
    let ways: [fn(Endpoint, PeerId); 3] = [
        |a, _| a.close(PATIENCE).unwrap(),
        |a, _| drop(a),
        |mut a, to_b| a.remove_peer(to_b).unwrap(),
    ];
    let test = |mut pair: Pair, leave: fn(Endpoint, PeerId)| {
        pair.transfer(0, 8);
        send_reply(&mut pair.a, pair.to_b);
        leave(pair.a, pair.to_b);
        receive_reply(&mut pair.b, pair.to_a);
    };
    for leave in ways {
        Pair::each(&[LINGERING], |pair| test(pair, leave));
        for (seed, transport) in (0..20).zip([Transport::Rc, Transport::Ud].into_iter().cycle()) {
            println!("seed {seed}");
            let fabric = Fabric::new(&format!("loss=0.05,reorder=0.05,seed={seed}")).unwrap();
            let config = config(&fabric.device_name(), &[LINGERING]).transport(transport);
            let [a, b] = [(); 2].map(|()| Endpoint::open(config.clone()).unwrap());
            test(Pair::of(a, b), leave);
        }
    }
}

#[test]
fn a_root_that_computes_gets_the_last_messages_of_64_ranks_over_rc_and_ud() {
    let fabric = Fabric::new("locked_memory=8M").unwrap();
    let (mut root, mut ranks) = (open(&fabric.device_name(), &[]), Vec::new());
    for _ in 0..64 {
        let mut pair = Pair::of(root, open(&fabric.device_name(), &[LINGERING]));
        pair.transfer(0, 8);
        root = pair.a;
        ranks.push((pair.b, pair.to_a, pair.to_b));
    }
    assert_eq!(root.peer_info(ranks[63].2).unwrap().transport, Some(Transport::Ud));
    // The base window holds four packets, and so no send waits for the root.
    ranks.iter_mut().for_each(|(rank, to_root, _)| send_reply(rank, *to_root));
    let ids: Vec<_> =
        ranks.into_iter().map(|(rank, _, id)| rank.close(PATIENCE).map(|()| id)).collect();
    ids.into_iter().for_each(|id| receive_reply(&mut root, id.unwrap()));
}

fn a_process_that_exits_delivers_and_says_goodbye(devices: [&str; 2], transport: Transport) {
    let open = |device| Endpoint::open(config(device, &[LINGERING]).transport(transport)).unwrap();
    if let Some(client) = starter() {
        let mut endpoint = open(devices[1]);
        announce(endpoint.address());
        let peer = endpoint.add_peer(&client).unwrap();
        send_reply(&mut endpoint, peer);
        process::exit(0);
    }
    let mut client = open(devices[0]);
    let (mut server, address) = Process::start(client.address());
    assert!(server.succeeds());
    let peer = client.add_peer(&address).unwrap();
    receive_reply(&mut client, peer);
}

#[test]
fn a_process_that_exits_delivers_over_rc() {
    a_process_that_exits_delivers_and_says_goodbye(["shm"; 2], Transport::Rc);
}

#[test]
fn a_process_that_exits_delivers_over_ud() {
    a_process_that_exits_delivers_and_says_goodbye(["shm"; 2], Transport::Ud);
}

#[test]
fn exiting_does_not_wait_for_a_thread_that_is_blocked_and_closes_the_other_endpoints() {
    if let Some(client) = starter() {
        let (mut blocked, mut endpoint) = (open("shm", &[]), open("shm", &[LINGERING]));
        announce(endpoint.address());
        let peer = endpoint.add_peer(&client).unwrap();
        thread::spawn(move || blocked.recv(Match::any(), &mut []));
        send_reply(&mut endpoint, peer);
        thread::sleep(10 * MOMENT);
        process::exit(0);
    }
    let mut client = open("shm", &[]);
    let (mut server, address) = Process::start(client.address());
    let peer = client.add_peer(&address).unwrap();
    receive_reply(&mut client, peer);
    assert!(server.succeeds());
}

#[test]
fn no_close_fails_after_an_all_to_all_that_delivered_everything() {
    const RANKS: usize = 40;
    alone(|| {
        set_limit(Resource::Nofile, u64::MAX - 1);
        // Most pairs use UD, as in a larger job.
        let ranks = [(); RANKS].map(|()| open("shm", &[("max_connections", "12")]));
        let addresses = &ranks.each_ref().map(Endpoint::address);
        let play = |mut rank: Endpoint| {
            let own = rank.address();
            for address in addresses.iter().filter(|&&address| address != own) {
                let peer = rank.add_peer(address).unwrap();
                rank.start_send(Envelope::new(peer, 1), vec![1]);
            }
            (1..RANKS)
                .for_each(|_| _ = rank.recv_timeout(Match::any(), &mut [0], PATIENCE).unwrap());
            rank.close(PATIENCE).unwrap();
        };
        thread::scope(|scope| {
            ranks.into_iter().for_each(|rank| drop(scope.spawn(move || play(rank))))
        });
    });
}

#[test]
fn a_rank_that_was_stopped_while_its_peers_received_and_closed_closes_cleanly() {
    const OTHERS: usize = 12;
    if let Some(first) = starter() {
        let mut slow = open("shm", &[("max_connections", "6")]);
        announce(slow.address());
        let (first, mut all) = (slow.add_peer(&first).unwrap(), [0; OTHERS * Address::ENCODED_LEN]);
        slow.recv(Match::peer(first), &mut all).unwrap();
        for address in all.chunks(Address::ENCODED_LEN) {
            let peer = slow.add_peer(&Address::from_bytes(address).unwrap()).unwrap();
            slow.send(peer, 1, b"hi").unwrap();
        }
        stop_self();
        return slow.close(PATIENCE).unwrap();
    }
    let mut others = [(); OTHERS].map(|()| open("shm", &[LINGERING]));
    let all = others.each_ref().map(|other| other.address().to_bytes());
    let (mut slow, address) = Process::start(others[0].address());
    let peer = others[0].add_peer(&address).unwrap();
    others[0].send(peer, 0, all.as_flattened()).unwrap();
    slow.await_stop();
    let leave = |mut other: Endpoint| {
        other.recv_timeout(Match::any(), &mut [0; 2], PATIENCE).unwrap();
        other.close(PATIENCE).unwrap();
    };
    thread::scope(|scope| others.into_iter().for_each(|it| drop(scope.spawn(move || leave(it)))));
    slow.resume();
    assert!(slow.succeeds());
}

#[test]
fn what_was_sent_just_before_closing_is_received_afterwards() {
    for seed in 0..20 {
        println!("seed {seed}");
        let fabric = Fabric::new(&format!("loss=0.1,seed={seed}")).unwrap();
        let device = if seed < 4 { "shm".to_owned() } else { fabric.device_name() };
        let pair = Pair::on(&device, &[("ack_timeout", "10")]);
        let Pair { mut a, mut b, to_b, to_a } = if seed % 2 == 0 { pair.warm() } else { pair };
        (1..10).for_each(|tag| a.send(to_b, tag, &pattern(tag, 100)).unwrap());
        a.close(PATIENCE).unwrap();
        let mut got = [0; 100];
        for tag in 1..10 {
            b.recv(Match::peer(to_a), &mut got).unwrap();
            assert_eq!(got[..], pattern(tag, 100));
        }
        assert_eq!(b.recv(Match::peer(to_a), &mut got).unwrap_err().kind(), ErrorKind::PeerClosed);
        b.close(PATIENCE).unwrap();
    }
}

#[test]
fn dropping_lingers_for_sends_that_have_not_left() {
    for transport in [Transport::Rc, Transport::Ud] {
        let open =
            || Endpoint::open(config("shm", &[("linger", "120s")]).transport(transport)).unwrap();
        let Pair { mut a, mut b, to_b, to_a } = Pair::of(open(), open());
        let length = |tag| [10, 5000, 100_000][tag as usize % 3];
        (0..200)
            .for_each(|tag| _ = a.start_send(Envelope::new(to_b, tag), pattern(tag, length(tag))));
        let dropping = thread::spawn(move || drop(a));
        let mut got = vec![0; 100_000];
        for tag in 0..200 {
            let status = b.recv(Match::peer(to_a), &mut got).unwrap();
            assert!(got[..status.len] == pattern(tag, length(tag)));
        }
        b.close(PATIENCE).unwrap();
        dropping.join().unwrap();
    }
}

#[test]
fn closing_reports_a_message_that_nobody_took() {
    Pair::each(&[], |mut pair| {
        pair.deliver(1, &[0; 100_000]);
        let error = pair.a.close(MOMENT).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        assert!(error.to_string().contains(&pair.to_b.to_string()), "{error}");
        eventually(|| (pair.b.progress(), pair.b.peer_info(pair.to_a).unwrap().failure).1);
        let error = pair.b.recv(Match::any(), &mut vec![0; 100_000]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PeerClosed, "{error}");
    });
}

#[test]
fn closing_reports_a_message_that_was_lost_with_the_link() {
    let fabric = Fabric::new("").unwrap();
    let mut pair = Pair::on(&fabric.device_name(), &[]);
    pair.transfer(0, 8);
    fabric.set_loss(1.0).unwrap();
    pair.a.send(pair.to_b, 1, b"lost").unwrap();
    let error = pair.a.close(Duration::from_secs(3600)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PeerFailed, "{error}");
}

#[test]
fn closing_second_is_clean_if_the_first_got_everything() {
    Pair::each(&[], |mut pair| {
        pair.transfer(0, 8);
        pair.b.close(PATIENCE).unwrap();
        pair.a.close(PATIENCE).unwrap();
    });
}

#[test]
fn a_close_without_any_time_learns_from_a_receiver_that_computes_that_all_has_arrived() {
    let fabric = Fabric::new("").unwrap();
    let config = config(&fabric.device_name(), &[]).transport(Transport::Ud);
    let [a, b] = [(); 2].map(|()| Endpoint::open(config.clone()).unwrap());
    let mut pair = Pair::of(a, b);
    pair.transfer(0, 8);
    send_reply(&mut pair.a, pair.to_b);
    pair.a.close(Duration::ZERO).unwrap();
    receive_reply(&mut pair.b, pair.to_a);
}

#[test]
fn a_peer_that_connects_at_any_moment_of_a_close_hears_a_goodbye() {
    for delay in (0..40).map(|step| Duration::from_nanos(250 * step)) {
        let fabric = Fabric::new("").unwrap();
        let mut pair = Pair::on(&fabric.device_name(), &[]);
        // Nobody receives it, so the close takes its time.
        pair.deliver(1, &[0; 100_000]);
        let mut newcomer = open(&fabric.device_name(), &[]);
        let peer = newcomer.add_peer(&pair.a.address()).unwrap();
        let recv = newcomer.start_recv(Match::peer(peer), vec![]);
        fabric.advance(delay);
        pair.a.close(MOMENT).unwrap_err();
        let error = newcomer.wait(recv, None).unwrap().result.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PeerClosed, "after {delay:?}: {error}");
    }
}

#[test]
fn a_peer_that_connects_while_it_is_removed_leaves_nothing_behind() {
    for delay in (0..40).map(|step| Duration::from_nanos(250 * step)) {
        let fabric = Fabric::new("").unwrap();
        let mut pair = Pair::on(&fabric.device_name(), &[("max_connections", "1")]);
        pair.a.start_recv(Match::peer(pair.to_b), vec![]);
        fabric.advance(delay);
        pair.b.remove_peer(pair.to_a).unwrap();
        // A request that comes after the removal is a newcomer's.
        fabric.advance(Duration::from_millis(1));
        if pair.b.peers().is_empty() {
            let mut next = Pair::of(open(&fabric.device_name(), &[]), pair.b);
            next.transfer(1, 8);
            assert_eq!(next.b.peer_info(next.to_a).unwrap().transport, Some(Transport::Rc));
        }
    }
}

mod rxe {
    use super::*;

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn a_process_that_exits_delivers_through_an_adapter() {
        a_process_that_exits_delivers_and_says_goodbye(["rxe0", "rxe1"], Transport::Rc);
    }
}

#[test]
fn a_rank_that_was_stopped_learns_of_every_peer_that_removed_it_though_goodbyes_were_dropped() {
    const OTHERS: usize = 40;
    let by_ud = || {
        let config = config("shm", &[("peer_timeout", "300ms")]).transport(Transport::Ud);
        Endpoint::open(config).unwrap()
    };
    if let Some(first) = starter() {
        let mut slow = by_ud();
        announce(slow.address());
        slow.add_peer(&first).unwrap();
        let peers = [(); OTHERS].map(|()| slow.recv(Match::any(), &mut []).unwrap().peer);
        stop_self();
        for peer in peers {
            let end = slow.recv_timeout(Match::peer(peer), &mut [], STUCK).unwrap_err();
            assert_ne!(end.kind(), ErrorKind::TimedOut);
        }
        return;
    }
    let mut others = [(); OTHERS].map(|()| by_ud());
    let (mut slow, address) = Process::start(others[0].address());
    let peers = others.each_mut().map(|other| {
        let peer = other.add_peer(&address).unwrap();
        other.send(peer, 0, &[]).map(|()| peer).unwrap()
    });
    slow.await_stop();
    // Those of the first half fill its queue.
    for (others, peers) in others.chunks_mut(OTHERS / 2).zip(peers.chunks(OTHERS / 2)) {
        thread::scope(|scope| {
            others
                .iter_mut()
                .zip(peers)
                .for_each(|(it, &peer)| _ = scope.spawn(move || it.remove_peer(peer)));
        });
    }
    slow.resume();
    assert!(slow.succeeds());
}
