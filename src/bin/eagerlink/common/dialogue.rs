//! The line on which two processes agree on a run: one JSON value a line, over TCP or two pipes.
//!
//! Hosts meet through [`eagerlink::exchange`]. The caller's greeting names its command and holds
//! its first message, which the listener checks before it says anything.

use std::{
    fmt::Display,
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    net::{Shutdown, SocketAddr, TcpStream},
    os::fd::OwnedFd,
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    thread,
    time::Duration,
};

use eagerlink::{Error, ErrorKind, Result, exchange};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{note, warn};

/// How long the other end may take to start, or to answer.
pub const PATIENCE: Duration = Duration::from_secs(30);

const VERSION: u64 = 2;
/// Room for the addresses of a benchmark's most ranks.
const LONGEST_LINE: u64 = 1 << 20;

/// A port on which `eagerlink COMMAND --connect` is awaited.
pub struct Listener {
    port: exchange::Listener,
    command: &'static str,
}

impl Listener {
    pub fn bind(address: &str, command: &'static str) -> Result<Self> {
        let port = exchange::Listener::bind(address)?;
        note(format_args!("listening on {}", port.local_addr()));
        Ok(Self { port, command })
    }

    pub fn port(&self) -> u16 {
        self.port.local_addr().port()
    }

    /// Waits for the next caller whose first message passes `check`.
    pub fn accept<T>(&mut self, check: impl Fn(&Value) -> Result<T>) -> Result<(T, Line)> {
        let command = self.command;
        let read = |greeting: &[u8]| {
            let greeting: Value = serde_json::from_slice(greeting).unwrap_or_default();
            if greeting["eagerlink"] != command || greeting["version"] != VERSION {
                let message = format!("it is not this version of `eagerlink {command}`");
                return Err(Error::new(ErrorKind::Rejected, message));
            }
            check(&greeting["first"])
        };
        loop {
            let (first, caller) = self.port.accept(Duration::MAX, |from, greeting| {
                read(greeting).inspect_err(|why| warn(format_args!("ignored {from}: {why}")))
            })?;
            let peer = caller.peer_addr();
            if let Ok(stream) = caller.answer(&[]) {
                return Ok((first, Line::tcp(stream, peer)?));
            }
        }
    }
}

/// A connection to another process, which nothing reads yet.
pub struct Line {
    name: String,
    input: File,
    output: File,
    socket: Option<TcpStream>,
}

impl Line {
    /// Reaches the [`Listener`] of `command`, which may start a little later, and gives it `first`.
    pub fn connect(
        address: &str,
        command: &str,
        first: &impl Serialize,
        wait: Duration,
    ) -> Result<Self> {
        let greeting = json!({ "eagerlink": command, "version": VERSION, "first": first });
        let advise = |error: Error| match error.kind() {
            ErrorKind::InvalidInput => error,
            kind => Error::new(kind, format!("{error}; it needs `eagerlink {command} --listen`")),
        };
        let (_, stream) =
            exchange::connect(address, greeting.to_string().as_bytes(), wait).map_err(advise)?;
        let peer = stream.peer_addr().map_err(failed(format_args!("talk to {address}")))?;
        Self::tcp(stream, peer)
    }

    pub fn pipes(name: String, input: impl Into<OwnedFd>, output: impl Into<OwnedFd>) -> Self {
        Self { name, input: input.into().into(), output: output.into().into(), socket: None }
    }

    fn tcp(stream: TcpStream, peer: SocketAddr) -> Result<Self> {
        let name = format!("the other end at {peer}");
        let split = || {
            stream.set_write_timeout(Some(PATIENCE))?;
            Ok(Self::pipes(name, stream.try_clone()?, stream.try_clone()?))
        };
        let line = split().map_err(failed(format_args!("talk to {peer}")))?;
        Ok(Self { socket: Some(stream), ..line })
    }

    pub fn open(self) -> Result<Dialogue> {
        self.open_watched(|_| {})
    }

    /// A thread reads up to the other end's `null`. It calls `on_failure` at once if that end
    /// fails, dies or talks nonsense before.
    pub fn open_watched(self, on_failure: impl Fn(&Error) + Send + 'static) -> Result<Dialogue> {
        let Self { name, input, output, socket } = self;
        let ((heard, lines), speaker) = (mpsc::sync_channel(4), name.clone());
        let relay = move || {
            let mut input = BufReader::new(input);
            loop {
                let message = read_message(&mut input, &speaker).inspect_err(&on_failure);
                let is_last = message.as_ref().map_or(true, Value::is_null);
                if heard.send(message).is_err() || is_last {
                    return;
                }
            }
        };
        thread::Builder::new().spawn(relay).map_err(failed("start a thread"))?;
        Ok(Dialogue { name, output, socket, lines })
    }
}

fn read_message(input: &mut impl BufRead, speaker: &str) -> Result<Value> {
    let failure = |kind, why: &str| Error::new(kind, format!("{speaker} {why}"));
    let mut line = Vec::new();
    if input.take(LONGEST_LINE).read_until(b'\n', &mut line).unwrap_or(0) == 0 {
        return Err(failure(ErrorKind::PeerFailed, "ended in the middle of the run"));
    }
    let message: Value = serde_json::from_slice(&line)
        .map_err(|_| failure(ErrorKind::PeerFailed, "sent something that is not a message"))?;
    let Some(error) = message["error"].as_str() else { return Ok(message) };
    let is_usage = message["usage"] == true;
    let kind = if is_usage { ErrorKind::InvalidInput } else { ErrorKind::PeerFailed };
    Err(failure(kind, &format!("failed: {error}")))
}

pub struct Dialogue {
    name: String,
    output: File,
    socket: Option<TcpStream>,
    lines: Receiver<Result<Value>>,
}

impl Dialogue {
    /// [`Line::connect`], for an experiment.
    pub fn connect(address: &str, command: &str, first: &impl Serialize) -> Result<Self> {
        Line::connect(address, command, first, PATIENCE)?.open()
    }

    pub fn say(&self, message: &impl Serialize) -> Result<()> {
        let written = (&self.output).write_all(format!("{}\n", json!(message)).as_bytes());
        written.map_err(failed(format_args!("talk to {}", self.name)))
    }

    pub fn ask<T: DeserializeOwned>(&self, message: &impl Serialize) -> Result<T> {
        self.say(message)?;
        self.expect(PATIENCE)
    }

    /// The next message, which must be a `T`.
    pub fn expect<T: DeserializeOwned>(&self, patience: Duration) -> Result<T> {
        parse(&self.hear(patience)?)
    }

    pub fn hear(&self, patience: Duration) -> Result<Value> {
        self.hear_within(patience)?.ok_or_else(|| {
            Error::new(ErrorKind::TimedOut, format!("{} was silent for {patience:?}", self.name))
        })
    }

    pub fn hear_within(&self, time: Duration) -> Result<Option<Value>> {
        match self.lines.recv_timeout(time) {
            Ok(message) => message.map(Some),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => {
                Err(Error::new(ErrorKind::PeerFailed, format!("{} has left", self.name)))
            }
        }
    }

    /// Passes on `error`, for the other end to report if it is still there.
    pub fn fail(&self, error: &Error) {
        let usage = error.kind() == ErrorKind::InvalidInput;
        let _ = self.say(&json!({ "error": error.to_string(), "usage": usage }));
    }

    /// Tells the other end of a failure here.
    pub fn share<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|error| self.fail(error))
    }
}

impl Drop for Dialogue {
    fn drop(&mut self) {
        // This ends the reading thread. It fails only if the connection is gone already.
        let _ = self.socket.as_ref().map(|socket| socket.shutdown(Shutdown::Both));
    }
}

/// Makes an error of an I/O failure; `action` completes "cannot ...".
pub fn failed(action: impl Display) -> impl Fn(io::Error) -> Error {
    move |cause| Error::new(ErrorKind::Io, format!("cannot {action}: {cause}"))
}

/// What the other end sent, as a `T`.
pub fn parse<T: DeserializeOwned>(message: &Value) -> Result<T> {
    T::deserialize(message).map_err(|why| {
        Error::new(ErrorKind::PeerFailed, format!("the other end sent no valid message: {why}"))
    })
}

pub fn garbled(key: &str) -> Error {
    Error::new(ErrorKind::PeerFailed, format!("the other end sent no valid `{key}`"))
}
