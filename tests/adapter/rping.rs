//! The `rping` example against rdma-core's `rping`.

use crate::common::{Ended, Process, eventually, example, run};

/// How long a program may live. A server's time includes the loading of its client, which can take
/// over a minute in an emulated machine on a busy host.
const SECONDS: u64 = 300;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Client,
    Server,
}

fn start(ours: bool, role: &str, address: &str, port: &str) -> Process {
    // siw answers a request before it watches the socket, and misses a first message that comes in
    // between. On one CPU, with the server at a higher priority, the client cannot be that quick.
    let priority = if role == "-s" { " chrt --fifo 1" } else { "" };
    let program = if ours { example("rping") } else { "rping".into() };
    let arguments = format!(
        "{SECONDS} taskset --cpu-list 0{priority} stdbuf --output=L \
         {program} {role} -a {address} -p {port} -C 3 -S 5000 -v -V"
    );
    Process::start("timeout", &arguments)
}

fn exchange_three_pings(ours: Role, address: &str, port: &str) {
    let server = start(ours == Role::Server, "-s", address, port);
    let is_server = |id: &str| id.contains("LISTEN") && id.contains(&format!(":{port}"));
    eventually("the server", || run("rdma", "resource show cm_id").stdout.lines().any(is_server));
    let client = start(ours == Role::Client, "-c", address, port);
    let (our_end, their_end) =
        if ours == Role::Client { (client, server) } else { (server, client) };
    let our_end = our_end.wait();
    if ours == Role::Client {
        // rdma-core's server has printed its pings by now, and can hang in its own teardown.
        their_end.terminate();
    }
    let their_end = their_end.wait();
    let pings = |end: &Ended| -> Vec<String> {
        let lines = end.stdout.lines();
        lines.filter_map(|line| Some(line.split_once("ping data: ")?.1.into())).collect()
    };
    let errors = format!("{}{}", our_end.stderr, their_end.stderr);
    assert_eq!(our_end.code, Some(0), "after {} pings: {errors}", pings(&our_end).len());
    assert!(ours == Role::Client || their_end.code == Some(0), "{:?}: {errors}", their_end.code);
    let (ours, theirs) = (pings(&our_end), pings(&their_end));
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
