//! The endpoint on the real libibverbs path.

use eagerlink::{Config, Endpoint, Envelope, ErrorKind, Match, Path, Transport};

use crate::{
    accesses, model, servers,
    support::{PATIENCE, Pair, config, open, params},
    tasks,
    windows::put_get_and_atomics,
};

/// `host` has `shm` and the default adapter, as has its neighbour. `remote` has only an adapter.
fn two_devices_serve_one_endpoint(remote: &str) {
    let default = || Endpoint::open(Config::default().params(params("", &[]))).unwrap();
    let mut near = Pair::of(default(), default());
    near.transfer(1, 100_000);
    assert_eq!(near.b.peer_info(near.to_a).unwrap().device.name(), "shm");

    let window = near.b.create_window(8).unwrap();
    let from_near = near.a.remote_window(&window.key()).unwrap();
    let mut far = Pair::of(open(remote, &[]), near.b);
    far.transfer(2, 100_000);
    assert_eq!(far.b.peer_info(far.to_a).unwrap().device.provider(), "ibverbs");
    let from_far = far.a.remote_window(&window.key()).unwrap();
    assert_eq!(near.a.fetch_add(&from_near, 0, 1).unwrap(), 0);
    assert_eq!(far.a.fetch_add(&from_far, 0, 1).unwrap(), 1);

    let mut only_shm = Pair::of(open("shm", &[]), far.b);
    let remote = only_shm.a.remote_window(&window.key()).unwrap();
    let error = only_shm.a.fetch_add(&remote, 0, 1).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported, "CPU atomics must not mix with the adapter's");
}

fn requests_and_futures_work(devices: [&str; 2]) {
    let pair = || Pair::of(open(devices[0], &[]), open(devices[1], &[]));
    accesses::agree_with_a_vector(pair(), 2);
    accesses::count_in_every_width(pair());
    accesses::refuse_closed_windows(pair(), 3);
    servers::cancel_announced(pair());
    tasks::drop_receives(pair(), 1, 40);
}

mod host_rig {
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;
    use crate::mlx5_rig;

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn the_ring_opens_on_an_adapter_that_says_yes_in_rts_and_only_there() {
        mlx5_rig::run(|| {
            let mut pair = Pair::of(open("unordered0", &[]), open("mlx5_0", &[])).warm().reversed();
            (0..50).for_each(|seed| pair.transfer(seed, 8));
            assert_eq!(pair.b.counters().received(Path::EagerRdma).messages, 0);
        });
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn the_ring_stays_shut_with_a_library_too_old_to_ask() {
        mlx5_rig::run_with(&["--devices all --old-library"], &[], || {
            let mut pair = Pair::on("mlx5_0", &[]);
            (0..50).for_each(|seed| pair.transfer(seed, 8));
            assert_eq!(pair.b.counters().received(Path::SendRecv).messages, 50);
        });
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn random_traffic_misuses_no_kind_of_adapter() {
        mlx5_rig::run(|| {
            for devices in [
                ["mlx5_0", "mlx5_1", "vf0"],
                ["mlx4_0", "qib0", "mlx5_0"],
                ["roce0"; 3],
                ["mlx5_roce"; 3],
            ] {
                model::run(
                    devices.map(|device| config(device, &[("register_threshold", "40K")])).into(),
                    1,
                    600,
                );
                put_get_and_atomics(Pair::of(open(devices[0], &[]), open(devices[1], &[])));
            }
        });
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn exceeded_retries_on_infiniband_give_the_trace_command() {
        mlx5_rig::run(|| {
            let mut pair = Pair::of(open("mlx5_0", &[]), open("mlx5_1", &[]));
            pair.transfer(0, 8);
            let [from, to] =
                [&pair.a, &pair.b].map(|endpoint| endpoint.devices().next().unwrap().lid().get());
            mlx5_rig::controls().lose_rc.store(1, Relaxed);
            let error = pair
                .a
                .send_with(Envelope::new(pair.to_b, 1).synchronous(), b"x", Some(PATIENCE))
                .unwrap_err();
            assert!(
                error.to_string().contains(&format!("eagerlink fabric trace {from} {to}")),
                "{error}"
            );
        });
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn a_refused_get_fails_though_its_queue_pair_cannot_be_destroyed() {
        mlx5_rig::run(|| {
            let (controls, len) = (mlx5_rig::controls(), 1 << 20);
            let mut pair = Pair::of(open("mlx5_0", &[]), open("mlx5_1", &[]));
            let closed = pair.a.remote_window(&pair.b.create_window(len).unwrap().key()).unwrap();
            controls.fail_destroy_qp.store(1, Relaxed);
            let error = pair.a.get(&closed, 0, &mut vec![0; len]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
            pair.transfer(0, 8);
            drop(pair);
            assert_ne!(controls.live_objects.swap(0, Relaxed), 0);
        });
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn a_read_that_was_flushed_fails_its_receive_though_its_queue_pair_cannot_be_destroyed() {
        mlx5_rig::run(|| {
            let (controls, len) = (mlx5_rig::controls(), 1 << 20);
            let mut pair = Pair::of(open("mlx5_0", &[]), open("mlx5_1", &[]));
            pair.transfer(0, len);
            pair.a.start_send(Envelope::new(pair.to_b, 1), vec![1; len]);
            pair.until(|pair| pair.b.probe(Match::any()).unwrap());
            controls.lose_rc.store(1, Relaxed);
            controls.fail_destroy_qp.store(1, Relaxed);
            pair.b.recv(Match::any(), &mut vec![0; len]).unwrap_err();
            drop(pair);
            assert_ne!(controls.live_objects.swap(0, Relaxed), 0);
        });
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn requests_and_futures_work_on_a_connectx() {
        mlx5_rig::run(|| requests_and_futures_work(["mlx5_0", "mlx5_1"]));
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn shm_serves_this_host_and_the_adapter_the_others() {
        mlx5_rig::run_with(&[""], &[], || two_devices_serve_one_endpoint("mlx5_1"));
    }
}

/// Loses packets between the two devices until dropped.
struct Netem;

impl Netem {
    fn start(loss: &str) -> Self {
        Self::tc(&["add", "root", "netem", "loss", loss]);
        Self
    }

    fn tc(words: &[&str]) {
        for link in ["veth0", "veth1"] {
            let mut tc = std::process::Command::new("tc");
            assert!(
                tc.args(["qdisc", words[0], "dev", link])
                    .args(&words[1..])
                    .status()
                    .unwrap()
                    .success()
            );
        }
    }
}

impl Drop for Netem {
    fn drop(&mut self) {
        Self::tc(&["del", "root"]);
    }
}

mod rxe {
    use super::*;

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn random_traffic_agrees_with_the_reference_under_loss() {
        let _loss = Netem::start("2%");
        let settings = [("ack_timeout", "12"), ("rnr_retry", "0"), ("register_threshold", "40K")];
        for (seed, transport) in [(1, Transport::Rc), (2, Transport::Rc), (3, Transport::Ud)] {
            let configs = ["rxe0", "rxe1", "rxe0"]
                .map(|device| config(device, &settings).transport(transport));
            assert_eq!(model::run(configs.into(), seed, 200).received(Path::EagerRdma).messages, 0);
        }
    }

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn windows_work() {
        put_get_and_atomics(Pair::of(open("rxe0", &[]), open("rxe1", &[])));
    }

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn requests_and_futures_work_on_soft_roce() {
        requests_and_futures_work(["rxe0", "rxe1"]);
    }

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn shm_serves_this_host_and_the_adapter_the_others() {
        two_devices_serve_one_endpoint("rxe1");
    }

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn probes_end_a_connection_that_the_device_would_retry_for_ever() {
        let mut pair = Pair::of(open("rxe0", &[("peer_timeout", "3s")]), open("rxe1", &[]));
        pair.transfer(0, 8);
        let _cut = Netem::start("100%");
        pair.a.send(pair.to_b, 1, b"lost").unwrap();
        let error = pair.a.recv_timeout(Match::peer(pair.to_b), &mut [], PATIENCE).unwrap_err();
        assert!(error.to_string().contains("answered no probe"), "{error}");
    }

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    #[allow(unsafe_code)]
    fn long_messages_move_for_an_ordinary_user_with_8_mib_of_locked_memory() {
        crate::support::alone(|| {
            let limit = libc::rlimit { rlim_cur: 8 << 20, rlim_max: 8 << 20 };
            assert_eq!(
                // SAFETY: the pointer is to a local.
                unsafe { libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit) | libc::setuid(65534) },
                0
            );
            let mut pair = Pair::of(open("rxe0", &[]), open("rxe1", &[]));
            pair.transfer(1, 9 << 20);
            assert_eq!(pair.b.counters().zero_copy_receives, 0);
            assert!(pair.a.alloc(9 << 20).unwrap_err().to_string().contains("ulimit -l"));
        });
    }
}

mod rxe_in_order {
    use super::*;

    #[test]
    #[ignore = "needs the Soft-RoCE VM with --in-order: run scripts/test"]
    fn random_traffic_agrees_with_the_reference_by_ring() {
        let vouching = "[rxe]\nvendor_id = 0xffffff\nvendor_part_id = 0\nuse_eager_rdma = 1\nin_order_placement = guaranteed";
        let params = params(
            vouching,
            &[("rnr_retry", "0"), ("eager_rdma_threshold", "2"), ("eager_rdma_num", "8")],
        );
        let configs =
            ["rxe0", "rxe1"].map(|device| Config::default().device(device).params(params.clone()));
        assert!(model::run(configs.into(), 4, 600).received(Path::EagerRdma).messages > 0);
    }
}

mod siw {
    use super::*;

    #[test]
    #[ignore = "needs the VM with siw: run scripts/test"]
    fn an_iwarp_device_is_refused_with_the_reason() {
        let error = Endpoint::open(config("siw0", &[])).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unsupported && error.to_string().contains("iWARP"),
            "{error}"
        );
    }
}
