//! Peers that are killed.

use std::{
    fs,
    time::{Duration, Instant},
};

use eagerlink::{Address, Endpoint, ErrorKind, Match};

use crate::support::{
    PATIENCE, Pair, Process, Random, alone, announce, descriptors, eventually,
    forbid_process_vm_readv, open, pattern, scale, starter,
};

const LONGEST: usize = 600_000;

/// Echoes from heap and registered memory in turn, until it is killed.
fn be_killed(survivor: Address) {
    let mut endpoint = open("shm", &[]);
    let mut buffers = [endpoint.alloc(LONGEST).unwrap(), vec![0; LONGEST].into()];
    announce(endpoint.address());
    let peer = endpoint.add_peer(&survivor).unwrap();
    for turn in 0.. {
        let buffer = &mut buffers[turn % 2];
        let status = endpoint.recv(Match::peer(peer), buffer).unwrap();
        endpoint.send(peer, status.tag, &buffer[..status.len]).unwrap();
    }
}

/// Descriptors, and mappings of shared memory.
fn holdings() -> (usize, usize) {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    (descriptors(), maps.lines().filter(|line| line.contains("memfd:")).count())
}

/// Returns how long after the kill the error came.
fn outlive_one(survivor: &mut Endpoint, seed: u64) -> Duration {
    let mut random = Random(seed);
    let (child, address) = Process::start(survivor.address());
    let peer = survivor.add_peer(&address).unwrap();
    let (delay, longest) = [(1500, 100), (20_000, 100), (20_000, LONGEST)][seed as usize % 3];
    let delay = Duration::from_micros(random.below(delay) as u64);
    let killer = std::thread::spawn(move || {
        std::thread::sleep(delay);
        let killed = Instant::now();
        drop(child);
        killed
    });
    let mut buffers = [survivor.alloc(LONGEST).unwrap(), vec![0; LONGEST].into()];
    let error = (0..).find_map(|tag: u64| {
        let (sent, buffer) = (pattern(tag, random.below(longest)), &mut buffers[random.below(2)]);
        buffer[..sent.len()].copy_from_slice(&sent);
        let echoed = survivor.send(peer, tag, &buffer[..sent.len()]).and_then(|()| {
            buffer[..sent.len()].fill(0);
            survivor.recv_timeout(Match::peer(peer), buffer, PATIENCE)
        });
        echoed
            .map(|status| assert!(buffer[..status.len] == sent, "seed {seed}: corrupt echo"))
            .err()
    });
    let (error, noticed) = (error.unwrap(), Instant::now());
    assert!(
        error.kind() == ErrorKind::PeerFailed && error.to_string().contains(&peer.to_string()),
        "seed {seed}: {error}"
    );
    survivor.remove_peer(peer).unwrap();
    noticed - killer.join().unwrap()
}

fn outlive_many() {
    // An hour, so that only the closed socket can explain an error in time.
    let settings = [("peer_timeout", "3600s")];
    let mut bystander = Pair::of(open("shm", &settings), open("shm", &settings));
    bystander.transfer(0, 8);
    let before = holdings();
    let kills = scale("EAGERLINK_TEST_KILLS", 45);
    let slowest = (0..kills).map(|seed| outlive_one(&mut bystander.a, seed)).max().unwrap();
    println!("{kills} kills; the slowest error came after {slowest:?}");
    let start = Instant::now();
    eventually(|| {
        bystander.a.progress();
        assert!(start.elapsed() < PATIENCE / 4, "held {before:?} before, and now {:?}", holdings());
        // `before` can count what the bystanders' handshake was about to close.
        let now = holdings();
        (now.0 <= before.0 && now.1 <= before.1).then_some(())
    });
    bystander.transfer(1, LONGEST);
}

fn survive_kills(prepare: fn()) {
    match starter() {
        Some(survivor) => be_killed(survivor),
        None => alone(|| {
            prepare();
            outlive_many();
        }),
    }
}

#[test]
fn killed_peers_leave_the_survivor_working_and_nothing_behind() {
    survive_kills(|| ());
}

#[test]
fn killed_peers_are_survived_without_process_vm_readv() {
    survive_kills(forbid_process_vm_readv);
}
