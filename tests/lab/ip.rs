//! Both processes stay in the test's network namespace; only the TUN devices leave it.

use std::{
    fs,
    sync::atomic::{AtomicU32, Ordering},
};

use serde_json::Value;

use crate::support::{Process, count, eventually, free_address, lab, run};

const ADDRESSES: [&str; 2] = ["10.99.0.1", "10.99.0.2"];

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
        static MADE: AtomicU32 = AtomicU32::new(0);
        let tun = format!("el{}-{}", std::process::id(), MADE.fetch_add(1, Ordering::Relaxed));
        let holder = Process::start("unshare", "--net sleep 900");
        let mut end = Self { tunnel: None, holder, arguments, tun, address };
        end.start();
        end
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

    fn stop(&mut self) -> Value {
        let tunnel = self.tunnel.take().unwrap();
        tunnel.terminate();
        tunnel.wait().expect(0).json()
    }
}

fn tunnel(devices: [&str; 2], flags: &str) -> [End; 2] {
    let meeting = free_address();
    let ends = [0, 1].map(|side| {
        let (device, role) = (devices[side], ["listen", "connect"][side]);
        End::new(format!("--device {device} --{role} {meeting} {flags}"), ADDRESSES[side])
    });
    ends.iter().for_each(End::configure);
    assert_traffic_flows(&ends);
    ends
}

fn assert_traffic_flows([a, b]: &[End; 2]) {
    eventually("a ping of 60,000 bytes", || a.pings(b, 2));
}

fn assert_iperf_passes([a, b]: &[End; 2]) {
    let _server = a.inside("iperf3 --server");
    let mut report = Value::Null;
    eventually("iperf3", || {
        report = b.inside(&format!("iperf3 --json --time 1 --client {}", a.address)).wait().json();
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
    fn a_tunnel_keeps_its_living_peer_and_tells_a_third_end_so() {
        let mut ends = tunnel(["shm"; 2], "--mode rc");
        let mut third = End::new(ends[1].arguments.clone(), "");
        let refusal = third.tunnel.take().unwrap().wait().expect(1).stderr;
        assert!(refusal.contains("has a living peer"), "{refusal}");
        assert_traffic_flows(&ends);
        assert_eq!(ends[0].stop()["connects"], 1);
    }
}

mod rxe {
    use super::*;
    use crate::support::Loss;

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn ping_and_iperf_pass_and_traffic_resumes_after_a_cut() {
        let mut ends = tunnel(["rxe0", "rxe1"], "--mode rc --retry-cnt 2 --ack-timeout 15");
        assert_iperf_passes(&ends);
        let cut = Loss::percent(100);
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
    fn ping_passes_over_uc_and_ud() {
        for (mode, connects) in [("uc", 1), ("ud", 0)] {
            let mut ends = tunnel(["rxe0", "rxe1"], &format!("--mode {mode}"));
            assert_eq!(ends[0].stop()["connects"], connects);
        }
    }
}
