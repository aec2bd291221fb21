//! A link's settings.

use std::time::Duration;

use super::{Link, MAX_MTU, Mode};
use crate::{
    Error, ErrorKind, Result,
    units::{Gid, Lid, Retry},
    verbs::{Device, PortAddress},
};

const MAX_DEPTH: u32 = 4096;
const MAX_CONNECTIONS: u32 = 4096;

/// The settings of a [`Link`]. The defaults lock about 3.5 MiB.
#[derive(Clone, Debug)]
#[must_use]
pub struct LinkBuilder {
    pub(super) mode: Mode,
    pub(super) mtu: usize,
    pub(super) retry: Option<Retry>,
    pub(super) send_depth: u32,
    pub(super) recv_depth: u32,
    pub(super) max_connections: u32,
    pub(super) connect_timeout: Duration,
    pub(super) idle_timeout: Duration,
    pub(super) group: Option<PortAddress>,
}

impl Default for LinkBuilder {
    fn default() -> Self {
        Self {
            mode: Mode::Rc,
            mtu: MAX_MTU,
            retry: None,
            send_depth: 16,
            recv_depth: 32,
            max_connections: 128,
            connect_timeout: Duration::from_secs(5),
            idle_timeout: Duration::from_secs(256),
            group: None,
        }
    }
}

impl LinkBuilder {
    /// How to send to peers that have a connected mode. The default is [`Mode::Rc`].
    pub fn mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    /// The longest packet, 1 to [`MAX_MTU`], which is the default. A connection takes the lower
    /// of its two ends' values.
    pub fn mtu(self, mtu: usize) -> Self {
        Self { mtu, ..self }
    }

    /// The retry settings, in place of the device's. `min_rnr_timer` applies to what this link
    /// receives, and the others to what it sends.
    pub fn retry(self, retry: Retry) -> Self {
        Self { retry: Some(retry), ..self }
    }

    /// Packets that can be in flight over all connections, 1 to 4,096. The default is 16.
    pub fn send_depth(self, send_depth: u32) -> Self {
        Self { send_depth, ..self }
    }

    /// Receive buffers, 1 to 4,096: in all with a shared receive queue, and for each connection
    /// without one. The default is 32.
    pub fn receive_depth(self, receive_depth: u32) -> Self {
        Self { recv_depth: receive_depth, ..self }
    }

    /// The most incoming connections with receive buffers of their own, up to 4,096; more are
    /// refused. Those are all of UC, and RC on a device without shared receive queues. The default
    /// is 128.
    pub fn max_connections(self, max_connections: u32) -> Self {
        Self { max_connections, ..self }
    }

    /// How long to ask for a connection before dropping the packets that wait for it. The default
    /// is 5 s.
    pub fn connect_timeout(self, connect_timeout: Duration) -> Self {
        Self { connect_timeout, ..self }
    }

    /// Closes an outgoing connection that is unused for this long, and an incoming one after twice
    /// that. The default is 256 s.
    pub fn idle_timeout(self, idle_timeout: Duration) -> Self {
        Self { idle_timeout, ..self }
    }

    /// Joins a multicast group, for [`Link::try_multicast`]: an IP multicast address or an MGID.
    /// `lid` may be 0. It serves on InfiniBand where rdma_cm cannot be used; the link then only
    /// attaches to the group, which the fabric must route already.
    pub fn multicast_group(self, group: Gid, lid: Lid) -> Self {
        Self { group: Some(PortAddress::new(lid, group)), ..self }
    }

    /// Opens the link.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) for a setting out of range, and
    /// [`Unsupported`](ErrorKind::Unsupported) on iWARP, which has no UD.
    pub fn open(&self, device: &Device) -> Result<Link> {
        for (name, value, range) in [
            ("MTU", self.mtu, 1..=MAX_MTU),
            ("send depth", self.send_depth as usize, 1..=MAX_DEPTH as usize),
            ("receive depth", self.recv_depth as usize, 1..=MAX_DEPTH as usize),
            ("cap on connections", self.max_connections as usize, 0..=MAX_CONNECTIONS as usize),
        ] {
            if !range.contains(&value) {
                let (least, most) = range.into_inner();
                let message = format!("a link's {name} is {least} to {most}, not {value}");
                return Err(Error::invalid(message));
            }
        }
        let capabilities = device.capabilities();
        if capabilities.iwarp {
            let message = format!("a link needs UD, which {} (iWARP) lacks", device.name());
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Link::new(device, self.clone().mtu(self.mtu.min(capabilities.max_message)))
    }
}
