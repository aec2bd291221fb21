//! Unix sockets with abstract names, and the messages and descriptors that cross them.

use std::{
    io, mem,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
    ptr,
    time::{Duration, Instant},
};

use super::layout::VERSION;
use crate::units::Gid;

/// The most descriptors in one message.
const MAX_FILES: usize = 2;

/// The most bytes after one message.
pub(super) const MAX_BODY: usize = 32 << 10;

/// What a [`Message`] asks for or tells.
pub(super) mod topic {
    /// Always refused, which shows that the peer is running.
    pub const PROBE: u32 = 0;
    /// Answered with the context's directory.
    pub const DIRECTORY: u32 = 1;
    /// Answered with the mailbox of queue pair `id`, and the offers of its shared receive queue.
    pub const MAILBOX: u32 = 2;
    /// Answered with the file behind key `id`.
    pub const REGION: u32 = 3;
    /// Answered with `len` bytes from `address` under key `id`.
    pub const READ: u32 = 4;
    /// The answer when there is no such thing.
    pub const REFUSED: u32 = 5;

    // These get no answer. The first four are about queue pair `id`.
    pub const ACCESS_VIOLATION: u32 = 6;
    pub const INVALID_REQUEST: u32 = 7;
    pub const FAILED_RECEIVE: u32 = 8;
    pub const ESTABLISHED: u32 = 9;
    /// Shared receive queue `id` fell below its limit.
    pub const LIMIT_REACHED: u32 = 10;
    /// A doorbell fired, and its channel could not be told directly.
    pub const WAKE: u32 = 11;
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Message {
    pub topic: u32,
    /// Repeated in the answer, which tells it from a late answer to an earlier request.
    pub serial: u32,
    pub id: u32,
    pub len: u32,
    pub address: u64,
}

impl Message {
    pub fn new(topic: u32, id: u32) -> Self {
        Self { topic, id, ..Self::default() }
    }
}

pub(super) struct Received {
    pub message: Message,
    pub body_len: usize,
    pub files: Vec<OwnedFd>,
    /// This process had no room for a descriptor.
    pub files_lost: bool,
}

/// The name of a context's listener (`channel` 0) or of one of its completion channels.
struct Name(libc::sockaddr_un, libc::socklen_t);

impl Name {
    fn new(gid: Gid, channel: u32) -> Self {
        use io::Write;
        let mut text = io::Cursor::new([0; 64]);
        let gid = u128::from_be_bytes(gid.to_bytes());
        // At most 56 bytes. The leading zero makes the name abstract.
        let _ = write!(text, "\0eagerlink/{VERSION}/{gid:032x}/{channel:x}");
        // SAFETY: the structure is plain data.
        let mut address: libc::sockaddr_un = unsafe { mem::zeroed() };
        address.sun_family = libc::AF_UNIX as _;
        for (to, &byte) in address.sun_path.iter_mut().zip(text.get_ref()) {
            *to = byte as _;
        }
        let len = mem::offset_of!(libc::sockaddr_un, sun_path) + text.position() as usize;
        Self(address, len as _)
    }

    fn as_ptr(&self) -> *const libc::sockaddr {
        (&raw const self.0).cast()
    }
}

/// No call on it blocks, except where a deadline is given.
pub(super) struct Socket(OwnedFd);

impl Socket {
    fn open(kind: libc::c_int) -> io::Result<Self> {
        let kind = kind | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
        // SAFETY: the call takes no pointer, and its result is new.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(check(libc::socket(libc::AF_UNIX, kind, 0))?) }))
    }

    fn bind(self, name: &Name) -> io::Result<Self> {
        // SAFETY: the pointer and the length are those of `name`.
        check(unsafe { libc::bind(self.raw(), name.as_ptr(), name.1) })?;
        Ok(self)
    }

    fn raw(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    pub fn listen(gid: Gid) -> io::Result<Self> {
        let socket = Self::open(libc::SOCK_SEQPACKET)?.bind(&Name::new(gid, 0))?;
        // SAFETY: the call takes no pointer.
        check(unsafe { libc::listen(socket.raw(), libc::SOMAXCONN) })?;
        Ok(socket)
    }

    pub fn accept(&self) -> io::Result<Self> {
        let flags = libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
        // SAFETY: no address is asked for, and the result is new.
        unsafe {
            let fd = check(libc::accept4(self.raw(), ptr::null_mut(), ptr::null_mut(), flags))?;
            Ok(Self(OwnedFd::from_raw_fd(fd)))
        }
    }

    pub fn connect(gid: Gid, deadline: Instant) -> io::Result<Self> {
        let (socket, name) = (Self::open(libc::SOCK_SEQPACKET)?, Name::new(gid, 0));
        loop {
            // SAFETY: the pointer and the length are those of `name`.
            match check(unsafe { libc::connect(socket.raw(), name.as_ptr(), name.1) }) {
                // The listener's backlog is full, and `poll` cannot tell when that ends.
                Err(cause) if is_transient(&cause) && Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(1));
                }
                result => return result.map(|_| socket),
            }
        }
    }

    /// The other end's process, if it belongs to this user. It is 0 if it has no id in our
    /// namespace.
    pub fn trusted_process(&self) -> Option<libc::pid_t> {
        let mut peer = libc::ucred { pid: 0, uid: libc::uid_t::MAX, gid: 0 };
        let mut len = size_of_val(&peer) as libc::socklen_t;
        let (level, option) = (libc::SOL_SOCKET, libc::SO_PEERCRED);
        // SAFETY: the pointers are to locals, with the right length.
        let trusted = unsafe {
            libc::getsockopt(self.raw(), level, option, (&raw mut peer).cast(), &mut len) == 0
                && peer.uid == libc::geteuid()
        };
        trusted.then_some(peer.pid)
    }

    /// Ends the connection, even if a forked child holds a copy of the descriptor.
    pub fn shut_down(&self) {
        // SAFETY: the call takes no pointer.
        unsafe { libc::shutdown(self.raw(), libc::SHUT_RDWR) };
    }

    /// Sends `message` and `files`. The kernel reads `body`, and fails the call if it cannot.
    pub fn send(&self, message: &Message, body: *const [u8], files: &[RawFd]) -> io::Result<()> {
        let files = &files[..files.len().min(MAX_FILES)];
        let mut parts = [
            part(ptr::from_ref(message).cast(), size_of::<Message>()),
            part(body.cast(), body.len()),
        ];
        let mut control = [0u64; 4];
        let mut header = header(&mut parts);
        // SAFETY: `control` has room for `MAX_FILES`, and `header` points to locals and to `body`.
        unsafe {
            if !files.is_empty() {
                let bytes = size_of_val(files) as u32;
                header.msg_control = control.as_mut_ptr().cast();
                header.msg_controllen = libc::CMSG_SPACE(bytes) as _;
                let entry = libc::CMSG_FIRSTHDR(&header);
                (*entry).cmsg_level = libc::SOL_SOCKET;
                (*entry).cmsg_type = libc::SCM_RIGHTS;
                (*entry).cmsg_len = libc::CMSG_LEN(bytes) as _;
                ptr::copy_nonoverlapping(
                    files.as_ptr(),
                    libc::CMSG_DATA(entry).cast(),
                    files.len(),
                );
            }
            check(libc::sendmsg(self.raw(), &header, libc::MSG_NOSIGNAL)).map(drop)
        }
    }

    /// Takes one message. A closed connection is an error.
    pub fn receive(&self, body: &mut [u8]) -> io::Result<Received> {
        let mut message = Message::default();
        let mut parts = [
            part((&raw mut message).cast(), size_of::<Message>()),
            part(body.as_mut_ptr(), body.len()),
        ];
        let mut control = [0u64; 4];
        let mut header = header(&mut parts);
        header.msg_control = control.as_mut_ptr().cast();
        header.msg_controllen = size_of_val(&control) as _;
        let mut files = Vec::new();
        // SAFETY: `header` points to locals and to `body`, where any bits are values. The kernel
        // wrote the control entry, and the descriptors in it are new.
        let len = unsafe {
            let len = check(libc::recvmsg(self.raw(), &mut header, libc::MSG_CMSG_CLOEXEC))?;
            let entry = libc::CMSG_FIRSTHDR(&header);
            if !entry.is_null() && (*entry).cmsg_type == libc::SCM_RIGHTS {
                let bytes = (*entry).cmsg_len as usize - libc::CMSG_LEN(0) as usize;
                let first = libc::CMSG_DATA(entry).cast::<RawFd>();
                let count = bytes / size_of::<RawFd>();
                files.extend((0..count).map(|index| OwnedFd::from_raw_fd(*first.add(index))));
            }
            len as usize
        };
        let body_len = len.checked_sub(size_of::<Message>()).ok_or(io::ErrorKind::UnexpectedEof)?;
        let files_lost = header.msg_flags & libc::MSG_CTRUNC != 0;
        Ok(Received { message, body_len, files, files_lost })
    }

    /// Repeats `call` until it is not refused for lack of `readiness`, or until `deadline`.
    pub fn patiently<T>(
        &self,
        readiness: libc::c_short,
        deadline: Instant,
        mut call: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        loop {
            match call() {
                Err(cause) if is_transient(&cause) => {}
                result => return result,
            }
            let left = deadline.checked_duration_since(Instant::now());
            let left = left.ok_or(io::ErrorKind::TimedOut)?.as_millis() as libc::c_int + 1;
            let mut watched = libc::pollfd { fd: self.raw(), events: readiness, revents: 0 };
            // SAFETY: the pointer is to a local.
            unsafe { libc::poll(&mut watched, 1, left) };
        }
    }

    /// A socket for [`Socket::wake`].
    pub fn waker() -> io::Result<Self> {
        Self::open(libc::SOCK_DGRAM)
    }

    /// The socket that [`Socket::wake`] makes readable.
    pub fn sleeper(gid: Gid, channel: u32) -> io::Result<Self> {
        Self::waker()?.bind(&Name::new(gid, channel))
    }

    pub fn wake(&self, gid: Gid, channel: u32) -> io::Result<()> {
        let (name, flags) = (Name::new(gid, channel), libc::MSG_NOSIGNAL);
        // SAFETY: one byte is read from a literal; the address and its length are those of `name`.
        let sent = unsafe {
            libc::sendto(self.raw(), c"".as_ptr().cast(), 1, flags, name.as_ptr(), name.1)
        };
        check(sent).map(drop)
    }

    /// Discards wakes. The bound is against a sender that never stops.
    pub fn clear_wakes(&self) {
        // SAFETY: no byte is asked for.
        let take = || unsafe { libc::recv(self.raw(), ptr::null_mut(), 0, 0) } >= 0;
        (0..1024).all(|_| take());
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub(super) struct Epoll(OwnedFd);

impl Epoll {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the call takes no pointer, and its result is new.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(check(libc::epoll_create1(libc::EPOLL_CLOEXEC))?) }))
    }

    pub fn watch(&self, source: &impl AsFd, events: libc::c_int, token: u64) -> io::Result<()> {
        let mut event = libc::epoll_event { events: events as u32, u64: token };
        let (epoll, fd) = (self.0.as_raw_fd(), source.as_fd().as_raw_fd());
        // SAFETY: the pointer is to a local.
        check(unsafe { libc::epoll_ctl(epoll, libc::EPOLL_CTL_ADD, fd, &mut event) }).map(drop)
    }

    /// Closing `source` is not enough while a forked child holds a copy.
    pub fn forget(&self, source: &impl AsFd) {
        let (epoll, fd) = (self.0.as_raw_fd(), source.as_fd().as_raw_fd());
        // SAFETY: this command takes no event.
        unsafe { libc::epoll_ctl(epoll, libc::EPOLL_CTL_DEL, fd, ptr::null_mut()) };
    }

    /// The tokens of the sources that are ready.
    pub fn wait(&self, timeout: Option<Duration>) -> impl Iterator<Item = u64> + use<> {
        let mut events = [libc::epoll_event { events: 0, u64: 0 }; 32];
        let timeout = timeout.map_or(-1, |timeout| timeout.as_millis() as libc::c_int + 1);
        let (epoll, room) = (self.0.as_raw_fd(), events.len() as libc::c_int);
        // SAFETY: the pointer and the length are those of a local.
        let count = unsafe { libc::epoll_wait(epoll, events.as_mut_ptr(), room, timeout) };
        events.into_iter().take(count.max(0) as usize).map(|event| event.u64)
    }
}

impl AsFd for Epoll {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub(super) fn is_transient(cause: &io::Error) -> bool {
    matches!(cause.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

fn check<T: Default + PartialOrd>(result: T) -> io::Result<T> {
    if result < T::default() { Err(io::Error::last_os_error()) } else { Ok(result) }
}

pub(super) fn part(start: *const u8, len: usize) -> libc::iovec {
    libc::iovec { iov_base: start.cast_mut().cast(), iov_len: len }
}

fn header(parts: &mut [libc::iovec]) -> libc::msghdr {
    // SAFETY: the structure is plain data.
    let mut header: libc::msghdr = unsafe { mem::zeroed() };
    header.msg_iov = parts.as_mut_ptr();
    header.msg_iovlen = parts.len() as _;
    header
}
