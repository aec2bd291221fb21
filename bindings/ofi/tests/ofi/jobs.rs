//! Starting MPI jobs on the provider.

use std::{env, path::PathBuf, process::Command};

use tempfile::TempDir;

pub use crate::output::{assert_netpipe_passed, netpipe, sent_by};
use crate::support::{command, release_folder, run};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mpi {
    /// Debian's.
    OpenMpi4,
    /// These two are conda-forge's, where `scripts/test packages` puts them.
    OpenMpi5,
    Mpich5,
}

impl Mpi {
    pub const ALL: [Self; 3] = [Self::OpenMpi4, Self::OpenMpi5, Self::Mpich5];

    fn prefix(self) -> PathBuf {
        let home = || PathBuf::from(env::var_os("HOME").unwrap()).join(".cache");
        let cache = env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from);
        let prefix = match self {
            Self::OpenMpi4 => "/usr".into(),
            Self::OpenMpi5 => cache.join("eagerlink/openmpi"),
            Self::Mpich5 => cache.join("eagerlink/mpich"),
        };
        assert!(prefix.join("bin/mpiexec").exists(), "no {self:?}: run scripts/test packages");
        prefix
    }

    /// The flags of docs/mpi.md, and those that keep a job on this host.
    fn flags(self) -> String {
        let open_mpi = "--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include eagerlink \
                        --oversubscribe --allow-run-as-root --bind-to none";
        match self {
            Self::OpenMpi4 => {
                format!("{open_mpi} --mca btl self --mca osc pt2pt,sm --mca oob_tcp_if_include lo")
            }
            Self::OpenMpi5 => format!("{open_mpi} --mca btl self,ofi --mca osc rdma,sm"),
            Self::Mpich5 => "-genv MPIR_CVAR_CH4_NETMOD ofi -genv MPIR_CVAR_NOLOCAL 1 \
                             -launcher fork -hosts 127.0.0.1"
                .into(),
        }
    }
}

/// A scratch folder, in which programs are built and run.
pub struct Jobs(TempDir);

impl Jobs {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Builds a program of `tests/ofi` against libfabric. Its arithmetic is the atomics' reference.
    pub fn compile(&self, name: &str) -> PathBuf {
        let arguments =
            [&format!("tests/ofi/{name}.c"), "-fwrapv", "-ffp-contract=off", "-lfabric"];
        self.build(command("cc").args(arguments))
    }

    /// Builds a program of `bindings/mpi`.
    pub fn compile_for(&self, mpi: Mpi, name: &str) -> PathBuf {
        let prefix = mpi.prefix();
        let mut mpicc = command(prefix.join("bin/mpicc"));
        mpicc.envs([("OMPI_CC", "cc"), ("MPICH_CC", "cc")]).arg(format!("../mpi/{name}.c"));
        self.build(mpicc.arg(format!("-Wl,-rpath,{}/lib", prefix.display())))
    }

    fn build(&self, compiler: &mut Command) -> PathBuf {
        let program = self.path("program");
        run(compiler.args(["-Wall", "-Wextra", "-Werror", "-pthread", "-o"]).arg(&program));
        program
    }

    /// A program for which libfabric offers the provider alone, on `shm`.
    pub fn program(&self, program: impl Into<PathBuf>) -> Command {
        let mut program = command(program.into());
        program.current_dir(&self.0).env("FI_PROVIDER_PATH", release_folder("libeagerlink-fi.so"));
        // Launchers that share a folder can remove it under each other.
        program.env("TMPDIR", self.0.path());
        program.envs([("FI_PROVIDER", "eagerlink"), ("EAGERLINK_DEVICE", "shm")]);
        program
    }

    pub fn mpirun(&self, mpi: Mpi) -> Command {
        let mut mpirun = self.program(mpi.prefix().join("bin/mpiexec"));
        mpirun.args(mpi.flags().split_whitespace()).env("EAGERLINK_STATS", "1");
        mpirun
    }
}

#[track_caller]
pub fn assert_checks_passed(output: &str, checks: usize) {
    assert_eq!(output.lines().filter(|line| line.starts_with("ok ")).count(), checks, "{output}");
}
