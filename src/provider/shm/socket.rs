//! Unix sockets with abstract names, and the messages and descriptors that cross them.

use std::{
    fs,
    io::{self, IoSlice, IoSliceMut, Write},
    mem::{self, MaybeUninit},
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use rustix::{
    cmsg_space,
    net::{
        self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
        SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags,
        SocketType,
    },
    process::{Pid, test_kill_process},
};

use super::layout::VERSION;
use crate::{
    provider::process::{CloseOnFork, above_stdio, in_user_namespace},
    units::Gid,
};

/// The most descriptors in one message.
const MAX_FILES: usize = 3;

/// The most bytes after one message.
pub(super) const MAX_BODY: usize = 32 << 10;

pub(super) const STRANGER: libc::uid_t = libc::uid_t::MAX;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// What a [`Message`] asks for or tells.
pub(super) mod topic {
    /// Answered with the context's directory, and in four bytes the client's number.
    pub const DIRECTORY: u16 = 1;
    /// Answered with the directory, the mailbox of queue pair `id`, and its shared receive queue.
    pub const MAILBOX: u16 = 2;
    /// Answered with the file behind key `id`.
    pub const REGION: u16 = 3;
    /// Answered with `len` bytes from `address` under key `id`.
    pub const READ: u16 = 4;
    /// Comes with `len` bytes for there.
    pub const WRITE: u16 = 5;
    /// Comes with an opcode and two operands for the word there, and is answered with what that held.
    pub const ATOMIC: u16 = 6;

    // These get no answer. The first five are about queue pair `id`.
    pub const ACCESS_VIOLATION: u16 = 7;
    pub const INVALID_REQUEST: u16 = 8;
    pub const FAILED_RECEIVE: u16 = 9;
    pub const ESTABLISHED: u16 = 10;
    /// A queue pair of the client has moved to RTR towards it.
    pub const CONNECTED: u16 = 11;
    /// The client has mapped the region of key `id`.
    pub const MAPPED: u16 = 12;
    /// Shared receive queue `id` fell below its limit, by the claim whose ticket is `address`.
    pub const LIMIT_REACHED: u16 = 13;
    /// A doorbell fired, and its channel could not be told directly.
    pub const WAKE: u16 = 14;
}

/// How a question was answered.
pub(super) mod verdict {
    pub const GRANTED: u16 = 0;
    /// There is no such thing.
    pub const MISSING: u16 = 1;
    /// The kernel would not carry the answer just now. Ask again.
    pub const BUSY: u16 = 2;
    /// The client belongs to another user. It comes unasked, and the connection closes.
    pub const OTHER_USER: u16 = 3;
}

/// An answer repeats its question, with a verdict.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub(super) struct Message {
    pub topic: u16,
    pub verdict: u16,
    pub id: u32,
    /// Tells an access from an earlier one to the same bytes.
    pub serial: u32,
    pub len: u32,
    pub address: u64,
}

type Encoded = [u8; 24];

impl Message {
    pub fn new(topic: u16, id: u32) -> Self {
        Self { topic, id, ..Self::default() }
    }
}

pub(super) struct Received {
    pub message: Message,
    pub body: Vec<u8>,
    pub files: Vec<OwnedFd>,
    /// This process had no room for a descriptor.
    pub files_lost: bool,
}

/// The name of a context's listener (`channel` 0) or of one of its completion channels.
fn name(gid: Gid, channel: u32) -> io::Result<SocketAddrUnix> {
    let (mut text, gid) = (io::Cursor::new([0; 64]), u128::from_be_bytes(gid.to_bytes()));
    write!(text, "eagerlink/{VERSION}/{gid:032x}/{channel:x}")?;
    Ok(SocketAddrUnix::new_abstract_name(&text.get_ref()[..text.position() as usize])?)
}

/// A listener or a connection. No call on it blocks, and it closes with the process that made it.
pub(super) struct Socket(CloseOnFork);

impl Socket {
    pub fn new() -> io::Result<Self> {
        let open = || net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None);
        CloseOnFork::new(open).map(Self)
    }

    pub fn listen(gid: Gid) -> io::Result<Self> {
        let socket = Self::new()?;
        net::bind(&socket, &name(gid, 0)?)?;
        net::listen(&socket, i32::MAX)?;
        Ok(socket)
    }

    pub fn accept(&self) -> io::Result<Self> {
        CloseOnFork::new(|| net::accept_with(self, FLAGS)).map(Self)
    }

    /// Succeeds without the listener's help, unless its backlog is full.
    pub fn connect(&self, gid: Gid) -> io::Result<()> {
        Ok(net::connect(self, &name(gid, 0)?)?)
    }

    /// The other end as it was when it began to listen or connected. Its `pid` is 0 if it has none
    /// in our namespace, which `rustix` cannot represent. Its `uid` is [`STRANGER`] if it has none.
    pub fn peer(&self) -> libc::ucred {
        let mut peer = libc::ucred { pid: 0, uid: STRANGER, gid: 0 };
        let (fd, mut len) = (self.as_fd().as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
        let (level, option) = (libc::SOL_SOCKET, libc::SO_PEERCRED);
        // SAFETY: the pointers are to locals, with the right length.
        unsafe { libc::getsockopt(fd, level, option, (&raw mut peer).cast(), &mut len) };
        // All users that our user namespace does not map show as one, which may be what we show as.
        // The right to signal goes by the true ids.
        let may_signal = || Pid::from_raw(peer.pid).is_some_and(|it| test_kill_process(it).is_ok());
        if peer.uid == overflow_uid() && in_user_namespace() && !may_signal() {
            peer.uid = STRANGER;
        }
        peer
    }

    pub fn send(&self, message: Message, body: &[u8], files: &[BorrowedFd<'_>]) -> io::Result<()> {
        // SAFETY: a message is integers without padding.
        let message = unsafe { mem::transmute::<Message, Encoded>(message) };
        let mut room = [MaybeUninit::uninit(); cmsg_space!(ScmRights(MAX_FILES))];
        let mut control = SendAncillaryBuffer::new(&mut room);
        if !files.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(files));
        }
        let parts = [IoSlice::new(&message), IoSlice::new(body)];
        net::sendmsg(self, &parts, &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// Takes a message and its body, without descriptors. A closed connection is an error.
    pub fn receive_question<'a>(&self, room: &'a mut [u8]) -> io::Result<(Message, &'a [u8])> {
        let mut message = Encoded::default();
        let len =
            rustix::io::readv(self, &mut [IoSliceMut::new(&mut message), IoSliceMut::new(room)])?;
        Ok((decode(message, len)?, &room[..len - size_of::<Encoded>()]))
    }

    /// Takes a message whole. A closed connection is an error.
    pub fn receive_answer(&self) -> io::Result<Received> {
        let (mut message, mut body) = (Encoded::default(), [0; MAX_BODY]);
        let mut room = [MaybeUninit::uninit(); cmsg_space!(ScmRights(MAX_FILES))];
        let mut control = RecvAncillaryBuffer::new(&mut room);
        let mut parts = [IoSliceMut::new(&mut message), IoSliceMut::new(&mut body)];
        let got =
            above_stdio(|| net::recvmsg(self, &mut parts, &mut control, RecvFlags::CMSG_CLOEXEC))?;
        let mut files = Vec::new();
        for entry in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = entry {
                files.extend(rights);
            }
        }
        let (message, files_lost) =
            (decode(message, got.bytes)?, got.flags.contains(ReturnFlags::CTRUNC));
        let body = body[..got.bytes - size_of::<Encoded>()].to_vec();
        Ok(Received { message, body, files, files_lost })
    }
}

fn overflow_uid() -> libc::uid_t {
    static UID: AtomicU32 = AtomicU32::new(STRANGER);
    if UID.load(Relaxed) == STRANGER {
        let text = fs::read_to_string("/proc/sys/kernel/overflowuid").unwrap_or_default();
        UID.store(text.trim().parse().unwrap_or(65534), Relaxed);
    }
    UID.load(Relaxed)
}

fn decode(bytes: Encoded, len: usize) -> io::Result<Message> {
    // SAFETY: any bits are a message.
    let message = unsafe { mem::transmute::<Encoded, Message>(bytes) };
    if len < bytes.len() { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(message) }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Sends or takes the empty datagrams that wake a completion channel. No call on it blocks.
pub(super) struct WakeSocket(OwnedFd);

impl WakeSocket {
    pub fn new() -> io::Result<Self> {
        let open = || net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, FLAGS, None);
        Ok(Self(above_stdio(open)?))
    }

    /// The socket that [`WakeSocket::wake`] makes readable.
    pub fn bind(gid: Gid, channel: u32) -> io::Result<Self> {
        let socket = Self::new()?;
        net::bind(&socket, &name(gid, channel)?)?;
        Ok(socket)
    }

    pub fn wake(&self, gid: Gid, channel: u32) -> io::Result<()> {
        net::sendto(self, &[0], SendFlags::NOSIGNAL, &name(gid, channel)?)?;
        Ok(())
    }

    /// Discards wakes. The bound is against a sender that never stops.
    pub fn clear(&self) {
        (0..1024).all(|_| net::recv(self, &mut [0], RecvFlags::empty()).is_ok());
    }
}

impl AsFd for WakeSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub(super) fn is_transient(cause: &io::Error) -> bool {
    matches!(cause.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}
