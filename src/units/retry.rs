//! How often a reliable connection retransmits before it gives up.

use std::{fmt, str::FromStr, time::Duration};

use super::{AckTimeout, RnrTimer, not_allowed, parse_unsigned};
use crate::{Error, Result};

/// Both counts are 3-bit fields.
const MAX_COUNT: u8 = 7;

/// Retransmissions after an ACK timeout or a sequence error, 0 to 7.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RetryCount(u8);

impl RetryCount {
    /// A count from 0 to 7.
    pub fn new(count: u8) -> Result<Self> {
        if count > MAX_COUNT {
            return Err(Self::refuse(count));
        }
        Ok(Self(count))
    }

    /// The count.
    pub const fn get(self) -> u8 {
        self.0
    }

    pub(crate) const ALLOWED: &str = "0 to 7";

    fn refuse(value: impl ToString) -> Error {
        not_allowed(value, "retry_cnt", Self::ALLOWED)
    }
}

/// Seven retransmissions.
impl Default for RetryCount {
    fn default() -> Self {
        Self(MAX_COUNT)
    }
}

impl FromStr for RetryCount {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::new(parse_count(text).ok_or_else(|| Self::refuse(text))?)
    }
}

impl fmt::Display for RetryCount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Retransmissions when the peer has no receive posted, 0 to 7, where 7 is without end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RnrRetry(u8);

impl RnrRetry {
    /// Retransmit until the peer posts a receive. This is the default.
    pub const INFINITE: Self = Self(MAX_COUNT);

    /// A count from 0 to 7.
    pub fn new(count: u8) -> Result<Self> {
        if count > MAX_COUNT {
            return Err(Self::refuse(count));
        }
        Ok(Self(count))
    }

    /// The count as the device takes it.
    pub const fn get(self) -> u8 {
        self.0
    }

    pub(crate) const ALLOWED: &str = "0 to 7, where 7 (or infinite) is without end";

    fn refuse(value: impl ToString) -> Error {
        not_allowed(value, "rnr_retry", Self::ALLOWED)
    }
}

impl Default for RnrRetry {
    fn default() -> Self {
        Self::INFINITE
    }
}

impl FromStr for RnrRetry {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.trim().eq_ignore_ascii_case("infinite") {
            return Ok(Self::INFINITE);
        }
        Self::new(parse_count(text).ok_or_else(|| Self::refuse(text))?)
    }
}

impl fmt::Display for RnrRetry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::INFINITE => f.pad("infinite"),
            Self(count) => count.fmt(f),
        }
    }
}

fn parse_count(text: &str) -> Option<u8> {
    parse_unsigned(text)?.try_into().ok()
}

/// The four retransmission settings of a reliable connection.
///
/// ```
/// use eagerlink::units::{Retry, RetryCount};
///
/// let retry = Retry::default()
///     .with_retry_cnt(RetryCount::new(3)?)
///     .with_ack_timeout("67ms".parse()?);
/// assert_eq!(retry.time_to_failure().unwrap().as_millis(), 268);
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Retry {
    /// Retransmissions after an ACK timeout or a sequence error.
    pub retry_cnt: RetryCount,
    /// Retransmissions when the peer has no receive posted.
    pub rnr_retry: RnrRetry,
    /// How long this end waits for an acknowledgement.
    pub ack_timeout: AckTimeout,
    /// How long this end tells the peer to wait when it has no receive posted.
    pub min_rnr_timer: RnrTimer,
}

impl Retry {
    /// These settings with another `retry_cnt`.
    #[must_use]
    pub const fn with_retry_cnt(self, retry_cnt: RetryCount) -> Self {
        Self { retry_cnt, ..self }
    }

    /// These settings with another `rnr_retry`.
    #[must_use]
    pub const fn with_rnr_retry(self, rnr_retry: RnrRetry) -> Self {
        Self { rnr_retry, ..self }
    }

    /// These settings with another `ack_timeout`.
    #[must_use]
    pub const fn with_ack_timeout(self, ack_timeout: AckTimeout) -> Self {
        Self { ack_timeout, ..self }
    }

    /// These settings with another `min_rnr_timer`.
    #[must_use]
    pub const fn with_min_rnr_timer(self, min_rnr_timer: RnrTimer) -> Self {
        Self { min_rnr_timer, ..self }
    }

    /// The nominal time until a send to a silent peer fails, (`retry_cnt` + 1) × `ack_timeout`;
    /// `None` is never. Soft-RoCE also takes a `retry_cnt` of 7 for never.
    pub fn time_to_failure(&self) -> Option<Duration> {
        Some(self.ack_timeout.duration()? * (u32::from(self.retry_cnt.get()) + 1))
    }
}

impl fmt::Display for Retry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "retry_cnt {}, rnr_retry {}, ack_timeout {}, min_rnr_timer {}",
            self.retry_cnt,
            self.rnr_retry,
            self.ack_timeout.describe(),
            self.min_rnr_timer.describe()
        )
    }
}
