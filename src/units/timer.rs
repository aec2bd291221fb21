//! The two timers of a reliable connection, as the 5-bit codes that a device takes.

use std::{fmt, str::FromStr, time::Duration};

use super::{Rounded, not_allowed, parse_duration, parse_unsigned};
use crate::{Error, Result};

const MAX_CODE: u8 = 31;

/// How long a sender waits for an acknowledgement: 4.096 µs × 2^code, where code 0 is for ever.
///
/// ```
/// use eagerlink::units::AckTimeout;
///
/// assert_eq!("67ms".parse::<AckTimeout>()?.get(), 14);
/// assert_eq!(AckTimeout::NEVER.duration(), None);
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AckTimeout(u8);

impl AckTimeout {
    /// Never time out.
    pub const NEVER: Self = Self(0);

    /// The timeout with this code, 0 to 31.
    pub fn new(code: u8) -> Result<Self> {
        if code > MAX_CODE {
            return Err(Self::refuse(code));
        }
        Ok(Self(code))
    }

    /// The shortest timeout of at least `duration`. It fails past the longest, about 2.4 hours.
    pub fn from_duration(duration: Duration) -> Result<Self> {
        (1..=MAX_CODE)
            .map(Self)
            .find(|timeout| timeout.duration() >= Some(duration))
            .ok_or_else(|| Self::refuse(format_args!("{duration:?}")))
    }

    /// The code.
    pub const fn get(self) -> u8 {
        self.0
    }

    /// The time that the code stands for; `None` is never.
    pub const fn duration(self) -> Option<Duration> {
        match self.0 {
            0 => None,
            code => Some(Duration::from_nanos(4096 << code)),
        }
    }

    /// The code and what it stands for.
    pub(crate) fn describe(self) -> String {
        match self.duration() {
            Some(wait) => format!("{self} ({})", Rounded(wait)),
            None => format!("{self} (never)"),
        }
    }

    pub(crate) const ALLOWED: &str =
        "0 to 31 (4.096 us x 2^n; 0 is never), or a duration up to 8796s such as 67ms";

    fn refuse(value: impl ToString) -> Error {
        not_allowed(value, "ack_timeout", Self::ALLOWED)
    }
}

/// Code 18, or 1.07 s.
impl Default for AckTimeout {
    fn default() -> Self {
        Self(18)
    }
}

impl FromStr for AckTimeout {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.trim().eq_ignore_ascii_case("never") {
            return Ok(Self::NEVER);
        }
        code_or_duration(text, Self::new, Self::from_duration).ok_or_else(|| Self::refuse(text))
    }
}

impl fmt::Display for AckTimeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// How long a receiver with no receive posted tells the sender to wait. Codes 1 to 31 rise from
/// 0.01 ms to 491.52 ms, and code 0 is the longest, 655.36 ms.
///
/// ```
/// use eagerlink::units::RnrTimer;
///
/// assert_eq!("1ms".parse::<RnrTimer>()?.duration().as_micros(), 1280);
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RnrTimer(u8);

impl RnrTimer {
    /// The timer with this code, 0 to 31.
    pub fn new(code: u8) -> Result<Self> {
        if code > MAX_CODE {
            return Err(Self::refuse(code));
        }
        Ok(Self(code))
    }

    /// The shortest timer of at least `duration`. It fails past the longest, 655.36 ms.
    pub fn from_duration(duration: Duration) -> Result<Self> {
        (1..=MAX_CODE)
            .chain([0])
            .map(Self)
            .find(|timer| timer.duration() >= duration)
            .ok_or_else(|| Self::refuse(format_args!("{duration:?}")))
    }

    /// The code.
    pub const fn get(self) -> u8 {
        self.0
    }

    /// The time that the code stands for.
    pub const fn duration(self) -> Duration {
        // From code 2 on, the time doubles every second code: 20, 30, 40, 60, 80, 120 µs...
        Duration::from_micros(match self.0 {
            0 => 655_360,
            1 => 10,
            code if code % 2 == 0 => 10 << (code / 2),
            code => 15 << (code / 2),
        })
    }

    /// The code and what it stands for.
    pub(crate) fn describe(self) -> String {
        format!("{self} ({})", Rounded(self.duration()))
    }

    pub(crate) const ALLOWED: &str =
        "a code from 0 to 31 (0 is 655 ms), or a duration up to 655.36ms such as 1ms";

    fn refuse(value: impl ToString) -> Error {
        not_allowed(value, "min_rnr_timer", Self::ALLOWED)
    }
}

/// Code 12, or 0.64 ms.
impl Default for RnrTimer {
    fn default() -> Self {
        Self(12)
    }
}

impl FromStr for RnrTimer {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        code_or_duration(text, Self::new, Self::from_duration).ok_or_else(|| Self::refuse(text))
    }
}

impl fmt::Display for RnrTimer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A bare number is a code; one with a unit is a duration.
fn code_or_duration<T>(
    text: &str,
    from_code: fn(u8) -> Result<T>,
    from_duration: fn(Duration) -> Result<T>,
) -> Option<T> {
    match parse_unsigned(text) {
        Some(code) => from_code(code.try_into().ok()?).ok(),
        None => parse_duration(text).and_then(from_duration).ok(),
    }
}
