//! What a saved listing has besides its data: the tools' messages, and a terminal's doings.

use std::collections::BTreeMap;

use super::scan::{Scan, after, ends_with, find, starts_with};

/// More distinct failures than this are not told apart.
const MAX_COMPLAINTS: usize = 100_000;

/// What a tool says that it could not read.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Complaint {
    /// An attribute, with its modifier, of the node at the end of a directed route.
    Route {
        ports: Vec<u8>,
        attribute: Option<(u16, u32)>,
    },
    Lid(u16),
    /// A block of a switch's table. `dump_fts` goes on, and prints the block before it in its place.
    Block {
        switch: u64,
        block: u16,
    },
    /// The tool gave up.
    Fatal,
}

/// The messages of one file.
#[derive(Default)]
pub(super) struct Messages {
    /// Each with its first line.
    pub complaints: BTreeMap<Complaint, usize>,
    /// The line of the last message, and of the last after which a tool gave up; 0 if none.
    pub last: usize,
    pub last_fatal: usize,
}

impl Messages {
    pub(super) fn note(&mut self, line: usize, message: &str) {
        self.last = line;
        let Some(complaint) = Complaint::parse(message) else { return };
        let is_room = self.complaints.len() < MAX_COMPLAINTS;
        let complaint = if is_room { complaint } else { Complaint::Fatal };
        if complaint == Complaint::Fatal {
            self.last_fatal = line;
        }
        self.complaints.entry(complaint).or_insert(line);
    }
}

impl Complaint {
    fn parse(message: &str) -> Option<Self> {
        if starts_with(message, "SubnGet(") {
            let block = || {
                let switch = after(message, "Node GUID ")?.hex()?;
                Some(Self::Block { switch, block: after(message, " AM 0x")?.hex()? })
            };
            return block().or(Some(Self::Fatal));
        }
        if find(message, "iberror:").is_some() || starts_with(message, "ibpanic:") {
            return Some(Self::Fatal);
        }
        if let Some(mut route) = after(message, "DR path ") {
            route.until("dlid").and_then(|_| route.until(";"));
            return Self::route(route).or(Some(Self::Fatal));
        }
        // A message that names no node, such as a timeout, comes with one that does.
        after(message, "(Lid ")?.number().map(Self::Lid)
    }

    fn route(mut scan: Scan<'_>) -> Option<Self> {
        let mut ports = Vec::new();
        scan.decimal::<u8>()?;
        while scan.literal(",").is_some() && ports.len() < 64 {
            ports.push(scan.decimal()?);
        }
        let mut attribute = || {
            scan.literal("Attr")?;
            let (id, (), modifier) = (scan.hex()?, scan.literal(":")?, scan.number()?);
            Some((id, modifier))
        };
        Some(Self::Route { ports, attribute: attribute() })
    }
}

/// Where a message on standard error starts. Buffered output breaks off anywhere for one, and
/// goes on in the next line.
pub(super) fn interruption(line: &str) -> Option<usize> {
    let is_followed = |mark: &str, by: fn(Scan<'_>) -> Option<()>| {
        find(line, mark).filter(|start| by(Scan(&line[start + mark.len()..])).is_some())
    };
    is_followed("ibwarn: [", |mut rest| rest.decimal::<u32>().and_then(|_| rest.literal("]")))
        .or_else(|| is_followed("SubnGet(", |mut rest| rest.until("; MAD status 0x").map(drop)))
}

/// Whether a whole line is a tool's message.
pub(super) fn is_message(text: &str) -> bool {
    const OPENINGS: [&str; 9] =
        ["ibwarn:", "ibpanic:", "iberror:", "warn", "*** warning", "-w-", "-i-", "-e-", "dr path "];
    if starts_with(text, "0x") {
        return false;
    }
    let mut words = text.split_whitespace();
    // libibnetdisc starts its messages with a place in its source, as in `src/query_smp.c:197;`.
    let names_source = words.next().is_some_and(|word| find(word, ".c:").is_some());
    let is_error = words.next().is_some_and(|word| word.eq_ignore_ascii_case("iberror:"));
    names_source || is_error || OPENINGS.iter().any(|opening| starts_with(text, opening))
}

/// Whether a line is one that a pager or `script` adds.
pub(super) fn is_terminals(text: &str) -> bool {
    let is_pager = starts_with(text, "lines ") && Scan(&text[6..]).decimal::<u64>().is_some();
    is_pager || ["--more--", "script done on ", "$ "].iter().any(|start| starts_with(text, start))
}

/// Whether a line that is no data could be a shell's prompt, with or without a command.
pub(super) fn is_prompt(text: &str) -> bool {
    let ends_prompt =
        |&(at, _): &(usize, &str)| text[at + 1..].chars().next().is_none_or(char::is_whitespace);
    text.match_indices(['#', '$', '>', '%']).find(ends_prompt).is_some_and(|(at, _)| {
        !text[..at].contains(['"', '\'', '=', '{']) && !ends_with(&text[..at], "-")
    })
}

/// `text` as a terminal shows it, without colours, titles and what was rubbed out, and with plain
/// spaces for the no-break ones of a web page or a mail.
pub(super) fn unformatted(text: &str) -> String {
    let (mut plain, mut chars) = (String::new(), text.chars());
    while let Some(c) = chars.next() {
        let rest = chars.as_str();
        let skip = match c {
            '\x1b' if rest.starts_with('[') => {
                let end = rest[1..].trim_start_matches(|c| matches!(c, '0'..='?'));
                end.strip_prefix(|c: char| c.is_ascii_alphabetic())
            }
            '\x1b' if rest.starts_with(']') => rest.split_once('\x07').map(|(_, rest)| rest),
            '\x08' => plain.pop().map(|_| rest).or(Some(rest)),
            _ => None,
        };
        match skip {
            Some(rest) => chars = rest.chars(),
            // Joining files with `cat` leaves byte-order marks after the first line too.
            None if c == '\u{feff}' => {}
            None => plain.push(if c == '\u{a0}' { ' ' } else { c }),
        }
    }
    plain
}
