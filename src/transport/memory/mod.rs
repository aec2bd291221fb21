//! Buffers, registrations and windows.

mod buffer;
mod fork;
mod pinned;
mod window;

pub use self::{
    buffer::{Buffer, Registration},
    fork::{Origin, inherited, wiped_on_fork},
    pinned::{MAX_RAILS, Pinned, Registry, device_out_of_control},
    window::{RemoteWindow, Window},
};
