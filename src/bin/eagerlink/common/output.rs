//! Standard output and standard error. Unlike `println!`, nothing here panics on a closed pipe.

use std::{
    cell::RefCell,
    fmt::Display,
    io::{self, Write},
};

use eagerlink::{Error, ErrorKind, Result};
use serde::{Serialize, Serializer, ser::SerializeMap};
use serde_json::{Value, json};

/// Of every JSON object. Keys are only ever added, which leaves it as it is.
const FORMAT_VERSION: u32 = 1;

/// How a command that ran to its end turned out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Exit status 0.
    Fine,
    /// The check found a problem: exit status 1.
    Problem,
}

/// Standard output, for people or as JSON.
#[derive(Debug)]
pub struct Output {
    json: bool,
}

impl Output {
    pub fn new(json: bool) -> Self {
        Self { json }
    }

    /// Whether `--json` was given.
    pub fn is_json(&self) -> bool {
        self.json
    }

    /// Prints the result of a command: `json` with `--json`, and otherwise `text`.
    pub fn report(&self, json: &impl Serialize, text: impl Display) -> Result<()> {
        self.report_with_lists(&json!(json), &[], text)
    }

    /// As [`Output::report`], with more keys whose arrays may be too long to hold in memory.
    pub fn report_with_lists(
        &self,
        json: &Value,
        lists: &[List<'_>],
        text: impl Display,
    ) -> Result<()> {
        if self.is_json() {
            write_out(|out| write_report(out, json, lists))
        } else {
            self.text(text)
        }
    }

    /// Prints `text`, ending its last line, unless `--json` was given. Text from users or the
    /// fabric must have passed through a [`Table`](super::Table) or [`printable`].
    pub fn text(&self, text: impl Display) -> Result<()> {
        if self.is_json() {
            return Ok(());
        }
        write_out(|out| {
            let mut out = LastByte { out, last: None };
            write!(out, "{text}")?;
            if out.last == Some(b'\n') { Ok(()) } else { writeln!(out) }
        })
    }
}

/// Writes one JSON object: the format's version, the keys of `json`, and `lists`.
pub fn write_report(out: &mut dyn Write, json: &Value, lists: &[List<'_>]) -> io::Result<()> {
    let mut serializer = serde_json::Serializer::pretty(&mut *out);
    let mut object = serializer.serialize_map(None)?;
    object.serialize_entry("format_version", &FORMAT_VERSION)?;
    let mut fields = json.as_object().into_iter().flatten();
    fields.try_for_each(|(key, value)| object.serialize_entry(key, value))?;
    lists.iter().try_for_each(|list| object.serialize_entry(list.key, list))?;
    object.end()?;
    writeln!(out)
}

/// A key, and an array whose items are made as they are written.
pub struct List<'a> {
    key: &'static str,
    items: RefCell<Box<dyn Iterator<Item = Value> + 'a>>,
}

impl<'a> List<'a> {
    pub fn new(key: &'static str, items: impl Iterator<Item = Value> + 'a) -> Self {
        Self { key, items: RefCell::new(Box::new(items)) }
    }
}

impl Serialize for List<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(&mut *self.items.borrow_mut())
    }
}

struct LastByte<'a> {
    out: &'a mut dyn Write,
    last: Option<u8>,
}

impl Write for LastByte<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.out.write(bytes)?;
        self.last = bytes[..written].last().copied().or(self.last);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

pub(super) fn write_out(content: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let mut stdout = io::BufWriter::new(io::stdout().lock());
    match content(&mut stdout).and_then(|()| stdout.flush()) {
        // A reader such as `head` has seen enough. The exit status still tells the result.
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::new(ErrorKind::Io, format!("cannot write to standard output: {cause}")))
        }
        _ => Ok(()),
    }
}

/// The exit status of a command that ends with `error`.
pub fn exit_status(error: &Error) -> u8 {
    if error.kind() == ErrorKind::InvalidInput { 2 } else { 1 }
}

/// An error that ends the command with exit status 2.
pub fn usage(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

/// Prints a line on standard error.
pub fn note(message: impl Display) {
    let line = printable(message) + "\n";
    // There is nowhere left to report a failure of standard error.
    let _ = io::stderr().write_all(line.as_bytes());
}

/// Prints a warning on standard error.
pub fn warn(message: impl Display) {
    note(format_args!("warning: {message}"));
}

/// `text` on one line, with whatever could steer a terminal or reverse the text escaped.
pub fn printable(text: impl Display) -> String {
    let mut safe = String::new();
    for c in text.to_string().chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

/// One line of CSV, without its ending. A field that a spreadsheet would run as a formula gets a
/// leading apostrophe.
pub fn csv_row(fields: impl IntoIterator<Item = impl Display>) -> String {
    let escape = |field| {
        let mut field = printable(field);
        if field.trim_start().starts_with(['=', '+', '-', '@']) && field.parse::<f64>().is_err() {
            field.insert(0, '\'');
        }
        if field.contains([',', '"']) {
            field = format!("\"{}\"", field.replace('"', "\"\""));
        }
        field
    };
    fields.into_iter().map(escape).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn csv_fields_stay_text() {
        let row = csv_row(["sim:loss=0.1,seed=7", "say \"hi\"", "=1+1", "-2.5", "a\nb"]);
        assert_eq!(row, r#""sim:loss=0.1,seed=7","say ""hi""",'=1+1,-2.5,a\nb"#);
    }
}
