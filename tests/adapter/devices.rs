//! Opening adapters: ports, GIDs and the in-order query.

mod host_rig {
    use std::fs;

    use eagerlink::{
        ErrorKind::{Exhausted, InvalidInput, Unavailable},
        params::Params,
        verbs::{Device, GidKind, LinkLayer},
    };

    use crate::{assert_fails, mlx5_rig};

    /// Whether the gate opens under a params file that vouches for the adapter.
    fn gate_when_vouched_for(name: &str) -> bool {
        let device = Device::open(name).unwrap();
        let section = format!(
            "[vouched]\nvendor_id = {}\nvendor_part_id = {}\nuse_eager_rdma = 1\n\
             in_order_placement = guaranteed\nin_order_hosts = {}\n",
            device.vendor_id(),
            device.vendor_part_id(),
            std::env::consts::ARCH,
        );
        let params = Params::builder().text("vouched.ini", section).load().unwrap();
        Device::options().params(params).open(name).unwrap().eager_gate().unwrap().is_open()
    }

    fn gate(name: &str) -> bool {
        Device::open(name).unwrap().eager_gate().unwrap().is_open()
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn the_gate_follows_an_adapter_that_answers_only_in_rts() {
        mlx5_rig::run(|| {
            assert_eq!(
                ["mlx5_0", "vf0", "unordered0", "mlx4_0"].map(gate),
                [true, true, false, false]
            )
        });
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn a_file_can_vouch_only_for_an_adapter_that_cannot_be_asked() {
        mlx5_rig::run(|| {
            assert_eq!(["mlx4_0", "unordered0"].map(gate_when_vouched_for), [true, false])
        });
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn no_file_can_vouch_against_a_refused_query_or_forced_relaxed_ordering() {
        mlx5_rig::run_with(&["--no-devx", "--relaxed-only"], &[], || {
            assert!(!gate("mlx5_0") && !gate_when_vouched_for("mlx5_0"));
        });
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn a_library_without_the_query_shuts_the_gate_unless_a_file_vouches() {
        mlx5_rig::run_with(&["--devices all --old-library"], &[], || {
            assert!(!gate("mlx5_0"));
            assert!(gate_when_vouched_for("mlx5_0"));
        });
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn infiniband_is_addressed_by_lid_unless_the_port_needs_a_route_header() {
        mlx5_rig::run(|| {
            let device = Device::open("mlx5_0").unwrap();
            assert_eq!((device.link_layer(), device.lid().get()), (LinkLayer::InfiniBand, 0x101));
            assert_eq!((device.mtu().bytes(), device.vendor_part_id()), (4096, 4123));
            assert!(!device.address().is_global());
            assert!(Device::open("vf0").unwrap().address().is_global());
        });
    }

    fn assert_roce0_uses_its_routable_gid() {
        let device = Device::open("roce0").unwrap();
        assert_eq!((device.gid_index(), device.gid_kind()), (9, GidKind::RoceV2));
        assert_eq!(device.gid(), "192.0.2.12".parse().unwrap());
        assert_fails(
            Device::options().gid_index(0).open("roce0"),
            Unavailable,
            &["index 0", "6 ("],
        );
        assert_fails(Device::options().gid_index(1).open("mlx5_0"), Unavailable, &["index 1"]);
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn a_gid_is_found_in_a_table_with_holes() {
        mlx5_rig::run(assert_roce0_uses_its_routable_gid);
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn an_old_library_takes_gid_types_from_sysfs() {
        let modes = ["--devices all --old-library"];
        mlx5_rig::run_with(&modes, &[], assert_roce0_uses_its_routable_gid);
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn an_unusable_adapter_is_an_error_that_says_why() {
        mlx5_rig::run(|| {
            assert_fails(Device::open("down0"), Unavailable, &["down0", "down"]);
            assert_fails(Device::open("mlx4_0:1"), Unavailable, &["mlx4_0", "down"]);
            assert_fails(Device::open("nosm0"), Unavailable, &["nosm0", "subnet manager"]);
            assert_fails(
                Device::open("denied0"),
                Unavailable,
                &["/dev/infiniband/uverbs8", "access"],
            );
            assert_fails(Device::open("mlx5_0:2"), Unavailable, &["no port 2"]);
            assert_fails(Device::open("mlx5_9"), Unavailable, &["mlx5_9", "mlx5_0"]);
        });
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn mlx5_without_its_locks_is_refused_and_not_passed_over() {
        mlx5_rig::run_with(&["--devices mlx5_0,down0"], &[("MLX5_SINGLE_THREADED", "1")], || {
            let parts = ["mlx5_0", "unset MLX5_SINGLE_THREADED"];
            assert_fails(Device::open("mlx5_0"), InvalidInput, &parts);
            assert_fails(Device::options().open_adapter(), InvalidInput, &parts[1..]);
        });
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    #[allow(unsafe_code)]
    fn a_lack_of_descriptors_does_not_pass_for_a_lack_of_adapters() {
        mlx5_rig::run(|| {
            let options = Device::options().params(Params::load().unwrap());
            drop(options.open_adapter().unwrap().unwrap());
            let limit = libc::rlimit { rlim_cur: 64, rlim_max: 64 };
            // SAFETY: the pointer is to a local, and the process is this test's own.
            assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
            let hoard: Vec<_> = std::iter::from_fn(|| fs::File::open("/dev/null").ok()).collect();
            assert_fails(options.open_adapter(), Exhausted, &["ulimit -n"]);
            drop(hoard);
            assert!(options.open_adapter().unwrap().is_some());
        });
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn the_default_adapter_is_the_first_active_port() {
        mlx5_rig::run_with(&["--devices mlx4_0,down0"], &[], || {
            assert_eq!(Device::options().open_adapter().unwrap().unwrap().name(), "mlx4_0:2");
        });
    }
}

mod rxe {
    use std::{collections::BTreeSet, env, fs, path::Path};

    use eagerlink::verbs::{Device, GidKind, LinkLayer, cm::Listener};

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn one_rdma_core_is_loaded_and_it_is_the_chosen_one() {
        let _in_use = (Device::open("rxe0").unwrap(), Listener::bind("10.77.0.1:0").unwrap());
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let files: BTreeSet<_> = maps.split_whitespace().map(Path::new).collect();
        let [verbs, cm, driver] = ["libibverbs.so", "librdmacm.so", "librxe-"].map(|name| {
            let named = |file: &&&Path| file.to_string_lossy().contains(&format!("/{name}"));
            let found: Vec<_> = files.iter().filter(named).collect();
            assert_eq!(found.len(), 1, "{found:?}");
            println!("{}", found[0].display());
            *found[0]
        });
        for (variable, file) in [("EAGERLINK_LIBIBVERBS", verbs), ("EAGERLINK_LIBRDMACM", cm)] {
            if let Some(chosen) = env::var_os(variable) {
                assert_eq!(fs::canonicalize(chosen).unwrap(), file);
            }
        }
        assert!(driver.starts_with(verbs.parent().unwrap()), "{driver:?} is not with {verbs:?}");
    }

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn soft_roce_reports_its_ids_its_ipv4_gid_and_a_shut_gate() {
        let device = Device::open("rxe1").unwrap();
        assert_eq!((device.vendor_id(), device.link_layer()), (0xff_ffff, LinkLayer::Ethernet));
        assert_eq!((device.gid_index(), device.gid_kind()), (1, GidKind::RoceV2));
        assert_eq!(device.gid(), "10.77.0.2".parse().unwrap());
        assert_eq!((device.mtu().bytes(), device.capabilities().max_completions), (4096, 32767));
        assert!(!device.eager_gate().unwrap().is_open());
    }
}
