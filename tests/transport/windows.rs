//! One-sided access. The owner never makes progress in these tests.

use std::thread;

use eagerlink::{ErrorKind, sim::Fabric};

use crate::support::{PATIENCE, Pair, alone, descriptors, eventually, open, pattern};

pub fn put_get_and_atomics(mut pair: Pair) {
    let mut window = pair.b.create_window(200_000).unwrap();
    let remote = pair.a.remote_window(&window.key()).unwrap();
    for (offset, len) in [(0, 0), (3, 1), (9, 500), (1000, 8192), (101, 150_000), (199_999, 1)] {
        let mut got = vec![0; len];
        pair.a.put(&remote, offset, &pattern(1, len)).unwrap();
        pair.a.flush(&remote).unwrap();
        window.read(offset, &mut got).unwrap();
        assert!(got == pattern(1, len), "put of {len}");
        window.write(offset, &pattern(2, len)).unwrap();
        pair.a.get(&remote, offset, &mut got).unwrap();
        assert!(got == pattern(2, len), "get of {len}");
    }
    window.write(16, &40u64.to_ne_bytes()).unwrap();
    assert_eq!(pair.a.fetch_add(&remote, 16, 2).unwrap(), 40);
    assert_eq!(pair.a.compare_swap(&remote, 16, 41, 0).unwrap(), 42);
    assert_eq!(pair.a.compare_swap(&remote, 16, 42, 7).unwrap(), 42);
    assert_eq!(pair.a.fetch_add(&remote, 16, 0).unwrap(), 7);
}

#[test]
fn put_get_and_atomics_work_over_every_link() {
    Pair::each(&[], put_get_and_atomics);
}

#[test]
fn put_get_and_atomics_work_on_a_faulty_fabric() {
    let fabric = Fabric::new("loss=0.05,duplicate=0.05,reorder=0.05,max_message=16K").unwrap();
    put_get_and_atomics(Pair::on(&fabric.device_name(), &[]));
}

#[test]
fn registered_memory_is_put_and_got_directly() {
    let fabric = Fabric::new("max_message=16K").unwrap();
    let mut pair = Pair::on(&fabric.device_name(), &[]);
    let window = pair.b.create_window(100_000).unwrap();
    let (remote, mut buffer) =
        (pair.a.remote_window(&window.key()).unwrap(), pair.a.alloc(200_000).unwrap());
    buffer[..100_000].copy_from_slice(&pattern(1, 100_000));
    pair.a.put(&remote, 0, &buffer[..100_000]).unwrap();
    pair.a.get(&remote, 0, &mut buffer[100_000..]).unwrap();
    assert!(buffer[100_000..] == pattern(1, 100_000));
    assert_eq!(pair.a.counters().work_requests, 2 * 100_000u64.div_ceil(16 << 10));
}

#[test]
fn no_increment_is_lost_among_several_peers_and_the_owner() {
    let mut owner = open("shm", &[]);
    let (window, address) = (owner.create_window(8).unwrap(), owner.address());
    let count = |endpoint: &mut eagerlink::Endpoint| {
        endpoint.add_peer(&address).unwrap();
        let remote = endpoint.remote_window(&window.key()).unwrap();
        (0..2000).for_each(|_| _ = endpoint.fetch_add(&remote, 0, 1).unwrap());
    };
    thread::scope(|scope| {
        (0..3).for_each(|_| drop(scope.spawn(|| count(&mut open("shm", &[])))));
        count(&mut owner);
    });
    let mut sum = [0; 8];
    window.read(0, &mut sum).unwrap();
    assert_eq!(u64::from_ne_bytes(sum), 8000);
}

#[test]
fn bad_ranges_and_keys_are_refused_before_anything_is_sent() {
    let mut pair = Pair::on("shm", &[]);
    let mut window = pair.b.create_window(64).unwrap();
    let remote = pair.a.remote_window(&window.key()).unwrap();
    let errors = [
        pair.a.put(&remote, 60, &[0; 5]).unwrap_err(),
        pair.a.get(&remote, usize::MAX, &mut [0; 2]).unwrap_err(),
        pair.a.fetch_add(&remote, 4, 1).unwrap_err(),
        window.write(64, &[0]).unwrap_err(),
        pair.a.remote_window(&window.key()[1..]).unwrap_err(),
        open("shm", &[]).remote_window(&window.key()).unwrap_err(),
    ];
    assert!(errors.iter().all(|error| error.kind() == ErrorKind::InvalidInput), "{errors:?}");
    assert_eq!(pair.a.counters().work_requests, 0);
}

#[test]
fn a_late_write_to_a_dropped_window_fails_and_touches_no_new_one() {
    Pair::each(&[], |mut pair| {
        let window = pair.b.create_window(4096).unwrap();
        let remote = pair.a.remote_window(&window.key()).unwrap();
        pair.a.put(&remote, 0, &[1; 64]).and_then(|()| pair.a.flush(&remote)).unwrap();
        drop(window);
        let successor = pair.b.create_window(4096).unwrap();
        let error =
            pair.a.put(&remote, 0, &[2; 64]).and_then(|()| pair.a.flush(&remote)).unwrap_err();
        assert!(error.to_string().contains("REM_ACCESS_ERR"), "{error}");
        let mut bytes = [9; 64];
        successor.read(0, &mut bytes).unwrap();
        assert_eq!(bytes, [0; 64]);
    });
}

#[test]
fn flushing_an_empty_window_flushes_the_puts_to_its_owner() {
    let fabric = Fabric::new("").unwrap();
    let mut pair = Pair::on(&fabric.device_name(), &[]);
    let windows = [8, 0].map(|len| pair.b.create_window(len).unwrap());
    let [full, empty] = windows.each_ref().map(|it| pair.a.remote_window(&it.key()).unwrap());
    pair.a.put(&full, 0, b"flushed!").and_then(|()| pair.a.flush(&empty)).unwrap();
    let mut bytes = [0; 8];
    windows[0].read(0, &mut bytes).unwrap();
    assert_eq!(&bytes, b"flushed!");
}

#[test]
fn an_owner_that_makes_no_calls_lets_go_of_the_clients_that_have_left() {
    alone(|| {
        let mut owner = open("shm", &[]);
        let (window, before) = (owner.create_window(8).unwrap(), descriptors());
        for count in 0..100 {
            let mut client = open("shm", &[]);
            client.add_peer(&owner.address()).unwrap();
            let remote = client.remote_window(&window.key()).unwrap();
            assert_eq!(client.fetch_add(&remote, 0, 1).unwrap(), count);
            client.close(PATIENCE).unwrap();
        }
        eventually(|| (descriptors() <= before).then_some(()));
    });
}

#[test]
fn a_flush_finds_every_put_in_place_although_writes_overtake_each_other() {
    let fabric = Fabric::new("routing=adaptive").unwrap();
    let mut pair = Pair::on(&fabric.device_name(), &[]);
    let window = pair.b.create_window(40_000).unwrap();
    let (remote, mut got) = (pair.a.remote_window(&window.key()).unwrap(), vec![0; 40_000]);
    for seed in 0..20 {
        let bytes = pattern(seed, 40_000);
        for (at, piece) in bytes.chunks(5000).enumerate() {
            pair.a.put(&remote, at * 5000, piece).unwrap();
        }
        pair.a.flush(&remote).and_then(|()| window.read(0, &mut got)).unwrap();
        assert!(got == bytes, "round {seed}");
    }
}
