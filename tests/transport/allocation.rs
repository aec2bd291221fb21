//! The small-message path allocates nothing, and what a flood takes is bounded and comes back.
#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use eagerlink::{Buffer, Envelope, Match};

use crate::support::{Pair, alone};

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

/// The bytes that all threads hold.
static HEAP: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: it hands every call to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        HEAP.fetch_add(layout.size(), Relaxed);
        // SAFETY: the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        HEAP.fetch_add(layout.size(), Relaxed);
        // SAFETY: the same contract.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        HEAP.fetch_sub(layout.size(), Relaxed);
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

#[test]
fn a_flood_of_tiny_messages_takes_at_most_twice_the_cap_and_all_comes_back() {
    const CAP: usize = 8 << 20;
    const SENDS: usize = 200_000;
    alone(|| {
        let mut pair = Pair::on("shm", &[("max_unexpected", "8M")]).warm();
        let (idle, envelope) = (HEAP.load(Relaxed), Envelope::new(pair.to_b, 1));
        (0..SENDS).for_each(|_| _ = pair.a.start_send(envelope, vec![1]));
        let queued = HEAP.load(Relaxed);
        pair.until(|pair| pair.a.holds_back_for(pair.to_b).then_some(()));
        let grown = HEAP.load(Relaxed) - queued;
        assert!(grown <= 2 * CAP, "the receiver grew by {grown} bytes");

        for _ in 0..SENDS {
            let recv = pair.b.start_recv(Match::any(), vec![0]);
            pair.finish_on_b(recv).result.unwrap();
        }
        (0..SENDS).for_each(|_| _ = pair.a.wait_any(None).unwrap().result.unwrap());
        pair.until(|_| (HEAP.load(Relaxed) < idle + (4 << 20)).then_some(()));
    });
}
