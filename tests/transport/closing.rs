//! Closing loses nothing, or says what it lost.

use std::{thread, time::Duration};

use eagerlink::{Endpoint, Envelope, ErrorKind, Match, Transport, sim::Fabric};

use crate::support::{MOMENT, PATIENCE, Pair, config, pattern};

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
