//! Attempts to make safe code reach memory that a device is using, or the reverse.

use std::{
    any::Any,
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use eagerlink::{
    ErrorKind::{Exhausted, InvalidInput, TimedOut},
    verbs::{Inline, QueuePair, Rc, RemoteAccess, Request, Status, Ud},
};

use super::{
    errors::assert_write_is_refused,
    one_sided::contents,
    rig::{A_WHILE, DEADLINE, End, Pair, Rig, assert_fails, filled, pattern, until},
};

/// Bytes that say when they are freed.
pub struct Watched(Vec<u8>, Arc<AtomicBool>);

impl Watched {
    pub fn new() -> (Self, impl Fn() -> bool) {
        let freed = Arc::new(AtomicBool::new(false));
        (Self(vec![0; 64], freed.clone()), move || freed.load(SeqCst))
    }
}

impl AsMut<[u8]> for Watched {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.1.store(true, SeqCst);
    }
}

pub fn every_drop_order_with_work_in_flight_frees_all_and_no_sooner(rig: &Rig) {
    const OBJECTS: usize = 5;
    let (bytes, orders) = (pattern(0, 9000), (1..=OBJECTS).product::<usize>());
    for order in 0..orders {
        let Pair { mut a, mut b } = rig.pair::<Rc>();
        let memory = rig.b.expose(9000, RemoteAccess::READ | RemoteAccess::WRITE).unwrap();
        let pool = rig.a.buffer_pool(3, 9000).unwrap();
        let (watched, is_freed) = Watched::new();
        a.qp.receive(0, rig.a.memory().register(watched).unwrap()).unwrap();
        let mut source = pool.take().unwrap();
        source.extend_from_slice(&bytes).unwrap();
        a.qp.post(Request::write(source, memory.remote()).unsignalled()).unwrap();
        a.qp.post(Request::read(pool.take().unwrap(), memory.remote())).unwrap();
        a.qp.post(Request::send(pool.take().unwrap())).unwrap();
        b.qp.post(Request::send(Inline(b"last words"))).unwrap();

        let mut objects: Vec<Box<dyn Any>> =
            vec![Box::new(a.qp), Box::new(a.cq), Box::new(pool), Box::new(memory), Box::new(b)];
        let (mut choice, mut queue_pair_lives) = (order, true);
        while !objects.is_empty() {
            assert!(!(queue_pair_lives && is_freed()), "order {order}");
            let index = choice % objects.len();
            choice /= objects.len();
            queue_pair_lives &= index != 0;
            drop(objects.remove(index));
            rig.a.sleep(Duration::from_micros(1));
        }
        assert!(is_freed(), "order {order}");
    }
}

pub fn objects_outlive_the_device_handles_that_made_them(rig: &Rig) {
    let rig = rig.reopen();
    let mut pair = rig.pair::<Rc>();
    let (from, into) =
        (filled(&rig.a, b"orphan"), rig.b.buffer_pool(1, 8).unwrap().take().unwrap());
    drop(rig);
    pair.b.qp.receive(0, into).unwrap();
    pair.a.qp.post(Request::send(from)).unwrap();
    let received = pair.success_at_b().into_buffer().unwrap();
    drop(pair);
    assert_eq!(&received[..], b"orphan");
}

pub fn a_queue_pair_that_never_connected_gives_everything_back(rig: &Rig) {
    let mut cq = rig.a.completion_queue(128).unwrap();
    for _ in 0..3 {
        let mut qp = rig.a.queue_pair::<Rc>().build(&cq).unwrap();
        let number = qp.number();
        (0..40).for_each(|id| qp.receive(id, ()).unwrap());
        drop(qp);
        assert_fails(rig.a.queue_pair::<Rc>().build(&cq), Exhausted, &["poll it"]);
        let flushed = std::iter::from_fn(|| cq.poll().unwrap());
        let flushed = flushed.map(|it| (it.id(), it.status(), it.qp_number()));
        assert!(flushed.eq((0..40).map(|id| (id, Status::Flushed, number))));
    }
}

pub fn stale_completions_never_name_a_new_request(rig: &Rig) {
    for destroy in [false, true] {
        let mut pair = rig.pair::<Rc>();
        for id in 0..3 {
            pair.b.qp.receive(id, filled(&rig.b, b"old")).unwrap();
        }
        pair.a.qp.post(Request::send(Inline(b"old"))).unwrap();
        pair.a.cq.wait(DEADLINE).unwrap().result().unwrap();

        // One completion now waits unpolled at `b`, which starts again on the same queue.
        let b = match destroy {
            false => pair.b.then(|qp| qp.reset().unwrap()),
            true => {
                drop(pair.b.qp);
                End::on(pair.b.cq, rig.b.queue_pair())
            }
        };
        let mut pair = Pair::connect(pair.a.then(|qp| qp.reset().unwrap()), b);
        pair.b.qp.receive(10, rig.b.buffer(8).unwrap()).unwrap();
        assert_eq!([(); 3].map(|()| pair.next_at_b().id()), [0, 1, 2]);
        pair.assert_quiet(A_WHILE);
        pair.a.qp.post(Request::send(Inline(b"new"))).unwrap();
        let received = pair.success_at_b();
        assert_eq!((received.id(), &received.buffer().unwrap()[..]), (10, &b"new"[..]));
    }
}

pub fn a_timeout_leaves_the_buffer_with_the_queue(rig: &Rig) {
    let mut pair = rig.pair::<Rc>();
    let pool = rig.b.buffer_pool(1, 8).unwrap();
    pair.b.qp.receive(0, pool.take().unwrap()).unwrap();
    assert_fails(pair.b.cq.wait(A_WHILE), TimedOut, &["30ms"]);
    assert!(pool.take().is_none());
    pair.a.qp.post(Request::send(Inline(b"late"))).unwrap();
    assert_eq!(pair.received(), b"late");
    assert_eq!(pool.available(), 1);
}

pub fn a_forgotten_batch_posts_nothing(rig: &Rig) {
    let mut pair = rig.pair_with::<Rc>(|qp| qp.send_depth(2));
    let doomed = b"dangling".to_vec();
    let mut batch = pair.a.qp.batch();
    batch.post(Request::send(Inline(&doomed)).unsignalled()).unwrap();
    batch.post(Request::send(Inline(&doomed))).unwrap();
    mem::forget(batch);
    drop(doomed);
    (0..2).for_each(|_| pair.b.qp.receive(0, rig.b.buffer(8).unwrap()).unwrap());
    pair.a.qp.post(Request::send(Inline(b"alone")).id(5)).unwrap();
    assert_eq!((pair.received(), pair.success_at_a().id()), (b"alone".to_vec(), 5));
    pair.assert_quiet(A_WHILE);
}

pub fn a_panic_in_a_batch_posts_what_it_held(rig: &Rig) {
    let mut pair = rig.pair::<Rc>();
    pair.b.qp.receive(0, rig.b.buffer(8).unwrap()).unwrap();
    let unwound = catch_unwind(AssertUnwindSafe(|| {
        let bytes = b"unwound".to_vec();
        let mut batch = pair.a.qp.batch();
        batch.post(Request::send(Inline(&bytes))).unwrap();
        std::panic::resume_unwind(Box::new(()));
    }));
    if let Err(another) = unwound.unwrap_err().downcast::<()>() {
        std::panic::resume_unwind(another);
    }
    assert_eq!(pair.received(), b"unwound");
}

pub fn objects_of_another_domain_or_device_are_refused(rig: &Rig) {
    let mut pair = rig.pair::<Rc>();
    for other in [rig.a.with_new_domain().unwrap(), rig.b.clone()] {
        let sent = pair.a.qp.post(Request::send(filled(&other, b"foreign")));
        assert_fails(sent, InvalidInput, &["protection domain"]);
        let refused = pair.a.qp.receive(0, filled(&other, b"foreign").slice(0..1)).unwrap_err();
        assert_eq!(&refused.into_buffer().unwrap()[..], b"foreign");

        let theirs = End::<Ud, _>::new(&other, |qp| qp);
        let destination = theirs.qp.destination(&theirs.qp.address()).unwrap();
        let mut ours = End::<Ud, _>::new(&rig.a, |qp| qp).then(|qp| qp.activate().unwrap());
        assert_fails(
            ours.qp.post(Request::send_to((), &destination)),
            InvalidInput,
            &["destination"],
        );
        if let Ok(shared) = other.shared_receive_queue::<Rc>(1, 1) {
            let built = rig.a.queue_pair().shared_receives(&shared).build(&pair.a.cq);
            assert_fails(built, InvalidInput, &["protection domain"]);
        }
    }
    assert_fails(rig.a.queue_pair::<Rc>().build(&pair.b.cq), InvalidInput, &["another device"]);
}

pub fn a_destination_that_outlives_its_domain_is_refused_by_the_next(rig: &Rig) {
    let mut stale = Vec::new();
    // The allocator is likely to give each domain the address of an earlier one.
    for _ in 0..6 {
        let device = rig.a.with_new_domain().unwrap();
        let mut end = End::<Ud, _>::new(&device, |qp| qp).then(|qp| qp.activate().unwrap());
        for destination in &stale {
            let posted = end.qp.post(Request::send_to((), destination));
            assert_fails(posted, InvalidInput, &["destination"]);
        }
        stale.push(end.qp.destination(&end.qp.address()).unwrap());
    }
}

pub fn a_peer_cannot_reach_another_domains_memory(rig: &Rig) {
    let memory = rig.b.with_new_domain().unwrap().expose(8, RemoteAccess::WRITE).unwrap();
    assert_write_is_refused(&mut rig.pair(), memory.remote());
    assert_eq!(contents(&memory), [0; 8]);
}

pub fn a_peer_cannot_write_a_buffer_that_it_may_read(rig: &Rig) {
    let mut buffer = rig.b.memory().remote_read().buffer(8).unwrap();
    buffer.extend_from_slice(b"constant").unwrap();
    let view = &buffer[..];
    assert_write_is_refused(&mut rig.pair(), buffer.remote().unwrap());
    assert_eq!(view, b"constant");
    assert_eq!(rig.b.buffer(8).unwrap().remote(), None);
}

pub fn a_late_write_finds_its_key_dead(rig: &Rig) {
    let mut pair = rig.pair::<Rc>();
    let memory = rig.b.expose(8, RemoteAccess::WRITE).unwrap();
    let remote = memory.remote();
    pair.a.qp.post(Request::write(Inline(b"in time"), remote)).unwrap();
    drop(pair.success_at_a());
    drop(memory);
    // This is likely to get the same address.
    let successor = rig.b.expose(8, RemoteAccess::WRITE).unwrap();
    assert_write_is_refused(&mut pair, remote);
    assert_eq!(contents(&successor), [0; 8]);
}

pub fn a_late_write_misses_memory_that_was_given_back(rig: &Rig) {
    let memory = rig.b.memory().expose_owned(vec![0_u8; 8], RemoteAccess::WRITE).unwrap();
    let remote = memory.remote();
    let bytes: Vec<u8> = memory.into_owner().unwrap();
    assert_write_is_refused(&mut rig.pair(), remote);
    assert_eq!(bytes, [0; 8]);
}

pub fn a_late_read_finds_its_key_dead(rig: &Rig) {
    let mut pair = rig.pair::<Rc>();
    let mut source = rig.b.memory().remote_read().buffer(8).unwrap();
    source.extend_from_slice(b"secret").unwrap();
    let remote = source.remote().unwrap();
    pair.a.qp.post(Request::read(rig.a.buffer(8).unwrap(), remote)).unwrap();
    assert_eq!(&pair.success_at_a().buffer().unwrap()[..], b"secret");
    drop(source);
    pair.a.qp.post(Request::read(rig.a.buffer(8).unwrap(), remote)).unwrap();
    assert_eq!(pair.next_at_a().status(), Status::RemoteAccess);
}

pub fn a_buffer_that_was_flushed_in_mid_transfer_is_never_written_again(rig: &Rig) {
    const LEN: usize = 400_000;
    type Stop = fn(QueuePair<Rc>) -> Box<dyn Any>;
    let stops: [Stop; 3] = [
        |_| Box::new(()),
        |qp| Box::new(qp.reset().unwrap()),
        |mut qp| Box::new(qp.fail().map(|()| qp).unwrap()),
    ];
    for stop in stops {
        let Pair { mut a, mut b } = rig.pair::<Rc>();
        let mut source = rig.a.memory().remote_read().buffer(LEN).unwrap();
        source.extend_from_slice(&pattern(0, LEN)).unwrap();
        b.qp.receive(0, rig.b.buffer(LEN).unwrap()).unwrap();
        b.qp.post(Request::read(rig.b.buffer(LEN).unwrap(), source.remote().unwrap())).unwrap();
        a.qp.post(Request::send(filled(&rig.a, &source))).unwrap();
        rig.a.sleep(Duration::from_micros(10));
        let _stopped = stop(b.qp);

        let regained = [(); 2].map(|()| {
            let mut buffer = b.cq.wait(DEADLINE).unwrap().into_buffer().unwrap();
            buffer.set_len(LEN).unwrap();
            buffer.fill(0);
            buffer
        });
        let end = rig.a.now() + A_WHILE;
        until(&rig.a, || {
            drop((a.cq.poll().unwrap(), b.cq.poll().unwrap()));
            (rig.a.now() >= end).then_some(())
        });
        assert!(regained.iter().all(|buffer| buffer[..] == vec![0; LEN]));
    }
}

pub fn queue_pairs_dropped_while_another_thread_polls_end_each_request_once(rig: &Rig) {
    const ROUNDS: u64 = 20;
    const REQUESTS: u64 = 8;
    let mut cq = rig.a.completion_queue((ROUNDS * REQUESTS) as u32).unwrap();
    let pool = rig.a.buffer_pool((ROUNDS * REQUESTS) as usize, 8).unwrap();
    let depth = REQUESTS as u32 / 2;
    let build = || rig.a.queue_pair::<Rc>().send_depth(depth).receive_depth(depth).build(&cq);
    let queue_pairs: Vec<_> = (0..ROUNDS).map(|_| build().unwrap()).collect();
    let mut ended: Vec<u64> = thread::scope(|scope| {
        // The deadline is long because a simulated clock runs ahead of the other thread.
        let poller = scope.spawn(|| {
            (0..ROUNDS * REQUESTS).map(|_| cq.wait(DEADLINE * 1000).unwrap().id()).collect()
        });
        for (qp, round) in queue_pairs.into_iter().zip(0..) {
            let address = qp.address();
            let mut qp = qp.connect(&address).unwrap();
            for id in (round * REQUESTS..(round + 1) * REQUESTS).step_by(2) {
                qp.receive(id, pool.take().unwrap()).unwrap();
                let send = Request::send(pool.take().unwrap()).id(id + 1);
                qp.post(if id % 4 == 0 { send.unsignalled() } else { send }).unwrap();
            }
        }
        poller.join().unwrap()
    });
    ended.sort();
    assert!(ended.into_iter().eq(0..ROUNDS * REQUESTS));
    assert!(cq.poll().unwrap().is_none());
    assert_eq!(pool.available() as u64, ROUNDS * REQUESTS);
}

pub fn memory_of_the_devices_own_has_its_pages_to_itself(rig: &Rig) {
    let buffers = [(); 3].map(|()| rig.a.buffer(1).unwrap());
    assert!(buffers.iter().all(|buffer| buffer.as_ptr().addr().is_multiple_of(4096)));
}

/// Forks a child that writes to `bytes`, and returns whether it survived.
#[allow(unsafe_code)]
pub fn child_can_write(bytes: &mut [u8]) -> bool {
    // SAFETY: the child only writes to its own memory and exits; `status` is a valid place.
    let status = unsafe {
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            bytes.fill(2);
            libc::_exit(bytes[0].into());
        }
        libc::waitpid(child, &mut status, 0);
        status
    };
    libc::WIFEXITED(status) && libc::WEXITSTATUS(status) == 2
}

pub fn a_forked_child_does_not_disturb_posted_buffers(rig: &Rig) {
    let mut pair = rig.pair::<Rc>();
    let (mut kept, mut heap) = (filled(&rig.a, b"parent"), vec![1_u8; 64]);
    pair.b.qp.receive(0, rig.b.buffer(8).unwrap()).unwrap();
    assert!(child_can_write(&mut heap));
    // Were the page now a private copy, the device would still send the old one.
    kept[0] = b'P';
    pair.a.qp.post(Request::send(kept)).unwrap();
    assert_eq!(pair.received(), b"Parent");
}
