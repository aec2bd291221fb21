//! What the tests of both bindings need: the release libraries, and running programs.

use std::{
    env,
    ffi::OsStr,
    path::PathBuf,
    process::{Command, Stdio},
};

/// The folder with the release build of `library`. `cargo test` builds no C library itself.
pub fn release_folder(library: &str) -> PathBuf {
    let test = env::current_exe().unwrap();
    let folder = test.ancestors().nth(3).unwrap().join("release");
    assert!(folder.join(library).exists(), "no {library}: run cargo build --release --workspace");
    folder
}

/// A command that is ended after five minutes.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("timeout");
    // In the VM, a test does not start in its package.
    command.current_dir(env!("CARGO_MANIFEST_DIR"));
    command.args(["--kill-after=10", "300"]).arg(program).stdin(Stdio::null());
    command
}

/// Runs `command`, which must succeed, and returns its standard output and then its standard error.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let (succeeded, text) = outcome(command);
    assert!(succeeded, "{command:?} failed:\n{text}");
    text
}

/// As [`run`], for a command that must fail.
#[track_caller]
pub fn run_to_failure(command: &mut Command) -> String {
    let (succeeded, text) = outcome(command);
    assert!(!succeeded, "{command:?} succeeded:\n{text}");
    text
}

fn outcome(command: &mut Command) -> (bool, String) {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    (output.status.success(), text)
}
