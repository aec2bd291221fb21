//! Many peers.

use std::time::Duration;

use eagerlink::{Endpoint, Envelope, Match, Transport, sim::Fabric};

use crate::support::{config, eventually, open, pattern};

#[test]
fn four_thousand_peers_talk_to_one_endpoint_within_its_locked_memory() {
    const PEERS: usize = 4096;
    let fabric = Fabric::new("").unwrap();
    let mut hub = open(&format!("{},locked_memory=8M", fabric.device_name()), &[]);
    let small = config(&fabric.device_name(), &[("max_connections", "1")]);
    let mut spokes: Vec<_> = (0..PEERS as u64)
        .map(|number| {
            let mut spoke = Endpoint::open(small.clone()).unwrap();
            let to_hub = spoke.add_peer(&hub.address()).unwrap();
            spoke.start_send(Envelope::new(to_hub, number), pattern(number, 100));
            let reply = spoke.start_recv(Match::peer(to_hub), vec![0; 100]);
            (spoke, number, Some(reply))
        })
        .collect();
    let (mut connections, mut replies) = (0, 0);
    eventually(|| {
        for (spoke, number, reply) in spokes.iter_mut().filter(|spoke| spoke.2.is_some()) {
            if let Some(completion) = spoke.test(reply.unwrap()).unwrap() {
                assert_eq!(completion.buffer.unwrap()[..], pattern(*number, 100));
                (*reply, replies) = (None, replies + 1);
            }
        }
        while let Some(status) = hub.probe(Match::any()).unwrap() {
            let mut got = [0; 100];
            hub.recv(Match::any(), &mut got).unwrap();
            hub.send(status.peer, 0, &got).unwrap();
            connections +=
                usize::from(hub.peer_info(status.peer).unwrap().transport == Some(Transport::Rc));
        }
        fabric.advance(Duration::from_millis(1));
        (replies == PEERS).then_some(())
    });
    let cap = hub.devices().next().unwrap().settings().get("max_connections").unwrap();
    assert_eq!(Some(connections as u64), cap.number());
    drop(hub);
}
