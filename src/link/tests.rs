//! Peers that break the protocol, which the public interface cannot play.

use std::time::Duration;

use super::{
    Link, MAX_MTU,
    wire::{ConnectionId, Control, Datagram, Offer},
};
use crate::{sim::Fabric, verbs::Device};

fn links<const N: usize>(options: &str, mtus: [usize; N]) -> (Fabric, [Link; N]) {
    let fabric = Fabric::new(options).unwrap();
    let device = || Device::open(&fabric.device_name()).unwrap();
    let links = mtus.map(|mtu| Link::builder().mtu(mtu).open(&device()).unwrap());
    (fabric, links)
}

fn settle<const N: usize>(fabric: &Fabric, mut links: [&mut Link; N]) {
    for _ in 0..10 {
        fabric.advance(Duration::from_micros(100));
        links.iter_mut().for_each(|link| link.progress().unwrap());
    }
}

fn received(link: &mut Link) -> Vec<Vec<u8>> {
    let mut packet = Vec::new();
    std::iter::from_fn(|| link.try_recv(&mut packet).unwrap().map(|_| packet.clone())).collect()
}

#[test]
fn a_packet_longer_than_was_agreed_fails_its_own_connection_alone() {
    for options in ["srq=yes", "srq=no"] {
        let (fabric, [mut hub, mut honest, mut liar]) = links(options, [64, 64, MAX_MTU]);
        honest.try_send(&hub.address(), &[1; 64]).unwrap();
        liar.try_send(&hub.address(), &[2; MAX_MTU]).unwrap();
        settle(&fabric, [&mut hub, &mut honest]);
        liar.drain().unwrap();
        let answer = liar.datagrams.take_arrived().remove(0);
        let Some((from, Datagram::Control(id, Control::Accept(offer)))) = Datagram::decode(&answer)
        else {
            panic!("{options}: the hub did not accept");
        };
        liar.on_answer(&from, id, Control::Accept(Offer { mtu: MAX_MTU as u32, ..offer }));
        settle(&fabric, [&mut hub, &mut honest, &mut liar]);
        honest.try_send(&hub.address(), &[3; 64]).unwrap();
        settle(&fabric, [&mut hub, &mut honest, &mut liar]);
        assert_eq!(received(&mut hub), [[1; 64], [3; 64]], "{options}");
        assert_eq!([liar.counters().failed(), honest.counters().failed()], [1, 0], "{options}");
        assert_eq!([liar.counters().connects.min(1), honest.counters().connects], [1, 1]);
    }
}

#[test]
fn messages_about_connections_that_do_not_exist_disturb_none_that_does() {
    let (fabric, [mut hub, mut peer]) = links("", [64, 64]);
    let to = hub.address();
    peer.try_send(&to, b"before").unwrap();
    hub.try_send(&peer.address(), b"back").unwrap();
    settle(&fabric, [&mut hub, &mut peer]);
    let id = ConnectionId { incarnation: 0, serial: u64::MAX };
    let accept = Control::Accept(Offer { qp: 0xff_ffff, psn: 0, mtu: 1 });
    for control in
        [accept, Control::Refuse, Control::SenderClosed, Control::ReceiverClosed, Control::Probe]
    {
        peer.datagrams.control(&to, id, control);
    }
    settle(&fabric, [&mut hub, &mut peer]);
    peer.try_send(&to, b"after").unwrap();
    hub.try_send(&peer.address(), b"back again").unwrap();
    settle(&fabric, [&mut hub, &mut peer]);
    assert_eq!(received(&mut hub), [&b"before"[..], b"after"]);
    assert_eq!(received(&mut peer), [&b"back"[..], b"back again"]);
    assert_eq!([hub.counters().connects, peer.counters().connects], [1, 1]);
}
