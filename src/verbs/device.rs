//! One open port of one device.

use std::{
    fmt,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use crossbeam_utils::atomic::AtomicCell;

use super::{
    Capabilities, PortAddress,
    address::can_reach,
    partition::Partition,
    raw::{
        Context, DeviceAttributes, Domain, GidEntry, GidKind, GlobalRoute, LinkLayer, Path,
        PortAttributes, PortCounters, Scheduler,
    },
    sources::{Source, best_gid, sources},
};
use crate::{
    Result,
    params::Settings,
    units::{Gid, Lid, Mtu, Retry},
};

/// One open port of one device, with its GID, its settings and a protection domain.
///
/// Clones share all of that. Whatever is made from a device keeps it open.
///
/// ```
/// use eagerlink::verbs::Device;
///
/// let device = Device::open("shm")?;
/// println!("{}: MTU {}, {}", device.name(), device.mtu(), device.retry());
/// assert!(device.capabilities().atomics);
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Clone)]
pub struct Device {
    pub(super) port: Arc<Port>,
    domain: Arc<dyn Domain>,
    domain_id: DomainId,
}

/// Tells protection domains apart, also from those that are gone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct DomainId(u64);

impl DomainId {
    fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

pub(super) struct Port {
    pub context: Arc<dyn Context>,
    pub scheduler: Arc<dyn Scheduler>,
    pub name: String,
    pub number: u8,
    pub attributes: PortAttributes,
    pub gid: GidEntry,
    /// The GID was asked for, so no other is to be used.
    pub is_gid_fixed: bool,
    pub partition: AtomicCell<Partition>,
    pub settings: Settings,
    pub max_inline: [OnceLock<u32>; 3],
    pub has_rc: OnceLock<bool>,
}

impl Device {
    pub(super) fn new(port: Port, domain: Arc<dyn Domain>) -> Self {
        Self { port: Arc::new(port), domain, domain_id: DomainId::new() }
    }

    /// The same port with a protection domain of its own: neither one's queue pairs can reach
    /// the other's memory.
    #[doc(alias = "ibv_alloc_pd")]
    pub fn with_new_domain(&self) -> Result<Self> {
        let domain = self.context().clone().create_domain()?;
        Ok(Self { port: self.port.clone(), domain, domain_id: DomainId::new() })
    }

    /// The device's name, with `:PORT` for a port other than the first.
    pub fn name(&self) -> &str {
        &self.port.name
    }

    /// `ibverbs`, `shm` or `sim`.
    pub fn provider(&self) -> &'static str {
        self.attributes().provider
    }

    /// The vendor, as parameter files name it.
    pub fn vendor_id(&self) -> u32 {
        self.attributes().vendor_id
    }

    /// The part, as parameter files name it.
    pub fn vendor_part_id(&self) -> u32 {
        self.attributes().vendor_part_id
    }

    /// The firmware's version.
    pub fn firmware(&self) -> &str {
        &self.attributes().firmware
    }

    /// What the port's cable speaks.
    pub fn link_layer(&self) -> LinkLayer {
        self.port.attributes.link_layer
    }

    /// The port's LID when it was opened; 0 off InfiniBand.
    pub fn lid(&self) -> Lid {
        self.port.attributes.lid
    }

    /// The GID in use.
    pub fn gid(&self) -> Gid {
        self.port.gid.gid
    }

    /// Where [`Device::gid`] is in the port's table.
    pub fn gid_index(&self) -> u32 {
        self.port.gid.index
    }

    /// The protocol that [`Device::gid`] stands for.
    pub fn gid_kind(&self) -> GidKind {
        self.port.gid.kind
    }

    /// The port's GID table as it is now: each valid entry's index, GID and protocol.
    #[doc(alias = "ibv_query_gid_table")]
    pub fn gids(&self) -> Result<Vec<(u32, Gid, GidKind)>> {
        let table = self.context().gids(self.port_number())?;
        Ok(table.into_iter().map(|entry| (entry.index, entry.gid, entry.kind)).collect())
    }

    /// The port's counts of retransmissions, NAKs, timeouts and overflows. Linux keeps an adapter's
    /// for 10 ms between readings.
    pub fn port_counters(&self) -> PortCounters {
        self.context().counters(self.port_number())
    }

    /// The link's data rate in Gbit/s, on an adapter.
    pub fn rate_gbit(&self) -> Option<f64> {
        self.context().rate_gbit(self.port_number())
    }

    /// The NUMA node that the adapter is attached to, if the firmware tells.
    pub fn numa_node(&self) -> Option<u32> {
        self.context().numa_node()
    }

    /// The adapter's node GUID; 0 on `shm`.
    pub fn guid(&self) -> u64 {
        self.context().guid()
    }

    /// The port's MTU, or the `mtu` parameter if that is lower.
    pub fn mtu(&self) -> Mtu {
        self.port.attributes.active_mtu.min(self.settings().mtu().unwrap_or(Mtu::MAX))
    }

    /// The parameters that apply to this device.
    pub fn settings(&self) -> &Settings {
        &self.port.settings
    }

    /// The retry settings that connections get unless they ask for others.
    pub fn retry(&self) -> Retry {
        self.settings().retry()
    }

    /// The device's limits and optional features.
    pub fn capabilities(&self) -> Capabilities {
        let device = self.attributes();
        Capabilities {
            max_queue_pairs: device.max_qp,
            max_queue_depth: device.max_qp_wr,
            max_segments: device.max_sge,
            max_completions: device.max_cqe,
            completion_vectors: self.context().completion_vectors(),
            max_shared_queue_depth: device.max_srq_wr,
            max_outstanding_reads: device.max_rd_atomic,
            max_message: self.port.attributes.max_message as usize,
            atomics: device.atomics,
            memory_windows: self.context().has_windows(),
            multicast: device.multicast,
            iwarp: device.iwarp,
            remote_read_of_caller_memory: device.remote_read_of_any_memory,
            remote_write_to_caller_memory: true,
        }
    }

    /// Whether the device runs on a virtual clock, so that its timings describe a model.
    pub fn is_simulated(&self) -> bool {
        self.scheduler().is_virtual()
    }

    /// The time on the device's clock, from an arbitrary start.
    pub fn now(&self) -> Duration {
        self.scheduler().now()
    }

    /// Lets `duration` pass on the device's clock. A simulated fabric runs meanwhile.
    pub fn sleep(&self, duration: Duration) {
        let until = self.now().saturating_add(duration);
        match self.is_simulated().then(|| self.scheduler().waiter(&[], &[])) {
            Some(Ok(waiter)) => {
                while self.now() < until {
                    waiter.wait(until);
                }
            }
            _ => std::thread::sleep(duration),
        }
    }

    /// What a peer needs in order to reach this port.
    pub fn address(&self) -> PortAddress {
        let global =
            self.link_layer() != LinkLayer::InfiniBand || self.port.attributes.grh_required;
        PortAddress::routed(self.lid(), self.gid(), global)
    }

    pub(crate) fn context(&self) -> &Arc<dyn Context> {
        &self.port.context
    }

    pub(crate) fn scheduler(&self) -> &Arc<dyn Scheduler> {
        &self.port.scheduler
    }

    pub(crate) fn domain(&self) -> &Arc<dyn Domain> {
        &self.domain
    }

    pub(super) fn domain_id(&self) -> DomainId {
        self.domain_id
    }

    pub(crate) fn attributes(&self) -> &DeviceAttributes {
        self.context().attributes()
    }

    pub(crate) fn port_number(&self) -> u8 {
        self.port.number
    }

    /// The partition of queue pairs that ask for none.
    pub(crate) fn partition(&self) -> Partition {
        self.port.partition.load()
    }

    /// The reads and atomics that a queue pair has under way in each direction. More would gain
    /// little, and a peer's librdmacm fails to accept more than its own device has.
    pub(crate) fn max_reads(&self) -> u8 {
        self.attributes().max_rd_atomic.min(16)
    }

    pub(crate) fn port_attributes(&self) -> &PortAttributes {
        &self.port.attributes
    }

    /// The GIDs to send from, as the table is now. One that was asked for is followed if it moves.
    pub(crate) fn sources(&self) -> Result<Vec<Source>> {
        let (mut table, own) = (self.context().gids(self.port_number())?, self.port.gid);
        if self.port.is_gid_fixed {
            let is_own = |entry: &GidEntry| (entry.gid, entry.kind) == (own.gid, own.kind);
            let at = table.iter().filter(|it| is_own(it)).min_by_key(|it| it.index != own.index);
            let index = at.map_or(own.index, |entry| entry.index);
            table.retain(|entry| entry.index == index);
        }
        Ok(sources(self.link_layer(), &table))
    }

    /// Finds [`Device::partition`] in the table again. If it is gone and was not asked for, takes another.
    pub(crate) fn refresh_partition(&self) -> Result<Partition> {
        let find = |pkey| Partition::find(&**self.context(), self.port_number(), pkey);
        let found = find(Some(self.partition().key)).or_else(|_| find(self.settings().pkey()));
        found.inspect(|&partition| self.port.partition.store(partition))
    }

    /// With the parameters' service level, traffic class and hop limit.
    pub(crate) fn path_to(&self, peer: &PortAddress) -> Path {
        self.path_from(self.gid_index(), peer)
    }

    pub(crate) fn path_from(&self, gid_index: u32, peer: &PortAddress) -> Path {
        let settings = self.settings();
        let (traffic_class, hop_limit) = (settings.traffic_class(), settings.hop_limit());
        // These two travel in the global route header, so setting either asks for one.
        let is_marked = (traffic_class, hop_limit) != (0, u8::MAX) && !peer.gid().is_zero();
        let is_global = is_marked || self.address().needs_global_route_to(peer);
        let (gid, source_gid_index) = (peer.gid(), gid_index as u8);
        let route = GlobalRoute { gid, source_gid_index, hop_limit, traffic_class, flow_label: 0 };
        Path {
            port: self.port_number(),
            lid: peer.lid(),
            source_path_bits: 0,
            service_level: settings.service_level(),
            global: is_global.then_some(route),
        }
    }

    /// `path`, from another of the port's GIDs if on RoCE the one in use cannot reach its end.
    pub(super) fn with_source_for(&self, mut path: Path) -> Result<Path> {
        if let Some(route) = &mut path.global
            && self.link_layer() == LinkLayer::Ethernet
            && !can_reach(self.gid(), route.gid)
        {
            let mut table = self.context().gids(self.port_number())?;
            table.retain(|entry| can_reach(entry.gid, route.gid));
            if let Some(entry) = best_gid(LinkLayer::Ethernet, &table) {
                route.source_gid_index = entry.index as u8;
            }
        }
        Ok(path)
    }

    /// Whether an inline request may have several elements. Before rdma-core 44, Intel's irdma sends
    /// the first alone and reports success. Distributions patch releases, so the version is not asked.
    pub(crate) fn gathers_inline(&self) -> bool {
        self.vendor_id() != 0x8086
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({} at {})", self.name(), self.address())
    }
}
