//! The provider under programs that we did not write: libfabric, its tools, Open MPI and MPICH.

mod host_rig;
mod jobs;
#[path = "../../../mpi/output.rs"]
mod output;
mod rxe;
#[path = "../../../test_support.rs"]
mod support;

/// Soft-RoCE places a write's last byte last only in this VM, so only here may a file vouch for it.
mod rxe_in_order {
    use std::fs;

    use crate::{
        jobs::{Jobs, Mpi},
        rxe::netpipe_between_devices,
    };

    #[test]
    #[ignore = "needs the in-order Soft-RoCE VM and a release build: run scripts/test"]
    fn netpipe_crosses_from_rxe0_to_rxe1_by_the_eager_ring() {
        let jobs = Jobs::new();
        let vouching = "[in-order rxe]\nvendor_id = 0xffffff\nvendor_part_id = 0\n\
                        use_eager_rdma = 1\nin_order_placement = guaranteed\n";
        fs::write(jobs.path("rxe.ini"), vouching).unwrap();
        let mut mpirun = jobs.mpirun(Mpi::OpenMpi4);
        mpirun.env("EAGERLINK_PARAMS", jobs.path("rxe.ini"));
        let by_ring = netpipe_between_devices(mpirun);
        assert!(by_ring.iter().all(|&messages| messages > 0), "{by_ring:?}");
    }
}
