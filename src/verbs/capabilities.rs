//! What a device can do.

/// The limits and optional features of a [`Device`](super::Device).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// Queue pairs on the device.
    pub max_queue_pairs: u32,
    /// Requests in one send or receive queue.
    pub max_queue_depth: u32,
    /// Buffers in one request.
    pub max_segments: u32,
    /// Entries in one completion queue.
    pub max_completions: u32,
    /// Interrupts that completion channels can be spread over; at least 1.
    pub completion_vectors: u32,
    /// Requests in one shared receive queue; 0 if the device has none.
    pub max_shared_queue_depth: u32,
    /// Reads and atomics under way on one queue pair.
    pub max_outstanding_reads: u8,
    /// Bytes in one message on RC or UC.
    pub max_message: usize,
    /// Compare-and-swap and fetch-and-add.
    pub atomics: bool,
    /// Memory windows of type 2.
    pub memory_windows: bool,
    /// UD multicast.
    pub multicast: bool,
    /// The device has RC alone, connects only through rdma_cm, and has no retry settings.
    pub iwarp: bool,
    /// Peers can read memory that the caller allocated.
    pub remote_read_of_caller_memory: bool,
    /// Peers can write memory that the caller allocated, as they can on every device.
    pub remote_write_to_caller_memory: bool,
}
