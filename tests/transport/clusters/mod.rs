//! Several adapters, networks that do not all meet, and links that come and go.

mod host_rig;
mod rxe;

use std::time::Duration;

use eagerlink::{
    Config, Endpoint, Envelope, Error, ErrorKind, Match, Transport,
    sim::Fabric,
    units::Lid,
    verbs::{Device, Inline, Request, Ud},
};

use crate::{
    support::{PATIENCE, Pair, Random, Settings, config, open, params},
    windows::put_get_and_atomics,
};

/// Sends short and long messages both ways.
fn talk(a: Endpoint, b: Endpoint) -> Pair {
    let mut pair = Pair::of(a, b);
    for _ in 0..2 {
        [8, 3000, 40_000].into_iter().for_each(|len| pair.transfer(1, len));
        pair = pair.reversed();
    }
    pair
}

/// The device and the reason with which `a` reaches `b`.
fn choice(pair: &Pair) -> (String, String) {
    let info = pair.a.peer_info(pair.to_b).unwrap();
    (info.device.name().into(), info.reason)
}

/// What a receive that names the peer ends with.
fn loss(pair: &mut Pair) -> Error {
    pair.a.recv_timeout(Match::peer(pair.to_b), &mut [], PATIENCE).unwrap_err()
}

#[track_caller]
fn assert_says(text: impl ToString, part: &str) {
    assert!(text.to_string().contains(part), "{part:?} is not in: {}", text.to_string());
}

/// An endpoint with two new adapters, and their LIDs.
fn with_two(fabric: &Fabric, settings: Settings) -> (Endpoint, Vec<Lid>) {
    let endpoint = open(&[fabric.device_name(), fabric.device_name()].join(","), settings);
    let lids = endpoint.devices().map(|device| device.lid()).collect();
    (endpoint, lids)
}

#[test]
fn two_ends_agree_on_ports_that_work_whichever_starts_and_whatever_is_lost() {
    for seed in 0..200 {
        println!("seed {seed}");
        let mut random = Random(seed);
        let fabric =
            Fabric::new(&format!("loss=0.5,duplicate=0.2,reorder=0.3,seed={seed}")).unwrap();
        let ((a, ours), (b, theirs)) = (with_two(&fabric, &[]), with_two(&fabric, &[]));
        let cut = [ours, theirs].map(|lids| lids.get(random.below(3)).copied());
        cut.iter().flatten().for_each(|&lid| fabric.set_link(lid, false).unwrap());
        let mut pair = Pair::of(a, b);
        pair.a.start_recv(Match::peer(pair.to_b).tag(9), vec![]);
        fabric.advance(Duration::from_millis([0, 0, 5, 200][random.below(4)]));
        pair.b.start_recv(Match::peer(pair.to_a).tag(9), vec![]);
        fabric.advance(Duration::from_secs(2));
        fabric.set_loss(0.0).unwrap();
        fabric.advance(Duration::from_secs(2));

        let pair = talk(pair.a, pair.b);
        let (local, remote) = pair.a.peer_info(pair.to_b).unwrap().ports.unwrap();
        assert_eq!(pair.b.peer_info(pair.to_a).unwrap().ports, Some((remote, local)));
        assert!(!cut.contains(&Some(local.lid())) && !cut.contains(&Some(remote.lid())));
    }
}

#[test]
fn the_next_port_serves_messages_and_windows_when_the_best_does_not_answer() {
    let fabric = Fabric::new("").unwrap();
    let ((a, _), (b, theirs)) = (with_two(&fabric, &[]), with_two(&fabric, &[]));
    fabric.set_link(theirs[0], false).unwrap();
    let mut pair = Pair::of(a, b);
    pair.a.send(pair.to_b, 5, b"").unwrap();
    assert!(fabric.now() < Duration::from_secs(1));
    assert_says(choice(&pair).1, "a better pair did not answer");
    pair.b.recv(Match::any(), &mut []).unwrap();

    let window = pair.b.create_window(8).unwrap();
    let remote = pair.a.remote_window(&window.key()).unwrap();
    assert_eq!(pair.a.fetch_add(&remote, 0, 1).unwrap(), 0);
    put_get_and_atomics(pair);
}

#[test]
fn a_windows_atomics_all_go_through_one_adapter() {
    let fabric = Fabric::new("").unwrap();
    let (mut owner, lids) = with_two(&fabric, &[]);
    let (window, address) = (owner.create_window(8).unwrap(), owner.address());
    let user = || {
        let mut user = open(&fabric.device_name(), &[]);
        user.add_peer(&address).unwrap();
        (user.remote_window(&window.key()).unwrap(), user)
    };
    fabric.set_link(lids[0], false).unwrap();
    let (remote, mut first) = user();
    assert_eq!(first.fetch_add(&remote, 0, 1).unwrap(), 0);

    // This one's messages take the first adapter. Its atomics must not, as cutting that shows.
    fabric.set_link(lids[0], true).unwrap();
    let (remote, mut second) = user();
    assert_eq!(second.fetch_add(&remote, 0, 1).unwrap(), 1);
    assert_eq!(second.peer_info(remote.peer()).unwrap().ports.unwrap().1.lid(), lids[0]);
    fabric.set_link(lids[0], false).unwrap();
    assert_eq!(second.fetch_add(&remote, 0, 1).unwrap(), 2);
    fabric.set_link(lids[0], true).unwrap();

    owner.add_peer(&address).unwrap();
    let own = owner.remote_window(&window.key()).unwrap();
    assert_eq!(owner.fetch_add(&own, 0, 1).unwrap(), 3);

    fabric.set_link(lids[1], false).unwrap();
    let ((remote, mut third), mut bytes) = (user(), [0; 8]);
    third.get(&remote, 0, &mut bytes).unwrap();
    assert_eq!(u64::from_ne_bytes(bytes), 4);
    assert_says(third.fetch_add(&remote, 0, 1).unwrap_err(), "takes atomics by one adapter");
}

#[test]
fn an_outage_at_first_contact_costs_only_time_unless_it_outlasts_peer_timeout() {
    for (millis, end, transport) in [1, 5_000, 29_700, 31_000]
        .into_iter()
        .flat_map(|it| [(it, 1, Transport::Rc), (it, 2, Transport::Rc), (it, 1, Transport::Ud)])
    {
        println!("{millis} ms at LID {end} over {transport:?}");
        let fabric = Fabric::new("").unwrap();
        let open =
            || Endpoint::open(config(&fabric.device_name(), &[]).transport(transport)).unwrap();
        let mut pair = Pair::of(open(), open());
        fabric.set_link(Lid::new(end), false).unwrap();
        let send = pair.a.start_send(Envelope::new(pair.to_b, 7), vec![]);
        fabric.advance(Duration::from_millis(millis));
        fabric.set_link(Lid::new(end), true).unwrap();
        fabric.advance(Duration::from_secs(2));
        match pair.finish_on_a(send).result {
            Ok(_) => assert!(millis < 30_000),
            Err(error) => {
                assert!(millis > 30_000, "{error}");
                assert_says(error, if end == 1 { "at this end: the link of" } else { "no probe" });
            }
        }
        talk(talk(pair.a, open()).a, open());
    }
}

#[test]
fn no_outage_costs_an_endpoint_its_messages_to_itself_or_its_own_windows() {
    for (is_used_before, is_used_meanwhile) in [(true, false), (true, true), (false, true)] {
        println!("before: {is_used_before}; meanwhile: {is_used_meanwhile}");
        let fabric = Fabric::new("").unwrap();
        let mut endpoint = open(&fabric.device_name(), &[]);
        let own = endpoint.add_peer(&endpoint.address()).unwrap();
        let window = endpoint.create_window(8).unwrap();
        let (remote, lid) = (
            endpoint.remote_window(&window.key()).unwrap(),
            endpoint.devices().next().unwrap().lid(),
        );
        if is_used_before {
            endpoint.get(&remote, 0, &mut [0]).unwrap();
        }
        fabric.set_link(lid, false).unwrap();
        if is_used_meanwhile {
            endpoint.get(&remote, 0, &mut [0]).unwrap_err();
        }
        fabric.advance(Duration::from_secs(100));
        fabric.set_link(lid, true).unwrap();
        endpoint.send(own, 1, b"x").unwrap();
        assert_eq!(endpoint.recv(Match::peer(own), &mut [0]).unwrap().len, 1);
        assert_eq!(endpoint.fetch_add(&remote, 0, 1).unwrap(), 0);
    }
}

#[test]
fn a_port_event_after_a_refused_access_costs_no_peer() {
    let fabric = Fabric::new("").unwrap();
    let mut pair = Pair::on(&fabric.device_name(), &[]);
    let closed = pair.a.remote_window(&pair.b.create_window(8).unwrap().key()).unwrap();
    pair.a.get(&closed, 0, &mut [0]).unwrap_err();
    let lid = pair.b.devices().next().unwrap().lid();
    for is_up in [false, true] {
        fabric.set_link(lid, is_up).unwrap();
        fabric.advance(Duration::from_millis(10));
    }
    pair.transfer(1, 8);
}

#[test]
fn a_peer_that_answers_after_an_unanswered_access_is_kept_however_long_the_caller_computes() {
    let fabric = Fabric::new("").unwrap();
    let mut pair = Pair::on(&fabric.device_name(), &[("ack_timeout", "8")]);
    let window = pair.b.create_window(8).unwrap();
    let (remote, lid) =
        (pair.a.remote_window(&window.key()).unwrap(), pair.b.devices().next().unwrap().lid());
    pair.a.get(&remote, 0, &mut [0]).unwrap();
    fabric.set_link(lid, false).unwrap();
    let get = pair.a.start_get(&remote, 0, vec![0]);
    pair.a.wait(get, Some(Duration::from_millis(100))).unwrap_err();
    fabric.set_link(lid, true).unwrap();
    fabric.advance(Duration::from_secs(2));
    pair.a.prepare_to_wait();
    assert_says(pair.finish_on_a(get).result.unwrap_err(), "is alive");
    pair.transfer(1, 8);
}

#[test]
fn no_packet_loses_its_header_to_a_driver_that_sends_only_the_first_inline_element() {
    for settings in [&[][..], &[("use_eager_rdma", "0")]] {
        let fabric = Fabric::new("vendor=0x8086,inline=first").unwrap();
        let mut pair = Pair::on(&fabric.device_name(), settings);
        (0..300).for_each(|len| pair.transfer(len, len as usize));
    }

    let two_pieces = |name| {
        let device = Device::open(name).unwrap();
        let mut cq = device.completion_queue(256).unwrap();
        let qp = device.queue_pair::<Ud>().send_segments(2).build(&cq).unwrap();
        let mut qp = qp.activate().unwrap();
        let (itself, pieces) =
            (qp.destination(&qp.address()).unwrap(), (Inline(b"one "), Inline(b"two")));
        qp.receive(0, device.buffer(16).unwrap()).unwrap();
        qp.post(Request::send_to(pieces, &itself).unsignalled()).unwrap();
        cq.wait(PATIENCE).unwrap().buffer().unwrap().to_vec()
    };
    assert_eq!(two_pieces("sim:inline=first"), b"one ");
    assert_eq!(two_pieces("sim:inline=first,vendor=0x8086"), b"one two");
}
