//! Checked values, params files, their layering, the eager gate, and the commands over them.

#[cfg(feature = "cli")]
mod commands;
#[path = "../common/mod.rs"]
mod common;
#[cfg(feature = "cli")]
mod devices;
mod files;
mod gate;
mod layers;
mod off;
mod reference;
mod units;

use common::assert_mentions;
use eagerlink::params::{Params, ParamsBuilder, Settings};

/// The ids of a device that no shipped file knows.
const VENDOR: u32 = 0xabc;
const PART: u32 = 5;

/// A section for that device. `keys` starts on line 4.
fn own_section(keys: &str) -> String {
    format!("[own]\nvendor_id = {VENDOR:#x}\nvendor_part_id = {PART}\n{keys}\n")
}

/// A default section. `keys` starts on line 4.
fn default_section(keys: &str) -> String {
    format!("[any name]\nvendor_id = 0\nvendor_part_id = 0\n{keys}\n")
}

/// The shipped files, then `texts` as `1.ini`, `2.ini` and so on.
fn with_files(texts: &[&str]) -> ParamsBuilder {
    let builder = Params::builder().ignore_environment();
    (1..).zip(texts).fold(builder, |builder, (n, text)| builder.text(format!("{n}.ini"), *text))
}

fn settings_from(keys: &str) -> Settings {
    with_files(&[&own_section(keys)]).load().unwrap().settings(VENDOR, PART)
}

fn number(settings: &Settings, key: &str) -> Option<u64> {
    settings.get(key).unwrap().number()
}
