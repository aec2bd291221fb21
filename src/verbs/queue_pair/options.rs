//! A queue pair's options, and the check of its sizes.

use crate::{
    Error, Result,
    units::{Mtu, Retry},
    verbs::{Device, PortAddress, RemoteAccess, raw::Path},
};

/// What a queue pair's transitions and paths are made from.
#[derive(Clone, Copy, Debug)]
pub(super) struct Options {
    pub retry: Retry,
    pub mtu: Mtu,
    pub qkey: u32,
    pub pkey_index: u16,
    pub service_level: Option<u8>,
    pub traffic_class: Option<u8>,
    pub hop_limit: Option<u8>,
    pub max_reads: u8,
    pub remote_access: RemoteAccess,
}

impl Options {
    pub fn path(&self, device: &Device, peer: &PortAddress) -> Path {
        // These two fields travel in the global route header, so asking for either asks for one.
        let global = self.traffic_class.is_some() || self.hop_limit.is_some();
        let peer = if global { PortAddress::new(peer.lid(), peer.gid()) } else { *peer };
        self.mark(device.path_to(&peer))
    }

    /// `path`, with those of the service level, the traffic class and the hop limit that were set.
    pub fn mark(&self, mut path: Path) -> Path {
        path.service_level = self.service_level.unwrap_or(path.service_level);
        if let Some(route) = &mut path.global {
            route.traffic_class = self.traffic_class.unwrap_or(route.traffic_class);
            route.hop_limit = self.hop_limit.unwrap_or(route.hop_limit);
        }
        path
    }
}

/// `what` is the size in words, and the name of its setting.
pub(super) fn check_size(device: &Device, what: (&str, &str), size: u32, most: u32) -> Result<()> {
    if (1..=most).contains(&size) {
        return Ok(());
    }
    let (name, (what, setting), nearest) = (device.name(), what, size.min(most).max(1));
    Err(Error::invalid(format!(
        "the {what} on {name} is 1 to {most}, not {size}; set `{setting}` to {nearest}"
    )))
}
