//! The record of an experiment: its command, and what was at each end.

use std::{env, fs};

use eagerlink::verbs::Device;
use serde_json::{Value, json};

use crate::common::{Table, printable};

/// What somebody who repeats the run needs to know of one end.
pub fn describe(device: &Device) -> Value {
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    json!({
        "device": device.name(),
        "provider": device.provider(),
        "vendor_id": device.vendor_id(),
        "vendor_part_id": device.vendor_part_id(),
        "firmware": device.firmware(),
        "link": format!("{:?}", device.link_layer()),
        "mtu": device.mtu().bytes(),
        "kernel": kernel.trim(),
        "arch": env::consts::ARCH,
    })
}

/// The record of a run, from the descriptions of its ends.
pub fn setup(sender: &Value, receiver: &Value) -> Value {
    json!({
        "command": command_line(),
        "version": env!("CARGO_PKG_VERSION"),
        "seed": seed(sender),
        "sender": sender,
        "receiver": receiver,
    })
}

/// The same record, for people.
pub fn setup_text(setup: &Value) -> String {
    let text = |value: &Value| match value {
        Value::String(text) if !text.is_empty() => text.clone(),
        Value::Number(number) => number.to_string(),
        _ => "-".into(),
    };
    let mut table = Table::new(["end", "device", "vendor", "part", "firmware", "MTU", "kernel"]);
    for end in ["sender", "receiver"] {
        let cell = |key| text(&setup[end][key]);
        let vendor = format!("{:#x}", setup[end]["vendor_id"].as_u64().unwrap_or(0));
        let rest = ["vendor_part_id", "firmware", "mtu", "kernel"].map(cell);
        table.row([end.into(), cell("device"), vendor].into_iter().chain(rest));
    }
    let command = printable(text(&setup["command"]));
    let simulated = setup["seed"].as_u64().map(|seed| {
        format!("Simulated with seed {seed}: these figures describe a model, not an adapter.\n")
    });
    format!("{command}\n\n{table}{}", simulated.unwrap_or_default())
}

/// Only a simulated run has one.
fn seed(end: &Value) -> Option<u64> {
    let options = end["device"].as_str().filter(|_| end["provider"] == "sim")?.split([':', ',']);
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
