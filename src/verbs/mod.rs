//! Safe wrappers over verbs.

mod address;
mod capabilities;
mod device;
mod open;
mod probe;
pub(crate) mod raw;

pub use address::PortAddress;
pub use capabilities::Capabilities;
pub use device::Device;
pub use open::DeviceOptions;
pub use crate::provider::attributes::{Event, GidKind, LinkLayer, PortState, QpState};

mod doctor;
pub use doctor::Check;
