//! `mem::forget` of things with work in flight.

use std::mem;

use eagerlink::verbs::{Inline, Rc, RemoteAccess, Request};

use crate::{
    rig::{DEADLINE, Pair, Rig, until},
    soundness::Watched,
};

pub fn a_forgotten_queue_pair_keeps_its_buffers_alive(rig: &Rig) {
    let Pair { mut a, mut b } = rig.pair::<Rc>();
    let (watched, is_freed) = Watched::new();
    b.qp.receive(0, rig.b.memory().register(watched).unwrap()).unwrap();
    mem::forget(b.qp);
    drop(b.cq);
    a.qp.post(Request::send(Inline(b"still there"))).unwrap();
    a.cq.wait(DEADLINE).unwrap().result().unwrap();
    assert!(!is_freed());
}

pub fn forgotten_queues_and_completions_only_leak(rig: &Rig) {
    let Pair { mut a, mut b } = rig.pair::<Rc>();
    let pool = rig.b.buffer_pool(2, 8).unwrap();
    (0..2).for_each(|id| b.qp.receive(id, pool.take().unwrap()).unwrap());
    a.qp.post(Request::send(Inline(b"first"))).unwrap();
    mem::forget(until(&rig.b, || b.cq.poll().unwrap()));
    mem::forget(b.cq);
    a.qp.post(Request::send(Inline(b"second"))).unwrap();
    (0..2).for_each(|_| a.cq.wait(DEADLINE).unwrap().result().unwrap());
    drop(b.qp);
    assert!(pool.take().is_none());
}

pub fn forgotten_exposed_memory_stays_where_peers_write(rig: &Rig) {
    let mut pair = rig.pair::<Rc>();
    let memory = rig.b.expose(8, RemoteAccess::READ | RemoteAccess::WRITE).unwrap();
    let remote = memory.remote();
    mem::forget(memory);
    pair.a.qp.post(Request::write(Inline(b"not lost"), remote).unsignalled()).unwrap();
    pair.a.qp.post(Request::read(rig.a.buffer(8).unwrap(), remote)).unwrap();
    assert_eq!(&pair.success_at_a().buffer().unwrap()[..], b"not lost");
}
