//! Attempts to make `sim` or a link touch memory that is gone. The virtual clock lets each one
//! strike at every stage of a transfer. Registered memory is unmapped when it is freed, so a
//! successful attempt ends the test with a fault.

use std::{collections::HashSet, mem, thread, time::Duration};

use eagerlink::{
    link::{Link, Mode},
    sim::Fabric,
    verbs::{CompletionQueue, Device, QueuePair, Rc, RemoteAccess, Request, Status},
};

use crate::link::{MOMENT, links, received, run};

/// Four packets.
const LEN: usize = 16 << 10;
const PATIENCE: Duration = Duration::from_secs(60);

/// From before the first packet of a transfer of [`LEN`] until after its acknowledgement.
fn stages() -> impl Iterator<Item = Duration> {
    (0..40).map(|step| Duration::from_nanos(200 * step))
}

struct Pair {
    fabric: Fabric,
    devices: [Device; 2],
    queues: [CompletionQueue; 2],
    qps: [QueuePair<Rc>; 2],
}

fn pair(options: &str) -> Pair {
    let fabric = Fabric::new(options).unwrap();
    let devices = [(); 2].map(|()| Device::open(&fabric.device_name()).unwrap());
    let queues = devices.each_ref().map(|device| device.completion_queue(512).unwrap());
    let [a, b] = [0, 1].map(|end| devices[end].queue_pair::<Rc>().build(&queues[end]).unwrap());
    let (to_a, to_b) = (a.address(), b.address());
    let qps = [a.connect(&to_b).unwrap(), b.connect(&to_a).unwrap()];
    Pair { fabric, devices, queues, qps }
}

fn filled(device: &Device, byte: u8) -> eagerlink::verbs::Buffer {
    let mut buffer = device.buffer(LEN).unwrap();
    buffer.extend_from_slice(&[byte; LEN]).unwrap();
    buffer
}

#[test]
fn memory_that_is_dropped_in_mid_transfer_is_touched_no_more() {
    for is_write in [true, false] {
        let mut outcomes = HashSet::new();
        for stage in stages() {
            let mut it = pair("placement=shuffled,duplicate=0.5");
            let access = if is_write { RemoteAccess::WRITE } else { RemoteAccess::READ };
            let memory = it.devices[1].expose(LEN, access).unwrap();
            let buffer = filled(&it.devices[0], 7);
            match is_write {
                true => it.qps[0].post(Request::write(buffer, memory.remote())).unwrap(),
                false => it.qps[0].post(Request::read(buffer, memory.remote())).unwrap(),
            }
            it.fabric.advance(stage);
            drop(memory);
            // This is likely to get the same address.
            let successor = it.devices[1].expose(LEN, access).unwrap();
            outcomes.insert(it.queues[0].wait(PATIENCE).unwrap().status());
            let mut content = [1; LEN];
            successor.read(0, &mut content).unwrap();
            assert!(content == [0; LEN], "at {stage:?}");
        }
        assert!(outcomes.contains(&Status::Success) && outcomes.len() > 1, "{outcomes:?}");
    }
}

#[test]
fn a_sender_that_is_dropped_with_packets_to_resend_is_read_no_more() {
    for stage in stages() {
        let Pair { fabric, devices, queues, qps: [mut sender, _receiver] } = pair("loss=0.3");
        let memory = devices[1].expose(LEN, RemoteAccess::WRITE).unwrap();
        sender.post(Request::write(filled(&devices[0], 7), memory.remote())).unwrap();
        fabric.advance(stage);
        drop((sender, queues));
        let _successor = filled(&devices[0], 9);
        fabric.advance(PATIENCE);
        let mut content = [0; LEN];
        memory.read(0, &mut content).unwrap();
        assert!(!content.contains(&9), "at {stage:?}");
    }
}

#[test]
fn another_thread_may_run_the_clock_while_memory_comes_and_goes() {
    for _ in 0..20 {
        let mut it = pair("placement=shuffled");
        let memory = it.devices[1].expose(LEN, RemoteAccess::WRITE).unwrap();
        it.qps[0].post(Request::write(filled(&it.devices[0], 7), memory.remote())).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| stages().for_each(|_| it.fabric.advance(Duration::from_nanos(200))));
            scope.spawn(move || drop(memory));
        });
        let status = it.queues[0].wait(PATIENCE).unwrap().status();
        assert!(matches!(status, Status::Success | Status::RemoteAccess), "{status:?}");
    }
}

#[test]
fn the_end_of_time_overflows_nothing() {
    let mut it = pair("delay=3600s");
    it.fabric.advance(Duration::MAX);
    it.fabric.advance(Duration::MAX);
    it.qps[0].post(Request::send(())).unwrap();
    assert!(it.queues[0].poll().unwrap().is_none());
    assert!(it.fabric.now() > Duration::from_secs(100 * 365 * 86_400));
}

#[test]
fn a_link_may_be_dropped_or_forgotten_with_packets_under_way_in_both_directions() {
    let ends: [fn(Link); 2] = [drop, mem::forget];
    for (mode, end) in [(Mode::Rc, 0), (Mode::Uc, 0), (Mode::Ud, 0), (Mode::Rc, 1)] {
        for stage in stages().step_by(5) {
            let builder = Link::builder().mode(mode).mtu(LEN).send_depth(2).receive_depth(4);
            let (fabric, [mut gone, mut stays]) = links("", [builder.clone(), builder]);
            let packet = vec![7; gone.mtu_to(&stays.address())];
            for pause in [MOMENT, Duration::ZERO] {
                assert!(gone.try_send(&stays.address(), &packet).unwrap());
                assert!(stays.try_send(&gone.address(), &packet).unwrap());
                run(&fabric, [&mut gone, &mut stays], pause);
            }
            fabric.advance(stage);
            ends[end](gone);
            run(&fabric, [&mut stays], PATIENCE);
            let packets = received(&mut stays);
            assert!(matches!(packets.len(), 1 | 2), "{mode} at {stage:?}");
            assert!(packets.iter().all(|(_, it)| *it == packet), "{mode} at {stage:?}");
            assert_eq!(stays.counters().in_flight(), 0, "{mode} at {stage:?}");
        }
    }
}

#[test]
fn links_outlive_their_fabric_and_devices_on_another_thread() {
    let (fabric, [mut a, mut b]) = links("", [Link::builder(), Link::builder()]);
    assert!(a.try_send(&b.address(), b"hello").unwrap());
    drop(fabric);
    let receive = move || {
        let mut packet = Vec::new();
        while b.try_recv(&mut packet).unwrap().is_none() {
            assert_eq!(a.counters().failed(), 0);
            Link::wait_any(&mut [&mut a, &mut b], MOMENT).unwrap();
        }
        packet
    };
    assert_eq!(thread::spawn(receive).join().unwrap(), b"hello");
}
