//! Registered memory: buffers for local work, and memory that peers may write.

mod buffer;
mod exposed;
mod options;
mod pool;
mod registered;
mod remote;
mod shared;
mod unmanaged;

pub use buffer::{Buffer, Buffers, Slice};
pub use exposed::{ExposedMemory, ExposedSlice};
pub use options::{MemoryOptions, RegisterError};
pub use pool::BufferPool;
pub use remote::{RemoteAccess, RemoteMemory};
pub use shared::SharedBuffer;
pub use unmanaged::{RawRegistration, RawSegments, Segment};

pub(super) use registered::{Registered, within};
