//! Sizes, durations and ids as people write them.

use std::{fmt, time::Duration};

use crate::{Error, Result};

/// Parses a byte count with an optional `K`, `M` or `G` suffix (powers of 1024, in any case).
///
/// ```
/// assert_eq!(eagerlink::units::parse_size("4K")?, 4096);
/// assert_eq!(eagerlink::units::parse_size("1 MiB")?, 1 << 20);
/// # Ok::<(), eagerlink::Error>(())
/// ```
pub fn parse_size(text: &str) -> Result<u64> {
    let size = || {
        if let Some(bytes) = parse_unsigned(text) {
            return Some(bytes);
        }
        let (number, unit) = split_unit(text);
        let shift = match unit.as_str() {
            "b" => 0,
            "k" | "kb" | "kib" => 10,
            "m" | "mb" | "mib" => 20,
            "g" | "gb" | "gib" => 30,
            _ => return None,
        };
        parse_unsigned(number)?.checked_mul(1 << shift)
    };
    let allowed = "a whole number of bytes below 2^64, with K, M or G for powers of 1024";
    size().ok_or_else(|| not_allowed(text, "size", allowed))
}

/// Parses a duration in `ns`, `us`, `ms` or `s`. Only `0` needs no unit, and a fraction of a
/// nanosecond rounds up.
///
/// ```
/// use std::time::Duration;
///
/// assert_eq!(eagerlink::units::parse_duration("1.5ms")?, Duration::from_micros(1500));
/// # Ok::<(), eagerlink::Error>(())
/// ```
pub fn parse_duration(text: &str) -> Result<Duration> {
    let duration = || {
        let (number, unit) = split_unit(text);
        let nanos_per_unit: u128 = match unit.as_str() {
            "" if number == "0" => 0,
            "ns" => 1,
            "us" | "µs" | "μs" => 1_000,
            "ms" => 1_000_000,
            "s" => 1_000_000_000,
            _ => return None,
        };
        // Whole numbers throughout: as a float, 0.64 ms would round up to the next RNR timer.
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
        let scale = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
        let nanos = digits.checked_mul(nanos_per_unit)?.div_ceil(scale);
        Some(Duration::from_nanos(nanos.try_into().ok()?))
    };
    let allowed = "a number with ns, us, ms or s, such as 67ms, below 500 years";
    duration().ok_or_else(|| not_allowed(text, "duration", allowed))
}

/// Parses a 32-bit id, in decimal or in hex after `0x`.
///
/// ```
/// assert_eq!(eagerlink::units::parse_id("0x2c9")?, 713);
/// # Ok::<(), eagerlink::Error>(())
/// ```
pub fn parse_id(text: &str) -> Result<u32> {
    parse_unsigned(text)
        .and_then(|id| id.try_into().ok())
        .ok_or_else(|| not_allowed(text, "id", "0 to 0xffffffff, in decimal or in hex after 0x"))
}

/// Decimal, or hex after `0x`, with no sign.
pub(crate) fn parse_unsigned(text: &str) -> Option<u64> {
    let text = text.trim();
    let (digits, radix) = match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) => (digits, 16),
        None => (text, 10),
    };
    if digits.starts_with('+') {
        return None;
    }
    u64::from_str_radix(digits, radix).ok()
}

/// The leading digits and points, and the rest in lower case.
fn split_unit(text: &str) -> (&str, String) {
    let text = text.trim();
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let number = &text[..text.len() - unit.len()];
    (number, unit.trim_start().to_ascii_lowercase())
}

/// The error for `value`, which is no valid `what`.
#[cold]
pub(crate) fn not_allowed(value: impl ToString, what: &str, allowed: &str) -> Error {
    let value = value.to_string();
    let value = Quoted(&value);
    Error::invalid(format!("{value} is not a valid {what}: use {allowed}"))
}

/// Displays a user's text in quotes, cut short, with control characters escaped.
pub(crate) struct Quoted<'a>(pub &'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const LONGEST: usize = 60;
        match self.0.char_indices().nth(LONGEST) {
            Some((end, _)) => write!(f, "{:?}...", &self.0[..end]),
            None => write!(f, "{:?}", self.0),
        }
    }
}

/// Displays a duration to three significant digits.
pub(crate) struct Rounded(pub Duration);

impl fmt::Display for Rounded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (value, unit) = match self.0.as_secs_f64() {
            seconds if seconds >= 1.0 => (seconds, "s"),
            seconds if seconds >= 1e-3 => (seconds * 1e3, "ms"),
            seconds => (seconds * 1e6, "us"),
        };
        let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
        write!(f, "{value:.decimals$} {unit}")
    }
}
