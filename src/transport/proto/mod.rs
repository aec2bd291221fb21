//! The protocols, one to a file, and [`Remote`], which gives each its packets and its turn to send.
//!
//! A packet's handler never posts. It queues, and the peer is then run. So a credit cannot leave
//! before the buffer behind it is free again.

pub mod close;
pub mod eager;
mod flood;
mod migration;
mod remote;
mod rendezvous;
mod ring_grant;
mod rma;

pub use self::{
    remote::{Remote, WindowRoute},
    rendezvous::withdrawn,
    ring_grant::{Demand, RingGrant},
    rma::{Access, Ending, LONGEST_COPY, Verb},
};
