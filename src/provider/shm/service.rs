//! The thread that hands a context's memory to its peers, and notices when they die.

use std::{
    collections::HashMap,
    io, mem,
    os::fd::{AsRawFd, BorrowedFd},
    ptr,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

use super::{
    hub::Hub,
    socket::{MAX_BODY, Message, Socket, is_transient, topic},
};
use crate::{
    Error, Result,
    provider::{
        attributes::{Access, Event},
        real_time::spawn_without_signals,
    },
};

/// Tokens below this are the serials of links.
const NUDGE: u64 = 1 << 32;
const LISTENER: u64 = NUDGE + 1;
const FIRST_CLIENT: u64 = NUDGE + 2;

/// How long the listener is left alone when there is no descriptor for a client.
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);

/// How often mappings of what peers have given up are looked for.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// Stops the thread when dropped.
pub(super) struct Service {
    hub: Arc<Hub>,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Service {
    pub fn start(hub: Arc<Hub>) -> Result<Self> {
        let listen = || {
            let listener = Socket::listen(hub.gid)?;
            hub.epoll.watch(&listener, libc::EPOLLIN, LISTENER)?;
            hub.epoll.watch(&hub.nudge, libc::EPOLLIN, NUDGE)?;
            Ok(listener)
        };
        let server = Server {
            listener: listen().map_err(|cause| Error::os("listen for peers on shm", cause))?,
            hub: hub.clone(),
            clients: HashMap::new(),
            next_client: FIRST_CLIENT,
            listen_again: None,
            next_sweep: None,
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
    listener: Socket,
    clients: HashMap<u64, Socket>,
    next_client: u64,
    listen_again: Option<Instant>,
    next_sweep: Option<Instant>,
}

impl Server {
    fn run(mut self, stop: &AtomicBool) {
        while !stop.load(Ordering::Acquire) {
            let timeout = self.keep_time(Instant::now());
            for token in self.hub.epoll.wait(timeout) {
                match token {
                    NUDGE => self.hub.nudge.clear(),
                    LISTENER => self.accept(),
                    FIRST_CLIENT.. => self.serve(token),
                    link => self.lose(link as u32),
                }
            }
        }
        self.listener.shut_down();
        self.clients.values().for_each(Socket::shut_down);
    }

    /// Does what is due, and returns how long it is until more is.
    fn keep_time(&mut self, now: Instant) -> Option<Duration> {
        if self.listen_again.take_if(|at| *at <= now).is_some()
            && self.hub.epoll.watch(&self.listener, libc::EPOLLIN, LISTENER).is_err()
        {
            self.listen_again = Some(now + ACCEPT_PAUSE);
        }
        if self.next_sweep.is_none_or(|at| at <= now) {
            let links = self.hub.links.lock().all();
            links.iter().filter_map(Weak::upgrade).for_each(|link| link.sweep());
            self.next_sweep = (!links.is_empty()).then(|| now + SWEEP_INTERVAL);
        }
        self.listen_again.into_iter().chain(self.next_sweep).min().map(|at| at - now)
    }

    fn accept(&mut self) {
        match self.listener.accept() {
            Ok(client) => {
                if client.trusted_process().is_some()
                    && self.hub.epoll.watch(&client, libc::EPOLLIN, self.next_client).is_ok()
                {
                    self.clients.insert(self.next_client, client);
                    self.next_client += 1;
                }
            }
            Err(cause) if is_transient(&cause) => {}
            // The client stays in the backlog, where it would wake this thread without end.
            Err(_) => {
                self.hub.epoll.forget(&self.listener);
                self.listen_again = Some(Instant::now() + ACCEPT_PAUSE);
            }
        }
    }

    fn lose(&self, serial: u32) {
        let link = self.hub.links.lock().by_serial(serial);
        if let Some(link) = link.upgrade() {
            link.mark_gone();
            self.hub.raise(Event::PeerGone(link.gid));
        }
    }

    fn serve(&mut self, token: u64) {
        let Some(client) = self.clients.get(&token) else { return };
        match client.receive(&mut []) {
            Ok(received) => {
                if self.handle(client, received.message).is_err() {
                    let refusal = Message { topic: topic::REFUSED, ..received.message };
                    // A client that does not read its answers times out.
                    let _ = client.send(&refusal, &[], &[]);
                }
            }
            Err(cause) if is_transient(&cause) => {}
            Err(_) => {
                self.hub.epoll.forget(client);
                self.clients.remove(&token);
                // It may have died between firing a doorbell and waking the channel.
                self.wake_sleepers();
            }
        }
    }

    fn handle(&self, client: &Socket, message: Message) -> io::Result<()> {
        let (hub, id, missing) = (&self.hub, message.id, io::ErrorKind::NotFound);
        let hand_over = |files: &[Option<BorrowedFd<'_>>]| {
            let files: Vec<_> = files.iter().flatten().map(AsRawFd::as_raw_fd).collect();
            client.send(&message, &[], &files)
        };
        let inbox = || hub.inboxes.lock().get(&id).cloned();
        match message.topic {
            topic::DIRECTORY => return hand_over(&[hub.directory.file()]),
            topic::MAILBOX => return hand_over(&inbox().ok_or(missing)?.files()),
            topic::REGION | topic::READ => return self.share_region(client, message),
            topic::ACCESS_VIOLATION | topic::INVALID_REQUEST | topic::FAILED_RECEIVE => {
                let Some(inbox) = inbox() else { return Ok(()) };
                match message.topic {
                    topic::ACCESS_VIOLATION => hub.raise(Event::QpAccessViolation(id)),
                    topic::INVALID_REQUEST => hub.raise(Event::QpInvalidRequest(id)),
                    // The receive's completion reports it.
                    _ => {}
                }
                inbox.announce_failure();
            }
            topic::ESTABLISHED => hub.raise(Event::CommunicationEstablished(id)),
            topic::LIMIT_REACHED => hub.raise(Event::SrqLimitReached(id.into())),
            topic::WAKE => self.wake_sleepers(),
            _ => return Err(missing.into()),
        }
        Ok(())
    }

    fn share_region(&self, client: &Socket, message: Message) -> io::Result<()> {
        let missing = io::ErrorKind::NotFound;
        // The lock keeps the region registered, and so its file open and its memory mapped.
        let registrations = self.hub.registrations.lock();
        let region = registrations.get(message.id).ok_or(missing)?;
        if message.topic == topic::REGION {
            return client.send(&message, &[], &[region.file.ok_or(missing)?]);
        }
        let (grant, len) = (region.grant, message.len as usize);
        if len > MAX_BODY
            || !grant.allows(grant.domain, Access::REMOTE_READ, message.address, len as u64)
        {
            return Err(missing.into());
        }
        client.send(&message, ptr::slice_from_raw_parts(message.address as *const u8, len), &[])
    }

    fn wake_sleepers(&self) {
        let sleepers = self.hub.sleepers.lock().clone();
        sleepers.iter().filter_map(Weak::upgrade).for_each(|sleeper| sleeper.wake_if_fired());
    }
}
