mod connectx;
mod layout;

use std::{
    fs,
    net::TcpListener,
    thread,
    time::{Duration, Instant},
};

use crate::{
    jobs::{Jobs, Mpi, assert_checks_passed, assert_netpipe_passed, netpipe, sent_by},
    output::assert_first_rank_says,
    support::{run, run_to_failure},
};

#[test]
#[ignore = "needs libfabric's tools and a release build: run scripts/test"]
fn fi_info_lists_the_provider_once() {
    let output = run(Jobs::new().program("fi_info").args(["-p", "eagerlink"]));
    assert_eq!(output.matches("provider: eagerlink\n").count(), 1, "{output}");
    assert!(output.contains("type: FI_EP_RDM"), "{output}");
}

#[test]
#[ignore = "needs libfabric's tools and a release build: run scripts/test"]
fn fi_pingpong_checks_its_data_with_and_without_tags() {
    let jobs = Jobs::new();
    for (mode, size) in [("msg", "64"), ("tagged", "65536")] {
        let port = free_port();
        let pingpong = |role: &[&str]| {
            let mut pingpong = jobs.program("fi_pingpong");
            pingpong.args([
                "-p",
                "eagerlink",
                "-e",
                "rdm",
                "-c",
                "-I",
                "50",
                "-m",
                mode,
                "-S",
                size,
            ]);
            run(pingpong.args(role))
        };
        thread::scope(|scope| {
            scope.spawn(|| pingpong(&["-B", &port.to_string()]));
            await_listener(port);
            let output = pingpong(&["-P", &port.to_string(), "127.0.0.1"]);
            assert!(output.contains(" =50 "), "not all were answered:\n{output}");
        });
    }
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// Connecting to find out would use up the one client that `fi_pingpong` accepts.
fn await_listener(port: u16) {
    let deadline = Instant::now() + Duration::from_secs(60);
    let listening = format!(":{port:04X} 00000000:0000 0A");
    while !fs::read_to_string("/proc/net/tcp").unwrap().contains(&listening) {
        assert!(Instant::now() < deadline, "fi_pingpong does not listen on port {port}");
        thread::sleep(Duration::from_millis(10));
    }
}

#[test]
#[ignore = "needs a C compiler, libfabric and a release build: run scripts/test"]
fn each_call_follows_the_libfabric_manual() {
    let jobs = Jobs::new();
    run(jobs.program(jobs.compile("calls")).arg(free_port().to_string()));
}

#[test]
#[ignore = "needs a C compiler, libfabric and a release build: run scripts/test"]
fn reads_writes_and_atomics_follow_the_libfabric_manual_also_in_a_flood() {
    let jobs = Jobs::new();
    let program = jobs.compile("one_sided");
    run(&mut jobs.program(&program));
    run(jobs.program(&program).env("EAGERLINK_MAX_UNEXPECTED", "128k"));
}

#[test]
#[ignore = "needs both Open MPIs, MPICH and a release build: run scripts/test"]
fn every_kind_of_window_works_under_each_mpi() {
    for mpi in Mpi::ALL {
        let jobs = Jobs::new();
        let output = run(jobs.mpirun(mpi).args(["-np", "4"]).arg(jobs.compile_for(mpi, "windows")));
        assert_checks_passed(&output, 4);
        // The program sends no long message itself, so these are its puts and gets.
        assert!(sent_by(&output, 4, "rendezvous").iter().all(|&long| long >= 8), "{output}");
    }
}

#[test]
#[ignore = "needs Open MPI, NetPIPE and a release build: run scripts/test"]
fn netpipe_finds_every_size_intact_up_to_8_mib() {
    let output = run(Jobs::new().mpirun(Mpi::OpenMpi4).args(["-np", "2"]).args(netpipe(8 << 20)));
    assert_netpipe_passed(&output, 8 << 20);
    for path in ["eager-rdma", "send-recv", "rendezvous"] {
        assert!(!sent_by(&output, 2, path).contains(&0), "{output}");
    }
}

/// Runs the MPI test program, and returns what it printed.
fn semantics(mpi: Mpi, ranks: usize, arguments: &[&str], settings: &[(&str, &str)]) -> String {
    let jobs = Jobs::new();
    let program = jobs.compile_for(mpi, "semantics");
    let mut mpirun = jobs.mpirun(mpi);
    mpirun.envs(settings.iter().copied()).args(["-np", &ranks.to_string()]);
    let output = run(mpirun.arg(program).args(arguments));
    assert_checks_passed(&output, 11);
    assert!(!sent_by(&output, ranks, "rendezvous").contains(&0), "{output}");
    output
}

#[test]
#[ignore = "needs Open MPI and a release build: run scripts/test"]
fn mpi_semantics_hold_on_2_4_and_8_ranks() {
    for ranks in [2, 4, 8] {
        assert!(semantics(Mpi::OpenMpi4, ranks, &[], &[]).contains("ok put_with_fence"));
    }
}

#[test]
#[ignore = "needs Open MPI and a release build: run scripts/test"]
fn mpi_semantics_hold_under_thread_multiple() {
    for ranks in [2, 4, 8] {
        assert!(semantics(Mpi::OpenMpi4, ranks, &["threads"], &[]).contains("ok threads"));
    }
}

#[test]
#[ignore = "needs Open MPI 5, MPICH and a release build: run scripts/test"]
fn mpi_semantics_hold_under_open_mpi_5_and_mpich() {
    for mpi in [Mpi::OpenMpi5, Mpi::Mpich5] {
        assert!(semantics(mpi, 4, &[], &[]).contains("ok put_with_fence"));
        assert!(semantics(mpi, 2, &["threads"], &[]).contains("ok threads"));
    }
}

#[test]
#[ignore = "needs Open MPI and a release build: run scripts/test"]
fn started_sends_arrive_while_their_sender_computes_and_both_ranks_may_send_first() {
    let jobs = Jobs::new();
    let (program, folder) = (jobs.compile_for(Mpi::OpenMpi4, "overlap"), jobs.path("meetings"));
    fs::create_dir(&folder).unwrap();
    let output = run(jobs.mpirun(Mpi::OpenMpi4).args(["-np", "2"]).arg(program).arg(folder));
    assert_checks_passed(&output, 4);
    assert!(sent_by(&output, 2, "eager-rdma")[0] >= 3 * 128, "{output}");
}

#[test]
#[ignore = "needs Open MPI and a release build: run scripts/test"]
fn short_sends_to_a_flooded_rank_are_announced_instead_of_blocking() {
    let output = semantics(Mpi::OpenMpi4, 2, &[], &[("EAGERLINK_MAX_UNEXPECTED", "128k")]);
    // The flood is 500 messages of 4 KiB.
    assert!(sent_by(&output, 2, "rendezvous")[0] > 400, "{output}");
}

#[test]
#[ignore = "needs Open MPI, NetPIPE and a release build: run scripts/test"]
fn a_bad_setting_stops_the_job_and_is_named() {
    for (variable, value) in [("EAGERLINK_DEVICE", "absent0"), ("EAGERLINK_RETRY_CNT", "eleven")] {
        let jobs = Jobs::new();
        let output = run_to_failure(
            jobs.mpirun(Mpi::OpenMpi4).env(variable, value).args(["-np", "1"]).args(netpipe(8)),
        );
        assert_first_rank_says(&output, value);
    }
}

#[test]
#[ignore = "needs both Open MPIs, MPICH and a release build: run scripts/test"]
fn a_killed_rank_ends_the_job_and_is_named_by_the_rank_that_waits_for_it() {
    for mpi in Mpi::ALL {
        let jobs = Jobs::new();
        // A launcher that saw the death first would end the other rank before it could speak, and
        // one that ends a job can drop its last lines.
        let outlive = r#""$0" killed 2>>said || { [ $? = 137 ] && sleep 60; exit 1; }"#;
        let mut mpirun = jobs.mpirun(mpi);
        mpirun.args(["-np", "2", "sh", "-c", outlive]).arg(jobs.compile_for(mpi, "lives"));
        run_to_failure(&mut mpirun);
        let said = fs::read_to_string(jobs.path("said")).unwrap();
        assert_first_rank_says(&said, "(rank 1, process ");
    }
}
