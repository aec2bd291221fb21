//! The seam's device, protection domain and what else has no data path.
#![allow(unsafe_code)]

use std::{ffi::c_void, net::Ipv6Addr, os::fd::BorrowedFd, ptr, sync::Arc};

use super::{
    Fabric,
    context::{LazyFd, SimChannel, SimContext},
    handles::{SimCq, SimQp, SimSrq},
    memory::{local_key, remote_key},
    options::AdapterOptions,
    queue_pair::{PKEYS, check_path},
    queues::{Cq, Qp, QpSetup, RecvQueue, Srq},
    responder::MAX_FETCHES,
    scheduler::SimScheduler,
    table::{CAPACITY, Id},
    wakeups::{Notice, Pollable},
    world::{gid, guid},
};
use crate::{
    ErrorKind, Result,
    provider::{
        AddressHandle, Channel, CompletionQueue, Context, Domain, Join, Membership, QpSpec,
        QueuePair, Region, Scheduler, SharedRecvQueue, Window,
        attributes::*,
        pages::Span,
        work::{Wc, wc_flag},
    },
    units::{Gid, Lid, Mtu},
};

const MAX_DEPTH: u32 = 32_768;
const MAX_SGE: u32 = 30;
const MAX_INLINE: u32 = 512;
const MAX_CQE: u32 = (1 << 22) - 1;
const PAGE: u64 = 4096;

pub(super) fn open(
    fabric: Arc<Fabric>,
    name: String,
    options: AdapterOptions,
) -> Result<Arc<dyn Context>> {
    let lid = fabric.with(|world| world.add_adapter(options))?;
    let attributes = DeviceAttributes {
        name,
        provider: "sim",
        vendor_id: options.vendor,
        vendor_part_id: options.part,
        firmware: env!("CARGO_PKG_VERSION").into(),
        ports: 1,
        max_qp: CAPACITY,
        max_qp_wr: MAX_DEPTH,
        max_sge: MAX_SGE,
        max_cqe: MAX_CQE,
        max_srq_wr: if options.srq { MAX_DEPTH } else { 0 },
        max_rd_atomic: MAX_FETCHES,
        iwarp: false,
        atomics: true,
        multicast: true,
        remote_read_of_any_memory: true,
        host_id: None,
    };
    let events = fabric.with(|world| world.adapters[lid].events);
    Ok(Arc::new(SimContext { fabric, lid, options, attributes, events, fd: LazyFd::default() }))
}

impl Context for SimContext {
    fn attributes(&self) -> &DeviceAttributes {
        &self.attributes
    }

    fn port(&self, port: u8) -> Result<PortAttributes> {
        self.check_port(port)?;
        let up = self.fabric.with(|world| world.adapters[self.lid].link_up);
        Ok(PortAttributes {
            state: if up { PortState::Active } else { PortState::Down },
            link_layer: LinkLayer::InfiniBand,
            lid: self.lid,
            sm_lid: Lid::new(1),
            active_mtu: Mtu::MAX,
            max_message: self.options.max_message,
            grh_required: false,
        })
    }

    fn gids(&self, port: u8) -> Result<Vec<GidEntry>> {
        self.check_port(port)?;
        Ok(vec![GidEntry { index: 0, gid: gid(self.lid), kind: GidKind::InfiniBand }])
    }

    fn pkeys(&self, port: u8) -> Result<Vec<u16>> {
        self.check_port(port).map(|()| PKEYS.into())
    }

    fn create_domain(self: Arc<Self>) -> Result<Arc<dyn Domain>> {
        let number = self.fabric.with(|world| {
            world.domains_made += 1;
            world.domains_made
        });
        Ok(Arc::new(SimDomain { device: self, number }))
    }

    fn create_channel(self: Arc<Self>) -> Result<Arc<dyn Channel>> {
        let mailbox = self.fabric.with(|world| world.wakeups.add_mailbox())?;
        Ok(Arc::new(SimChannel { device: self, mailbox, fd: LazyFd::default() }))
    }

    fn create_cq(
        self: Arc<Self>,
        entries: u32,
        channel: Option<&Arc<dyn Channel>>,
    ) -> Result<Arc<dyn CompletionQueue>> {
        self.within("create a completion queue", "entries", entries, MAX_CQE)?;
        let own = channel.map(|channel| self.own(&**channel, |it: &SimChannel| &it.device));
        let cq = Cq::new(self.lid, entries.max(1), own.transpose()?.map(|own| own.mailbox));
        let id = self.fabric.with(|world| world.cqs.insert(cq))?;
        Ok(Arc::new(SimCq { device: self, id, _channel: channel.cloned() }))
    }

    fn next_event(&self) -> Option<Event> {
        match self.fabric.with(|world| world.wakeups.take(self.events))? {
            Notice::Async(event) => Some(event),
            Notice::Completion(_) => None,
        }
    }

    fn event_fd(&self) -> Result<BorrowedFd<'_>> {
        self.fd.get(&self.fabric, Pollable::Mailbox(self.events))
    }

    fn scheduler(&self) -> Arc<dyn Scheduler> {
        Arc::new(SimScheduler(self.fabric.clone()))
    }

    fn locked_memory(&self) -> u64 {
        self.options.locked_memory
    }

    fn has_windows(&self) -> bool {
        true
    }

    fn counters(&self, _port: u8) -> PortCounters {
        let tally = self.fabric.with(|world| world.adapters[self.lid].tally);
        PortCounters {
            retransmissions: Some(tally.retransmitted),
            naks: Some(tally.naks_received),
            timeouts: Some(tally.ack_timeouts),
            overflows: Some(tally.overflowed),
        }
    }

    fn guid(&self) -> u64 {
        guid(self.lid)
    }

    /// Answers at once, with IPoIB's kind of MGID for an IPv4 group, and an MLID that groups may
    /// share, as on a real subnet.
    fn join(&self, request: &Join) -> Result<Membership> {
        const IPV4_GROUPS: u128 = 0xff12_401b_ffff << 80;
        let group = Ipv6Addr::from(request.group);
        let bits = match group.to_ipv4_mapped() {
            Some(v4) => IPV4_GROUPS | u128::from(v4.to_bits() & 0x0fff_ffff),
            None => group.to_bits(),
        };
        let (gid, lid) = (Gid::from_bytes(bits.to_be_bytes()), 0xc000 + (bits % 0x3fff) as u16);
        Ok(Membership { gid, lid: Lid::new(lid), _ticket: Box::new(()) })
    }
}

struct SimDomain {
    device: Arc<SimContext>,
    number: u64,
}

impl Domain for SimDomain {
    unsafe fn register(self: Arc<Self>, span: Span<'_>, access: Access) -> Result<Box<dyn Region>> {
        let device = self.device.clone();
        let action = format_args!("register {} bytes", span.len);
        let written =
            access.contains(Access::REMOTE_WRITE) || access.contains(Access::REMOTE_ATOMIC);
        if written && !access.contains(Access::LOCAL_WRITE) {
            let reason = "remote writes and atomics need local write access too";
            return Err(device.refuse(ErrorKind::InvalidInput, action, reason));
        }
        let locked = match access.contains(Access::ON_DEMAND) {
            true => 0,
            false => (span.start as u64 % PAGE + span.len as u64).next_multiple_of(PAGE),
        };
        let id = device.fabric.with(|world| {
            let (limit, used) =
                (device.options.locked_memory, world.adapters[device.lid].held.locked_bytes);
            if locked > limit - used {
                let enough = used.saturating_add(locked);
                let reason = format_args!(
                    "the locked-memory limit is {limit} bytes and {used} are in use; raise the \
                     sim option `locked_memory`, which stands for `ulimit -l`, to {enough}"
                );
                return Err(device.refuse(ErrorKind::Exhausted, action, reason));
            }
            // SAFETY: the caller's contract is the same.
            let id = unsafe { world.memory.register(self.number, span, access) }?;
            world.adapters[device.lid].held.locked_bytes += locked;
            Ok(id)
        })?;
        Ok(Box::new(SimRegion { device, id, locked }))
    }

    fn create_qp(self: Arc<Self>, spec: &QpSpec<'_>) -> Result<Box<dyn QueuePair>> {
        let (device, capacity, action) = (&self.device, spec.capacity, "create a queue pair");
        device.within(
            action,
            "requests",
            capacity.send_depth.max(capacity.recv_depth),
            MAX_DEPTH,
        )?;
        let entries = capacity.send_sge.max(capacity.recv_sge);
        device.within(action, "scatter-gather entries", entries, MAX_SGE)?;
        if spec.kind == QpKind::Uc && spec.srq.is_some() {
            let reason = "only RC and UD can use a shared receive queue";
            return Err(device.refuse(ErrorKind::Unsupported, action, reason));
        }
        let cq = |cq: &Arc<dyn CompletionQueue>| {
            device.own(&**cq, |it: &SimCq| &it.device).map(|own| own.id)
        };
        let srq = spec.srq.map(|srq| device.own(&**srq, |it: &SimSrq| &it.device));
        let setup = QpSetup {
            kind: spec.kind,
            domain: self.number,
            send_cq: cq(spec.send_cq)?,
            recv_cq: cq(spec.recv_cq)?,
            srq: srq.transpose()?.map(|own| own.id),
            first_inline: device.options.first_inline,
            capacity: QpCapacity { inline: capacity.inline.min(MAX_INLINE), ..capacity },
        };
        let id = device.fabric.with(|world| {
            world.qps.insert(Qp::new(device.lid, setup)).inspect(|&id| {
                world.qps[id].id = id;
                world.adapters[device.lid].held.queue_pairs += 1;
            })
        })?;
        let _queues = (spec.send_cq.clone(), spec.recv_cq.clone(), spec.srq.cloned());
        Ok(Box::new(SimQp { device: device.clone(), id, setup, _queues }))
    }

    fn create_srq(self: Arc<Self>, depth: u32, max_sge: u32) -> Result<Arc<dyn SharedRecvQueue>> {
        let (device, action) = (self.device.clone(), "create a shared receive queue");
        if !device.options.srq {
            return Err(device.refuse(ErrorKind::Unsupported, action, "it has none"));
        }
        device.within(action, "requests", depth, MAX_DEPTH)?;
        device.within(action, "scatter-gather entries", max_sge, MAX_SGE)?;
        let srq = Srq { domain: self.number, queue: RecvQueue::new(depth), limit: 0 };
        let id = device.fabric.with(|world| world.srqs.insert(srq))?;
        Ok(Arc::new(SimSrq { device, id, depth, max_sge }))
    }

    fn create_ah(self: Arc<Self>, path: &Path) -> Result<Arc<dyn AddressHandle>> {
        check_path(path).map_err(|reason| {
            self.device.refuse(ErrorKind::InvalidInput, "create an address handle", reason)
        })?;
        Ok(Arc::new(SimAh(*path)))
    }

    fn reply_path(&self, port: u8, completion: &Wc, header: &[u8; 40]) -> Result<Path> {
        self.device.check_port(port)?;
        let routed = completion.wc_flags & wc_flag::GRH != 0;
        if routed && header[24..] != gid(self.device.lid).to_bytes() {
            let reason = "it was not sent to the port's own GID";
            return Err(self.device.refuse(ErrorKind::Unavailable, "reply to a datagram", reason));
        }
        let class = u32::from_be_bytes(std::array::from_fn(|byte| header[byte]));
        let global = routed.then(|| GlobalRoute {
            gid: Gid::from_bytes(std::array::from_fn(|byte| header[8 + byte])),
            source_gid_index: 0,
            hop_limit: u8::MAX,
            traffic_class: (class >> 20) as u8,
            flow_label: class & 0xf_ffff,
        });
        let lid = Lid::new(completion.slid);
        Ok(Path { port, lid, source_path_bits: 0, service_level: completion.sl, global })
    }

    fn create_window(self: Arc<Self>) -> Result<Box<dyn Window>> {
        let id = self.device.fabric.with(|world| world.memory.add_window(self.number))?;
        let entry = SimRegion { device: self.device.clone(), id, locked: 0 };
        Ok(Box::new(SimWindow { rkey: entry.rkey(), entry }))
    }
}

struct SimWindow {
    entry: SimRegion,
    rkey: u32,
}

impl Window for SimWindow {
    fn handle(&self) -> *mut c_void {
        self.entry.handle()
    }

    fn rkey(&self) -> u32 {
        self.rkey
    }

    fn set_rkey(&mut self, rkey: u32) {
        self.rkey = rkey;
    }

    fn destroy(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

struct SimRegion {
    device: Arc<SimContext>,
    id: Id,
    locked: u64,
}

impl Region for SimRegion {
    fn lkey(&self) -> u32 {
        local_key(self.id)
    }

    fn rkey(&self) -> u32 {
        remote_key(self.id)
    }

    fn deregister(self: Box<Self>) -> Result<()> {
        Ok(())
    }

    fn handle(&self) -> *mut c_void {
        ptr::without_provenance_mut(self.id as usize)
    }
}

impl Drop for SimRegion {
    fn drop(&mut self) {
        self.device.fabric.with(|world| {
            world.memory.deregister(self.id);
            world.adapters[self.device.lid].held.locked_bytes -= self.locked;
        });
    }
}

struct SimAh(Path);

impl AddressHandle for SimAh {
    /// Points to the [`Path`].
    fn raw(&self) -> *mut c_void {
        ptr::from_ref(&self.0).cast_mut().cast()
    }
}
