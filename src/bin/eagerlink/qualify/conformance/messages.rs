//! Sends and receives on connections.

use std::thread;

use eagerlink::{
    ErrorKind,
    units::{AckTimeout, Mtu, Retry, RetryCount, RnrRetry, RnrTimer},
    verbs::{Connected, Inline, Operation, QpAddress, QpState, Rc, Request, Supports, Uc, op},
};

use super::rig::{A_WHILE, DEADLINE, End, Pair, Rig, assert_fails, filled, pattern, successful};

fn sends_arrive_whole<K: Connected + Supports<op::Send>>(rig: &Rig, largest: usize) {
    let mut pair = rig.pair::<K>();
    let mtu = rig.a.mtu().bytes() as usize;
    for (id, len) in (10..).zip([0, 1, mtu - 1, mtu, mtu + 1, largest]) {
        let bytes = pattern(len, len);
        pair.b.qp.receive(id + 100, rig.b.buffer(largest).unwrap()).unwrap();
        pair.a.qp.post(Request::send(filled(&rig.a, &bytes)).id(id)).unwrap();

        let sent = pair.success_at_a();
        assert_eq!((sent.id(), sent.operation()), (id, Operation::Send));
        assert_eq!(sent.qp_number(), pair.a.qp.number());
        assert!(sent.into_buffer().unwrap()[..] == bytes);
        let received = pair.success_at_b();
        assert_eq!((received.id(), received.operation()), (id + 100, Operation::Receive));
        assert_eq!((received.byte_len(), received.immediate()), (len, None));
        assert!(received.into_buffer().unwrap()[..] == bytes, "{len} bytes");
    }
}

pub fn rc_sends_of_any_size_arrive_whole(rig: &Rig) {
    sends_arrive_whole::<Rc>(rig, 300_001);
}

pub fn uc_sends_of_any_size_arrive_whole(rig: &Rig) {
    sends_arrive_whole::<Uc>(rig, 20_001);
}

pub fn uc_drops_a_send_that_finds_no_receive(rig: &Rig) {
    let mut pair = rig.pair::<Uc>();
    pair.a.qp.post(Request::send(Inline(b"lost"))).unwrap();
    drop(pair.success_at_a());
    pair.assert_quiet(A_WHILE);
    pair.b.qp.receive(0, rig.b.buffer(8).unwrap()).unwrap();
    pair.a.qp.post(Request::send(Inline(b"found"))).unwrap();
    assert_eq!(pair.received(), b"found");
}

pub fn immediate_data_arrives_in_host_order(rig: &Rig) {
    let mut pair = rig.pair::<Rc>();
    pair.b.qp.receive(0, ()).unwrap();
    pair.a.qp.post(Request::send(()).immediate(0x0102_0304)).unwrap();
    let received = pair.success_at_b();
    assert_eq!((received.immediate(), received.byte_len()), (Some(0x0102_0304), 0));
    assert_eq!(pair.success_at_a().immediate(), None);
}

pub fn inline_bytes_are_free_when_the_post_returns(rig: &Rig) {
    let mut pair = rig.pair_with::<Rc>(|qp| qp.send_segments(2));
    let original = pattern(1, pair.a.qp.max_inline_data());
    let mut bytes = original.clone();
    let (head, tail) = bytes.split_at(bytes.len() / 3);
    // With no receive yet, the device has to send its own copy later.
    pair.a.qp.post(Request::send([Inline(head), Inline(tail)])).unwrap();
    bytes.fill(0);
    pair.b.qp.receive(0, rig.b.buffer(original.len() + 1).unwrap()).unwrap();
    assert_eq!(pair.received(), original);
    assert!(pair.success_at_a().into_buffer().is_none());

    bytes.push(0);
    let refused = pair.a.qp.post(Request::send(Inline(&bytes)));
    assert_fails(refused, ErrorKind::InvalidInput, &["inline", &original.len().to_string()]);
}

pub fn a_gathered_message_is_scattered_in_order(rig: &Rig) {
    let mut pair = rig.pair_with::<Rc>(|qp| qp.send_segments(3).receive_segments(3));
    let bytes = pattern(3, 5000);
    let pieces = [&bytes[..10], &[], &bytes[10..]].map(|piece| filled(&rig.a, piece));
    pair.b.qp.receive(0, [4000, 2000, 50].map(|len| rig.b.buffer(len).unwrap())).unwrap();
    pair.a.qp.post(Request::send(Vec::from(pieces))).unwrap();

    let received: Vec<_> = pair.success_at_b().into_buffers().map(|it| it.to_vec()).collect();
    assert_eq!(received, [&bytes[..4000], &bytes[4000..], &[]]);
    let returned: Vec<_> = pair.success_at_a().into_buffers().map(|it| it.len()).collect();
    assert_eq!(returned, [10, 0, 4990]);
}

pub fn slices_leave_the_rest_of_their_buffers_alone(rig: &Rig) {
    let mut pair = rig.pair::<Rc>();
    pair.b.qp.receive(0, filled(&rig.b, b"0123456789").slice(2..8)).unwrap();
    pair.a.qp.post(Request::send(filled(&rig.a, b"abcdefgh").slice(3..6))).unwrap();
    let mut buffer = pair.success_at_b().into_buffer().unwrap();
    assert_eq!(&buffer[..], b"01def");
    buffer.set_len(10).unwrap();
    assert_eq!(&buffer[..], b"01def56789");
    assert_eq!(&pair.success_at_a().into_buffer().unwrap()[..], b"abcdefgh");
}

pub fn a_batch_keeps_its_order_and_stops_at_a_full_queue(rig: &Rig) {
    let mut pair = rig.pair_with::<Rc>(|qp| qp.send_depth(5));
    let pool = rig.b.buffer_pool(6, 8).unwrap();
    let bytes = [0, 1, 2, 3, 4, 5];
    // Three rounds, so that the batch starts at different slots and wraps.
    for count in [3, 5, 5] {
        (0..count).for_each(|_| pair.b.qp.receive(0, pool.take().unwrap()).unwrap());
        let mut batch = pair.a.qp.batch();
        for index in 0..count {
            batch.post(Request::send(Inline(&bytes[index..=index])).id(index as u64)).unwrap();
        }
        if count == 5 {
            assert!(batch.post(Request::send(())).unwrap_err().is_full());
        }
        batch.submit().unwrap();
        for index in 0..count {
            assert_eq!(pair.received(), [index as u8]);
            assert_eq!(pair.success_at_a().id(), index as u64);
        }
    }
}

pub fn a_queue_that_is_never_signalled_does_not_fill_for_good(rig: &Rig) {
    for depth in [1, 2, 7] {
        let mut pair = rig.pair_with::<Rc>(|qp| qp.send_depth(depth));
        for value in 0..30 {
            pair.b.qp.receive(0, ()).unwrap();
            pair.until(|pair| {
                pair.a.qp.post(Request::send(()).immediate(value).unsignalled()).ok()
            });
        }
        (0..30).for_each(|value| assert_eq!(pair.success_at_b().immediate(), Some(value)));
        pair.assert_quiet(A_WHILE);
    }
}

pub fn unsignalled_buffers_come_back_with_the_next_signal(rig: &Rig) {
    let mut pair = rig.pair::<Rc>();
    for id in 0..3 {
        pair.b.qp.receive(0, rig.b.buffer(1).unwrap()).unwrap();
        let request = Request::send(filled(&rig.a, &[id])).id(id.into());
        pair.a.qp.post(request.unsignalled()).unwrap();
        assert_eq!(pair.received(), [id]);
    }
    pair.assert_quiet(A_WHILE);
    pair.b.qp.receive(0, ()).unwrap();
    pair.a.qp.post(Request::send(()).id(3)).unwrap();
    for id in 0..3 {
        let sent = pair.success_at_a();
        assert_eq!((sent.id(), &sent.buffer().unwrap()[..]), (id.into(), &[id][..]));
    }
    assert_eq!(pair.success_at_a().id(), 3);
}

pub fn one_thread_posts_while_another_polls(rig: &Rig) {
    const MESSAGES: u64 = 300;
    let mut cq = rig.a.completion_queue(16).unwrap();
    let qp = rig.a.queue_pair::<Rc>().send_depth(8).receive_depth(8).build(&cq).unwrap();
    let address = qp.address();
    let mut qp = qp.connect(&address).unwrap();
    let pool = rig.a.buffer_pool(12, 8).unwrap();
    thread::scope(|scope| {
        let poller = scope.spawn(|| {
            let mut expected = 0..MESSAGES;
            for _ in 0..2 * MESSAGES {
                let done = successful(cq.wait(DEADLINE * 1000).unwrap());
                assert_eq!(done.buffer().unwrap()[..], done.id().to_ne_bytes());
                if done.operation() == Operation::Receive {
                    assert_eq!(Some(done.id()), expected.next());
                }
            }
        });
        let retry = |attempt: &mut dyn FnMut() -> Option<()>| {
            while attempt().is_none() && !poller.is_finished() {
                thread::yield_now();
            }
        };
        for id in 0..MESSAGES {
            retry(&mut || qp.receive(id, pool.take()?).ok());
            retry(&mut || {
                let mut buffer = pool.take()?;
                buffer.extend_from_slice(&id.to_ne_bytes()).unwrap();
                let request = Request::send(buffer).id(id);
                let quiet = id % 3 == 0 && id + 1 != MESSAGES;
                qp.post(if quiet { request.unsignalled() } else { request }).ok()
            });
        }
    });
    assert_eq!(pool.available(), 12);
}

pub fn each_direction_can_have_its_own_completion_queue(rig: &Rig) {
    let [mut sends, mut receives] = [(); 2].map(|()| rig.a.completion_queue(64).unwrap());
    let qp = rig.a.queue_pair::<Rc>().build_split(&sends, &receives).unwrap();
    let address = qp.address();
    let mut qp = qp.connect(&address).unwrap();
    qp.receive(1, ()).unwrap();
    qp.post(Request::send(()).id(2)).unwrap();
    assert_eq!(successful(receives.wait(DEADLINE).unwrap()).id(), 1);
    assert_eq!(successful(sends.wait(DEADLINE).unwrap()).id(), 2);
    assert!(receives.poll().unwrap().is_none());
}

pub fn a_queue_pair_in_rtr_receives(rig: &Rig) {
    let (a, mut b) = (End::<Rc, _>::new(&rig.a, |qp| qp), End::<Rc, _>::new(&rig.b, |qp| qp));
    assert_eq!(b.qp.state().unwrap(), QpState::Init);
    b.qp.receive(0, rig.b.buffer(8).unwrap()).unwrap();
    let [to_a, to_b] = [&a, &b].map(|end| QpAddress::from_bytes(&end.qp.address().to_bytes()));
    let mut b = b.then(|qp| qp.ready_to_receive(&to_a.unwrap()).unwrap());
    let mut a = a.then(|qp| qp.connect(&to_b.unwrap()).unwrap());
    assert_eq!((a.qp.state().unwrap(), b.qp.state().unwrap()), (QpState::Rts, QpState::Rtr));
    a.qp.post(Request::send(Inline(b"early"))).unwrap();
    assert_eq!(&b.cq.wait(DEADLINE).unwrap().into_buffer().unwrap()[..], b"early");
}

pub fn ends_with_different_mtus_and_path_options_agree(rig: &Rig) {
    let a = End::new(&rig.a, |qp| qp.mtu(Mtu::MIN).traffic_class(0x20).hop_limit(3));
    let b = End::new(&rig.b, |qp| qp.service_level(1));
    let mut pair = Pair::<Rc>::connect(a, b);
    let bytes = pattern(0, 3000);
    pair.a.qp.receive(0, rig.a.buffer(3000).unwrap()).unwrap();
    pair.b.qp.post(Request::send(filled(&rig.b, &bytes))).unwrap();
    let echo = pair.success_at_a().into_buffer().unwrap();
    drop(pair.success_at_b());
    pair.b.qp.receive(0, rig.b.buffer(3000).unwrap()).unwrap();
    pair.a.qp.post(Request::send(echo)).unwrap();
    assert_eq!(pair.received(), bytes);
}

pub fn retry_settings_read_back_from_the_device(rig: &Rig) {
    let default = rig.pair::<Rc>().a.qp.retry().unwrap();
    assert_eq!(default, rig.a.retry());

    let retry = Retry::default()
        .with_retry_cnt(RetryCount::new(3).unwrap())
        .with_rnr_retry(RnrRetry::new(2).unwrap())
        .with_ack_timeout(AckTimeout::new(17).unwrap())
        .with_min_rnr_timer(RnrTimer::new(9).unwrap());
    assert_eq!(rig.pair_with::<Rc>(|qp| qp.retry(retry)).b.qp.retry().unwrap(), retry);
}
