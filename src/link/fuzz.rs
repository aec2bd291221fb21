//! Three links on `sim`. What the second says to the first passes through a fuzzer's hands.

use std::time::Duration;

use super::{
    Link, Mode,
    wire::{Control, Datagram},
};
use crate::{fuzz::Choices, params::Params, sim::Fabric, verbs::Device};

const MTU: usize = 6000;
const PAUSES: [Duration; 4] = [
    Duration::from_micros(10),
    Duration::from_millis(3),
    Duration::from_millis(1100),
    Duration::from_secs(30),
];

/// Loses, repeats, reorders and damages a link's handshakes as `input` says. Every packet must
/// still be accounted for, and the third link must get through afterwards.
pub fn link_handshake(input: &[u8]) {
    if let Some((from, datagram)) = Datagram::decode(input) {
        assert_eq!(Datagram::decode(&datagram.encode(&from)), Some((from, datagram)));
    }
    let choices = &mut Choices(input);
    let fabric = Fabric::new(choices.pick(&["", "srq=no"])).unwrap();
    let options = Device::options().params(Params::builder().ignore_environment().load().unwrap());
    let [mut link, mut rogue, mut honest] = [(); 3].map(|()| {
        let builder = Link::builder().mode(choices.pick(&[Mode::Rc, Mode::Uc, Mode::Rc, Mode::Ud]));
        let builder = builder.mtu(MTU).send_depth(8).receive_depth(4).max_connections(3);
        let builder = builder.connect_timeout(PAUSES[2]).idle_timeout(PAUSES[3] / 3);
        builder.open(&options.open(&fabric.device_name()).unwrap()).unwrap()
    });
    let (mut overheard, mut packet) = (Vec::<Vec<u8>>::new(), Vec::new());
    for _ in 0..300 {
        match choices.below(8) {
            _ if choices.is_empty() => break,
            // Refused if the handshake lowered the MTU.
            0 => drop(link.try_send(&rogue.address(), &[1; MTU][..choices.pick(&[8, 0, MTU])])),
            1 => drop(rogue.try_send(&link.address(), &[2; MTU][..choices.pick(&[8, 0, MTU])])),
            2 if choices.flip() => link.disconnect(&rogue.address()).unwrap(),
            2 => rogue.disconnect(&link.address()).unwrap(),
            3 => {
                link.try_recv(&mut packet).unwrap();
                assert!(packet.len() <= MTU);
            }
            4 => {
                fabric.advance(choices.pick(&PAUSES));
                while rogue.try_recv(&mut packet).unwrap().is_some() {}
                fabric.advance(PAUSES[0]);
                link.drain().unwrap();
                overheard.extend(link.datagrams.take_arrived());
                link.progress().unwrap();
            }
            _ => {
                let Some(bytes) = overheard.iter().rev().nth(choices.below(3)) else { continue };
                let bytes = tamper(bytes, choices);
                // Only the rogue's port is the rogue's to speak from.
                let port = Datagram::decode(&bytes).map(|(from, _)| from.port().lid());
                if port != Some(honest.address().port().lid()) {
                    link.on_datagram(&bytes).unwrap();
                }
            }
        }
    }

    drop(rogue);
    for _ in 0..12 {
        fabric.advance(PAUSES[3]);
        while link.try_recv(&mut packet).unwrap().is_some() {}
    }
    let counters = link.counters();
    assert_eq!(counters.sent, counters.completed + counters.failed(), "{counters:?}");
    assert!(link.inbound.peers().is_empty() && link.outbound.peers().is_empty());
    assert!(honest.try_send(&link.address(), b"honest").unwrap());
    let arrived = (0..10).find_map(|_| {
        fabric.advance(PAUSES[0]);
        honest.progress().unwrap();
        link.try_recv(&mut packet).unwrap()
    });
    assert_eq!((arrived, &packet[..]), (Some(honest.address()), &b"honest"[..]));
}

fn tamper(bytes: &[u8], choices: &mut Choices<'_>) -> Vec<u8> {
    let (from, mut datagram) = Datagram::decode(bytes).expect("a link's own datagram");
    if let Datagram::Control(id, control) = &mut datagram {
        (id.incarnation, id.serial) = (choices.number(id.incarnation), choices.number(id.serial));
        if let Control::Request(offer) | Control::Accept(offer) = control {
            for field in [&mut offer.qp, &mut offer.psn, &mut offer.mtu] {
                *field = choices.number((*field).into()) as u32;
            }
        }
        if choices.rarely() {
            use Control::*;
            *control = choices.pick(&[Refuse, SenderClosed, ReceiverClosed, Probe]);
        }
    }
    let mut bytes = datagram.encode(&from);
    choices.damage(&mut bytes);
    bytes
}

#[test]
fn a_link_outlasts_damaged_handshakes() {
    crate::fuzz::run_scripts(0..24, 600, link_handshake);
}
