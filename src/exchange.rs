//! Swaps two addresses over TCP, for `Endpoint::listen` and `Endpoint::connect`.
//!
//! Each end sends one frame: a mark, a length and its address, which has a version of its own. The
//! connecting end speaks first, so a port scanner neither learns an address nor ends the wait.

use std::{
    collections::VecDeque,
    io::{self, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs},
    thread,
    time::{Duration, Instant},
};

use crate::{Error, ErrorKind, Result};

const MARK: [u8; 4] = *b"EGLX";
const HEADER_BYTES: usize = MARK.len() + 2;
/// A frame this short fits any socket's buffer, so sending never waits.
const MAX_LEN: usize = 1024;
/// Callers that have yet to send a whole frame. One more pushes out the oldest.
const MAX_CALLERS: usize = 16;
const PAUSE: Duration = Duration::from_millis(5);
/// One silent address of a host must not use up the time of its others.
const LONGEST_TRY: Duration = Duration::from_secs(3);

/// Waits on `address` (`host:port`) for one [`connect`], gives it `mine` and returns its bytes.
pub(crate) fn listen(address: &str, mine: &[u8], timeout: Duration) -> Result<Vec<u8>> {
    let listener = TcpListener::bind(&*resolve(address)?);
    listener
        .and_then(|listener| serve(&listener, mine, timeout))
        .map_err(|cause| Error::os(format_args!("listen on {address}"), cause))?
        .ok_or_else(|| timed_out(format!("nobody connected to {address} within {timeout:?}")))
}

fn serve(listener: &TcpListener, mine: &[u8], timeout: Duration) -> io::Result<Option<Vec<u8>>> {
    use io::ErrorKind::{ConnectionAborted, Interrupted, WouldBlock};

    listener.set_nonblocking(true)?;
    let (started, mut callers) = (Instant::now(), VecDeque::new());
    loop {
        match listener.accept() {
            Ok((stream, _)) => callers.push_back(Call::new(stream)?),
            Err(cause) if matches!(cause.kind(), WouldBlock | ConnectionAborted | Interrupted) => {}
            Err(cause) => return Err(cause),
        }
        for mut call in std::mem::take(&mut callers) {
            match call.receive() {
                Ok(Some(theirs)) if call.send(mine).is_ok() => return Ok(Some(theirs)),
                Ok(None) => callers.push_back(call),
                _ => tracing::debug!("a caller hung up, or is not an eagerlink program"),
            }
        }
        callers.drain(..callers.len().saturating_sub(MAX_CALLERS));
        if started.elapsed() >= timeout {
            return Ok(None);
        }
        thread::sleep(PAUSE);
    }
}

/// Gives `mine` to the [`listen`] at `address` and returns its bytes. The listener may start later.
pub(crate) fn connect(address: &str, mine: &[u8], timeout: Duration) -> Result<Vec<u8>> {
    let (candidates, started) = (resolve(address)?, Instant::now());
    let left = || timeout.checked_sub(started.elapsed()).filter(|left| !left.is_zero());
    let mut cause = io::Error::from(io::ErrorKind::TimedOut);
    for peer in candidates.iter().cycle() {
        let Some(time) = left() else { break };
        match TcpStream::connect_timeout(peer, time.min(LONGEST_TRY)) {
            // Knocking on a free port of this host can pick that same port as the source.
            Ok(stream) if stream.local_addr().is_ok_and(|local| local == *peer) => {}
            Ok(stream) => {
                return ask(stream, mine, || left().is_some())
                    .map_err(|cause| Error::os(format_args!("swap addresses with {peer}"), cause));
            }
            Err(refusal) => cause = refusal,
        }
        thread::sleep(PAUSE);
    }
    Err(timed_out(format!("cannot connect to {address} within {timeout:?}: {cause}")))
}

fn ask(stream: TcpStream, mine: &[u8], in_time: impl Fn() -> bool) -> io::Result<Vec<u8>> {
    let mut call = Call::new(stream)?;
    call.send(mine)?;
    loop {
        match call.receive()? {
            Some(theirs) => return Ok(theirs),
            None if in_time() => thread::sleep(PAUSE),
            None => return Err(io::Error::from_raw_os_error(libc::ETIMEDOUT)),
        }
    }
}

fn resolve(address: &str) -> Result<Vec<SocketAddr>> {
    let invalid = |cause| Error::invalid(format!("{address:?} is not a usable host:port: {cause}"));
    Ok(address.to_socket_addrs().map_err(invalid)?.collect())
}

fn timed_out(message: String) -> Error {
    Error::new(ErrorKind::TimedOut, message)
}

/// A connection that never blocks, and what has come of the other end's frame.
struct Call {
    stream: TcpStream,
    heard: Vec<u8>,
}

impl Call {
    fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nonblocking(true).map(|()| Self { stream, heard: Vec::new() })
    }

    fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        debug_assert!(bytes.len() <= MAX_LEN);
        self.stream.write_all(&[&MARK[..], &(bytes.len() as u16).to_le_bytes(), bytes].concat())
    }

    /// The content of the frame, once it is whole.
    fn receive(&mut self) -> io::Result<Option<Vec<u8>>> {
        let room = (HEADER_BYTES + MAX_LEN - self.heard.len()) as u64;
        let read = (&self.stream).take(room).read_to_end(&mut self.heard);
        if let Some((header, body)) = self.heard.split_first_chunk::<HEADER_BYTES>() {
            let [mark @ .., low, high] = *header;
            let len = usize::from(u16::from_le_bytes([low, high]));
            if mark != MARK || len > MAX_LEN {
                return Err(io::Error::other("it is not an eagerlink program"));
            }
            if let Some(content) = body.get(..len) {
                return Ok(Some(content.into()));
            }
        }
        match read {
            Ok(_) => Err(io::Error::other("it hung up")),
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => Ok(None),
            Err(cause) => Err(cause),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATIENCE: Duration = Duration::from_secs(60);

    fn listener() -> (TcpListener, String) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        (listener, address)
    }

    #[test]
    fn strangers_learn_nothing_and_do_not_end_the_wait() {
        let (listener, address) = listener();
        let stranger = |words: &[u8]| {
            let mut stream = TcpStream::connect(&address).unwrap();
            stream.write_all(words).unwrap();
            stream
        };
        drop(stranger(b""));
        let mut strangers = vec![stranger(b"GET / HTTP/1.1\r\n"), stranger(b"EGLX\xff\xff")];
        strangers.extend((0..=MAX_CALLERS).map(|_| stranger(b"EGLX\x09\0half")));
        thread::scope(|scope| {
            let connecting = scope.spawn(|| connect(&address, b"caller", PATIENCE));
            assert_eq!(serve(&listener, b"listener", PATIENCE).unwrap().unwrap(), b"caller");
            assert_eq!(connecting.join().unwrap().unwrap(), b"listener");
        });
        assert!(strangers.iter_mut().all(|stream| !matches!(stream.read(&mut [0]), Ok(1))));
    }

    #[test]
    fn a_server_of_another_kind_is_named_and_a_silent_one_times_out() {
        let (listener, address) = listener();
        thread::scope(|scope| {
            let connecting = scope.spawn(|| connect(&address, b"caller", PATIENCE));
            let (mut stream, _) = listener.accept().unwrap();
            stream.write_all(b"220 ready\r\n").unwrap();
            let error = connecting.join().unwrap().unwrap_err();
            assert!(error.to_string().contains("not an eagerlink program"), "{error}");
        });
        assert_eq!(
            connect(&address, b"caller", 4 * PAUSE).unwrap_err().kind(),
            ErrorKind::TimedOut
        );
    }
}
