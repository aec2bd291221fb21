//! What an endpoint is opened with.

use std::{env, time::Duration};

use crate::{Error, Result, params::Params, transport::worker::Pace, verbs::Device};

/// How messages reach peers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// An RC connection for each peer, up to `max_connections`; reliable UD for the rest.
    #[default]
    Rc,
    /// Reliable UD for every peer.
    Ud,
}

/// The choices for [`Endpoint::open`](crate::Endpoint::open). Retries, caps and timeouts are
/// [`Params`].
///
/// ```
/// # use eagerlink::{Config, Endpoint, params::Params};
/// let params = Params::builder().set("retry_cnt", "3").set("peer_timeout", "5s").load()?;
/// let endpoint = Endpoint::open(Config::default().device("shm").params(params))?;
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    device: Option<String>,
    params: Option<Params>,
    gid_index: Option<u32>,
    pub(in crate::transport) transport: Transport,
    pub(in crate::transport) pace: Pace,
    pub(in crate::transport) peer_events: bool,
}

impl Default for Config {
    fn default() -> Self {
        let pace =
            Pace { yield_after: Duration::from_micros(20), sleep_after: Duration::from_millis(2) };
        Self {
            device: None,
            params: None,
            gid_index: None,
            transport: Transport::Rc,
            pace,
            peer_events: false,
        }
    }
}

impl Config {
    /// Uses this device alone. The default is `EAGERLINK_DEVICE`, or else `shm` for peers on this
    /// host and the first active adapter for the others.
    pub fn device(self, name: impl Into<String>) -> Self {
        Self { device: Some(name.into()), ..self }
    }

    /// In place of [`Params::load`].
    pub fn params(self, params: Params) -> Self {
        Self { params: Some(params), ..self }
    }

    /// The adapter's GID, in place of the best one in its table.
    pub fn gid_index(self, index: u32) -> Self {
        Self { gid_index: Some(index), ..self }
    }

    /// The default is [`Transport::Rc`]. A pair of endpoints uses UD if either asks for it.
    pub fn transport(self, transport: Transport) -> Self {
        Self { transport, ..self }
    }

    /// How long an idle blocking call spins before it starts to yield. The default is 20 µs.
    pub fn yield_after(mut self, idle: Duration) -> Self {
        self.pace.yield_after = idle;
        self
    }

    /// How long a blocking call is idle before it sleeps. The default is 2 ms.
    pub fn sleep_after(mut self, idle: Duration) -> Self {
        self.pace.sleep_after = idle;
        self
    }

    /// Keeps an [`Event`](crate::Event) for each peer that joins, closes or fails, until it is taken.
    pub fn peer_events(self, peer_events: bool) -> Self {
        Self { peer_events, ..self }
    }

    /// The device that must work, and the adapter to add if it does.
    pub(in crate::transport) fn open_devices(&self) -> Result<(Device, Result<Option<Device>>)> {
        let params = self.params.clone().map_or_else(Params::load, Ok)?;
        let plain = Device::options().params(params);
        let options = self
            .gid_index
            .into_iter()
            .fold(plain.clone(), |options, index| options.gid_index(index));
        let named = match env::var("EAGERLINK_DEVICE") {
            _ if self.device.is_some() => self.device.clone(),
            Err(env::VarError::NotUnicode(_)) => {
                return Err(Error::invalid("EAGERLINK_DEVICE is not UTF-8"));
            }
            variable => variable.ok().filter(|name| !name.is_empty()),
        };
        match named {
            Some(name) => Ok((options.open(&name)?, Ok(None))),
            None => Ok((plain.open("shm")?, options.open_adapter())),
        }
    }
}
