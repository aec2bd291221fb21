//! The endpoint on the emulated ConnectX, with its work requests written by libmlx5 and directly.

mod host_rig {
    use std::{env, sync::atomic::Ordering::SeqCst};

    use eagerlink::{Endpoint, Envelope, Match, Path, Transport};

    use crate::{
        mlx5_rig, model,
        support::{Pair, config, open, pattern},
    };

    /// Tests of [`Pair::each`], whose links on the rig are its adapters.
    const TESTS: [&str; 18] = [
        "closing_reports_a_message_that_nobody_took",
        "closing_second_is_clean_if_the_first_got_everything",
        "completed_sends_reach_a_receiver_that_computes_whichever_way_their_sender_leaves",
        "two_ends_that_removed_each_other_can_meet_again",
        "registered_buffers_move_without_a_copy",
        "every_length_around_the_limits_arrives_whole",
        "truncation_fills_the_buffer_and_reports_the_true_length",
        "a_synchronous_send_ends_only_once_it_is_matched",
        "a_claimed_message_goes_to_its_claimer_alone_and_only_once",
        "a_send_that_timed_out_is_not_delivered_and_the_peer_goes_on",
        "a_send_needs_its_receive_only_above_rendezvous_threshold_or_if_synchronous",
        "buffers_and_windows_outlive_their_endpoint_and_serve_another",
        "a_window_key_with_a_larger_length_reaches_nothing_beyond_the_window",
        "a_late_read_of_a_dropped_window_fails_and_sees_no_new_one",
        "a_loop_over_try_send_connects_and_gets_its_credits_back",
        "a_flood_stays_under_the_cap_and_a_later_message_still_gets_through",
        "put_get_and_atomics_work_over_every_link",
        "a_late_write_to_a_dropped_window_fails_and_touches_no_new_one",
    ];

    #[test]
    #[ignore = "needs the emulated ConnectX: run scripts/test"]
    fn the_tests_of_every_link_pass_in_every_mode() {
        for mode in mlx5_rig::modes() {
            let output = mode.command(env::current_exe().unwrap()).args(TESTS).output().unwrap();
            let [out, err] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
            let has_passed =
                output.status.success() && out.contains(&format!(" {} passed", TESTS.len()));
            assert!(has_passed, "{mode:?}: {}\n{out}{err}", output.status);
        }
    }

    #[test]
    #[ignore = "needs the emulated ConnectX: run scripts/test"]
    fn random_traffic_agrees_with_the_reference_in_every_mode() {
        mlx5_rig::run_in_every_mode(|| {
            let settings =
                [("register_threshold", "40K"), ("eager_rdma_threshold", "2"), ("rnr_retry", "0")];
            let has_gate =
                Pair::on("mlx5_0", &[]).a.devices().next().unwrap().eager_gate().unwrap().is_open();
            for (seed, transport) in [(1, Transport::Rc), (2, Transport::Ud)] {
                let configs = ["mlx5_0", "mlx5_1", "mlx5_0"]
                    .map(|it| config(it, &settings).transport(transport));
                let by_ring =
                    model::run(configs.into(), seed, 300).received(Path::EagerRdma).messages;
                assert_eq!(by_ring != 0, has_gate && transport == Transport::Rc);
            }
        });
    }

    /// libmlx5 takes a lock, which is one more fence than the two around the doorbell.
    fn posts_directly(pair: &mut Pair) -> bool {
        let mut fences = || {
            let counts = mlx5_rig::count(|| pair.a.send(pair.to_b, 1, b"counted").unwrap());
            pair.b.recv(Match::any(), &mut [0; 8]).unwrap();
            (counts.to_doorbell != 0).then_some(counts.fences)
        };
        (0..3).filter_map(|_| fences()).min().unwrap() == 2
    }

    #[test]
    #[ignore = "needs the emulated ConnectX: run scripts/test"]
    fn libibverbs_serves_if_direct_verbs_are_off_or_fail_their_self_test() {
        mlx5_rig::run(|| {
            for (setting, faults, is_direct) in
                [("auto", 0, true), ("off", 0, false), ("auto", 1, false)]
            {
                mlx5_rig::controls().misplace_writes.store(faults, SeqCst);
                let a = open("mlx5_0", &[("direct_verbs", setting)]);
                let mut pair = Pair::of(a, open("mlx5_1", &[])).warm();
                pair.transfer(1, 100_000);
                assert_eq!(posts_directly(&mut pair), is_direct, "{setting}, {faults} faults");
            }
        });
    }

    #[test]
    #[ignore = "needs the emulated ConnectX: run scripts/test"]
    fn a_long_send_from_registered_memory_is_read_through_a_window() {
        mlx5_rig::run_in_every_mode(|| {
            let mut pair = Pair::on("mlx5_0", &[]);
            pair.transfer(0, 8);
            let (mut from, binds) =
                (pair.a.alloc(99_000).unwrap(), &mlx5_rig::controls().bound_windows);
            let mut into = pair.b.alloc(99_000).unwrap();
            // The first allocation has tried the device's windows.
            binds.store(0, SeqCst);
            for seed in 1..=3 {
                from.copy_from_slice(&pattern(seed, 99_000));
                let send = pair.a.start_send(Envelope::new(pair.to_b, 1), from);
                let recv = pair.b.start_recv(Match::any(), into);
                from = pair.finish_on_a(send).buffer.unwrap();
                into = pair.finish_on_b(recv).buffer.unwrap();
                assert!(into[..] == pattern(seed, 99_000));
                pair.transfer(seed, 8);
            }
            assert_eq!((binds.load(SeqCst), pair.b.counters().zero_copy_receives), (3, 3));
        });
    }

    #[test]
    #[ignore = "needs the emulated ConnectX: run scripts/test"]
    fn a_send_that_is_too_long_for_a_window_leaves_the_connection_working() {
        mlx5_rig::run(|| {
            for setting in ["auto", "off"] {
                let mut pair = Pair::on("mlx5_0", &[("direct_verbs", setting)]);
                pair.transfer(0, 8);
                // The rig pins nothing, so only the pages that are read ever exist.
                let from = pair.a.alloc((1 << 31) + 1).unwrap();
                let send = pair.a.start_send(Envelope::new(pair.to_b, 1), from);
                let recv = pair.b.start_recv(Match::any(), vec![0; 99_000]);
                pair.finish_on_a(send).result.unwrap();
                let error = pair.finish_on_b(recv).result.unwrap_err();
                assert_eq!(error.status().unwrap().len, (1 << 31) + 1, "{error}");
                pair.transfer(1, 8);
            }
        });
    }

    #[test]
    #[ignore = "needs the emulated ConnectX: run scripts/test"]
    fn peers_at_one_port_share_an_address_handle() {
        mlx5_rig::run(|| {
            let open =
                || Endpoint::open(config("mlx5_roce", &[]).transport(Transport::Ud)).unwrap();
            let (mut hub, peers, mut known) = (open(), [(); 4].map(|()| open()), Vec::new());
            let before = mlx5_rig::controls().address_handles.load(SeqCst);
            for peer in peers {
                let mut pair = Pair::of(hub, peer);
                pair.transfer(1, 8);
                known.push(pair.b);
                hub = pair.a;
            }
            // One at the hub, and one at each peer.
            assert_eq!(mlx5_rig::controls().address_handles.load(SeqCst) - before, 1 + 4);
        });
    }

    #[test]
    #[ignore = "needs the emulated ConnectX: run scripts/test"]
    fn only_rings_and_windows_are_registered_without_relaxed_ordering() {
        mlx5_rig::run(|| {
            let mut pair = Pair::on("mlx5_0", &[("direct_verbs", "off")]);
            let strict = &mlx5_rig::controls().strict_regions;
            // Opening a device asks whether it takes a strict one.
            assert_eq!(strict.load(SeqCst), 2);
            // So does the trial of its memory windows, before the first allocation.
            drop(pair.a.alloc(1).unwrap());
            strict.store(0, SeqCst);
            pair.transfer(1, 1 << 20);
            drop(pair.a.alloc(1 << 20).unwrap());
            assert_eq!((pair.b.counters().zero_copy_receives, strict.load(SeqCst)), (1, 0));
            let mut pair = pair.warm();
            assert_eq!(strict.load(SeqCst), 1);
            drop(pair.b.create_window(8).unwrap());
            assert_eq!(strict.load(SeqCst), 2);
        });
    }

    #[test]
    #[ignore = "needs the emulated ConnectX: run scripts/test"]
    fn firmware_that_takes_only_relaxed_ordering_carries_everything_but_a_ring() {
        mlx5_rig::run_with(&["--relaxed-only"], &[], || {
            let mut pair = Pair::on("mlx5_0", &[]);
            (0..50).for_each(|seed| pair.transfer(seed, 8));
            pair.transfer(50, 1 << 20);
            assert_eq!(pair.b.counters().received(Path::SendRecv).messages, 50);
            crate::windows::put_get_and_atomics(pair);
        });
    }
}
