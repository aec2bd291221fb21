//! `eagerlink bench` as people and scripts use it.
#![cfg(feature = "cli")]

mod failures;
mod host_rig;
mod one_sided;
mod perftest;
mod reports;
mod rxe;
mod rxe_in_order;
mod shm;
mod sim;
mod verbs;

use std::{
    env,
    fs::{self, File},
    path::PathBuf,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use serde_json::Value;
use tempfile::TempDir;

/// Every way to make the calls.
const CALLS: [&str; 4] = [
    "--calls posted",
    "--calls posted --any-source",
    "--calls blocking",
    "--calls blocking --any-source",
];

/// A run of `eagerlink bench` in a folder of its own, which holds its output too.
struct Run {
    folder: TempDir,
    child: Child,
}

impl Run {
    fn start(arguments: &str) -> Self {
        Self::start_with("", arguments)
    }

    /// `params` is the content of `test.ini`.
    fn start_with(params: &str, arguments: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("test.ini"), params).unwrap();
        let file = |name| File::create(folder.path().join(name)).unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_eagerlink"));
        command.arg("bench").args(arguments.split_whitespace()).env_clear().current_dir(&folder);
        let is_of_rig = |name: &str| name == "LD_PRELOAD" || name.starts_with("MLX5_RIG_");
        command.envs(env::vars_os().filter(|(name, _)| is_of_rig(&name.to_string_lossy())));
        let child = command.stdin(Stdio::null()).stdout(file("out")).stderr(file("err")).spawn();
        Self { child: child.unwrap(), folder }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Waits for the end, and checks the exit status.
    #[track_caller]
    fn exits(mut self, status: i32) -> Self {
        let found = eventually(|| self.child.try_wait().unwrap());
        assert_eq!(found.code(), Some(status), "{}{}", self.read("out"), self.read("err"));
        self
    }

    #[track_caller]
    fn report(self) -> Value {
        self.exits(0).json()
    }

    fn json(&self) -> Value {
        serde_json::from_str(&self.read("out")).unwrap()
    }

    /// Where a run with `--listen 127.0.0.1:0` listens.
    fn address(&self) -> String {
        eventually(|| {
            let errors = self.read("err");
            Some(errors.split_once("listening on ")?.1.split_once('\n')?.0.to_owned())
        })
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[track_caller]
fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(120);
    loop {
        if let Some(result) = attempt() {
            return result;
        }
        assert!(Instant::now() < deadline, "it never happened");
        thread::sleep(Duration::from_millis(5));
    }
}

/// The text under `key` in each result.
fn column<'a>(report: &'a Value, key: &str) -> Vec<&'a str> {
    let results = report["results"].as_array().unwrap();
    results.iter().map(|result| result[key].as_str().unwrap()).collect()
}

#[track_caller]
fn assert_mentions(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from {text:?}");
    }
}
