//! The processes stay in the test's network namespace; only the TUN devices leave it.

use std::{
    fs,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    os::fd::AsRawFd,
    sync::atomic::{AtomicU32, Ordering},
    thread,
    time::Duration,
};

use serde_json::Value;

use crate::{
    common::{Process, count, eventually, free_address, run},
    lab,
};

const ADDRESSES: [&str; 3] = ["10.99.0.1", "10.99.0.2", "10.99.0.3"];

/// One end of a tunnel, with the namespace that its TUN device is moved to.
struct End {
    tunnel: Option<Process>,
    /// Keeps the namespace alive.
    holder: Process,
    arguments: String,
    tun: String,
    address: &'static str,
}

impl End {
    fn new(arguments: String, address: &'static str) -> Self {
        let mut end = Self { arguments, ..Self::unstarted(address) };
        end.start();
        end
    }

    fn unstarted(address: &'static str) -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let tun = format!("el{}-{}", std::process::id(), MADE.fetch_add(1, Ordering::Relaxed));
        let holder = Process::start("unshare", "--net sleep 900");
        Self { tunnel: None, holder, arguments: String::new(), tun, address }
    }

    fn start(&mut self) {
        self.tunnel = Some(lab(&format!("ip --json --tun {} {}", self.tun, self.arguments)));
    }

    fn configure(&self) {
        let (tun, holder) = (&self.tun, self.holder.id());
        let namespace = |process: &str| fs::read_link(format!("/proc/{process}/ns/net")).unwrap();
        eventually("the namespace", || namespace(&holder.to_string()) != namespace("self"));
        let mtu = || fs::read_to_string(format!("/sys/class/net/{tun}/mtu"));
        eventually("the TUN device", || mtu().is_ok_and(|mtu| mtu.trim() != "1500"));
        run("ip", &format!("link set {tun} netns {holder}"));
        self.inside(&format!("ip addr add {}/24 dev {tun}", self.address)).wait().expect(0);
        self.inside(&format!("ip link set {tun} up")).wait().expect(0);
    }

    fn inside(&self, command: &str) -> Process {
        Process::start("nsenter", &format!("--target {} --net {command}", self.holder.id()))
    }

    fn pings(&self, peer: &Self, seconds: u32) -> bool {
        let ping = format!("ping -n -c 1 -W {seconds} -s 60000 {}", peer.address);
        let ended = self.inside(&ping).wait();
        ended.code == Some(0) && !ended.stdout.contains("wrong data")
    }

    /// Runs `work` on a thread in this end's namespace. Its sockets stay there.
    #[allow(unsafe_code)]
    fn within<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let namespace = fs::File::open(format!("/proc/{}/ns/net", self.holder.id())).unwrap();
        let enter = || {
            // SAFETY: the call takes no pointer, and moves only this thread.
            assert_eq!(unsafe { libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWNET) }, 0);
            work()
        };
        thread::scope(|scope| scope.spawn(enter).join().unwrap())
    }

    fn stop(&mut self) -> Value {
        let tunnel = self.tunnel.take().unwrap();
        tunnel.terminate();
        tunnel.wait().json(0)
    }
}

/// The first listens.
fn tunnel<const N: usize>(devices: [&str; N], flags: &str) -> [End; N] {
    let meeting = free_address();
    let ends = std::array::from_fn(|side| {
        let (device, role) = (devices[side], ["listen", "connect"][side.min(1)]);
        End::new(format!("--device {device} --{role} {meeting} {flags}"), ADDRESSES[side])
    });
    ends.iter().for_each(End::configure);
    assert_traffic_flows(&ends);
    ends
}

fn assert_traffic_flows(ends: &[End]) {
    for (index, a) in ends.iter().enumerate() {
        for b in &ends[index + 1..] {
            eventually("a ping of 60,000 bytes", || a.pings(b, 2));
        }
    }
}

/// Has all of `senders` send `len` bytes of their own to `receiver` at once, and checks each byte.
fn assert_tcp_carries(senders: &[End], receiver: &End, len: usize) {
    let listener = receiver.within(|| TcpListener::bind((receiver.address, 0)).unwrap());
    let address = listener.local_addr().unwrap();
    thread::scope(|scope| {
        for (seed, sender) in (1_u32..).zip(senders) {
            let mut output = sender.within(|| TcpStream::connect(address).unwrap());
            let (mut input, _) = listener.accept().unwrap();
            let word =
                move |index: u32| index.wrapping_mul(0x9e37_79b1).wrapping_add(seed).to_le_bytes();
            let bytes = move || Vec::from_iter((0..).flat_map(word).take(len));
            scope.spawn(move || output.write_all(&bytes()).unwrap());
            scope.spawn(move || {
                let mut received = Vec::new();
                input.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
                input.read_to_end(&mut received).unwrap();
                assert!(received == bytes(), "{} bytes arrived, or others", received.len());
            });
        }
    });
}

fn assert_iperf_passes([a, b]: &[End; 2]) {
    let _server = a.inside("iperf3 --server");
    let mut report = Value::Null;
    eventually("iperf3", || {
        let ended = b.inside(&format!("iperf3 --json --time 1 --client {}", a.address)).wait();
        report = serde_json::from_str(&ended.stdout).unwrap();
        report["error"].is_null()
    });
    assert!(count(&report["end"]["sum_received"], "bytes") > 0);
}

mod host_rig {
    use super::*;

    #[test]
    #[ignore = "needs root, /dev/net/tun, ping and iperf3: run scripts/test"]
    fn ping_and_iperf_pass_over_shm_in_every_mode() {
        for (mode, connects) in [("rc", 1), ("uc", 1), ("ud", 0)] {
            let mut ends = tunnel(["shm"; 2], &format!("--mode {mode}"));
            assert_iperf_passes(&ends);
            let counters = ends[0].stop();
            assert!(count(&counters, "sent") > 0 && count(&counters, "received") > 0);
            assert_eq!([&counters["connects"], &counters["too_long"]], [connects, 0]);
        }
    }

    #[test]
    #[ignore = "needs root, /dev/net/tun, ping and iperf3: run scripts/test"]
    fn traffic_resumes_after_either_end_is_killed_and_restarted() {
        let mut ends = tunnel(["shm"; 2], "--mode rc");
        for side in [0, 1] {
            ends[side].tunnel = None;
            assert!(!ends[1 - side].pings(&ends[side], 1));
            ends[side].start();
            ends[side].configure();
            assert_traffic_flows(&ends);
        }
    }

    #[test]
    #[ignore = "needs root, /dev/net/tun, ping and iperf3: run scripts/test"]
    fn three_nodes_reach_each_other_and_two_go_on_without_the_listener() {
        let mut ends = tunnel(["shm"; 3], "--mode rc");
        assert_tcp_carries(&ends[1..2], &ends[2], 4 << 20);
        // Once the addresses are learnt, the listener gets none of that.
        assert!(count(&ends[0].stop(), "received") < 40);
        assert_tcp_carries(&ends[2..], &ends[1], 1 << 20);
        ends[0].start();
        ends[0].configure();
        assert_traffic_flows(&ends);
    }

    #[test]
    #[ignore = "needs root, /dev/net/tun, ping and iperf3: run scripts/test"]
    fn tcp_from_two_nodes_gets_through_a_slow_simulated_adapter() {
        let ends = ADDRESSES.map(End::unstarted);
        let tuns = ends.each_ref().map(|end| &*end.tun).join(",");
        let devices = "--device sim:rx_rate=20M,rx_buffer=128K --peer-device sim";
        let nodes = lab(&format!("ip --json --tun {tuns} {devices} --ack-timeout 12"));
        ends.iter().for_each(End::configure);
        assert_traffic_flows(&ends);
        assert_tcp_carries(&ends[1..], &ends[0], 2 << 20);
        nodes.terminate();
        let report = nodes.wait().json(0);
        let each = |key| [0, 1, 2].map(|node| count(&report["nodes"][node], key));
        assert!(matches!(each("overflows"), [1..=u64::MAX, 0, 0]), "{report}");
        assert!(each("retransmissions")[1..].iter().all(|&count| count > 0), "{report}");
        assert_eq!(each("sent").iter().sum::<u64>(), count(&report, "sent"));
    }

    #[test]
    #[ignore = "needs root, /dev/net/tun, ping and iperf3: run scripts/test"]
    fn a_listener_with_all_its_nodes_keeps_them_and_tells_another_caller_so() {
        let meeting = free_address();
        let mut ends = [
            End::new(format!("--device shm --listen {meeting} --nodes 2"), ADDRESSES[0]),
            End::new(format!("--device shm --connect {meeting}"), ADDRESSES[1]),
        ];
        ends.iter().for_each(End::configure);
        assert_traffic_flows(&ends);
        let mut third = End::new(ends[1].arguments.clone(), "");
        let refusal = third.tunnel.take().unwrap().wait().expect(1).stderr;
        assert!(refusal.contains("has its 2 living nodes"), "{refusal}");
        assert_traffic_flows(&ends);
        assert_eq!(ends[0].stop()["connects"], 1);
    }
}

mod rxe {
    use super::*;
    use crate::common::Undo;

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn ping_and_iperf_pass_and_traffic_resumes_after_a_cut() {
        let mut ends = tunnel(["rxe0", "rxe1"], "--mode rc --retry-cnt 2 --ack-timeout 15");
        assert_iperf_passes(&ends);
        let cut = Undo::loss(100);
        assert!(!ends[0].pings(&ends[1], 1));
        drop(cut);
        assert_traffic_flows(&ends);

        run("ip", "link set veth0 down");
        let passed = ends[0].pings(&ends[1], 1);
        run("ip", "link set veth0 up");
        assert!(!passed);
        assert_traffic_flows(&ends);
        let counters = ends[0].stop();
        assert!(count(&counters, "retry_exceeded") > 0 && count(&counters, "reconnects") > 0);
    }

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn three_nodes_ping_one_another_and_carry_tcp() {
        let ends = tunnel(["rxe0", "rxe1", "rxe1"], "--mode rc --retry-cnt 6");
        assert_tcp_carries(&ends[1..], &ends[0], 1 << 19);
    }

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn ping_passes_over_uc_and_ud() {
        for (mode, connects) in [("uc", 1), ("ud", 0)] {
            let mut ends = tunnel(["rxe0", "rxe1"], &format!("--mode {mode}"));
            assert_eq!(ends[0].stop()["connects"], connects);
        }
    }
}
