//! Meeting peers over TCP, and hearing of their coming and going.

use std::{
    fmt, hint,
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd},
    pin::pin,
    sync::Arc,
    task::{Context, Poll},
    thread,
    time::{Duration, Instant},
};

use super::{
    Endpoint,
    sharing::{Job, thread_waker},
    wait::Waits,
};
use crate::{
    Error, Result, exchange,
    transport::{
        peer::Event,
        wire::{Address, PeerId},
    },
};

/// Between two turns of an endpoint that has no descriptor to wait on.
const BLIND_WAIT: Duration = Duration::from_millis(10);

/// A TCP port at which any number of clients [`connect`](Endpoint::connect) to an endpoint.
///
/// A caller that is silent or garbled, or lacks the secret, learns nothing and holds up nobody.
///
/// ```
/// # use std::{thread, time::Duration};
/// # use eagerlink::{Config, Endpoint, Listener};
/// # let (timeout, open) = (Duration::from_secs(30), || Endpoint::open(Config::default().device("shm")));
/// let mut server = open()?;
/// let mut listener = Listener::bind("127.0.0.1:0")?.secret("swordfish");
/// let port = listener.local_addr().to_string();
/// let client = thread::spawn(move || open()?.connect_with_secret(&port, "swordfish", timeout));
///
/// let peer = server.accept(&mut listener, timeout)?;
/// # client.join().unwrap()?;
/// # Ok::<(), eagerlink::Error>(())
/// ```
pub struct Listener {
    pub(super) port: exchange::Listener,
    secret: Vec<u8>,
    /// A future's wait for the port, which the next one takes over.
    pub(super) waiting: Option<Job<()>>,
}

impl Listener {
    /// Listens on [`host:port`](exchange#hosts). Port 0 takes any free one.
    pub fn bind(host_and_port: &str) -> Result<Self> {
        Ok(Self {
            port: exchange::Listener::bind(host_and_port)?,
            secret: Vec::new(),
            waiting: None,
        })
    }

    /// Answers only clients that give this to [`Endpoint::connect_with_secret`]. It crosses the network
    /// unencrypted, as addresses do.
    #[must_use]
    pub fn secret(self, secret: impl AsRef<[u8]>) -> Self {
        Self { secret: secret.as_ref().into(), ..self }
    }

    /// Where it listens.
    pub fn local_addr(&self) -> SocketAddr {
        self.port.local_addr()
    }

    /// Answers a client that is waiting, if there is one, and gives what `add_peer` said to it.
    fn answer(&mut self, endpoint: &mut Endpoint) -> Result<Option<Result<PeerId>>> {
        let check = |_, greeting: &[u8]| {
            let (address, secret) = greeting.split_at(greeting.len().min(Address::ENCODED_LEN));
            let address = Address::from_bytes(address)?;
            is_same(secret, &self.secret).then_some(address).ok_or(Error::invalid("a wrong secret"))
        };
        while let Some((address, caller)) = self.port.try_accept(check)? {
            // Also one that cannot be reached, so that it learns why.
            if caller.answer(&endpoint.address().to_bytes()).is_ok() {
                return Ok(Some(endpoint.add_peer(&address)));
            }
        }
        Ok(None)
    }

    /// The next client that `endpoint` can reach, if one is waiting.
    pub(super) fn try_accept(&mut self, endpoint: &mut Endpoint) -> Result<Option<PeerId>> {
        while let Some(added) = self.answer(endpoint)? {
            match added {
                Ok(peer) => {
                    endpoint.enter()?.watch_for_events(peer);
                    return Ok(Some(peer));
                }
                Err(error) => tracing::warn!(%error, "cannot add a client"),
            }
        }
        Ok(None)
    }
}

/// Takes the same time wherever they differ.
fn is_same(given: &[u8], secret: &[u8]) -> bool {
    let differences = given.iter().zip(secret).fold(0, |all, (a, b)| hint::black_box(all | a ^ b));
    differences == 0 && given.len() == secret.len()
}

/// Readable when [`Endpoint::accept`] has something to look at.
impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.port.as_fd()
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.local_addr()).finish()
    }
}

impl Endpoint {
    /// Swaps addresses with the next client of `listener`, and adds that peer. It makes progress
    /// meanwhile, and with a timeout of zero it does not block.
    ///
    /// # Errors
    /// [`TimedOut`](crate::ErrorKind::TimedOut) if no client has come. No client causes any other.
    pub fn accept(&mut self, listener: &mut Listener, timeout: Duration) -> Result<PeerId> {
        self.wait_at(listener, timeout, Listener::try_accept)
    }

    /// Accepts the first [`Endpoint::connect`] to `host:port`, and stops listening.
    ///
    /// Nothing is authenticated: whoever connects first gets this endpoint's address.
    pub fn listen(&mut self, host_and_port: &str, timeout: Duration) -> Result<PeerId> {
        self.check()?;
        self.wait_at(&mut Listener::bind(host_and_port)?, timeout, Listener::answer)?
    }

    /// Whether it may sleep on its devices. Virtual time would race ahead while TCP takes real time.
    fn is_real(&self) -> bool {
        !self.all_devices()[0].is_simulated()
    }

    fn wait_at<T>(
        &mut self,
        listener: &mut Listener,
        timeout: Duration,
        accept: impl Fn(&mut Listener, &mut Self) -> Result<Option<T>>,
    ) -> Result<T> {
        self.check()?;
        let (started, mut news) = (Instant::now(), self.last_news);
        loop {
            self.progress();
            if let Some(accepted) = accept(listener, self)? {
                return Ok(accepted);
            }
            let left = timeout.saturating_sub(started.elapsed());
            if left.is_zero() {
                return Err(listener.port.timed_out(timeout));
            }
            let is_real = self.is_real();
            if !is_real || self.prepare_to_wait_knowing(&mut news) {
                let fd = is_real.then(|| self.event_fd().ok()).flatten();
                listener.port.wait(fd, if fd.is_some() { left } else { left.min(BLIND_WAIT) })?;
            }
        }
    }

    /// Swaps addresses with the [`Listener`] or the [`Endpoint::listen`] at `host:port`, which may
    /// start later, and adds that peer. It makes progress meanwhile.
    pub fn connect(&mut self, host_and_port: &str, timeout: Duration) -> Result<PeerId> {
        self.connect_with_secret(host_and_port, "", timeout)
    }

    /// As [`Endpoint::connect`], to a listener that has a [secret](Listener::secret).
    ///
    /// # Errors
    /// [`Rejected`](crate::ErrorKind::Rejected) if it has another.
    pub fn connect_with_secret(
        &mut self,
        host_and_port: &str,
        secret: impl AsRef<[u8]>,
        timeout: Duration,
    ) -> Result<PeerId> {
        self.check()?;
        let mut calling = pin!(call(host_and_port, self.address(), secret.as_ref(), timeout));
        let is_real = self.is_real();
        let waker = thread_waker(is_real.then(|| self.control().owner().clone()));
        let mut answer = || match calling.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(address) => Some(address),
            Poll::Pending => None,
        };
        loop {
            let patience = (!is_real).then_some(Duration::ZERO);
            let address = self.enter()?.wait_for(patience, |_| answer());
            match address {
                Some(address) => return self.add_peer(&address?),
                None => thread::park_timeout(BLIND_WAIT),
            }
        }
    }

    /// The oldest event that has not been taken. Makes progress if there is none.
    ///
    /// # Errors
    /// Unless the endpoint was opened with [`Config::peer_events`](crate::Config::peer_events).
    pub fn next_event(&mut self) -> Result<Option<Event>> {
        let mut worker = self.enter()?;
        if worker.events.as_ref().is_some_and(|events| events.is_empty()) {
            worker.progress();
        }
        worker.next_event()
    }
}

/// Greets a listener from a thread, which gives up if this is dropped.
pub(super) async fn call(
    place: &str,
    own: Address,
    secret: &[u8],
    timeout: Duration,
) -> Result<Address> {
    let (place, greeting) = (place.to_owned(), [&own.to_bytes(), secret].concat());
    let caller = Arc::new(());
    let watch = Arc::downgrade(&caller);
    let greet =
        move || exchange::connect_while(&place, &greeting, timeout, || watch.strong_count() != 0);
    Address::from_bytes(&Job::start(greet)?.await?.0)
}
