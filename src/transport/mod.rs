//! Tagged messages over verbs. `docs/architecture.md` follows a message through these files.

mod address;
mod budget;
mod buffer;
mod config;
mod connection;
mod control;
mod counters;
mod credits;
mod directory;
mod endpoint;
mod engine;
mod fault;
mod fork;
#[cfg(any(fuzzing, test))]
pub(crate) mod fuzz;
mod jitter;
mod lists;
mod matching;
mod message;
mod operation;
mod peer;
mod pinned;
mod rail;
mod receives;
mod reliable;
mod ring;
mod send_buffers;
mod send_queue;
mod shared;
mod slab;
mod window;
mod wire;
mod work_id;
mod work_requests;

pub use self::{
    address::Address,
    buffer::{Buffer, Registration},
    config::{Config, Transport},
    counters::{Counters, Path, Traffic},
    endpoint::{Endpoint, PeerInfo},
    message::{Envelope, Match, PeerId, Status},
    operation::{Claim, Completion, Request},
    shared::SharedEndpoint,
    window::{RemoteWindow, Window},
};
