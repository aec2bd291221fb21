//! Each test makes its own links and adapters.

use std::{net::Ipv4Addr, process::Command, thread};

use rustix::net::{self, AddressFamily, RecvFlags, SocketType};

use super::*;
use crate::support::eventually;

fn sh(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

/// The adapters `left` and `right`, on the two ends of a cable, `west` and `east`. Declare it before
/// the endpoints, which must go first.
struct Cable;

impl Cable {
    fn with(script: &str) -> Self {
        sh(&format!(
            "ip link add west up type veth peer name east; ip link set east up; {script}
                 rdma link add left type rxe netdev west; rdma link add right type rxe netdev east"
        ));
        Self
    }

    fn plain() -> Self {
        Self::with("ip addr add 10.1.0.1/24 dev west; ip addr add 10.1.0.2/24 dev east")
    }
}

impl Drop for Cable {
    fn drop(&mut self) {
        sh("rdma link del left; rdma link del right; ip link del west");
    }
}

fn index_of(device: &str, address: &str) -> Option<u32> {
    let gids = Device::open(device).ok()?.gids().unwrap();
    gids.into_iter().find(|it| it.1 == address.parse().unwrap()).map(|it| it.0)
}

/// The address from which `a` reaches `b`.
fn source(pair: &Pair) -> String {
    pair.a.peer_info(pair.to_b).unwrap().ports.unwrap().0.gid().to_string().replace("::ffff:", "")
}

#[test]
#[ignore = "needs the Soft-RoCE VM: run scripts/test"]
fn every_packet_has_its_adapters_traffic_class_gid_and_p_key() {
    let _cable = Cable::plain();
    sh("ip addr add 10.1.0.3/24 dev west");
    let index = eventually(|| index_of("left", "10.1.0.3"));
    let file = format!(
        "[all]\nvendor_id = 0\nvendor_part_id = 0\ntraffic_class = 106\npkey = 0xffff\n\
             [one]\nvendor_id = 0\nvendor_part_id = 0\ndevice_name = left\ntraffic_class = 162\ngid_index = {index}"
    );
    let tap = net::socket(AddressFamily::PACKET, SocketType::DGRAM, Some(net::eth::IP)).unwrap();
    net::sockopt::set_socket_recv_buffer_size_force(&tap, 32 << 20).unwrap();
    for transport in [Transport::Rc, Transport::Ud] {
        let config = Config::default().params(params(&file, &[])).transport(transport);
        let [a, b] = ["left", "right"].map(|it| Endpoint::open(config.clone().device(it)).unwrap());
        put_get_and_atomics(talk(a, b));
    }

    let (mut packet, mut opcodes) = ([0; 64], std::collections::BTreeSet::new());
    while net::recv(&tap, &mut packet, RecvFlags::DONTWAIT).is_ok() {
        let (class, from) = (packet[1], Ipv4Addr::from_octets(packet[12..16].try_into().unwrap()));
        assert_eq!(packet[22..24], 4791u16.to_be_bytes());
        assert!(
            [([10, 1, 0, 3], 162), ([10, 1, 0, 2], 106)].contains(&(from.octets(), class)),
            "{from}: {class}"
        );
        assert_eq!(packet[30..32], [0xff; 2]);
        opcodes.insert(packet[28]);
    }
    // A send, a read, an acknowledgement, a fetch-and-add, and a datagram.
    assert!([0x05, 0x0c, 0x11, 0x14, 0x65].iter().all(|it| opcodes.contains(it)), "{opcodes:x?}");
}

#[test]
#[ignore = "needs the Soft-RoCE VM: run scripts/test"]
fn unanswered_arp_at_first_contact_costs_only_time_and_holds_up_nobody_else() {
    let _cable = Cable::plain();
    sh("tc qdisc add dev east root netem loss 100%");
    let mut pair = Pair::of(open("left", &[]), open("right", &[]));
    let send = pair.a.start_send(Envelope::new(pair.to_b, 7), vec![]);
    pair.a = talk(pair.a, open("left", &[])).a;
    let mut hasty = Pair::of(open("left", &[("peer_timeout", "3s")]), open("right", &[]));
    assert_says(loss(&mut hasty), "its port could not be found for 3s");
    sh("tc qdisc del dev east root");
    pair.finish_on_a(send).result.unwrap();
    talk(pair.a, pair.b);
}

#[test]
#[ignore = "needs the Soft-RoCE VM: run scripts/test"]
fn each_peer_is_reached_from_the_address_on_its_subnet_or_else_the_one_with_a_route() {
    let _cable = Cable::with(
            "ip addr add 192.168.1.1/24 dev west; ip addr add 192.168.2.1/24 dev east
             for vlan in 100 101; do for end in west east; do
                 ip link add link $end name $end.$vlan up type vlan id $vlan
             done; ip addr add 10.$vlan.0.1/24 dev west.$vlan; ip addr add 10.$vlan.0.2/24 dev east.$vlan; done
             ip addr add 10.200.0.2/24 dev east.101
             ip route add 10.200.0.0/24 via 10.101.0.254 dev west.101 table 7
             ip neigh add 10.101.0.254 lladdr $(cat /sys/class/net/east/address) dev west.101
             ip rule add from 10.101.0.1 table 7
             ip route add default via 10.100.0.254 dev west.100 metric 1
             ip route add default via 10.100.0.254 dev east.100 metric 2",
        );
    let pinned = |address| {
        let index = eventually(|| index_of("right", address)).to_string();
        open("right", &[("gid_index", &index)])
    };
    let (on_subnet, routed) = (pinned("10.101.0.2"), pinned("10.200.0.2"));
    eventually(|| index_of("left", "10.101.0.1"));
    let pair = talk(open("left", &[]), open("right", &[]));
    assert_eq!(source(&pair), "10.100.0.1");
    // Its address has no room for that VLAN, so it must be the one to call.
    let call = |a, b| {
        let mut pair = Pair::of(a, b);
        pair.a.send(pair.to_b, 7, b"").unwrap();
        talk(pair.a, pair.b)
    };
    let pair = call(pair.a, on_subnet);
    assert_eq!(
        (&*source(&pair), &*choice(&pair).1),
        ("10.101.0.1", "the two ports are on one subnet")
    );
    sh("ip route del default dev west.100");
    let pair = call(pair.a, routed);
    assert_eq!(source(&pair), "10.101.0.1");
    assert_says(choice(&pair).1, "has a route");
    sh("ip rule del table 7");
}

#[test]
#[ignore = "needs the Soft-RoCE VM: run scripts/test"]
fn an_adapter_that_leads_nowhere_is_passed_over_or_named_in_the_error() {
    let _cable = Cable::plain();
    sh("for end in 1 2; do ip link add dead$end up type dummy; ip addr add 192.168.$end.1/24 dev dead$end
            rdma link add dead$end type rxe netdev dead$end; done");
    let pair = talk(open("dead1,left", &[]), open("dead2,right", &[]));
    assert_eq!(choice(&pair).0, "left");
    put_get_and_atomics(pair);
    let mut apart = Pair::of(open("dead1", &[("peer_timeout", "1000s")]), open("dead2", &[]));
    assert_says(loss(&mut apart), "192.168.2.1/24) are on different networks");
    drop(apart);
    sh("for end in 1 2; do rdma link del dead$end; ip link del dead$end; done");
}

#[test]
#[ignore = "needs the Soft-RoCE VM: run scripts/test"]
fn a_gid_of_another_network_namespace_is_never_used() {
    let _cable = Cable::with("ip addr add 10.1.0.2/24 dev east");
    sh("ip netns add guest; ip link add link west name guest0 netns guest type macvlan
            ip -n guest addr add 10.1.0.9/24 dev guest0; ip -n guest link set guest0 up");
    // The kernel lists it, and before the one that is ours.
    let is_listed = "grep -qs ffff:0a01:0009 /sys/class/infiniband/left/ports/1/gids/[0-9]";
    eventually(|| {
        Command::new("sh").args(["-c", is_listed]).status().unwrap().success().then_some(())
    });
    sh("ip addr add 10.1.0.1/24 dev west");
    eventually(|| index_of("left", "10.1.0.1"));
    assert_eq!(index_of("left", "10.1.0.9"), None);
    assert_eq!(source(&talk(open("left", &[]), open("right", &[]))), "10.1.0.1");
    sh("ip netns del guest");
}

#[test]
#[ignore = "needs the Soft-RoCE VM: run scripts/test"]
fn after_a_link_flap_or_a_move_of_its_gid_an_endpoint_is_met_at_its_old_address() {
    let _cable = Cable::plain();
    let mut pair = talk(open("left", &[]), open("right", &[]));
    let address = pair.a.address();
    for change in [
        "ip link set west down; sleep 1; ip link set west up",
        "ip addr del 10.1.0.1/24 dev west; sleep 1; ip addr add 10.1.0.1/24 dev west",
    ] {
        thread::scope(|scope| {
            let changing = scope.spawn(|| sh(change));
            while !changing.is_finished() {
                let _ = pair.a.try_send(Envelope::new(pair.to_b, 7), b"filler");
                pair.b.progress();
            }
        });
        assert_says(loss(&mut pair), "left");
        eventually(|| index_of("left", "10.1.0.1").and(index_of("right", "10.1.0.2")));
        let by_ud = Endpoint::open(config("right", &[]).transport(Transport::Ud)).unwrap();
        let called = talk(by_ud, pair.a);
        pair = talk(called.b, open("right", &[]));
        assert_eq!(pair.a.address(), address);
    }
}

#[test]
#[ignore = "needs the Soft-RoCE VM: run scripts/test"]
fn a_handshake_starts_over_when_a_link_flap_fails_its_queue_pair() {
    let _cable = Cable::plain();
    sh("tc qdisc add dev east root netem loss 100%");
    let mut pair = Pair::of(open("left", &[]), open("right", &[]));
    let send = pair.a.start_send(Envelope::new(pair.to_b, 7), vec![]);
    sh("sleep 1; ip link set west down; tc qdisc del dev east root; sleep 1; ip link set west up");
    pair.finish_on_a(send).result.unwrap();
    talk(pair.a, pair.b);
}

#[test]
#[ignore = "needs the Soft-RoCE VM: run scripts/test"]
fn an_endpoint_whose_port_has_gained_an_address_is_still_the_same_peer() {
    let _cable = Cable::plain();
    let mut pair = Pair::of(open("left", &[]), open("right", &[]));
    let before = pair.a.address();
    sh("ip addr add 10.2.0.1/24 dev west");
    eventually(|| (pair.a.address() != before).then_some(()));
    pair.a.send(pair.to_b, 7, b"").unwrap();
    assert_eq!(pair.b.recv_timeout(Match::any(), &mut [], PATIENCE).unwrap().peer, pair.to_a);
    talk(pair.a, pair.b);
}
