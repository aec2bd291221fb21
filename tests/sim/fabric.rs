use std::time::Duration;

use eagerlink::{
    ErrorKind,
    sim::Fabric,
    units::Lid,
    verbs::{Device, Rc, Request, Status},
};

/// The outcome of one send between two devices.
fn send(from: &Device, to: &Device) -> Status {
    let [mut cq, their_cq] = [from, to].map(|device| device.completion_queue(512).unwrap());
    let sender = from.queue_pair::<Rc>().build(&cq).unwrap();
    let mut receiver = to.queue_pair::<Rc>().build(&their_cq).unwrap();
    receiver.receive(0, ()).unwrap();
    let (here, there) = (sender.address(), receiver.address());
    let (mut sender, _receiver) =
        (sender.connect(&there).unwrap(), receiver.connect(&here).unwrap());
    sender.post(Request::send(())).unwrap();
    cq.wait(Duration::from_secs(60)).unwrap().status()
}

#[test]
fn plain_names_share_a_fabric_if_its_options_are_equal() {
    let open = |options| Device::open(&format!("sim:{options}")).unwrap();
    let first = open("seed=90001");
    assert_eq!(send(&first, &open("placement=shuffled,seed=90001,loss=0")), Status::Success);
    assert_ne!(send(&first, &open("seed=90002")), Status::Success);
}

#[test]
fn fabrics_with_equal_options_are_isolated() {
    let [one, other] = [(); 2].map(|()| Fabric::new("seed=1").unwrap());
    let [a, b] = [(); 2].map(|()| Device::open(&one.device_name()).unwrap());
    assert_eq!(send(&a, &b), Status::Success);
    assert_eq!((one.counters().sent, other.counters().sent), (2, 0));
    assert_eq!(other.now(), Duration::ZERO);
}

#[test]
fn an_adapter_takes_the_defaults_of_its_fabric_unless_it_has_its_own() {
    let fabric = Fabric::new("vendor=0x2c9,part=4123").unwrap();
    let device = Device::open(&format!("{},part=7,srq=no", fabric.device_name())).unwrap();
    assert_eq!((device.vendor_id(), device.vendor_part_id(), device.lid().get()), (0x2c9, 7, 1));
    assert_eq!(device.capabilities().max_shared_queue_depth, 0);
}

#[test]
fn a_cut_link_fails_sends_until_it_is_restored() {
    let fabric = Fabric::new("").unwrap();
    let [a, b] = [(); 2].map(|()| Device::open(&fabric.device_name()).unwrap());
    fabric.set_link(b.lid(), false).unwrap();
    assert_eq!(send(&a, &b), Status::RetryExceeded);
    fabric.set_link(b.lid(), true).unwrap();
    assert_eq!(send(&a, &b), Status::Success);
    assert!(fabric.set_link(Lid::new(3), false).is_err() && fabric.set_loss(f64::NAN).is_err());
}

#[test]
fn a_bad_option_is_refused_with_what_is_allowed() {
    let fabric = Fabric::new("").unwrap();
    for (name, advice) in [
        ("sim:los=0.1", "seed, loss, duplicate"),
        ("sim:loss=1.5", "0 to 1"),
        ("sim:loss=NaN", "0 to 1"),
        ("sim:loss", "0 to 1"),
        ("sim:seed=-1", "whole number"),
        ("sim:delay=5", "ns, us, ms or s"),
        ("sim:delay=99999s", "3600s"),
        ("sim:placement=random", "ordered or shuffled"),
        ("sim:rx_rate=0", "1 byte a second"),
        ("sim:max_message=3G", "1 to 2G"),
        (&format!("{},loss=0.1", fabric.device_name()), "placement, query"),
    ] {
        let error = Device::open(name).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{name}");
        assert!(error.to_string().contains(advice), "{name}: {error}");
    }
    let name = fabric.device_name();
    drop(fabric);
    assert_eq!(Device::open(&name).unwrap_err().kind(), ErrorKind::Unavailable);
}
