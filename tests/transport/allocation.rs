//! The small-message path allocates nothing, and what a flood takes is bounded and comes back.
#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use eagerlink::{Buffer, Endpoint, Envelope, Event, Match};

use crate::support::{PATIENCE, Pair, alone, assert_exhausted, config, eventually, open, pattern};

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
    /// The fewest plain bytes that this thread is refused.
    static REFUSED: Cell<usize> = const { Cell::new(usize::MAX) };
}

/// The bytes that all threads hold.
static HEAP: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: it hands every call to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() >= REFUSED.get() && layout.align() == 1 {
            return std::ptr::null_mut();
        }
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
        let pair = Pair::on("shm", settings);
        let Pair { mut a, mut b, to_b, to_a } =
            if settings.is_empty() { pair.warm() } else { pair };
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

#[test]
fn a_message_that_there_is_no_memory_to_keep_waits_and_fails_no_peer() {
    for len in [8000, 20_000] {
        Pair::each(&[], |mut pair| {
            pair.transfer(0, 8);
            let send = pair.a.start_send(Envelope::new(pair.to_b, 1), pattern(1, len));
            pair.a.start_send(Envelope::new(pair.to_b, 2), vec![]);
            let behind = pair.b.start_recv(Match::peer(pair.to_a).tag(2), vec![]);
            let got = vec![0; len];
            // Over UD a packet is put together first.
            let is_connection = pair.b.peer_info(pair.to_a).unwrap().retry.is_some();
            REFUSED.set(if is_connection { len } else { 17_000 });
            let outcome = pair.finish_on_b(behind).result;
            let recv = pair.b.start_recv(Match::any(), got);
            assert!(
                pair.finish_on_b(recv).buffer.unwrap()[..]
                    == *pair.finish_on_a(send).buffer.unwrap()
            );
            let was_short = REFUSED.replace(usize::MAX) <= len;
            assert_eq!(outcome.is_err(), was_short);
            outcome.err().into_iter().for_each(|error| assert_exhausted(error, "keep a message"));
            pair.transfer(3, len);
        });
    }
}

#[test]
fn a_server_keeps_under_256_bytes_for_each_client_that_has_closed() {
    const CLIENTS: usize = 1000;
    alone(|| {
        let mut server = Endpoint::open(config("shm", &[]).peer_events(true)).unwrap();
        let [before, after] = [200, CLIENTS].map(|count| {
            for _ in 0..count {
                let mut client = open("shm", &[]);
                let peer = client.add_peer(&server.address()).unwrap();
                client.start_send(Envelope::new(peer, 1), vec![]);
                let recv = server.start_recv(Match::any(), vec![]);
                eventually(|| {
                    client.progress();
                    server.test(recv).unwrap()
                });
                client.close(PATIENCE).unwrap();
                eventually(|| {
                    server.progress();
                    server.next_event().unwrap().filter(|it| matches!(it, Event::Closed(_)))
                });
            }
            HEAP.load(Relaxed)
        });
        let each = (after - before) / CLIENTS;
        // The rest is for the allocator.
        assert!(each < 200, "{each} bytes for each");
    });
}
