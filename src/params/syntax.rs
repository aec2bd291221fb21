//! From the text of a params file to section headers and `key = value` pairs.

use crate::{Error, Result, units::Quoted};

/// What one line says.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Statement<'a> {
    Section(&'a str),
    Pair(&'a str, &'a str),
}

/// Puts the file and line in front of an error.
pub(super) fn located(label: &str, line: usize, problem: impl std::fmt::Display) -> Error {
    Error::invalid(format!("{label}:{line}: {problem}"))
}

/// Calls `visit` with each statement and its line number.
pub(super) fn scan(
    label: &str,
    text: &str,
    mut visit: impl FnMut(usize, Statement<'_>) -> Result<()>,
) -> Result<()> {
    let mut comments = Comments::default();
    let lines = text.lines().flat_map(|line| line.split('\r'));
    for (number, line) in (1..).zip(lines) {
        // Joining files with `cat` leaves byte-order marks after the first line too.
        let code = comments.strip(number, line.trim_start_matches('\u{feff}'));
        if !code.is_empty() {
            let statement = statement(code).map_err(|problem| located(label, number, problem))?;
            visit(number, statement)?;
        }
    }
    match comments.open_since {
        Some(line) => Err(located(label, line, "this /* comment is never closed with */")),
        None => Ok(()),
    }
}

fn statement(code: &str) -> Result<Statement<'_>, String> {
    if let Some(name) = code.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        return Ok(Statement::Section(name.trim()));
    }
    let is_key = |key: &str| {
        let in_key = |byte: u8| byte.is_ascii_alphanumeric() || b"_-. ".contains(&byte);
        !key.is_empty() && key.bytes().all(in_key)
    };
    match code.split_once('=') {
        Some((key, value)) if is_key(key.trim()) => {
            Ok(Statement::Pair(key.trim(), unquote(value.trim())))
        }
        _ if code.contains('\0') => Err("this is not a text file: save it as UTF-8".into()),
        _ => Err(format!("expected `[section]` or `key = value`, found {}", Quoted(code))),
    }
}

fn unquote(value: &str) -> &str {
    let inside = |quote| value.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or(inside('\'')).unwrap_or(value)
}

/// Removes comments, line by line.
#[derive(Default)]
struct Comments {
    /// The line of a `/*` that is still open.
    open_since: Option<usize>,
    code: String,
}

impl Comments {
    fn strip(&mut self, number: usize, line: &str) -> &str {
        self.code.clear();
        let mut rest = line.trim_start();
        if self.open_since.is_none() && rest.starts_with('[') {
            // A section's name may hold what would otherwise start a comment.
            let (header, after) = rest.split_at(rest.find(']').map_or(0, |end| end + 1));
            self.code.push_str(header);
            rest = after;
        }
        while !rest.is_empty() {
            if self.open_since.is_some() {
                let Some((_, after)) = rest.split_once("*/") else { break };
                self.open_since = None;
                self.code.push(' ');
                rest = after;
            }
            let (code, comment) = rest.split_at(comment_start(rest.as_bytes()));
            self.code.push_str(code);
            let Some(inside) = comment.strip_prefix("/*") else { break };
            self.open_since = Some(number);
            rest = inside;
        }
        self.code.trim()
    }
}

fn comment_start(code: &[u8]) -> usize {
    let starts_comment = |&at: &usize| match code[at] {
        b'#' => true,
        b'/' => matches!(code.get(at + 1), Some(b'/' | b'*')),
        // Only after a blank, so that the list `1;2` is an error and not a list of one.
        b';' => at == 0 || code[at - 1].is_ascii_whitespace(),
        _ => false,
    };
    (0..code.len()).find(starts_comment).unwrap_or(code.len())
}
