//! Swaps one blob over TCP, for programs with no other way to trade addresses.
//!
//! ```no_run
//! # use std::time::Duration;
//! # use eagerlink::{Address, Config, Endpoint, exchange};
//! let mut endpoint = Endpoint::open(Config::default())?;
//! let mine = endpoint.address().to_bytes();
//! let theirs = exchange::connect("node1:18515", &mine, Duration::from_secs(30))?;
//! let peer = endpoint.add_peer(&Address::from_bytes(&theirs)?)?;
//! # Ok::<(), eagerlink::Error>(())
//! ```
//!
//! Nothing is authenticated or encrypted: whoever connects first gets the blob.

use std::{
    io::{self, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs},
    thread,
    time::{Duration, Instant},
};

use crate::{Error, ErrorKind, Result};

/// The longest blob, in bytes.
pub const MAX_LEN: usize = 1 << 20;

const MAGIC: [u8; 4] = *b"EGLX";
const RETRY_PAUSE: Duration = Duration::from_millis(10);

/// Waits on `address` (`host:port`) for one [`connect`], gives it `mine` and returns its blob.
pub fn listen(address: &str, mine: &[u8], timeout: Duration) -> Result<Vec<u8>> {
    let failed = |cause| Error::os(format_args!("listen on {address}"), cause);
    let listener = TcpListener::bind(&*resolve(address, mine)?).map_err(failed)?;
    listener.set_nonblocking(true).map_err(failed)?;
    let deadline = Deadline::after(timeout);
    loop {
        match listener.accept() {
            Ok((stream, from)) => return swap(&stream, from, mine, &deadline),
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
            Err(cause) => return Err(failed(cause)),
        }
        if deadline.left().is_err() {
            let message = format!("nobody connected to {address} within {timeout:?}");
            return Err(Error::new(ErrorKind::TimedOut, message));
        }
        thread::sleep(RETRY_PAUSE);
    }
}

/// Gives `mine` to the [`listen`] at `address` and returns its blob. The listener may start later.
pub fn connect(address: &str, mine: &[u8], timeout: Duration) -> Result<Vec<u8>> {
    let candidates = resolve(address, mine)?;
    let deadline = Deadline::after(timeout);
    let mut cause = io::Error::from(io::ErrorKind::TimedOut);
    for candidate in candidates.iter().cycle() {
        let Ok(left) = deadline.left() else { break };
        // One silent candidate must not use up the time of the others.
        match TcpStream::connect_timeout(candidate, left.min(Duration::from_secs(3))) {
            Ok(stream) => return swap(&stream, *candidate, mine, &deadline),
            Err(refusal) => cause = refusal,
        }
        thread::sleep(RETRY_PAUSE);
    }
    let message = format!("cannot connect to {address} within {timeout:?}: {cause}");
    Err(Error::new(ErrorKind::TimedOut, message))
}

fn resolve(address: &str, blob: &[u8]) -> Result<Vec<SocketAddr>> {
    if blob.len() > MAX_LEN {
        let len = blob.len();
        return Err(Error::invalid(format!("cannot swap {len} bytes: the limit is {MAX_LEN}")));
    }
    let found = address.to_socket_addrs();
    let invalid = |cause| Error::invalid(format!("{address:?} is not a usable host:port: {cause}"));
    Ok(found.map_err(invalid)?.collect())
}

fn swap(stream: &TcpStream, peer: SocketAddr, mine: &[u8], deadline: &Deadline) -> Result<Vec<u8>> {
    let send = || {
        let mut stream = stream;
        stream.set_write_timeout(Some(deadline.left()?))?;
        stream.write_all(&[&MAGIC[..], &(mine.len() as u32).to_le_bytes(), mine].concat())
    };
    // Sending beside receiving, because two long blobs would each wait for the other to be read.
    let swapped = thread::scope(|scope| {
        let sender = thread::Builder::new().spawn_scoped(scope, send)?;
        let theirs = receive(stream, deadline)?;
        sender.join().unwrap_or_else(|_| Err(io::ErrorKind::Other.into())).map(|()| theirs)
    });
    swapped.map_err(|cause| {
        let cause = match cause.kind() {
            io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => {
                io::Error::from_raw_os_error(libc::ETIMEDOUT)
            }
            _ => cause,
        };
        Error::os(format_args!("swap addresses with {peer}"), cause)
    })
}

fn receive(mut stream: &TcpStream, deadline: &Deadline) -> io::Result<Vec<u8>> {
    let mut read = |len| {
        let (mut bytes, mut filled) = (vec![0; len], 0);
        while filled < len {
            stream.set_read_timeout(Some(deadline.left()?))?;
            match stream.read(&mut bytes[filled..]) {
                Ok(0) => return Err(io::Error::other("it hung up")),
                Ok(more) => filled += more,
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return Err(cause),
            }
        }
        Ok(bytes)
    };
    let header = read(8)?;
    let len = u32::from_le_bytes([header[4], header[5], header[6], header[7]]) as usize;
    if header[..4] != MAGIC || len > MAX_LEN {
        return Err(io::Error::other("it is not an eagerlink program"));
    }
    read(len)
}

struct Deadline {
    start: Instant,
    allowed: Duration,
}

impl Deadline {
    fn after(allowed: Duration) -> Self {
        Self { start: Instant::now(), allowed }
    }

    fn left(&self) -> io::Result<Duration> {
        let left = self.allowed.checked_sub(self.start.elapsed());
        left.filter(|left| !left.is_zero()).ok_or(io::ErrorKind::TimedOut.into())
    }
}
