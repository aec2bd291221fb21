//! Programs that tests start.

use std::{
    env,
    fs::{self, File},
    io::{self, Seek},
    net::TcpListener,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use serde_json::Value;

#[cfg(feature = "cli")]
pub const EAGERLINK: &str = env!("CARGO_BIN_EXE_eagerlink");

const DEADLINE: Duration = Duration::from_secs(600);

/// A process that is killed when dropped.
pub struct Process {
    child: Child,
    line: String,
    output: [File; 2],
}

#[derive(Debug)]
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
        Ended::shell(&format!("kill {}", self.id())).expect(0);
    }

    pub fn wait(mut self) -> Ended {
        eventually(&self.line, || self.child.try_wait().unwrap().is_some());
        let read = |file: &mut File| file.rewind().and_then(|()| io::read_to_string(file)).unwrap();
        let [stdout, stderr] = self.output.each_mut().map(read);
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
    /// Runs `command` to its end.
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap_or_else(|cause| panic!("{command:?}: {cause}"));
        let [stdout, stderr] = [output.stdout, output.stderr].map(String::from_utf8);
        Self { code: output.status.code(), stdout: stdout.unwrap(), stderr: stderr.unwrap() }
    }

    pub fn shell(script: &str) -> Self {
        Self::of(Command::new("sh").args(["-c", script]))
    }

    #[track_caller]
    pub fn expect(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{}{:.20000}", self.stderr, self.stdout);
        self
    }

    #[track_caller]
    pub fn text(self, code: i32) -> String {
        self.expect(code).stdout
    }

    #[track_caller]
    pub fn json(self, code: i32) -> Value {
        serde_json::from_str(&self.text(code)).unwrap()
    }

    /// Asserts that it printed no result, and that its error has all these parts.
    #[track_caller]
    pub fn assert_refusal(self, code: i32, parts: &[&str]) {
        super::assert_mentions(&self.stderr, parts);
        assert_eq!(self.text(code), "");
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

/// Connecting to find out would use up the one client that some servers accept.
pub fn is_listening(port: u16) -> bool {
    let tables = ["tcp", "tcp6"].map(|it| fs::read_to_string(format!("/proc/net/{it}")));
    tables.iter().flatten().flat_map(|table| table.lines()).any(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        fields[1].ends_with(&format!(":{port:04X}")) && fields[3] == "0A"
    })
}

/// `cargo test` builds the examples only when no single target is named.
pub fn example(name: &str) -> String {
    let path = env::current_exe().unwrap().parent().unwrap().with_file_name("examples").join(name);
    assert!(path.exists(), "run `cargo build --examples` first");
    path.display().to_string()
}

/// A change to a rig, which is undone when this is dropped, also by a test that fails.
pub struct Undo(pub Box<dyn Fn()>);

impl Undo {
    pub fn commands(change: &str, undo: &'static str) -> Self {
        Ended::shell(change).expect(0);
        let undo = move || assert!(Ended::shell(undo).code == Some(0) || thread::panicking());
        Self(Box::new(undo))
    }

    /// Puts a queueing discipline on the cable from `rxe0` to `rxe1`.
    pub fn shaping(discipline: &str) -> Self {
        let add = format!("tc qdisc add dev veth0 root {discipline}");
        Self::commands(&add, "tc qdisc del dev veth0 root")
    }

    pub fn loss(percent: u32) -> Self {
        Self::shaping(&format!("netem loss {percent}%"))
    }
}

impl Drop for Undo {
    fn drop(&mut self) {
        self.0();
    }
}
