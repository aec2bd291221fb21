//! The connection to one remote context, and the mappings that came over it.

use std::{
    collections::HashMap,
    io,
    os::fd::OwnedFd,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{
    hub::Hub,
    keys::Grant,
    layout::{Directory, Shared, map_sealed},
    remote::RemoteInbox,
    socket::{MAX_BODY, Message, Received, Socket, is_transient, part, topic},
};
use crate::{
    Error, ErrorKind, Result,
    provider::{pages::Pages, work::Sge},
    units::Gid,
};

/// How long a peer's service thread may take to answer.
const PATIENCE: Duration = Duration::from_secs(5);

/// A context's links. Upgrade them only after unlocking, because dropping a link takes the lock.
#[derive(Default)]
pub(super) struct Links {
    by_gid: HashMap<Gid, Weak<Link>>,
    by_serial: HashMap<u32, Weak<Link>>,
}

impl Links {
    pub fn by_serial(&self, serial: u32) -> Weak<Link> {
        self.by_serial.get(&serial).cloned().unwrap_or_default()
    }

    pub fn all(&self) -> Vec<Weak<Link>> {
        self.by_serial.values().cloned().collect()
    }
}

/// A peer's region, mapped here.
pub(super) struct Window {
    /// As it was when the mapping was made and found to be long enough.
    pub grant: Grant,
    pages: Pages,
}

impl Window {
    /// Where the peer's `address` is, if the grant covers it.
    pub fn locate(&self, address: u64) -> *mut u8 {
        self.pages.start().wrapping_add(address.wrapping_sub(self.grant.start) as usize)
    }
}

pub(super) struct Link {
    pub gid: Gid,
    pub directory: Shared<Directory>,
    pub gone: AtomicBool,
    hub: Arc<Hub>,
    serial: u32,
    line: Line,
    process: libc::pid_t,
    pub may_read_directly: AtomicBool,
    windows: Mutex<HashMap<u32, Arc<Window>>>,
    datagram_inboxes: Mutex<HashMap<u32, Arc<RemoteInbox>>>,
}

impl Link {
    /// The link to `gid`, connected now if there is none. `PeerFailed` means that nobody is there.
    pub fn to(hub: &Arc<Hub>, gid: Gid) -> Result<Arc<Self>> {
        let known = hub.links.lock().by_gid.get(&gid).and_then(Weak::upgrade);
        let link = known.map_or_else(|| Self::connect(hub, gid), Ok)?;
        if link.is_gone() {
            return Err(unreachable(gid, io::ErrorKind::ConnectionReset.into()));
        }
        Ok(link)
    }

    fn connect(hub: &Arc<Hub>, gid: Gid) -> Result<Arc<Self>> {
        let failed = |cause| unreachable(gid, cause);
        let socket = Socket::connect(gid, Instant::now() + PATIENCE).map_err(failed)?;
        let process = socket.trusted_process().ok_or_else(|| {
            let message = format!("cannot reach {gid} on shm: it belongs to another user");
            Error::new(ErrorKind::PeerFailed, message)
        })?;
        let line = Line { socket, state: Mutex::default() };
        let (directory, _) = line.fetch(topic::DIRECTORY, 0).map_err(failed)?;
        let link = Arc::new(Self {
            gid,
            directory: Shared::adopt(directory)?,
            gone: AtomicBool::new(false),
            hub: hub.clone(),
            serial: hub.serial(),
            line,
            process,
            may_read_directly: AtomicBool::new(true),
            windows: Mutex::default(),
            datagram_inboxes: Mutex::default(),
        });
        let mut links = hub.links.lock();
        if let Some(faster) = links.by_gid.get(&gid).and_then(Weak::upgrade) {
            drop(links);
            return Ok(faster);
        }
        links.by_gid.insert(gid, Arc::downgrade(&link));
        links.by_serial.insert(link.serial, Arc::downgrade(&link));
        if links.by_serial.len() == 1 {
            // It starts sweeping.
            hub.nudge.set();
        }
        drop(links);
        let closing = libc::EPOLLRDHUP | libc::EPOLLONESHOT;
        hub.epoll.watch(&link.line.socket, closing, link.serial.into()).map_err(failed)?;
        Ok(link)
    }

    #[inline]
    pub fn is_gone(&self) -> bool {
        self.gone.load(Ordering::Relaxed)
    }

    pub fn mark_gone(&self) {
        self.gone.store(true, Ordering::SeqCst);
        self.sweep();
    }

    /// Unmaps what the peer has deregistered or destroyed, once no request is using it.
    pub fn sweep(&self) {
        let alive = !self.is_gone();
        self.windows.lock().retain(|&key, _| alive && self.directory.keys.is_live(key));
        self.datagram_inboxes.lock().retain(|_, inbox| alive && !inbox.is_destroyed());
    }

    /// Maps the queue pair `number`. `PeerFailed` means that there is none.
    pub fn inbox(&self, number: u32) -> Result<Arc<RemoteInbox>> {
        let (mailbox, offers) = self
            .line
            .fetch(topic::MAILBOX, number)
            .map_err(|cause| unreachable(self.gid, cause))?;
        let offers = offers.map(Shared::adopt).transpose()?;
        Ok(Arc::new(RemoteInbox::new(number, Shared::adopt(mailbox)?, offers)))
    }

    /// As [`Link::inbox`], remembered for the next datagram.
    pub fn datagram_inbox(&self, number: u32) -> Result<Arc<RemoteInbox>> {
        let known = self.datagram_inboxes.lock().get(&number).cloned();
        if let Some(inbox) = known.filter(|inbox| !inbox.is_destroyed()) {
            return Ok(inbox);
        }
        let inbox = self.inbox(number)?;
        self.datagram_inboxes.lock().insert(number, inbox.clone());
        Ok(inbox)
    }

    pub fn mapped(&self, key: u32) -> Option<Arc<Window>> {
        self.windows.lock().get(&key).cloned()
    }

    /// The mapping of the live `key`. `PeerFailed` means that the peer refused it or is gone.
    pub fn window(&self, key: u32, grant: Grant) -> Result<Arc<Window>> {
        if let Some(window) = self.mapped(key) {
            return Ok(window);
        }
        self.sweep();
        let (file, _) =
            self.line.fetch(topic::REGION, key).map_err(|cause| unreachable(self.gid, cause))?;
        let window = Arc::new(Window { grant, pages: map_sealed(file, grant.len)? });
        self.windows.lock().insert(key, window.clone());
        Ok(window)
    }

    /// Copies from the peer's memory by the kernel, if that is allowed.
    ///
    /// # Safety
    /// `len` bytes at `to` may be written.
    pub unsafe fn read_directly(&self, address: u64, to: *mut u8, len: usize) -> bool {
        let mut done = 0;
        while done < len && self.may_read_directly.load(Ordering::Relaxed) {
            let local = part(to.wrapping_add(done), len - done);
            let remote = part((address as *const u8).wrapping_add(done), len - done);
            // SAFETY: the kernel writes only to `local`, which the caller vouches for.
            let count = unsafe { libc::process_vm_readv(self.process, &local, 1, &remote, 1, 0) };
            if count <= 0 {
                let bad_address = io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT);
                self.may_read_directly.store(bad_address, Ordering::Relaxed);
                break;
            }
            done += count as usize;
        }
        done == len
    }

    /// Fills `into` from memory of the peer that cannot be mapped.
    ///
    /// # Safety
    /// The memory of `into` may be written.
    pub unsafe fn read(&self, key: u32, address: u64, into: Sge) -> Result<()> {
        let (start, len) = (into.addr as *mut u8, into.length as usize);
        // SAFETY: the caller's contract.
        let mut done = if unsafe { self.read_directly(address, start, len) } { len } else { 0 };
        // A probe cannot foresee every refusal: the peer may be in another PID namespace, say.
        // Its service thread can always copy for us.
        let mut body = vec![0; MAX_BODY.min(len - done)];
        while done < len {
            let body = &mut body[..MAX_BODY.min(len - done)];
            let request = Message {
                address: address.wrapping_add(done as u64),
                len: body.len() as u32,
                ..Message::new(topic::READ, key)
            };
            self.line.ask(request, body).map_err(|cause| unreachable(self.gid, cause))?;
            // SAFETY: the range is inside `into`, and `body` is ours.
            unsafe { start.add(done).copy_from_nonoverlapping(body.as_ptr(), body.len()) };
            done += body.len();
        }
        Ok(())
    }

    /// Tells the peer's service thread something that needs no answer.
    #[cold]
    pub fn tell(&self, topic: u32, id: u32) {
        // It fails only if the peer is gone, or stopped with hundreds of messages unread.
        let _ = self.line.socket.send(&Message::new(topic, id), &[], &[]);
    }

    /// Makes the peer's completion channel readable.
    #[cold]
    pub fn wake(&self, channel: u32) {
        if self.hub.waker.wake(self.gid, channel).is_err_and(|cause| is_transient(&cause)) {
            // Unread wakes count against their sender, so the fault may lie with other sleepers.
            // A new socket is refused only if this channel is full, and so readable already.
            match Socket::waker() {
                Ok(waker) => drop(waker.wake(self.gid, channel)),
                Err(_) => self.tell(topic::WAKE, 0),
            }
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if self.hub.is_inherited() {
            return;
        }
        self.hub.epoll.forget(&self.line.socket);
        self.line.socket.shut_down();
        let mut links = self.hub.links.lock();
        links.by_serial.remove(&self.serial);
        if links.by_gid.get(&self.gid).is_some_and(|link| link.strong_count() == 0) {
            links.by_gid.remove(&self.gid);
        }
    }
}

/// Requests to a peer's service thread, one at a time.
struct Line {
    socket: Socket,
    state: Mutex<LineState>,
}

#[derive(Default)]
struct LineState {
    serial: u32,
    /// Set from a timeout until the peer next says anything: when it was last asked.
    overdue: Option<Instant>,
}

impl Line {
    /// Whether a peer that let a request time out still has not spoken. It never waits, so one
    /// stopped peer holds up the traffic to all others once, and not at every request.
    fn is_still_silent(&self, state: &mut LineState) -> bool {
        let Some(asked) = &mut state.overdue else { return false };
        if !self.socket.receive(&mut []).is_err_and(|cause| is_transient(&cause)) {
            state.overdue = None;
            return false;
        }
        // The request or its answer may have found a socket full.
        if asked.elapsed() >= PATIENCE {
            *asked = Instant::now();
            let _ = self.socket.send(&Message::new(topic::PROBE, 0), &[], &[]);
        }
        true
    }

    /// Sends `request` and waits for an answer that fills `body`.
    fn ask(&self, mut request: Message, body: &mut [u8]) -> io::Result<Received> {
        let (socket, deadline) = (&self.socket, Instant::now() + PATIENCE);
        let mut state = self.state.try_lock_until(deadline).ok_or(io::ErrorKind::TimedOut)?;
        if self.is_still_silent(&mut state) {
            return Err(io::ErrorKind::TimedOut.into());
        }
        state.serial = state.serial.wrapping_add(1);
        request.serial = state.serial;
        let sent = socket.patiently(libc::POLLOUT, deadline, || socket.send(&request, &[], &[]));
        let answer = sent.and_then(|()| {
            socket.patiently(libc::POLLIN, deadline, || {
                let answer = socket.receive(body)?;
                let late = answer.message.serial != request.serial;
                if late { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(answer) }
            })
        });
        let answer = answer.inspect_err(|cause| {
            state.overdue = (cause.kind() == io::ErrorKind::TimedOut).then(Instant::now);
        })?;
        if answer.files_lost {
            Err(io::Error::from_raw_os_error(libc::EMFILE))
        } else if answer.message.topic != request.topic || answer.body_len != body.len() {
            Err(io::ErrorKind::NotFound.into())
        } else {
            Ok(answer)
        }
    }

    fn fetch(&self, topic: u32, id: u32) -> io::Result<(OwnedFd, Option<OwnedFd>)> {
        let mut files = self.ask(Message::new(topic, id), &mut [])?.files.into_iter();
        Ok((files.next().ok_or(io::ErrorKind::NotFound)?, files.next()))
    }
}

#[cold]
fn unreachable(gid: Gid, cause: io::Error) -> Error {
    use io::ErrorKind::*;
    let fail = |kind, why: &str| Error::new(kind, format!("cannot reach {gid} on shm: {why}"));
    match cause.kind() {
        ConnectionRefused => fail(
            ErrorKind::PeerFailed,
            "nobody listens there; the peer has ended, is on another host or in another network \
             namespace, or runs an incompatible version",
        ),
        ConnectionReset | BrokenPipe | UnexpectedEof => {
            fail(ErrorKind::PeerFailed, "the peer closed the device or died")
        }
        NotFound => fail(ErrorKind::PeerFailed, "the peer has no such queue pair or region"),
        TimedOut | WouldBlock => fail(
            ErrorKind::TimedOut,
            &format!("no answer in {PATIENCE:?}; the peer is stopped or out of descriptors"),
        ),
        _ => Error::os(format_args!("reach {gid} on shm"), cause),
    }
}
