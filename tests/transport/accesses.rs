//! One-sided requests, on memory of the library and of the program. The owner makes no calls.

use std::{mem, thread, time::Duration};

use eagerlink::{
    AsyncEndpoint, Atomic, Batch, Block, Completion, Endpoint, Envelope, ErrorKind, Match,
    RemoteWindow, Request, Rights, Window, sim::Fabric,
};

use crate::support::{
    PATIENCE, Pair, Process, Random, announce, eventually, open, pattern, starter,
};

const LEN: usize = 300_000;

fn finish(endpoint: &mut Endpoint, request: Request) -> Completion {
    endpoint.wait(request, Some(PATIENCE)).unwrap()
}

/// Zeroed windows of `b`, of each kind of memory, as `a` knows them.
fn windows(pair: &mut Pair) -> Vec<(Window, RemoteWindow)> {
    let registered = pair.b.alloc(LEN).unwrap();
    let all = [
        pair.b.create_window(LEN).unwrap(),
        pair.b.expose(vec![0; LEN], Rights::ReadWrite).unwrap(),
        pair.b.expose(registered, Rights::ReadWrite).unwrap(),
    ];
    all.into_iter()
        .map(|it| (pair.a.remote_window(&it.key()).unwrap(), it))
        .map(|(remote, it)| (it, remote))
        .collect()
}

fn contents(window: &Window) -> Vec<u8> {
    let mut bytes = vec![0; window.len()];
    window.read(0, &mut bytes).unwrap();
    bytes
}

/// Blocks that overlap in neither memory, in a random order.
fn scatter(random: &mut Random, longest: usize) -> Vec<Block> {
    let count = (LEN / longest).min(1 + random.below(300));
    let mut blocks: Vec<_> = (0..count)
        .map(|at| Block {
            remote: at * longest,
            local: (count - 1 - at) * longest,
            len: random.below(longest + 1),
        })
        .collect();
    blocks.rotate_left(random.below(count));
    blocks
}

/// Random requests leave each window as they leave a vector.
pub fn agree_with_a_vector(mut pair: Pair, rounds: u64) {
    let mut random = Random(rounds);
    for (window, remote) in windows(&mut pair) {
        let mut expected = vec![0; LEN];
        for round in 0..rounds {
            let longest = [1, 40, 700, 9000, 100_000][random.below(5)];
            let (blocks, bytes) = (scatter(&mut random, longest), pattern(round, LEN));
            let Block { remote: at, len, .. } = blocks[0];
            let mut buffer =
                if round % 3 == 0 { pair.a.alloc(LEN).unwrap() } else { vec![0; LEN].into() };
            buffer.copy_from_slice(&bytes);
            let put = pair.a.start_put(&remote, at, bytes[..len].to_vec());
            assert_eq!(finish(&mut pair.a, put).result.unwrap().len, len);
            expected[at..][..len].copy_from_slice(&bytes[..len]);
            let get = pair.a.start_get(&remote, at / 2, vec![0; len]);
            assert!(finish(&mut pair.a, get).buffer.unwrap()[..] == expected[at / 2..][..len]);

            let notice = Envelope::new(pair.to_b, round).data(7);
            let put =
                pair.a.start_batch(&remote, Batch::put(blocks.clone()).notice(notice), buffer);
            for Block { remote, local, len } in &blocks {
                expected[*remote..][..*len].copy_from_slice(&bytes[*local..][..*len]);
            }
            let heard = pair.b.start_recv(Match::any(), vec![]);
            let heard = pair.finish_on_b(heard).result.unwrap();
            assert!(contents(&window) == expected, "the notice of round {round} came first");
            assert_eq!((heard.tag, heard.data, heard.len), (round, Some(7), 0));
            let mut buffer = pair.finish_on_a(put).buffer.unwrap();

            buffer.fill(0);
            let get = pair.a.start_batch(&remote, Batch::get(blocks.clone()), buffer);
            let (got, mut wanted) = (finish(&mut pair.a, get), vec![0; LEN]);
            for Block { remote, local, len } in &blocks {
                wanted[*local..][..*len].copy_from_slice(&expected[*remote..][..*len]);
            }
            assert_eq!(
                got.result.unwrap().len,
                blocks.iter().map(|block| block.len).sum::<usize>()
            );
            assert!(got.buffer.unwrap()[..] == wanted, "round {round}");
        }
        window.close().unwrap().inspect(|buffer| assert!(buffer[..] == expected));
    }
}

#[test]
fn requests_and_batches_agree_with_a_vector_over_every_link() {
    Pair::each(&[], |pair| agree_with_a_vector(pair, 6));
}

#[test]
fn a_notice_follows_all_its_data_on_a_faulty_fabric_that_routes_adaptively() {
    let fabric = Fabric::new("routing=adaptive,loss=0.02,duplicate=0.02,max_message=16K").unwrap();
    agree_with_a_vector(Pair::on(&fabric.device_name(), &[]), 7);
}

/// Many atomics of both sizes are under way at once, on the two halves of one word and on the next.
pub fn count_in_every_width(mut pair: Pair) {
    for (window, remote) in windows(&mut pair) {
        let adds = [
            (0, Atomic::FetchAdd32(1)),
            (4, Atomic::FetchAdd32(u32::MAX)),
            (8, Atomic::FetchAdd(1)),
        ];
        let started: Vec<_> = (0..60)
            .map(|at| pair.a.start_atomic(&remote, adds[at % 3].0, adds[at % 3].1))
            .collect();
        let mut found = [Vec::new(), Vec::new(), Vec::new()];
        for (at, request) in started.into_iter().enumerate() {
            let old = finish(&mut pair.a, request).result.unwrap().data.unwrap();
            found[at % 3].push(if at % 3 == 1 { (old as u32).wrapping_neg().into() } else { old });
        }
        for mut found in found {
            found.sort_unstable();
            assert!(found.into_iter().eq(0..20));
        }
        for (expected, old) in [(0, 20), (20, 20), (20, 5)] {
            let swap = pair.a.start_atomic(&remote, 0, Atomic::CompareSwap32 { expected, new: 5 });
            assert_eq!(finish(&mut pair.a, swap).result.unwrap().data, Some(old));
        }
        let words =
            [&5u32.to_ne_bytes()[..], &(-20i32).to_ne_bytes(), &20u64.to_ne_bytes()].concat();
        assert_eq!(contents(&window)[..16], words);
    }
}

#[test]
fn atomics_of_both_sizes_lose_no_count_and_disturb_no_neighbour() {
    Pair::each(&[], count_in_every_width);
}

#[test]
fn a_batch_of_256_blocks_is_one_doorbell() {
    let fabric = Fabric::new("").unwrap();
    let mut pair = Pair::on(&fabric.device_name(), &[]);
    let window = pair.b.create_window(LEN).unwrap();
    let (remote, buffer) =
        (pair.a.remote_window(&window.key()).unwrap(), pair.a.alloc(LEN).unwrap());
    pair.a.flush(&remote).unwrap();
    let blocks = (0..256).map(|at| Block { remote: at * 1100, local: at * 1000, len: 1000 });
    let (before, put) =
        (pair.a.counters(), pair.a.start_batch(&remote, Batch::put(blocks), buffer));
    finish(&mut pair.a, put).result.unwrap();
    let after = pair.a.counters();
    assert_eq!(
        (after.work_requests - before.work_requests, after.doorbells - before.doorbells),
        (256, 1)
    );
}

#[test]
fn what_can_be_checked_here_fails_alone_and_gives_its_buffer_back() {
    let mut pair = Pair::on("shm", &[]);
    let (open, shut) =
        (pair.b.create_window(20).unwrap(), pair.b.expose(vec![7; 16], Rights::ReadOnly).unwrap());
    let [writable, read_only] = [&open, &shut].map(|it| pair.a.remote_window(&it.key()).unwrap());
    pair.a.put(&writable, 0, &[0]).and_then(|()| pair.a.put(&writable, 0, &[0])).unwrap();
    let (a, fine, bytes) = (&mut pair.a, Block { remote: 0, local: 0, len: 4 }, || vec![1; 8]);
    let me = a.add_peer(&a.address()).unwrap();
    let batch = |second| Batch::put([fine, second]).notice(Envelope::new(pair.to_b, 1));
    for (request, cause, has_buffer) in [
        (a.start_put(&writable, 13, bytes()), "a window of 20 bytes", true),
        (a.start_get(&writable, usize::MAX, bytes()), "a window of 20 bytes", true),
        (a.start_put(&read_only, 0, bytes()), "read-only", true),
        (
            a.start_batch(&writable, batch(Block { remote: 17, ..fine }), bytes()),
            "a window of",
            true,
        ),
        (
            a.start_batch(&writable, batch(Block { local: 5, ..fine }), bytes()),
            "a buffer of 8",
            true,
        ),
        (
            a.start_batch(&writable, batch(Block { local: usize::MAX, ..fine }), bytes()),
            "a buffer of",
            true,
        ),
        (
            a.start_batch(&writable, batch(fine).notice(Envelope::new(me, 1)), bytes()),
            "owner",
            true,
        ),
        (a.start_atomic(&read_only, 0, Atomic::FetchAdd(1)), "read-only", false),
        (a.start_atomic(&writable, 4, Atomic::FetchAdd(1)), "multiple of 8", false),
        (a.start_atomic(&writable, 2, Atomic::FetchAdd32(1)), "multiple of 4", false),
        (a.start_atomic(&writable, 16, Atomic::FetchAdd32(1)), "not all in the window", false),
    ] {
        let ended = finish(a, request);
        let error = ended.result.unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidInput && error.to_string().contains(cause),
            "{error}"
        );
        assert_eq!(ended.buffer.map(|it| it.into_vec()), has_buffer.then(bytes));
    }
    for bit in 0..Window::KEY_LEN * 8 {
        let mut key = open.key();
        key[bit / 8] ^= 1 << (bit % 8);
        assert!(a.remote_window(&key).unwrap_err().to_string().contains("damaged"));
    }
    let get = a.start_get(&read_only, 8, bytes());
    assert_eq!(finish(a, get).buffer.unwrap()[..], [7; 8]);
    assert!(contents(&open) == [0; 20] && pair.b.probe(Match::any()).unwrap().is_none());
    assert_eq!(
        pair.b.expose(vec![], Rights::ReadOnly).unwrap_err().error.kind(),
        ErrorKind::InvalidInput
    );
}

/// The same vector is a window again and again, so a device that reuses keys has every chance.
pub fn refuse_closed_windows(mut pair: Pair, rounds: usize) {
    let good = pair.b.create_window(8).unwrap();
    let fine = pair.a.remote_window(&good.key()).unwrap();
    let mut window = pair.b.expose(vec![0; 64], Rights::ReadWrite).unwrap();
    for _ in 0..rounds {
        let stale = pair.a.remote_window(&window.key()).unwrap();
        pair.a.put(&stale, 0, &[0; 64]).and_then(|()| pair.a.flush(&stale)).unwrap();
        window = pair.b.expose(window.close().unwrap().unwrap(), Rights::ReadWrite).unwrap();
        let batch = Batch::put([Block { remote: 0, local: 0, len: 64 }])
            .notice(Envelope::new(pair.to_b, 5));
        let requests = [
            pair.a.start_put(&fine, 0, vec![1; 8]),
            pair.a.start_batch(&stale, batch, vec![9; 64]),
            pair.a.start_get(&fine, 0, vec![0; 8]),
        ];
        let [before, bad, behind] = requests.map(|request| finish(&mut pair.a, request));
        before.result.unwrap();
        let error = bad.result.unwrap_err().to_string();
        assert!(
            error.contains("refused this access") && bad.buffer.unwrap()[..] == [9; 64],
            "{error}"
        );
        if let Err(error) = behind.result {
            assert!(error.to_string().contains("flushed behind"), "{error}");
        }
        assert_eq!(contents(&window), [0; 64]);
    }
    assert_eq!(pair.a.fetch_add(&fine, 0, 0).unwrap(), u64::from_ne_bytes([1; 8]));
    pair.transfer(1, 8);
    assert!(pair.b.probe(Match::any()).unwrap().is_none(), "a notice came without its data");
}

#[test]
fn a_refusal_that_the_fabric_loses_fails_its_request_and_not_the_peer() {
    let fabric = Fabric::new("loss=0.1,seed=1").unwrap();
    let mut pair = Pair::on(&fabric.device_name(), &[("ack_timeout", "8")]);
    let closed = pair.a.remote_window(&pair.b.create_window(8).unwrap().key()).unwrap();
    let kinds: Vec<_> =
        (0..60).map(|_| pair.a.get(&closed, 0, &mut [0]).unwrap_err().kind()).collect();
    assert!(
        kinds.contains(&ErrorKind::TimedOut) && !kinds.contains(&ErrorKind::PeerFailed),
        "{kinds:?}"
    );
    pair.transfer(1, 8);
}

#[test]
fn a_notice_cannot_be_recalled_once_its_data_has_moved() {
    Pair::each(&[], |mut pair| {
        let window = pair.b.create_window(8).unwrap();
        let remote = pair.a.remote_window(&window.key()).unwrap();
        let batch = Batch::put([Block { remote: 0, local: 0, len: 8 }]);
        let batch = batch.notice(Envelope::new(pair.to_b, 1).synchronous());
        let request = pair.a.start_batch(&remote, batch, vec![1; 8]);
        pair.until(|pair| pair.b.probe(Match::any()).unwrap());
        assert!(!pair.a.recall(request));
        pair.b.recv(Match::any().tag(1), &mut []).unwrap();
        pair.finish_on_a(request).result.unwrap();
    });
}

#[test]
fn a_closed_window_fails_its_request_and_the_rest_goes_on() {
    Pair::each(&[], |pair| refuse_closed_windows(pair, 3));
}

#[test]
fn a_peer_that_was_stopped_in_mid_put_cannot_write_memory_that_was_given_back() {
    if let Some(owner) = starter() {
        let mut writer = open("shm", &[]);
        announce(writer.address());
        let (owner, mut key) = (writer.add_peer(&owner).unwrap(), [0; Window::KEY_LEN]);
        loop {
            writer.recv(Match::peer(owner), &mut key).unwrap();
            let remote = writer.remote_window(&key).unwrap();
            while writer.put(&remote, 0, &[0xff; LEN]).is_ok() {}
            writer.send(owner, 0, b"").unwrap();
        }
    }
    let (mut owner, mut random) = (open("shm", &[]), Random(5));
    let (process, writer) = Process::start(owner.address());
    let writer = owner.add_peer(&writer).unwrap();
    for _ in 0..40 {
        let window = owner.expose(vec![0; LEN], Rights::ReadWrite).unwrap();
        owner.send(writer, 0, &window.key()).unwrap();
        let mut first = [0];
        eventually(|| {
            (owner.progress(), window.read(0, &mut first), first == [0xff]).2.then_some(())
        });
        thread::sleep(Duration::from_micros(random.next() % 500));
        process.stop();
        let mut buffer = window.close().unwrap().unwrap();
        buffer.fill(0);
        process.resume();
        owner.recv_timeout(Match::peer(writer), &mut [], PATIENCE).unwrap();
        assert!(buffer[..] == [0; LEN]);
    }
}

#[tokio::test]
async fn futures_of_accesses_end_or_go_on_when_they_are_dropped_or_forgotten() {
    let mut pair = Pair::on("shm", &[]);
    let all = windows(&mut pair);
    let a = AsyncEndpoint::new(pair.a).unwrap();
    for (window, remote) in &all {
        let half = |at: usize| a.put(remote, at * LEN / 2, pattern(at as u64, LEN / 2));
        let (mut dropped, mut forgotten) = (Box::pin(half(0)), Box::pin(half(1)));
        let _ = tokio::time::timeout(Duration::ZERO, &mut dropped).await;
        let _ = tokio::time::timeout(Duration::ZERO, &mut forgotten).await;
        drop(dropped);
        mem::forget(forgotten);
        let expected = [pattern(0, LEN / 2), pattern(1, LEN / 2)].concat();
        eventually(|| (contents(window) == expected).then_some(()));
        assert!(a.get(remote, 0, vec![0; LEN]).await.buffer.unwrap()[..] == expected);
        let old = a.atomic(remote, 4, Atomic::FetchAdd32(1)).await.unwrap();
        assert_eq!((old as u32).to_ne_bytes(), expected[4..8]);
    }
    assert!(a.with(|a| a.take_any()).is_none());
}
