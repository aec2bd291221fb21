//! The native component under Debian's Open MPI.

mod adapters;
mod host_rig;
mod jobs;
#[path = "../../../mpi/output.rs"]
mod output;
#[path = "../../../test_support.rs"]
mod support;

mod rxe {
    use crate::{
        adapters::{REGISTRATIONS, assert_registered_once, run_between},
        jobs::Jobs,
    };

    /// The kernel pins pages, so here a stale registration would give wrong bytes.
    #[test]
    #[ignore = "needs the Soft-RoCE VM and the component: run scripts/test"]
    fn a_buffer_is_registered_once_and_again_when_its_pages_change() {
        let jobs = Jobs::new();
        assert_registered_once(&run_between(&jobs, jobs.mpirun_in(&[]), "rxe", REGISTRATIONS));
    }

    #[test]
    #[ignore = "needs the Soft-RoCE VM and the component: run scripts/test"]
    fn the_rules_of_mpi_hold_from_rxe0_to_rxe1() {
        let jobs = Jobs::new();
        let output = run_between(&jobs, jobs.mpirun_in(&[]), "rxe", "../mpi/semantics.c");
        assert!(output.contains("ok put_with_fence"), "{output}");
    }
}
