//! Buffers, registrations and windows.

mod buffer;
mod fork;
mod keys;
mod pinned;
mod registry;
mod window;
mod window_key;

use self::keys::Keys;
pub use self::{
    buffer::{Buffer, Registration},
    fork::{Origin, inherited, wiped_on_fork},
    pinned::{MAX_RAILS, Pinned, device_out_of_control, working},
    registry::Registry,
    window::{ExposeError, Rights, Window},
    window_key::RemoteWindow,
};
