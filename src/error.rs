//! The crate's error type.

use std::{any::Any, fmt, io, sync::Arc};

use rustix::process::{Resource, getrlimit};

/// The result of a fallible eagerlink call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What failed, where, and what to do about it. Branch on [`Error::kind`]; the text may change.
///
/// ```
/// use eagerlink::{ErrorKind, verbs::Device};
///
/// let error = Device::open("shm")?.completion_queue(0).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::InvalidInput);
/// assert_eq!(std::io::Error::from(error).kind(), std::io::ErrorKind::InvalidInput);
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Clone)]
pub struct Error(Arc<Details>);

struct Details {
    kind: ErrorKind,
    message: String,
    /// What a higher layer knows besides the text.
    attachment: Option<Box<dyn Any + Send + Sync>>,
}

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, a setting or the content of a file is wrong.
    InvalidInput,
    /// A device, port, library or GID is missing or down.
    Unavailable,
    /// The device cannot do this.
    Unsupported,
    /// Locked memory, descriptors or device objects ran out. Freeing some cures it.
    Exhausted,
    /// The time allowed passed.
    TimedOut,
    /// The peer is dead or unreachable, or it broke the protocol.
    PeerFailed,
    /// The peer closed its endpoint.
    PeerClosed,
    /// The peer refused the connection.
    Rejected,
    /// The message was longer than the receive buffer.
    Truncated,
    /// The operation was cancelled.
    Cancelled,
    /// The device or the operating system reported another failure.
    Io,
}

impl Error {
    /// An error of `kind` that displays as `message`.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self(Arc::new(Details { kind, message, attachment: None }))
    }

    /// The class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    #[cold]
    pub(crate) fn attach(&self, attachment: impl Any + Send + Sync) -> Self {
        let (kind, message) = (self.kind(), self.to_string());
        Self(Arc::new(Details { kind, message, attachment: Some(Box::new(attachment)) }))
    }

    pub(crate) fn attachment<T: Any>(&self) -> Option<&T> {
        self.0.attachment.as_ref()?.downcast_ref()
    }

    #[cold]
    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// An operating-system failure; `action` completes "cannot ...".
    #[cold]
    pub(crate) fn os(action: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        let (cause, is_capped) = (cause.into(), |limit| getrlimit(limit).current.is_some());
        let (kind, advice) = match cause.raw_os_error() {
            Some(libc::EFBIG) if is_capped(Resource::Fsize) => {
                (ErrorKind::Exhausted, "; raise the limit with `ulimit -f`")
            }
            Some(libc::ENOMEM) if is_capped(Resource::As) => {
                (ErrorKind::Exhausted, "; the address space is capped by `ulimit -v`")
            }
            Some(libc::ENOMEM) if is_capped(Resource::Data) => {
                (ErrorKind::Exhausted, "; private memory is capped by `ulimit -d`")
            }
            Some(libc::EMFILE) => (ErrorKind::Exhausted, "; raise the limit with `ulimit -n`"),
            Some(libc::ENFILE | libc::ENOMEM | libc::ENOSPC | libc::ENOBUFS) => {
                (ErrorKind::Exhausted, "")
            }
            Some(libc::EOPNOTSUPP | libc::ENOSYS) => (ErrorKind::Unsupported, ""),
            Some(libc::ETIMEDOUT) => (ErrorKind::TimedOut, ""),
            _ => (ErrorKind::Io, ""),
        };
        Self::new(kind, format!("cannot {action}: {cause}{advice}"))
    }

    /// A failed allocation, with the limit that may have caused it.
    #[cold]
    pub(crate) fn out_of_memory(action: impl fmt::Display) -> Self {
        Self::os(action, rustix::io::Errno::NOMEM)
    }

    /// As [`Error::os`], with the cause taken from `errno`.
    #[cold]
    pub(crate) fn last_os(action: impl fmt::Display) -> Self {
        Self::os(action, io::Error::last_os_error())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl std::error::Error for Error {}

/// The [`Error`] stays inside, for [`io::Error::downcast`].
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::InvalidInput => io::ErrorKind::InvalidInput,
            ErrorKind::Unsupported => io::ErrorKind::Unsupported,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::PeerFailed => io::ErrorKind::ConnectionReset,
            ErrorKind::PeerClosed => io::ErrorKind::BrokenPipe,
            ErrorKind::Rejected => io::ErrorKind::ConnectionRefused,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

// Nothing in an error ever changes, so unwinding cannot leave one half-made.
impl std::panic::UnwindSafe for Error {}
impl std::panic::RefUnwindSafe for Error {}
