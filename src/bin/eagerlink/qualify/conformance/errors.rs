//! Requests that fail, at the post or at the completion.

use std::time::Duration;

use eagerlink::{
    ErrorKind::{
        Cancelled, Exhausted, InvalidInput, Io, PeerFailed, TimedOut, Truncated, Unavailable,
    },
    units::{AckTimeout, Retry, RetryCount, RnrRetry},
    verbs::{
        Inline, Operation, QpAddress, QpState, Rc, RemoteAccess, RemoteMemory, Request, Status,
    },
};

use super::{
    one_sided::contents,
    rig::{A_WHILE, DEADLINE, Pair, Rig, assert_fails, filled, pattern},
};

/// Asserts that a write of 8 bytes to `remote` is refused by the peer, and fails the connection.
#[track_caller]
pub fn assert_write_is_refused(pair: &mut Pair, remote: RemoteMemory) {
    let buffer = filled(pair.a.qp.device(), b"intruder");
    pair.a.qp.post(Request::write(buffer, remote).id(1)).unwrap();
    let failed = pair.next_at_a();
    assert_eq!((failed.id(), failed.operation()), (1, Operation::Write));
    assert_eq!(failed.status(), Status::RemoteAccess);
    assert_eq!(&failed.into_buffer().unwrap()[..], b"intruder");
    // Soft-RoCE changes the state just after it reports the completion.
    pair.until(|pair| (pair.a.qp.state().unwrap() == QpState::Error).then_some(()));
}

pub fn a_wrong_key_writes_nothing(rig: &Rig) {
    let memory = rig.b.expose(8, RemoteAccess::WRITE).unwrap();
    let wrong = RemoteMemory::new(memory.remote().address(), 8, memory.remote().rkey() ^ 0x55);
    assert_write_is_refused(&mut rig.pair(), wrong);
    assert_eq!(contents(&memory), [0; 8]);
}

pub fn a_write_past_the_end_writes_nothing(rig: &Rig) {
    let memory = rig.b.expose(64, RemoteAccess::WRITE).unwrap();
    let (start, rkey) = (memory.remote().address(), memory.remote().rkey());
    for address in [start + 57, start - 1] {
        assert_write_is_refused(&mut rig.pair(), RemoteMemory::new(address, 8, rkey));
    }
    assert_eq!(contents(&memory), [0; 64]);
}

pub fn a_key_gives_only_its_own_rights(rig: &Rig) {
    let memory = rig.b.expose(8, RemoteAccess::WRITE).unwrap();
    let mut pair = rig.pair::<Rc>();
    pair.a.qp.post(Request::read(filled(&rig.a, &[1; 8]), memory.remote())).unwrap();
    let failed = pair.next_at_a();
    assert_fails(failed.result(), InvalidInput, &["an RDMA read", "REM_ACCESS_ERR"]);
    assert!(failed.into_buffer().unwrap().is_empty());

    if rig.a.capabilities().atomics {
        let mut pair = pair.reconnect();
        pair.a.qp.post(Request::fetch_add(filled(&rig.a, &[1; 8]), memory.remote(), 1)).unwrap();
        let failed = pair.next_at_a();
        assert_eq!((failed.status(), failed.previous()), (Status::RemoteAccess, None));
    }
    assert_eq!(contents(&memory), [0; 8]);
}

pub fn a_receive_that_is_too_short_fails_both_ends(rig: &Rig) {
    let mut pair = rig.pair::<Rc>();
    pair.b.qp.receive(0, filled(&rig.b, &[0; 100]).slice(0..10)).unwrap();
    pair.a.qp.post(Request::send(filled(&rig.a, &[1; 11]))).unwrap();
    let failed = pair.next_at_b();
    let (kind, name, at_sender) = match rig.is_soft_roce() {
        false => (Truncated, "LOC_LEN_ERR", Status::RemoteInvalidRequest),
        true => (Io, "LOC_QP_OP_ERR", Status::RemoteOperation),
    };
    assert_fails(failed.result(), kind, &["a receive", name]);
    let mut buffer = failed.into_buffer().unwrap();
    assert!(buffer.is_empty());
    buffer.set_len(100).unwrap();
    assert_eq!(buffer[10..], [0; 90]);
    assert_eq!(pair.next_at_a().status(), at_sender);
}

pub fn rnr_retry_0_fails_where_7_waits(rig: &Rig) {
    for count in [0, 3] {
        let retry = Retry::default().with_rnr_retry(RnrRetry::new(count).unwrap());
        let mut pair = rig.pair_with::<Rc>(|qp| qp.retry(retry));
        pair.a.qp.post(Request::send(Inline(b"unwanted"))).unwrap();
        let failed = pair.next_at_a();
        assert_eq!(failed.status(), Status::RnrRetryExceeded);
        assert_fails(failed.result(), PeerFailed, &[&format!("rnr_retry {count}"), "sooner"]);
    }
    let retry = Retry::default().with_rnr_retry(RnrRetry::INFINITE);
    let mut pair = rig.pair_with::<Rc>(|qp| qp.retry(retry));
    pair.a.qp.post(Request::send(Inline(b"patient"))).unwrap();
    pair.assert_quiet(Duration::from_millis(200));
    pair.b.qp.receive(0, rig.b.buffer(8).unwrap()).unwrap();
    assert_eq!(pair.received(), b"patient");
    drop(pair.success_at_a());
}

pub fn a_peer_that_is_gone_exhausts_the_retries_and_both_ends_are_named(rig: &Rig) {
    let retry = Retry::default()
        .with_retry_cnt(RetryCount::new(2).unwrap())
        .with_ack_timeout(AckTimeout::new(15).unwrap());
    for carried_a_packet in [false, true] {
        let mut pair = rig.pair_with::<Rc>(|qp| qp.retry(retry));
        if carried_a_packet {
            pair.b.qp.receive(0, ()).unwrap();
            pair.a.qp.post(Request::send(())).unwrap();
            drop(pair.success_at_a());
        }
        let Pair { mut a, b } = pair;
        drop(b);
        a.qp.post(Request::send(())).unwrap();
        let failed = a.cq.wait(DEADLINE).unwrap();
        assert_eq!(failed.status(), Status::RetryExceeded);
        let (here, there) = (rig.a.address().to_string(), rig.b.address().to_string());
        assert_fails(failed.result(), PeerFailed, &[rig.a.name(), &here, &there, "retry_cnt 2"]);
        let says_never = failed.result().unwrap_err().to_string().contains("ever acknowledged");
        assert_eq!(says_never, !carried_a_packet);
    }
}

pub fn a_failed_queue_pair_flushes_all_its_buffers_in_order(rig: &Rig) {
    let mut pair = rig.pair::<Rc>();
    let pool = rig.a.buffer_pool(7, 8).unwrap();
    // The peer posts no receive, so the sends stay in flight.
    for id in 0..3 {
        pair.a.qp.receive(id, pool.take().unwrap()).unwrap();
        let send = Request::send(pool.take().unwrap()).id(id);
        pair.a.qp.post(if id == 1 { send } else { send.unsignalled() }).unwrap();
    }
    pair.a.qp.fail().unwrap();
    pair.a.qp.post(Request::send(pool.take().unwrap()).id(3)).unwrap();

    let flushed = [(); 7].map(|()| pair.next_at_a());
    flushed.iter().for_each(|it| assert_fails(it.result(), Cancelled, &["WR_FLUSH_ERR"]));
    let ids =
        |of| Vec::from_iter(flushed.iter().filter(|it| it.operation() == of).map(|it| it.id()));
    assert_eq!((ids(Operation::Receive), ids(Operation::Send)), (vec![0, 1, 2], vec![0, 1, 2, 3]));
    drop(flushed);
    assert_eq!(pool.available(), 7);
}

pub fn an_unsignalled_request_that_fails_is_reported_after_those_that_succeeded(rig: &Rig) {
    let mut pair = rig.pair::<Rc>();
    let [open, shut] =
        [RemoteAccess::WRITE, RemoteAccess::READ].map(|it| rig.b.expose(8, it).unwrap());
    let mut batch = pair.a.qp.batch();
    batch.post(Request::write(Inline(b"silent"), open.remote()).id(0).unsignalled()).unwrap();
    batch.post(Request::write(filled(&rig.a, b"held"), open.remote()).id(1).unsignalled()).unwrap();
    batch.post(Request::write(Inline(b"refused"), shut.remote()).id(2).unsignalled()).unwrap();
    batch.post(Request::write(Inline(b"flushed"), open.remote()).id(3).unsignalled()).unwrap();
    batch.post(Request::write(Inline(b"flushed"), open.remote()).id(4)).unwrap();
    batch.submit().unwrap();
    let seen = [(); 4].map(|()| pair.next_at_a()).map(|it| (it.id(), it.status()));
    let (success, flushed) = (Status::Success, Status::Flushed);
    assert_eq!(seen, [(1, success), (2, Status::RemoteAccess), (3, flushed), (4, flushed)]);
    pair.assert_quiet(A_WHILE);
}

pub fn a_failed_connection_works_again_after_a_reset(rig: &Rig) {
    let mut pair = rig.pair::<Rc>();
    let before = pair.a.qp.address();
    let memory = rig.b.expose(8, RemoteAccess::READ).unwrap();
    assert_write_is_refused(&mut pair, memory.remote());
    let retry = Retry::default().with_retry_cnt(RetryCount::new(5).unwrap());
    let [mut a, b] = [pair.a, pair.b].map(|end| end.then(|qp| qp.reset().unwrap()));
    a.qp.set_retry(retry);
    let mut pair = Pair::connect(a, b);
    assert_eq!(pair.a.qp.retry().unwrap(), retry);
    let after = pair.a.qp.address();
    assert!(after.number() == before.number() && after.psn() != before.psn());
    pair.b.qp.receive(0, rig.b.buffer(8).unwrap()).unwrap();
    pair.a.qp.post(Request::send(Inline(b"again"))).unwrap();
    assert_eq!(pair.received(), b"again");
}

pub fn full_queues_push_back_and_return_the_buffer(rig: &Rig) {
    let mut pair = rig.pair_with::<Rc>(|qp| qp.send_depth(3).receive_depth(3));
    for _ in 0..3 {
        pair.b.qp.receive(0, ()).unwrap();
        pair.a.qp.post(Request::send(())).unwrap();
    }
    let sends = pair.a.qp.post(Request::send(filled(&rig.a, b"extra"))).unwrap_err();
    let receives = pair.b.qp.receive(0, filled(&rig.b, b"extra")).unwrap_err();
    for refused in [sends, receives] {
        assert!(refused.is_full() && refused.error().kind() == Exhausted);
        assert_eq!(&refused.into_buffer().unwrap()[..], b"extra");
    }
    drop((pair.success_at_a(), pair.success_at_b()));
    pair.b.qp.receive(0, ()).unwrap();
    pair.a.qp.post(Request::send(())).unwrap();
}

pub fn a_completion_queue_is_never_promised_more_than_it_holds(rig: &Rig) {
    let mut cq = rig.a.completion_queue(16).unwrap();
    let build =
        |cq: &_, depth| rig.a.queue_pair::<Rc>().send_depth(depth).receive_depth(depth).build(cq);
    let first = build(&cq, 5).unwrap();
    assert_fails(build(&cq, 4), Exhausted, &["2 of 16 are free"]);
    drop(first);

    // Every entry is used at once, with nothing polled meanwhile.
    let qp = build(&cq, 8).unwrap();
    let address = qp.address();
    let mut qp = qp.connect(&address).unwrap();
    for _ in 0..8 {
        qp.receive(0, ()).unwrap();
        qp.post(Request::send(())).unwrap();
    }
    rig.a.sleep(A_WHILE);
    (0..16).for_each(|_| cq.wait(DEADLINE).unwrap().result().unwrap());
    assert_fails(cq.wait(Duration::from_millis(2)), TimedOut, &[rig.a.name()]);
}

pub fn sizes_past_the_devices_limits_are_refused(rig: &Rig) {
    let (device, can) = (&rig.a, rig.a.capabilities());
    let cq = device.completion_queue(256).unwrap();
    let most = can.max_completions;
    assert_fails(device.completion_queue(most + 1), InvalidInput, &[&format!("1 to {most}")]);
    assert_fails(device.completion_queue(0), InvalidInput, &["1 to"]);
    let qp = || device.queue_pair::<Rc>();
    assert_fails(
        qp().send_depth(can.max_queue_depth + 1).build(&cq),
        InvalidInput,
        &["send depth"],
    );
    assert_fails(qp().receive_depth(0).build(&cq), InvalidInput, &["receive depth"]);
    assert_fails(qp().send_segments(u32::MAX).build(&cq), InvalidInput, &["send segments"]);
    assert_fails(qp().service_level(16).build(&cq), InvalidInput, &["0 to 15"]);
    assert_fails(qp().pkey(0x1234).build(&cq), Unavailable, &["0x1234", "P_Keys are 0x"]);
    assert!(qp().max_inline_data(1 << 20).build(&cq).is_err());
    assert_fails(device.buffer(0), InvalidInput, &["0 bytes"]);
    assert_fails(device.buffer_pool(usize::MAX, 64), InvalidInput, &["the range is"]);
    assert_fails(device.buffer_pool(0, 64), InvalidInput, &["0 bytes"]);
    assert_fails(device.buffer(4).unwrap().set_len(5), InvalidInput, &["do not fit"]);

    let good = qp().build(&cq).unwrap().address().to_bytes();
    assert_fails(QpAddress::from_bytes(&good[1..]), InvalidInput, &["33 bytes"]);
    for (at, part) in [(0, "version 9"), (1, "MTU"), (3, "24 bits")] {
        let mut bad = good;
        bad[at] = 9;
        assert_fails(QpAddress::from_bytes(&bad), InvalidInput, &[part]);
    }
}

pub fn an_unsuitable_request_is_refused_and_leaves_the_queue_working(rig: &Rig) {
    let mut pair = rig.pair::<Rc>();
    let qp = &mut pair.a.qp;
    let (buffer, small) = (|| filled(&rig.a, &pattern(0, 16)), RemoteMemory::new(0x1000, 15, 1));
    let backwards = std::ops::Range { start: 9, end: 3 };
    let refusals = [
        (qp.post(Request::send([buffer(), buffer()])), 2, "1 segments"),
        (qp.receive(0, vec![buffer(), buffer(), buffer()]), 3, "1 segments"),
        (qp.post(Request::send(buffer().slice(8..17))), 1, "not within"),
        (qp.post(Request::send(buffer().slice(backwards))), 1, "not within"),
        (qp.receive(0, buffer().slice(4..4)), 1, "empty"),
        (qp.post(Request::write(buffer(), small)), 1, "16 bytes do not fit the remote"),
        (qp.post(Request::read(buffer().slice(0..14), small)), 1, "15 bytes do not fit"),
    ];
    for (outcome, buffers, part) in refusals {
        let refused = outcome.unwrap_err();
        assert_fails(Err::<(), _>(refused.error().clone()), InvalidInput, &[part, rig.a.name()]);
        assert_eq!(refused.into_buffers().filter(|it| it[..] == pattern(0, 16)).count(), buffers);
    }
    pair.b.qp.receive(0, rig.b.buffer(16).unwrap()).unwrap();
    pair.a.qp.post(Request::send(buffer())).unwrap();
    assert_eq!(pair.received(), pattern(0, 16));
}
