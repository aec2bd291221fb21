//! An open `shm` device: its identity, its limits and the numbers that it hands out.

use std::{any::Any, collections::HashSet, fs, os::unix::fs::MetadataExt, ptr, sync::Arc};

use parking_lot::Mutex;
use rustix::{
    io::retry_on_intr,
    process::{self, DumpableBehavior},
    rand::{GetRandomFlags, getrandom},
};

use super::{
    MAX_CQE, MAX_QP, MAX_QP_WR, MAX_SGE,
    hub::Hub,
    layout::MAX_CQ,
    link::Link,
    offers,
    peer_memory::read_process,
    service::{Registry, Service},
};
use crate::{
    Error, Result,
    provider::{attributes::DeviceAttributes, work::MULTICAST_QPN},
    units::Gid,
};

/// "shm" in ASCII.
const VENDOR_ID: u32 = 0x73_686d;

/// InfiniBand keeps 0 and 1 for management.
const FIRST_QP_NUMBER: u32 = 2;

pub(super) struct Device {
    pub hub: Arc<Hub>,
    pub registry: Arc<Registry>,
    pub attributes: DeviceAttributes,
    numbers: Mutex<Numbers>,
    _service: Service,
}

#[derive(Default)]
struct Numbers {
    queue_pairs: HashSet<u32>,
    next_queue_pair: u32,
    doorbells: HashSet<u32>,
}

impl Device {
    pub fn open() -> Result<Arc<Self>> {
        let hub = Arc::new(Hub::new(random_gid()?)?);
        let attributes = DeviceAttributes {
            name: "shm".into(),
            provider: "shm",
            vendor_id: VENDOR_ID,
            vendor_part_id: 0,
            firmware: env!("CARGO_PKG_VERSION").into(),
            ports: 1,
            max_qp: MAX_QP,
            max_qp_wr: MAX_QP_WR,
            max_sge: MAX_SGE as u32,
            max_cqe: MAX_CQE,
            max_srq_wr: offers::MAX_DEPTH,
            max_rd_atomic: 16,
            iwarp: false,
            atomics: true,
            multicast: false,
            remote_read_of_any_memory: peers_may_read_directly(),
            host_id: Some(host_id()),
        };
        let registry = Arc::<Registry>::default();
        let _service = Service::start(hub.clone(), registry.clone())?;
        Ok(Arc::new(Self { hub, registry, attributes, numbers: Mutex::default(), _service }))
    }

    pub fn link_to(&self, gid: Gid) -> Result<Arc<Link>> {
        Link::to(&self.hub, &self.registry.links, gid)
    }

    /// `object` as our own type, if this device made it.
    pub fn own<T: Any + Send + Sync>(
        &self,
        object: Arc<dyn Any + Send + Sync>,
        what: &str,
        maker: impl Fn(&T) -> &Arc<Self>,
    ) -> Result<Arc<T>> {
        let object = object.downcast().ok().filter(|object| ptr::eq(&**maker(object), self));
        object.ok_or_else(|| {
            Error::invalid(format!("cannot use this {what} on shm: another open device made it"))
        })
    }

    /// Numbers go round, so that a late message seldom finds a stranger.
    pub fn take_qp_number(&self) -> Option<u32> {
        let mut numbers = self.numbers.lock();
        while numbers.queue_pairs.len() < MAX_QP as usize {
            let number = numbers.next_queue_pair.max(FIRST_QP_NUMBER);
            numbers.next_queue_pair = (number + 1) % MULTICAST_QPN;
            if numbers.queue_pairs.insert(number) {
                return Some(number);
            }
        }
        None
    }

    pub fn release_qp_number(&self, number: u32) {
        self.numbers.lock().queue_pairs.remove(&number);
    }

    pub fn take_doorbell(&self) -> Option<u32> {
        let mut numbers = self.numbers.lock();
        (0..MAX_CQ as u32).find(|&index| numbers.doorbells.insert(index))
    }

    pub fn release_doorbell(&self, index: u32) {
        self.numbers.lock().doorbells.remove(&index);
    }
}

fn random_gid() -> Result<Gid> {
    let mut bytes = [0u8; 16];
    // An endpoint's address has room for no more.
    retry_on_intr(|| getrandom(&mut bytes[9..], GetRandomFlags::empty()))
        .map_err(|cause| Error::os("choose an address on shm", cause))?;
    // A unique local address: neither multicast nor link-local.
    bytes[0] = 0xfd;
    Ok(Gid::from_bytes(bytes))
}

/// Equal where abstract sockets are shared. Whether two ends accept each other's user is found by
/// trying, since either may change it.
fn host_id() -> u64 {
    let host_name = |_| rustix::system::uname().nodename().to_bytes().to_vec();
    let boot = fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_else(host_name);
    let namespace = fs::metadata("/proc/thread-self/ns/net").map_or(0, |facts| facts.ino());
    // FNV-1a, because the standard hasher may differ between the builds of two peers.
    let bytes = boot.into_iter().chain(namespace.to_le_bytes());
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}

/// Whether `process_vm_readv` can be expected to work between this process and its like.
fn peers_may_read_directly() -> bool {
    // Yama always lets a process read itself, so the call below does not reveal it.
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
    let (source, mut copy) = (1u8, 0u8);
    let (this, from) = (std::process::id() as libc::pid_t, &raw const source as u64);
    let works = process::dumpable_behavior() == Ok(DumpableBehavior::Dumpable)
        // SAFETY: both bytes are locals.
        && unsafe { read_process(this, from, &raw mut copy, 1) }.is_ok();
    works && scope.ok().is_none_or(|scope| scope.trim() == "0")
}
