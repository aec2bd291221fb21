//! The examples: the ping-pongs against each other and against rdma-core's, and the server.

use std::net::TcpListener;

use crate::common::{Process, eventually, example, is_listening, run};

fn play(server: (String, &str), client: (String, &str), size: usize) {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let common = format!("-p {port} -s {size} -n 20");
    let server = Process::start(&server.0, &format!("{} {common}", server.1));
    eventually("the server", || is_listening(port));
    let client = Process::start(&client.0, &format!("{} {common} 127.0.0.1", client.1));
    for output in [client, server].map(|side| side.wait().text(0)) {
        assert!(output.contains(&format!("{} bytes in", 2 * 20 * size)), "{output}");
    }
}

fn assert_served(arguments: &str) {
    assert_eq!(run(&example("kv_server"), arguments).stdout, "4 clients put and got 256 values\n");
}

mod host_rig {
    use super::*;

    #[test]
    #[ignore = "needs the examples built: run scripts/test"]
    fn kv_server_serves_its_clients_on_sim() {
        assert_served("sim");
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
        let (ours, theirs) = (example(name), format!("ibv_{name}"));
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
        let _server = Process::start(&example("kv_server"), "rxe1 -");
        assert_served("- rxe0");
    }
}
