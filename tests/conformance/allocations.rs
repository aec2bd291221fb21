//! The data path does not allocate.
#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

use eagerlink::verbs::{Inline, Rc, RemoteAccess, Request, Ud};

use crate::rig::{self, DEADLINE, End};

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: all calls go to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's contract.
        unsafe { System.alloc(layout) }
    }

    /// The default would touch every page.
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's contract.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn posting_and_polling(rig: &rig::Rig) {
    let device = &rig.a;
    let rc = End::<Rc, _>::new(device, |qp| qp.send_depth(4).send_segments(2));
    let address = rc.qp.address();
    let mut rc = rc.then(|qp| qp.connect(&address).unwrap());
    let mut ud = End::<Ud, _>::new(device, |qp| qp).then(|qp| qp.activate().unwrap());
    let itself = ud.qp.destination(&ud.qp.address()).unwrap();
    let memory = device.expose(8, RemoteAccess::READ | RemoteAccess::WRITE).unwrap();
    let pool = device.buffer_pool(8, 8).unwrap();
    let take = || pool.take().unwrap();
    let shared = rig::filled(device, b"all").share();

    let mut round = || {
        rc.qp.receive(0, take()).unwrap();
        rc.qp.post(Request::send([take(), take()]).unsignalled()).unwrap();
        rc.qp.post(Request::write(Inline(b"inline"), memory.remote()).unsignalled()).unwrap();
        let mut batch = rc.qp.batch();
        batch.post(Request::write(take(), memory.remote())).unwrap();
        batch.post(Request::read(take(), memory.remote())).unwrap();
        batch.submit().unwrap();
        assert!(rc.qp.post(Request::send(take())).unwrap_err().is_full());
        (0..4).for_each(|_| rc.cq.wait(DEADLINE).unwrap().result().unwrap());

        rc.qp.post(Request::write((Inline(b"to "), &shared), memory.remote())).unwrap();
        rc.cq.wait(DEADLINE).unwrap().result().unwrap();

        ud.qp.receive(0, take()).unwrap();
        ud.qp.post(Request::send_to(take(), &itself)).unwrap();
        (0..2).for_each(|_| ud.cq.wait(DEADLINE).unwrap().result().unwrap());
    };
    // A device may set things up at first use.
    round();
    let before = ALLOCATIONS.get();
    (0..200).for_each(|_| round());
    assert_eq!(ALLOCATIONS.get() - before, 0);
}

#[test]
fn posting_and_polling_on_shm_allocate_nothing() {
    crate::rigs::on_shm(posting_and_polling);
}

mod host_rig {
    #[test]
    #[ignore = "needs a C compiler: run scripts/test"]
    fn posting_and_polling_on_an_adapter_allocate_nothing() {
        crate::rigs::on_mlx5(super::posting_and_polling);
    }
}
