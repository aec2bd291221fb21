//! A lost peer fails its own operations and nothing else, and a busy one is not lost.

use std::time::Duration;

use eagerlink::{
    Address, Endpoint, Envelope, ErrorKind, Match, Transport,
    sim::Fabric,
    units::{Retry, RetryCount},
    verbs::Device,
};

use crate::support::{MOMENT, Pair, config, open};

fn device_of(endpoint: &Endpoint) -> Device {
    endpoint.devices().next().unwrap().clone()
}

#[test]
fn an_unreachable_peer_fails_its_own_operations_within_the_timeout() {
    for transport in [Transport::Rc, Transport::Ud] {
        let fabric = Fabric::new("").unwrap();
        let settings = [("peer_timeout", "2s"), ("ack_timeout", "0")];
        let open = || {
            Endpoint::open(config(&fabric.device_name(), &settings).transport(transport)).unwrap()
        };
        let mut lost = Pair::of(open(), open()).reversed();
        lost.deliver(5, b"before");
        let Pair { a: gone, b: mut survivor, to_a: to_gone, .. } = lost;
        fabric.set_link(device_of(&gone).lid(), false).unwrap();
        let start = fabric.now();
        let wildcard = survivor.start_recv(Match::any().tag(9), vec![0; 8]);
        let pending = [
            survivor.start_recv(Match::peer(to_gone).tag(1), vec![0; 8]),
            survivor.start_send(Envelope::new(to_gone, 1), vec![0; 1 << 20]),
        ];
        for request in pending {
            let completion = survivor.wait(request, None).unwrap();
            let error = completion.result.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::PeerFailed);
            assert!(error.to_string().starts_with(&format!("{to_gone} failed")), "{error}");
            assert!(completion.buffer.is_some());
        }
        assert!(fabric.now() - start < Duration::from_millis(2200));
        assert_eq!(survivor.recv(Match::peer(to_gone), &mut [0; 8]).unwrap().tag, 5);
        assert_eq!(survivor.send(to_gone, 1, b"").unwrap_err().kind(), ErrorKind::PeerFailed);

        let mut healthy = Pair::of(open(), survivor);
        healthy.a.send(healthy.to_b, 9, b"fine").unwrap();
        assert_eq!(healthy.finish_on_b(wildcard).result.unwrap().peer, healthy.to_a);
    }
}

#[test]
fn exceeded_retries_name_both_ends_the_settings_and_the_trace_to_run() {
    let fabric = Fabric::new("").unwrap();
    let (mut a, b) = (open(&fabric.device_name(), &[]), open(&fabric.device_name(), &[]));
    let retry = Retry::default().with_retry_cnt(RetryCount::new(2).unwrap());
    let to_b = a.add_peer_with_retry(&b.address(), retry).unwrap();
    a.send(to_b, 1, b"x").unwrap();
    assert_eq!(a.peer_info(to_b).unwrap().retry, Some(retry));
    fabric.set_link(device_of(&b).lid(), false).unwrap();
    let error = a.send(to_b, 1, &[0; 100_000]).unwrap_err().to_string();
    for part in [
        "RETRY_EXC_ERR",
        "retry_cnt 2",
        "`eagerlink fabric trace 1 2`",
        &device_of(&b).address().to_string(),
    ] {
        assert!(error.contains(part), "no {part:?} in: {error}");
    }
}

#[test]
fn a_peer_that_only_computes_is_never_failed() {
    for transport in [Transport::Rc, Transport::Ud] {
        let fabric = Fabric::new("loss=0.02").unwrap();
        let open = || {
            Endpoint::open(
                config(&fabric.device_name(), &[("peer_timeout", "1s"), ("rnr_retry", "0")])
                    .transport(transport),
            )
            .unwrap()
        };
        let mut pair = Pair::of(open(), open());
        let sends: Vec<_> = (0..100)
            .map(|tag| pair.a.start_send(Envelope::new(pair.to_b, tag), vec![1; 100]))
            .collect();
        let waited = pair.a.wait(sends[99], Some(Duration::from_secs(120)));
        assert_eq!(waited.unwrap_err().kind(), ErrorKind::TimedOut);
        assert!(pair.a.peer_info(pair.to_b).unwrap().failure.is_none());
        for tag in 0..100 {
            let recv = pair.b.start_recv(Match::any(), vec![0; 100]);
            assert_eq!(pair.finish_on_b(recv).result.unwrap().tag, tag);
        }
    }
}

#[test]
fn a_receive_from_an_endpoint_that_is_gone_ends() {
    let fabric = Fabric::new("").unwrap();
    for device in ["shm".to_owned(), fabric.device_name()] {
        let Pair { mut a, b, to_b, .. } = Pair::on(&device, &[]);
        drop(b);
        assert_eq!(a.recv(Match::peer(to_b), &mut []).unwrap_err().kind(), ErrorKind::PeerFailed);
    }
}

#[test]
fn a_packet_with_a_wrong_key_is_dropped_and_counted() {
    let fabric = Fabric::new("").unwrap();
    let mut pair = Pair::on(&fabric.device_name(), &[]);
    let mut stale = pair.b.address().to_bytes();
    stale[5] ^= 1;
    let nobody = pair.a.add_peer(&Address::from_bytes(&stale).unwrap()).unwrap();
    let error = pair.a.send(nobody, 1, b"x").unwrap_err();
    assert!(error.to_string().contains("no packet of it ever arrived"), "{error}");
    assert!(pair.b.counters().rejected_packets > 0);
    assert_eq!(pair.b.probe(Match::any()).unwrap(), None);
    pair.transfer(1, 8);
}

#[test]
fn both_ends_may_connect_at_once_while_packets_are_lost_and_doubled() {
    for seed in 0..40 {
        println!("seed {seed}");
        let fabric =
            Fabric::new(&format!("loss=0.3,duplicate=0.3,reorder=0.3,seed={seed}")).unwrap();
        let mut pair = Pair::on(&fabric.device_name(), &[("retry_cnt", "0")]);
        let requests = (
            pair.a.start_recv(Match::peer(pair.to_b), vec![]),
            pair.b.start_recv(Match::peer(pair.to_a), vec![]),
        );
        fabric.advance(Duration::from_secs(20));
        pair.a.progress();
        pair.b.progress();
        assert_eq!(pair.a.peer_info(pair.to_b).unwrap().transport, Some(Transport::Rc));
        assert_eq!(pair.b.peer_info(pair.to_a).unwrap().transport, Some(Transport::Rc));
        assert!(pair.a.cancel(requests.0) && pair.b.cancel(requests.1));
    }
}

#[test]
fn two_ends_that_removed_each_other_can_meet_again() {
    Pair::each(&[("linger", "120s")], |mut pair| {
        pair.deliver(1, b"never received");
        let recv = pair.a.start_recv(Match::peer(pair.to_b), vec![]);
        pair.a.remove_peer(pair.to_b).unwrap();
        assert_eq!(pair.finish_on_a(recv).result.unwrap_err().kind(), ErrorKind::Cancelled);
        assert_eq!(pair.a.send(pair.to_b, 1, b"").unwrap_err().kind(), ErrorKind::InvalidInput);
        pair.until(|pair| pair.b.peer_info(pair.to_a).unwrap().failure);
        pair.b.remove_peer(pair.to_a).unwrap();
        assert_eq!(
            pair.b.recv_timeout(Match::any(), &mut [], MOMENT).unwrap_err().kind(),
            ErrorKind::TimedOut
        );
        Pair::of(pair.a, pair.b).transfer(2, 100);
    });
}

#[test]
fn a_wildcard_receive_that_loses_its_sender_says_whose_message_it_was() {
    let mut pair = Pair::on("shm", &[("register_threshold", "never")]);
    pair.deliver(7, &[1; 100_000]);
    let recv = pair.b.start_recv(Match::any(), vec![0; 100_000]);
    pair.b.remove_peer(pair.to_a).unwrap();
    let error = pair.finish_on_b(recv).result.unwrap_err();
    let status = error.status().unwrap();
    assert_eq!((status.peer, status.tag, status.len), (pair.to_a, 7, 100_000), "{error}");
}

#[test]
fn removing_a_peer_tells_of_lost_sends_unless_its_failure_was_told() {
    for is_told in [false, true] {
        let fabric = Fabric::new("").unwrap();
        let mut pair = Pair::on(&fabric.device_name(), &[]);
        pair.transfer(0, 8);
        fabric.set_link(device_of(&pair.b).lid(), false).unwrap();
        pair.a.send(pair.to_b, 1, b"lost").unwrap();
        pair.a.recv_timeout(Match::any(), &mut [], Duration::from_secs(100)).unwrap_err();
        assert!(!is_told || pair.a.send(pair.to_b, 1, b"").is_err());
        assert_eq!(pair.a.remove_peer(pair.to_b).is_ok(), is_told);
    }
}

#[test]
fn a_goodbye_that_comes_after_a_failure_does_not_hide_its_lost_sends() {
    let fabric = Fabric::new("").unwrap();
    let mut pair = Pair::on(&fabric.device_name(), &[]);
    pair.transfer(0, 8);
    let [own, other] = [&pair.a, &pair.b].map(|it| device_of(it).lid());
    let queue_pairs = || fabric.resources(own).unwrap().queue_pairs;
    let before = queue_pairs();
    fabric.set_link(other, false).unwrap();
    pair.a.send(pair.to_b, 1, b"lost").unwrap();
    while queue_pairs() == before {
        fabric.advance(Duration::from_millis(1));
        pair.a.progress();
    }
    fabric.set_link(other, true).unwrap();
    pair.b.close(Duration::ZERO).unwrap();
    pair.a.remove_peer(pair.to_b).unwrap_err();
}

#[test]
fn dead_peers_cannot_take_the_send_buffers_that_a_healthy_one_needs() {
    let fabric = Fabric::new("").unwrap();
    let (mut server, mut dead) = (open(&fabric.device_name(), &[]), Vec::new());
    for _ in 0..12 {
        let Pair { a, b, to_b, .. } = Pair::of(server, open(&fabric.device_name(), &[])).warm();
        fabric.set_link(device_of(&b).lid(), false).unwrap();
        server = a;
        dead.push((b, to_b));
    }
    for &(_, peer) in dead.iter().cycle().take(64 * dead.len()) {
        server.start_send(Envelope::new(peer, 1), vec![0; 4096]);
    }
    let mut healthy = Pair::of(server, open(&fabric.device_name(), &[]));
    (0..64).for_each(|seed| healthy.transfer(seed, 4096));
    let is_given_up = |&(_, peer): &_| healthy.a.peer_info(peer).unwrap().failure.is_some();
    assert!(!dead.iter().any(is_given_up), "it had to wait for that");
}

#[test]
fn a_lost_datagram_is_sent_again_while_its_sender_waits_for_something_else() {
    let fabric = Fabric::new("").unwrap();
    let config = config(&fabric.device_name(), &[]).transport(Transport::Ud);
    let [a, b] = [(); 2].map(|()| Endpoint::open(config.clone()).unwrap());
    let mut pair = Pair::of(a, b);
    for tag in 1..4 {
        pair.transfer(0, 8);
        // No timer is left from that.
        pair.b.progress();
        pair.a.recv_timeout(Match::any(), &mut [], 100 * MOMENT).unwrap_err();
        fabric.set_loss(1.0).and_then(|()| pair.a.send(pair.to_b, tag, &[])).unwrap();
        fabric.advance(MOMENT);
        fabric.set_loss(0.0).unwrap();
        pair.a.recv_timeout(Match::any(), &mut [], 10 * MOMENT).unwrap_err();
        assert_eq!(pair.b.recv_timeout(Match::any(), &mut [], MOMENT).unwrap().tag, tag);
    }
}

#[test]
fn a_failed_datagram_receive_costs_no_peer_and_no_message() {
    let fabric = Fabric::new("ud_errors=0.1,seed=3").unwrap();
    let config = config(&fabric.device_name(), &[]).transport(Transport::Ud);
    let (mut hub, mut spokes) = (Endpoint::open(config.clone()).unwrap(), Vec::new());
    for seed in 0..8 {
        let mut pair = Pair::of(Endpoint::open(config.clone()).unwrap(), hub);
        (0..12).for_each(|step| pair.transfer(seed, 1 << step));
        hub = pair.b;
        spokes.push(pair.a);
    }
    assert!(spokes.iter().any(|spoke| spoke.counters().retransmissions != 0));
    assert!(hub.peers().iter().all(|&peer| hub.peer_info(peer).unwrap().failure.is_none()));
}

mod rxe {
    use eagerlink::{Config, Window};

    use super::*;
    use crate::support::{PATIENCE, Process, announce, params, starter};

    #[test]
    #[ignore = "needs root and the Soft-RoCE VM: run scripts/test"]
    #[allow(unsafe_code)]
    fn two_users_of_one_host_find_that_shm_refuses_them_and_use_the_adapter() {
        let default = || Endpoint::open(Config::default().params(params("", &[]))).unwrap();
        if let Some(root) = starter() {
            // SAFETY: the call takes no pointer.
            assert_eq!(unsafe { libc::setuid(65534) }, 0);
            let mut owner = default();
            let (peer, window) = (owner.add_peer(&root).unwrap(), owner.create_window(8).unwrap());
            announce(owner.address());
            owner.send(peer, 0, &window.key()).unwrap();
            return drop(owner.recv_timeout(Match::peer(peer), &mut [], PATIENCE));
        }
        let (mut first, mut key) = (default(), [0; Window::KEY_LEN]);
        let (_owner, address) = Process::start(first.address());
        let peer = first.recv_timeout(Match::any(), &mut key, PATIENCE).unwrap().peer;
        assert_eq!(first.peer_info(peer).unwrap().device.name(), "rxe0");

        let mut second = default();
        second.add_peer(&address).unwrap();
        second.get(&second.remote_window(&key).unwrap(), 0, &mut [0; 8]).unwrap();

        let mut only_shm = open("shm", &[]);
        let peer = only_shm.add_peer(&address).unwrap();
        let error = only_shm.send(peer, 0, &[]).unwrap_err();
        assert!(error.to_string().contains("user"), "{error}");
    }
}
