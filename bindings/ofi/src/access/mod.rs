//! An access to a peer's memory: how it is asked for, checked and carried out.
//!
//! All that a peer sends passes through here. It uses nothing else of the crate, so that the fuzz
//! target `libfabric` can include it.

mod atomic;
mod region;
mod request;

pub use atomic::{Atomic, Family};
pub use region::Region;
pub use request::{Action, INLINE, PACKET, Refusal, Request};
