//! What can be wrong with a request, before it is put in words.

/// Why a request was refused.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Full,
    ForeignBuffer,
    ForeignDestination,
    EmptySlice,
    SliceOutside { end: u64 },
    TooManySegments { count: u64 },
    InlineTooLong { bytes: u64 },
    MessageTooLong { bytes: u64 },
    RemoteTooSmall { bytes: u64 },
    SinkTooSmall { wanted: u64 },
    NotAWord,
    NoAtomics,
    NoReads,
    SharedReceives,
    Unfinished,
    Device { errno: i32 },
}
