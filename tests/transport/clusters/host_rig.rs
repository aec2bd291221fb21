//! In the emulated ConnectX's models `mlx5_0` alone can be changed while it runs.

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
            let open = || Endpoint::open(config(device, &settings).transport(transport)).unwrap();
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
        assert_says(pair.a.recv_timeout(Match::any(), &mut [], PATIENCE).unwrap_err(), "removed");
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
            let error = user.put(&user.remote_window(&window.key()).unwrap(), 0, b"x").unwrap_err();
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
            let checks = config("mlx5_0", &[("max_connections", connections)]).diagnose().unwrap();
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
        ranks.iter_mut().for_each(|it| it.stderr.as_mut().unwrap().read_exact(&mut [0]).unwrap());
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
