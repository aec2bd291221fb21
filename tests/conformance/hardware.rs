//! What only one rig can show: an adapter's limits and failures, and the kernel's.

use eagerlink::{
    ErrorKind,
    verbs::{Device, Inline, RawSegments, Rc, RemoteAccess, Request},
};

use crate::{
    rig::{self, End, Pair, assert_fails, filled, pattern},
    rigs,
};

#[test]
fn lengths_are_summed_without_wrapping() {
    let device = Device::open("sim:max_message=1M").unwrap();
    let end = End::<Rc, _>::new(&device, |qp| qp.send_segments(2));
    let address = end.qp.address();
    let mut end = end.then(|qp| qp.connect(&address).unwrap());
    let pieces = [(); 2].map(|()| device.buffer(1 << 20).unwrap().slice(0..(1 << 19) + 1));
    assert_fails(end.qp.post(Request::send(pieces)), ErrorKind::InvalidInput, &["1048578 bytes"]);

    // Untouched pages cost nothing. In 32 bits these two would add up to 8 bytes.
    let mut huge = vec![0_u8; (1 << 31) + 4];
    let inline = Request::send([Inline(&huge); 2]);
    assert_fails(end.qp.post(inline), ErrorKind::InvalidInput, &["4294967304 bytes"]);
    #[allow(unsafe_code)]
    // SAFETY: `huge` outlives the registration, and the post fails.
    unsafe {
        let (start, len) = (huge.as_mut_ptr(), huge.len());
        let keys = device.memory().register_raw(start, len, RemoteAccess::NONE).unwrap();
        let segments = [keys.segment(start, len).unwrap(); 2];
        let posted = end.qp.post(Request::send(RawSegments::new(&segments)));
        assert_fails(posted, ErrorKind::InvalidInput, &["4294967304 bytes"]);
    }
}

#[test]
fn a_partition_keeps_other_partitions_out() {
    rigs::on_sim(|rig| {
        for (theirs, reachable) in [(0x8001, true), (0xffff, false)] {
            let a = End::<Rc, _>::new(&rig.a, |qp| qp.pkey(1));
            let mut pair = Pair::connect(a, End::new(&rig.b, |qp| qp.pkey(theirs)));
            pair.b.qp.receive(0, ()).unwrap();
            pair.a.qp.post(Request::send(())).unwrap();
            assert_eq!(pair.next_at_a().result().is_ok(), reachable);
        }
    });
}

#[test]
fn running_out_of_locked_memory_can_be_recovered_from() {
    let device = Device::open("sim:locked_memory=64K").unwrap();
    let first = device.buffer(48 << 10).unwrap();
    assert_fails(device.buffer(48 << 10), ErrorKind::Exhausted, &["ulimit -l"]);
    drop(first);
    device.buffer(48 << 10).unwrap();
}

#[test]
fn memory_on_demand_is_not_locked() {
    let device = Device::open("sim:locked_memory=4K").unwrap();
    assert_fails(device.buffer(8192), ErrorKind::Exhausted, &["`locked_memory`", "to 8192"]);
    device.memory().on_demand().buffer(8192).unwrap();
}

#[test]
fn a_buffer_longer_than_a_message_goes_in_slices() {
    let fabric = eagerlink::sim::Fabric::new("max_message=4K").unwrap();
    let device = Device::open(&fabric.device_name()).unwrap();
    let mut pair = Pair::<Rc>::connect(End::new(&device, |qp| qp), End::new(&device, |qp| qp));
    let bytes = pattern(0, 10_000);
    let refused = pair.a.qp.post(Request::send(filled(&device, &bytes))).unwrap_err();
    assert!(refused.to_string().contains("slices of at most 4096"), "{refused}");
    let source = refused.into_buffer().unwrap().share();
    let mut target = device.memory().register(vec![0; 10_000]).unwrap();
    for start in [8192, 0, 4096] {
        pair.b.qp.receive(0, target.slice(start..10_000)).unwrap();
        pair.a
            .qp
            .post(Request::send(source.slice(start..10_000.min(start + 4096)).unwrap()))
            .unwrap();
        target = pair.success_at_b().into_buffer().unwrap();
    }
    target.set_len(10_000).unwrap();
    assert_eq!(target[..], bytes);

    // Lengths are not cut to 32 bits. `sim` pins nothing, so this takes no memory.
    let vast = device.memory().register(vec![0; (4 << 30) + 8]).unwrap();
    assert_eq!(vast.len(), (4 << 30) + 8);
    let mut vast = pair.a.qp.post(Request::send(vast)).unwrap_err().into_buffer().unwrap();
    vast[4 << 30..].copy_from_slice(b"far away");
    pair.b.qp.receive(0, target).unwrap();
    pair.a.qp.post(Request::send(vast.slice(4 << 30..(4 << 30) + 8))).unwrap();
    assert_eq!(pair.received(), b"far away");
}

#[test]
fn objects_can_move_to_other_threads_and_be_shared_with_them() {
    use eagerlink::{Error, verbs::*};
    fn check<T: Send + Sync + Unpin>() {}
    check::<(Device, DeviceOptions, Error, PostError, RegisterError<Vec<u8>>)>();
    check::<(Buffer, Buffers, Slice, BufferPool, ExposedMemory, RawRegistration)>();
    check::<(QueuePair<Rc>, QueuePair<Ud, Init>, SharedReceiveQueue<Rc>, Destination)>();
    check::<(CompletionQueue, CompletionChannel, Completion)>();
    check::<(cm::Route, cm::Listener, cm::ConnectRequest, cm::Connection, cm::ConnectError)>();
}

mod host_rig {
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;
    use crate::{mlx5_rig, soundness::Watched};

    #[test]
    #[ignore = "needs a C compiler: run scripts/test"]
    fn a_batch_rings_one_doorbell() {
        rigs::on_mlx5(|rig| {
            let mut pair = rig.pair::<Rc>();
            let mut batch = pair.a.qp.batch();
            (0..10).for_each(|_| batch.post(Request::send(Inline(b"ten"))).unwrap());
            batch.submit().unwrap();
            let counts = [&mlx5_rig::controls().work_requests, &mlx5_rig::controls().doorbells];
            assert_eq!(counts.map(|count| count.load(Relaxed)), [10, 1]);
        });
    }

    #[test]
    #[ignore = "needs a C compiler: run scripts/test"]
    fn buffers_are_freed_after_an_adapters_reset() {
        mlx5_rig::run(|| {
            let device = Device::open("mlx5_0").unwrap();
            let End { mut qp, cq, .. } = End::<Rc, _>::new(&device, |qp| qp);
            let (watched, is_freed) = Watched::new();
            qp.receive(0, device.memory().register(watched).unwrap()).unwrap();
            mlx5_rig::controls().was_reset.store(1, Relaxed);
            drop((qp, cq, device));
            assert!(is_freed());
            assert_eq!(mlx5_rig::controls().live_objects.load(Relaxed), 0);
        });
    }

    #[test]
    #[ignore = "needs a C compiler: run scripts/test"]
    fn buffers_are_leaked_if_their_queue_pair_cannot_be_destroyed() {
        mlx5_rig::run(|| {
            let device = Device::open("mlx5_0").unwrap();
            let End { mut qp, mut cq, .. } = End::<Rc, _>::new(&device, |qp| qp);
            let (watched, is_freed) = Watched::new();
            qp.receive(0, device.memory().register(watched).unwrap()).unwrap();
            mlx5_rig::controls().fail_destroy_qp.store(1, Relaxed);
            drop(qp);
            assert!(cq.poll().unwrap().is_none());
            drop((cq, device));
            assert!(!is_freed());
            assert_ne!(mlx5_rig::controls().live_objects.swap(0, Relaxed), 0);
        });
    }
}

mod rxe {
    use super::*;
    use crate::{common::Undo, one_sided::contents};

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn a_forked_child_keeps_the_neighbours_of_registered_heap_memory() {
        let (registered, neighbour) = vec![1_u8; 64].leak().split_at_mut(8);
        let _buffer = Device::open("rxe0").unwrap().memory().register(registered).unwrap();
        assert!(crate::soundness::child_can_write(neighbour));
    }

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn huge_pages_carry_data_once_they_are_reserved() {
        let case = |rig: &rig::Rig| {
            let huge = [&rig.a, &rig.b].map(|device| device.memory().huge_pages());
            assert_fails(huge[0].buffer(1), ErrorKind::Exhausted, &["vm.nr_hugepages"]);
            let _reserved = Undo::commands(
                "echo 2 > /proc/sys/vm/nr_hugepages",
                "echo 0 > /proc/sys/vm/nr_hugepages",
            );
            let mut buffer = huge[0].buffer(5000).unwrap();
            assert_eq!(buffer.as_ptr().addr() % (2 << 20), 0);
            buffer.extend_from_slice(&pattern(0, 5000)).unwrap();
            let memory = huge[1].expose(5000, RemoteAccess::WRITE).unwrap();
            let mut pair = rig.pair::<Rc>();
            pair.a.qp.post(Request::write(buffer, memory.remote())).unwrap();
            drop(pair.success_at_a());
            assert_eq!(contents(&memory), pattern(0, 5000));
        };
        rigs::on_rxe(case);
        rigs::on_shm(case);
    }
}
