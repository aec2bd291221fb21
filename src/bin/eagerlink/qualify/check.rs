//! One line of the report.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

use super::redact::redact;

/// Tells the user what is being checked now.
pub type Progress<'a> = &'a dyn Fn(&str);

#[derive(Serialize, Deserialize)]
pub struct Check {
    pub name: String,
    pub ok: bool,
    detail: String,
}

impl Check {
    /// The only way to make one, so that no address gets into a report.
    pub fn new(name: impl Display, ok: bool, detail: impl Display) -> Self {
        Self { name: name.to_string(), ok, detail: redact(&detail.to_string()) }
    }

    pub fn fail(name: impl Display, why: impl Display) -> Self {
        Self::new(name, false, why)
    }

    /// `outcome` is whether it passed and the detail, or why it could not run.
    pub fn of(name: &str, outcome: Result<(bool, impl Display), impl Display>) -> Self {
        outcome.map_or_else(|why| Self::fail(name, why), |(ok, detail)| Self::new(name, ok, detail))
    }

    pub fn row(&self) -> [&str; 3] {
        [&self.name, if self.ok { "ok" } else { "FAILED" }, &self.detail]
    }
}
