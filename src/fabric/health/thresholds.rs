//! When a count is bad.

use std::{path::Path, str::FromStr};

use super::{Counter, counter::Counts};
use crate::{
    Error, Result,
    fabric::files::{Limit, Lines},
    units::{Quoted, parse_unsigned},
};

const LIMIT: Limit = Limit { of: "thresholds", mebibytes: 16, lines: 10_000 };

/// The count at which each [`Counter`] is bad. Reaching it is enough, and 0 turns the check off.
///
/// The defaults, those rules and the file format are ibcheckerrors'. A file has `Name=value` lines
/// and `#` comments, and a counter that it leaves out keeps its default.
///
/// ```
/// use eagerlink::fabric::{Counter, Thresholds};
///
/// let thresholds: Thresholds = "SymbolErrorCounter=1 # any at all\nVL15Dropped=0".parse()?;
/// assert_eq!(thresholds.get(Counter::SymbolErrorCounter), Some(1));
/// assert_eq!(thresholds.get(Counter::VL15Dropped), None);
/// assert_eq!(thresholds.get(Counter::PortXmitDiscards), Some(100));
/// # Ok::<(), eagerlink::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Thresholds(Counts);

impl Thresholds {
    /// Reads a threshold file.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), with the line, for an unknown counter or
    /// a bad value.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        Self::from_lines(Lines::open(path.as_ref(), LIMIT)?)
    }

    /// The threshold of `counter`, unless it is not checked.
    pub fn get(&self, counter: Counter) -> Option<u64> {
        Some(self.0[counter as usize]).filter(|&threshold| threshold > 0)
    }

    /// Changes one threshold.
    #[must_use]
    pub fn with_threshold(mut self, counter: Counter, threshold: u64) -> Self {
        self.0[counter as usize] = threshold;
        self
    }

    fn from_lines(mut lines: Lines<'_>) -> Result<Self> {
        let mut thresholds = Self::default();
        while lines.advance()? {
            let setting = lines.text().split('#').next().unwrap_or_default();
            let (name, value) =
                setting.split_once('=').ok_or_else(|| lines.expected("Name=value"))?;
            let counter = name.trim().parse().map_err(|cause| lines.error(cause))?;
            // ibcheckerrors ran the file as a shell script, so a value may be quoted.
            let threshold =
                parse_unsigned(value.trim().trim_matches(['"', '\''])).ok_or_else(|| {
                    lines.error(format_args!(
                        "{counter} needs a whole number, not {}",
                        Quoted(value)
                    ))
                })?;
            thresholds = thresholds.with_threshold(counter, threshold);
        }
        Ok(thresholds)
    }
}

impl Default for Thresholds {
    fn default() -> Self {
        Self(Counter::default_thresholds())
    }
}

impl FromStr for Thresholds {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::from_lines(Lines::from_text(text, LIMIT))
    }
}
