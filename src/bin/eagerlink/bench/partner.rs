//! Another process of a run: a child, the parent, or the other host.
//!
//! A [`Dialogue`] carries addresses, orders and results, so none of that depends on the transport
//! under test. If the partner dies or fails, this process ends, whatever the measuring thread is
//! waiting for.

use std::{
    ffi::OsString,
    io,
    os::fd::AsFd,
    process,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use eagerlink::{Error, ErrorKind, Result};
use serde_json::Value;

use crate::common::{
    Child,
    dialogue::{Dialogue, Line, Listener, PATIENCE, failed},
    exit_status, note,
};

const COMMAND: &str = "bench";

/// How long `--connect` waits for the other side to start listening.
const HEAD_START: Duration = Duration::from_secs(5);

pub struct Partner {
    dialogue: Dialogue,
    /// From now on the line may close.
    parting: Arc<AtomicBool>,
    _child: Option<Child>,
}

impl Partner {
    /// Runs this program again, with `arguments`.
    pub fn child(name: String, arguments: Vec<OsString>) -> Result<Self> {
        let (child, input, output) = Child::with_pipes(&name, &arguments)?;
        let line = Line::pipes(format!("{name} (process {})", child.id()), input, output);
        Self::new(line, Some(child), true)
    }

    /// The process that ran [`Partner::child`]. It reports all errors, so this one ends quietly.
    pub fn parent() -> Result<Self> {
        let own = |pipe: &dyn AsFd| pipe.as_fd().try_clone_to_owned().map_err(failed("use a pipe"));
        let line =
            Line::pipes("the parent process".into(), own(&io::stdin())?, own(&io::stdout())?);
        Self::new(line, None, false)
    }

    /// Waits for a host whose first message passes `check`.
    pub fn listen<T>(address: &str, check: impl Fn(&Value) -> Result<T>) -> Result<(T, Self)> {
        let (first, line) = Listener::bind(address, COMMAND)?.accept(check)?;
        Ok((first, Self::new(line, None, true)?))
    }

    pub fn connect(address: &str, first: &Value) -> Result<Self> {
        Self::new(Line::connect(address, COMMAND, first, HEAD_START)?, None, true)
    }

    fn new(line: Line, child: Option<Child>, reports: bool) -> Result<Self> {
        let parting = Arc::new(AtomicBool::new(false));
        let may_close = parting.clone();
        let dialogue = line.open_watched(move |error| {
            if !may_close.load(Ordering::Acquire) {
                if reports {
                    note(format_args!("error: {error}"));
                }
                process::exit(exit_status(error).into());
            }
        })?;
        Ok(Self { dialogue, parting, _child: child })
    }

    pub fn say(&mut self, message: Value) {
        // The watching thread reports a line that has closed.
        let _ = self.dialogue.say(&message);
    }

    /// The next message. `idle` is called meanwhile, less often as the wait grows.
    pub fn hear(&self, mut idle: impl FnMut() -> Result<()>) -> Result<Value> {
        let mut nap = Duration::from_micros(500);
        loop {
            nap = (nap * 2).min(Duration::from_millis(20));
            match self.dialogue.hear_within(nap)? {
                Some(message) => return Ok(message),
                None => idle()?,
            }
        }
    }

    /// The first message, which may have to wait for many other ranks to start.
    pub fn greeting(&self) -> Result<Value> {
        self.dialogue.hear(2 * PATIENCE)
    }

    /// Says that nothing more will come. The partner hears `null`.
    pub fn part(&mut self) {
        self.parting.store(true, Ordering::Release);
        self.say(Value::Null);
    }

    /// Passes on `error`, for the partner to report.
    pub fn fail(&mut self, error: &Error) {
        self.parting.store(true, Ordering::Release);
        self.dialogue.fail(error);
    }
}

impl Drop for Partner {
    fn drop(&mut self) {
        self.parting.store(true, Ordering::Release);
    }
}

pub fn nonsense() -> Error {
    let message = "cannot understand the other side; run the same benchmark and version at both";
    Error::new(ErrorKind::PeerFailed, message)
}
