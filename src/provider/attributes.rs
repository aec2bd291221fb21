//! Plain facts about devices, ports, paths and queue pairs.

use std::ops::BitOr;

use crate::units::{Gid, Lid, Mtu, Retry, RnrTimer};

#[derive(Clone, Debug)]
pub(crate) struct DeviceAttributes {
    pub name: String,
    /// `ibverbs`, `shm` or `sim`. For reports only: behaviour follows from the other fields.
    pub provider: &'static str,
    pub vendor_id: u32,
    pub vendor_part_id: u32,
    pub firmware: String,
    pub ports: u8,
    pub max_qp: u32,
    pub max_qp_wr: u32,
    pub max_sge: u32,
    pub max_cqe: u32,
    /// 0 on a device without shared receive queues.
    pub max_srq_wr: u32,
    /// Reads and atomics that one queue pair may have outstanding, the lower of both directions.
    pub max_rd_atomic: u8,
    /// Connects only through rdma_cm, and has RC alone and no retry settings.
    pub iwarp: bool,
    pub atomics: bool,
    pub multicast: bool,
    /// Peers can read memory that was not allocated as [`super::pages::Pages::shareable`].
    pub remote_read_of_any_memory: bool,
    /// Set on a device that reaches one host only: two contexts reach each other if it is equal.
    pub host_id: Option<u64>,
}

impl DeviceAttributes {
    /// Older kernels give it no vendor id.
    pub fn is_soft_roce(&self) -> bool {
        [0xff_ffff, 0].contains(&self.vendor_id)
    }
}

/// The state of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PortState {
    /// No link.
    Down,
    /// A link that no subnet manager has configured.
    Init,
    /// Configured, and about to become active.
    Armed,
    /// Carrying traffic.
    Active,
}

/// What a port's cable speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LinkLayer {
    /// Addressed by LID.
    InfiniBand,
    /// RoCE or iWARP, addressed by GID.
    Ethernet,
    /// Memory of this host, addressed by GID.
    Memory,
}

#[derive(Clone, Debug)]
pub(crate) struct PortAttributes {
    pub state: PortState,
    pub link_layer: LinkLayer,
    pub lid: Lid,
    pub sm_lid: Lid,
    pub active_mtu: Mtu,
    pub max_message: u32,
    /// Every path needs a global route, also on InfiniBand.
    pub grh_required: bool,
}

/// What a port has counted of loss and recovery, for all its users. A count is `None` where the
/// device does not keep it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortCounters {
    /// Packets sent again on `sim`; times that a sender went back on Soft-RoCE; adaptive
    /// retransmissions on mlx5 RoCE.
    pub retransmissions: Option<u64>,
    /// Sequence NAKs and RNR NAKs that it received.
    pub naks: Option<u64>,
    /// Times that an acknowledgement was overdue.
    pub timeouts: Option<u64>,
    /// Overruns of the port's own receive buffer.
    pub overflows: Option<u64>,
}

/// The protocol that a GID stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GidKind {
    /// InfiniBand, or a device that does not say.
    InfiniBand,
    /// RoCE v1: Ethernet frames, not routable.
    RoceV1,
    /// RoCE v2: UDP over IP.
    RoceV2,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct GidEntry {
    pub index: u32,
    pub gid: Gid,
    pub kind: GidKind,
}

/// The way from a local port to a remote one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Path {
    pub port: u8,
    pub lid: Lid,
    pub source_path_bits: u8,
    pub service_level: u8,
    pub global: Option<GlobalRoute>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct GlobalRoute {
    pub gid: Gid,
    pub source_gid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub flow_label: u32,
}

/// `ibv_access_flags`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Access(pub u32);

impl Access {
    pub const LOCAL_READ: Self = Self(0);
    pub const LOCAL_WRITE: Self = Self(1);
    pub const REMOTE_WRITE: Self = Self(1 << 1);
    pub const REMOTE_READ: Self = Self(1 << 2);
    pub const REMOTE_ATOMIC: Self = Self(1 << 3);
    /// Memory windows may be bound to the region.
    pub const WINDOWS: Self = Self(1 << 4);
    pub const ON_DEMAND: Self = Self(1 << 6);
    pub const RELAXED_ORDERING: Self = Self(1 << 20);

    /// For memory that nobody polls: a completion, which never overtakes, tells when its bytes are there.
    pub const fn relaxed(self) -> Self {
        Self(self.0 | Self::RELAXED_ORDERING.0)
    }

    pub fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

impl BitOr for Access {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum QpKind {
    Rc,
    Uc,
    Ud,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct QpCapacity {
    pub send_depth: u32,
    pub recv_depth: u32,
    pub send_sge: u32,
    pub recv_sge: u32,
    pub inline: u32,
}

/// The state that the device reports for a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum QpState {
    /// As created.
    Reset,
    /// Takes receives.
    Init,
    /// Ready to receive.
    Rtr,
    /// Ready to send.
    Rts,
    /// A send failed on UC or UD; receiving goes on.
    SendError,
    /// Failed: every request is flushed.
    Error,
}

/// One `ibv_modify_qp`. The provider leaves out what the queue pair's kind does not take.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Transition {
    Init {
        port: u8,
        pkey_index: u16,
        access: Access,
        qkey: u32,
    },
    /// `None` for UD.
    Rtr(Option<RemoteQp>),
    Rts {
        psn: u32,
        retry: Retry,
        max_rd_atomic: u8,
    },
    Error,
    /// Drops outstanding requests without completions.
    Reset,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct RemoteQp {
    pub path: Path,
    pub mtu: Mtu,
    pub number: u32,
    pub psn: u32,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: RnrTimer,
}

/// Something that happened outside any work request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Event {
    /// The queue pair with this number failed.
    QpFatal(u32),
    /// A peer sent the queue pair with this number an invalid request, which failed it.
    QpInvalidRequest(u32),
    /// A peer broke the access rights through the queue pair with this number, which failed it.
    QpAccessViolation(u32),
    /// The queue pair with this number got its first packet while in RTR.
    CommunicationEstablished(u32),
    /// The failed queue pair with this number takes no more from its shared receive queue.
    LastWqeReached(u32),
    /// The completion queue with this id overran.
    CqError(u64),
    /// The shared receive queue with this id fell below its limit.
    SrqLimitReached(u64),
    /// The shared receive queue with this id failed.
    SrqError(u64),
    /// This port became active.
    PortActive(u8),
    /// This port went down.
    PortDown(u8),
    /// The LID, GIDs, P_Keys or subnet manager of this port changed.
    PortChanged(u8),
    /// The device failed.
    DeviceFatal,
    /// The device with this GID, to which a queue pair or an address handle leads, was closed or
    /// its process died. Only `shm` knows this.
    PeerGone(Gid),
    /// An `ibv_event_type` that has no variant. A later release may give it one, so report it and
    /// do not match on the number.
    Other(u32),
}
