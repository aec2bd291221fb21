//! The thread that hands a context's memory to its peers, takes in theirs, and notices when they die.

use std::{
    collections::{BTreeSet, HashMap},
    io, mem,
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering, fence},
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rustix::process::geteuid;

use super::{
    bell::Sleeper,
    client::RETRY_PAUSE,
    connected::apply,
    hub::Hub,
    inbox::Inbox,
    link::{Link, Links},
    socket::{MAX_BODY, Message, Socket, is_transient, topic, verdict},
};
use crate::{
    Error, Result,
    provider::{
        attributes::{Access, Event, QpKind},
        real_time::spawn_without_signals,
    },
};

/// Tokens below this are the serials of links.
const NUDGE: u64 = 1 << 32;
const LISTENER: u64 = NUDGE + 1;
/// Added to a client's number.
const CLIENTS: u64 = 2 << 32;

/// How often mappings of what peers have given up are looked for.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// The objects that the thread acts on. None of these locks is held while waiting for a peer.
#[derive(Default)]
pub(super) struct Registry {
    pub inboxes: Mutex<HashMap<u32, Arc<Inbox>>>,
    pub links: Arc<Mutex<Links>>,
    pub sleepers: Mutex<Vec<Weak<Sleeper>>>,
}

impl Registry {
    fn inbox(&self, number: u32) -> Option<Arc<Inbox>> {
        self.inboxes.lock().get(&number).cloned()
    }
}

/// Stops the thread when dropped.
pub(super) struct Service {
    hub: Arc<Hub>,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Service {
    pub fn start(hub: Arc<Hub>, registry: Arc<Registry>) -> Result<Self> {
        let listener =
            Socket::listen(hub.gid).map_err(|cause| Error::os("listen for peers on shm", cause))?;
        hub.epoll.watch(&listener, LISTENER)?;
        hub.epoll.watch(&hub.nudge, NUDGE)?;
        let (clients, listen_again, next_retry, next_sweep) = Default::default();
        let server = Server {
            hub: hub.clone(),
            registry,
            listener,
            clients,
            listen_again,
            next_retry,
            next_sweep,
        };
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = stop.clone();
        let thread = spawn_without_signals("eagerlink-shm", move || server.run(&stopped))?;
        Ok(Self { hub, stop, thread: Some(thread) })
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.hub.is_inherited() {
            return mem::forget(thread);
        }
        self.stop.store(true, Ordering::Release);
        self.hub.nudge.set();
        let _ = thread.map(JoinHandle::join);
    }
}

struct Server {
    hub: Arc<Hub>,
    registry: Arc<Registry>,
    listener: Socket,
    clients: HashMap<u32, Peer>,
    /// Set while the listener is left alone, for lack of a descriptor for a client.
    listen_again: Option<Instant>,
    next_retry: Option<Instant>,
    next_sweep: Option<Instant>,
}

/// A context that has a link to this one.
struct Peer {
    socket: Socket,
    /// The UD queue pairs that it can write to.
    datagram_inboxes: BTreeSet<u32>,
}

impl Server {
    fn run(mut self, stop: &AtomicBool) {
        while !stop.load(Ordering::Acquire) {
            let timeout = self.keep_time(Instant::now());
            for token in self.hub.epoll.wait(timeout) {
                match token {
                    NUDGE => self.hub.nudge.clear(),
                    LISTENER => self.accept(),
                    CLIENTS.. => self.serve(token as u32),
                    serial => {
                        let link = self.registry.links.lock().by_serial(serial as u32);
                        link.upgrade().inspect(|link| link.receive());
                    }
                }
            }
        }
        self.each_link(Link::end_lease);
    }

    /// Returns whether there was any.
    fn each_link(&self, act: impl Fn(&Link)) -> bool {
        let links = self.registry.links.lock().all();
        links.iter().filter_map(Weak::upgrade).for_each(|link| act(&link));
        !links.is_empty()
    }

    /// Does what is due, and returns how long it is until more is.
    fn keep_time(&mut self, now: Instant) -> Option<Duration> {
        if self.listen_again.take_if(|at| *at <= now).is_some()
            && self.hub.epoll.watch(&self.listener, LISTENER).is_err()
        {
            self.listen_again = Some(now + RETRY_PAUSE);
        }
        if self.next_retry.take_if(|at| *at <= now).is_some() {
            self.hub.retry_due.store(false, Ordering::SeqCst);
            self.each_link(Link::retry);
        }
        if self.hub.retry_due.load(Ordering::SeqCst) {
            self.next_retry.get_or_insert(now + RETRY_PAUSE);
        }
        if self.next_sweep.is_none_or(|at| at <= now) {
            self.next_sweep = self.each_link(Link::sweep).then(|| now + SWEEP_INTERVAL);
        }
        let due = [self.listen_again, self.next_retry, self.next_sweep];
        due.into_iter().flatten().min().map(|at| at - now)
    }

    fn accept(&mut self) {
        match self.listener.accept() {
            Ok(socket) if socket.peer().uid != geteuid().as_raw() => {
                let refusal = Message { verdict: verdict::OTHER_USER, ..Message::default() };
                let _ = socket.send(refusal, &[], &[]);
            }
            Ok(socket) => {
                let client = self.hub.serial();
                if self.hub.epoll.watch(&socket, CLIENTS + u64::from(client)).is_ok() {
                    self.clients.insert(client, Peer { socket, datagram_inboxes: BTreeSet::new() });
                }
            }
            Err(cause) if is_transient(&cause) => {}
            // The client stays in the backlog, where it would wake this thread without end.
            Err(_) => {
                self.hub.epoll.forget(&self.listener);
                self.listen_again = Some(Instant::now() + RETRY_PAUSE);
            }
        }
    }

    fn serve(&mut self, client: u32) {
        let Some(peer) = self.clients.get_mut(&client) else { return };
        let mut room = [0; MAX_BODY];
        match peer.socket.receive_question(&mut room) {
            Ok((question, body)) if matches!(question.topic, topic::WRITE | topic::ATOMIC) => {
                let old = change(&self.hub, question, body);
                let verdict = if old.is_some() { verdict::GRANTED } else { verdict::MISSING };
                // Never busy, since it would then be done again.
                let _ = peer.socket.send(
                    Message { verdict, ..question },
                    &old.unwrap_or_default(),
                    &[],
                );
            }
            Ok((question, _)) if question.topic <= topic::READ => {
                let verdict = match answer(&self.hub, &self.registry, client, peer, question) {
                    Some(Ok(())) => return,
                    Some(Err(_)) => verdict::BUSY,
                    None => verdict::MISSING,
                };
                // There is room, since a client has few questions open.
                let _ = peer.socket.send(Message { verdict, ..question }, &[], &[]);
            }
            Ok((news, _)) => self.take_note(news),
            // A reset is reported once, ahead of the peer's last words.
            Err(cause)
                if is_transient(&cause) || cause.kind() == io::ErrorKind::ConnectionReset => {}
            Err(_) => {
                self.hub.epoll.forget(&peer.socket);
                for number in &peer.datagram_inboxes {
                    self.registry.inbox(*number).inspect(|inbox| inbox.on_writer_gone(client));
                }
                self.clients.remove(&client);
                // It may have died between firing a doorbell and waking the channel.
                self.wake_sleepers();
            }
        }
    }

    fn take_note(&self, Message { topic, id, address, .. }: Message) {
        let hub = &self.hub;
        match topic {
            topic::ACCESS_VIOLATION | topic::INVALID_REQUEST | topic::FAILED_RECEIVE => {
                let Some(inbox) = self.registry.inbox(id) else { return };
                match topic {
                    topic::ACCESS_VIOLATION => hub.raise(Event::QpAccessViolation(id)),
                    topic::INVALID_REQUEST => hub.raise(Event::QpInvalidRequest(id)),
                    // The receive's completion reports it.
                    _ => {}
                }
                inbox.announce_failure();
            }
            topic::CONNECTED => drop(self.registry.inbox(id).inspect(|inbox| inbox.on_connected())),
            topic::MAPPED => {
                if let Some(region) = hub.registrations.lock().get(id)
                    && region.shared_once.is_some()
                {
                    (region.file, region.shared_once) = (None, None);
                }
            }
            topic::ESTABLISHED => hub.raise(Event::CommunicationEstablished(id)),
            topic::LIMIT_REACHED => {
                let inboxes = self.registry.inboxes.lock();
                let queue = inboxes.values().map(|inbox| &inbox.queue).find(|queue| queue.id == id);
                if queue.is_some_and(|queue| queue.offers.disarm_limit(address)) {
                    hub.raise(Event::SrqLimitReached(id.into()));
                }
            }
            topic::WAKE => self.wake_sleepers(),
            _ => {}
        }
    }

    fn wake_sleepers(&self) {
        let sleepers = self.registry.sleepers.lock().clone();
        sleepers.iter().filter_map(Weak::upgrade).for_each(|sleeper| sleeper.wake_if_fired());
    }
}

/// Sends what `question` asks for; `None` if there is no such thing.
fn answer(
    hub: &Hub,
    registry: &Registry,
    client: u32,
    peer: &mut Peer,
    question: Message,
) -> Option<io::Result<()>> {
    let socket = &peer.socket;
    if question.topic == topic::DIRECTORY {
        return Some(socket.send(question, &client.to_ne_bytes(), &[hub.directory_file.as_fd()]));
    }
    if question.topic == topic::MAILBOX {
        let inbox = registry.inbox(question.id)?;
        if inbox.kind == QpKind::Ud {
            peer.datagram_inboxes.insert(question.id);
        }
        return inbox.hand_over(|files| socket.send(question, &[], files));
    }
    // The lock keeps the region registered, and so its file open and its memory mapped.
    let mut registrations = hub.registrations.lock();
    let region = registrations.get(question.id)?;
    if question.topic == topic::REGION {
        // SAFETY: see above.
        let file = unsafe { BorrowedFd::borrow_raw(region.file?) };
        return Some(socket.send(question, &[], &[file]));
    }
    let (grant, len) = (region.grant, question.len as usize);
    let allowed = grant.allows(grant.domain, Access::REMOTE_READ, question.address, len as u64);
    let mut bytes = (allowed && len <= MAX_BODY).then(|| vec![0u8; len])?;
    // SAFETY: the range is inside the region.
    unsafe { grant.bytes().read((question.address - grant.start) as usize, &mut bytes) };
    drop(registrations);
    Some(socket.send(question, &bytes, &[]))
}

/// Does a write or an atomic for a peer. Returns what an atomic's word held, or `None` if it is not allowed.
fn change(
    hub: &Hub,
    Message { topic, id, address, len, .. }: Message,
    body: &[u8],
) -> Option<[u8; 8]> {
    // The lock keeps the memory from going back to its owner meanwhile.
    let mut registrations = hub.registrations.lock();
    let grant = registrations.get(id)?.grant;
    if topic == topic::ATOMIC {
        let operands = bytemuck::try_pod_read_unaligned(body).ok()?;
        grant.allows(grant.domain, Access::REMOTE_ATOMIC, address, 8).then_some(())?;
        // SAFETY: the word is inside a region that peers may change.
        return unsafe { apply(address as *mut u8, operands) }.map(u64::to_ne_bytes);
    }
    let is_allowed = grant.allows(grant.domain, Access::REMOTE_WRITE, address, len.into());
    let (last, rest) = body.split_last().filter(|_| is_allowed && body.len() == len as usize)?;
    let offset = (address - grant.start) as usize;
    // SAFETY: so is the range.
    unsafe {
        grant.bytes().write(offset, rest);
        fence(Ordering::Release);
        grant.bytes().write(offset + rest.len(), &[*last]);
    }
    Some([0; 8])
}
