//! The `rping` example against rdma-core's `rping`. `cargo test` builds the example only when no
//! single target is named; otherwise run `cargo build --example rping` first.

use std::{
    env,
    process::{Child, Command, Output, Stdio},
    thread,
    time::{Duration, Instant},
};

/// How long a program may live. A server's time includes the loading of its client, which can take
/// over a minute in an emulated machine on a busy host.
const SECONDS: u64 = 300;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Client,
    Server,
}

fn start(ours: bool, role: &str, address: &str, port: &str) -> Child {
    let example = env::current_exe().unwrap().parent().unwrap().with_file_name("examples/rping");
    assert!(example.exists(), "run `cargo build --example rping`");
    // siw answers a request before it watches the socket, and misses a first message that comes in
    // between. On one CPU, with the server at a higher priority, the client cannot be that quick.
    Command::new("timeout")
        .args([&SECONDS.to_string(), "taskset", "--cpu-list", "0"])
        .args(if role == "-s" { &["chrt", "--fifo", "1"][..] } else { &[] })
        .args(["stdbuf", "--output=L"])
        .arg(if ours { example } else { "rping".into() })
        .args([role, "-a", address, "-p", port, "-C", "3", "-S", "5000", "-v", "-V"])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap()
}

fn wait_until_listening(port: &str) {
    let deadline = Instant::now() + Duration::from_secs(SECONDS);
    loop {
        let ids = Command::new("rdma").args(["resource", "show", "cm_id"]).output().unwrap().stdout;
        if String::from_utf8_lossy(&ids)
            .lines()
            .any(|id| id.contains("LISTEN") && id.contains(&format!(":{port}")))
        {
            return;
        }
        assert!(Instant::now() < deadline, "the server never listened");
        thread::sleep(Duration::from_millis(100));
    }
}

fn exchange_three_pings(ours: Role, address: &str, port: &str) {
    let server = start(ours == Role::Server, "-s", address, port);
    wait_until_listening(port);
    let client = start(ours == Role::Client, "-c", address, port);
    let (our_end, their_end) =
        if ours == Role::Client { (client, server) } else { (server, client) };
    let our_end = our_end.wait_with_output().unwrap();
    if ours == Role::Client {
        // rdma-core's server has printed its pings by now, and can hang in its own teardown.
        Command::new("sh").args(["-c", &format!("kill {}", their_end.id())]).status().unwrap();
    }
    let their_end = their_end.wait_with_output().unwrap();
    let their_client_failed = ours == Role::Server && !their_end.status.success();
    let pings = |output: &Output| -> Vec<String> {
        let text = String::from_utf8_lossy(&output.stdout);
        text.lines().filter_map(|line| Some(line.split_once("ping data: ")?.1.into())).collect()
    };
    let errors =
        String::from_utf8_lossy(&our_end.stderr) + String::from_utf8_lossy(&their_end.stderr);
    let (ours, theirs) = (pings(&our_end), pings(&their_end));
    assert!(our_end.status.success(), "{} after {} pings: {errors}", our_end.status, ours.len());
    assert!(!their_client_failed, "{}: {errors}", their_end.status);
    assert_eq!(theirs.iter().map(String::len).collect::<Vec<_>>(), [4999; 3], "{errors}");
    assert!(ours == theirs, "the two ends saw different text");
}

mod rxe {
    use super::*;

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn our_client_pings_the_server_of_rdma_core() {
        exchange_three_pings(Role::Client, "10.77.0.2", "7181");
    }

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn our_server_answers_the_client_of_rdma_core() {
        exchange_three_pings(Role::Server, "10.77.0.2", "7182");
    }
}

mod siw {
    use super::*;

    #[test]
    #[ignore = "needs the VM with siw: run scripts/test"]
    fn our_client_pings_the_server_of_rdma_core() {
        exchange_three_pings(Role::Client, "10.78.0.1", "7183");
    }

    #[test]
    #[ignore = "needs the VM with siw: run scripts/test"]
    fn our_server_answers_the_client_of_rdma_core() {
        exchange_three_pings(Role::Server, "10.78.0.1", "7184");
    }
}
