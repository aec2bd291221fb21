//! Takes the fields off the front of a line. Letter case makes no difference.

use crate::fabric::{Rate, model::MAX_PORTS, rate::Speed};

/// What is left of a line. Each method skips blanks first.
#[derive(Clone, Copy)]
pub(in crate::fabric) struct Scan<'a>(pub &'a str);

impl<'a> Scan<'a> {
    pub(in crate::fabric) fn rest(&self) -> &'a str {
        self.0.trim_ascii_start()
    }

    /// Takes `text`, or nothing.
    pub(in crate::fabric) fn literal(&mut self, text: &str) -> Option<()> {
        let (head, rest) = self.rest().split_at_checked(text.len())?;
        head.eq_ignore_ascii_case(text).then(|| self.0 = rest)
    }

    /// Takes the first of `choices` that is there, and gives what it stands for.
    pub(super) fn one_of<T: Copy>(&mut self, choices: &[(&str, T)]) -> Option<T> {
        choices.iter().find_map(|&(text, meaning)| self.literal(text).map(|()| meaning))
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
        if starts_with(self.0, "0x") { self.hex() } else { self.decimal() }
    }

    /// The text before `end`. Both are taken.
    pub(super) fn until(&mut self, end: &str) -> Option<&'a str> {
        let (before, after) = self.0.split_at(find(self.0, end)?);
        self.0 = &after[end.len()..];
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

/// Where `part`, which is ASCII and not empty, starts.
pub(in crate::fabric) fn find(text: &str, part: &str) -> Option<usize> {
    let (text, part) = (text.as_bytes(), part.as_bytes());
    let (lower, upper) = (part[0].to_ascii_lowercase(), part[0].to_ascii_uppercase());
    memchr::memchr2_iter(lower, upper, text)
        .find(|&at| text[at..].get(..part.len()).is_some_and(|it| it.eq_ignore_ascii_case(part)))
}

/// What follows the first `mark`.
pub(super) fn after<'a>(text: &'a str, mark: &str) -> Option<Scan<'a>> {
    let mut scan = Scan(text);
    scan.until(mark).map(|_| scan)
}

pub(super) fn starts_with(text: &str, start: &str) -> bool {
    Scan(text).literal(start).is_some()
}

pub(super) fn ends_with(text: &str, end: &str) -> bool {
    let tail = text.len().checked_sub(end.len()).and_then(|start| text.get(start..));
    tail.is_some_and(|tail| tail.eq_ignore_ascii_case(end))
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
