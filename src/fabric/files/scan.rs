//! Takes the fields off the front of a line.

use crate::fabric::{Rate, model::MAX_PORTS, rate::Speed};

/// What is left of a line. Each method skips blanks first.
#[derive(Clone, Copy)]
pub(super) struct Scan<'a>(pub &'a str);

impl<'a> Scan<'a> {
    pub(super) fn rest(&self) -> &'a str {
        self.0.trim_ascii_start()
    }

    /// Takes `text`, or nothing.
    pub(super) fn literal(&mut self, text: &str) -> Option<()> {
        self.0 = self.rest().strip_prefix(text)?;
        Some(())
    }

    pub(super) fn word(&mut self) -> Option<&'a str> {
        self.run(|byte| !byte.is_ascii_whitespace())
    }

    pub(super) fn decimal<T: TryFrom<u64>>(&mut self) -> Option<T> {
        self.run(|byte| byte.is_ascii_digit())?.parse::<u64>().ok()?.try_into().ok()
    }

    /// Hex digits, with or without `0x`.
    pub(super) fn hex<T: TryFrom<u64>>(&mut self) -> Option<T> {
        self.literal("0x");
        u64::from_str_radix(self.run(|byte| byte.is_ascii_hexdigit())?, 16).ok()?.try_into().ok()
    }

    /// Hex after `0x`, and otherwise decimal.
    pub(super) fn number<T: TryFrom<u64>>(&mut self) -> Option<T> {
        if self.rest().starts_with("0x") { self.hex() } else { self.decimal() }
    }

    /// The text before `end`. Both are taken.
    pub(super) fn until(&mut self, end: &str) -> Option<&'a str> {
        let (before, after) = self.0.split_once(end)?;
        self.0 = after;
        Some(before)
    }

    pub(super) fn quoted(&mut self) -> Option<&'a str> {
        self.literal("\"")?;
        self.until("\"")
    }

    fn run(&mut self, accept: impl Fn(u8) -> bool) -> Option<&'a str> {
        let rest = self.rest();
        let (run, after) = rest.split_at(rest.bytes().take_while(|&byte| accept(byte)).count());
        self.0 = after;
        Some(run).filter(|run| !run.is_empty())
    }
}

pub(super) fn physical_port(number: u8) -> Option<u8> {
    (1..=MAX_PORTS).contains(&number).then_some(number)
}

/// A rate, where the tools print question marks for what they do not know. The outer `None` means
/// that the fields are garbled.
pub(super) fn rate(width: &str, speed: &str) -> Option<Option<Rate>> {
    let is_unknown = |field: &str| field.starts_with("??");
    let speed = if is_unknown(speed) { None } else { Some(Speed::parse(speed)?) };
    if is_unknown(width) { Some(None) } else { Rate::from_width(width, speed).map(Some) }
}
