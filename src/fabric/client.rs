//! The client: its settings, and the loop that drives a batch of queries.

use std::{fmt, time::Duration};

use super::mad::{Answer, Class, Exchange, Limits, Query, Transport, UmadTransport};
use crate::{Result, sys::umad::Received, units::not_allowed};

/// Subnet-management packets travel on VL15, which has no flow control. More at once would make
/// switches drop them, and so raise the very counters that a sweep reads.
const SUBNET_WINDOW: usize = 4;
const PERFORMANCE_WINDOW: usize = 16;
const MAX_WINDOW: usize = 128;
const MAX_TIMEOUT: Duration = Duration::from_secs(60);

type Observer = Box<dyn FnMut(Progress) + Send>;

/// How far a [`Client`] has come, in queries. The total grows as discovery finds nodes.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Progress {
    /// What is being read, in words for people.
    pub stage: &'static str,
    /// The queries of this stage that are answered or given up.
    pub done: u64,
    /// The queries of this stage that are known so far.
    pub total: u64,
}

/// The settings of a [`Client`], from [`Client::builder`].
#[must_use]
pub struct ClientBuilder {
    device: Option<String>,
    window: Option<usize>,
    timeout: Duration,
    retries: u8,
    m_key: u64,
    observer: Option<Observer>,
}

impl ClientBuilder {
    /// The adapter to ask through, as `mlx5_0` or `mlx5_0:2`. The default is the first active
    /// InfiniBand port.
    pub fn device(mut self, name: impl Into<String>) -> Self {
        self.device = Some(name.into());
        self
    }

    /// How many requests may await a reply, from 1 to 128. The default is 4, and 16 for counters.
    ///
    /// With 1 the client is strictly one at a time: it sends a request only when the one before
    /// has been answered or has used up its retries.
    pub fn window(mut self, requests: usize) -> Self {
        self.window = Some(requests);
        self
    }

    /// How long one try waits, from 1 ms to 60 s. The default is 200 ms. The last retry waits four
    /// times as long.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// How often an unanswered request is sent again. The default is 11, since the fabrics that
    /// need a diagnosis are the ones that lose packets.
    pub fn retries(mut self, retries: u8) -> Self {
        self.retries = retries;
        self
    }

    /// The management key, for a subnet that protects reads with one.
    pub fn m_key(mut self, key: u64) -> Self {
        self.m_key = key;
        self
    }

    /// Calls `observer` as queries complete.
    pub fn on_progress(mut self, observer: impl FnMut(Progress) + Send + 'static) -> Self {
        self.observer = Some(Box::new(observer));
        self
    }

    /// Loads libibumad and opens the port.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for a setting out of range, and
    /// [`Unavailable`](crate::ErrorKind::Unavailable) if the library or the port is missing, down
    /// or forbidden.
    pub fn open(self) -> Result<Client> {
        if let Some(window) = self.window.filter(|window| !(1..=MAX_WINDOW).contains(window)) {
            return Err(not_allowed(window, "window", "1 to 128"));
        }
        if !(Duration::from_millis(1)..=MAX_TIMEOUT).contains(&self.timeout) {
            return Err(not_allowed(format!("{:?}", self.timeout), "timeout", "1ms to 60s"));
        }
        let (device, port) = match self.device.as_deref().and_then(|name| name.split_once(':')) {
            Some((device, port)) => {
                let number = port.parse().map_err(|_| not_allowed(port, "port", "1, 2, ..."))?;
                (Some(device), number)
            }
            None => (self.device.as_deref(), 0),
        };
        let transport = UmadTransport::open(device, port, self.m_key)?;
        Ok(self.over(Box::new(transport)))
    }

    pub(super) fn over(self, transport: Box<dyn Transport>) -> Client {
        Client { transport, settings: self, last_transaction: 0, progress: Progress::default() }
    }
}

impl fmt::Debug for ClientBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientBuilder")
            .field("device", &self.device)
            .field("window", &self.window)
            .field("timeout", &self.timeout)
            .field("retries", &self.retries)
            .finish_non_exhaustive()
    }
}

/// A read-only view of a live InfiniBand subnet, through one local port.
///
/// A method fails only when it can learn nothing. What single nodes left unanswered is part of its
/// result, as a list of [`Failure`](super::Failure)s.
///
/// ```no_run
/// use eagerlink::{fabric::Client, units::Lid};
///
/// let mut client = Client::builder().device("mlx5_0:1").open()?;
/// let topology = client.discover()?;
/// let tables = client.tables_for(&topology, &[Lid::new(12)])?;
/// for port in tables.trace(Lid::new(1), Lid::new(12))?.hops() {
///     println!("leaves by {port}");
/// }
/// # Ok::<(), eagerlink::Error>(())
/// ```
pub struct Client {
    transport: Box<dyn Transport>,
    settings: ClientBuilder,
    last_transaction: u32,
    progress: Progress,
}

impl Client {
    /// The default settings.
    pub fn builder() -> ClientBuilder {
        ClientBuilder {
            device: None,
            window: None,
            timeout: Duration::from_millis(200),
            retries: 11,
            m_key: 0,
            observer: None,
        }
    }

    /// The local device and port, as in `mlx5_0:1`.
    pub fn device(&self) -> &str {
        self.transport.name()
    }

    pub(super) fn begin(&mut self, stage: &'static str) {
        self.progress = Progress { stage, done: 0, total: 0 };
    }

    /// Returns the answers in the order of `queries`, which are all for subnet management or all
    /// for counters.
    pub(super) fn ask(&mut self, queries: &[Query]) -> Result<Vec<Answer>> {
        let Self { transport, settings, last_transaction, progress } = self;
        let default_window = match queries.first().map(Query::class) {
            Some(Class::Performance) => PERFORMANCE_WINDOW,
            _ => SUBNET_WINDOW,
        };
        let window = settings.window.unwrap_or(default_window);
        let limits = Limits { window, timeout: settings.timeout, retries: settings.retries };
        let mut exchange = Exchange::new(queries, limits, last_transaction);
        let done_before = progress.total;
        progress.total += queries.len() as u64;
        loop {
            let now = transport.now();
            while let Some(request) = exchange.next_to_send(now) {
                transport.send(&request)?;
            }
            progress.done = done_before + exchange.settled() as u64;
            if let Some(observer) = &mut settings.observer {
                observer(*progress);
            }
            let Some(deadline) = exchange.deadline() else { return Ok(exchange.finish()) };
            let awaited = match transport.receive(deadline.saturating_sub(now))? {
                Some(Received::Reply(mad)) => exchange.on_reply(mad),
                Some(Received::Unanswered(mad)) => exchange.on_unanswered(mad),
                None => false,
            };
            // Replies that queued up while this process was not running are read before any try
            // is called overdue.
            if !awaited {
                exchange.expire(transport.now());
            }
        }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("device", &self.device()).finish_non_exhaustive()
    }
}
