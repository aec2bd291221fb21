//! Starting MPI jobs on the provider, and reading what they print.

use std::{path::PathBuf, process::Command};

use tempfile::TempDir;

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

/// NetPIPE's integrity check, up to messages of `largest` bytes.
pub fn netpipe(largest: usize) -> Vec<String> {
    format!("NPopenmpi -i -n 3 -u {}", largest + 1).split(' ').map(String::from).collect()
}

#[track_caller]
pub fn assert_netpipe_passed(output: &str, largest: usize) {
    let sizes: Vec<_> = output.lines().filter(|line| line.contains(" times --> ")).collect();
    let last = sizes.last().unwrap_or_else(|| panic!("NetPIPE sent nothing:\n{output}"));
    assert!(last.contains(&format!(" {} bytes", largest + 1)), "{output}");
    assert_eq!(output.matches("Integrity check passed").count(), sizes.len(), "{output}");
}

/// How many messages each of `ranks` says that it sent by `path`. It must have said nothing else.
#[track_caller]
pub fn sent_by(output: &str, ranks: usize, path: &str) -> Vec<u64> {
    assert_eq!(output.matches("eagerlink: ").count(), ranks, "{output}");
    let count = |rank| {
        let (_, line) = output.split_once(&format!("eagerlink: rank {rank}: on "))?;
        line.split_once(&format!(" {path}="))?.1.split([' ', ',']).next()?.parse().ok()
    };
    (0..ranks).map(|rank| count(rank).unwrap_or_else(|| panic!("{output}"))).collect()
}
