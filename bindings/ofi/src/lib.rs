//! The libfabric provider `eagerlink`: `FI_EP_RDM` endpoints with `FI_TAGGED` and `FI_MSG`.
//!
//! `calls` is what libfabric sees. It checks C's arguments and passes them to `state`, where each
//! libfabric endpoint is one [`eagerlink::Endpoint`]. See `docs/mpi.md` for how to use it.

#[allow(unsafe_code)]
mod calls;
mod errno;
mod offer;
#[path = "../../report.rs"]
mod report;
mod state;
mod sys;
