//! What is mapped of a peer, how, and for how long.

use std::{fs, sync::atomic::Ordering::Relaxed, thread, time::Duration};

use super::{client::IDLE_SWEEPS, rig::*};
use crate::{
    ErrorKind,
    provider::{
        Context,
        attributes::*,
        pages::Pages,
        work::{send_flag::*, status::*, *},
    },
    verbs::raw::Block,
};

#[test]
fn what_was_resolved_is_used_without_the_peer_and_let_go_if_it_is_not() {
    let (a, b) = (End::new(), End::new());
    let (qp, peer) = (a.qp(QpKind::Rc, None), b.qp(QpKind::Rc, None));
    let resolve = |number| a.device.resolve(&b.path(), number);
    while !resolve(peer.number()).unwrap() {
        eventually(|| is_readable(a.device.event_fd().unwrap()).then_some(()));
        assert_eq!(a.device.next_event(), None);
    }
    assert_eq!((a.device.next_event(), is_readable(a.device.event_fd().unwrap())), (None, false));
    // The peer's service thread needs this lock to answer.
    let stopped = b.device.registry.inboxes.lock();
    connect(&qp, b.path(), peer.number(), impatient());
    drop((stopped, qp));

    assert_eq!(eventually(|| resolve(999).err()).kind(), ErrorKind::PeerFailed);
    (0..=IDLE_SWEEPS).for_each(|_| a.link_to(&b).sweep());
    eventually(|| a.device.registry.links.lock().all().is_empty().then_some(()));
}

#[test]
fn a_source_is_mapped_read_only_and_no_peer_goes_into_a_core_dump() {
    let (a, b) = (End::new(), End::new());
    let ((_qp, peer), link) = (pair(&a, &b, None), a.link_to(&b));
    let flags = |address: usize| {
        let maps = fs::read_to_string("/proc/self/smaps").unwrap();
        let entry = &maps[maps.find(&format!("\n{address:x}-")).unwrap()..];
        let flags = entry.lines().find(|line| line.starts_with("VmFlags:")).unwrap();
        ["wr", "dd"].map(|flag| flags.split(' ').any(|it| it == flag))
    };
    for (access, writable) in [(Access::REMOTE_READ, false), (ALL, true)] {
        let region = Block::new(&b.domain, Pages::shareable(8).unwrap(), 8, access).unwrap();
        let window = eventually(|| link.window(region.rkey, None).unwrap());
        assert_eq!(flags(window.locate(region.start() as u64) as usize), [writable, true]);
        assert_eq!(flags(region.start() as usize), [true, false]);
    }
    let remote = link.await_inbox(peer.number()).unwrap();
    assert_eq!(flags(std::ptr::from_ref(remote.header()) as usize), [true, true]);
}

#[test]
fn keys_past_the_first_part_of_the_table_work() {
    let (a, b) = (End::new(), End::new());
    let ((qp, _peer), pages) = (pair(&a, &b, None), Pages::private(1).unwrap());
    // SAFETY: the pages outlive the regions.
    let register = || unsafe { b.domain.clone().register(pages.span(1), Access::REMOTE_READ) };
    let _others: Vec<_> = (0..5000).map(|_| register().unwrap()).collect();
    let region = b.block(8);
    post(&qp, aimed(request(opcode::WRITE, 1, SIGNALED), &region, 0), &[sge(b"x")]);
    assert_eq!((a.outcome(), contents(&region, 1)[0]), ((1, SUCCESS), b'x'));
}

#[test]
fn many_requests_for_mappings_at_once_are_all_answered() {
    let (a, b) = (End::new(), End::new());
    let ((qp, _peer), regions) = (pair(&a, &b, None), [8; 40].map(|len| b.block(len)));
    let stopped = b.device.hub.registrations.lock();
    assert!(regions.iter().all(|region| qp.map(target(region), Access::REMOTE_WRITE).is_none()));
    drop(stopped);
    assert!(regions.iter().all(|region| map(&qp, region).covers(region.start() as u64, 8)));
}

#[test]
fn where_direct_reads_are_forbidden_nothing_waits_for_the_peer() {
    let (a, b) = (End::new(), End::new());
    let (qp, peer) = (a.qp(QpKind::Rc, None), b.qp(QpKind::Rc, None));
    connect(&qp, b.path(), peer.number(), impatient());
    connect(&peer, a.path(), qp.number(), impatient());
    a.link_to(&b).await_greeting().unwrap().memory.may_read_directly.store(false, Relaxed);
    let private =
        Block::new(&b.domain, Pages::private(1).unwrap(), 1, Access::REMOTE_READ).unwrap();
    let (mappable, mut byte) = (b.block(1), [1]);
    // SAFETY: the length is that of the temporary.
    let read_now = |region| unsafe { qp.read_now(target(region), [0].as_mut_ptr(), 1) };

    let stopped = b.device.hub.registrations.lock();
    assert!(!read_now(&private) && !read_now(&mappable));
    post(&qp, aimed(request(opcode::READ, 1, SIGNALED), &private, 0), &[sge(&raw mut byte[..])]);
    for _ in 0..10 {
        assert!(a.poll().is_none());
        thread::sleep(Duration::from_millis(2));
    }
    drop(stopped);
    assert_eq!((a.outcome(), byte), ((1, SUCCESS), [0]));
    eventually(|| read_now(&mappable).then_some(()));
}
