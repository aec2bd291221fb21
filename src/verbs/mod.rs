//! Verbs with no `unsafe` in the caller.
//!
//! A [`Device`] makes everything else. Posting a [`Request`] to a [`QueuePair`] moves its
//! [`Buffer`] into the queue, and the [`Completion`] or the [`PostError`] gives it back, so no
//! reference can cover bytes that the device is using. Memory that peers may write is
//! [`ExposedMemory`], which is only ever copied in and out. Objects keep their parents alive, so
//! they may be dropped, or forgotten, in any order.
//!
//! ```
//! use eagerlink::verbs::{Device, Operation, Rc, Request};
//! use std::time::Duration;
//!
//! let device = Device::open("shm")?;
//! let mut cq = device.completion_queue(256)?;
//! let sender = device.queue_pair::<Rc>().build(&cq)?;
//! let mut receiver = device.queue_pair::<Rc>().build(&cq)?;
//! receiver.receive(0, device.buffer(64)?)?;
//!
//! // Between processes, exchange `address().to_bytes()` in any way you like.
//! let (from, to) = (sender.address(), receiver.address());
//! let (mut sender, _receiver) = (sender.connect(&to)?, receiver.connect(&from)?);
//!
//! let mut message = device.buffer(64)?;
//! message.extend_from_slice(b"hello")?;
//! sender.post(Request::send(message))?;
//! for _ in 0..2 {
//!     let completion = cq.wait(Duration::from_secs(10))?;
//!     completion.result()?;
//!     if completion.operation() == Operation::Receive {
//!         assert_eq!(&completion.into_buffer().unwrap()[..], b"hello");
//!     }
//! }
//! # Ok::<(), eagerlink::Error>(())
//! ```

#[cfg(doctest)]
#[doc = include_str!("../../docs/verbs.md")]
mod manual {}

mod address;
mod capabilities;
mod channel;
pub mod cm;
mod device;
mod doctor;
mod events;
#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzz;
mod interop;
mod memory;
mod open;
pub(crate) mod partition;
mod probe;
mod queue_pair;
mod ranking;
pub(crate) mod raw;
pub(crate) mod sources;
mod work;

pub use crate::provider::attributes::{Event, GidKind, LinkLayer, PortCounters, QpState};
pub use address::PortAddress;
pub use capabilities::Capabilities;
pub use channel::CompletionChannel;
pub use device::Device;
pub use doctor::Check;
pub use memory::{
    Buffer, BufferPool, Buffers, ExposedMemory, ExposedSlice, MemoryOptions, RawRegistration,
    RawSegments, RegisterError, RemoteAccess, RemoteMemory, Segment, SharedBuffer, Slice,
};
pub use open::DeviceOptions;
pub(crate) use open::split_list;
pub use queue_pair::{
    Connected, Destination, Init, Kind, MemoryWindow, QpAddress, QueuePair, QueuePairBuilder, Rc,
    Rtr, Rts, SharedReceiveQueue, SharesReceives, Supports, Uc, Ud,
};
pub use ranking::RankedPort;
pub use work::{
    Batch, Completion, CompletionQueue, Inline, Operation, Piece, PostError, Request, Sink, Source,
    Status, op,
};
