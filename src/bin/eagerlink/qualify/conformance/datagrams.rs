//! UD queue pairs.

use std::{
    hash::{BuildHasher, RandomState},
    net::Ipv4Addr,
};

use eagerlink::{
    ErrorKind,
    units::Gid,
    verbs::{Destination, Inline, Request, Status, Ud},
};

use super::rig::{A_WHILE, DEADLINE, Pair, Rig, assert_fails, filled, pattern};

fn send_to_b(pair: &mut Pair<Ud>, bytes: &[u8]) {
    let to_b = pair.a.qp.destination(&pair.b.qp.address()).unwrap();
    let buffer = filled(pair.a.qp.device(), bytes);
    pair.a.qp.post(Request::send_to(buffer, &to_b)).unwrap();
    // The send keeps its address handle alive.
    drop(to_b);
    drop(pair.success_at_a());
}

pub fn a_datagram_fills_a_buffer_of_exactly_its_size(rig: &Rig) {
    let mut pair = rig.datagram_pair(|qp| qp);
    for len in [0, 1, 41, pair.a.qp.max_message()] {
        let bytes = pattern(len, len);
        pair.b.qp.receive(0, rig.b.buffer(len.max(1)).unwrap()).unwrap();
        send_to_b(&mut pair, &bytes);
        let received = pair.success_at_b();
        assert_eq!(received.byte_len(), len);
        assert_eq!(received.source_qp_number(), Some(pair.a.qp.number()));
        assert_eq!(received.buffer().unwrap()[..], bytes);
    }
}

pub fn a_datagram_is_scattered_after_its_header(rig: &Rig) {
    let mut pair = rig.datagram_pair(|qp| qp.receive_segments(2));
    pair.b.qp.receive(0, [3, 9].map(|len| rig.b.buffer(len).unwrap())).unwrap();
    send_to_b(&mut pair, b"headbody");
    let pieces: Vec<_> = pair.success_at_b().into_buffers().map(|it| it.to_vec()).collect();
    assert_eq!(pieces, [&b"hea"[..], b"dbody"]);
}

pub fn a_reply_reaches_the_sender(rig: &Rig) {
    let mut pair = rig.datagram_pair(|qp| qp.qkey(0x1234));
    pair.a.qp.receive(0, rig.a.buffer(8).unwrap()).unwrap();
    pair.b.qp.receive(0, ()).unwrap();
    send_to_b(&mut pair, b"");
    let question = pair.success_at_b();
    let back = pair.b.qp.reply_to(&question).unwrap();
    pair.b.qp.post(Request::send_to(Inline(b"answer"), &back).immediate(5)).unwrap();
    let answer = pair.success_at_a();
    assert_eq!((&answer.buffer().unwrap()[..], answer.immediate()), (&b"answer"[..], Some(5)));

    let sent = pair.success_at_b();
    assert_fails(pair.b.qp.reply_to(&sent), ErrorKind::InvalidInput, &["received datagram"]);
}

pub fn a_datagram_with_a_wrong_qkey_or_no_receive_is_dropped(rig: &Rig) {
    let mut pair = rig.datagram_pair(|qp| qp);
    send_to_b(&mut pair, b"no receive");
    pair.assert_quiet(A_WHILE);

    pair.b.qp.receive(0, rig.b.buffer(64).unwrap()).unwrap();
    let wrong = pair.a.qp.destination(&pair.b.qp.address()).unwrap().with_qkey(1);
    pair.a.qp.post(Request::send_to(Inline(b"wrong key"), &wrong)).unwrap();
    drop(pair.success_at_a());
    pair.assert_quiet(A_WHILE);
    send_to_b(&mut pair, b"right");
    assert_eq!(pair.received(), b"right");
}

pub fn a_datagram_past_the_mtu_is_refused(rig: &Rig) {
    let mut pair = rig.datagram_pair(|qp| qp);
    let to_b = pair.a.qp.destination(&pair.b.qp.address()).unwrap();
    let mtu = rig.a.mtu().bytes() as usize;
    let refused = pair.a.qp.post(Request::send_to(filled(&rig.a, &pattern(0, mtu + 1)), &to_b));
    assert_fails(refused, ErrorKind::InvalidInput, &[&format!("the {mtu} of one message")]);
}

pub fn a_datagram_too_long_for_its_receive_does_not_overflow(rig: &Rig) {
    let mut pair = rig.datagram_pair(|qp| qp);
    pair.b.qp.receive(0, filled(&rig.b, &[0; 100]).slice(0..10)).unwrap();
    send_to_b(&mut pair, &[1; 11]);
    let mut expected = Status::LocalLength;
    if rig.is_soft_roce() {
        pair.assert_quiet(A_WHILE);
        pair.b = pair.b.then(|qp| qp.reset().and_then(|qp| qp.activate()).unwrap());
        expected = Status::Flushed;
    }
    let failed = pair.next_at_b();
    assert_eq!((failed.status(), failed.source_qp_number()), (expected, None));
    let mut buffer = failed.into_buffer().unwrap();
    buffer.set_len(100).unwrap();
    assert_eq!(buffer[10..], [0; 90]);
}

pub fn multicast_reaches_a_member_until_it_detaches(rig: &Rig) {
    let mut pair = rig.datagram_pair(|qp| qp);
    let (group, lid, delivered) = rig.multicast_group();
    let attached = pair.b.qp.attach_multicast(group, lid);
    if !rig.b.capabilities().multicast {
        return assert_fails(attached, ErrorKind::Unsupported, &["no multicast"]);
    }
    attached.unwrap();
    // Nothing is sent to a LID that on a real subnet may be another group's.
    if delivered.is_none() {
        return pair.b.qp.detach_multicast(group, lid).unwrap();
    }
    let everyone = pair.a.qp.multicast_destination(group, lid).unwrap();
    (0..2).for_each(|_| pair.b.qp.receive(0, rig.b.buffer(8).unwrap()).unwrap());
    pair.a.qp.post(Request::send_to(Inline(b"all"), &everyone).unsignalled()).unwrap();
    assert_eq!(pair.received(), b"all");
    pair.b.qp.detach_multicast(group, lid).unwrap();
    pair.a.qp.post(Request::send_to(Inline(b"none"), &everyone).unsignalled()).unwrap();
    pair.assert_quiet(A_WHILE);
    // A member can be dropped as it is.
    pair.b.qp.attach_multicast(group, lid).unwrap();
}

pub fn a_completion_names_its_sender(rig: &Rig) {
    let mut pair = rig.datagram_pair(|qp| qp.service_level(0));
    pair.b.qp.receive(0, ()).unwrap();
    let to_b = pair.a.qp.destination(&pair.b.qp.address()).unwrap();
    pair.a.qp.post(Request::send_to((), &to_b)).unwrap();
    assert_eq!(pair.success_at_a().source_port(), None);
    let received = pair.success_at_b();
    let (seen, real) = (received.source_port().unwrap(), rig.a.address());
    // Params may add a global route header where the port needs none.
    let gid = if real.is_global() || seen.is_global() { real.gid() } else { Gid::default() };
    assert_eq!((seen.lid(), seen.gid()), (real.lid(), gid));
    assert_eq!((received.multicast_group(), received.service_level()), (None, Some(0)));
}

/// Sends to a group that `b` is in, and has it answer.
fn ask_the_group(pair: &mut Pair<Ud>, group: &Destination) {
    pair.a.qp.receive(0, pair.a.qp.device().buffer(8).unwrap()).unwrap();
    pair.b.qp.receive(0, ()).unwrap();
    pair.a.qp.post(Request::send_to((), group).unsignalled()).unwrap();
    let question = pair.success_at_b();
    assert_eq!(question.multicast_group(), Some(group.port().gid()));
    assert_eq!(question.source_port().unwrap().gid(), pair.a.qp.device().gid());
    let back = pair.b.qp.reply_to(&question).unwrap();
    pair.b.qp.post(Request::send_to(Inline(b"here"), &back).unsignalled()).unwrap();
    assert_eq!(&pair.success_at_a().buffer().unwrap()[..], b"here");
}

pub fn a_reply_to_a_multicast_reaches_the_sender(rig: &Rig) {
    let mut pair = rig.datagram_pair(|qp| qp);
    let (group, lid, Some(_delivered)) = rig.multicast_group() else { return };
    pair.b.qp.attach_multicast(group, lid).unwrap();
    let everyone = pair.a.qp.multicast_destination(group, lid).unwrap();
    ask_the_group(&mut pair, &everyone);
}

pub fn a_joined_group_is_heard_until_it_is_left(rig: &Rig) {
    let mut pair = rig.datagram_pair(|qp| qp);
    // Other hosts may run this case at the same time.
    let [high, low, ..] = RandomState::new().hash_one(()).to_le_bytes();
    let group = Ipv4Addr::new(239, 193, high, low).to_ipv6_mapped().into();
    let joined = pair.b.qp.join_multicast(group, DEADLINE);
    if !rig.b.capabilities().multicast {
        return assert_fails(joined, ErrorKind::Unsupported, &["no multicast"]);
    }
    if joined.is_err() && !rig.is_managed() {
        return assert_fails(joined, ErrorKind::Unavailable, &["239.193.", "rdma_cm"]);
    }
    let everyone = pair.a.qp.join_multicast_to_send(group, DEADLINE).unwrap();
    assert_eq!(joined.unwrap().port(), everyone.port());
    ask_the_group(&mut pair, &everyone);

    pair.b.qp.leave_multicast(group).unwrap();
    pair.b.qp.receive(0, ()).unwrap();
    pair.a.qp.post(Request::send_to((), &everyone).unsignalled()).unwrap();
    pair.assert_quiet(A_WHILE);
    assert_fails(pair.b.qp.leave_multicast(group), ErrorKind::InvalidInput, &["has not joined"]);
    let host = pair.b.qp.join_multicast("10.0.0.1".parse().unwrap(), DEADLINE);
    assert_fails(host, ErrorKind::InvalidInput, &["no multicast group"]);
    // A member can be dropped as it is.
    pair.b.qp.join_multicast(group, DEADLINE).unwrap();
}
