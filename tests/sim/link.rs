use std::time::Duration;

use eagerlink::{
    ErrorKind,
    link::{Link, LinkAddress, LinkBuilder, MAX_MTU, Mode},
    sim::Fabric,
    units::{Lid, Retry},
    verbs::Device,
};

pub const MOMENT: Duration = Duration::from_millis(100);

pub fn links<const N: usize>(options: &str, builders: [LinkBuilder; N]) -> (Fabric, [Link; N]) {
    let fabric = Fabric::new(options).unwrap();
    let links = builders.map(|it| it.open(&Device::open(&fabric.device_name()).unwrap()).unwrap());
    (fabric, links)
}

fn mode(mode: Mode) -> LinkBuilder {
    Link::builder().mode(mode)
}

fn no_retries() -> LinkBuilder {
    let retry = Retry::default().with_retry_cnt("0".parse().unwrap());
    Link::builder().retry(retry.with_ack_timeout("1ms".parse().unwrap()))
}

pub fn run<const N: usize>(fabric: &Fabric, mut links: [&mut Link; N], time: Duration) {
    let until = fabric.now() + time;
    while fabric.now() < until {
        Link::wait_any(&mut links, until - fabric.now()).unwrap();
    }
}

pub fn received(link: &mut Link) -> Vec<(LinkAddress, Vec<u8>)> {
    let next = || {
        let mut packet = Vec::new();
        link.try_recv(&mut packet).unwrap().map(|from| (from, packet))
    };
    std::iter::from_fn(next).collect()
}

#[test]
fn both_ends_can_connect_at_once_in_every_pair_of_modes() {
    let modes = [Mode::Rc, Mode::Uc, Mode::Ud];
    for (ours, theirs) in modes.into_iter().flat_map(|ours| modes.map(|theirs| (ours, theirs))) {
        let (fabric, [mut a, mut b]) = links("", [mode(ours), mode(theirs)]);
        let connected = ours != Mode::Ud && theirs != Mode::Ud;
        let longest = vec![7; a.mtu_to(&b.address())];
        assert_eq!(longest.len(), if connected { MAX_MTU } else { 4068 });
        assert!(
            a.try_send(&b.address(), &longest).unwrap() && b.try_send(&a.address(), &[]).unwrap()
        );
        run(&fabric, [&mut a, &mut b], MOMENT);
        assert!(received(&mut b) == [(a.address(), longest)], "{ours} to {theirs}");
        assert_eq!(received(&mut a), [(b.address(), vec![])]);
        assert_eq!((a.counters().connects, a.counters().completed), (connected.into(), 1));
    }
}

#[test]
fn each_connection_takes_the_lower_mtu() {
    let (fabric, [mut a, mut b, mut c]) =
        links("", [MAX_MTU, 9000, 30_000].map(|it| Link::builder().mtu(it)));
    a.try_send(&b.address(), &[1; 9001]).unwrap();
    a.try_send(&c.address(), &[1; 9001]).unwrap();
    run(&fabric, [&mut a, &mut b, &mut c], MOMENT);
    assert_eq!([b.address(), c.address()].map(|peer| a.mtu_to(&peer)), [9000, 30_000]);
    assert_eq!((a.counters().other_errors, a.counters().completed), (1, 1));
    assert_eq!(a.try_send(&b.address(), &[1; 9001]).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn multicast_reaches_the_other_members() {
    let member = || Link::builder().multicast_group("ff12::1".parse().unwrap(), Lid::new(0xc001));
    let (fabric, mut all) =
        links("", [member(), member(), member().mode(Mode::Ud), Link::builder()]);
    assert!(
        all[0].try_multicast(b"who has").unwrap() && all[3].try_multicast(b"no group").is_err()
    );
    run(&fabric, all.each_mut(), MOMENT);
    assert_eq!(all.each_mut().map(|link| received(link).len()), [0, 1, 1, 0]);
}

#[test]
fn a_link_takes_more_peers_than_its_first_completion_queue_holds() {
    let (fabric, mut all) = links("", [(); 60].map(|()| Link::builder().mtu(64).send_depth(64)));
    let spokes = Vec::from_iter(all[1..].iter().map(Link::address));
    spokes.iter().for_each(|to| assert!(all[0].try_send(to, b"hello").unwrap()));
    run(&fabric, all.each_mut(), MOMENT);
    assert_eq!(all[0].counters().completed, 59);
    assert!(all[1..].iter_mut().all(|link| received(link).len() == 1));
}

#[test]
fn connections_are_capped_only_without_a_shared_receive_queue() {
    for (options, accepted) in [("srq=yes", 3), ("srq=no", 2)] {
        let (fabric, mut all) =
            links(options, [(); 4].map(|()| Link::builder().max_connections(2)));
        let hub = all[0].address();
        all[1..].iter_mut().for_each(|link| assert!(link.try_send(&hub, b"hello").unwrap()));
        run(&fabric, all.each_mut(), MOMENT);
        assert_eq!(received(&mut all[0]).len() as u64, accepted);
        assert_eq!([all[0].counters().refused, all[3].counters().unreachable], [3 - accepted; 2]);
    }
}

#[test]
fn idle_connections_are_reaped_by_either_end_and_come_back_on_demand() {
    let (brief, long) = (Duration::from_secs(1), Duration::from_secs(100));
    for timeouts in [[brief, long], [long, brief]] {
        let (fabric, [mut a, mut b]) =
            links("", timeouts.map(|it| Link::builder().idle_timeout(it)));
        for _ in 0..2 {
            a.try_send(&b.address(), b"hello").unwrap();
            run(&fabric, [&mut a, &mut b], Duration::from_secs(3));
        }
        assert_eq!(received(&mut b).len(), 2, "packets outlast their connection");
        assert_eq!(
            [a.counters().reaped, b.counters().reaped],
            timeouts.map(|it| 2 * u64::from(it == brief))
        );
        assert_eq!((a.counters().connects, a.counters().failed()), (2, 0));
    }
}

#[test]
fn a_send_error_is_counted_and_the_link_reconnects() {
    let (fabric, [mut a, mut b]) = links("", [no_retries(), no_retries()]);
    let (to, lid) = (b.address(), b.address().port().lid());
    for (up, packets) in [(true, 1), (false, 5), (true, 1)] {
        fabric.set_link(lid, up).unwrap();
        (0..packets).for_each(|_| assert!(a.try_send(&to, &[packets]).unwrap()));
        run(&fabric, [&mut a, &mut b], Duration::from_secs(1));
    }
    let it = a.counters();
    assert_eq!([it.completed, it.retry_exceeded, it.flushed, it.reconnects], [2, 1, 4, 1]);
    assert_eq!(a.send_errors(), [(eagerlink::verbs::Status::RetryExceeded, 1)]);
    assert_eq!(received(&mut b).len(), 2);
}

#[test]
fn a_dead_peer_holds_three_packets_and_then_loses_them() {
    let (fabric, [mut a, mut b, dead]) = links("", [(); 3].map(|()| Link::builder()));
    let nobody = dead.address();
    drop(dead);
    assert_eq!([(); 4].map(|()| a.try_send(&nobody, b"x").unwrap()), [true, true, true, false]);
    assert!(a.is_connecting(&nobody) && !a.is_connecting(&b.address()));
    assert!(a.try_send(&b.address(), b"x").unwrap());
    run(&fabric, [&mut a, &mut b], Duration::from_secs(6));
    assert_eq!(
        [a.counters().unreachable, a.counters().completed, a.counters().in_flight()],
        [3, 1, 0]
    );
}

#[test]
fn a_uc_sender_learns_of_a_connection_that_was_closed_unheard() {
    let (fabric, [mut a, mut b]) = links("", [mode(Mode::Uc), mode(Mode::Uc)]);
    a.try_send(&b.address(), b"first").unwrap();
    run(&fabric, [&mut a, &mut b], MOMENT);
    fabric.set_loss(1.0).unwrap();
    b.disconnect(&a.address()).unwrap();
    run(&fabric, [&mut a, &mut b], MOMENT);
    fabric.set_loss(0.0).unwrap();
    run(&fabric, [&mut a, &mut b], Duration::from_secs(2));
    a.try_send(&b.address(), b"second").unwrap();
    run(&fabric, [&mut a, &mut b], MOMENT);
    assert_eq!(received(&mut b).len(), 2);
}

#[test]
fn every_packet_is_accounted_for_while_connections_keep_failing() {
    for seed in 0..8 {
        let srq = ["yes", "no"][seed % 2];
        let options = format!("loss=0.05,duplicate=0.05,reorder=0.02,srq={srq},seed={seed}");
        let (fabric, mut all) = links(&options, [(); 4].map(|()| no_retries().receive_depth(8)));
        let (hub, mut packets) = (all[0].address(), Vec::new());
        for number in 0..=255 {
            for link in &mut all[1..] {
                link.try_send(&hub, &[number; 9000]).unwrap();
            }
            run(&fabric, all.each_mut(), Duration::from_micros(500));
            packets.extend(received(&mut all[0]));
        }
        run(&fabric, all.each_mut(), Duration::from_secs(10));
        packets.extend(received(&mut all[0]));
        assert!(packets.iter().all(|(_, packet)| packet[..] == [packet[0]; 9000]), "{options}");
        for link in &all[1..] {
            let own = packets.iter().filter(|(from, _)| *from == link.address());
            let (numbers, it) =
                (own.map(|(_, packet)| packet[0]).collect::<Vec<_>>(), link.counters());
            assert!(numbers.is_sorted_by(|a, b| a < b) && numbers.last() > Some(&200), "{options}");
            assert!(
                (it.completed..=it.sent).contains(&(numbers.len() as u64)),
                "{options}: {it:?}"
            );
            assert!(it.in_flight() == 0 && it.reconnects > 10, "{options}: {it:?}");
        }
    }
}

#[test]
fn bad_settings_and_addresses_are_refused() {
    let (fabric, [link]) = links("", [Link::builder()]);
    let device = Device::open(&fabric.device_name()).unwrap();
    let new = Link::builder;
    for builder in
        [new().mtu(0), new().mtu(MAX_MTU + 1), new().send_depth(0), new().receive_depth(4097)]
    {
        assert_eq!(builder.open(&device).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    let mut bytes = link.address().to_bytes();
    assert_eq!(LinkAddress::from_bytes(&bytes).unwrap(), link.address());
    assert!((0..bytes.len()).all(|len| LinkAddress::from_bytes(&bytes[..len]).is_err()));
    bytes[0] += 1;
    assert!(LinkAddress::from_bytes(&bytes).is_err());
}
