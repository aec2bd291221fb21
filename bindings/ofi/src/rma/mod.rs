//! `FI_RMA` and `FI_ATOMIC`, over the transport's tagged messages.
//!
//! The initiator posts a receive for the reply and sends a request. The target serves requests in the
//! order in which they come, whenever its domain makes progress, and replies to each.
//!
//! | Access | Request | Then | Reply |
//! |---|---|---|---|
//! | Short write, atomic | With the data | | Empty, or the old values |
//! | Long write | Alone | The data, from the program's buffer into the region | Empty |
//! | Read | Alone | | The data, from the region into the program's buffer |
//!
//! All messages of an access have its number in their tags. A refusal is a reply with side data.

mod initiator;
mod target;
#[cfg(test)]
mod tests;

pub use initiator::{Access, Initiator, Operation};
pub use target::Target;
