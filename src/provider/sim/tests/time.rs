use std::{
    os::fd::AsRawFd,
    sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst},
    thread,
    time::Instant,
};

use super::*;

struct Closure<F>(F);

impl<F: Fn(Time) -> Time + Send + Sync> Task for Closure<F> {
    fn run(&self, now: Time) -> Time {
        self.0(now)
    }
}

#[test]
fn a_wait_jumps_to_its_end_and_a_wake_ends_one_wait() {
    let (fabric, a, _b) = pair("", QpKind::Rc, retry(7, 7));
    let year = Duration::from_secs(365 * 86_400);
    a.waiter.wake();
    a.waiter.wait(year);
    assert_eq!(fabric.now(), Duration::ZERO);
    a.waiter.wait(year);
    assert_eq!(fabric.now(), year);
}

#[test]
fn a_round_of_polls_takes_one_step_however_many_queues_there_are() {
    let fabric = Fabric::new("").unwrap();
    let ends: Vec<_> = (0..50).map(|_| End::new(&fabric.device_name(), QpKind::Rc, 1)).collect();
    assert!((0..4).flat_map(|_| &ends).all(|end| end.poll().is_none()));
    assert_eq!(fabric.now(), Duration::from_micros(1));
}

#[test]
fn thousands_of_tasks_run_only_when_due_and_never_inside_each_other() {
    let fabric = Fabric::new("").unwrap();
    let (runs, inside) = (Arc::new(AtomicU32::new(0)), Arc::new(AtomicBool::new(false)));
    let spawn = |_| {
        let device = provider::open(&fabric.device_name()).unwrap();
        let (clock, cq) = (device.scheduler(), device.create_cq(1, None).unwrap());
        let (runs, inside) = (runs.clone(), inside.clone());
        let task = Closure(move |now| {
            assert!(!inside.swap(true, SeqCst));
            // SAFETY: the queue is alive, and this task alone polls it.
            unsafe { cq.poller().poll(&mut [Wc::default()]) };
            inside.store(false, SeqCst);
            runs.fetch_add(1, SeqCst);
            now + Duration::from_secs(1)
        });
        clock.spawn(clock.waiter(&[], &[]).unwrap(), Arc::new(task)).unwrap()
    };
    let tasks: Vec<_> = (0..4096).map(spawn).collect();
    fabric.advance(Duration::from_millis(2500));
    drop(tasks);
    fabric.advance(Duration::from_secs(10));
    assert_eq!(runs.load(SeqCst), 3 * 4096);
}

#[test]
fn a_task_answers_while_its_owner_makes_no_call() {
    let (_fabric, a, b) = pair("", QpKind::Rc, retry(7, 0));
    let (clock, waiter) = (b.device.scheduler(), b.waiter.clone());
    b.recv(0, 8);
    let echo = Closure(move |_| {
        while b.channel.next_event().is_some() {}
        b.cq.arm(false).unwrap();
        if b.poll().is_some_and(|completion| completion.opcode == wc_opcode::RECV) {
            b.send(0, 8);
        }
        NEVER
    });
    let _running = clock.spawn(waiter, Arc::new(echo)).unwrap();
    a.fill(0, b"ping-ing");
    a.recv(8, 8);
    a.send(0, 8);
    assert_eq!([a.next().opcode, a.next().opcode], [wc_opcode::SEND, wc_opcode::RECV]);
    assert_eq!(a.bytes(8, 8), b"ping-ing");
}

#[test]
fn a_waiting_thread_does_not_race_ahead_of_a_slow_one() {
    let started = Instant::now();
    let (fabric, a, b) = pair("", QpKind::Rc, retry(7, 7));
    thread::scope(|threads| {
        threads.spawn(|| a.recv(0, 8)).join().unwrap();
        threads.spawn(|| assert_eq!(a.next().status, status::SUCCESS));
        thread::sleep(Duration::from_millis(50));
        b.send(0, 8);
        assert_eq!(b.next().status, status::SUCCESS);
    });
    assert!(fabric.now() <= started.elapsed() + Duration::from_millis(1));
}

#[test]
fn a_descriptor_becomes_readable_with_no_call_on_the_fabric() {
    let (_fabric, a, b) = pair("delay=2ms", QpKind::Uc, Retry::default());
    let readable = |patience_ms| {
        let fd = b.channel.fd().unwrap().as_raw_fd();
        let mut entry = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
        // SAFETY: the pointer is to one local entry.
        unsafe { libc::poll(&mut entry, 1, patience_ms) == 1 }
    };
    b.recv(0, 8);
    b.cq.arm(false).unwrap();
    assert!(!readable(0));
    a.send(0, 8);
    assert!(readable(60_000));
    assert_eq!(b.channel.next_event(), Some(b.cq.id()));
    assert!(!readable(0));
}
