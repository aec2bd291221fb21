//! Several adapters, networks that do not all meet, and links that come and go.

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

/// In the emulated ConnectX's models `mlx5_0` alone can be changed while it runs.
mod host_rig {
    use std::{
        io::{self, Read, Write},
        process::{Command, Stdio},
        sync::atomic::Ordering::SeqCst,
        thread,
    };

    use eagerlink::Address;
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

    use super::*;
    use crate::{
        mlx5_rig::{self, controls},
        support::{eventually, pattern, role, this_test_again},
    };

    fn names(endpoint: &Endpoint) -> Vec<&str> {
        endpoint.devices().map(Device::name).collect()
    }

    fn on(device: &str, transport: Transport) -> Endpoint {
        Endpoint::open(config(device, &[]).transport(transport)).unwrap()
    }

    /// The rig looks at its controls when it is next called.
    fn let_the_rig_notice() {
        drop(Device::open("mlx5_1").unwrap());
    }

    #[test]
    #[ignore = "needs the emulated ConnectX: run scripts/test"]
    fn a_list_keeps_shm_and_its_second_port_is_on_another_network() {
        mlx5_rig::run(|| {
            let list = "mlx4_0,shm,down0,mlx5_0,mlx5_1,mlx5_roce";
            let near = talk(open(list, &[]), open(list, &[]));
            assert_eq!(names(&near.a), ["shm", "mlx5_0", "mlx5_roce"]);
            assert_eq!(choice(&near), ("shm".into(), "the peer is on this host".into()));
            let far = talk(near.a, open("roce0", &[]));
            assert_eq!(choice(&far).0, "mlx5_roce");
            assert_eq!(choice(&talk(far.a, open("qib0", &[]))).0, "mlx5_0");
            for (list, part) in [("shm,down0", "is down"), ("mlx5_0,mlx5_7", "no device")] {
                assert_says(Endpoint::open(config(list, &[])).unwrap_err(), part);
            }
        });
    }

    #[test]
    #[ignore = "needs the emulated ConnectX: run scripts/test"]
    fn ranks_take_turns_at_equal_adapters_and_keep_one_in_common() {
        let variables = [("OMPI_COMM_WORLD_LOCAL_RANK", "5")];
        mlx5_rig::run_with(&["--devices mlx5_0,mlx5_1,mlx5_roce,mlx4_0"], &variables, || {
            let endpoint = Endpoint::open(Config::default().params(params("", &[]))).unwrap();
            assert_eq!(names(&endpoint), ["shm", "mlx5_roce", "mlx5_0"]);
        });
    }

    #[test]
    #[ignore = "needs the emulated ConnectX: run scripts/test"]
    fn ends_on_different_fabrics_or_partitions_are_told_so() {
        mlx5_rig::run(|| {
            let limited = [("pkey", "0x7fff")];
            for (a, b, part) in [
                (open("mlx5_0", &[]), open("mlx5_roce", &[]), "on different fabrics"),
                (open("mlx5_0", &[]), open("tenant0", &[]), "in different partitions"),
                (open("tenant0", &limited), open("tenant0", &limited), "both limited members"),
                (open("roce0", &[]), open("linklocal0", &[]), "kinds of IP address"),
                (open("roce0", &[]), open("roce0", &[("gid_index", "8")]), "versions of RoCE"),
            ] {
                let error = { a }.add_peer(&b.address()).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Unavailable);
                assert_says(error, part);
            }
            talk(open("mlx5_0", &[("pkey", "1")]), open("tenant0", &[]));

            let mut apart =
                Pair::of(open("mlx5_0", &[("peer_timeout", "1000s")]), open("island0", &[]));
            assert_says(loss(&mut apart), "on different fabrics, by their subnet managers");
        });
    }

    #[test]
    #[ignore = "needs the emulated ConnectX: run scripts/test"]
    fn every_path_has_the_service_level_traffic_class_and_hop_limit_of_the_params() {
        mlx5_rig::run_with(&["--devices mlx5_0,mlx5_roce"], &[], || {
            let settings = [("service_level", "5"), ("traffic_class", "106"), ("hop_limit", "9")];
            controls().required_marks.store(5 << 16 | 106 << 8 | 9, SeqCst);
            for (device, transport) in
                [("mlx5_0", Transport::Rc), ("mlx5_0", Transport::Ud), ("mlx5_roce", Transport::Rc)]
            {
                let open =
                    || Endpoint::open(config(device, &settings).transport(transport)).unwrap();
                put_get_and_atomics(talk(open(), open()));
            }
        });
    }

    #[test]
    #[ignore = "needs the emulated ConnectX: run scripts/test"]
    fn after_its_lid_or_its_p_key_has_moved_an_endpoint_meets_new_peers() {
        mlx5_rig::run_in_every_mode(|| {
            let mut pair = talk(open("mlx5_0", &[]), open("mlx5_1", &[]));
            let old = pair.a.address();
            controls().moved_lid.store(77, SeqCst);
            let_the_rig_notice();
            assert_says(loss(&mut pair), "mlx5_0 has another LID");
            let mut pair = pair.reversed();
            assert_says(loss(&mut pair), "gave up");

            // One that holds the old address can still be called, and the new address works.
            let mut waiting = on("mlx5_1", Transport::Ud);
            let (caller, callee) =
                (waiting.add_peer(&old).unwrap(), pair.b.add_peer(&waiting.address()));
            let mut pair = Pair { a: pair.b, b: waiting, to_b: callee.unwrap(), to_a: caller };
            pair.transfer(1, 8);
            let mut pair = talk(open("mlx5_1", &[]), pair.a).reversed();

            controls().swap_pkeys.store(1, SeqCst);
            let_the_rig_notice();
            assert_says(loss(&mut pair), "P_Key");
            let pair = talk(on("mlx5_1", Transport::Ud), pair.a);
            talk(pair.b, on("mlx5_1", Transport::Rc));
        });
    }

    #[test]
    #[ignore = "needs the emulated ConnectX: run scripts/test"]
    fn a_removed_adapter_is_an_error_and_no_thread_spins_on_it() {
        mlx5_rig::run_with(&[""], &[], || {
            let mut pair = talk(open("mlx5_0", &[]), open("mlx5_1", &[]));
            let (both, newcomer) = (open("mlx5_0,mlx5_1", &[]), open("mlx5_1", &[]));
            controls().removed.store(1, SeqCst);
            let_the_rig_notice();
            assert_says(loss(&mut pair), "mlx5_0 has failed or was removed");
            assert_says(
                pair.a.recv_timeout(Match::any(), &mut [], PATIENCE).unwrap_err(),
                "removed",
            );
            assert_says(pair.a.add_peer(&newcomer.address()).unwrap_err(), "removed");

            let mut pair = talk(both, newcomer);
            assert_eq!(choice(&pair).0, "mlx5_1");
            let ticks = || {
                let stat = std::fs::read_to_string("/proc/self/stat").unwrap();
                let fields = stat.rsplit_once(')').unwrap().1.split_whitespace();
                fields.skip(11).take(2).map(|it| it.parse::<u64>().unwrap()).sum::<u64>()
            };
            let before = ticks();
            pair.a.recv_timeout(Match::any(), &mut [], Duration::from_secs(2)).unwrap_err();
            assert!(ticks() - before < 10, "{} ticks", ticks() - before);
            pair.a.alloc(8).unwrap();
            put_get_and_atomics(pair.reversed());
        });
    }

    #[test]
    #[ignore = "needs the emulated ConnectX: run scripts/test"]
    fn an_adapter_without_rc_carries_messages_and_says_why_windows_fail() {
        mlx5_rig::run(|| {
            let mut pair = talk(open("efa0", &[]), open("efa0", &[]));
            assert_eq!(pair.a.peer_info(pair.to_b).unwrap().transport, Some(Transport::Ud));
            let (window, _buffer) = (pair.b.create_window(8).unwrap(), pair.b.alloc(8).unwrap());
            for (mut user, part) in
                [(pair.a, "efa0 has no RC"), (open("roce0", &[]), "owner's adapter")]
            {
                user.add_peer(&pair.b.address()).unwrap();
                let error =
                    user.put(&user.remote_window(&window.key()).unwrap(), 0, b"x").unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Unsupported);
                assert_says(error, part);
            }
        });
    }

    #[test]
    #[ignore = "needs the emulated ConnectX: run scripts/test"]
    fn the_doctors_figures_are_what_the_driver_and_the_endpoint_pin() {
        mlx5_rig::run(|| {
            let pinned = || controls().pinned.load(SeqCst) as f64 / f64::from(1 << 20);
            let figures = |connections| {
                let checks =
                    config("mlx5_0", &[("max_connections", connections)]).diagnose().unwrap();
                let check = checks.iter().find(|it| it.name() == "locked memory").unwrap();
                let figures = check.finding().split_once("an endpoint").unwrap().1.split(' ');
                figures.filter_map(|it| it.parse().ok()).collect::<Vec<f64>>()
            };
            let (few, many) = (figures("16"), figures("20"));
            let endpoint = open("mlx5_0", &[("max_connections", "16")]);
            assert!((few[0] - pinned()).abs() < 0.1, "{few:?}, but {}", pinned());

            // What goes with a peer is its connection's queue.
            let Pair { a: mut endpoint, b: mut other, to_b, to_a } =
                talk(endpoint, open("mlx5_1", &[]));
            let before = pinned();
            endpoint.remove_peer(to_b).and(other.remove_peer(to_a)).unwrap();
            let (each, added) = ((before - pinned()) / 2.0, many[2] - few[2]);
            assert!(each > 0.1 && (added - 4.0 * each).abs() < 0.11, "{each}: {few:?}, {many:?}");
        });
    }

    #[test]
    #[ignore = "needs root: run scripts/test"]
    fn ranks_in_user_namespaces_of_their_own_talk_if_they_are_one_user_and_are_told_if_not() {
        if let Some(role) = role() {
            let (mut endpoint, mut theirs) = (open("shm", &[]), [0; Address::ENCODED_LEN]);
            io::stderr().write_all(&endpoint.address().to_bytes()).unwrap();
            io::stdin().read_exact(&mut theirs).unwrap();
            let peer = endpoint.add_peer(&Address::from_bytes(&theirs).unwrap()).unwrap();
            let (bytes, mut got) = (pattern(1, 1 << 20), vec![0; 1 << 20]);
            let send = endpoint.start_send(Envelope::new(peer, 1), bytes.clone());
            let received = endpoint.recv_timeout(Match::peer(peer), &mut got, PATIENCE);
            if role == "one user" {
                received.unwrap();
                eventually(|| endpoint.test(send).unwrap()).result.unwrap();
                assert!(got == bytes);
            } else {
                assert_says(received.unwrap_err(), "user");
            }
            io::stderr().write_all(b".").unwrap();
            return drop(io::stdin().read(&mut [0]));
        }
        // Without a map, a process and every stranger have the same id.
        for (map, other) in
            ["--map-root-user", ""].into_iter().flat_map(|it| [(it, "61001"), (it, "61002")])
        {
            let again = this_test_again(if other == "61001" { "one user" } else { "two users" });
            let mut ranks = ["61001", other].map(|user| {
                // A descriptor reaches the program wherever it was built.
                let script = format!(
                    "exec setpriv --reuid {user} --regid {user} --clear-groups unshare --user {map} /proc/self/fd/3 \"$@\" 3<\"$0\""
                );
                let mut command = Command::new("sh");
                command.args(["-c", &script]).arg(again.get_program()).args(again.get_args());
                command.envs(again.get_envs().filter_map(|(name, value)| Some((name, value?))));
                command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
            });
            for at in 0..2 {
                let mut address = [0; Address::ENCODED_LEN];
                ranks[at].stderr.as_mut().unwrap().read_exact(&mut address).unwrap();
                ranks[1 - at].stdin.as_mut().unwrap().write_all(&address).unwrap();
            }
            ranks
                .iter_mut()
                .for_each(|it| it.stderr.as_mut().unwrap().read_exact(&mut [0]).unwrap());
            for output in ranks.map(|rank| rank.wait_with_output().unwrap()) {
                assert!(
                    output.status.success(),
                    "{map} {other}: {}",
                    String::from_utf8_lossy(&output.stderr)
                );
            }
        }
    }

    #[test]
    #[ignore = "needs the emulated ConnectX: run scripts/test"]
    fn endpoints_on_different_processors_use_different_completion_vectors() {
        mlx5_rig::run(|| {
            let allowed = sched_getaffinity(None).unwrap();
            for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).take(4) {
                controls().vectors.store(0, SeqCst);
                let bound = move || {
                    let mut set = CpuSet::new();
                    set.set(cpu);
                    sched_setaffinity(None, &set).unwrap();
                    drop(open("qib0", &[]));
                    Device::open("qib0").unwrap().capabilities().completion_vectors as usize
                };
                let vectors = thread::spawn(bound).join().unwrap();
                assert!(vectors > 1);
                assert_eq!(controls().vectors.load(SeqCst), 1 << (cpu % vectors));
            }
        });
    }
}

/// Each test makes its own links and adapters.
mod rxe {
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
        pair.a
            .peer_info(pair.to_b)
            .unwrap()
            .ports
            .unwrap()
            .0
            .gid()
            .to_string()
            .replace("::ffff:", "")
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
        let tap =
            net::socket(AddressFamily::PACKET, SocketType::DGRAM, Some(net::eth::IP)).unwrap();
        net::sockopt::set_socket_recv_buffer_size_force(&tap, 32 << 20).unwrap();
        for transport in [Transport::Rc, Transport::Ud] {
            let config = Config::default().params(params(&file, &[])).transport(transport);
            let [a, b] =
                ["left", "right"].map(|it| Endpoint::open(config.clone().device(it)).unwrap());
            put_get_and_atomics(talk(a, b));
        }

        let (mut packet, mut opcodes) = ([0; 64], std::collections::BTreeSet::new());
        while net::recv(&tap, &mut packet, RecvFlags::DONTWAIT).is_ok() {
            let (class, from) =
                (packet[1], Ipv4Addr::from_octets(packet[12..16].try_into().unwrap()));
            assert_eq!(packet[22..24], 4791u16.to_be_bytes());
            assert!(
                [([10, 1, 0, 3], 162), ([10, 1, 0, 2], 106)].contains(&(from.octets(), class)),
                "{from}: {class}"
            );
            assert_eq!(packet[30..32], [0xff; 2]);
            opcodes.insert(packet[28]);
        }
        // A send, a read, an acknowledgement, a fetch-and-add, and a datagram.
        assert!(
            [0x05, 0x0c, 0x11, 0x14, 0x65].iter().all(|it| opcodes.contains(it)),
            "{opcodes:x?}"
        );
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
        sh(
            "sleep 1; ip link set west down; tc qdisc del dev east root; sleep 1; ip link set west up",
        );
        pair.finish_on_a(send).result.unwrap();
        talk(pair.a, pair.b);
    }
}
