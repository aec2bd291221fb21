//! Shared receive queues.

use eagerlink::{
    ErrorKind,
    verbs::{Event, Inline, Rc, Request, SharedReceiveQueue, SharesReceives, Ud},
};

use super::rig::{DEADLINE, End, Pair, Rig, assert_fails, until};

/// `None`, after checking the error, on a device without shared queues.
fn shared_queue<K: SharesReceives>(rig: &Rig, depth: u32) -> Option<SharedReceiveQueue<K>> {
    let queue = rig.b.shared_receive_queue(depth, 1);
    if rig.b.capabilities().max_shared_queue_depth == 0 {
        assert_fails(queue, ErrorKind::Unsupported, &["no shared receive queues"]);
        return None;
    }
    Some(queue.unwrap())
}

fn pair_on(rig: &Rig, shared: &SharedReceiveQueue<Rc>) -> Pair {
    Pair::connect(End::new(&rig.a, |qp| qp), End::new(&rig.b, |qp| qp.shared_receives(shared)))
}

pub fn queue_pairs_take_from_one_queue_and_complete_in_any_order(rig: &Rig) {
    let Some(shared) = shared_queue(rig, 2) else { return };
    let [mut slow, mut fast] = [(); 2].map(|()| pair_on(rig, &shared));
    let pool = rig.b.buffer_pool(3, 8).unwrap();
    (0..2).for_each(|id| shared.receive(id, pool.take().unwrap()).unwrap());
    assert!(shared.receive(2, pool.take().unwrap()).unwrap_err().is_full());

    // The first receive's completion stays unpolled while the other slot goes round.
    slow.a.qp.post(Request::send(Inline(b"slow"))).unwrap();
    slow.a.cq.wait(DEADLINE).unwrap().result().unwrap();
    for round in 0..5 {
        fast.a.qp.post(Request::send(Inline(&[round]))).unwrap();
        assert_eq!(fast.received(), [round]);
        shared.receive(1, pool.take().unwrap()).unwrap();
    }
    let first = slow.success_at_b();
    assert_eq!((first.id(), first.qp_number()), (0, slow.b.qp.number()));
    assert_eq!(&first.buffer().unwrap()[..], b"slow");
    assert_fails(slow.b.qp.receive(0, ()), ErrorKind::InvalidInput, &["shared queue"]);
}

pub fn falling_below_the_limit_raises_one_event(rig: &Rig) {
    let Some(shared) = shared_queue(rig, 8) else { return };
    let mut pair = pair_on(rig, &shared);
    (0..4).for_each(|id| shared.receive(id, ()).unwrap());
    shared.arm_limit(2).unwrap();
    let limit = Event::SrqLimitReached(shared.id());
    let raised = || std::iter::from_fn(|| rig.b.next_event()).any(|event| event == limit);
    for left in [3, 2, 1, 0] {
        pair.a.qp.post(Request::send(())).unwrap();
        drop(pair.success_at_b());
        match left {
            1 => until(&rig.b, || raised().then_some(())),
            _ => assert!(!raised(), "with {left} left"),
        }
    }
    assert_fails(shared.arm_limit(9), ErrorKind::InvalidInput, &["1 to 8"]);
}

pub fn datagrams_arrive_through_a_shared_queue(rig: &Rig) {
    let Some(shared) = shared_queue::<Ud>(rig, 4) else { return };
    let a = End::<Ud, _>::new(&rig.a, |qp| qp).then(|qp| qp.activate().unwrap());
    let b = End::new(&rig.b, |qp| qp.shared_receives(&shared)).then(|qp| qp.activate().unwrap());
    let mut pair = Pair { a, b };
    shared.receive(0, rig.b.buffer(6).unwrap()).unwrap();
    // Its queue pair keeps the queue, and what was posted to it, alive.
    drop(shared);
    let to_b = pair.a.qp.destination(&pair.b.qp.address()).unwrap();
    pair.a.qp.post(Request::send_to(Inline(b"shared"), &to_b)).unwrap();
    assert_eq!(pair.received(), b"shared");
}

pub fn a_dropped_queue_pair_takes_no_shared_buffer_with_it(rig: &Rig) {
    let Some(shared) = shared_queue(rig, 2) else { return };
    let pool = rig.b.buffer_pool(2, 8).unwrap();
    (0..2).for_each(|id| shared.receive(id, pool.take().unwrap()).unwrap());
    let Pair { mut a, b } = pair_on(rig, &shared);
    let End { qp, mut cq, .. } = b;
    a.qp.post(Request::send(Inline(b"unpolled"))).unwrap();
    a.cq.wait(DEADLINE).unwrap().result().unwrap();
    drop(qp);

    assert_eq!(cq.wait(DEADLINE).unwrap().id(), 0);
    assert_eq!(pool.available(), 1);
    // In time the whole completion queue is free again.
    until(&rig.b, || {
        assert!(cq.poll().unwrap().is_none());
        rig.b.queue_pair::<Rc>().send_depth(256).receive_depth(256).build(&cq).ok()
    });
    drop(shared);
    assert_eq!(pool.available(), 2);
}

pub fn a_dropped_completion_queue_takes_no_shared_buffer_with_it(rig: &Rig) {
    let Some(shared) = shared_queue(rig, 3) else { return };
    let pool = rig.b.buffer_pool(3, 8).unwrap();
    (0..3).for_each(|id| shared.receive(id, pool.take().unwrap()).unwrap());
    let Pair { mut a, mut b } = pair_on(rig, &shared);
    for sent in 1..=3 {
        a.qp.post(Request::send(Inline(b"unpolled"))).unwrap();
        a.cq.wait(DEADLINE).unwrap().result().unwrap();
        if sent == 2 {
            // This fetches two from the device, and reports one.
            drop(b.cq.wait(DEADLINE).unwrap());
        }
    }
    drop(b);
    (0..3).for_each(|id| shared.receive(id, pool.take().unwrap()).unwrap());
}

pub fn threads_post_to_one_queue_at_once(rig: &Rig) {
    let Some(shared) = shared_queue(rig, 200) else { return };
    let pool = rig.b.buffer_pool(200, 8).unwrap();
    std::thread::scope(|scope| {
        for thread in 0..4_u64 {
            let (shared, pool) = (shared.clone(), &pool);
            let post =
                move |id: u64| shared.receive(50 * thread + id, pool.take().unwrap()).unwrap();
            scope.spawn(move || (0..50).for_each(post));
        }
    });
    let mut pair = pair_on(rig, &shared);
    let mut ids = Vec::from_iter((0..200).map(|_| {
        pair.a.qp.post(Request::send(Inline(b"x"))).unwrap();
        drop(pair.success_at_a());
        pair.success_at_b().id()
    }));
    ids.sort();
    assert_eq!((ids, pool.available()), (Vec::from_iter(0..200), 200));
}

pub fn a_reset_queue_pair_takes_no_shared_buffer_with_it(rig: &Rig) {
    let Some(shared) = shared_queue(rig, 1) else { return };
    let mut pair = pair_on(rig, &shared);
    for round in 0..3 {
        shared.receive(0, rig.b.buffer(8).unwrap()).unwrap();
        pair.a.qp.post(Request::send(Inline(&[round]))).unwrap();
        pair.a.cq.wait(DEADLINE).unwrap().result().unwrap();
        super::settings::reconnect_in_place(&mut pair);
        assert_eq!(pair.received(), [round]);
    }
}
