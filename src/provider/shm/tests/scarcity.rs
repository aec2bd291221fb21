//! Running short of descriptors and of socket buffers.

use std::{
    env,
    fs::File,
    os::fd::{AsFd, AsRawFd},
    process::Command,
    thread,
    time::Duration,
};

use super::rig::*;
use crate::{ErrorKind, provider::Context};

#[test]
fn no_wake_is_lost_when_many_sleepers_have_not_read_theirs() {
    let a = End::new();
    let (waker, least) = (a.device.hub.waker.as_fd().as_raw_fd(), 0i32);
    // SAFETY: the pointer and the length are those of a local.
    unsafe {
        libc::setsockopt(waker, libc::SOL_SOCKET, libc::SO_SNDBUF, (&raw const least).cast(), 4)
    };
    let sleepers: Vec<_> = (0..12).map(|_| End::new()).collect();
    for b in &sleepers {
        let ((qp, peer), mut buffer) = (pair(&a, b, None), [0; 1]);
        receive(peer.recv_poster(), 1, &mut buffer[..]);
        b.cq.arm(false).unwrap();
        send(&qp, 1, b"x");
        assert!(is_readable(b.channel.fd().unwrap()));
    }
}

fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a local.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

#[test]
fn running_out_of_descriptors_is_recoverable_and_does_not_spin() {
    // The limit is the whole process's, so the test runs itself again, alone.
    const ALONE: &str = "SHM_TEST_ALONE";
    if env::var_os(ALONE).is_none() {
        let mut command = Command::new(env::current_exe().unwrap());
        let output =
            command.arg("running_out_of_descriptors_is_rec").env(ALONE, "1").output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        return assert!(report.contains("1 passed"), "{report}");
    }
    let (a, b) = (End::new(), End::new());
    // SAFETY: the pointer is to a temporary that outlives the call.
    unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: 64, rlim_max: 64 }) };
    let mut hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    let refusal = a.domain.clone().create_ah(&b.path()).err().unwrap();
    assert_eq!(refusal.kind(), ErrorKind::Exhausted);
    assert_eq!(a.device.clone().create_channel().err().unwrap().kind(), ErrorKind::Exhausted);

    // Enough to connect, but not to accept.
    hoard.pop();
    thread::scope(|scope| {
        let connecting = scope.spawn(|| a.domain.clone().create_ah(&b.path()).is_ok());
        let before = cpu_time();
        thread::sleep(Duration::from_millis(300));
        assert!(cpu_time() - before < Duration::from_millis(60));
        hoard.clear();
        assert!(connecting.join().unwrap());
    });
}
