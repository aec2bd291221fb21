//! `FI_TAGGED` and `FI_MSG`, which are the transport's own messages.

mod multi_receive;
mod receive;
mod send;
mod transfer;

pub use multi_receive::MultiReceives;
pub use receive::{peek_or_claim, post};
pub use send::Sender;
pub use transfer::Transfer;
