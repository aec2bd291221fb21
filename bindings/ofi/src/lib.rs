//! The libfabric provider `eagerlink`: `FI_EP_RDM` endpoints with messages, RMA and atomics.
//!
//! `docs/libfabric.md` says how to use it. Imports run down this list.

/// What libfabric sees. It checks C's arguments, and takes the domain's lock.
#[allow(unsafe_code)]
mod calls;

mod state;

mod endpoint;

#[allow(unsafe_code)]
mod messages;

#[allow(unsafe_code)]
mod rma;

mod port;

mod resources;

mod offer;

mod names;

#[allow(unsafe_code)]
mod access;

#[allow(unsafe_code)]
mod owned;

mod errno;

#[path = "../../report.rs"]
mod report;

mod sys;
