//! Running short of descriptors, address space, stack and socket buffers.

use std::{fs::File, thread, time::Duration};

use rustix::{
    net::sockopt::set_socket_send_buffer_size,
    process::{Resource, Rlimit, getrlimit, setrlimit},
    time::{ClockId, clock_gettime},
};

use super::rig::*;
use crate::{
    Error, ErrorKind,
    provider::{
        Context,
        attributes::QpKind,
        pages::Pages,
        shm::{self, device::Device},
        work::{send_flag::*, status::*, *},
    },
    units::Retry,
};

fn limit(resource: Resource, current: Option<u64>) {
    setrlimit(resource, Rlimit { current, ..getrlimit(resource) }).unwrap();
}

#[track_caller]
fn assert_names(error: Option<Error>, limit: &str) {
    let error = error.expect("it must fail");
    assert!(error.kind() == ErrorKind::Exhausted && error.to_string().contains(limit), "{error:?}");
}

fn address_space() -> u64 {
    let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
    pages.split(' ').next().unwrap().parse::<u64>().unwrap() * rustix::param::page_size() as u64
}

fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

#[test]
fn no_wake_is_lost_when_many_sleepers_have_not_read_theirs() {
    let a = End::new();
    set_socket_send_buffer_size(&a.device.hub.waker, 1).unwrap();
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
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

#[test]
fn running_out_of_descriptors_is_recoverable_and_does_not_spin() {
    alone(|| {
        let (a, b) = (End::new(), End::new());
        limit(Resource::Nofile, Some(64));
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
            // All at once, or accepting could take the one that connecting needs next.
            limit(Resource::Nofile, Some(128));
            assert!(connecting.join().unwrap());
        });
    });
}

#[test]
fn a_mailbox_that_finds_no_descriptor_is_not_blamed_on_the_peer() {
    alone(|| {
        let (a, b) = (End::new(), End::new());
        let (_link, qp) = (a.domain.clone().create_ah(&b.path()).unwrap(), b.qp(QpKind::Ud, None));
        limit(Resource::Nofile, Some(64));
        let hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        let resolve = || a.device.resolve(&b.path(), qp.number());
        assert_names(Some(eventually(|| resolve().err())), "ulimit -n");
        drop(hoard);
        eventually(|| resolve().ok().filter(|&done| done));
    });
}

#[test]
fn a_limit_on_file_size_is_an_error_that_names_it() {
    alone(|| {
        limit(Resource::Fsize, Some(64 << 10));
        assert_names(shm::open().err(), "ulimit -f");
        assert!(Pages::shareable(64 << 10).is_ok());
        assert_names(Pages::shareable((64 << 10) + 1).err(), "ulimit -f");
    });
}

#[test]
fn a_cap_on_address_space_is_an_error_that_names_it_and_is_not_blamed_on_the_peer() {
    alone(|| {
        let (a, b) = (End::new(), End::new());
        let (qp, peer, large) = (a.qp(QpKind::Rc, None), b.qp(QpKind::Rc, None), b.block(1 << 30));
        connect(&qp, b.path(), peer.number(), impatient());
        connect(&peer, a.path(), qp.number(), Retry::default());
        limit(Resource::As, Some(address_space() + (1 << 20)));
        assert_names(Pages::private(1 << 30).err(), "ulimit -v");
        assert_names(Device::open().err(), "ulimit -v");
        // A read needs no mapping.
        let mut byte = [1];
        post(&qp, aimed(request(opcode::READ, 1, SIGNALED), &large, 0), &[sge(&raw mut byte[..])]);
        assert_eq!((a.outcome(), byte), ((1, SUCCESS), [0]));
        post(&qp, aimed(request(opcode::WRITE, 2, INLINE), &large, 0), &[sge(b"x")]);
        assert_eq!(a.outcome(), (2, LOCAL_OPERATION));
    });
}

#[test]
fn a_peer_with_rings_costs_two_descriptors_and_under_four_megabytes() {
    alone(|| {
        const PEERS: usize = 16;
        let ends: Vec<_> = (0..=PEERS).map(|_| End::new()).collect();
        let srqs: Vec<_> =
            ends.iter().map(|end| end.domain.clone().create_srq(4096, 1).unwrap()).collect();
        let controls: Vec<_> = ends.iter().map(|end| end.datagram_qp(256)).collect();
        // Each thread has taken its heap's address space by then.
        ends.iter().for_each(|end| drop(pair(end, end, None)));
        eventually(|| {
            ends.iter().all(|end| end.device.registry.links.lock().all().is_empty()).then_some(())
        });
        let before = (descriptors(), address_space());
        let mut held = Vec::new();
        for peer in 1..=PEERS {
            let qps = [0, peer].map(|side| ends[side].qp(QpKind::Rc, Some(&srqs[side])));
            qps.iter().for_each(|qp| qp.connect_once());
            let sides = [(0, peer, &qps[0], &qps[1]), (peer, 0, &qps[1], &qps[0])];
            for (_, far, qp, other) in sides {
                connect(qp, ends[far].path(), other.number(), Retry::default());
            }
            let rest = sides.map(|(near, far, qp, _)| {
                let mut ring = ends[far].block(512 << 10);
                ring.share_once();
                (ends[near].address(ends[far].path(), controls[far].number()), map(qp, &ring), ring)
            });
            held.push((qps, rest));
        }
        // Both ends of each connection are in this process.
        eventually(|| (descriptors() <= before.0 + 2 * 2 * PEERS).then_some(()));
        let each = (address_space() - before.1) / (2 * PEERS as u64);
        assert!(each < 4_000_000, "{each} bytes");
        for ([qp, _], [(_, _, ring), _]) in &held {
            post(qp, aimed(request(opcode::WRITE, 0, INLINE), ring, 0), &[sge(b"x")]);
            assert_eq!(contents(ring, 1), b"x");
        }
    });
}

#[test]
fn opening_connecting_and_closing_fit_a_small_stack() {
    alone(|| {
        let work = || drop(pair(&End::new(), &End::new(), None));
        thread::Builder::new().stack_size(16 << 10).spawn(work).unwrap().join().unwrap();
    });
}
