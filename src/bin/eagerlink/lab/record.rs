//! The record of an experiment: its command, and what was at each end.

use std::env;

use serde::Serialize;

use crate::common::{End, printable};

#[derive(Clone, Serialize)]
pub struct Setup {
    command: String,
    version: &'static str,
    /// Only a simulated run has one.
    pub seed: Option<u64>,
    pub sender: End,
    pub receiver: End,
}

impl Setup {
    pub fn new(sender: End, receiver: End) -> Self {
        let (command, version) = (command_line(), env!("CARGO_PKG_VERSION"));
        Self { command, version, seed: seed(&sender), sender, receiver }
    }

    pub fn text(&self) -> String {
        let table = End::table([("sender", &self.sender), ("receiver", &self.receiver)]);
        let simulated = self.seed.map(|seed| {
            format!("Simulated with seed {seed}: these figures describe a model, not an adapter.\n")
        });
        format!("{}\n\n{table}{}", printable(&self.command), simulated.unwrap_or_default())
    }
}

fn seed(end: &End) -> Option<u64> {
    let options = (end.provider == "sim").then(|| end.device.split([':', ',']))?;
    let given = options.filter_map(|it| it.split_once('=')).rfind(|(key, _)| key.trim() == "seed");
    given.map_or(Some(0), |(_, seed)| eagerlink::units::parse_size(seed).ok())
}

/// This command, quoted for a shell.
fn command_line() -> String {
    let quote = |word: std::ffi::OsString| {
        let word = word.to_string_lossy();
        let plain = |c: char| c.is_ascii_alphanumeric() || "-_=,.:/".contains(c);
        match !word.is_empty() && word.chars().all(plain) {
            true => format!(" {word}"),
            false => format!(" '{}'", word.replace('\'', r"'\''")),
        }
    };
    env::args_os().skip(1).map(quote).fold("eagerlink".into(), |line: String, word| line + &word)
}
