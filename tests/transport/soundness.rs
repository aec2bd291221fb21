//! Attempts to break the transport from safe code.

use std::{
    mem,
    panic::{self, AssertUnwindSafe},
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use eagerlink::{Endpoint, Envelope, ErrorKind, Match, SharedEndpoint, sim::Fabric};
use tracing::{Event, Metadata, Subscriber, span};

use crate::support::{MOMENT, Pair, alone, open, pattern, role, this_test_again};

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
        assert_eq!(pair.b.recv(Match::any(), &mut got).unwrap_err().kind(), ErrorKind::PeerFailed);
        assert!(!got.contains(&0x55));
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

#[test]
fn a_receive_that_unwinds_in_mid_transfer_is_written_no_further() {
    static ARMED: AtomicBool = AtomicBool::new(false);
    alone(|| {
        tracing::subscriber::set_global_default(Tripwire(&ARMED)).unwrap();
        let (fabric, mut pair) = slow_pair();
        pair.deliver(1, &vec![1; 4 << 20]);
        // Its connecting raises an event during the receive.
        let mut newcomer = open(&fabric.device_name(), &[]);
        let to_b = newcomer.add_peer(&pair.b.address()).unwrap();
        newcomer.start_send(Envelope::new(to_b, 2), vec![]);
        let mut buffer = vec![0; 4 << 20];
        ARMED.store(true, Ordering::SeqCst);
        panic::catch_unwind(AssertUnwindSafe(|| pair.b.recv(Match::any().tag(1), &mut buffer)))
            .unwrap_err();
        buffer.fill(0);
        let _ = pair.b.recv_timeout(Match::any().tag(3), &mut [], Duration::from_secs(10));
        assert!(buffer == vec![0; 4 << 20]);
    });
}

#[test]
fn a_forgotten_endpoint_keeps_the_buffers_that_the_device_is_using() {
    let (fabric, mut pair) = slow_pair();
    let send = pair.deliver(1, &vec![1; 300_000]);
    pair.b.start_recv(Match::any(), vec![0; 300_000]);
    mem::forget(pair.b);
    let bait = vec![vec![0u8; 300_000]; 8];
    fabric.advance(Duration::from_secs(10));
    assert!(bait.iter().all(|bytes| !bytes.contains(&1)));
    assert!(pair.a.test(send).unwrap().is_none());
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
    Pair::each(&[], |mut pair| {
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
#[allow(unsafe_code)]
fn a_forked_child_that_drops_an_endpoint_leaves_the_parents_alone() {
    alone(|| {
        let mut pair = Pair::on("shm", &[]).warm();
        let (buffer, window) = (pair.a.alloc(100_000).unwrap(), pair.b.create_window(8).unwrap());
        // SAFETY: the child only drops and exits, and the parent reaps it.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                drop((pair, buffer, window));
                libc::_exit(0);
            }
            let mut status = 1;
            assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
        }
        pair.transfer(1, 8);
        pair.a.start_send(Envelope::new(pair.to_b, 2), buffer);
        assert_eq!(pair.b.recv(Match::any(), &mut vec![0; 100_000]).unwrap().tag, 2);
        let remote = pair.a.remote_window(&window.key()).unwrap();
        assert_eq!(pair.a.fetch_add(&remote, 0, 1).unwrap(), 0);
    });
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
    std::thread::scope(|scope| {
        scope.spawn(|| shared.recv(Match::any(), &mut [0; 8]));
        crate::support::eventually(|| {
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
