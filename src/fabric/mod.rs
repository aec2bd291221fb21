//! InfiniBand fabric diagnostics: find the cable, port or route behind a retry-exceeded error.
//!
//! A [`Client`] asks the live subnet with management datagrams, and never changes anything in it.
//! What it finds can also be read from the files of infiniband-diags and OpenSM.
//!
//! | Question | Live | From files | Then |
//! |---|---|---|---|
//! | What is cabled to what? | [`Client::discover`] | [`Topology::read`] | [`Topology::slow_links`] |
//! | Is it still cabled so? | [`Client::verify`] | | [`Topology::failures`], [`Port::has_inactive_link`] |
//! | Which ports count errors? | [`Client::sweep`] | | [`Reading::exceeded`] |
//! | Where do packets go? | [`Client::tables`] | [`Tables::read`] | [`Tables::trace`], [`Tables::check`] |
//!
//! ```no_run
//! use eagerlink::fabric::{Client, Thresholds};
//!
//! let mut client = Client::builder().open()?;
//! let topology = client.discover()?;
//! let sweep = client.sweep(topology.ports())?;
//! let thresholds = Thresholds::default();
//! for reading in sweep.readings() {
//!     for counter in reading.exceeded(&thresholds) {
//!         println!("{}: {counter} is {}", reading.port(), reading.count(counter));
//!     }
//! }
//! for failure in topology.failures().chain(sweep.failures().iter().cloned()) {
//!     println!("not checked: {failure}");
//! }
//! # Ok::<(), eagerlink::Error>(())
//! ```

mod client;
mod compare;
mod discover;
mod files;
mod health;
mod mad;
mod model;
mod rate;
mod routing;
mod state;
mod topology;

#[cfg(any(fuzzing, test))]
#[doc(hidden)]
pub mod fuzz;
#[cfg(test)]
mod tests;

pub use client::{Client, ClientBuilder, Progress};
pub use files::NodeNames;
pub use health::{Baseline, Counter, Reading, SlowCause, SlowLink, Sweep, Thresholds};
pub use mad::DirectedPath;
pub use rate::Rate;
pub use routing::{LinkLoad, Outcome, RouteReport, Tables, Trace};
pub use state::{NodeKind, PhysicalState, PortState};
pub use topology::{Failure, Node, Port, Topology};
