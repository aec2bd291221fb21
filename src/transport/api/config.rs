//! What an endpoint is opened with.

use std::{env, time::Duration};

use super::ports::Offer;
use crate::{
    Error, Result,
    params::Params,
    transport::worker::Pace,
    verbs::{Device, DeviceOptions, split_list},
};

/// How messages reach peers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// An RC connection for each peer, up to `max_connections`; reliable UD for the rest. A busy peer
    /// on UD gets a connection that is free or idle.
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
    pub(super) device: Option<String>,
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
    /// Uses this device alone, or chooses from a list such as `shm,mlx5_0,mlx5_1`. The default is
    /// `EAGERLINK_DEVICE`, or else `shm` for peers on this host and up to two of the adapters' ports,
    /// [by rank](DeviceOptions::rank), for the others.
    pub fn device(self, name: impl Into<String>) -> Self {
        Self { device: Some(name.into()), ..self }
    }

    /// In place of [`Params::load`].
    pub fn params(self, params: Params) -> Self {
        Self { params: Some(params), ..self }
    }

    /// The adapter's GID, in place of the `gid_index` parameter's or the best one for each peer.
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

    pub(super) fn device_options(&self) -> Result<DeviceOptions> {
        let params = self.params.clone().map_or_else(Params::load, Ok)?;
        let options = Device::options().params(params);
        Ok(self.gid_index.into_iter().fold(options, DeviceOptions::gid_index))
    }

    pub(super) fn open_devices(&self) -> Result<Offer> {
        let options = self.device_options()?;
        let named = match env::var("EAGERLINK_DEVICE") {
            _ if self.device.is_some() => self.device.clone(),
            Err(env::VarError::NotUnicode(_)) => {
                return Err(Error::invalid("EAGERLINK_DEVICE is not UTF-8"));
            }
            variable => variable.ok().filter(|name| !name.is_empty()),
        };
        let (list, is_named) = (named.as_deref(), named.is_some());
        let names = list.map_or(Ok(vec!["shm"]), split_list)?;
        if let ([name], true) = (&names[..], is_named) {
            return Ok(Offer {
                first: Some(options.open(name)?),
                adapters: Ok(Vec::new()),
                is_named,
            });
        }
        let first = names.contains(&"shm").then(|| options.open("shm")).transpose()?;
        let adapters = options.rank(list).map(|it| it.into_iter().map(|it| it.device).collect());
        Ok(Offer { first, adapters, is_named })
    }
}
