//! The data path: a request goes into a slot of a work queue, and comes out as a completion.

mod batch;
mod completion;
mod completion_queue;
mod events;
mod fault;
mod header;
mod ledger;
pub mod op;
mod payload;
mod post_error;
mod receive_queue;
mod report;
mod request;
mod ring;
mod segments;
mod send_queue;
#[cfg(test)]
mod tests;
mod window;

pub use batch::Batch;
pub use completion::{Completion, Operation, Status};
pub use completion_queue::CompletionQueue;
pub use payload::{Inline, Piece, Sink, Source};
pub use post_error::PostError;
pub use request::Request;

use fault::Fault;

pub(super) use events::ChannelEvents;
pub(super) use header::Header;
pub(super) use ledger::Ledger;
pub(super) use receive_queue::ReceiveQueue;
pub(super) use ring::{Position, Ring};
pub(super) use segments::Limits;
pub(super) use send_queue::SendQueue;
