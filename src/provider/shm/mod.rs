//! Verbs between the processes of one host, over shared memory.
//!
//! The requester's processor plays both adapters. It carries out writes, reads and atomics on
//! mappings of the peer's regions ([`connected`]). A send claims a receive that the peer has
//! [`offers`]ed and leaves its bytes in a [`staging`] queue, from which the peer's [`inbox`] copies
//! them when its [`cq`] is polled. Datagrams wait in [`cells`] instead.
//! Descriptors travel over a [`link`] between the [`service`] threads, and no data path waits for
//! them.
#![allow(unsafe_code)]

mod bell;
mod cells;
mod channel;
mod checks;
mod client;
mod connected;
mod context;
mod cq;
mod datagram;
mod device;
mod domain;
mod doorbell;
mod hub;
mod inbox;
mod keys;
mod layout;
mod link;
mod offers;
mod parts;
mod peer_memory;
mod queue_pair;
mod recv_queue;
mod remote;
mod request;
mod seat;
mod send_queue;
mod service;
mod shared_queue;
mod socket;
mod staging;
#[cfg(test)]
mod tests;

pub(crate) use context::open;

const MAX_QP: u32 = 1 << 14;
const MAX_QP_WR: u32 = 1 << 14;
const MAX_SGE: usize = 16;
const MAX_INLINE: u32 = 16 << 10;
const MAX_MESSAGE: u32 = 1 << 31;
const MAX_CQE: u32 = 1 << 22;
const MTU_BYTES: u32 = 4096;
