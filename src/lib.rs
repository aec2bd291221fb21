//! Kernel-bypass RDMA transport: safe verbs, tagged messages and fabric diagnostics.
//!
//! | To | Start at |
//! |---|---|
//! | Send tagged messages by MPI's rules | [`Endpoint`] |
//! | Do so from async code | [`AsyncEndpoint`] |
//! | Serve many clients | [`Listener`] |
//! | Swap anything else over TCP | [`exchange`] |
//! | Write verbs code without `unsafe` | [`verbs`] |
//! | Set retries, or permit the eager ring on an adapter | [`params`] |
//! | Test a protocol against loss and reordering | [`sim`] |
//! | Experiment with an IPoIB-CM style link | [`link`] |
//! | Find a bad cable or route | [`fabric`] |
//!
//! ```
#![doc = include_str!("../examples/hello.rs")]
//! ```

mod error;
pub mod exchange;
pub mod fabric;
#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzz;
#[cfg(all(test, not(fuzzing)))]
mod fuzz;
pub mod link;
#[cfg(all(test, target_arch = "x86_64"))]
#[path = "../rigs/mlx5/harness.rs"]
mod mlx5_rig;
pub mod params;
mod provider;
mod replace;
pub mod sim;
mod sys;
mod text;
mod transport;
pub mod units;
pub mod verbs;

pub use error::{Error, ErrorKind, Result};
pub use transport::{
    Address, AsyncEndpoint, Atomic, Batch, Block, Buffer, Claim, Completion, Config, Counters,
    Endpoint, Envelope, Event, ExposeError, Listener, Match, Path, PeerId, PeerInfo, Registration,
    RemoteWindow, Request, Rights, SharedEndpoint, Status, Traffic, Transport, Window,
};
#[doc(hidden)]
pub use transport::{LiveRequest, Stage};
