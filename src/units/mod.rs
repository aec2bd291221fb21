//! Checked values: retry counts, timers, MTUs and addresses.
//!
//! Each type is checked once, where it is made, and parses the text that it displays.

mod address;
mod mtu;
mod parse;
mod retry;
mod timer;

pub use address::{Gid, Lid};
pub use mtu::Mtu;
pub use parse::{parse_duration, parse_id, parse_size};
pub use retry::{Retry, RetryCount, RnrRetry};
pub use timer::{AckTimeout, RnrTimer};

pub(crate) use parse::{Quoted, Rounded, not_allowed, parse_unsigned};
