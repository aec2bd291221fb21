//! Open MPI on the emulated ConnectX.

#[path = "../../../../../rigs/mlx5/harness.rs"]
mod mlx5_rig;

use crate::{
    jobs::{Jobs, Mpi, assert_checks_passed, sent_by},
    support::run,
};

#[test]
#[ignore = "needs Open MPI, the emulated ConnectX and a release build: run scripts/test"]
fn mpi_semantics_hold_in_every_mode() {
    let jobs = Jobs::new();
    let program = jobs.compile_for(Mpi::OpenMpi4, "semantics");
    for mode in mlx5_rig::modes() {
        let mut mpirun = jobs.mpirun(Mpi::OpenMpi4);
        mpirun.env("EAGERLINK_DEVICE", "mlx5_0").args(["-np", "2"]).arg(&program);
        let output = run(&mut mode.around(&mpirun));
        assert_checks_passed(&output, 11);
        assert_eq!(sent_by(&output, 2, "eager-rdma")[0] != 0, mode.has_ring, "{mode:?}: {output}");
    }
}
