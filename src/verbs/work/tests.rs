//! Posts that the driver refuses, which no device does on request.
#![allow(unsafe_code)]

use std::{
    cell::{Cell, RefCell},
    ffi::{c_int, c_void},
    ptr,
};

use super::{
    Batch, Limits, Position, Request, Ring, SendQueue,
    ring::{Slot, Tag},
};
use crate::verbs::{
    BufferPool, Device, Rc, RemoteMemory,
    raw::{SendPoster, SendWr},
};

thread_local! {
    /// How many more requests the driver takes.
    static ROOM: Cell<u32> = const { Cell::new(0) };
    static TAKEN: RefCell<Vec<u64>> = const { RefCell::new(Vec::new()) };
}

unsafe extern "C" fn driver(
    _: *mut c_void,
    mut chain: *mut SendWr,
    bad: *mut *mut SendWr,
) -> c_int {
    // SAFETY: the send queue passes a valid chain, and a place for the refused request.
    unsafe {
        while let Some(request) = chain.as_ref() {
            let Some(room) = ROOM.get().checked_sub(1) else {
                *bad = chain;
                return libc::ENOMEM;
            };
            ROOM.set(room);
            TAKEN.with_borrow_mut(|taken| taken.push(request.wr_id));
            chain = request.next;
        }
    }
    0
}

fn queue_and_pool() -> (SendQueue, BufferPool) {
    let device = Device::open("sim").unwrap();
    let limits = Limits { message: 64, reads: true, ..Limits::of(&device, 1, "send_segments") };
    let start = Position::start_of(Ring::new(1, 16, 1, None));
    let mut queue = SendQueue::closed(start, limits, device.domain().clone());
    // SAFETY: the driver touches no buffer, and nothing polls.
    unsafe { queue.open(SendPoster { post: driver, queue: ptr::null_mut() }) };
    (queue, device.buffer_pool(8, 8).unwrap())
}

/// For each request that the driver took, the unsignalled ones that its completion would free.
fn runs(queue: &SendQueue) -> Vec<u32> {
    let taken = TAKEN.take();
    // SAFETY: the queue holds all that it took.
    assert_eq!(unsafe { queue.position.slot().before(taken.len() as u32) }.wr_id(), taken[0]);
    assert_eq!(queue.position.slot().tag(), Tag::FREE);
    // SAFETY: `queue` keeps the ring alive.
    taken.into_iter().map(|wr_id| unsafe { Slot::of(wr_id) }.tag().run()).collect()
}

#[test]
fn a_refused_post_returns_its_buffer_and_leaves_no_trace() {
    let (mut queue, pool) = queue_and_pool();
    ROOM.set(1);
    queue.post(Request::send(()).unsignalled()).unwrap();
    let refused = queue.post(Request::send(pool.take().unwrap()).unsignalled()).unwrap_err();
    assert!(!refused.is_full() && refused.into_buffer().is_some());
    ROOM.set(1);
    queue.post(Request::send(())).unwrap();
    assert_eq!(runs(&queue), [0, 1]);
}

#[test]
fn the_buffer_of_a_refused_read_is_as_long_as_before() {
    let (mut queue, pool) = queue_and_pool();
    // The first request of a queue takes another path than the rest.
    for _ in 0..2 {
        let mut buffer = pool.take().unwrap();
        buffer.set_len(3).unwrap();
        let refused = queue.post(Request::read(buffer, RemoteMemory::new(64, 7, 1))).unwrap_err();
        let buffer = refused.into_buffer().unwrap();
        assert_eq!((buffer.len(), buffer.used().length), (3, 3));
        ROOM.set(1);
        queue.post(Request::send(())).unwrap();
    }
    assert_eq!(runs(&queue), [0, 0]);
}

#[test]
fn the_queue_signals_of_its_own_accord_only_after_half_its_depth_without() {
    let (mut queue, _) = queue_and_pool();
    ROOM.set(16);
    for nth in 0..15 {
        let request = Request::send(());
        queue.post(if nth == 4 { request } else { request.unsignalled() }).unwrap();
    }
    assert_eq!(runs(&queue), [0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 5, 6, 7, 0, 1]);
}

#[test]
fn a_batch_refused_half_way_returns_the_buffers_of_the_rest() {
    let (mut queue, pool) = queue_and_pool();
    ROOM.set(2);
    let mut batch = Batch::<Rc>::new(&mut queue);
    for len in 1..=5 {
        let mut buffer = pool.take().unwrap();
        buffer.set_len(len).unwrap();
        batch.post(Request::send(buffer).unsignalled()).unwrap();
    }
    let returned = batch.submit().unwrap_err().into_buffers();
    assert_eq!(Vec::from_iter(returned.map(|buffer| buffer.len())), [3, 4, 5]);

    ROOM.set(8);
    queue.post(Request::send(())).unwrap();
    assert_eq!(runs(&queue), [0, 1, 2]);
    assert_eq!(pool.available(), 6);
    drop(queue);
    assert_eq!(pool.available(), 8);
}
