//! The lines of a file that carry data, and errors that name them.

use std::{
    fmt::Display,
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use super::noise::{self, Messages};
use crate::{Error, Result, text, units::Quoted};

const MAX_LINE: usize = 8192;
/// How many foreign lines may come before the first record, or after a prompt.
const MAX_FOREIGN: usize = 200;
/// The bytes that lines without data may have, and what each line with data adds to that.
const NOISE: u64 = 64 << 20;
const NOISE_PER_LINE: u64 = 1 << 10;
/// A shorter line counts as this long, since it takes as long to skip.
const LEAST_NOISE: usize = 64;

/// The most that a reader takes.
#[derive(Clone, Copy)]
pub(in crate::fabric) struct Limit {
    /// Completes "the limit for ...".
    pub of: &'static str,
    pub mebibytes: u64,
    /// With data.
    pub lines: u64,
}

/// Skips blank lines, `#` comments and the messages that `2>&1` mixes into a tool's output.
pub(in crate::fabric) struct Lines<'a> {
    source: Box<dyn BufRead + 'a>,
    name: Option<String>,
    limit: Limit,
    bytes: Vec<u8>,
    line: String,
    number: usize,
    /// The current line is to be given once more.
    held: bool,
    /// What has been read: all bytes, the lines with data, and the bytes of the others.
    length: u64,
    data_lines: u64,
    noise: u64,
    /// How many more foreign lines may follow the last prompt, and the last line that did.
    after_prompt: (usize, usize),
    comments: Vec<String>,
    /// The lines that were neither data, blank nor comments.
    pub(super) skipped: usize,
    pub(super) messages: Messages,
}

impl<'a> Lines<'a> {
    pub(in crate::fabric) fn open(path: &Path, limit: Limit) -> Result<Self> {
        let name = path.display().to_string();
        let unreadable = |cause| Error::invalid(format!("cannot read {name}: {cause}"));
        let file = File::open(path).map_err(unreadable)?;
        let length = file.metadata().map_err(unreadable)?.len();
        let lines = Self::new(file, Some(name), limit);
        lines.check_length(length).map(|()| lines)
    }

    pub(in crate::fabric) fn from_text(text: &'a str, limit: Limit) -> Self {
        Self::new(text.as_bytes(), None, limit)
    }

    fn new(source: impl Read + 'a, name: Option<String>, limit: Limit) -> Self {
        let text = LineFeeds { text: text::decode(source), after_return: false };
        Self {
            source: Box::new(BufReader::with_capacity(1 << 16, text)),
            name,
            limit,
            bytes: Vec::new(),
            line: String::new(),
            number: 0,
            held: false,
            length: 0,
            data_lines: 0,
            noise: 0,
            after_prompt: (0, 0),
            comments: Vec::new(),
            skipped: 0,
            messages: Messages::default(),
        }
    }

    /// Moves to the next line with data, or returns false at the end.
    pub(in crate::fabric) fn advance(&mut self) -> Result<bool> {
        if std::mem::take(&mut self.held) {
            return Ok(true);
        }
        self.line.clear();
        while self.append_line()? {
            let text = self.line.trim();
            let mut kept = 0;
            if let Some(start) = noise::interruption(&self.line) {
                self.messages.note(self.number, &self.line[start..]);
                (kept, self.skipped) = (start, self.skipped + 1);
            } else if text.starts_with('#') {
                if self.comments.len() < MAX_FOREIGN {
                    self.comments.push(text.to_owned());
                }
            } else if noise::is_message(text) {
                self.messages.note(self.number, text);
                self.skipped += 1;
            } else if noise::is_terminals(text) {
                self.skipped += 1;
            } else if !text.is_empty() {
                break;
            }
            self.count_noise()?;
            self.line.truncate(kept);
        }
        self.data_lines += 1;
        match self.text().is_empty() {
            false if self.data_lines > self.limit.lines => {
                Err(self.over_limit(format_args!("{} lines", self.limit.lines)))
            }
            is_end => Ok(!is_end),
        }
    }

    /// Takes back the current line as one without data, such as a column heading.
    pub(super) fn pass_over(&mut self) -> Result<()> {
        self.data_lines -= 1;
        self.count_noise()
    }

    /// Skips a line that the reader does not know, if it is a prompt or follows one. Otherwise it
    /// is an error, which says that `what` was expected.
    pub(super) fn skip_foreign(&mut self, what: impl Display) -> Result<()> {
        let (allowed, data_lines) = self.after_prompt;
        let allowed = match allowed.checked_sub(1) {
            _ if noise::is_prompt(self.text()) => MAX_FOREIGN,
            Some(left) if data_lines as u64 + 1 == self.data_lines => left,
            _ => return Err(self.expected(what)),
        };
        self.skipped += 1;
        self.pass_over()?;
        self.after_prompt = (allowed, self.data_lines as usize);
        Ok(())
    }

    fn count_noise(&mut self) -> Result<()> {
        self.noise += self.line.len().max(LEAST_NOISE) as u64;
        if self.noise > NOISE + NOISE_PER_LINE * self.data_lines {
            return Err(self.over_limit("a million lines or 64 MiB without data"));
        }
        Ok(())
    }

    fn check_length(&self, length: u64) -> Result<()> {
        match self.limit.mebibytes {
            most if length > most << 20 => Err(self.over_limit(format_args!("{most} MiB"))),
            _ => Ok(()),
        }
    }

    pub(in crate::fabric) fn over_limit(&self, limit: impl Display) -> Error {
        self.error(format_args!("this is past the limit for {}: {limit}", self.limit.of))
    }

    /// Offers the coming lines to `take`, unchecked and without their endings, until it declines
    /// one. It is a short cut for the millions of rows of a table; [`Lines::advance`] does the rest.
    pub(super) fn take_raw(&mut self, mut take: impl FnMut(&[u8]) -> bool) {
        let Ok(buffer) = self.source.fill_buf() else { return };
        let mut taken = 0;
        while let Some(length) = memchr::memchr(b'\n', &buffer[taken..])
            && take(buffer[taken..taken + length].trim_ascii_end())
        {
            taken += length + 1;
            self.number += 1;
            self.data_lines += 1;
        }
        self.length += taken as u64;
        self.source.consume(taken);
    }

    fn append_line(&mut self) -> Result<bool> {
        self.bytes.clear();
        let room = (MAX_LINE + 1).saturating_sub(self.line.len()).max(1);
        match self.source.by_ref().take(room as u64).read_until(b'\n', &mut self.bytes) {
            Ok(0) => return Ok(false),
            Ok(length) => {
                (self.number, self.length) = (self.number + 1, self.length + length as u64)
            }
            Err(cause) => return Err(self.error(format_args!("cannot read it: {cause}"))),
        }
        self.check_length(self.length)?;
        if self.bytes.contains(&0) {
            let advice = "unpack it, or save it as UTF-8, or as UTF-16 with a byte-order mark";
            return Err(self.error(format_args!("this is not text; {advice}")));
        }
        if self.line.len() + self.bytes.len() > MAX_LINE {
            return Err(self.error(format_args!("the line is longer than {MAX_LINE} bytes")));
        }
        let text = str::from_utf8(&self.bytes).map_err(|cause| self.error(cause))?;
        match text.is_ascii() && memchr::memchr2(0x1b, 0x08, &self.bytes).is_none() {
            true => self.line.push_str(text),
            false => self.line.push_str(&noise::unformatted(text)),
        }
        Ok(true)
    }

    /// Stops before the first line that `recognise` knows, and returns what it made of it. The
    /// inner error is for a file that has no such line.
    pub(super) fn detect<T>(
        &mut self,
        formats: &str,
        recognise: impl Fn(&str) -> Option<T>,
    ) -> Result<Result<T>> {
        let mut first_error = None;
        for _ in 0..=MAX_FOREIGN {
            if !self.advance()? {
                break;
            }
            if let Some(format) = recognise(self.text()) {
                self.held = true;
                return Ok(Ok(format));
            }
            self.skipped += 1;
            first_error.get_or_insert_with(|| self.expected(formats));
        }
        let no_data = || self.error(format_args!("expected {formats}, found no data"));
        Ok(Err(first_error.unwrap_or_else(no_data)))
    }

    pub(in crate::fabric) fn text(&self) -> &str {
        self.line.trim()
    }

    /// Whether the current line has its ending, and so was not cut.
    pub(super) fn is_whole(&self) -> bool {
        self.line.ends_with('\n')
    }

    pub(super) fn number(&self) -> usize {
        self.number
    }

    pub(super) fn first_comments(&self) -> &[String] {
        &self.comments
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
        let hint = if self.is_whole() { "" } else { "; is the file cut short?" };
        self.error(format_args!("expected {what}, found {}{hint}", Quoted(self.text())))
    }
}

/// Ends with LF each line that ends with CR LF or with CR.
struct LineFeeds<R> {
    text: R,
    after_return: bool,
}

impl<R: Read> Read for LineFeeds<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.text.read(buffer)?;
        if length == 0 || !self.after_return && !buffer[..length].contains(&b'\r') {
            return Ok(length);
        }
        let mut kept = 0;
        for at in 0..length {
            let byte = buffer[at];
            if !(std::mem::replace(&mut self.after_return, byte == b'\r') && byte == b'\n') {
                buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                kept += 1;
            }
        }
        if kept == 0 { self.read(buffer) } else { Ok(kept) }
    }
}
