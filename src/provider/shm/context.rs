//! The device as the seam sees it: one port, and what it makes.

use std::{os::fd::BorrowedFd, sync::Arc};

use super::{
    MAX_CQE, MAX_MESSAGE,
    bell::Bell,
    channel::Channel,
    checks::{check_limit, check_port, destination},
    cq::Cq,
    device::Device,
    domain::Domain,
    layout::MAX_CQ,
};
use crate::{
    Error, ErrorKind, Result,
    provider::{
        self, CompletionQueue, Context, Scheduler,
        attributes::{
            DeviceAttributes, Event, GidEntry, GidKind, LinkLayer, Path, PortAttributes, PortState,
        },
        real_time::RealTime,
    },
    units::{Lid, Mtu},
};

pub(crate) fn open() -> Result<Arc<dyn Context>> {
    Ok(Device::open()?)
}

impl Context for Device {
    fn attributes(&self) -> &DeviceAttributes {
        &self.attributes
    }

    fn port(&self, port: u8) -> Result<PortAttributes> {
        check_port(port)?;
        Ok(PortAttributes {
            state: PortState::Active,
            link_layer: LinkLayer::Memory,
            lid: Lid::new(0),
            sm_lid: Lid::new(0),
            active_mtu: Mtu::MAX,
            max_message: MAX_MESSAGE,
            grh_required: true,
        })
    }

    fn gids(&self, port: u8) -> Result<Vec<GidEntry>> {
        check_port(port)?;
        Ok(vec![GidEntry { index: 0, gid: self.hub.gid, kind: GidKind::InfiniBand }])
    }

    fn pkeys(&self, port: u8) -> Result<Vec<u16>> {
        check_port(port)?;
        Ok(vec![0xffff])
    }

    fn create_domain(self: Arc<Self>) -> Result<Arc<dyn provider::Domain>> {
        Ok(Arc::new(Domain { id: self.hub.serial(), device: self }))
    }

    fn create_channel(self: Arc<Self>) -> Result<Arc<dyn provider::Channel>> {
        Ok(Arc::new(Channel::new(self)?))
    }

    fn create_cq(
        self: Arc<Self>,
        entries: u32,
        channel: Option<&Arc<dyn provider::Channel>>,
    ) -> Result<Arc<dyn CompletionQueue>> {
        check_limit("a completion queue", "entries", entries, MAX_CQE)?;
        let channel = channel
            .map(|channel| self.own(channel.clone(), "channel", |own: &Channel| &own.device))
            .transpose()?;
        let index = self.take_doorbell().ok_or_else(|| {
            let message = format!("cannot create a completion queue on shm: all {MAX_CQ} are used");
            Error::new(ErrorKind::Exhausted, message)
        })?;
        let bell = Bell::new(self.hub.clone(), index, channel.map(|it| it.sleeper.clone()));
        Ok(Arc::new(Cq::new(self, bell)))
    }

    fn resolve(&self, path: &Path, qpn: u32) -> Result<bool> {
        self.link_to(destination(path)?.gid)?.resolve(qpn)
    }

    fn next_event(&self) -> Option<Event> {
        self.hub.next_event()
    }

    fn event_fd(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.hub.event_fd())
    }

    fn scheduler(&self) -> Arc<dyn Scheduler> {
        Arc::new(RealTime)
    }
}
