//! MPI's rules, one by one, on every kind of link.

use eagerlink::{Address, Endpoint, Envelope, ErrorKind, Match, Path, PeerId, Request};

use crate::support::{MOMENT, PATIENCE, Pair, eventually, open, pattern};

#[test]
fn every_length_around_the_limits_arrives_whole() {
    Pair::each(&[], |mut pair| {
        let limit = Endpoint::EAGER_LIMIT;
        for len in
            [0, 1, 8, 32, 33, 204, 205, 4056, 4057, limit - 1, limit, limit + 1, 2 * limit, 300_001]
        {
            pair.transfer(len as u64, len);
        }
    });
}

#[test]
fn a_receive_skips_messages_with_other_tags() {
    Pair::each(&[], |mut pair| {
        pair.deliver(0x1_0000_0001, b"first");
        pair.deliver(0x2_0000_0002, b"second");
        let mut buffer = [0; 8];
        let status = pair.b.recv(Match::any().masked_tag(2, 0xff), &mut buffer).unwrap();
        assert_eq!(
            (status.peer, status.tag, status.data, &buffer[..status.len]),
            (pair.to_a, 0x2_0000_0002, None, &b"second"[..])
        );
        assert_eq!(pair.b.recv(Match::peer(pair.to_a), &mut buffer).unwrap().len, 5);
    });
}

#[test]
fn truncation_fills_the_buffer_and_reports_the_true_length() {
    Pair::each(&[], |mut pair| {
        for (len, room) in [(100, 10), (100_000, 10), (100_000, 0)] {
            let send = pair.deliver(1, &pattern(1, len));
            let recv = pair.b.start_recv(Match::any(), vec![0; room]);
            let received = pair.finish_on_b(recv);
            let error = received.result.unwrap_err();
            assert_eq!((error.kind(), error.status().unwrap().len), (ErrorKind::Truncated, len));
            assert_eq!(received.buffer.unwrap()[..], pattern(1, len)[..room]);
            pair.finish_on_a(send).result.unwrap();
        }
    });
}

#[test]
fn a_synchronous_send_ends_only_once_it_is_matched() {
    Pair::each(&[], |mut pair| {
        for len in [0, 8] {
            let send = pair.a.start_send(Envelope::new(pair.to_b, 1).synchronous(), vec![1; len]);
            pair.until(|pair| pair.b.probe(Match::any()).unwrap());
            assert_eq!(pair.a.wait(send, Some(MOMENT)).unwrap_err().kind(), ErrorKind::TimedOut);
            let recv = pair.b.start_recv(Match::any(), vec![0; 8]);
            pair.finish_on_a(send).result.unwrap();
            assert_eq!(pair.finish_on_b(recv).result.unwrap().len, len);
        }
    });
}

#[test]
fn an_acknowledged_send_ends_once_the_peer_has_it_and_needs_no_receive() {
    Pair::each(&[], |mut pair| {
        pair.deliver(0, b"connected");
        for len in [0, 8, 8192, 8193, 65536] {
            let envelope = Envelope::new(pair.to_b, 1).acknowledged();
            let send = pair.a.start_send(envelope, vec![7; len]);
            assert_eq!(pair.a.wait(send, Some(MOMENT)).unwrap_err().kind(), ErrorKind::TimedOut);
            pair.finish_on_a(send).result.unwrap();
            let mut bytes = vec![0; len];
            let status = pair.b.try_recv_fast(Match::any().tag(1), &mut bytes);
            assert_eq!((status.map(|it| it.len), bytes), (Some(len), vec![7; len]));
        }
    });
}

#[test]
fn a_claimed_message_goes_to_its_claimer_alone_and_only_once() {
    Pair::each(&[], |mut pair| {
        pair.deliver(1, b"mine");
        let (claim, status) = pair.b.claim(Match::any()).unwrap().unwrap();
        assert_eq!(pair.b.probe(Match::any()).unwrap(), None);
        let mut buffer = [0; 4];
        assert_eq!(pair.b.recv_claimed(claim, &mut buffer).unwrap(), status);
        assert_eq!(&buffer, b"mine");
        assert_eq!(
            pair.b.recv_claimed(claim, &mut buffer).unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
    });
}

#[test]
fn a_receive_that_timed_out_or_was_cancelled_takes_nothing() {
    Pair::each(&[], |mut pair| {
        let error = pair.b.recv_timeout(Match::any(), &mut [0; 8], MOMENT).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        let recv = pair.b.start_recv(Match::any(), vec![7; 8]);
        assert!(pair.b.cancel(recv));
        pair.transfer(1, 8);
        let cancelled = pair.finish_on_b(recv);
        assert_eq!(cancelled.result.unwrap_err().kind(), ErrorKind::Cancelled);
        assert_eq!(cancelled.buffer.unwrap()[..], [7; 8]);
    });
}

#[test]
fn a_receive_that_has_part_of_a_send_that_timed_out_fails_alone() {
    let Pair { mut a, mut b, to_a, to_b } = Pair::on("shm", &[]).warm();
    let recv = std::thread::scope(|scope| {
        let send = scope
            .spawn(|| a.send_with(Envelope::new(to_b, 1), &vec![1; 1 << 20], Some(300 * MOMENT)));
        eventually(|| b.probe(Match::any()).unwrap());
        let recv = b.start_recv(Match::any(), vec![0; 1 << 20]);
        assert_eq!(send.join().unwrap().unwrap_err().kind(), ErrorKind::TimedOut);
        recv
    });
    let mut pair = Pair { a, b, to_a, to_b };
    assert_eq!(pair.finish_on_b(recv).result.unwrap_err().kind(), ErrorKind::Cancelled);
    pair.transfer(2, 1 << 20);
}

#[test]
fn a_send_that_timed_out_is_not_delivered_and_the_peer_goes_on() {
    Pair::each(&[], |mut pair| {
        pair.transfer(0, 8);
        let error =
            pair.a.send_with(Envelope::new(pair.to_b, 1), &[1; 100_000], Some(MOMENT)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        pair.transfer(2, 20_000);
        assert_eq!(pair.b.probe(Match::any()).unwrap(), None);
    });
}

#[test]
fn the_ring_respects_receives_that_were_posted_and_messages_that_came_before() {
    let mut pair = Pair::on("shm", &[]).warm();
    let (wanted, mut buffer) = (Match::peer(pair.to_a).tag(1), [0]);
    pair.deliver(1, &[1]);
    pair.a.send(pair.to_b, 1, &[2]).unwrap();
    pair.a.send(pair.to_b, 1, &[3]).unwrap();
    pair.b.recv(wanted, &mut buffer).unwrap();
    assert_eq!(buffer, [1]);
    let earlier = pair.b.start_recv(Match::any(), vec![0]);
    pair.b.recv(wanted, &mut buffer).unwrap();
    assert_eq!((pair.finish_on_b(earlier).buffer.unwrap()[0], buffer[0]), (2, 3));
}

#[test]
fn an_endpoint_sends_to_itself_more_than_it_has_room_in_flight() {
    let mut endpoint = open("shm", &[]);
    let me = endpoint.add_peer(&endpoint.address()).unwrap();
    (0..200).for_each(|tag| endpoint.send(me, tag, &[]).unwrap());
    for tag in 0..200 {
        assert_eq!(endpoint.recv(Match::peer(me), &mut []).unwrap().tag, tag);
    }
    assert_eq!(endpoint.counters().sent(Path::Loopback).messages, 200);
}

#[test]
fn a_sender_that_was_never_added_can_be_answered() {
    let (mut client, mut server) = (open("shm", &[]), open("shm", &[]));
    let to_server = client.add_peer(&server.address()).unwrap();
    client.send(to_server, 1, b"?").unwrap();
    let stranger = server.recv(Match::any(), &mut [0]).unwrap().peer;
    server.send(stranger, 2, b"!").unwrap();
    assert_eq!(client.recv(Match::peer(to_server), &mut [0]).unwrap().tag, 2);
    assert_eq!(server.add_peer(&client.address()).unwrap(), stranger);
}

#[test]
fn ids_from_elsewhere_are_refused() {
    let mut pair = Pair::on("shm", &[]);
    pair.transfer(0, 8);
    for wrong in [pair.to_a, PeerId::from_bits(u64::MAX), PeerId::from_bits(12345)] {
        assert_eq!(pair.a.send(wrong, 0, b"x").unwrap_err().kind(), ErrorKind::InvalidInput);
        assert_eq!(
            pair.a.recv(Match::peer(wrong), &mut []).unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
    }
    let foreign = pair.b.start_recv(Match::any(), vec![]);
    for wrong in [foreign, Request::from_bits(u64::MAX)] {
        assert_eq!(pair.a.wait(wrong, None).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}

#[test]
fn a_damaged_address_is_refused_with_the_cause() {
    let address = open("shm", &[]).address();
    let mut bytes = address.to_bytes();
    assert_eq!(Address::from_bytes(&bytes).unwrap(), address);
    assert!(Address::from_bytes(&bytes[..63]).unwrap_err().to_string().contains("63 bytes"));
    bytes[63] = 1;
    assert!(Address::from_bytes(&bytes).unwrap_err().to_string().contains("damaged"));
    bytes[0] = 99;
    assert!(Address::from_bytes(&bytes).unwrap_err().to_string().contains("wire version 99"));
    assert_eq!(open("sim", &[]).add_peer(&address).unwrap_err().kind(), ErrorKind::Unavailable);
}

#[test]
fn listen_and_connect_swap_addresses_over_tcp() {
    let free =
        std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let (mut a, mut b) = (open("shm", &[]), open("shm", &[]));
    assert_eq!(a.listen("127.0.0.1:0", MOMENT).unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!(a.connect("no port", MOMENT).unwrap_err().kind(), ErrorKind::InvalidInput);
    let (to_b, to_a) = std::thread::scope(|scope| {
        let connecting = scope.spawn(|| a.connect(&free, PATIENCE).unwrap());
        let to_a = b.listen(&free, PATIENCE).unwrap();
        (connecting.join().unwrap(), to_a)
    });
    Pair { a, b, to_b, to_a }.transfer(1, 100);
}
