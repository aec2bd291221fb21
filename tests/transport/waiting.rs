//! Sleeping, event loops and threads.

use std::{fs, os::fd::AsRawFd, sync::mpsc, thread, time::Duration};

use eagerlink::{Endpoint, Envelope, Listener, Match, Path, SharedEndpoint};

use crate::support::{MOMENT, PATIENCE, Pair, config, eventually, open, pattern};

#[allow(unsafe_code)]
fn is_readable(endpoint: &Endpoint, within: Duration) -> bool {
    let fd = endpoint.event_fd().unwrap().as_raw_fd();
    let mut watched = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    // SAFETY: the pointer is to one local.
    unsafe { libc::poll(&mut watched, 1, within.as_millis() as i32) == 1 }
}

#[test]
fn a_sleeper_wakes_for_a_ring_message_whose_sender_never_confirmed() {
    let Pair { mut a, mut b, to_b, to_a } = Pair::on("shm", &[]).warm();
    let before = b.counters().received(Path::EagerRdma).messages;
    thread::scope(|scope| {
        scope.spawn(|| b.recv_timeout(Match::peer(to_a), &mut [0], PATIENCE).unwrap());
        thread::sleep(Duration::from_millis(100));
        a.send(to_b, 1, b"x").unwrap();
    });
    assert_eq!(b.counters().received(Path::EagerRdma).messages, before + 1);
}

#[test]
fn no_wake_is_lost_by_two_ends_that_sleep_at_every_turn() {
    let open = || {
        Endpoint::open(config("shm", &[("eager_rdma_threshold", "1")]).sleep_after(Duration::ZERO))
            .unwrap()
    };
    let Pair { a, b, to_b, to_a } = Pair::of(open(), open());
    let play = |mut endpoint: Endpoint, peer| {
        for round in 0..2000 {
            endpoint.send(peer, round, b"x").unwrap();
            assert_eq!(
                endpoint.recv_timeout(Match::peer(peer), &mut [0], PATIENCE).unwrap().tag,
                round
            );
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| play(a, to_b));
        play(b, to_a);
    });
}

#[test]
fn the_descriptor_is_quiet_until_there_is_work() {
    let mut pair = Pair::on("shm", &[]).warm();
    let recv = pair.b.start_recv(Match::any(), vec![0]);
    eventually(|| {
        pair.a.progress();
        let ringless = !pair.b.peer_info(pair.to_a).unwrap().receiving_by_ring;
        (pair.b.prepare_to_wait() && ringless && !is_readable(&pair.b, Duration::from_millis(50)))
            .then_some(())
    });
    pair.a.send(pair.to_b, 1, b"x").unwrap();
    assert!(is_readable(&pair.b, PATIENCE));
    assert_eq!(pair.finish_on_b(recv).result.unwrap().tag, 1);
}

#[test]
fn the_descriptor_wakes_an_event_loop_for_a_ring_message() {
    let mut pair = Pair::on("shm", &[]).warm();
    let recv = pair.b.start_recv(Match::any(), vec![0]);
    eventually(|| pair.b.prepare_to_wait().then_some(()));
    pair.a.send(pair.to_b, 1, b"x").unwrap();
    assert!(is_readable(&pair.b, PATIENCE));
    assert_eq!(pair.b.test(recv).unwrap().unwrap().result.unwrap().tag, 1);
}

#[test]
fn an_event_loop_does_not_sleep_on_what_another_call_has_taken_in() {
    let config = config("shm", &[]).sleep_after(Duration::ZERO);
    let mut pair = Pair::of(open("shm", &[]), Endpoint::open(config).unwrap());
    pair.transfer(0, 8);
    let (Pair { mut a, mut b, to_b, to_a }, settle) = (pair, |b: &mut Endpoint| {
        eventually(|| (b.prepare_to_wait() && !is_readable(b, MOMENT)).then_some(()));
    });
    settle(&mut b);
    a.send(to_b, 1, &[]).unwrap();
    let mut listener = Listener::bind("127.0.0.1:0").unwrap();
    eventually(|| (b.accept(&mut listener, MOMENT), (b.unexpected_bytes() != 0).then_some(())).1);
    while b.progress() {}
    assert!(!b.prepare_to_wait());

    settle(&mut b);
    a.close(PATIENCE).unwrap();
    eventually(|| (b.progress(), b.peer_info(to_a).unwrap().failure).1);
    thread::sleep(10 * MOMENT);
    while b.progress() {}
    assert!(!b.prepare_to_wait());
}

#[test]
fn threads_that_share_endpoints_each_get_their_own_messages() {
    for sleep_after in [Duration::ZERO, Duration::from_millis(2)] {
        let open = || Endpoint::open(config("shm", &[]).sleep_after(sleep_after)).unwrap();
        let Pair { a, b, to_b, to_a } = Pair::of(open(), open());
        let shared = [a, b].map(SharedEndpoint::new);
        let [a, b] = &shared;
        let length = |round| [8, 3000, 50_000][round as usize % 3];
        thread::scope(|scope| {
            for tag in 0..4 {
                scope.spawn(move || {
                    let mut got = vec![0; 50_000];
                    for round in 0..90 {
                        a.send(to_b, tag, &pattern(tag + round, length(round))).unwrap();
                        let status =
                            a.recv_timeout(Match::any().tag(tag), &mut got, PATIENCE).unwrap();
                        assert!(got[..status.len] == pattern(tag + round, length(round)));
                    }
                });
                scope.spawn(move || {
                    let mut got = vec![0; 50_000];
                    for _ in 0..90 {
                        let len =
                            b.recv_timeout(Match::any().tag(tag), &mut got, PATIENCE).unwrap().len;
                        let echo =
                            b.with(|b| b.start_send(Envelope::new(to_a, tag), got[..len].to_vec()));
                        b.wait(echo, Some(PATIENCE)).unwrap().result.unwrap();
                    }
                });
            }
        });
        let [a, b] = shared.map(SharedEndpoint::into_inner);
        Pair { a, b, to_b, to_a }.transfer(9, 50_000);
    }
}

#[test]
fn a_busy_event_loop_keeps_the_ring_and_still_reaches_its_other_descriptors() {
    let open = || Endpoint::open(config("shm", &[]).sleep_after(PATIENCE)).unwrap();
    let Pair { mut a, mut b, to_b, .. } = Pair::of(open(), open()).warm();
    let before = b.counters().received(Path::EagerRdma).messages;
    for tag in 0..500 {
        let recv = b.start_recv(Match::any(), vec![]);
        eventually(|| b.prepare_to_wait().then_some(()));
        a.progress();
        a.send(to_b, tag, b"").unwrap();
        assert!(is_readable(&b, PATIENCE));
        assert_eq!(b.wait(recv, None).unwrap().result.unwrap().tag, tag);
    }
    assert_eq!(b.counters().received(Path::EagerRdma).messages, before + 500);
}

#[test]
fn a_message_for_one_thread_leaves_the_others_asleep() {
    const THREADS: u64 = 64;
    const ROUNDS: u64 = 40;
    let Pair { mut a, b, to_b, .. } = Pair::on("shm", &[]);
    let b = &SharedEndpoint::new(b);
    let sleeps = |thread: &std::path::Path| {
        let status = fs::read_to_string(thread.join("status")).unwrap();
        let count = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
        count.unwrap().trim().parse::<u64>().unwrap()
    };
    thread::scope(|scope| {
        let (tell, threads) = mpsc::channel();
        for tag in 1..=THREADS {
            let tell = tell.clone();
            scope.spawn(move || {
                tell.send(fs::canonicalize("/proc/thread-self").unwrap()).unwrap();
                b.recv_timeout(Match::any().tag(tag), &mut [], PATIENCE).unwrap();
            });
        }
        let threads: Vec<_> = threads.iter().take(THREADS as usize).collect();
        let counts = || threads.iter().map(|thread| sleeps(thread)).collect::<Vec<_>>();
        let before = eventually(|| {
            let before = counts();
            thread::sleep(10 * MOMENT);
            (counts() == before).then_some(before)
        });
        for _ in 0..ROUNDS {
            a.send(to_b, 0, b"").unwrap();
            b.recv_timeout(Match::any().tag(0), &mut [], PATIENCE).unwrap();
            thread::sleep(MOMENT);
        }
        let woken = counts()
            .iter()
            .zip(before)
            .filter(|(after, before)| **after > before + ROUNDS / 4)
            .count();
        (1..=THREADS).for_each(|tag| a.send(to_b, tag, b"").unwrap());
        assert!(woken <= 1, "{woken} threads woke for messages of another");
    });
}
