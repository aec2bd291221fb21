//! Sends and receives that give up, mostly in the middle of a message whose other end computes.

use std::{thread, time::Duration};

use eagerlink::{Endpoint, Envelope, ErrorKind, Match, Request, SharedEndpoint, Status};

use crate::support::{
    MOMENT, PATIENCE, Pair, Random, Settings, alone, eventually, pattern, status_bytes, succeeds,
};

/// More than a ring or a window holds.
const LEN: usize = 700_000;
const PIPELINED: Settings = &[("register_threshold", "never")];

/// Lets a receive for tag 2 time out, and checks that its buffer is left alone from then on.
fn time_out(pair: &mut Pair) {
    let mut buffer = vec![0; LEN];
    let error = pair.b.recv_timeout(Match::any().tag(2), &mut buffer, Duration::ZERO).unwrap_err();
    assert!(error.kind() == ErrorKind::TimedOut && error.to_string().contains("kept"), "{error}");
    buffer.fill(0);
    pair.a.progress();
    pair.b.progress();
    assert!(buffer == vec![0; LEN]);
}

fn stall(pair: &mut Pair) -> Request {
    let send = pair.deliver(2, &pattern(2, LEN));
    time_out(pair);
    send
}

#[test]
fn the_peer_is_not_failed_and_the_message_keeps_its_place() {
    Pair::each(PIPELINED, |mut pair| {
        pair.deliver(1, b"earlier");
        let send = pair.deliver(2, &pattern(2, LEN));
        pair.deliver(3, b"later");
        time_out(&mut pair);
        time_out(&mut pair);
        for (tag, bytes) in [(1, &b"earlier"[..]), (2, &pattern(2, LEN)), (3, b"later")] {
            let recv = pair.b.start_recv(Match::any(), vec![0; LEN]);
            let completion = pair.finish_on_b(recv);
            let status = completion.result.unwrap();
            assert!(status.tag == tag && completion.buffer.unwrap()[..status.len] == *bytes);
        }
        pair.finish_on_a(send).result.unwrap();
    });
}

#[test]
fn a_kept_message_arrives_without_a_receive_and_outlasts_its_sender() {
    let mut pair = Pair::on("shm", PIPELINED);
    let send = stall(&mut pair);
    pair.finish_on_a(send).result.unwrap();
    pair.a.close(PATIENCE).unwrap();
    let mut got = vec![0; LEN];
    assert_eq!(pair.b.recv(Match::any(), &mut got).unwrap().len, LEN);
    assert!(got == pattern(2, LEN));
}

#[test]
fn a_shorter_buffer_takes_only_what_fits_of_a_kept_message() {
    for room in [0, 10, LEN - 1] {
        let mut pair = Pair::on("shm", PIPELINED);
        stall(&mut pair);
        let mut buffer = eagerlink::Buffer::from(vec![0; LEN]);
        buffer.set_len(room).unwrap();
        let recv = pair.b.start_recv(Match::any(), buffer);
        let completion = pair.finish_on_b(recv);
        assert_eq!(completion.result.unwrap_err().kind(), ErrorKind::Truncated);
        let mut buffer = completion.buffer.unwrap();
        buffer.set_len(LEN).unwrap();
        assert!(buffer[..] == [pattern(2, room), vec![0; LEN - room]].concat());
    }
}

#[test]
fn a_kept_message_ends_with_its_peer_and_does_not_hold_up_closing() {
    let mut pair = Pair::on("shm", PIPELINED);
    stall(&mut pair);
    let (claim, _) = pair.b.claim(Match::any()).unwrap().unwrap();
    pair.b.remove_peer(pair.to_a).unwrap();
    assert_eq!(pair.b.recv_claimed(claim, &mut []).unwrap_err().kind(), ErrorKind::Cancelled);

    let mut pair = Pair::on("shm", PIPELINED);
    stall(&mut pair);
    pair.b.close(Duration::MAX).unwrap();
}

/// Starts `later` receives while another thread's has a long message whose sender computes. That one
/// times out, unless the sender `goes_on`. Returns the side data that each later one got.
fn overtake(goes_on: bool, later: impl Fn(&mut Endpoint) -> Vec<Request>) -> Vec<u64> {
    let Pair { mut a, mut b, to_b, .. } = Pair::on("shm", PIPELINED).warm();
    a.start_send(Envelope::new(to_b, 1).data(0), pattern(0, LEN));
    let send = |a: &mut Endpoint, tag, number| {
        a.send_with(Envelope::new(to_b, tag).data(number), &pattern(number, 8), None).unwrap()
    };
    send(&mut a, 1, 1);
    send(&mut a, 2, 2);
    eventually(|| b.probe(Match::any().tag(2)).unwrap());
    let (b, timeout) = (SharedEndpoint::new(b), if goes_on { PATIENCE } else { 100 * MOMENT });
    let receives = thread::scope(|scope| {
        let first = scope.spawn(|| b.recv_timeout(Match::any(), &mut vec![0; LEN], timeout));
        let is_first = |status: Status| status.data == Some(0);
        let is_taken = || !b.with(|b| b.probe(Match::any()).unwrap()).is_some_and(is_first);
        eventually(|| (is_taken() || first.is_finished()).then_some(()));
        let receives = b.with(later);
        send(&mut a, 1, 3);
        eventually(|| {
            goes_on.then(|| a.progress());
            first.is_finished().then_some(())
        });
        assert_eq!(first.join().unwrap().is_ok(), goes_on);
        receives
    });
    let mut finish = |recv| {
        let done = eventually(|| {
            a.progress();
            b.with(|b| b.test(recv).unwrap())
        });
        let (status, bytes) = (done.result.unwrap(), done.buffer.unwrap());
        assert!(bytes[..status.len] == pattern(status.data.unwrap(), status.len));
        status.data.unwrap()
    };
    receives.into_iter().map(&mut finish).collect()
}

#[test]
fn a_timeout_is_kept_and_the_receives_of_another_thread_get_their_messages_in_order() {
    let start = |b: &mut Endpoint, wanted| b.start_recv(wanted, vec![0; LEN]);
    let (any, one, two) = (Match::any(), Match::any().tag(1), Match::any().tag(2));
    assert_eq!(overtake(false, |b| [any; 4].map(|it| start(b, it)).into()), [0, 1, 2, 3]);
    assert_eq!(overtake(true, |b| [any; 3].map(|it| start(b, it)).into()), [1, 2, 3]);
    assert_eq!(
        overtake(false, |b| [two, one, one, one].map(|it| start(b, it)).into()),
        [2, 0, 1, 3]
    );
    let cancel_the_first = |b: &mut Endpoint| {
        let [first, rest @ ..] = [one; 3].map(|it| start(b, it));
        // It is too late only if the other thread's timeout has passed already.
        if b.cancel(first) { rest.into() } else { vec![first, rest[0]] }
    };
    assert_eq!(overtake(false, cancel_the_first), [0, 1]);
}

#[test]
fn a_receive_that_times_out_or_is_cancelled_leaves_its_message_whole_and_in_order() {
    const ROOM: usize = 700_000;
    let pipelined: Settings = &[("register_threshold", "never")];
    for (seed, settings) in [(1, &[][..]), (2, pipelined)] {
        println!("seed {seed}");
        Pair::each(settings, |mut pair| {
            let mut random = Random(seed);
            let lengths = [ROOM, 8, 20_000, 0, 64 << 10, 8192, 100_000, 300].repeat(4);
            let (mut sent, mut received, mut given_up) = (0, 0, 0);
            succeeds(lengths.len() as u64, "receives that give up", |_| {
                while sent < lengths.len() && random.below(3) == 0 {
                    let envelope = Envelope::new(pair.to_b, sent as u64);
                    pair.a.start_send(envelope, pattern(sent as u64, lengths[sent]));
                    sent += 1;
                }
                (0..random.below(4)).for_each(|_| _ = pair.a.progress());
                let wanted = [Match::any(), Match::peer(pair.to_a)][random.below(2)];
                let mut bytes = vec![0; ROOM];
                let result = if random.below(2) == 0 {
                    pair.b.recv_timeout(wanted, &mut bytes, Duration::ZERO)
                } else {
                    let recv = pair.b.start_recv(wanted, bytes);
                    (0..random.below(3)).for_each(|_| _ = pair.b.progress());
                    let cancelled = pair.b.cancel(recv);
                    let completion = pair.finish_on_b(recv);
                    assert_eq!(completion.result.is_err(), cancelled, "{:?}", completion.result);
                    bytes = completion.buffer.unwrap().into_vec();
                    completion.result
                };
                match result {
                    Ok(status) => {
                        assert_eq!(
                            (status.tag, status.len),
                            (received, lengths[received as usize])
                        );
                        assert!(bytes[..status.len] == pattern(received, status.len), "{status:?}");
                        received += 1;
                        true
                    }
                    Err(error) => {
                        let kinds = [ErrorKind::TimedOut, ErrorKind::Cancelled];
                        assert!(kinds.contains(&error.kind()), "{error}");
                        given_up += 1;
                        false
                    }
                }
            });
            assert!(given_up > 0, "no receive gave up");
            assert!(pair.b.probe(Match::any()).unwrap().is_none(), "a message came twice");
        });
    }
}

#[test]
fn a_receive_that_times_out_with_too_short_a_buffer_leaves_its_message_whole() {
    const LEN: usize = 4 << 20;
    Pair::each(&[("register_threshold", "never")], |mut pair| {
        let send = pair.deliver(1, &pattern(1, LEN));
        let error =
            pair.b.recv_timeout(Match::any(), &mut vec![0; LEN / 2], Duration::ZERO).unwrap_err();
        // A receiver that can read the sender's memory may have finished instead.
        if error.kind() != ErrorKind::Truncated {
            assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
            let recv = pair.b.start_recv(Match::any(), vec![0; LEN]);
            let completion = pair.finish_on_b(recv);
            assert_eq!(completion.result.unwrap().len, LEN);
            assert!(completion.buffer.unwrap()[..] == pattern(1, LEN));
        }
        pair.finish_on_a(send).result.unwrap();
    });
}

#[test]
fn a_message_past_the_receives_limit_and_the_cap_takes_no_memory() {
    alone(|| {
        let Pair { a, mut b, to_b, .. } = Pair::on("shm", &[("max_unexpected", "1M")]).warm();
        let (a, before) = (SharedEndpoint::new(a), status_bytes("VmHWM"));
        thread::scope(|scope| {
            scope.spawn(|| {
                for tag in 0..2 {
                    a.send_with(Envelope::new(to_b, tag), &vec![0; 64 << 20], Some(PATIENCE))
                        .unwrap();
                }
                a.send(to_b, 2, b"later").unwrap();
            });
            for sender_pauses in [true, false] {
                let found = b.wait_probe(Match::any(), Some(PATIENCE)).unwrap();
                let mut recv = |timeout| b.recv_vec(Match::any(), 100, Some(timeout)).unwrap_err();
                let error = if sender_pauses { a.with(|_| recv(MOMENT)) } else { recv(PATIENCE) };
                assert_eq!((error.kind(), error.status()), (ErrorKind::Truncated, Some(found)));
            }
            assert_eq!(b.recv_vec(Match::any(), 100, Some(PATIENCE)).unwrap().1, b"later");
        });
        assert!(status_bytes("VmHWM") < before + (32 << 20));
    });
}

#[test]
fn a_send_that_times_out_leaves_an_earlier_and_a_later_one_alone() {
    Pair::each(&[], |mut pair| {
        let (earlier, registered) = (pair.deliver(1, &pattern(1, LEN)), pair.a.alloc(LEN).unwrap());
        let sent = pair.a.send_with(Envelope::new(pair.to_b, 2), &registered, Some(MOMENT));
        assert_eq!(sent.unwrap_err().kind(), ErrorKind::TimedOut);
        pair.deliver(3, b"later");
        for bytes in [&pattern(1, LEN)[..], b"later"] {
            let recv = pair.b.start_recv(Match::any(), vec![0; bytes.len()]);
            assert!(pair.finish_on_b(recv).buffer.unwrap()[..] == *bytes);
        }
        pair.finish_on_a(earlier).result.unwrap();
    });
}
