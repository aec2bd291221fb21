//! The eager ring: who gets one, and that it is never misread.

use std::{thread, time::Duration};

use eagerlink::{Config, Endpoint, Envelope, Match, Path, sim::Fabric};

use crate::support::{PATIENCE, Pair, Random, config, eventually, open, params, scale};

/// Mostly the bytes that a flag can be, and different from message to message.
fn fill_with_false_flags(bytes: &mut [u8], number: u64) {
    bytes.fill([0xb5, 0xd9, 0, 0xb5, 0xd9, 0xff, 1][number as usize % 7]);
    let stamped = bytes.len().min(8);
    bytes[..stamped].copy_from_slice(&number.to_le_bytes()[..stamped]);
}

fn mixed_length(random: &mut Random) -> usize {
    match random.below(1000) {
        0 => 8000 + random.below(40_000),
        1..100 => random.below(Endpoint::EAGER_LIMIT + 1),
        _ => random.below(200),
    }
}

#[test]
fn one_way_traffic_with_false_flags_reaches_a_slow_receiver_whole_and_in_order() {
    let (messages, seed) = (scale("EAGERLINK_TEST_MESSAGES", 100_000), 7);
    println!("seed {seed}");
    let Pair { mut a, mut b, to_b, to_a } = Pair::on("shm", &[]);
    let sender = thread::spawn(move || {
        let (mut lengths, mut bytes) = (Random(seed), vec![0; 48_000]);
        for number in 0..messages {
            let bytes = &mut bytes[..mixed_length(&mut lengths)];
            fill_with_false_flags(bytes, number);
            a.send_with(Envelope::new(to_b, number), bytes, Some(PATIENCE)).unwrap();
            if number % 9973 == 0 {
                // Long enough for the receiver to suspend the ring and sleep.
                thread::sleep(Duration::from_millis(4));
            }
        }
        a.close(PATIENCE).unwrap();
    });
    let (mut lengths, mut got, mut expected) = (Random(seed), vec![0; 48_000], vec![0; 48_000]);
    for number in 0..messages {
        let status = b.recv_timeout(Match::peer(to_a), &mut got, PATIENCE).unwrap();
        let expected = &mut expected[..mixed_length(&mut lengths)];
        fill_with_false_flags(expected, number);
        assert!(
            status.tag == number && got[..status.len] == *expected,
            "message {number} is wrong"
        );
        if number % 1009 == 0 {
            thread::sleep(Duration::from_micros(200));
        }
    }
    sender.join().unwrap();
    let count = |path| b.counters().received(path).messages;
    assert!(count(Path::EagerRdma) > 0 && count(Path::SendRecv) > 0 && count(Path::Rendezvous) > 0);
}

#[test]
fn the_receiver_alone_decides_on_a_ring() {
    let fabric = Fabric::new("vendor=0x2c9,part=4123").unwrap();
    let shuffled = open(&format!("{},placement=shuffled", fabric.device_name()), &[]);
    let mut pair = Pair::of(shuffled, open(&fabric.device_name(), &[])).warm().reversed();
    (0..100).for_each(|seed| pair.transfer(seed, 100));
    let info = pair.b.peer_info(pair.to_a).unwrap();
    assert!(info.sending_by_ring && !info.receiving_by_ring && !info.gate.unwrap().is_open());
    assert_eq!(info.counters.received(Path::SendRecv).messages, 100);
}

#[test]
fn the_application_can_turn_the_ring_off() {
    let off = || {
        Endpoint::open(
            Config::default().device("shm").params(params("", &[("use_eager_rdma", "0")])),
        )
        .unwrap()
    };
    let mut pair = Pair::of(off(), off());
    (0..100).for_each(|seed| pair.transfer(seed, 8));
    assert_eq!(pair.b.counters().received(Path::SendRecv).messages, 100);
}

#[test]
fn an_idle_ring_goes_to_a_busy_peer_when_the_cap_is_reached() {
    let fabric = Fabric::new("").unwrap();
    let open = || open(&fabric.device_name(), &[("max_eager_rdma", "1")]);
    let Pair { a: mut idle, b: hub, to_b: idle_to_hub, to_a: hub_to_idle } =
        Pair::of(open(), open()).warm();
    let mut busy = Pair::of(open(), hub);
    eventually(|| {
        busy.transfer(1, 8);
        let has_ring = |peer| busy.b.peer_info(peer).unwrap().receiving_by_ring;
        assert!(!(has_ring(hub_to_idle) && has_ring(busy.to_a)));
        idle.progress();
        fabric.advance(Duration::from_millis(1));
        busy.a.peer_info(busy.to_b).unwrap().sending_by_ring.then_some(())
    });
    Pair { a: idle, b: busy.b, to_b: idle_to_hub, to_a: hub_to_idle }.transfer(2, 8);
}

/// Its receiver suspends the ring whenever it prepares to wait.
fn sleepy_pair() -> Pair {
    let receiver = Endpoint::open(config("shm", &[]).sleep_after(Duration::ZERO));
    Pair::of(open("shm", &[]), receiver.unwrap()).warm()
}

#[test]
fn a_suspended_ring_is_resumed_and_order_holds_across_both_changes() {
    let mut pair = sleepy_pair();
    pair.a.send(pair.to_b, 1, b"by ring").unwrap();
    eventually(|| pair.b.prepare_to_wait().then_some(()));
    pair.a.send(pair.to_b, 2, b"by ring, not knowing").unwrap();
    eventually(|| {
        (!pair.a.progress() && !pair.a.peer_info(pair.to_b).unwrap().sending_by_ring).then_some(())
    });
    pair.a.send(pair.to_b, 3, b"by channel").unwrap();
    for tag in 1..=3 {
        assert_eq!(pair.b.recv(Match::peer(pair.to_a), &mut [0; 32]).unwrap().tag, tag);
    }
    pair.warm().transfer(4, 8000);
}

#[test]
fn a_reply_carries_the_credits_so_that_a_message_is_one_work_request() {
    let fabric = Fabric::new("").unwrap();
    for (device, doorbells) in [(&*fabric.device_name(), 1000), ("shm", 0)] {
        let mut pair = Pair::on(device, &[]).warm().reversed().warm();
        let round_trip = |pair: &mut Pair| {
            pair.a.send(pair.to_b, 0, &[0; 8]).unwrap();
            pair.b.recv(Match::peer(pair.to_a), &mut [0; 8]).unwrap();
            pair.b.send(pair.to_a, 0, &[0; 8]).unwrap();
            pair.a.recv(Match::peer(pair.to_b), &mut [0; 8]).unwrap();
        };
        round_trip(&mut pair);
        let before = pair.a.counters();
        (0..1000).for_each(|_| round_trip(&mut pair));
        let after = pair.a.counters();
        assert_eq!(
            (after.work_requests - before.work_requests, after.doorbells - before.doorbells),
            (1000, doorbells)
        );
    }
}

#[test]
fn a_backlog_shares_doorbells() {
    let fabric = Fabric::new("").unwrap();
    let mut pair = Pair::on(&fabric.device_name(), &[]).warm();
    let sends: Vec<_> =
        (0..1000).map(|tag| pair.a.start_send(Envelope::new(pair.to_b, tag), vec![0; 8])).collect();
    pair.finish_on_a(sends[999]).result.unwrap();
    let counters = pair.a.counters();
    assert!(counters.doorbells < counters.work_requests / 2, "{counters:?}");
}

#[test]
fn every_send_that_completed_arrives_although_its_sender_makes_no_further_call() {
    for rings in ["0", "1"] {
        let mut pair = Pair::on("shm", &[("max_eager_rdma", rings)]);
        let mut message = [0; Endpoint::EAGER_LIMIT];
        // Each round starts with the credits that the last left, so one has the widest window whole.
        for extra in 0..20 {
            (0..=extra).for_each(|seed| pair.transfer(seed, 8));
            let sent = (0..).take_while(|&tag| {
                pair.a.try_send(Envelope::new(pair.to_b, tag), &message).unwrap()
            });
            for tag in 0..sent.count() as u64 {
                let patience = Duration::from_secs(10);
                let status = pair.b.recv_timeout(Match::peer(pair.to_a), &mut message, patience);
                assert_eq!(status.unwrap().tag, tag);
            }
        }
    }
}

#[test]
fn packets_left_in_a_ring_keep_their_order_for_every_kind_of_receive() {
    let mut pair = Pair::on("shm", &[("max_eager_rdma", "0")]);
    pair.transfer(0, 8);
    (0..6).for_each(|tag| pair.a.send(pair.to_b, tag, &[tag as u8]).unwrap());
    let (from_a, mut byte) = (Match::peer(pair.to_a), [9]);
    assert_eq!(pair.b.recv(from_a, &mut byte).unwrap().tag, 0);
    let posted = pair.b.start_recv(Match::any(), vec![0]);
    assert_eq!(pair.b.recv(from_a, &mut byte).unwrap().tag, 2);
    assert_eq!(pair.finish_on_b(posted).result.unwrap().tag, 1);
    assert_eq!(pair.b.recv(from_a.tag(4), &mut byte).unwrap().tag, 4);
    assert_eq!(pair.b.probe(Match::any()).unwrap().unwrap().tag, 3);
    for tag in [3, 5] {
        assert_eq!((pair.b.recv(from_a, &mut byte).unwrap().tag, byte), (tag, [tag as u8]));
    }
}

#[test]
fn a_reader_may_sleep_between_all_the_messages_of_a_sender_that_only_sends() {
    let mut pair = sleepy_pair();
    for _ in 0..12_000 {
        pair.a.send(pair.to_b, 1, &[0; 8]).unwrap();
        pair.b.recv(Match::peer(pair.to_a), &mut [0; 8]).unwrap();
        while !pair.b.prepare_to_wait() {}
    }
    pair.transfer(2, 8);
}
