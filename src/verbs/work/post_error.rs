//! A post that did not happen.

use std::{fmt, io, sync::LazyLock};

use super::{Fault, Limits, Ring};
use crate::{
    Error, ErrorKind,
    verbs::{Buffer, Buffers},
};

/// A request that was not posted. It gives the buffers back, and the queue is as it was.
///
/// `?` turns it into an [`Error`], and drops the buffers.
#[derive(Debug)]
pub struct PostError {
    /// `None` for a full queue, which is routine and must not allocate.
    error: Option<Error>,
    buffers: Buffers,
}

impl PostError {
    #[cold]
    #[inline(never)]
    pub(in crate::verbs) fn new(
        fault: Fault,
        buffers: Buffers,
        ring: &Ring,
        limits: &Limits,
    ) -> Self {
        let Limits { segments, segments_setting, inline, message, .. } = limits;
        let reason = match fault {
            Fault::Full => return Self { error: None, buffers },
            Fault::Device { errno: libc::ENOTCONN } => {
                "it was reset, and is not connected or activated again yet".into()
            }
            Fault::Unfinished => "its reset failed; reset it again".into(),
            Fault::Device { errno } => {
                let cause = io::Error::from_raw_os_error(errno.abs());
                let error = Error::os(format_args!("post to {}", ring.label()), cause);
                return Self { error: Some(error), buffers };
            }
            Fault::ForeignBuffer => "the buffer is of another device or protection domain".into(),
            Fault::ForeignDestination => {
                "the destination is of another device or protection domain".into()
            }
            Fault::EmptySlice => "the slice is not within its buffer, or is an empty target".into(),
            Fault::SliceOutside { end } => format!(
                "the slice is not within its buffer; make that with a `capacity` of {end} or more"
            ),
            Fault::TooManySegments { count } => format!(
                "the queue takes {segments} segments a request; set `{segments_setting}` to {count}"
            ),
            Fault::InlineTooLong { bytes } => format!(
                "{bytes} bytes are more than the {inline} that go inline; use a buffer, or set \
                 `max_inline_data` to {bytes} if the device allows"
            ),
            Fault::MessageTooLong { bytes } => {
                let advice = match bytes.checked_next_power_of_two() {
                    Some(mtu @ ..=4096) if limits.datagrams => {
                        format!("that needs an `mtu` of {mtu} at both ends, or")
                    }
                    _ if limits.datagrams => {
                        "no `mtu` is that large, so use a connection or".into()
                    }
                    _ => "that is the device's `max_message`, so".into(),
                };
                format!(
                    "{bytes} bytes are more than the {message} of one message; {advice} post \
                     slices of at most {message}"
                )
            }
            Fault::RemoteTooSmall { bytes } => format!(
                "{bytes} bytes do not fit the remote range; the peer must give one with a `len` of \
                 {bytes} or more"
            ),
            Fault::SinkTooSmall { wanted } => format!(
                "{wanted} bytes do not fit the buffer; make it with a `capacity` of {wanted} or more"
            ),
            Fault::NotAWord => {
                "an atomic needs 8 aligned remote bytes and one local segment".into()
            }
            Fault::NoAtomics => "the device has no atomics".into(),
            Fault::NoReads => "the peer serves no reads or atomics on this connection".into(),
            Fault::SharedReceives => "it takes its receives from a shared queue".into(),
        };
        let kind = match fault {
            Fault::NoAtomics | Fault::NoReads => ErrorKind::Unsupported,
            _ => ErrorKind::InvalidInput,
        };
        let reason: String = reason;
        let error = Error::new(kind, format!("cannot post to {}: {reason}", ring.label()));
        Self { error: Some(error), buffers }
    }

    #[cold]
    pub(in crate::verbs) fn of(error: Error, buffers: Buffers) -> Self {
        Self { error: Some(error), buffers }
    }

    /// Whether the queue was full. Poll its completion queue and post again.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.error.is_none()
    }

    /// What went wrong. A full queue is [`ErrorKind::Exhausted`].
    pub fn error(&self) -> &Error {
        static FULL: LazyLock<Error> = LazyLock::new(|| {
            let message = "the work queue is full; poll its completions first, or build it with a \
                           `send_depth` or `receive_depth` of all that is to be in flight";
            Error::new(ErrorKind::Exhausted, message)
        });
        self.error.as_ref().unwrap_or_else(|| &FULL)
    }

    /// The request's first buffer, if it had any. Others are dropped.
    #[inline]
    pub fn into_buffer(mut self) -> Option<Buffer> {
        self.buffers.next()
    }

    /// All the buffers that were not posted.
    pub fn into_buffers(self) -> Buffers {
        self.buffers
    }
}

impl fmt::Display for PostError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error().fmt(f)
    }
}

impl std::error::Error for PostError {}

impl From<PostError> for Error {
    fn from(failure: PostError) -> Self {
        failure.error().clone()
    }
}
