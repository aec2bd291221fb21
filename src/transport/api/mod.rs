//! What programs call. It is the only code that waits or sleeps.

mod blocking;
mod closing;
mod config;
mod diagnosis;
mod endpoint;
mod event_loop;
mod exit;
mod halves;
mod layouts;
mod memory;
mod messages;
mod ports;
mod requests;
mod server;
mod sharing;
mod wait;
mod windows;

pub use self::{
    config::{Config, Transport},
    endpoint::{Endpoint, PeerInfo},
    halves::{LiveRequest, Stage},
    server::Listener,
    sharing::{AsyncEndpoint, SharedEndpoint},
};
