//! What a soak can find.

use std::fmt::Display;

use eagerlink::{Error, ErrorKind};
use serde::Serialize;

/// What ended a run, or spoilt it.
#[derive(Debug, Serialize)]
pub struct Problem {
    pub kind: String,
    pub text: String,
}

impl Problem {
    pub fn new(kind: &str, text: impl Display) -> Self {
        Self { kind: kind.into(), text: text.to_string() }
    }

    pub fn corruption(text: impl Display) -> Self {
        Self::new("corruption", text)
    }

    /// A message is missing, surplus or out of order.
    pub fn loss(text: impl Display) -> Self {
        Self::new("loss", text)
    }

    pub fn hang(text: impl Display) -> Self {
        Self::new("hang", text)
    }

    pub fn failure(text: impl Display) -> Self {
        Self::new("failure", text)
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        match error.kind() {
            // Every buffer has room for the longest message.
            ErrorKind::Truncated => Self::corruption(error),
            _ => Self::failure(error),
        }
    }
}
