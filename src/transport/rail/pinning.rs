//! How much locked memory a rail takes.
//!
//! Queues are sized as libmlx5 sizes them. Other drivers' are of that order, and Soft-RoCE pins none.

use super::{
    OWN_RECEIVES, Pool, RECEIVE_BATCH, Sizes,
    port::{DATAGRAM_DEPTH, MESSAGE_DEPTH},
};
use crate::{
    transport::wire::PACKET_ROOM,
    verbs::{Device, raw::QpKind},
};

const PAGE: usize = 4096;
/// The segments that come before the data in the longest request on RC, which binds a window.
const RC_SEGMENTS: usize = 192;
const DATAGRAM_REQUEST: usize = 128;
const COMPLETION: usize = 64;
/// Two segments: two pointers, or a link and one.
const RECEIVE: usize = 32;

/// In bytes. Windows and what the program registers come on top.
pub struct Pinning {
    pub at_first: usize,
    /// These two are with every connection, ring and pool in use.
    pub buffers: usize,
    pub queues: usize,
}

impl Pinning {
    /// `control` is the control task's pool on the same device, and `ring` the length of one.
    pub fn of(device: &Device, datagrams_only: bool, control: Pool, ring: usize) -> Self {
        let sizes = Sizes::of(device, datagrams_only);
        let is_pinned = !device.attributes().is_soft_roce();
        let queue = |count: usize, each: usize| match count {
            1.. if is_pinned => (count * each).next_power_of_two().next_multiple_of(PAGE),
            _ => 0,
        };
        let block =
            |count: usize, room: usize| (count * room.next_multiple_of(64)).next_multiple_of(PAGE);
        let sends = DATAGRAM_DEPTH as usize;
        let datagram_pair = |pool: Pool| queue(sends, DATAGRAM_REQUEST) + queue(pool.most, RECEIVE);
        let entries = sizes.fixed_completions + sizes.completions + sizes.deep_completions;
        let fixed_queues = queue(entries + 1, COMPLETION)
            + queue(sizes.shared_receives + usize::from(sizes.shared_receives != 0), RECEIVE)
            + datagram_pair(sizes.datagrams)
            + queue(2 * (control.most + sends) + 1, COMPLETION)
            + datagram_pair(control);
        let inline = (4 + device.max_inline(QpKind::Rc) as usize).next_multiple_of(16).max(32);
        let own_receives = if sizes.shared_receives == 0 { OWN_RECEIVES } else { 0 };
        let connection = queue(MESSAGE_DEPTH as usize, (RC_SEGMENTS + inline).next_multiple_of(64))
            + queue(own_receives, RECEIVE);

        let for_control = block(control.most, control.room) + block(sends, control.room) + PAGE;
        let (first_sends, most_sends) =
            sizes.send_buffers.iter().fold((0, 0), |(first, most), it| {
                (first + block(it.chunk, it.room), most + block(it.limit, it.room))
            });
        let first_buffers = first_sends
            + block(sizes.datagrams.first, sizes.datagrams.room)
            + block(sizes.shared_receives.min(RECEIVE_BATCH), PACKET_ROOM);
        let rings = device.settings().max_eager_rdma().min(sizes.connections);
        let most_buffers = most_sends
            + block(sizes.datagrams.most, sizes.datagrams.room)
            + block(sizes.shared_receives + sizes.connections * own_receives, PACKET_ROOM)
            + rings * ring.next_multiple_of(PAGE);
        Self {
            at_first: fixed_queues + for_control + first_buffers,
            buffers: for_control + most_buffers,
            queues: fixed_queues + sizes.connections * connection,
        }
    }
}
