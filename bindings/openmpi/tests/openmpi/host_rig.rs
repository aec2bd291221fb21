//! Jobs on shared memory, and on the emulated ConnectX.

use std::fs;

use crate::{
    adapters::{REGISTRATIONS, assert_registered_once, run_between},
    jobs::Jobs,
    output::{assert_first_rank_says, assert_netpipe_passed, netpipe, sent_by},
    support::{command, release_folder, run, run_to_failure},
};

#[test]
#[ignore = "needs Open MPI, NetPIPE and the component: run scripts/test"]
fn netpipe_finds_every_size_intact_up_to_8_mib() {
    let output = run(Jobs::new().mpirun(2).args(netpipe(8 << 20)));
    assert_netpipe_passed(&output, 8 << 20);
    for path in ["eager-rdma", "rendezvous"] {
        assert!(!sent_by(&output, 2, path).contains(&0), "{output}");
    }
}

/// Runs both programs that check MPI's rules. The ranks must print nothing but their statistics.
fn assert_rules_hold(jobs: &Jobs, sizes: &[usize], arguments: &[&str], settings: &[(&str, &str)]) {
    let last = if arguments.is_empty() { "ok put_with_fence" } else { "ok threads" };
    for (source, end) in [("../mpi/semantics.c", last), ("../mpi/corners.c", "all passed")] {
        let program = jobs.compile(source);
        for &ranks in sizes {
            let mut mpirun = jobs.mpirun(ranks);
            let output = run(mpirun.envs(settings.iter().copied()).arg(&program).args(arguments));
            assert!(output.contains(end), "{output}");
            assert!(!sent_by(&output, ranks, "rendezvous").contains(&0), "{output}");
        }
    }
}

#[test]
#[ignore = "needs Open MPI and the component: run scripts/test"]
fn the_rules_of_mpi_hold_on_2_and_8_ranks() {
    assert_rules_hold(&Jobs::new(), &[2, 8], &[], &[]);
}

#[test]
#[ignore = "needs Open MPI and the component: run scripts/test"]
fn the_rules_of_mpi_hold_under_thread_multiple() {
    assert_rules_hold(&Jobs::new(), &[2, 4], &["threads"], &[]);
}

#[test]
#[ignore = "needs Open MPI and the component: run scripts/test"]
fn the_rules_of_mpi_hold_where_waiting_ranks_spin() {
    assert_rules_hold(&Jobs::new(), &[2], &[], &[("OMPI_MCA_mpi_yield_when_idle", "0")]);
}

#[test]
#[ignore = "needs Open MPI and the component: run scripts/test"]
fn the_rules_of_mpi_hold_where_floods_are_held_back() {
    let jobs = Jobs::new();
    let program = jobs.compile("../mpi/corners.c");
    let output = run(jobs.mpirun(2).env("EAGERLINK_MAX_UNEXPECTED", "128k").arg(program));
    assert!(output.contains("all passed"), "{output}");
}

#[test]
#[ignore = "needs Open MPI and the component: run scripts/test"]
fn ranks_that_do_not_fit_in_the_tag_are_told_apart() {
    assert_rules_hold(&Jobs::with_build("-DRANK_BITS=1"), &[4], &[], &[]);
}

#[test]
#[ignore = "needs Open MPI and the component: run scripts/test"]
fn started_sends_arrive_while_their_sender_computes_and_both_ranks_may_send_first() {
    let jobs = Jobs::new();
    fs::create_dir(jobs.path("meetings")).unwrap();
    let output = run(jobs.mpirun(2).arg(jobs.compile("../mpi/overlap.c")).arg("meetings"));
    assert!(output.contains("ok both_send_first"), "{output}");
}

#[test]
#[ignore = "needs Open MPI and the component: run scripts/test"]
fn every_kind_of_window_works() {
    let jobs = Jobs::new();
    let program = jobs.compile("../mpi/windows.c");
    for ranks in [2, 4] {
        let output = run(jobs.mpirun(ranks).arg(&program));
        for kind in ["create", "allocate", "dynamic", "shared"] {
            assert!(output.contains(&format!("ok {kind}")), "{output}");
        }
    }
}

/// Runs a case of lives.c, in which no rank may complain.
fn assert_passes_in_silence(arguments: &[&str]) {
    let jobs = Jobs::new();
    let mut mpirun = jobs.mpirun(2);
    mpirun.env_remove("EAGERLINK_STATS").arg(jobs.compile("../mpi/lives.c"));
    assert_eq!(run(mpirun.args(arguments)), "");
}

#[test]
#[ignore = "needs Open MPI and the component: run scripts/test"]
fn finalizing_delivers_the_messages_of_freed_requests() {
    assert_passes_in_silence(&["freed"]);
}

#[test]
#[ignore = "needs Open MPI and the component: run scripts/test"]
fn finalizing_does_not_wait_for_what_can_never_match() {
    assert_passes_in_silence(&["leftovers"]);
}

#[test]
#[ignore = "needs Open MPI and the component: run scripts/test"]
fn spawned_processes_join_and_leave() {
    assert_passes_in_silence(&["spawn"]);
}

#[test]
#[ignore = "needs Open MPI and the component: run scripts/test"]
fn ranks_write_and_read_a_file_together() {
    assert_passes_in_silence(&["file", "shared"]);
}

#[test]
#[ignore = "needs Open MPI and the component: run scripts/test"]
fn a_killed_rank_ends_the_job_and_is_named() {
    let jobs = Jobs::new();
    let program = jobs.compile("../mpi/lives.c");
    // A shell outlives the rank, so that the launcher does not notice first.
    let script = "\"$0\" killed || test $OMPI_COMM_WORLD_RANK = 0 || exec sleep 200; exit 1";
    let output = run_to_failure(jobs.mpirun(2).args(["sh", "-c", script]).arg(program));
    assert_first_rank_says(&output, "rank 1 failed: its process");
}

#[test]
#[ignore = "needs Open MPI, NetPIPE and the component: run scripts/test"]
fn a_bad_setting_stops_the_job_and_is_named() {
    let jobs = Jobs::new();
    let output = run_to_failure(jobs.mpirun(1).env("EAGERLINK_DEVICE", "absent0").args(netpipe(8)));
    assert_first_rank_says(&output, "absent0");
}

#[test]
#[ignore = "needs Open MPI, NetPIPE and the component: run scripts/test"]
fn an_installed_component_runs_only_the_jobs_that_ask_for_it() {
    let jobs = Jobs::new();
    let mut install = command("../../scripts/install");
    install.arg("--from").arg(release_folder("libeagerlink.a")).arg(jobs.path("a prefix"));
    fs::write(jobs.path("variables"), run(&mut install).replace("# Open MPI 4.1:", "")).unwrap();
    let with_variables = ["sh", "-c", ". ./variables && eagerlink --version && exec \"$@\"", "-"];
    for (flags, ranks_on_eagerlink) in [(&[][..], 0), (&["--mca", "pml", "eagerlink"][..], 2)] {
        let mut mpirun = jobs.launcher(&with_variables);
        mpirun.args(["--mca", "btl", "self,vader", "-np", "2"]).args(flags);
        let output = run(mpirun.args(netpipe(8)));
        assert_eq!(output.matches("eagerlink: rank ").count(), ranks_on_eagerlink, "{output}");
    }
}

#[test]
#[ignore = "needs bash and a release build: run scripts/test"]
fn the_provider_is_not_installed_where_a_libfabric_would_load_it_unasked() {
    let jobs = Jobs::new();
    fs::create_dir(jobs.path("lib")).unwrap();
    fs::write(jobs.path("lib/libfabric.so.1"), "").unwrap();
    let mut install = command("../../scripts/install");
    let output =
        run(install.arg("--from").arg(release_folder("libeagerlink.a")).arg(jobs.path("")));
    let folder = jobs.path("lib/eagerlink/libfabric");
    assert!(output.contains(&format!("FI_PROVIDER_PATH={}\n", folder.display())), "{output}");
    assert!(folder.join("libeagerlink-fi.so").exists() && !jobs.path("lib/libfabric").exists());
}

const CONNECTX: [&str; 2] = [concat!(env!("CARGO_MANIFEST_DIR"), "/../../rigs/mlx5/run"), "--"];

#[test]
#[ignore = "needs Open MPI, the emulated ConnectX and the component: run scripts/test"]
fn the_rules_of_mpi_hold_between_two_connectx() {
    let jobs = Jobs::new();
    let output = run_between(&jobs, jobs.mpirun_in(&CONNECTX), "mlx5_", "../mpi/corners.c");
    assert!(output.contains("all passed"), "{output}");
}

fn registrations(flags: &str) -> String {
    let jobs = Jobs::new();
    let mut mpirun = jobs.mpirun_in(&CONNECTX);
    mpirun.args(flags.split_whitespace());
    run_between(&jobs, mpirun, "mlx5_", REGISTRATIONS)
}

#[test]
#[ignore = "needs Open MPI, the emulated ConnectX and the component: run scripts/test"]
fn a_buffer_that_is_sent_again_and_again_is_registered_once() {
    assert_registered_once(&registrations(""));
    let output = registrations("--mca mpi_leave_pinned 0");
    assert!(output.contains("\nlong 10 10\n"), "{output}");
}

#[test]
#[ignore = "needs Open MPI, the emulated ConnectX and the component: run scripts/test"]
fn a_cache_with_room_for_one_buffer_evicts_the_other() {
    let output = registrations("--mca pml_eagerlink_cache_limit 600k");
    assert!(output.contains("\nlong 1 1\nalternating 10 10\n"), "{output}");
}
