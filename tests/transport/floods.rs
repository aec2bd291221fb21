//! More unexpected messages than the receiver will hold.

use std::{thread, time::Instant};

use eagerlink::{Envelope, Match, Path};

use crate::support::{MOMENT, PATIENCE, Pair, pattern};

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
    const HELD: usize = 4000;
    let Pair { mut a, mut b, to_b, .. } = Pair::on("shm", &[("max_unexpected", "256K")]);
    for tag in [1, 2] {
        (0..HELD).for_each(|_| _ = a.start_send(Envelope::new(to_b, tag), vec![0; 8]));
    }
    thread::scope(|scope| {
        let receiver = scope.spawn(|| {
            for _ in 0..HELD {
                b.recv_timeout(Match::any().tag(2), &mut [0; 8], PATIENCE).unwrap();
            }
        });
        while !receiver.is_finished() {
            a.wait_any(Some(MOMENT));
        }
    });
}
