//! Caller's memory whose own code misbehaves. `AsMut` and `Drop` are safe to implement.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use eagerlink::verbs::{Inline, Rc, Request, Status};

use crate::{
    rig::{DEADLINE, Rig},
    soundness::Watched,
};

/// Bytes that run a function when they are dropped.
struct OnDrop([u8; 8], Option<Box<dyn FnOnce() + Send>>);

impl OnDrop {
    fn new(action: impl FnOnce() + Send + 'static) -> Self {
        Self([0; 8], Some(Box::new(action)))
    }
}

impl AsMut<[u8]> for OnDrop {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for OnDrop {
    fn drop(&mut self) {
        self.1.take().unwrap()();
    }
}

pub fn an_owner_that_reallocates_at_each_look_is_asked_once(rig: &Rig) {
    struct Fickle(Vec<u8>);
    impl AsMut<[u8]> for Fickle {
        fn as_mut(&mut self) -> &mut [u8] {
            self.0 = vec![0; self.0.len() + 5];
            &mut self.0
        }
    }
    let mut pair = rig.pair::<Rc>();
    pair.b.qp.receive(0, rig.b.memory().register(Fickle(Vec::new())).unwrap()).unwrap();
    pair.a.qp.post(Request::send(Inline(b"fixed"))).unwrap();
    let owner: Fickle = pair.success_at_b().into_buffer().unwrap().into_owner().unwrap();
    assert_eq!(owner.0, b"fixed");
}

pub fn an_owner_that_panics_when_asked_for_its_bytes_is_freed(rig: &Rig) {
    struct Unwilling {
        _bytes: Watched,
    }
    impl AsMut<[u8]> for Unwilling {
        fn as_mut(&mut self) -> &mut [u8] {
            resume_unwind(Box::new(()))
        }
    }
    let (_bytes, is_freed) = Watched::new();
    let register = || rig.a.memory().register(Unwilling { _bytes }).is_ok();
    assert!(catch_unwind(AssertUnwindSafe(register)).is_err() && is_freed());
}

pub fn an_owner_that_panics_when_dropped_leaves_the_queue_in_order(rig: &Rig) {
    let mut cq = rig.a.completion_queue(128).unwrap();
    let mut qp = rig.a.queue_pair::<Rc>().build(&cq).unwrap();
    let pool = rig.a.buffer_pool(1, 8).unwrap();
    let bomb = OnDrop::new(|| resume_unwind(Box::new(())));
    qp.receive(0, rig.a.memory().register(bomb).unwrap()).unwrap();
    qp.receive(1, pool.take().unwrap()).unwrap();
    drop(qp);
    assert!(catch_unwind(AssertUnwindSafe(|| drop(cq.poll()))).is_err());
    assert_eq!(cq.wait(DEADLINE).unwrap().id(), 1);
    assert!(cq.poll().unwrap().is_none() && pool.available() == 1);
}

pub fn an_owner_may_drop_a_queue_pair_of_the_queue_that_frees_it(rig: &Rig) {
    for polled in [true, false] {
        let mut cq = rig.a.completion_queue(256).unwrap();
        let [mut inner, mut outer] = [(); 2].map(|()| rig.a.queue_pair::<Rc>().build(&cq).unwrap());
        let (watched, is_freed) = Watched::new();
        inner.receive(1, rig.a.memory().register(watched).unwrap()).unwrap();
        let holder = OnDrop::new(move || drop(inner));
        outer.receive(0, rig.a.memory().register(holder).unwrap()).unwrap();
        drop(outer);
        for id in (0..2).filter(|_| polled) {
            let flushed = cq.wait(DEADLINE).unwrap();
            assert_eq!((flushed.id(), flushed.status()), (id, Status::Flushed));
        }
        drop(cq);
        assert!(is_freed());
    }
}

pub fn a_shared_owner_that_panics_when_dropped_frees_its_slot(rig: &Rig) {
    let mut pair = rig.pair_with::<Rc>(|qp| qp.send_depth(1));
    (0..2).for_each(|id| pair.b.qp.receive(id, rig.b.buffer(8).unwrap()).unwrap());
    let bomb = rig.a.memory().register(OnDrop::new(|| resume_unwind(Box::new(())))).unwrap();
    pair.a.qp.post(Request::send(bomb.share())).unwrap();
    assert!(catch_unwind(AssertUnwindSafe(|| drop(pair.next_at_a()))).is_err());
    pair.a.qp.post(Request::send(Inline(b"next"))).unwrap();
    drop(pair.success_at_a());
}
