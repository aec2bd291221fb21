//! How two processes meet over TCP, to swap the addresses that the fabric needs.
//!
//! The caller speaks first. A [`Listener`] sends nothing until its owner has accepted the caller's
//! greeting, so a port check, a silent caller or another protocol neither learns an address nor
//! ends the wait. [`eagerlink::Listener`](crate::Listener) is its use for endpoints.
//!
//! ```
//! use std::{thread, time::Duration};
//! use eagerlink::{Address, Config, Endpoint, exchange};
//!
//! let (timeout, config) = (Duration::from_secs(30), Config::default().device("shm"));
//! let mut server = Endpoint::open(config.clone())?;
//! let mut listener = exchange::Listener::bind("127.0.0.1:0")?;
//! let port = listener.local_addr().to_string();
//! let client = thread::spawn(move || Endpoint::open(config)?.connect(&port, timeout));
//!
//! let (address, caller) = listener.accept(timeout, |_, greeting| Address::from_bytes(greeting))?;
//! server.add_peer(&address)?;
//! caller.answer(&server.address().to_bytes())?;
//! # client.join().unwrap()?;
//! # Ok::<(), eagerlink::Error>(())
//! ```
//!
//! # Hosts
//!
//! `node1:18515`, `192.0.2.1:18515`, `[2001:db8::1]:18515` and `[fe80::1%ib0]:18515` all name a
//! port; without brackets, the port follows the last colon. To a listener, `:18515` and `*:18515`
//! mean every address of this host.

mod frame;
mod host;
mod listener;
#[cfg(test)]
mod tests;

use std::{
    io,
    net::{SocketAddr, TcpStream},
    os::fd::{AsFd, BorrowedFd},
    thread,
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags},
    net::sockopt,
};

use crate::{Error, ErrorKind, Result, provider::process::above_stdio};
use frame::Frame;
#[cfg(fuzzing)]
pub use frame::fuzz;
pub use listener::{Caller, Listener};

/// The longest greeting or answer. It fits any socket's buffer, so sending one never waits.
pub const MAX_LEN: usize = 16_000;

const RETRY_PAUSE: Duration = Duration::from_millis(20);
/// Between two looks at whether an answer is still wanted.
const LONGEST_WAIT: Duration = Duration::from_millis(100);
/// One silent address of a host must not use up the time of its others.
const LONGEST_TRY: Duration = Duration::from_secs(3);
/// With these, a connection fails a minute after the other host has fallen silent.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(5);
const KEEPALIVE_PROBES: u32 = 11;

/// Greets the [`Listener`] at `host_and_port`, which may start later, and returns its answer.
///
/// The connection stays open for whatever else the two have to say. It blocks, and fails if the
/// other host is silent for a minute; a process that is only stopped keeps it alive.
///
/// # Errors
/// [`TimedOut`](ErrorKind::TimedOut) if nothing answers in time, and
/// [`Rejected`](ErrorKind::Rejected) if the greeting is refused or another protocol answers.
pub fn connect(
    host_and_port: &str,
    greeting: &[u8],
    timeout: Duration,
) -> Result<(Vec<u8>, TcpStream)> {
    connect_while(host_and_port, greeting, timeout, || true)
}

/// As [`connect`], and the time is up once it is no longer wanted.
pub(crate) fn connect_while(
    host_and_port: &str,
    greeting: &[u8],
    timeout: Duration,
    is_wanted: impl Fn() -> bool,
) -> Result<(Vec<u8>, TcpStream)> {
    use io::ErrorKind::{InvalidData, UnexpectedEof};

    let (candidates, greeting) = (host::to_call(host_and_port)?, frame::encode(greeting)?);
    let started = Instant::now();
    let left =
        || if is_wanted() { timeout.saturating_sub(started.elapsed()) } else { Duration::ZERO };
    let mut last = io::Error::from(io::ErrorKind::TimedOut);
    for peer in candidates.iter().cycle().take_while(|_| !left().is_zero()) {
        match call(peer, &greeting, left) {
            Ok(answered) => return Ok(answered),
            Err(cause) if matches!(cause.kind(), InvalidData | UnexpectedEof) => {
                let advice = "check that both ends run the same program and version, and have the same secret if they use one";
                let message = format!("cannot greet {peer}: {cause}; {advice}");
                return Err(Error::new(ErrorKind::Rejected, message));
            }
            // A listener resets the callers that it has not heard out, so those try again too.
            Err(cause) => last = cause,
        }
        thread::sleep(RETRY_PAUSE.min(left()));
    }
    let message = format!("cannot connect to {host_and_port} within {timeout:?}: {last}");
    Err(Error::new(ErrorKind::TimedOut, message))
}

fn call(
    peer: &SocketAddr,
    greeting: &[u8],
    left: impl Fn() -> Duration,
) -> io::Result<(Vec<u8>, TcpStream)> {
    let patience = left().clamp(Duration::from_millis(1), LONGEST_TRY);
    let mut stream = above_stdio(|| TcpStream::connect_timeout(peer, patience))?;
    // Knocking on a free port of this host can pick that same port as the source.
    if stream.local_addr()? == *peer {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    stream.set_nonblocking(true)?;
    io::Write::write_all(&mut stream, greeting)?;
    let mut frame = Frame::default();
    loop {
        wait_readable([stream.as_fd()], left().min(LONGEST_WAIT))?;
        match frame.read(&stream)? {
            Some(answer) => return Ok((answer, hand_over(stream)?)),
            None if left().is_zero() => return Err(io::Error::other("it did not answer")),
            None => {}
        }
    }
}

/// Makes a greeted connection what [`connect`] promises.
fn hand_over(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_nonblocking(false)?;
    stream.set_nodelay(true)?;
    sockopt::set_tcp_keepidle(&stream, KEEPALIVE_INTERVAL)?;
    sockopt::set_tcp_keepintvl(&stream, KEEPALIVE_INTERVAL)?;
    sockopt::set_tcp_keepcnt(&stream, KEEPALIVE_PROBES)?;
    sockopt::set_socket_keepalive(&stream, true)?;
    Ok(stream)
}

/// Whether any is readable. It may return early.
fn wait_readable<'a>(
    sockets: impl IntoIterator<Item = BorrowedFd<'a>>,
    timeout: Duration,
) -> io::Result<bool> {
    let watch = |socket| PollFd::from_borrowed_fd(socket, PollFlags::IN);
    let mut sockets: Vec<_> = sockets.into_iter().map(watch).collect();
    match rustix::event::poll(&mut sockets, timeout.try_into().ok().as_ref()) {
        Ok(ready) => Ok(ready > 0),
        Err(rustix::io::Errno::INTR) => Ok(false),
        Err(cause) => Err(cause.into()),
    }
}
