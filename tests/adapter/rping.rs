//! The `rping` example against rdma-core's `rping`. `cargo test` builds the example only when no
//! single target is named; otherwise run `cargo build --example rping` first.

use std::{
    env,
    process::{Child, Command, Output, Stdio},
    thread,
    time::{Duration, Instant},
};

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
        .args(["60", "taskset", "--cpu-list", "0"])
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
    let deadline = Instant::now() + Duration::from_secs(60);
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
    let client = client.wait_with_output().unwrap();
    // How rdma-core's server ends is not under test, and one whose client failed would wait on.
    if ours == Role::Client || !client.status.success() {
        Command::new("sh").args(["-c", &format!("kill {}", server.id())]).status().unwrap();
    }
    let server = server.wait_with_output().unwrap();
    let pings = |output: &Output| -> Vec<String> {
        let text = String::from_utf8_lossy(&output.stdout);
        text.lines().filter_map(|line| Some(line.split_once("ping data: ")?.1.into())).collect()
    };
    let errors = String::from_utf8_lossy(&client.stderr) + String::from_utf8_lossy(&server.stderr);
    let ours = if ours == Role::Client { &client } else { &server };
    let progress = (pings(&client).len(), pings(&server).len());
    assert!(client.status.success() && ours.status.success(), "after {progress:?} pings: {errors}");
    assert_eq!(pings(&client).iter().map(String::len).collect::<Vec<_>>(), [4999; 3], "{errors}");
    assert!(pings(&client) == pings(&server), "the two ends saw different text");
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
