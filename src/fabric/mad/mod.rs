//! Management datagrams (MADs): their bytes, and the transactions that carry them.

mod attributes;
mod exchange;
mod path;
mod transport;
mod wire;

pub(super) use attributes::{NodeInfo, PortInfo, SwitchInfo, bits, node_description};
pub(super) use exchange::{Answer, Exchange, Limits, Outgoing};
pub use path::DirectedPath;
pub(super) use transport::{Transport, UmadTransport};
pub(super) use wire::{Address, Class, Data, LIDS_PER_BLOCK, Query};
