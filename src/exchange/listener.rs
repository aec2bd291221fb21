//! The end that waits.

use std::{
    collections::VecDeque,
    io::{self, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    os::fd::AsFd,
    time::{Duration, Instant},
};

use rustix::net::sockopt;

use super::{Frame, frame, hand_over, host, wait_readable};
use crate::{Error, ErrorKind, Result, provider::process::above_stdio};

/// Callers that have yet to finish their greeting. One more pushes out the oldest.
pub(super) const MAX_PENDING: usize = 64;

/// A TCP port that hands out any number of callers, each once it has sent a valid greeting.
#[derive(Debug)]
pub struct Listener {
    /// One for each address of the host's name.
    sockets: Vec<TcpListener>,
    address: SocketAddr,
    pending: VecDeque<(Caller, Frame)>,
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
        let sockets = bound.into_iter().map(|(socket, _)| socket).collect();
        Ok(Self { sockets, address, pending: VecDeque::new() })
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
        let (started, address, mut refusal) = (Instant::now(), self.address, String::new());
        let failed = |cause| Error::os(format_args!("listen on {address}"), cause);
        loop {
            self.admit().map_err(failed)?;
            while let Some((caller, greeting)) = self.next_greeting() {
                match check(caller.address, &greeting) {
                    Ok(checked) => return Ok((checked, caller)),
                    Err(why) => refusal = format!("; {} was refused: {why}", caller.address),
                }
            }
            let Some(left) = timeout.checked_sub(started.elapsed()) else {
                let message = format!("nobody connected to {address} within {timeout:?}{refusal}");
                return Err(Error::new(ErrorKind::TimedOut, message));
            };
            let callers = self.pending.iter().map(|(caller, _)| caller.stream.as_fd());
            wait_readable(self.sockets.iter().map(AsFd::as_fd).chain(callers), left)
                .map_err(failed)?;
        }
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
                    Ok(caller) => self.pending.push_back((caller, Frame::default())),
                    Err(cause) if is_shortage(&cause) => {
                        if admitted == 0 && self.pending.pop_front().is_none() {
                            return Err(cause);
                        }
                        break;
                    }
                    Err(cause) => tracing::debug!("lost a caller: {cause}"),
                }
            }
        }
        self.pending.drain(..self.pending.len().saturating_sub(MAX_PENDING));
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
