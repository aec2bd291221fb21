//! Unicast forwarding tables, and where they send packets.
//!
//! Every hop count comes from following the tables for the destination's own LID. The route to an
//! adapter need not be the route to its switch, and each LID of a port has a route of its own.

mod fdbs;
mod live;
mod report;
mod tables;
mod trace;
mod walk;

pub use report::{LinkLoad, RouteReport};
pub use tables::Tables;
pub(super) use tables::{NO_ROUTE, Table};
pub use trace::{Outcome, Trace};
