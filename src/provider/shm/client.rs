//! Putting questions to a peer's service thread, without ever waiting for it.
//!
//! Asking returns at once. Our own service thread takes the answer, and whoever asks the same again
//! finds it.

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use rustix::process::geteuid;

use super::{
    hub::Hub,
    socket::{Message, Received, Socket, is_transient, topic, verdict},
};
use crate::{Error, ErrorKind, Result, units::Gid};

/// So few answers always fit the peer's socket, and leave few descriptors in flight.
const MAX_UNANSWERED: usize = 4;

/// How long what failed for a passing reason is left alone.
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(20);

/// What was fetched and is not used goes after this many sweeps. They are counted, not timed, so
/// a process that was stopped finds it still there.
pub(super) const IDLE_SWEEPS: u8 = 5;

/// A send queue that is stalled for an answer.
pub(super) trait Waiter: Send + Sync {
    /// Goes on, since its owner need not poll, as it would not for an adapter.
    fn resume(&self);
}

pub(super) type Waiters = Vec<Weak<dyn Waiter>>;

enum Connection {
    /// Not yet tried, or the peer's backlog is full.
    Pending(Socket),
    Open(Socket),
    Closed(Error),
}

/// An answer that nobody but its asker keeps.
struct Outcome {
    body: Result<Vec<u8>>,
    first_seen: Option<Instant>,
    sweeps: u8,
}

pub(super) struct Client {
    hub: Arc<Hub>,
    gid: Gid,
    /// What the service thread is woken with for this connection.
    token: u64,
    connection: Connection,
    process: libc::pid_t,
    open: BTreeMap<Message, Waiters>,
    /// Those of `open` that the peer does not have, with their bodies.
    unsent: VecDeque<(Message, Vec<u8>)>,
    outcomes: BTreeMap<Message, Outcome>,
    /// When the peer last answered, or was asked with nothing else open.
    silent_since: Instant,
}

impl Client {
    /// It connects with the first question.
    pub fn new(hub: Arc<Hub>, gid: Gid, token: u64) -> Result<Self> {
        let socket = Socket::new().map_err(|cause| local_failure(gid, cause))?;
        let (open, unsent, outcomes) = Default::default();
        let (connection, silent_since) = (Connection::Pending(socket), Instant::now());
        Ok(Self { hub, gid, token, connection, process: 0, open, unsent, outcomes, silent_since })
    }

    /// The peer's process; 0 before the first answer, or if it has no id in our namespace.
    pub fn process(&self) -> libc::pid_t {
        self.process
    }

    /// Since when the peer has owed an answer, if it does.
    pub fn silent_since(&self) -> Option<Instant> {
        (!self.open.is_empty()).then_some(self.silent_since)
    }

    /// Fails with the reason if the connection has closed.
    pub fn check(&self) -> Result<()> {
        match &self.connection {
            Connection::Closed(why) => Err(why.clone()),
            _ => Ok(()),
        }
    }

    /// The body of the answer, or `None` while there is none. A failure stands for a moment, so
    /// that a caller in a loop does not keep both service threads busy.
    pub fn ask(
        &mut self,
        question: Message,
        waiter: Option<&Weak<dyn Waiter>>,
    ) -> Result<Option<Vec<u8>>> {
        self.ask_with(question, Vec::new, waiter)
    }

    /// As [`Client::ask`], for a question that has a body.
    pub fn ask_with(
        &mut self,
        question: Message,
        body: impl FnOnce() -> Vec<u8>,
        waiter: Option<&Weak<dyn Waiter>>,
    ) -> Result<Option<Vec<u8>>> {
        self.check()?;
        if let Some(mut outcome) = self.outcomes.remove(&question) {
            let Err(error) = outcome.body.as_ref().map_err(Error::clone) else {
                return outcome.body.map(Some);
            };
            if outcome.first_seen.get_or_insert_with(Instant::now).elapsed() < RETRY_PAUSE {
                self.outcomes.insert(question, outcome);
                return Err(error);
            }
        }
        if self.open.is_empty() {
            self.silent_since = Instant::now();
        }
        let is_new = !self.open.contains_key(&question);
        let waiters = self.open.entry(question).or_default();
        waiters.extend(waiter.filter(|new| !waiters.iter().any(|it| it.ptr_eq(new))).cloned());
        if is_new {
            self.unsent.push_back((question, body()));
            self.flush();
        }
        self.check().map(|()| None)
    }

    /// Connects if that is still to do, and sends what waits.
    pub fn flush(&mut self) {
        if let Err(why) = self.connect() {
            self.close(why);
            // The service thread tells whoever else is waiting.
            self.hub.retry_soon();
        }
        while self.open.len() - self.unsent.len() < MAX_UNANSWERED
            && let Some((question, body)) = self.unsent.front()
        {
            if !self.send(*question, body) {
                return self.hub.retry_soon();
            }
            self.unsent.pop_front();
        }
    }

    fn connect(&mut self) -> Result<()> {
        let Connection::Pending(socket) = &self.connection else { return Ok(()) };
        match socket.connect(self.gid) {
            Err(cause) if is_transient(&cause) => return Ok(()),
            Err(cause) if cause.kind() == io::ErrorKind::ConnectionRefused => {
                let why = "nobody listens there; the peer has ended, is on another host or in \
                           another network namespace, or runs an incompatible version";
                return Err(peer_failure(self.gid, why));
            }
            result => result.map_err(|cause| local_failure(self.gid, cause))?,
        }
        // This is who the peer was when it opened the device. It checks itself that we are who it
        // is now, and root or our own former user could harm us anyway.
        let peer = socket.peer();
        if ![geteuid().as_raw(), self.hub.opened_by, 0].contains(&peer.uid) {
            let why = match peer.uid {
                super::socket::STRANGER => {
                    "a user from outside this user namespace opened it".into()
                }
                uid => format!("user {uid} opened it"),
            };
            return Err(refusal(self.gid, &why));
        }
        self.hub.epoll.watch(socket, self.token)?;
        self.process = peer.pid;
        let meanwhile = Connection::Closed(peer_failure(self.gid, "it is being connected"));
        if let Connection::Pending(socket) = std::mem::replace(&mut self.connection, meanwhile) {
            self.connection = Connection::Open(socket);
        }
        Ok(())
    }

    /// Sends `message`, unless the peer is gone, or stopped with hundreds of them unread.
    pub fn tell(&self, message: Message) -> bool {
        self.send(message, &[])
    }

    fn send(&self, message: Message, body: &[u8]) -> bool {
        matches!(&self.connection, Connection::Open(socket) if socket.send(message, body, &[]).is_ok())
    }

    /// The next answer to an open question, which the caller must [`Client::settle`]. It may find
    /// instead that the connection has closed.
    pub fn receive(&mut self) -> Option<(Message, Result<Received>)> {
        let Connection::Open(socket) = &self.connection else { return None };
        let answer = match socket.receive_answer() {
            Ok(answer) => answer,
            // A reset is reported once, ahead of the peer's last words.
            Err(cause)
                if is_transient(&cause) || cause.kind() == io::ErrorKind::ConnectionReset =>
            {
                return None;
            }
            Err(_) => {
                let why =
                    "its socket closed, as it does when the device is closed or its process ends";
                self.close(peer_failure(self.gid, why));
                return None;
            }
        };
        let question = Message { verdict: 0, ..answer.message };
        let outcome = match answer.message.verdict {
            verdict::OTHER_USER => {
                self.close(refusal(self.gid, "it belongs to another user"));
                return None;
            }
            _ if !self.open.contains_key(&question)
                || self.unsent.iter().any(|it| it.0 == question) =>
            {
                return None;
            }
            verdict::BUSY if question.topic <= topic::READ => {
                self.unsent.push_back((question, Vec::new()));
                self.hub.retry_soon();
                return None;
            }
            verdict::GRANTED if answer.files_lost => {
                Err(local_failure(self.gid, rustix::io::Errno::MFILE.into()))
            }
            verdict::GRANTED => Ok(answer),
            _ => Err(peer_failure(self.gid, "it has no such queue pair or region")),
        };
        Some((question, outcome))
    }

    /// Closes `question`, and keeps `body` for the next to ask it.
    pub fn settle(&mut self, question: Message, body: Option<Result<Vec<u8>>>) -> Waiters {
        if let Some(body) = body {
            self.outcomes.insert(question, Outcome { body, first_seen: None, sweeps: 0 });
        }
        self.silent_since = Instant::now();
        let waiters = self.open.remove(&question).unwrap_or_default();
        self.flush();
        waiters
    }

    /// Lets the next caller try again at once.
    pub fn forget_failures(&mut self) {
        self.outcomes.retain(|_, outcome| outcome.body.is_ok());
    }

    pub fn sweep(&mut self) {
        self.outcomes.retain(|_, outcome| {
            outcome.sweeps += 1;
            outcome.sweeps <= IDLE_SWEEPS
        });
    }

    /// A stalled request finds out when it is polled.
    fn close(&mut self, why: Error) {
        self.unwatch();
        self.connection = Connection::Closed(why);
        (self.open, self.unsent, self.outcomes) = Default::default();
    }

    fn unwatch(&self) {
        if let Connection::Open(socket) = &self.connection {
            self.hub.epoll.forget(socket);
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        if !self.hub.is_inherited() {
            self.unwatch();
        }
    }
}

#[cold]
pub(super) fn peer_failure(gid: Gid, why: &str) -> Error {
    Error::new(ErrorKind::PeerFailed, format!("cannot reach {gid} on shm: {why}"))
}

/// The peer lives, and another device may reach it.
#[cold]
fn refusal(gid: Gid, why: &str) -> Error {
    Error::new(ErrorKind::Rejected, peer_failure(gid, why).to_string())
}

#[cold]
fn local_failure(gid: Gid, cause: io::Error) -> Error {
    Error::os(format_args!("reach {gid} on shm"), cause)
}
