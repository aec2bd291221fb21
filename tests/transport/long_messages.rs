//! Rendezvous.

use std::time::Duration;

use eagerlink::{Endpoint, Envelope, ErrorKind, Match, Transport, sim::Fabric};

use crate::support::{MOMENT, PATIENCE, Pair, config, eventually, open, pattern};

#[test]
fn registered_buffers_move_without_a_copy() {
    Pair::each(&[], |mut pair| {
        let (mut from, into) = (pair.a.alloc(100_000).unwrap(), pair.b.alloc(100_000).unwrap());
        from.copy_from_slice(&pattern(1, 100_000));
        let (send, recv) = (
            pair.a.start_send(Envelope::new(pair.to_b, 1), from),
            pair.b.start_recv(Match::any(), into),
        );
        pair.finish_on_a(send).result.unwrap();
        assert!(pair.finish_on_b(recv).buffer.unwrap()[..] == pattern(1, 100_000));
        let info = pair.b.peer_info(pair.to_a).unwrap();
        assert_eq!(
            info.counters.zero_copy_receives,
            u64::from(info.transport == Some(Transport::Rc))
        );
    });
}

#[test]
fn a_slice_of_a_registered_buffer_moves_without_a_copy_in_a_blocking_call() {
    let Pair { mut a, mut b, to_b, .. } = Pair::on("shm", &[]);
    let sender = std::thread::spawn(move || {
        let mut buffer = a.alloc(100_000).unwrap();
        buffer.copy_from_slice(&pattern(1, 100_000));
        a.send(to_b, 1, &buffer[777..]).unwrap();
    });
    let mut got = vec![0; 100_000 - 777];
    b.recv_timeout(Match::any(), &mut got, PATIENCE).unwrap();
    sender.join().unwrap();
    assert!(got == pattern(1, 100_000)[777..]);
    assert_eq!(b.counters().zero_copy_receives, 1);
}

#[test]
fn a_message_may_exceed_the_limit_of_the_device() {
    let fabric = Fabric::new("max_message=64K").unwrap();
    let mut pair = Pair::on(&fabric.device_name(), &[]);
    pair.transfer(1, (10 << 20) + 1);
    assert_eq!(pair.b.counters().zero_copy_receives, 1);
}

#[test]
fn a_message_may_exceed_the_locked_memory_limit_of_either_end() {
    for (sender, receiver) in [("8M", "1G"), ("1G", "8M")] {
        let fabric = Fabric::new("").unwrap();
        let open = |limit| open(&format!("{},locked_memory={limit}", fabric.device_name()), &[]);
        let mut pair = Pair::of(open(sender), open(receiver));
        pair.transfer(1, 9 << 20);
        assert_eq!(pair.b.counters().zero_copy_receives, 0);
    }
}

#[test]
fn a_registered_send_over_ud_times_out_without_failing_the_peer() {
    let open = || Endpoint::open(config("shm", &[]).transport(Transport::Ud)).unwrap();
    let mut pair = Pair::of(open(), open());
    let buffer = pair.a.alloc(100_000).unwrap();
    // The send starts before it is known that the peer will not be able to read it.
    let sent = pair.a.send_with(Envelope::new(pair.to_b, 1), &buffer, Some(10 * MOMENT));
    assert_eq!(sent.unwrap_err().kind(), ErrorKind::TimedOut);
    pair.transfer(2, 8);
}

mod host_rig {
    use super::*;

    #[test]
    #[ignore = "needs 5 GiB of memory: run scripts/test"]
    fn a_message_may_exceed_four_gibibytes() {
        const LEN: usize = (4 << 30) + 12_345;
        let marks =
            || (0..LEN).step_by(99_999_989).chain([LEN - 1]).map(|at| (at, (at % 251) as u8 + 1));
        let mut pair = Pair::on("shm", &[]);
        // Untouched pages of the source take no memory.
        let mut from = vec![0; LEN];
        marks().for_each(|(at, mark)| from[at] = mark);
        let (send, recv) = (
            pair.a.start_send(Envelope::new(pair.to_b, 1), from),
            pair.b.start_recv(Match::any(), vec![0; LEN]),
        );
        let received = pair.finish_on_b(recv);
        assert_eq!(received.result.unwrap().len, LEN);
        assert!(received.buffer.unwrap()[..] == pair.finish_on_a(send).buffer.unwrap()[..]);
    }
}

#[test]
fn a_read_that_ends_while_a_send_takes_in_credits_is_reported_to_its_sender_at_once() {
    let mut pair = Pair::on("shm", &[]).warm();
    let registered = pair.b.alloc(1 << 16).unwrap();
    let long = pair.b.start_send(Envelope::new(pair.to_a, 1), registered);
    pair.until(|pair| pair.a.probe(Match::any().tag(1)).unwrap());
    let sent = (0..).take_while(|_| pair.a.try_send(Envelope::new(pair.to_b, 2), &[0]).unwrap());
    for _ in 0..sent.count() {
        pair.b.recv(Match::peer(pair.to_a), &mut [0]).unwrap();
    }
    pair.a.start_recv(Match::any().tag(1), vec![0; 1 << 16]);
    pair.a.send(pair.to_b, 2, &[0]).unwrap();
    // `a` makes no further call.
    pair.b.wait(long, Some(Duration::from_secs(10))).unwrap().result.unwrap();
}

#[test]
fn a_call_that_does_not_block_copies_only_a_part_of_a_long_message() {
    const LEN: usize = 64 << 20;
    let mut pair = Pair::on("shm", &[]).warm();
    let (mut from, into) = (pair.a.alloc(LEN).unwrap(), pair.b.create_window(LEN).unwrap());
    from.fill(1);
    #[allow(unsafe_code)]
    // SAFETY: the window outlives the request, and is read only between calls.
    let recv = unsafe { pair.b.start_recv_raw(Match::any(), into.as_ptr(), LEN) };
    pair.a.start_send(Envelope::new(pair.to_b, 1), from);
    let (mut arrived, mut byte) = (0, [0]);
    eventually(|| {
        pair.a.progress();
        let (done, before) = (pair.b.test(recv).unwrap(), arrived);
        while into.read(arrived, &mut byte).is_ok() && byte == [1] {
            arrived += 1 << 20;
        }
        assert!(arrived - before <= LEN / 4, "one call copied {} bytes", arrived - before);
        done
    });
    assert_eq!(arrived, LEN);
}

#[test]
#[allow(unsafe_code)]
fn a_message_finds_the_registration_that_covers_it_among_others_that_overlap() {
    let fabric = Fabric::new("").unwrap();
    let mut pair = Pair::on(&fabric.device_name(), &[("register_threshold", "1G")]);
    let (mut bytes, mut into) = (pattern(1, 400_000), pair.b.alloc(100_000).unwrap());
    let _registrations =
        [(0, 400_000), (0, 4096), (90_000, 20_000), (100_000, 99_999)].map(|(at, len)| {
            // SAFETY: the bytes outlive the registrations.
            unsafe { pair.a.register(bytes.as_mut_ptr().add(at), len) }.unwrap()
        });
    for at in [0, 100_000, 300_000] {
        let (recv, message) = (pair.b.start_recv(Match::any(), into), &bytes[at..][..100_000]);
        into = std::thread::scope(|scope| {
            scope.spawn(|| pair.a.send(pair.to_b, 1, message).unwrap());
            pair.b.wait(recv, None).unwrap().buffer.unwrap()
        });
        assert!(into[..] == *message);
    }
    assert_eq!(pair.b.counters().zero_copy_receives, 3);
}

#[test]
fn a_long_message_moves_at_the_least_mtu() {
    Pair::each(&[("mtu", "256")], |mut pair| {
        [8192, 20_000, 100_000].into_iter().for_each(|len| pair.transfer(1, len))
    });
}
