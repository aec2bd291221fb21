//! Peers that die, fork or write nonsense.

use std::{os::fd::AsFd, sync::atomic::Ordering::Relaxed, thread};

use super::{
    connected::has_accepted,
    layout::Arrivals,
    remote::RemoteInbox,
    rig::*,
    staging::{Record, Staging},
};
use crate::{
    ErrorKind,
    provider::{
        attributes::*,
        pages::Pages,
        work::{send_flag::*, status::*, *},
    },
    units::Retry,
};

fn staging(remote: &RemoteInbox) -> &Staging {
    let Arrivals::Connected(staging) = &remote.mailbox.arrivals else { panic!("it is UD") };
    staging
}

#[test]
fn what_a_closed_peer_staged_is_received_and_later_requests_fail() {
    let (a, b) = (End::new(), End::new());
    let ((qp, peer), mut buffer) = (pair(&a, &b, None), [0; 3]);
    receive(peer.recv_poster(), 1, &mut buffer[..]);
    send(&qp, 1, b"bye");
    let (gid, path) = (a.device.hub.gid, a.path());
    drop((qp, a));
    b.await_event(Event::PeerGone(gid));
    send(&peer, 2, b"x");
    let mut outcomes = [b.outcome(), b.outcome()];
    outcomes.sort_unstable();
    assert_eq!((outcomes, &buffer), ([(1, SUCCESS), (2, RETRY_EXCEEDED)], b"bye"));

    drop(peer);
    eventually(|| b.device.registry.links.lock().all().is_empty().then_some(()));
    assert_eq!(b.domain.clone().create_ah(&path).err().unwrap().kind(), ErrorKind::PeerFailed);
    let late = b.qp(QpKind::Rc, None);
    connect(&late, path, 2, Retry::default());
    send(&late, 3, b"x");
    assert_eq!(b.outcome(), (3, RETRY_EXCEEDED));
}

#[test]
fn a_shared_receive_that_a_dead_sender_claimed_is_offered_again() {
    let (a, b) = (End::new(), End::new());
    let srq = b.domain.clone().create_srq(2, 1).unwrap();
    let (doomed, healthy) = (pair(&a, &b, Some(&srq)), pair(&a, &b, Some(&srq)));
    let mut buffer = [0; 1];
    receive(srq.poster(), 99, &mut buffer[..]);
    let link = a.link_to(&b);
    let remote = link.await_inbox(doomed.1.number()).unwrap();
    link.claim(&remote, remote.header().phase().epoch()).unwrap();
    // The ring of offers wraps onto the claim.
    for id in 0..10 {
        receive(srq.poster(), id, &mut buffer[..]);
        send(&healthy.0, id, b"x");
        assert_eq!((a.outcome(), b.outcome()), ((id, SUCCESS), (id, SUCCESS)));
    }
    drop(doomed);
    send(&healthy.0, 10, b"x");
    assert_eq!(b.outcome(), (99, SUCCESS));
}

#[test]
fn a_corrupt_record_fails_its_queue_pair_alone() {
    for bad_length in [true, false] {
        let (a, b) = (End::new(), End::new());
        let (victim, healthy, mut buffer) = (pair(&a, &b, None), pair(&a, &b, None), [0; 1]);
        receive(victim.1.recv_poster(), 1, &mut buffer[..]);
        let link = a.link_to(&b);
        let remote = link.await_inbox(victim.1.number()).unwrap();
        let (staging, epoch) = (staging(&remote), remote.header().phase().epoch());
        staging.push(Record { epoch, slot: 77, ..Record::default() }, drop);
        if bad_length {
            staging.presence(0).store(u64::MAX, Relaxed);
        }
        link.notify(&remote, false);
        assert_eq!(b.outcome(), (1, FLUSHED));
        b.await_event(Event::QpFatal(victim.1.number()));

        receive(healthy.1.recv_poster(), 2, &mut buffer[..]);
        send(&healthy.0, 2, b"x");
        assert_eq!(b.outcome(), (2, SUCCESS));
    }
}

#[test]
fn a_file_that_could_shrink_or_is_too_small_is_not_mapped() {
    let unsealed = tempfile::tempfile().unwrap();
    unsealed.set_len(4096).unwrap();
    assert!(Pages::of_peer(unsealed.as_fd(), 0, 1, true).is_err());
    let pages = Pages::shareable(1).unwrap();
    assert!(Pages::of_peer(pages.file().unwrap(), 0, pages.len(), true).is_ok());
    assert!(Pages::of_peer(pages.file().unwrap(), 0, pages.len() + 1, true).is_err());
}

#[test]
fn a_deregistered_region_is_unmapped_without_a_call_on_the_reader() {
    let (a, b) = (End::new(), End::new());
    let ((qp, _peer), region) = (pair(&a, &b, None), b.block(8));
    map(&qp, &region);
    let window =
        std::sync::Arc::downgrade(&a.link_to(&b).window(region.rkey, None).unwrap().unwrap());
    drop(region);
    eventually(|| {
        thread::sleep(std::time::Duration::from_millis(10));
        (window.strong_count() == 0).then_some(())
    });
}

#[test]
fn dropping_everything_in_a_forked_child_leaves_the_parent_working() {
    let (a, b) = (End::new(), End::new());
    let ((qp, peer), region) = (pair(&a, &b, None), b.block(8));
    // SAFETY: the child only drops its copies and exits.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let _ = peer.modify(&Transition::Error);
        drop((qp, peer, region, a, b));
        // SAFETY: the call takes no pointer.
        unsafe { libc::_exit(0) };
    }
    let mut status = -1;
    // SAFETY: the pointer is to a local.
    let mut reap = || unsafe { libc::waitpid(child, &mut status, libc::WNOHANG) };
    eventually(|| (reap() == child).then_some(()));
    assert_eq!(status, 0);
    post(&qp, aimed(request(opcode::WRITE, 1, SIGNALED), &region, 0), &[sge(b"x")]);
    assert_eq!((a.outcome(), contents(&region, 1)[0]), ((1, SUCCESS), b'x'));
}

#[test]
fn a_record_that_a_failed_queue_pair_discards_is_not_reported_as_accepted() {
    let (a, b) = (End::new(), End::new());
    let ((_qp, peer), mut buffer) = (pair(&a, &b, None), [0; 1]);
    receive(peer.recv_poster(), 1, &mut buffer[..]);
    let link = a.link_to(&b);
    let remote = link.await_inbox(peer.number()).unwrap();
    let epoch = remote.header().phase().epoch();
    peer.modify(&Transition::Error).unwrap();
    assert_eq!(b.outcome(), (1, FLUSHED));
    let end = staging(&remote).push(Record { epoch, ..Record::default() }, drop);
    link.notify(&remote, false);
    assert!(b.poll().is_none());
    assert!(!has_accepted(&remote, staging(&remote), epoch, end));
}

#[test]
fn a_stopped_peer_is_waited_for_once_and_used_again_when_it_answers() {
    let (a, b) = (End::new(), End::new());
    let (peer, link) = (b.qp(QpKind::Ud, None), a.link_to(&b));
    // The peer's service thread needs this lock to answer.
    let stopped = b.device.registry.inboxes.lock();
    let start = std::time::Instant::now();
    for _ in 0..20 {
        assert_eq!(link.await_inbox(peer.number()).err().unwrap().kind(), ErrorKind::TimedOut);
    }
    assert!(start.elapsed().as_secs() < 50, "every request waited");
    drop(stopped);
    assert_eq!(eventually(|| link.await_inbox(peer.number()).ok()).number, peer.number());
}
