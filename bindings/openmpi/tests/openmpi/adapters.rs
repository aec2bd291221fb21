//! Jobs with one rank on each of two adapters.

use std::process::Command;

use crate::{jobs::Jobs, support::run};

/// Runs `source` after the flags of `mpirun`, and returns what it printed.
#[track_caller]
pub fn run_between(jobs: &Jobs, mut mpirun: Command, family: &str, source: &str) -> String {
    let script = format!("EAGERLINK_DEVICE={family}$OMPI_COMM_WORLD_RANK exec \"$0\"");
    let output = run(mpirun.args(["-np", "2", "sh", "-c", &script]).arg(jobs.compile(source)));
    assert!(output.contains(&format!("eagerlink: rank 1: on {family}1,")), "{output}");
    output
}

/// Each of its cases sends ten times, and prints the registrations at both ends.
pub const REGISTRATIONS: &str = "tests/openmpi/registrations.c";

#[track_caller]
pub fn assert_registered_once(output: &str) {
    // A roomy receive buffer is registered for its first message, and then for good.
    let counts = "roomy 1 2\nmedium 1 1\nlong 1 1\nalternating 2 2\nremapped 10 10\n";
    assert!(output.starts_with(counts), "{output}");
}
