//! Starting MPI jobs on the component.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use tempfile::TempDir;

use crate::support::{command, release_folder, run};

/// What keeps a job on this host's loopback, on whichever cores are free.
const LOCAL: &str =
    "--mca oob_tcp_if_include lo --oversubscribe --allow-run-as-root --bind-to none";
/// The flags of docs/mpi.md, less the folder.
const CHOICE: &str = "--mca pml eagerlink --mca btl self --mca osc pt2pt,sm";

/// A scratch folder, in which programs are built and run.
pub struct Jobs {
    scratch: TempDir,
    component: PathBuf,
}

impl Jobs {
    pub fn new() -> Self {
        let component = release_folder("libeagerlink.a").join("openmpi");
        assert!(component.exists(), "no component: run bindings/openmpi/build");
        Self { scratch: tempfile::tempdir().unwrap(), component }
    }

    /// With a component of its own, compiled with these flags.
    pub fn with_build(flags: &str) -> Self {
        let mut jobs = Self::new();
        jobs.component = jobs.path("component");
        let mut build = command("./build");
        build.arg("--from").arg(release_folder("libeagerlink.a")).env("CFLAGS", flags);
        run(build.arg("--out").arg(&jobs.component));
        jobs
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub fn compile(&self, source: &str) -> PathBuf {
        let program = self.scratch.path().join(Path::new(source).file_stem().unwrap());
        let flags = ["-Wall", "-Wextra", "-Werror", "-pthread", source, "-o"];
        run(command("mpicc").args(flags).arg(&program));
        program
    }

    /// `mpirun` after the words of `rig`, with no transport chosen.
    pub fn launcher(&self, rig: &[&str]) -> Command {
        let words = [rig, &["mpirun"]].concat();
        let mut mpirun = command(words[0]);
        mpirun.args(&words[1..]).args(LOCAL.split_whitespace()).current_dir(&self.scratch);
        // Launchers that share a folder can remove it under each other.
        mpirun.env("TMPDIR", self.scratch.path());
        mpirun.envs([("EAGERLINK_STATS", "1"), ("OMPI_MCA_mpi_yield_when_idle", "1")]);
        mpirun
    }

    pub fn mpirun_in(&self, rig: &[&str]) -> Command {
        let mut mpirun = self.launcher(rig);
        let path = format!("SYSTEM_DEFAULT:{}", self.component.display());
        mpirun.args(CHOICE.split(' ')).args(["--mca", "mca_base_component_path", &path]);
        mpirun
    }

    /// A job on `shm`, which lacks only its program.
    pub fn mpirun(&self, ranks: usize) -> Command {
        let mut mpirun = self.mpirun_in(&[]);
        mpirun.env("EAGERLINK_DEVICE", "shm").args(["-np", &ranks.to_string()]);
        mpirun
    }
}
