//! The line to another process of a run: a child, the parent, or the other host.
//!
//! It carries addresses, orders and results as lines of JSON, so none of that depends on the
//! transport under test. A thread watches it, and ends this process if the partner dies or fails,
//! whatever the measuring thread is waiting for.

use std::{
    env,
    ffi::OsString,
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream, ToSocketAddrs},
    process::{self, Child, Command, Stdio},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc::{self, Receiver, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use eagerlink::{Address, Error, ErrorKind, Result};
use serde_json::{Value, json};

use super::host::failure;
use crate::common::note;

const VERSION: u64 = 1;

/// Room for the addresses of the most ranks.
const MAX_LINE: u64 = 1 << 20;

/// How long `--connect` waits for the other side to start listening.
const HEAD_START: Duration = Duration::from_secs(5);

/// How long a connection or a greeting may take.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Partner {
    name: String,
    lines: Receiver<Value>,
    output: Box<dyn Write>,
    /// From now on the line may close.
    parting: Arc<AtomicBool>,
    child: Option<Child>,
}

impl Partner {
    /// Runs this program again, with `arguments`.
    pub fn child(name: String, arguments: Vec<OsString>) -> Result<Self> {
        let start = |program| {
            Command::new(program)
                .args(arguments)
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
        };
        let mut child = env::current_exe()
            .and_then(start)
            .map_err(|cause| failure(format_args!("start {name}"), cause))?;
        let pipes = child.stdout.take().zip(child.stdin.take());
        let (input, output) = pipes.expect("both pipes were asked for");
        Self::new(format!("{name} (process {})", child.id()), input, output, Some(child), true)
    }

    /// The process that ran [`Partner::child`]. It reports all errors, so this one ends quietly.
    pub fn parent() -> Result<Self> {
        Self::new("the parent process".into(), io::stdin(), io::stdout(), None, false)
    }

    pub fn listen(address: &str) -> Result<Self> {
        let failed = |cause| failure(format_args!("listen on {address}"), cause);
        let listener = TcpListener::bind(&*resolve(address)?).map_err(failed)?;
        note(format_args!("listening on {}", listener.local_addr().map_err(failed)?));
        Self::over(listener.accept().map_err(failed)?.0)
    }

    pub fn connect(address: &str) -> Result<Self> {
        let (targets, deadline) = (resolve(address)?, Instant::now() + HEAD_START);
        loop {
            let mut attempts = targets.iter().map(|to| TcpStream::connect_timeout(to, PATIENCE));
            let first = attempts.next().unwrap_or_else(|| Err(io::ErrorKind::NotFound.into()));
            match first.or_else(|cause| attempts.find_map(io::Result::ok).ok_or(cause)) {
                Ok(stream) => return Self::over(stream),
                Err(cause)
                    if cause.kind() == io::ErrorKind::ConnectionRefused
                        && Instant::now() < deadline =>
                {
                    thread::sleep(Duration::from_millis(50));
                }
                Err(cause) => {
                    let message = format!(
                        "cannot connect to {address}: {cause}; start the other side with --listen"
                    );
                    return Err(Error::new(ErrorKind::Io, message));
                }
            }
        }
    }

    fn over(stream: TcpStream) -> Result<Self> {
        let prepare = || Ok((stream.set_nodelay(true)?, stream.peer_addr()?, stream.try_clone()?));
        let ((), address, input) = prepare().map_err(|cause| failure("use the socket", cause))?;
        Self::new(format!("the peer at {address}"), input, stream, None, true)
    }

    fn new(
        name: String,
        input: impl Read + Send + 'static,
        output: impl Write + 'static,
        child: Option<Child>,
        reports: bool,
    ) -> Result<Self> {
        let (sender, lines) = mpsc::channel();
        let parting = Arc::new(AtomicBool::new(false));
        let (watched, may_close) = (name.clone(), parting.clone());
        let watch = move || {
            let Err((why, status)) = relay(input, &sender) else { return };
            if !may_close.load(Ordering::Acquire) {
                if reports {
                    note(format_args!("error: {watched} {why}"));
                }
                process::exit(status);
            }
        };
        thread::Builder::new().spawn(watch).map_err(|cause| failure("start a thread", cause))?;
        Ok(Self { name, lines, output: Box::new(output), parting, child })
    }

    pub fn say(&mut self, message: Value) {
        // The watching thread reports a line that has closed.
        let _ = self.output.write_all(format!("{message}\n").as_bytes());
        let _ = self.output.flush();
    }

    /// The next message. `idle` is called meanwhile, less often as the wait grows.
    pub fn hear(&self, mut idle: impl FnMut() -> Result<()>) -> Result<Value> {
        let mut nap = Duration::from_micros(500);
        loop {
            nap = (nap * 2).min(Duration::from_millis(20));
            match self.lines.recv_timeout(nap) {
                Ok(message) => return Ok(message),
                Err(RecvTimeoutError::Timeout) => idle()?,
                Err(RecvTimeoutError::Disconnected) => return Err(nonsense()),
            }
        }
    }

    /// Sends the first message, which [`Partner::greeting`] at the other end takes.
    pub fn greet(&mut self, mut greeting: Value) {
        greeting["version"] = VERSION.into();
        self.say(greeting);
    }

    pub fn greeting(&self) -> Result<Value> {
        let deadline = Instant::now() + PATIENCE;
        let greeting = self.hear(|| {
            let silent = || format!("{} said nothing in {PATIENCE:?}", self.name);
            let waiting = (Instant::now() < deadline).then_some(());
            waiting.ok_or_else(|| Error::new(ErrorKind::TimedOut, silent()))
        })?;
        Some(greeting).filter(|greeting| greeting["version"] == VERSION).ok_or_else(nonsense)
    }

    /// Says that nothing more will come. The partner hears `null`.
    pub fn part(&mut self) {
        self.parting.store(true, Ordering::Release);
        self.say(Value::Null);
    }

    /// Passes on `error`, for the partner to report.
    pub fn fail(&mut self, error: &Error) {
        self.parting.store(true, Ordering::Release);
        let usage = error.kind() == ErrorKind::InvalidInput;
        self.say(json!({ "error": error.to_string(), "usage": usage }));
    }
}

impl Drop for Partner {
    fn drop(&mut self) {
        self.parting.store(true, Ordering::Release);
        if let Some(child) = &mut self.child {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

/// Passes on messages up to the last. Otherwise gives what happened, and our exit status.
fn relay(input: impl Read, to: &mpsc::Sender<Value>) -> Result<(), (String, i32)> {
    let mut input = BufReader::new(input);
    loop {
        let mut line = Vec::new();
        if input.by_ref().take(MAX_LINE).read_until(b'\n', &mut line).unwrap_or(0) == 0 {
            return Err(("ended in the middle of the run".into(), 1));
        }
        let message: Value = serde_json::from_slice(&line)
            .map_err(|_| ("is not an eagerlink benchmark".into(), 1))?;
        if let Some(error) = message["error"].as_str() {
            return Err((format!("failed: {error}"), if message["usage"] == true { 2 } else { 1 }));
        }
        let is_last = message.is_null();
        if to.send(message).is_err() || is_last {
            return Ok(());
        }
    }
}

fn resolve(address: &str) -> Result<Vec<std::net::SocketAddr>> {
    address.to_socket_addrs().map(Iterator::collect).map_err(|cause| {
        let message =
            format!("cannot use {address:?}: {cause}; write ADDR:PORT, as in node1:18515");
        Error::new(ErrorKind::InvalidInput, message)
    })
}

pub fn nonsense() -> Error {
    let message = "cannot understand the other side; run the same benchmark and version at both";
    Error::new(ErrorKind::PeerFailed, message)
}

pub fn number(value: &Value) -> Result<u64> {
    value.as_u64().ok_or_else(nonsense)
}

pub fn encode(address: &Address) -> Value {
    address.to_bytes().as_slice().into()
}

pub fn decode(value: &Value) -> Result<Address> {
    let bytes: Vec<u8> = serde_json::from_value(value.clone()).map_err(|_| nonsense())?;
    Address::from_bytes(&bytes)
        .map_err(|error| Error::new(ErrorKind::PeerFailed, error.to_string()))
}
