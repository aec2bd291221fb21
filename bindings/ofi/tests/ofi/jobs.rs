//! Starting MPI jobs on the provider.

use std::{path::PathBuf, process::Command};

use tempfile::TempDir;

pub use crate::output::{assert_netpipe_passed, netpipe, sent_by};
use crate::support::{command, release_folder, run};

/// The flags of docs/mpi.md, and those that keep a job on this host's loopback.
const MPIRUN: &str = "--mca pml cm --mca mtl ofi --mca btl self --mca osc pt2pt,sm \
                      --mca mtl_ofi_provider_include eagerlink \
                      --mca oob_tcp_if_include lo --oversubscribe --allow-run-as-root";

/// A scratch folder, in which programs are built and run.
pub struct Jobs(TempDir);

impl Jobs {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn compile(&self, compiler: &str, source: &str, library: &str) -> PathBuf {
        let program = self.path("program");
        let mut compile = command(compiler);
        run(compile.args(["-Wall", "-Wextra", "-Werror", source, library, "-o"]).arg(&program));
        program
    }

    /// A program for which libfabric offers the provider alone, on `shm`.
    pub fn program(&self, program: impl Into<PathBuf>) -> Command {
        let mut program = command(program.into());
        program.current_dir(&self.0).env("FI_PROVIDER_PATH", release_folder("libeagerlink-fi.so"));
        program.envs([("FI_PROVIDER", "eagerlink"), ("EAGERLINK_DEVICE", "shm")]);
        program
    }

    pub fn mpirun(&self) -> Command {
        let mut mpirun = self.program("mpirun");
        mpirun.args(MPIRUN.split_whitespace()).env("EAGERLINK_STATS", "1");
        mpirun
    }
}
