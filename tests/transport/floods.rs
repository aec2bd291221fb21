//! More unexpected messages than the receiver will hold.

use std::{
    thread,
    time::{Duration, Instant},
};

use eagerlink::{Envelope, ErrorKind, Match, Path};

use crate::support::{MOMENT, PATIENCE, Pair, eventually, pattern};

#[test]
fn a_flood_stays_under_the_cap_and_a_later_message_still_gets_through() {
    const CAP: usize = 2 << 20;
    Pair::each(&[("max_unexpected", "2M")], |mut pair| {
        for tag in 0..1500 {
            pair.a.start_send(Envelope::new(pair.to_b, tag), pattern(tag, 4000));
        }
        pair.transfer(9999, 8);
        assert!(
            (CAP / 2..CAP).contains(&pair.b.unexpected_bytes()),
            "{}",
            pair.b.unexpected_bytes()
        );
        for tag in 0..1500 {
            let recv = pair.b.start_recv(Match::any(), vec![0; 4000]);
            assert!(pair.finish_on_b(recv).buffer.unwrap()[..] == pattern(tag, 4000));
        }
        assert_eq!(pair.b.unexpected_bytes(), 0);

        let announced = pair.a.counters().sent(Path::Rendezvous);
        pair.transfer(1, 8);
        assert_eq!(pair.a.counters().sent(Path::Rendezvous), announced, "the flood is over");
    });
}

#[test]
fn a_short_send_that_was_announced_in_a_flood_completes_once_that_is_over() {
    let mut pair = Pair::on("shm", &[("max_unexpected", "1M")]);
    (0..200).for_each(|_| _ = pair.a.start_send(Envelope::new(pair.to_b, 1), vec![0; 4000]));
    let send = pair.deliver(2, &[0; 1000]);
    assert!(pair.b.unexpected_bytes() > 1 << 19);
    let start = Instant::now();
    pair.until(|_| (start.elapsed() > MOMENT).then_some(()));
    assert!(pair.a.test(send).unwrap().is_none(), "it should be held back");

    for _ in 0..200 {
        let recv = pair.b.start_recv(Match::any().tag(1), vec![0; 4000]);
        pair.finish_on_b(recv).result.unwrap();
    }
    pair.finish_on_a(send).result.unwrap();
}

#[test]
fn receives_with_timeouts_get_what_is_held_back_without_blaming_its_sender() {
    const HELD: usize = 8000;
    let Pair { mut a, mut b, to_b, .. } = Pair::on("shm", &[("max_unexpected", "256K")]);
    for tag in [1, 2] {
        (0..HELD).for_each(|_| _ = a.start_send(Envelope::new(to_b, tag), vec![0; 8]));
    }
    thread::scope(|scope| {
        let receiver = scope.spawn(|| {
            for _ in 0..HELD / 2 {
                b.recv_timeout(Match::any().tag(2), &mut [0; 8], PATIENCE).unwrap();
                b.recv_vec(Match::any().tag(2), 8, Some(PATIENCE)).unwrap();
            }
        });
        while !receiver.is_finished() {
            a.wait_any(Some(MOMENT));
        }
    });
}

#[test]
fn the_largest_ring_full_of_messages_is_no_offence_under_the_least_cap() {
    let mut pair = Pair::on("shm", &[("eager_rdma_num", "128"), ("max_unexpected", "4096")]).warm();
    (0..6000).for_each(|_| _ = pair.a.start_send(Envelope::new(pair.to_b, 1), vec![0; 624]));
    pair.until(|pair| pair.a.holds_back_for(pair.to_b).then_some(()));
    (0..200).for_each(|_| _ = pair.b.progress());
    pair.transfer(2, 8);
}

/// Has `a` hold back messages with tag 0.
fn flood(pair: &mut Pair) {
    (0..2000).for_each(|_| _ = pair.a.start_send(Envelope::new(pair.to_b, 0), vec![0; 8]));
    pair.until(|pair| pair.a.holds_back_for(pair.to_b).then_some(()));
}

#[test]
fn a_receive_that_has_passed_held_messages_keeps_its_timeout_and_their_order() {
    const LEN: usize = 700_000;
    Pair::each(&[("max_unexpected", "32K"), ("register_threshold", "never")], |mut pair| {
        // The control thread would take turns for a sender whose lane is still being made.
        pair.transfer(0, 8);
        if pair.a.peer_info(pair.to_b).unwrap().gate.is_some_and(|gate| gate.is_open()) {
            pair = pair.warm();
        }
        flood(&mut pair);
        pair.a.start_send(Envelope::new(pair.to_b, 1), pattern(1, LEN));
        pair.a.start_send(Envelope::new(pair.to_b, 2), pattern(2, 100));
        // The sender makes calls only between those of the receiver.
        let mut attempt = |tag, len| {
            let mut got = vec![0; len];
            pair.a.progress();
            pair.b.recv_timeout(Match::any().tag(tag), &mut got, Duration::ZERO).map(|_| got)
        };
        eventually(|| attempt(1, LEN).unwrap_err().to_string().contains("kept").then_some(()));
        let timed_out = |error: eagerlink::Error| assert_eq!(error.kind(), ErrorKind::TimedOut);
        assert_eq!(eventually(|| attempt(2, 100).map_err(timed_out).ok()), pattern(2, 100));
        for tag in [0; 2000].into_iter().chain([1]) {
            let recv = pair.b.start_recv(Match::any(), vec![0; if tag == 0 { 8 } else { LEN }]);
            let done = pair.finish_on_b(recv);
            assert_eq!(done.result.unwrap().tag, tag);
            assert!(tag == 0 || done.buffer.unwrap()[..] == pattern(1, LEN));
        }
        pair.a.close(PATIENCE).unwrap();
        assert_eq!(
            pair.b.recv(Match::peer(pair.to_a), &mut []).unwrap_err().kind(),
            ErrorKind::PeerClosed
        );
    });
}

#[test]
fn a_message_that_is_held_back_costs_no_question_for_the_receives_that_do_not_take_it() {
    const RECEIVES: u64 = 1000;
    let mut pair = Pair::on("shm", &[("max_unexpected", "32K")]);
    flood(&mut pair);
    (1..=RECEIVES).for_each(|tag| _ = pair.b.start_recv(Match::any().tag(tag << 32), vec![]));
    pair.transfer(1, 8);
    while pair.a.progress() | pair.b.progress() {}
    let before = pair.b.counters().work_requests;
    for seed in 2..22 {
        let recv = pair.b.start_recv(Match::any().tag(seed), vec![]);
        while pair.a.progress() | pair.b.progress() {}
        pair.a.start_send(Envelope::new(pair.to_b, seed), vec![]);
        pair.finish_on_b(recv).result.unwrap();
    }
    let packets = pair.b.counters().work_requests - before;
    assert!(packets < RECEIVES / 2, "{packets} packets for 20 messages");
}
