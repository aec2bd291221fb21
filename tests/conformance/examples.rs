//! The examples: the ping-pongs against each other and against rdma-core's, and the server.

use std::{
    env, fs,
    net::TcpListener,
    path::PathBuf,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use crate::rig::DEADLINE;

fn example(name: &str) -> PathBuf {
    let path = env::current_exe().unwrap().parent().unwrap().with_file_name("examples").join(name);
    assert!(path.exists(), "run `cargo build --examples` first");
    path
}

/// A process that does not outlive a failed test.
struct Side(Child);

impl Side {
    fn start(program: PathBuf, arguments: &str) -> Self {
        let mut command = Command::new(program);
        Self(command.args(arguments.split(' ')).stdout(Stdio::piped()).spawn().unwrap())
    }

    fn output(mut self) -> String {
        let status = eventually(|| self.0.try_wait().unwrap());
        let output = std::io::read_to_string(self.0.stdout.take().unwrap()).unwrap();
        assert!(status.success(), "{status}: {output}");
        output
    }
}

impl Drop for Side {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[track_caller]
fn eventually<T>(mut found: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        match found() {
            Some(value) => return value,
            None => assert!(started.elapsed() < 3 * DEADLINE, "it never happened"),
        }
        thread::sleep(Duration::from_millis(10));
    }
}

fn is_listening(port: u16) -> bool {
    let tables = ["tcp", "tcp6"].map(|it| fs::read_to_string(format!("/proc/net/{it}")));
    tables.iter().flatten().flat_map(|table| table.lines()).any(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        fields[1].ends_with(&format!(":{port:04X}")) && fields[3] == "0A"
    })
}

fn play(server: (PathBuf, &str), client: (PathBuf, &str), size: usize) {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let common = format!("-p {port} -s {size} -n 20");
    let server = Side::start(server.0, &format!("{} {common}", server.1));
    eventually(|| is_listening(port).then_some(()));
    let client = Side::start(client.0, &format!("{} {common} 127.0.0.1", client.1));
    for output in [client.output(), server.output()] {
        assert!(output.contains(&format!("{} bytes in", 2 * 20 * size)), "{output}");
    }
}

fn assert_served(clients: Side) {
    assert_eq!(clients.output(), "4 clients put and got 256 values\n");
}

mod host_rig {
    use super::*;

    #[test]
    #[ignore = "needs the examples built: run scripts/test"]
    fn kv_server_serves_its_clients_on_sim() {
        assert_served(Side::start(example("kv_server"), "sim"));
    }

    #[test]
    #[ignore = "needs the examples built: run scripts/test"]
    fn the_ping_pongs_run_between_two_processes_on_shm() {
        for name in ["rc_pingpong", "ud_pingpong"] {
            play((example(name), "-d shm"), (example(name), "-d shm"), 1000);
        }
    }
}

mod rxe {
    use super::*;

    fn play_both_ways(name: &str, size: usize) {
        let (ours, theirs) = (example(name), PathBuf::from(format!("ibv_{name}")));
        play((ours.clone(), "-d rxe0 -g 1"), (theirs.clone(), "-d rxe1 -g 1"), size);
        play((theirs, "-d rxe0 -g 1"), (ours, "-d rxe1"), size);
    }

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn rc_pingpong_is_client_and_server_to_rdma_cores() {
        play_both_ways("rc_pingpong", 4096);
    }

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn ud_pingpong_is_client_and_server_to_rdma_cores() {
        play_both_ways("ud_pingpong", 1024);
    }

    #[test]
    #[ignore = "needs the Soft-RoCE VM: run scripts/test"]
    fn kv_server_is_found_by_clients_in_another_process() {
        let _server = Side::start(example("kv_server"), "rxe1 -");
        assert_served(Side::start(example("kv_server"), "- rxe0"));
    }
}
