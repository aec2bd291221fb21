//! The lines of a file that carry data, and errors that name them.

use std::{
    borrow::Cow,
    fmt::Display,
    fs::File,
    io::{BufRead, BufReader, Read},
    path::Path,
};

use super::scan::Scan;
use crate::{Error, Result, units::Quoted};

const MAX_LINE: usize = 8192;
const ESCAPE: u8 = 0x1b;
/// How many lines of prompts or titles may come before the first record.
const MAX_PREAMBLE: usize = 20;

/// Skips blank lines, `#` comments and the warnings that `2>&1` mixes into a tool's output.
pub(in crate::fabric) struct Lines<'a> {
    source: Box<dyn BufRead + 'a>,
    name: Option<String>,
    bytes: Vec<u8>,
    line: String,
    number: usize,
    /// The current line is to be given once more.
    held: bool,
    first_comments: Vec<String>,
}

impl<'a> Lines<'a> {
    pub(in crate::fabric) fn open(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let file = File::open(path)
            .map_err(|cause| Error::invalid(format!("cannot read {name}: {cause}")))?;
        Ok(Self::new(BufReader::with_capacity(1 << 16, file), Some(name)))
    }

    pub(in crate::fabric) fn from_text(text: &'a str) -> Self {
        Self::new(text.as_bytes(), None)
    }

    fn new(source: impl BufRead + 'a, name: Option<String>) -> Self {
        Self {
            source: Box::new(source),
            name,
            bytes: Vec::new(),
            line: String::new(),
            number: 0,
            held: false,
            first_comments: Vec::new(),
        }
    }

    /// Moves to the next line with data, or returns false at the end.
    pub(in crate::fabric) fn advance(&mut self) -> Result<bool> {
        if std::mem::take(&mut self.held) {
            return Ok(true);
        }
        self.line.clear();
        while self.append_line()? {
            // Buffered output breaks off anywhere for a warning, and goes on in the next line.
            if let Some(start) = warning_start(&self.line) {
                self.line.truncate(start);
                continue;
            }
            let text = self.text();
            if text.starts_with('#') {
                if self.first_comments.len() < MAX_PREAMBLE {
                    self.first_comments.push(text.to_owned());
                }
            } else if !text.is_empty() && !is_chatter(text) {
                return Ok(true);
            }
            self.line.clear();
        }
        Ok(!self.text().is_empty())
    }

    /// Offers the coming lines to `take`, unchecked and without their endings, until it declines
    /// one. It is a short cut for the millions of rows of a table; [`Lines::advance`] does the rest.
    pub(super) fn take_raw(&mut self, mut take: impl FnMut(&[u8]) -> bool) {
        let Ok(buffer) = self.source.fill_buf() else { return };
        let (mut rest, mut taken) = (buffer, 0);
        while let Ok(length) = rest.skip_until(b'\n')
            && let [line @ .., b'\n'] = &buffer[taken..taken + length]
            && take(line.trim_ascii_end())
        {
            taken += length;
            self.number += 1;
        }
        self.source.consume(taken);
    }

    fn append_line(&mut self) -> Result<bool> {
        self.bytes.clear();
        let room = (MAX_LINE + 1).saturating_sub(self.line.len()).max(1);
        match self.source.by_ref().take(room as u64).read_until(b'\n', &mut self.bytes) {
            Ok(0) => return Ok(false),
            Ok(_) => self.number += 1,
            Err(cause) => return Err(self.error(format_args!("cannot read it: {cause}"))),
        }
        if self.bytes.contains(&0) {
            return Err(self.error("this is not UTF-8 text; unpack it, or convert it from UTF-16"));
        }
        if self.line.len() + self.bytes.len() > MAX_LINE {
            return Err(self.error(format_args!("the line is longer than {MAX_LINE} bytes")));
        }
        if self.bytes.trim_ascii().contains(&b'\r') {
            return Err(self.error("lines must end with LF or CR LF, not with CR alone"));
        }
        let bytes = self.bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.bytes);
        let text = str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::from);
        match text.is_ascii() && !bytes.contains(&ESCAPE) {
            true => self.line.push_str(&text),
            false => self.line.push_str(&unformatted(&text)),
        }
        Ok(true)
    }

    /// Stops before the first line that `recognise` knows, and returns what it made of it.
    pub(super) fn detect<T>(
        &mut self,
        formats: &str,
        recognise: impl Fn(&str) -> Option<T>,
    ) -> Result<T> {
        let mut first_error = None;
        for _ in 0..=MAX_PREAMBLE {
            if !self.advance()? {
                break;
            }
            if let Some(format) = recognise(self.text()) {
                self.held = true;
                return Ok(format);
            }
            first_error.get_or_insert_with(|| self.expected(formats));
        }
        Err(first_error
            .unwrap_or_else(|| self.error(format_args!("expected {formats}, found no data"))))
    }

    pub(in crate::fabric) fn text(&self) -> &str {
        self.line.trim()
    }

    pub(super) fn number(&self) -> usize {
        self.number
    }

    pub(super) fn first_comments(&self) -> &[String] {
        &self.first_comments
    }

    /// `message`, after the file's name and the number of a line.
    pub(super) fn locate(&self, line: usize, message: impl Display) -> String {
        match &self.name {
            Some(name) => format!("{name}: line {}: {message}", line.max(1)),
            None => format!("line {}: {message}", line.max(1)),
        }
    }

    pub(super) fn error_at(&self, line: usize, message: impl Display) -> Error {
        Error::invalid(self.locate(line, message))
    }

    pub(in crate::fabric) fn error(&self, message: impl Display) -> Error {
        self.error_at(self.number, message)
    }

    pub(in crate::fabric) fn expected(&self, what: impl Display) -> Error {
        let hint = if self.line.ends_with('\n') { "" } else { "; is the file cut short?" };
        self.error(format_args!("expected {what}, found {}{hint}", Quoted(self.text())))
    }
}

/// `text` without the colours that `grep` or a terminal's log adds, and with plain spaces for the
/// no-break ones of a web page or a mail.
fn unformatted(text: &str) -> String {
    let mut pieces = text.split("\x1b[");
    let mut plain = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let code = piece.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';');
        match code.strip_prefix(['m', 'K']) {
            Some(rest) => plain.push_str(rest),
            None => plain.extend(["\x1b[", piece]),
        }
    }
    plain.replace('\u{a0}', " ")
}

/// Where `ibwarn: [1234] ` starts.
fn warning_start(line: &str) -> Option<usize> {
    const MARK: &str = "ibwarn: [";
    // `contains` is much faster than `find`, and nearly every line fails it.
    let start = line.contains(MARK).then(|| line.find(MARK))??;
    let mut rest = Scan(&line[start + MARK.len()..]);
    rest.decimal::<u32>().and_then(|_| rest.literal("]")).map(|()| start)
}

/// Whether a whole line is a tool's message or a shell's prompt.
fn is_chatter(text: &str) -> bool {
    const OPENINGS: [&str; 9] =
        ["ibwarn:", "ibpanic:", "warning", "*** warning", "-w-", "-i-", "-e-", "dr path ", "$ "];
    if text.starts_with("0x") {
        return false;
    }
    let opens_with =
        |start: &&str| text.get(..start.len()).is_some_and(|head| head.eq_ignore_ascii_case(start));
    let mut words = text.split_whitespace();
    // libibnetdisc starts its messages with a place in its source, as in `src/query_smp.c:197;`.
    let names_source = words.next().is_some_and(|word| word.contains(".c:"));
    OPENINGS.iter().any(opens_with) || names_source || words.next() == Some("iberror:")
}
