//! The small-message path allocates nothing.
#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

use eagerlink::{Buffer, Envelope, Match};

use crate::support::Pair;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it hands every call to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the same contract.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the same contract.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The allocations of `round`, repeated, once it has run often enough for tables to have their size.
fn steady_allocations(mut round: impl FnMut()) -> u64 {
    (0..1000).for_each(|_| round());
    let before = ALLOCATIONS.get();
    (0..5000).for_each(|_| round());
    ALLOCATIONS.get() - before
}

#[test]
fn small_messages_allocate_nothing_by_ring_or_by_channel() {
    assert_eq!(steady_allocations(|| drop(std::hint::black_box(Box::new(0)))), 5000);
    for settings in [&[][..], &[("use_eager_rdma", "0")]] {
        let Pair { mut a, mut b, to_b, to_a } = Pair::on("shm", settings);
        let mut spare = Some(Buffer::from(vec![0; 64]));
        let allocations = steady_allocations(|| {
            a.progress();
            a.send(to_b, 1, &[1; 8]).unwrap();
            b.recv(Match::peer(to_a).tag(1), &mut [0; 8]).unwrap();

            let posted = b.start_recv(Match::any().tag(2), spare.take().unwrap());
            a.send_with(Envelope::new(to_b, 3).data(3), &[3; 64], None).unwrap();
            a.send(to_b, 2, &[2; 64]).unwrap();
            spare = b.wait(posted, None).unwrap().buffer;
            b.recv(Match::any().tag(3), &mut [0; 64]).unwrap();
        });
        assert_eq!(allocations, 0, "{settings:?}");
    }
}
