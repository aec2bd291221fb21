//! Tagged messages over verbs. `docs/architecture.md` follows a message through these files.
//!
//! Imports run down this list, and the last few may be used by all.

mod api;

mod worker;

mod proto;

mod control;

mod peer;

mod lane;

mod rail;

mod matching;

mod op;

mod memory;

mod wire;

#[cfg(any(fuzzing, test))]
pub(crate) mod testing;

pub use self::{
    api::{
        AsyncEndpoint, Config, Endpoint, Listener, LiveRequest, PeerInfo, SharedEndpoint, Stage,
        Transport,
    },
    lane::Path,
    memory::{Buffer, ExposeError, Registration, RemoteWindow, Rights, Window},
    op::{Atomic, Batch, Block, Claim, Completion, Request},
    peer::{Counters, Event, Traffic},
    wire::{Address, Envelope, Match, PeerId, Status},
};
