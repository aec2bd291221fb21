//! Programs that tests start. Include it with `#[path = "…"] mod process;`.
#![allow(dead_code)]

use std::{
    fs::File,
    io::{Read, Seek},
    net::TcpListener,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use serde_json::Value;

const DEADLINE: Duration = Duration::from_secs(600);

/// A process that is killed when dropped.
pub struct Process {
    child: Child,
    line: String,
    output: [File; 2],
}

pub struct Ended {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Process {
    /// `arguments` are separated by single spaces.
    pub fn start(program: &str, arguments: &str) -> Self {
        let output = [(); 2].map(|()| tempfile::tempfile().unwrap());
        let mut command = Command::new(program);
        command.args(arguments.split(' ')).stdin(Stdio::null());
        command.stdout(output[0].try_clone().unwrap()).stderr(output[1].try_clone().unwrap());
        let child = command.spawn().unwrap_or_else(|cause| panic!("cannot run {program}: {cause}"));
        Self { child, line: format!("{program} {arguments}"), output }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn terminate(&self) {
        let kill = Command::new("sh").args(["-c", &format!("kill {}", self.id())]).status();
        assert!(kill.unwrap().success());
    }

    pub fn wait(mut self) -> Ended {
        eventually(&self.line, || self.child.try_wait().unwrap().is_some());
        let [stdout, stderr] = self.output.each_mut().map(|file| {
            let mut text = String::new();
            file.rewind().and_then(|()| file.read_to_string(&mut text)).unwrap();
            text
        });
        Ended { code: self.child.wait().unwrap().code(), stdout, stderr }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Ended {
    #[track_caller]
    pub fn expect(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{}{}", self.stdout, self.stderr);
        self
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

#[track_caller]
pub fn run(program: &str, arguments: &str) -> Ended {
    Process::start(program, arguments).wait().expect(0)
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < DEADLINE, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

pub fn free_address() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}
