//! Many writers to one UD queue pair.

use std::thread;

use super::{cells::Cells, layout::Arrivals, remote::RemoteInbox, rig::*, staging::Record};
use crate::provider::{
    attributes::*,
    work::{status::*, *},
};

fn cells(remote: &RemoteInbox) -> &Cells {
    let Arrivals::Datagrams(cells) = &remote.mailbox.arrivals else { panic!("it is not UD") };
    cells
}

#[test]
fn a_writer_that_stops_in_mid_copy_holds_up_nobody_and_arrives_later() {
    let (a, b) = (End::new(), End::new());
    let (qp, peer, mut buffer) = (a.datagram_qp(1), b.datagram_qp(1), [0; GRH_BYTES + 1]);
    let (to, link) = (a.address(b.path(), peer.number()), a.link_to(&b));
    let remote = link.await_inbox(peer.number()).unwrap();
    receive(peer.recv_poster(), 0, &mut buffer[..]);
    let epoch = remote.header().phase().epoch();
    let record = Record { len: buffer.len() as u32, epoch, ..Record::default() };
    let appended = cells(&remote).push(cells(&remote).take(u32::MAX).unwrap(), record, |payload| {
        // SAFETY: a cell has room for it.
        unsafe { payload.add(GRH_BYTES).write(255) };
        // Several laps of the cells and of their ring.
        for id in 0..100 {
            send_datagram(&qp, &to, peer.number(), &[id]);
            assert_eq!((b.outcome(), buffer[GRH_BYTES]), ((id.into(), SUCCESS), id));
            receive(peer.recv_poster(), u64::from(id) + 1, &mut buffer[..]);
        }
    });
    link.notify(&remote, false);
    assert_eq!((appended, b.outcome(), buffer[GRH_BYTES]), (true, (100, SUCCESS), 255));
}

#[test]
fn a_dead_writers_cells_come_back_and_what_it_had_sent_is_received() {
    let (a, dying, b) = (End::new(), End::new(), End::new());
    let (qp, peer, mut buffer) = (a.datagram_qp(1), b.datagram_qp(2), [0; GRH_BYTES + 1]);
    (1..=2).for_each(|id| receive(peer.recv_poster(), id, &mut buffer[..]));
    let (last_words, link) = (dying.address(b.path(), peer.number()), dying.link_to(&b));
    send_datagram(&dying.datagram_qp(1), &last_words, peer.number(), b"d");
    let (remote, greeting) =
        (link.await_inbox(peer.number()).unwrap(), link.await_greeting().unwrap());
    while cells(&remote).take(greeting.client).is_some() {}
    drop((last_words, link, dying));

    let to = a.address(b.path(), peer.number());
    eventually(|| {
        send_datagram(&qp, &to, peer.number(), b"a");
        (cells(&remote).waiting(0).count() == 2).then_some(())
    });
    assert_eq!((b.outcome(), buffer[GRH_BYTES]), ((1, SUCCESS), b'd'));
    let completion = eventually(|| b.poll());
    let (header, payload) = buffer.split_first_chunk().unwrap();
    let back = b.domain.reply_path(1, &completion, header).unwrap();
    assert_eq!((payload, back.global.unwrap().gid), (&b"a"[..], a.device.hub.gid));
}

#[test]
fn concurrent_writers_fill_the_receives_in_order_and_lose_nothing() {
    const EACH: usize = 500;
    let b = End::new();
    let (peer, mut buffers) = (b.datagram_qp(4 * EACH as u32), vec![[0; GRH_BYTES + 3]; 4 * EACH]);
    (0..)
        .zip(&mut buffers)
        .for_each(|(id, buffer)| receive(peer.recv_poster(), id, &mut buffer[..]));
    let (path, number, mut next) = (b.path(), peer.number(), [0; 4]);
    thread::scope(|scope| {
        for writer in 0..4 {
            scope.spawn(move || {
                let a = End::new();
                let (qp, to) = (a.datagram_qp(1), a.address(path, number));
                for [low, high] in (0..EACH as u16).map(u16::to_le_bytes) {
                    send_datagram(&qp, &to, number, &[writer, low, high]);
                }
            });
        }
        (0..4 * EACH as u64).for_each(|id| assert_eq!(b.outcome(), (id, SUCCESS)));
    });
    for [.., writer, low, high] in buffers {
        assert_eq!(u16::from_le_bytes([low, high]), next[usize::from(writer)]);
        next[usize::from(writer)] += 1;
    }
}

#[test]
fn a_datagram_of_a_bad_length_or_an_old_epoch_takes_no_receive() {
    let (a, b) = (End::new(), End::new());
    let (qp, peer, mut buffer) = (a.datagram_qp(1), b.datagram_qp(1), [0; GRH_BYTES + 1]);
    let (to, link) = (a.address(b.path(), peer.number()), a.link_to(&b));
    let remote = link.await_inbox(peer.number()).unwrap();
    receive(peer.recv_poster(), 1, &mut buffer[..]);
    let epoch = remote.header().phase().epoch();
    for (len, epoch) in [(u32::MAX, epoch), (0, epoch + 1)] {
        let record = Record { len, epoch, ..Record::default() };
        assert!(cells(&remote).push(cells(&remote).take(1).unwrap(), record, drop));
        link.notify(&remote, false);
        assert!(b.poll().is_none());
    }
    send_datagram(&qp, &to, peer.number(), b"x");
    peer.modify(&Transition::Reset).unwrap();
    initialise(&peer);
    peer.modify(&Transition::Rtr(None)).unwrap();
    receive(peer.recv_poster(), 2, &mut buffer[..]);
    send_datagram(&qp, &to, peer.number(), b"y");
    assert_eq!((b.outcome(), buffer[GRH_BYTES]), ((2, SUCCESS), b'y'));
}

#[test]
fn a_datagram_that_will_fail_wakes_a_queue_armed_for_solicited_messages() {
    let (a, b) = (End::new(), End::new());
    let (qp, peer, mut buffer) = (a.datagram_qp(1), b.datagram_qp(2), [0; GRH_BYTES + 1]);
    let to = a.address(b.path(), peer.number());
    (1..=2).for_each(|id| receive(peer.recv_poster(), id, &mut buffer[..]));
    b.cq.arm(true).unwrap();
    for (bytes, wakes) in [(&b"x"[..], false), (b"xx", true)] {
        send_datagram(&qp, &to, peer.number(), bytes);
        assert_eq!(is_readable(b.channel.fd().unwrap()), wakes);
    }
    assert_eq!([b.outcome(), b.outcome()], [(1, SUCCESS), (2, LOCAL_LENGTH)]);
}

#[test]
fn a_sender_that_prepares_nothing_and_keeps_no_address_handle_gets_through() {
    let (a, b) = (End::new(), End::new());
    let (qp, peer, mut buffer) = (a.datagram_qp(1), b.datagram_qp(1), [0; GRH_BYTES]);
    receive(peer.recv_poster(), 1, &mut buffer[..]);
    eventually(|| {
        send_datagram(&qp, &a.domain.clone().create_ah(&b.path()).unwrap(), peer.number(), b"");
        b.poll()
    });
}
