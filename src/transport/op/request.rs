//! How callers name operations and hear of their ends.

use crate::{
    Result,
    transport::{memory::Buffer, wire::Status},
};

/// A non-blocking send or receive. It goes stale once its [`Completion`] has been taken.
///
/// It is only a name: the endpoint holds the buffer, and keeps the completion until it is taken.
///
/// ```
/// # use eagerlink::{Config, Endpoint, ErrorKind, Match};
/// # let mut endpoint = Endpoint::open(Config::default().device("shm"))?;
/// let request = endpoint.start_recv(Match::any(), vec![0; 64]);
/// assert!(endpoint.test(request)?.is_none());
///
/// assert!(endpoint.cancel(request));
/// let completion = endpoint.wait(request, None)?;
/// assert_eq!(completion.result.unwrap_err().kind(), ErrorKind::Cancelled);
/// assert_eq!(completion.buffer.unwrap().len(), 64);
/// assert!(endpoint.test(request).is_err());
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Request(pub(in crate::transport) u64);

impl Request {
    /// A small number for indexing tables, unique among an endpoint's live requests.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as u32 as usize
    }

    /// The request as a number, to carry it through C.
    #[inline]
    pub fn to_bits(self) -> u64 {
        self.0
    }

    /// The request that gave these bits. An endpoint refuses one that is not live.
    #[inline]
    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }
}

/// A message that a matched probe took out of matching, so that only its holder can receive it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use = "a claimed message is kept until it is received"]
pub struct Claim(pub(in crate::transport) u64);

impl Claim {
    /// The claim as a number, to carry it through C.
    #[inline]
    pub fn to_bits(self) -> u64 {
        self.0
    }

    /// The claim that gave these bits. An endpoint refuses one that is not live.
    #[inline]
    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }
}

/// The end of a [`Request`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The request that ended.
    pub request: Request,
    /// The message, or why it did not get through.
    pub result: Result<Status>,
    /// The buffer that the request was started with, also after an error. Raw requests have none.
    pub buffer: Option<Buffer>,
}

impl Completion {
    pub(in crate::transport) fn into_message(self) -> Result<(Status, Vec<u8>)> {
        Ok((self.result?, self.buffer.map(Buffer::into_vec).unwrap_or_default()))
    }
}
