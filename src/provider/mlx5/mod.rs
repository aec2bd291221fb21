//! ConnectX queues, driven without libmlx5's calls.
//!
//! libmlx5 still creates, modifies and destroys every object. This module takes over the memory of
//! one completion queue and of the work queues that report to it, and writes there what libmlx5
//! would. From then on libmlx5 must not post to, poll or arm any of them.
#![allow(unsafe_code)]

mod barrier;
mod completion;
mod direct;
mod driver;
mod entries;
mod ledger;
mod receive;
mod register;
mod segment;
mod self_test;
mod send;
#[cfg(all(test, target_arch = "x86_64"))]
mod tests;
mod window;

pub(crate) use self::{
    completion::{Arrival, CompletionQueue},
    direct::Direct,
    receive::RecvQueue,
    self_test::{Loopback, self_test},
    send::{Inline, LONGEST_SHORT, Operation, SendQueue},
};
