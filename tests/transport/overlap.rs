//! Messages move while their sender computes, and a standard send needs no receive.

use std::thread;

use eagerlink::{Endpoint, Envelope, Match};

use crate::{
    links::Link,
    support::{
        MOMENT, Pair, Process, STUCK, Settings, announce, open, pattern, starter, stop_self,
        succeeds,
    },
};

/// Starts sends of these lengths, and receives them all before the sender makes another call.
#[track_caller]
fn arrive_while_the_sender_computes(pair: &mut Pair, wanted: Match, lengths: &[usize]) {
    let messages = || (0..).zip(lengths).map(|(tag, &len)| (tag, pattern(tag, len)));
    let start = |(tag, bytes)| pair.a.start_send(Envelope::new(pair.to_b, tag), bytes);
    let sends: Vec<_> = messages().map(start).collect();
    for (tag, bytes) in messages() {
        let recv = pair.b.start_recv(wanted, vec![0; bytes.len()]);
        let Ok(completion) = pair.b.wait(recv, Some(STUCK)) else {
            panic!("{tag} of {} messages of {} bytes arrived", lengths.len(), bytes.len())
        };
        assert_eq!(completion.result.unwrap().tag, tag);
        assert!(completion.buffer.unwrap()[..] == bytes, "message {tag} is corrupt");
    }
    sends.into_iter().for_each(|send| _ = pair.finish_on_a(send).result.unwrap());
}

#[test]
fn the_first_message_to_a_new_peer_arrives_while_its_sender_computes() {
    for link in Link::reliable_connections() {
        for len in [0, 64, 256] {
            let mut pair = link.pair();
            arrive_while_the_sender_computes(&mut pair, Match::any(), &[len]);
            // A receive that names the peer connects too, so the handshakes cross.
            let mut pair = link.pair();
            let named = Match::peer(pair.to_a);
            arrive_while_the_sender_computes(&mut pair, named, &[len]);
        }
    }
}

#[test]
fn a_row_of_128_small_messages_arrives_while_their_sender_computes() {
    for link in Link::reliable_connections() {
        let mut pair = link.pair().warm();
        // The row begins at different places in the ring, with different credits unreturned.
        for (len, between) in [(64, 0), (256, 1), (0, 7), (256, 33), (8, 100)] {
            (0..between).for_each(|seed| pair.transfer(seed, 200));
            for _ in 0..10 {
                link.settle();
                pair.b.progress();
                pair.a.progress();
            }
            arrive_while_the_sender_computes(&mut pair, Match::any(), &[len; 128]);
        }
    }
}

#[test]
fn the_row_arrives_if_its_receiver_was_paused_before_the_ring_could_be_mapped() {
    let mut endpoint = open("shm", &[("eager_rdma_threshold", "2")]);
    if starter().is_some() {
        announce(endpoint.address());
        for tag in 0..130 {
            assert_eq!(endpoint.recv_timeout(Match::any(), &mut [], STUCK).unwrap().tag, tag);
            if tag == 1 {
                // It has offered the ring by the end of this.
                endpoint.recv_timeout(Match::any(), &mut [], MOMENT).unwrap_err();
                stop_self();
            }
        }
        return;
    }
    let (mut receiver, address) = Process::start(endpoint.address());
    let peer = endpoint.add_peer(&address).unwrap();
    endpoint.send_with(Envelope::new(peer, 0).synchronous(), &[], None).unwrap();
    // The control thread stops assisting, or it would map the ring in time.
    thread::sleep(10 * MOMENT);
    endpoint.send(peer, 1, &[]).unwrap();
    receiver.await_stop();
    (2..130).for_each(|tag| _ = endpoint.start_send(Envelope::new(peer, tag), vec![]));
    // Meanwhile the control thread cannot borrow the worker.
    endpoint.recv_timeout(Match::any(), &mut [], 20 * MOMENT).unwrap_err();
    receiver.resume();
    assert!(receiver.succeeds());
}

#[test]
fn long_messages_arrive_while_their_sender_computes() {
    for link in Link::reliable_connections() {
        let mut pair = link.pair().warm();
        // Often enough for the endpoint to have tried each way of moving them.
        for len in [8193, 64 << 10, (64 << 10) + 1, 1 << 20].repeat(8).into_iter().chain([4 << 20])
        {
            arrive_while_the_sender_computes(&mut pair, Match::any(), &[len]);
        }
        arrive_while_the_sender_computes(&mut pair, Match::any(), &[100_000, 8, 20_000, 1 << 20]);
    }
}

#[test]
fn two_ends_that_both_send_first_do_not_deadlock_up_to_64_kib() {
    for link in [Link::SHM, Link::SHM_WITHOUT_RINGS, Link::SHM_UD] {
        let Pair { a, b, to_b, to_a } = link.pair();
        let play = |mut endpoint: Endpoint, peer| {
            for (seed, len) in (0..).zip([8192, 8193, 32 << 10, 64 << 10].repeat(10)) {
                let mut bytes = pattern(seed, len);
                endpoint.send_with(Envelope::new(peer, seed), &bytes, Some(STUCK)).unwrap();
                bytes.fill(0);
                endpoint.recv_timeout(Match::peer(peer), &mut bytes, STUCK).unwrap();
                assert!(bytes == pattern(seed, len), "a message of {len} bytes is corrupt");
            }
            endpoint.close(STUCK).unwrap();
        };
        thread::scope(|scope| {
            scope.spawn(|| play(a, to_b));
            play(b, to_a);
        });
    }
}

#[test]
fn a_send_needs_its_receive_only_above_rendezvous_threshold_or_if_synchronous() {
    let settings: [(usize, Settings); 3] = [
        (64 << 10, &[]),
        (16 << 10, &[("rendezvous_threshold", "16K")]),
        (300 << 10, &[("rendezvous_threshold", "300K")]),
    ];
    for (threshold, settings) in settings {
        Pair::each(settings, |mut pair| {
            let standard = Envelope::new(pair.to_b, 1);
            for (envelope, len, completes) in [
                (standard, threshold, true),
                (standard, threshold + 1, false),
                (standard.synchronous(), threshold, false),
                (standard, 8193, true),
            ] {
                let send = pair.a.start_send(envelope, pattern(1, len));
                pair.until(|pair| pair.b.probe(Match::any()).unwrap());
                let mut ended = |_| {
                    pair.b.progress();
                    let Some(completion) = pair.a.test(send).unwrap() else { return false };
                    completion.result.unwrap();
                    completion.buffer.unwrap().fill(0);
                    true
                };
                if completes {
                    succeeds(1, &format!("a send of {len} bytes"), ended);
                } else {
                    assert!(!(0..2000).any(&mut ended), "{envelope:?} of {len} bytes did not wait");
                }
                let recv = pair.b.start_recv(Match::any(), vec![0; len]);
                assert!(pair.finish_on_b(recv).buffer.unwrap()[..] == pattern(1, len));
                if !completes {
                    pair.finish_on_a(send).result.unwrap();
                }
            }
        });
    }
}
