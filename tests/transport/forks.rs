//! Whatever a forked child does with what it inherited, the parent and its peers go on.
#![allow(unsafe_code)]

use std::{
    mem,
    panic::{self, AssertUnwindSafe},
};

use eagerlink::{Envelope, ErrorKind, Match, SharedEndpoint};

use crate::support::{PATIENCE, Pair, alone, open, pattern};

/// Runs `act` in a child, which must neither panic nor hang.
fn in_child(act: impl FnOnce()) {
    // SAFETY: the child leaves by `_exit`, and the parent reaps it.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(PATIENCE.as_secs() as u32);
            libc::_exit(panic::catch_unwind(AssertUnwindSafe(act)).is_err().into());
        }
        let mut status = 1;
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
    }
}

fn panics<T>(act: impl FnOnce() -> T) -> bool {
    panic::catch_unwind(AssertUnwindSafe(act)).is_err()
}

#[test]
fn a_child_that_exits_or_drops_everything_leaves_the_parent_alone() {
    alone(|| {
        let mut pair = Pair::on("shm", &[]).warm();
        let (buffer, window) = (pair.a.alloc(100_000).unwrap(), pair.b.create_window(8).unwrap());
        let mut all = Some((pair, buffer, window));
        // SAFETY: it is the child's last call.
        in_child(|| unsafe { libc::exit(0) });
        in_child(|| drop(all.take()));
        let (mut pair, buffer, window) = all.unwrap();
        pair.transfer(1, 8);
        pair.a.start_send(Envelope::new(pair.to_b, 2), buffer);
        assert_eq!(pair.b.recv(Match::any(), &mut vec![0; 100_000]).unwrap().tag, 2);
        let remote = pair.a.remote_window(&window.key()).unwrap();
        assert_eq!(pair.a.fetch_add(&remote, 0, 1).unwrap(), 0);
    });
}

#[test]
fn every_call_of_a_child_is_refused_and_touches_nothing_of_the_parents() {
    alone(|| {
        // One direction has a ring, the other the send channel, and a message waits in each.
        let mut pair = Pair::on("shm", &[]).warm();
        let mut window = pair.b.create_window(8).unwrap();
        let remote = pair.a.remote_window(&window.key()).unwrap();
        let mut buffer = pair.a.alloc(4096).unwrap();
        let pending = pair.a.start_recv(Match::any().tag(9), vec![0; 8]);
        pair.b.send(pair.to_a, 1, b"parent's").unwrap();
        pair.a.send(pair.to_b, 1, b"parent's").unwrap();
        in_child(|| {
            let Pair { a, b, to_b, to_a } = &mut pair;
            for (endpoint, peer) in [(&mut *a, *to_b), (&mut *b, *to_a)] {
                let (envelope, wanted) = (Envelope::new(peer, 666), Match::peer(peer));
                assert_eq!(endpoint.try_recv_fast(wanted, &mut [0; 8]), None);
                let requests = [
                    endpoint.start_send(envelope, b"child's".to_vec()),
                    endpoint.start_recv(wanted, vec![0; 8]),
                ];
                let started = requests.map(|it| endpoint.test(it).unwrap().unwrap().result.err());
                let errors = [
                    endpoint.send(peer, 666, b"child's").err(),
                    endpoint.send_with(envelope, &[0; 100_000], None).err(),
                    endpoint.try_send(envelope, b"child's").err(),
                    endpoint.recv(wanted, &mut [0; 8]).err(),
                    endpoint.recv_timeout(Match::any(), &mut [0; 8], PATIENCE).err(),
                    endpoint.probe(wanted).err(),
                    endpoint.claim(wanted).err(),
                    endpoint.wait(pending, None).err(),
                    endpoint.put(&remote, 0, b"child's").err(),
                    endpoint.get(&remote, 0, &mut [0]).err(),
                    endpoint.fetch_add(&remote, 0, 1).err(),
                    endpoint.flush(&remote).err(),
                    endpoint.alloc(1).err(),
                    endpoint.create_window(1).err(),
                    endpoint.add_peer(&endpoint.address()).err(),
                    endpoint.peer_info(peer).err(),
                    endpoint.remove_peer(peer).err(),
                    endpoint.event_fd().err(),
                    window.write(0, b"child's").err(),
                ];
                for (call, error) in errors.into_iter().chain(started).enumerate() {
                    let error = error.unwrap_or_else(|| panic!("call {call} went through"));
                    assert!(error.kind() == ErrorKind::InvalidInput, "call {call}: {error}");
                    assert!(error.to_string().contains("forked child"), "call {call}: {error}");
                }
                assert!(!endpoint.progress() && !endpoint.prepare_to_wait());
                assert!(!endpoint.cancel(pending) && endpoint.wait_any(None).is_none());
            }
            assert!(panics(|| buffer.fill(1)));
            let inherited = mem::replace(a, open("shm", &[]));
            assert_eq!(inherited.close(PATIENCE).unwrap_err().kind(), ErrorKind::InvalidInput);
        });
        let mut bytes = [9; 8];
        window.read(0, &mut bytes).unwrap();
        assert!(bytes == [0; 8] && buffer[..] == [0; 4096]);
        for _ in 0..2 {
            assert_eq!(pair.b.recv(Match::any().tag(1), &mut bytes).unwrap().len, 8);
            (2..200).for_each(|seed| pair.transfer(10 + seed, 8));
            assert_eq!(pair.b.probe(Match::any()).unwrap(), None);
            pair = pair.reversed();
        }
    });
}

#[test]
fn a_child_does_not_wait_for_the_lock_of_a_shared_endpoint() {
    alone(|| {
        let shared = SharedEndpoint::new(open("shm", &[]));
        shared.with(|_| {
            in_child(|| {
                let error = shared.recv(Match::any(), &mut []).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::InvalidInput);
                assert!(panics(|| shared.with(|_| ())));
            });
        });
    });
}

#[test]
fn a_child_can_open_an_endpoint_of_its_own_and_reach_its_parent() {
    alone(|| {
        let mut parent = open("shm", &[]);
        in_child(|| {
            let mut own = open("shm", &[]);
            let (peer, mut buffer) =
                (own.add_peer(&parent.address()).unwrap(), own.alloc(99).unwrap());
            buffer.copy_from_slice(&pattern(1, 99));
            own.send(peer, 1, &buffer).unwrap();
            assert!(parent.probe(Match::any()).is_err());
            own.close(PATIENCE).unwrap();
        });
        let mut got = [0; 99];
        parent.recv_timeout(Match::any(), &mut got, PATIENCE).unwrap();
        assert_eq!(got[..], pattern(1, 99));
    });
}
