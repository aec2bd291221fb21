//! How large a rail's queues and pools may grow, given the locked-memory limit.
//!
//! Under 8 MiB, a common limit, they may take nearly all. Of a higher one most is left to the program.

use super::{
    OWN_RECEIVES, RECEIVE_BATCH, Size,
    datagrams::Pool,
    port::{ACCESS_DEPTH, DATAGRAM_DEPTH, DEEP_ACCESS_DEPTH, MESSAGE_DEPTH},
};
use crate::{
    transport::wire::PACKET_ROOM,
    verbs::{
        Device,
        raw::{COMMON_LOCKED_MEMORY, GRH_BYTES},
    },
};

/// The most receives that an idle connection keeps.
pub const RECEIVES_FOR_EACH: usize = 9;
const SPARE_WINDOW: usize = 96;
/// Completion-queue entries for connections that carry window access.
const ACCESS_COMPLETIONS: usize = 256 * ACCESS_DEPTH as usize;
/// And for the first few of them, which take a whole batch behind one doorbell.
const DEEP_COMPLETIONS: usize = 4 * (DEEP_ACCESS_DEPTH as usize + 1);
const FIRST_DATAGRAM_RECEIVES: usize = 128;
/// What an adapter without connections has in place of theirs.
const MORE_DATAGRAM_RECEIVES: usize = 512;
const MOST_DATAGRAM_BYTES: u64 = 64 << 20;
/// A ConnectX takes no deeper queue.
const MOST_DATAGRAM_RECEIVES: usize = 1 << 15;

#[derive(Clone, Copy)]
pub struct Sizes {
    pub connections: usize,
    /// Receives that busy connections share, beyond their base windows.
    pub spare_window: usize,
    /// 0 if connections have receives of their own.
    pub shared_receives: usize,
    pub datagrams: Pool,
    /// UD peers whose window is wide. They take half the pool at most.
    pub wide_windows: usize,
    pub send_buffers: [Size; 2],
    /// The completion queue's entries: for what all share, for connections, and for deep ones.
    pub fixed_completions: usize,
    pub completions: usize,
    pub deep_completions: usize,
}

impl Sizes {
    pub fn of(device: &Device, datagrams_only: bool) -> Self {
        let (attributes, settings) = (device.attributes(), device.settings());
        let (scale, max_cqe) = (settings.memory_scale(), attributes.max_cqe as usize);
        let connections = if datagrams_only { 0 } else { settings.max_connections() };
        let spare_window = SPARE_WINDOW * scale;
        let shared = (connections * RECEIVES_FOR_EACH + spare_window + 2 * RECEIVE_BATCH)
            .min(attributes.max_srq_wr as usize)
            .min(max_cqe / 4);
        // A receive that is lost cannot be told from one that is being filled, and so never be reused.
        let is_shared = connections > 0
            && shared >= 2 * RECEIVE_BATCH
            && device.context().flushes_shared_receives();
        let shared_receives = if is_shared { shared } else { 0 };
        let datagrams = datagram_pool(device, connections);

        // Those of a UD queue pair that was restarted may wait beside its new ones.
        let fixed = shared_receives + 2 * datagrams.most + DATAGRAM_DEPTH as usize;
        let (left, each) = (max_cqe.saturating_sub(fixed), MESSAGE_DEPTH as usize + OWN_RECEIVES);
        // Messages can go by UD, but windows cannot.
        let connections = connections.min((left - ACCESS_COMPLETIONS.min(left / 2)) / each);
        let completions = left.min(connections * each + ACCESS_COMPLETIONS);
        Self {
            connections,
            spare_window,
            shared_receives,
            datagrams,
            wide_windows: (datagrams.most / 64).min(64),
            send_buffers: [
                Size { room: 320, chunk: 64, limit: 1024 * scale.min(4) },
                Size { room: PACKET_ROOM, chunk: 16, limit: 128 * scale.min(4) },
            ],
            fixed_completions: fixed,
            completions,
            deep_completions: DEEP_COMPLETIONS.min(left - completions),
        }
    }
}

/// It may take an eighth of what the limit allows beyond the common one.
fn datagram_pool(device: &Device, connections: usize) -> Pool {
    let (attributes, mtu) = (device.attributes(), device.port_attributes().active_mtu.bytes());
    let bytes = device.settings().locked_memory().saturating_sub(COMMON_LOCKED_MEMORY) / 8;
    let is_alone = connections == 0 && attributes.host_id.is_none();
    let least = FIRST_DATAGRAM_RECEIVES + if is_alone { MORE_DATAGRAM_RECEIVES } else { 0 };
    let most = least
        .max((bytes.min(MOST_DATAGRAM_BYTES) / u64::from(mtu)) as usize)
        .min(MOST_DATAGRAM_RECEIVES)
        .min(attributes.max_qp_wr as usize)
        .min(attributes.max_cqe as usize / 8)
        .max(FIRST_DATAGRAM_RECEIVES);
    let (first, room) = (FIRST_DATAGRAM_RECEIVES, GRH_BYTES + mtu as usize);
    Pool { first, most: most - most % RECEIVE_BATCH, room }
}
