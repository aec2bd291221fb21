//! libfabric's error numbers.

use std::ffi::c_int;

use eagerlink::{Error, ErrorKind};

use crate::{report, sys::FI_ETRUNC};

pub type Result<T = ()> = std::result::Result<T, Errno>;

/// Positive, as in an error entry. Calls return it negated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub c_int);

impl Errno {
    pub const AGAIN: Self = Self(libc::EAGAIN);
    pub const BUSY: Self = Self(libc::EBUSY);
    pub const INVALID: Self = Self(libc::EINVAL);
    pub const NO_SUCH_CALL: Self = Self(libc::ENOSYS);

    /// The number for `error`. A number alone tells an MPI user nothing, so unless the program
    /// itself caused the error, its text goes to standard error.
    #[cold]
    pub fn reporting(error: &Error) -> Self {
        let number = match error.kind() {
            ErrorKind::Truncated => return Self(FI_ETRUNC),
            ErrorKind::Cancelled => return Self(libc::ECANCELED),
            ErrorKind::InvalidInput => libc::EINVAL,
            ErrorKind::Unavailable => libc::ENODEV,
            ErrorKind::Unsupported => libc::EOPNOTSUPP,
            ErrorKind::Exhausted => libc::ENOMEM,
            ErrorKind::TimedOut => libc::ETIMEDOUT,
            ErrorKind::PeerFailed => libc::EHOSTUNREACH,
            ErrorKind::PeerClosed => libc::ECONNRESET,
            ErrorKind::Rejected => libc::ECONNREFUSED,
            _ => libc::EIO,
        };
        report::once(error);
        Self(number)
    }
}

impl From<Error> for Errno {
    fn from(error: Error) -> Self {
        Self::reporting(&error)
    }
}

#[inline]
pub fn require(condition: bool, otherwise: Errno) -> Result {
    if condition { Ok(()) } else { Err(otherwise) }
}
