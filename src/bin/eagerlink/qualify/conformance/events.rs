//! Completion channels and asynchronous events.

use std::{
    os::fd::{AsRawFd, BorrowedFd},
    time::Duration,
};

use eagerlink::{
    ErrorKind,
    verbs::{CompletionChannel, Event, Inline, Rc, RemoteAccess, Request, Status},
};

use super::rig::{A_WHILE, DEADLINE, End, Pair, Rig, assert_fails};

#[allow(unsafe_code)]
fn is_readable(fd: BorrowedFd<'_>, timeout: Duration) -> bool {
    let mut entry = libc::pollfd { fd: fd.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: `entry` is one valid `pollfd`.
    unsafe { libc::poll(&mut entry, 1, timeout.as_millis() as i32) == 1 }
}

/// A pair whose end `b` reports to `channel`, and has receives posted.
fn pair_on(rig: &Rig, channel: &CompletionChannel) -> Pair {
    let mut b = End::on(channel.completion_queue(256).unwrap(), rig.b.queue_pair());
    (0..4).for_each(|id| b.qp.receive(id, ()).unwrap());
    Pair::connect(End::new(&rig.a, |qp| qp), b)
}

pub fn an_armed_queue_raises_one_event_that_names_it(rig: &Rig) {
    let mut channel = rig.b.completion_channel().unwrap();
    let [idle, mut busy] = [(); 2].map(|()| pair_on(rig, &channel));
    idle.b.cq.arm().unwrap();
    busy.b.cq.arm().unwrap();
    assert_eq!(channel.wait_event(A_WHILE), None);

    busy.a.qp.post(Request::send(())).unwrap();
    assert_eq!(channel.wait_event(DEADLINE), Some(busy.b.cq.id()));
    assert_eq!(busy.success_at_b().id(), 0);

    busy.a.qp.post(Request::send(())).unwrap();
    assert_eq!(busy.success_at_b().id(), 1);
    assert_eq!(channel.wait_event(A_WHILE), None, "it was not armed again");
}

pub fn a_solicited_arming_ignores_other_messages(rig: &Rig) {
    let mut channel = rig.b.completion_channel().unwrap();
    let mut pair = pair_on(rig, &channel);
    pair.b.cq.arm_solicited().unwrap();
    pair.a.qp.post(Request::send(())).unwrap();
    assert_eq!(channel.wait_event(A_WHILE), None);
    pair.a.qp.post(Request::send(()).solicited()).unwrap();
    assert_eq!(channel.wait_event(DEADLINE), Some(pair.b.cq.id()));
}

pub fn a_channels_descriptor_works_with_poll(rig: &Rig) {
    let channel = rig.b.completion_channel().unwrap();
    let (mut pair, fd) = (pair_on(rig, &channel), channel.event_fd().unwrap());
    pair.b.cq.arm().unwrap();
    assert!(!is_readable(fd, Duration::ZERO));
    pair.a.qp.post(Request::send(())).unwrap();
    assert!(is_readable(fd, DEADLINE));
    assert_eq!((channel.next_event(), channel.next_event()), (Some(pair.b.cq.id()), None));
    assert!(!is_readable(fd, Duration::ZERO));
}

pub fn the_flushes_of_a_dropped_or_reset_queue_pair_raise_an_event(rig: &Rig) {
    let mut channel = rig.b.completion_channel().unwrap();
    let [dropped, reset, unarmed, gone] = [(); 4].map(|()| pair_on(rig, &channel));
    let (mut first, mut second) = (dropped.b.cq, reset.b.cq);
    first.arm().and(second.arm_solicited()).and(gone.b.cq.arm()).unwrap();
    drop((dropped.b.qp, unarmed.b.qp, gone.b));
    let _fresh = reset.b.qp.reset().unwrap();

    // A device may have raised events of its own as well.
    let mut fired = Vec::new();
    while is_readable(channel.event_fd().unwrap(), Duration::ZERO) {
        fired.push(channel.next_event().unwrap());
    }
    fired.sort();
    fired.dedup();
    assert_eq!(fired, [first.id().min(second.id()), first.id().max(second.id())]);
    assert_eq!(channel.wait_event(A_WHILE), None);
    for cq in [&mut first, &mut second] {
        assert_eq!(cq.poll().unwrap().unwrap().status(), Status::Flushed);
    }
}

pub fn a_queue_without_a_channel_cannot_be_armed(rig: &Rig) {
    let cq = rig.a.completion_queue(1).unwrap();
    assert_fails(cq.arm(), ErrorKind::InvalidInput, &["no completion channel"]);
}

pub fn taken_and_untaken_events_do_not_block_a_drop(rig: &Rig) {
    let mut channel = rig.b.completion_channel().unwrap();
    let [mut first, mut second] = [(); 2].map(|()| pair_on(rig, &channel));
    for pair in [&mut first, &mut second] {
        pair.b.cq.arm().unwrap();
        pair.a.qp.post(Request::send(())).unwrap();
        drop(pair.success_at_a());
    }
    assert!(channel.wait_event(DEADLINE).is_some());
    // libibverbs would wait here for ever, had the event been acknowledged on the wrong queue.
    drop((first, second, channel));
}

pub fn the_devices_descriptor_works_with_poll(rig: &Rig) {
    let Ok(shared) = rig.b.shared_receive_queue::<Rc>(4, 1) else {
        return assert_eq!(rig.b.capabilities().max_shared_queue_depth, 0);
    };
    let b = End::new(&rig.b, |qp| qp.shared_receives(&shared));
    let (mut pair, fd) = (Pair::connect(End::new(&rig.a, |qp| qp), b), rig.b.event_fd().unwrap());
    (0..2).for_each(|id| shared.receive(id, ()).unwrap());
    shared.arm_limit(2).unwrap();
    assert!(!is_readable(fd, Duration::ZERO));
    pair.a.qp.post(Request::send(())).unwrap();
    drop(pair.success_at_b());
    assert!(is_readable(fd, DEADLINE));
    assert_eq!(rig.b.next_event(), Some(Event::SrqLimitReached(shared.id())));
    assert!(!is_readable(fd, Duration::ZERO));
}

pub fn a_peers_access_violation_raises_an_event(rig: &Rig) {
    let mut pair = rig.pair::<Rc>();
    let memory = rig.b.expose(8, RemoteAccess::READ).unwrap();
    pair.a.qp.post(Request::write(Inline(b"no"), memory.remote())).unwrap();
    assert!(pair.next_at_a().result().is_err());
    if rig.is_soft_roce() {
        return assert_eq!(rig.b.wait_event(A_WHILE).unwrap(), None);
    }
    let violation = Event::QpAccessViolation(pair.b.qp.number());
    while rig.b.wait_event(DEADLINE).unwrap().expect("no such event") != violation {}
}

pub fn one_thread_waits_for_several_channels(rig: &Rig) {
    let [mut quiet, mut busy] = [&rig.a, &rig.b].map(|device| {
        let vectors = device.capabilities().completion_vectors;
        assert_fails(device.completion_channel_on(vectors), ErrorKind::InvalidInput, &["vector"]);
        device.completion_channel_on(vectors - 1).unwrap()
    });
    let cq = busy.completion_queue(256).unwrap();
    let mut qp = rig.b.queue_pair::<Rc>().build(&cq).unwrap();
    assert_eq!(cq.available(), 128);
    qp.receive(0, ()).unwrap();
    cq.arm().unwrap();
    let mut wait = |time| CompletionChannel::wait_any(&mut [&mut quiet, &mut busy], time).unwrap();
    assert_eq!(wait(A_WHILE), None);
    qp.fail().unwrap();
    assert_eq!(wait(DEADLINE), Some((1, cq.id())));
}
