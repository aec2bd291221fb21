//! Many peers.

use std::time::Duration;

use eagerlink::{Endpoint, Envelope, ErrorKind, Match, PeerId, Transport, sim::Fabric};

use crate::support::{PATIENCE, config, eventually, open, pattern};

#[test]
fn four_thousand_peers_talk_to_one_endpoint_within_its_locked_memory() {
    const PEERS: usize = 4096;
    let fabric = Fabric::new("").unwrap();
    let mut hub = open(&format!("{},locked_memory=8M", fabric.device_name()), &[]);
    let small = config(&fabric.device_name(), &[("max_connections", "1")]);
    let mut spokes: Vec<_> = (0..PEERS as u64)
        .map(|number| {
            let mut spoke = Endpoint::open(small.clone()).unwrap();
            let to_hub = spoke.add_peer(&hub.address()).unwrap();
            spoke.start_send(Envelope::new(to_hub, number), pattern(number, 100));
            let reply = spoke.start_recv(Match::peer(to_hub), vec![0; 100]);
            (spoke, number, Some(reply))
        })
        .collect();
    let (mut connections, mut replies) = (0, 0);
    eventually(|| {
        for (spoke, number, reply) in spokes.iter_mut().filter(|spoke| spoke.2.is_some()) {
            if let Some(completion) = spoke.test(reply.unwrap()).unwrap() {
                assert_eq!(completion.buffer.unwrap()[..], pattern(*number, 100));
                (*reply, replies) = (None, replies + 1);
            }
        }
        while let Some(status) = hub.probe(Match::any()).unwrap() {
            let mut got = [0; 100];
            hub.recv(Match::any(), &mut got).unwrap();
            hub.send(status.peer, 0, &got).unwrap();
            connections +=
                usize::from(hub.peer_info(status.peer).unwrap().transport == Some(Transport::Rc));
        }
        fabric.advance(Duration::from_millis(1));
        (replies == PEERS).then_some(())
    });
    let cap = hub.devices().next().unwrap().settings().get("max_connections").unwrap();
    assert_eq!(Some(connections as u64), cap.number());
    drop(hub);
}

#[test]
fn default_caps_follow_the_locked_memory_limit_and_a_setting_holds() {
    let fabric = Fabric::new("").unwrap();
    let caps = |limit, settings| {
        let endpoint = open(&format!("{},locked_memory={limit}", fabric.device_name()), settings);
        let settings = endpoint.devices().next().unwrap().settings();
        ["max_connections", "max_eager_rdma"]
            .map(|key| settings.get(key).unwrap().number().unwrap())
    };
    let defaults = ["4M", "8M", "64M", "1G"].map(|limit| caps(limit, &[]));
    assert_eq!(defaults, [[32, 8], [32, 8], [64, 16], [256, 32]]);
    assert_eq!(caps("1G", &[("max_connections", "32"), ("max_eager_rdma", "1")]), [32, 1]);
}

#[test]
fn two_thousand_ranks_that_send_to_one_resend_under_five_percent() {
    const RANKS: usize = 2048;
    const EACH: u64 = 8;
    let fabric = Fabric::new("").unwrap();
    let config = config(&fabric.device_name(), &[]);
    let mut root = Endpoint::open(config.clone()).unwrap();
    let mut ranks: Vec<_> = (1..RANKS).map(|_| Endpoint::open(config.clone()).unwrap()).collect();
    // Every fourth sends the longest packets, of three datagrams each.
    let len = |rank: usize| if rank.is_multiple_of(4) { Endpoint::EAGER_LIMIT } else { 64 };
    for (number, rank) in ranks.iter_mut().enumerate() {
        let to_root = rank.add_peer(&root.address()).unwrap();
        (0..EACH).for_each(|tag| {
            _ = rank.start_send(Envelope::new(to_root, tag), pattern(tag, len(number)))
        });
    }
    let (mut next, mut left) = (vec![0; RANKS], EACH * ranks.len() as u64);
    eventually(|| {
        // The root comes late, and then takes less than is sent.
        ranks.iter_mut().for_each(|rank| _ = rank.progress());
        fabric.advance(Duration::from_millis(3));
        for _ in 0..RANKS {
            let (mut bytes, Some(_)) =
                ([0; Endpoint::EAGER_LIMIT], root.probe(Match::any()).unwrap())
            else {
                continue;
            };
            let status = root.recv(Match::any(), &mut bytes).unwrap();
            assert_eq!(status.tag, next[status.peer.index()]);
            assert!(bytes[..status.len] == pattern(status.tag, status.len));
            (next[status.peer.index()], left) = (status.tag + 1, left - 1);
        }
        (left == 0).then_some(())
    });
    let resent = ranks.iter().map(|rank| rank.counters().retransmissions).sum::<u64>()
        + fabric.counters().retransmitted;
    assert!(resent * 20 < EACH * RANKS as u64, "{resent} packets were resent");
    drop(root);
}

/// Ranks that have each sent a message to every other, with their ids for one another.
fn all_to_all(fabric: &Fabric, count: usize) -> (Vec<Endpoint>, Vec<Vec<PeerId>>) {
    let config = config(&fabric.device_name(), &[("max_connections", "4")]);
    let mut ranks: Vec<_> = (0..count).map(|_| Endpoint::open(config.clone()).unwrap()).collect();
    let addresses: Vec<_> = ranks.iter().map(Endpoint::address).collect();
    let greet = |rank: &mut Endpoint| {
        let ids: Vec<_> = addresses.iter().map(|it| rank.add_peer(it).unwrap()).collect();
        ids.iter().for_each(|&id| _ = rank.start_send(Envelope::new(id, 0), vec![]));
        ids
    };
    let ids = ranks.iter_mut().map(greet).collect();
    for _ in 0..20 {
        fabric.advance(Duration::from_millis(1));
        ranks.iter_mut().for_each(|rank| while rank.progress() {});
    }
    for rank in &mut ranks {
        (0..count).for_each(|_| _ = rank.recv_timeout(Match::any(), &mut [], PATIENCE).unwrap());
    }
    (ranks, ids)
}

#[test]
fn the_traffic_of_an_idle_rank_does_not_grow_with_the_job() {
    let packets_of_each = |count| {
        let fabric = Fabric::new("").unwrap();
        let ((mut ranks, _), before) = (all_to_all(&fabric, count), fabric.counters().sent);
        for _ in 0..60 {
            fabric.advance(Duration::from_secs(5));
            ranks.iter_mut().for_each(|rank| _ = rank.progress());
        }
        (fabric.counters().sent - before) / count as u64
    };
    let [few, many] = [16, 64].map(packets_of_each);
    assert!(few > 0 && many < few * 3 / 2, "{few} packets a rank among 16, and {many} among 64");
}

#[test]
fn a_dead_peer_among_many_fails_in_time_once_something_waits_for_it() {
    let fabric = Fabric::new("").unwrap();
    let (mut ranks, ids) = all_to_all(&fabric, 48);
    let cut =
        |rank: &Endpoint| fabric.set_link(rank.devices().next().unwrap().lid(), false).unwrap();
    fabric.advance(Duration::from_secs(200));
    let timeout = ranks[0].devices().next().unwrap().settings().peer_timeout();
    for dead in 40..48 {
        cut(&ranks[dead]);
        let (rank, start, peer) = (&mut ranks[dead - 40], fabric.now(), ids[dead - 40][dead]);
        let error = match dead % 2 {
            0 => rank.recv(Match::peer(peer), &mut []).unwrap_err(),
            _ => eventually(|| {
                fabric.advance(Duration::from_millis(100));
                rank.probe(Match::peer(peer)).err()
            }),
        };
        assert_eq!(error.kind(), ErrorKind::PeerFailed);
        assert!(fabric.now() - start < timeout + timeout / 20, "{:?}", fabric.now() - start);
    }
    // The others find out too, at their leisure.
    fabric.advance(timeout * 4);
    assert!(ranks[20].peer_info(ids[20][47]).unwrap().failure.is_some());
}

#[test]
fn a_dead_peer_fails_in_time_after_the_many_others_have_left() {
    let fabric = Fabric::new("").unwrap();
    let (mut ranks, ids) = all_to_all(&fabric, 64);
    fabric.advance(Duration::from_secs(200));
    ranks.truncate(6);
    let timeout = ranks[0].devices().next().unwrap().settings().peer_timeout();
    fabric.advance(timeout / 4);
    for dead in 3..6 {
        fabric.set_link(ranks[dead].devices().next().unwrap().lid(), false).unwrap();
        let start = fabric.now();
        ranks[dead - 3].recv(Match::peer(ids[dead - 3][dead]), &mut []).unwrap_err();
        assert!(fabric.now() - start < timeout + timeout / 20, "{:?}", fabric.now() - start);
    }
}

#[test]
fn a_server_notices_a_dead_client_in_time_however_many_it_has() {
    let fabric = Fabric::new("").unwrap();
    let mut server = open(&fabric.device_name(), &[]);
    let connect = |_| {
        let mut client = open(&fabric.device_name(), &[]);
        let to_server = client.add_peer(&server.address()).unwrap();
        client.send(to_server, 0, &[]).unwrap();
        (client, server.recv(Match::any(), &mut []).unwrap().peer)
    };
    let clients: Vec<_> = (0..64).map(connect).collect();
    let (client, id) = &clients[63];
    fabric.set_link(client.devices().next().unwrap().lid(), false).unwrap();
    fabric.advance(Duration::from_secs(32));
    assert!(server.peer_info(*id).unwrap().failure.is_some());
}

#[test]
fn a_send_that_waits_for_the_shared_ud_queue_goes_when_those_before_it_are_cancelled() {
    let fabric = Fabric::new("").unwrap();
    let open =
        || Endpoint::open(config(&fabric.device_name(), &[]).transport(Transport::Ud)).unwrap();
    let (mut hub, mut spokes) = (open(), Vec::from_iter((0..400).map(|_| open())));
    let peers: Vec<_> = spokes.iter().map(|it| hub.add_peer(&it.address()).unwrap()).collect();
    for (spoke, &peer) in spokes.iter_mut().zip(&peers) {
        hub.send(peer, 0, &[]).and_then(|()| spoke.recv(Match::any(), &mut [])).unwrap();
    }
    hub.recv_timeout(Match::any(), &mut [], Duration::from_secs(1)).unwrap_err();

    let sends = peers.iter().map(|&peer| hub.start_send(Envelope::new(peer, 1), vec![0; 8000]));
    let sends: Vec<_> = sends.collect();
    let (&last, earlier) = sends.split_last().unwrap();
    let cancelled = earlier.iter().filter(|&&send| hub.cancel(send)).count();
    assert!(cancelled > 200, "only {cancelled} had to wait");
    let sent = (0..1000).find_map(|_| {
        spokes.iter_mut().for_each(|spoke| _ = spoke.progress());
        hub.wait(last, Some(Duration::from_millis(1))).ok()
    });
    sent.expect("it still waits").result.unwrap();
}
