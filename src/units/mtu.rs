//! The five packet sizes of InfiniBand.

use std::{fmt, str::FromStr};

use super::{not_allowed, parse_size};
use crate::{Error, Result};

/// The largest payload of one packet: 256, 512, 1024, 2048 or 4096 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Mtu(u16);

impl Mtu {
    /// 256 bytes.
    pub const MIN: Self = Self(256);
    /// 4096 bytes.
    pub const MAX: Self = Self(4096);

    /// The MTU of exactly `bytes`.
    pub fn new(bytes: u32) -> Result<Self> {
        match bytes {
            256 | 512 | 1024 | 2048 | 4096 => Ok(Self(bytes as u16)),
            _ => Err(Self::refuse(bytes)),
        }
    }

    /// The size in bytes.
    pub const fn bytes(self) -> u32 {
        self.0 as u32
    }

    /// The `ibv_mtu` code, 1 to 5.
    pub(crate) const fn code(self) -> u32 {
        self.0.ilog2() - 7
    }

    /// The MTU with this `ibv_mtu` code.
    pub(crate) const fn from_code(code: u32) -> Option<Self> {
        match code {
            1..=5 => Some(Self(128 << code)),
            _ => None,
        }
    }

    pub(crate) const ALLOWED: &str = "256, 512, 1024, 2048 or 4096";

    fn refuse(value: impl ToString) -> Error {
        not_allowed(value, "mtu", Self::ALLOWED)
    }
}

impl FromStr for Mtu {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bytes = parse_size(text).ok().and_then(|size| size.try_into().ok());
        Self::new(bytes.ok_or_else(|| Self::refuse(text))?)
    }
}

impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::Mtu;

    #[test]
    fn codes_are_those_of_ibv_mtu() {
        for (code, bytes) in (1..).zip([256, 512, 1024, 2048, 4096]) {
            assert_eq!(Mtu::new(bytes).unwrap().code(), code);
            assert_eq!(Mtu::from_code(code).unwrap().bytes(), bytes);
        }
        assert_eq!([0, 6].map(Mtu::from_code), [None, None]);
    }
}
