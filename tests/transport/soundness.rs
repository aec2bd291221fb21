//! Attempts to break the transport from safe code.

use std::{
    any::Any,
    mem,
    panic::{self, AssertUnwindSafe},
    slice,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use eagerlink::{
    Endpoint, Envelope, ErrorKind, Match, RemoteWindow, Request, SharedEndpoint, sim::Fabric,
};
use tracing::{Event, Metadata, Subscriber, span};

use crate::support::{
    MOMENT, Pair, Random, alone, eventually, open, pattern, role, this_test_again,
};

/// A pair whose receiver will read directly, slowly enough for a call to end in mid-transfer.
fn slow_pair() -> (Fabric, Pair) {
    let fabric = Fabric::new("rx_rate=1M").unwrap();
    let mut pair = Pair::on(&fabric.device_name(), &[("ack_timeout", "0")]);
    pair.transfer(0, 8);
    (fabric, pair)
}

#[test]
fn a_receive_that_times_out_in_mid_transfer_is_written_no_further() {
    let (fabric, mut pair) = slow_pair();
    pair.deliver(1, &vec![1; 4 << 20]);
    let mut buffer = vec![0; 4 << 20];
    let error = pair.b.recv_timeout(Match::any(), &mut buffer, MOMENT).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
    assert_eq!((buffer[0], buffer[buffer.len() - 1]), (1, 0), "it should have been under way");
    buffer.fill(0);
    fabric.advance(Duration::from_secs(10));
    assert!(buffer == vec![0; 4 << 20]);
}

#[test]
fn a_send_that_timed_out_is_never_read_from_the_reused_buffer() {
    let fabric = Fabric::new("").unwrap();
    for device in ["shm".to_owned(), fabric.device_name()] {
        let mut pair = Pair::on(&device, &[]);
        pair.transfer(0, 8);
        let mut buffer = pair.a.alloc(100_000).unwrap();
        let error =
            pair.a.send_with(Envelope::new(pair.to_b, 1), &buffer, Some(MOMENT)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        buffer.fill(0x55);
        let mut got = vec![0; 100_000];
        let error = pair.b.recv_timeout(Match::any(), &mut got, MOMENT).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        assert!(!got.contains(&0x55));
        pair.transfer(2, 100_000);
    }
}

/// Panics at the first event after it is armed. It is the only code of the caller's that runs
/// inside a blocking call.
struct Tripwire(&'static AtomicBool);

impl Subscriber for Tripwire {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }
    fn event(&self, _: &Event<'_>) {
        assert!(!self.0.swap(false, Ordering::SeqCst), "tripped");
    }
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

/// Runs `call` on `b` of a slow pair, and makes it unwind while its transfer is under way.
fn unwind(fabric: &Fabric, b: &mut Endpoint, call: impl FnOnce(&mut Endpoint)) {
    // Its connecting raises an event during the call.
    let mut newcomer = open(&fabric.device_name(), &[]);
    let to_b = newcomer.add_peer(&b.address()).unwrap();
    newcomer.start_send(Envelope::new(to_b, 2), vec![]);
    trip(|| call(b));
}

/// Runs `call`, which must unwind at its first event.
fn trip(call: impl FnOnce()) {
    static ARMED: AtomicBool = AtomicBool::new(true);
    tracing::subscriber::set_global_default(Tripwire(&ARMED)).unwrap();
    panic::catch_unwind(AssertUnwindSafe(call)).unwrap_err();
}

#[test]
fn a_receive_that_unwinds_as_it_starts_is_never_written() {
    alone(|| {
        let fabric = Fabric::new("").unwrap();
        let leaver = open(&fabric.device_name(), &[("max_connections", "0")]);
        let mut leaving = Pair::of(open(&fabric.device_name(), &[]), leaver);
        leaving.transfer(0, 8);
        let mut pair = Pair::of(open(&fabric.device_name(), &[]), leaving.a);
        pair.deliver(1, &vec![1; 100_000]);
        leaving.b.close(Duration::ZERO).unwrap();
        // This takes the news of that, which the next call then acts on first, and logs.
        pair.b.remove_peer(pair.to_b).unwrap_err();
        let mut buffer = vec![0; 100_000];
        trip(|| _ = pair.b.recv(Match::any(), &mut buffer));
        buffer.fill(0);
        let _ = pair.b.recv_timeout(Match::any().tag(3), &mut [], Duration::from_secs(10));
        assert!(buffer == vec![0; 100_000]);
    });
}

#[test]
fn a_receive_that_unwinds_in_mid_transfer_is_written_no_further() {
    alone(|| {
        let (fabric, mut pair) = slow_pair();
        pair.deliver(1, &vec![1; 4 << 20]);
        let mut buffer = vec![0; 4 << 20];
        unwind(&fabric, &mut pair.b, |b| _ = b.recv(Match::any().tag(1), &mut buffer));
        buffer.fill(0);
        let _ = pair.b.recv_timeout(Match::any().tag(3), &mut [], Duration::from_secs(10));
        assert!(buffer == vec![0; 4 << 20]);
    });
}

#[test]
fn a_get_that_unwinds_in_mid_transfer_is_written_no_further() {
    alone(|| {
        let (fabric, mut pair) = slow_pair();
        let mut window = pair.a.create_window(1 << 20).unwrap();
        window.write(0, &vec![1; 1 << 20]).unwrap();
        let remote = pair.b.remote_window(&window.key()).unwrap();
        let mut buffer = pair.b.alloc(1 << 20).unwrap();
        unwind(&fabric, &mut pair.b, |b| _ = b.get(&remote, 0, &mut buffer));
        buffer.fill(0);
        fabric.advance(Duration::from_secs(10));
        assert!(buffer[..] == vec![0; 1 << 20]);
    });
}

#[test]
fn a_send_that_unwinds_in_mid_transfer_is_read_no_further() {
    alone(|| {
        let (fabric, mut pair) = slow_pair();
        let recv = pair.a.start_recv(Match::any(), vec![0; 1 << 20]);
        let mut buffer = pair.b.alloc(1 << 20).unwrap();
        unwind(&fabric, &mut pair.b, |b| _ = b.send(pair.to_a, 1, &buffer));
        buffer.fill(0x55);
        let completion = pair.finish_on_a(recv);
        assert_eq!(completion.result.unwrap_err().kind(), ErrorKind::PeerFailed);
        assert!(!completion.buffer.unwrap().contains(&0x55));
    });
}

#[test]
#[allow(unsafe_code)]
fn forgotten_endpoints_keep_the_buffers_that_the_device_is_using() {
    const LEN: usize = 300_000;
    let (fabric, mut pair) = slow_pair();
    pair.deliver(1, &vec![1; LEN]);
    let mut buffer = vec![0; LEN];
    let start = buffer.as_mut_ptr();
    pair.b.start_recv(Match::any(), buffer);
    // SAFETY: that the bytes stay allocated is what is tested. The device writes them only inside
    // calls on this thread.
    let arrived =
        || unsafe { slice::from_raw_parts(start, LEN) }.iter().filter(|&&it| it == 1).count();
    let before = pair.until(|_| Some(arrived()).filter(|&bytes| bytes > 0));
    assert!(before < LEN, "it should be under way");

    mem::forget(pair);
    // If either buffer had been freed, one of these would take its place.
    let bait = vec![vec![0x55u8; LEN]; 8];
    fabric.advance(Duration::from_secs(10));
    assert!(bait.iter().all(|bytes| bytes.iter().all(|&byte| byte == 0x55)));
    assert_eq!(arrived(), LEN, "the device went on from the one buffer into the other");
}

#[test]
fn an_endpoint_dropped_in_mid_transfer_frees_nothing_that_is_still_written() {
    let (fabric, mut pair) = slow_pair();
    let send = pair.deliver(1, &vec![1; 4 << 20]);
    pair.b.start_recv(Match::any(), vec![0; 4 << 20]);
    drop(pair.b);
    let bait = vec![0u8; 4 << 20];
    fabric.advance(Duration::from_secs(10));
    assert!(!bait.contains(&1));
    pair.a.wait(send, None).unwrap().result.unwrap_err();
}

#[test]
fn buffers_and_windows_outlive_their_endpoint_and_serve_another() {
    Pair::each(&[("register_threshold", "never")], |mut pair| {
        let device = pair.a.devices().next().unwrap().name().to_owned();
        let mut maker = open(&device, &[]);
        let (mut buffer, mut window) =
            (maker.alloc(100_000).unwrap(), maker.create_window(8).unwrap());
        drop(maker);
        window.write(0, b"still up").unwrap();
        buffer.copy_from_slice(&pattern(1, 100_000));
        pair.a.start_send(Envelope::new(pair.to_b, 1), buffer);
        let recv = pair.b.start_recv(Match::any(), vec![0; 100_000]);
        assert!(pair.finish_on_b(recv).buffer.unwrap()[..] == pattern(1, 100_000));
        assert_eq!(pair.b.counters().zero_copy_receives, 0, "a key of another domain is of no use");
    });
}

#[test]
fn a_buffer_of_another_live_endpoint_is_sent_and_filled_under_none_of_its_keys() {
    Pair::each(&[("register_threshold", "never")], |mut pair| {
        let (mut from, into) = (pair.b.alloc(100_000).unwrap(), pair.a.alloc(100_000).unwrap());
        from.copy_from_slice(&pattern(1, 100_000));
        pair.a.start_send(Envelope::new(pair.to_b, 1), from);
        let recv = pair.b.start_recv(Match::any(), into);
        assert!(pair.finish_on_b(recv).buffer.unwrap()[..] == pattern(1, 100_000));
        assert_eq!(pair.b.counters().zero_copy_receives, 0);
    });
}

#[test]
fn endpoints_buffers_and_windows_are_dropped_or_forgotten_in_any_order() {
    for (seed, on_shm) in (0..48).zip([true, false, false].into_iter().cycle()) {
        println!("seed {seed}");
        let fabric = Fabric::new("rx_rate=100M").unwrap();
        let device = if on_shm { "shm".to_owned() } else { fabric.device_name() };
        let mut pair = Pair::on(&device, &[("linger", "0ms")]);
        let window = pair.b.create_window(8192).unwrap();
        let remote = pair.a.remote_window(&window.key()).unwrap();
        pair.a.put(&remote, 0, &[1; 8192]).unwrap();
        let (mut from, spare) = (pair.a.alloc(100_000).unwrap(), pair.a.alloc(4096).unwrap());
        from.fill(1);
        pair.a.start_send(Envelope::new(pair.to_b, 1), from);
        pair.until(|pair| pair.b.probe(Match::any()).unwrap());
        pair.b.start_recv(Match::any(), vec![0; 100_000]);

        let mut things: Vec<Box<dyn Any>> =
            vec![Box::new(pair.a), Box::new(pair.b), Box::new(window), Box::new(spare)];
        let (mut random, mut bait) = (Random(seed), Vec::new());
        while !things.is_empty() {
            let thing = things.swap_remove(random.below(things.len()));
            // A forgotten endpoint on `shm` would leave its threads to the other tests.
            if !on_shm && random.below(4) == 0 {
                mem::forget(thing)
            } else {
                drop(thing)
            }
            bait.push(vec![0u8; 100_000]);
        }
        fabric.advance(Duration::from_millis(100));
        assert!(bait.iter().all(|bytes| bytes[..] == [0; 100_000]));
    }
}

#[test]
fn ids_of_another_endpoint_are_refused() {
    let (mut pair, mut other) = (Pair::on("shm", &[]), Pair::on("shm", &[]));
    let [(claim, request, window), _] = [&mut other, &mut pair].map(|pair| {
        pair.deliver(1, b"x");
        let (claim, _) = pair.b.claim(Match::any()).unwrap().unwrap();
        (claim, pair.b.start_recv(Match::any(), vec![0; 8]), pair.a.create_window(8).unwrap())
    });
    let remote = other.b.remote_window(&window.key()).unwrap();
    assert!(!pair.b.cancel(request));
    let errors = [
        pair.b.test(request).unwrap_err(),
        pair.b.recv_claimed(claim, &mut [0]).unwrap_err(),
        pair.b.send(other.to_a, 1, b"x").unwrap_err(),
        pair.b.recv(Match::peer(other.to_a), &mut [0]).unwrap_err(),
        pair.b.put(&remote, 0, b"x").unwrap_err(),
        pair.b.remove_peer(other.to_a).unwrap_err(),
    ];
    assert!(errors.iter().all(|error| error.kind() == ErrorKind::InvalidInput), "{errors:?}");
}

#[test]
fn a_made_up_request_cannot_end_the_receive_that_another_thread_is_blocked_in() {
    let Pair { mut a, mut b, to_b, .. } = Pair::on("shm", &[]);
    let used = b.start_recv(Match::any(), vec![]);
    assert!(b.cancel(used) && b.test(used).unwrap().is_some());
    // The next operation has the same place and the next generation.
    let guess = Request::from_bits(used.to_bits() + (1 << 32));
    let b = SharedEndpoint::new(b);
    thread::scope(|scope| {
        let blocked = scope.spawn(|| b.recv(Match::any(), &mut [0; 8]));
        // Once the place is taken, a request gets another.
        eventually(|| {
            thread::yield_now();
            b.with(|b| {
                let probe = b.start_recv(Match::any().tag(9), vec![]);
                assert!(b.cancel(probe) && b.test(probe).unwrap().is_some());
                (probe.index() != guess.index()).then_some(probe)
            })
        });
        b.with(|b| {
            for later in 0..1 << 16 {
                let guess = Request::from_bits(guess.to_bits() + (later << 32));
                assert!(!b.cancel(guess));
            }
            assert!(b.take_any().is_none());
        });
        a.send(to_b, 1, b"x").unwrap();
        assert_eq!(blocked.join().unwrap().unwrap().tag, 1);
    });
}

#[test]
fn a_window_key_with_a_larger_length_reaches_nothing_beyond_the_window() {
    Pair::each(&[], |mut pair| {
        let window = pair.b.create_window(64).unwrap();
        let mut key = window.key();
        key[17] = 1;
        assert!(pair.a.remote_window(&key).unwrap_err().to_string().contains("damaged"));
        // With its checksum mended, only the owner's device can tell.
        key[56..].fill(0);
        let sum = key.as_chunks().0.iter().fold(0, |sum: u64, &word| {
            (sum ^ u64::from_le_bytes(word)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
        });
        key[56..].copy_from_slice(&sum.to_le_bytes());
        let remote = pair.a.remote_window(&key).unwrap();
        assert_eq!(remote.len(), 320);
        let outcome = pair.a.put(&remote, 0, &[1; 65]).and_then(|()| pair.a.flush(&remote));
        assert!(outcome.unwrap_err().to_string().contains("REM_ACCESS_ERR"));
        let mut bytes = [9; 64];
        window.read(0, &mut bytes).unwrap();
        assert_eq!(bytes, [0; 64]);
    });
}

#[test]
fn no_later_window_has_the_key_of_one_that_was_dropped() {
    let fabric = Fabric::new("").unwrap();
    let mut owner = open(&fabric.device_name(), &[]);
    let stale = owner.create_window(4096).unwrap().key();
    assert!((0..20_000).all(|_| owner.create_window(4096).unwrap().key() != stale));
}

#[test]
fn a_late_read_of_a_dropped_window_fails_and_sees_no_new_one() {
    Pair::each(&[], |mut pair| {
        let window = pair.b.create_window(4096).unwrap();
        let (remote, mut got) = (pair.a.remote_window(&window.key()).unwrap(), [0; 64]);
        pair.a.get(&remote, 0, &mut got).unwrap();
        drop(window);
        let mut successor = pair.b.create_window(4096).unwrap();
        successor.write(0, &[7; 64]).unwrap();
        assert_eq!(pair.a.get(&remote, 0, &mut got).unwrap_err().kind(), ErrorKind::InvalidInput);
        assert_eq!(got, [0; 64]);
        pair.transfer(1, 8);
    });
}

#[test]
fn late_writes_to_the_ring_of_a_removed_peer_reach_no_later_ring() {
    let fabric = Fabric::new("").unwrap();
    for device in ["shm".to_owned(), fabric.device_name()] {
        let Pair { a: mut late, mut b, to_b, to_a } = Pair::on(&device, &[]).warm();
        b.remove_peer(to_a).unwrap();
        let mut pair = Pair::of(open(&device, &[]), b).warm();
        // It has made no call since, so it still believes in its ring.
        (0..8).for_each(|_| _ = late.send(to_b, 666, b"late"));
        (0..100).for_each(|seed| pair.transfer(seed, 8));
        assert_eq!(pair.b.probe(Match::any()).unwrap(), None);
    }
}

#[test]
fn a_put_made_while_its_thread_unwinds_leaves_the_peer_alone() {
    struct PutsWhenDropped<'a>(&'a mut Endpoint, RemoteWindow);
    impl Drop for PutsWhenDropped<'_> {
        fn drop(&mut self) {
            self.0.put(&self.1, 0, &[1; 100_000]).unwrap();
        }
    }
    let mut pair = Pair::on("shm", &[]);
    let window = pair.b.create_window(100_000).unwrap();
    let remote = pair.a.remote_window(&window.key()).unwrap();
    let unwind = || {
        let _guard = PutsWhenDropped(&mut pair.a, remote);
        panic::resume_unwind(Box::new(()))
    };
    assert!(panic::catch_unwind(AssertUnwindSafe(unwind)).is_err());
    pair.transfer(1, 8);
}

#[test]
fn taking_a_shared_endpoint_from_under_a_blocked_thread_aborts() {
    if role().is_none() {
        let output = this_test_again("thief").output().unwrap();
        return assert!(
            String::from_utf8_lossy(&output.stderr).contains("replaced during a blocking call")
        );
    }
    let shared = SharedEndpoint::new(open("shm", &[]));
    thread::scope(|scope| {
        scope.spawn(|| shared.recv(Match::any(), &mut [0; 8]));
        eventually(|| {
            let other = open("shm", &[]);
            drop(shared.with(|endpoint| mem::replace(endpoint, other)));
            None::<()>
        });
    });
}

#[test]
fn handles_cross_threads() {
    fn sendable<T: Send>() {}
    fn shareable<T: Send + Sync>() {}
    sendable::<Endpoint>();
    shareable::<(SharedEndpoint, eagerlink::Buffer, eagerlink::Window, eagerlink::Completion)>();
}

#[test]
fn a_send_that_has_completed_is_never_read_from_the_reused_buffer() {
    const LEN: usize = 40_000;
    let mut pair = Pair::on("shm", &[]).warm();
    let mut buffer = pair.a.alloc(LEN).unwrap();
    // The first round has the buffer mapped, so that the second can read it at once.
    for round in 0..2 {
        buffer.copy_from_slice(&pattern(round, LEN));
        let send = pair.a.start_send(Envelope::new(pair.to_b, 1), buffer);
        eventually(|| pair.b.probe(Match::any()).unwrap());
        let early = (round == 1).then(|| pair.a.wait(send, Some(MOMENT)).ok()).flatten();
        let reused = early.and_then(|it| it.buffer).map(|mut buffer| {
            buffer.fill(0x55);
            buffer
        });
        let recv = pair.b.start_recv(Match::any(), vec![0; LEN]);
        assert!(pair.finish_on_b(recv).buffer.unwrap()[..] == pattern(round, LEN));
        buffer = reused.unwrap_or_else(|| pair.finish_on_a(send).buffer.unwrap());
        std::thread::sleep(MOMENT);
    }
}

#[test]
fn a_send_to_a_removed_peer_is_never_read_from_the_reused_buffer() {
    const LEN: usize = 400_000;
    let mut pair = Pair::on("shm", &[("linger", "1ms")]);
    let mut buffer = pair.a.alloc(LEN).unwrap();
    let send = pair.a.start_send(Envelope::new(pair.to_b, 1), buffer);
    pair.b.start_recv(Match::any(), vec![0; LEN]);
    buffer = pair.finish_on_a(send).buffer.unwrap();

    let send = pair.a.start_send(Envelope::new(pair.to_b, 2), buffer);
    eventually(|| pair.b.probe(Match::any()).unwrap());
    let _ = pair.a.remove_peer(pair.to_b);
    let mut reused = pair.a.wait(send, None).unwrap().buffer.unwrap();
    reused.fill(0x55);
    let recv = pair.b.start_recv(Match::any(), vec![0; LEN]);
    pair.finish_on_b(recv).result.unwrap_err();
}
