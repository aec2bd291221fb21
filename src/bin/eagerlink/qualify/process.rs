//! Another command of this program, run for its JSON report.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, BufRead, BufReader, Seek},
    process::Stdio,
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    thread,
    time::Duration,
};

use rustix::fs::{MemfdFlags, memfd_create};
use serde_json::Value;

use crate::common::{Child, DeviceArgs};

/// A command that is silent for this long has hung, even in an emulated machine.
const TIME_LIMIT: Duration = Duration::from_secs(120);

/// What a command reported, whatever its exit status; or why it did not.
pub type Ran<T = Value> = Result<T, String>;

pub struct Process {
    child: Child,
    output: File,
    /// The lines of its standard error.
    notes: Receiver<String>,
    error: Option<String>,
    last_note: String,
    pub warnings: Vec<String>,
}

impl Process {
    /// The words of `line` are separated by spaces.
    pub fn start(line: &str, flags: &DeviceArgs) -> Ran<Self> {
        let words = ["--json"].into_iter().chain(line.split_whitespace()).map(OsString::from);
        let arguments: Vec<_> = words.chain(flags.to_argv()).collect();
        let start = || -> io::Result<Self> {
            let output = File::from(memfd_create("report", MemfdFlags::CLOEXEC)?);
            let streams = [Stdio::null(), output.try_clone()?.into(), Stdio::piped()];
            let mut child =
                Child::start("a process", &arguments, streams).map_err(io::Error::other)?;
            let mut lines = BufReader::new(child.stderr.take().expect("it is piped")).split(b'\n');
            let (heard, notes) = mpsc::channel();
            thread::Builder::new().spawn(move || {
                lines.try_for_each(|line| {
                    heard.send(String::from_utf8_lossy(&line.ok()?).into()).ok()
                })
            })?;
            let (error, last_note, warnings) = Default::default();
            Ok(Self { child, output, notes, error, last_note, warnings })
        };
        start().map_err(|cause| format!("cannot run the check: {cause}"))
    }

    pub fn run(line: &str, flags: &DeviceArgs) -> Ran {
        Self::start(line, flags)?.finish()
    }

    /// Waits for a line of its standard error that starts with `label`, and gives the rest of it.
    pub fn wait_for(&mut self, label: &str) -> Ran<String> {
        while self.hear()? {
            if let Some(rest) = self.last_note.strip_prefix(label) {
                return Ok(rest.into());
            }
        }
        Err(self.cause_of_end())
    }

    pub fn finish(&mut self) -> Ran {
        while self.hear()? {}
        let text = self.output.rewind().and_then(|()| io::read_to_string(&self.output));
        serde_json::from_str(&text.unwrap_or_default()).map_err(|_| self.cause_of_end())
    }

    /// Takes in its next line, and returns whether there was one.
    fn hear(&mut self) -> Ran<bool> {
        self.last_note = match self.notes.recv_timeout(TIME_LIMIT) {
            Ok(line) => line,
            Err(RecvTimeoutError::Disconnected) => return Ok(false),
            Err(RecvTimeoutError::Timeout) => {
                return Err(self.error.take().unwrap_or(format!("it hung for {TIME_LIMIT:?}")));
            }
        };
        let after = |label| self.last_note.strip_prefix(label).map(String::from);
        self.warnings.extend(after("warning: "));
        self.error = self.error.take().or(after("error: "));
        Ok(true)
    }

    fn cause_of_end(&mut self) -> String {
        self.error.take().unwrap_or_else(|| {
            let status = self.child.wait().map_or_else(|it| it.to_string(), |it| it.to_string());
            format!("it crashed ({status}) {}", self.last_note).trim_end().into()
        })
    }
}
