//! The kinds of value that a key can take.

use std::{collections::BTreeSet, fmt, time::Duration};

use super::HostArch;
use crate::units::{
    AckTimeout, Mtu, RetryCount, RnrRetry, RnrTimer, parse_duration, parse_size, parse_unsigned,
};

pub(super) trait Value: Sized {
    /// Completes "use ...", in an error or on the reference page.
    fn allowed() -> String;

    /// Parses text that is trimmed and in lower case.
    fn parse(text: &str) -> Option<Self>;

    /// The value as a number, if it is one.
    fn number(&self) -> Option<u64> {
        None
    }

    /// The value for people.
    fn show(&self) -> String;
}

impl Value for bool {
    fn allowed() -> String {
        "1, true, yes or on; 0, false, no or off".into()
    }

    fn parse(text: &str) -> Option<Self> {
        match text {
            "1" | "true" | "yes" | "on" => Some(true),
            "0" | "false" | "no" | "off" => Some(false),
            _ => None,
        }
    }

    fn number(&self) -> Option<u64> {
        Some(u64::from(*self))
    }

    fn show(&self) -> String {
        u8::from(*self).to_string()
    }
}

macro_rules! retry_values {
    ($($unit:ty: $show:ident),*) => {$(
        impl Value for $unit {
            fn allowed() -> String {
                Self::ALLOWED.into()
            }

            fn parse(text: &str) -> Option<Self> {
                text.parse().ok()
            }

            fn number(&self) -> Option<u64> {
                Some(self.get().into())
            }

            fn show(&self) -> String {
                self.$show()
            }
        }
    )*};
}

retry_values!(RetryCount: to_string, RnrRetry: to_string, AckTimeout: describe, RnrTimer: describe);

/// How it is known that the last byte of a write lands last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Placement {
    Query,
    Guaranteed,
    Never,
}

impl Value for Placement {
    fn allowed() -> String {
        "query, guaranteed or never".into()
    }

    fn parse(text: &str) -> Option<Self> {
        [Self::Query, Self::Guaranteed, Self::Never]
            .into_iter()
            .find(|placement| placement.show() == text)
    }

    fn show(&self) -> String {
        match self {
            Self::Query => "query",
            Self::Guaranteed => "guaranteed",
            Self::Never => "never",
        }
        .into()
    }
}

/// A switch that can be turned off, but not forced on.
#[derive(Clone, Copy, Debug)]
pub(super) struct Auto(pub bool);

impl Value for Auto {
    fn allowed() -> String {
        "auto or off".into()
    }

    fn parse(text: &str) -> Option<Self> {
        let is_auto = text == "auto";
        (is_auto || bool::parse(text) == Some(false)).then_some(Self(is_auto))
    }

    fn show(&self) -> String {
        if self.0 { "auto" } else { "off" }.into()
    }
}

impl Value for BTreeSet<HostArch> {
    fn allowed() -> String {
        format!("a comma-separated list from {}", HostArch::known())
    }

    fn parse(text: &str) -> Option<Self> {
        let names = text.strip_suffix(',').unwrap_or(text).split(',');
        names.map(|name| name.parse().ok()).collect()
    }

    fn show(&self) -> String {
        let names: Vec<_> = self.iter().map(HostArch::to_string).collect();
        names.join(",")
    }
}

/// A cap on the port's MTU, or none.
impl Value for Option<Mtu> {
    fn allowed() -> String {
        format!("{}, or port for no cap", Mtu::ALLOWED)
    }

    fn parse(text: &str) -> Option<Self> {
        match text {
            "port" => Some(None),
            _ => text.parse().ok().map(Some),
        }
    }

    fn number(&self) -> Option<u64> {
        self.map(|mtu| mtu.bytes().into())
    }

    fn show(&self) -> String {
        self.map_or("port".into(), |mtu| mtu.to_string())
    }
}

/// A cap on inline data, or none.
#[derive(Clone, Copy, Debug)]
pub(super) struct InlineCap(pub Option<u32>);

impl Value for InlineCap {
    fn allowed() -> String {
        "a size up to 1M, or -1 for all that a probe finds".into()
    }

    fn parse(text: &str) -> Option<Self> {
        match (text, parse_size(text)) {
            ("-1", _) => Some(Self(None)),
            (_, Ok(bytes @ ..=0x10_0000)) => Some(Self(Some(bytes as u32))),
            _ => None,
        }
    }

    fn number(&self) -> Option<u64> {
        self.0.map(u64::from)
    }

    fn show(&self) -> String {
        self.0.map_or("-1".into(), |bytes| bytes.to_string())
    }
}

/// A number from 0 to `MAX`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Count<const MAX: usize>(pub usize);

impl<const MAX: usize> Value for Count<MAX> {
    fn allowed() -> String {
        format!("0 to {MAX}")
    }

    fn parse(text: &str) -> Option<Self> {
        let count = parse_unsigned(text)?.try_into().ok()?;
        (count <= MAX).then_some(Self(count))
    }

    fn number(&self) -> Option<u64> {
        Some(self.0 as u64)
    }

    fn show(&self) -> String {
        self.0.to_string()
    }
}

/// The value of a P_Key.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pkey(pub u16);

impl Value for Pkey {
    fn allowed() -> String {
        "a P_Key from 0x0001 to 0xffff other than 0x8000".into()
    }

    fn parse(text: &str) -> Option<Self> {
        parse_unsigned(text)?.try_into().ok().filter(|key| key & 0x7fff != 0).map(Self)
    }

    fn number(&self) -> Option<u64> {
        Some(self.0.into())
    }

    fn show(&self) -> String {
        format!("{:#06x}", self.0)
    }
}

/// The slots of a ring.
#[derive(Clone, Copy, Debug)]
pub(super) struct Slots(pub usize);

impl Value for Slots {
    fn allowed() -> String {
        "8, 16, 32, 64 or 128".into()
    }

    fn parse(text: &str) -> Option<Self> {
        let Count::<128>(slots) = Count::parse(text)?;
        (slots >= 8 && slots.is_power_of_two()).then_some(Self(slots))
    }

    fn number(&self) -> Option<u64> {
        Some(self.0 as u64)
    }

    fn show(&self) -> String {
        self.0.to_string()
    }
}

/// A number of bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Size(pub usize);

impl Value for Size {
    fn allowed() -> String {
        "a size such as 4096, 256K or 64M".into()
    }

    fn parse(text: &str) -> Option<Self> {
        parse_size(text).ok()?.try_into().ok().map(Self)
    }

    fn number(&self) -> Option<u64> {
        Some(self.0 as u64)
    }

    fn show(&self) -> String {
        [(30, 'G'), (20, 'M'), (10, 'K')]
            .into_iter()
            .find(|&(shift, _)| self.0 != 0 && self.0.trailing_zeros() >= shift)
            .map_or(self.0.to_string(), |(shift, unit)| format!("{}{unit}", self.0 >> shift))
    }
}

/// A value for whose absence there is a word.
pub(super) trait Optional: Value {
    const NONE: &str;
}

impl Optional for Size {
    const NONE: &str = "never";
}

impl Optional for Pkey {
    const NONE: &str = "auto";
}

impl<const MAX: usize> Optional for Count<MAX> {
    const NONE: &str = "auto";
}

impl<T: Optional> Value for Option<T> {
    fn allowed() -> String {
        format!("{}, or {}", T::allowed(), T::NONE)
    }

    fn parse(text: &str) -> Option<Self> {
        if text == T::NONE { Some(None) } else { T::parse(text).map(Some) }
    }

    fn number(&self) -> Option<u64> {
        self.as_ref()?.number()
    }

    fn show(&self) -> String {
        self.as_ref().map_or(T::NONE.into(), T::show)
    }
}

/// A wait of at least `MIN_MILLIS`. The upper bound keeps deadlines from overflowing a clock.
#[derive(Clone, Copy, Debug)]
pub(super) struct Wait<const MIN_MILLIS: u64>(pub Duration);

const LONGEST_WAIT: Duration = Duration::from_secs(1_000_000);

impl<const MIN_MILLIS: u64> Value for Wait<MIN_MILLIS> {
    fn allowed() -> String {
        format!("a duration from {MIN_MILLIS}ms to {LONGEST_WAIT:?}")
    }

    fn parse(text: &str) -> Option<Self> {
        let wait = parse_duration(text).ok()?;
        let allowed = Duration::from_millis(MIN_MILLIS)..=LONGEST_WAIT;
        allowed.contains(&wait).then_some(Self(wait))
    }

    fn number(&self) -> Option<u64> {
        self.0.as_nanos().try_into().ok()
    }

    fn show(&self) -> String {
        format!("{:?}", self.0)
    }
}

/// A value, and where it came from.
#[derive(Clone)]
pub(super) struct Sourced<T> {
    pub value: T,
    pub source: super::Source,
}

impl<T: Value> fmt::Debug for Sourced<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.value.show(), self.source)
    }
}
