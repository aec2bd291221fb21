//! What programs call. It is the only code that waits or sleeps.

mod blocking;
mod closing;
mod config;
mod endpoint;
mod exit;
mod memory;
mod messages;
mod requests;
mod shared;
mod wait;

pub use self::{
    config::{Config, Transport},
    endpoint::{Endpoint, PeerInfo},
    shared::SharedEndpoint,
};
