//! The TCP connection on which two ends agree on an experiment: one JSON value a line.

use std::{
    fmt::Display,
    io::{self, BufRead, BufReader, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream, ToSocketAddrs},
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use eagerlink::{Error, ErrorKind, Result};
use serde_json::{Value, json};

use crate::common::usage;

/// How long the other end may take to start, or to answer.
pub const PATIENCE: Duration = Duration::from_secs(30);

const VERSION: u64 = 1;
const LONGEST_LINE: u64 = 1 << 16;

pub struct Dialogue {
    stream: TcpStream,
    peer: SocketAddr,
    lines: Receiver<Value>,
}

pub fn resolve(address: &str) -> Result<Vec<SocketAddr>> {
    let found = address
        .to_socket_addrs()
        .map_err(|cause| usage(format!("{address:?} is not a usable ADDR:PORT: {cause}")))?;
    Ok(found.collect())
}

pub fn listen(address: &str) -> Result<TcpListener> {
    TcpListener::bind(&*resolve(address)?).map_err(failed(format_args!("listen on {address}")))
}

/// Makes an error of an I/O failure; `action` completes "cannot ...".
pub fn failed(action: impl Display) -> impl Fn(io::Error) -> Error {
    move |cause| Error::new(ErrorKind::Io, format!("cannot {action}: {cause}"))
}

impl Dialogue {
    /// Waits for the other end of `command`.
    pub fn accept(listener: &TcpListener, command: &str) -> Result<Self> {
        let (stream, peer) = listener.accept().map_err(failed("accept a connection"))?;
        Self::begin(stream, peer, command)
    }

    /// Reaches the other end of `command`, which may start a little later.
    pub fn connect(address: &str, command: &str) -> Result<Self> {
        let (candidates, started) = (resolve(address)?, Instant::now());
        let mut cause = io::Error::from(io::ErrorKind::AddrNotAvailable);
        for peer in candidates.iter().cycle().take_while(|_| started.elapsed() < PATIENCE) {
            match TcpStream::connect_timeout(peer, Duration::from_secs(3)) {
                // Knocking on a free port of this host can pick that same port as the source.
                Ok(stream) if stream.local_addr().is_ok_and(|local| local == *peer) => {}
                Ok(stream) => return Self::begin(stream, *peer, command),
                Err(refusal) => cause = refusal,
            }
            thread::sleep(Duration::from_millis(50));
        }
        Err(failed(format_args!("reach `eagerlink {command} --listen` at {address}"))(cause))
    }

    fn begin(stream: TcpStream, peer: SocketAddr, command: &str) -> Result<Self> {
        let (heard, lines) = mpsc::sync_channel(4);
        let start = || {
            stream.set_nodelay(true)?;
            stream.set_write_timeout(Some(PATIENCE))?;
            let mut reader = BufReader::new(stream.try_clone()?);
            thread::Builder::new().spawn(move || {
                while read_line(&mut reader).is_some_and(|value| heard.send(value).is_ok()) {}
            })
        };
        start().map_err(failed(format_args!("talk to {peer}")))?;
        let dialogue = Self { stream, peer, lines };
        let greeting = json!({ "eagerlink": command, "version": VERSION });
        if dialogue.ask(&greeting)? != greeting {
            let message = format!("{peer} is not running this version of `eagerlink {command}`");
            return Err(Error::new(ErrorKind::PeerFailed, message));
        }
        Ok(dialogue)
    }

    pub fn say(&self, value: &Value) -> Result<()> {
        let written = (&self.stream).write_all(format!("{value}\n").as_bytes());
        written.map_err(failed(format_args!("talk to {}", self.peer)))
    }

    pub fn ask(&self, value: &Value) -> Result<Value> {
        self.say(value)?;
        self.hear(PATIENCE)
    }

    pub fn hear(&self, patience: Duration) -> Result<Value> {
        self.hear_within(patience)?.ok_or_else(|| {
            Error::new(ErrorKind::TimedOut, format!("{} was silent for {patience:?}", self.peer))
        })
    }

    pub fn hear_within(&self, time: Duration) -> Result<Option<Value>> {
        let why = match self.lines.recv_timeout(time) {
            Ok(value) => match value["error"].as_str() {
                Some(error) => format!("failed: {error}"),
                None => return Ok(Some(value)),
            },
            Err(RecvTimeoutError::Timeout) => return Ok(None),
            Err(RecvTimeoutError::Disconnected) => "hung up, or is not eagerlink".into(),
        };
        Err(Error::new(ErrorKind::PeerFailed, format!("the other end at {} {why}", self.peer)))
    }

    /// Tells the other end of a failure here.
    pub fn share<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|error| drop(self.say(&json!({ "error": error.to_string() }))))
    }
}

impl Drop for Dialogue {
    fn drop(&mut self) {
        // This ends the reading thread. It fails only if the connection is gone already.
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

fn read_line(reader: &mut impl BufRead) -> Option<Value> {
    let mut line = Vec::new();
    reader.take(LONGEST_LINE).read_until(b'\n', &mut line).ok()?;
    serde_json::from_slice(&line).ok()
}

/// A number that the other end sent.
pub fn number<T: TryFrom<u64>>(message: &Value, key: &str) -> Result<T> {
    message[key].as_u64().and_then(|it| it.try_into().ok()).ok_or_else(|| garbled(key))
}

/// Bytes that the other end sent.
pub fn bytes(message: &Value, key: &str) -> Result<Vec<u8>> {
    serde_json::from_value(message[key].clone()).map_err(|_| garbled(key))
}

pub fn garbled(key: &str) -> Error {
    Error::new(ErrorKind::PeerFailed, format!("the other end sent no valid `{key}`"))
}
