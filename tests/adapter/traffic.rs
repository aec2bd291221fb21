//! Queue pairs, events and limits through the provider.

use eagerlink::verbs::{CompletionQueue, Device, QueuePair, Rc, Request};

use crate::PATIENCE;

struct End {
    qp: QueuePair<Rc>,
    cq: CompletionQueue,
}

fn connect(names: [&str; 2]) -> [End; 2] {
    let [(a, a_cq), (b, b_cq)] = names.map(|name| {
        let device = Device::open(name).unwrap();
        let cq = device.completion_queue(128).unwrap();
        (device.queue_pair::<Rc>().build(&cq).unwrap(), cq)
    });
    let (a_address, b_address) = (a.address(), b.address());
    [
        End { qp: a.connect(&b_address).unwrap(), cq: a_cq },
        End { qp: b.connect(&a_address).unwrap(), cq: b_cq },
    ]
}

fn assert_delivers(from: &mut End, to: &mut End, text: &[u8]) {
    to.qp.receive(0, to.qp.device().buffer(64).unwrap()).unwrap();
    let mut message = from.qp.device().buffer(64).unwrap();
    message.extend_from_slice(text).unwrap();
    from.qp.post(Request::send(message)).unwrap();
    from.cq.wait(PATIENCE).unwrap().result().unwrap();
    assert_eq!(&to.cq.wait(PATIENCE).unwrap().into_buffer().unwrap()[..], text);
}

mod host_rig {
    use std::{sync::atomic::Ordering::Relaxed, thread, time::Duration};

    use eagerlink::{
        ErrorKind::{InvalidInput, PeerFailed, Unsupported},
        units::Lid,
        verbs::{
            Event, Inline, PortAddress, QpAddress, RemoteAccess, RemoteMemory, Status, Uc, Ud,
        },
    };

    use super::*;
    use crate::{assert_fails, mlx5_rig};

    fn assert_all_rc_operations_work(names: [&str; 2]) {
        let [mut a, mut b] = connect(names);
        assert_delivers(&mut a, &mut b, b"there");
        assert_delivers(&mut b, &mut a, b"");
        let access = RemoteAccess::READ | RemoteAccess::WRITE | RemoteAccess::ATOMIC;
        let word = b.qp.device().memory().relaxed_ordering().expose(8, access).unwrap();
        let mut buffer = a.qp.device().buffer(8).unwrap();
        buffer.extend_from_slice(&40u64.to_ne_bytes()).unwrap();
        let mut buffer_of = |posted: Result<(), _>| {
            posted.unwrap();
            let completion = a.cq.wait(PATIENCE).unwrap();
            completion.result().unwrap();
            completion.into_buffer().unwrap()
        };
        buffer = buffer_of(a.qp.post(Request::write(buffer, word.remote())));
        buffer = buffer_of(a.qp.post(Request::fetch_add(buffer, word.remote(), 2)));
        buffer = buffer_of(a.qp.post(Request::read(buffer, word.remote())));
        assert_eq!(buffer[..], 42u64.to_ne_bytes());
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn rc_works_by_lid_by_gid_and_from_a_second_port() {
        mlx5_rig::run(|| {
            for names in [
                ["mlx5_0", "mlx5_1"],
                ["mlx5_0", "vf0"],
                ["mlx4_0:2", "qib0"],
                ["roce0"; 2],
                ["mlx5_roce"; 2],
            ] {
                assert_all_rc_operations_work(names);
            }
        });
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn rc_works_with_a_library_that_has_no_relaxed_ordering() {
        mlx5_rig::run_with(&["--devices all --old-library"], &[], || {
            assert_all_rc_operations_work(["mlx5_0", "mlx5_1"])
        });
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn a_port_that_is_a_limited_member_at_index_0_uses_its_full_membership() {
        mlx5_rig::run(|| assert_all_rc_operations_work(["tenant0"; 2]));
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn uc_takes_only_its_own_attributes() {
        mlx5_rig::run(|| {
            let device = Device::open("mlx5_0").unwrap();
            let mut cq = device.completion_queue(128).unwrap();
            let qp = device.queue_pair::<Uc>().build(&cq).unwrap();
            let address = qp.address();
            let mut qp = qp.connect(&address).unwrap();
            let memory = device.expose(1, RemoteAccess::WRITE).unwrap();
            qp.post(Request::write(Inline(&[5]), memory.remote())).unwrap();
            cq.wait(PATIENCE).unwrap().result().unwrap();
            assert_eq!(memory.load_u8(0).unwrap(), 5);
        });
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn a_datagram_is_answered_with_and_without_a_route_header() {
        mlx5_rig::run(|| {
            for names in [["mlx5_0", "mlx5_1"], ["mlx5_0", "vf0"], ["roce0"; 2], ["mlx5_roce"; 2]] {
                let [(mut a, mut a_cq), (mut b, mut b_cq)] = names.map(|name| {
                    let device = Device::open(name).unwrap();
                    let cq = device.completion_queue(128).unwrap();
                    let mut qp = device.queue_pair::<Ud>().build(&cq).unwrap().activate().unwrap();
                    qp.receive(0, device.buffer(8).unwrap()).unwrap();
                    (qp, cq)
                });
                let there = a.destination(&b.address()).unwrap();
                a.post(Request::send_to(Inline(b"ping"), &there).unsignalled()).unwrap();
                let ping = b_cq.wait(PATIENCE).unwrap();
                assert_eq!(&ping.buffer().unwrap()[..], b"ping");
                let back = b.reply_to(&ping).unwrap();
                b.post(Request::send_to(Inline(b"pong"), &back)).unwrap();
                assert_eq!(&a_cq.wait(PATIENCE).unwrap().buffer().unwrap()[..], b"pong");
            }
        });
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn the_inline_limit_is_probed_for_each_kind_and_the_grant_is_believed() {
        mlx5_rig::run(|| {
            let limits = |name| {
                let device = Device::open(name).unwrap();
                let cq = device.completion_queue(256).unwrap();
                let rc = device.queue_pair::<Rc>().build(&cq).unwrap();
                (
                    rc.max_inline_data(),
                    device.queue_pair::<Ud>().build(&cq).unwrap().max_inline_data(),
                )
            };
            assert_eq!(
                ["mlx5_0", "roce0", "qib0", "mlx4_0"].map(limits),
                [(220, 220), (124, 124), (0, 0), (0, 0)]
            );
        });
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn a_refusal_names_the_attribute_at_fault() {
        mlx5_rig::run(|| {
            let device = Device::open("roce0").unwrap();
            let cq = device.completion_queue(128).unwrap();
            assert_fails(device.completion_queue(1 << 22), InvalidInput, &["roce0", "4194303"]);
            let too_much_inline = device.queue_pair::<Rc>().max_inline_data(125).build(&cq);
            assert_fails(too_much_inline, InvalidInput, &["roce0", "set `max_inline_data` to 124"]);
            let privileged = device.queue_pair::<Ud>().qkey(0x8000_0001).build(&cq);
            assert_fails(privileged, InvalidInput, &["Q_Key 0x80000001 is privileged"]);

            let nobody = PortAddress::new(Lid::new(0), "198.51.100.1".parse().unwrap());
            let qp = device.queue_pair::<Rc>().build(&cq).unwrap();
            let unreachable = qp.connect(&QpAddress::new(nobody, 1, 0).unwrap());
            assert_fails(unreachable, PeerFailed, &["192.0.2.12", "198.51.100.1", "ping"]);

            let other = Device::open("mlx5_0").unwrap();
            assert_fails(other.queue_pair::<Rc>().build(&cq), InvalidInput, &["mlx5_0"]);
            assert_fails(device.shared_receive_queue::<Rc>(8, 1), Unsupported, &["roce0"]);
        });
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn a_batch_rings_one_doorbell_and_a_lost_send_exceeds_its_retries() {
        mlx5_rig::run(|| {
            let [mut a, b] = connect(["mlx5_0", "mlx5_1"]);
            let memory = b.qp.device().expose(8, RemoteAccess::WRITE).unwrap();
            let mut batch = a.qp.batch();
            for byte in 1..=3 {
                batch
                    .post(Request::write(Inline(&[1, 2, 3][..byte]), memory.remote()).unsignalled())
                    .unwrap();
            }
            batch.submit().unwrap();
            let rig = mlx5_rig::controls();
            let counts = [&rig.work_requests, &rig.doorbells].map(|count| count.load(Relaxed));
            assert_eq!((counts, memory.load_u8(2).unwrap()), ([3, 1], 3));

            mlx5_rig::controls().lose_rc.store(1, Relaxed);
            a.qp.post(Request::write((), memory.remote())).unwrap();
            assert_eq!(a.cq.wait(PATIENCE).unwrap().status(), Status::RetryExceeded);
        });
    }

    /// Destroying an object waits until its events are acknowledged.
    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn every_event_names_its_object_and_is_acknowledged_on_it() {
        mlx5_rig::run(|| {
            let device = Device::open("mlx5_0").unwrap();
            let mut channel = device.completion_channel().unwrap();
            let [sends, receives] = [(); 2].map(|()| channel.completion_queue(256).unwrap());
            let srq = device.shared_receive_queue::<Rc>(4, 1).unwrap();
            let a = device.queue_pair::<Rc>().build(&sends).unwrap();
            let b = device.queue_pair::<Rc>().shared_receives(&srq).build(&receives).unwrap();
            let (a_address, b_address) = (a.address(), b.address());
            let (mut a, b) = (a.connect(&b_address).unwrap(), b.connect(&a_address).unwrap());
            srq.receive(0, device.buffer(8).unwrap()).unwrap();
            srq.arm_limit(1).unwrap();
            sends.arm().and(receives.arm()).unwrap();
            assert_eq!((channel.wait_event(Duration::ZERO), device.next_event()), (None, None));

            let mut fired = thread::scope(|scope| {
                scope.spawn(|| a.post(Request::send(Inline(b"wake"))).unwrap());
                [(); 2].map(|()| channel.wait_event(PATIENCE).unwrap())
            });
            fired.sort();
            assert_eq!(fired, [sends.id(), receives.id()]);

            a.post(Request::write(Inline(b"x"), RemoteMemory::new(0x1000, 1, 7))).unwrap();
            let events: Vec<_> = std::iter::from_fn(|| device.next_event()).collect();
            let (violation, last) =
                (Event::QpAccessViolation(b.number()), Event::LastWqeReached(b.number()));
            assert_eq!(events, [Event::SrqLimitReached(srq.id()), violation, last]);
        });
    }

    #[test]
    #[ignore = "needs a C compiler and libibverbs-dev: run scripts/test"]
    fn buffers_stay_registered_if_their_queue_pair_cannot_be_destroyed() {
        mlx5_rig::run(|| {
            let [mut a, mut b] = connect(["mlx5_0", "mlx5_1"]);
            b.qp.receive(0, b.qp.device().buffer(8).unwrap()).unwrap();
            mlx5_rig::controls().fail_destroy_qp.store(1, Relaxed);
            drop(b);
            mlx5_rig::controls().fail_destroy_qp.store(0, Relaxed);
            a.qp.post(Request::send(Inline(b"late"))).unwrap();
            a.cq.wait(PATIENCE).unwrap().result().unwrap();
            drop(a);
            assert_ne!(mlx5_rig::controls().live_objects.swap(0, Relaxed), 0);
        });
    }
}

mod rxe {
    use std::{env, process::Command};

    use eagerlink::ErrorKind;

    use super::*;
    use crate::{assert_fails, common::Ended};

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn running_out_of_locked_memory_is_explained_and_can_be_recovered_from() {
        const LIMITED: &str = "LOCKED_MEMORY_IS_LIMITED";
        if env::var_os(LIMITED).is_some() {
            let device = Device::open("rxe0").unwrap();
            let first = device.buffer(768 << 10).unwrap();
            let parts =
                ["register 512 KiB on rxe0", "limit is 1 MiB", "768 KiB is in use", "ulimit -l"];
            assert_fails(device.buffer(512 << 10), ErrorKind::Exhausted, &parts);
            drop(first);
            return drop(device.buffer(512 << 10).unwrap());
        }
        let mut limited = Command::new("prlimit");
        limited.args(["--memlock=1048576", "setpriv", "--bounding-set=-ipc_lock"]);
        limited.arg(env::current_exe().unwrap()).env(LIMITED, "1");
        limited.args(["--ignored", "--exact", std::thread::current().name().unwrap()]);
        assert!(Ended::of(&mut limited).text(0).contains(" 1 passed"));
    }

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    #[allow(unsafe_code)]
    fn a_forked_child_that_drops_everything_leaves_the_parent_connected() {
        let [mut a, mut b] = connect(["rxe0", "rxe1"]);
        // SAFETY: no other thread is running a test, so the child may allocate.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let refused = a.qp.fail().is_err();
            drop((a, b));
            // SAFETY: the call takes no pointer.
            unsafe { libc::_exit(i32::from(!refused)) };
        }
        let mut status = -1;
        // SAFETY: the pointer is to a local.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        assert_delivers(&mut a, &mut b, b"still here");
    }
}
