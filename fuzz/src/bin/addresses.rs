//! Everything that names a device, a port, an endpoint or a peer's memory.
//!
//! The first byte chooses whether the rest is bytes, text, sim options or damage to a window's key.
#![no_main]

use std::time::Duration;

use eagerlink::{
    Address, Config, Endpoint, Error, ErrorKind,
    fabric::DirectedPath,
    link::{Link, LinkAddress, Mode},
    params::Params,
    sim::Fabric,
    units::{Gid, Lid},
    verbs::{self, Device, PortAddress, QpAddress, RemoteMemory},
};
use eagerlink_fuzz::{accepted, assert_printable, sow, text_round_trip};

const BYTES: u8 = 0;
const TEXT: u8 = 1;
const SIM_OPTIONS: u8 = 2;
const WINDOW_KEY: u8 = 3;

thread_local! {
    static PARAMS: Params = Params::builder().ignore_environment().load().unwrap();
}

libfuzzer_sys::fuzz_target!(init: sow(seeds), |input: &[u8]| {
    match input {
        [BYTES, bytes @ ..] => check_bytes(bytes),
        [TEXT, text @ ..] => check_text(&String::from_utf8_lossy(text)),
        [SIM_OPTIONS, text @ ..] => check_sim_options(&String::from_utf8_lossy(text)),
        [WINDOW_KEY, damage @ ..] => check_window_key(damage),
        _ => {}
    }
});

fn check_bytes(bytes: &[u8]) {
    eagerlink::fuzz::greeting(&[b"EGLX", bytes].concat());
    if let Some(address) = accepted(Address::from_bytes(bytes)) {
        assert_eq!(address.to_bytes(), bytes);
        check_nobody_is_there(&address);
    }
    if let Some(address) = accepted(LinkAddress::from_bytes(bytes)) {
        assert_eq!(LinkAddress::from_bytes(&address.to_bytes()).unwrap(), address);
        assert_printable(&format_args!("{address:?}"));
    }
    if let Some(address) = accepted(QpAddress::from_bytes(bytes)) {
        assert_eq!(QpAddress::from_bytes(&address.to_bytes()).unwrap(), address);
        assert!((address.number() | address.psn()) >> 24 == 0);
    }
    if let Ok(bytes) = bytes.try_into() {
        let port = PortAddress::from_bytes(bytes);
        assert_eq!(PortAddress::from_bytes(&port.to_bytes()), port);
    }
    if let Some((bytes, range)) = bytes.split_first_chunk() {
        let memory = RemoteMemory::from_bytes(bytes);
        assert_eq!(&memory.to_bytes(), bytes);
        if let &[start, end] = range.as_chunks().0
            && let Some(part) = memory.slice(u64::from_le_bytes(start)..u64::from_le_bytes(end))
        {
            assert!(part.address() - memory.address() <= memory.len() - part.len());
        }
    }
}

/// Sending to a made-up address fails in time. The fabric is simulated, so nothing leaves the
/// process.
fn check_nobody_is_there(address: &Address) {
    let fabric = Fabric::new("").unwrap();
    let mut endpoint = open(&fabric.device_name()).unwrap();
    let Ok(peer) = endpoint.add_peer(address).inspect_err(assert_printable) else { return };
    assert_printable(&endpoint.send(peer, 0, &[0; 10_000]).unwrap_err());
    assert!(fabric.now() < Duration::from_secs(600));
}

fn check_text(text: &str) {
    text_round_trip::<DirectedPath>(text);
    text_round_trip::<Gid>(text);
    text_round_trip::<Lid>(text);
    text_round_trip::<Mode>(text);
    if let Some((device, port)) = accepted(verbs::fuzz::split_device_name(text)) {
        assert!(text.starts_with(device) && (port.is_some() || device == text));
    }
}

fn check_sim_options(options: &str) {
    let Some(fabric) = accepted(Fabric::new(options)) else { return };
    let opening = Device::options().params(PARAMS.with(Params::clone));
    let own = opening.open(&format!("sim:{options}")).unwrap();
    let joined = opening.open(&fabric.device_name()).unwrap();
    assert_eq!(format!("{:?}", own.capabilities()), format!("{:?}", joined.capabilities()));
}

/// With a damaged key, a put is refused, fails, or lands whole within the window.
fn check_window_key(damage: &[u8]) {
    let fabric = Fabric::new("").unwrap();
    let [mut owner, mut user] = [(); 2].map(|()| open(&fabric.device_name()).unwrap());
    let window = owner.create_window(64).unwrap();
    user.add_peer(&owner.address()).unwrap();
    let mut key = window.key();
    key.iter_mut().zip(damage).for_each(|(byte, damage)| *byte ^= damage);
    let Some(remote) = accepted(user.remote_window(&key)) else { return };
    let put = user.put(&remote, 8, &[1; 8]).and_then(|()| user.flush(&remote));
    let mut content = [0; 64];
    window.read(0, &mut content).unwrap();
    let landed: u8 = content.iter().sum();
    assert_eq!(landed, if put.is_ok() { 8 } else { 0 });
    if let Err(error) = put {
        assert!(key != window.key() && error.kind() != ErrorKind::TimedOut, "{error}");
    }
}

fn open(device: &str) -> Result<Endpoint, Error> {
    Endpoint::open(Config::default().device(device).params(PARAMS.with(Params::clone)))
}

fn seeds() -> Vec<Vec<u8>> {
    let device = Device::open("sim").unwrap();
    let port = device.address();
    let bytes = [
        &open("sim").unwrap().address().to_bytes()[..],
        &Link::builder().open(&device).unwrap().address().to_bytes(),
        &QpAddress::new(port, 1, 2).unwrap().to_bytes(),
        &port.to_bytes(),
        &[&RemoteMemory::new(4096, 64, 3).to_bytes()[..], &[0; 16]].concat(),
    ]
    .map(|bytes| [&[BYTES], bytes].concat());
    let texts = ["0,1,5", "fe80::1", "10.0.0.1", "0x1f", "uc", "mlx5_0:1", "sim:loss=1"];
    let options = [
        "seed=7,loss=0.01,duplicate=0.1,reorder=1e-2,delay=1.5us,clock=free",
        "placement=shuffled,query=absent,vendor=0x2c9,part=4123,srq=no,after_rnr=nak",
        "rx_rate=100M,rx_buffer=64K,max_message=1G,locked_memory=8M",
        "fabric=1",
    ];
    let tagged = |kind, text: &str| [&[kind], text.as_bytes()].concat();
    let mut seeds = Vec::from(bytes);
    seeds.extend(texts.map(|text| tagged(TEXT, text)));
    seeds.extend(options.map(|text| tagged(SIM_OPTIONS, text)));
    seeds.push([&[WINDOW_KEY][..], &[0; 40]].concat());
    seeds
}
