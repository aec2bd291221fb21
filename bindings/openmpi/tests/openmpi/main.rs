//! The native component under Debian's Open MPI.

mod host_rig;
mod jobs;
#[path = "../../../mpi/output.rs"]
mod output;
#[path = "../../../test_support.rs"]
mod support;
