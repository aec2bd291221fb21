//! Protection domains and memory regions.

use std::{
    os::fd::{AsRawFd, OwnedFd},
    sync::Arc,
};

use super::{
    MAX_SGE,
    checks::{check_limit, check_port, destination},
    datagram::{Address, route_back},
    device::Device,
    keys::{Grant, Registration, UNIVERSAL_LKEY},
    offers,
    queue_pair::Qp,
    recv_queue::RecvQueue,
    shared_queue::Srq,
};
use crate::{
    Error, ErrorKind, Result,
    provider::{
        self, AddressHandle, QpSpec, QueuePair, SharedRecvQueue,
        attributes::{Access, Path},
        pages::Span,
        work::Wc,
    },
    units::Lid,
};

pub(super) struct Domain {
    pub device: Arc<Device>,
    pub id: u32,
}

impl provider::Domain for Domain {
    unsafe fn register(
        self: Arc<Self>,
        span: Span<'_>,
        access: Access,
    ) -> Result<Box<dyn provider::Region>> {
        let refuse = |kind, why| {
            Err(Error::new(kind, format!("cannot register {} bytes on shm: {why}", span.len)))
        };
        let is_changed =
            access.contains(Access::REMOTE_WRITE) || access.contains(Access::REMOTE_ATOMIC);
        if is_changed && !access.contains(Access::LOCAL_WRITE) {
            return refuse(ErrorKind::InvalidInput, "remote writes need local write access");
        }
        if span.address != span.start as u64 {
            return refuse(ErrorKind::Unsupported, "its address is where it is");
        }
        let (start, len, mappable) = (span.start as u64, span.len as u64, span.file.is_some());
        let is_remote = [Access::REMOTE_READ, Access::REMOTE_WRITE, Access::REMOTE_ATOMIC]
            .into_iter()
            .any(|right| access.contains(right));
        let registration = Registration {
            grant: Grant { start, len, access, domain: self.id, mappable },
            file: span.file.filter(|_| is_remote).map(|file| file.as_raw_fd()),
            shared_once: None,
        };
        let hub = &self.device.hub;
        hub.check_owner("register memory")?;
        let key = hub.registrations.lock().issue(&hub.directory.keys, registration)?;
        Ok(Box::new(Region { key, device: self.device.clone() }))
    }

    fn universal_lkey(&self) -> Option<u32> {
        Some(UNIVERSAL_LKEY)
    }

    fn create_qp(self: Arc<Self>, spec: &QpSpec<'_>) -> Result<Box<dyn QueuePair>> {
        Ok(Box::new(Qp::new(self.device.clone(), self.id, spec)?))
    }

    fn create_srq(self: Arc<Self>, depth: u32, max_sge: u32) -> Result<Arc<dyn SharedRecvQueue>> {
        let object = "a shared receive queue";
        let depth = check_limit(object, "receives", depth, offers::MAX_DEPTH)?;
        let max_sge = check_limit(object, "pieces in a receive", max_sge, MAX_SGE as u32)?;
        let queue = Arc::new(RecvQueue::shared(self.device.hub.clone(), self.id, depth, max_sge)?);
        Ok(Arc::new(Srq { queue, device: self.device.clone() }))
    }

    fn create_ah(self: Arc<Self>, path: &Path) -> Result<Arc<dyn AddressHandle>> {
        let route = destination(path)?;
        let link = self.device.link_to(route.gid)?;
        Ok(Arc::new(Address::new(self.device.clone(), link, route)?))
    }

    fn reply_path(&self, port: u8, completion: &Wc, header: &[u8; 40]) -> Result<Path> {
        check_port(port)?;
        let (service_level, global) = (completion.sl, Some(route_back(header)));
        Ok(Path { port, lid: Lid::new(0), source_path_bits: 0, service_level, global })
    }
}

struct Region {
    key: u32,
    device: Arc<Device>,
}

impl provider::Region for Region {
    fn lkey(&self) -> u32 {
        self.key
    }

    fn rkey(&self) -> u32 {
        self.key
    }

    fn share_once(&self, file: OwnedFd) {
        if let Some(registration) = self.device.hub.registrations.lock().get(self.key) {
            registration.shared_once = Some(file);
        }
    }

    fn deregister(self: Box<Self>) -> Result<()> {
        self.device.hub.check_owner("deregister memory")
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let hub = &self.device.hub;
        if !hub.is_inherited() {
            hub.registrations.lock().revoke(&hub.directory.keys, self.key);
        }
    }
}
