//! Futures: dropped, forgotten, busy and idle.

use std::{
    mem,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
    thread,
};

use eagerlink::{
    AsyncEndpoint, Endpoint, Envelope, ErrorKind, Match, Path, Result, Status, sim::Fabric,
};
use tokio::{
    runtime::{Builder, Runtime},
    time::timeout,
};

use crate::support::{MOMENT, PATIENCE, Pair, Random, eventually, pattern};

const LENGTHS: [usize; 7] = [0, 8, 200, 8192, 20_000, 70_000, 600_000];
const LONGEST: usize = 600_000;

type Receive<'a> = Pin<Box<dyn Future<Output = Result<(Status, Vec<u8>)>> + 'a>>;

fn poll<F: Future + ?Sized>(future: Pin<&mut F>) -> Option<F::Output> {
    match future.poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    }
}

fn receive(endpoint: &AsyncEndpoint, wanted: Match, allocates: bool) -> Receive<'_> {
    Box::pin(async move {
        if allocates {
            return endpoint.recv_vec(wanted, LONGEST).await;
        }
        let ended = endpoint.recv(wanted, vec![0; LONGEST]).await;
        let (status, buffer) = (ended.result?, ended.buffer.unwrap());
        Ok((status, buffer[..status.len].to_vec()))
    })
}

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

/// Receives and probes are dropped at random moments, also after their message has come.
pub fn drop_receives(pair: Pair, seed: u64, count: u64) {
    let (Pair { mut a, b, to_b, .. }, mut random) = (pair, Random(seed));
    let b = AsyncEndpoint::new(b).unwrap();
    let (mut sent, mut due) = (0, Vec::<(u64, u64, usize)>::new());
    eventually(|| {
        while sent < count && due.len() < 1 + random.below(4) {
            let (tag, len) = (random.next() % 2, LENGTHS[random.below(LENGTHS.len())]);
            let envelope = Envelope::new(to_b, tag).data(sent);
            let envelope = if random.below(8) == 0 { envelope.synchronous() } else { envelope };
            a.start_send(envelope, pattern(sent, len));
            due.push((sent, tag, len));
            sent += 1;
        }
        let tag = Some(random.next() % 3).filter(|&tag| tag < 2);
        let wanted = tag.map_or(Match::any(), |tag| Match::any().tag(tag));
        let mut probe = Box::pin(b.probe(Match::any()));
        let _ = (random.below(3) == 0).then(|| poll(probe.as_mut()));
        let mut future = receive(&b, wanted, random.below(2) == 0);
        for _ in 0..random.below(12) {
            match random.below(3) {
                0 => a.progress(),
                1 => b.with(Endpoint::progress),
                _ => {
                    let Some(received) = poll(future.as_mut()) else { continue };
                    let (status, bytes) = received.unwrap();
                    let at = due.iter().position(|due| tag.is_none_or(|tag| tag == due.1));
                    let (number, _, len) = due.remove(at.unwrap());
                    assert_eq!(status.data, Some(number), "seed {seed}");
                    assert!(bytes == pattern(number, len), "seed {seed}: {number} is corrupt");
                    break;
                }
            };
        }
        (sent == count && due.is_empty()).then_some(())
    });
    for _ in 0..count {
        eventually(|| (b.with(Endpoint::progress), a.test_any()).1).result.unwrap();
    }
    assert_eq!(b.with(|b| b.unexpected_bytes()), 0);
}

#[test]
fn dropped_receives_lose_no_message_and_keep_the_order() {
    Pair::each(&[], |pair| drop_receives(pair, 1, 300));
}

#[test]
fn a_dropped_receive_leaves_a_message_that_was_too_long_for_it() {
    Pair::each(&[], |Pair { mut a, b, to_b, .. }| {
        let b = AsyncEndpoint::new(b).unwrap();
        for len in [200, 20_000, 600_000] {
            let send = a.start_send(Envelope::new(to_b, 1), pattern(1, len));
            let mut probe = Box::pin(b.probe(Match::any()));
            eventually(|| (a.progress(), poll(probe.as_mut())).1).unwrap();
            let mut short = Box::pin(b.recv(Match::any(), vec![0; 100]));
            if let Some(ended) = poll(short.as_mut()) {
                assert_eq!(ended.result.unwrap_err().kind(), ErrorKind::Truncated);
                continue;
            }
            eventually(|| (b.with(Endpoint::progress), a.test(send).unwrap()).1).result.unwrap();
            (0..1000).for_each(|_| _ = (a.progress(), b.with(Endpoint::progress)));
            drop(short);
            let mut next = receive(&b, Match::any(), false);
            let (_, bytes) = poll(next.as_mut()).expect("the message is lost").unwrap();
            assert!(bytes == pattern(1, len));
        }
    });
}

#[test]
fn receives_match_in_the_order_of_their_first_polls_whichever_is_polled_next() {
    Pair::each(&[], |Pair { mut a, b, to_b, .. }| {
        let b = AsyncEndpoint::new(b).unwrap();
        for (round, len) in [8, 8, 20_000, 20_000, LONGEST, LONGEST].into_iter().enumerate() {
            let mut receives = [(); 3].map(|()| receive(&b, Match::any(), round % 2 == 0));
            assert!(receives.iter_mut().all(|future| poll(future.as_mut()).is_none()));
            (0..3).for_each(|tag| _ = a.start_send(Envelope::new(to_b, tag), pattern(tag, len)));
            for (tag, future) in receives.iter_mut().enumerate().rev() {
                let (status, _) = eventually(|| {
                    (a.progress(), b.with(Endpoint::progress), poll(future.as_mut())).2
                })
                .unwrap();
                assert_eq!(status.tag, tag as u64);
            }
        }
    });
}

#[test]
fn a_receive_that_must_wait_for_an_earlier_long_message_keeps_its_place() {
    Pair::each(&[("register_threshold", "never")], |mut pair| {
        pair.transfer(0, 8);
        let (Pair { mut a, b, to_b, .. }, lengths) = (pair, [LONGEST, 8, 9]);
        let b = AsyncEndpoint::new(b).unwrap();
        let mut receives = lengths.map(|_| receive(&b, Match::any(), false));
        assert!(receives.iter_mut().all(|future| poll(future.as_mut()).is_none()));
        lengths[..2].iter().for_each(|&len| _ = a.start_send(Envelope::new(to_b, 1), vec![0; len]));
        eventually(|| {
            b.with(|b| (a.progress(), b.progress(), b.unexpected_bytes() > 512).2).then_some(())
        });
        // The sender makes no calls meanwhile, so the long one cannot end.
        assert!(receives.iter_mut().all(|future| poll(future.as_mut()).is_none()));
        a.start_send(Envelope::new(to_b, 1), vec![0; 9]);
        for (future, len) in receives.iter_mut().zip(lengths) {
            assert_eq!(eventually(|| (a.progress(), poll(future.as_mut())).1).unwrap().0.len, len);
        }
    });
}

#[test]
fn a_long_message_under_way_holds_up_no_receive_for_another_tag() {
    let mut pair = Pair::on("shm", &[("register_threshold", "never")]);
    pair.transfer(0, 8);
    let (Pair { mut a, b, to_b, .. }, lengths) = (pair, [LONGEST, 8]);
    let b = AsyncEndpoint::new(b).unwrap();
    let [mut long, mut other] = [1, 2].map(|tag| receive(&b, Match::any().tag(tag), false));
    assert!(poll(long.as_mut()).is_none() && poll(other.as_mut()).is_none());
    lengths.iter().for_each(|&len| _ = a.start_send(Envelope::new(to_b, 1), vec![0; len]));
    eventually(|| b.with(|b| (b.progress(), b.unexpected_bytes() > 512).1).then_some(()));
    assert!(poll(long.as_mut()).is_none());
    assert!(a.try_send(Envelope::new(to_b, 2), b"x").unwrap());
    assert_eq!(eventually(|| poll(other.as_mut())).unwrap().1, b"x");
}

#[test]
fn a_task_whose_messages_are_always_there_lets_other_tasks_run() {
    const COUNT: u64 = 1000;
    let mut pair = Pair::on("shm", &[]);
    (0..COUNT).for_each(|tag| _ = pair.deliver(tag, &[]));
    let b = AsyncEndpoint::new(pair.b).unwrap();
    runtime().block_on(async {
        let other = tokio::spawn(async {});
        for tag in 0..COUNT {
            assert_eq!(receive(&b, Match::any(), tag % 3 == 0).await.unwrap().0.tag, tag);
        }
        assert!(other.is_finished());
    });
}

#[test]
fn rival_receives_that_are_dropped_get_each_message_once() {
    const COUNT: u64 = 200;
    Pair::each(&[], |Pair { mut a, b, to_b, .. }| {
        let (b, mut random) = (AsyncEndpoint::new(b).unwrap(), Random(2));
        let len = |number| LENGTHS[number as usize % LENGTHS.len()];
        let mut rivals: Vec<_> = (0..4).map(|at| receive(&b, Match::any(), at < 2)).collect();
        let (mut sent, mut got) = (0, Vec::new());
        eventually(|| {
            if sent < COUNT.min(got.len() as u64 + 3) {
                a.start_send(Envelope::new(to_b, sent), pattern(sent, len(sent)));
                sent += 1;
            }
            a.progress();
            let at = random.below(rivals.len());
            let ended = poll(rivals[at].as_mut()).map(Result::unwrap);
            if let Some((Status { tag, .. }, bytes)) = &ended {
                assert!(*bytes == pattern(*tag, len(*tag)), "{tag} is corrupt");
                got.push(*tag);
            }
            if ended.is_some() || random.below(6) == 0 {
                rivals[at] = receive(&b, Match::any(), at < 2);
            }
            (got.len() as u64 == COUNT).then_some(())
        });
        got.sort_unstable();
        assert!(got.into_iter().eq(0..COUNT));
    });
}

#[test]
fn a_probe_that_is_not_polled_stands_in_no_receives_way() {
    Pair::each(&[], |Pair { mut a, b, to_b, .. }| {
        let b = AsyncEndpoint::new(b).unwrap();
        for allocates in [false, true] {
            let (mut probe, mut future) =
                (Box::pin(b.probe(Match::any())), receive(&b, Match::any(), allocates));
            assert!(poll(probe.as_mut()).is_none() && poll(future.as_mut()).is_none());
            (1..=2).for_each(|tag| _ = a.start_send(Envelope::new(to_b, tag), vec![0; 8]));
            for tag in 1..=2 {
                let (status, _) = eventually(|| (a.progress(), poll(future.as_mut())).1).unwrap();
                assert_eq!(status.tag, tag);
                future = receive(&b, Match::any(), allocates);
            }
        }
    });
}

#[test]
fn a_thread_needs_no_runtime_that_has_stopped_running() {
    let (Pair { mut a, b, to_b, .. }, runtime) = (Pair::on("shm", &[]), runtime());
    let b = runtime.block_on(async {
        let b = AsyncEndpoint::on_tokio(b).unwrap();
        timeout(MOMENT, b.probe(Match::any())).await.unwrap_err();
        b
    });
    thread::scope(|scope| {
        scope.spawn(|| (thread::sleep(MOMENT), a.send(to_b, 7, &[1; 100_000]).unwrap()));
        let status = b.blocking().recv(Match::any(), &mut vec![0; 100_000]);
        assert_eq!(status.unwrap().tag, 7);
    });
}

#[test]
fn futures_reach_what_a_flood_holds_back() {
    let Pair { mut a, b, to_b, .. } = Pair::on("shm", &[("max_unexpected", "256K")]);
    let b = AsyncEndpoint::new(b).unwrap();
    (0..8000).for_each(|_| _ = a.start_send(Envelope::new(to_b, 0), vec![0; 8]));
    eventually(|| {
        (a.progress(), b.with(Endpoint::progress), a.holds_back_for(to_b)).2.then_some(())
    });
    for (tag, len) in (1..).zip([0, 100, 30_000, 0, 100, 30_000]) {
        a.start_send(Envelope::new(to_b, tag), pattern(tag, len));
        let mut probe = Box::pin(b.probe(Match::any().tag(tag)));
        assert_eq!(eventually(|| (a.progress(), poll(probe.as_mut())).1).unwrap().len, len);
        let mut future = receive(&b, Match::any().tag(tag), tag > 3);
        let (_, bytes) = eventually(|| (a.progress(), poll(future.as_mut())).1).unwrap();
        assert!(bytes == pattern(tag, len));
    }
    assert!(a.holds_back_for(to_b));
}

#[test]
fn only_a_held_back_message_over_the_limit_is_discarded_even_if_that_one_is_cancelled() {
    for rounds in 0..5 {
        // Connected first, or the control thread would go on taking turns for the sender.
        let Pair { mut a, b, to_b, .. } = Pair::on("shm", &[("max_unexpected", "32K")]).warm();
        let b = AsyncEndpoint::new(b).unwrap();
        (0..2000).for_each(|_| _ = a.start_send(Envelope::new(to_b, 0), vec![0; 8]));
        eventually(|| {
            (a.progress(), b.with(Endpoint::progress), a.holds_back_for(to_b)).2.then_some(())
        });
        let long = a.start_send(Envelope::new(to_b, 1), vec![0; 5000]);
        let mut future = Box::pin(b.recv_vec(Match::any().tag(1), 1000));
        let early = poll(future.as_mut());
        (0..rounds).for_each(|_| _ = (a.progress(), b.with(Endpoint::progress)));
        let is_cancelled = a.cancel(long);
        a.start_send(Envelope::new(to_b, 1), vec![7; 10]);
        match early.unwrap_or_else(|| eventually(|| (a.progress(), poll(future.as_mut())).1)) {
            Ok((_, bytes)) => assert!(is_cancelled && bytes == [7; 10]),
            Err(error) => assert_eq!(error.status().unwrap().len, 5000, "{error}"),
        }
    }
}

#[test]
fn a_dropped_send_arrives_whole_or_not_at_all() {
    Pair::each(&[], |Pair { a, mut b, to_b, .. }| {
        let (a, mut random) = (AsyncEndpoint::new(a).unwrap(), Random(3));
        let len = |number| LENGTHS[number as usize % LENGTHS.len()];
        let (mut got, mut completed) = (Vec::new(), Vec::new());
        let mut recv = b.start_recv(Match::any(), vec![0; LONGEST]);
        let mut take = |got: &mut Vec<u64>| {
            let Some(ended) = b.test(recv).unwrap() else { return };
            let (Status { tag, len: arrived, .. }, buffer) =
                (ended.result.unwrap(), ended.buffer.unwrap());
            assert!(buffer[..arrived] == pattern(tag, len(tag)), "{tag} is corrupt");
            got.push(tag);
            recv = b.start_recv(Match::any(), buffer);
        };
        for number in 0..=200 {
            let mut send =
                Box::pin(a.send(Envelope::new(to_b, number), pattern(number, len(number))));
            let mut polls = if number == 200 { usize::MAX } else { 1 + random.below(4) };
            eventually(|| {
                let ended = poll(send.as_mut()).map(|ended| ended.result.unwrap());
                completed.extend(ended.map(|_| number));
                (0..random.below(3)).for_each(|_| take(&mut got));
                polls -= 1;
                (ended.is_some() || polls == 0).then_some(())
            });
        }
        eventually(|| {
            (a.with(Endpoint::progress), take(&mut got), got.last() == Some(&200)).2.then_some(())
        });
        assert!(got.is_sorted() && completed.iter().all(|number| got.contains(number)));
        assert!(got.len() <= 200, "none was cancelled");
    });
}

#[derive(Default)]
struct Wakes(AtomicUsize);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, SeqCst);
    }
}

#[test]
fn a_message_wakes_its_own_future_although_the_one_that_polled_for_all_is_forgotten() {
    let Pair { mut a, b, to_b, .. } = Pair::on("shm", &[]).warm();
    let b = AsyncEndpoint::new(b).unwrap();
    let mut leader = Box::pin(b.recv(Match::any().tag(1000), vec![0; 8]));
    assert!(poll(leader.as_mut()).is_none());
    mem::forget(leader);
    let mut waiting: Vec<_> = (0..200)
        .map(|tag| (receive(&b, Match::any().tag(tag), tag % 2 == 0), Arc::<Wakes>::default()))
        .collect();
    for (future, wakes) in &mut waiting {
        let waker = wakes.clone().into();
        assert!(future.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    }
    // Those that came to lead have woken themselves.
    waiting.iter().for_each(|(_, wakes)| wakes.0.store(0, SeqCst));
    for tag in [150, 7, 199] {
        a.send(to_b, tag, b"x").unwrap();
        eventually(|| (a.progress(), waiting[tag as usize].1.0.load(SeqCst) != 0).1.then_some(()));
    }
    assert_eq!(waiting.iter().map(|(_, wakes)| wakes.0.load(SeqCst)).sum::<usize>(), 3);
    assert_eq!(poll(waiting[7].0.as_mut()).unwrap().unwrap().1, b"x");
}

#[test]
fn futures_that_wait_for_long_messages_of_one_peer_are_not_all_woken_for_each() {
    const COUNT: usize = 40;
    for allocates in [false, true] {
        let fabric = Fabric::new("").unwrap();
        let Pair { mut a, b, to_b, .. } = Pair::on(&fabric.device_name(), &[]).warm();
        let b = AsyncEndpoint::new(b).unwrap();
        let mut waiting: Vec<_> = (0..COUNT as u64)
            .map(|seed| (seed, receive(&b, Match::any().tag(2), allocates), Wakes(1.into()).into()))
            .collect::<Vec<(_, _, Arc<Wakes>)>>();
        let (mut unsent, mut polls) = (0..COUNT as u64, 0);
        eventually(|| {
            let before = polls;
            waiting.retain_mut(|(seed, future, wakes)| {
                wakes.0.swap(0, SeqCst) == 0 || {
                    polls += 1;
                    let waker = wakes.clone().into();
                    let polled = future.as_mut().poll(&mut Context::from_waker(&waker));
                    polled.map(|it| assert!(it.unwrap().1 == pattern(*seed, LONGEST))).is_pending()
                }
            });
            // The one that leads wakes itself in every round.
            polls -= usize::from(polls > before);
            for seed in unsent.by_ref() {
                a.start_send(Envelope::new(to_b, 2), pattern(seed, LONGEST));
            }
            (a.progress(), b.with(Endpoint::progress), waiting.is_empty()).2.then_some(())
        });
        assert!(polls <= 4 * COUNT, "{polls} polls, allocating: {allocates}");
    }
}

#[test]
fn a_busy_task_gets_the_ring_and_an_idle_one_gives_it_up() {
    for share in [AsyncEndpoint::new, AsyncEndpoint::on_tokio] {
        let Pair { a, b, to_b, to_a } = Pair::on("shm", &[]);
        runtime().block_on(async {
            let (a, b) = (share(a).unwrap(), share(b).unwrap());
            let echo = tokio::spawn({
                let b = b.clone();
                async move {
                    while let Ok((status, bytes)) = b.recv_vec(Match::any(), 8).await {
                        b.send(Envelope::new(to_a, status.tag), bytes).await.result.unwrap();
                    }
                }
            });
            let round = async || {
                a.send(Envelope::new(to_b, 1), vec![7]).await.result.unwrap();
                assert_eq!(a.recv(Match::any(), vec![0]).await.buffer.unwrap()[..], [7]);
            };
            let by_ring = || b.with(|b| b.counters().received(Path::EagerRdma).messages);
            let phases = async {
                for _ in 0..3 {
                    let before = by_ring();
                    while by_ring() < before + 400 {
                        round().await;
                    }
                    while b.with(|b| b.peer_info(to_a).unwrap().receiving_by_ring) {
                        assert!(timeout(MOMENT, a.probe(Match::any())).await.is_err());
                    }
                }
            };
            timeout(PATIENCE, phases).await.unwrap();
            b.close(PATIENCE).await.unwrap();
            timeout(PATIENCE, echo).await.unwrap().unwrap();
            let refused = b.send(Envelope::new(to_a, 1), vec![1, 2]).await;
            assert_eq!(refused.result.unwrap_err().kind(), ErrorKind::Cancelled);
            assert_eq!(refused.buffer.unwrap()[..], [1, 2]);
            let closed = a.recv(Match::peer(to_b), vec![]).await.result.unwrap_err();
            assert_eq!(closed.kind(), ErrorKind::PeerClosed);
        });
    }
}

#[test]
fn tasks_and_threads_share_an_endpoint_that_outlives_its_runtime() {
    let Pair { a, b, to_b, to_a } = Pair::on("shm", &[]);
    let b = runtime().block_on(async { AsyncEndpoint::on_tokio(b).unwrap() });
    let a = AsyncEndpoint::new(a).unwrap();
    let len = |round| LENGTHS[round as usize % LENGTHS.len()];
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut bytes = vec![0; LONGEST];
            for _ in 0..30 {
                let got = b.blocking().recv_timeout(Match::any().tag(0), &mut bytes, PATIENCE);
                b.blocking().send(to_a, 0, &bytes[..got.unwrap().len]).unwrap();
            }
        });
        let runtime = Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
        let mut tasks = Vec::new();
        for tag in 0..5 {
            let (a, b) = (a.clone(), b.clone());
            tasks.push(runtime.spawn(async move {
                for round in 0..30 {
                    if round % 10 == tag {
                        tokio::time::sleep(MOMENT).await;
                    }
                    let bytes = pattern(round + tag, len(round));
                    a.send(Envelope::new(to_b, tag), bytes.clone()).await.result.unwrap();
                    assert!(a.recv_vec(Match::any().tag(tag), LONGEST).await.unwrap().1 == bytes);
                }
            }));
            tasks.push(runtime.spawn(async move {
                for _ in 0..if tag == 0 { 0 } else { 30 } {
                    let (_, bytes) = b.recv_vec(Match::any().tag(tag), LONGEST).await.unwrap();
                    b.send(Envelope::new(to_a, tag), bytes).await.result.unwrap();
                }
            }));
        }
        for task in tasks {
            runtime.block_on(async { timeout(PATIENCE, task).await }).unwrap().unwrap();
        }
    });
}

#[test]
fn a_future_never_reaches_into_the_endpoint_that_replaced_its_own() {
    let Pair { a: mut other, b, .. } = Pair::on("shm", &[]);
    let b = AsyncEndpoint::new(b).unwrap();
    let mut future = receive(&b, Match::any(), false);
    assert!(poll(future.as_mut()).is_none());
    let request = other.start_recv(Match::any(), vec![]);
    drop(b.with(|b| mem::replace(b, other)));
    assert_eq!(poll(future.as_mut()).unwrap().unwrap_err().kind(), ErrorKind::Cancelled);
    assert!(b.with(|b| b.cancel(request)));
}
