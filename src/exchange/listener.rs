//! The end that waits.

use std::{
    collections::VecDeque,
    io::{self, Write},
    mem,
    net::{SocketAddr, TcpListener, TcpStream},
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    time::{Duration, Instant},
};

use rustix::net::sockopt;

use super::{Frame, frame, hand_over, host, wait_readable};
use crate::{
    Error, ErrorKind, Result,
    provider::{process::above_stdio, real_time::Epoll},
};

/// Callers that have yet to finish their greeting. One more pushes out the oldest.
pub(super) const MAX_PENDING: usize = 64;

/// A TCP port that hands out any number of callers, each once it has sent a valid greeting.
#[derive(Debug)]
pub struct Listener {
    /// One for each address of the host's name.
    sockets: Vec<TcpListener>,
    address: SocketAddr,
    pending: VecDeque<(Caller, Frame)>,
    /// Watches the sockets and the pending callers.
    epoll: Arc<Epoll>,
    /// Why the last greeting was refused, until a timeout has told of it.
    refusal: String,
}

/// Readable when [`Listener::accept`] has something to look at.
impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

/// A connection that awaits its answer. Dropping it hangs up without a word.
#[derive(Debug)]
pub struct Caller {
    stream: TcpStream,
    address: SocketAddr,
}

impl Listener {
    /// Listens on [`host:port`](super#hosts). Port 0 takes any free one.
    pub fn bind(host_and_port: &str) -> Result<Self> {
        let failed = |cause| Error::os(format_args!("listen on {host_and_port}"), cause);
        let mut bound: Vec<(TcpListener, SocketAddr)> = Vec::new();
        let mut last = io::Error::from(io::ErrorKind::AddrNotAvailable);
        for mut address in host::to_listen_on(host_and_port)? {
            address.set_port(bound.first().map_or(address, |first| first.1).port());
            match open(address) {
                Ok(socket) => bound.push(socket),
                Err(cause) if cause.kind() == io::ErrorKind::AddrInUse && bound.is_empty() => {
                    return Err(failed(cause));
                }
                // A host may lack IPv6, and its wildcard may have covered IPv4 already.
                Err(cause) => last = cause,
            }
        }
        let address = bound.first().ok_or_else(|| failed(last))?.1;
        let sockets: Vec<_> = bound.into_iter().map(|(socket, _)| socket).collect();
        let epoll = Arc::new(Epoll::new()?);
        sockets.iter().try_for_each(|socket| epoll.watch(socket, 0))?;
        Ok(Self { sockets, address, pending: VecDeque::new(), epoll, refusal: String::new() })
    }

    /// Where it listens.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Waits for a caller whose greeting passes `check`, which also gets the caller's address, and
    /// hangs up on those that fail it. Callers that are still speaking are kept for the next call,
    /// so `timeout` may be zero.
    ///
    /// # Errors
    /// [`TimedOut`](ErrorKind::TimedOut), which says why the last greeting was refused, if any was.
    pub fn accept<T>(
        &mut self,
        timeout: Duration,
        mut check: impl FnMut(SocketAddr, &[u8]) -> Result<T>,
    ) -> Result<(T, Caller)> {
        let started = Instant::now();
        loop {
            if let Some(accepted) = self.try_accept(&mut check)? {
                return Ok(accepted);
            }
            let left =
                timeout.checked_sub(started.elapsed()).ok_or_else(|| self.timed_out(timeout))?;
            self.wait(None, left)?;
        }
    }

    pub(crate) fn try_accept<T>(
        &mut self,
        mut check: impl FnMut(SocketAddr, &[u8]) -> Result<T>,
    ) -> Result<Option<(T, Caller)>> {
        self.admit().map_err(|cause| self.failed(cause))?;
        while let Some((caller, greeting)) = self.next_greeting() {
            match check(caller.address, &greeting) {
                Ok(checked) => return Ok(Some((checked, caller))),
                Err(why) => self.refusal = format!("; {} was refused: {why}", caller.address),
            }
        }
        Ok(None)
    }

    /// Returns once it or `other` is readable, and perhaps earlier.
    pub(crate) fn wait(&self, other: Option<BorrowedFd<'_>>, timeout: Duration) -> Result<()> {
        let waited = wait_readable([self.as_fd()].into_iter().chain(other), timeout);
        waited.map(drop).map_err(|cause| self.failed(cause))
    }

    /// What another thread can wait on. It keeps no socket open.
    pub(crate) fn readiness(&self) -> Arc<Epoll> {
        self.epoll.clone()
    }

    pub(crate) fn timed_out(&mut self, timeout: Duration) -> Error {
        let (address, refusal) = (self.address, mem::take(&mut self.refusal));
        let message = format!("nobody connected to {address} within {timeout:?}{refusal}");
        Error::new(ErrorKind::TimedOut, message)
    }

    fn failed(&self, cause: io::Error) -> Error {
        Error::os(format_args!("listen on {}", self.address), cause)
    }

    /// Takes few enough new connections that each is read before it can be pushed out.
    fn admit(&mut self) -> io::Result<()> {
        for socket in &self.sockets {
            for admitted in 0..MAX_PENDING.div_ceil(2 * self.sockets.len()) {
                // `accept` reports a lack of descriptors even if nobody is calling.
                if !wait_readable([socket.as_fd()], Duration::ZERO)? {
                    break;
                }
                match above_stdio(|| socket.accept()).and_then(Caller::new) {
                    Ok(caller) if self.epoll.watch(&caller.stream, 0).is_ok() => {
                        self.pending.push_back((caller, Frame::default()));
                    }
                    Ok(_) => break,
                    Err(cause) if is_shortage(&cause) => {
                        if admitted == 0 {
                            self.epoll.forget(self.pending.pop_front().ok_or(cause)?.0.stream);
                        }
                        break;
                    }
                    Err(cause) => tracing::debug!("lost a caller: {cause}"),
                }
            }
        }
        let excess = self.pending.len().saturating_sub(MAX_PENDING);
        self.pending.drain(..excess).for_each(|(caller, _)| self.epoll.forget(caller.stream));
        Ok(())
    }

    fn next_greeting(&mut self) -> Option<(Caller, Vec<u8>)> {
        let mut at = 0;
        while let Some((caller, frame)) = self.pending.get_mut(at) {
            let Some(heard) = frame.read(&caller.stream).transpose() else {
                at += 1;
                continue;
            };
            let (caller, _) = self.pending.remove(at)?;
            self.epoll.forget(&caller.stream);
            match heard.and_then(|greeting| caller.heard_out().map(|()| greeting)) {
                Ok(greeting) => return Some((caller, greeting)),
                Err(cause) => tracing::debug!("ignored {}: {cause}", caller.address),
            }
        }
        None
    }
}

fn is_shortage(cause: &io::Error) -> bool {
    matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM))
}

fn open(address: SocketAddr) -> io::Result<(TcpListener, SocketAddr)> {
    let socket = above_stdio(|| TcpListener::bind(address))?;
    socket.set_nonblocking(true)?;
    socket.local_addr().map(|address| (socket, address))
}

impl Caller {
    /// Until it is heard out, closing resets the connection, which tells the caller to try again.
    fn new((stream, address): (TcpStream, SocketAddr)) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?;
        Ok(Self { stream, address: SocketAddr::new(address.ip().to_canonical(), address.port()) })
    }

    /// Fails for a caller that gave up while its greeting was waiting to be read.
    fn heard_out(&self) -> io::Result<()> {
        sockopt::set_socket_linger(&self.stream, None)?;
        match self.stream.peek(&mut [0]) {
            Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
            Err(cause) if cause.kind() != io::ErrorKind::WouldBlock => Err(cause),
            _ => Ok(()),
        }
    }

    /// Where the call came from.
    pub fn peer_addr(&self) -> SocketAddr {
        self.address
    }

    /// Sends the answer that [`connect`](super::connect) returns, and gives this end of the
    /// connection that it describes.
    pub fn answer(mut self, answer: &[u8]) -> Result<TcpStream> {
        (self.stream.write_all(&frame::encode(answer)?))
            .and_then(|()| hand_over(self.stream))
            .map_err(|cause| Error::os(format_args!("answer {}", self.address), cause))
    }
}
