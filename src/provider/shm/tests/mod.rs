//! What the conformance suite cannot see: staging, wakes and misbehaving peers.

mod datagrams;
mod fetching;
mod peers;
mod processes;
mod rig;
mod scarcity;

use super::{staging::CAPACITY, *};
use crate::{
    provider::{
        attributes::*,
        pages::Pages,
        work::{send_flag::*, status::*, *},
    },
    units::{Retry, RnrRetry},
    verbs::raw::Block,
};
use rig::*;

#[test]
fn inline_writes_place_every_length_exactly() {
    let (a, b) = (End::new(), End::new());
    let ((qp, _peer), ring) = (pair(&a, &b, None), b.block(4096));
    map(&qp, &ring);
    let (write, mut model) = (request(opcode::WRITE, 0, INLINE), vec![0; 512]);
    for len in 0..200 {
        let bytes: Vec<u8> = (0..2 * len + 1).map(|index| (index * 7 + len) as u8).collect();
        post(&qp, aimed(write, &ring, 3), &[sge(&bytes[..len]), sge(&bytes[len..])]);
        model[3..][..bytes.len()].copy_from_slice(&bytes);
        assert_eq!(contents(&ring, 512), model, "pieces of {len} bytes");
    }
    assert!(a.poll().is_none());
}

#[test]
fn unsignalled_writes_notice_bounds_dead_keys_and_failed_queue_pairs() {
    for (case, status) in [REMOTE_ACCESS, REMOTE_ACCESS, RETRY_EXCEEDED, FLUSHED].iter().enumerate()
    {
        let (a, b) = (End::new(), End::new());
        let ((qp, peer), ring) = (pair(&a, &b, None), b.block(100));
        let mut write = aimed(request(opcode::WRITE, 1, INLINE), &ring, 96);
        map(&qp, &ring);
        post(&qp, write, &[sge(b"1234")]);
        assert!(a.poll().is_none());
        match case {
            0 => write = aimed(write, &ring, 97),
            1 => drop(ring),
            2 => peer.modify(&Transition::Error).unwrap(),
            _ => qp.modify(&Transition::Error).unwrap(),
        }
        post(&qp, write, &[sge(b"1234")]);
        assert_eq!(a.outcome(), (1, *status), "case {case}");
    }
}

#[test]
fn a_write_waits_behind_a_stalled_send_whose_inline_bytes_were_copied() {
    let (a, b) = (End::new(), End::new());
    let ((qp, peer), ring) = (pair(&a, &b, None), b.block(8));
    let write = aimed(request(opcode::WRITE, 0, INLINE), &ring, 0);
    map(&qp, &ring);
    post(&qp, write, &[sge(b"a")]);
    let mut message = *b"first";
    send(&qp, 1, &message);
    message.fill(0);
    post(&qp, write, &[sge(b"b")]);
    assert!(a.poll().is_none());
    assert_eq!(contents(&ring, 1), b"a");

    receive(peer.recv_poster(), 2, &mut message[..]);
    assert_eq!((a.outcome(), b.outcome()), ((1, SUCCESS), (2, SUCCESS)));
    assert_eq!((&message, contents(&ring, 1)[0]), (b"first", b'b'));
}

#[test]
fn messages_of_any_size_cross_the_staging_queue_whole() {
    let (a, b) = (End::new(), End::new());
    let (qp, peer) = pair(&a, &b, None);
    let sizes = (0..60).map(|step| step * 1499).chain([3 * CAPACITY as usize + 1]);
    for (id, size) in (0..).zip(sizes) {
        let message: Vec<u8> = (0..size).map(|index| (index / 5 + size) as u8).collect();
        let mut buffer = vec![0; size];
        receive(peer.recv_poster(), id, &mut buffer[..]);
        let (first, second) = message.split_at(size / 3);
        post(&qp, request(opcode::SEND, id, 0), &[sge(first), sge(second)]);
        let completion = eventually(|| a.poll().or_else(|| b.poll()));
        assert_eq!((completion.wr_id, completion.byte_len), (id, size as u32));
        assert!(buffer == message, "{size} bytes");
    }
}

#[test]
fn shared_receives_go_to_senders_in_the_order_that_they_sent() {
    let (a, b) = (End::new(), End::new());
    let srq = b.domain.clone().create_srq(4, 1).unwrap();
    let (early, late) = (pair(&a, &b, Some(&srq)), pair(&a, &b, Some(&srq)));
    let (mut short, mut long) = ([0; 1], [0; 4]);
    receive(srq.poster(), 1, &mut short[..]);
    receive(srq.poster(), 2, &mut long[..]);
    srq.arm_limit(1).unwrap();
    send(&late.0, 0, b"s");
    send(&early.0, 0, b"long");
    b.await_event(Event::SrqLimitReached(srq.id()));
    assert_eq!([b.outcome(), b.outcome()], [(2, SUCCESS), (1, SUCCESS)]);
    assert_eq!((&short, &long), (b"s", b"long"));
}

#[test]
fn a_sender_that_stops_before_it_tells_of_the_limit_leaves_that_to_the_next() {
    let (a, b) = (End::new(), End::new());
    let srq = b.domain.clone().create_srq(4, 1).unwrap();
    let ((qp, peer), mut buffer) = (pair(&a, &b, Some(&srq)), [0; 2]);
    (0..2).for_each(|at| receive(srq.poster(), 0, &mut buffer[at..=at]));
    srq.arm_limit(2).unwrap();
    let offers = b.device.registry.inboxes.lock()[&peer.number()].queue.offers.clone();
    assert!(offers.is_below_limit(offers.claim(u32::MAX).unwrap()));
    send(&qp, 0, b"x");
    b.await_event(Event::SrqLimitReached(srq.id()));
}

#[test]
fn a_short_receive_fails_both_ends_and_flushes_the_rest() {
    let (a, b) = (End::new(), End::new());
    let ((qp, peer), mut buffer) = (pair(&a, &b, None), [0; 2]);
    (1..=3).for_each(|id| receive(peer.recv_poster(), id, &mut buffer[..]));
    send(&qp, 1, b"ok");
    send(&qp, 2, b"too long");
    send(&qp, 3, b"ok");
    let sent = [(1, SUCCESS), (2, REMOTE_INVALID_REQUEST), (3, FLUSHED)];
    assert_eq!([a.outcome(), a.outcome(), a.outcome()], sent);
    let received = [(1, SUCCESS), (2, LOCAL_LENGTH), (3, FLUSHED)];
    assert_eq!([b.outcome(), b.outcome(), b.outcome()], received);

    for (qp, other, path) in [(&qp, &peer, b.path()), (&peer, &qp, a.path())] {
        qp.modify(&Transition::Reset).unwrap();
        initialise(qp);
        connect(
            qp,
            path,
            other.number(),
            Retry::default().with_rnr_retry(RnrRetry::new(1).unwrap()),
        );
    }
    receive(peer.recv_poster(), 4, &mut buffer[..]);
    send(&qp, 4, b"up");
    send(&qp, 5, b"no");
    assert_eq!([a.outcome(), a.outcome()], [(4, SUCCESS), (5, RNR_RETRY_EXCEEDED)]);
    assert_eq!((b.outcome(), &buffer), ((4, SUCCESS), b"up"));
}

#[test]
fn no_message_is_missed_while_inboxes_heat_and_cool_under_a_sleeper() {
    const ROUNDS: u64 = 100;
    let (a, b) = (End::new(), End::new());
    let pairs: Vec<_> = (0..7).map(|_| pair(&a, &b, None)).collect();
    let mut buffer = [0; 1];
    for (id, (qp, peer)) in (0..ROUNDS).flat_map(|id| pairs.iter().map(move |pair| (id, pair))) {
        receive(peer.recv_poster(), id, &mut buffer[..]);
        b.cq.arm(false).unwrap();
        assert!(b.poll().is_none() && !is_readable(b.channel.fd().unwrap()));
        send(qp, id, b"x");
        assert!(is_readable(b.channel.fd().unwrap()));
        assert_eq!(b.channel.next_event(), Some(b.cq.id()));
        assert_eq!((a.outcome(), b.outcome()), ((id, SUCCESS), (id, SUCCESS)));
    }
}

#[test]
fn a_waker_that_stops_after_firing_leaves_the_sleeper_to_the_next_sender() {
    let (a, b) = (End::new(), End::new());
    let ((qp, peer), mut buffer) = (pair(&a, &b, None), [0; 1]);
    let doorbell = &b.device.hub.directory.doorbells[0];
    receive(peer.recv_poster(), 1, &mut buffer[..]);
    b.cq.arm(false).unwrap();
    // All of this happens where the first waker would have woken the channel.
    doorbell.trip(true, || {
        send(&qp, 1, b"x");
        assert!(is_readable(b.channel.fd().unwrap()));
        assert_eq!((b.channel.next_event(), b.outcome()), (Some(b.cq.id()), (1, SUCCESS)));
        // A second waker stops too, and the first must not vouch for it on resuming.
        b.cq.arm(false).unwrap();
        let stop = std::panic::AssertUnwindSafe(|| {
            doorbell.trip(true, || std::panic::resume_unwind(Box::new(())));
        });
        assert!(std::panic::catch_unwind(stop).is_err());
    });
    receive(peer.recv_poster(), 2, &mut buffer[..]);
    assert!(!is_readable(b.channel.fd().unwrap()));
    send(&qp, 2, b"x");
    assert!(is_readable(b.channel.fd().unwrap()));
    doorbell.trip(true, || panic!("the channel is woken once more"));
}

#[test]
fn a_stalled_sender_is_woken_to_poll_again() {
    let (a, b) = (End::new(), End::new());
    let (qp, _peer) = pair(&a, &b, None);
    send(&qp, 1, b"x");
    for _ in 0..2 {
        a.cq.arm(true).unwrap();
        eventually(|| is_readable(a.channel.fd().unwrap()).then(|| a.channel.next_event())?);
    }
}

#[test]
fn a_stalled_sender_is_woken_although_another_waker_has_stopped_after_firing() {
    let (a, b) = (End::new(), End::new());
    let (qp, _peer) = pair(&a, &b, None);
    a.cq.arm(false).unwrap();
    a.device.hub.directory.doorbells[0].trip(true, || {
        send(&qp, 1, b"x");
        eventually(|| is_readable(a.channel.fd().unwrap()).then_some(()));
    });
}

#[test]
fn private_memory_is_read_directly_or_through_the_service_thread() {
    let (a, b) = (End::new(), End::new());
    let (qp, _peer) = pair(&a, &b, None);
    let len = 100_000;
    let region = Block::new(&b.domain, Pages::private(len).unwrap(), len, Access::REMOTE_READ);
    let region = region.unwrap();
    // SAFETY: it is inside the block, and nothing is in flight.
    (0..len).for_each(|index| unsafe { *region.start().add(index) = (index % 251) as u8 });
    for directly in [true, false] {
        let peer = a.link_to(&b).await_greeting().unwrap();
        peer.memory.may_read_directly.store(directly, std::sync::atomic::Ordering::Relaxed);
        let mut copy = vec![0; len - 1];
        post(&qp, aimed(request(opcode::READ, 1, SIGNALED), &region, 1), &[sge(&raw mut copy[..])]);
        assert_eq!(a.outcome(), (1, SUCCESS));
        assert!(copy == contents(&region, len)[1..]);
    }
}

#[test]
fn an_immediate_read_copies_what_a_live_key_covers_and_fails_nothing() {
    for pages in [Pages::private, Pages::shareable] {
        let (a, b) = (End::new(), End::new());
        let (qp, _peer) = pair(&a, &b, None);
        let region = Block::new(&b.domain, pages(8).unwrap(), 8, Access::REMOTE_READ).unwrap();
        // SAFETY: it is inside the block, and nothing is in flight.
        unsafe { region.start().copy_from(b"12345678".as_ptr(), 8) };
        let (start, rkey) = (region.start() as u64, region.rkey);
        let read = |offset| {
            let (from, mut to) = (RdmaTarget { remote_addr: start + offset, rkey }, [0; 4]);
            // SAFETY: the length is that of `to`.
            unsafe { qp.read_now(from, to.as_mut_ptr(), 4) }.then_some(to)
        };
        assert_eq!((&eventually(|| read(4)), read(5)), (b"5678", None));
        drop(region);
        assert_eq!((read(0), qp.state().unwrap()), (None, QpState::Rts));
        assert!(a.poll().is_none());
    }
}

#[test]
fn a_queue_pair_connected_to_itself_does_atomics() {
    let a = End::new();
    let (qp, word, mut before) = (a.qp(QpKind::Rc, None), a.block(8), [0; 8]);
    connect(&qp, a.path(), qp.number(), Retry::default());
    for (opcode, compare_add, found) in [(opcode::FETCH_ADD, 5, 0), (opcode::COMPARE_SWAP, 5, 5)] {
        let mut wr = request(opcode, 1, SIGNALED);
        let remote_addr = word.start() as u64;
        wr.target.atomic = AtomicTarget { remote_addr, compare_add, swap: 9, rkey: word.rkey };
        post(&qp, wr, &[sge(&raw mut before[..])]);
        assert_eq!((a.outcome(), u64::from_ne_bytes(before)), ((1, SUCCESS), found));
    }
    assert_eq!(contents(&word, 8), 9u64.to_ne_bytes());
}
